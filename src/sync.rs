//! Locks and atomics. Unit tests get loom's, which lets them try every interleaving.

#[cfg(test)]
use loom::sync as chosen;
#[cfg(not(test))]
use std::sync as chosen;
use std::sync::PoisonError;
use std::task::Waker;

pub(crate) use chosen::MutexGuard;
pub(crate) use chosen::atomic::AtomicU64;
use smallvec::SmallVec;

/// A mutex that ignores poisoning: permits are returned while a handler's panic unwinds.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(chosen::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(chosen::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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
