//! The circuits of one layer as a gate: one for the service, or one for each key.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::circuit::{CallCounts, Circuit, Generation, Thresholds};
use crate::error::{ConfigError, check_name};
use crate::gate::gate::{Arrival, Entry, Environment, Gate};
use crate::key::source::KeySource;
use crate::key::value::Hashing;
use crate::limit_info::LimitInfo;
use crate::monitor::snapshot::{BreakerState, Describe, LimitSnapshot, Snapshot};
use crate::monitor::timer::{Classifier, Completion, Listener, RequestTimer};
use crate::outcome::{Outcome, Signal};
use crate::reason::Reason;
use crate::rejection::Rejection;
use crate::time::{Span, Timestamp};
use crate::util::key_hash::KeyHash;
use crate::util::table::eviction::{EvictionPolicy, EvictionRank};
use crate::util::table::sharded::Table;

/// A circuit takes some 250 bytes.
const MAX_KEYS: usize = 200_000;
/// A circuit that is not closed is forgotten once it has been ready for a probe this long.
const FORGOTTEN_AFTER: Span = Span::secs(600);

/// What a breaker's gate is made from.
pub(crate) struct BreakerSettings<R> {
    pub(crate) name: String,
    pub(crate) key: Option<KeySource<R>>,
    pub(crate) thresholds: Thresholds,
    /// Whether refusals by layers further in count as failures.
    pub(crate) counts_limiting: bool,
}

pub struct BreakerGate<R> {
    circuits: Arc<Circuits>,
    key: Option<KeySource<R>>,
}

impl<R> Clone for BreakerGate<R> {
    fn clone(&self) -> Self {
        Self { circuits: self.circuits.clone(), key: self.key.clone() }
    }
}

#[derive(Debug)]
struct Circuits {
    limit: Arc<LimitInfo>,
    classifier: Classifier,
    thresholds: Thresholds,
    counts_limiting: bool,
    table: Table<ForgetIdleCircuits>,
    changes: AtomicU64,
}

#[derive(Clone)]
struct ForgetIdleCircuits {
    closed_after: Span,
    others_after: Span,
}

impl EvictionPolicy for ForgetIdleCircuits {
    type Value = Option<Box<Circuit>>;

    fn rank(&self, circuit: &Self::Value, now: Timestamp) -> EvictionRank {
        let Some(circuit) = circuit else { return EvictionRank::Expired };
        let is_closed = circuit.state() == BreakerState::Closed;
        match circuit.used_at + if is_closed { self.closed_after } else { self.others_after } {
            expires_at if expires_at <= now => EvictionRank::Expired,
            expires_at => EvictionRank::Evictable { spent: (!is_closed).into(), expires_at },
        }
    }
}

impl Circuits {
    fn edit<T>(
        &self,
        key: KeyHash,
        now: Timestamp,
        edit: impl FnOnce(&mut Circuit, Timestamp) -> T,
    ) -> Option<T> {
        let (before, result, state) = self.table.edit(key, now, |circuit, now| {
            let circuit = circuit.get_or_insert_default();
            circuit.used_at = now;
            (circuit.state(), edit(circuit, now), circuit.state())
        })?;
        // Clients choose the keys, so those changes are logged ever more rarely.
        if state != before
            && (!self.limit.is_keyed || (self.changes.fetch_add(1, Relaxed) + 1).is_power_of_two())
        {
            let breaker = &*self.limit.name;
            match state {
                BreakerState::Open => tracing::warn!(breaker, "a circuit breaker has opened"),
                _ => tracing::info!(breaker, ?state, "a circuit breaker has changed state"),
            }
        }
        Some(result)
    }

    /// What a request counts as. `serves_others` says whether the service has served any lately.
    fn call_counts(&self, completion: &Completion, serves_others: bool) -> Option<CallCounts> {
        let is_slow = self.thresholds.slow.is_some_and(|slow| completion.latency() >= slow.after);
        let call = |has_failed: bool| {
            Some(CallCounts { calls: 1, failed: has_failed.into(), slow: is_slow.into() })
        };
        match (completion.outcome, completion.signal) {
            _ if completion.is_late_failure => Some(CallCounts { calls: 0, failed: 1, slow: 0 }),
            // One key's refusals must not cut off the other keys.
            (Some(Outcome::Refused { by_key }), _)
                if self.counts_limiting && (self.limit.is_keyed || !by_key) =>
            {
                call(true)
            }
            (Some(Outcome::Refused { .. }), _) => None,
            // A time-out outside the layer looks just like a client that hangs up. So a cancellation
            // is a failure only while nothing is served, or one client could cut off the rest.
            (None, signal) if signal == Signal::Ignore || serves_others => {
                call(false).filter(|_| is_slow)
            }
            // A 404 says nothing of load, but it does show that the service answers.
            (_, signal) => call(signal == Signal::Overload),
        }
    }
}

