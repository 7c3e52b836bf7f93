//! Tells time-outs that a queue causes from those of a route that hangs.
//!
//! A queue serves its requests only just in time before they time out. A dead dependency or a long
//! poll does not, and less load would not help it. Its requests say nothing of latency, and the limit
//! must leave room for them.

#[derive(Debug, Default)]
pub(super) struct TimeOuts {
    /// A moving mean of the slow requests that were served, and when one was last above it.
    slow: (f64, f64),
    /// A moving share of all replies.
    share: f64,
    /// About how many hang now, as of a time, and for how long each does.
    hanging: f64,
    counted_at: f64,
    hang_time: f64,
}

impl TimeOuts {
    pub(super) fn on_served(&mut self, latency: f64, now: f64) {
        self.share -= self.share / 32.0;
        let (slow, since) = self.slow;
        if now > since + 5.0 * slow {
            self.slow = (latency.max(0.7 * slow), now);
        } else {
            // Quick replies, however many, hardly move it, and nor does one outlier.
            let weight = (latency / slow).min(1.0).powi(2) / 16.0;
            self.slow =
                (slow + weight * (latency - slow), if latency > slow { now } else { since });
        }
        self.advance(now);
    }

    /// True if it hung.
    pub(super) fn on_time_out(&mut self, latency: f64, now: f64) -> bool {
        self.share += (1.0 - self.share) / 32.0;
        self.advance(now);
        let hung = self.is_hung(latency);
        if hung {
            (self.hanging, self.hang_time) = (self.hanging + 1.0, latency);
        }
        hung
    }

    /// By Little's law, each that hung stands for one that hangs, for as long again.
    fn advance(&mut self, now: f64) {
        if self.hanging > 0.0 {
            self.hanging *= ((self.counted_at - now) / self.hang_time).exp();
            self.hanging = if self.hanging < 0.1 { 0.0 } else { self.hanging };
        }
        self.counted_at = now;
    }

    /// Whether a request of this age is taken to hang.
    pub(super) fn is_hung(&self, age: f64) -> bool {
        !self.are_most() && 0.85 * age > self.slow.0
    }

    /// Then the service has collapsed or is down, which only a low limit can tell apart.
    pub(super) fn are_most(&self) -> bool {
        self.share > 0.5
    }

    pub(super) fn hanging(&self) -> u32 {
        self.hanging as u32
    }
}
