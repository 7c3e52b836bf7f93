//! Moves a rate between a floor and a ceiling, on errors and latency.

use crate::clock::SECOND;
use crate::concurrency::adaptive::controller::Signal;

const WINDOW: u64 = SECOND / 2;
const MIN_SAMPLES: f64 = 10.0;
const MAX_FAILED: f64 = 0.05;
/// Each good window adds this share of the way from floor to ceiling.
const STEP: f64 = 0.02;

#[derive(Debug)]
pub(crate) struct QuotaControl {
    /// Counts in each `period`.
    floor: f64,
    ceiling: f64,
    count: f64,
    period: f64,
    baseline: Option<f64>,
    /// The last window's latency, if it led to a cut.
    cut_for: Option<f64>,
    window: Window,
}

#[derive(Debug, Default)]
struct Window {
    began: u64,
    served: f64,
    failed: f64,
    sum: f64,
    squares: f64,
}

impl QuotaControl {
    pub(crate) fn new(floor: u64, ceiling: u64, period: u64) -> Self {
        let (floor, ceiling, period) = (floor as f64, ceiling as f64, period as f64);
        Self {
            floor,
            ceiling,
            count: ceiling,
            period,
            baseline: None,
            cut_for: None,
            window: Window::default(),
        }
    }

    /// Gives the new count if it has changed.
    pub(crate) fn on_sample(&mut self, signal: Signal, latency: u64, now: u64) -> Option<u64> {
        let (window, latency) = (&mut self.window, latency as f64);
        if window.served + window.failed == 0.0 {
            window.began = now;
        }
        match signal {
            Signal::Served => {
                (window.served, window.sum, window.squares) =
                    (window.served + 1.0, window.sum + latency, window.squares + latency * latency)
            }
            Signal::Overload => window.failed += 1.0,
            Signal::Ignore => {}
        }
        if now < window.began + WINDOW || window.served + window.failed < MIN_SAMPLES {
            return None;
        }
        let (window, before) = (std::mem::take(window), self.count.round());
        self.count = self.next_count(&window, now).clamp(self.floor, self.ceiling);
        (self.count.round() != before).then_some(self.count.round() as u64)
    }

    fn next_count(&mut self, window: &Window, now: u64) -> f64 {
        let served = window.served.max(1.0);
        let mean = window.sum / served;
        let error = ((window.squares / served - mean * mean).max(0.0) / served).sqrt();
        let is_failing = window.failed > MAX_FAILED * (window.served + window.failed);
        let is_slow = self.baseline.is_some_and(|baseline| mean - 2.0 * error > 1.5 * baseline);
        if window.served >= MIN_SAMPLES {
            // It follows a fall quickly, and a rise only when the rate cannot be to blame.
            let baseline = self.baseline.get_or_insert(mean);
            let is_stuck =
                self.count <= self.floor && self.cut_for.is_some_and(|before| mean > 0.9 * before);
            *baseline +=
                (mean - *baseline) * if mean < *baseline || is_stuck { 0.3 } else { 0.002 };
        }
        let was_cut_for =
            std::mem::replace(&mut self.cut_for, (is_slow || is_failing).then_some(mean));
        if !is_slow && !is_failing {
            self.count + STEP * (self.ceiling - self.floor).min(5.0 * self.count).max(1.0)
        } else if !is_failing && was_cut_for.is_some_and(|before| mean < before) {
            // The backlog is draining.
            self.count
        } else {
            let delivered = window.served * self.period / (now - window.began) as f64;
            0.85 * delivered.min(self.count)
        }
    }
}
