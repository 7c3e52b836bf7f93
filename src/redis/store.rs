//! State in Redis: operations go out in batches, to one script.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::TlsCertificates;

use super::connection::{Target, parse_url};
use super::link::Link;
use crate::error::{ConfigError, check_name, require};
use crate::monitor::store::StoreSnapshot;

/// Shares limits between processes through Redis. Give it to a builder's `store`.
///
/// ```
/// # use tower_weir::*;
/// # fn main() -> Result<(), ConfigError> {
/// let store = RedisStore::new("redis://127.0.0.1:6379", "shop")?;
/// let layer = RateLimitLayer::builder()
///     .limit(Limit::new("ip", Quota::per_minute(60)).by(Key::peer_ip()))
///     .store(store)
///     .build()?;
/// # Ok(()) }
/// ```
///
/// It connects on first use, so it can be made outside a runtime and while Redis is down. Make
/// one for each process and clone it: each one made counts as a node.
#[derive(Clone)]
pub struct RedisStore(pub(crate) Arc<Link>);

#[derive(Clone)]
pub(crate) struct LinkSettings {
    pub(super) target: Target,
    pub(super) roots: Option<TlsCertificates>,
    pub(crate) namespace: String,
    pub(super) timeout: Duration,
    /// Rules see to it that their names differ, and a reload must find its limits again.
    pub(crate) is_for_rules: bool,
    /// `None` for exact decisions.
    pub(crate) tolerance: Option<f64>,
}

impl LinkSettings {
    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.target, Target::Cluster(_))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        require(
            (Duration::from_millis(1)..=Duration::from_secs(5)).contains(&self.timeout),
            "the Redis timeout must be from 1 ms to 5 s",
        )?;
        require(
            self.tolerance.is_none_or(|share| (0.0..=0.5).contains(&share)),
            "tolerance must be from 0 to 0.5, such as 0.01 for 1%",
        )
    }
}

pub(super) fn parse_urls(
    urls: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<redis::ConnectionInfo>, ConfigError> {
    let parsed: Vec<_> =
        urls.into_iter().map(|url| parse_url(url.as_ref())).collect::<Result<_, _>>()?;
    require(!parsed.is_empty(), "give at least one Redis URL").map(|()| parsed)
}

impl RedisStore {
    /// One server, such as `redis://user:password@host:6379/0`, or `rediss://…` for TLS.
    ///
    /// Limits with the same name in the same `namespace` are shared.
    pub fn new(url: impl AsRef<str>, namespace: &str) -> Result<Self, ConfigError> {
        Self::at(Target::Server(parse_url(url.as_ref())?), namespace)
    }

    /// A cluster, from the URLs of some of its nodes.
    pub fn cluster(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        namespace: &str,
    ) -> Result<Self, ConfigError> {
        Self::at(Target::Cluster(parse_urls(urls)?), namespace)
    }

    /// The primary that these sentinels watch. `primary` is its URL with the sentinels' name for
    /// it as the host, such as `redis://:password@mymaster`.
    pub fn sentinel(
        sentinels: impl IntoIterator<Item = impl AsRef<str>>,
        primary: &str,
        namespace: &str,
    ) -> Result<Self, ConfigError> {
        Self::at(
            Target::Sentinel { sentinels: parse_urls(sentinels)?, primary: parse_url(primary)? },
            namespace,
        )
    }

    pub(super) fn at(target: Target, namespace: &str) -> Result<Self, ConfigError> {
        check_name(namespace)
            .map_err(|error| ConfigError::new(format!("namespace {namespace:?}: {error}")))?;
        let timeout = Duration::from_millis(100);
        let settings = LinkSettings {
            target,
            roots: None,
            namespace: namespace.into(),
            timeout,
            is_for_rules: false,
            tolerance: None,
        };
        Ok(Self(Link::new(settings).into()))
    }

    pub(crate) fn with(self, change: impl FnOnce(&mut LinkSettings)) -> Self {
        let mut settings = self.0.settings.clone();
        change(&mut settings);
        Self(Link::new(settings).into())
    }

    /// How long connecting and each call may take; 100 ms by default. A request that arrives during
    /// a slow call waits for that first, so up to twice as long.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.timeout = timeout)
    }

    /// Trusts these PEM certificates for TLS, and not the system's.
    #[must_use]
    pub fn tls_roots(self, pem: impl Into<Vec<u8>>) -> Self {
        let roots = TlsCertificates { client_tls: None, root_cert: Some(pem.into()) };
        self.with(|settings| settings.roots = Some(roots))
    }

    /// Decides busy keys from memory, out of quota leased from Redis about every 100 ms.
    #[must_use]
    pub fn tiered(self) -> Self {
        self.with(|settings| settings.tolerance = settings.tolerance.or(Some(0.01)))
    }

    /// As [`tiered`](Self::tiered), and lets leases exceed the quota by this share of the burst.
    /// The default is 0.01.
    #[must_use]
    pub fn tolerance(self, share: f64) -> Self {
        self.with(|settings| settings.tolerance = Some(share))
    }

    /// Calls, failures and latency so far, and whether Redis is answering.
    pub fn snapshot(&self) -> StoreSnapshot {
        self.0.snapshot()
    }
}

impl Link {
    pub(crate) fn snapshot(&self) -> StoreSnapshot {
        self.stats.snapshot(!self.is_down(), self.nodes())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("namespace", &self.0.settings.namespace)
            .finish_non_exhaustive()
    }
}
