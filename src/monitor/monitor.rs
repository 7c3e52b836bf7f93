//! One layer's counters, and the task that feeds its alert and metrics.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use thread_local::ThreadLocal;

use super::alert::Alert;
use super::histogram::Histogram;
use super::snapshot::Snapshot;
use super::top_keys::TopKeys;
use crate::clock::{Clock, MILLISECOND, SECOND};
use crate::error::ConfigError;

pub(super) const DEFAULT_WINDOW: u64 = 10 * SECOND;
const CHECKPOINTS_IN_A_WINDOW: u64 = 10;
const REPORT_EVERY: u64 = SECOND / 2;
const TOP_KEYS_HALF_LIFE: u64 = 60 * SECOND;
/// A busy thread reads the clock only once in this many requests.
const MAX_STRIDE: u64 = 128;

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Admitted,
    Refused,
    /// Refused because the alert fires. It is left out of the ratio, or the alert would never clear.
    Shed,
}

type Totals = [u64; 3];

/// Only its own thread writes it, so counting needs no atomic operation.
#[derive(Debug, Default)]
#[repr(align(64))]
struct ThreadCounts {
    events: [AtomicU64; 3],
    until_tick: AtomicU64,
    stride: AtomicU64,
    ticked_at: AtomicU64,
}

/// What a builder collects for a [`Monitor`].
#[derive(Debug, Default)]
pub(crate) struct Watchers {
    pub(crate) alert: Option<Alert>,
    pub(crate) top_keys: Option<usize>,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: Option<String>,
}

type Describe = Box<dyn Fn(&mut Snapshot) + Send + Sync>;

pub(crate) struct Monitor {
    itself: Weak<Self>,
    pub(crate) clock: Clock,
    threads: ThreadLocal<ThreadCounts>,
    history: Mutex<History>,
    pub(crate) waits: Histogram,
    watchers: Watchers,
    has_task: AtomicBool,
    /// Adds the gate's own part to a snapshot.
    describe: OnceLock<Describe>,
}

struct History {
    checkpoints: VecDeque<(u64, Totals)>,
    top_keys: Option<TopKeys>,
    halved_at: u64,
}

impl Monitor {
    pub(crate) fn new(clock: &Clock, watchers: Watchers) -> Result<Arc<Self>, ConfigError> {
        watchers.alert.as_ref().map_or(Ok(()), Alert::start_watching)?;
        let (now, top_keys) = (clock.now(), watchers.top_keys.map(TopKeys::new));
        Ok(Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            clock: clock.clone(),
            threads: ThreadLocal::new(),
            history: History { checkpoints: [(now, [0; 3])].into(), top_keys, halved_at: now }
                .into(),
            waits: Histogram::default(),
            watchers,
            has_task: AtomicBool::new(false),
            describe: OnceLock::new(),
        }))
    }

    pub(crate) fn describe_with(&self, describe: impl Fn(&mut Snapshot) + Send + Sync + 'static) {
        self.describe.get_or_init(|| Box::new(describe));
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn count(&self, event: Event) {
        let counts = self.threads.get_or_default();
        match counts.until_tick.load(Relaxed) {
            0 => self.tick(counts),
            left => counts.until_tick.store(left - 1, Relaxed),
        }
        let counter = &counts.events[event as usize];
        counter.store(counter.load(Relaxed) + 1, Relaxed);
    }

    pub(crate) fn count_key(&self, text: String) {
        self.history().top_keys.iter_mut().for_each(|top| top.count(text.clone()));
    }

    #[cold]
    fn tick(&self, counts: &ThreadCounts) {
        let now = self.clock.now();
        let is_busy = now < counts.ticked_at.swap(now, Relaxed) + 10 * MILLISECOND;
        let stride =
            if is_busy { (2 * counts.stride.load(Relaxed) + 1).min(MAX_STRIDE) } else { 0 };
        counts.stride.store(stride, Relaxed);
        counts.until_tick.store(stride, Relaxed);
        if let Ok(mut history) = self.history.try_lock() {
            self.checkpoint(&mut history, now);
        }
        self.start_task();
    }

    fn window(&self) -> u64 {
        self.watchers.alert.as_ref().map_or(DEFAULT_WINDOW, |alert| alert.window)
    }

    fn totals(&self) -> Totals {
        std::array::from_fn(|event| {
            self.threads.iter().map(|counts| counts.events[event].load(Relaxed)).sum()
        })
    }

    fn checkpoint(&self, history: &mut History, now: u64) {
        let checkpoints = &mut history.checkpoints;
        if checkpoints
            .back()
            .is_none_or(|(time, _)| now >= time + self.window() / CHECKPOINTS_IN_A_WINDOW)
        {
            checkpoints.push_back((now, self.totals()));
            checkpoints.retain(|(time, _)| time + self.window() >= now);
        }
        if let Some(top_keys) = &mut history.top_keys {
            let halvings = now.saturating_sub(history.halved_at) / TOP_KEYS_HALF_LIFE;
            (0..halvings.min(64)).for_each(|_| top_keys.halve());
            history.halved_at += halvings * TOP_KEYS_HALF_LIFE;
        }
    }

    /// The totals, and the requests and refusals of the window.
    fn recent(&self) -> (Totals, u64, u64) {
        let mut history = self.history();
        self.checkpoint(&mut history, self.clock.now());
        let totals = self.totals();
        let before = history.checkpoints.front().map_or(totals, |(_, before)| *before);
        let [admitted, refused, _] =
            std::array::from_fn(|event| totals[event].saturating_sub(before[event]));
        (totals, admitted + refused, refused)
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let ([admitted, refused, shed], recent, recently_refused) = self.recent();
        let mut snapshot = Snapshot {
            admitted,
            refused: refused + shed,
            refusal_ratio: recently_refused as f64 / recent.max(1) as f64,
            waits: self.waits.snapshot(),
            top_refused: self.history().top_keys.as_ref().map(TopKeys::top).unwrap_or_default(),
            is_alerting: self.watchers.alert.as_ref().is_some_and(Alert::is_firing),
            ..Snapshot::default()
        };
        if let Some(describe) = self.describe.get() {
            describe(&mut snapshot);
        }
        snapshot
    }

    fn start_task(&self) {
        /// The runtime may shut down, and then the next request starts another task.
        struct Running(Weak<Monitor>);

        impl Drop for Running {
            fn drop(&mut self) {
                self.0.upgrade().inspect(|monitor| monitor.has_task.store(false, Relaxed));
            }
        }

        let is_needed = self.watchers.alert.is_some();
        #[cfg(feature = "metrics")]
        let is_needed = is_needed || self.watchers.metrics.is_some();
        if is_needed
            && !self.has_task.load(Relaxed)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.has_task.swap(true, Relaxed)
        {
            #[cfg(feature = "metrics")]
            if let Some(layer) = &self.watchers.metrics {
                super::export::forward_waits(layer, &self.waits);
            }
            let (running, clock) = (Running(self.itself.clone()), self.clock.clone());
            runtime.spawn(async move {
                while running.0.upgrade().map(|monitor| monitor.report()).is_some() {
                    clock.sleep_until(clock.now() + REPORT_EVERY).await;
                }
            });
        }
    }

    fn report(&self) {
        if let Some(alert) = &self.watchers.alert {
            let (_, requests, refused) = self.recent();
            alert.update(requests, refused);
        }
        #[cfg(feature = "metrics")]
        if let Some(layer) = &self.watchers.metrics {
            super::export::publish(layer, &self.snapshot());
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.watchers.alert.iter().for_each(Alert::stop_watching);
    }
}

opaque_debug!(Monitor);
