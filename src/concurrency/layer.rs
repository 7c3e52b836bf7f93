//! The concurrency limit as a layer, and its settings.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

use super::adaptive::bbr::controller::Bbr;
use super::adaptive::controller::Controller;
use super::adaptive_pool::{AdaptivePool, AdaptivePools, MakeController};
use super::gate::{Adaptation, ConcurrencyGate};
use super::limiter::{ConcurrencyLimiter, ConcurrencyLimiterBuilder};
#[cfg(feature = "redis")]
use super::redis::SharedPool;
use crate::error::{ConfigError, or_panic, require};
use crate::gate::blocking::{BlockingLayer, NEEDS_THE_REQUEST};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::gate::layer::gate_layer;
use crate::gate::service::Gated;
use crate::key::key::{Key, Reader};
use crate::key::plans::{Chooser, Plans};
use crate::pressure::delay::{DEFAULT_MAX_DELAY, SchedulingDelay};
use crate::rate::charge::{Site, StoreFailure};

/// The service that a [`ConcurrencyLimitLayer`] makes.
pub type ConcurrencyLimit<S, R = Parts> = Gated<S, ConcurrencyLimitLayer<R>>;

/// Limits how many requests are in flight. A request counts until its response body ends.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::*;
/// # fn main() -> Result<(), ConfigError> {
/// let whole_service = ConcurrencyLimitLayer::new(64);
/// let each_api_key = ConcurrencyLimitLayer::keyed(Key::header("x-api-key"), 4);
/// let both_with_a_queue = ConcurrencyLimitLayer::builder(64)
///     .per_key(Key::header("x-api-key"), 4)
///     .queue(256, Duration::from_millis(500))
///     .build()?;
/// # Ok(()) }
/// ```
///
/// A layer's clones, and all the services that they make, share one set of permits.
pub struct ConcurrencyLimitLayer<R = Parts>(pub(super) Arc<ConcurrencyGate<R>>);

gate_layer!(ConcurrencyLimitLayer);

pub(super) struct Readers<R> {
    pub(super) per_key: Option<(Key<R>, Chooser<R, u32>)>,
    pub(super) weight: Option<Reader<R, u32>>,
    pub(super) releases_at_head: bool,
}

/// What a [`Builder`] of concurrency limits collects.
pub struct ConcurrencySettings<R> {
    pub(super) limiter: ConcurrencyLimiterBuilder,
    pub(super) on_failure: StoreFailure,
    pub(super) controller: Option<MakeController>,
    pub(super) adapts_by: Option<Key<R>>,
    pub(super) watches_delay: bool,
    pub(super) readers: Readers<R>,
}

impl ConcurrencyLimitLayer {
    /// At most `limit` requests in flight.
    pub fn new(limit: u32) -> Self {
        or_panic(Self::builder(limit).build())
    }

    /// Finds the limit by itself, and keeps the service near its best throughput and its unloaded
    /// latency. It refuses nothing until a backlog stands.
    ///
    /// A request counts until its response's head. It also sheds when tasks keep waiting for the
    /// runtime, as a handler that burns CPU never shows as many requests in flight.
    pub fn adaptive() -> Self {
        or_panic(Self::builder(None).adaptive().build())
    }

    /// Starts from a limit on the total, or from `None` for limits on keys alone.
    pub fn builder(limit: impl Into<Option<u32>>) -> Builder<Self> {
        Self::builder_for(limit.into())
    }

    /// For a service whose requests are `R` and not HTTP. It refuses with a
    /// [`BoxError`](crate::BoxError) that downcasts to [`Rejection`](crate::Rejection).
    pub fn builder_for<R: 'static>(
        limit: impl Into<Option<u32>>,
    ) -> Builder<ConcurrencyLimitLayer<R>> {
        let readers = Readers { per_key: None, weight: None, releases_at_head: false };
        Builder::new(ConcurrencySettings {
            limiter: ConcurrencyLimiter::builder(limit),
            on_failure: StoreFailure::Local,
            controller: None,
            adapts_by: None,
            watches_delay: true,
            readers,
        })
    }
}

