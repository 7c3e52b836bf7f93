//! A pool whose limit a controller sets, and one such pool for each key.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use super::adaptive::controller::{Controller, Sample};
use super::counts::Claim;
use super::limiter::ConcurrencyLimiterBuilder;
use super::pool::{Acquired, Pool};
use super::queue::QueueBounds;
use crate::clock::{SECOND, nanos};
use crate::error::ConfigError;
use crate::monitor::timer::{Classifier, Classify, Completion, Listener, RequestTimer};
use crate::priority::Priority;
use crate::util::sync::Mutex;
use crate::util::table::sharded::{EvictionPolicy, EvictionRank, Table};

pub(crate) type MakeController = Arc<dyn Fn() -> Box<dyn Controller> + Send + Sync>;

const HIGH_PRIORITY_PATIENCE: u64 = 40;
/// Admissions that pacing held back may be made up for, at once up to 2 and this share of the limit.
const CATCH_UP: f64 = 0.05;
/// Keys are upstreams, and each has a pool of about 2 KB.
const MAX_KEYS: usize = 10_000;
const FORGOTTEN_AFTER: u64 = 600 * SECOND;

pub(crate) struct AdaptivePool {
    pub(crate) pool: Arc<Pool>,
    /// The layer's own pool, which has the ceiling.
    parent: Arc<Pool>,
    judge: Classifier,
    made_at: u64,
    /// The controller's limit, of which pacing may hold some back.
    limit: AtomicU32,
    is_open: AtomicBool,
    state: Mutex<State>,
}

struct State {
    controller: Box<dyn Controller>,
    /// How many may be admitted before pacing holds any back, as of a time.
    credit: (f64, u64),
    used_at: u64,
}

impl AdaptivePool {
    pub(crate) fn new(
        pool: Arc<Pool>,
        parent: Arc<Pool>,
        controller: Box<dyn Controller>,
        classifier: Option<Classify>,
    ) -> Arc<Self> {
        let (judge, made_at) = (Classifier::new(&pool.clock, classifier), pool.clock.now());
        let state = Mutex::new(State { controller, credit: (0.0, made_at), used_at: made_at });
        let adaptive = Self {
            pool,
            parent,
            judge,
            made_at,
            limit: u32::MAX.into(),
            is_open: true.into(),
            state,
        };
        adaptive.steer(made_at, |_| ());
        adaptive.into()
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit.load(Relaxed)
    }

    fn since_made(&self, time: u64) -> Duration {
        Duration::from_nanos(time.saturating_sub(self.made_at))
    }

    /// Tells the controller something, and puts its limit and spacing into effect. There is no
    /// timer for pacing: under overload the next arrival or reply comes soon enough.
    fn steer<T>(&self, now: u64, tell: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        // Threads read the clock before they get the lock, and controllers rely on the order.
        let now = now.max(state.used_at);
        state.used_at = now;
        let told = tell(&mut state);
        let is_open = state.controller.limit() == u32::MAX;
        let limit = state.controller.limit().max(1).min(self.parent.ceiling.load(Relaxed));
        let allowed = match nanos(state.controller.spacing()) {
            0 => limit,
            spacing => {
                let (credit, then) = state.credit;
                let credit = (credit + (now - then) as f64 / spacing as f64)
                    .min(2.0 + CATCH_UP * f64::from(limit));
                state.credit = (credit, now);
                self.pool
                    .counts
                    .in_flight()
                    .saturating_add(credit as u32)
                    .clamp(1, limit.max(1))
                    .min(limit)
            }
        };
        let before = self.pool.counts.total_limit();
        if before != allowed {
            self.pool.counts.limit.store(allowed, Relaxed);
        }
        if self.limit() != limit {
            self.limit.store(limit, Relaxed);
        }
        let has_changed = self.is_open.load(Relaxed) != is_open;
        if has_changed {
            self.is_open.store(is_open, Relaxed);
        }
        drop(state);
        if has_changed && now > self.made_at {
            let name = &*self.pool.tags[0].name;
            tracing::info!(
                limit = name,
                is_limiting = !is_open,
                "an adaptive limit has changed state"
            );
        }
        if allowed > before && self.pool.counts.has_waiters() {
            self.pool.at_desk(|desk| desk.limits_changed(false));
        }
        told
    }

