//! A concurrency limit without tower, which is also the handle to a layer's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::counts::{Claim, Counts, KeyLimit};
use super::pool::{Acquired, Permit, Pool};
use super::queue::QueueBounds;
use crate::clock::{Clock, nanos};
use crate::error::{ConfigError, check_name, or_panic, require};
use crate::key::value::{KeyValue, fingerprint};
use crate::limit_info::LimitInfo;
use crate::monitor::snapshot::LimitSnapshot;
use crate::priority::Priority;
use crate::rejection::Rejection;
use crate::util::sync::Mutex;

const UNLIMITED: u32 = u32::MAX;
/// Nodes are numbered in 32 bits, and each waiter may need three.
const MAX_QUEUE: usize = 1_000_000_000;

/// Hands out permits for work in flight: in all, for each key, or both. Clones share them.
///
/// ```
/// # use tower_weir::*;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = ConcurrencyLimiter::builder(64).per_key(1).build()?;
/// let permit = limiter.try_acquire("tenant-a")?;
/// assert!(limiter.try_acquire("tenant-a").is_err());
/// drop(permit);
/// assert!(limiter.try_acquire("tenant-a").is_ok());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct ConcurrencyLimiter {
    pub(crate) pool: Arc<Pool>,
    /// The fingerprints of the named plans, sorted. Their limits follow the default one.
    plans: Arc<[u64]>,
    /// Whether the total and the per-key limit are in shadow mode.
    shadowed: [bool; 2],
}

/// Sets up a [`ConcurrencyLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConcurrencyLimiterBuilder {
    pub(crate) name: String,
    pub(crate) limit: Option<u32>,
    /// Whether each key has a pool like this one.
    pub(crate) has_many_pools: bool,
    pub(crate) key_limit: Option<u32>,
    pub(crate) plans: Vec<(u64, u32)>,
    pub(crate) shadowed: [bool; 2],
    pub(crate) bounds: QueueBounds,
    pub(crate) clock: Clock,
}

impl ConcurrencyLimiterBuilder {
    /// Also limits each key.
    pub fn per_key(self, limit: u32) -> Self {
        Self { key_limit: Some(limit), ..self }
    }

    /// Lets this many wait this long for a permit.
    ///
    /// They are served by priority, then keys in turn, then first in, first out. A full queue
    /// drops the newest waiter of the lowest priority, from the key that has most waiting.
    pub fn queue(self, length: usize, max_wait: Duration) -> Self {
        Self { bounds: QueueBounds { length, max_wait: nanos(max_wait), ..self.bounds }, ..self }
    }

    /// Once the queue has not emptied for `standing_for`, serves the newest waiters first and
    /// drops those that have waited `max_wait`. Their callers have most likely given up.
    pub fn shed_backlog(self, standing_for: Duration, max_wait: Duration) -> Self {
        let backlog = Some((nanos(standing_for), nanos(max_wait)));
        Self { bounds: QueueBounds { backlog, ..self.bounds }, ..self }
    }

    /// Takes the time from `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// Makes the limiter, or names the setting that cannot work.
    pub fn build(self) -> Result<ConcurrencyLimiter, ConfigError> {
        self.check().map_err(|error| error.in_limit(&self.name))?;
        let tags = [
            LimitInfo::new(&self.name, self.has_many_pools),
            LimitInfo::new(&format!("{}-per-key", self.name), true),
        ];
        let (plans, shadowed) = (self.plans.iter().map(|plan| plan.0).collect(), self.shadowed);
        Ok(ConcurrencyLimiter { pool: self.build_pool(tags)?, plans, shadowed })
    }

    pub(super) fn build_pool(self, tags: [Arc<LimitInfo>; 2]) -> Result<Arc<Pool>, ConfigError> {
        let Self { limit, key_limit, plans, shadowed, bounds, clock, .. } = self;
        let key_limits: Vec<u32> =
            key_limit.into_iter().chain(plans.iter().map(|plan| plan.1)).collect();
        let counts = |in_shadow: bool| {
            let limit = limit.filter(|_| shadowed[0] == in_shadow).unwrap_or(UNLIMITED);
            Counts::new(limit, if shadowed[1] == in_shadow { &key_limits } else { &[] })
        };
        let pool = Pool {
            counts: counts(false)?,
            shadow: shadowed.contains(&true).then(|| counts(true)).transpose()?,
            queue: Mutex::default(),
            bounds: Mutex::new(bounds),
            clock,
            tags,
            ceiling: limit.unwrap_or(UNLIMITED).into(),
            mean_hold: 0.into(),
            mean_key_hold: 0.into(),
        };
        Ok(pool.into())
    }

    fn check(&self) -> Result<(), ConfigError> {
        let QueueBounds { length, max_wait, backlog } = self.bounds;
        check_name(&self.name)?;
        require(
            self.limit.is_some() || self.key_limit.is_some(),
            "nothing is limited; give a total or add per_key",
        )?;
        require(
            !self.shadowed[1] || self.key_limit.is_some(),
            "shadow_per_key needs a limit for each key; add per_key",
        )?;
        require(
            (length == 0) == (max_wait == 0) && length <= MAX_QUEUE,
            "a queue needs a length from 1 to 1,000,000,000 and a wait above zero",
        )?;
        require(backlog.is_none() || length > 0, "shed_backlog needs a queue; add one with queue")
    }
}

impl ConcurrencyLimiter {
    /// At most `limit` in flight. Give `&()` as the key.
    pub fn new(limit: u32) -> Self {
        or_panic(Self::builder(limit).build())
    }

    /// At most `limit` in flight for each key.
    pub fn keyed(limit: u32) -> Self {
        or_panic(Self::builder(None).per_key(limit).build())
    }

