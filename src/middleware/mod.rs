//! The tower layers. Each is a gate, and all share one service, one future and one builder.

mod blocking;
mod budget;
mod builder;
mod cloneable;
mod concurrency;
mod future;
mod gate;
mod outbound;
mod rate;
mod service;
mod transport;

pub use blocking::{Blocking, BlockingLayer};
pub use budget::Budget;
pub use builder::Builder;
pub use cloneable::Cloneable;
pub use concurrency::{ConcurrencyLimit, ConcurrencyLimitLayer, UpgradePermit};
pub use future::ResponseFuture;
pub use outbound::Outbound;
pub use rate::{RateLimit, RateLimitLayer};
pub use service::Gated;

/// The error of a service that is not HTTP, or is outbound. It may hold a
/// [`Rejection`](crate::Rejection).
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
