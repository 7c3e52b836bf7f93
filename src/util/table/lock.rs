//! The lock of a shard. It spins, so no user's code may run while it is held.
//!
//! Unlocking is a plain store. The system's mutex needs a second atomic operation there, which is
//! about a tenth of a whole decision.

#[cfg(not(test))]
pub(crate) use spinning::{ShardGuard, ShardLock};

#[cfg(test)]
pub(crate) use crate::util::sync::{Mutex as ShardLock, MutexGuard as ShardGuard};

#[cfg(not(test))]
mod spinning {
    use std::time::Duration;
    use std::{hint, thread};

    use spin::mutex::SpinMutex;
    pub(crate) use spin::mutex::SpinMutexGuard as ShardGuard;

    #[derive(Debug)]
    pub(crate) struct ShardLock<T>(SpinMutex<T>);

    impl<T> ShardLock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(SpinMutex::new(value))
        }

        #[inline(always)]
        pub(crate) fn lock(&self) -> ShardGuard<'_, T> {
            self.0.try_lock().unwrap_or_else(|| self.lock_contended())
        }

        /// Spins, then yields, then sleeps, so that a holder that was preempted gets to run.
        #[cold]
        fn lock_contended(&self) -> ShardGuard<'_, T> {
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
