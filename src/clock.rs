//! Where the time comes from. Inside the crate it is nanoseconds since the Unix epoch.

use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000 * MILLISECOND;

/// Times and spans stop here (the year 2262), so that the sum of two cannot overflow.
pub(crate) const FOREVER: u64 = u64::MAX / 2;

#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_nanos().min(FOREVER.into()) as u64
}

fn since_epoch(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, nanos)
}

#[expect(clippy::disallowed_methods, reason = "this module is the clock")]
fn wall_time() -> SystemTime {
    SystemTime::now()
}

#[expect(clippy::disallowed_methods, reason = "this module is the clock")]
#[inline]
fn tokio_time() -> Instant {
    Instant::now()
}

/// A source of time. The default follows tokio's clock, so `tokio::time::pause` works.
///
/// A clock reads the date once and counts from there, so a step of the system clock neither
/// refills nor freezes a limit.
#[derive(Clone, Debug)]
pub struct Clock {
    start: u64,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Tokio(Instant),
    Manual(ManualClock),
    #[cfg(feature = "quanta")]
    Cpu(quanta::Clock, u64),
}

impl Default for Clock {
    fn default() -> Self {
        Self::starting_at(wall_time())
    }
}

impl Clock {
    /// Tokio's clock, with `date` as the present. For testing calendar windows on paused time.
    pub fn starting_at(date: SystemTime) -> Self {
        Self { start: since_epoch(date), source: Source::Tokio(tokio_time()) }
    }

    /// The CPU's cycle counter, which is quicker to read than the system's clock.
    ///
    /// The first one in a process blocks for up to 200 ms to calibrate. It ignores paused time,
    /// and drifts from the date by the error of that calibration.
    #[cfg(feature = "quanta")]
    pub fn cpu_counter() -> Self {
        let counter = quanta::Clock::new();
        let origin = counter.raw();
        Self { start: since_epoch(wall_time()), source: Source::Cpu(counter, origin) }
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> u64 {
        let elapsed = match &self.source {
            Source::Tokio(origin) => nanos(tokio_time().saturating_duration_since(*origin)),
            Source::Manual(clock) => clock.now(),
            #[cfg(feature = "quanta")]
            Source::Cpu(counter, origin) => counter.delta_as_nanos(*origin, counter.raw()),
        };
        self.start.saturating_add(elapsed).min(FOREVER)
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.source, Source::Manual(_))
    }

    /// A manual clock's time, which also rules in Redis.
    #[cfg(feature = "redis")]
    pub(crate) fn if_manual(&self) -> Option<u64> {
        self.is_manual().then(|| self.now())
    }

    /// `None` if `work` is not done by `deadline`.
    #[cfg(feature = "client")]
    pub(crate) async fn timeout_at<T>(
        &self,
        deadline: u64,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut alarm) =
            (std::pin::pin!(work), std::pin::pin!(self.sleep_until(deadline)));
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => alarm.as_mut().poll(cx).map(|()| None),
        })
        .await
    }

    pub(crate) async fn sleep_until(&self, deadline: u64) {
        loop {
            let (sample, now) = (tokio_time(), self.now());
            if now >= deadline {
                return;
            }
            if let Source::Manual(clock) = &self.source {
                clock.sleep_until(deadline).await;
            } else {
                tokio::time::sleep_until(sample + Duration::from_nanos(deadline - now)).await;
            }
        }
    }
}

/// A clock that moves only when told to, for tests and simulations. Clones share the time.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Manual>);

#[derive(Debug, Default)]
struct Manual {
    now: AtomicU64,
    /// By deadline, and then by a number of their own.
    sleepers: Mutex<BTreeMap<(u64, u64), Waker>>,
    sleeps: AtomicU64,
}

struct Sleeper<'a>(&'a ManualClock, (u64, u64));

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let _waker = self.0.sleepers().remove(&self.1);
    }
}

impl ManualClock {
    /// A clock that stands at the Unix epoch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves forward, and wakes the waiters whose time has come.
    pub fn advance(&self, by: Duration) {
        self.move_to(|now| (now + nanos(by)).min(FOREVER));
    }

    /// Jumps to `date`. Limits treat a step back as time standing still.
    pub fn set(&self, date: SystemTime) {
        self.move_to(|_| since_epoch(date));
    }

    fn sleepers(&self) -> MutexGuard<'_, BTreeMap<(u64, u64), Waker>> {
        self.0.sleepers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn move_to(&self, next: impl FnOnce(u64) -> u64) {
        let (mut sleepers, mut due) = (self.sleepers(), Vec::new());
        let now = next(self.now());
        self.0.now.store(now, Ordering::Release);
        while let Some(first) = sleepers.first_entry().filter(|first| first.key().0 <= now) {
            due.push(first.remove());
        }
        drop(sleepers);
        due.into_iter().for_each(Waker::wake);
    }

    fn now(&self) -> u64 {
        self.0.now.load(Ordering::Acquire)
    }

    async fn sleep_until(&self, deadline: u64) {
        let sleeper = Sleeper(self, (deadline, self.0.sleeps.fetch_add(1, Ordering::Relaxed)));
        poll_fn(|cx| {
            let mut sleepers = self.sleepers();
            if self.now() >= deadline {
                return Poll::Ready(());
            }
            sleepers.insert(sleeper.1, cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self { start: 0, source: Source::Manual(clock) }
    }
}

/// A sleep whose deadline can move between polls.
pub(crate) struct Alarm<'a> {
    clock: &'a Clock,
    set: Option<(u64, Sleep<'a>)>,
}

type Sleep<'a> = Pin<Box<dyn Future<Output = ()> + Send + Sync + 'a>>;

impl<'a> Alarm<'a> {
    pub(crate) fn new(clock: &'a Clock) -> Self {
        Self { clock, set: None }
    }

    pub(crate) fn poll(&mut self, deadline: u64, cx: &mut Context<'_>) -> Poll<()> {
        let mut sleep = match self.set.take() {
            Some((set_for, sleep)) if set_for == deadline => sleep,
            _ => Box::pin(self.clock.sleep_until(deadline)),
        };
        let rung = sleep.as_mut().poll(cx);
        if rung.is_pending() {
            self.set = Some((deadline, sleep));
        }
        rung
    }
}
