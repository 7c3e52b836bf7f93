//! Doubly linked lists over a slab, so that a waiter leaves the middle of a queue in O(1).

use std::ops::{Index, IndexMut};

use slab::Slab;

/// Names a node until it is removed.
pub(crate) type NodeId = u32;

const NONE: NodeId = NodeId::MAX;

/// The nodes of any number of [`List`]s. A node is in one list at most.
#[derive(Clone, Debug)]
pub(crate) struct Nodes<T>(Slab<Node<T>>);

#[derive(Clone, Debug)]
struct Node<T> {
    value: T,
    previous: NodeId,
    next: NodeId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct List {
    front: NodeId,
    back: NodeId,
    len: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { front: NONE, back: NONE, len: 0 }
    }
}

impl List {
    pub(crate) fn front(&self) -> Option<NodeId> {
        (self.len > 0).then_some(self.front)
    }

    pub(crate) fn back(&self) -> Option<NodeId> {
        (self.len > 0).then_some(self.back)
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }
}

impl<T> Default for Nodes<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Nodes<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Adds a node that is in no list yet.
    pub(crate) fn insert(&mut self, value: T) -> NodeId {
        self.0.insert(Node { value, previous: NONE, next: NONE }) as NodeId
    }

    /// Removes a node that is in no list.
    pub(crate) fn remove(&mut self, id: NodeId) -> T {
        self.0.remove(id as usize).value
    }

    pub(crate) fn push_back(&mut self, list: &mut List, id: NodeId) {
        let node = self.node(id);
        (node.previous, node.next) = (list.back, NONE);
        match list.back {
            NONE => list.front = id,
            back => self.node(back).next = id,
        }
        list.back = id;
        list.len += 1;
    }

    pub(crate) fn unlink(&mut self, list: &mut List, id: NodeId) {
        let Node { previous, next, .. } = *self.node(id);
        match previous {
            NONE => list.front = next,
            previous => self.node(previous).next = next,
        }
        match next {
            NONE => list.back = previous,
            next => self.node(next).previous = previous,
        }
        list.len -= 1;
    }

    fn node(&mut self, id: NodeId) -> &mut Node<T> {
        &mut self.0[id as usize]
    }
}

impl<T> Index<NodeId> for Nodes<T> {
    type Output = T;

    fn index(&self, id: NodeId) -> &T {
        &self.0[id as usize].value
    }
}

impl<T> IndexMut<NodeId> for Nodes<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        &mut self.node(id).value
    }
}