/// A call that a circuit has let in.
pub struct BreakerCall {
    circuits: Arc<Circuits>,
    key: KeyHash,
    generation: Generation,
}

impl Listener for BreakerCall {
    fn classifier(&self) -> &Classifier {
        &self.circuits.classifier
    }

    fn on_completion(&self, completion: Completion) {
        let circuits = &*self.circuits;
        circuits.edit(self.key, completion.now, |circuit, now| {
            if completion.signal == Signal::Served {
                circuit.served_at = now;
            }
            let call = circuits.call_counts(&completion, now < circuit.served_at + Span::SECOND);
            circuit.finish(&circuits.thresholds, self.generation, call, now);
        });
    }
}

impl<R: Send + 'static> BreakerGate<R> {
    pub(crate) fn new(
        settings: BreakerSettings<R>,
        environment: &Environment,
    ) -> Result<Self, ConfigError> {
        let BreakerSettings { name, key, thresholds, counts_limiting } = settings;
        check_name("name", &name)
            .and_then(|()| key.as_ref().map_or(Ok(()), KeySource::check))
            .and_then(|()| thresholds.check())
            .map_err(|error| error.in_limit(&name))?;
        let policy = ForgetIdleCircuits {
            closed_after: thresholds.window,
            others_after: thresholds.open_for + FORGOTTEN_AFTER,
        };
        let circuits = Circuits {
            limit: environment.limits.register("breaker", &name, key.is_some()),
            classifier: environment.classifier(),
            thresholds,
            counts_limiting,
            table: Table::new(if key.is_some() { MAX_KEYS } else { 1 }, policy),
            changes: 0.into(),
        };
        Ok(Self { circuits: circuits.into(), key })
    }

    fn decide(&self, head: &R, ticket: &mut Option<RequestTimer<BreakerCall>>) -> Entry<()> {
        let circuits = &self.circuits;
        let key = match self
            .key
            .as_ref()
            .map_or(Ok(KeyHash::NONE), |key| key.hash(head, Hashing::Secret))
        {
            Ok(key) => key,
            Err(error) => {
                return error.rejection(&circuits.limit).map_or(Entry::Admitted, Entry::from);
            }
        };
        let now = circuits.classifier.clock.now();
        match circuits.edit(key, now, |circuit, now| circuit.enter(&circuits.thresholds, now)) {
            Some(Ok(generation)) => Entry::admit(
                ticket,
                RequestTimer::start(
                    BreakerCall { circuits: circuits.clone(), key, generation },
                    now,
                ),
            ),
            Some(Err(wait)) => {
                Rejection::by(&circuits.limit, Reason::BreakerOpen, Some(wait)).into()
            }
            None => Entry::Admitted,
        }
    }
}

impl<R: Send + 'static> Gate for BreakerGate<R> {
    type Head = R;
    type Ticket = RequestTimer<BreakerCall>;
    /// A request waits only for its key's async work.
    type Wait = ();

    fn enter(
        &self,
        head: &mut R,
        _: Arrival<'_, R>,
        ticket: &mut Option<RequestTimer<BreakerCall>>,
    ) -> Entry<()> {
        if self.key.as_ref().is_some_and(KeySource::is_async) {
            Entry::Waiting(())
        } else {
            self.decide(head, ticket)
        }
    }

    async fn wait(
        &self,
        (): (),
        head: &mut R,
        _: Arrival<'_, R>,
        ticket: &mut Option<RequestTimer<BreakerCall>>,
    ) -> Entry<()> {
        if let Some(key) = &self.key {
            key.look_up(head).await;
        }
        self.decide(head, ticket)
    }
}

impl<R: 'static> Describe for BreakerGate<R> {
    fn describe(&self, snapshot: &mut Snapshot) {
        let Circuits { limit, table, .. } = &*self.circuits;
        let (mut worst, mut keys_held) = (BreakerState::Closed, 0);
        for mut shard in table.shards() {
            for circuit in shard.slots.iter_mut().filter_map(|slot| slot.value.as_ref()) {
                keys_held += u64::from(limit.is_keyed);
                if worst != BreakerState::Open && circuit.state() != BreakerState::Closed {
                    worst = circuit.state();
                }
            }
        }
        let keys_evicted = table.evictions();
        snapshot.limits.push(LimitSnapshot {
            breaker: Some(worst),
            keys_held,
            keys_evicted,
            ..LimitSnapshot::of(limit)
        });
    }
}

opaque_debug!(BreakerGate<R>, BreakerCall);
