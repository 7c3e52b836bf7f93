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

pub mod adaptive;
mod algorithm;
mod breaker;
#[cfg(feature = "client")]
pub mod client;
mod clock;
mod concurrency;
mod decision;
mod error;
mod key_value;
mod middleware;
mod observe;
mod policy;
mod pressure;
mod protocol;
mod quota;
mod rate;
mod rejection;
#[cfg(feature = "rules")]
pub mod rules;
mod store;
mod sync;
mod tag;

pub use adaptive::breaker::BreakerState;
pub use clock::{Clock, ManualClock};
pub use concurrency::{ConcurrencyLimiter, ConcurrencyLimiterBuilder, Permit};
pub use decision::{Decision, Priority};
pub use error::ConfigError;
pub use key_value::{KeyValue, KeyWriter};
pub use middleware::{
    Blocking, BlockingLayer, BoxError, Budget, Builder, CircuitBreakerLayer, Cloneable,
    ConcurrencyLimit, ConcurrencyLimitLayer, Degraded, Fallback, FallbackLayer, Gated, Outbound,
    PressureLayer, RateLimit, RateLimitLayer, ResponseFuture, UpgradePermit,
};
pub use observe::{Alert, Distribution, LimitSnapshot, Outcome, Snapshot, StoreSnapshot};
pub use policy::{Key, Limit, Plans};
pub use protocol::{ClientIp, QuotaHeaders, ResponseBody};
pub use quota::{Algorithm, Quota};
pub use rate::{LimitHandle, Meter, RateLimiter, RateLimiterBuilder, Reservation};
pub use rejection::{Reason, Rejection};
pub use store::StoreFailure;
#[cfg(feature = "redis")]
pub use store::redis::RedisStore;
