//! Several limits, one decision: all are charged or none is.

use std::fmt::Debug;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;

use smallvec::SmallVec;

use super::algorithm::counter::QuotaStatus;
use super::charge::{Action, Charge, MaxWait, NEVER, QuotaRef, Verdict};
use super::decision::Decision;
#[cfg(feature = "redis")]
use super::redis::limit::SharedLimit;
use super::state::LimitState;
use super::waiting::QueuePosition;
use crate::clock::Clock;
use crate::key::value::KeyWriter;
use crate::monitor::store::StoreSnapshot;
use crate::rejection::{Origin, Reason, Rejection};
use crate::util::list::NodeId;

/// In the order of their limits, which is the order in which locks are taken.
pub(crate) type Charges = SmallVec<[Charge; 1]>;

#[derive(Debug)]
pub(crate) struct LimitSet {
    pub(crate) accounts: Box<[Arc<LimitState>]>,
    pub(crate) clock: Clock,
    /// `None` if the accounts' own ledgers hold the state.
    pub(crate) remote: Option<Box<dyn Remote>>,
}

pub(crate) type RemoteFuture<'a, T> =
    Pin<Box<dyn Future<Output = Result<T, Rejection>> + Send + Sync + 'a>>;

/// A store outside this process.
pub(crate) trait Remote: Debug + Send + Sync {
    /// Decides if it can without waiting for the store.
    fn decide(&self, charges: &mut [Charge], patience: MaxWait, now: u64) -> Step;

    /// Pays the rest, and leaves each shadow limit's verdict in its charge.
    fn acquire<'a>(
        &'a self,
        charges: &'a mut Charges,
        patience: MaxWait,
        arrived: u64,
    ) -> RemoteFuture<'a, ()>;

    fn refund(&self, charge: &Charge, amount: u64);

    fn surcharge(&self, charge: &Charge, amount: u64);

    fn peek(&self, limit: usize, key: u64, under: QuotaRef)
    -> RemoteFuture<'_, (QuotaStatus, u64)>;

    fn restart(&self, limit: usize, key: u64, under: QuotaRef, spent: u64) -> RemoteFuture<'_, ()>;

    /// What this process keeps of a limit.
    fn in_memory(&self, limit: usize) -> &LimitState;

    fn waiting(&self, limit: usize) -> usize;

    fn store(&self) -> StoreSnapshot;

    #[cfg(feature = "redis")]
    fn shared_limit(&self, limit: usize) -> &SharedLimit;
}

pub(crate) enum Step {
    Admitted,
    Refused(Rejection),
    /// In a line here, or else at a shared store.
    Queued(Option<QueuePosition>),
}

/// The verdicts so far.
#[derive(Default)]
pub(super) struct Tally {
    /// The refusal with the longest wait: its retry time, limit and reason.
    refusal: Option<(u64, u32, Reason)>,
    refused_for_its_key: bool,
    /// The line to wait in: whether its limit is keyed, the turn, and the limit. A key's own
    /// line comes first, so that one key's backlog never stands in a shared line.
    line: Option<(bool, u64, u32)>,
    place: Option<NodeId>,
}

impl Tally {
    #[inline]
    pub(super) fn add(&mut self, limit: u32, keyed: bool, verdict: Verdict) {
        match verdict {
            Verdict::Fits => {}
            Verdict::Waits { turn } => self.line = self.line.max(Some((keyed, turn, limit))),
            Verdict::Refuses { reason, retry_at } => {
                self.refused_for_its_key |= keyed;
                if self.refusal.is_none_or(|(longest, ..)| retry_at > longest) {
                    self.refusal = Some((retry_at, limit, reason));
                }
            }
        }
    }

    /// A shared limit that will have room by the request's turn has its say then, not now.
    #[inline]
    pub(super) fn standing_refusal(&self) -> Option<(u64, u32, Reason)> {
        self.refusal.filter(|(retry_at, ..)| {
            self.refused_for_its_key
                || self.line.is_none_or(|(keyed, turn, _)| !keyed || turn < *retry_at)
        })
    }

    #[inline]
    pub(super) fn action(&self, limit: u32, keyed: bool) -> Action {
        match self.line {
            _ if self.standing_refusal().is_some() => Action::Refuse,
            None => Action::Charge,
            Some((.., chosen)) if chosen == limit => Action::Join,
            // A key pays its own limits before it stands in a shared line, or it could fill it.
            Some((false, ..)) if keyed => Action::Charge,
            Some(_) => Action::Leave,
        }
    }
}

impl LimitSet {
    #[inline]
    pub(crate) fn account(&self, charge: &Charge) -> &Arc<LimitState> {
        &self.accounts[charge.limit as usize]
    }

    /// Puts the settings of new rules into the ledgers that they share with the old.
    #[cfg(feature = "rules")]
    pub(crate) fn take_over(&self, old: &Self) {
        let old: std::collections::HashMap<_, _> =
            old.accounts.iter().map(|old| (&old.tag.name, old)).collect();
        for (account, old) in
            self.accounts.iter().filter_map(|account| Some((account, old.get(&account.tag.name)?)))
        {
            account.ledger.set_bounds(account.bounds);
            let plans = account
                .plans
                .iter()
                .filter_map(|(name, plan)| Some((old.plan(*name)?.get()?, plan.get()?)));
            for (was, is) in
                plans.map(|(was, is)| (*was, *is)).chain([(old.terms(), account.terms())])
            {
                if !is.is_zero() && was.rate != is.rate {
                    account.ledger.change_rate(&was.rate, &is.rate, self.clock.now());
                }
            }
        }
    }

