//! Back pressure: a service that is not ready until its limit has room.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tower_layer::Layer;
use tower_service::Service;

use super::future::ResponseFuture;
use super::gate::{Gate, Ticket};
use super::transport::Transport;
use crate::outcome::Outcome;

pub(crate) const NEEDS_THE_REQUEST: &str = "a blocking layer decides in poll_ready, before there \
    is a request; remove keys, plans, costs, weights, priorities, predicates, exemptions, meters, \
    expose_decision, shadow mode, adaptation and a shared concurrency store, or use the layer without blocking";

/// A gate that can admit a request that is not there yet.
pub trait Reserve: Gate {
    fn try_reserve(&self) -> Option<Self::Ticket>;

    fn reserve(self) -> impl Future<Output = Self::Ticket> + Send + Sync + 'static;
}

/// Makes [`Blocking`] services. A layer's `blocking` method makes one.
#[derive(Clone, Debug)]
pub struct BlockingLayer<L>(pub(crate) L);

impl<S, L: Reserve> Layer<S> for BlockingLayer<L> {
    type Service = Blocking<S, L>;

    fn layer(&self, inner: S) -> Self::Service {
        Blocking { inner, gate: self.0.clone(), room: Room(Stage::None) }
    }
}

/// A service whose `poll_ready` is pending until the layer `L` has room, first come first served,
/// and then holds that room until `call`. It stands in for `tower::limit`'s services under
/// `LoadShed`, `Buffer` or a balancer. `S` need not be `Clone`.
pub struct Blocking<S, L: Reserve> {
    inner: S,
    gate: L,
    room: Room<L::Ticket>,
}

struct Room<T: Ticket>(Stage<T>);

enum Stage<T> {
    None,
    Awaited(Pin<Box<dyn Future<Output = T> + Send + Sync>>),
    Held(T),
}

impl<T: Ticket> Room<T> {
    fn take(&mut self) -> Option<T> {
        match std::mem::replace(&mut self.0, Stage::None) {
            Stage::Held(ticket) => Some(ticket),
            _ => None,
        }
    }
}

/// Room that was never used goes back.
impl<T: Ticket> Drop for Room<T> {
    fn drop(&mut self) {
        if let Some(ticket) = self.take() {
            ticket.finish(Outcome::Refused { by_key: false });
        }
    }
}

/// A clone holds no room.
impl<S: Clone, L: Reserve> Clone for Blocking<S, L> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), gate: self.gate.clone(), room: Room(Stage::None) }
    }
}

impl<S: fmt::Debug, L: Reserve> fmt::Debug for Blocking<S, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blocking").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<S, L, Req> Service<Req> for Blocking<S, L>
where
    S: Service<Req>,
    L: Reserve,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
{
    type Response = <L::Transport as Transport<Req, S::Response, S::Error>>::Response;
    type Error = <L::Transport as Transport<Req, S::Response, S::Error>>::Error;
    type Future = ResponseFuture<S, L, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        loop {
            self.room.0 = match &mut self.room.0 {
                Stage::Held(_) => return self.inner.poll_ready(cx).map_err(L::Transport::error),
                Stage::Awaited(room) => Stage::Held(ready!(room.as_mut().poll(cx))),
                Stage::None => match self.gate.try_reserve() {
                    Some(ticket) => Stage::Held(ticket),
                    None => Stage::Awaited(Box::pin(self.gate.clone().reserve())),
                },
            };
        }
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let ticket = self.room.take().expect("poll_ready must return Ready before call");
        self.gate.common().admitted();
        ResponseFuture::called(self.inner.call(request), Some(ticket))
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, L: Reserve> tonic::server::NamedService for Blocking<S, L> {
    const NAME: &'static str = S::NAME;
}
