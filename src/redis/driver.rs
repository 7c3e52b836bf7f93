//! The task that connects, sends batches, and notices when Redis goes and comes back.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::batch::{Batch, CallError};
use super::connection::{CONNECT_TIMEOUT, Connection};
use super::holdings::renewal;
use super::link::{Link, PendingOp, Recipient};
use super::wire::{OpKind, Records, RedisKey};
use crate::clock::nanos;

pub(crate) const TICK: Duration = Duration::from_millis(100);
const TICKS_TO_A_RENEWAL: u64 = 10;
/// Microseconds by which two clocks may drift apart in a tick.
const DRIFT: i64 = 10;

/// Redis serves no one else while it runs a batch. This many keys take about a millisecond.
const MAX_BATCH_KEYS: usize = 256;
/// With this many letters waiting, a second call keeps Redis busy while the first is read.
pub(super) const WORTH_A_SECOND_CALL: usize = 64;

pub(super) struct Driver {
    link: Arc<Link>,
    /// How far Redis's clock is ahead of ours at least, in microseconds. It is the most that was
    /// seen lately, as a slow reply makes it look less, and a cluster's clocks differ.
    lead: Option<i64>,
    was_down: bool,
    /// The key of the last call that failed.
    suspect: Option<RedisKey>,
}

impl Driver {
    pub(super) fn new(link: Arc<Link>) -> Self {
        Self { was_down: link.is_down(), link, lead: None, suspect: None }
    }

    fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.link) == 1
    }

    pub(super) async fn run(mut self) {
        while !self.is_abandoned() {
            let served = match self.connect().await {
                Ok(connection) => self.serve(connection).await,
                Err(trouble) => Err(trouble),
            };
            let Err(CallError { cause, key }) = served else { return };
            self.suspect = key.or(self.suspect.take());
            self.go_down(&cause);
            sleep(TICK).await;
        }
    }

    fn go_down(&mut self, cause: &str) {
        self.link.is_down.store(true, Relaxed);
        self.link.stats.failed();
        if !std::mem::replace(&mut self.was_down, true) {
            self.link.stats.went_down();
            let namespace = &*self.link.settings.namespace;
            tracing::warn!(
                namespace,
                cause,
                "Redis is not answering; each limit follows its failure policy"
            );
        }
        self.link.return_letters();
    }

    /// Connects, and makes sure that Redis takes writes. Requests wait only until their deadline.
    async fn connect(&mut self) -> Result<Connection, CallError> {
        let link = self.link.clone();
        let trouble = |cause: String| CallError { cause, key: None };
        let connecting = async {
            let attempt = link.settings.target.connect(link.settings.roots.as_ref());
            let connected = timeout(5 * CONNECT_TIMEOUT, attempt)
                .await
                .map_err(|error| trouble(error.to_string()))?;
            let connection = connected.map_err(|error| trouble(error.to_string()))?;
            self.probe(&connection).await.map(|()| connection)
        };
        let connection = match select(pin!(connecting), pin!(sleep(link.settings.timeout))).await {
            Either::Left((connected, _)) => connected,
            Either::Right(((), connecting)) => {
                // `go_down` needs `self`, which the attempt has. It follows if the attempt fails.
                link.is_down.store(true, Relaxed);
                link.return_letters();
                connecting.await
            }
        }?;

        if link.is_down() {
            link.tenants().for_each(|tenant| tenant.resume());
            self.renew();
            while let Some(batch) = self.next_batch(false) {
                self.note_time(batch.deliver(link.clone(), connection.clone()).await?);
            }
            link.is_down.store(false, Relaxed);
        }
        if std::mem::take(&mut self.was_down) {
            tracing::info!(namespace = &*link.settings.namespace, "Redis is answering again");
        }
        Ok(connection)
    }

    async fn probe(&mut self, connection: &Connection) -> Result<(), CallError> {
        let suspect = self.suspect.iter().map(|name| {
            // A key of no use, with the same tag, to which nothing but a write is done.
            let beside =
                RedisKey { space: self.link.heartbeat.space.clone(), key: name.key | 1 << 63 };
            PendingOp { operation: renewal(&beside), recipient: Recipient::Nobody }
        });
        let letters = suspect.chain([self.heartbeat()]).collect();
        self.lead = None;
        let batch = self.batch(letters);
        self.note_time(batch.deliver(self.link.clone(), connection.clone()).await?);
        self.suspect = None;
        Ok(())
    }

    fn heartbeat(&self) -> PendingOp {
        let link = Arc::downgrade(&self.link);
        let count = move |records: Option<Records>| {
            if let Some((link, records)) = link.upgrade().zip(records) {
                // A fall is followed one node a second, as after a restart the others are not back yet.
                let nodes = records[0].standing.remaining.max(link.nodes() - 1).clamp(1, 100_000);
                link.nodes.store(nodes, Relaxed);
            }
        };
        PendingOp {
            operation: renewal(&self.link.heartbeat),
            recipient: Recipient::Callback(Box::new(count)),
        }
    }

    fn renew(&self) {
        let renewals = self.link.holdings.lock().renewals();
        let others = renewals
            .into_iter()
            .filter(|renewal| renewal.asks[0].0.id() != self.link.heartbeat.id());
        others.for_each(|renewal| self.link.post_on_resuming(renewal, || ()));
        self.link.outbox.lock().letters.push_back(self.heartbeat());
    }

    fn note_time(&mut self, redis_time: u64) {
        let lead = (redis_time as i64).saturating_sub((self.link.clock.now() / 1_000) as i64);
        self.lead = self.lead.max(Some(lead));
    }

    /// Sends batches until one fails, or nothing is left that uses the store.
    async fn serve(&mut self, connection: Connection) -> Result<(), CallError> {
        let (mut ticker, mut ticks) = (interval(TICK), 0_u64);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut calls = FuturesUnordered::new();
        let mut may_overlap = false;
        loop {
            while calls.len() < 1 + usize::from(may_overlap)
                && let Some(batch) = self.next_batch(!calls.is_empty())
            {
                may_overlap = !self.link.is_cluster() && !batch.letters.iter().any(is_permit);
                calls.push(batch.deliver(self.link.clone(), connection.clone()));
            }
            let event = {
                let mut posted = pin!(self.link.posted.notified());
                std::future::poll_fn(|cx| match calls.poll_next_unpin(cx) {
                    Poll::Ready(Some(result)) => Poll::Ready(Event::Answered(result)),
                    _ if ticker.poll_tick(cx).is_ready() => Poll::Ready(Event::Tick),
                    _ => posted.as_mut().poll(cx).map(|()| Event::Posted),
                })
                .await
            };
            match event {
                Event::Posted => {}
                Event::Answered(result) => self.note_time(result?),
                Event::Tick
                    if self.is_abandoned() && self.link.outbox.lock().letters.is_empty() =>
                {
                    return Ok(());
                }
                Event::Tick => {
                    ticks += 1;
                    self.lead = self.lead.map(|lead| lead.saturating_sub(DRIFT));
                    self.link.tenants().for_each(|tenant| tenant.tick());
                    if ticks.is_multiple_of(TICKS_TO_A_RENEWAL) {
                        self.renew();
                    }
                }
            }
        }
    }

    /// Counts of permits must reach Redis one after another, so they never travel `beside` a call.
    fn next_batch(&mut self, beside: bool) -> Option<Batch> {
        self.link.return_overdue_letters();
        let mut outbox = self.link.outbox.lock();
        if beside && outbox.letters.len() < WORTH_A_SECOND_CALL {
            return None;
        }
        let mut keys = 0;
        let fitting = outbox.letters.iter().take_while(|letter| {
            let has_room = keys < MAX_BATCH_KEYS && !(beside && is_permit(letter));
            keys += letter.operation.asks.len();
            has_room
        });
        let count = Some(fitting.count()).filter(|count| *count > 0)?;
        let letters: Vec<_> = outbox.letters.drain(..count).collect();
        drop(outbox);
        Some(self.batch(letters))
    }

    fn batch(&self, mut letters: Vec<PendingOp>) -> Batch {
        if letters.iter().any(is_permit) {
            self.link
                .holdings
                .lock()
                .declare(letters.iter_mut().map(|letter| &mut letter.operation));
        }
        // Time in our own outbox says nothing of Redis's health, so each call has the whole time.
        let deadline = self.link.clock.now() + nanos(self.link.settings.timeout);
        let in_redis = self.lead.map(|lead| (deadline / 1_000).saturating_add_signed(lead));
        Batch {
            letters,
            deadline,
            deadline_in_redis: in_redis.unwrap_or(0),
            serial: self.link.serial.fetch_add(1, Relaxed),
        }
    }
}

enum Event {
    Answered(Result<u64, CallError>),
    Tick,
    Posted,
}

fn is_permit(letter: &PendingOp) -> bool {
    letter.operation.kind == OpKind::Permit
}

/// The runtime may shut down at any point. The next request then starts another driver.
impl Drop for Driver {
    fn drop(&mut self) {
        self.link.outbox.lock().driver = None;
        self.link.return_letters();
    }
}
