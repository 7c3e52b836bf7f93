//! The one keyed table: sharded, capped, and swept by its own callers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::evicted::Evicted;
use super::slots::{Slot, Slots};
use crate::clock::MILLISECOND;
use crate::error::{ConfigError, require};
use crate::util::sync::{Mutex, MutexGuard};

pub(crate) const DEFAULT_MAX_KEYS: usize = 2_000_000;

/// Growing, sweeping and evicting each work on one shard, so this many keep them short.
const MAX_SHARDS: usize = 256;
/// With fewer keys to a shard, chance would fill some shards long before the table is full.
const MIN_KEYS_PER_SHARD: usize = 1_024;
const SMALL_SHARD: usize = 256;
/// The time in which every shard is swept once.
const SWEEP_CYCLE: u64 = 8_192 * MILLISECOND;

/// What would be lost with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum EvictionRank {
    Expired,
    /// Evicting it forgives this share of a quota, in 65,536ths.
    Evictable {
        spent: u32,
        expires_at: u64,
    },
    /// If it is evicted, the table remembers when it recovers.
    Throttled {
        recovers_at: u64,
    },
    Pinned,
}

impl EvictionRank {
    /// For a value that is only of use until a time.
    pub(crate) fn until(expires_at: u64, now: u64) -> Self {
        if now < expires_at { Self::Evictable { spent: 0, expires_at } } else { Self::Expired }
    }
}

/// Tells a table about its values.
pub(crate) trait EvictionPolicy<V> {
    fn worth(&self, value: &V, now: u64) -> EvictionRank;

    /// A quicker way to ask whether the worth is [`EvictionRank::Expired`].
    fn is_expired(&self, value: &V, now: u64) -> bool {
        self.worth(value, now) == EvictionRank::Expired
    }
}

#[derive(Debug)]
pub(crate) struct Table<V> {
    shards: Box<[Padded<V>]>,
    max_per_shard: AtomicUsize,
    next_sweep: AtomicU64,
    sweeps: AtomicU64,
    evictions: AtomicU64,
}

/// A cache line to each lock, so that threads on different shards do not slow each other.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Padded<V>(Mutex<Shard<V>>);

#[derive(Debug, Default)]
pub(crate) struct Shard<V> {
    pub(crate) slots: Slots<V>,
    latest: u64,
    evicted: Option<Box<Evicted>>,
}

impl<V: Default> Shard<V> {
    /// `now`, or the latest time that this shard has seen. Clocks are read before the lock is
    /// taken and can step back, but values must never see that.
    #[inline]
    pub(crate) fn advance(&mut self, now: u64) -> u64 {
        self.latest = self.latest.max(now);
        self.latest
    }

    /// When a key that is not in the table recovers, if it was evicted while throttled.
    pub(crate) fn recovers_at(&self, key: u64, now: u64) -> Option<u64> {
        Some(self.evicted.as_ref()?.recovers_at(key)).filter(|time| *time > now)
    }

    pub(crate) fn forget_eviction(&mut self, key: u64, now: u64) {
        if let (Some(_), Some(evicted)) = (self.recovers_at(key, now), &mut self.evicted) {
            evicted.forget(key);
        }
    }

    fn sweep(&mut self, appraiser: &impl EvictionPolicy<V>) {
        let now = self.latest;
        self.slots.retain(0, |slot| !appraiser.is_expired(&slot.value, now));
        self.evicted.take_if(|evicted| evicted.is_spent(now));
    }

    /// Evicts down to `target` keys, as far as they are not pinned. Keys seen since the last
    /// eviction go last: otherwise a newcomer, which has always spent least, would be forgotten
    /// before it could reach its quota. Of those, throttled keys go first, as they are remembered.
    fn evict(&mut self, target: usize, max_keys: usize, appraiser: &impl EvictionPolicy<V>) -> u64 {
        let (now, before) = (self.latest, self.slots.len());
        let rank = |slot: &Slot<V>| {
            let worth = appraiser.worth(&slot.value, now);
            let proven = slot.is_repeated() && matches!(worth, EvictionRank::Throttled { .. });
            let class = match (slot.is_recent(), proven) {
                (false, false) => 0,
                (false, true) => 1,
                (true, true) => 2,
                (true, false) => 3,
            };
            (worth != EvictionRank::Pinned).then_some((class, worth, slot.key()))
        };
        let by_slot: Vec<_> = self.slots.iter_mut().map(|slot| rank(slot)).collect();
        let mut ranks: Vec<_> = by_slot.iter().flatten().copied().collect();
        let Some(last) = before.saturating_sub(target).min(ranks.len()).checked_sub(1) else {
            return 0;
        };
        let cut = *ranks.select_nth_unstable(last).1;
        let mut by_slot = by_slot.into_iter();
        // It is about to fill up again.
        self.slots.retain(max_keys, |slot| {
            match by_slot.next().flatten().filter(|rank| *rank <= cut) {
                // One-off keys are left out: a flood of them would take every cell.
                Some((1 | 2, EvictionRank::Throttled { recovers_at }, key)) => {
                    let evicted = self.evicted.get_or_insert_with(|| Evicted::new(max_keys).into());
                    evicted.remember(key, recovers_at);
                    false
                }
                Some(_) => false,
                None => {
                    slot.age();
                    true
                }
            }
        });
        (before - self.slots.len()) as u64
    }
}

