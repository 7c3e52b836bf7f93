//! How long to wait before each attempt.

use std::time::Duration;

use crate::time::Span;

/// A schedule of delays. It works alone too, as for spreading periodic jobs.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::client::Backoff;
/// let backoff = Backoff::fibonacci(Duration::from_secs(1), Duration::from_secs(60));
/// let seconds = backoff.without_jitter().delays().map(|delay| delay.as_secs());
/// assert!(seconds.take(6).eq([1, 1, 2, 3, 5, 8]));
/// ```
///
/// Jitter makes each delay from half to one and a half times as long, and never more than the cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Backoff {
    growth: Growth,
    first: Duration,
    cap: Duration,
    jitter: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Growth {
    Constant,
    Exponential,
    Fibonacci,
}

/// Exponential from 100 ms, up to 10 s.
impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(100), Duration::from_secs(10))
    }
}

impl Backoff {
    /// `first`, then twice as long each time, up to `cap`.
    pub fn exponential(first: Duration, cap: Duration) -> Self {
        Self { growth: Growth::Exponential, first, cap, jitter: true }
    }

    /// 1, 1, 2, 3, 5, 8 … times `unit`, up to `cap`.
    pub fn fibonacci(unit: Duration, cap: Duration) -> Self {
        Self { growth: Growth::Fibonacci, ..Self::exponential(unit, cap) }
    }

    /// `delay` each time.
    pub fn constant(delay: Duration) -> Self {
        Self { growth: Growth::Constant, ..Self::exponential(delay, Duration::MAX) }
    }

    /// Exact delays. A server's hint is then followed exactly too.
    pub fn without_jitter(self) -> Self {
        Self { jitter: false, ..self }
    }

    /// The delay after the failure with this number, counted from 0.
    pub fn delay(&self, failure: u32) -> Duration {
        let factor = match self.growth {
            Growth::Constant => 1,
            Growth::Exponential => 2_u32.saturating_pow(failure),
            Growth::Fibonacci => {
                (0..failure.min(64)).fold((1_u32, 1), |(a, b), _| (b, a.saturating_add(b))).0
            }
        };
        let delay = self.first.saturating_mul(factor).min(self.cap);
        let longest = delay.saturating_add(delay / 2).min(self.cap);
        if self.jitter {
            (delay / 2).saturating_add(self.up_to(longest - delay / 2))
        } else {
            delay
        }
    }

    /// Every delay in turn, without end.
    pub fn delays(self) -> impl Iterator<Item = Duration> {
        std::iter::successors(Some(0_u32), |failure| Some(failure.saturating_add(1)))
            .map(move |failure| self.delay(failure))
    }

    pub(super) fn up_to(&self, most: Duration) -> Duration {
        Duration::from_nanos(if self.jitter {
            fastrand::u64(..=Span::from(most).as_nanos())
        } else {
            0
        })
    }
}
