//! Rate and concurrency limits for tower services: axum, tonic, hyper, or your own.
//!
//! ```
//! use tower_weir::{ConcurrencyLimitLayer, Key, Quota, RateLimitLayer};
//!
//! let app: axum::Router = axum::Router::new()
//!     .route("/", axum::routing::get(async || "hello"))
//!     .layer(ConcurrencyLimitLayer::adaptive())
//!     .layer(RateLimitLayer::keyed(Key::peer_ip(), Quota::per_minute(60).burst(10)));
//! ```
//!
//! | To limit | In a tower stack | Without tower |
//! |---|---|---|
//! | How often | [`RateLimitLayer`] | [`RateLimiter`], [`Budget`] |
//! | How many at once | [`ConcurrencyLimitLayer`] | [`ConcurrencyLimiter`] |
//! | Calls to a failing service | [`CircuitBreakerLayer`] | |
//! | Load on this process | [`PressureLayer`] | |
//!
//! A [`Quota`] is the numbers, a [`Key`] says whose they are, and a [`Limit`] puts the two under a
//! name. Every layer's other settings are on its [`Builder`]. The manual is in the `docs` folder.
#![forbid(unsafe_code)]

/// `Debug` for types that hold closures.
macro_rules! opaque_debug {
    ($($name:ident $(<$($parameter:ident),+>)?),+) => {$(
        impl$(<$($parameter),+>)? std::fmt::Debug for $name$(<$($parameter),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

mod breaker;
#[cfg(feature = "client")]
pub mod client;
mod clock;
mod concurrency;
mod error;
mod gate;
mod http;
mod key;
mod limit_info;
mod monitor;
mod outcome;
mod pressure;
mod priority;
mod quota;
mod rate;
#[cfg(feature = "redis")]
mod redis;
mod rejection;
#[cfg(feature = "rules")]
pub mod rules;
mod util;

pub use crate::breaker::circuit::BreakerState;
pub use crate::breaker::layer::CircuitBreakerLayer;
pub use crate::clock::{Clock, ManualClock};
pub use crate::concurrency::adaptive;
pub use crate::concurrency::gate::UpgradePermit;
pub use crate::concurrency::layer::{ConcurrencyLimit, ConcurrencyLimitLayer};
pub use crate::concurrency::limiter::{ConcurrencyLimiter, ConcurrencyLimiterBuilder};
pub use crate::concurrency::pool::Permit;
pub use crate::error::{BoxError, ConfigError};
pub use crate::gate::blocking::{Blocking, BlockingLayer};
pub use crate::gate::body::ResponseBody;
pub use crate::gate::builder::Builder;
pub use crate::gate::cloneable::Cloneable;
pub use crate::gate::common::Degraded;
pub use crate::gate::fallback::{Fallback, FallbackLayer};
pub use crate::gate::future::ResponseFuture;
pub use crate::gate::outbound::Outbound;
pub use crate::gate::service::Gated;
pub use crate::http::quota_headers::QuotaHeaders;
pub use crate::key::client_ip::ClientIp;
pub use crate::key::key::Key;
pub use crate::key::plans::Plans;
pub use crate::key::value::{KeyValue, KeyWriter};
pub use crate::monitor::alert::Alert;
pub use crate::monitor::histogram::Distribution;
pub use crate::monitor::snapshot::{LimitSnapshot, Snapshot};
pub use crate::monitor::store::StoreSnapshot;
pub use crate::outcome::Outcome;
pub use crate::pressure::layer::PressureLayer;
pub use crate::priority::Priority;
pub use crate::quota::{Algorithm, Quota};
pub use crate::rate::budget::Budget;
pub use crate::rate::charge::StoreFailure;
pub use crate::rate::decision::Decision;
pub use crate::rate::handle::LimitHandle;
pub use crate::rate::layer::{RateLimit, RateLimitLayer};
pub use crate::rate::limit::Limit;
pub use crate::rate::limiter::{RateLimiter, RateLimiterBuilder};
pub use crate::rate::settlement::{Meter, Reservation};
#[cfg(feature = "redis")]
pub use crate::redis::store::RedisStore;
pub use crate::rejection::{Reason, Rejection};
