//! The token bucket, kept as the time at which it is full again (GCRA).
//!
//! Time is counted in ticks of 1/count nanoseconds, so a token is exactly `period` ticks and
//! nothing is rounded. At most `capacity + span * count / period` passes in any span.

use super::counter::{Count, MAX_SPENT};
use crate::clock::FOREVER;
use crate::quota::Rate;

/// The tick at which the bucket is full.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket(pub(crate) u128);

#[inline(always)]
fn tick(rate: &Rate, time: u64) -> u128 {
    u128::from(time) * u128::from(rate.count)
}

#[inline(always)]
fn ticks_for(rate: &Rate, tokens: u64) -> u128 {
    u128::from(tokens) * u128::from(rate.period)
}

#[inline(always)]
fn div_ceil(ticks: u128, by: u64) -> u64 {
    // The wide division is a library call, and several times slower.
    match u64::try_from(ticks) {
        Ok(ticks) => ticks.div_ceil(by.max(1)).min(FOREVER),
        Err(_) => ticks.div_ceil(by.max(1).into()).min(FOREVER.into()) as u64,
    }
}

impl Bucket {
    pub(super) fn full_at(rate: &Rate, time: u64) -> Self {
        Self(tick(rate, time))
    }

    /// Keeps the tokens that are spent, fractions too, up to the new capacity.
    pub(super) fn convert(&mut self, old: &Rate, new: &Rate, now: u64) {
        let (missing, token) = (self.missing(old, now), u128::from(old.period));
        let whole = (missing / token).min(new.capacity.into()) as u64;
        let fraction = (missing % token * u128::from(new.period)).div_ceil(token);
        let missing = (ticks_for(new, whole) + fraction).min(ticks_for(new, new.capacity));
        self.0 = tick(new, now) + missing;
    }

    #[inline(always)]
    fn short_of(&self, rate: &Rate, now: u64, cost: u64) -> u128 {
        let wanted = self.missing(rate, now) + ticks_for(rate, cost);
        wanted.saturating_sub(ticks_for(rate, rate.capacity))
    }

    #[inline(always)]
    pub(super) fn missing(&self, rate: &Rate, now: u64) -> u128 {
        self.0.saturating_sub(tick(rate, now))
    }
}

impl Count for Bucket {
    #[inline(always)]
    fn earliest(&self, rate: &Rate, now: u64, cost: u64) -> u64 {
        match self.short_of(rate, now, cost) {
            0 => now,
            short => now + div_ceil(short, rate.count),
        }
    }

    #[inline(always)]
    fn fits(&self, rate: &Rate, now: u64, cost: u64) -> bool {
        self.short_of(rate, now, cost) == 0
    }

    #[inline(always)]
    fn charge(&mut self, rate: &Rate, now: u64, cost: u64) {
        const MAX_TICK: u128 = 1 << 125;
        self.0 = (self.0.max(tick(rate, now)) + ticks_for(rate, cost)).min(MAX_TICK);
    }

    fn refund(&mut self, rate: &Rate, now: u64, amount: u64, lapses_at: u64) {
        let still_owed = tick(rate, lapses_at.saturating_sub(now));
        self.0 = self.0.saturating_sub(ticks_for(rate, amount).min(still_owed));
    }

    #[inline(always)]
    fn spent(&self, rate: &Rate, now: u64) -> u64 {
        div_ceil(self.missing(rate, now), rate.period).min(MAX_SPENT)
    }

    #[inline(always)]
    fn fresh_at(&self, rate: &Rate, now: u64) -> u64 {
        now + div_ceil(self.missing(rate, now), rate.count)
    }
}