impl<R: 'static> ConcurrencyLimitLayer<R> {
    /// At most `limit` requests in flight for each value of `key`.
    ///
    /// # Panics
    /// If the key cannot work.
    #[track_caller]
    pub fn keyed(key: impl Into<Key<R>>, limit: u32) -> Self {
        or_panic(ConcurrencyLimitLayer::builder_for(None).per_key(key, limit).build())
    }

    /// The permits behind this layer: to change limits, to read counts, or to take one directly.
    /// With `adaptive_by` it sets every key's ceiling, and the counts are in the snapshot alone.
    pub fn limiter(&self) -> ConcurrencyLimiter {
        self.0.limiter.clone()
    }

    /// Blocks callers in `poll_ready` instead of refusing them, as `tower::limit` does.
    ///
    /// It fails if the limit needs to see the request, which `poll_ready` cannot.
    pub fn blocking(self) -> Result<BlockingLayer<Self>, ConfigError> {
        require(self.0.is_blind, NEEDS_THE_REQUEST).map(|()| BlockingLayer(self))
    }
}

impl<R: 'static> Builder<ConcurrencyLimitLayer<R>> {
    pub(super) fn with_limiter(
        mut self,
        change: impl FnOnce(ConcurrencyLimiterBuilder) -> ConcurrencyLimiterBuilder,
    ) -> Self {
        self.settings.limiter = change(self.settings.limiter);
        self
    }

    /// Also limits each value of `key`, to one number or by [`Plans`]. The queue is fair across
    /// these keys; for fairness alone, give `u32::MAX`.
    pub fn per_key(mut self, key: impl Into<Key<R>>, limit: impl Into<Plans<R, u32>>) -> Self {
        let key = key.into();
        let is_first = self.settings.readers.per_key.is_none();
        let parts = require(is_first, "per_key is set twice; stack two layers for two keys")
            .and_then(|()| key.check())
            .and_then(|()| limit.into().into_parts());
        let set = parts.map(|(chooser, plans, otherwise)| {
            self.settings.readers.per_key = Some((key, chooser));
            (self.settings.limiter.key_limit, self.settings.limiter.plans) =
                (Some(otherwise), plans);
        });
        self.checked(set)
    }

    /// Lets this many requests wait this long for a permit. See
    /// [`ConcurrencyLimiterBuilder::queue`] for their order.
    pub fn queue(self, length: usize, max_wait: Duration) -> Self {
        self.with_limiter(|limiter| limiter.queue(length, max_wait))
    }

    /// See [`ConcurrencyLimiterBuilder::shed_backlog`].
    pub fn shed_backlog(self, standing_for: Duration, max_wait: Duration) -> Self {
        self.with_limiter(|limiter| limiter.shed_backlog(standing_for, max_wait))
    }

    /// Makes the total [adaptive](ConcurrencyLimitLayer::adaptive). A limit that was given is its
    /// ceiling. It has a short queue of its own, unless [`queue`](Self::queue) is set.
    pub fn adaptive(self) -> Self {
        if self.settings.controller.is_some() { self } else { self.controller(Bbr::default) }
    }

    /// As [`adaptive`](Self::adaptive), with the controllers that `make` returns.
    pub fn controller<C: Controller>(
        mut self,
        make: impl Fn() -> C + Send + Sync + 'static,
    ) -> Self {
        self.settings.controller = Some(Arc::new(move || Box::new(make())));
        self
    }

    /// An adaptive limit for each value of `key`, such as each [upstream](Key::upstream).
    pub fn adaptive_by(mut self, key: impl Into<Key<R>>) -> Self {
        self.settings.adapts_by = Some(key.into());
        self.adaptive()
    }

    /// Keeps an adaptive limit from shedding when tasks wait for the runtime, as suits one that
    /// guards a dependency and not this process. An [`Outbound`](crate::Outbound) one needs no telling.
    pub fn ignore_scheduling_delay(mut self) -> Self {
        self.settings.watches_delay = false;
        self
    }

    /// How many permits a request takes; 1 by default.
    pub fn weight(mut self, weight: impl Fn(&R) -> u32 + Send + Sync + 'static) -> Self {
        self.settings.readers.weight = Some(Arc::new(weight));
        self
    }

    /// The name that refusals give: `name` for the total and `name-per-key` for a key. The default
    /// is `concurrency`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.limiter.name = name.into();
        self
    }

    /// What to do while a shared store fails; [`StoreFailure::Local`] by default.
    pub fn on_store_failure(mut self, on_failure: StoreFailure) -> Self {
        self.settings.on_failure = on_failure;
        self
    }

    /// Has the limit on the total report what it would refuse, and refuse nothing.
    pub fn shadow_total(mut self) -> Self {
        self.settings.limiter.shadowed[0] = true;
        self
    }

    /// Has the limit for each key report what it would refuse, and refuse nothing.
    pub fn shadow_per_key(mut self) -> Self {
        self.settings.limiter.shadowed[1] = true;
        self
    }
}

