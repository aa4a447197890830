//! One CUDA card as a [`Device`]: a stream, its memory, and the kernels for one model.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, result, sys};
use parking_lot::Mutex;

use super::compile::{Compiler, format_source, model_source};
use super::graphs::{Graphs, capture};
use super::launch::{Format, Launcher};
use super::module::Module;
use super::profile::{Profile, time_on};
use super::transfers::{Transfers, address};
use super::{geometry, versions};
use crate::backend::KernelConfig;
use crate::backend::encoding::Encoding;
use crate::backend::gpu::device::{Device, Properties, Submission};
use crate::backend::gpu::disk_cache::{DiskCache, sha256};
use crate::backend::gpu::ops::{BufferId, FormatId, Location, Op};
use crate::backend::gpu::tiles::Tile;

/// `transfers` comes first: dropping it waits for the stream, so no kernel is unloaded while it runs.
struct State {
    transfers: Transfers,
    /// `None` if graphs are disabled.
    graphs: Option<Graphs>,
    profile: Option<Profile>,
    launcher: Launcher,
}

pub struct Cuda {
    stream: Arc<CudaStream>,
    properties: Properties,
    compiler: Compiler,
    card: String,
    /// The versions of NVRTC and of the driver, which together turn our source into instructions.
    software: String,
    state: Mutex<State>,
}

impl Cuda {
    pub fn open(
        context: &Arc<CudaContext>,
        config: &KernelConfig,
        uses_graphs: bool,
        cache: DiskCache,
    ) -> Result<Self> {
        let (major, minor) = context.compute_capability()?;
        ensure!(major >= 8, "they need compute capability 8.0, and this card has {major}.{minor}");
        geometry::check_shapes(config)?;
        let (stream, compiler) = (context.new_stream()?, Compiler::new(cache)?);
        let load = |source: String| Module::load(context, compiler.compile(&source)?);
        let load_format =
            |encoding| load(format_source(encoding, config.half_type)).map(|module| Format { encoding, module });
        let launcher = std::thread::scope(|scope| {
            let formats: Vec<_> =
                config.encodings().map(|encoding| scope.spawn(move || load_format(encoding))).collect();
            let mut launcher = Launcher::new(&stream, config, load(model_source(config))?)?;
            for format in formats {
                launcher.formats.push(format.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            anyhow::Ok(launcher)
        })?;
        let transfers = Transfers::new(&stream, 1)?;
        Ok(Self {
            properties: Properties {
                half_type: config.half_type,
                cache_type: config.half_type,
                attention_tilings: launcher.attention_tilings(),
                max_buffer_bytes: usize::MAX,
                max_rows: usize::MAX,
                has_blas: true,
                grows_cache: false,
            },
            card: context.name()?.to_lowercase().replace(' ', "-"),
            software: format!("nvrtc-{}-driver-{}", compiler.version, versions::describe_driver()?),
            state: Mutex::new(State { transfers, graphs: uses_graphs.then(Graphs::new), profile: None, launcher }),
            compiler,
            stream,
        })
    }

    /// From now on, kernels run one by one, and their times go to `file`.
    pub fn start_profile(&self, file: File) -> Result<()> {
        let state = &mut *self.state.lock();
        state.profile = Some(Profile::start(file, &mut state.launcher)?);
        Ok(())
    }

    fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }
}

impl Device for Cuda {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn tile_height(&self, tile: Tile, rows: usize) -> usize {
        geometry::tile_height(tile, rows)
    }

    fn variant(&self, blas: Option<&str>) -> String {
        // Some packages name the library's file by its major version only. The digest tells their releases apart.
        let cublas = |digest| format!("cublas-{}-{digest}", versions::library_release("libcublas"));
        format!("{}-{}-{}", self.card, blas.map_or("own-matmul".into(), cublas), self.software)
    }

    fn timing_key(&self, format: FormatId) -> String {
        let launcher = &self.state.lock().launcher;
        let source = sha256(format_source(launcher.formats[format.0].encoding, self.properties.half_type));
        format!("{} with {} multiprocessors, {}, source {source}", self.card, launcher.multiprocessors, self.software)
    }

