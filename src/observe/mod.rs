//! What is counted and timed, and how users get to see it.

mod alert;
#[cfg(feature = "metrics")]
mod export;
mod histogram;
mod monitor;
mod outcome;
mod snapshot;
mod stopwatch;
mod store;
mod top_keys;

pub use alert::Alert;
pub use histogram::Distribution;
pub(crate) use histogram::Histogram;
pub(crate) use monitor::{Event, Monitor, Watchers};
pub use outcome::Outcome;
pub use snapshot::{LimitSnapshot, Snapshot};
pub(crate) use stopwatch::{Classifier, Judge, Lap, Listener, Stopwatch};
pub use store::StoreSnapshot;
#[cfg(feature = "redis")]
pub(crate) use store::StoreStats;
use top_keys::TopKeys;