impl Builder<ConcurrencyLimitLayer> {
    /// Gives the permit back when the response's head is ready, so that streams do not count.
    pub fn release_at_head(mut self) -> Self {
        self.settings.readers.releases_at_head = true;
        self
    }
}

impl<R: 'static> Buildable for ConcurrencyLimitLayer<R> {
    type Request = R;
    type Settings = ConcurrencySettings<R>;

    fn build(
        common: Common<R>,
        site: Site,
        settings: ConcurrencySettings<R>,
    ) -> Result<Self, ConfigError> {
        let ConcurrencySettings {
            mut limiter, readers, controller, adapts_by, watches_delay, ..
        } = settings;
        let (is_shared, adapts) = (site.store.is_some(), controller.is_some());
        adapts_by.as_ref().map_or(Ok(()), Key::check)?;
        require(
            !adapts
                || !(is_shared
                    || readers.weight.is_some()
                    || limiter.shadowed[0]
                    || (adapts_by.is_some() && readers.per_key.is_some())),
            "an adaptive limit takes no store, weight or shadow_total, and with adaptive_by no \
             per_key; put those in a second layer",
        )?;
        limiter.limit = limiter.limit.or(adapts.then_some(u32::MAX));
        limiter.has_many_pools = adapts_by.is_some();
        let template = limiter.clock(site.clock.clone());
        let (limiter, classifier) = (template.clone().build()?, common.options.classifier.clone());
        let adaptation = match (controller, adapts_by) {
            (None, _) => None,
            (Some(make), None) => {
                let pool = &limiter.pool;
                Some(Adaptation::Whole(AdaptivePool::new(
                    pool.clone(),
                    pool.clone(),
                    make(),
                    classifier,
                )))
            }
            (Some(make), Some(key)) => {
                Some(Adaptation::Keyed(key, AdaptivePools::new(template, make, classifier)?.into()))
            }
        };
        #[cfg(feature = "redis")]
        let shared =
            site.store.map(|store| SharedPool::new(store.0, &limiter.pool, settings.on_failure));
        let reads_requests =
            readers.per_key.is_some() || readers.weight.is_some() || !common.is_blind();
        let gate = ConcurrencyGate {
            is_blind: !(reads_requests || limiter.has_shadows() || is_shared || adapts),
            delay: (adapts && watches_delay)
                .then(|| SchedulingDelay::new(&site.clock, DEFAULT_MAX_DELAY)),
            #[cfg(feature = "redis")]
            shared: shared.transpose()?,
            limiter,
            readers,
            common,
            adaptation,
            is_shared,
        };
        describe(&gate);
        Ok(Self(gate.into()))
    }
}

pub(super) fn describe<R: 'static>(gate: &ConcurrencyGate<R>) {
    let limiter = gate.limiter.clone();
    let (whole, keyed) = match &gate.adaptation {
        Some(Adaptation::Whole(adaptive)) => (Some(adaptive.clone()), None),
        Some(Adaptation::Keyed(_, pools)) => (None, Some(pools.clone())),
        None => (None, None),
    };
    #[cfg(feature = "redis")]
    let link = gate.shared.as_ref().map(|shared| shared.link.clone());
    gate.common.describe_with(move |snapshot| {
        snapshot.limits = limiter.snapshots();
        let total = &mut snapshot.limits[0];
        if let Some(adaptive) = &whole {
            total.limit = Some(adaptive.limit()).filter(|limit| *limit != u32::MAX).map(u64::from);
        }
        if let Some([keys, evicted, in_flight, waiting]) =
            keyed.as_ref().map(|pools| pools.totals())
        {
            (total.keys_held, total.keys_evicted, total.in_flight, total.waiting) =
                (keys, evicted, Some(in_flight), waiting);
        }
        #[cfg(feature = "redis")]
        {
            snapshot.store = link.as_ref().map(|link| link.snapshot());
        }
    });
}

opaque_debug!(ConcurrencySettings<R>);
