//! One limit's keys, in this process's memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::Waker;

use super::cell::Cell;
use super::key_state::{KeyState, Leeway};
use super::queue::Waiter;
use crate::clock::SECOND;
use crate::error::ConfigError;
use crate::quota::{Rate, ResolvedQuota};
use crate::rate::algorithm::counter::{Count, Counter, QuotaStatus};
use crate::rate::charge::{Action, Charge, MaxWait, NEVER, QuotaRef, Verdict};
use crate::rejection::Reason;
use crate::util::list::NodeId;
use crate::util::sync::{Mutex, Wakeups};
use crate::util::table::sharded::{DEFAULT_MAX_KEYS, EvictionPolicy, EvictionRank, Shard, Table};

/// The settings of a limit that are not its quota.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) max_keys: usize,
    /// Over all keys.
    pub(crate) max_waiting: usize,
    /// Zero for no bans.
    pub(crate) ban: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { max_keys: DEFAULT_MAX_KEYS, max_waiting: 100_000, ban: 0 }
    }
}

#[derive(Debug)]
pub(crate) struct MemoryStore {
    table: Table<Cell>,
    /// The quota that the limit was built with.
    home: ResolvedQuota,
    /// A reload may change these.
    bounds: Mutex<Bounds>,
    ban: AtomicU64,
    waiting: AtomicUsize,
}

/// What a waiter finds when it looks at its line.
pub(crate) enum WaiterStatus {
    /// It was charged, and has left the line.
    Served(QuotaStatus),
    First {
        at: u64,
    },
    Behind,
}

impl EvictionPolicy<Cell> for MemoryStore {
    fn worth(&self, cell: &Cell, now: u64) -> EvictionRank {
        cell.read(&self.home.rate, |usage| usage.worth(now))
    }

    #[inline]
    fn is_expired(&self, cell: &Cell, now: u64) -> bool {
        cell.read(&self.home.rate, |usage| usage.is_expired(now))
    }
}

impl MemoryStore {
    pub(crate) fn new(home: ResolvedQuota, bounds: Bounds) -> Result<Self, ConfigError> {
        Ok(Self {
            table: Table::new(bounds.max_keys)?,
            home,
            ban: bounds.ban.into(),
            bounds: Mutex::new(bounds),
            waiting: AtomicUsize::new(0),
        })
    }

    pub(crate) fn home(&self) -> &ResolvedQuota {
        &self.home
    }

    #[inline]
    pub(crate) fn terms<'a>(&'a self, charge: &'a Charge) -> &'a ResolvedQuota {
        charge.terms.as_deref().unwrap_or(&self.home)
    }

    pub(crate) fn bounds(&self) -> Bounds {
        *self.bounds.lock()
    }

    pub(crate) fn ban(&self) -> u64 {
        self.ban.load(Relaxed)
    }

    #[cfg(feature = "rules")]
    pub(crate) fn set_bounds(&self, bounds: Bounds) {
        *self.bounds.lock() = bounds;
        self.ban.store(bounds.ban, Relaxed);
        self.table.set_max_keys(bounds.max_keys);
    }

