//! One trip to Redis: operations in, replies out.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;

use super::command::{Failure, Operation, RedisKey, ReplyCode};
use super::connection::Connection;
use super::link::{Link, PendingOp};
use super::wire::{Call, CallHeader};
use crate::time::Timestamp;

/// Operations that travel together.
pub(super) struct Batch {
    pub(super) operations: Vec<PendingOp>,
    /// On the link's clock.
    pub(super) deadline: Timestamp,
    /// The same in microseconds on Redis's clock, or 0 if that clock is not known yet.
    pub(super) deadline_in_redis: u64,
    pub(super) serial: u64,
}

pub(super) struct CallError {
    pub(super) cause: String,
    /// In a cluster, Redis is up again only when this key's node answers.
    pub(super) key: Option<RedisKey>,
}

/// Operations that have been sent. Those that are left when it is dropped have gone unanswered.
struct Sent(Vec<PendingOp>);

impl Drop for Sent {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|pending| pending.complete(Err(Failure::Unanswered)));
    }
}

impl Batch {
    /// Returns Redis's time in microseconds.
    pub(super) async fn deliver(
        mut self,
        link: Arc<Link>,
        connection: Connection,
    ) -> Result<u64, CallError> {
        let operations = mem::take(&mut self.operations);
        if !link.is_cluster() {
            return self.call(&link, connection, operations).await;
        }
        let mut by_tag = BTreeMap::<_, Vec<_>>::new();
        for pending in operations {
            by_tag.entry(pending.operation.first_key().tag()).or_default().push(pending);
        }
        let calls =
            by_tag.into_values().map(|operations| self.call(&link, connection.clone(), operations));
        join_all(calls).await.into_iter().try_fold(0, |latest, time| Ok(latest.max(time?)))
    }

    async fn call(
        &self,
        link: &Link,
        mut connection: Connection,
        operations: Vec<PendingOp>,
    ) -> Result<u64, CallError> {
        let mut sent = Sent(operations);
        let mut call = Call::new(sent.0.len());
        let positions: Vec<_> =
            sent.0.iter().map(|pending| call.push(&pending.operation)).collect();
        let first = sent.0[0].operation.first_key().clone();
        let serial = if link.is_cluster() { self.serial } else { 0 };
        if serial > 0 {
            let (namespace, tag) = (&link.node.namespace, first.tag());
            call.keys.push(format!("weir:1:{namespace}:reply:{{{tag}}}:{:016x}", link.id));
        }

        let input =
            call.input(CallHeader { deadline: self.deadline_in_redis, node: link.node.id, serial });
        let sent_at = link.clock.now();
        let script = connection.run_script(&call.keys, &input);
        let reply = tokio::time::timeout((self.deadline - sent_at).into(), script).await;
        link.stats.called(link.clock.now() - sent_at);
        let read = match reply {
            Err(_) => Err("no answer in time".to_owned()),
            Ok(Err(error)) => Err(error.to_string()),
            Ok(Ok(reply)) => match call.read(&reply) {
                Some((time, Some(records))) => Ok((time, records)),
                // Redis took the deadline to have passed, and ran nothing. Yet it answered in time,
                // so its clock is only further ahead than we knew.
                Some((time, None)) if (1..time).contains(&self.deadline_in_redis) => {
                    sent.0.drain(..).for_each(|pending| pending.complete(Err(Failure::NotSent)));
                    return Ok(time);
                }
                _ => Err("the reply cannot be read".to_owned()),
            },
        };
        let (time, reply) = read.map_err(|cause| {
            // This is set before the waiters hear of it, so that their next requests do not wait again.
            link.is_down.store(true, Relaxed);
            CallError { cause, key: Some(first) }
        })?;
        for (pending, position) in sent.0.drain(..).zip(positions) {
            let records = position.records(&pending.operation, &reply);
            if records[0].code == ReplyCode::Foreign {
                report_foreign_state(link, &pending.operation);
                pending.complete(Err(Failure::Foreign));
            } else {
                pending.complete(Ok(records));
            }
        }
        Ok(time)
    }
}

fn report_foreign_state(link: &Link, operation: &Operation) {
    if link.stats.found_foreign_state().is_power_of_two() {
        let keys = operation.0.iter().map(|(key, _)| key.text()).collect::<Vec<_>>();
        tracing::error!(
            ?keys,
            "a Redis key holds something that is not a limit's state; it is limited in memory until it is deleted"
        );
    }
}
