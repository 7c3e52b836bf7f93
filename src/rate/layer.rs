//! The rate limit layer and its settings.

use std::sync::Arc;

use http::request::Parts;

use super::charge::Site;
use super::handle::LimitHandle;
use super::limit::Limit;
use super::policy::{Lineage, RatePolicy};
use super::short_way::ShortWay;
use crate::error::{ConfigError, or_panic, require};
use crate::gate::blocking::{BlockingLayer, NEEDS_THE_REQUEST};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::gate::layer::gate_layer;
use crate::gate::service::Gated;
use crate::http::quota_headers::QuotaHeaders;
use crate::key::key::Key;
use crate::quota::Quota;

/// The service that a [`RateLimitLayer`] makes.
pub type RateLimit<S, R = Parts> = Gated<S, RateLimitLayer<R>>;

/// Limits how often requests pass.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::*;
/// # fn main() -> Result<(), ConfigError> {
/// let whole_service = RateLimitLayer::new(Quota::per_second(100));
/// let each_address = RateLimitLayer::keyed(Key::peer_ip(), Quota::per_minute(60).burst(10));
/// let both = RateLimitLayer::builder()
///     .limit(Limit::new("total", Quota::per_second(100)))
///     .limit(Limit::new("ip", Quota::per_minute(60)).by(Key::peer_ip()))
///     .build()?;
/// # Ok(()) }
/// ```
///
/// A layer's clones, and all the services that they make, share one budget.
pub struct RateLimitLayer<R = Parts>(pub(super) Arc<RateGate<R>>);

pub(super) struct RateGate<R> {
    pub(super) policy: RatePolicy<R>,
    pub(super) common: Common<R>,
    pub(super) headers: QuotaHeaders,
    pub(super) exposes_decision: bool,
    /// Whether an admission needs nothing but its charges.
    pub(super) is_plain: bool,
    pub(super) short_way: Option<ShortWay<R>>,
}

/// What a [`Builder`] of rate limits collects.
pub struct RateSettings<R> {
    pub(super) limits: Vec<Limit<R>>,
    pub(crate) lineage: Lineage<R>,
    pub(super) headers: QuotaHeaders,
    pub(super) exposes_decision: bool,
}

impl<R> Default for RateSettings<R> {
    fn default() -> Self {
        Self {
            limits: Vec::new(),
            lineage: Lineage { selector: None, predecessor: None },
            headers: QuotaHeaders::default(),
            exposes_decision: false,
        }
    }
}

impl RateLimitLayer {
    /// One budget for all requests.
    ///
    /// # Panics
    /// If the quota cannot work. [`builder`](Self::builder) returns the error instead.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        or_panic(Self::builder().limit(Limit::new("default", quota)).build())
    }

    /// For several limits, and every other setting.
    pub fn builder() -> Builder<Self> {
        Self::builder_for()
    }

    /// For a service whose requests are `R` and not HTTP. It refuses with a
    /// [`BoxError`](crate::BoxError) that downcasts to [`Rejection`](crate::Rejection).
    pub fn builder_for<R: 'static>() -> Builder<RateLimitLayer<R>> {
        Builder::new(RateSettings::default())
    }
}

impl<R: 'static> RateLimitLayer<R> {
    /// A budget for each value of `key`.
    ///
    /// # Panics
    /// If the key or the quota cannot work.
    #[track_caller]
    pub fn keyed(key: impl Into<Key<R>>, quota: Quota) -> Self {
        or_panic(RateLimitLayer::builder_for().limit(Limit::new("default", quota).by(key)).build())
    }

    /// A handle to the limit with this name. The one-line constructors name theirs `"default"`.
    pub fn handle(&self, limit: &str) -> Option<LimitHandle> {
        LimitHandle::find(&self.0.policy.stack, limit)
    }

    /// Blocks callers in `poll_ready` instead of refusing them, as `tower::limit` does.
    ///
    /// It fails if a limit needs to see the request, which `poll_ready` cannot.
    pub fn blocking(self) -> Result<BlockingLayer<Self>, ConfigError> {
        let RateGate { policy, common, is_plain, .. } = &*self.0;
        let is_blind = *is_plain && common.is_blind() && policy.blind_charges().is_some();
        require(is_blind, NEEDS_THE_REQUEST).map(|()| BlockingLayer(self))
    }
}

impl<R: 'static, L: Buildable<Request = R, Settings = RateSettings<R>>> Builder<L> {
    /// Adds a limit. A request is charged to all the limits that apply to it, or to none.
    pub fn limit(mut self, limit: Limit<R>) -> Self {
        self.settings.limits.push(limit);
        self
    }
}

impl Builder<RateLimitLayer> {
    /// Which quota headers to send.
    pub fn headers(mut self, headers: QuotaHeaders) -> Self {
        self.settings.headers = headers;
        self
    }

    /// Puts a [`Decision`](crate::Decision) in each request's extensions, for the handler.
    pub fn expose_decision(mut self) -> Self {
        self.settings.exposes_decision = true;
        self
    }
}

impl<R: 'static> Buildable for RateLimitLayer<R> {
    type Request = R;
    type Settings = RateSettings<R>;

    fn build(
        common: Common<R>,
        site: Site,
        settings: RateSettings<R>,
    ) -> Result<Self, ConfigError> {
        let RateSettings { limits, lineage, headers, exposes_decision } = settings;
        let policy =
            RatePolicy::new(limits, lineage, site, common.options.classifier.clone(), false)?;
        let stack = policy.stack.clone();
        common.describe_with(move |snapshot| stack.describe(snapshot));
        let is_plain =
            !(policy.has_shadows || policy.is_metered || policy.adapts || exposes_decision);
        let short_way = is_plain.then(|| ShortWay::new(&policy, headers)).flatten();
        Ok(Self(Arc::new(RateGate {
            policy,
            common,
            headers,
            exposes_decision,
            is_plain,
            short_way,
        })))
    }
}

gate_layer!(RateLimitLayer);

opaque_debug!(RateSettings<R>);
