//! The rate limit as a gate.

use std::sync::Arc;

use http::HeaderMap;
use http::request::Parts;
use smallvec::smallvec;

use super::Gated;
use super::blocking::{BlockingLayer, NEEDS_THE_REQUEST, Reserve};
use super::builder::{Buildable, Builder};
use super::common::Common;
use super::gate::{Entry, Gate, Glance, Refusal, Ticket};
use crate::algorithm::Standing;
use crate::clock::{FOREVER, SECOND};
use crate::error::{ConfigError, or_panic, require};
use crate::key_value::KeyWriter;
use crate::observe::{Outcome, Stopwatch};
use crate::policy::{Given, Key, Limit, Lineage, RatePolicy};
use crate::protocol::{Hold, QuotaHeaders, Reply, as_http, as_http_mut, grpc};
use crate::quota::Quota;
use crate::rate::{Charges, LimitHandle, Meter, Step, Waiting};
use crate::rejection::Rejection;
use crate::store::{Charge, Patience, Site};

/// The service that a [`RateLimitLayer`] makes.
pub type RateLimit<S, R = Parts> = Gated<S, RateLimitLayer<R>>;

/// Limits how often requests pass.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::*;
/// # fn main() -> Result<(), ConfigError> {
/// let whole_service = RateLimitLayer::new(Quota::per_second(100));
/// let each_address = RateLimitLayer::keyed(Key::peer_ip(), Quota::per_minute(60).burst(10));
/// let both = RateLimitLayer::builder()
///     .limit(Limit::new("total", Quota::per_second(100)))
///     .limit(Limit::new("ip", Quota::per_minute(60)).by(Key::peer_ip()))
///     .build()?;
/// # Ok(()) }
/// ```
///
/// A layer's clones, and all the services that they make, share one budget.
pub struct RateLimitLayer<R = Parts>(Arc<RateGate<R>>);

struct RateGate<R> {
    policy: RatePolicy<R>,
    common: Common<R>,
    headers: QuotaHeaders,
    exposes_decision: bool,
    /// Whether an admission needs nothing but its charges.
    is_plain: bool,
}

/// What a [`Builder`] of rate limits collects.
pub struct RateSettings<R> {
    pub(super) limits: Vec<Limit<R>>,
    pub(crate) lineage: Lineage<R>,
    headers: QuotaHeaders,
    exposes_decision: bool,
}

impl<R> Default for RateSettings<R> {
    fn default() -> Self {
        Self {
            limits: Vec::new(),
            lineage: Lineage { selector: None, predecessor: None },
            headers: QuotaHeaders::default(),
            exposes_decision: false,
        }
    }
}

impl RateLimitLayer {
    /// One budget for all requests.
    ///
    /// # Panics
    /// If the quota cannot work. [`builder`](Self::builder) returns the error instead.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        or_panic(Self::builder().limit(Limit::new("default", quota)).build())
    }

    /// For several limits, and every other setting.
    pub fn builder() -> Builder<Self> {
        Self::builder_for()
    }

    /// For a service whose requests are `R` and not HTTP. It refuses with a
    /// [`BoxError`](crate::BoxError) that downcasts to [`Rejection`].
    pub fn builder_for<R: 'static>() -> Builder<RateLimitLayer<R>> {
        Builder::new(RateSettings::default())
    }
}

impl<R: 'static> RateLimitLayer<R> {
    /// A budget for each value of `key`.
    ///
    /// # Panics
    /// If the key or the quota cannot work.
    #[track_caller]
    pub fn keyed(key: impl Into<Key<R>>, quota: Quota) -> Self {
        or_panic(RateLimitLayer::builder_for().limit(Limit::new("default", quota).by(key)).build())
    }

    /// A handle to the limit with this name. The one-line constructors name theirs `"default"`.
    pub fn handle(&self, limit: &str) -> Option<LimitHandle> {
        LimitHandle::find(&self.0.policy.stack, limit)
    }

    /// Blocks callers in `poll_ready` instead of refusing them, as `tower::limit` does.
    ///
    /// It fails if a limit needs to see the request, which `poll_ready` cannot.
    pub fn blocking(self) -> Result<BlockingLayer<Self>, ConfigError> {
        let RateGate { policy, common, is_plain, .. } = &*self.0;
        let is_blind = *is_plain && common.is_blind() && policy.blind_charges().is_some();
        require(is_blind, NEEDS_THE_REQUEST).map(|()| BlockingLayer(self))
    }
}

