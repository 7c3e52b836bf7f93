//! The default controller, after BBR: the limit is the delivery rate times a target latency.
//!
//! With throughput X at the limit and an unloaded latency m, X m requests keep the service just
//! busy. The limit aims at X T, where the target T allows a little queueing above m.

use std::time::Duration;

use super::backlog::{FEW, Finding, Scene, Watch};
use super::errors::Errors;
use super::round::{Latency, Round, is_error, shows_latency};
use super::time_outs::TimeOuts;
use super::{Controller, MAX_LIMIT, Sample, Signal};

/// A probe runs at this share of X m, so that no queue is left to hide the unloaded latency.
const DRAIN: f64 = 0.75;
/// A probe costs throughput, so there is one in this many rounds unless latency calls for it;
/// in up to twice as many for an uneven service, whose probes are longer.
const ROUNDS_TO_A_PROBE: f64 = 30.0;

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
    watch: Watch,
    time_outs: TimeOuts,
    errors: Errors,
    /// Arrivals and refusals since a time, for telling when the overload is over.
    calm: (f64, f64, f64),
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Open,
    Limiting(Course),
    Probing(Probe),
}

/// How the rounds since the last probe went.
#[derive(Clone, Copy, Debug)]
struct Course {
    rounds_to_probe: f64,
    /// Rounds in a row that were too slow for chance.
    too_slow: u32,
    /// Rounds in a row under the target latency; negative if over it.
    streak: i32,
    /// Rounds in a row that showed no queue at all.
    unloaded: u32,
    /// The highest limit that the throughput bore out.
    good_limit: f64,
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    latency_before: f64,
    /// The service's throughput when it is busy.
    capacity: f64,
    resume_at: Option<f64>,
}

impl Default for Bbr {
    fn default() -> Self {
        Self {
            phase: Phase::Open,
            limit: MAX_LIMIT,
            // The first requests find the service empty, however hard they come.
            round: Round::new(-1e-9, FEW, 0.0),
            base: None,
            throughput: 0.0,
            watch: Watch::default(),
            time_outs: TimeOuts::default(),
            errors: Errors::default(),
            calm: (0.0, 0.0, 0.0),
        }
    }
}

impl Bbr {
    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// The higher of the last round's and this one's.
    fn recent_throughput(&self, now: f64) -> f64 {
        self.throughput.max(self.round.throughput(now))
    }

    fn next_round(&mut self, now: f64) {
        let base = self.base.unwrap_or_default();
        // A probe's error stays in the baseline for long, so it takes more care.
        let is_probe = matches!(self.phase, Phase::Probing(_));
        let care = if is_probe { 60.0 } else { 40.0 };
        let requests =
            self.base.map_or(FEW, |base| (FEW + care * base.spread().powi(2)).min(6.0 * care));
        // A probe's span goes by while the queue drains, so a large service must ask for its due.
        let due = if is_probe { (0.5 + 2.0 * base.spread().min(1.0)) * self.limit } else { 0.0 };
        let span = if self.is_open() { 2.0 } else { 1.0 } * base.mean;
        self.round = Round::new(now, requests.max(due).min(FEW.max(16.0 * self.limit)), span);
    }

    fn open(&mut self) {
        (self.phase, self.limit) = (Phase::Open, MAX_LIMIT);
        self.errors.stop_limiting();
    }

    /// The next probe comes after the share `interval` of the usual rounds.
    fn limit_to(&mut self, limit: f64, interval: f64) {
        let tail = self.base.map_or(0.0, |base| base.tail.min(1.0));
        self.limit = limit.clamp(1.0, MAX_LIMIT);
        self.phase = Phase::Limiting(Course {
            rounds_to_probe: interval * ROUNDS_TO_A_PROBE * (1.0 + tail),
            too_slow: 0,
            streak: 0,
            unloaded: 0,
            good_limit: self.limit,
        });
    }

    fn probe(
        &mut self,
        base: &Latency,
        latency_before: f64,
        capacity: f64,
        resume_at: Option<f64>,
    ) {
        self.limit = (DRAIN * capacity * base.mean).min(DRAIN * self.limit).floor().max(1.0);
        self.phase = Phase::Probing(Probe { latency_before, capacity, resume_at });
    }

