//! The store of responses, which drops the least recently used ones when it is full.
//!
//! A response holds only its own items, and shares the earlier turns with the responses that have them too. A turn is
//! counted until its memory is freed, which may be long after its own response has left the store.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;
use parking_lot::Mutex;

use super::item::Item;
use crate::api::access::ApiKeyIndex;

/// The memory of a turn or of an entry, apart from its items and its JSON.
const NODE_BYTES: usize = 256;

/// Bytes that count against the store's limit until this is dropped.
struct Counted {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

/// The items that one request and its response add to a conversation.
pub struct Turn {
    previous: Option<Arc<Turn>>,
    input: Box<[Item]>,
    pub output: Box<[Item]>,
    pub cache_salt: Option<String>,
    /// The memory of this turn and all before it.
    chain_bytes: usize,
    _counted: Counted,
}

impl Turn {
    /// The items of the conversation up to the end of this turn.
    pub fn history(&self) -> impl Iterator<Item = &Item> {
        let turns = Vec::from_iter(std::iter::successors(Some(self), |turn| turn.previous.as_deref()));
        turns.into_iter().rev().flat_map(|turn| turn.input.iter().chain(&turn.output))
    }
}

impl Drop for Turn {
    /// A loop frees the earlier turns, because a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut previous = self.previous.take();
        while let Some(mut turn) = previous.and_then(Arc::into_inner) {
            previous = turn.previous.take();
        }
    }
}

pub struct Stored {
    pub turn: Arc<Turn>,
    /// The response as its client got it.
    pub json: Box<[u8]>,
    _counted: Counted,
}

/// The index of the API key that made a response, and the response's id. So no key can find another's responses.
type Key = (Option<usize>, String);

fn key(owner: Option<ApiKeyIndex>, id: &str) -> Key {
    (owner.map(|ApiKeyIndex(index)| index), id.into())
}

pub struct ResponseStore {
    entries: Mutex<LruCache<Key, Arc<Stored>>>,
    held: Arc<AtomicUsize>,
    max_bytes: usize,
}

impl ResponseStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: Mutex::new(LruCache::unbounded()), held: Arc::default(), max_bytes }
    }

    pub fn get(&self, owner: Option<ApiKeyIndex>, id: &str) -> Option<Arc<Stored>> {
        self.entries.lock().get(&key(owner, id)).cloned()
    }

    pub fn remove(&self, owner: Option<ApiKeyIndex>, id: &str) -> Option<Arc<Stored>> {
        self.entries.lock().pop(&key(owner, id))
    }

    /// Stores a response with the items of its input and its output, unless there is no room for its conversation.
    pub fn insert(
        &self,
        owner: Option<ApiKeyIndex>,
        id: &str,
        previous: Option<Arc<Turn>>,
        [input, output]: [Box<[Item]>; 2],
        cache_salt: Option<String>,
        json: Box<[u8]>,
    ) -> bool {
        let salt_bytes = cache_salt.as_ref().map_or(0, String::len);
        let turn_bytes = NODE_BYTES + salt_bytes + input.iter().chain(&output).map(Item::bytes).sum::<usize>();
        let chain_bytes = turn_bytes + previous.as_ref().map_or(0, |turn| turn.chain_bytes);
        let entry_bytes = NODE_BYTES + id.len() + json.len();
        if chain_bytes + entry_bytes > self.max_bytes {
            return false;
        }
        let mut entries = self.entries.lock();
        while self.held.load(Relaxed) + turn_bytes + entry_bytes > self.max_bytes {
            // The turns that open requests go on from can fill the store even without entries.
            if entries.pop_lru().is_none() {
                return false;
            }
        }
        let turn =
            Arc::new(Turn { previous, input, output, cache_salt, chain_bytes, _counted: self.count(turn_bytes) });
        entries.put(key(owner, id), Arc::new(Stored { turn, json, _counted: self.count(entry_bytes) }));
        true
    }

    fn count(&self, bytes: usize) -> Counted {
        self.held.fetch_add(bytes, Relaxed);
        Counted { bytes, total: Arc::clone(&self.held) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::allocator::net_bytes;

    fn add(store: &ResponseStore, id: usize, previous: Option<usize>, bytes: usize) -> bool {
        let previous = previous.map(|id| Arc::clone(&store.get(None, &id.to_string()).unwrap().turn));
        let items = [(); 2].map(|()| Box::from([Item::Reasoning("a".repeat(bytes))]));
        store.insert(None, &id.to_string(), previous, items, None, vec![0; bytes].into())
    }

    #[test]
    fn a_long_chain_takes_the_memory_that_is_counted_and_is_freed_without_recursion() {
        const TURNS: usize = 50_000;
        let work = || {
            let (store, start) = (ResponseStore::new(1 << 30), net_bytes());
            assert!((0..TURNS).all(|id| add(&store, id, id.checked_sub(1), 100)));
            let (measured, counted) = ((net_bytes() - start) as usize, store.held.load(Relaxed));
            assert!(measured <= counted && counted < 2 * measured && measured < TURNS << 10, "{measured} {counted}");

            assert!((0..TURNS - 1).all(|id| store.remove(None, &id.to_string()).is_some()));
            let last = store.remove(None, &(TURNS - 1).to_string()).unwrap();
            assert_eq!(last.turn.history().count(), 2 * TURNS);
            assert!(store.held.load(Relaxed) > TURNS * 200);
            drop(last);
            assert_eq!(store.held.load(Relaxed), 0);
        };
        std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
    }

    #[test]
    fn a_chain_that_outgrows_the_store_is_refused_and_evicts_nothing() {
        let store = ResponseStore::new(100_000);
        assert!(add(&store, 0, None, 100) && add(&store, 1, None, 20_000));
        assert!(!add(&store, 2, Some(1), 20_000));
        assert!(store.get(None, "0").is_some() && store.get(None, "1").is_some());
    }
}
