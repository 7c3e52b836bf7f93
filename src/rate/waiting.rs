//! A request between its arrival and its turn.

use std::borrow::{Borrow, BorrowMut};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::algorithm::counter::QuotaStatus;
use super::charge::{Charge, MaxWait, QuotaRef};
use super::decision::Decision;
use super::memory::queue::TIMER_SLACK;
use super::memory::store::WaiterStatus;
use super::set::{Charges, LimitSet, Step, rejection};
use crate::clock::{Alarm, MILLISECOND};
use crate::rejection::{Reason, Rejection};
use crate::util::list::NodeId;

/// A hiccup moves every turn back. It should not cost the last waiter its place.
const OVERTIME: u64 = 100 * MILLISECOND;

/// A place in one limit's line.
#[derive(Clone, Copy)]
pub(crate) struct QueuePosition {
    /// Which of the request's charges waits.
    pub(super) index: usize,
    pub(super) id: NodeId,
    /// The turn as foreseen on arrival.
    pub(super) turn: u64,
    pub(super) deadline: u64,
}

/// Dropping it before it has finished gives back the place and whatever was paid so far.
pub(crate) struct Waiting<S: Borrow<LimitSet> = Arc<LimitSet>, C: BorrowMut<Charges> = Charges> {
    stack: S,
    pub(crate) charges: C,
    place: Option<QueuePosition>,
    patience: MaxWait,
    pub(crate) arrived: u64,
    is_admitted: bool,
}

impl<S: Borrow<LimitSet>, C: BorrowMut<Charges>> Waiting<S, C> {
    pub(crate) fn new(
        stack: S,
        charges: C,
        place: Option<QueuePosition>,
        patience: MaxWait,
        arrived: u64,
    ) -> Self {
        Self { stack, charges, place, patience, arrived, is_admitted: false }
    }

    /// Waits in one line after another until every charge is paid or one is refused.
    pub(crate) async fn finish(&mut self) -> Result<(), Rejection> {
        let (stack, charges) = (self.stack.borrow(), self.charges.borrow_mut());
        let mut result = match &stack.remote {
            Some(remote) => remote.acquire(charges, self.patience, self.arrived).await,
            None => Ok(()),
        };
        while let Some(place) = self.place {
            let served = turn(stack, &charges[place.index], place).await;
            let now = stack.clock.now();
            let charge = &mut charges[place.index];
            let Some(standing) = served else {
                let account = stack.account(charge);
                let under = QuotaRef::exactly(account.ledger.terms(charge));
                let (_, fits_at) = account.ledger.peek(charge.key, &under, now);
                result = Err(rejection(account, Reason::TimedOut, fits_at, now));
                break;
            };
            (charge.standing, charge.paid, self.place) = (standing, true, None);
            let patience = self.patience.after(now.saturating_sub(self.arrived));
            match stack.decide(charges, patience, now) {
                Step::Admitted => {}
                Step::Refused(rejection) => result = Err(rejection),
                Step::Queued(place) => self.place = place,
            }
        }
        self.is_admitted = result.is_ok();
        self.give_back();
        result
    }

    fn give_back(&mut self) {
        if self.is_admitted {
            return;
        }
        let (stack, charges) = (self.stack.borrow(), self.charges.borrow_mut());
        if let Some(QueuePosition { index, id, .. }) = self.place.take() {
            let charge = &charges[index];
            stack.account(charge).ledger.abandon(charge.key, id, stack.clock.now());
        }
        for charge in charges.iter_mut().filter(|charge| charge.paid) {
            stack.refund(charge, charge.cost);
            charge.standing.remaining = charge.standing.remaining.saturating_add(charge.cost);
            charge.paid = false;
        }
    }
}

impl<S: Borrow<LimitSet>, C: BorrowMut<Charges>> Drop for Waiting<S, C> {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// When a waiter that is not first looks at its line. It is woken when it comes first; this is for
/// those ahead not being polled, and backs off so that a stall does not wake a line over and over.
pub(super) fn backstop(foreseen_turn: u64, now: u64) -> u64 {
    if now < foreseen_turn { foreseen_turn } else { now + (now - foreseen_turn).max(TIMER_SLACK) }
}

/// Waits until the charge is served, or `None` if its time runs out.
async fn turn(stack: &LimitSet, charge: &Charge, place: QueuePosition) -> Option<QuotaStatus> {
    let ledger = &stack.account(charge).ledger;
    let deadline = place.deadline.saturating_add(OVERTIME);
    let mut alarm = Alarm::new(&stack.clock);
    poll_fn(|cx| {
        loop {
            let now = stack.clock.now();
            let wake_at = match ledger.poll_turn(charge.key, place.id, now, cx.waker()) {
                WaiterStatus::Served(standing) => return Poll::Ready(Some(standing)),
                _ if now >= deadline => return Poll::Ready(None),
                WaiterStatus::First { at } => at,
                WaiterStatus::Behind => backstop(place.turn, now),
            };
            ready!(alarm.poll(wake_at.min(deadline), cx));
        }
    })
    .await
}

impl LimitSet {
    /// Decides, and waits if need be.
    pub(crate) async fn acquire(
        &self,
        charges: &mut Charges,
        patience: MaxWait,
    ) -> Result<Decision, Rejection> {
        let arrived = self.clock.now();
        let now = match self.decide(charges, patience, arrived) {
            Step::Admitted => arrived,
            Step::Refused(rejection) => return Err(rejection),
            Step::Queued(place) => {
                Waiting::new(self, &mut *charges, place, patience, arrived).finish().await?;
                self.clock.now()
            }
        };
        Ok(self.decision(charges, now, now.saturating_sub(arrived)))
    }
}
