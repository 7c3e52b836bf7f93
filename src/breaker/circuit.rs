//! One circuit breaker's states: closed, open, and half-open.

use crate::error::{ConfigError, require};
use crate::monitor::snapshot::BreakerState;
use crate::time::{Span, Timestamp};

/// The window slides in this many steps.
const BUCKETS: usize = 10;
/// Probes that have not ended after this long are given up, and new ones are let through.
const PROBE_TIMEOUT: Span = Span::secs(60);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Thresholds {
    pub(crate) failure_rate: f64,
    pub(crate) slow: Option<SlowCalls>,
    pub(crate) window: Span,
    pub(crate) min_calls: u32,
    pub(crate) open_for: Span,
    pub(crate) probes: u32,
}

/// The breaker opens when the share `rate` of calls take `after` or longer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlowCalls {
    pub(crate) after: Span,
    pub(crate) rate: f64,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            failure_rate: 0.5,
            slow: None,
            window: Span::secs(10),
            min_calls: 20,
            open_for: Span::secs(5),
            probes: 3,
        }
    }
}

impl Thresholds {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let shares = [
            ("failure_rate", Some(self.failure_rate)),
            ("slow_calls", self.slow.map(|slow| slow.rate)),
        ];
        for (setting, share) in shares {
            let message = "a breaker's shares must be above 0 and at most 1, such as 0.5 for half";
            require(share.is_none_or(|share| share > 0.0 && share <= 1.0), setting, message)?;
        }
        let are_zero = [
            ("window", self.window.is_zero()),
            ("min_calls", self.min_calls == 0),
            ("open_for", self.open_for.is_zero()),
            ("probes", self.probes == 0),
        ];
        are_zero.into_iter().try_for_each(|(setting, is_zero)| {
            require(!is_zero, setting, &format!("a breaker's {setting} must be above zero"))
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallCounts {
    pub(super) calls: u32,
    pub(super) failed: u32,
    pub(super) slow: u32,
}

impl CallCounts {
    fn plus(self, other: Self) -> Self {
        Self {
            calls: self.calls.saturating_add(other.calls),
            failed: self.failed.saturating_add(other.failed),
            slow: self.slow.saturating_add(other.slow),
        }
    }

    fn has_bad_calls(self) -> bool {
        self.failed > 0 || self.slow > 0
    }

    fn trips(self, thresholds: &Thresholds) -> bool {
        let reaches = |count: u32, rate: f64| f64::from(count) >= rate * f64::from(self.calls);
        self.calls >= thresholds.min_calls
            && (reaches(self.failed, thresholds.failure_rate)
                || thresholds.slow.is_some_and(|slow| reaches(self.slow, slow.rate)))
    }
}

/// It counts a circuit's changes of phase. A call counts only in the generation that let it in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Generation(u64);

#[derive(Debug, Default)]
pub(super) struct Circuit {
    phase: Phase,
    changed_at: Timestamp,
    generation: Generation,
    pub(super) used_at: Timestamp,
    pub(super) served_at: Timestamp,
}

#[derive(Debug)]
enum Phase {
    Closed(Box<[Step; BUCKETS]>),
    Open,
    HalfOpen { in_flight: u32, passed: u32 },
}

/// The calls that ended in one step of the window. Steps are numbered from the epoch.
#[derive(Debug, Default)]
struct Step {
    number: u64,
    counts: CallCounts,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Closed(Box::default())
    }
}

impl Circuit {
    pub(super) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed(_) => BreakerState::Closed,
            Phase::Open => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    fn change(&mut self, phase: Phase, now: Timestamp) {
        (self.phase, self.changed_at, self.generation) =
            (phase, now, Generation(self.generation.0 + 1));
    }

    /// Lets a call in, or says how long to wait.
    pub(super) fn enter(
        &mut self,
        thresholds: &Thresholds,
        now: Timestamp,
    ) -> Result<Generation, Span> {
        let open_until = self.changed_at + thresholds.open_for;
        match &mut self.phase {
            Phase::Closed(_) => {}
            Phase::HalfOpen { in_flight, passed } if *in_flight + *passed < thresholds.probes => {
                *in_flight += 1
            }
            Phase::Open if now < open_until => return Err(open_until - now),
            Phase::HalfOpen { .. } if now < open_until.max(self.changed_at + PROBE_TIMEOUT) => {
                return Err(Span::SECOND);
            }
            _ => self.change(Phase::HalfOpen { in_flight: 1, passed: 0 }, now),
        }
        Ok(self.generation)
    }

    /// `call` is `None` if it says nothing of the service.
    pub(super) fn finish(
        &mut self,
        thresholds: &Thresholds,
        generation: Generation,
        call: Option<CallCounts>,
        now: Timestamp,
    ) {
        match (&mut self.phase, call) {
            _ if generation != self.generation => {}
            (Phase::Closed(steps), Some(call)) => {
                let number =
                    now.since_epoch() / (thresholds.window / BUCKETS as u64).max(Span::nanos(1));
                let step = &mut steps[number as usize % BUCKETS];
                *step = Step {
                    number,
                    counts: if step.number == number { step.counts.plus(call) } else { call },
                };
                // A good call can trip it only by bringing the calls up to the minimum.
                if call.has_bad_calls() || step.counts.calls <= thresholds.min_calls {
                    let recent = steps.iter().filter(|step| step.number + BUCKETS as u64 > number);
                    if recent
                        .fold(CallCounts::default(), |sum, step| sum.plus(step.counts))
                        .trips(thresholds)
                    {
                        self.change(Phase::Open, now);
                    }
                }
            }
            (Phase::HalfOpen { .. }, Some(call)) if call.has_bad_calls() => {
                self.change(Phase::Open, now)
            }
            (Phase::HalfOpen { in_flight, passed }, call) => {
                (*in_flight, *passed) =
                    (in_flight.saturating_sub(1), *passed + u32::from(call.is_some()));
                if *passed >= thresholds.probes {
                    self.change(Phase::default(), now);
                }
            }
            _ => {}
        }
    }
}