    fn watch_for_flood(&mut self, in_flight: u32, now: f64) {
        let Some(base) = self.base.filter(|_| self.is_open()) else { return };
        let throughput = self.recent_throughput(now);
        if self
            .watch
            .is_flood(&Scene { round: &self.round, base: &base, throughput, now }, in_flight)
        {
            self.start_limiting(&base, now);
            self.next_round(now);
        }
    }

    fn start_limiting(&mut self, base: &Latency, now: f64) {
        self.throughput = self.recent_throughput(now);
        self.calm = (now, 0.0, 0.0);
        self.probe(base, f64::MAX, self.throughput, None);
    }

    fn end_round(&mut self, now: f64) {
        if self.time_outs.hanging() > 0 && self.time_outs.is_hung(self.round.age_of_stragglers(now))
        {
            self.round.forget_stragglers();
        }
        // The more uneven a service is, the longer its stragglers still have to go.
        let to_go = self.base.map_or(0.0, |base| 0.7 * base.variance / base.mean);
        let latency = self.round.latency(now + to_go);
        let throughput = self.round.throughput(now);
        self.errors.end_round(&self.round);
        match (self.base, latency, self.phase) {
            (None, ..) | (_, None, _) => self.base = self.base.or(latency),
            (Some(base), Some(latency), Phase::Open) => self.end_open_round(base, latency, now),
            (Some(base), Some(latency), Phase::Limiting(course)) => {
                self.end_limited_round(base, latency, course, throughput)
            }
            (Some(base), Some(latency), Phase::Probing(probe)) => {
                self.end_probe(base, latency, probe)
            }
        }
        if !self.round.is_timing_out() {
            self.throughput = throughput;
        }
        self.reopen_if_calm(now);
        self.next_round(now);
    }

    fn end_open_round(&mut self, mut base: Latency, latency: Latency, now: f64) {
        let throughput = self.recent_throughput(now);
        match self
            .watch
            .end_round(&Scene { round: &self.round, base: &base, throughput, now }, &latency)
        {
            Finding::Backlog => self.start_limiting(&base, now),
            Finding::Unloaded => {
                base.blend(&latency, 0.0);
                self.base = Some(base);
            }
            Finding::Unclear => {}
        }
    }

    fn end_limited_round(
        &mut self,
        base: Latency,
        latency: Latency,
        last: Course,
        throughput: f64,
    ) {
        let (target, capacity) = (base.target(), (throughput + self.throughput) / 2.0);
        let is_too_slow =
            0.75 * latency.mean > target * (1.0 + base.spread() / latency.count.sqrt());
        let is_unloaded = latency.upper_quartile / base.upper_quartile - 1.0
            < 0.3 * (target / base.mean - 1.0)
            && latency.mean < target;
        let course = Course {
            rounds_to_probe: last.rounds_to_probe - 1.0,
            too_slow: if is_too_slow { last.too_slow + 1 } else { 0 },
            streak: if latency.mean < target {
                last.streak.clamp(0, 99) + 1
            } else {
                last.streak.clamp(-99, 0) - 1
            },
            unloaded: if is_unloaded { last.unloaded + 1 } else { 0 },
            good_limit: last.good_limit.max(self.limit.min(capacity * target)),
        };
        self.phase = Phase::Limiting(course);
        let is_in_use = self.round.most_in_flight >= 0.75 * self.limit.floor();
        if course.too_slow >= 2 || self.limit < 0.65 * course.good_limit {
            // Either there is less capacity or the service is slower, and only a probe can tell.
            self.probe(&base, latency.mean, capacity, Some(course.good_limit));
        } else if course.rounds_to_probe < 0.0
            && is_in_use
            && !is_unloaded
            && !self.errors.has_ceiling()
        {
            self.probe(&base, latency.mean, self.limit / target, Some(self.limit));
        } else {
            let limit = self.errors.cap(self.next_limit(&base, &latency, course, throughput));
            if is_in_use || (limit < self.limit && latency.mean > target) {
                self.limit = limit.clamp(1.0, MAX_LIMIT);
            }
        }
    }

