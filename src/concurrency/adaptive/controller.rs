//! What a controller is told, and what it answers.

use std::time::Duration;

/// What a request's outcome says about the service's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// It was served. Its latency counts.
    Served,
    /// It failed or timed out in a way that load can cause.
    Overload,
    /// It says nothing.
    Ignore,
}

/// One admitted request, at its response's head or when it was cancelled.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// When it was admitted, as given to [`Controller::on_admit`].
    pub admitted_at: Duration,
    /// How long it took from then.
    pub latency: Duration,
    /// How it turned out.
    pub signal: Signal,
    /// How many others are in flight now.
    pub in_flight: u32,
}

/// Finds a concurrency limit. Times count from when the controller was made, and never go back.
pub trait Controller: Send + 'static {
    /// How many may be in flight; `u32::MAX` for no limit. Read after every event.
    fn limit(&self) -> u32;

    /// Each admitted request gives exactly one.
    fn on_sample(&mut self, sample: Sample);

    /// A request was admitted, and `in_flight` counts it.
    fn on_admit(&mut self, _now: Duration, _in_flight: u32) {}

    /// A request was refused for lack of a permit.
    fn on_refuse(&mut self, _now: Duration) {}

    /// A gRPC call whose head gave a sample has failed in its trailers.
    fn on_late_failure(&mut self) {}

    /// How long a request may wait for a permit. High priorities wait 40 times as long.
    fn max_wait(&self) -> Duration {
        Duration::ZERO
    }

    /// The time to keep between admissions, on average.
    fn spacing(&self) -> Duration {
        Duration::ZERO
    }
}

/// No controller goes higher, which is far beyond any one process's requests in flight.
pub(super) const MAX_LIMIT: f64 = 1e7;