impl<R: 'static, L: Buildable<Request = R, Settings = RateSettings<R>>> Builder<L> {
    /// Adds a limit. A request is charged to all the limits that apply to it, or to none.
    pub fn limit(mut self, limit: Limit<R>) -> Self {
        self.settings.limits.push(limit);
        self
    }
}

impl Builder<RateLimitLayer> {
    /// Which quota headers to send.
    pub fn headers(mut self, headers: QuotaHeaders) -> Self {
        self.settings.headers = headers;
        self
    }

    /// Puts a [`Decision`](crate::Decision) in each request's extensions, for the handler.
    pub fn expose_decision(mut self) -> Self {
        self.settings.exposes_decision = true;
        self
    }
}

impl<R: 'static> Buildable for RateLimitLayer<R> {
    type Request = R;
    type Settings = RateSettings<R>;

    fn build(
        common: Common<R>,
        site: Site,
        settings: RateSettings<R>,
    ) -> Result<Self, ConfigError> {
        let RateSettings { limits, lineage, headers, exposes_decision } = settings;
        let policy =
            RatePolicy::new(limits, lineage, site, common.options.classifier.clone(), false)?;
        let stack = policy.stack.clone();
        common.describe_with(move |snapshot| stack.describe(snapshot));
        let is_plain =
            !(policy.has_shadows || policy.is_metered || policy.adapts || exposes_decision);
        Ok(Self(Arc::new(RateGate { policy, common, headers, exposes_decision, is_plain })))
    }
}

gate_layer!(RateLimitLayer);

/// Why a request is not decided yet.
pub struct RateWait(Option<Waiting>);

fn patience<R: 'static>(head: &R) -> Patience {
    let timeout = as_http(head).and_then(|head| grpc::timeout(&head.headers));
    timeout.map_or(Patience::OF_QUOTA, Patience::AtMost)
}

impl<R: Send + 'static> RateLimitLayer<R> {
    #[cfg(feature = "rules")]
    pub(crate) fn stack(&self) -> Arc<crate::rate::Stack> {
        self.0.policy.stack.clone()
    }

    #[inline]
    fn decide(&self, head: &mut R) -> Entry<RateTicket<R>, RateWait> {
        let RateGate { policy, common, .. } = &*self.0;
        let (given, mut charges) = (Given::alone(common.priority(head)), Charges::new());
        match policy.charges(head, given, &mut charges) {
            Ok(()) => self.charge(head, charges, policy.stack.clock.now()),
            Err(rejection) => Entry::Refused(rejection.into()),
        }
    }

    #[inline]
    fn charge(
        &self,
        head: &mut R,
        mut charges: Charges,
        now: u64,
    ) -> Entry<RateTicket<R>, RateWait> {
        let policy = &self.0.policy;
        match policy.stack.decide(&mut charges, patience(head), now) {
            Step::Admitted => Entry::Now(self.admit(head, charges, now, 0)),
            Step::Refused(rejection) => {
                Entry::Refused(self.refusal(head, &charges, rejection, now))
            }
            Step::Queued(place) => {
                let waiting = Waiting::new(&policy.stack, charges, place, patience(head), now);
                Entry::Later(RateWait(Some(waiting)))
            }
        }
    }

    #[inline]
    fn admit(&self, head: &mut R, mut charges: Charges, now: u64, waited: u64) -> RateTicket<R> {
        let meter =
            if self.0.is_plain { None } else { self.report(head, &mut charges, now, waited) };
        self.ticket(charges, meter, now)
    }

    #[inline]
    fn ticket(&self, charges: Charges, meter: Option<Meter>, now: u64) -> RateTicket<R> {
        let watches = if self.0.policy.adapts {
            self.0.policy.stopwatches(&charges, now)
        } else {
            Vec::new()
        };
        RateTicket {
            gate: self.0.clone(),
            paid: Paid::Itemised(Box::new((charges, meter, watches))),
            now,
        }
    }

    /// Asks the shadow limits, and leaves on the request what the handler asked for.
    fn report(&self, head: &mut R, charges: &mut [Charge], now: u64, waited: u64) -> Option<Meter> {
        let RateGate { policy, common, exposes_decision, .. } = &*self.0;
        policy.stack.shadow(charges, now, |rejection| common.refused_in_shadow(rejection, head));
        let extensions = &mut as_http_mut(head)?.extensions;
        // A decision that no limit had a part in does not replace a real one.
        if *exposes_decision
            && (!charges.is_empty() || extensions.get::<crate::Decision>().is_none())
        {
            extensions.insert(policy.stack.decision(charges, now, waited));
        }
        let meter =
            policy.is_metered.then(|| Meter::new(&policy.stack, charges, extensions.remove()))?;
        extensions.insert(meter.clone());
        Some(meter)
    }

    fn refusal(&self, head: &R, charges: &[Charge], rejection: Rejection, now: u64) -> Refusal {
        let RateGate { policy, headers, .. } = &*self.0;
        let mut refusal = Refusal::from(rejection);
        if as_http(head).is_some() {
            policy.advise(charges, head);
            let items = policy.header_items(charges);
            headers.write(&mut refusal.headers, items, now, Some(&refusal.rejection));
        }
        refusal
    }
}

