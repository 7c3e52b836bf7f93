//! Rate limits whose state is in Redis.

use std::sync::{Arc, Weak};

use smallvec::smallvec;

use super::cache::KeyCache;
use super::outage::Fallback;
use super::turns::BookedTurns;
use crate::clock::{Clock, SECOND};
use crate::error::ConfigError;
use crate::monitor::store::StoreSnapshot;
use crate::quota::{Rate, ResolvedQuota};
use crate::rate::algorithm::counter::QuotaStatus;
use crate::rate::charge::{Charge, MaxWait, NEVER, QuotaRef, Receipt};
use crate::rate::set::{Charges, LimitSet, Remote, RemoteFuture, Step, rejection};
use crate::rate::state::LimitState;
use crate::redis::link::{Link, TickHook};
use crate::redis::wire::{Ask, Keyspace, OpKind, Operation, Record, RedisKey};
use crate::rejection::{Reason, Rejection};

/// One limit's part in a shared store.
pub(crate) struct SharedLimit {
    pub(super) itself: Weak<Self>,
    pub(super) link: Arc<Link>,
    pub(super) account: Arc<LimitState>,
    pub(super) clock: Clock,
    pub(super) space: Arc<Keyspace>,
    pub(super) notes: KeyCache,
    pub(super) turns: BookedTurns,
    pub(super) fallback: Arc<Fallback>,
}

/// The limits of one layer, in their order.
pub(crate) struct Shared {
    pub(super) limits: Box<[Arc<SharedLimit>]>,
    /// The same limits in this node's memory, for when Redis fails.
    pub(super) in_memory: Arc<LimitSet>,
    pub(super) link: Arc<Link>,
    pub(super) clock: Clock,
}

impl SharedLimit {
    pub(crate) fn new(
        link: &Arc<Link>,
        account: &Arc<LimitState>,
        clock: &Clock,
        old: Option<&Self>,
    ) -> Result<Arc<Self>, ConfigError> {
        link.settings.check()?;
        let notes = KeyCache::new(account.ledger.bounds().max_keys)?;
        let (space, fallback) = match old.filter(|old| Arc::ptr_eq(&old.link, link)) {
            Some(old) if Arc::ptr_eq(&old.account.ledger, &account.ledger) => {
                (old.space.clone(), old.fallback.clone())
            }
            _ => (link.keyspace("rate", &account.tag.name)?, Fallback::new(account)?.into()),
        };
        let limit = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            link: link.clone(),
            account: account.clone(),
            clock: clock.clone(),
            space,
            notes,
            turns: BookedTurns::default(),
            fallback,
        });
        link.add_tenant(Arc::downgrade(&limit) as Weak<dyn TickHook>);
        Ok(limit)
    }

    pub(super) fn terms<'a>(&'a self, charge: &'a Charge) -> &'a ResolvedQuota {
        self.account.ledger.terms(charge)
    }

    pub(super) fn ask(
        &self,
        key: u64,
        rate: &Rate,
        amount: u64,
        numbers: [u64; 4],
        flag: bool,
    ) -> (RedisKey, Ask) {
        let ask = Ask { rate: *rate, now: self.clock.if_manual(), amount, numbers, flag };
        (RedisKey { space: self.space.clone(), key }, ask)
    }

    pub(super) fn operation(
        &self,
        kind: OpKind,
        key: u64,
        rate: &Rate,
        amount: u64,
        numbers: [u64; 4],
        flag: bool,
    ) -> Operation {
        Operation { kind, asks: smallvec![self.ask(key, rate, amount, numbers, flag)] }
    }

    /// With `is_turn`, it is given back only if no later turn was counted from it.
    pub(super) fn refund_in_redis(
        &self,
        key: u64,
        rate: &Rate,
        amount: u64,
        receipt: u64,
        is_turn: bool,
    ) {
        self.notes.forget_refusal(key);
        self.link.post(self.operation(
            OpKind::Refund,
            key,
            rate,
            amount,
            [receipt, 0, 0, 0],
            is_turn,
        ));
    }

    pub(super) fn refund(&self, charge: &Charge, amount: u64) {
        let terms = self.terms(charge);
        match charge.receipt {
            Receipt::None => {}
            Receipt::Redis(receipt) => {
                self.refund_in_redis(charge.key, &terms.rate, amount, receipt, false)
            }
            Receipt::Turn(receipt) => {
                self.refund_in_redis(charge.key, &terms.rate, amount, receipt, true)
            }
            Receipt::Lease(round) => self.refund_to_lease(charge.key, amount, round),
            Receipt::Local(scale) => self.refund_locally(charge, amount, scale),
        }
    }

    pub(super) async fn adjust(
        &self,
        kind: OpKind,
        key: u64,
        under: &QuotaRef,
        amount: u64,
    ) -> Result<Record, Rejection> {
        let operation =
            self.operation(kind, key, &under.terms.rate, amount, [0; 4], under.unless_known);
        match self.link.ask(operation).await {
            Ok(answer) => Ok(answer.records[0]),
            Err(_) => Err(self.unavailable()),
        }
    }

    pub(super) fn unavailable(&self) -> Rejection {
        rejection(&self.account, Reason::Unavailable, SECOND, 0)
    }
}

