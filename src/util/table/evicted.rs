//! A fixed-size memory of the throttled keys that had to be evicted.
//!
//! It is a Bloom filter of times: each of a key's cells holds at least the time at which the key
//! recovers. So it never frees a key early, but it may hold back a newcomer whose cells are all
//! taken. That happens to 0.2% of them once it holds a quarter as many keys as the table.

use super::slots::{scale, significant_bits};
use crate::time::{Span, Timestamp};
use crate::util::key_hash::KeyHash;

const CELLS_PER_KEY: usize = 4;
const HASHES: usize = 4;

#[derive(Clone, Debug)]
pub(super) struct EvictedKeys {
    /// Seconds since the Unix epoch.
    cells: Box<[u32]>,
    latest: u32,
}

fn time_of(second: u32) -> Timestamp {
    Timestamp::EPOCH + Span::secs(second.into())
}

impl EvictedKeys {
    pub(super) fn new(max_keys: usize) -> Self {
        Self { cells: vec![0; (max_keys * CELLS_PER_KEY).max(1_024)].into(), latest: 0 }
    }

    fn indices(&self, key: KeyHash) -> [usize; HASHES] {
        let mut hashes = fastrand::Rng::with_seed(significant_bits(key));
        std::array::from_fn(|_| scale(hashes.u64(..), self.cells.len()))
    }

    pub(super) fn remember(&mut self, key: KeyHash, recovers_at: Timestamp) {
        let second = recovers_at.since_epoch().div_ceil(Span::SECOND);
        let second = u32::try_from(second).unwrap_or(u32::MAX);
        self.latest = self.latest.max(second);
        for index in self.indices(key) {
            self.cells[index] = self.cells[index].max(second);
        }
    }

    pub(super) fn recovers_at(&self, key: KeyHash) -> Timestamp {
        time_of(self.indices(key).map(|index| self.cells[index]).into_iter().min().unwrap_or(0))
    }

    /// This also frees the few other keys that share this key's first cell.
    pub(super) fn forget(&mut self, key: KeyHash) {
        self.cells[self.indices(key)[0]] = 0;
    }

    pub(super) fn have_all_recovered(&self, now: Timestamp) -> bool {
        time_of(self.latest) <= now
    }
}
