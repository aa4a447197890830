//! Collects a step's launches and their input data, uploads the data in one copy, and replays the launches as a CUDA
//! graph.
//!
//! The key of a cached graph is its whole list of launches, arguments included, so a replay cannot differ from
//! launching them one by one.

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

/// The staging buffer for a step's input data, in 32-bit words.
///
/// Arrays, whose sizes depend only on the padded row count, grow down from `middle`, so their addresses repeat from
/// step to step. Lists, which have any length, grow up from `middle`, and kernels find them by offset. The used words
/// thus form one range, which a single copy uploads.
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
    /// The graph cache, or `None` if graphs are disabled. A list of launches is captured the second time that it runs.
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

    /// Reallocates the staging buffer, and drops the graphs and launches that point into the old one.
    pub fn resize(&mut self, array_words: usize, list_words: usize) -> Result<()> {
        self.clear_graphs();
        self.staging = Staging::new(&self.gpu, array_words, list_words)?;
        self.launches.clear();
        Ok(())
    }

    /// Drops the queued launches and the staged data, such as those that a failed step left behind.
    pub fn clear(&mut self) {
        self.launches.clear();
        self.staging.used = self.staging.middle..self.staging.middle;
    }

    /// Stages an array, padded to `length` items with `padding`, and returns its device address.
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

    /// The device address from which the offsets of lists count.
    pub fn lists(&self) -> Address {
        self.staging.device.address + 4 * self.staging.middle as u64
    }

    /// # Safety
    ///
    /// `arguments` must match the kernel's parameters, and the memory that they point to must live until the queue has
    /// run or been cleared.
    pub unsafe fn launch(&mut self, kernel: Kernel, grid: [usize; 2], threads: usize, arguments: &[u64]) {
        let (grid, threads) = (grid.map(|size| size as u32), threads as u32);
        let mut launch = KernelLaunch { kernel, grid, threads, arguments: [0; MAX_ARGUMENTS] };
        launch.arguments[..arguments.len()].copy_from_slice(arguments);
        self.launches.push(Launch::Kernel(launch));
    }

    /// # Safety
    ///
    /// The operands must have the sizes that `gemm` states, and must live until the queue has run or been cleared.
    pub unsafe fn launch_blas(&mut self, gemm: Gemm) {
        self.launches.push(Launch::Blas(gemm));
    }

    /// Runs all queued launches and then `download`, and waits for both.
    pub fn run(&mut self, download: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = self.start().and_then(|()| download());
        // This waits after a failure too, because the upload may still be reading the staged data.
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
            // SAFETY: the callers of `launch` and `launch_blas` guaranteed the arguments.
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
