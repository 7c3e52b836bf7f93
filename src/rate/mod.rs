//! Rate limiters: they decide, queue, and settle up afterwards.

mod account;
mod handle;
mod limiter;
mod settlement;
mod stack;
mod waiting;

pub(crate) use account::{Account, Current};
pub use handle::LimitHandle;
pub use limiter::{RateLimiter, RateLimiterBuilder};
pub use settlement::{Meter, Reservation};
pub(crate) use stack::{Charges, Stack, Step};
pub(crate) use waiting::Waiting;
