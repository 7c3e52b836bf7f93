//! One rate limit as users describe it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

use super::charge::StoreFailure;
use super::memory::store::Bounds;
use crate::clock::nanos;
use crate::key::key::{Key, Reader};
use crate::key::plans::Plans;
use crate::outcome::Outcome;
use crate::priority::Priority;

/// A named rate limit: a quota, what it is counted by, and to which requests it applies.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::*;
/// use http::request::Parts;
///
/// let failed_logins = Limit::new("login", Quota::per_minute(5))
///     .by(Key::peer_ip())
///     .when(|request: &Parts| request.uri.path() == "/login")
///     .count_failures()
///     .ban(Duration::from_secs(900));
/// ```
#[must_use]
pub struct Limit<R = Parts> {
    pub(super) name: String,
    pub(super) plans: Plans<R>,
    pub(super) bounds: Bounds,
    pub(super) shadow: bool,
    pub(super) metered: bool,
    pub(super) hidden: bool,
    pub(super) floor: Option<u64>,
    pub(super) on_failure: StoreFailure,
    pub(super) kept: Vec<(Priority, f64)>,
    pub(super) readers: Readers<R>,
}

/// The parts of a limit that look at each request.
pub(super) struct Readers<R> {
    pub(super) key: Option<Key<R>>,
    pub(super) when: Vec<Reader<R, bool>>,
    pub(super) cost: Option<Reader<R, u64>>,
    pub(super) counts: Option<Arc<dyn Fn(Outcome) -> bool + Send + Sync>>,
}

impl<R> fmt::Debug for Limit<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit").field("name", &self.name).finish_non_exhaustive()
    }
}

impl<R: 'static> Limit<R> {
    /// A limit with one [`Quota`](crate::Quota) or with [`Plans`], shared by all requests until
    /// it has a key. Clients see the name in headers and refusals.
    pub fn new(name: impl Into<String>, quota: impl Into<Plans<R>>) -> Self {
        Self {
            name: name.into(),
            plans: quota.into(),
            bounds: Bounds::default(),
            shadow: false,
            metered: false,
            hidden: false,
            floor: None,
            on_failure: StoreFailure::Local,
            kept: Vec::new(),
            readers: Readers { key: None, when: Vec::new(), cost: None, counts: None },
        }
    }

    /// Gives each value of `key` the quota.
    pub fn by(mut self, key: impl Into<Key<R>>) -> Self {
        self.readers.key = Some(key.into());
        self
    }

    /// Applies only to requests for which this, and any earlier `when`, is true.
    pub fn when(mut self, applies: impl Fn(&R) -> bool + Send + Sync + 'static) -> Self {
        self.readers.when.push(Arc::new(applies));
        self
    }

    /// What a request costs; 1 by default. For a metered limit this is the estimate.
    pub fn cost(mut self, cost: impl Fn(&R) -> u64 + Send + Sync + 'static) -> Self {
        self.readers.cost = Some(Arc::new(cost));
        self
    }

    /// Counts only requests that [fail](Outcome::is_failure).
    pub fn count_failures(self) -> Self {
        self.count_only(Outcome::is_failure)
    }

    /// Counts only the outcomes for which `counts` is true.
    ///
    /// Every request is charged first and refunded after, so that parallel attempts cannot slip
    /// through. A cancelled request stays charged.
    pub fn count_only(mut self, counts: impl Fn(Outcome) -> bool + Send + Sync + 'static) -> Self {
        self.readers.counts = Some(Arc::new(counts));
        self
    }

    /// Refuses a key that runs over for this long. Requests during a ban do not prolong it.
    pub fn ban(mut self, duration: Duration) -> Self {
        self.bounds.ban = nanos(duration);
        self
    }

    /// Keeps this share of the capacity, such as `0.2`, for requests of `priority` and above.
    ///
    /// Shares for several priorities add up. A request that may not use a share never waits.
    /// The builder's [`priority`](crate::Builder::priority) says which request has which.
    pub fn keep_for(mut self, priority: Priority, share: f64) -> Self {
        self.kept.push((priority, share));
        self
    }

    /// Lets the quota's count move between `floor` and the count that it was given.
    ///
    /// It falls when over 5% of requests [fail](Outcome::signal) or latency passes 1.5 times the
    /// usual, and otherwise climbs back. The burst moves in proportion.
    pub fn adaptive(self, floor: u64) -> Self {
        Self { floor: Some(floor), ..self }
    }

    /// Decides and reports, but refuses and delays nothing, and sends no headers.
    pub fn shadow(self) -> Self {
        Self { shadow: true, ..self }
    }

    /// Leaves this limit out of the quota headers.
    pub fn hidden(self) -> Self {
        Self { hidden: true, ..self }
    }

    /// What to do while a shared store fails; [`StoreFailure::Local`] by default.
    pub fn on_store_failure(self, on_failure: StoreFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// The most keys to hold in memory; 2,000,000 by default.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.bounds.max_keys = keys;
        self
    }

    /// The most requests that may wait, over all keys; 100,000 by default.
    pub fn max_waiting(mut self, requests: usize) -> Self {
        self.bounds.max_waiting = requests;
        self
    }
}

impl Limit {
    /// Lets the handler report the real cost through a [`Meter`](crate::Meter).
    pub fn metered(self) -> Self {
        Self { metered: true, ..self }
    }
}
