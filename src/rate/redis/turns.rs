//! This node's waiters, and the turns that it has booked for them in Redis.
//!
//! They are two lists, and the n-th waiter takes the n-th turn. So whichever waiter leaves, it is
//! the last turn that is spare, and that one Redis can take back.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker, ready};

use ahash::AHashMap;

use super::limit::SharedLimit;
use crate::clock::{Alarm, SECOND};
use crate::quota::{Rate, Shape};
use crate::rate::charge::{Charge, Verdict};
use crate::rate::memory::queue::TIMER_SLACK;
use crate::rate::set::rejection;
use crate::rate::waiting::backstop;
use crate::rejection::{Reason, Rejection};
use crate::util::list::{List, NodeId, Nodes};
use crate::util::sync::{Mutex, Wakeups};

#[derive(Clone, Copy)]
pub(super) struct BookedTurn {
    pub(super) at: u64,
    pub(super) receipt: u64,
}

#[derive(Default)]
pub(super) struct BookedTurns(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    /// Only turns of one cost can change hands, so a line is for a key and a cost.
    lines: AHashMap<(u64, u64), TurnQueue>,
    places_by_key: AHashMap<u64, usize>,
    places: usize,
    waiters: Nodes<Waiter>,
}

#[derive(Default)]
struct TurnQueue {
    waiters: List,
    slots: VecDeque<BookedTurn>,
}

#[derive(Default)]
struct Waiter {
    waker: Option<Waker>,
    /// Its turn has come, or it has lost its turn and must book again.
    answer: Option<Option<BookedTurn>>,
}

/// Counts against the bounds on waiting, from before a turn is booked.
pub(super) struct QueueGuard<'a> {
    limit: &'a SharedLimit,
    key: u64,
    cost: u64,
    rate: Rate,
    waiter: Option<NodeId>,
}

impl BookedTurns {
    pub(super) fn waiting(&self) -> usize {
        self.0.lock().places
    }
}

impl Queues {
    /// Serves the turns that have come, and gives the time of the next if it is `awake`'s.
    fn serve(
        &mut self,
        id: (u64, u64),
        awake: NodeId,
        paced: bool,
        now: u64,
        wakeups: &mut Wakeups,
    ) -> Option<u64> {
        let Self { lines, waiters, .. } = self;
        let line = lines.get_mut(&id)?;
        let was_first = line.waiters.front();
        while let Some(slot) = line.slots.front().copied().filter(|slot| slot.at <= now) {
            line.slots.pop_front();
            // After a stall the backlog must not leave at once. BookedTurns that are long past are
            // forfeit, and the last waiters book new ones.
            let is_stale =
                paced && line.slots.front().is_some_and(|next| next.at + TIMER_SLACK <= now);
            let id = if is_stale { line.waiters.back() } else { line.waiters.front() }?;
            waiters.unlink(&mut line.waiters, id);
            waiters[id].answer = Some((!is_stale).then_some(slot));
            wakeups.take(&mut waiters[id].waker);
        }
        let Some((first, next)) = line.waiters.front().zip(line.slots.front()) else {
            lines.remove(&id);
            return None;
        };
        if Some(first) != was_first {
            wakeups.take(&mut waiters[first].waker);
        }
        (first == awake).then_some(next.at)
    }
}

impl<'a> QueueGuard<'a> {
    pub(super) fn take(limit: &'a SharedLimit, charge: &Charge) -> Result<Self, Rejection> {
        let (terms, mut lines) = (limit.terms(charge), limit.turns.0.lock());
        let of_key = lines.places_by_key.get(&charge.key).copied().unwrap_or(0);
        if of_key >= terms.max_queue || lines.places >= limit.account.ledger.bounds().max_waiting {
            let now = limit.clock.now();
            let turn =
                if let Verdict::Waits { turn } = charge.verdict { turn } else { now + SECOND };
            return Err(rejection(&limit.account, Reason::QueueFull, turn, now));
        }
        lines.places_by_key.insert(charge.key, of_key + 1);
        lines.places += 1;
        Ok(Self { limit, key: charge.key, cost: charge.cost, rate: terms.rate, waiter: None })
    }

    /// Adds `booked` to the line's turns and waits for one. `None` if it must book again.
    pub(super) async fn wait(mut self, booked: BookedTurn) -> Option<BookedTurn> {
        let (limit, line_id) = (self.limit, (self.key, self.cost));
        let id = *self.waiter.insert(self.join(booked));
        let mut alarm = Alarm::new(&limit.clock);
        poll_fn(|cx| {
            loop {
                let (mut wakeups, now) = (Wakeups::default(), limit.clock.now());
                let mut lines = limit.turns.0.lock();
                lines.waiters[id].waker = None;
                let own_turn =
                    lines.serve(line_id, id, self.rate.shape == Shape::Bucket, now, &mut wakeups);
                if let Some(answer) = lines.waiters[id].answer {
                    lines.waiters.remove(id);
                    self.waiter = None;
                    return Poll::Ready(answer);
                }
                lines.waiters[id].waker = Some(cx.waker().clone());
                drop(lines);
                ready!(alarm.poll(own_turn.unwrap_or_else(|| backstop(booked.at, now)), cx));
            }
        })
        .await
    }

    fn join(&self, booked: BookedTurn) -> NodeId {
        let mut wakeups = Wakeups::default();
        let Queues { lines, waiters, .. } = &mut *self.limit.turns.0.lock();
        let (line, id) =
            (lines.entry((self.key, self.cost)).or_default(), waiters.insert(Waiter::default()));
        let index = line.slots.partition_point(|slot| slot.at <= booked.at);
        if let Some(first) = line.waiters.front().filter(|_| index == 0) {
            wakeups.take(&mut waiters[first].waker);
        }
        line.slots.insert(index, booked);
        waiters.push_back(&mut line.waiters, id);
        id
    }

    /// Leaves the line, and gives the turn that is now spare.
    fn leave(&self, id: NodeId, state: &mut Queues, wakeups: &mut Wakeups) -> Option<BookedTurn> {
        let Queues { lines, waiters, .. } = state;
        let spare = waiters[id].answer.unwrap_or_else(|| {
            let line = lines.get_mut(&(self.key, self.cost))?;
            waiters.unlink(&mut line.waiters, id);
            let spare = line.slots.pop_back();
            match line.waiters.front() {
                Some(first) => wakeups.take(&mut waiters[first].waker),
                None => _ = lines.remove(&(self.key, self.cost)),
            }
            spare
        });
        wakeups.take(&mut waiters.remove(id).waker);
        spare
    }
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let mut wakeups = Wakeups::default();
        let mut lines = self.limit.turns.0.lock();
        let spare = self.waiter.and_then(|id| self.leave(id, &mut lines, &mut wakeups));
        lines.places -= 1;
        match lines.places_by_key.get_mut(&self.key) {
            Some(places) if *places > 1 => *places -= 1,
            _ => _ = lines.places_by_key.remove(&self.key),
        }
        if lines.places == 0 && lines.waiters.capacity() > 1_024 {
            *lines = Queues::default();
        }
        drop(lines);
        if let Some(slot) = spare {
            self.limit.refund_in_redis(self.key, &self.rate, self.cost, slot.receipt, true);
        }
    }
}
