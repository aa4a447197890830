//! The cache's book-keeping: who holds each page or recurrent state, and which can be found again by their content. It
//! holds no tensors.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

struct Block<Key> {
    ref_count: usize,
    cached: Option<(Key, u64)>,
    /// Its key in `BlockPool::evictable`, while it is there.
    released_at: u64,
}

/// The map hashes a key and then compares it whole, so a collision of hashes cannot yield a wrong slot.
pub struct BlockPool<Key> {
    pub capacity: usize,
    /// Those that were ever used. The others have never been touched.
    blocks: Vec<Block<Key>>,
    by_key: HashMap<Key, u32>,
    /// Used before, and holding nothing of value.
    free: Vec<u32>,
    /// Published and not held, by the time of their release.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
}

impl<Key: Clone + Eq + Hash> BlockPool<Key> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            by_key: HashMap::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            clock: 0,
        }
    }

    /// The slots that nobody holds.
    pub fn num_available(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.evictable.len()
    }

    pub fn ref_count(&self, id: u32) -> usize {
        self.blocks[id as usize].ref_count
    }

    pub fn is_cached(&self, id: u32) -> bool {
        self.blocks[id as usize].cached.is_some()
    }

    /// Prefers a blank slot to an untouched one, and either to evicting the one that has been idle longest.
    pub fn allocate(&mut self) -> Option<u32> {
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.blocks.len() < self.capacity => {
                self.blocks.push(Block { ref_count: 0, cached: None, released_at: 0 });
                self.blocks.len() as u32 - 1
            }
            None => self.evictable.pop_first()?.1,
        };
        self.uncache(id);
        self.blocks[id as usize].ref_count = 1;
        Some(id)
    }

    pub fn add_ref(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(&block.released_at);
        }
        block.ref_count += 1;
    }

    pub fn release(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        match block.ref_count {
            0 if block.cached.is_some() => {
                self.clock += 1;
                block.released_at = self.clock;
                self.evictable.insert(self.clock, id);
            }
            0 => self.free.push(id),
            _ => {}
        }
    }

    pub fn find(&self, key: &Key) -> Option<u32> {
        self.by_key.get(key).copied()
    }

    /// The serial number of a cached block. No other content ever gets the same number.
    pub fn serial(&self, id: u32) -> u64 {
        self.blocks[id as usize].cached.as_ref().expect("the block is cached").1
    }

    /// Makes a held slot findable. If its content is published already, the caller's hold moves to that slot.
    #[must_use]
    pub fn cache(&mut self, id: u32, key: Key) -> u32 {
        if let Some(twin) = self.find(&key) {
            self.add_ref(twin);
            self.release(id);
            return twin;
        }
        self.clock += 1;
        self.blocks[id as usize].cached = Some((key.clone(), self.clock));
        self.by_key.insert(key, id);
        id
    }

    /// Makes a held slot unfindable.
    pub fn uncache(&mut self, id: u32) {
        if let Some((key, _)) = self.blocks[id as usize].cached.take() {
            self.by_key.remove(&key);
        }
    }

    /// Gives up the content with this key, so that its slot is reused before anything is evicted.
    pub fn evict(&mut self, key: &Key) {
        if let Some(id) = self.find(key) {
            self.add_ref(id);
            self.uncache(id);
            self.release(id);
        }
    }
}
