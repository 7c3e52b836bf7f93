//! Concurrency limiters: they count what is in flight, queue the rest, and hand out permits.

mod counts;
mod lanes;
mod limiter;
#[cfg(test)]
mod model_tests;
mod pool;
mod queue;

pub(crate) use counts::{Claim, KeyLimit};
pub use limiter::{ConcurrencyLimiter, ConcurrencyLimiterBuilder};
pub use pool::Permit;
pub(crate) use pool::{Acquired, Pool};
pub(crate) use queue::QueueBounds;
#[cfg(feature = "redis")]
mod shared;
#[cfg(feature = "redis")]
pub(crate) use shared::SharedPool;
mod adaptive;
pub(crate) use adaptive::{AdaptivePool, AdaptivePools, MakeController};
