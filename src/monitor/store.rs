//! What is counted of a shared store.

use super::histogram::Distribution;

/// A shared store's health and work since it was made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether it is answering.
    pub is_up: bool,
    /// How many processes share the namespace, as last counted.
    pub nodes: u64,
    /// Calls of the script. One carries many decisions.
    pub calls: u64,
    /// Calls and connection attempts that failed.
    pub failures: u64,
    /// How often it went from answering to not answering.
    pub outages: u64,
    /// Operations on a key that holds something other than a limit's state.
    pub foreign_state: u64,
    /// Requests that were decided by a failure policy.
    pub fallbacks: u64,
    /// How long calls took.
    pub latency: Distribution,
}

#[cfg(feature = "redis")]
pub(crate) use counters::StoreStats;

#[cfg(feature = "redis")]
mod counters {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use super::StoreSnapshot;
    use crate::monitor::histogram::Histogram;

    #[derive(Debug, Default)]
    pub(crate) struct StoreStats {
        failures: AtomicU64,
        outages: AtomicU64,
        foreign_state: AtomicU64,
        fallbacks: AtomicU64,
        latency: Histogram,
    }

    impl StoreStats {
        pub(crate) fn called(&self, took: u64) {
            self.latency.record(took);
        }

        pub(crate) fn failed(&self) {
            self.failures.fetch_add(1, Relaxed);
        }

        pub(crate) fn went_down(&self) {
            self.outages.fetch_add(1, Relaxed);
        }

        pub(crate) fn fell_back(&self) {
            self.fallbacks.fetch_add(1, Relaxed);
        }

        /// Returns how often so far.
        pub(crate) fn found_foreign_state(&self) -> u64 {
            self.foreign_state.fetch_add(1, Relaxed) + 1
        }

        pub(crate) fn snapshot(&self, is_up: bool, nodes: u64) -> StoreSnapshot {
            let latency = self.latency.snapshot();
            StoreSnapshot {
                is_up,
                nodes,
                calls: latency.count(),
                failures: self.failures.load(Relaxed),
                outages: self.outages.load(Relaxed),
                foreign_state: self.foreign_state.load(Relaxed),
                fallbacks: self.fallbacks.load(Relaxed),
                latency,
            }
        }
    }
}
