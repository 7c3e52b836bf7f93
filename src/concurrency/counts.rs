//! What is in flight: one atomic word for the total, and the keyed table for each key.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::error::ConfigError;
use crate::priority::Priority;
use crate::util::table::sharded::{DEFAULT_MAX_KEYS, EvictionPolicy, EvictionRank, Table};

/// The word holds the weight in flight in its low half, then this flag, then a count of takes.
/// As the flag shares the word, a release either sees a new waiter or is seen by it.
const HAS_WAITERS: u64 = 1 << 32;
const ONE_TAKE: u64 = 1 << 33;

/// What one request asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    /// `None` if only the total applies.
    pub(crate) key: Option<u64>,
    pub(crate) key_limit: KeyLimit,
    pub(crate) weight: u32,
    pub(crate) priority: Priority,
}

impl Default for Claim {
    fn default() -> Self {
        Self { key: None, key_limit: KeyLimit::Plan(0), weight: 1, priority: Priority::Normal }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyLimit {
    /// An index into the limits that can change while running. The default is 0.
    Plan(u32),
    LookedUp(u32),
}

/// Why a claim cannot be met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Blocked {
    pub(super) by_key: bool,
    pub(super) limit: u32,
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct Counts {
    word: AtomicU64,
    pub(super) limit: AtomicU32,
    pub(super) key_limits: Box<[AtomicU32]>,
    keys: Option<Table<u32>>,
}

/// A key is in the table only while it has something in flight.
struct InFlight;

impl EvictionPolicy<u32> for InFlight {
    fn worth(&self, _: &u32, _: u64) -> EvictionRank {
        EvictionRank::Pinned
    }
}

impl Counts {
    /// With no `key_limits`, keys are not counted.
    pub(super) fn new(limit: u32, key_limits: &[u32]) -> Result<Self, ConfigError> {
        let keyed = !key_limits.is_empty();
        Ok(Self {
            word: AtomicU64::new(0),
            limit: limit.into(),
            key_limits: key_limits.iter().copied().map(AtomicU32::new).collect(),
            keys: keyed.then(|| Table::new(DEFAULT_MAX_KEYS)).transpose()?,
        })
    }

    pub(super) fn in_flight(&self) -> u32 {
        self.word.load(Acquire) as u32
    }

    pub(super) fn total_limit(&self) -> u32 {
        self.limit.load(Relaxed)
    }

    /// `None` if keys are not counted.
    pub(super) fn key_limit(&self, claim: &Claim) -> Option<u32> {
        match claim.key_limit {
            KeyLimit::Plan(index) => Some(self.key_limits.get(index as usize)?.load(Relaxed)),
            KeyLimit::LookedUp(limit) => self.keys.as_ref().and(Some(limit)),
        }
    }

    pub(super) fn keys_held(&self) -> usize {
        self.keys.as_ref().map_or(0, Table::len)
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.word.load(Acquire) & HAS_WAITERS != 0
    }

    /// Only the queue calls this, under its lock.
    pub(super) fn set_has_waiters(&self, has_waiters: bool) {
        if has_waiters {
            self.word.fetch_or(HAS_WAITERS, AcqRel);
        } else {
            self.word.fetch_and(!HAS_WAITERS, AcqRel);
        }
    }

    /// Takes the claim's weight from both limits or from neither, and returns a serial number.
    /// While there are waiters, it succeeds only `for_waiter`.
    #[inline(always)]
    pub(super) fn take(&self, claim: &Claim, for_waiter: bool) -> Result<u64, Blocked> {
        match self.keys.as_ref().zip(claim.key) {
            Some((keys, key)) => self.take_keyed(keys, key, claim, for_waiter),
            None => self.take_total(claim.weight, for_waiter),
        }
    }

    fn take_keyed(
        &self,
        keys: &Table<u32>,
        key: u64,
        claim: &Claim,
        for_waiter: bool,
    ) -> Result<u64, Blocked> {
        let limit = self.key_limit(claim).unwrap_or(u32::MAX);
        let mut shard = keys.lock(key);
        let held = shard.slots.get(key).map(|slot| slot.value);
        let wanted = held.unwrap_or(0).checked_add(claim.weight).filter(|wanted| *wanted <= limit);
        let wanted = wanted.filter(|_| held.is_some() || keys.make_room(&mut shard, &InFlight));
        let wanted = wanted.ok_or(Blocked { by_key: true, limit })?;
        let serial = self.take_total(claim.weight, for_waiter)?;
        match shard.slots.get(key) {
            Some(slot) => slot.value = wanted,
            None if wanted > 0 => _ = shard.slots.insert(key, wanted),
            None => {}
        }
        Ok(serial)
    }

    #[inline(always)]
    fn take_total(&self, weight: u32, for_waiter: bool) -> Result<u64, Blocked> {
        let limit = self.limit.load(Relaxed);
        let taken = self.word.fetch_update(AcqRel, Acquire, |word| {
            let fits = u64::from(word as u32) + u64::from(weight) <= limit.into();
            (fits && (for_waiter || word & HAS_WAITERS == 0))
                .then(|| word.wrapping_add(ONE_TAKE + u64::from(weight)))
        });
        taken.map(|word| word / ONE_TAKE).map_err(|_| Blocked { by_key: false, limit })
    }

    fn give_keyed(keys: &Table<u32>, key: u64, weight: u32) {
        let mut shard = keys.lock(key);
        if let Some(slot) = shard.slots.get(key) {
            slot.value -= weight;
            if slot.value == 0 {
                shard.slots.remove(key);
            }
        }
    }

    /// Returns what was taken. True if there are waiters to hand it to.
    #[inline]
    pub(super) fn give(&self, key: Option<u64>, weight: u32, in_total: bool) -> bool {
        if let Some((keys, key)) = self.keys.as_ref().zip(key) {
            Self::give_keyed(keys, key, weight);
        }
        self.word.fetch_sub(if in_total { weight.into() } else { 0 }, AcqRel) & HAS_WAITERS != 0
    }
}
