//! One limiter's permits: taken without a lock while nobody waits, and through the queue otherwise.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::task::Poll;

use super::counts::{Blocked, Claim, Counts};
use super::queue::{LockedQueue, Queue, QueueBounds, WaitResult};
use crate::clock::{Alarm, Clock, FOREVER, MILLISECOND, SECOND};
use crate::limit_info::LimitInfo;
use crate::rejection::{Origin, Reason, Rejection};
use crate::util::list::NodeId;
use crate::util::sync::{Mutex, Wakeups};

/// Permits that come back faster than this are timed only one in [`TIMED_ONE_IN`], as reading
/// the clock would cost more than the rest of the work.
const BRIEF: u64 = MILLISECOND;
const TIMED_ONE_IN: u64 = 64;
const NOT_TIMED: u64 = u64::MAX;

#[derive(Debug)]
#[repr(C)]
pub(crate) struct Pool {
    // First, so that the total shares a cache line with the `Arc`'s count.
    pub(super) counts: Counts,
    /// The limits in shadow mode, which count only what they would have admitted.
    pub(super) shadow: Option<Counts>,
    pub(super) queue: Mutex<Queue>,
    pub(super) bounds: Mutex<QueueBounds>,
    pub(crate) clock: Clock,
    /// Of the total limit and of the limit for each key.
    pub(crate) tags: [Arc<LimitInfo>; 2],
    /// The limit on the total as users set it. A controller may keep it lower.
    pub(super) ceiling: AtomicU32,
    /// A moving average of how long permits are held; 0 until one has come back.
    pub(super) mean_hold: AtomicU64,
    /// The same for keys' permits that were split off.
    pub(super) mean_key_hold: AtomicU64,
}

/// The right to have one request in flight. Dropping it gives that back.
#[must_use]
pub struct Permit {
    pool: Arc<Pool>,
    key: u64,
    taken_at: u64,
    weight: u32,
    in_total: bool,
    keyed: bool,
    in_shadow: bool,
}

pub(crate) enum Acquired {
    Now(Permit),
    Refused(Rejection),
    Later(WaiterHandle),
}

/// A place in the queue. Dropping it gives back the place, or the permit it was handed.
pub(crate) struct WaiterHandle {
    pool: Arc<Pool>,
    claim: Claim,
    id: Option<NodeId>,
    deadline: u64,
}

impl Pool {
    /// One permit of the total, if it is free and nobody waits.
    #[inline(always)]
    pub(crate) fn try_take_one(self: &Arc<Self>) -> Option<Permit> {
        let claim = Claim::default();
        self.counts.take(&claim, false).ok().map(|serial| self.permit(&claim, serial))
    }

    pub(super) fn bounds(&self) -> QueueBounds {
        *self.bounds.lock()
    }

    /// It may wait within `bounds`, or else within the pool's own.
    #[inline]
    pub(crate) fn acquire(
        self: &Arc<Self>,
        claim: &Claim,
        bounds: Option<QueueBounds>,
    ) -> Acquired {
        match self.counts.take(claim, false) {
            Ok(serial) => Acquired::Now(self.permit(claim, serial)),
            Err(blocked) => {
                self.acquire_blocked(*claim, blocked, bounds.unwrap_or_else(|| self.bounds()))
            }
        }
    }

    fn acquire_blocked(
        self: &Arc<Self>,
        claim: Claim,
        blocked: Blocked,
        bounds: QueueBounds,
    ) -> Acquired {
        let answer = if claim.weight > blocked.limit {
            Err((Reason::TooLarge, blocked))
        } else if bounds.length == 0 && !self.counts.has_waiters() {
            // The last waiter may have left since, which alone was in the way.
            self.counts.take(&claim, false).map_err(|blocked| (Reason::TooManyInFlight, blocked))
        } else {
            let (id, deadline, answer) = self.at_desk(|desk| {
                let (id, deadline) = desk.join(claim, blocked, bounds);
                (id, deadline, desk.collect(id, None))
            });
            let Some(answer) = answer else {
                return Acquired::Later(WaiterHandle {
                    pool: self.clone(),
                    claim,
                    id: Some(id),
                    deadline,
                });
            };
            answer
        };
        self.conclude(&claim, answer).map_or_else(Acquired::Refused, Acquired::Now)
    }

    fn conclude(self: &Arc<Self>, claim: &Claim, answer: WaitResult) -> Result<Permit, Rejection> {
        match answer {
            Ok(serial) => Ok(self.permit(claim, serial)),
            Err((reason, blocked)) => Err(self.rejection(claim, reason, blocked)),
        }
    }

    #[inline(always)]
    fn permit(self: &Arc<Self>, claim: &Claim, serial: u64) -> Permit {
        let is_brief = (1..BRIEF).contains(&self.mean_hold.load(Relaxed));
        let timed = !is_brief || serial.is_multiple_of(TIMED_ONE_IN);
        Permit {
            pool: self.clone(),
            key: claim.key.unwrap_or(0),
            in_total: true,
            keyed: claim.key.is_some(),
            weight: claim.weight,
            taken_at: if timed { self.clock.now() } else { NOT_TIMED },
            in_shadow: false,
        }
    }

