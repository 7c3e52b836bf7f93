//! Circuit breakers: one for a service, or one for each key.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::circuit::{BreakerState, Circuit, Counts, Thresholds};
use crate::clock::SECOND;
use crate::concurrency::adaptive::controller::Signal;
use crate::error::ConfigError;
use crate::limit_info::LimitInfo;
use crate::monitor::snapshot::LimitSnapshot;
use crate::monitor::timer::{Classifier, Completion, Listener, RequestTimer};
use crate::outcome::Outcome;
use crate::rejection::{Reason, Rejection};
use crate::util::table::sharded::{EvictionPolicy, EvictionRank, Table};

/// A circuit is some 250 bytes.
const MAX_KEYS: usize = 200_000;
/// A circuit that is not closed is forgotten once it has been ready for a probe this long.
const FORGOTTEN_AFTER: u64 = 600 * SECOND;

#[derive(Debug)]
pub(crate) struct Breakers {
    pub(crate) tag: Arc<LimitInfo>,
    judge: Classifier,
    thresholds: Thresholds,
    counts_limiting: bool,
    table: Table<Option<Box<Circuit>>>,
    changes: AtomicU64,
}

impl EvictionPolicy<Option<Box<Circuit>>> for Breakers {
    fn worth(&self, circuit: &Option<Box<Circuit>>, now: u64) -> EvictionRank {
        let Some(circuit) = circuit else { return EvictionRank::Expired };
        let is_closed = circuit.state() == BreakerState::Closed;
        let life = if is_closed {
            self.thresholds.window
        } else {
            self.thresholds.open_for + FORGOTTEN_AFTER
        };
        match circuit.used_at.saturating_add(life) {
            expires_at if expires_at <= now => EvictionRank::Expired,
            expires_at => EvictionRank::Evictable { spent: (!is_closed).into(), expires_at },
        }
    }
}

impl Breakers {
    pub(crate) fn new(
        tag: Arc<LimitInfo>,
        judge: Classifier,
        thresholds: Thresholds,
        counts_limiting: bool,
    ) -> Result<Arc<Self>, ConfigError> {
        let table = Table::new(if tag.keyed { MAX_KEYS } else { 1 })?;
        Ok(Arc::new(Self {
            tag,
            judge,
            thresholds,
            counts_limiting,
            table,
            changes: AtomicU64::new(0),
        }))
    }

    fn with_circuit<T>(
        &self,
        key: u64,
        now: u64,
        work: impl FnOnce(&mut Circuit, u64) -> T,
    ) -> Option<T> {
        let (before, result, state) = self.table.edit(key, now, self, |circuit, now| {
            let circuit = circuit.get_or_insert_default();
            circuit.used_at = now;
            (circuit.state(), work(circuit, now), circuit.state())
        })?;
        // Clients choose the keys, and could otherwise fill the log.
        if state != before
            && (!self.tag.keyed || (self.changes.fetch_add(1, Relaxed) + 1).is_power_of_two())
        {
            match state {
                BreakerState::Open => {
                    tracing::warn!(breaker = &*self.tag.name, "a circuit breaker has opened")
                }
                _ => tracing::info!(
                    breaker = &*self.tag.name,
                    ?state,
                    "a circuit breaker has changed state"
                ),
            }
        }
        Some(result)
    }

    pub(crate) fn enter(self: &Arc<Self>, key: u64) -> Result<RequestTimer, Rejection> {
        let now = self.judge.clock.now();
        match self
            .with_circuit(key, now, |circuit, now| circuit.enter(&self.thresholds, now))
            .unwrap_or(Ok(0))
        {
            Ok(pass) => Ok(RequestTimer::start(self.clone(), [key, pass], now)),
            Err(wait) => Err(Rejection::new(&self.tag, Reason::BreakerOpen, Some(wait))),
        }
    }

    pub(crate) fn snapshot(&self) -> LimitSnapshot {
        let (mut worst, mut keys_held) = (BreakerState::Closed, 0);
        for mut shard in self.table.shards() {
            for circuit in shard.slots.iter_mut().filter_map(|slot| slot.value.as_ref()) {
                keys_held += u64::from(self.tag.keyed);
                if worst != BreakerState::Open && circuit.state() != BreakerState::Closed {
                    worst = circuit.state();
                }
            }
        }
        LimitSnapshot {
            breaker: Some(worst),
            keys_held,
            keys_evicted: self.table.evictions(),
            ..self.tag.snapshot()
        }
    }
}

impl Listener for Breakers {
    fn judge(&self) -> &Classifier {
        &self.judge
    }

    fn hear(&self, lap: Completion) {
        let is_slow = self.thresholds.slow.is_some_and(|(slow, _)| lap.latency() >= slow);
        let call =
            |failed: bool| Some(Counts { calls: 1, failed: failed.into(), slow: is_slow.into() });
        let counts = |serves_others: bool| match (lap.outcome, lap.signal) {
            _ if lap.is_late => Some(Counts { calls: 0, failed: 1, slow: 0 }),
            // One key's refusals must not cut off the others.
            (Some(Outcome::Refused { by_key }), _)
                if self.counts_limiting && (self.tag.keyed || !by_key) =>
            {
                call(true)
            }
            (Some(Outcome::Refused { .. }), _) => None,
            (None, signal) if signal == Signal::Ignore || serves_others => {
                call(false).filter(|_| is_slow)
            }
            // A 404 says nothing of load, but it does show that the service answers.
            (_, signal) => call(signal == Signal::Overload),
        };
        let [key, pass] = lap.note;
        self.with_circuit(key, lap.now, |circuit, now| {
            if lap.signal == Signal::Served {
                circuit.served_at = now;
            }
            // A time-out outside looks just like a client that hangs up, and that must not be able
            // to cut off everyone else.
            let call = counts(now < circuit.served_at + SECOND);
            circuit.finish(&self.thresholds, pass, call, now)
        });
    }
}
