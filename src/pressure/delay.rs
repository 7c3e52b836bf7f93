//! Sheds by how long tasks wait for the runtime.
//!
//! A handler that burns CPU without awaiting makes requests wait in the runtime and the sockets.
//! So a request now and then sends a probe through the run queue. Once probes have been late for
//! a while, requests that arrive while one is overdue are refused. Refusing is quick, so the queue
//! empties, the probe arrives, and admission resumes: the share that is shed finds itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::clock::{Clock, MILLISECOND, SECOND};
use crate::priority::Priority;

pub(crate) const DEFAULT_MAX_DELAY: u64 = 10 * MILLISECOND;
/// A single stall is not overload. Probes must be late this many times running, for this long.
const STANDING: (u64, u64) = (3, SECOND / 4);
/// Shedding stays ready for this long after its last refusal.
const COOL_DOWN: u64 = SECOND;
const PROBE_GAP: u64 = MILLISECOND;

#[derive(Debug)]
pub(crate) struct SchedulingDelay {
    clock: Clock,
    max_delay: u64,
    /// When the probe that is out was sent, or 0.
    sent_at: AtomicU64,
    next_probe_at: AtomicU64,
    late_since: AtomicU64,
    late_probes: AtomicU64,
    sheds_until: AtomicU64,
    has_warned: AtomicBool,
}

/// Reports when it is dropped, so also if the runtime shuts down.
struct Probe(Arc<SchedulingDelay>);

impl SchedulingDelay {
    pub(crate) fn new(clock: &Clock, max_delay: u64) -> Arc<Self> {
        let [sent_at, next_probe_at, late_since, late_probes, sheds_until] = Default::default();
        Arc::new(Self {
            clock: clock.clone(),
            max_delay,
            sent_at,
            next_probe_at,
            late_since,
            late_probes,
            sheds_until,
            has_warned: false.into(),
        })
    }

    pub(crate) fn sheds(self: &Arc<Self>, priority: Priority, now: u64) -> bool {
        let sent_at = self.sent_at.load(Relaxed);
        if sent_at == 0 {
            if now >= self.next_probe_at.load(Relaxed) && !self.clock.is_manual() {
                self.send_probe(now);
            }
            return false;
        }
        // Each priority bears twice the delay of the one below.
        let is_overdue = now.saturating_sub(sent_at) > (self.max_delay << priority as u32) / 2;
        let sheds = is_overdue && now < self.sheds_until.load(Relaxed);
        if sheds {
            self.sheds_until.store(now + COOL_DOWN, Relaxed);
        }
        sheds
    }

    fn send_probe(self: &Arc<Self>, now: u64) {
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if self.sent_at.compare_exchange(0, now, Relaxed, Relaxed).is_ok() => {
                let probe = Probe(self.clone());
                runtime.spawn(async move {
                    // A new task jumps the queue. One that yields goes behind all that are ready.
                    tokio::task::yield_now().await;
                    drop(probe);
                });
            }
            Err(_) if !self.has_warned.swap(true, Relaxed) => {
                tracing::warn!(
                    "there is no tokio runtime, so nothing is shed for scheduling delay"
                );
            }
            _ => {}
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let gauge = &*self.0;
        let (now, sent_at) = (gauge.clock.now(), gauge.sent_at.load(Relaxed));
        if now.saturating_sub(sent_at) <= gauge.max_delay {
            gauge.late_probes.store(0, Relaxed);
        } else {
            // An idle gap between two late probes is no standing backlog.
            if sent_at > gauge.next_probe_at.load(Relaxed) + gauge.max_delay {
                gauge.late_probes.store(0, Relaxed);
            }
            let late = gauge.late_probes.fetch_add(1, Relaxed) + 1;
            if late == 1 {
                gauge.late_since.store(sent_at, Relaxed);
            }
            let stands = late >= STANDING.0 && now >= gauge.late_since.load(Relaxed) + STANDING.1;
            if stands && gauge.sheds_until.swap(now + COOL_DOWN, Relaxed) < now {
                tracing::warn!(
                    delay_ms = (now - sent_at) / MILLISECOND,
                    "tasks wait too long for the runtime; shedding load"
                );
            }
        }
        gauge.next_probe_at.store(sent_at.saturating_add(PROBE_GAP).max(now), Relaxed);
        gauge.sent_at.store(0, Relaxed);
    }
}
