//! The default controller, after BBR: the limit is the delivery rate times a target latency.
//!
//! With throughput X at the limit and an unloaded latency m, X m requests keep the service just
//! busy. The limit aims at X T, where the target T allows a little queueing above m.

use std::time::Duration;

use super::errors::Errors;
use super::round::{Latency, Round};
use super::{Controller, MAX_LIMIT, Sample, Signal};

/// A probe runs at this share of X m, so that no queue is left to hide the unloaded latency.
const DRAIN: f64 = 0.75;
/// A probe costs throughput, so there is one in this many rounds unless latency calls for it;
/// in up to twice as many for an uneven service, whose probes are longer.
const ROUNDS_TO_A_PROBE: f64 = 30.0;
/// So few in flight are never a backlog, whatever the ratios say.
const FEW: f64 = 16.0;

/// Refuses nothing until a backlog stands or errors rise. Then it holds the service just past its
/// best throughput, and checks the unloaded latency now and then by running a little under it.
#[derive(Debug)]
pub struct Bbr {
    phase: Phase,
    limit: f64,
    round: Round,
    /// The unloaded latency.
    base: Option<Latency>,
    /// The last round's.
    throughput: f64,
    /// A moving share of replies that are slower than most unloaded ones. A mean that rises
    /// while this does not is a slow route, and no queue.
    slowed: f64,
    last_sample_at: f64,
    errors: Errors,
    /// Arrivals and refusals since a time, for telling when the overload is over.
    calm: (f64, f64, f64),
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Open {
        backlogs: u32,
    },
    Limiting {
        rounds: u32,
        too_slow: u32,
        unloaded: u32,
        good_limit: f64,
    },
    /// With the latency before it, and the service's throughput when it is busy.
    Probing {
        before: f64,
        capacity: f64,
        resume_at: Option<f64>,
    },
}

impl Default for Bbr {
    fn default() -> Self {
        Self {
            phase: Phase::Open { backlogs: 0 },
            limit: MAX_LIMIT,
            // The first requests find the service empty, however hard they come.
            round: Round::new(-1e-9, FEW, 0.0),
            base: None,
            throughput: 0.0,
            slowed: 0.0,
            last_sample_at: 0.0,
            errors: Errors::default(),
            calm: (0.0, 0.0, 0.0),
        }
    }
}

/// An even service has little room in its tail, and an uneven one needs a queue to stay busy.
fn target(base: &Latency) -> f64 {
    base.mean * (1.1 + (0.8 * base.tail).min(1.0))
}

