//! The tower layers. Each is a gate, and all share one service, one future and one builder.

/// What every layer of the shape `Name<R>(Arc<…>)`, with a `common` inside, has alike.
macro_rules! gate_layer {
    ($layer:ident) => {
        impl $layer {
            /// For use in front of a client. It adds no headers, and refuses with an error that
            /// holds a [`Rejection`](crate::Rejection).
            pub fn outbound(self) -> $crate::Outbound<Self> {
                $crate::Outbound(self)
            }
        }

        impl<R> $layer<R> {
            /// What the layer has done so far, and where it stands.
            pub fn snapshot(&self) -> $crate::Snapshot {
                self.0.common.monitor.snapshot()
            }

            /// Sends requests that are over the limit to `service`, and not away.
            pub fn fallback<F>(self, service: F) -> $crate::FallbackLayer<Self, F> {
                $crate::FallbackLayer::new(self, service)
            }
        }

        impl<R> Clone for $layer<R> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }

        impl<S, R> tower_layer::Layer<S> for $layer<R> {
            type Service = $crate::Gated<S, Self>;

            fn layer(&self, inner: S) -> Self::Service {
                $crate::Gated::new(inner, self.clone())
            }
        }

        opaque_debug!($layer<R>);
    };
}

pub(crate) use gate_layer;
