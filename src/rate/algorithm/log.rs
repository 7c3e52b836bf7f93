//! The sliding log, and the sliding window counter, which is a log that merges nearby hits.
//!
//! Merged hits take the time of the latest, so they count for too long, by less than a slot,
//! and never too briefly. Either way at most `count` passes in any span of one period.

use std::collections::VecDeque;

use super::counter::{Count, MAX_SPENT};
use crate::quota::{Rate, Shape};

#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// Apart from the others, as most keys have no other and most charges touch no other.
    newest: Option<Hit>,
    older: VecDeque<Hit>,
    /// The running total before the first hit.
    dropped: u64,
    slot_ends_at: u64,
}

#[derive(Clone, Copy, Debug)]
struct Hit {
    at: u64,
    /// The cost of this hit and all before it, wrapping. Any run's cost is one subtraction.
    total: u64,
}

fn slot(rate: &Rate) -> u64 {
    if let Shape::Log { slot } = rate.shape { slot } else { 0 }
}

impl Log {
    pub(super) fn is_empty(&self) -> bool {
        self.newest.is_none()
    }

    /// Hits keep their times; those that have lapsed must not come back under a longer period.
    pub(super) fn convert(&mut self, old: &Rate, now: u64) {
        self.drop_lapsed(old, now);
        self.slot_ends_at = 0;
    }

    #[inline(always)]
    fn hit(&self, index: usize) -> Option<Hit> {
        self.older.get(index).copied().or(self.newest.filter(|_| index == self.older.len()))
    }

    /// For how many hits from the oldest on `holds` is true.
    #[inline(always)]
    fn leading(&self, holds: impl Fn(&Hit) -> bool) -> usize {
        if !self.hit(0).is_some_and(|oldest| holds(&oldest)) {
            return 0;
        }
        // Usually they are few, so look near the front before searching it all.
        let few = self.older.iter().take(8).position(|hit| !holds(hit));
        let older = few.unwrap_or_else(|| self.older.partition_point(&holds));
        older + usize::from(older == self.older.len() && self.newest.as_ref().is_some_and(holds))
    }

    #[inline(always)]
    fn lapsed(&self, rate: &Rate, now: u64) -> usize {
        self.leading(|hit| hit.at + rate.period <= now)
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        index.checked_sub(1).and_then(|last| self.hit(last)).map_or(self.dropped, |hit| hit.total)
    }

    #[inline(always)]
    fn total(&self) -> u64 {
        self.newest.map_or(self.dropped, |hit| hit.total)
    }

    #[inline(always)]
    fn drop_lapsed(&mut self, rate: &Rate, now: u64) {
        let lapsed = self.lapsed(rate, now);
        if lapsed > 0 {
            self.dropped = self.total_before(lapsed);
            self.newest.take_if(|_| lapsed > self.older.len());
            self.older.drain(..lapsed.min(self.older.len()));
            if self.older.capacity() > 16.max(4 * self.older.len()) {
                self.older.shrink_to(2 * self.older.len());
            }
        }
    }

    /// When `excess` has lapsed, counting from the running total `start`.
    fn lapse_of(&self, rate: &Rate, now: u64, start: u64, excess: u64) -> u64 {
        let before = start.wrapping_sub(self.dropped);
        let index = self.leading(|hit| hit.total.wrapping_sub(self.dropped) < before + excess);
        self.hit(index).map_or(now, |hit| hit.at) + rate.period
    }
}

impl Count for Log {
    #[inline(always)]
    fn earliest(&self, rate: &Rate, now: u64, cost: u64) -> u64 {
        let start = self.total_before(self.lapsed(rate, now));
        let spent = self.total().wrapping_sub(start);
        if spent.saturating_add(cost) <= rate.count {
            return now;
        }
        // Each whole quota of a queue's cost takes one more period.
        let rounds = cost.saturating_sub(1) / rate.count;
        let rest = cost - rounds * rate.count;
        let first = match (spent + rest).saturating_sub(rate.count) {
            0 => now,
            excess => self.lapse_of(rate, now, start, excess),
        };
        first.saturating_add(rounds.saturating_mul(rate.period))
    }

    #[inline(always)]
    fn charge(&mut self, rate: &Rate, now: u64, cost: u64) {
        self.drop_lapsed(rate, now);
        let cost = cost.min(MAX_SPENT - self.total().wrapping_sub(self.dropped));
        if cost == 0 {
            return;
        }
        let total = self.total().wrapping_add(cost);
        match &mut self.newest {
            Some(last) if now < self.slot_ends_at || now <= last.at => {
                *last = Hit { at: now.max(last.at), total };
            }
            _ => {
                self.older.extend(self.newest.replace(Hit { at: now, total }));
                self.slot_ends_at = now + slot(rate);
            }
        }
    }

    fn refund(&mut self, rate: &Rate, now: u64, amount: u64, lapses_at: u64) {
        let charged_at = lapses_at.saturating_sub(rate.period);
        let index = self.leading(|hit| hit.at < charged_at);
        let hit = self.hit(index).filter(|hit| hit.at - charged_at <= slot(rate));
        let Some(hit) = hit.filter(|_| now < lapses_at) else { return };
        let cost = hit.total.wrapping_sub(self.total_before(index));
        for later in self.older.range_mut(index..).chain(&mut self.newest) {
            later.total = later.total.wrapping_sub(amount.min(cost));
        }
        if amount >= cost && self.older.remove(index).is_none() {
            (self.newest, self.slot_ends_at) = (self.older.pop_back(), 0);
        }
    }

    #[inline(always)]
    fn spent(&self, rate: &Rate, now: u64) -> u64 {
        self.total().wrapping_sub(self.total_before(self.lapsed(rate, now)))
    }

    #[inline(always)]
    fn fresh_at(&self, rate: &Rate, now: u64) -> u64 {
        self.newest.map_or(now, |hit| now.max(hit.at + rate.period))
    }
}
