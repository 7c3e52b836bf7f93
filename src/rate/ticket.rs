//! What a request holds once the rate limits have admitted it.

use std::error::Error;
use std::sync::Arc;

use http::HeaderMap;

use super::layer::RateGate;
use super::set::Charges;
use super::settlement::Meter;
use crate::gate::body::BodyGuard;
use crate::gate::gate::Ticket;
use crate::http::response_head::{ResponseHead, outcome_of_error};
use crate::monitor::timer::RequestTimer;
use crate::outcome::Outcome;

/// The charges of an admitted request, kept for its headers and for refunds. It is boxed, as
/// tickets are moved several times.
pub struct RateTicket<R>(pub(super) Box<Paid<R>>);

pub(super) struct Paid<R> {
    pub(super) gate: Arc<RateGate<R>>,
    pub(super) charges: Charges,
    pub(super) now: u64,
    pub(super) meter: Option<Meter>,
    pub(super) watches: Vec<RequestTimer>,
}

impl<R: 'static> Ticket for RateTicket<R> {
    fn annotate(&self, headers: &mut HeaderMap) {
        let Paid { gate, charges, now, .. } = &*self.0;
        gate.headers.write(headers, gate.policy.header_items(charges), *now, None);
    }

    fn finish(mut self, outcome: Outcome) {
        let Paid { gate, charges, meter, watches, .. } = &mut *self.0;
        watches.iter_mut().for_each(|watch| watch.stop(Some(outcome)));
        gate.policy.refund_uncounted(charges, outcome);
        if let Some(meter) = meter.as_ref().filter(|_| !outcome.is_refused()) {
            meter.settle();
        }
    }

    fn fail(mut self, error: &(dyn Error + 'static)) {
        self.0.watches.drain(..).for_each(|watch| watch.fail(error));
        self.finish(outcome_of_error(error));
    }

    fn hold(mut self, reply: &ResponseHead<'_>) -> BodyGuard {
        let Paid { gate, meter, watches, .. } = &mut *self.0;
        if !watches.is_empty() {
            // A gRPC call is timed to its head, and may yet fail in its trailers.
            let outcome = reply.load();
            watches.iter_mut().for_each(|watch| watch.stop(outcome.or(Some(Outcome::Grpc(0)))));
            watches.retain(|_| outcome.is_none());
        }
        let needs_outcome = !watches.is_empty() || gate.policy.counts_outcomes;
        if reply.refusal().is_some() || (needs_outcome && meter.is_none()) {
            BodyGuard::until_outcome(reply, |outcome| self.finish(outcome))
        } else if meter.is_some() {
            BodyGuard::until_end(reply, |outcome| self.finish(outcome))
        } else {
            BodyGuard::default()
        }
    }
}

opaque_debug!(RateTicket<R>);
