//! Whose request it is: keys, their hashes, client addresses and plans.

#[cfg(feature = "axum")]
pub(crate) mod axum;
pub(crate) mod client_ip;
pub(crate) mod forwarded;
pub(crate) mod http;
#[expect(clippy::module_inception, reason = "it holds the type of that name")]
pub(crate) mod key;
pub(crate) mod plans;
pub(crate) mod upstream;
pub(crate) mod value;
