//! A pool of reference-counted blocks with LRU eviction. A block is the id of a KV cache page or of a recurrent state.
//!
//! A block can be cached under a key. It then stays findable after its last reference is released, until it is evicted.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

struct Block<Key> {
    ref_count: usize,
    key: Option<Key>,
    /// The block's key in `BlockPool::evictable`, while it is there.
    released_at: u64,
}

pub struct BlockPool<Key> {
    pub capacity: usize,
    /// The blocks that have ever been allocated. The memory of the others has never been touched.
    blocks: Vec<Block<Key>>,
    by_key: HashMap<Key, u32>,
    /// Unreferenced blocks that are not cached.
    free: Vec<u32>,
    /// Unreferenced blocks that are cached, by the time of their release.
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

    /// The number of blocks that have no reference.
    pub fn num_available(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.evictable.len()
    }

    pub fn ref_count(&self, id: u32) -> usize {
        self.blocks[id as usize].ref_count
    }

    pub fn is_cached(&self, id: u32) -> bool {
        self.blocks[id as usize].key.is_some()
    }

    /// Takes a free block, or else one that has never been used, or else evicts the least recently used cached block.
    pub fn allocate(&mut self) -> Option<u32> {
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.blocks.len() < self.capacity => {
                self.blocks.push(Block { ref_count: 0, key: None, released_at: 0 });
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
            0 if block.key.is_some() => {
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

    /// Caches a referenced block under `key`. If another block has that key already, the caller's reference moves to
    /// that block, whose id is returned.
    #[must_use]
    pub fn cache(&mut self, id: u32, key: Key) -> u32 {
        if let Some(existing) = self.find(&key) {
            self.add_ref(existing);
            self.release(id);
            return existing;
        }
        self.blocks[id as usize].key = Some(key.clone());
        self.by_key.insert(key, id);
        id
    }

    /// Removes the block's key. The block must not be in `evictable`.
    pub fn uncache(&mut self, id: u32) {
        if let Some(key) = self.blocks[id as usize].key.take() {
            self.by_key.remove(&key);
        }
    }

    /// Removes the block with this key from the cache, so that it is reused before any other block is evicted.
    pub fn evict(&mut self, key: &Key) {
        if let Some(id) = self.find(key) {
            self.add_ref(id);
            self.uncache(id);
            self.release(id);
        }
    }
}
