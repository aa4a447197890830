//! What the scheduler keeps for the KV connector: its handle, and the blocks that are leased to decode servers.

use std::time::Instant;

use crate::backend::PAGE_TOKENS;
use crate::engine::block_key::{BlockKey, Namespace};
use crate::engine::connector_handle::{ConnectorHandle, ConnectorJob, DiskJob, LeaseId};
use crate::engine::kv_cache_manager::KvCacheManager;
use crate::engine::sequence::{Sequence, page_start};
use crate::model::CacheSlot;

pub struct SchedulerConnector {
    pub handle: ConnectorHandle,
    /// Names the arithmetic.
    pub fingerprint: String,
    /// The namespace of the current weights.
    pub namespace: Namespace,
}

impl SchedulerConnector {
    pub(super) fn send(&self, job: ConnectorJob) {
        // The connector ends only when the server stops.
        _ = self.handle.jobs.send(job);
    }

    pub(super) fn is_on_disk(&self, key: BlockKey) -> bool {
        self.handle.disk.as_ref().is_some_and(|disk| disk.contains(&self.namespace.name(key)))
    }

    /// Asks for the sequence's blocks that are in the prefix cache to be kept on the disk.
    pub(super) fn save<T>(&self, cache: &KvCacheManager, sequence: &mut Sequence<T>) {
        let pages = if self.handle.disk.is_some() { sequence.num_computed_tokens / PAGE_TOKENS } else { 0 };
        let keys = (0..pages).map(|index| sequence.page_hash(index)).flat_map(|hash| {
            (0..cache.windows.len()).map(move |group| BlockKey::Page(group, hash)).chain([BlockKey::State(hash)])
        });
        let keys: Vec<_> = keys.filter(|&key| cache.find(key).is_some()).collect();
        if !keys.is_empty() {
            self.send(ConnectorJob::Disk(DiskJob::Save(self.namespace, keys)));
        }
    }

    /// Is called before a sequence leaves the queue.
    pub(super) fn finish<T>(&self, cache: &KvCacheManager, sequence: &mut Sequence<T>) {
        sequence.transfer.remote.take().into_iter().for_each(|remote| self.send(ConnectorJob::Release(remote)));
        let (computed, prompt) = (sequence.num_computed_tokens, sequence.recurrent.prompt_length);
        // A whole prompt has been saved already.
        if computed < prompt || page_start(computed) > prompt {
            self.save(cache, sequence);
        }
    }
}

/// The blocks of a prompt, which a prefill server keeps from eviction until a decode server has fetched them.
pub struct Lease {
    pub id: LeaseId,
    pub deadline: Instant,
    pub(super) slots: Vec<CacheSlot>,
}