    /// Starts from a limit on the total, or from `None`.
    pub fn builder(limit: impl Into<Option<u32>>) -> ConcurrencyLimiterBuilder {
        ConcurrencyLimiterBuilder {
            name: "concurrency".into(),
            limit: limit.into(),
            has_many_pools: false,
            key_limit: None,
            plans: Vec::new(),
            shadowed: [false; 2],
            bounds: QueueBounds::default(),
            clock: Clock::default(),
        }
    }

    /// A permit, if one is free now.
    #[inline]
    pub fn try_acquire(&self, key: &(impl KeyValue + ?Sized)) -> Result<Permit, Rejection> {
        let claim = Claim { key: Some(fingerprint(key)), ..Claim::default() };
        match self.pool.acquire(&claim, Some(QueueBounds::default())) {
            Acquired::Now(permit) => Ok(permit),
            Acquired::Refused(rejection) => Err(rejection),
            Acquired::Later(_) => unreachable!("a queue of no length answers at once"),
        }
    }

    /// A permit, after waiting in the queue if there is one. Dropping the future leaves it.
    pub async fn acquire(&self, key: &(impl KeyValue + ?Sized)) -> Result<Permit, Rejection> {
        self.acquire_with(key, 1, Priority::Normal).await
    }

    /// As [`acquire`](Self::acquire), for work that counts as `weight` requests.
    pub async fn acquire_with(
        &self,
        key: &(impl KeyValue + ?Sized),
        weight: u32,
        priority: Priority,
    ) -> Result<Permit, Rejection> {
        let claim = Claim { key: Some(fingerprint(key)), weight, priority, ..Claim::default() };
        self.pool.acquire(&claim, None).finish().await
    }

    fn counts(&self, per_key: bool) -> &Counts {
        let shadow = self.pool.shadow.as_ref().filter(|_| self.shadowed[usize::from(per_key)]);
        shadow.unwrap_or(&self.pool.counts)
    }

    /// The limit on the total; `u32::MAX` if there is none.
    pub fn limit(&self) -> u32 {
        self.counts(false).total_limit()
    }

    /// Changes the limit on the total. What is in flight above a lower one is left to finish.
    /// For an adaptive limit this is its ceiling.
    pub fn set_limit(&self, limit: u32) {
        self.pool.ceiling.store(limit, Relaxed);
        self.counts(false).limit.store(limit, Relaxed);
        self.pool.at_desk(|desk| desk.limits_changed(false));
    }

    /// Changes the limit for each key, or with plans the `otherwise` limit.
    pub fn set_key_limit(&self, limit: u32) -> Result<(), ConfigError> {
        self.set_key_limit_at(Some(0), limit)
    }

    /// Changes a named plan's limit for each key.
    pub fn set_plan_limit(
        &self,
        plan: &(impl KeyValue + ?Sized),
        limit: u32,
    ) -> Result<(), ConfigError> {
        self.set_key_limit_at(self.plan_index(fingerprint(plan)), limit)
    }

    fn set_key_limit_at(&self, index: Option<u32>, limit: u32) -> Result<(), ConfigError> {
        let unknown = || ConfigError::new("there is no such limit or plan; add it with per_key");
        let slot = index.and_then(|index| self.counts(true).key_limits.get(index as usize));
        slot.ok_or_else(unknown)?.store(limit, Relaxed);
        self.pool.at_desk(|desk| desk.limits_changed(true));
        Ok(())
    }

    /// `other` must have been built with the same plans and shadows.
    #[cfg(feature = "rules")]
    pub(crate) fn take_limits_from(&self, other: &Self) {
        *self.pool.bounds.lock() = other.pool.bounds();
        for (limit, wanted) in
            self.counts(true).key_limits.iter().zip(&other.counts(true).key_limits)
        {
            limit.store(wanted.load(Relaxed), Relaxed);
        }
        self.set_limit(other.pool.ceiling.load(Relaxed));
        self.pool.at_desk(|desk| desk.limits_changed(true));
    }

    fn plan_index(&self, name: u64) -> Option<u32> {
        Some(self.plans.binary_search(&name).ok()? as u32 + 1)
    }

    pub(crate) fn plan(&self, name: u64) -> KeyLimit {
        KeyLimit::Plan(self.plan_index(name).unwrap_or(0))
    }

    pub(crate) fn has_shadows(&self) -> bool {
        self.pool.shadow.is_some()
    }

    pub(crate) fn has_shadow_keys(&self) -> bool {
        self.shadowed[1]
    }

    /// For the total, and for keys if they are limited.
    pub(crate) fn snapshots(&self) -> Vec<LimitSnapshot> {
        let [total, per_key] = &self.pool.tags;
        let (in_flight, finite) = (Some(self.in_flight().into()), |limit| {
            (limit != UNLIMITED).then_some(u64::from(limit))
        });
        let total = LimitSnapshot {
            waiting: self.waiting() as u64,
            in_flight,
            limit: finite(self.limit()),
            ..total.snapshot()
        };
        let per_key = self.counts(true).key_limit(&Claim::default()).map(|limit| LimitSnapshot {
            in_flight,
            limit: finite(limit),
            keys_held: self.keys_held() as u64,
            ..per_key.snapshot()
        });
        [total].into_iter().chain(per_key).collect()
    }

    /// The weight of all permits that are out.
    pub fn in_flight(&self) -> u32 {
        self.pool.counts.in_flight()
    }

    /// How many wait in the queue.
    pub fn waiting(&self) -> usize {
        self.pool.queue.lock().len()
    }

    /// How many keys have something in flight. No others take memory.
    pub fn keys_held(&self) -> usize {
        self.counts(true).keys_held()
    }
}
