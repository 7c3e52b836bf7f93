//! Answering from another service instead of refusing.

use std::future::poll_fn;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_service::Service;

use super::common::{When, mark_degraded};
use super::future::ResponseFuture;
use super::gate::{Entry, Gate, Refusal, await_turn, enter};
use super::transport::Transport;
use crate::monitor::alert::Alert;
use crate::rejection::Origin;

/// The layer `L`, which sends what it would refuse to the service `F`. A layer's `fallback` method
/// makes one. An HTTP request that goes there has a [`Degraded`](crate::Degraded) extension.
#[derive(Clone, Debug)]
pub struct FallbackLayer<L, F> {
    gate: L,
    fallback: F,
    when: When,
}

/// The service that a [`FallbackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Fallback<S, L, F> {
    inner: S,
    layer: FallbackLayer<L, F>,
}

impl<L, F> FallbackLayer<L, F> {
    pub(crate) fn new(gate: L, fallback: F) -> Self {
        Self { gate, fallback, when: When::Always }
    }

    /// Uses the fallback only while `alert` fires, and refuses otherwise.
    #[must_use]
    pub fn while_firing(self, alert: &Alert) -> Self {
        Self { when: When::Firing(alert.clone()), ..self }
    }
}

impl<S, L: Clone, F: Clone> Layer<S> for FallbackLayer<L, F> {
    type Service = Fallback<S, L, F>;

    fn layer(&self, inner: S) -> Self::Service {
        Fallback { inner, layer: self.clone() }
    }
}

async fn call_when_ready<S: Service<Req>, Req>(
    mut service: S,
    request: Req,
) -> Result<S::Response, S::Error> {
    poll_fn(|cx| service.poll_ready(cx)).await?;
    service.call(request).await
}

impl<S, L, F, Req> Service<Req> for Fallback<S, L, F>
where
    S: Service<Req, Future: Send> + Clone + Send + 'static,
    F: Service<Req, Response = S::Response, Error: Into<S::Error>, Future: Send>
        + Clone
        + Send
        + 'static,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head, Rest: Send>,
    Req: Send + 'static,
{
    type Response = <L::Transport as Transport<Req, S::Response, S::Error>>::Response;
    type Error = <L::Transport as Transport<Req, S::Response, S::Error>>::Error;
    type Future = ResponseFuture<S, L, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(L::Transport::error)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (mut head, rest) = L::Transport::split(request);
        let pending = match enter(&self.layer.gate, &mut head, None) {
            Entry::Now(ticket) => {
                return ResponseFuture::called(
                    self.inner.call(L::Transport::join(head, rest)),
                    Some(ticket),
                );
            }
            Entry::Refused(refusal) => Err(refusal),
            Entry::Later(wait) => Ok(wait),
        };
        // As in `Gated`, the ready instance is let go.
        self.inner = self.inner.clone();
        let (inner, FallbackLayer { gate, fallback, when }) =
            (self.inner.clone(), self.layer.clone());
        ResponseFuture::boxed(Box::pin(async move {
            let entry = match pending {
                Ok(wait) => await_turn(&gate, wait, &mut head).await,
                Err(refusal) => Err(refusal),
            };
            let mut refusal: Refusal = match entry {
                Ok(ticket) => {
                    let request = L::Transport::join(head, rest);
                    return L::Transport::respond(
                        call_when_ready(inner, request).await,
                        Some(ticket),
                    );
                }
                Err(refusal) => refusal,
            };
            gate.common().refused(&mut refusal.rejection, Origin::Layer, &head);
            let falls_back = when.takes(&refusal.rejection);
            if !falls_back && !gate.common().options.degrade.takes(&refusal.rejection) {
                return L::Transport::refuse(refusal, &head, gate.common());
            }
            mark_degraded(&gate, &mut head, refusal.rejection);
            let request = L::Transport::join(head, rest);
            let result = if falls_back {
                call_when_ready(fallback, request).await.map_err(Into::into)
            } else {
                call_when_ready(inner, request).await
            };
            L::Transport::respond(result, None::<L::Ticket>)
        }))
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, L, F> tonic::server::NamedService for Fallback<S, L, F> {
    const NAME: &'static str = S::NAME;
}
