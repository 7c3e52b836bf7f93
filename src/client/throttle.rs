//! The throttle layer and its builder.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use tower_layer::Layer;

use super::throttle_gate::ThrottleGate;
use crate::error::{ConfigError, or_panic, require};
use crate::gate::builder::{CommonBuilder, Uses};
use crate::gate::core::{GateLayer, LayerCore};
use crate::gate::divert::NoFallback;
use crate::gate::service::Gated;
use crate::gate::setters::{layer_builder, setters};
use crate::gate::transport::Client;
use crate::monitor::snapshot::Snapshot;
use crate::time::Span;

/// Keeps a client within the quota that each host advertises.
///
/// It spends what `RateLimit` says is left, then paces at the rate in `RateLimit-Policy`, and
/// holds all of a host's requests during a `Retry-After`. Put it inside a
/// [`RetryLayer`](super::RetryLayer). If too many wait, or for too long, it fails with a
/// [`Rejection`](crate::Rejection).
///
/// ```
/// # use tower_weir::client::ThrottleLayer;
/// # let hyper_client = ();
/// let client = tower::ServiceBuilder::new().layer(ThrottleLayer::new()).service(hyper_client);
/// ```
#[derive(Clone, Debug)]
pub struct ThrottleLayer(Arc<LayerCore<ThrottleGate, Parts>>);

impl Default for ThrottleLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl ThrottleLayer {
    /// Creates a layer that lets 1,024 requests wait for each host, for up to 30 s.
    pub fn new() -> Self {
        or_panic(Self::builder().build())
    }

    /// Starts a builder, for another queue.
    pub fn builder() -> ThrottleLayerBuilder {
        ThrottleLayerBuilder {
            common: CommonBuilder::new(),
            length: 1_024,
            max_wait: Span::secs(30),
        }
    }

    /// What the layer has done so far, and where it stands.
    pub fn snapshot(&self) -> Snapshot {
        self.0.common.monitor.snapshot()
    }
}

impl GateLayer for ThrottleLayer {
    type Head = Parts;
    type Gate = ThrottleGate;
    type Transport = Client;
    type Fallback = NoFallback;

    const IS_OUTBOUND: bool = true;

    fn core(&self) -> &Arc<LayerCore<ThrottleGate, Parts>> {
        &self.0
    }
}

impl<S> Layer<S> for ThrottleLayer {
    type Service = Gated<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}

/// Sets up a [`ThrottleLayer`].
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::client::ThrottleLayer;
/// let layer = ThrottleLayer::builder().queue(100, Duration::from_secs(5)).build()?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
///
/// A throttle writes no responses, so it has no settings for them:
///
/// ```compile_fail,E0599
/// tower_weir::client::ThrottleLayer::builder().status(http::StatusCode::GONE);
/// ```
#[must_use]
pub struct ThrottleLayerBuilder {
    common: CommonBuilder<Parts>,
    length: usize,
    max_wait: Span,
}

layer_builder!(ThrottleLayerBuilder);

impl ThrottleLayerBuilder {
    /// Sets how many requests may wait for one host, and how long.
    pub fn queue(self, length: usize, max_wait: Duration) -> Self {
        Self { length, max_wait: max_wait.into(), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    /// Returns a [`ConfigError`] for the first setting that is invalid or would have no effect.
    pub fn build(self) -> Result<ThrottleLayer, ConfigError> {
        let Self { common, length, max_wait } = self;
        require(
            length > 0 && !max_wait.is_zero(),
            "queue",
            "a throttle's queue needs a length and a wait above zero",
        )?;
        let uses = Uses { priority_needs: Some("shed_while"), ..Uses::ALL };
        common
            .build(|common| Ok((ThrottleGate::new(length, max_wait, &common.environment), uses)))
            .map(ThrottleLayer)
    }

    setters!(every_builder<Parts>);
    setters!(exempt_addresses);
    setters!(degrade);
}
