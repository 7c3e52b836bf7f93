//! What every layer is: something that lets a request in now, later or not at all.
//!
//! These names are `pub` only because public bounds mention them. Users cannot reach them.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::HeaderMap;

use crate::decision::Priority;
use crate::policy::Reader;
use crate::protocol::{Answers, Hold, Outcome, Reply};
use crate::rejection::{Origin, Rejection};

pub trait Gate: Clone + Send + Sync + 'static {
    /// The part of a request that the gate looks at.
    type Head: Send + 'static;
    /// Selects the [`Transport`](super::transport::Transport).
    type Transport;
    type Ticket: Ticket;
    type Wait: Send + 'static;

    fn common(&self) -> &Common<Self::Head>;

    /// Admits a request that needs no more than a look, so that the common case moves few bytes.
    /// Otherwise it changes nothing, and passes what it found out on to [`Gate::enter`].
    #[inline(always)]
    fn wave_through(&self, _head: &Self::Head) -> Result<Self::Ticket, Option<Glance>> {
        Err(None)
    }

    fn enter(
        &self,
        head: &mut Self::Head,
        glance: Option<Glance>,
    ) -> Entry<Self::Ticket, Self::Wait>;

    fn wait(
        &self,
        wait: Self::Wait,
        head: &mut Self::Head,
    ) -> impl Future<Output = Result<Self::Ticket, Refusal>> + Send;
}

/// What a first look at a request found: it is not exempt, and has this key at this time.
#[derive(Clone, Copy, Debug)]
pub struct Glance {
    pub(super) key: u64,
    pub(super) now: u64,
}

#[derive(Debug)]
pub enum Entry<T, W> {
    Now(T),
    Refused(Refusal),
    /// Dropping it must give back whatever it holds.
    Later(W),
}

#[derive(Debug)]
pub struct Refusal {
    pub(super) rejection: Rejection,
    /// The quota headers.
    pub(super) headers: HeaderMap,
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self { rejection, headers: HeaderMap::new() }
    }
}

/// What an admitted request holds. Dropping it is a cancellation.
pub trait Ticket: Send + Sync + Sized + 'static {
    /// Adds to the headers of an inbound response.
    fn annotate(&self, _headers: &mut HeaderMap) {}

    /// The request is over.
    fn finish(self, outcome: Outcome);

    /// A response's head has come. Returns what must last as long as its body.
    fn hold(self, reply: &Reply<'_>) -> Hold;
}

type Observer<R> = Arc<dyn Fn(&Rejection, &R) + Send + Sync>;

/// The settings that every layer has.
pub struct Common<R> {
    pub(super) exempt: Vec<Reader<R, bool>>,
    pub(super) priority: Option<Reader<R, Priority>>,
    pub(super) observer: Option<Observer<R>>,
    pub(super) jitter: u64,
    pub(super) answers: Answers,
    shadow_refusals: AtomicU64,
}

impl<R> Default for Common<R> {
    fn default() -> Self {
        Self {
            exempt: Vec::new(),
            priority: None,
            observer: None,
            jitter: 0,
            answers: Answers::default(),
            shadow_refusals: AtomicU64::new(0),
        }
    }
}

impl<R> Common<R> {
    #[inline]
    pub(super) fn is_exempt(&self, head: &R) -> bool {
        self.exempt.iter().any(|exempt| exempt(head))
    }

    #[inline]
    pub(super) fn priority(&self, head: &R) -> Priority {
        self.priority.as_ref().map_or(Priority::Normal, |priority| priority(head))
    }

    /// Puts the last touches to a refusal, and tells the observer.
    #[inline]
    pub(super) fn refused(&self, rejection: &mut Rejection, origin: Origin, head: &R) {
        rejection.origin = origin;
        if let Some(wait) = rejection.retry_after.as_mut().filter(|_| self.jitter > 0) {
            *wait = wait.saturating_add(fastrand::u64(..=self.jitter));
        }
        if let Some(observer) = &self.observer {
            observer(rejection, head);
        }
    }

    pub(super) fn refused_in_shadow(&self, mut rejection: Rejection, head: &R) {
        let count = self.shadow_refusals.fetch_add(1, Relaxed) + 1;
        // Ever more rarely, so that a flood of refusals is no flood in the log.
        if count.is_power_of_two() {
            tracing::info!(limit = rejection.limit(), count, "a shadow limit would have refused");
        }
        self.refused(&mut rejection, Origin::Shadow, head);
    }
}

opaque_debug!(Common<R>);
