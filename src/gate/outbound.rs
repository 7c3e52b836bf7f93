//! A layer in front of a client.

use std::sync::Arc;

use http::request::Parts;
use tower_layer::Layer;

use super::core::{GateLayer, LayerCore};
use super::divert::NoFallback;
use super::fallback::FallbackLayer;
use super::service::Gated;
use super::transport::Client;
use crate::error::ConfigError;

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
pub struct Outbound<L>(L);

impl<L: GateLayer> Outbound<L> {
    pub(crate) fn new(layer: L) -> Result<Self, ConfigError> {
        let Some(setting) = layer.core().common.options.server_setting else {
            return Ok(Self(layer));
        };
        let message = format!(
            "{setting} has no effect on an outbound layer, which writes no responses; remove it"
        );
        Err(ConfigError::new(setting, message))
    }
}

impl<L> Outbound<L> {
    /// Sends requests that are over the limit to `service` instead of refusing them.
    pub fn fallback<F>(self, service: F) -> FallbackLayer<Self, F> {
        FallbackLayer::new(self, service)
    }
}

impl<L: GateLayer<Head = Parts>> GateLayer for Outbound<L> {
    type Head = Parts;
    type Gate = L::Gate;
    type Transport = Client;
    type Fallback = NoFallback;

    const IS_OUTBOUND: bool = true;

    #[inline(always)]
    fn core(&self) -> &Arc<LayerCore<L::Gate, Parts>> {
        self.0.core()
    }
}

impl<S, L: Clone> Layer<S> for Outbound<L> {
    type Service = Gated<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}
