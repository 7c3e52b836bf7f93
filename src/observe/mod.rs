//! What is counted, and how users get to see it.

mod histogram;
mod store;

pub use histogram::Distribution;
pub(crate) use histogram::Histogram;
pub use store::StoreSnapshot;
#[cfg(feature = "redis")]
pub(crate) use store::StoreStats;
