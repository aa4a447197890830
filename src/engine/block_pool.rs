//! The cache's book-keeping: who holds each page or recurrent state, and which can be found again by their content. It
//! holds no tensors.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use crate::backend::{Capacity, PAGE_TOKENS};

/// The tokens up to some page's end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// None. Sequences with different salts share nothing.
    Start(Option<Arc<str>>),
    /// Through the published page with this serial number, which no other content ever gets.
    After(u64),
}

pub struct KvCacheManager {
    /// A page is found by what comes before it and its own tokens.
    pub pages: BlockPool<(Prefix, [u32; PAGE_TOKENS])>,
    /// A state is found by the tokens that it has seen. Once their last page is evicted, it only waits for its own
    /// turn.
    pub states: BlockPool<Prefix>,
}

impl KvCacheManager {
    pub fn new(capacity: Capacity) -> Self {
        Self { pages: BlockPool::new(capacity.pages), states: BlockPool::new(capacity.states) }
    }

    pub fn is_recurrent(&self) -> bool {
        self.states.capacity > 0
    }
}

struct Block<Key> {
    holders: usize,
    published: Option<(Key, u64)>,
    /// Its key in `BlockPool::idle`, while it is there.
    idle_since: u64,
}

/// The map hashes a key and then compares it whole, so a collision of hashes cannot yield a wrong slot.
pub struct BlockPool<Key> {
    capacity: usize,
    /// Those that were ever used. The others have never been touched.
    slots: Vec<Block<Key>>,
    by_content: HashMap<Key, u32>,
    /// Used before, and holding nothing of value.
    blank: Vec<u32>,
    /// Published and not held, by the time of their release.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

impl<Key: Clone + Eq + Hash> BlockPool<Key> {
    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            slots: Vec::new(),
            by_content: HashMap::new(),
            blank: Vec::new(),
            idle: BTreeMap::new(),
            clock: 0,
        }
    }

    /// The slots that nobody holds.
    pub fn available(&self) -> usize {
        self.capacity - self.slots.len() + self.blank.len() + self.idle.len()
    }

    pub fn holders(&self, id: u32) -> usize {
        self.slots[id as usize].holders
    }

    pub fn is_published(&self, id: u32) -> bool {
        self.slots[id as usize].published.is_some()
    }

    /// Prefers a blank slot to an untouched one, and either to evicting the one that has been idle longest.
    pub fn allocate(&mut self) -> Option<u32> {
        let id = match self.blank.pop() {
            Some(id) => id,
            None if self.slots.len() < self.capacity => {
                self.slots.push(Block { holders: 0, published: None, idle_since: 0 });
                self.slots.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        self.withdraw(id);
        self.slots[id as usize].holders = 1;
        Some(id)
    }

    pub fn hold(&mut self, id: u32) {
        let slot = &mut self.slots[id as usize];
        if slot.holders == 0 {
            self.idle.remove(&slot.idle_since);
        }
        slot.holders += 1;
    }

    pub fn release(&mut self, id: u32) {
        let slot = &mut self.slots[id as usize];
        slot.holders -= 1;
        match slot.holders {
            0 if slot.published.is_some() => {
                self.clock += 1;
                slot.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
            0 => self.blank.push(id),
            _ => {}
        }
    }

    pub fn find(&self, key: &Key) -> Option<u32> {
        self.by_content.get(key).copied()
    }

    /// The prefix of whatever follows a published slot.
    pub fn after(&self, id: u32) -> Prefix {
        Prefix::After(self.slots[id as usize].published.as_ref().expect("only a published page is a prefix").1)
    }

    /// Makes a held slot findable. If its content is published already, the caller's hold moves to that slot.
    #[must_use]
    pub fn publish(&mut self, id: u32, key: Key) -> u32 {
        if let Some(twin) = self.find(&key) {
            self.hold(twin);
            self.release(id);
            return twin;
        }
        self.clock += 1;
        self.slots[id as usize].published = Some((key.clone(), self.clock));
        self.by_content.insert(key, id);
        id
    }

    /// Makes a held slot unfindable.
    pub fn withdraw(&mut self, id: u32) {
        if let Some((key, _)) = self.slots[id as usize].published.take() {
            self.by_content.remove(&key);
        }
    }

    /// Gives up the content with this key, so that its slot is reused before anything is evicted.
    pub fn discard(&mut self, key: &Key) {
        if let Some(id) = self.find(key) {
            self.hold(id);
            self.withdraw(id);
            self.release(id);
        }
    }
}
