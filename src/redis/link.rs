//! A node's side of a store: the outbox, and what is known of Redis's health.

use std::collections::VecDeque;
use std::future::Future;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use tokio::runtime::{Handle, Id};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::driver::{Driver, WORTH_A_SECOND_CALL};
use super::holdings::{Holding, Holdings};
use super::store::LinkSettings;
use super::wire::{Keyspace, Operation, Records, RedisKey};
use crate::clock::{Clock, nanos};
use crate::error::{ConfigError, require};
use crate::key::value::KeyWriter;
use crate::monitor::store::StoreStats;
use crate::util::sync::Mutex;

/// With this many operations unsent, Redis is not keeping up, and further ones fail at once.
const MAX_OUTBOX: usize = 1 << 18;

/// Why Redis gave no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// It never saw the operation.
    NotSent,
    /// It may have run it.
    Unanswered,
    /// What is under the key is not ours.
    Foreign,
}

pub(crate) struct RedisAnswer {
    pub(crate) records: Records,
    /// For permits that were granted.
    pub(crate) holding: Option<Holding>,
}

pub(super) enum Recipient {
    Nobody,
    /// Called if Redis never sees the operation.
    IfUnsent(Box<dyn FnOnce() + Send + Sync>),
    /// With the time at which it was posted.
    Waiter(oneshot::Sender<Result<RedisAnswer, Failure>>, u64),
    Callback(Box<dyn FnOnce(Option<Records>) + Send + Sync>),
}

pub(super) struct PendingOp {
    pub(super) operation: Operation,
    pub(super) recipient: Recipient,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) letters: VecDeque<PendingOp>,
    /// The runtime on which the driver runs.
    pub(super) driver: Option<Id>,
}

/// Limits that have work to do between requests.
pub(crate) trait TickHook: Send + Sync {
    /// About every 100 ms while Redis is up.
    fn tick(&self);

    /// Redis answers again. What is posted here reaches it before any new decision.
    fn resume(&self);
}

pub(crate) struct Link {
    pub(crate) settings: LinkSettings,
    /// Real time, whatever clocks the limits use.
    pub(super) clock: Clock,
    pub(super) node: u64,
    pub(super) outbox: Mutex<Outbox>,
    pub(super) posted: Notify,
    pub(super) holdings: Mutex<Holdings>,
    tenants: Mutex<Vec<Weak<dyn TickHook>>>,
    keyspaces: Mutex<Vec<Weak<Keyspace>>>,
    /// Where each node holds one permit, so that they can be counted.
    pub(super) heartbeat: RedisKey,
    pub(super) nodes: AtomicU64,
    pub(super) serial: AtomicU64,
    pub(super) is_down: AtomicBool,
    pub(crate) stats: StoreStats,
}

impl Link {
    pub(super) fn new(settings: LinkSettings) -> Self {
        let salt = KeyWriter::stable().hash(&settings.namespace);
        let space = Keyspace { prefix: format!("weir:1:{}:nodes", settings.namespace), salt };
        let heartbeat = RedisKey { space: space.into(), key: 0 };
        let mut holdings = Holdings::default();
        holdings.add(&heartbeat, 1);
        Self {
            settings,
            clock: Clock::default(),
            // Seeded by the system, so that processes started together differ. Lua keeps 53 bits.
            node: ahash::RandomState::new().hash_one(0) >> 11,
            outbox: Mutex::default(),
            posted: Notify::new(),
            holdings: Mutex::new(holdings),
            tenants: Mutex::default(),
            keyspaces: Mutex::default(),
            heartbeat,
            nodes: AtomicU64::new(1),
            serial: AtomicU64::new(1),
            is_down: AtomicBool::new(false),
            stats: StoreStats::default(),
        }
    }

    /// Claims the keys of the limit `name`, of the `kind` "rate" or "permits".
    pub(crate) fn keyspace(&self, kind: &str, name: &str) -> Result<Arc<Keyspace>, ConfigError> {
        let prefix = format!("weir:1:{}:{kind}:{name}", self.settings.namespace);
        let mut keyspaces = self.keyspaces.lock();
        keyspaces.retain(|space| space.strong_count() > 0);
        let taken = keyspaces.iter().filter_map(Weak::upgrade).find(|space| space.prefix == prefix);
        if let Some(space) = taken.clone().filter(|_| self.settings.is_for_rules) {
            return Ok(space);
        }
        require(
            taken.is_none(),
            "another layer on this store has a limit of this name, and they would share counters; \
             rename one, or clone the layer to share them",
        )
        .map_err(|error| error.in_limit(name))?;
        let space = Arc::new(Keyspace { prefix, salt: self.heartbeat.space.salt });
        keyspaces.push(Arc::downgrade(&space));
        Ok(space)
    }

