//! Why a request was refused, in terms that hold for every protocol.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::limit_info::LimitInfo;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The quota is spent, or the wait for it would be too long.
    RateLimited,
    /// The key ran over its quota and is banned for a time.
    Banned,
    /// The request is larger than the limit can ever hold. Retrying does not help.
    TooLarge,
    /// Too many requests are in flight.
    TooManyInFlight,
    /// The queue has no room, or a more deserving request took this one's place.
    QueueFull,
    /// The request waited as long as it may.
    TimedOut,
    /// The process or an adaptive limit is overloaded.
    Overloaded,
    /// An alert is firing, and the request's priority is shed meanwhile.
    Shed,
    /// A circuit breaker is open.
    BreakerOpen,
    /// The shared store failed, and the limit is set to refuse then.
    Unavailable,
    /// The request's key is missing, too long, or given twice with different values.
    BadRequest,
    /// The server is set up wrongly. The log names the remedy.
    Misconfigured,
}

impl Reason {
    /// In the order of their declaration.
    pub(crate) const ALL: [Self; 12] = [
        Self::RateLimited,
        Self::Banned,
        Self::TooLarge,
        Self::TooManyInFlight,
        Self::QueueFull,
        Self::TimedOut,
        Self::Overloaded,
        Self::Shed,
        Self::BreakerOpen,
        Self::Unavailable,
        Self::BadRequest,
        Self::Misconfigured,
    ];

    /// Its name in snake case, as in metrics and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::Banned => "banned",
            Self::TooLarge => "too_large",
            Self::TooManyInFlight => "too_many_in_flight",
            Self::QueueFull => "queue_full",
            Self::TimedOut => "timed_out",
            Self::Overloaded => "overloaded",
            Self::Shed => "shed",
            Self::BreakerOpen => "breaker_open",
            Self::Unavailable => "unavailable",
            Self::BadRequest => "bad_request",
            Self::Misconfigured => "misconfigured",
        }
    }

    pub(crate) fn text(self) -> &'static str {
        match self {
            Self::RateLimited => "rate limit exceeded",
            Self::Banned => "banned for exceeding the rate limit",
            Self::TooLarge => "the request is more than the limit ever allows",
            Self::TooManyInFlight => "too many requests in flight",
            Self::QueueFull => "too many requests are waiting",
            Self::TimedOut => "the request waited too long for its turn",
            Self::Overloaded | Self::Shed => "the service is overloaded",
            Self::BreakerOpen => "the service is failing, and is left alone for a while",
            Self::Unavailable => "the limit cannot be checked",
            Self::BadRequest => "the request has no usable key",
            Self::Misconfigured => {
                "the limiter is set up wrongly; the server's tracing log has the cause"
            }
        }
    }

    /// Whether a limit was reached, as opposed to a fault in the request or the server.
    pub(crate) fn is_limiting(self) -> bool {
        !matches!(self, Self::BadRequest | Self::Misconfigured)
    }
}

/// A refused request.
///
/// HTTP refusals carry one in the response's extensions. Elsewhere it is the error. It converts
/// to an axum response and to a tonic `Status`, so `?` works in a handler.
#[derive(Clone, Debug)]
pub struct Rejection {
    pub(crate) tag: Arc<LimitInfo>,
    reason: Reason,
    pub(crate) retry_after: Option<u64>,
    pub(crate) detail: Option<Arc<str>>,
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Asked for by the application, which has already done some of the work.
    Caller,
    /// The request never reached the service, so outer layers refund it.
    Layer,
    Shadow,
}

impl Rejection {
    pub(crate) fn new(tag: &Arc<LimitInfo>, reason: Reason, retry_after: Option<u64>) -> Self {
        Self { tag: tag.clone(), reason, retry_after, detail: None, origin: Origin::Caller }
    }

    #[inline]
    pub(crate) fn add_jitter(&mut self, most: u64) {
        if let Some(wait) = self.retry_after.as_mut().filter(|_| most > 0) {
            *wait = wait.saturating_add(fastrand::u64(..=most));
        }
    }

    /// The name of the limit that refused. Of several, the one with the longest wait.
    pub fn limit(&self) -> &str {
        &self.tag.name
    }

    /// Why it refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// How long to wait before trying again. `None` if waiting does not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after.map(Duration::from_nanos)
    }

    /// Whether a limit in shadow mode only reports this, and the request went ahead.
    pub fn is_shadow(&self) -> bool {
        self.origin == Origin::Shadow
    }

    /// Finds the rejection behind an error that a client has wrapped, such as a tonic `Status`.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |error| (*error).source())
            .find_map(|error| error.downcast_ref())
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.detail.as_deref().unwrap_or(self.reason.text());
        write!(f, "refused by limit {:?}: {cause}", self.limit())?;
        match self.retry_after() {
            Some(wait) => write!(f, "; retry in {wait:?}"),
            None => Ok(()),
        }
    }
}

impl Error for Rejection {}
