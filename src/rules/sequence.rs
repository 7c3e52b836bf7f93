//! Several gates, one after another, as one.

use std::error::Error;
use std::future::Future;
use std::pin::Pin;

use http::HeaderMap;
use http::request::Parts;
use smallvec::SmallVec;

use crate::gate::body::BodyGuard;
use crate::gate::gate::{Entry, Gate, Refusal, Ticket};
use crate::http::response_head::ResponseHead;
use crate::monitor::snapshot::Snapshot;
use crate::outcome::Outcome;

type Turn<'a> = Pin<Box<dyn Future<Output = Result<Box<dyn AnyTicket>, Refusal>> + Send + 'a>>;
pub(super) type AnyWait = Box<dyn for<'a> FnOnce(&'a mut Parts) -> Turn<'a> + Send>;

/// [`Gate`] without its types.
pub(super) trait AnyGate: Send + Sync {
    fn enter(&self, head: &mut Parts) -> Entry<Box<dyn AnyTicket>, AnyWait>;

    fn snapshot(&self) -> Snapshot;
}

pub(super) trait AnyTicket: Send + Sync {
    fn annotate(&self, headers: &mut HeaderMap);

    fn finish(self: Box<Self>, outcome: Outcome);

    fn fail(self: Box<Self>, error: &(dyn Error + 'static));

    fn hold(self: Box<Self>, reply: &ResponseHead<'_>) -> BodyGuard;
}

impl<L: Gate<Head = Parts>> AnyGate for L {
    fn enter(&self, head: &mut Parts) -> Entry<Box<dyn AnyTicket>, AnyWait> {
        match Gate::enter(self, head, None) {
            Entry::Now(ticket) => Entry::Now(Box::new(ticket)),
            Entry::Refused(refusal) => Entry::Refused(refusal),
            Entry::Later(wait) => {
                let gate = self.clone();
                Entry::Later(Box::new(|head| {
                    Box::pin(async move { Ok(Box::new(gate.wait(wait, head).await?) as _) })
                }))
            }
        }
    }

    fn snapshot(&self) -> Snapshot {
        self.common().monitor.snapshot()
    }
}

impl<T: Ticket> AnyTicket for T {
    fn annotate(&self, headers: &mut HeaderMap) {
        Ticket::annotate(self, headers);
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        Ticket::finish(*self, outcome);
    }

    fn fail(self: Box<Self>, error: &(dyn Error + 'static)) {
        Ticket::fail(*self, error);
    }

    fn hold(self: Box<Self>, reply: &ResponseHead<'_>) -> BodyGuard {
        Ticket::hold(*self, reply)
    }
}

/// The tickets of the gates that a request has passed.
#[derive(Default)]
pub struct Tickets {
    pub(super) all: SmallVec<[Box<dyn AnyTicket>; 2]>,
    pub(super) is_degraded: bool,
}

impl Ticket for Tickets {
    fn is_degraded(&self) -> bool {
        self.is_degraded
    }

    fn fail(self, error: &(dyn Error + 'static)) {
        self.all.into_iter().rev().for_each(|ticket| AnyTicket::fail(ticket, error));
    }

    fn annotate(&self, headers: &mut HeaderMap) {
        self.all.iter().for_each(|ticket| AnyTicket::annotate(&**ticket, headers));
    }

    fn finish(self, outcome: Outcome) {
        self.all.into_iter().rev().for_each(|ticket| AnyTicket::finish(ticket, outcome));
    }

    fn hold(self, reply: &ResponseHead<'_>) -> BodyGuard {
        self.all
            .into_iter()
            .rev()
            .map(|ticket| AnyTicket::hold(ticket, reply))
            .fold(BodyGuard::default(), BodyGuard::and)
    }
}

opaque_debug!(Tickets);
