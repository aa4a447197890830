//! Collects a step's launches and its data, then uploads the data once and replays the launches as a graph.
//!
//! A graph is found by its whole list of launches, arguments included, so a replay cannot differ from plain launches.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::cublas::{Blas, Gemm};
use super::gpu::{Address, Buffer, Gpu, Kernel, KernelLaunch, MAX_ARGUMENTS, Pinned};

const STAGING_IS_FULL: &str = "the step is larger than was planned for";
const MAX_GRAPHS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Launch {
    Kernel(KernelLaunch),
    Blas(Gemm),
}

struct Graph(CudaGraph);

// SAFETY: a graph may move between threads as long as only one uses it at a time, which `&mut Queue` ensures.
unsafe impl Send for Graph {}

/// The step's data, in words. Arrays whose size follows from the padded rows grow down from the middle, so their
/// addresses recur from step to step. Lists of any length grow up from it, and kernels find them by offset. What is
/// used is one range.
struct Staging {
    host: Pinned<u32>,
    device: Buffer,
    middle: usize,
    used: std::ops::Range<usize>,
}

pub struct Queue {
    gpu: Arc<Gpu>,
    blas: Blas,
    launches: Vec<Launch>,
    staging: Staging,
    /// A list of launches gets its graph when it comes a second time. `None` turns graphs off.
    graphs: Option<LruCache<Vec<Launch>, Option<Graph>, FxBuildHasher>>,
}

impl Staging {
    fn new(gpu: &Arc<Gpu>, array_words: usize, list_words: usize) -> Result<Self> {
        let (middle, words) = (array_words, array_words + list_words);
        let (host, device) = (Pinned::zeroed(gpu, words)?, Buffer::zeroed(gpu, 4 * words)?);
        Ok(Self { host, device, middle, used: middle..middle })
    }
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>, uses_graphs: bool, array_words: usize, list_words: usize) -> Result<Self> {
        Ok(Self {
            gpu: Arc::clone(gpu),
            blas: Blas::new(gpu)?,
            launches: Vec::new(),
            staging: Staging::new(gpu, array_words, list_words)?,
            graphs: uses_graphs.then(|| LruCache::with_hasher(MAX_GRAPHS, FxBuildHasher)),
        })
    }

    pub fn clear_graphs(&mut self) {
        self.graphs.iter_mut().for_each(LruCache::clear);
    }

    /// Makes room for larger steps, and forgets all that refers to the old room.
    pub fn resize(&mut self, array_words: usize, list_words: usize) -> Result<()> {
        self.clear_graphs();
        self.staging = Staging::new(&self.gpu, array_words, list_words)?;
        self.launches.clear();
        Ok(())
    }

    /// Drops what a failed step left behind.
    pub fn clear(&mut self) {
        self.launches.clear();
        self.staging.used = self.staging.middle..self.staging.middle;
    }

    /// Stages an array, padded to `length` items with `padding`.
    pub fn array<T: Pod>(&mut self, items: &[T], length: usize, padding: T) -> Result<Address> {
        let Staging { host, device, used, .. } = &mut self.staging;
        let start = used.start.checked_sub(length * size_of::<T>() / 4).context(STAGING_IS_FULL)?;
        let array: &mut [T] = bytemuck::cast_slice_mut(&mut host.as_mut_slice()[start..used.start]);
        let (filled, rest) = array.split_at_mut(items.len());
        filled.copy_from_slice(items);
        rest.fill(padding);
        used.start = start;
        Ok(device.address + 4 * start as u64)
    }

    /// Stages a list, and returns its offset in words from [`Queue::lists`].
    pub fn list<T: Pod>(&mut self, items: &[T]) -> Result<u32> {
        let Staging { host, middle, used, .. } = &mut self.staging;
        let (words, start): (&[u32], _) = (bytemuck::cast_slice(items), used.end);
        ensure!(start + words.len() <= host.as_mut_slice().len(), STAGING_IS_FULL);
        used.end += words.len();
        host.as_mut_slice()[start..used.end].copy_from_slice(words);
        Ok((start - *middle) as u32)
    }

    pub fn lists(&self) -> Address {
        self.staging.device.address + 4 * self.staging.middle as u64
    }

    /// # Safety
    ///
    /// `arguments` must be the kernel's parameters, and their memory must live until the queue has run or been cleared.
    pub unsafe fn launch(&mut self, kernel: Kernel, grid: [usize; 2], threads: usize, arguments: &[u64]) {
        let (grid, threads) = (grid.map(|size| size as u32), threads as u32);
        let mut launch = KernelLaunch { kernel, grid, threads, arguments: [0; MAX_ARGUMENTS] };
        launch.arguments[..arguments.len()].copy_from_slice(arguments);
        self.launches.push(Launch::Kernel(launch));
    }

    /// # Safety
    ///
    /// The product's memory must have its sizes, and live until the queue has run or been cleared.
    pub unsafe fn launch_blas(&mut self, gemm: Gemm) {
        self.launches.push(Launch::Blas(gemm));
    }

    /// Runs all that was queued, and then `download`, and waits for both.
    pub fn run(&mut self, download: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = self.start().and_then(|()| download());
        // Also after a failure, since the upload may still be reading the staged data.
        let waited = self.gpu.stream.synchronize();
        self.clear();
        outcome.and(waited.map_err(Into::into))
    }

    fn start(&mut self) -> Result<()> {
        let Self { gpu, blas, launches, staging, graphs } = self;
        let Staging { host, device, used, .. } = staging;
        if used.start < used.end {
            // SAFETY: `run` waits for the stream before anything is staged again.
            unsafe { device.start_write(4 * used.start, &host.as_mut_slice()[used.clone()]) }?;
        }
        let launch_all = || {
            // SAFETY: those who queued the launches vouched for them.
            launches.iter().try_for_each(|launch| unsafe {
                match launch {
                    Launch::Kernel(launch) => gpu.launch(launch),
                    Launch::Blas(gemm) => blas.gemm(gemm),
                }
            })
        };
        let Some(graphs) = graphs.as_mut().filter(|_| !launches.is_empty()) else { return launch_all() };
        let Some(graph) = graphs.get_mut(launches) else {
            // This first run also lets cuBLAS load its kernels, which it could not do during a capture.
            graphs.put(launches.clone(), None);
            return launch_all();
        };
        if graph.is_none() {
            gpu.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let launched = launch_all();
            let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            let captured = gpu.stream.end_capture(flags);
            *graph = launched.and(captured.map_err(Into::into))?.map(Graph);
        }
        tracing::trace!(launches = launches.len(), "replaying a graph");
        Ok(graph.as_ref().context("the captured graph is empty")?.0.launch()?)
    }
}
