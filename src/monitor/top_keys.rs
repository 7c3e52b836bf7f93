//! The keys refused most, in bounded memory (the space-saving algorithm).

use crate::key::value::Hashing;
use crate::util::key_hash::KeyHash;

/// Several times more are followed than shown, so that the ones shown are right.
const FOLLOWED_FOR_EACH_SHOWN: usize = 4;

#[derive(Debug)]
pub(crate) struct TopKeys {
    shown: usize,
    entries: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    hash: KeyHash,
    text: String,
    count: u64,
    /// What it took over from the entry that it replaced.
    inherited: u64,
}

impl TopKeys {
    pub(crate) fn new(shown: usize) -> Self {
        Self { shown, entries: Vec::new() }
    }

    pub(crate) fn count(&mut self, text: String) {
        let hash = Hashing::Secret.hash(&text);
        let is_full = self.entries.len() >= self.shown.max(16) * FOLLOWED_FOR_EACH_SHOWN;
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.hash == hash) {
            entry.count += 1;
        } else if let Some(least) =
            self.entries.iter_mut().min_by_key(|entry| entry.count).filter(|_| is_full)
        {
            *least = Entry { hash, text, count: least.count + 1, inherited: least.count };
        } else {
            self.entries.push(Entry { hash, text, count: 1, inherited: 0 });
        }
    }

    /// Old refusals fade, so that the list says who it is now.
    pub(super) fn halve(&mut self) {
        for entry in &mut self.entries {
            (entry.count, entry.inherited) = (entry.count / 2, entry.inherited / 2);
        }
        self.entries.retain(|entry| entry.count > entry.inherited);
    }

    /// The counts leave out what an entry inherited, so they are never too high.
    pub(super) fn top(&self) -> Vec<(String, u64)> {
        let mut top: Vec<_> = self
            .entries
            .iter()
            .map(|entry| (entry.text.clone(), entry.count - entry.inherited))
            .collect();
        top.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        top.truncate(self.shown);
        top
    }
}
