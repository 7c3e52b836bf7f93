//! Looking into a running limit, and changing it.

use std::sync::Arc;

use super::algorithm::counter::QuotaStatus;
use super::charge::QuotaRef;
use super::decision::Decision;
use super::set::LimitSet;
use super::state::{Current, LimitState};
use crate::error::ConfigError;
use crate::key::value::{KeyValue, fingerprint};
use crate::monitor::snapshot::{LimitSnapshot, Snapshot};
use crate::quota::Quota;
use crate::rejection::Rejection;

/// Changes one limit's quotas while it runs, and reads or sets what a key has used.
///
/// Give a key as the value that the limit's [`Key`](crate::Key) finds: the text of a header,
/// an `IpAddr`, a tuple for a combined key, or `&()` for a limit without a key. The methods on
/// keys fail only if a shared store cannot be reached.
#[derive(Clone, Debug)]
pub struct LimitHandle {
    stack: Arc<LimitSet>,
    index: usize,
}

impl LimitHandle {
    pub(crate) fn new(stack: &Arc<LimitSet>, index: usize) -> Self {
        Self { stack: stack.clone(), index }
    }

    pub(crate) fn find(stack: &Arc<LimitSet>, name: &str) -> Option<Self> {
        let index = stack.accounts.iter().position(|account| &*account.tag.name == name)?;
        Some(Self::new(stack, index))
    }

    fn account(&self) -> &LimitState {
        &self.stack.accounts[self.index]
    }

    /// Replaces the quota, or with plans the `otherwise` quota. Keys keep what they have spent,
    /// and wait no longer than the new quota implies.
    pub fn set_quota(&self, quota: Quota) -> Result<(), ConfigError> {
        self.replace(&self.account().quota, quota)
    }

    /// Replaces the quota of a named plan.
    pub fn set_plan_quota(
        &self,
        plan: &(impl KeyValue + ?Sized),
        quota: Quota,
    ) -> Result<(), ConfigError> {
        let unknown = || ConfigError::new("no plan has that name; add it with Plans::plan");
        let current = self.account().plan(fingerprint(plan));
        self.replace(current.ok_or_else(|| unknown().in_limit(&self.account().tag.name))?, quota)
    }

    fn replace(&self, current: &Current, quota: Quota) -> Result<(), ConfigError> {
        let terms = quota.terms().map_err(|error| error.in_limit(&self.account().tag.name))?;
        self.account().replace(current, terms, self.stack.clock.now());
        Ok(())
    }

    /// What a request of cost 1 would be told, without charging it. With plans, the answer is
    /// under the quota that the key last used.
    pub async fn peek(&self, key: &(impl KeyValue + ?Sized)) -> Result<Decision, Rejection> {
        let (key, under) = (self.key(key), self.under());
        match self.stack.remote.as_ref().filter(|_| !under.is_unlimited()) {
            Some(remote) => {
                Ok(peeked(remote.peek(self.index, key, under).await?, self.stack.clock.now()))
            }
            None => Ok(self.peek_in_memory(key)),
        }
    }

    /// Gives a key its whole quota again, and lifts its ban.
    pub async fn reset(&self, key: &(impl KeyValue + ?Sized)) -> Result<(), Rejection> {
        self.set_used(key, 0).await
    }

    /// Starts a key over as if it had just spent `used`, say from a billing database.
    pub async fn set_used(
        &self,
        key: &(impl KeyValue + ?Sized),
        used: u64,
    ) -> Result<(), Rejection> {
        let key = self.key(key);
        match &self.stack.remote {
            Some(remote) => remote.restart(self.index, key, self.under(), used).await?,
            None => self.restart_in_memory(key, used),
        }
        Ok(())
    }

    /// How many keys are held in this process's memory.
    pub fn keys_held(&self) -> usize {
        self.in_memory().ledger.keys()
    }

    /// How many keys were dropped before their time because the limit was at its cap.
    pub fn keys_evicted(&self) -> u64 {
        self.in_memory().ledger.evictions()
    }

    /// How many requests wait for a turn.
    pub fn waiting(&self) -> usize {
        let booked = self.stack.remote.as_ref().map_or(0, |remote| remote.waiting(self.index));
        booked + self.in_memory().ledger.waiting()
    }

    pub(crate) fn snapshot(&self) -> LimitSnapshot {
        let terms = self.account().terms();
        LimitSnapshot {
            waiting: self.waiting() as u64,
            limit: (!terms.unlimited).then(|| terms.count()),
            keys_held: self.keys_held() as u64,
            keys_evicted: self.keys_evicted(),
            ..self.account().tag.snapshot()
        }
    }

    fn in_memory(&self) -> &LimitState {
        self.stack.remote.as_ref().map_or(self.account(), |remote| remote.in_memory(self.index))
    }

    fn key(&self, key: &(impl KeyValue + ?Sized)) -> u64 {
        if self.account().tag.keyed { self.stack.key_writer().hash(key) } else { 0 }
    }

    fn under(&self) -> QuotaRef {
        QuotaRef { terms: self.account().terms(), unless_known: self.account().varies }
    }

    pub(super) fn peek_in_memory(&self, key: u64) -> Decision {
        let (under, now) = (self.under(), self.stack.clock.now());
        if under.is_unlimited() {
            return Decision::UNLIMITED;
        }
        peeked(self.account().ledger.peek(key, &under, now), now)
    }

    pub(super) fn restart_in_memory(&self, key: u64, used: u64) {
        self.account().ledger.restart(key, &self.under(), used, self.stack.clock.now());
    }
}

fn peeked((standing, fits_at): (QuotaStatus, u64), now: u64) -> Decision {
    let decision = Decision::at(standing, now);
    if standing.remaining > 0 { decision } else { decision.refused(fits_at, now) }
}

impl LimitSet {
    pub(crate) fn describe(self: &Arc<Self>, snapshot: &mut Snapshot) {
        snapshot
            .limits
            .extend((0..self.accounts.len()).map(|index| LimitHandle::new(self, index).snapshot()));
        snapshot.store = self.remote.as_ref().map(|remote| remote.store());
    }
}
