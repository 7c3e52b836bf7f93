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

mod blocking;
mod breaker;
mod budget;
pub(crate) mod builder;
mod cloneable;
pub(crate) mod common;
mod concurrency;
mod fallback;
mod future;
pub(crate) mod gate;
mod outbound;
mod pressure;
mod rate;
mod service;
pub(crate) mod transport;

pub use blocking::{Blocking, BlockingLayer};
pub use breaker::CircuitBreakerLayer;
pub use budget::Budget;
pub use builder::Builder;
pub use cloneable::Cloneable;
pub use common::Degraded;
pub use concurrency::{ConcurrencyLimit, ConcurrencyLimitLayer, UpgradePermit};
pub use fallback::{Fallback, FallbackLayer};
pub use future::ResponseFuture;
pub use outbound::Outbound;
pub use pressure::PressureLayer;
pub use rate::{RateLimit, RateLimitLayer};
pub use service::Gated;

/// The error of a service that is not HTTP, or is outbound. It may hold a
/// [`Rejection`](crate::Rejection).
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
#[cfg(feature = "rules")]
pub(crate) use concurrency::upgrade_permit;
