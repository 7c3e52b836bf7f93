//! A fixed-size memory of the throttled keys that had to be evicted.
//!
//! It is a Bloom filter of times: a key's cells hold at least the time at which it recovers.
//! So it never frees a key early, and may wrongly hold back a newcomer whose cells are all
//! taken: 0.2% of them once a quarter of a table's worth of throttled keys is in it.

use super::slots::{scale, significant};
use crate::clock::SECOND;

const CELLS_PER_KEY: usize = 4;
const HASHES: usize = 4;

#[derive(Debug)]
pub(super) struct Evicted {
    /// Seconds since the Unix epoch.
    cells: Box<[u32]>,
    latest: u32,
}

impl Evicted {
    pub(super) fn new(max_keys: usize) -> Self {
        Self { cells: vec![0; (max_keys * CELLS_PER_KEY).max(1_024)].into(), latest: 0 }
    }

    fn indices(&self, key: u64) -> [usize; HASHES] {
        let mut hashes = fastrand::Rng::with_seed(significant(key));
        std::array::from_fn(|_| scale(hashes.u64(..), self.cells.len()))
    }

    pub(super) fn remember(&mut self, key: u64, recovers_at: u64) {
        let second = u32::try_from(recovers_at.div_ceil(SECOND)).unwrap_or(u32::MAX);
        self.latest = self.latest.max(second);
        for index in self.indices(key) {
            self.cells[index] = self.cells[index].max(second);
        }
    }

    pub(super) fn recovers_at(&self, key: u64) -> u64 {
        let second = self.indices(key).map(|index| self.cells[index]).into_iter().min();
        u64::from(second.unwrap_or(0)) * SECOND
    }

    /// Also frees the few other keys that share this key's first cell.
    pub(super) fn forget(&mut self, key: u64) {
        self.cells[self.indices(key)[0]] = 0;
    }

    pub(super) fn is_spent(&self, now: u64) -> bool {
        u64::from(self.latest) * SECOND <= now
    }
}
