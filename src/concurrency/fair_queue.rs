//! The order of waiters: by priority, then keys in turn, then by arrival. Every step is O(1).

use slab::Slab;

use crate::priority::Priority;
use crate::util::list::{List, NodeId, Nodes};
use crate::util::table::slots::Slots;

type LaneId = u32;

/// A lane holds one key's waiters of one priority.
#[derive(Debug)]
pub(super) struct FairQueue<T> {
    pub(super) waiters: Nodes<T>,
    lanes: Slab<Lane>,
    ids: Slots<LaneId>,
    /// The nodes of the lists in `levels`.
    links: Nodes<LaneId>,
    levels: [Level; Priority::LEVELS],
    len: usize,
}

#[derive(Debug, Default)]
struct Level {
    /// The lanes that are not parked, in the order of their turns.
    ready: List,
    /// The lanes of each length, from 1 up to the longest.
    by_length: Vec<List>,
}

#[derive(Debug)]
struct Lane {
    waiters: List,
    turn: NodeId,
    rank: NodeId,
    /// Its key is at its limit, so it takes no turns until that key releases a permit.
    parked: bool,
}

/// Names a lane.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaneKey {
    pub(super) key: u64,
    pub(super) level: usize,
}

impl LaneKey {
    fn fingerprint(self) -> u64 {
        // `Slots` ignores the lowest three bits.
        self.key ^ (self.level as u64) << 3
    }
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            waiters: Nodes::default(),
            lanes: Slab::new(),
            ids: Slots::default(),
            links: Nodes::default(),
            levels: Default::default(),
            len: 0,
        }
    }
}

impl<T> FairQueue<T> {
    /// How many waiters are in a lane.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn id(&mut self, lane: LaneKey) -> Option<LaneId> {
        self.ids.get(lane.fingerprint()).map(|slot| slot.value)
    }

    pub(super) fn join(&mut self, at: LaneKey, waiter: T) -> NodeId {
        let id = self.id(at).unwrap_or_else(|| self.open(at));
        let (lane, level) = (&mut self.lanes[id as usize], &mut self.levels[at.level]);
        let waiter = self.waiters.insert(waiter);
        let before = lane.waiters.len();
        self.waiters.push_back(&mut lane.waiters, waiter);
        level.rerank(&mut self.links, lane.rank, before, before + 1);
        self.len += 1;
        waiter
    }

    fn open(&mut self, at: LaneKey) -> LaneId {
        let id = self.lanes.vacant_key() as LaneId;
        let (turn, rank) = (self.links.insert(id), self.links.insert(id));
        self.links.push_back(&mut self.levels[at.level].ready, turn);
        self.lanes.insert(Lane { waiters: List::default(), turn, rank, parked: false });
        self.ids.insert(at.fingerprint(), id);
        id
    }

    /// Takes a waiter out of its lane. Its node stays in `waiters`.
    pub(super) fn unlink(&mut self, at: LaneKey, waiter: NodeId) {
        let Some(id) = self.id(at) else { return };
        let (lane, level) = (&mut self.lanes[id as usize], &mut self.levels[at.level]);
        self.waiters.unlink(&mut lane.waiters, waiter);
        let after = lane.waiters.len();
        level.rerank(&mut self.links, lane.rank, after + 1, after);
        self.len -= 1;
        if after == 0 {
            self.set_parked(at, true);
            let lane = self.lanes.remove(id as usize);
            self.links.remove(lane.turn);
            self.links.remove(lane.rank);
            self.ids.remove(at.fingerprint());
        } else {
            // The waiter behind may be light enough for its key.
            self.set_parked(at, false);
        }
    }

    /// A lane that is unparked takes the last turn.
    pub(super) fn set_parked(&mut self, at: LaneKey, parked: bool) {
        let Some(id) = self.id(at) else { return };
        let (lane, ready) = (&mut self.lanes[id as usize], &mut self.levels[at.level].ready);
        match (lane.parked, parked) {
            (false, true) => self.links.unlink(ready, lane.turn),
            (true, false) => self.links.push_back(ready, lane.turn),
            _ => {}
        }
        lane.parked = parked;
    }

    /// The first waiter of each parked lane.
    pub(super) fn parked(&self) -> Vec<NodeId> {
        let parked = self.lanes.iter().filter(|(_, lane)| lane.parked);
        parked.filter_map(|(_, lane)| lane.waiters.front()).collect()
    }

    /// The waiter whose turn it is.
    pub(super) fn next(&self, newest_first: bool) -> Option<NodeId> {
        let turn = self.levels.iter().rev().find_map(|level| level.ready.front())?;
        let waiters = self.lanes[self.links[turn] as usize].waiters;
        if newest_first { waiters.back() } else { waiters.front() }
    }

    /// The waiter to drop from a full queue: of the lowest priority, in the longest lane, and of
    /// lanes equally long the one that grew last.
    pub(super) fn victim(&self, oldest: bool) -> Option<NodeId> {
        let rank = self.levels.iter().find_map(|level| level.by_length.last()?.back())?;
        let waiters = self.lanes[self.links[rank] as usize].waiters;
        if oldest { waiters.front() } else { waiters.back() }
    }
}

impl Level {
    fn rerank(&mut self, links: &mut Nodes<LaneId>, rank: NodeId, from: usize, to: usize) {
        if from > 0 {
            links.unlink(&mut self.by_length[from - 1], rank);
        }
        if to > self.by_length.len() {
            self.by_length.push(List::default());
        }
        if to > 0 {
            links.push_back(&mut self.by_length[to - 1], rank);
        }
        self.by_length.pop_if(|longest| longest.len() == 0);
    }
}
