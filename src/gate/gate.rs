//! What every layer is: something that lets a request in now, later or not at all.
//!
//! These names are `pub` only because public bounds mention them. Users cannot reach them.

use std::convert::Infallible;
use std::error::Error;
use std::future::Future;
use std::sync::Arc;

use http::HeaderMap;

use super::body::BodyGuard;
use super::common::Common;
use super::transport::Outline;
use crate::http::answer::Answers;
use crate::http::response_head::{ResponseHead, load_of_error, outcome_of_error};
use crate::monitor::timer::RequestTimer;
use crate::outcome::Outcome;
use crate::rejection::Rejection;

pub trait Gate: Clone + Send + Sync + 'static {
    /// The part of a request that the gate looks at.
    type Head: Send + 'static;
    /// Selects the [`Transport`](super::transport::Transport).
    type Transport;
    type Ticket: Ticket;
    /// The ticket of [`Gate::wave_through`].
    type Pass: Ticket;
    type Wait: Send + 'static;

    fn common(&self) -> &Common<Self::Head>;

    /// Whether the request may be waved through, as far as its outline shows.
    #[inline(always)]
    fn look(&self, _outline: Option<Outline<'_>>) -> Look {
        Look::InFull
    }

    /// The key under which the request may be waved through.
    #[inline(always)]
    fn look_closer(&self, _head: &Self::Head) -> Option<u64> {
        None
    }

    /// Admits the common request while moving few bytes. Otherwise it changes nothing, and passes
    /// what it found out on to [`Gate::enter`].
    #[inline(always)]
    fn wave_through(&self, _key: u64) -> Result<Self::Pass, Option<Glance>> {
        Err(None)
    }

    #[inline]
    fn shed(&self, head: &Self::Head) -> Option<Refusal> {
        self.common().shed(head)
    }

    /// Gives a request that goes on uncounted the extensions that handlers may ask for.
    fn let_pass(&self, _head: &mut Self::Head) {}

    fn enter(
        &self,
        head: &mut Self::Head,
        glance: Option<Glance>,
    ) -> Entry<Self::Ticket, Self::Wait>;

    /// As [`Gate::enter`], for a request that leaves this process.
    fn enter_outbound(
        &self,
        head: &mut Self::Head,
        glance: Option<Glance>,
    ) -> Entry<Self::Ticket, Self::Wait> {
        self.enter(head, glance)
    }

    fn wait(
        &self,
        wait: Self::Wait,
        head: &mut Self::Head,
    ) -> impl Future<Output = Result<Self::Ticket, Refusal>> + Send;
}

/// What the outline of a request shows.
#[derive(Clone, Copy, Debug)]
pub enum Look {
    /// It may be waved through, under this key.
    Key(u64),
    /// Only its whole head can tell.
    Closer,
    InFull,
}

/// What is known of a request that was not waved through: it is not exempt, and has this key at this time.
#[derive(Clone, Copy, Debug)]
pub struct Glance {
    pub(crate) key: u64,
    pub(crate) now: u64,
}

#[derive(Debug)]
pub enum Entry<T, W> {
    Now(T),
    Refused(Refusal),
    /// Dropping it must give back whatever it holds.
    Later(W),
}

#[derive(Debug)]
pub struct Refusal {
    pub(crate) rejection: Rejection,
    /// The quota headers.
    pub(crate) headers: HeaderMap,
    /// In place of the layer's own.
    pub(crate) answers: Option<Arc<Answers>>,
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self { rejection, headers: HeaderMap::new(), answers: None }
    }
}

/// What an admitted request holds. Dropping it is a cancellation.
pub trait Ticket: Send + Sync + Sized + 'static {
    /// Whether the request goes on although it was over a limit, and so counts as refused.
    fn is_degraded(&self) -> bool {
        false
    }

    /// Adds to the headers of an inbound response.
    fn annotate(&self, _headers: &mut HeaderMap) {}

    /// The request is over.
    fn finish(self, outcome: Outcome);

    /// The request is over, with an error that can be looked into.
    fn fail(self, error: &(dyn Error + 'static)) {
        self.finish(outcome_of_error(error));
    }

    /// A response's head has come. Returns what must last as long as its body.
    fn hold(self, reply: &ResponseHead<'_>) -> BodyGuard;
}

/// Asks the gate, unless the request is shed first, and counts an admission.
#[inline]
pub(crate) fn enter<L: Gate>(
    gate: &L,
    head: &mut L::Head,
    glance: Option<Glance>,
) -> Entry<L::Ticket, L::Wait> {
    let entry = gate.shed(head).map_or_else(|| gate.enter(head, glance), Entry::Refused);
    if let Entry::Now(ticket) = &entry {
        gate.common().let_in(ticket);
    }
    entry
}

/// Waits for the gate, and counts the wait and an admission.
pub(crate) async fn await_turn<L: Gate>(
    gate: &L,
    wait: L::Wait,
    head: &mut L::Head,
) -> Result<L::Ticket, Refusal> {
    let monitor = &gate.common().monitor;
    let since = monitor.clock.now();
    let entry = gate.wait(wait, head).await;
    monitor.waits.record(monitor.clock.now().saturating_sub(since));
    entry.inspect(|ticket| gate.common().let_in(ticket))
}

impl Ticket for RequestTimer {
    fn finish(mut self, outcome: Outcome) {
        self.stop(Some(outcome));
    }

    fn fail(self, error: &(dyn Error + 'static)) {
        self.finish(load_of_error(error));
    }

    /// The sample ends at the head, so that a long stream is not taken for a slow reply.
    fn hold(mut self, reply: &ResponseHead<'_>) -> BodyGuard {
        let outcome = reply.load();
        self.stop(Some(outcome.unwrap_or(Outcome::Grpc(0))));
        if outcome.is_some() {
            BodyGuard::default()
        } else {
            BodyGuard::until_end(reply, |outcome| self.finish(outcome))
        }
    }
}

/// The pass of a gate that waves nothing through.
impl Ticket for Infallible {
    fn finish(self, _: Outcome) {}

    fn hold(self, _: &ResponseHead<'_>) -> BodyGuard {
        match self {}
    }
}

/// `None` for a request that the gate does not apply to.
impl<T: Ticket> Ticket for Option<T> {
    fn annotate(&self, headers: &mut HeaderMap) {
        self.iter().for_each(|ticket| ticket.annotate(headers));
    }

    fn finish(self, outcome: Outcome) {
        self.into_iter().for_each(|ticket| ticket.finish(outcome));
    }

    fn fail(self, error: &(dyn Error + 'static)) {
        self.into_iter().for_each(|ticket| ticket.fail(error));
    }

    fn hold(self, reply: &ResponseHead<'_>) -> BodyGuard {
        self.map_or_else(BodyGuard::default, |ticket| ticket.hold(reply))
    }
}
