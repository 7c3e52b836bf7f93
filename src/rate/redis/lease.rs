//! The tiered store: a busy key is paid from quota that was leased ahead.
//!
//! Redis counts a lease against the burst until the node says what it used, and charges that
//! then, which is no sooner than it was used. So leases never admit more than an exact limiter
//! could, apart from the tolerance.

use super::cache::Note;
use super::limit::{SharedLimit, standing};
use crate::clock::{SECOND, nanos};
use crate::quota::{ResolvedQuota, Shape};
use crate::rate::algorithm::counter::QuotaStatus;
use crate::rate::charge::{Charge, Receipt, Verdict};
use crate::redis::driver::TICK;
use crate::redis::wire::{OpKind, Operation, Records, ReplyCode};
use crate::rejection::Reason;

/// A key is busy once it has this many requests within a tick.
const BUSY: u32 = 8;
/// A burst of fewer requests than this is too small to share out.
const MIN_BURST: u64 = 100;
/// Redis keeps a lease for twice this long, so the node always stops first.
const LIFE: u64 = SECOND;
/// A lease is topped up to last this many ticks, so that a late tick does not leave it dry.
const TICKS_AHEAD: u64 = 2;

pub(super) struct Lease {
    terms: ResolvedQuota,
    balance: u64,
    valid_until: u64,
    /// The cost asked for since the last tick, refused or not.
    demand: u64,
    /// Counts settlements. What was paid in an earlier round is beyond refunding here.
    round: u32,
    is_settling: bool,
    is_returned: bool,
    /// Redis had no more to give, so until this time a dry lease refuses without asking.
    short_until: u64,
    /// The key's standing outside this node's balance.
    standing: QuotaStatus,
}

impl SharedLimit {
    fn may_lease(&self, charge: &Charge, terms: &ResolvedQuota) -> bool {
        self.link.settings.tolerance.is_some()
            && !self.account.settles
            && self.account.ledger.ban() == 0
            && charge.floor == 0
            && terms.max_wait == 0
            // A hit charged late would keep a log from giving the share that it promises.
            && !matches!(terms.rate.shape, Shape::Log { .. })
            && terms.rate.capacity / MIN_BURST >= charge.cost.max(1)
    }

    /// Pays `charge` from the key's lease if it can. Gives a settlement to send if it ran dry.
    pub(super) fn use_lease(
        &self,
        note: &mut Note,
        charge: &mut Charge,
        terms: &ResolvedQuota,
        now: u64,
    ) -> Option<Operation> {
        let (since, requests) = note.recent;
        note.recent =
            if now < since + nanos(TICK) { (since, requests.saturating_add(1)) } else { (now, 1) };
        let is_busy = note.recent.1 >= BUSY;
        let more = if is_busy { note.more.get_or_insert_default() } else { note.more.as_mut()? };
        if !self.may_lease(charge, terms) {
            return None;
        }
        if is_busy && more.lease.is_none() {
            self.notes.leased.lock().push(charge.key);
            more.lease = Some(Lease::new(*terms, u64::from(BUSY) * charge.cost));
        }
        // A lease under another quota is no use. It winds down for lack of demand.
        let lease = more.lease.as_mut().filter(|lease| lease.terms == *terms)?;
        lease.demand = lease.demand.saturating_add(charge.cost);

        if now < lease.valid_until && lease.balance >= charge.cost.max(1) {
            lease.balance -= charge.cost;
            more.share.own += charge.cost;
            let QuotaStatus { remaining, fresh_at, .. } = lease.standing;
            charge.standing =
                QuotaStatus { remaining: remaining + lease.balance, fresh_at, renews_at: fresh_at };
            (charge.paid, charge.receipt) = (true, Receipt::Lease(lease.round));
            None
        } else if now < lease.short_until {
            let retry_at = lease.short_until.max(lease.standing.renews_at);
            charge.verdict = Verdict::Refuses { reason: Reason::RateLimited, retry_at };
            None
        } else {
            // The request itself is decided in Redis, in the same batch.
            self.settlement(charge.key, lease, 2 * TICKS_AHEAD, now)
        }
    }

