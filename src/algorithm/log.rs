//! The sliding log, and the sliding window counter, which is a log that merges nearby hits.
//!
//! Merged hits take the time of the latest, so they count for too long, by less than a slot,
//! and never too briefly. Either way at most `count` passes in any span of one period.

use std::collections::VecDeque;

use super::{Count, MAX_SPENT};
use crate::quota::{Rate, Shape};

#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    hits: VecDeque<Hit>,
    /// The running total before the first of `hits`.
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
        self.hits.is_empty()
    }

    /// Hits keep their times; those that have lapsed must not come back under a longer period.
    pub(super) fn convert(&mut self, old: &Rate, now: u64) {
        self.drop_lapsed(old, now);
        self.slot_ends_at = 0;
    }

    #[inline(always)]
    fn lapsed(&self, rate: &Rate, now: u64) -> usize {
        let is_lapsed = |hit: &Hit| hit.at + rate.period <= now;
        if !self.hits.front().is_some_and(is_lapsed) {
            return 0;
        }
        // Usually only a few have lapsed, so look near the front before searching it all.
        let few = self.hits.iter().take(8).position(|hit| !is_lapsed(hit));
        few.unwrap_or_else(|| self.hits.partition_point(is_lapsed))
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(self.dropped, |last| self.hits[last].total)
    }

    #[inline(always)]
    fn total(&self) -> u64 {
        self.hits.back().map_or(self.dropped, |hit| hit.total)
    }

    #[inline(always)]
    fn drop_lapsed(&mut self, rate: &Rate, now: u64) {
        let lapsed = self.lapsed(rate, now);
        if lapsed > 0 {
            self.dropped = self.total_before(lapsed);
            self.hits.drain(..lapsed);
            if self.hits.capacity() > 16.max(4 * self.hits.len()) {
                self.hits.shrink_to(2 * self.hits.len());
            }
        }
    }

    /// When `excess` has lapsed, counting from the running total `start`.
    fn lapse_of(&self, rate: &Rate, now: u64, start: u64, excess: u64) -> u64 {
        let before = start.wrapping_sub(self.dropped);
        let is_short = |hit: &Hit| hit.total.wrapping_sub(self.dropped) < before + excess;
        let near_front = self.hits.iter().take(8).position(|hit| !is_short(hit));
        let index = near_front.unwrap_or_else(|| self.hits.partition_point(is_short));
        self.hits.get(index).map_or(now, |hit| hit.at) + rate.period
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
        match self.hits.back_mut() {
            Some(last) if now < self.slot_ends_at || now <= last.at => {
                *last = Hit { at: now.max(last.at), total };
            }
            _ => {
                self.hits.push_back(Hit { at: now, total });
                self.slot_ends_at = now + slot(rate);
            }
        }
    }

    fn refund(&mut self, rate: &Rate, now: u64, amount: u64, lapses_at: u64) {
        let charged_at = lapses_at.saturating_sub(rate.period);
        let index = self.hits.partition_point(|hit| hit.at < charged_at);
        let hit = self.hits.get(index).filter(|hit| hit.at - charged_at <= slot(rate));
        let Some(hit) = hit.filter(|_| now < lapses_at) else { return };
        let cost = hit.total.wrapping_sub(self.total_before(index));
        for later in self.hits.range_mut(index..) {
            later.total = later.total.wrapping_sub(amount.min(cost));
        }
        if amount >= cost {
            self.hits.remove(index);
            if index == self.hits.len() {
                self.slot_ends_at = 0;
            }
        }
    }

    #[inline(always)]
    fn spent(&self, rate: &Rate, now: u64) -> u64 {
        self.total().wrapping_sub(self.total_before(self.lapsed(rate, now)))
    }

    #[inline(always)]
    fn fresh_at(&self, rate: &Rate, now: u64) -> u64 {
        self.hits.back().map_or(now, |hit| now.max(hit.at + rate.period))
    }
}
