//! Deciding a request in Redis.

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::limit::{Shared, standing};
use super::turns::{BookedTurn, QueueGuard};
use crate::clock::SECOND;
use crate::rate::charge::{Action, Charge, MaxWait, NEVER, Receipt, Verdict};
use crate::rate::set::{Charges, Step, Tally, rejection};
use crate::redis::link::{Failure, RedisAnswer};
use crate::redis::wire::{OpKind, Operation, Record, ReplyCode, micros};
use crate::rejection::{Reason, Rejection};

/// Positions in a request's charges.
type Indices = SmallVec<[usize; 4]>;

/// Other nodes can take a limit's room between two of our calls. This many for each limit, and
/// the request is refused.
const MAX_ROUNDS: usize = 8;

impl Shared {
    fn is_open(&self, charge: &Charge) -> bool {
        !charge.paid && !self.limit(charge).account.shadow
    }

    fn tally(&self, charges: &[Charge]) -> Tally {
        let mut tally = Tally::default();
        for charge in charges.iter().filter(|charge| self.is_open(charge)) {
            tally.add(charge.limit, self.limit(charge).account.tag.keyed, charge.verdict);
        }
        tally
    }

    fn refusal(&self, tally: &Tally, now: u64) -> Option<Rejection> {
        let (retry_at, limit, reason) = tally.standing_refusal()?;
        Some(rejection(&self.limits[limit as usize].account, reason, retry_at, now))
    }

    /// Settles what this node can by itself: impossible costs, known refusals, and leases.
    pub(super) fn decide_without_asking(
        &self,
        charges: &mut [Charge],
        patience: MaxWait,
        now: u64,
    ) -> Step {
        for charge in charges.iter_mut() {
            let limit = self.limit(charge);
            let terms = limit.terms(charge);
            if !charge.fits_under(terms) {
                charge.verdict = Verdict::Refuses { reason: Reason::TooLarge, retry_at: NEVER };
            } else if !limit.account.shadow {
                limit.consult_notes(charge, patience.under(terms), now);
            }
        }
        let Some(rejection) = self.refusal(&self.tally(charges), now) else {
            return if charges.iter().all(|charge| charge.paid) {
                Step::Admitted
            } else {
                Step::Queued(None)
            };
        };
        for charge in charges.iter_mut() {
            let limit = self.limit(charge);
            if std::mem::take(&mut charge.paid) {
                limit.refund(charge, charge.cost);
            }
            limit.recall_standing(charge, now);
        }
        Step::Refused(rejection)
    }

    /// The caller refunds whatever is paid if this fails.
    pub(super) async fn ask_redis(
        &self,
        charges: &mut Charges,
        patience: MaxWait,
        arrived: u64,
    ) -> Result<(), Rejection> {
        // Shadow limits go in the same batch, each on its own, and take a turn without waiting.
        let is_shadow = |charge: &Charge| {
            self.limit(charge).account.shadow && matches!(charge.verdict, Verdict::Fits)
        };
        let shadows: Vec<_> = (0..charges.len())
            .filter(|index| is_shadow(&charges[*index]))
            .map(|index| {
                (index, self.link.ask(self.decision(charges, &[index], patience, Some(index))))
            })
            .collect();
        let result = self.enforce(charges, patience, arrived).await;
        for (index, answer) in shadows {
            if let Ok(RedisAnswer { records, .. }) = answer.await {
                self.apply(&mut charges[index], &records[0], 0, self.clock.now());
            }
        }
        result
    }

    async fn enforce(
        &self,
        charges: &mut Charges,
        patience: MaxWait,
        arrived: u64,
    ) -> Result<(), Rejection> {
        // What the last verdicts call for, if it is to wait.
        let mut plan: Option<Tally> = None;
        for round in 0..MAX_ROUNDS * charges.len() {
            if charges.iter().all(|charge| !self.is_open(charge)) {
                return Ok(());
            }
            let waited = if round == 0 { 0 } else { self.clock.now().saturating_sub(arrived) };
            let patience = patience.after(waited);
            let action = |index: usize| {
                let charge = &charges[index];
                let keyed = self.limit(charge).account.tag.keyed;
                plan.as_ref().map_or(Action::Charge, |plan| plan.action(charge.limit, keyed))
            };
            let open = (0..charges.len()).filter(|index| self.is_open(&charges[*index]));
            let asked: Indices = open.filter(|index| action(*index) != Action::Leave).collect();
            let joining = asked.iter().copied().find(|index| action(*index) == Action::Join);
            let place = joining
                .map(|index| QueueGuard::take(self.limit(&charges[index]), &charges[index]))
                .transpose()?;

            // The rare ways are boxed, which keeps this future small.
            match self.ask_for(charges, &asked, patience, joining).await {
                Err(failure) => return Box::pin(self.fall_back(charges, patience, failure)).await,
                Ok(false) => {
                    let tally = self.tally(charges);
                    self.refusal(&tally, self.clock.now()).map_or(Ok(()), Err)?;
                    plan = Some(tally);
                }
                Ok(true) => {
                    plan = None;
                    if let Some((index, place)) = joining.zip(place) {
                        Box::pin(self.await_turn(&mut charges[index], place)).await;
                    }
                }
            }
        }
        let open = charges.iter().find(|charge| self.is_open(charge));
        open.map_or(Ok(()), |charge| {
            Err(rejection(&self.limit(charge).account, Reason::TimedOut, SECOND, 0))
        })
    }

