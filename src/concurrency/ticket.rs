//! What a request holds once a concurrency layer has admitted it.

use std::any::Any;
use std::error::Error;
use std::sync::Arc;

use super::pool::Permit;
use crate::gate::body::BodyGuard;
use crate::gate::gate::Ticket;
use crate::http::response_head::{ResponseHead, outcome_of_error};
use crate::monitor::timer::RequestTimer;
use crate::outcome::Outcome;

/// Permits that are given back when the last clone is dropped.
pub(super) type Kept = Arc<dyn Any + Send + Sync>;

/// An admitted request's permit, and whether to release it at the response's head.
#[derive(Debug)]
pub struct ConcurrencyTicket(pub(super) Held, pub(super) bool);

#[derive(Debug)]
pub(super) enum Held {
    Exempt,
    Own(Permit),
    Shared(Kept),
    /// In this order, so that the controller has its say before the permit goes to a waiter.
    /// The last is for the key's limit.
    Timed(Box<(RequestTimer, Permit, Option<ConcurrencyTicket>)>),
}

impl Ticket for ConcurrencyTicket {
    #[inline]
    fn finish(self, outcome: Outcome) {
        match self.0 {
            Held::Own(permit) if outcome.is_refused() => permit.discard(),
            Held::Timed(mut timed) => timed.0.stop(Some(outcome)),
            _ => {}
        }
    }

    fn fail(self, error: &(dyn Error + 'static)) {
        match self.0 {
            Held::Timed(timed) => timed.0.fail(error),
            _ => self.finish(outcome_of_error(error)),
        }
    }

    #[inline(always)]
    fn hold(self, reply: &ResponseHead<'_>) -> BodyGuard {
        if let Some(refused) = reply.refusal() {
            self.finish(refused);
            return BodyGuard::default();
        }
        match self {
            Self(Held::Own(permit), false) => BodyGuard::permit(permit, reply),
            Self(Held::Shared(permit), false) => BodyGuard::until_end(reply, |_| drop(permit)),
            Self(Held::Timed(timed), _) => hold_timed(*timed, reply),
            _ => BodyGuard::default(),
        }
    }
}

fn hold_timed(
    timed: (RequestTimer, Permit, Option<ConcurrencyTicket>),
    reply: &ResponseHead<'_>,
) -> BodyGuard {
    let (watch, _total, key) = timed;
    watch.hold(reply).and(key.hold(reply))
}
