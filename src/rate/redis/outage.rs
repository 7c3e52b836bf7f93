//! Limiting in memory while Redis fails.
//!
//! Every answer from Redis is copied into a ledger that holds the whole quota. In an outage each
//! request is charged to it as if the other nodes had sent theirs too, so this node gets its
//! share both of what was left and of what comes back. Afterwards Redis is told what was spent.

use std::sync::Arc;

use ahash::AHashMap;

use super::cache::local;
use super::limit::{Shared, SharedLimit, standing};
use crate::error::ConfigError;
use crate::quota::{Rate, ResolvedQuota};
use crate::rate::algorithm::counter::{MAX_SPENT, QuotaStatus};
use crate::rate::charge::{Charge, MaxWait, QuotaRef, Receipt, StoreFailure, Verdict};
use crate::rate::set::Charges;
use crate::rate::state::LimitState;
use crate::redis::link::Failure;
use crate::redis::wire::{OpKind, Record, ReplyCode};
use crate::rejection::{Reason, Rejection};
use crate::util::sync::Mutex;

/// The ledger counts in 120ths. A request on one of `n` nodes costs `100 n` of them, which makes
/// a node's share 1.2 / n: the fifth is for load that is not quite even.
const PARTS: u64 = 120;
const EVEN_COST: u64 = 100;

/// Spending on further keys is enforced, but Redis is not told of it afterwards.
const MAX_UNREPORTED_KEYS: usize = 100_000;

pub(super) struct Fallback {
    pub(super) account: Arc<LimitState>,
    unreported: Mutex<AHashMap<u64, (ResolvedQuota, u64)>>,
}

fn in_parts(terms: &ResolvedQuota) -> ResolvedQuota {
    let Rate { count, capacity, .. } = terms.rate;
    let rate = Rate { count: count * PARTS, capacity: capacity * PARTS, ..terms.rate };
    // What is too large was refused before. A request larger than its share goes when all is free.
    ResolvedQuota { rate, too_large: u64::MAX, ..*terms }
}

impl Fallback {
    pub(super) fn new(account: &LimitState) -> Result<Self, ConfigError> {
        let mirror = LimitState::new(
            account.tag.clone(),
            in_parts(account.ledger.home()),
            account.ledger.bounds(),
        )?;
        Ok(Self { account: mirror.into(), unreported: Mutex::default() })
    }

    fn owe(&self, key: u64, terms: &ResolvedQuota, amount: u64) {
        let mut unreported = self.unreported.lock();
        if unreported.len() < MAX_UNREPORTED_KEYS || unreported.contains_key(&key) {
            let (_, owed) = unreported.entry(key).or_insert((*terms, 0));
            *owed = owed.saturating_add(amount);
        }
    }
}

impl SharedLimit {
    pub(super) fn mirror(&self, key: u64, terms: &ResolvedQuota, record: &Record, now: u64) {
        let QuotaStatus { remaining, fresh_at, .. } = standing(record, now);
        let banned_until = if record.code == ReplyCode::Banned { now + record.after } else { 0 };
        let (rate, spent) =
            (in_parts(terms).rate, terms.rate.capacity.saturating_sub(remaining) * PARTS);
        self.fallback.account.ledger.overwrite(
            local(key),
            &rate,
            spent,
            fresh_at,
            banned_until,
            now,
        );
    }

    fn last_known(&self, key: u64, terms: &ResolvedQuota, now: u64) -> QuotaStatus {
        let (standing, _) = self.fallback.account.ledger.peek(
            local(key),
            &QuotaRef::exactly(&in_parts(terms)),
            now,
        );
        QuotaStatus { remaining: standing.remaining / PARTS, ..standing }
    }

    /// For the headers of a request that Redis did not decide.
    pub(super) fn recall_standing(&self, charge: &mut Charge, now: u64) {
        charge.standing = self.last_known(charge.key, self.terms(charge), now);
        if let Verdict::Refuses { reason, .. } = charge.verdict
            && reason != Reason::TooLarge
        {
            charge.standing.remaining =
                charge.standing.remaining.min((charge.cost + charge.floor).saturating_sub(1));
        }
    }

