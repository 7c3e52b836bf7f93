//! Additive increase, multiplicative decrease, as TCP does.

use std::time::Duration;

use super::controller::{Controller, MAX_LIMIT, Sample};
use crate::outcome::Signal;

const BACKOFF: f64 = 0.9;

/// For a dependency that signals overload by errors: it pays no heed to latency.
///
/// From 20, the limit doubles each round trip until the first error. Then it gains 1 each round
/// trip, and an error takes a tenth off.
///
/// ```
/// # use tower_weir::*;
/// let layer = ConcurrencyLimitLayer::builder(None).controller(adaptive::Aimd::default).build()?;
/// # Ok::<(), ConfigError>(())
/// ```
#[derive(Debug)]
pub struct Aimd {
    limit: f64,
    /// Errors of requests admitted before the last cut say nothing new.
    cut_at: Option<Duration>,
}

impl Default for Aimd {
    fn default() -> Self {
        Self { limit: 20.0, cut_at: None }
    }
}

impl Controller for Aimd {
    fn limit(&self) -> u32 {
        self.limit as u32
    }

    fn on_sample(&mut self, sample: Sample) {
        let is_in_use = 2.0 * f64::from(sample.in_flight + 1) >= self.limit;
        match sample.signal {
            Signal::Served if is_in_use => {
                self.limit =
                    (self.limit + self.cut_at.map_or(1.0, |_| 1.0 / self.limit)).min(MAX_LIMIT);
            }
            Signal::Overload
                if is_in_use && self.cut_at.is_none_or(|cut_at| sample.admitted_at >= cut_at) =>
            {
                self.limit = (self.limit * BACKOFF).max(1.0);
                self.cut_at = Some(sample.admitted_at + sample.latency);
            }
            _ => {}
        }
    }

    fn on_late_failure(&mut self) {
        self.limit = (self.limit - 1.0).max(1.0);
    }
}