    fn next_limit(
        &self,
        base: &Latency,
        latency: &Latency,
        course: Course,
        throughput: f64,
    ) -> f64 {
        // One round is mostly chance, so it is followed only as far as those before it agree.
        let gain = (0.2 * f64::from(course.streak)).clamp(-1.0, 1.5).abs();
        let limit = self.limit * (base.target() / latency.mean).clamp(0.5, 2.0).powf(gain);
        // Near capacity the queue is often empty, which hides a limit that is too high.
        let borne_out =
            1.02 * throughput.max(self.throughput) * base.target() + 0.5 + 1.5 * base.tail;
        // With no queue, a low throughput is that of the callers.
        let least = if course.unloaded > 0 { self.limit } else { 0.85 * self.limit };
        let limit = limit.min(borne_out.max(least));
        // With no queue for long, or none although always full, there is capacity to spare.
        let is_full = self.round.fewest_in_flight + 1.0 >= 0.8 * self.limit.floor();
        let is_far_under = course.unloaded >= if is_full { 3 } else { 6 };
        if is_far_under { limit.max(1.3 * self.limit).max(self.limit + 1.0) } else { limit }
    }

    fn end_probe(&mut self, mut base: Latency, latency: Latency, probe: Probe) {
        let Probe { latency_before, capacity, resume_at } = probe;
        if self.round.is_timing_out() {
            // A time-out is no baseline. Go lower until something is served.
            return self.probe(&base, f64::MAX, capacity, resume_at);
        }
        // Three standard errors. Within them a probe adds to the baseline and does not replace it.
        let chance = 1.04 + 3.0 * base.spread().max(latency.spread()) / latency.count.sqrt();
        let surprise = (latency.mean / base.mean).log(chance);
        let (is_lower, is_higher) = (surprise < -1.0, surprise > 1.0);
        let is_falling = latency.mean * chance < latency_before;
        // Before there was a limit, replies that need no worker flattered the throughput.
        let is_flattered = resume_at.is_none() && is_higher && is_falling;
        let capacity =
            if is_flattered { capacity.min(self.limit / latency.mean) } else { capacity };
        if is_lower || (is_higher && !is_falling) {
            base = latency;
        } else if !is_higher {
            base.blend(&latency, 0.2);
        }
        self.base = Some(base);
        if (is_lower || is_higher) && is_falling && self.limit > 1.0 {
            // There may be a queue yet.
            return self.probe(&base, latency.mean, capacity, resume_at.filter(|_| is_higher));
        }
        let fitting = capacity * base.target();
        let most = if is_higher { MAX_LIMIT } else { 1.2 * fitting };
        let interval = if surprise.abs() > 0.6 { 0.2 } else { 1.0 };
        self.limit_to(resume_at.map_or(fitting, |limit| limit.min(most)), interval);
    }

    fn watch_errors(&mut self, now: f64) {
        if let Some(limit) = self.errors.cut(&self.round, (!self.is_open()).then_some(self.limit)) {
            if self.is_open() {
                self.calm = (now, 0.0, 0.0);
            }
            self.limit_to(limit, 1.0);
            self.next_round(now);
        }
    }

    fn reopen_if_calm(&mut self, now: f64) {
        let (since, arrivals, refusals) = self.calm;
        if arrivals >= 800.0 && now >= since + 25.0 * self.base.map_or(0.0, |base| base.by_time()) {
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
        if self.is_open() { u32::MAX } else { self.limit.round() as u32 + self.time_outs.hanging() }
    }

    fn on_sample(&mut self, mut sample: Sample) {
        let (latency, now) =
            (sample.latency.as_secs_f64(), (sample.admitted_at + sample.latency).as_secs_f64());
        let slow = self.base.as_ref().map_or(f64::MAX, Latency::target);
        let is_error = is_error(&sample, slow);
        match sample.signal {
            Signal::Served => self.time_outs.on_served(latency, now),
            Signal::Overload if !is_error && self.time_outs.on_time_out(latency, now) => {
                sample.signal = Signal::Ignore;
            }
            _ => {}
        }
        sample.in_flight = sample.in_flight.saturating_sub(self.time_outs.hanging());
        self.round.on_sample(&sample, slow);
        if let Some(base) = self.base.filter(|_| shows_latency(&sample, slow)) {
            self.watch.on_reply(&base, latency, now);
        }
        if sample.signal != Signal::Ignore && self.errors.on_reply(is_error) {
            self.open();
            self.next_round(now);
        }
        if is_error {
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
        let in_flight = in_flight.saturating_sub(self.time_outs.hanging());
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
            (0.11 + (2.5 + 2.0 * base.tail.min(1.0)) / self.limit.max(4.0)) * base.target()
        })
    }

    /// Without it the workers of an even service fall into step, and requests wait between steps.
    fn spacing(&self) -> Duration {
        self.in_terms_of_base(|base| base.mean / (self.limit * (1.0 + base.tail)))
    }
}
