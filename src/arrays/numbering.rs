//! A table from keys to their numbers, for loops that look up every row.

use std::hash::Hash;

use hashbrown::HashMap;

#[derive(Default)]
pub struct Numbering<K>(HashMap<K, u32>);

impl<K: Eq + Hash> Numbering<K> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn size(&self) -> usize {
        self.0.allocation_size()
    }

    /// The key's number. A new key gets the one that `next` gives.
    #[inline(always)]
    pub fn number(&mut self, key: K, next: impl FnOnce() -> u32) -> u32 {
        match self.0.get(&key) {
            Some(number) => *number,
            None => self.insert(key, next()),
        }
    }

    /// Apart, since `entry` makes the loop around it too large to be quick.
    #[cold]
    fn insert(&mut self, key: K, number: u32) -> u32 {
        self.0.insert(key, number);
        number
    }
}
