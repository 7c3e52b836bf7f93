//! The one builder, and the settings that every layer has.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};

use super::common::{Common, Options, When};
use crate::clock::{Clock, nanos};
use crate::concurrency::adaptive::controller::Signal;
use crate::error::{ConfigError, require};
use crate::http::grpc;
use crate::key::client_ip::{ClientIp, Ranges};
use crate::key::key::Key;
use crate::limit_info::LimitInfo;
use crate::monitor::alert::Alert;
use crate::monitor::monitor::{Monitor, Watchers};
use crate::outcome::Outcome;
use crate::priority::Priority;
use crate::rate::charge::Site;
use crate::rejection::Rejection;

/// Something that a [`Builder`] builds.
pub trait Buildable: Sized {
    type Request: 'static;
    type Settings;

    fn build(
        common: Common<Self::Request>,
        site: Site,
        settings: Self::Settings,
    ) -> Result<Self, ConfigError>;
}

/// Sets up the layer `L`. A setting that cannot work is reported by [`build`](Self::build).
#[must_use]
pub struct Builder<L: Buildable> {
    pub(crate) options: Options<L::Request>,
    watchers: Watchers,
    site: Site,
    pub(crate) settings: L::Settings,
    error: Option<ConfigError>,
}

impl<L: Buildable> fmt::Debug for Builder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<L: Buildable> Builder<L> {
    pub(crate) fn new(settings: L::Settings) -> Self {
        Self {
            options: Options::default(),
            watchers: Watchers::default(),
            site: Site::default(),
            settings,
            error: None,
        }
    }

    #[cfg(feature = "rules")]
    pub(crate) fn site(self, site: Site) -> Self {
        Self { site, ..self }
    }

    pub(crate) fn checked(mut self, check: Result<(), ConfigError>) -> Self {
        self.error = self.error.or(check.err());
        self
    }

    /// Makes it, or names the first setting that cannot work.
    pub fn build(self) -> Result<L, ConfigError> {
        self.error.map_or(Ok(()), Err)?;
        let monitor = Monitor::new(&self.site.clock, self.watchers)?;
        L::build(Common { options: self.options, monitor }, self.site, self.settings)
    }

    /// Lets the requests for which this, or any other `exempt`, is true pass uncounted.
    pub fn exempt(mut self, exempt: impl Fn(&L::Request) -> bool + Send + Sync + 'static) -> Self {
        self.options.exempt.push(Arc::new(exempt));
        self
    }

    /// Says how important each request is; [`Priority::Normal`] by default.
    pub fn priority(
        mut self,
        priority: impl Fn(&L::Request) -> Priority + Send + Sync + 'static,
    ) -> Self {
        self.options.priority = Some(Arc::new(priority));
        self
    }

    /// Adds a random wait of up to `most` to each `Retry-After`, so that a crowd that was refused
    /// together does not come back together.
    pub fn retry_jitter(mut self, most: Duration) -> Self {
        self.options.jitter = nanos(most);
        self
    }

    /// Calls `observer` for each refusal, and for each that a shadow limit would have made.
    pub fn on_refusal(
        mut self,
        observer: impl Fn(&Rejection, &L::Request) + Send + Sync + 'static,
    ) -> Self {
        self.options.observer = Some(Arc::new(observer));
        self
    }

    /// Says what each outcome means for load, in place of [`Outcome::signal`]. Adaptive limits and
    /// circuit breakers go by it.
    pub fn classify(
        mut self,
        classify: impl Fn(Outcome) -> Signal + Send + Sync + 'static,
    ) -> Self {
        self.options.classifier = Some(Arc::new(classify));
        self
    }

    /// Has `alert` watch the share of requests that this layer refuses.
    pub fn alert(mut self, alert: &Alert) -> Self {
        self.watchers.alert = Some(alert.clone());
        self
    }

    /// Refuses requests of `priority` and below while `alert` fires.
    pub fn shed_while(mut self, alert: &Alert, priority: Priority) -> Self {
        self.options.shed = Some((alert.clone(), priority, LimitInfo::new("alert", false)));
        self
    }

    /// Lists the `count` values of `key` that are refused most, in the layer's snapshots. Unlike
    /// a limit, this keeps their text, up to 128 bytes of each part.
    pub fn track_refused_keys(mut self, key: impl Into<Key<L::Request>>, count: usize) -> Self {
        let key = key.into();
        let check = key.check().and(require(
            (1..=100).contains(&count),
            "track_refused_keys lists from 1 to 100 keys",
        ));
        (self.options.tracked_key, self.watchers.top_keys) = (Some(key), Some(count));
        self.checked(check)
    }

    /// Publishes the layer's snapshots to the `metrics` recorder, twice a second from the first
    /// request on, with `layer` as a label.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, layer: &str) -> Self {
        self.watchers.metrics = Some(layer.into());
        self.checked(
            crate::error::check_name(layer)
                .map_err(|error| ConfigError::new(format!("metrics({layer:?}): {error}"))),
        )
    }

    /// Takes the time from `clock`.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.site.clock = clock.into();
        self
    }

    /// Shares the limits with every process that has this store's namespace.
    #[cfg(feature = "redis")]
    pub fn store(mut self, store: crate::RedisStore) -> Self {
        self.site.store = Some(store);
        self
    }
}

impl<L: Buildable<Request = Parts>> Builder<L> {
    /// Exempts the clients whose address is in one of `ranges`.
    ///
    /// A request whose client may be hidden behind a proxy, as it has forwarding headers that
    /// `client` does not read, is not exempt.
    pub fn exempt_addresses(
        self,
        client: ClientIp,
        ranges: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        match client.error.clone().map_or_else(|| Ranges::parse(ranges), Err) {
            Ok(ranges) => self.exempt(move |request| {
                client.certainly_of(request).is_some_and(|address| ranges.contains(address))
            }),
            Err(error) => self.checked(Err(error)),
        }
    }

    /// Passes a request that is over a limit on, with a [`Degraded`](crate::Degraded) extension,
    /// so that the handler can do less for it.
    pub fn degrade(mut self) -> Self {
        self.options.degrade = When::Always;
        self
    }

    /// As [`degrade`](Self::degrade) while `alert` fires, and refuses otherwise.
    pub fn degrade_while(mut self, alert: &Alert) -> Self {
        self.options.degrade = When::Firing(alert.clone());
        self
    }

    /// The status for a request that is over a limit; 429 by default.
    pub fn status(mut self, status: StatusCode) -> Self {
        self.options.answers.status = Some(status);
        let message = "status must be 400 or above; for another answer, use respond_with";
        self.checked(require(status.as_u16() >= 400, message))
    }

    /// The code for a gRPC call that is over a limit; 8, `RESOURCE_EXHAUSTED`, by default.
    pub fn grpc_code(mut self, code: impl Into<i32>) -> Self {
        let code =
            u8::try_from(code.into()).ok().filter(|code| (1..=grpc::LAST_CODE).contains(code));
        self.options.answers.grpc_code = code;
        self.checked(require(
            code.is_some(),
            "grpc_code must be from 1 to 16, such as 14 for UNAVAILABLE",
        ))
    }

    /// Replaces the response to an HTTP request that is over a limit.
    ///
    /// `Retry-After` and the quota headers are added unless the response has them. gRPC calls
    /// keep their own answer, and so do a 400 and a 500.
    pub fn respond_with<B: Into<Bytes>>(
        mut self,
        respond: impl Fn(&Rejection, &Parts) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let hook = move |rejection: &Rejection, head: &Parts| respond(rejection, head).map(B::into);
        self.options.answers.hook = Some(Arc::new(hook));
        self
    }
}
