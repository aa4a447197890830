//! The commands with which other threads copy blocks out of the engine's cache and into it, between steps.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::oneshot;

use super::block_key::{BlockKey, Namespace};
use super::connector_handle::LeaseId;
use super::engine_core::EngineCore;
use super::kv_cache_manager::max_pages;
use super::panics::catch_panic;
use crate::backend::{ExpertId, PAGE_TOKENS};
use crate::model::{CacheSlot, ModelRunner};

/// This bounds the time that [`EngineCore::prefault_pages`] adds to start-up.
const MAX_PREFAULT_BYTES: usize = 1 << 30;

pub enum BlockCommand {
    /// Replies with a block's bytes. The reply is dropped if the block is not cached in this namespace.
    Export(Namespace, BlockKey, oneshot::Sender<Vec<u8>>),
    /// Caches a block for a sequence that is loading, and reports whether the sequence took it.
    Import(u64, BlockKey, Vec<u8>, Box<dyn FnOnce(bool) + Send>),
    /// Lets a sequence that was loading run, with whatever has been imported.
    FinishLoad(u64),
    EndLease(LeaseId),
}

/// Upper bounds on the bytes of a block.
#[derive(Clone, Copy)]
pub struct BlockSizes {
    pub page: usize,
    pub state: usize,
}

impl BlockSizes {
    pub fn of(model: &dyn ModelRunner) -> Self {
        Self { page: model.page_bytes() / model.windows().len(), state: model.state_bytes() }
    }

    pub fn get(self, key: BlockKey) -> usize {
        if matches!(key, BlockKey::Page(..)) { self.page } else { self.state }
    }
}

#[derive(Clone)]
pub struct CacheHandle {
    pub sizes: BlockSizes,
    pub(super) send: Arc<dyn Fn(BlockCommand) + Send + Sync>,
}

impl CacheHandle {
    pub fn send(&self, command: BlockCommand) {
        (self.send)(command);
    }
}

impl EngineCore {
    /// Touches the KV cache's memory for one sequence of the maximum length, so that loading blocks into it causes no
    /// page faults. In a virtual machine, those can take most of a load's time. No page may be in use or cached yet.
    pub fn prefault_pages(&mut self) -> Result<()> {
        let count = max_pages(self.model.windows(), self.capacity.context, self.capacity.tokens);
        let count = count.min(MAX_PREFAULT_BYTES / BlockSizes::of(&*self.model).page.max(1));
        let page = |id| CacheSlot::Page { group: 0, id };
        let bytes = self.model.read_slot(page(0))?;
        (0..count as u32).try_for_each(|id| self.model.write_slot(page(id), &bytes))
    }

    pub(super) fn handle_block(&mut self, command: BlockCommand) {
        let copy = || match command {
            BlockCommand::Export(namespace, key, reply) => {
                let is_wanted = self.scheduler.namespace() == Some(namespace) && !reply.is_closed();
                if let Some(slot) = self.scheduler.find_block(key).filter(|_| is_wanted) {
                    _ = reply.send(self.export(slot)?);
                }
                Ok(())
            }
            BlockCommand::Import(sequence, key, bytes, report) => {
                let model = self.model.as_mut();
                let is_taken = self.scheduler.import(sequence, key, |slot| import(model, slot, &bytes));
                report(matches!(is_taken, Ok(true)));
                is_taken.map(drop)
            }
            BlockCommand::FinishLoad(sequence) => {
                self.scheduler.finish_load(sequence);
                Ok(())
            }
            BlockCommand::EndLease(id) => {
                self.scheduler.end_leases(|lease| lease.id == id);
                anyhow::Ok(())
            }
        };
        if let Err(error) = catch_panic(copy).flatten() {
            tracing::warn!("cannot copy a block of the cache: {error:#}");
        }
    }

    /// A block is the back end's bytes. For a page of the first group, its tokens' routes follow, if there are any.
    fn export(&self, slot: CacheSlot) -> Result<Vec<u8>> {
        let mut bytes = self.model.read_slot(slot)?;
        let routes = bytemuck::cast_slice(self.scheduler.routes_of(slot));
        bytes.reserve_exact(routes.len());
        bytes.extend_from_slice(routes);
        Ok(bytes)
    }
}

/// Writes a block to a slot, and returns its routes.
fn import(model: &mut dyn ModelRunner, slot: CacheSlot, bytes: &[u8]) -> Result<Vec<ExpertId>> {
    let has_routes = matches!(slot, CacheSlot::Page { group: 0, .. });
    let route_bytes = if has_routes { PAGE_TOKENS * model.routes_per_token() * size_of::<ExpertId>() } else { 0 };
    ensure!(bytes.len() >= route_bytes, "the block is too short");
    let (tensors, routes) = bytes.split_at(bytes.len() - route_bytes);
    model.write_slot(slot, tensors).map(|()| bytemuck::pod_collect_to_vec(routes))
}
