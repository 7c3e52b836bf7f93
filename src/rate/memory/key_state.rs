//! Everything that is known of one key, and what it says to a charge.

use super::queue::WaitQueue;
use crate::quota::{Rate, ResolvedQuota, Shape};
use crate::rate::algorithm::counter::{Count, Counter, MAX_SPENT, QuotaStatus};
use crate::rate::charge::{Charge, Verdict};
use crate::rejection::Reason;
use crate::util::sync::Wakeups;
use crate::util::table::sharded::EvictionRank;

#[derive(Debug)]
pub(super) struct KeyState {
    /// The quota that `counter` is in terms of.
    pub(super) rate: Rate,
    pub(super) counter: Counter,
    pub(super) banned_until: u64,
    surplus: Surplus,
    pub(super) line: Option<Box<WaitQueue>>,
}

/// Spending that a smaller quota could not hold. It counts again under a larger one, so that
/// going down a plan and up again is no way to a fresh burst.
#[derive(Clone, Copy, Debug, Default)]
struct Surplus {
    spent: u64,
    lapses_at: u64,
}

/// What the limit and the caller allow a request that does not fit.
#[derive(Clone, Copy)]
pub(super) struct Leeway {
    pub(super) max_wait: u64,
    pub(super) ban: u64,
}

impl KeyState {
    #[inline]
    pub(super) fn new(rate: Rate, counter: Counter) -> Self {
        Self { rate, counter, banned_until: 0, surplus: Surplus::default(), line: None }
    }

    /// A copy to try things on. It has no line.
    pub(super) fn detached(&self) -> Self {
        Self { counter: self.counter.clone(), line: None, ..*self }
    }

    /// Whether the counter says all there is to say.
    #[inline]
    pub(super) fn is_plain(&self, now: u64) -> bool {
        self.line.is_none() && self.banned_until.max(self.surplus.lapses_at) <= now
    }

    pub(super) fn restart(&mut self, now: u64, spent: u64) {
        *self = Self { line: self.line.take(), ..Self::new(self.rate, Counter::new(&self.rate)) };
        self.counter.charge(&self.rate, now, spent);
    }

    /// Has the first waiter look at its turn again, which may have moved.
    pub(super) fn wake_first(&mut self, wakeups: &mut Wakeups) {
        if let Some(line) = &mut self.line {
            line.wake_first(wakeups);
        }
    }

    #[inline]
    pub(super) fn adopt(&mut self, rate: &Rate, now: u64) {
        if self.rate != *rate {
            self.convert(rate, now);
        }
    }

    fn convert(&mut self, rate: &Rate, now: u64) {
        let lapses_at = self.counter.fresh_at(&self.rate, now);
        let lost = self.counter.convert(&self.rate, rate, now);
        self.rate = *rate;

        let old = Some(self.surplus).filter(|old| now < old.lapses_at).unwrap_or_default();
        let restored = old.spent.min(self.counter.standing(rate, now).remaining);
        self.counter.charge(rate, now, restored);
        self.surplus = match (old.spent - restored, lost) {
            (0, 0) => Surplus::default(),
            (spent, 0) => Surplus { spent, ..old },
            (spent, _) => Surplus {
                spent: (spent + lost).min(MAX_SPENT),
                lapses_at: lapses_at.max(old.lapses_at),
            },
        };
    }

    /// The verdict on a charge whose cost `terms` can hold. The usage must have adopted them.
    #[inline]
    pub(super) fn judge(
        &self,
        charge: &Charge,
        terms: &ResolvedQuota,
        allow: Leeway,
        now: u64,
    ) -> Verdict {
        let Self { rate, counter, .. } = self;
        let (waiting, owed) = self.line.as_ref().map_or((0, 0), |line| (line.len(), line.owed()));
        // A paced request that costs more than the burst goes when idle, and pays afterwards.
        let needed = owed + charge.cost.min(rate.capacity);
        let turn = counter.earliest(rate, now, needed + charge.floor);
        let refuse = |reason, retry_at| Verdict::Refuses { reason, retry_at };
        // Waiting with a floor would hold up the very requests that the floor is for.
        let max_wait = if charge.floor > 0 { 0 } else { allow.max_wait };
        let accepted_at = turn.saturating_sub(max_wait);

        if now < self.banned_until {
            return refuse(Reason::Banned, self.banned_until.max(accepted_at));
        }
        if turn <= now && (waiting == 0 || max_wait == 0) {
            return Verdict::Fits;
        }
        let line_is_full = max_wait > 0 && (waiting >= terms.max_queue || owed > MAX_SPENT);
        if accepted_at <= now && !line_is_full {
            return Verdict::Waits { turn };
        }
        let place_frees_at = match &self.line {
            _ if !line_is_full => now,
            Some(line) => line.first_turn(counter, rate, now).map_or(turn, |(first, _)| first),
            None => turn,
        };
        let retry_at = accepted_at.max(place_frees_at);
        // Being outranked or being in a hurry is not running over.
        let ran_over = || {
            line_is_full || counter.earliest(rate, now, needed).saturating_sub(terms.max_wait) > now
        };
        if allow.ban > 0 && ran_over() {
            refuse(Reason::Banned, retry_at.max(now + allow.ban))
        } else if accepted_at > now {
            refuse(Reason::RateLimited, retry_at)
        } else {
            refuse(Reason::QueueFull, retry_at)
        }
    }

    #[inline]
    pub(super) fn standing(&self, now: u64) -> QuotaStatus {
        let mut standing = self.counter.standing(&self.rate, now);
        if let Some(line) = &self.line {
            standing.remaining = standing.remaining.saturating_sub(line.owed());
        }
        if now < self.banned_until {
            let renews_at = self.banned_until.max(self.counter.earliest(&self.rate, now, 1));
            standing =
                QuotaStatus { remaining: 0, fresh_at: standing.fresh_at.max(renews_at), renews_at };
        }
        standing
    }

    #[inline]
    pub(super) fn is_expired(&self, now: u64) -> bool {
        self.is_plain(now) && self.counter.is_fresh(&self.rate, now)
    }

    pub(super) fn worth(&self, now: u64) -> EvictionRank {
        let Rate { count, period, capacity, shape } = self.rate;
        let QuotaStatus { remaining, fresh_at, .. } = self.counter.standing(&self.rate, now);
        if self.line.is_some() {
            EvictionRank::Pinned
        } else if self.is_expired(now) {
            EvictionRank::Expired
        } else if now < self.banned_until {
            // A bucket admits again long before it is full; stay empty until the ban ends.
            let refill = if shape == Shape::Bucket { period.div_ceil(count) } else { 0 };
            let recovers_at = self.banned_until.saturating_add(refill.saturating_mul(capacity));
            EvictionRank::Throttled { recovers_at: recovers_at.max(fresh_at) }
        } else if remaining == 0 {
            EvictionRank::Throttled { recovers_at: fresh_at }
        } else {
            let spent = (u128::from(capacity - remaining) << 16) / u128::from(capacity);
            EvictionRank::Evictable { spent: spent as u32, expires_at: fresh_at }
        }
    }
}
