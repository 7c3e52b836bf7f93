//! The arithmetic of counting. It is told the time, which never goes back, and does no I/O.

use super::bucket::Bucket;
use super::log::Log;
use super::window::Window;
use crate::quota::{Rate, Shape};

/// Spending stops counting here, far above any quota, so that debts cannot overflow.
pub(crate) const MAX_SPENT: u64 = 1 << 60;

/// One key's spending under one algorithm.
pub(crate) trait Count {
    /// The first time from `now` on at which `cost` fits. A cost above the capacity is a whole
    /// queue's, taken in instalments.
    fn earliest(&self, rate: &Rate, now: u64, cost: u64) -> u64;

    #[inline(always)]
    fn fits(&self, rate: &Rate, now: u64, cost: u64) -> bool {
        self.earliest(rate, now, cost) <= now
    }

    /// Spends `cost`, into debt if it does not fit.
    fn charge(&mut self, rate: &Rate, now: u64, cost: u64);

    /// Gives back `amount` of a charge. `lapses_at` is what [`Count::fresh_at`] said right
    /// after that charge: what has lapsed by itself is not given back a second time.
    fn refund(&mut self, rate: &Rate, now: u64, amount: u64, lapses_at: u64);

    /// What is spent, rounded up.
    fn spent(&self, rate: &Rate, now: u64) -> u64;

    /// The first time from `now` on at which nothing is spent.
    fn fresh_at(&self, rate: &Rate, now: u64) -> u64;

    #[inline(always)]
    fn standing(&self, rate: &Rate, now: u64) -> QuotaStatus {
        let remaining = rate.capacity.saturating_sub(self.spent(rate, now));
        let fresh_at = self.fresh_at(rate, now);
        let renews_at = if remaining > 0 { fresh_at } else { self.earliest(rate, now, 1) };
        QuotaStatus { remaining, fresh_at, renews_at }
    }
}

/// Where a key stands.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QuotaStatus {
    pub(crate) remaining: u64,
    pub(crate) fresh_at: u64,
    /// What to tell clients: `fresh_at`, or with nothing left, when the next request fits.
    pub(crate) renews_at: u64,
}

/// Any of the algorithms.
#[derive(Clone, Debug)]
pub(crate) enum Counter {
    Bucket(Bucket),
    Window(Window),
    Log(Log),
}

macro_rules! each {
    ($counter:expr, $inner:ident => $call:expr) => {
        match $counter {
            Counter::Bucket($inner) => $call,
            Counter::Window($inner) => $call,
            Counter::Log($inner) => $call,
        }
    };
}

impl Count for Counter {
    #[inline]
    fn earliest(&self, rate: &Rate, now: u64, cost: u64) -> u64 {
        each!(self, counter => counter.earliest(rate, now, cost))
    }

    #[inline]
    fn charge(&mut self, rate: &Rate, now: u64, cost: u64) {
        each!(self, counter => counter.charge(rate, now, cost));
    }

    fn refund(&mut self, rate: &Rate, now: u64, amount: u64, lapses_at: u64) {
        each!(self, counter => counter.refund(rate, now, amount, lapses_at));
    }

    #[inline]
    fn spent(&self, rate: &Rate, now: u64) -> u64 {
        each!(self, counter => counter.spent(rate, now))
    }

    #[inline]
    fn fresh_at(&self, rate: &Rate, now: u64) -> u64 {
        each!(self, counter => counter.fresh_at(rate, now))
    }
}

impl Counter {
    pub(crate) fn new(rate: &Rate) -> Self {
        Self::from_bits(rate, 0)
    }

    /// A counter that is fresh at `time`. Until then `spent` counts, or for a bucket what that implies.
    pub(crate) fn spent_until(rate: &Rate, spent: u64, time: u64) -> Self {
        match rate.shape {
            Shape::Bucket => Self::Bucket(Bucket::full_at(rate, time)),
            Shape::Window(_) => Self::Window(Window::spent_until(spent, time)),
            Shape::Log { .. } => {
                let mut log = Log::default();
                log.charge(rate, time.saturating_sub(rate.period), spent);
                Self::Log(log)
            }
        }
    }

    /// Carries what was spent under `old` over to `new`. Returns what a smaller bucket could
    /// not hold without locking the key out for longer than `new` implies.
    pub(crate) fn convert(&mut self, old: &Rate, new: &Rate, now: u64) -> u64 {
        let spent = self.spent(old, now);
        match (&mut *self, new.shape) {
            (Self::Bucket(bucket), Shape::Bucket) => bucket.convert(old, new, now),
            (Self::Window(window), Shape::Window(_)) => window.convert(new, now),
            (Self::Log(log), Shape::Log { .. }) => log.convert(old, now),
            _ => {
                *self = Self::new(new);
                self.charge(new, now, spent.min(new.capacity));
            }
        }
        spent.saturating_sub(self.spent(new, now))
    }

    #[inline]
    pub(crate) fn is_fresh(&self, rate: &Rate, now: u64) -> bool {
        match self {
            // Sweeps ask this of every key, so it avoids the division in `fresh_at`.
            Self::Bucket(bucket) => bucket.missing(rate, now) == 0,
            other => other.fresh_at(rate, now) == now,
        }
    }

    /// The state as a number, for a store that keeps small states inline. Zero is a fresh one.
    #[inline]
    pub(crate) fn to_bits(&self) -> Option<u128> {
        match self {
            Self::Bucket(bucket) => Some(bucket.0),
            Self::Window(window) => Some(window.to_bits()),
            Self::Log(log) => log.is_empty().then_some(0),
        }
    }

    #[inline]
    pub(crate) fn from_bits(rate: &Rate, bits: u128) -> Self {
        match rate.shape {
            Shape::Bucket => Self::Bucket(Bucket(bits)),
            Shape::Window(_) => Self::Window(Window::from_bits(bits)),
            Shape::Log { .. } => Self::Log(Log::default()),
        }
    }
}
