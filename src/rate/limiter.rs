//! A rate limit without tower.

use std::sync::Arc;

use smallvec::smallvec;

use super::charge::{Action, Charge, MaxWait, Verdict};
use super::decision::Decision;
use super::handle::LimitHandle;
use super::memory::store::Bounds;
use super::set::LimitSet;
use super::state::LimitState;
use crate::clock::{Clock, SECOND};
use crate::error::{ConfigError, or_panic};
use crate::key::value::{KeyValue, fingerprint};
use crate::limit_info::LimitInfo;
use crate::quota::Quota;
use crate::rejection::Rejection;

/// A keyed rate limit in memory, for whatever is not a tower request: a WebSocket message, a job.
///
/// It needs no runtime, except to [`wait`](Self::wait). Clones share their budget.
///
/// ```
/// # use tower_weir::*;
/// let limiter = RateLimiter::new(Quota::per_minute(2));
/// assert_eq!(limiter.check("ada").remaining(), 1);
/// assert!(limiter.check("ada").is_allowed());
/// assert!(limiter.check("ada").retry_after().is_some());
/// assert!(limiter.check("grace").is_allowed());
/// ```
#[derive(Clone, Debug)]
pub struct RateLimiter {
    stack: Arc<LimitSet>,
    account: Arc<LimitState>,
}

/// Sets up a [`RateLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimiterBuilder {
    quota: Quota,
    clock: Clock,
    bounds: Bounds,
}

impl RateLimiterBuilder {
    /// Takes the time from `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// The most keys to hold; 2,000,000 by default.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { bounds: Bounds { max_keys, ..self.bounds }, ..self }
    }

    /// Makes the limiter, or names the setting that cannot work.
    pub fn build(self) -> Result<RateLimiter, ConfigError> {
        let account = Arc::new(LimitState::new(
            LimitInfo::new("default", true),
            self.quota.terms()?,
            self.bounds,
        )?);
        let stack =
            LimitSet { accounts: [account.clone()].into(), clock: self.clock, remote: None };
        Ok(RateLimiter { stack: stack.into(), account })
    }
}

impl RateLimiter {
    /// A limiter that gives each key `quota`.
    ///
    /// # Panics
    /// If the quota cannot work. [`builder`](Self::builder) returns the error instead.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        or_panic(Self::builder(quota).build())
    }

    /// For another clock or key cap.
    pub fn builder(quota: Quota) -> RateLimiterBuilder {
        RateLimiterBuilder { quota, clock: Clock::default(), bounds: Bounds::default() }
    }

    /// Charges 1 if it fits now.
    #[inline(always)]
    pub fn check(&self, key: &(impl KeyValue + ?Sized)) -> Decision {
        self.check_n(key, 1)
    }

    /// Charges `cost` if all of it fits now.
    #[inline(always)]
    pub fn check_n(&self, key: &(impl KeyValue + ?Sized), cost: u64) -> Decision {
        // In this order the hash is worked out while the clock is read.
        let (key, now) = (fingerprint(key), self.stack.clock.now());
        if self.account.quota.is_home()
            && let Some(standing) = self.account.ledger.try_charge(key, cost, now)
        {
            return Decision::at(standing, now);
        }
        self.check_in_full(key, cost, now)
    }

    fn check_in_full(&self, key: u64, cost: u64, now: u64) -> Decision {
        let Some(mut charge) = self.charge(key, cost) else { return Decision::UNLIMITED };
        let mut refused = None;
        self.account.ledger.attempt(&mut charge, MaxWait::Exactly(0), now, |verdict| {
            let Verdict::Refuses { retry_at, .. } = verdict else { return Action::Charge };
            refused = Some(retry_at);
            Action::Refuse
        });
        let decision = Decision::at(charge.standing, now);
        refused.map_or(decision, |retry_at| decision.refused(retry_at, now))
    }

    fn charge(&self, key: u64, cost: u64) -> Option<Charge> {
        let charge = Charge::new(key, cost, self.account.quota.get());
        (!self.account.ledger.terms(&charge).unlimited).then_some(charge)
    }

    /// What [`check`](Self::check) would say, with what remains before it. Charges nothing.
    pub fn peek(&self, key: &(impl KeyValue + ?Sized)) -> Decision {
        self.handle().peek_in_memory(fingerprint(key))
    }

    /// Gives a key its whole quota again.
    pub fn reset(&self, key: &(impl KeyValue + ?Sized)) {
        self.handle().restart_in_memory(fingerprint(key), 0);
    }

    /// Waits for the key's turn, first in, first out, and charges 1.
    ///
    /// It refuses at once if the wait would pass the quota's [`max_wait`](Quota::max_wait), or
    /// if it has none, a minute or the quota's period, whichever is longer. Dropping the future
    /// gives the place back.
    pub async fn wait(&self, key: &(impl KeyValue + ?Sized)) -> Result<Decision, Rejection> {
        self.wait_n(key, 1).await
    }

    /// As [`wait`](Self::wait), for any cost.
    pub async fn wait_n(
        &self,
        key: &(impl KeyValue + ?Sized),
        cost: u64,
    ) -> Result<Decision, Rejection> {
        let Some(charge) = self.charge(fingerprint(key), cost) else {
            return Ok(Decision::UNLIMITED);
        };
        let terms = self.account.ledger.terms(&charge);
        let patience = MaxWait::Exactly(match terms.max_wait {
            0 => terms.rate.period.max(60 * SECOND),
            max_wait => max_wait,
        });
        self.stack.acquire(&mut smallvec![charge], patience).await
    }

    /// For changing the quota while running, and for counts of keys.
    pub fn handle(&self) -> LimitHandle {
        LimitHandle::new(&self.stack, 0)
    }
}