impl Bbr {
    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open { .. })
    }

    fn next_round(&mut self, now: f64) {
        let base = self.base.unwrap_or_default();
        // A probe's error stays in the baseline for long, so it takes more care.
        let is_probe = matches!(self.phase, Phase::Probing { .. });
        let care = if is_probe { 60.0 } else { 40.0 };
        let requests =
            self.base.map_or(FEW, |base| (FEW + care * base.spread().powi(2)).min(6.0 * care));
        // A probe's span goes by while the queue drains, so a large service must ask for its due.
        let requests = if is_probe { requests.max(0.5 * self.limit) } else { requests };
        let span = if self.is_open() { 2.0 } else { 1.0 } * base.mean;
        self.round = Round::new(now, requests.min(FEW.max(16.0 * self.limit)), span);
    }

    fn open(&mut self) {
        (self.phase, self.limit) = (Phase::Open { backlogs: 0 }, MAX_LIMIT);
        self.errors.stop_limiting();
    }

    fn limit_to(&mut self, limit: f64) {
        self.limit = limit.clamp(1.0, MAX_LIMIT);
        self.phase =
            Phase::Limiting { rounds: 0, too_slow: 0, unloaded: 0, good_limit: self.limit };
    }

    fn probe(&mut self, base: &Latency, before: f64, capacity: f64, resume_at: Option<f64>) {
        self.limit = (DRAIN * capacity * base.mean).min(DRAIN * self.limit).floor().max(1.0);
        self.phase = Phase::Probing { before, capacity, resume_at };
    }

    /// Whether most requests are slow, and `in_flight` is `times` what the throughput explains.
    fn is_backlog(&self, base: &Latency, in_flight: f64, times: f64, now: f64) -> bool {
        let throughput = self.throughput.max(self.round.throughput(now));
        in_flight > times * throughput * target(base) + FEW
            && (self.slowed > 0.5 || now > self.last_sample_at + 20.0 * target(base))
            && self.round.mean(now) > 1.5 * target(base)
    }

    /// A flood must not have to wait for the round to end.
    fn watch_for_flood(&mut self, in_flight: u32, now: f64) {
        if let Some(base) = self
            .base
            .filter(|base| self.is_open() && self.is_backlog(base, in_flight.into(), 6.0, now))
        {
            self.start_limiting(&base, now);
            self.next_round(now);
        }
    }

    fn start_limiting(&mut self, base: &Latency, now: f64) {
        self.throughput = self.throughput.max(self.round.throughput(now));
        self.calm = (now, 0.0, 0.0);
        self.probe(base, f64::MAX, self.throughput, None);
    }

    fn end_round(&mut self, now: f64) {
        let latency = self.round.latency(now);
        let throughput = self.round.throughput(now);
        self.errors.end_round(&self.round);
        match (self.base, latency, self.phase) {
            (None, ..) | (_, None, _) => self.base = self.base.or(latency),
            (Some(base), Some(latency), Phase::Open { backlogs }) => {
                self.end_open_round(base, latency, backlogs, now)
            }
            (Some(base), Some(latency), Phase::Limiting { .. }) => {
                self.adjust(base, latency, throughput)
            }
            (Some(base), Some(latency), Phase::Probing { before, capacity, resume_at }) => {
                self.end_probe(base, latency, before, capacity, resume_at);
            }
        }
        self.throughput = throughput;
        self.reopen_if_calm(now);
        self.next_round(now);
    }

    fn end_open_round(&mut self, mut base: Latency, latency: Latency, backlogs: u32, now: f64) {
        let is_backlog = self.is_backlog(&base, self.round.fewest_in_flight, 2.0, now);
        self.phase = Phase::Open { backlogs: if is_backlog { backlogs + 1 } else { 0 } };
        if is_backlog && backlogs > 0 {
            self.start_limiting(&base, now);
        } else if latency.upper_quartile
            < 1.15 * base.upper_quartile * (1.0 + 0.3 * base.spread().min(1.0))
        {
            base.blend(&latency, 0.0);
            self.base = Some(base);
        }
    }

    fn adjust(&mut self, base: Latency, latency: Latency, throughput: f64) {
        let Phase::Limiting { rounds, too_slow, unloaded, good_limit } = self.phase else { return };
        let ratio = target(&base) / latency.mean;
        let too_slow = if ratio < 0.75 { too_slow + 1 } else { 0 };
        let unloaded = if latency.mean < 1.03 * base.mean { unloaded + 1 } else { 0 };
        let good_limit = good_limit.max(self.limit.min(throughput * target(&base)));
        // Either there is less capacity or the service is slower, and only a probe can tell.
        let has_sunk = self.limit < 0.65 * good_limit;
        let is_in_use = self.round.most_in_flight >= 0.75 * self.limit.floor();
        self.phase = Phase::Limiting { rounds: rounds + 1, too_slow, unloaded, good_limit };
        if too_slow >= 2
            || has_sunk
            || (f64::from(rounds) >= ROUNDS_TO_A_PROBE * (1.0 + base.tail.min(1.0))
                && is_in_use
                && !self.errors.has_ceiling())
        {
            return self.probe(&base, latency.mean, throughput, Some(good_limit));
        }

        // A noisy measure is followed only part of the way.
        let step = ratio.clamp(0.5, 2.0).powf(if base.spread() > 0.3 { 0.6 } else { 1.0 });
        let mut limit = self.limit * step;
        // Near capacity the queue is often empty, which hides a limit that is too high.
        limit = limit.min(
            (1.02 * throughput.max(self.throughput) * target(&base) + 0.5 + 1.5 * base.tail)
                .max(0.85 * self.limit),
        );
        if unloaded >= 2 && base.spread() <= 0.3 {
            limit = limit.max(self.limit * 1.3).max(self.limit + 1.0);
        }
        let limit = self.errors.cap(limit);
        if limit < self.limit || is_in_use {
            self.limit = limit.clamp(1.0, MAX_LIMIT);
        }
    }

    fn end_probe(
        &mut self,
        mut base: Latency,
        latency: Latency,
        before: f64,
        capacity: f64,
        resume_at: Option<f64>,
    ) {
        let chance = 1.04 + 2.0 * base.spread().max(latency.spread()) / latency.count.sqrt();
        let (is_lower, is_higher) =
            (latency.mean * chance < base.mean, latency.mean > base.mean * chance);
        if is_lower || (is_higher && latency.mean * chance >= before) {
            base = latency;
        } else if !is_higher {
            base.blend(&latency, 0.2);
        }
        self.base = Some(base);
        if (is_lower || is_higher) && latency.mean * chance < before && self.limit > 1.0 {
            // Latency is still falling, so there may be a queue yet.
            self.probe(&base, latency.mean, capacity, resume_at.filter(|_| is_higher));
        } else {
            let fitting = capacity * target(&base);
            self.limit_to(
                resume_at.map_or(
                    fitting,
                    |limit| if is_higher { limit } else { limit.min(1.2 * fitting) },
                ),
            );
        }
    }

    fn watch_errors(&mut self, now: f64) {
        if let Some(limit) = self.errors.cut(&self.round, (!self.is_open()).then_some(self.limit)) {
            if self.is_open() {
                self.calm = (now, 0.0, 0.0);
            }
            self.limit_to(limit);
            self.next_round(now);
        }
    }

    fn reopen_if_calm(&mut self, now: f64) {
        let (since, arrivals, refusals) = self.calm;
        if arrivals >= 400.0 && now >= since + 25.0 * self.base.map_or(0.0, |base| base.mean) {
            self.calm = (now, 0.0, 0.0);
            if refusals < 0.01 * arrivals && !self.is_open() {
                self.open();
            }
        }
    }

    fn in_terms_of_base(&self, seconds: impl FnOnce(Latency) -> f64) -> Duration {
        let seconds = self.base.filter(|_| !self.is_open()).map_or(0.0, seconds);
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }
}

