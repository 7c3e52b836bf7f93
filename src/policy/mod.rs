//! From a request to a list of charges.

#[cfg(feature = "axum")]
mod axum_keys;
mod http_keys;
mod key;
mod limit;
mod plans;
mod rate_policy;

use std::sync::Arc;

pub use key::Key;
pub(crate) use key::Miss;
pub use limit::Limit;
pub use plans::Plans;
pub(crate) use plans::{Choice, Chooser};
pub(crate) use rate_policy::{Given, Lineage, LoneLimit, RatePolicy};

/// Something that users work out from a request.
pub(crate) type Reader<R, T> = Arc<dyn Fn(&R) -> T + Send + Sync>;
