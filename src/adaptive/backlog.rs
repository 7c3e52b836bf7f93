//! Tells a standing queue from a burst or a slow route, while nothing is limited.

use super::round::{Latency, Round};

/// So few in flight are never a backlog, whatever the ratios say.
pub(super) const FEW: f64 = 16.0;

/// A baseline from fewer requests may not have met the slow routes yet.
const SETTLED: f64 = 300.0;

#[derive(Debug, Default)]
pub(super) struct Watch {
    /// A moving share of replies that are slower than most unloaded ones.
    slowed: f64,
    last_reply_at: f64,
    /// The highest recent [`Latency::by_time`].
    worst: f64,
    /// Rounds in a row that looked like a backlog.
    backlogs: u32,
}

/// What a round shows.
pub(super) enum Finding {
    Backlog,
    /// It can go into the baseline.
    Unloaded,
    Unclear,
}

/// A round so far, against the baseline.
pub(super) struct Scene<'a> {
    pub(super) round: &'a Round,
    pub(super) base: &'a Latency,
    /// The higher of this round's and the last one's.
    pub(super) throughput: f64,
    pub(super) now: f64,
}

impl Scene<'_> {
    /// Whether `in_flight` is `times` what the throughput explains, and latency shows it.
    fn is_crowded(&self, in_flight: f64, times: f64) -> bool {
        in_flight > times * self.throughput * self.base.target() + FEW
            && self.round.mean(self.now) > 1.5 * self.base.target()
    }
}

impl Watch {
    pub(super) fn on_reply(&mut self, base: &Latency, latency: f64, now: f64) {
        self.slowed += (f64::from(latency > 1.3 * base.upper_quartile) - self.slowed) / 32.0;
        self.last_reply_at = now;
    }

    fn start_over(&mut self) {
        (self.worst, self.backlogs) = (0.0, 0);
    }

    fn are_most_slow(&self, Scene { base, now, .. }: &Scene<'_>) -> bool {
        self.slowed > 0.5 || *now > self.last_reply_at + 20.0 * base.target()
    }

    /// A flood must not have to wait for the round to end.
    pub(super) fn is_flood(&mut self, scene: &Scene<'_>, in_flight: u32) -> bool {
        let is_flood = self.are_most_slow(scene) && scene.is_crowded(in_flight.into(), 6.0);
        if is_flood {
            self.start_over();
        }
        is_flood
    }

    pub(super) fn end_round(&mut self, scene: &Scene<'_>, latency: &Latency) -> Finding {
        let Scene { round, base, .. } = scene;
        // A queue that few requests pass, as behind a cache, looks like a slow route, but for its
        // latency rising until they time out.
        let is_worsening = latency.mean > base.target()
            && (latency.by_time() > 1.05 * self.worst || round.is_timing_out());
        self.worst = latency.by_time().max(0.95 * self.worst);
        let is_backlog = (is_worsening || self.are_most_slow(scene))
            && scene.is_crowded(round.fewest_in_flight, 2.0);
        self.backlogs = if is_backlog { self.backlogs + 1 } else { 0 };
        let is_plain = self.are_most_slow(scene) || round.is_timing_out();
        // A baseline from few requests may be too low, and must not shut out the rounds that show it.
        let doubt = (0.2 + 3.0 / base.count.sqrt()) * base.spread().min(1.0);
        let is_quick = latency.upper_quartile < 1.15 * base.upper_quartile * (1.0 + doubt);
        if self.backlogs >= if is_plain { 2 } else { 3 } {
            self.start_over();
            Finding::Backlog
        } else if is_quick && !(is_worsening && base.count > SETTLED) {
            Finding::Unloaded
        } else {
            Finding::Unclear
        }
    }
}