    /// Says what is left, gives back or asks for the difference to `ticks` times the demand.
    fn settlement(&self, key: u64, lease: &mut Lease, ticks: u64, now: u64) -> Option<Operation> {
        if lease.is_settling || self.link.is_down() {
            return None;
        }
        // What is held past the end of a window is only kept from the other nodes.
        let is_window = matches!(lease.terms.rate.shape, Shape::Window(_));
        let window_left = lease.standing.fresh_at.checked_sub(now).filter(|_| is_window);
        let ahead = window_left.unwrap_or(u64::MAX).min(ticks * nanos(TICK));
        let target = (lease.demand as f64 * ahead as f64 / nanos(TICK) as f64).ceil() as u64;
        // A lease that is out of date may have been written off, or be of a window that is over.
        let kept = if now < lease.valid_until { lease.balance.min(target) } else { 0 };
        let (returned, rate) = (lease.balance - kept, lease.terms.rate);
        (lease.balance, lease.is_settling, lease.round) = (kept, true, lease.round.wrapping_add(1));
        let overdraft = (rate.capacity as f64 * self.link.settings.tolerance.unwrap_or(0.0)) as u64;
        Some(self.operation(
            OpKind::Lease,
            key,
            &rate,
            target - kept,
            [kept, returned, overdraft, 0],
            false,
        ))
    }

    pub(super) fn send_settlement(&self, key: u64, settlement: Operation) {
        let (limit, sent_at) = (self.itself.clone(), self.clock.now());
        let then =
            move |records| limit.upgrade().map_or((), |limit| limit.settled(key, sent_at, records));
        if !self.link.post_then(settlement, then) {
            self.settled(key, sent_at, None);
        }
    }

    fn settled(&self, key: u64, sent_at: u64, records: Option<Records>) {
        let now = self.clock.now();
        let known = self.notes.more(key, |more| {
            let lease = more.lease.as_mut()?;
            lease.is_settling = false;
            let record = records?[0];
            lease.balance =
                lease.balance.saturating_add(record.granted).min(lease.terms.rate.capacity);
            let is_window = matches!(lease.terms.rate.shape, Shape::Window(_));
            let life = if is_window { record.standing.fresh_at.min(LIFE) } else { LIFE };
            lease.valid_until = sent_at + life;
            lease.standing = standing(&record, now);
            lease.short_until = if record.code == ReplyCode::Limited {
                lease.valid_until.min(now + nanos(TICK) * 3 / 2)
            } else {
                0
            };
            more.share.observe(record.total, now);
            Some((lease.terms, record))
        });
        if let Some((terms, record)) = known.flatten() {
            self.mirror(key, &terms, &record, now);
        }
    }

    /// Settles every lease, and ends those that are no longer used.
    pub(super) fn settle_leases(&self) {
        let (mut keys, now) = (std::mem::take(&mut *self.notes.leased.lock()), self.clock.now());
        keys.retain(|key| {
            let step = self.notes.more(*key, |more| {
                // The settlement before this one told Redis that nothing is left.
                more.lease
                    .take_if(|lease| lease.demand == 0 && lease.is_returned && !lease.is_settling);
                let lease = more.lease.as_mut()?;
                let settlement = self.settlement(*key, lease, TICKS_AHEAD, now);
                if settlement.is_some() {
                    lease.is_returned = std::mem::take(&mut lease.demand) == 0;
                }
                Some(settlement)
            });
            let Some(settlement) = step.flatten() else { return false };
            settlement.into_iter().for_each(|settlement| self.send_settlement(*key, settlement));
            true
        });
        self.notes.leased.lock().append(&mut keys);
    }

    pub(super) fn refund_to_lease(&self, key: u64, amount: u64, round: u32) {
        self.notes.more(key, |more| {
            if let Some(lease) = more.lease.as_mut().filter(|lease| lease.round == round) {
                lease.balance += amount;
            }
        });
    }
}

impl Lease {
    fn new(terms: ResolvedQuota, demand: u64) -> Self {
        let standing = QuotaStatus::default();
        Self {
            terms,
            balance: 0,
            valid_until: 0,
            demand,
            round: 0,
            is_settling: false,
            is_returned: false,
            short_until: 0,
            standing,
        }
    }
}
