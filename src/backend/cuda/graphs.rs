//! Replays lists of operations as CUDA graphs.
//!
//! The key of a graph is its whole list of operations, so a replay cannot differ from launching them one by one.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::launch::Launcher;
use crate::backend::gpu::ops::Op;

const MAX_GRAPHS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

/// A list of operations is captured the second time that it runs.
enum Entry {
    SeenOnce,
    Captured(CudaGraph),
    Uncapturable,
}

// SAFETY: a graph may move between threads as long as only one uses it at a time, which `&mut Graphs` ensures.
unsafe impl Send for Entry {}

pub struct Graphs(LruCache<Vec<Op>, Entry, FxBuildHasher>);

impl Graphs {
    pub fn new() -> Self {
        Self(LruCache::with_hasher(MAX_GRAPHS, FxBuildHasher))
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// # Safety
    ///
    /// As for [`Launcher::run`]. The graphs must be cleared when a buffer is freed.
    pub unsafe fn run(&mut self, launcher: &mut Launcher, ops: &[Op]) -> Result<()> {
        let Some(entry) = self.0.get_mut(ops) else {
            // This first run also lets cuBLAS load its kernels, which it could not do during a capture.
            self.0.put(ops.to_vec(), Entry::SeenOnce);
            // SAFETY: the caller guarantees the operations.
            return unsafe { launcher.run_all(ops) };
        };
        if let Entry::SeenOnce = entry {
            let warn = |why: &_| tracing::warn!("a step of this size runs without a CUDA graph: {why:#}");
            // SAFETY: as above, and the graph runs only for a caller with the same operations.
            *entry = unsafe { capture(launcher, ops) }.inspect_err(warn).map_or(Entry::Uncapturable, Entry::Captured);
        }
        // SAFETY: as above.
        let Entry::Captured(graph) = entry else { return unsafe { launcher.run_all(ops) } };
        tracing::trace!(launches = ops.len(), "replaying a graph");
        Ok(graph.launch()?)
    }
}

/// # Safety
///
/// As for [`Launcher::run`], whenever the graph is launched.
pub unsafe fn capture(launcher: &mut Launcher, ops: &[Op]) -> Result<CudaGraph> {
    launcher.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the caller guarantees the operations.
    let launched = unsafe { launcher.run_all(ops) };
    let captured =
        launcher.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    launched.and(captured.map_err(Into::into))?.context("the captured graph is empty")
}
