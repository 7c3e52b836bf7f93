//! What a node remembers of the keys that it has seen in the last few seconds.

use super::lease::Lease;
use super::limit::SharedLimit;
use crate::clock::{MILLISECOND, SECOND};
use crate::error::ConfigError;
use crate::key::value::fingerprint;
use crate::quota::Rate;
use crate::rate::charge::{Charge, Verdict};
use crate::redis::wire::Record;
use crate::util::sync::Mutex;
use crate::util::table::sharded::{EvictionPolicy, EvictionRank, Table};

/// A refusal is repeated for this long without asking. Other nodes' refunds show this late.
const REFUSAL_LIFE: u64 = 100 * MILLISECOND;
const NOTE_LIFE: u64 = 3 * SECOND;
/// A share is measured over at least this much of a key's traffic, and this long.
const SHARE_SAMPLE: (u64, u64) = (200, SECOND / 2);

pub(super) struct KeyCache {
    table: Table<Note>,
    /// The keys that have a lease.
    pub(super) leased: Mutex<Vec<u64>>,
}

#[derive(Default)]
pub(super) struct Note {
    seen_at: u64,
    /// Requests since a time, for telling busy keys.
    pub(super) recent: (u64, u32),
    /// `None` until the key is refused or busy, so that most notes are small.
    pub(super) more: Option<Box<More>>,
}

#[derive(Default)]
pub(super) struct More {
    refusal: Option<Refusal>,
    pub(super) share: Share,
    pub(super) lease: Option<Lease>,
}

struct Refusal {
    verdict: Verdict,
    until: u64,
    /// What was asked: the quota, the cost with its floor, and the longest wait.
    asked: (Rate, u64, u64),
}

/// This node's part in what all nodes charge to a key.
#[derive(Default)]
pub(super) struct Share {
    /// Redis's total, and the time, when the present sample began.
    start: Option<(u64, u64)>,
    pub(super) own: u64,
    pub(super) measured: Option<f64>,
}

impl Share {
    pub(super) fn observe(&mut self, total: u64, now: u64) {
        if let Some((start, since)) = self.start.filter(|(start, _)| *start <= total) {
            if total - start < SHARE_SAMPLE.0 || now < since + SHARE_SAMPLE.1 {
                return;
            }
            self.measured = Some(self.own as f64 / (total - start) as f64);
        }
        (self.start, self.own) = (Some((total, now)), 0);
    }
}

impl EvictionPolicy<Note> for KeyCache {
    fn worth(&self, note: &Note, now: u64) -> EvictionRank {
        match &note.more {
            Some(more) if more.lease.is_some() => EvictionRank::Pinned,
            _ => EvictionRank::until(note.seen_at + NOTE_LIFE, now),
        }
    }
}

/// Anyone can work out a key's hash in Redis, so it is hashed again to place it in a table.
pub(super) fn local(key: u64) -> u64 {
    fingerprint(&key)
}

impl KeyCache {
    pub(super) fn new(max_keys: usize) -> Result<Self, ConfigError> {
        Ok(Self { table: Table::new(max_keys)?, leased: Mutex::default() })
    }

    fn touch<T>(&self, key: u64, now: u64, edit: impl FnOnce(&mut Note) -> T) -> Option<T> {
        self.table.edit(local(key), now, self, |note, now| {
            note.seen_at = now;
            edit(note)
        })
    }

    pub(super) fn more<T>(&self, key: u64, edit: impl FnOnce(&mut More) -> T) -> Option<T> {
        let key = local(key);
        self.table.lock(key).slots.get(key)?.value.more.as_deref_mut().map(edit)
    }

    pub(super) fn forget_refusal(&self, key: u64) {
        self.more(key, |more| more.refusal = None);
    }
}

impl SharedLimit {
    /// Pays from a lease, or repeats a refusal, if the notes allow.
    pub(super) fn consult_notes(&self, charge: &mut Charge, max_wait: u64, now: u64) {
        let terms = *self.terms(charge);
        let settlement = self.notes.touch(charge.key, now, |note| {
            let settlement = self.use_lease(note, charge, &terms, now);
            if let Some(Refusal { verdict, until, asked }) =
                note.more.as_ref().and_then(|more| more.refusal.as_ref())
                && !charge.paid
                && now < *until
                && *asked == (terms.rate, charge.cost + charge.floor, max_wait)
            {
                charge.verdict = *verdict;
            }
            settlement
        });
        if let Some(settlement) = settlement.flatten() {
            self.send_settlement(charge.key, settlement);
        }
    }

    pub(super) fn note_answer(&self, charge: &Charge, record: &Record, max_wait: u64, now: u64) {
        self.notes.touch(charge.key, now, |note| {
            if let Verdict::Refuses { retry_at, .. } = charge.verdict {
                note.more.get_or_insert_default().refusal = Some(Refusal {
                    verdict: charge.verdict,
                    until: retry_at.min(now + REFUSAL_LIFE),
                    asked: (self.terms(charge).rate, charge.cost + charge.floor, max_wait),
                });
            }
            if let Some(more) = &mut note.more {
                // What passed since puts the retry time back.
                more.refusal.take_if(|_| charge.paid);
                more.share.own =
                    more.share.own.saturating_add(if charge.paid { charge.cost } else { 0 });
                more.share.observe(record.total, now);
            }
        });
    }
}