    /// By Little's law, a full limit frees `limit / mean_hold` weight in each unit of time.
    pub(super) fn rejection(&self, claim: &Claim, reason: Reason, blocked: Blocked) -> Rejection {
        let is_shared_queue = !blocked.by_key && self.counts.has_waiters();
        let ahead = if is_shared_queue { self.queue.lock().len() as u64 } else { 0 };
        let key_hold =
            Some(self.mean_key_hold.load(Relaxed)).filter(|hold| blocked.by_key && *hold > 0);
        let wait = match key_hold.unwrap_or_else(|| self.mean_hold.load(Relaxed)) {
            0 => SECOND,
            hold => {
                hold.saturating_mul(ahead + u64::from(claim.weight))
                    / u64::from(blocked.limit.max(1))
            }
        };
        let retry_after = (reason != Reason::TooLarge).then_some(wait.clamp(1, FOREVER));
        Rejection::new(&self.tags[usize::from(blocked.by_key)], reason, retry_after)
    }

    pub(super) fn at_desk<T>(&self, work: impl FnOnce(&mut LockedQueue<'_>) -> T) -> T {
        let (mut wakeups, now) = (Wakeups::default(), self.clock.now());
        let mut queue = self.queue.lock();
        work(&mut LockedQueue {
            queue: &mut queue,
            counts: &self.counts,
            wakeups: &mut wakeups,
            now,
        })
    }

    #[inline]
    fn release(&self, key: Option<u64>, weight: u32, in_total: bool) {
        if self.counts.give(key, weight, in_total) {
            self.at_desk(|desk| desk.released(key));
        }
    }

    fn note_hold(&self, taken_at: u64, in_total: bool) {
        let mean_hold = if in_total { &self.mean_hold } else { &self.mean_key_hold };
        let held = self.clock.now().saturating_sub(taken_at).max(1);
        // A lost update between threads only loses one sample.
        let mean = match mean_hold.load(Relaxed) {
            0 => held,
            mean => mean - mean / 8 + held / 8,
        };
        mean_hold.store(mean, Relaxed);
    }
}

impl Permit {
    /// Asks the limits in shadow mode. Returns the refusal that they would have given.
    #[inline]
    pub(crate) fn try_in_shadow(&mut self, claim: &Claim) -> Option<Rejection> {
        let blocked = self.pool.shadow.as_ref()?.take(claim, false).err();
        self.in_shadow = blocked.is_none();
        let mut rejection = self.pool.rejection(claim, Reason::TooManyInFlight, blocked?);
        rejection.origin = Origin::Shadow;
        Some(rejection)
    }

    /// Takes out the key's part, so that it can be held longer than the total's.
    pub(crate) fn split_off_key(&mut self, now: u64) -> Option<Self> {
        std::mem::take(&mut self.keyed).then(|| Self {
            pool: self.pool.clone(),
            taken_at: now,
            in_total: false,
            keyed: true,
            in_shadow: std::mem::take(&mut self.in_shadow),
            ..*self
        })
    }

    /// Gives it back without counting its time: the request was not served.
    pub(crate) fn discard(mut self) {
        self.taken_at = NOT_TIMED;
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        let key = self.keyed.then_some(self.key);
        if self.taken_at != NOT_TIMED {
            self.pool.note_hold(self.taken_at, self.in_total);
        }
        if let Some(shadow) = self.pool.shadow.as_ref().filter(|_| self.in_shadow) {
            shadow.give(key, self.weight, true);
        }
        self.pool.release(key, self.weight, self.in_total);
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("weight", &self.weight).finish_non_exhaustive()
    }
}

impl WaiterHandle {
    pub(crate) async fn finish(mut self) -> Result<Permit, Rejection> {
        let Self { pool, claim, id: place, deadline } = &mut self;
        let mut alarm = Alarm::new(&pool.clock);
        let answer = poll_fn(|cx| {
            let Some(id) = *place else { return Poll::Pending };
            let mut answer = pool.at_desk(|desk| desk.collect(id, Some(cx.waker())));
            if answer.is_none() && *deadline < FOREVER && alarm.poll(*deadline, cx).is_ready() {
                answer = pool.at_desk(|desk| desk.leave(id));
            }
            place.take_if(|_| answer.is_some());
            answer.map_or(Poll::Pending, Poll::Ready)
        });
        pool.conclude(claim, answer.await)
    }
}

impl Drop for WaiterHandle {
    fn drop(&mut self) {
        if let Some(id) = self.id
            && let Some(Ok(_)) = self.pool.at_desk(|desk| desk.leave(id))
        {
            self.pool.release(self.claim.key, self.claim.weight, true);
        }
    }
}

impl Acquired {
    pub(crate) async fn finish(self) -> Result<Permit, Rejection> {
        match self {
            Self::Now(permit) => Ok(permit),
            Self::Refused(rejection) => Err(rejection),
            Self::Later(queued) => queued.finish().await,
        }
    }
}
