//! What a rate limit decided.

use std::time::Duration;

/// What a rate limit decided, and where that leaves the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    pub(crate) allowed: bool,
    pub(crate) remaining: u64,
    pub(crate) reset_after: u64,
    pub(crate) retry_after: Option<u64>,
    pub(crate) waited: u64,
}

impl Decision {
    /// For a request that no limit applies to.
    pub(crate) const UNLIMITED: Self =
        Self { allowed: true, remaining: u64::MAX, reset_after: 0, retry_after: None, waited: 0 };

    /// Whether the request may go ahead.
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    /// How much more would pass right now. `u64::MAX` if no limit applied.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until the same request would pass. `None` if it was allowed or can never fit.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after.map(Duration::from_nanos)
    }

    /// How long until the key has its whole quota again.
    pub fn reset_after(&self) -> Duration {
        Duration::from_nanos(self.reset_after)
    }

    /// How long the request waited for its turn.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited)
    }
}
