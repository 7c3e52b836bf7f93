//! Locks and atomics. Unit tests get loom's, which lets them try every interleaving.

use std::task::Waker;

pub(crate) use chosen::{Mutex, MutexGuard};
use smallvec::SmallVec;

#[cfg(not(test))]
mod chosen {

    use std::time::Duration;
    use std::{hint, thread};

    use spin::mutex::SpinMutex;
    pub(crate) use spin::mutex::SpinMutexGuard as MutexGuard;

    /// A lock for work that takes nanoseconds. Unlocking is a plain store, where the system's
    /// mutex needs a second atomic operation that is a quarter of a whole decision. It is not
    /// poisoned, as permits are returned while a handler's panic unwinds.
    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(SpinMutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(SpinMutex::new(value))
        }

        #[inline(always)]
        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.try_lock().unwrap_or_else(|| self.lock_contended())
        }

        /// Spins, then yields, then sleeps, so that a holder that was preempted gets to run.
        #[cold]
        fn lock_contended(&self) -> MutexGuard<'_, T> {
            let mut attempt = 0_u32;
            loop {
                match attempt {
                    ..7 => (0..1 << attempt).for_each(|_| hint::spin_loop()),
                    7..24 => thread::yield_now(),
                    _ => thread::sleep(Duration::from_micros(20)),
                }
                attempt = attempt.saturating_add(1);
                if !self.0.is_locked()
                    && let Some(guard) = self.0.try_lock()
                {
                    return guard;
                }
            }
        }
    }
}

#[cfg(test)]
mod chosen {
    pub(crate) use loom::sync::MutexGuard;
    pub(crate) use loom::sync::atomic::AtomicU64;

    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

/// Wakers that fire when this is dropped. Declare it before a lock's guard, so that they
/// fire after the unlock.
#[derive(Default)]
pub(crate) struct Wakeups(SmallVec<[Waker; 2]>);

impl Wakeups {
    pub(crate) fn take(&mut self, waker: &mut Option<Waker>) {
        self.0.extend(waker.take());
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