impl<R: Send + 'static> Gate for RateLimitLayer<R> {
    type Head = R;
    type Transport = R;
    type Ticket = RateTicket<R>;
    type Wait = RateWait;

    #[inline(always)]
    fn common(&self) -> &Common<R> {
        &self.0.common
    }

    fn let_pass(&self, head: &mut R) {
        if !self.0.is_plain {
            self.report(head, &mut [], 0, 0);
        }
    }

    #[inline(always)]
    fn wave_through(&self, head: &R) -> Result<RateTicket<R>, Option<Glance>> {
        let RateGate { policy, common, is_plain, .. } = &*self.0;
        let (account, key) = policy.lone_limit().filter(|_| *is_plain).ok_or(None)?;
        if common.is_exempt(head) {
            return Err(None);
        }
        let now = policy.stack.clock.now();
        let key = match key {
            Some(key) => key.of(head, KeyWriter::new()).map_err(|_| None)?,
            None => 0,
        };
        let standing = account.ledger.try_charge(key, 1, now).ok_or(Some(Glance { key, now }))?;
        Ok(RateTicket { gate: self.0.clone(), paid: Paid::One { key, standing }, now })
    }

    #[inline]
    fn enter(&self, head: &mut R, glance: Option<Glance>) -> Entry<RateTicket<R>, RateWait> {
        if let Some(Glance { key, now }) = glance {
            self.charge(head, smallvec![Charge::new(key, 1, None)], now)
        } else if self.0.common.is_exempt(head) {
            Entry::Now(self.admit(head, Charges::new(), 0, 0))
        } else if self.0.policy.looks_up {
            Entry::Later(RateWait(None))
        } else {
            self.decide(head)
        }
    }

    async fn wait(&self, mut wait: RateWait, head: &mut R) -> Result<RateTicket<R>, Refusal> {
        let policy = &self.0.policy;
        let waiting = loop {
            if let Some(waiting) = wait.0 {
                break waiting;
            }
            policy.look_up(head).await;
            wait = match self.decide(head) {
                Entry::Now(ticket) => return Ok(ticket),
                Entry::Refused(refusal) => return Err(refusal),
                Entry::Later(wait) => wait,
            };
        };
        let arrived = waiting.arrived;
        let (charges, result) = waiting.finish().await;
        let now = policy.stack.clock.now();
        match result {
            Ok(()) => Ok(self.admit(head, charges, now, now.saturating_sub(arrived))),
            Err(rejection) => Err(self.refusal(head, &charges, rejection, now)),
        }
    }
}