    pub(crate) fn keys(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.table.evictions()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// The short way for a lone charge under the home quota: a known key, and a cost that fits.
    /// `None` changes nothing; ask [`MemoryStore::attempt`].
    #[inline(always)]
    pub(crate) fn try_charge(&self, key: u64, cost: u64, now: u64) -> Option<QuotaStatus> {
        if cost >= self.home.too_large || self.home.unlimited {
            return None;
        }
        self.table.maybe_sweep(now, self);
        let mut shard = self.table.lock(key);
        let now = shard.advance(now);
        shard.slots.get(key)?.touch().try_charge(&self.home.rate, now, cost)
    }

    /// Gives `choose` this limit's verdict and does what it answers, all under the key's lock.
    /// `choose` may ask further limits, always in the same order. Returns a place in the line
    /// if the charge joined it.
    pub(crate) fn attempt(
        &self,
        charge: &mut Charge,
        patience: MaxWait,
        now: u64,
        choose: impl FnOnce(Verdict) -> Action,
    ) -> Option<NodeId> {
        let terms = charge.terms.as_deref().unwrap_or(&self.home);
        if !charge.fits_under(terms) {
            charge.standing = self.peek(charge.key, &QuotaRef::exactly(terms), now).0;
            choose(Verdict::Refuses { reason: Reason::TooLarge, retry_at: NEVER });
            return None;
        }
        self.table.maybe_sweep(now, self);
        let mut shard = self.table.lock(charge.key);
        let now = shard.advance(now);
        let Some(cell) = self.entry(&mut shard, charge.key, &terms.rate, now) else {
            choose(Verdict::Refuses { reason: Reason::QueueFull, retry_at: now + SECOND });
            return None;
        };
        if charge.terms.is_none()
            && charge.floor == 0
            && let Some((charged, standing)) = cell.if_charged(&self.home.rate, now, charge.cost)
        {
            charge.paid = choose(Verdict::Fits) == Action::Charge;
            if charge.paid {
                (*cell, charge.standing) = (charged, standing);
            } else {
                charge.standing = cell.read(&self.home.rate, |usage| usage.standing(now));
            }
            return None;
        }
        let (standing, action, place) = cell.edit(&self.home.rate, now, |usage| {
            usage.adopt(&terms.rate, now);
            let allowance = Leeway { max_wait: patience.under(terms), ban: self.ban() };
            let verdict = self.book_place(usage.judge(charge, terms, allowance, now));
            let (action, mut place) = (choose(verdict), None);
            match (action, verdict) {
                (Action::Charge, _) => usage.counter.charge(&usage.rate, now, charge.cost),
                (Action::Join, _) => {
                    place = Some(usage.line.get_or_insert_default().join(charge.cost, now));
                }
                (Action::Refuse, Verdict::Refuses { reason: Reason::Banned, .. })
                    if usage.banned_until <= now =>
                {
                    usage.banned_until = now + self.ban();
                }
                _ => {}
            }
            if matches!(verdict, Verdict::Waits { .. }) && place.is_none() {
                self.waiting.fetch_sub(1, Relaxed);
            }
            (usage.standing(now), action, place)
        });
        (charge.standing, charge.paid) = (standing, action == Action::Charge);
        place
    }

    /// Counts a charge that would wait against the bound over all keys.
    #[inline]
    fn book_place(&self, verdict: Verdict) -> Verdict {
        let Verdict::Waits { turn } = verdict else { return verdict };
        let most = self.bounds().max_waiting;
        let one_more = |waiting| (waiting < most).then_some(waiting + 1);
        match self.waiting.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => verdict,
            Err(_) => Verdict::Refuses { reason: Reason::QueueFull, retry_at: turn },
        }
    }

