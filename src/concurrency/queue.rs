//! Waiting for a permit: who may join, who is handed one, and who is dropped.

use std::task::Waker;

use super::counts::{Blocked, Claim, Counts};
use super::fair_queue::{FairQueue, LaneKey};
use crate::clock::FOREVER;
use crate::priority::Priority;
use crate::rejection::Reason;
use crate::util::list::NodeId;
use crate::util::sync::Wakeups;

/// A queue that has emptied keeps its memory up to this many waiters.
const WAITERS_KEPT: usize = 1_024;

/// How a claim may wait. The default is not at all.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueBounds {
    pub(crate) length: usize,
    pub(crate) max_wait: u64,
    /// Once the queue has not emptied for this long, the newest are served first, and for the
    /// second span at most.
    pub(crate) backlog: Option<(u64, u64)>,
}

impl QueueBounds {
    /// For callers that are blocked rather than queued: each is its own bound.
    pub(crate) const BLOCKING: Self = Self { length: usize::MAX, max_wait: FOREVER, backlog: None };
}

/// A serial number, or why there is no permit.
pub(super) type WaitResult = Result<u64, (Reason, Blocked)>;

#[derive(Debug)]
struct Waiter {
    claim: Claim,
    deadline: u64,
    waker: Option<Waker>,
    answer: Option<WaitResult>,
    blocked: Blocked,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    lanes: FairQueue<Waiter>,
    /// When the backlog counts as standing, unless the queue empties first.
    stands_at: u64,
}

fn lane(claim: &Claim) -> LaneKey {
    LaneKey { key: claim.key.unwrap_or(0), level: claim.priority as usize }
}

/// Works on a queue at one instant, under its lock.
pub(super) struct LockedQueue<'a> {
    pub(super) queue: &'a mut Queue,
    pub(super) counts: &'a Counts,
    pub(super) wakeups: &'a mut Wakeups,
    pub(super) now: u64,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.lanes.len()
    }
}

impl LockedQueue<'_> {
    /// Joins, and may be answered at once. Returns the waiter and its deadline.
    pub(super) fn join(
        &mut self,
        claim: Claim,
        blocked: Blocked,
        bounds: QueueBounds,
    ) -> (NodeId, u64) {
        let (queue, now) = (&mut *self.queue, self.now);
        if queue.len() == 0 {
            self.counts.set_has_waiters(true);
            queue.stands_at = bounds.backlog.map_or(u64::MAX, |(after, _)| now + after);
        }
        let stale_at = bounds.backlog.map_or(u64::MAX, |(_, wait)| queue.stands_at.max(now + wait));
        let deadline = (now + bounds.max_wait).min(stale_at);
        let waiter = Waiter { claim, deadline, waker: None, answer: None, blocked };
        let id = queue.lanes.join(lane(&claim), waiter);
        self.hand_out();

        let is_waiting = self.queue.lanes.waiters[id].answer.is_none();
        if is_waiting && bounds.length == 0 {
            self.refuse(id, Reason::TooManyInFlight);
        } else if self.queue.len() > bounds.length.max(1) && is_waiting {
            let victim = self.queue.lanes.victim(self.is_standing()).unwrap_or(id);
            self.refuse(victim, Reason::QueueFull);
        }
        self.hand_out();
        (id, deadline)
    }

    fn is_standing(&self) -> bool {
        self.now >= self.queue.stands_at
    }

    /// Hands free permits to the waiters that may use them, in order.
    fn hand_out(&mut self) {
        while let Some(id) = self.queue.lanes.next(self.is_standing()) {
            let Waiter { claim, deadline, .. } = self.queue.lanes.waiters[id];
            if self.now > deadline {
                self.refuse(id, Reason::TimedOut);
                continue;
            }
            match self.counts.take(&claim, true) {
                Ok(serial) => {
                    // Parking and then unparking sends the lane to the back.
                    self.queue.lanes.set_parked(lane(&claim), true);
                    self.answer(id, Ok(serial));
                }
                Err(blocked) => {
                    self.queue.lanes.waiters[id].blocked = blocked;
                    if claim.weight > blocked.limit {
                        self.refuse(id, Reason::TooLarge);
                    } else if blocked.by_key {
                        self.queue.lanes.set_parked(lane(&claim), true);
                    } else {
                        // Lighter waiters do not pass it, or it could wait for ever.
                        break;
                    }
                }
            }
        }
    }

    fn refuse(&mut self, id: NodeId, reason: Reason) {
        self.answer(id, Err((reason, self.queue.lanes.waiters[id].blocked)));
    }

    fn answer(&mut self, id: NodeId, answer: WaitResult) {
        let waiter = &mut self.queue.lanes.waiters[id];
        waiter.answer = Some(answer);
        self.wakeups.take(&mut waiter.waker);
        let lane = lane(&waiter.claim);
        self.queue.lanes.unlink(lane, id);
        if self.queue.len() == 0 {
            self.counts.set_has_waiters(false);
        }
    }

    /// A permit of `key` came back.
    pub(super) fn released(&mut self, key: Option<u64>) {
        for (key, level) in
            key.into_iter().flat_map(|key| (0..Priority::LEVELS).map(move |level| (key, level)))
        {
            self.queue.lanes.set_parked(LaneKey { key, level }, false);
        }
        self.hand_out();
    }

    pub(super) fn limits_changed(&mut self, per_key: bool) {
        for id in per_key.then(|| self.queue.lanes.parked()).into_iter().flatten() {
            let lane = lane(&self.queue.lanes.waiters[id].claim);
            self.queue.lanes.set_parked(lane, false);
        }
        self.hand_out();
    }

    /// The waiter's answer if it has one, and then it is gone. Otherwise `waker` is kept.
    pub(super) fn collect(&mut self, id: NodeId, waker: Option<&Waker>) -> Option<WaitResult> {
        let waiter = &mut self.queue.lanes.waiters[id];
        if waiter.answer.is_none() {
            waiter.waker = waker.cloned();
            return None;
        }
        let answer = self.queue.lanes.waiters.remove(id).answer;
        let waiters = &self.queue.lanes.waiters;
        if waiters.is_empty() && waiters.capacity() > WAITERS_KEPT {
            self.queue.lanes = FairQueue::default();
        }
        answer
    }

    /// Leaves now, with whatever answer the waiter has been given, or else as timed out.
    pub(super) fn leave(&mut self, id: NodeId) -> Option<WaitResult> {
        let waiter = &mut self.queue.lanes.waiters[id];
        waiter.waker = None;
        if waiter.answer.is_none() {
            self.refuse(id, Reason::TimedOut);
            self.hand_out();
        }
        self.collect(id, None)
    }
}
