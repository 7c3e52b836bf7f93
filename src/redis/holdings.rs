//! What this node holds of shared concurrency limits.
//!
//! Redis is always told the whole count, never a difference, so a lost or repeated message is
//! put right by the next one.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use smallvec::{SmallVec, smallvec};

use super::link::Link;
use super::wire::{Ask, OpKind, Operation, RedisKey};
use crate::clock::SECOND;
use crate::quota::{Rate, Shape};

#[derive(Default)]
pub(super) struct Holdings(AHashMap<(usize, u64), (RedisKey, u64)>);

/// Weight that this node holds under some limits. Dropping it tells Redis.
pub(crate) struct Holding {
    link: Arc<Link>,
    names: SmallVec<[RedisKey; 2]>,
    weight: u64,
}

/// Asks for `weight` more under `limit`.
pub(crate) fn ask_permit(weight: u64, limit: u64) -> Ask {
    const UNUSED: Rate = Rate { count: 1, period: SECOND, capacity: 0, shape: Shape::Bucket };
    Ask { rate: UNUSED, now: None, amount: weight, numbers: [limit, 0, 0, 0], flag: false }
}

/// Tells Redis what this node holds under `name`, and so renews it.
pub(super) fn renewal(name: &RedisKey) -> Operation {
    Operation { kind: OpKind::Permit, asks: smallvec![(name.clone(), ask_permit(0, 0))] }
}

impl Holdings {
    fn of(&self, name: &RedisKey) -> u64 {
        self.0.get(&name.id()).map_or(0, |(_, held)| *held)
    }

    pub(super) fn add(&mut self, name: &RedisKey, weight: u64) {
        self.0.entry(name.id()).or_insert_with(|| (name.clone(), 0)).1 += weight;
    }

    pub(super) fn renewals(&self) -> Vec<Operation> {
        self.0.values().map(|(name, _)| renewal(name)).collect()
    }

    /// Has the first ask on each key in a batch carry the count as it is now.
    pub(super) fn declare<'a>(&self, operations: impl Iterator<Item = &'a mut Operation>) {
        let mut declared = AHashSet::new();
        let permits = operations.filter(|operation| operation.kind == OpKind::Permit);
        for (name, ask) in permits.flat_map(|operation| &mut operation.asks) {
            if declared.insert(name.id()) {
                (ask.numbers[1], ask.flag) = (self.of(name), true);
            }
        }
    }
}

impl Link {
    /// Records what Redis has granted.
    pub(super) fn hold(self: &Arc<Self>, granted: &Operation) -> Holding {
        let names = granted.asks.iter().map(|(name, _)| name.clone()).collect();
        let weight = granted.asks.first().map_or(0, |(_, ask)| ask.amount);
        let mut holdings = self.holdings.lock();
        granted.asks.iter().for_each(|(name, _)| holdings.add(name, weight));
        Holding { link: self.clone(), names, weight }
    }

    /// Grants without Redis, if this node's own counts stay within the asks' limits. Otherwise
    /// gives the index of the ask that would not.
    pub(crate) fn hold_locally(self: &Arc<Self>, wanted: &Operation) -> Result<Holding, usize> {
        let holding = self.hold(wanted);
        let holdings = self.holdings.lock();
        let over = wanted.asks.iter().position(|(name, ask)| holdings.of(name) > ask.numbers[0]);
        drop(holdings);
        over.map_or(Ok(holding), Err)
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        for name in &self.names {
            let mut holdings = self.link.holdings.lock();
            if let Some((_, held)) = holdings.0.get_mut(&name.id()) {
                *held -= self.weight;
                if *held == 0 {
                    holdings.0.remove(&name.id());
                }
            }
            drop(holdings);
            self.link.post(renewal(name));
        }
    }
}
