//! The scheduler's side of the cache on disk and of transfers between servers.
//!
//! A sequence that could get a longer prefix from outside first gets its pages like any other. It then waits, and its
//! pages take the blocks as they arrive. So a load has room, starts only when its sequence's turn has come, and can be
//! preempted. When it ends, the blocks are in the prefix cache, and the sequence starts again with an ordinary hit. It
//! keeps them from eviction until then.

use std::time::Instant;

use anyhow::Result;

use super::Scheduler;
use super::connector::{Lease, SchedulerConnector};
use crate::backend::{ExpertId, PAGE_TOKENS};
use crate::engine::block_key::{BlockKey, Namespace};
use crate::engine::connector_handle::{ConnectorHandle, ConnectorJob, DiskJob, Load};
use crate::engine::sequence::{Sequence, Wait, page_start};
use crate::model::CacheSlot;

/// After a load that failed, another source or a shorter prefix may work. A sequence tries this many times in a row.
const MAX_LOADS: u8 = 3;

impl<T> Scheduler<T> {
    pub fn namespace(&self) -> Option<Namespace> {
        self.connector.as_ref().map(|connector| connector.namespace)
    }

    pub fn find_block(&self, key: BlockKey) -> Option<CacheSlot> {
        self.cache.find(key)
    }

    /// The routes that are kept with a slot.
    pub fn routes_of(&self, slot: CacheSlot) -> &[ExpertId] {
        match slot {
            CacheSlot::Page { group: 0, id } if self.cache.routes.row_len > 0 => self.cache.routes.page(id),
            _ => &[],
        }
    }

    /// Makes a sequence that has just been given its pages wait for a longer prefix, if there is one outside.
    pub(super) fn start_load(&mut self, index: usize) -> bool {
        let (Some(connector), cache, sequence) = (&self.connector, &mut self.cache, &mut self.queue[index]) else {
            return false;
        };
        let is_local = |key| cache.find(key).is_some() || connector.is_on_disk(key);
        let local = cache.longest_prefix(sequence, is_local).0.max(sequence.num_computed_tokens);
        let (all, mut remote) = (page_start(sequence.logits_start), sequence.transfer.remote.take());
        remote.take_if(|_| local == all).into_iter().for_each(|unused| connector.send(ConnectorJob::Release(unused)));
        let tokens = if remote.is_some() { all } else { local };
        if tokens <= sequence.num_computed_tokens || sequence.transfer.loads == MAX_LOADS {
            sequence.transfer.loads = 0;
            return false;
        }
        let mut keys = cache.prefix_keys(sequence, tokens);
        sequence.transfer.slots = cache.add_refs(&keys);
        keys.retain(|&key| cache.find(key).is_none());
        // The state that the sequence would have written is then its own alone, and can take the loaded one.
        sequence.recurrent.current.take().into_iter().for_each(|id| cache.states.release(id));
        sequence.transfer.loads += 1;
        sequence.transfer.claimed.clone_from(&remote);
        sequence.entry.wait = Some(Wait::Load);
        let load = Load { sequence: sequence.entry.id, namespace: connector.namespace, keys, remote };
        connector.send(ConnectorJob::Load(load));
        true
    }

    /// Caches a block for the loading sequence with this id. `write` fills a slot, and returns the routes that belong
    /// to it. Returns `false` if the sequence has been cancelled or preempted, or if there is no room.
    pub fn import(
        &mut self,
        id: u64,
        key: BlockKey,
        write: impl FnOnce(CacheSlot) -> Result<Vec<ExpertId>>,
    ) -> Result<bool> {
        let is_loading = |own: &&mut Sequence<T>| own.entry.id == id && own.entry.wait == Some(Wait::Load);
        let Some(sequence) = self.queue.iter_mut().find(is_loading).filter(|own| own.is_running()) else {
            return Ok(false);
        };
        let (cache, first_empty) = (&mut self.cache, sequence.num_computed_tokens / PAGE_TOKENS);
        let slot = match key {
            BlockKey::Page(group, _) => {
                let spare = sequence.page_tables.iter_mut().filter(|table| table.end() > first_empty);
                let spare = spare.max_by_key(|table| table.end()).and_then(|table| table.pages.pop());
                spare.or_else(|| cache.pages.allocate()).map(|id| CacheSlot::Page { group, id })
            }
            BlockKey::State(_) => sequence.recurrent.planned.pop().map(|(_, id)| CacheSlot::State(id)),
        };
        let Some(slot) = slot else { return Ok(false) };
        // From here on the sequence holds the slot, so that it is released even if the write fails.
        let slot = sequence.transfer.slots.push_mut(slot);
        let routes = write(*slot)?;
        match (key, slot) {
            (BlockKey::Page(group, hash), CacheSlot::Page { id, .. }) => {
                cache.routes.write_page(*id, &routes);
                *id = cache.pages.cache(*id, (group, hash));
            }
            (BlockKey::State(hash), CacheSlot::State(id)) => *id = cache.states.cache(*id, hash),
            _ => unreachable!("the slot is of the key's kind"),
        }
        Ok(true)
    }

    pub fn finish_load(&mut self, id: u64) {
        if let Some(sequence) = self.queue.iter_mut().find(|sequence| sequence.entry.id == id) {
            // A load that was preempted did not fail, so the prefill server is asked again.
            sequence.transfer.remote = sequence.transfer.claimed.take().filter(|_| !sequence.is_running());
            let loaded = std::mem::take(&mut sequence.transfer.slots);
            self.cache.release(sequence);
            (sequence.transfer.slots, sequence.entry.wait) = (loaded, None);
        }
    }

    /// Is called when a step has computed the last token of a sequence's prompt.
    pub(super) fn finish_prompt(&mut self, index: usize) {
        let (Some(connector), sequence) = (&self.connector, &mut self.queue[index]) else { return };
        connector.save(&self.cache, sequence);
        if let Some((tokens, id)) = sequence.leased_tokens().zip(sequence.transfer.lease.take()) {
            let keys = self.cache.prefix_keys(sequence, tokens);
            let (slots, deadline) = (self.cache.add_refs(&keys), Instant::now() + connector.handle.lease_duration);
            self.leases.extend((!slots.is_empty()).then_some(Lease { id, deadline, slots }));
            sequence.transfer.kept_state.take().into_iter().for_each(|id| self.cache.states.release(id));
        }
    }

    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    pub fn end_leases(&mut self, is_selected: impl Fn(&Lease) -> bool) {
        self.leases.extract_if(.., |lease| is_selected(lease)).for_each(|lease| self.cache.release_slots(lease.slots));
    }

    /// Empties the part of the prefix cache that is on the disk.
    pub fn clear_disk(&self) {
        if let Some(connector @ SchedulerConnector { handle: ConnectorHandle { disk: Some(disk), .. }, .. }) =
            &self.connector
        {
            disk.start_clear();
            connector.send(ConnectorJob::Disk(DiskJob::Clear(connector.namespace)));
        }
    }
}
