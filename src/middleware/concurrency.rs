//! The concurrency limit as a gate.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::header::UPGRADE;
use http::request::Parts;
use tower_layer::Layer;

use super::blocking::{BlockingLayer, NEEDS_THE_REQUEST, Reserve};
use super::builder::{Buildable, Builder};
use super::gate::{Common, Entry, Gate, Glance, Refusal, Ticket};
use super::{Gated, Outbound};
use crate::clock::SECOND;
use crate::concurrency::{
    Acquired, Claim, ConcurrencyLimiter, ConcurrencyLimiterBuilder, KeyLimit, Permit, QueueBounds,
};
use crate::error::{ConfigError, or_panic, require};
use crate::key_value::KeyWriter;
use crate::policy::{Choice, Chooser, Key, Miss, Plans, Reader};
use crate::protocol::{Hold, Outcome, Reply, as_http, as_http_mut};
use crate::rejection::Rejection;
use crate::store::{Site, StoreFailure};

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
pub struct ConcurrencyLimitLayer<R = Parts>(Arc<ConcurrencyGate<R>>);

struct ConcurrencyGate<R> {
    limiter: ConcurrencyLimiter,
    readers: Readers<R>,
    common: Common<R>,
    looks_up: bool,
    #[cfg(feature = "redis")]
    shared: Option<crate::concurrency::SharedPool>,
    is_shared: bool,
    /// Whether every request makes the same claim.
    is_blind: bool,
}

struct Readers<R> {
    per_key: Option<(Key<R>, Chooser<R, u32>)>,
    weight: Option<Reader<R, u32>>,
    releases_at_head: bool,
}

/// What a [`Builder`] of concurrency limits collects.
pub struct ConcurrencySettings<R> {
    limiter: ConcurrencyLimiterBuilder,
    on_failure: StoreFailure,
    readers: Readers<R>,
}

/// The permits of a request that asks to upgrade its connection, as a WebSocket does.
///
/// It is in such a request's extensions. A layer cannot follow the upgraded socket, so move this
/// into the socket's task: the request counts until it is dropped.
#[derive(Clone, Debug, Default)]
pub struct UpgradePermit(Vec<Kept>);

/// Permits that are given back when the last clone is dropped.
type Kept = Arc<dyn std::any::Any + Send + Sync>;

impl ConcurrencyLimitLayer {
    /// At most `limit` requests in flight.
    pub fn new(limit: u32) -> Self {
        or_panic(Self::builder(limit).build())
    }

    /// Starts from a limit on the total, or from `None` for limits on keys alone.
    pub fn builder(limit: impl Into<Option<u32>>) -> Builder<Self> {
        Self::builder_for(limit.into())
    }

    /// For a service whose requests are `R` and not HTTP. It refuses with a
    /// [`BoxError`](crate::BoxError) that downcasts to [`Rejection`].
    pub fn builder_for<R: 'static>(
        limit: impl Into<Option<u32>>,
    ) -> Builder<ConcurrencyLimitLayer<R>> {
        let readers = Readers { per_key: None, weight: None, releases_at_head: false };
        Builder::new(ConcurrencySettings {
            limiter: ConcurrencyLimiter::builder(limit),
            on_failure: StoreFailure::Local,
            readers,
        })
    }

    /// For use in front of a client. It refuses with an error that holds a [`Rejection`].
    pub fn outbound(self) -> Outbound<Self> {
        Outbound(self)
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
    fn with_limiter(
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
        let ConcurrencySettings { limiter, readers, .. } = settings;
        let looks_up = (readers.per_key.iter())
            .any(|(key, plans)| key.lookups.len() + plans.lookups().len() > 0);
        let (limiter, is_shared) = (limiter.clock(site.clock).build()?, site.store.is_some());
        #[cfg(feature = "redis")]
        let shared = site.store.map(|store| {
            crate::concurrency::SharedPool::new(store.0, &limiter.pool, settings.on_failure)
        });
        let is_blind = readers.per_key.is_none()
            && readers.weight.is_none()
            && common.exempt.is_empty()
            && common.priority.is_none()
            && !limiter.has_shadows()
            && !is_shared;
        Ok(Self(Arc::new(ConcurrencyGate {
            limiter,
            readers,
            common,
            looks_up,
            #[cfg(feature = "redis")]
            shared: shared.transpose()?,
            is_shared,
            is_blind,
        })))
    }
}

