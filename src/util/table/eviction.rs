//! What a table asks of its values when it sweeps and evicts.

use super::slots::Slots;
use crate::time::Timestamp;

/// What would be lost with a value. A table at its cap evicts the lowest ranks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum EvictionRank {
    /// Nothing would be lost, so any sweep drops it.
    Expired,
    /// Evicting it forgives `spent`, which is a share of a quota in 65,536ths.
    Evictable { spent: u32, expires_at: Timestamp },
    /// It has nothing left. If it is evicted, the table remembers when it recovers.
    Throttled { recovers_at: Timestamp },
    /// It is in use, and is never evicted.
    Pinned,
}

impl EvictionRank {
    /// The rank of a value that is of use only until `expires_at`.
    pub(crate) fn until(expires_at: Timestamp, now: Timestamp) -> Self {
        if now < expires_at { Self::Evictable { spent: 0, expires_at } } else { Self::Expired }
    }
}

/// Tells a table about its values. Each shard has a copy of its own, under the shard's lock, so a
/// policy may hold data that the shard's values refer to.
pub(crate) trait EvictionPolicy: Clone {
    type Value: Default;

    fn rank(&self, value: &Self::Value, now: Timestamp) -> EvictionRank;

    /// A quicker way to ask whether the rank is [`EvictionRank::Expired`].
    fn is_expired(&self, value: &Self::Value, now: Timestamp) -> bool {
        self.rank(value, now) == EvictionRank::Expired
    }

    /// Drops the data that no value refers to any more. It is called after each sweep.
    fn compact(&mut self, _values: &mut Slots<Self::Value>) {}

    /// Takes over a value from the shard whose policy is `previous`.
    fn adopt(&mut self, _value: &mut Self::Value, _previous: &Self, _now: Timestamp) {}
}
