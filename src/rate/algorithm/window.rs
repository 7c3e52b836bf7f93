//! The fixed window: a count that starts over when the window ends.
//!
//! At most `count` passes in a window, so twice that can pass around a window's edge. Debt
//! ends with its window.

use super::calendar::next_billing_day;
use super::counter::{Count, MAX_SPENT};
use crate::clock::{FOREVER, SECOND};
use crate::quota::{Alignment, Rate, Shape};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    ends_at: u64,
    spent: u64,
}

impl Window {
    pub(super) fn spent_until(spent: u64, ends_at: u64) -> Self {
        Self { ends_at, spent }
    }

    /// Moves what is spent into the window that `new` has at this time.
    pub(super) fn convert(&mut self, new: &Rate, now: u64) {
        if now < self.ends_at {
            let end = end_of_window(new, now);
            let anchored = new.shape == Shape::Window(Alignment::FirstRequest);
            self.ends_at = if anchored { end.min(self.ends_at) } else { end };
        }
    }

    #[inline]
    pub(crate) fn to_bits(self) -> u128 {
        u128::from(self.spent) << 64 | u128::from(self.ends_at)
    }

    #[inline]
    pub(crate) fn from_bits(bits: u128) -> Self {
        Self { ends_at: bits as u64, spent: (bits >> 64) as u64 }
    }
}

impl Count for Window {
    #[inline]
    fn earliest(&self, rate: &Rate, now: u64, cost: u64) -> u64 {
        let spent = self.spent(rate, now);
        if spent.saturating_add(cost) <= rate.count {
            return now;
        }
        let ends_at = if now < self.ends_at { self.ends_at } else { end_of_window(rate, now) };
        let left_over = cost - rate.count.saturating_sub(spent);
        let whole_windows = left_over.saturating_sub(1) / rate.count;
        ends_at.saturating_add(whole_windows.saturating_mul(rate.period))
    }

    #[inline]
    fn charge(&mut self, rate: &Rate, now: u64, cost: u64) {
        if now >= self.ends_at && cost > 0 {
            *self = Self { ends_at: end_of_window(rate, now), spent: 0 };
        }
        self.spent = self.spent.saturating_add(cost).min(MAX_SPENT);
    }

    fn refund(&mut self, _: &Rate, _: u64, amount: u64, lapses_at: u64) {
        if lapses_at == self.ends_at {
            self.spent = self.spent.saturating_sub(amount);
        }
        // A window with nothing in it was never opened.
        if self.spent == 0 {
            self.ends_at = 0;
        }
    }

    #[inline]
    fn spent(&self, _: &Rate, now: u64) -> u64 {
        if now < self.ends_at { self.spent } else { 0 }
    }

    #[inline]
    fn fresh_at(&self, _: &Rate, now: u64) -> u64 {
        self.ends_at.max(now)
    }
}

fn end_of_window(rate: &Rate, now: u64) -> u64 {
    match rate.shape {
        Shape::Window(Alignment::Clock { offset }) => {
            let local = i128::from(now) + i128::from(offset) * 60 * i128::from(SECOND);
            now + rate.period - local.rem_euclid(rate.period.into()) as u64
        }
        Shape::Window(Alignment::Month { offset, day }) => {
            end_of_month(now, i64::from(offset) * 60, day)
        }
        _ => now + rate.period,
    }
}

fn end_of_month(now: u64, offset_seconds: i64, billing_day: u8) -> u64 {
    const DAY: i64 = 86_400;
    let today = ((now / SECOND) as i64 + offset_seconds).div_euclid(DAY);
    let seconds = next_billing_day(today, billing_day) * DAY - offset_seconds;
    (seconds as u64).saturating_mul(SECOND).min(FOREVER)
}