    /// While it waits the turn is the line's, which gives back its last one if a waiter leaves.
    async fn await_turn(&self, charge: &mut Charge, place: QueueGuard<'_>) {
        let (Verdict::Waits { turn }, Receipt::Redis(receipt)) = (charge.verdict, charge.receipt)
        else {
            return;
        };
        charge.paid = false;
        if let Some(slot) = place.wait(BookedTurn { at: turn, receipt }).await {
            (charge.paid, charge.receipt) = (true, Receipt::Turn(slot.receipt));
        }
    }

    fn decision(
        &self,
        charges: &[Charge],
        asked: &[usize],
        patience: MaxWait,
        joining: Option<usize>,
    ) -> Operation {
        let ask = |index: &usize| {
            let charge = &charges[*index];
            let limit = self.limit(charge);
            let terms = limit.terms(charge);
            let max_wait = if charge.floor > 0 { 0 } else { patience.under(terms) };
            let ban = limit.account.ledger.ban();
            let numbers = [charge.floor, max_wait / 1_000, terms.max_wait / 1_000, micros(ban)];
            limit.ask(charge.key, &terms.rate, charge.cost, numbers, joining == Some(*index))
        };
        let mut operation =
            Operation { kind: OpKind::Decide, asks: SmallVec::with_capacity(asked.len()) };
        asked.iter().for_each(|index| operation.asks.push(ask(index)));
        operation
    }

    /// Charges all of `asked` or none, and says which.
    async fn ask_for(
        &self,
        charges: &mut [Charge],
        asked: &Indices,
        patience: MaxWait,
        joining: Option<usize>,
    ) -> Result<bool, Failure> {
        let whole = self.decision(charges, asked, patience, joining);
        let tag = |index: usize| whole.asks[index].0.tag();
        if self.link.is_cluster() && (1..asked.len()).any(|index| tag(index) != tag(0)) {
            let by_tag = (0..asked.len()).map(|index| (tag(index), asked[index])).collect();
            return Box::pin(self.ask_apart(charges, by_tag, patience, joining)).await;
        }
        let answer = self.link.ask(whole).await?;
        Ok(self.apply_all(charges, asked, &answer, patience))
    }

    /// A script reaches one slot only, so the slots are charged apart, and refunded if need be.
    async fn ask_apart(
        &self,
        charges: &mut [Charge],
        mut by_tag: Vec<(u64, usize)>,
        patience: MaxWait,
        joining: Option<usize>,
    ) -> Result<bool, Failure> {
        by_tag.sort_unstable();
        let groups: Vec<Indices> = by_tag
            .chunk_by(|a, b| a.0 == b.0)
            .map(|group| group.iter().map(|(_, index)| *index).collect())
            .collect();
        let asks = groups
            .iter()
            .map(|group| self.link.ask(self.decision(charges, group, patience, joining)));
        let answers = join_all(asks).await;
        let mut result = Ok(true);
        for (group, answer) in groups.iter().zip(answers) {
            let charged = answer.map(|answer| self.apply_all(charges, group, &answer, patience));
            result = result.and_then(|all| Ok(charged? && all));
        }
        for (_, index) in by_tag.iter().filter(|_| result != Ok(true)) {
            let charge = &mut charges[*index];
            if std::mem::take(&mut charge.paid) {
                self.limit(charge).refund(charge, charge.cost);
                charge.standing.remaining += charge.cost;
            }
        }
        result
    }

    fn apply_all(
        &self,
        charges: &mut [Charge],
        asked: &[usize],
        answer: &RedisAnswer,
        patience: MaxWait,
    ) -> bool {
        let now = self.clock.now();
        for (index, record) in asked.iter().zip(&answer.records) {
            let charge = &mut charges[*index];
            let max_wait = patience.under(self.limit(charge).terms(charge));
            self.apply(charge, record, max_wait, now);
        }
        answer.records[0].granted > 0
    }

    fn apply(&self, charge: &mut Charge, record: &Record, max_wait: u64, now: u64) {
        let (limit, at) = (self.limit(charge), now + record.after);
        charge.verdict = match record.code {
            ReplyCode::Fits | ReplyCode::Foreign => Verdict::Fits,
            ReplyCode::Waits => Verdict::Waits { turn: at },
            ReplyCode::Limited => Verdict::Refuses { reason: Reason::RateLimited, retry_at: at },
            ReplyCode::Banned => Verdict::Refuses { reason: Reason::Banned, retry_at: at },
        };
        (charge.paid, charge.receipt) = (record.granted > 0, Receipt::Redis(record.receipt));
        charge.standing = standing(record, now);
        limit.note_answer(charge, record, max_wait, now);
        limit.mirror(charge.key, limit.terms(charge), record, now);
    }
}
