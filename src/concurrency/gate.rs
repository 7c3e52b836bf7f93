//! How a concurrency layer decides.

use std::sync::Arc;

use http::header::UPGRADE;
use http::{HeaderMap, Method};

use super::adaptive_pool::{AdaptivePool, AdaptivePools};
use super::counts::{Claim, KeyLimit};
use super::layer::{ConcurrencyLimitLayer, Readers};
use super::limiter::ConcurrencyLimiter;
use super::pool::{Acquired, Permit};
use super::queue::QueueBounds;
#[cfg(feature = "redis")]
use super::redis::SharedPool;
use super::ticket::{ConcurrencyTicket, Held, Kept};
use crate::clock::SECOND;
use crate::gate::blocking::Reserve;
use crate::gate::common::Common;
use crate::gate::gate::{Entry, Gate, Glance, Look, Refusal};
use crate::gate::transport::Outline;
use crate::http::head::{as_http, as_http_mut};
use crate::key::key::{Key, KeyError};
use crate::key::plans::Choice;
use crate::key::value::KeyWriter;
use crate::pressure::delay::SchedulingDelay;
use crate::rejection::{Reason, Rejection};

pub(super) struct ConcurrencyGate<R> {
    pub(super) limiter: ConcurrencyLimiter,
    pub(super) readers: Readers<R>,
    pub(super) common: Common<R>,
    pub(super) adaptation: Option<Adaptation<R>>,
    pub(super) delay: Option<Arc<SchedulingDelay>>,
    #[cfg(feature = "redis")]
    pub(super) shared: Option<SharedPool>,
    pub(super) is_shared: bool,
    /// Whether every request makes the same claim.
    pub(super) is_blind: bool,
}

pub(super) enum Adaptation<R> {
    Whole(Arc<AdaptivePool>),
    Keyed(Key<R>, Arc<AdaptivePools>),
}

/// The permits of a request that asks to upgrade its connection, as a WebSocket does.
///
/// It is in such a request's extensions. A layer cannot follow the upgraded socket, so move this
/// into the socket's task: the request counts until it is dropped.
#[derive(Clone, Debug, Default)]
pub struct UpgradePermit(Vec<Kept>);

/// A request that has no permit yet.
pub struct ConcurrencyWait(Stage);

enum Stage {
    /// Its key has to be looked up. With the scheduling delay that may shed it.
    Unasked(Option<Arc<SchedulingDelay>>),
    Asked(Asked),
}

struct Asked {
    claim: Claim,
    acquired: Acquired,
    adaptive: Option<Adaptive>,
}

/// The adaptive pool that a request is asked of, and the time.
type Adaptive = (Arc<AdaptivePool>, u64);

impl<R: 'static> ConcurrencyGate<R> {
    fn keys(&self) -> impl Iterator<Item = &Key<R>> {
        let per_key =
            self.readers.per_key.iter().flat_map(|(key, plans)| [Some(key), plans.key()]).flatten();
        per_key.chain(if let Some(Adaptation::Keyed(key, _)) = &self.adaptation {
            Some(key)
        } else {
            None
        })
    }

    #[inline]
    fn claim(&self, head: &R) -> Result<Claim, Rejection> {
        let mut claim = Claim { priority: self.common.priority(head), ..Claim::default() };
        if let Some(weight) = &self.readers.weight {
            claim.weight = weight(head);
        }
        let Some((key, plans)) = &self.readers.per_key else { return Ok(claim) };
        let keyed = || -> Result<Claim, KeyError> {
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
            let rejection = miss.rejection(&self.limiter.pool.tags[1]);
            rejection.filter(|_| !self.limiter.has_shadow_keys()).map_or(Ok(claim), Err)
        })
    }

    #[inline]
    fn ask(&self, head: &R, delay: Option<&Arc<SchedulingDelay>>) -> Result<Asked, Rejection> {
        let (claim, pool) = (self.claim(head)?, &self.limiter.pool);
        let fixed = || Asked { claim, acquired: pool.acquire(&claim, None), adaptive: None };
        let Some(adaptation) = &self.adaptation else { return Ok(fixed()) };
        let (now, overloaded) =
            (pool.clock.now(), || Rejection::new(&pool.tags[0], Reason::Overloaded, Some(SECOND)));
        if delay.is_some_and(|delay| delay.sheds(claim.priority, now)) {
            return Err(overloaded());
        }
        let adaptive = match adaptation {
            Adaptation::Whole(adaptive) => adaptive.clone(),
            Adaptation::Keyed(key, pools) => match key.of(head, KeyWriter::new()) {
                Ok(key) => pools.get(key, pool, now).ok_or_else(overloaded)?,
                Err(miss) => return miss.rejection(&pool.tags[0]).map_or_else(|| Ok(fixed()), Err),
            },
        };
        Ok(Asked {
            claim,
            acquired: adaptive.acquire(&claim, now),
            adaptive: Some((adaptive, now)),
        })
    }

    #[inline]
    fn enter(
        &self,
        head: &mut R,
        delay: Option<&Arc<SchedulingDelay>>,
    ) -> Entry<ConcurrencyTicket, ConcurrencyWait> {
        if self.common.is_exempt(head) {
            // The handler asks for it whether or not the request counts.
            upgrade_permit(head);
            return Entry::Now(ConcurrencyTicket(Held::Exempt, true));
        }
        if self.keys().any(|key| !key.lookups.is_empty()) {
            return Entry::Later(ConcurrencyWait(Stage::Unasked(delay.cloned())));
        }
        match self.ask(head, delay) {
            Ok(Asked { claim, acquired: Acquired::Now(permit), adaptive }) if !self.is_shared => {
                Entry::Now(self.admit(head, &claim, permit, None, adaptive))
            }
            Ok(Asked { acquired: Acquired::Refused(rejection), adaptive, .. }) => {
                Entry::Refused(self.refusal(head, rejection, adaptive))
            }
            Ok(asked) => Entry::Later(ConcurrencyWait(Stage::Asked(asked))),
            Err(rejection) => Entry::Refused(rejection.into()),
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
        adaptive: Option<Adaptive>,
    ) -> ConcurrencyTicket {
        if let Some(rejection) = permit.try_in_shadow(claim) {
            self.common.refused_in_shadow(rejection, head);
        }
        let upgrade = upgrade_permit(head);
        let Some((adaptive, now)) = adaptive else { return self.keep(permit, remote, upgrade) };
        // An open socket or stream is not work in progress, which is what an adaptive total counts.
        let key = permit.split_off_key(now).map(|permit| self.keep(permit, None, upgrade));
        ConcurrencyTicket(Held::Timed(Box::new((adaptive.admitted(now), permit, key))), true)
    }

    #[inline]
    fn keep(
        &self,
        permit: Permit,
        remote: Option<Kept>,
        upgrade: Option<&mut UpgradePermit>,
    ) -> ConcurrencyTicket {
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

    fn refusal(&self, head: &R, rejection: Rejection, adaptive: Option<Adaptive>) -> Refusal {
        self.readers.per_key.iter().for_each(|(key, _)| key.advise(head));
        if let Some((adaptive, _)) =
            adaptive.filter(|_| Arc::ptr_eq(&rejection.tag, &self.limiter.pool.tags[0]))
        {
            adaptive.refused();
        }
        rejection.into()
    }
}

/// The request's [`UpgradePermit`], made if need be, if it asks for an upgrade.
#[inline]
pub(crate) fn upgrade_permit<R: 'static>(head: &mut R) -> Option<&mut UpgradePermit> {
    let head = as_http_mut(head).filter(|head| asks_for_upgrade(&head.method, &head.headers))?;
    Some(head.extensions.get_or_insert_default())
}

