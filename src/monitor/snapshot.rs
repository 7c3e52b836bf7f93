//! A layer's counts at one moment.

use super::histogram::Distribution;
use super::store::StoreSnapshot;
use crate::breaker::circuit::BreakerState;
use crate::limit_info::LimitInfo;
use crate::rejection::Reason;

/// What a layer has done since it was made, and where it stands now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// Requests that were let through, exempt ones included.
    pub admitted: u64,
    /// Requests that were refused, including those that then went to a fallback or on as degraded.
    pub refused: u64,
    /// The refused share of the last 10 seconds' requests, or of an [`Alert`](crate::Alert)'s window.
    pub refusal_ratio: f64,
    /// How long requests waited, of those that could not be decided at once.
    pub waits: Distribution,
    /// One for each limit.
    pub limits: Vec<LimitSnapshot>,
    /// The shared store, if there is one.
    pub store: Option<StoreSnapshot>,
    /// The keys refused most, with counts, if the builder's `track_refused_keys` was set.
    pub top_refused: Vec<(String, u64)>,
    /// Whether this layer's [`Alert`](crate::Alert) is firing.
    pub is_alerting: bool,
    /// For rules: how many reloads worked, and how many did not.
    pub reloads: Option<(u64, u64)>,
}

/// One limit's part of a [`Snapshot`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LimitSnapshot {
    /// The limit's name.
    pub name: String,
    /// Refusals for each reason that has occurred.
    pub refused: Vec<(Reason, u64)>,
    /// What it would have refused in shadow mode.
    pub shadow_refused: u64,
    /// Requests in its queue now.
    pub waiting: u64,
    /// Requests in flight now, for a concurrency limit.
    pub in_flight: Option<u64>,
    /// The concurrency limit or the quota's count now. `None` while there is none.
    pub limit: Option<u64>,
    /// For a circuit breaker, its state; with keys, the worst of theirs.
    pub breaker: Option<BreakerState>,
    /// Keys in this process's memory.
    pub keys_held: u64,
    /// Keys dropped before their time, at the cap.
    pub keys_evicted: u64,
}

impl Snapshot {
    /// The limit with this name.
    pub fn limit(&self, name: &str) -> Option<&LimitSnapshot> {
        self.limits.iter().find(|limit| limit.name == name)
    }
}

impl LimitInfo {
    pub(crate) fn snapshot(&self) -> LimitSnapshot {
        let (name, (refused, shadow_refused)) = (self.name.to_string(), self.counts());
        LimitSnapshot { name, refused, shadow_refused, ..LimitSnapshot::default() }
    }
}
