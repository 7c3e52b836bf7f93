//! Looking into a running limit, and changing it.

use std::sync::Arc;

use super::decision::Decision;
use super::state::LimitState;
use crate::error::ConfigError;
use crate::key::value::KeyValue;
use crate::quota::Quota;
use crate::rejection::Rejection;
use crate::util::key_hash::KeyHash;

/// Changes one limit's quotas while it runs, and reads or sets what a key has used.
///
/// Give a key as the value that the limit's [`Key`](crate::Key) finds: the text of a header,
/// an `IpAddr`, a tuple for a combined key, or `&()` for a limit without a key.
///
/// ```
/// # use tower_weir::*;
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let layer = RateLimitLayer::keyed(Key::header("x-api-key"), Quota::per_day(100));
/// let limit = layer.handle("default").ok_or("no such limit")?;
/// limit.set_used("key-1", 90).await?;
/// limit.set_quota(Quota::per_day(200))?;
/// assert_eq!(limit.peek("key-1").await?.remaining(), 110);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct LimitHandle(pub(super) Arc<LimitState>);

impl LimitHandle {
    /// Replaces the quota, or with plans the `otherwise` quota. Keys keep what they have spent,
    /// and wait no longer than the new quota implies. For an adaptive limit this is its ceiling.
    ///
    /// # Errors
    /// Returns a [`ConfigError`] if the quota cannot work, or is not above an adaptive limit's
    /// floor. The old quota then stays.
    pub fn set_quota(&self, quota: Quota) -> Result<(), ConfigError> {
        self.0.steer(|settings| {
            settings.quotas.otherwise = quota;
            Ok(())
        })
    }

    /// Replaces the quota of a named plan.
    ///
    /// # Errors
    /// Returns a [`ConfigError`] if there is no such plan, or the quota cannot work.
    pub fn set_plan_quota(
        &self,
        plan: &(impl KeyValue + ?Sized),
        quota: Quota,
    ) -> Result<(), ConfigError> {
        self.0.steer(|settings| settings.quotas.named_mut(plan).map(|old| *old = quota))
    }

    /// Says what a request of cost 1 would be told, without charging it. With plans, the answer is
    /// under the quota that the key last used.
    ///
    /// # Errors
    /// Returns a [`Rejection`] if a shared store cannot be reached.
    pub async fn peek(&self, key: &(impl KeyValue + ?Sized)) -> Result<Decision, Rejection> {
        let (under, clock) = (self.0.quota_ref(), self.0.clock());
        if under.quota.is_unlimited && !under.known_keys_keep_theirs {
            return Ok(Decision::UNLIMITED);
        }
        Ok(Decision::peeked(self.0.backend.peek(self.hash(key), under, clock).await?, clock.now()))
    }

    /// Gives a key its whole quota again, and lifts its ban.
    ///
    /// # Errors
    /// Returns a [`Rejection`] if a shared store cannot be reached.
    pub async fn reset(&self, key: &(impl KeyValue + ?Sized)) -> Result<(), Rejection> {
        self.set_used(key, 0).await
    }

    /// Starts a key over as if it had just spent `used`, as when loading from a billing database.
    ///
    /// # Errors
    /// Returns a [`Rejection`] if a shared store cannot be reached.
    pub async fn set_used(
        &self,
        key: &(impl KeyValue + ?Sized),
        used: u64,
    ) -> Result<(), Rejection> {
        self.0.backend.restart(self.hash(key), self.0.quota_ref(), used, self.0.clock()).await
    }

    /// How many keys are held in this process's memory.
    pub fn keys_held(&self) -> usize {
        self.0.backend.in_memory().keys_held()
    }

    /// How many keys were dropped before their time because the limit was at its cap.
    pub fn keys_evicted(&self) -> u64 {
        self.0.backend.in_memory().keys_evicted()
    }

    /// How many requests wait for a turn.
    pub fn waiting(&self) -> usize {
        self.0.backend.waiting()
    }

    fn hash(&self, key: &(impl KeyValue + ?Sized)) -> KeyHash {
        if self.0.info.is_keyed { self.0.store.hashing().hash(key) } else { KeyHash::NONE }
    }
}
