//! A circuit breaker's states: closed, open, and half-open.

use crate::clock::SECOND;

/// The window slides in this many steps.
const BUCKETS: usize = 10;
const PROBE_PATIENCE: u64 = 60 * SECOND;

/// Where a circuit breaker stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BreakerState {
    /// Requests pass.
    Closed,
    /// Requests are refused.
    Open,
    /// A few probes pass, to see whether the service has recovered.
    HalfOpen,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Thresholds {
    pub(crate) failure_rate: f64,
    /// How long a slow call takes, and the share of them that opens the breaker.
    pub(crate) slow: Option<(u64, f64)>,
    pub(crate) window: u64,
    pub(crate) min_calls: u32,
    pub(crate) open_for: u64,
    pub(crate) probes: u32,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            failure_rate: 0.5,
            slow: None,
            window: 10 * SECOND,
            min_calls: 20,
            open_for: 5 * SECOND,
            probes: 3,
        }
    }
}

/// How a call went, or `None` if that says nothing.
pub(crate) type Call = Option<Counts>;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) calls: u32,
    pub(crate) failed: u32,
    pub(crate) slow: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Circuit {
    phase: Phase,
    changed_at: u64,
    /// Calls that were let in before the last change of phase are not counted after it.
    changes: u64,
    pub(crate) used_at: u64,
    pub(crate) served_at: u64,
}

#[derive(Debug)]
enum Phase {
    /// Each bucket has the number of its step of time.
    Closed(Box<[(u64, Counts); BUCKETS]>),
    Open,
    HalfOpen {
        out: u32,
        passed: u32,
    },
}

impl Default for Phase {
    fn default() -> Self {
        Self::Closed(Box::default())
    }
}

impl Circuit {
    pub(crate) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed(_) => BreakerState::Closed,
            Phase::Open => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    fn change(&mut self, phase: Phase, now: u64) {
        (self.phase, self.changed_at, self.changes) = (phase, now, self.changes + 1);
    }

    /// A pass to hand to [`Circuit::finish`], or how long to wait.
    pub(crate) fn enter(&mut self, thresholds: &Thresholds, now: u64) -> Result<u64, u64> {
        let ends_at = self.changed_at + thresholds.open_for;
        match &mut self.phase {
            Phase::Closed(_) => {}
            Phase::HalfOpen { out, passed } if *out + *passed < thresholds.probes => {
                *out += 1;
            }
            Phase::Open if now < ends_at => return Err(ends_at - now),
            // Probes that hang must not keep it from trying again, nor slow ones from counting.
            Phase::HalfOpen { .. }
                if now < self.changed_at + PROBE_PATIENCE.max(thresholds.open_for) =>
            {
                return Err(SECOND);
            }
            _ => self.change(Phase::HalfOpen { out: 1, passed: 0 }, now),
        }
        Ok(self.changes)
    }

    pub(crate) fn finish(&mut self, thresholds: &Thresholds, pass: u64, call: Call, now: u64) {
        match (&mut self.phase, call) {
            _ if pass != self.changes => {}
            (Phase::Closed(buckets), Some(call)) => {
                let step = now / (thresholds.window / BUCKETS as u64).max(1);
                let (number, counts) = &mut buckets[step as usize % BUCKETS];
                *counts = if *number == step { counts.plus(call) } else { call };
                *number = step;
                if call.failed + call.slow > 0 || counts.calls <= thresholds.min_calls {
                    let recent =
                        buckets.iter().filter(|(number, _)| number + BUCKETS as u64 > step);
                    if recent
                        .fold(Counts::default(), |sum, (_, counts)| sum.plus(*counts))
                        .trips(thresholds)
                    {
                        self.change(Phase::Open, now);
                    }
                }
            }
            (Phase::HalfOpen { .. }, Some(call)) if call.failed + call.slow > 0 => {
                self.change(Phase::Open, now)
            }
            (Phase::HalfOpen { out, passed }, call) => {
                (*out, *passed) = (out.saturating_sub(1), *passed + u32::from(call.is_some()));
                if *passed >= thresholds.probes {
                    self.change(Phase::default(), now);
                }
            }
            _ => {}
        }
    }
}

impl Counts {
    fn plus(self, other: Self) -> Self {
        Self {
            calls: self.calls.saturating_add(other.calls),
            failed: self.failed.saturating_add(other.failed),
            slow: self.slow.saturating_add(other.slow),
        }
    }

    fn trips(self, thresholds: &Thresholds) -> bool {
        let reaches = |count: u32, rate: f64| f64::from(count) >= rate * f64::from(self.calls);
        self.calls >= thresholds.min_calls
            && (reaches(self.failed, thresholds.failure_rate)
                || thresholds.slow.is_some_and(|(_, rate)| reaches(self.slow, rate)))
    }
}
