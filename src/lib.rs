//! Rate and concurrency limits for tower.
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
