//! Keeps retries to a share of each host's recent requests.
//!
//! tower's `TpsBudget` cannot go below one retry a second, which would double a quiet client's load.

use super::host::MAX_HOSTS;
use crate::time::{Span, Timestamp};
use crate::util::key_hash::KeyHash;
use crate::util::table::eviction::{EvictionPolicy, EvictionRank};
use crate::util::table::sharded::Table;

/// Retries count for this many seconds. Requests count for one less, because the newest second has
/// only begun, and the share must hold for any ten.
const SECONDS: usize = 11;

#[derive(Debug)]
pub(super) struct RetryBudget {
    share: f64,
    floor: u32,
    hosts: Table<ForgetAfterTheWindow>,
}

#[derive(Debug, Default)]
struct RecentAttempts {
    /// The newest second, counted from the epoch.
    second: u64,
    /// For each second, modulo `SECONDS`.
    counts: [Attempts; SECONDS],
}

#[derive(Clone, Copy, Debug, Default)]
struct Attempts {
    requests: u32,
    retries: u32,
}

#[derive(Clone)]
struct ForgetAfterTheWindow;

impl EvictionPolicy for ForgetAfterTheWindow {
    type Value = RecentAttempts;

    fn rank(&self, recent: &RecentAttempts, now: Timestamp) -> EvictionRank {
        EvictionRank::until(Timestamp::EPOCH + Span::secs(recent.second + SECONDS as u64), now)
    }
}

impl RetryBudget {
    pub(super) fn new(share: f64, floor: u32) -> Self {
        Self { share, floor, hosts: Table::new(MAX_HOSTS, ForgetAfterTheWindow) }
    }

    /// Gives `edit` the host's counts, and the index of the present second.
    fn edit<T>(
        &self,
        host: KeyHash,
        now: Timestamp,
        edit: impl FnOnce(&mut [Attempts; SECONDS], usize) -> T,
    ) -> Option<T> {
        self.hosts.edit(host, now, |recent, now| {
            let second = now.since_epoch() / Span::SECOND;
            for passed in (recent.second + 1..=second).take(SECONDS) {
                recent.counts[passed as usize % SECONDS] = Attempts::default();
            }
            recent.second = second;
            edit(&mut recent.counts, second as usize % SECONDS)
        })
    }

    pub(super) fn count_request(&self, host: KeyHash, now: Timestamp) {
        self.edit(host, now, |counts, present| {
            counts[present].requests = counts[present].requests.saturating_add(1)
        });
    }

    pub(super) fn take_retry(&self, host: KeyHash, now: Timestamp) -> bool {
        let taken = self.edit(host, now, |counts, present| {
            let oldest = counts[(present + 1) % SECONDS];
            let requests = counts.iter().map(|second| f64::from(second.requests)).sum::<f64>()
                - f64::from(oldest.requests);
            let retries: f64 = counts.iter().map(|second| f64::from(second.retries)).sum();
            let is_within = retries + 1.0 <= self.share * requests + f64::from(self.floor);
            counts[present].retries = counts[present].retries.saturating_add(is_within.into());
            is_within
        });
        taken.unwrap_or(false)
    }
}
