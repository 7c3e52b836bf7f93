//! A gate in front of a client.

use std::future::Future;

use http::request::Parts;
use tower_layer::Layer;

use super::common::Common;
use super::fallback::FallbackLayer;
use super::gate::{Entry, Gate, Glance, Look, Refusal};
use super::service::Gated;
use super::transport::{Client, Outline};

/// The layer `L` in front of an HTTP or gRPC client. Its `outbound` method makes one.
///
/// It leaves responses as the server sent them, and refuses with a [`BoxError`](crate::BoxError)
/// in which [`Rejection::find`](crate::Rejection::find) finds the reason.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::*;
/// let quota = Quota::per_second(10).paced(Duration::from_secs(30));
/// let polite = RateLimitLayer::keyed(Key::upstream(), quota).outbound();
/// ```
#[derive(Clone, Debug)]
pub struct Outbound<L>(pub(crate) L);

impl<L> Outbound<L> {
    /// Sends requests that are over the limit to `service`, and not away.
    pub fn fallback<F>(self, service: F) -> FallbackLayer<Self, F> {
        FallbackLayer::new(self, service)
    }
}

impl<S, L: Clone> Layer<S> for Outbound<L> {
    type Service = Gated<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}

impl<L: Gate<Head = Parts>> Gate for Outbound<L> {
    type Head = Parts;
    type Transport = Client;
    type Ticket = L::Ticket;
    type Pass = L::Pass;
    type Wait = L::Wait;

    fn common(&self) -> &Common<Parts> {
        self.0.common()
    }

    fn look(&self, outline: Option<Outline<'_>>) -> Look {
        self.0.look(outline)
    }

    fn look_closer(&self, head: &Parts) -> Option<u64> {
        self.0.look_closer(head)
    }

    fn wave_through(&self, key: u64) -> Result<L::Pass, Option<Glance>> {
        self.0.wave_through(key)
    }

    fn enter(&self, head: &mut Parts, glance: Option<Glance>) -> Entry<L::Ticket, L::Wait> {
        self.0.enter_outbound(head, glance)
    }

    fn wait(
        &self,
        wait: L::Wait,
        head: &mut Parts,
    ) -> impl Future<Output = Result<L::Ticket, Refusal>> + Send {
        self.0.wait(wait, head)
    }
}
