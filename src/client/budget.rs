//! Keeps retries to a share of each host's recent requests.
//!
//! tower's `TpsBudget` cannot go below one retry a second, which would double a quiet client's load.

use super::host::MAX_HOSTS;
use crate::clock::SECOND;
use crate::error::or_panic;
use crate::util::table::sharded::{EvictionPolicy, EvictionRank, Table};

/// Requests count for the last ten seconds and retries for eleven, as the newest is only begun.
const SECONDS: usize = 11;

#[derive(Debug)]
pub(super) struct RetryBudget {
    share: f64,
    floor: u32,
    hosts: Table<Recent>,
}

#[derive(Debug, Default)]
struct Recent {
    second: u64,
    /// Requests and retries, for each second modulo `SECONDS`.
    counts: [(u32, u32); SECONDS],
}

impl EvictionPolicy<Recent> for RetryBudget {
    fn worth(&self, recent: &Recent, now: u64) -> EvictionRank {
        EvictionRank::until((recent.second + SECONDS as u64) * SECOND, now)
    }
}

impl RetryBudget {
    pub(super) fn new(share: f64, floor: u32) -> Self {
        Self { share, floor, hosts: or_panic(Table::new(MAX_HOSTS)) }
    }

    fn with<T>(
        &self,
        host: u64,
        now: u64,
        work: impl FnOnce(&mut [(u32, u32); SECONDS], usize) -> T,
    ) -> Option<T> {
        self.hosts.edit(host, now, self, |recent, now| {
            let second = now / SECOND;
            for passed in (recent.second + 1..=second).take(SECONDS) {
                recent.counts[passed as usize % SECONDS] = (0, 0);
            }
            recent.second = second;
            work(&mut recent.counts, second as usize % SECONDS)
        })
    }

    pub(super) fn count_request(&self, host: u64, now: u64) {
        self.with(host, now, |counts, current| {
            counts[current].0 = counts[current].0.saturating_add(1)
        });
    }

    pub(super) fn take_retry(&self, host: u64, now: u64) -> bool {
        let taken = self.with(host, now, |counts, current| {
            let requests = counts.iter().map(|(requests, _)| f64::from(*requests)).sum::<f64>()
                - f64::from(counts[(current + 1) % SECONDS].0);
            let retries: f64 = counts.iter().map(|(_, retries)| f64::from(*retries)).sum();
            let is_within = retries + 1.0 <= self.share * requests + f64::from(self.floor);
            counts[current].1 = counts[current].1.saturating_add(is_within.into());
            is_within
        });
        taken.unwrap_or(false)
    }
}
