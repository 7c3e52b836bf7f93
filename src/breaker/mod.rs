//! Circuit breakers: one for a service, or one for each key.

pub(crate) mod circuit;
pub(crate) mod gate;
pub(crate) mod layer;