impl<V: Default> Table<V> {
    pub(crate) fn new(max_keys: usize) -> Result<Self, ConfigError> {
        require(
            (1..=u32::MAX as usize).contains(&max_keys),
            "max_keys must be from 1 to 4,294,967,295; the default is 2,000,000",
        )?;
        let shards = 1 << (max_keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARDS).ilog2();
        Ok(Self {
            shards: (0..shards).map(|_| Padded::default()).collect(),
            max_per_shard: (max_keys / shards).into(),
            next_sweep: AtomicU64::new(0),
            sweeps: AtomicU64::new(0),
            evictions: AtomicU64::new(0),
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self, key: u64) -> MutexGuard<'_, Shard<V>> {
        self.shards[key as usize & (self.shards.len() - 1)].0.lock()
    }

    /// Locks each shard in turn.
    pub(crate) fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard<V>>> {
        self.shards.iter().map(|shard| shard.0.lock())
    }

    pub(crate) fn len(&self) -> usize {
        self.shards().map(|shard| shard.slots.len()).sum()
    }

    /// The shards stay as many as they are, and each holds at least one key.
    #[cfg(feature = "rules")]
    pub(crate) fn set_max_keys(&self, max_keys: usize) {
        self.max_per_shard.store((max_keys / self.shards.len()).max(1), Relaxed);
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Makes room for one more key. False if every key is pinned.
    pub(crate) fn make_room(
        &self,
        shard: &mut Shard<V>,
        appraiser: &impl EvictionPolicy<V>,
    ) -> bool {
        let max = self.max_per_shard.load(Relaxed);
        let at_cap = shard.slots.len() >= max;
        // A small shard just grows: its expired keys are likely to come back before the next sweep.
        if at_cap || (shard.slots.is_full() && shard.slots.len() > SMALL_SHARD) {
            shard.sweep(appraiser);
        }
        // An eighth at a time spreads the cost of ranking the shard over many newcomers.
        let target = max - max.div_ceil(8);
        if at_cap && shard.slots.len() > target {
            self.evictions.fetch_add(shard.evict(target, max, appraiser), Relaxed);
        }
        shard.slots.len() < max
    }

    /// Edits the key's value, made if need be, at a time that never goes back. `None` if every
    /// other key is pinned.
    pub(crate) fn edit<T>(
        &self,
        key: u64,
        now: u64,
        appraiser: &impl EvictionPolicy<V>,
        edit: impl FnOnce(&mut V, u64) -> T,
    ) -> Option<T> {
        self.maybe_sweep(now, appraiser);
        let mut shard = self.lock(key);
        let now = shard.advance(now);
        let value = match shard.slots.find(key) {
            Some(index) => shard.slots.at(index).touch(),
            None if self.make_room(&mut shard, appraiser) => {
                &mut shard.slots.insert(key, V::default()).value
            }
            None => return None,
        };
        Some(edit(value, now))
    }

    /// Sweeps the next shard if one is due, so that any traffic at all frees the whole table.
    /// The caller must hold none of this table's locks.
    #[inline(always)]
    pub(crate) fn maybe_sweep(&self, now: u64, appraiser: &impl EvictionPolicy<V>) {
        let due = self.next_sweep.load(Relaxed);
        if now >= due {
            self.sweep_next(due, now, appraiser);
        }
    }

    #[cold]
    fn sweep_next(&self, due: u64, now: u64, appraiser: &impl EvictionPolicy<V>) {
        // After a lull, callers catch up on at most one cycle, a shard each.
        let next =
            due.max(now.saturating_sub(SWEEP_CYCLE)) + SWEEP_CYCLE / self.shards.len() as u64;
        if self.next_sweep.compare_exchange(due, next, Relaxed, Relaxed).is_ok() {
            let mut shard = self.lock(self.sweeps.fetch_add(1, Relaxed));
            shard.advance(now);
            shard.sweep(appraiser);
            shard.slots.free_if_empty();
        }
    }
}