    fn load_format(&self, encoding: Encoding) -> Result<FormatId> {
        let formats = &mut self.state.lock().launcher.formats;
        if let Some(index) = formats.iter().position(|format| format.encoding == encoding) {
            return Ok(FormatId(index));
        }
        let ptx = self.compiler.compile(&format_source(encoding, self.properties.half_type))?;
        formats.push(Format { encoding, module: Module::load(self.stream.context(), ptx)? });
        Ok(FormatId(formats.len() - 1))
    }

    fn allocate(&self, bytes: usize) -> Result<BufferId> {
        let stream = self.bind()?;
        // SAFETY: the whole allocation is zeroed before anything can read it, and freed again if that fails.
        unsafe {
            let start = result::malloc_sync(bytes)?;
            result::memset_d8_async(start, 0, bytes, stream).inspect_err(|_| _ = result::free_sync(start))?;
            Ok(BufferId(start))
        }
    }

    unsafe fn free(&self, buffer: BufferId) {
        // SAFETY: once the stream is synchronised, no work uses the memory. A failure here leaves nothing to do.
        let _ = self.stream.synchronize().and_then(|()| unsafe { result::free_sync(buffer.0) });
        self.state.lock().graphs.iter_mut().for_each(Graphs::clear);
    }

    unsafe fn write(&self, to: Location, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees the range, and `bytes` is borrowed until the stream has been synchronised.
        unsafe { result::memcpy_htod_async(address(to), bytes, self.bind()?) }?;
        Ok(self.stream.synchronize()?)
    }

    unsafe fn read(&self, from: Location, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as for `write`.
        unsafe { result::memcpy_dtoh_async(bytes, address(from), self.bind()?) }?;
        Ok(self.stream.synchronize()?)
    }

    unsafe fn copy(&self, from: BufferId, to: BufferId, bytes: usize) -> Result<()> {
        // SAFETY: the caller guarantees the sizes, and `free` waits for the stream.
        Ok(unsafe { result::memcpy_dtod_async(to.0, from.0, bytes, self.bind()?) }?)
    }

    fn reserve_transfers(&self, bytes: usize) -> Result<()> {
        let transfers = &mut self.state.lock().transfers;
        if transfers.capacity < bytes {
            *transfers = Transfers::new(&self.stream, bytes)?;
        }
        Ok(())
    }

    unsafe fn submit(&self, Submission { uploads, ops, costs, download }: Submission) -> Result<()> {
        let State { transfers, graphs, profile, launcher } = &mut *self.state.lock();
        self.bind()?;
        tracing::trace!(launches = ops.len(), "submitting");
        // SAFETY: the caller guarantees all memory, and `free` clears the graphs.
        unsafe {
            uploads.iter().try_for_each(|&(to, bytes)| transfers.upload(to, bytes))?;
            match (profile, graphs) {
                _ if ops.is_empty() => {}
                (Some(profile), _) => profile.run(launcher, ops, costs)?,
                (None, Some(graphs)) => graphs.run(launcher, ops)?,
                (None, None) => launcher.run_all(ops)?,
            }
            download.map_or(Ok(()), |(from, bytes)| transfers.download(from, bytes))
        }
    }

    fn wait(&self, downloaded: &mut [u8]) -> Result<()> {
        let State { transfers, profile, .. } = &mut *self.state.lock();
        transfers.finish(downloaded)?;
        profile.as_mut().map_or(Ok(()), Profile::report)
    }

    unsafe fn time(&self, ops: &[Op]) -> Result<Duration> {
        let State { graphs, launcher, .. } = &mut *self.state.lock();
        if graphs.is_none() {
            // SAFETY: the caller guarantees the operations, and the timing waits for them.
            return time_on(&self.stream, || unsafe { launcher.run_all(ops) });
        }
        // In a graph, the kernels do not wait for the host to launch them.
        // SAFETY: as above.
        let graph = unsafe { capture(launcher, ops) }?;
        graph.upload()?;
        time_on(&self.stream, || Ok(graph.launch()?))
    }
}
