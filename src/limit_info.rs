//! A limit's name, and its counts of refusals.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::rejection::Reason;

#[derive(Debug)]
pub(crate) struct LimitInfo {
    pub(crate) name: Box<str>,
    /// Whether each key has a budget of its own.
    pub(crate) keyed: bool,
    refused: [AtomicU64; Reason::ALL.len()],
    shadow_refused: AtomicU64,
}

impl LimitInfo {
    pub(crate) fn new(name: &str, keyed: bool) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            keyed,
            refused: Default::default(),
            shadow_refused: 0.into(),
        })
    }

    /// Refusals are logged ever more rarely, so that a flood of them is no flood in the log.
    pub(crate) fn count(&self, reason: Reason, in_shadow: bool) {
        let counter = if in_shadow { &self.shadow_refused } else { &self.refused[reason as usize] };
        let (limit, count) = (&*self.name, counter.fetch_add(1, Relaxed) + 1);
        if count.is_power_of_two() && in_shadow {
            tracing::info!(limit, count, "a shadow limit would have refused");
        } else if count.is_power_of_two() {
            tracing::debug!(limit, count, reason = reason.as_str(), "refused");
        }
    }

    /// Refusals for each reason, and in shadow mode.
    pub(crate) fn counts(&self) -> (Vec<(Reason, u64)>, u64) {
        let counts =
            Reason::ALL.into_iter().zip(self.refused.iter().map(|count| count.load(Relaxed)));
        (counts.filter(|(_, count)| *count > 0).collect(), self.shadow_refused.load(Relaxed))
    }
}
