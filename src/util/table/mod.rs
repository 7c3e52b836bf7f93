//! The one keyed table: sharded, capped, and swept by its own callers.

pub(crate) mod evicted;
pub(crate) mod eviction;
pub(crate) mod lock;
pub(crate) mod shard;
pub(crate) mod sharded;
pub(crate) mod slots;
