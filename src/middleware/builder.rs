//! The one builder, and the settings that every layer has.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};

use super::gate::Common;
use crate::clock::{Clock, nanos};
use crate::decision::Priority;
use crate::error::{ConfigError, require};
use crate::protocol::{ClientIp, Ranges, grpc};
use crate::rejection::Rejection;
use crate::store::Site;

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
    common: Common<L::Request>,
    site: Site,
    pub(super) settings: L::Settings,
    error: Option<ConfigError>,
}

impl<L: Buildable> fmt::Debug for Builder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<L: Buildable> Builder<L> {
    pub(super) fn new(settings: L::Settings) -> Self {
        Self { common: Common::default(), site: Site::default(), settings, error: None }
    }

    pub(super) fn checked(mut self, check: Result<(), ConfigError>) -> Self {
        self.error = self.error.or(check.err());
        self
    }

    /// Makes it, or names the first setting that cannot work.
    pub fn build(self) -> Result<L, ConfigError> {
        self.error.map_or(Ok(()), Err)?;
        L::build(self.common, self.site, self.settings)
    }

    /// Lets the requests for which this, or any other `exempt`, is true pass uncounted.
    pub fn exempt(mut self, exempt: impl Fn(&L::Request) -> bool + Send + Sync + 'static) -> Self {
        self.common.exempt.push(Arc::new(exempt));
        self
    }

    /// Says how important each request is; [`Priority::Normal`] by default.
    pub fn priority(
        mut self,
        priority: impl Fn(&L::Request) -> Priority + Send + Sync + 'static,
    ) -> Self {
        self.common.priority = Some(Arc::new(priority));
        self
    }

    /// Adds a random wait of up to `most` to each `Retry-After`, so that a crowd that was refused
    /// together does not come back together.
    pub fn retry_jitter(mut self, most: Duration) -> Self {
        self.common.jitter = nanos(most);
        self
    }

    /// Calls `observer` for each refusal, and for each that a shadow limit would have made.
    pub fn on_refusal(
        mut self,
        observer: impl Fn(&Rejection, &L::Request) + Send + Sync + 'static,
    ) -> Self {
        self.common.observer = Some(Arc::new(observer));
        self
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

    /// The status for a request that is over a limit; 429 by default.
    pub fn status(mut self, status: StatusCode) -> Self {
        self.common.answers.status = Some(status);
        let message = "status must be 400 or above; for another answer, use respond_with";
        self.checked(require(status.as_u16() >= 400, message))
    }

    /// The code for a gRPC call that is over a limit; 8, `RESOURCE_EXHAUSTED`, by default.
    pub fn grpc_code(mut self, code: impl Into<i32>) -> Self {
        let code =
            u8::try_from(code.into()).ok().filter(|code| (1..=grpc::LAST_CODE).contains(code));
        self.common.answers.grpc_code = code;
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
        self.common.answers.hook = Some(Arc::new(hook));
        self
    }
}
