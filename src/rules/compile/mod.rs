//! From rules to gates, keeping the state of the limits that were there before.

pub(crate) mod breaker;
pub(crate) mod compiled;
pub(crate) mod concurrency;
pub(crate) mod rate;
pub(crate) mod site;
