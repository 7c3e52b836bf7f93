//! Finds a layer's limits by number.
//!
//! Few admitted requests are ever refunded. With a number in place of an `Arc`, the rest touch no
//! reference count, which would be a quarter of their cost and shared between all threads.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use super::set::LimitSet;

static LISTED: RwLock<BTreeMap<u64, Weak<LimitSet>>> = RwLock::new(BTreeMap::new());

/// Keeps a stack in the directory until it is dropped.
#[derive(Debug)]
pub(crate) struct Listing {
    pub(crate) number: u64,
}

impl Listing {
    pub(crate) fn new(stack: &Arc<LimitSet>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        LISTED
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(number, Arc::downgrade(stack));
        Self { number }
    }

    /// `None` once the layer is gone, when no request is left to use a refund.
    pub(crate) fn find(number: u64) -> Option<Arc<LimitSet>> {
        LISTED.read().unwrap_or_else(PoisonError::into_inner).get(&number)?.upgrade()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LISTED.write().unwrap_or_else(PoisonError::into_inner).remove(&self.number);
    }
}
