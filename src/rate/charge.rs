//! Where state lives. A store sees charges, and knows nothing of requests.

use std::sync::Arc;

use super::algorithm::counter::QuotaStatus;
use crate::clock::Clock;
use crate::quota::ResolvedQuota;
use crate::rejection::Reason;

/// Where limits keep their state, and by which clock.
#[derive(Clone, Debug, Default)]
pub struct Site {
    pub(crate) clock: Clock,
    #[cfg(feature = "redis")]
    pub(crate) store: Option<crate::RedisStore>,
    #[cfg(not(feature = "redis"))]
    pub(crate) store: Option<std::convert::Infallible>,
}

/// What one request asks of one limit.
#[derive(Clone, Debug)]
pub(crate) struct Charge {
    /// The limit's position in its layer.
    pub(crate) limit: u32,
    pub(crate) paid: bool,
    pub(crate) key: u64,
    pub(crate) cost: u64,
    /// How much must be left afterwards, for more important requests.
    pub(crate) floor: u64,
    /// `None` for the quota that the limit was built with, which needs no reference count.
    pub(crate) terms: Option<Arc<ResolvedQuota>>,
    /// Written by the store.
    pub(crate) standing: QuotaStatus,
    /// Written by a shared store, whose answers come later than the question.
    pub(crate) verdict: Verdict,
    #[cfg(feature = "redis")]
    pub(crate) receipt: Receipt,
}

/// Where a charge to a shared store was paid, so that a refund finds it.
#[cfg(feature = "redis")]
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receipt {
    None,
    Redis(u64),
    /// In Redis, as a turn that was booked ahead.
    Turn(u64),
    Lease(u32),
    /// In memory while Redis failed, with what each unit counted for.
    Local(u32),
}

/// What a limit does while its shared store fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreFailure {
    /// Each node enforces its share of the limit in memory, from what it last knew was left.
    #[default]
    Local,
    /// Requests pass uncounted.
    Allow,
    /// Requests get a 503.
    Refuse,
}

impl Charge {
    #[inline]
    pub(crate) fn new(key: u64, cost: u64, terms: Option<Arc<ResolvedQuota>>) -> Self {
        Self {
            limit: 0,
            paid: false,
            key,
            cost,
            floor: 0,
            terms,
            standing: QuotaStatus::default(),
            verdict: Verdict::Fits,
            #[cfg(feature = "redis")]
            receipt: Receipt::None,
        }
    }

    /// Whether `terms` could ever hold it.
    #[inline]
    pub(crate) fn fits_under(&self, terms: &ResolvedQuota) -> bool {
        self.cost.saturating_add(self.floor) < terms.too_large
    }
}

/// The quota under which to look at a key outside a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuotaRef {
    pub(crate) terms: ResolvedQuota,
    /// With plans, a key that is known is under the quota that it last used.
    pub(crate) unless_known: bool,
}

impl QuotaRef {
    pub(crate) fn is_unlimited(&self) -> bool {
        self.terms.unlimited && !self.unless_known
    }

    pub(crate) fn exactly(terms: &ResolvedQuota) -> Self {
        Self { terms: *terms, unless_known: false }
    }
}

/// How long a request may wait for its turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MaxWait {
    /// As long as its quota says, and no longer than this.
    AtMost(u64),
    /// This long, whatever its quota says.
    Exactly(u64),
}

impl MaxWait {
    pub(crate) const OF_QUOTA: Self = Self::AtMost(u64::MAX);

    pub(crate) fn under(self, terms: &ResolvedQuota) -> u64 {
        match self {
            Self::AtMost(span) => span.min(terms.max_wait),
            Self::Exactly(span) => span,
        }
    }

    pub(crate) fn after(self, waited: u64) -> Self {
        match self {
            Self::AtMost(span) => Self::AtMost(span.saturating_sub(waited)),
            Self::Exactly(span) => Self::Exactly(span.saturating_sub(waited)),
        }
    }
}

/// What one limit says to one charge.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    Fits,
    Waits {
        turn: u64,
    },
    /// `retry_at` is [`NEVER`] if waiting does not help.
    Refuses {
        reason: Reason,
        retry_at: u64,
    },
}

pub(crate) const NEVER: u64 = u64::MAX;

/// What to do with a charge once every limit has given its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Charge,
    /// Join this key's line.
    Join,
    /// Nothing: the request waits in another limit's line.
    Leave,
    /// Nothing, except to start a ban that this limit's own verdict calls for.
    Refuse,
}
