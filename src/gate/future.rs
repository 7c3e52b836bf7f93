//! The one future. Each of its states gives back what it holds when dropped.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::common::mark_degraded;
use super::gate::{Gate, Refusal, await_turn};
use super::transport::Transport;
use crate::rejection::Origin;

type Output<S, L, Req> = Result<
    <<L as Gate>::Transport as Transport<
        Req,
        <S as Service<Req>>::Response,
        <S as Service<Req>>::Error,
    >>::Response,
    <<L as Gate>::Transport as Transport<
        Req,
        <S as Service<Req>>::Response,
        <S as Service<Req>>::Error,
    >>::Error,
>;

type Rest<S, L, Req> = <<L as Gate>::Transport as Transport<
    Req,
    <S as Service<Req>>::Response,
    <S as Service<Req>>::Error,
>>::Rest;

/// Owns the head while it waits, and hands it back.
type Turn<L> =
    Pin<Box<dyn Future<Output = (<L as Gate>::Head, Result<<L as Gate>::Ticket, Refusal>)> + Send>>;

pin_project! {
    /// The response of a service behind one of this crate's layers.
    pub struct ResponseFuture<S, L, Req>
    where
        S: Service<Req>,
        L: Gate,
        L::Transport: Transport<Req, S::Response, S::Error>,
    {
        #[pin]
        state: State<S::Future, L::Pass, L::Ticket, Output<S, L, Req>, Waiting<S, L, Rest<S, L, Req>>>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, P, T, O, W> {
        Waved { #[pin] future: F, pass: Option<P> },
        Called { #[pin] future: F, ticket: Option<T> },
        Done { output: Option<O> },
        Waiting { waiting: Box<W> },
        Boxed { future: Pin<Box<dyn Future<Output = O> + Send>> },
    }
}

struct Waiting<S, L: Gate, Rest> {
    inner: S,
    gate: L,
    turn: Turn<L>,
    /// The turn has come, and the inner service has yet to be ready.
    admitted: Option<(L::Head, Option<L::Ticket>)>,
    rest: Option<Rest>,
}

/// `None` if the request is to go on, marked as degraded.
#[inline]
pub(crate) fn refuse<S, L, Req>(
    gate: &L,
    mut refusal: Refusal,
    head: &mut L::Head,
) -> Option<Output<S, L, Req>>
where
    S: Service<Req>,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
{
    gate.common().refused(&mut refusal.rejection, Origin::Layer, head);
    if gate.common().options.degrade.takes(&refusal.rejection) {
        mark_degraded(gate, head, refusal.rejection);
        return None;
    }
    Some(L::Transport::refuse(refusal, head, gate.common()))
}

impl<S, L, Req> ResponseFuture<S, L, Req>
where
    S: Service<Req>,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
{
    #[inline(always)]
    pub(crate) fn waved(future: S::Future, pass: L::Pass) -> Self {
        Self { state: State::Waved { future, pass: Some(pass) } }
    }

    #[inline(always)]
    pub(crate) fn called(future: S::Future, ticket: Option<L::Ticket>) -> Self {
        Self { state: State::Called { future, ticket } }
    }

    #[inline]
    pub(crate) fn done(output: Output<S, L, Req>) -> Self {
        Self { state: State::Done { output: Some(output) } }
    }

    pub(crate) fn boxed(future: Pin<Box<dyn Future<Output = Output<S, L, Req>> + Send>>) -> Self {
        Self { state: State::Boxed { future } }
    }

    pub(crate) fn waiting(
        inner: S,
        gate: &L,
        wait: L::Wait,
        mut head: L::Head,
        rest: Rest<S, L, Req>,
    ) -> Self {
        let waiter = gate.clone();
        let turn = Box::pin(async move {
            let entry = await_turn(&waiter, wait, &mut head).await;
            (head, entry)
        });
        let waiting = Waiting { inner, gate: gate.clone(), turn, admitted: None, rest: Some(rest) };
        Self { state: State::Waiting { waiting: Box::new(waiting) } }
    }

    #[inline(never)]
    fn poll_in_full(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Output<S, L, Req>> {
        loop {
            match self.as_mut().project().state.project() {
                StateProjection::Waved { .. } => unreachable!("`poll` has seen to it"),
                StateProjection::Called { future, ticket } => {
                    let result = ready!(future.poll(cx));
                    return Poll::Ready(L::Transport::respond(result, ticket.take()));
                }
                StateProjection::Done { output } => {
                    return Poll::Ready(output.take().expect("polled after completion"));
                }
                StateProjection::Boxed { future } => return future.as_mut().poll(cx),
                StateProjection::Waiting { waiting } => {
                    let next = ready!(Self::poll_waiting(waiting, cx));
                    self.set(next);
                }
            }
        }
    }

    /// Waits for the turn, then for the inner service, and gives the state that follows.
    #[inline(never)]
    fn poll_waiting(
        waiting: &mut Waiting<S, L, Rest<S, L, Req>>,
        cx: &mut Context<'_>,
    ) -> Poll<Self> {
        if waiting.admitted.is_none() {
            match ready!(waiting.turn.as_mut().poll(cx)) {
                (head, Ok(ticket)) => waiting.admitted = Some((head, Some(ticket))),
                (mut head, Err(refusal)) => {
                    match refuse::<S, L, Req>(&waiting.gate, refusal, &mut head) {
                        Some(output) => return Poll::Ready(Self::done(output)),
                        None => waiting.admitted = Some((head, None)),
                    }
                }
            }
        }
        let readiness = ready!(waiting.inner.poll_ready(cx));
        let ((head, ticket), rest) =
            waiting.admitted.take().zip(waiting.rest.take()).expect("polled after a panic");
        Poll::Ready(match readiness {
            Ok(()) => Self::called(waiting.inner.call(L::Transport::join(head, rest)), ticket),
            Err(error) => Self::done(L::Transport::respond(Err(error), ticket)),
        })
    }
}

impl<S, L, Req> Future for ResponseFuture<S, L, Req>
where
    S: Service<Req>,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
{
    type Output = Output<S, L, Req>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let StateProjection::Waved { future, pass } = self.as_mut().project().state.project() {
            let result = ready!(future.poll(cx));
            return Poll::Ready(L::Transport::respond(result, pass.take()));
        }
        self.poll_in_full(cx)
    }
}

impl<S, L, Req> fmt::Debug for ResponseFuture<S, L, Req>
where
    S: Service<Req>,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
