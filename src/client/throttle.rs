//! Slowing a client down before it is refused: a gate whose quota comes from the server.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request::Parts;
use tokio::sync::Notify;
use tower_layer::Layer;

use super::hints::{Hint, allowance, hint};
use super::host::{MAX_HOSTS, Pace, host_of};
use crate::clock::{Clock, SECOND, nanos};
use crate::error::{ConfigError, or_panic, require};
use crate::gate::body::BodyGuard;
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::gate::gate::{Entry, Gate, Glance, Refusal, Ticket};
use crate::gate::service::Gated;
use crate::gate::transport::Client;
use crate::http::grpc;
use crate::http::response_head::ResponseHead;
use crate::limit_info::LimitInfo;
use crate::monitor::snapshot::{LimitSnapshot, Snapshot};
use crate::outcome::Outcome;
use crate::rate::charge::Site;
use crate::rejection::{Reason, Rejection};
use crate::util::sync::Mutex;
use crate::util::table::sharded::{EvictionPolicy, EvictionRank, Table};

const FORGOTTEN_AFTER: u64 = 600 * SECOND;

/// Keeps a client within the quota that each host advertises.
///
/// It spends what `RateLimit` says is left, then paces at the rate in `RateLimit-Policy`, and
/// holds all of a host's requests during a `Retry-After`. Put it inside a
/// [`RetryLayer`](super::RetryLayer). If too many wait, or for too long, it fails with a
/// [`Rejection`].
#[derive(Clone)]
pub struct ThrottleLayer(Arc<Throttle>);

struct Throttle {
    hosts: Arc<Hosts>,
    common: Common<Parts>,
}

/// What a [`Builder`] of a [`ThrottleLayer`] collects.
#[derive(Debug)]
pub struct ThrottleSettings {
    length: usize,
    max_wait: u64,
}

struct Hosts {
    table: Table<Option<Arc<Host>>>,
    settings: ThrottleSettings,
    waiting: AtomicUsize,
    tag: Arc<LimitInfo>,
    clock: Clock,
}

#[derive(Default)]
struct Host {
    pace: Mutex<Pace>,
    /// Its holder is the next to go. It is fair, so requests keep their order.
    turnstile: tokio::sync::Mutex<()>,
    has_learnt: Notify,
    waiting: AtomicUsize,
}

impl EvictionPolicy<Option<Arc<Host>>> for Hosts {
    fn worth(&self, host: &Option<Arc<Host>>, now: u64) -> EvictionRank {
        let Some(host) = host else { return EvictionRank::Expired };
        let pace = host.pace.lock();
        let expires_at = pace.held_until.max(pace.used_at + FORGOTTEN_AFTER);
        if Arc::strong_count(host) > 1 {
            EvictionRank::Pinned
        } else {
            EvictionRank::until(expires_at, now)
        }
    }
}

impl Default for ThrottleLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl ThrottleLayer {
    /// Lets 1,024 requests wait for each host, for up to 30 s.
    pub fn new() -> Self {
        or_panic(Self::builder().build())
    }

    /// For another queue.
    pub fn builder() -> Builder<Self> {
        Builder::new(ThrottleSettings { length: 1_024, max_wait: 30 * SECOND })
    }

    /// What the layer has done so far, and where it stands.
    pub fn snapshot(&self) -> Snapshot {
        self.0.common.monitor.snapshot()
    }
}

impl Builder<ThrottleLayer> {
    /// How many requests may wait for one host, and how long.
    pub fn queue(mut self, length: usize, max_wait: Duration) -> Self {
        self.settings = ThrottleSettings { length, max_wait: nanos(max_wait) };
        self
    }
}

impl Buildable for ThrottleLayer {
    type Request = Parts;
    type Settings = ThrottleSettings;

    fn build(
        common: Common<Parts>,
        site: Site,
        settings: ThrottleSettings,
    ) -> Result<Self, ConfigError> {
        require(
            settings.length > 0 && settings.max_wait > 0,
            "a throttle's queue needs a length and a wait above zero",
        )?;
        require(site.store.is_none(), "a throttle is kept in each process; remove the store")?;
        let (table, tag) = (Table::new(MAX_HOSTS)?, LimitInfo::new("throttle", true));
        let hosts = Arc::new(Hosts { table, settings, waiting: 0.into(), tag, clock: site.clock });
        let described = hosts.clone();
        common.describe_with(move |snapshot| {
            let (waiting, keys_held) =
                (described.waiting.load(Relaxed) as u64, described.table.len() as u64);
            snapshot.limits.push(LimitSnapshot { waiting, keys_held, ..described.tag.snapshot() });
        });
        Ok(Self(Throttle { hosts, common }.into()))
    }
}