    #[inline]
    pub(crate) fn key_writer(&self) -> KeyWriter {
        KeyWriter::for_store(self.remote.is_some())
    }

    /// Decides on the charges that are not paid yet, except those of shadow limits.
    pub(crate) fn decide(&self, charges: &mut [Charge], patience: MaxWait, now: u64) -> Step {
        if let Some(remote) = &self.remote {
            return remote.decide(charges, patience, now);
        }
        let mut tally = Tally::default();
        self.ask(charges, patience, now, &mut tally);
        if let Some((retry_at, limit, reason)) = tally.standing_refusal() {
            return Step::Refused(rejection(&self.accounts[limit as usize], reason, retry_at, now));
        }
        let Some(((_, turn, limit), id)) = tally.line.zip(tally.place) else {
            return Step::Admitted;
        };
        let index = charges.partition_point(|charge| charge.limit < limit);
        let account = self.account(&charges[index]);
        let deadline = now.saturating_add(patience.under(account.ledger.terms(&charges[index])));
        Step::Queued(Some(QueuePosition { index, id, turn, deadline }))
    }

    /// Asks the first charge's limit and, while that key is locked, the rest.
    fn ask(&self, charges: &mut [Charge], patience: MaxWait, now: u64, tally: &mut Tally) {
        let is_open = |charge: &Charge| !charge.paid && !self.account(charge).shadow;
        let first = charges.iter().position(is_open).unwrap_or(charges.len());
        let Some((charge, rest)) = charges[first..].split_first_mut() else { return };
        let (account, limit) = (self.account(charge), charge.limit);
        let place = account.ledger.attempt(charge, patience, now, |verdict| {
            tally.add(limit, account.tag.keyed, verdict);
            self.ask(rest, patience, now, tally);
            tally.action(limit, account.tag.keyed)
        });
        tally.place = tally.place.or(place);
    }

    /// Lets each shadow limit decide alone on a request that the others have admitted.
    pub(crate) fn shadow(
        &self,
        charges: &mut [Charge],
        now: u64,
        mut report: impl FnMut(Rejection),
    ) {
        for charge in charges.iter_mut().filter(|charge| !charge.paid) {
            let account = self.account(charge);
            let mut verdict = charge.verdict;
            if self.remote.is_none() {
                account.ledger.attempt(charge, MaxWait::OF_QUOTA, now, |given| {
                    verdict = given;
                    // Charging a waiter ahead of time stands in for the line it would have joined.
                    if let Verdict::Refuses { .. } = given {
                        Action::Refuse
                    } else {
                        Action::Charge
                    }
                });
            }
            if let Verdict::Refuses { reason, retry_at } = verdict {
                let mut rejection = rejection(account, reason, retry_at, now);
                rejection.origin = Origin::Shadow;
                report(rejection);
            }
        }
    }

    /// Gives back `amount` of a charge, if it was paid.
    pub(crate) fn refund(&self, charge: &Charge, amount: u64) {
        match &self.remote {
            _ if !charge.paid || amount == 0 => {}
            Some(remote) => remote.refund(charge, amount),
            None => self.account(charge).ledger.refund(charge, amount, self.clock.now()),
        }
    }

    pub(crate) fn refund_all(&self, charges: &[Charge]) {
        charges.iter().for_each(|charge| self.refund(charge, charge.cost));
    }

    /// Adds `amount` to a charge, if it was paid.
    pub(crate) fn surcharge(&self, charge: &Charge, amount: u64) {
        match &self.remote {
            _ if !charge.paid || amount == 0 => {}
            Some(remote) => remote.surcharge(charge, amount),
            None => self.account(charge).ledger.surcharge(charge, amount, self.clock.now()),
        }
    }

    /// An admission, in terms of the limit that has least left.
    pub(crate) fn decision(&self, charges: &[Charge], now: u64, waited: u64) -> Decision {
        let enforced = charges.iter().filter(|charge| !self.account(charge).shadow);
        let tightest = enforced.min_by_key(|charge| charge.standing.remaining);
        let decision = tightest.map(|charge| Decision::at(charge.standing, now));
        Decision { waited, ..decision.unwrap_or(Decision::UNLIMITED) }
    }
}

pub(super) fn rejection(
    account: &LimitState,
    reason: Reason,
    retry_at: u64,
    now: u64,
) -> Rejection {
    Rejection::new(&account.tag, reason, retry_after(retry_at, now))
}

#[inline]
pub(super) fn retry_after(retry_at: u64, now: u64) -> Option<u64> {
    (retry_at != NEVER).then(|| retry_at.saturating_sub(now))
}

impl Decision {
    #[inline]
    pub(super) fn at(standing: QuotaStatus, now: u64) -> Self {
        let reset_after = standing.fresh_at.saturating_sub(now);
        Self { remaining: standing.remaining, reset_after, ..Self::UNLIMITED }
    }

    #[inline]
    pub(super) fn refused(self, retry_at: u64, now: u64) -> Self {
        Self { allowed: false, retry_after: retry_after(retry_at, now), ..self }
    }
}
