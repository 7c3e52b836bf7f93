//! How many permits this node holds under each key.
//!
//! Redis is always told the whole count, never a difference. So if a message is lost or repeated,
//! the next one puts it right.

use ahash::{AHashMap, AHashSet};

use super::command::{KeyId, Operation, RedisKey, Verb};

#[derive(Default)]
pub(crate) struct Holdings(AHashMap<KeyId, Held>);

struct Held {
    key: RedisKey,
    weight: u64,
}

impl Holdings {
    pub(crate) fn of(&self, key: &RedisKey) -> u64 {
        self.0.get(&key.id()).map_or(0, |held| held.weight)
    }

    pub(crate) fn add(&mut self, key: &RedisKey, weight: u64) {
        self.0.entry(key.id()).or_insert_with(|| Held { key: key.clone(), weight: 0 }).weight +=
            weight;
    }

    pub(crate) fn remove(&mut self, key: &RedisKey, weight: u64) {
        if let Some(held) = self.0.get_mut(&key.id()) {
            held.weight -= weight;
            if held.weight == 0 {
                self.0.remove(&key.id());
            }
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &RedisKey> {
        self.0.values().map(|held| &held.key)
    }

    /// Has the first permit command on each key of a batch carry the count as it is now.
    pub(super) fn declare<'a>(&self, operations: impl Iterator<Item = &'a mut Operation>) {
        let mut declared = AHashSet::new();
        for (key, command) in operations.flat_map(|operation| &mut operation.0) {
            if let Verb::Permit { held, .. } = &mut command.verb
                && declared.insert(key.id())
            {
                *held = Some(self.of(key));
            }
        }
    }
}
