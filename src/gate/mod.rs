//! What all layers share: one service, one future, one body, and fallbacks.

pub(crate) mod blocking;
pub(crate) mod body;
pub(crate) mod builder;
pub(crate) mod cloneable;
pub(crate) mod common;
pub(crate) mod fallback;
pub(crate) mod future;
#[expect(clippy::module_inception, reason = "it holds the type of that name")]
pub(crate) mod gate;
pub(crate) mod layer;
pub(crate) mod outbound;
pub(crate) mod service;
pub(crate) mod transport;