impl TickHook for SharedLimit {
    fn tick(&self) {
        self.settle_leases();
        self.report_local_spending();
    }

    fn resume(&self) {
        self.report_local_spending();
    }
}

/// A record's standing on the limit's own clock.
pub(super) fn standing(record: &Record, now: u64) -> QuotaStatus {
    let QuotaStatus { remaining, fresh_at, renews_at } = record.standing;
    QuotaStatus { remaining, fresh_at: now + fresh_at, renews_at: now + renews_at }
}

impl Shared {
    pub(crate) fn new(link: &Arc<Link>, limits: Vec<Arc<SharedLimit>>, clock: &Clock) -> Self {
        let accounts = limits.iter().map(|limit| limit.fallback.account.clone()).collect();
        let in_memory = LimitSet { accounts, clock: clock.clone(), remote: None }.into();
        Self { limits: limits.into(), in_memory, link: link.clone(), clock: clock.clone() }
    }

    pub(super) fn limit(&self, charge: &Charge) -> &Arc<SharedLimit> {
        &self.limits[charge.limit as usize]
    }
}

impl Remote for Shared {
    fn decide(&self, charges: &mut [Charge], patience: MaxWait, now: u64) -> Step {
        self.decide_without_asking(charges, patience, now)
    }

    fn acquire<'a>(
        &'a self,
        charges: &'a mut Charges,
        patience: MaxWait,
        arrived: u64,
    ) -> RemoteFuture<'a, ()> {
        Box::pin(self.ask_redis(charges, patience, arrived))
    }

    fn refund(&self, charge: &Charge, amount: u64) {
        self.limit(charge).refund(charge, amount);
    }

    fn surcharge(&self, charge: &Charge, amount: u64) {
        let limit = self.limit(charge);
        let operation = limit.operation(
            OpKind::Add,
            charge.key,
            &limit.terms(charge).rate,
            amount,
            [0; 4],
            false,
        );
        let (limit, charge) = (limit.clone(), charge.clone());
        self.link.post_or(operation, move || limit.surcharge_locally(&charge, amount));
    }

    fn peek(
        &self,
        limit: usize,
        key: u64,
        under: QuotaRef,
    ) -> RemoteFuture<'_, (QuotaStatus, u64)> {
        Box::pin(async move {
            let record = self.limits[limit].adjust(OpKind::Peek, key, &under, 0).await?;
            let now = self.clock.now();
            Ok(if under.terms.is_zero() && !under.unless_known {
                (QuotaStatus { remaining: 0, fresh_at: now, renews_at: now }, NEVER)
            } else {
                (standing(&record, now), now + record.after)
            })
        })
    }

    fn restart(&self, limit: usize, key: u64, under: QuotaRef, spent: u64) -> RemoteFuture<'_, ()> {
        Box::pin(async move {
            let limit = &self.limits[limit];
            let record = limit.adjust(OpKind::Restart, key, &under, spent).await?;
            limit.notes.forget_refusal(key);
            limit.mirror(key, &under.terms, &record, self.clock.now());
            Ok(())
        })
    }

    fn in_memory(&self, limit: usize) -> &LimitState {
        &self.limits[limit].fallback.account
    }

    fn waiting(&self, limit: usize) -> usize {
        self.limits[limit].turns.waiting()
    }

    fn shared_limit(&self, limit: usize) -> &SharedLimit {
        &self.limits[limit]
    }

    fn store(&self) -> StoreSnapshot {
        self.link.snapshot()
    }
}

opaque_debug!(Shared, SharedLimit);
