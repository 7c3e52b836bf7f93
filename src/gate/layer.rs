//! What the layers of rates, concurrency, breakers and pressure have alike.

/// Implements all that for `$layer<R>`, which wraps an `Arc<LayerCore<$gate, R>>`.
macro_rules! gate_layer {
    ($layer:ident, $gate:ty) => {
        impl $layer {
            /// Makes it a layer for a client. It then adds no headers, and refuses with an error
            /// that holds a [`Rejection`](crate::Rejection).
            ///
            /// # Panics
            /// If the builder was given a setting for responses, such as `status`.
            #[track_caller]
            pub fn outbound(self) -> $crate::gate::outbound::Outbound<Self> {
                $crate::error::or_panic($crate::gate::outbound::Outbound::new(self))
            }
        }

        impl<R> $layer<R> {
            /// What the layer has done so far, and where it stands.
            pub fn snapshot(&self) -> $crate::monitor::snapshot::Snapshot {
                self.0.common.monitor.snapshot()
            }

            /// Sends requests that are over the limit to `service` instead of refusing them.
            pub fn fallback<F>(self, service: F) -> $crate::gate::fallback::FallbackLayer<Self, F> {
                $crate::gate::fallback::FallbackLayer::new(self, service)
            }
        }

        impl<R> Clone for $layer<R> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }

        impl<R: Send + 'static> $crate::gate::core::GateLayer for $layer<R> {
            type Head = R;
            type Gate = $gate;
            type Transport = R;
            type Fallback = $crate::gate::divert::NoFallback;

            #[inline(always)]
            fn core(&self) -> &std::sync::Arc<$crate::gate::core::LayerCore<$gate, R>> {
                &self.0
            }
        }

        impl<S, R> tower_layer::Layer<S> for $layer<R> {
            type Service = $crate::gate::service::Gated<S, Self>;

            fn layer(&self, inner: S) -> Self::Service {
                $crate::gate::service::Gated::new(inner, self.clone())
            }
        }

        opaque_debug!($layer<R>);
    };
}

pub(crate) use gate_layer;
