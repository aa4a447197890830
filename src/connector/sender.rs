//! A prefill server's end of a transfer.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::Semaphore;

use super::block_format::Header;
use super::exports::Exports;
use crate::engine::{BlockCommand, BlockKey, CacheHandle, LeaseId, Namespace};

/// The transfers that move blocks at one time.
pub const MAX_STREAMS: usize = 4;

pub struct BlockSender {
    /// It is random, so that it tells prefill servers apart, and one run of a server from the next.
    pub engine_id: Arc<str>,
    cache: CacheHandle,
    streams: Arc<Semaphore>,
}

/// Dropping this ends the lease on a prompt's blocks.
pub struct ClaimedLease(CacheHandle, LeaseId);

impl Drop for ClaimedLease {
    fn drop(&mut self) {
        self.0.send(BlockCommand::EndLease(self.1.clone()));
    }
}

impl BlockSender {
    pub(super) fn new(cache: CacheHandle) -> Self {
        Self {
            engine_id: hex::encode(rand::random::<[u8; 16]>()).into(),
            cache,
            streams: Semaphore::new(MAX_STREAMS).into(),
        }
    }

    pub fn claim(&self, id: LeaseId) -> ClaimedLease {
        ClaimedLease(self.cache.clone(), id)
    }

    /// Streams blocks up to the first that is not cached. They need not be leased, so a late claim can still succeed.
    pub async fn send(
        &self,
        lease: ClaimedLease,
        namespace: Namespace,
        keys: Vec<BlockKey>,
    ) -> impl Stream<Item = Bytes> + use<> {
        let permit = Arc::clone(&self.streams).acquire_owned().await;
        let state = (Exports::new(&self.cache, namespace, keys), (lease, permit));
        let blocks = stream::unfold(state, move |(mut exports, guards)| async move {
            let (key, bytes) = exports.next()?;
            let bytes = bytes.await.ok()?;
            let header = Bytes::copy_from_slice(bytemuck::bytes_of(&Header::new(namespace.name(key), &bytes)));
            Some((stream::iter([header, bytes.into()]), (exports, guards)))
        });
        blocks.flatten()
    }
}