impl<R> Clone for ConcurrencyLimitLayer<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S, R> Layer<S> for ConcurrencyLimitLayer<R> {
    type Service = ConcurrencyLimit<S, R>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}

/// Why a request has no permit yet.
pub struct ConcurrencyWait(Option<(Claim, Acquired)>);

impl<R: 'static> ConcurrencyGate<R> {
    #[inline]
    fn claim(&self, head: &R) -> Result<Claim, Rejection> {
        let mut claim = Claim { priority: self.common.priority(head), ..Claim::default() };
        if let Some(weight) = &self.readers.weight {
            claim.weight = weight(head);
        }
        let Some((key, plans)) = &self.readers.per_key else { return Ok(claim) };
        let keyed = || -> Result<Claim, Miss> {
            let key_limit = match plans.choose(head)? {
                Choice::Otherwise => claim.key_limit,
                Choice::Named(name) => self.limiter.plan(name),
                Choice::LookedUp(limit) => KeyLimit::LookedUp(limit),
            };
            Ok(Claim {
                key: Some(key.of(head, KeyWriter::for_store(self.is_shared))?),
                key_limit,
                ..claim
            })
        };
        keyed().or_else(|miss| {
            let rejection = miss.rejection(&self.limiter.pool.names[1]);
            rejection.filter(|_| !self.limiter.has_shadow_keys()).map_or(Ok(claim), Err)
        })
    }

    #[inline]
    fn decide(&self, head: &mut R) -> Entry<ConcurrencyTicket, ConcurrencyWait> {
        let claim = match self.claim(head) {
            Ok(claim) => claim,
            Err(rejection) => return Entry::Refused(rejection.into()),
        };
        match self.limiter.pool.acquire(&claim, &self.limiter.pool.bounds) {
            Acquired::Now(permit) if !self.is_shared => {
                Entry::Now(self.admit(head, &claim, permit, None))
            }
            Acquired::Refused(rejection) => Entry::Refused(self.refusal(head, rejection)),
            acquired => Entry::Later(ConcurrencyWait(Some((claim, acquired)))),
        }
    }

    /// Waits for the permit, and then for the other nodes' consent if the limit is shared.
    async fn finish(
        &self,
        _claim: &Claim,
        acquired: Acquired,
    ) -> Result<(Permit, Option<Kept>), Rejection> {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            let arrived = self.limiter.pool.clock.now();
            let permit = acquired.finish().await?;
            return match shared.acquire(&self.limiter.pool, _claim, arrived).await {
                Ok(holdings) => Ok((permit, Some(Arc::new(holdings)))),
                Err(rejection) => {
                    permit.discard();
                    Err(rejection)
                }
            };
        }
        Ok((acquired.finish().await?, None))
    }

    #[inline]
    fn admit(
        &self,
        head: &mut R,
        claim: &Claim,
        mut permit: Permit,
        remote: Option<Kept>,
    ) -> ConcurrencyTicket {
        if let Some(rejection) = permit.try_in_shadow(claim) {
            self.common.refused_in_shadow(rejection, head);
        }
        let upgrade = upgrade_permit(head);
        if upgrade.is_none() && remote.is_none() {
            return self.ticket(permit);
        }
        // Redis must hear of the release before a local waiter asks it.
        let kept: Kept = Arc::new((remote, permit));
        if let Some(UpgradePermit(permits)) = upgrade {
            permits.push(kept.clone());
        }
        ConcurrencyTicket(Held::Shared(kept), self.readers.releases_at_head)
    }

    #[inline(always)]
    fn ticket(&self, permit: Permit) -> ConcurrencyTicket {
        ConcurrencyTicket(Held::Own(permit), self.readers.releases_at_head)
    }

    fn refusal(&self, head: &R, rejection: Rejection) -> Refusal {
        self.readers.per_key.iter().for_each(|(key, _)| key.advise(head));
        rejection.into()
    }
}

