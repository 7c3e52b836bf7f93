//! Tells time-outs that a queue causes from those of a route that hangs.
//!
//! A queue serves its requests only just in time before they time out. A dead dependency or a long
//! poll does not, and less load would not help it. Its requests say nothing of latency.

use super::line::Line;
use crate::adaptive::{Sample, Signal};

#[derive(Debug, Default)]
pub(super) struct TimeOuts {
    pub(super) line: Line,
    /// A moving share of all replies.
    share: f64,
    /// Requests admitted until then are of a queue that is being drained.
    drained_from: f64,
    /// Until then, one has hung of late.
    hung_until: f64,
}

impl TimeOuts {
    /// True if it hung. Whatever ends unserved after `late` counts as a time-out, because after a
    /// long queue a cancellation can seem quick.
    pub(super) fn on_sample(&mut self, sample: &Sample, late: f64, now: f64) -> bool {
        let (latency, is_served) = (sample.latency.as_secs_f64(), sample.signal == Signal::Served);
        if sample.admitted_at.as_secs_f64() <= self.drained_from || !(is_served || latency > late) {
            return false;
        }
        self.share += (f64::from(!is_served) - self.share) / 32.0;
        if is_served {
            self.line.on_served(latency, now);
            return false;
        }
        let has_hung =
            !self.are_most() && self.line.queue().is_none_or(|queued| 0.75 * latency > queued);
        if has_hung {
            self.hung_until = self.hung_until.max(now + latency);
        }
        has_hung
    }

    pub(super) fn on_drain(&mut self, now: f64) {
        (self.drained_from, self.line) = (now, Line::default());
    }

    pub(super) fn has_any_hung(&self, now: f64) -> bool {
        now < self.hung_until
    }

    /// Then the service has collapsed or is down, which only a low limit can tell apart.
    pub(super) fn are_most(&self) -> bool {
        self.share > 0.5
    }
}