    pub(crate) fn add_tenant(&self, tenant: Weak<dyn TickHook>) {
        let mut tenants = self.tenants.lock();
        tenants.retain(|tenant| tenant.strong_count() > 0);
        tenants.push(tenant);
    }

    pub(super) fn tenants(&self) -> impl Iterator<Item = Arc<dyn TickHook>> + use<> {
        self.tenants.lock().clone().into_iter().filter_map(|tenant| tenant.upgrade())
    }

    pub(super) fn return_letters(&self) {
        let letters = std::mem::take(&mut self.outbox.lock().letters);
        letters.into_iter().for_each(|letter| letter.recipient.fail(Failure::NotSent));
    }

    /// Turns away requests that have waited here for a whole time-out, as in a flood.
    pub(super) fn return_overdue_letters(&self) {
        let oldest = self.clock.now().saturating_sub(nanos(self.settings.timeout));
        let is_overdue = |letter: &&PendingOp| match letter.recipient {
            Recipient::Waiter(_, posted_at) => posted_at < oldest,
            _ => false,
        };
        let mut outbox = self.outbox.lock();
        let count = outbox.letters.iter().take_while(is_overdue).count();
        let overdue: Vec<_> = outbox.letters.drain(..count).collect();
        drop(outbox);
        overdue.into_iter().for_each(|letter| letter.recipient.fail(Failure::NotSent));
    }

    /// How many nodes use the namespace, as last counted.
    pub(crate) fn nodes(&self) -> u64 {
        self.nodes.load(Relaxed)
    }

    pub(crate) fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.settings.is_cluster()
    }

    /// Sends `operation` now, whether or not the answer is awaited.
    pub(crate) fn ask(
        self: &Arc<Self>,
        operation: Operation,
    ) -> impl Future<Output = Result<RedisAnswer, Failure>> + use<> {
        let (sender, answer) = oneshot::channel();
        let driver = self.send(operation, Recipient::Waiter(sender, self.clock.now()));
        let patience = self.settings.timeout.saturating_mul(2);
        async move {
            // The driver keeps the time, but another runtime may be blocked or left idle.
            let answer = if Handle::try_current().is_ok_and(|ours| Some(ours.id()) != driver) {
                Box::pin(timeout(patience, answer)).await.map_err(|_| Failure::Unanswered)?
            } else {
                answer.await
            };
            answer.unwrap_or(Err(Failure::NotSent))
        }
    }

    /// The operation is dropped if Redis is down.
    pub(crate) fn post(self: &Arc<Self>, operation: Operation) {
        self.send(operation, Recipient::Nobody);
    }

    /// Calls `if_unsent`, now or later, if Redis never sees the operation.
    pub(crate) fn post_or(
        self: &Arc<Self>,
        operation: Operation,
        if_unsent: impl Fn() + Clone + Send + Sync + 'static,
    ) {
        if self.send(operation, Recipient::IfUnsent(Box::new(if_unsent.clone()))).is_none() {
            if_unsent();
        }
    }

    /// Calls `then` on the driver's task, or drops it if the operation was not sent.
    pub(crate) fn post_then(
        self: &Arc<Self>,
        operation: Operation,
        then: impl FnOnce(Option<Records>) + Send + Sync + 'static,
    ) -> bool {
        self.send(operation, Recipient::Callback(Box::new(then))).is_some()
    }

    /// For [`TickHook::resume`], when requests still take Redis to be down.
    pub(crate) fn post_on_resuming(
        &self,
        operation: Operation,
        if_unsent: impl FnOnce() + Send + Sync + 'static,
    ) {
        let recipient = Recipient::IfUnsent(Box::new(if_unsent));
        self.outbox.lock().letters.push_back(PendingOp { operation, recipient });
    }

    /// Gives the runtime of the driver that will send it, if one will.
    fn send(self: &Arc<Self>, operation: Operation, recipient: Recipient) -> Option<Id> {
        let mut outbox = self.outbox.lock();
        // The driver starts on first use, and again if its runtime has gone.
        let runtime = outbox.driver.is_none().then(Handle::try_current).and_then(Result::ok);
        outbox.driver = outbox.driver.or(runtime.as_ref().map(Handle::id));
        let driver = outbox.driver.filter(|_| !self.is_down() && outbox.letters.len() < MAX_OUTBOX);
        let is_sent = driver.is_some();
        let was_empty = outbox.letters.is_empty();
        if is_sent {
            outbox.letters.push_back(PendingOp { operation, recipient });
        }
        let fills_a_batch = outbox.letters.len() == WORTH_A_SECOND_CALL;
        drop(outbox);
        if let Some(runtime) = runtime {
            runtime.spawn(Driver::new(self.clone()).run());
        } else if is_sent && (was_empty || fills_a_batch) {
            self.posted.notify_one();
        }
        driver
    }
}

opaque_debug!(Link);
