//! Circuit breakers: one for a service, or one for each key.

pub(crate) mod breakers;
pub(crate) mod circuit;
pub(crate) mod layer;
