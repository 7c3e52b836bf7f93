//! Where state lives. A store sees charges, and knows nothing of requests.

pub(crate) mod list;
pub(crate) mod memory;
pub(crate) mod table;

use std::sync::Arc;

use crate::algorithm::Standing;
use crate::quota::Terms;
use crate::rejection::Reason;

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
    pub(crate) terms: Option<Arc<Terms>>,
    /// Written by the store.
    pub(crate) standing: Standing,
}

impl Charge {
    #[inline]
    pub(crate) fn new(key: u64, cost: u64, terms: Option<Arc<Terms>>) -> Self {
        Self { limit: 0, paid: false, key, cost, floor: 0, terms, standing: Standing::default() }
    }
}

/// The quota under which to look at a key outside a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Under {
    pub(crate) terms: Terms,
    /// With plans, a key that is known is under the quota that it last used.
    pub(crate) unless_known: bool,
}

impl Under {
    pub(crate) fn exactly(terms: &Terms) -> Self {
        Self { terms: *terms, unless_known: false }
    }
}

/// How long a request may wait for its turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience {
    /// As long as its quota says, and no longer than this.
    AtMost(u64),
    /// This long, whatever its quota says.
    Exactly(u64),
}

impl Patience {
    pub(crate) const OF_QUOTA: Self = Self::AtMost(u64::MAX);

    pub(crate) fn under(self, terms: &Terms) -> u64 {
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
