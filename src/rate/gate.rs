//! The rate limit as a gate.

use smallvec::smallvec;

use super::charge::{Charge, MaxWait};
use super::layer::{RateGate, RateLimitLayer};
use super::policy::Given;
use super::set::{Charges, LimitSet, Step};
use super::settlement::Meter;
use super::short_way::RatePass;
use super::ticket::{Paid, RateTicket};
use super::waiting::Waiting;
use crate::clock::{FOREVER, SECOND};
use crate::gate::blocking::Reserve;
use crate::gate::common::Common;
use crate::gate::gate::{Entry, Gate, Glance, Look, Refusal};
use crate::gate::transport::Outline;
use crate::http::grpc;
use crate::http::head::{as_http, as_http_mut};
use crate::rejection::Rejection;

/// Why a request is not decided yet.
pub struct RateWait(Option<Waiting>);

fn patience<R: 'static>(head: &R) -> MaxWait {
    let timeout = as_http(head).and_then(|head| grpc::timeout(&head.headers));
    timeout.map_or(MaxWait::OF_QUOTA, MaxWait::AtMost)
}

impl<R: Send + 'static> RateLimitLayer<R> {
    #[cfg(feature = "rules")]
    pub(crate) fn stack(&self) -> std::sync::Arc<LimitSet> {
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
                let waiting =
                    Waiting::new(policy.stack.clone(), charges, place, patience(head), now);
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
        RateTicket(Box::new(Paid { gate: self.0.clone(), charges, now, meter, watches }))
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
    type Pass = RatePass;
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
    fn look(&self, outline: Option<Outline<'_>>) -> Look {
        match self.0.short_way.as_ref().filter(|way| way.is_open()) {
            Some(way) if self.0.common.options.exempt.is_empty() => way.look(outline),
            Some(_) => Look::Closer,
            None => Look::InFull,
        }
    }

    #[inline(always)]
    fn look_closer(&self, head: &R) -> Option<u64> {
        self.0.short_way.as_ref().filter(|_| !self.0.common.is_exempt(head))?.key(head)
    }

    #[inline(always)]
    fn wave_through(&self, key: u64) -> Result<RatePass, Option<Glance>> {
        self.0.short_way.as_ref().ok_or(None)?.charge(key)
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
        let mut waiting = loop {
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
        let result = waiting.finish().await;
        let (charges, arrived) = (std::mem::take(&mut waiting.charges), waiting.arrived);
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
        let step = in_memory.decide(&mut charges, MaxWait::Exactly(0), now);
        matches!(step, Step::Admitted).then(|| self.ticket(charges, None, now))
    }

    async fn reserve(self) -> RateTicket<R> {
        let stack = &self.0.policy.stack;
        loop {
            let mut charges = self.0.policy.blind_charges().unwrap_or_default();
            let wait = match stack.acquire(&mut charges, MaxWait::Exactly(FOREVER)).await {
                Ok(_) => return self.ticket(charges, None, stack.clock.now()),
                // A full line, a ban, or a quota of zero that may yet be raised.
                Err(rejection) => {
                    rejection.retry_after.unwrap_or(SECOND).clamp(SECOND / 100, SECOND)
                }
            };
            stack.clock.sleep_until(stack.clock.now() + wait).await;
        }
    }
}

opaque_debug!(RateWait);
