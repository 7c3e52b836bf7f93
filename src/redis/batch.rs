//! One trip to Redis: letters in, answers out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use smallvec::smallvec;

use super::connection::Connection;
use super::link::{Failure, Link, PendingOp, Recipient, RedisAnswer};
use super::wire::{Ask, Call, OpKind, Operation, Records, RedisKey, ReplyCode};

/// Letters that travel together. Those that get no answer are told so when it is dropped.
pub(super) struct Batch {
    pub(super) letters: Vec<PendingOp>,
    /// On the link's clock.
    pub(super) deadline: u64,
    /// The same on Redis's clock, in microseconds, or 0 if that is not known yet.
    pub(super) deadline_in_redis: u64,
    pub(super) serial: u64,
}

/// A call that failed.
pub(super) struct CallError {
    pub(super) cause: String,
    /// In a cluster, Redis is up again only when this key's node answers.
    pub(super) key: Option<RedisKey>,
}

struct Unanswered(Vec<PendingOp>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|letter| letter.recipient.fail(Failure::Unanswered));
    }
}

impl Recipient {
    pub(super) fn fail(self, failure: Failure) {
        match self {
            Self::IfUnsent(then) if failure == Failure::NotSent => then(),
            Self::Nobody | Self::IfUnsent(_) => {}
            Self::Waiter(sender, _) => _ = sender.send(Err(failure)),
            Self::Callback(then) => then(None),
        }
    }
}

impl Batch {
    /// Gives Redis's time in microseconds.
    pub(super) async fn deliver(
        mut self,
        link: Arc<Link>,
        connection: Connection,
    ) -> Result<u64, CallError> {
        let letters = std::mem::take(&mut self.letters);
        if !link.is_cluster() {
            return self.call(&link, connection, letters).await;
        }
        let mut by_tag = BTreeMap::<_, Vec<_>>::new();
        for letter in letters {
            by_tag.entry(letter.operation.asks[0].0.tag()).or_default().push(letter);
        }
        let calls =
            by_tag.into_values().map(|letters| self.call(&link, connection.clone(), letters));
        join_all(calls).await.into_iter().try_fold(0, |latest, time| Ok(latest.max(time?)))
    }

    async fn call(
        &self,
        link: &Arc<Link>,
        mut connection: Connection,
        letters: Vec<PendingOp>,
    ) -> Result<u64, CallError> {
        let mut letters = Unanswered(letters);
        let mut call = Call::new(letters.0.len());
        let seats: Vec<_> = letters.0.iter().map(|letter| call.push(&letter.operation)).collect();
        let first = letters.0[0].operation.asks[0].0.clone();
        let serial = if link.is_cluster() { self.serial } else { 0 };
        if serial > 0 {
            let namespace = &link.settings.namespace;
            call.keys.push(format!(
                "weir:1:{namespace}:reply:{{{}}}:{:016x}",
                first.tag(),
                link.node
            ));
        }

        let input = call.input(self.deadline_in_redis, link.node, serial);
        let sent_at = link.clock.now();
        let patience = Duration::from_nanos(self.deadline.saturating_sub(sent_at));
        let reply = tokio::time::timeout(patience, connection.run_script(&call.keys, &input)).await;
        link.stats.called(link.clock.now().saturating_sub(sent_at));
        let read = match reply {
            Err(_) => Err("no answer in time".to_owned()),
            Ok(Err(error)) => Err(error.to_string()),
            Ok(Ok(reply)) => match call.read(&reply) {
                Some((time, Some(records))) => Ok((time, records)),
                // It answered in time, so its clock is further ahead than we knew. Nothing ran.
                Some((time, None)) if (1..time).contains(&self.deadline_in_redis) => {
                    letters.0.drain(..).for_each(|letter| letter.recipient.fail(Failure::NotSent));
                    return Ok(time);
                }
                _ => Err("the reply cannot be read".to_owned()),
            },
        };
        let (time, records) = read.map_err(|cause| {
            // Before the waiters hear of it, so that their next requests do not wait again.
            link.is_down.store(true, Relaxed);
            CallError { cause, key: Some(first) }
        })?;
        for (letter, seat) in letters.0.drain(..).zip(seats) {
            let records = seat.answer(&letter.operation, &records);
            answer(link, letter, records);
        }
        Ok(time)
    }
}

fn answer(link: &Arc<Link>, PendingOp { operation, recipient }: PendingOp, records: Records) {
    if records[0].code == ReplyCode::Foreign {
        if link.stats.found_foreign_state().is_power_of_two() {
            let keys = operation.asks.iter().map(|(name, _)| name.text()).collect::<Vec<_>>();
            tracing::error!(
                ?keys,
                "a Redis key holds something that is not a limit's state; it is limited in memory until it is deleted"
            );
        }
        return recipient.fail(Failure::Foreign);
    }
    match recipient {
        Recipient::Nobody | Recipient::IfUnsent(_) => {}
        Recipient::Callback(then) => then(Some(records)),
        Recipient::Waiter(sender, _) => {
            let is_held = operation.kind == OpKind::Permit && records[0].granted > 0;
            let holding = is_held.then(|| link.hold(&operation));
            if let Err(Ok(unheard)) = sender.send(Ok(RedisAnswer { records, holding })) {
                give_back(link, operation, &unheard.records);
            }
        }
    }
}

/// A request that left while its call was out must keep neither its charge nor its turn.
fn give_back(link: &Arc<Link>, operation: Operation, records: &Records) {
    if operation.kind == OpKind::Decide && records[0].granted > 0 {
        for ((name, ask), record) in operation.asks.into_iter().zip(records) {
            let refund = Ask { numbers: [record.receipt, 0, 0, 0], ..ask };
            link.post(Operation { kind: OpKind::Refund, asks: smallvec![(name, refund)] });
        }
    }
}
