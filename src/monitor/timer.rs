//! Times a request for whatever learns from it: a controller, a breaker, a pressure gauge.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::Clock;
use crate::concurrency::adaptive::controller::Signal;
use crate::outcome::Outcome;

pub(crate) type Classify = Arc<dyn Fn(Outcome) -> Signal + Send + Sync>;

/// A cancellation is a time-out if it comes after this many times the usual latency.
const TIMED_OUT_AFTER: u64 = 4;

/// Tells what outcomes and cancellations mean.
pub(crate) struct Classifier {
    pub(crate) clock: Clock,
    classifier: Option<Classify>,
    usual_latency: AtomicU64,
}

/// How a timed request ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    /// What the listener gave when the watch was started.
    pub(crate) note: [u64; 2],
    pub(crate) started: u64,
    pub(crate) now: u64,
    pub(crate) signal: Signal,
    /// `None` for a cancellation.
    pub(crate) outcome: Option<Outcome>,
    /// A second report: a gRPC call that seemed served at its head has failed in its trailers.
    pub(crate) is_late: bool,
}

pub(crate) trait Listener: Send + Sync + 'static {
    fn judge(&self) -> &Classifier;

    fn hear(&self, lap: Completion);
}

/// Reports exactly once. Dropping it reports a cancellation.
pub struct RequestTimer {
    listener: Arc<dyn Listener>,
    note: [u64; 2],
    started: u64,
    is_stopped: bool,
}

impl Completion {
    pub(crate) fn latency(&self) -> u64 {
        self.now.saturating_sub(self.started)
    }
}

impl Classifier {
    pub(crate) fn new(clock: &Clock, classifier: Option<Classify>) -> Self {
        Self { clock: clock.clone(), classifier, usual_latency: AtomicU64::new(0) }
    }

    fn signal(&self, outcome: Option<Outcome>, latency: u64) -> Signal {
        let usual = self.usual_latency.load(Relaxed);
        let Some(outcome) = outcome else {
            // With nothing served yet, anything over a second is taken for a time-out.
            let limit = if usual == 0 {
                crate::clock::SECOND
            } else {
                usual.saturating_mul(TIMED_OUT_AFTER)
            };
            return if latency >= limit { Signal::Overload } else { Signal::Ignore };
        };
        let signal = self.classify(outcome);
        if signal == Signal::Served {
            // Each reply can raise it by little, so that it lags far behind a growing queue.
            let next = if usual == 0 {
                latency
            } else {
                usual - usual / 256 + latency.min(8 * usual) / 256
            };
            self.usual_latency.store(next.max(256), Relaxed);
        }
        signal
    }

    fn classify(&self, outcome: Outcome) -> Signal {
        self.classifier.as_ref().map_or_else(|| outcome.signal(), |classify| classify(outcome))
    }
}

impl RequestTimer {
    pub(crate) fn start(listener: Arc<dyn Listener>, note: [u64; 2], started: u64) -> Self {
        Self { listener, note, started, is_stopped: false }
    }

    /// The first call gives the sample. A later one can only add a failure.
    pub(crate) fn stop(&mut self, outcome: Option<Outcome>) {
        let (judge, is_late) = (self.listener.judge(), self.is_stopped);
        if is_late && outcome.is_none_or(|outcome| judge.classify(outcome) != Signal::Overload) {
            return;
        }
        self.is_stopped = true;
        let (note, started, now) = (self.note, self.started, judge.clock.now());
        let signal = judge.signal(outcome, now.saturating_sub(started));
        self.listener.hear(Completion { note, started, now, signal, outcome, is_late });
    }
}

impl Drop for RequestTimer {
    fn drop(&mut self) {
        self.stop(None);
    }
}

opaque_debug!(Classifier, RequestTimer);
