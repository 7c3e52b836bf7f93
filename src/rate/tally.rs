//! Combines the verdicts of several limits, so that a request is charged to all or to none.

use std::sync::Arc;

use super::charge::{Action, Verdict};
use crate::limit_info::LimitInfo;
use crate::reason::Reason;
use crate::rejection::Rejection;
use crate::time::Timestamp;

#[derive(Default)]
pub(crate) struct Tally {
    /// The refusal with the longest wait.
    refusal: Option<LimitRefusal>,
    is_refused_for_its_key: bool,
    queue: Option<ChosenQueue>,
}

#[derive(Clone, Copy)]
pub(crate) struct LimitRefusal {
    pub(crate) limit: u32,
    reason: Reason,
    retry_at: Timestamp,
}

impl LimitRefusal {
    pub(crate) fn rejection(self, limit: &Arc<LimitInfo>, now: Timestamp) -> Rejection {
        Rejection::by(limit, self.reason, self.retry_at.wait_from(now)).at_position(self.limit)
    }
}

/// The request waits in the greatest of these. So a key's own queue comes before one that all keys
/// share, and one key's backlog never stands in a shared queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChosenQueue {
    is_keyed: bool,
    turn: Timestamp,
    limit: u32,
}

impl Tally {
    #[inline(always)]
    pub(crate) fn add(&mut self, limit: u32, is_keyed: bool, verdict: Verdict) {
        match verdict {
            Verdict::Fits => {}
            Verdict::Waits { turn } => {
                self.queue = self.queue.max(Some(ChosenQueue { is_keyed, turn, limit }));
            }
            Verdict::Refuses { reason, retry_at } => {
                self.is_refused_for_its_key |= is_keyed;
                if self.refusal.is_none_or(|longest| retry_at > longest.retry_at) {
                    self.refusal = Some(LimitRefusal { limit, reason, retry_at });
                }
            }
        }
    }

    /// The refusal that decides the request. One by a limit that all keys share is left out if the
    /// request waits in its key's queue until that limit has room. It is asked again then.
    #[inline(always)]
    pub(crate) fn refusal(&self) -> Option<LimitRefusal> {
        self.refusal.filter(|refusal| {
            self.is_refused_for_its_key
                || self.queue.is_none_or(|queue| !queue.is_keyed || queue.turn < refusal.retry_at)
        })
    }

    #[inline(always)]
    pub(crate) fn must_wait(&self) -> bool {
        self.queue.is_some()
    }

    #[inline(always)]
    pub(crate) fn action(&self, limit: u32, is_keyed: bool) -> Action {
        match self.queue {
            _ if self.refusal().is_some() => Action::Refuse,
            None => Action::Pay,
            Some(queue) if queue.limit == limit => Action::Queue,
            // A key pays its own limits before it joins a shared queue, or it could fill that queue.
            Some(queue) if is_keyed && !queue.is_keyed => Action::Pay,
            Some(_) => Action::Postpone,
        }
    }
}
