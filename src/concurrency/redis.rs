//! Concurrency limits that all nodes share.
//!
//! A request first gets a permit of this node's own pool, with its queue and order, and then asks
//! Redis. So no more than a limit's worth of a node's requests ever ask at once.

use std::sync::Arc;

use smallvec::SmallVec;

use super::counts::{Blocked, Claim};
use super::pool::Pool;
use crate::clock::{MILLISECOND, SECOND};
use crate::error::ConfigError;
use crate::rate::charge::StoreFailure;
use crate::redis::holdings::{Holding, ask_permit};
use crate::redis::link::{Failure, Link, RedisAnswer};
use crate::redis::wire::{Keyspace, OpKind, Operation, RedisKey, ReplyCode};
use crate::rejection::{Reason, Rejection};

/// Other nodes' releases are not announced, so a queued request asks again after about this long.
const RETRY_EVERY: u64 = 20 * MILLISECOND;

#[derive(Debug)]
pub(crate) struct SharedPool {
    pub(crate) link: Arc<Link>,
    /// Of the total, and of the limit for each key.
    spaces: [Arc<Keyspace>; 2],
    on_failure: StoreFailure,
}

pub(crate) type Holdings = SmallVec<[Holding; 2]>;

impl SharedPool {
    pub(crate) fn new(
        link: Arc<Link>,
        pool: &Pool,
        on_failure: StoreFailure,
    ) -> Result<Self, ConfigError> {
        link.settings.check()?;
        let spaces = [
            link.keyspace("permits", &pool.tags[0].name)?,
            link.keyspace("permits", &pool.tags[1].name)?,
        ];
        Ok(Self { link, spaces, on_failure })
    }

    pub(crate) async fn acquire(
        &self,
        pool: &Pool,
        claim: &Claim,
        arrived: u64,
    ) -> Result<Holdings, Rejection> {
        loop {
            let blocked = match self.try_acquire(pool, claim).await? {
                Ok(holdings) => return Ok(holdings),
                Err(blocked) => blocked,
            };
            let (now, deadline) = (pool.clock.now(), arrived + pool.bounds().max_wait);
            if now >= deadline {
                let reason = if pool.bounds().length == 0 {
                    Reason::TooManyInFlight
                } else {
                    Reason::TimedOut
                };
                return Err(pool.rejection(claim, reason, blocked));
            }
            pool.clock
                .sleep_until(
                    deadline.min(now + fastrand::u64(RETRY_EVERY / 2..RETRY_EVERY * 3 / 2)),
                )
                .await;
        }
    }

    async fn try_acquire(
        &self,
        pool: &Pool,
        claim: &Claim,
    ) -> Result<Result<Holdings, Blocked>, Rejection> {
        // The key goes first: in a cluster the two are asked in turn, and a key that is over its
        // limit should not hold any of the total meanwhile.
        let per_key = claim.key.zip(pool.counts.key_limit(claim));
        let limits: SmallVec<[_; 2]> =
            (per_key.map(|(key, limit)| (key, Blocked { by_key: true, limit })).into_iter())
                .chain([(0, Blocked { by_key: false, limit: pool.counts.total_limit() })])
                .filter(|(_, limit)| limit.limit != u32::MAX)
                .collect();
        let mut holdings = Holdings::new();
        for limits in limits.chunks(if self.link.is_cluster() { 1 } else { 2 }) {
            let operation = |share: &dyn Fn(u64) -> u64| {
                let ask = |(key, Blocked { by_key, limit }): &(u64, Blocked)| {
                    let name =
                        RedisKey { space: self.spaces[usize::from(*by_key)].clone(), key: *key };
                    (name, ask_permit(claim.weight.into(), share((*limit).into())))
                };
                Operation { kind: OpKind::Permit, asks: limits.iter().map(ask).collect() }
            };
            let held = match self.link.ask(operation(&|limit| limit)).await {
                Ok(RedisAnswer { holding, records }) => holding.ok_or_else(|| {
                    records.iter().position(|record| record.code != ReplyCode::Fits).unwrap_or(0)
                }),
                Err(failure) => {
                    self.link.stats.fell_back();
                    let share = |limit: u64| {
                        (limit * 12 / (10 * self.link.nodes())).max(claim.weight.into())
                    };
                    match if failure == Failure::Foreign {
                        StoreFailure::Local
                    } else {
                        self.on_failure
                    } {
                        StoreFailure::Local => self.link.hold_locally(&operation(&share)),
                        StoreFailure::Allow => self.link.hold_locally(&operation(&|_| u64::MAX)),
                        StoreFailure::Refuse => {
                            return Err(Rejection::new(
                                &pool.tags[0],
                                Reason::Unavailable,
                                Some(SECOND),
                            ));
                        }
                    }
                }
            };
            match held {
                Ok(holding) => holdings.push(holding),
                Err(index) => return Ok(Err(limits[index].1)),
            }
        }
        Ok(Ok(holdings))
    }
}