    pub(crate) fn acquire(&self, claim: &Claim, now: u64) -> Acquired {
        let mut bounds = None;
        if !self.is_open.load(Relaxed) {
            let (limit, wait) = self
                .steer(now, |state| (state.controller.limit(), nanos(state.controller.max_wait())));
            let wait = wait.saturating_mul(if claim.priority >= Priority::High {
                HIGH_PRIORITY_PATIENCE
            } else {
                1
            });
            if self.pool.bounds().length == 0 && wait > 0 {
                // Newest first: they have most of their patience left.
                bounds = Some(QueueBounds {
                    length: limit as usize + 64,
                    max_wait: wait.min(60 * SECOND),
                    backlog: Some((0, wait.min(60 * SECOND))),
                });
            }
        }
        self.pool.acquire(claim, bounds)
    }

    pub(crate) fn refused(&self) {
        let mut state = self.state.lock();
        let now = self.since_made(state.used_at);
        state.controller.on_refuse(now);
    }

    /// The watch must be stopped before the permit is dropped.
    pub(crate) fn admitted(self: Arc<Self>, now: u64) -> RequestTimer {
        let now = self.steer(now, |state| {
            state.credit.0 = (state.credit.0 - 1.0).max(-1.0);
            state.controller.on_admit(self.since_made(state.used_at), self.pool.counts.in_flight());
            state.used_at
        });
        RequestTimer::start(self, [0; 2], now)
    }
}

impl Listener for AdaptivePool {
    fn judge(&self) -> &Classifier {
        &self.judge
    }

    fn hear(&self, lap: Completion) {
        self.steer(lap.now, |state| {
            if lap.is_late {
                return state.controller.on_late_failure();
            }
            state.controller.on_sample(Sample {
                admitted_at: self.since_made(lap.started),
                latency: Duration::from_nanos(state.used_at - lap.started),
                signal: lap.signal,
                in_flight: self.pool.counts.in_flight().saturating_sub(1),
            });
        });
    }
}

/// An adaptive pool for each key.
pub(crate) struct AdaptivePools {
    table: Table<Option<Arc<AdaptivePool>>>,
    template: ConcurrencyLimiterBuilder,
    make: MakeController,
    classifier: Option<Classify>,
}

impl EvictionPolicy<Option<Arc<AdaptivePool>>> for AdaptivePools {
    fn worth(&self, pool: &Option<Arc<AdaptivePool>>, now: u64) -> EvictionRank {
        match pool
            .as_ref()
            .map(|pool| (Arc::strong_count(pool), pool.state.lock().used_at + FORGOTTEN_AFTER))
        {
            Some((2.., _)) => EvictionRank::Pinned,
            Some((_, expires_at)) => EvictionRank::until(expires_at, now),
            None => EvictionRank::Expired,
        }
    }
}

impl AdaptivePools {
    pub(crate) fn new(
        template: ConcurrencyLimiterBuilder,
        make: MakeController,
        classifier: Option<Classify>,
    ) -> Result<Self, ConfigError> {
        Ok(Self { table: Table::new(MAX_KEYS)?, template, make, classifier })
    }

    /// `None` if the table is full of pools in use. They have `shared`'s names and ceiling.
    pub(crate) fn get(&self, key: u64, shared: &Arc<Pool>, now: u64) -> Option<Arc<AdaptivePool>> {
        let found = self.table.edit(key, now, self, |entry, _| {
            if entry.is_none() {
                let pool = self.template.clone().build_pool(shared.tags.clone()).ok()?;
                *entry = Some(AdaptivePool::new(
                    pool,
                    shared.clone(),
                    (self.make)(),
                    self.classifier.clone(),
                ));
            }
            entry.clone()
        });
        let found = found.flatten()?;
        // While it is open, nothing else may come to put a new ceiling into effect.
        if found.is_open.load(Relaxed) && found.limit() != shared.ceiling.load(Relaxed) {
            found.steer(now, |_| ());
        }
        Some(found)
    }

    /// Keys, evictions, and the sums of what is in flight and what waits.
    pub(crate) fn totals(&self) -> [u64; 4] {
        let mut pools = Vec::new();
        for mut shard in self.table.shards() {
            pools.extend(
                shard.slots.iter_mut().filter_map(|slot| Some(slot.value.as_ref()?.pool.clone())),
            );
        }
        let in_flight = pools.iter().map(|pool| u64::from(pool.counts.in_flight())).sum();
        let waiting = pools.iter().map(|pool| pool.queue.lock().len() as u64).sum();
        [pools.len() as u64, self.table.evictions(), in_flight, waiting]
    }
}

opaque_debug!(AdaptivePool, AdaptivePools);