impl<R: Send + 'static> Reserve for RateLimitLayer<R> {
    fn try_reserve(&self) -> Option<RateTicket<R>> {
        let policy = &self.0.policy;
        let (mut charges, now) = (policy.blind_charges()?, policy.stack.clock.now());
        let in_memory = Some(&policy.stack).filter(|stack| stack.remote.is_none())?;
        let step = in_memory.decide(&mut charges, Patience::Exactly(0), now);
        matches!(step, Step::Admitted).then(|| self.ticket(charges, None, now))
    }

    async fn reserve(self) -> RateTicket<R> {
        let stack = &self.0.policy.stack;
        loop {
            let charges = self.0.policy.blind_charges().unwrap_or_default();
            let wait = match stack.acquire(charges, Patience::Exactly(FOREVER)).await {
                Ok((charges, _)) => {
                    return self.ticket(charges, None, stack.clock.now());
                }
                // A full line, a ban, or a quota of zero that may yet be raised.
                Err(rejection) => {
                    rejection.retry_after.unwrap_or(SECOND).clamp(SECOND / 100, SECOND)
                }
            };
            stack.clock.sleep_until(stack.clock.now() + wait).await;
        }
    }
}

/// The charges of an admitted request, kept for its headers and for refunds.
pub struct RateTicket<R> {
    gate: Arc<RateGate<R>>,
    paid: Paid,
    now: u64,
}

/// Tickets are moved several times, so the common one is small and the rest are boxed.
enum Paid {
    One { key: u64, standing: Standing },
    Itemised(Box<(Charges, Option<Meter>, Vec<Stopwatch>)>),
}

impl<R> RateTicket<R> {
    #[inline(always)]
    fn with_charges(&self, read: impl FnOnce(&[Charge])) {
        match self.paid {
            Paid::One { key, standing } => {
                read(&[Charge { paid: true, standing, ..Charge::new(key, 1, None) }])
            }
            Paid::Itemised(ref items) => read(&items.0),
        }
    }

    /// Whether there were any.
    #[inline(always)]
    fn stop_watches(&mut self, outcome: impl Fn() -> Outcome) -> bool {
        let Paid::Itemised(items) = &mut self.paid else { return false };
        items.2.iter_mut().for_each(|watch| watch.stop(Some(outcome())));
        !items.2.is_empty()
    }

    #[inline(always)]
    fn meter(&self) -> Option<&Meter> {
        if let Paid::Itemised(items) = &self.paid { items.1.as_ref() } else { None }
    }
}

impl<R: 'static> Ticket for RateTicket<R> {
    #[inline(always)]
    fn annotate(&self, headers: &mut HeaderMap) {
        let RateGate { policy, headers: style, .. } = &*self.gate;
        if *style != QuotaHeaders::None {
            self.with_charges(|charges| {
                style.write(headers, policy.header_items(charges), self.now, None)
            });
        }
    }

    fn finish(mut self, outcome: Outcome) {
        self.stop_watches(|| outcome);
        self.with_charges(|charges| self.gate.policy.refund_uncounted(charges, outcome));
        if let Some(meter) = self.meter().filter(|_| !outcome.is_refused()) {
            meter.settle();
        }
    }

    #[inline(always)]
    fn hold(mut self, reply: &Reply<'_>) -> Hold {
        // A gRPC call is timed to its head, and may yet fail in its trailers.
        let may_fail_late = self.stop_watches(|| reply.outcome().unwrap_or(Outcome::Grpc(0)))
            && reply.outcome().is_none();
        if !may_fail_late && let Paid::Itemised(items) = &mut self.paid {
            items.2.clear();
        }
        let needs_outcome = may_fail_late || self.gate.policy.counts_outcomes;
        if reply.refusal().is_some() || (needs_outcome && self.meter().is_none()) {
            Hold::until_outcome(reply, |outcome| self.finish(outcome))
        } else if self.meter().is_some() {
            Hold::until_end(reply, |outcome| self.finish(outcome))
        } else {
            Hold::default()
        }
    }
}

opaque_debug!(RateSettings<R>, RateTicket<R>, RateWait);
