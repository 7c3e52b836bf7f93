//! What a request holds once the rate limits have admitted it.

use std::sync::Arc;

use http::HeaderMap;

use super::RateGate;
use crate::algorithm::Standing;
use crate::middleware::gate::Ticket;
use crate::observe::{Outcome, Stopwatch};
use crate::protocol::{Hold, QuotaHeaders, Reply};
use crate::rate::{Charges, Meter};
use crate::store::Charge;

/// The charges of an admitted request, kept for its headers and for refunds.
pub struct RateTicket<R> {
    pub(super) gate: Arc<RateGate<R>>,
    pub(super) paid: Paid,
    pub(super) now: u64,
}

/// Tickets are moved several times, so the common one is small and the rest are boxed.
pub(super) enum Paid {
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

opaque_debug!(RateTicket<R>);
