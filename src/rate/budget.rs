//! Rate limits that a handler asks for itself.

use std::sync::Arc;

use super::charge::{MaxWait, Site};
use super::handle::LimitHandle;
use super::layer::RateSettings;
use super::limit::Limit;
use super::policy::{Given, RatePolicy};
use super::set::Charges;
use super::settlement::Reservation;
use crate::error::{ConfigError, or_panic};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::key::value::KeyValue;
use crate::quota::Quota;
use crate::rejection::{Origin, Rejection};

/// Rate limits for a key that only the handler knows, such as a user name in the body.
///
/// It takes the same [`Limit`]s as a layer. One without a [`Key`](crate::Key) counts by the key
/// given to [`reserve`](Self::reserve). Plans, predicates and priorities read a context `R` that
/// is given to [`reserve_for`](Self::reserve_for). Clones share the budget.
///
/// ```
/// # use tower_weir::*;
/// # async fn login(name: &str, password_ok: bool) -> Result<(), Rejection> {
/// # let logins = Budget::new(Quota::per_minute(5));
/// let attempt = logins.reserve(name, 1).await?;
/// if password_ok {
///     attempt.refund();
/// }
/// # Ok(()) }
/// ```
pub struct Budget<R = ()>(Arc<(RatePolicy<R>, Common<R>)>);

impl Budget {
    /// Gives each key `quota`.
    ///
    /// # Panics
    /// If the quota cannot work. [`builder`](Self::builder) returns the error instead.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        or_panic(Self::builder().limit(Limit::new("default", quota)).build())
    }

    /// For several limits, bans and other settings.
    pub fn builder() -> Builder<Self> {
        Self::builder_for()
    }

    /// For limits that read a context of type `R`.
    pub fn builder_for<R: 'static>() -> Builder<Budget<R>> {
        Builder::new(RateSettings::default())
    }

    /// Charges `cost` to `key` under all limits or none, after waiting if a quota says so.
    pub async fn reserve(
        &self,
        key: &(impl KeyValue + ?Sized),
        cost: u64,
    ) -> Result<Reservation, Rejection> {
        self.reserve_for(&(), key, cost).await
    }
}

impl<R: 'static> Budget<R> {
    /// As [`reserve`](Budget::reserve), with the context that the limits read.
    pub async fn reserve_for(
        &self,
        context: &R,
        key: &(impl KeyValue + ?Sized),
        cost: u64,
    ) -> Result<Reservation, Rejection> {
        let (policy, common) = &*self.0;
        let given = Given {
            key: policy.stack.key_writer().hash(key),
            cost,
            priority: common.priority(context),
        };
        let mut charges = Charges::new();
        let reserved = async {
            common.shed(context).map_or(Ok(()), |refusal| Err(refusal.rejection))?;
            if !common.is_exempt(context) {
                policy.charges(context, given, &mut charges)?;
            }
            policy.stack.acquire(&mut charges, MaxWait::OF_QUOTA).await
        };
        let decision = reserved.await.map_err(|mut rejection| {
            common.refused(&mut rejection, Origin::Caller, context);
            rejection
        })?;
        common.admitted();
        if policy.has_shadows {
            let report = |rejection| common.refused_in_shadow(rejection, context);
            policy.stack.shadow(&mut charges, policy.stack.clock.now(), report);
        }
        Ok(Reservation { stack: policy.stack.clone(), charges, decision })
    }

    /// What it has done so far, and where it stands.
    pub fn snapshot(&self) -> crate::Snapshot {
        self.0.1.monitor.snapshot()
    }

    /// A handle to the limit with this name. [`Budget::new`] names its limit `"default"`.
    pub fn handle(&self, limit: &str) -> Option<LimitHandle> {
        LimitHandle::find(&self.0.0.stack, limit)
    }
}

impl<R: 'static> Buildable for Budget<R> {
    type Request = R;
    type Settings = RateSettings<R>;

    fn build(
        common: Common<R>,
        site: Site,
        settings: RateSettings<R>,
    ) -> Result<Self, ConfigError> {
        let policy = RatePolicy::new(
            settings.limits,
            settings.lineage,
            site,
            common.options.classifier.clone(),
            true,
        )?;
        let stack = policy.stack.clone();
        common.describe_with(move |snapshot| stack.describe(snapshot));
        crate::error::require(
            !policy.looks_up,
            "a Budget runs no extractors; give the value to reserve as its key",
        )?;
        Ok(Self(Arc::new((policy, common))))
    }
}

impl<R> Clone for Budget<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(Budget<R>);
