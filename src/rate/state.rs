//! One rate limit without its policy: a name, the quotas in force, and the keys.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use super::charge::StoreFailure;
use super::memory::store::{Bounds, MemoryStore};
use crate::error::ConfigError;
use crate::limit_info::LimitInfo;
use crate::quota::ResolvedQuota;

#[derive(Debug)]
#[cfg_attr(
    not(feature = "redis"),
    expect(dead_code, reason = "some settings are for shared stores")
)]
pub(crate) struct LimitState {
    pub(crate) tag: Arc<LimitInfo>,
    pub(crate) ledger: Arc<MemoryStore>,
    #[cfg(feature = "rules")]
    pub(crate) bounds: Bounds,
    /// The quota of requests that have no named plan.
    pub(crate) quota: Current,
    /// Named plans, sorted by the name's fingerprint.
    pub(crate) plans: Box<[(u64, Current)]>,
    /// Whether a request's quota may be other than `quota`.
    pub(crate) varies: bool,
    pub(crate) shadow: bool,
    pub(crate) metered: bool,
    /// Whether the limit works out its own cost.
    pub(crate) priced: bool,
    /// Whether refunds and surcharges are routine, so that it cannot be paid from a lease.
    pub(crate) settles: bool,
    pub(crate) on_failure: StoreFailure,
}

impl LimitState {
    pub(crate) fn new(
        tag: Arc<LimitInfo>,
        terms: ResolvedQuota,
        bounds: Bounds,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            tag,
            ledger: MemoryStore::new(terms, bounds)?.into(),
            #[cfg(feature = "rules")]
            bounds,
            quota: Current::new(None),
            plans: Box::default(),
            varies: false,
            shadow: false,
            metered: false,
            priced: false,
            settles: false,
            on_failure: StoreFailure::Local,
        })
    }

    /// Goes on with the keys and counts of `old`, under this account's own quota.
    pub(crate) fn succeeding(self, old: &Self) -> Self {
        let terms = *self.ledger.home();
        let quota = Current::new((terms != *old.ledger.home()).then(|| terms.into()));
        Self { tag: old.tag.clone(), ledger: old.ledger.clone(), quota, ..self }
    }

    /// The quota of requests that have no named plan.
    pub(crate) fn terms(&self) -> ResolvedQuota {
        self.quota.get().map_or(*self.ledger.home(), |terms| *terms)
    }

    /// Puts `terms` in place of one of this account's quotas.
    pub(crate) fn replace(&self, quota: &Current, terms: ResolvedQuota, now: u64) {
        let old = quota.replace(terms).map_or(*self.ledger.home(), |old| *old);
        if !terms.is_zero() {
            self.ledger.change_rate(&old.rate, &terms.rate, now);
        }
    }

    pub(crate) fn plan(&self, name: u64) -> Option<&Current> {
        let index = self.plans.binary_search_by_key(&name, |(name, _)| *name).ok()?;
        Some(&self.plans[index].1)
    }
}

/// A quota that can be replaced while running, and takes no lock to read until it has been.
/// `None` stands for the ledger's home quota.
#[derive(Debug)]
pub(crate) struct Current {
    first: Option<Arc<ResolvedQuota>>,
    replaced: AtomicBool,
    latest: RwLock<Option<Arc<ResolvedQuota>>>,
}

impl Current {
    pub(crate) fn new(first: Option<Arc<ResolvedQuota>>) -> Self {
        Self { latest: RwLock::new(first.clone()), first, replaced: AtomicBool::new(false) }
    }

    /// Whether this is still the home quota.
    #[inline]
    pub(crate) fn is_home(&self) -> bool {
        !self.replaced.load(Ordering::Acquire) && self.first.is_none()
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<Arc<ResolvedQuota>> {
        if self.replaced.load(Ordering::Acquire) {
            self.latest.read().unwrap_or_else(PoisonError::into_inner).clone()
        } else {
            self.first.clone()
        }
    }

    fn replace(&self, terms: ResolvedQuota) -> Option<Arc<ResolvedQuota>> {
        let old = self.latest.write().unwrap_or_else(PoisonError::into_inner).replace(terms.into());
        self.replaced.store(true, Ordering::Release);
        old
    }
}