/// The request's [`UpgradePermit`], made if need be, if it asks for an upgrade.
#[inline]
fn upgrade_permit<R: 'static>(head: &mut R) -> Option<&mut UpgradePermit> {
    let head = as_http_mut(head).filter(|head| asks_for_upgrade(head))?;
    Some(head.extensions.get_or_insert_default())
}

#[inline(always)]
fn asks_for_upgrade(head: &Parts) -> bool {
    head.method == Method::CONNECT || head.headers.contains_key(UPGRADE)
}

impl<R: Send + 'static> Gate for ConcurrencyLimitLayer<R> {
    type Head = R;
    type Transport = R;
    type Ticket = ConcurrencyTicket;
    type Wait = ConcurrencyWait;

    fn common(&self) -> &Common<R> {
        &self.0.common
    }

    #[inline(always)]
    fn wave_through(&self, head: &R) -> Result<ConcurrencyTicket, Option<Glance>> {
        if !self.0.is_blind || as_http(head).is_some_and(asks_for_upgrade) {
            return Err(None);
        }
        self.0.limiter.pool.try_take_one().map(|permit| self.0.ticket(permit)).ok_or(None)
    }

    #[inline]
    fn enter(&self, head: &mut R, _: Option<Glance>) -> Entry<ConcurrencyTicket, ConcurrencyWait> {
        if self.0.common.is_exempt(head) {
            // The handler asks for it whether or not the request counts.
            upgrade_permit(head);
            Entry::Now(ConcurrencyTicket(Held::Exempt, true))
        } else if self.0.looks_up {
            Entry::Later(ConcurrencyWait(None))
        } else {
            self.0.decide(head)
        }
    }

    async fn wait(
        &self,
        mut wait: ConcurrencyWait,
        head: &mut R,
    ) -> Result<ConcurrencyTicket, Refusal> {
        let gate = &*self.0;
        let (claim, acquired) = loop {
            if let Some(pending) = wait.0 {
                break pending;
            }
            if let Some((key, plans)) = &gate.readers.per_key {
                for lookup in key.lookups.iter().chain(plans.lookups()) {
                    lookup(head).await;
                }
            }
            wait = match gate.decide(head) {
                Entry::Now(ticket) => return Ok(ticket),
                Entry::Refused(refusal) => return Err(refusal),
                Entry::Later(wait) => wait,
            };
        };
        match gate.finish(&claim, acquired).await {
            Ok((permit, remote)) => Ok(gate.admit(head, &claim, permit, remote)),
            Err(rejection) => Err(gate.refusal(head, rejection)),
        }
    }
}

impl<R: Send + 'static> Reserve for ConcurrencyLimitLayer<R> {
    fn try_reserve(&self) -> Option<ConcurrencyTicket> {
        self.0.limiter.pool.try_take_one().map(|permit| self.0.ticket(permit))
    }

    async fn reserve(self) -> ConcurrencyTicket {
        let pool = &self.0.limiter.pool;
        loop {
            if let Ok(permit) =
                pool.acquire(&Claim::default(), &QueueBounds::BLOCKING).finish().await
            {
                return self.0.ticket(permit);
            }
            // The limit is zero, and may yet be raised.
            pool.clock.sleep_until(pool.clock.now() + SECOND / 10).await;
        }
    }
}

/// An admitted request's permit, and whether to release it at the response's head.
#[derive(Debug)]
pub struct ConcurrencyTicket(Held, bool);

#[derive(Debug)]
enum Held {
    Exempt,
    Own(Permit),
    Shared(Kept),
}

impl Ticket for ConcurrencyTicket {
    #[inline]
    fn finish(self, outcome: Outcome) {
        if let (Held::Own(permit), Outcome::Refused) = (self.0, outcome) {
            permit.discard();
        }
    }

    #[inline(always)]
    fn hold(self, reply: &Reply<'_>) -> Hold {
        if reply.is_refusal() {
            self.finish(Outcome::Refused);
            return Hold::default();
        }
        match self {
            Self(Held::Own(permit), false) => Hold::permit(permit, reply),
            Self(Held::Shared(permit), false) => Hold::until_end(reply, |_| drop(permit)),
            _ => Hold::default(),
        }
    }
}

opaque_debug!(ConcurrencyLimitLayer<R>, ConcurrencySettings<R>, ConcurrencyWait);
