//! Takes blocks out of the engine, and keeps a window of requests ahead so that one gap between steps serves many.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use crate::engine::{BlockCommand, BlockKey, CacheHandle, Namespace};

/// About this many bytes of blocks are on their way out of the engine for one reader, and into it for all sequences.
/// The engine may copy them between two steps.
pub const WINDOW_BYTES: usize = 128 << 20;

/// Yields each key with the receiver of its bytes, which fails if the engine no longer has the block.
pub struct Exports {
    cache: CacheHandle,
    namespace: Namespace,
    keys: std::vec::IntoIter<BlockKey>,
    requested: VecDeque<(BlockKey, oneshot::Receiver<Vec<u8>>)>,
    requested_bytes: usize,
}

impl Exports {
    pub fn new(cache: &CacheHandle, namespace: Namespace, keys: Vec<BlockKey>) -> Self {
        Self { cache: cache.clone(), namespace, keys: keys.into_iter(), requested: VecDeque::new(), requested_bytes: 0 }
    }
}

impl Iterator for Exports {
    type Item = (BlockKey, oneshot::Receiver<Vec<u8>>);

    fn next(&mut self) -> Option<Self::Item> {
        while self.requested_bytes < WINDOW_BYTES
            && let Some(key) = self.keys.next()
        {
            let (reply, bytes) = oneshot::channel();
            self.cache.send(BlockCommand::Export(self.namespace, key, reply));
            self.requested.push_back((key, bytes));
            self.requested_bytes += self.cache.sizes.get(key);
        }
        self.requested.pop_front().inspect(|&(key, _)| self.requested_bytes -= self.cache.sizes.get(key))
    }
}