impl Controller for Bbr {
    fn limit(&self) -> u32 {
        if self.is_open() { u32::MAX } else { self.limit.round() as u32 }
    }

    fn on_sample(&mut self, sample: Sample) {
        let (latency, now) =
            (sample.latency.as_secs_f64(), (sample.admitted_at + sample.latency).as_secs_f64());
        let slow = self.base.as_ref().map_or(f64::MAX, target);
        self.round.on_sample(&sample, slow);
        if let Some(base) = self.base.filter(|_| sample.signal == Signal::Served || latency > slow)
        {
            self.slowed += (f64::from(latency > 1.3 * base.upper_quartile) - self.slowed) / 32.0;
            self.last_sample_at = now;
        }
        if sample.signal != Signal::Ignore
            && self.errors.on_reply(sample.signal == Signal::Overload && latency <= slow)
        {
            self.open();
            self.next_round(now);
        }
        if sample.signal == Signal::Overload && latency <= slow {
            self.watch_errors(now);
        }
        if self.round.is_over() {
            self.watch_errors(now);
        }
        if self.round.is_over() {
            self.end_round(now);
        }
    }

    fn on_admit(&mut self, now: Duration, in_flight: u32) {
        self.calm.1 += 1.0;
        self.round.on_admit(now.as_secs_f64(), in_flight);
        self.watch_for_flood(in_flight, now.as_secs_f64());
    }

    fn on_refuse(&mut self) {
        self.calm = (self.calm.0, self.calm.1 + 1.0, self.calm.2 + 1.0);
    }

    fn on_late_failure(&mut self) {
        self.round.failures += 1.0;
    }

    fn max_wait(&self) -> Duration {
        self.in_terms_of_base(|base| {
            (0.15 + (1.5 + 2.0 * base.tail.min(1.0)) / self.limit.max(4.0)) * target(&base)
        })
    }

    /// Without it the workers of an even service fall into step, and requests wait between steps.
    fn spacing(&self) -> Duration {
        self.in_terms_of_base(|base| base.mean / (self.limit * (1.0 + base.tail)))
    }
}