#[inline(always)]
fn asks_for_upgrade(method: &Method, headers: &HeaderMap) -> bool {
    method == Method::CONNECT || headers.contains_key(UPGRADE)
}

impl<R: Send + 'static> Gate for ConcurrencyLimitLayer<R> {
    type Head = R;
    type Transport = R;
    type Ticket = ConcurrencyTicket;
    type Pass = ConcurrencyTicket;
    type Wait = ConcurrencyWait;

    #[inline(always)]
    fn common(&self) -> &Common<R> {
        &self.0.common
    }

    fn let_pass(&self, head: &mut R) {
        upgrade_permit(head);
    }

    #[inline(always)]
    fn look(&self, outline: Option<Outline<'_>>) -> Look {
        match outline.filter(|_| self.0.is_blind) {
            Some(outline) if !asks_for_upgrade(outline.method, outline.headers) => Look::Key(0),
            None if self.0.is_blind => Look::Closer,
            _ => Look::InFull,
        }
    }

    #[inline(always)]
    fn look_closer(&self, head: &R) -> Option<u64> {
        as_http(head).is_none_or(|head| !asks_for_upgrade(&head.method, &head.headers)).then_some(0)
    }

    #[inline(always)]
    fn wave_through(&self, _: u64) -> Result<ConcurrencyTicket, Option<Glance>> {
        self.try_reserve().ok_or(None)
    }

    #[inline]
    fn enter(&self, head: &mut R, _: Option<Glance>) -> Entry<ConcurrencyTicket, ConcurrencyWait> {
        self.0.enter(head, self.0.delay.as_ref())
    }

    /// A busy runtime here is no reason to spare another service.
    fn enter_outbound(
        &self,
        head: &mut R,
        _: Option<Glance>,
    ) -> Entry<ConcurrencyTicket, ConcurrencyWait> {
        self.0.enter(head, None)
    }

    async fn wait(
        &self,
        wait: ConcurrencyWait,
        head: &mut R,
    ) -> Result<ConcurrencyTicket, Refusal> {
        let gate = &*self.0;
        let Asked { claim, acquired, adaptive } = match wait.0 {
            Stage::Asked(asked) => asked,
            Stage::Unasked(delay) => {
                let keys: Vec<_> = gate.keys().collect();
                for key in keys {
                    key.look_up(head).await;
                }
                gate.ask(head, delay.as_ref())?
            }
        };
        match gate.finish(&claim, acquired).await {
            Ok((permit, remote)) => {
                let adaptive = adaptive.map(|(pool, _)| (pool, gate.limiter.pool.clock.now()));
                Ok(gate.admit(head, &claim, permit, remote, adaptive))
            }
            Err(rejection) => Err(gate.refusal(head, rejection, adaptive)),
        }
    }
}

impl<R: Send + 'static> Reserve for ConcurrencyLimitLayer<R> {
    #[inline(always)]
    fn try_reserve(&self) -> Option<ConcurrencyTicket> {
        Some(self.0.ticket(self.0.limiter.pool.try_take_one()?))
    }

    async fn reserve(self) -> ConcurrencyTicket {
        let pool = &self.0.limiter.pool;
        loop {
            if let Ok(permit) =
                pool.acquire(&Claim::default(), Some(QueueBounds::BLOCKING)).finish().await
            {
                return self.0.ticket(permit);
            }
            // The limit is zero, and may yet be raised.
            pool.clock.sleep_until(pool.clock.now() + SECOND / 10).await;
        }
    }
}

opaque_debug!(ConcurrencyWait);
