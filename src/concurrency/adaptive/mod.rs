//! Controllers, which find a concurrency limit from how requests fare.
//!
//! [`ConcurrencyLimitLayer::adaptive`](crate::ConcurrencyLimitLayer::adaptive) uses [`Bbr`].
//! A controller is told the time, and does no I/O and no locking.

pub(crate) mod aimd;
pub(crate) mod bbr;
pub(crate) mod controller;
pub(crate) mod gradient;
pub(crate) mod latency;
pub(crate) mod round;

pub use aimd::Aimd;
pub use bbr::controller::Bbr;
pub use controller::{Controller, Sample};
pub use gradient::Gradient;

pub use crate::outcome::Signal;