    /// The key's cell, made if need be. `None` if the table is full of keys with waiters.
    #[inline]
    fn entry<'a>(
        &self,
        shard: &'a mut Shard<Cell>,
        key: u64,
        rate: &Rate,
        now: u64,
    ) -> Option<&'a mut Cell> {
        if let Some(index) = shard.slots.find(key) {
            return Some(shard.slots.at(index).touch());
        }
        if !self.table.make_room(shard, self) {
            return None;
        }
        Some(match Self::recall(shard, key, rate, now) {
            Some(usage) => shard.slots.insert(key, Cell::new(usage, &self.home.rate, now)).touch(),
            None => &mut shard.slots.insert(key, Cell::default()).value,
        })
    }

    fn recall(shard: &Shard<Cell>, key: u64, rate: &Rate, now: u64) -> Option<KeyState> {
        Some(KeyState::new(
            *rate,
            Counter::spent_until(rate, rate.capacity, shard.recovers_at(key, now)?),
        ))
    }

    /// Edits a key's usage. An unknown key is made under the rate `absent`, or else left alone.
    fn edit<T>(
        &self,
        key: u64,
        absent: Option<&Rate>,
        now: u64,
        edit: impl FnOnce(&mut KeyState, u64, &mut Wakeups) -> T,
    ) -> Option<T> {
        let mut wakeups = Wakeups::default();
        let mut shard = self.table.lock(key);
        let now = shard.advance(now);
        let cell = match absent {
            Some(rate) => self.entry(&mut shard, key, rate, now)?,
            None => &mut shard.slots.get(key)?.value,
        };
        Some(cell.edit(&self.home.rate, now, |usage| edit(usage, now, &mut wakeups)))
    }

    /// Where a key stands, and when a cost of 1 fits.
    pub(crate) fn peek(&self, key: u64, under: &QuotaRef, now: u64) -> (QuotaStatus, u64) {
        let mut shard = self.table.lock(key);
        let now = shard.advance(now);
        let look = |usage: &KeyState, known: bool| {
            let owed = usage.line.as_ref().map_or(0, |line| line.owed());
            let look = |usage: &KeyState| {
                let fits_at = usage.counter.earliest(&usage.rate, now, owed + 1);
                (usage.standing(now), fits_at.max(usage.banned_until))
            };
            if known && under.unless_known {
                look(usage)
            } else if under.terms.is_zero() {
                (QuotaStatus { remaining: 0, fresh_at: now, renews_at: now }, NEVER)
            } else if usage.rate == under.terms.rate {
                look(usage)
            } else {
                let mut converted = usage.detached();
                converted.adopt(&under.terms.rate, now);
                look(&converted)
            }
        };
        if let Some(slot) = shard.slots.get(key) {
            return slot.value.read(&self.home.rate, |usage| look(usage, true));
        }
        let rate = under.terms.rate;
        let recalled = Self::recall(&shard, key, &rate, now);
        look(&recalled.unwrap_or_else(|| KeyState::new(rate, Counter::new(&rate))), false)
    }

    /// Starts a key over with `spent` used and no ban.
    pub(crate) fn restart(&self, key: u64, under: &QuotaRef, spent: u64, now: u64) {
        self.table.lock(key).forget_eviction(key, now);
        self.edit(key, (spent > 0).then_some(&under.terms.rate), now, |usage, now, wakeups| {
            if !under.unless_known || usage.is_expired(now) {
                usage.rate = under.terms.rate;
            }
            usage.restart(now, spent);
            usage.wake_first(wakeups);
        });
    }

    /// Copies where a key stands elsewhere.
    #[cfg(feature = "redis")]
    pub(crate) fn overwrite(
        &self,
        key: u64,
        rate: &Rate,
        spent: u64,
        fresh_at: u64,
        banned_until: u64,
        now: u64,
    ) {
        self.table.maybe_sweep(now, self);
        self.edit(key, Some(rate), now, |usage, now, _| {
            (usage.rate, usage.banned_until) = (*rate, banned_until);
            usage.counter = Counter::spent_until(rate, spent, fresh_at);
            // What is leased out counts as spent, though it is not in `fresh_at`.
            let leased = spent.saturating_sub(usage.counter.spent(rate, now));
            usage.counter.charge(rate, now, leased);
        });
    }

    /// Adds `amount` to a charge that was paid, into debt if need be.
    pub(crate) fn surcharge(&self, charge: &Charge, amount: u64, now: u64) {
        let rate = &self.terms(charge).rate;
        self.edit(charge.key, Some(rate), now, |usage, now, _| {
            // A key that has moved to another quota since stays there.
            if usage.is_expired(now) {
                usage.adopt(rate, now);
            }
            usage.counter.charge(&usage.rate, now, amount);
        });
    }

    /// Gives back `amount` of a charge that was paid.
    pub(crate) fn refund(&self, charge: &Charge, amount: u64, now: u64) {
        self.edit(charge.key, None, now, |usage, now, wakeups| {
            usage.counter.refund(&usage.rate, now, amount, charge.standing.fresh_at);
            usage.wake_first(wakeups);
        });
    }

    /// Moves the keys that have waiters from `old` to `new`. Others move at their next request.
    pub(crate) fn change_rate(&self, old: &Rate, new: &Rate, now: u64) {
        let mut wakeups = Wakeups::default();
        for mut shard in self.table.shards().take_while(|_| self.waiting() > 0) {
            let now = shard.advance(now);
            for slot in shard.slots.iter_mut() {
                if let Cell::Boxed(usage) = &mut slot.value
                    && usage.line.is_some()
                    && usage.rate == *old
                {
                    usage.adopt(new, now);
                    usage.wake_first(&mut wakeups);
                }
            }
        }
    }

    /// Serves the key's line as far as it is due, and says where that leaves the waiter `id`.
    pub(crate) fn poll_turn(&self, key: u64, id: NodeId, now: u64, waker: &Waker) -> WaiterStatus {
        let turn = self.edit(key, None, now, |usage, now, wakeups| {
            let line = usage.line.as_mut()?;
            line.serve(id, &mut usage.counter, &usage.rate, now, wakeups);
            if line.is_served(id) {
                return self.remove_waiter(usage, id, wakeups)?.served.map(WaiterStatus::Served);
            }
            line.set_waker(id, waker);
            let (at, _) = line.first_turn(&usage.counter, &usage.rate, now)?;
            line.is_first(id).then_some(WaiterStatus::First { at })
        });
        turn.flatten().unwrap_or(WaiterStatus::Behind)
    }

    /// Takes a waiter out of its line. If it had just been served, it is refunded.
    pub(crate) fn abandon(&self, key: u64, id: NodeId, now: u64) {
        self.edit(key, None, now, |usage, now, wakeups| {
            let waiter = self.remove_waiter(usage, id, wakeups)?;
            usage.counter.refund(&usage.rate, now, waiter.cost, waiter.served?.fresh_at);
            usage.wake_first(wakeups);
            Some(())
        });
    }

    fn remove_waiter(
        &self,
        usage: &mut KeyState,
        id: NodeId,
        wakeups: &mut Wakeups,
    ) -> Option<Waiter> {
        let waiter = usage.line.as_mut()?.leave(id, wakeups);
        usage.line.take_if(|line| line.is_deserted());
        self.waiting.fetch_sub(1, Relaxed);
        Some(waiter)
    }
}