impl<S> Layer<S> for ThrottleLayer {
    type Service = Gated<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}

/// A request that is out, and whose response is to be learnt from.
pub struct Sent {
    host: Option<Arc<Host>>,
    clock: Clock,
}

/// A place in a host's queue.
pub struct HostWaiter {
    hosts: Arc<Hosts>,
    host: Arc<Host>,
    deadline: u64,
}

impl Drop for HostWaiter {
    fn drop(&mut self) {
        self.host.waiting.fetch_sub(1, Relaxed);
        self.hosts.waiting.fetch_sub(1, Relaxed);
    }
}

impl Hosts {
    fn refusal(&self, reason: Reason, turn: u64, now: u64) -> Refusal {
        Rejection::new(&self.tag, reason, Some(turn.saturating_sub(now))).into()
    }

    fn sent(&self, host: Option<Arc<Host>>) -> Sent {
        Sent { host, clock: self.clock.clone() }
    }
}

impl Gate for ThrottleLayer {
    type Head = Parts;
    type Transport = Client;
    type Ticket = Sent;
    type Pass = Infallible;
    type Wait = HostWaiter;

    fn common(&self) -> &Common<Parts> {
        &self.0.common
    }

    fn enter(&self, head: &mut Parts, _: Option<Glance>) -> Entry<Sent, HostWaiter> {
        let (hosts, now) = (&self.0.hosts, self.0.hosts.clock.now());
        let host = || {
            hosts.table.edit(host_of(&head.uri), now, &**hosts, |host, _| {
                host.get_or_insert_default().clone()
            })
        };
        let Some(host) = (!self.0.common.is_exempt(head)).then(host).flatten() else {
            return Entry::Now(hosts.sent(None));
        };
        let mut pace = host.pace.lock();
        let waiting = host.waiting.load(Relaxed);
        if waiting == 0 && pace.take(now).is_ok() {
            drop(pace);
            return Entry::Now(hosts.sent(Some(host)));
        }
        let max_wait =
            grpc::timeout(&head.headers).unwrap_or(u64::MAX).min(hosts.settings.max_wait);
        let (turn, deadline) = (pace.turn(waiting), now + max_wait);
        if turn > deadline || waiting >= hosts.settings.length {
            return Entry::Refused(hosts.refusal(
                if turn > deadline { Reason::RateLimited } else { Reason::QueueFull },
                turn,
                now,
            ));
        }
        host.waiting.fetch_add(1, Relaxed);
        hosts.waiting.fetch_add(1, Relaxed);
        drop(pace);
        Entry::Later(HostWaiter { hosts: hosts.clone(), host, deadline })
    }

    async fn wait(&self, place: HostWaiter, _: &mut Parts) -> Result<Sent, Refusal> {
        let (Hosts { clock, .. }, host) = (&*place.hosts, &place.host);
        let turn = async {
            let _first = host.turnstile.lock().await;
            loop {
                let has_learnt = pin!(host.has_learnt.notified());
                let Err(time) = host.pace.lock().take(clock.now()) else { return };
                clock.timeout_at(time, has_learnt).await;
            }
        };
        match clock.timeout_at(place.deadline, turn).await {
            Some(()) => Ok(place.hosts.sent(Some(host.clone()))),
            None => {
                Err(place.hosts.refusal(Reason::TimedOut, host.pace.lock().turn(0), clock.now()))
            }
        }
    }
}

impl Ticket for Sent {
    fn finish(self, _: Outcome) {}

    fn hold(mut self, reply: &ResponseHead<'_>) -> BodyGuard {
        if let Some(host) = self.host.take() {
            let now = self.clock.now();
            let is_turned_away = matches!(reply.status.as_u16(), 429 | 503)
                || matches!(
                    grpc::status(reply.headers),
                    Some(grpc::RESOURCE_EXHAUSTED | grpc::UNAVAILABLE)
                );
            let hint = is_turned_away.then(|| hint(reply.headers, now)).flatten();
            let (allowance, hold) = (
                allowance(reply.headers, now),
                if let Some(Hint::After(wait)) = hint { Some(wait) } else { None },
            );
            host.pace.lock().learn(allowance, hold, now);
            host.has_learnt.notify_waiters();
        }
        BodyGuard::default()
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        if let Some(host) = &self.host {
            host.pace.lock().lose();
            host.has_learnt.notify_waiters();
        }
    }
}

opaque_debug!(ThrottleLayer, Sent, HostWaiter);
