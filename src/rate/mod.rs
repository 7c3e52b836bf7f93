//! Rate limiters: they decide, queue, and settle up afterwards.

mod account;
mod adaptive;
mod directory;
mod handle;
mod limiter;
mod settlement;
#[cfg(feature = "redis")]
mod shared;
mod stack;
mod waiting;

pub(crate) use account::{Account, Current};
pub(crate) use adaptive::AdaptiveQuota;
pub(crate) use directory::Listing;
pub use handle::LimitHandle;
pub use limiter::{RateLimiter, RateLimiterBuilder};
pub use settlement::{Meter, Reservation};
#[cfg(feature = "redis")]
pub(crate) use shared::{Shared, SharedLimit};
pub(crate) use stack::{Charges, Remote, Stack, Step};
pub(crate) use waiting::Waiting;