    /// What a cost of 1 counts for. A measured share is used if it is clearly not an even one.
    fn scale(&self, key: u64) -> u32 {
        let nodes = self.link.nodes();
        let measured = self.notes.more(key, |more| more.share.measured).flatten();
        let uneven = measured.filter(|share| !(0.67..1.5).contains(&(share * nodes as f64)));
        let scale = uneven.map_or(EVEN_COST * nodes, |share| {
            (EVEN_COST as f64 / share.max(0.1 / nodes as f64)) as u64
        });
        scale.max(PARTS) as u32
    }

    fn local_charge(&self, charge: &Charge, amount: u64, scale: u32) -> Charge {
        Charge {
            key: local(charge.key),
            cost: amount.saturating_mul(scale.into()).min(MAX_SPENT),
            floor: charge.floor * PARTS,
            terms: charge.terms.as_ref().map(|terms| in_parts(terms).into()),
            ..Charge { limit: charge.limit, standing: charge.standing, ..Charge::new(0, 0, None) }
        }
    }

    fn note_unreported(&self, charge: &Charge, amount: u64) {
        self.fallback.owe(charge.key, self.terms(charge), amount);
    }

    pub(super) fn refund_locally(&self, charge: &Charge, amount: u64, scale: u32) {
        let refund = self.local_charge(charge, amount, scale);
        self.fallback.account.ledger.refund(&refund, refund.cost, self.clock.now());
        if let Some((_, owed)) = self.fallback.unreported.lock().get_mut(&charge.key) {
            *owed = owed.saturating_sub(amount);
        }
    }

    pub(super) fn surcharge_locally(&self, charge: &Charge, amount: u64) {
        let more = self.local_charge(charge, amount, self.scale(charge.key));
        self.fallback.account.ledger.surcharge(&more, more.cost, self.clock.now());
        self.note_unreported(charge, amount);
    }

    /// Redis refilled during the outage as if nothing had passed. Without this, each outage would
    /// end with a fresh burst.
    pub(super) fn report_local_spending(&self) {
        let (unreported, now) =
            (std::mem::take(&mut *self.fallback.unreported.lock()), self.clock.now());
        for (key, (terms, owed)) in unreported {
            let spent = terms.rate.capacity - self.last_known(key, &terms, now).remaining;
            let still_counting = (spent * PARTS).div_ceil(self.scale(key).into()).min(owed);
            if still_counting > 0 {
                let report =
                    self.operation(OpKind::Add, key, &terms.rate, still_counting, [0; 4], false);
                let fallback = self.fallback.clone();
                self.link
                    .post_on_resuming(report, move || fallback.owe(key, &terms, still_counting));
            }
        }
    }
}

impl Shared {
    /// Decides the charges that are not paid yet, each by its limit's policy.
    pub(super) async fn fall_back(
        &self,
        charges: &mut Charges,
        patience: MaxWait,
        failure: Failure,
    ) -> Result<(), Rejection> {
        self.link.stats.fell_back();
        let (mut in_memory, now) = (Charges::new(), self.clock.now());
        for charge in charges.iter_mut().filter(|charge| !charge.paid) {
            let limit = self.limit(charge);
            limit.recall_standing(charge, now);
            charge.receipt = Receipt::None;
            // Someone else's data under a key must neither lock its owner out nor free them.
            match if failure == Failure::Foreign {
                StoreFailure::Local
            } else {
                limit.account.on_failure
            } {
                _ if limit.account.shadow => {}
                StoreFailure::Allow => {}
                StoreFailure::Refuse => return Err(limit.unavailable()),
                StoreFailure::Local => {
                    let scale = limit.scale(charge.key);
                    charge.receipt = Receipt::Local(scale);
                    in_memory.push(limit.local_charge(charge, charge.cost, scale));
                }
            }
        }
        let _ = self.in_memory.acquire(&mut in_memory, patience).await?;
        let local = charges
            .iter_mut()
            .filter(|charge| !charge.paid && matches!(charge.receipt, Receipt::Local(_)));
        for (charge, paid) in local.zip(in_memory) {
            charge.standing =
                QuotaStatus { remaining: paid.standing.remaining / PARTS, ..paid.standing };
            charge.paid = true;
            // A call that went unanswered may have been charged already.
            if failure == Failure::NotSent {
                self.limit(charge).note_unreported(charge, charge.cost);
            }
        }
        Ok(())
    }
}
