//! One GPU: its stream, its memory, and the kernels, which NVRTC compiles at start-up.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result, sys,
};
use candle_core::cuda::cudarc::nvrtc::{CompileError, CompileOptions, Ptx, compile_ptx_with_opts};

use crate::backend::{AttentionShape, DeltaShape, ExpertsShape, HalfType};

/// The sources are concatenated in this order, so each may use what the earlier ones define.
const SOURCES: [&str; 11] = [
    include_str!("kernels/common.cu"),
    include_str!("kernels/row_ops.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/activation.cu"),
    include_str!("kernels/cache.cu"),
    include_str!("kernels/attention.cu"),
    include_str!("kernels/gated_delta.cu"),
    include_str!("kernels/matmul.cu"),
    include_str!("kernels/routing.cu"),
    include_str!("kernels/experts.cu"),
    include_str!("kernels/logits_reduce.cu"),
];

macro_rules! kernels {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Kernel {
            $($variant,)*
        }

        pub const KERNEL_NAMES: &[&str] = &[$($name,)*];
    };
}

kernels! {
    Embed = "embed",
    SelectRows = "select_rows",
    AddBias = "add_bias",
    AddRmsNorm = "add_rms_norm",
    ActivationAndMul = "activation_and_mul",
    CopyPages = "copy_pages",
    RopeAndCache = "rope_and_cache",
    PagedAttention = "paged_attention",
    PagedAttentionReduce = "paged_attention_reduce",
    GatedDelta = "gated_delta",
    Matmul16x8 = "matmul_16x8",
    Matmul32x32 = "matmul_32x32",
    Matmul64x64 = "matmul_64x64",
    MatmulQ8_16x8 = "matmul_q8_16x8",
    MatmulQ8_32x32 = "matmul_q8_32x32",
    MatmulQ8_64x32 = "matmul_q8_64x32",
    RouterLogits = "router_logits",
    RouteTokens = "route_tokens",
    GroupByExpert = "group_by_expert",
    GroupedMatmul16x8 = "grouped_matmul_16x8",
    GroupedMatmul32x32 = "grouped_matmul_32x32",
    GroupedMatmul64x64 = "grouped_matmul_64x64",
    SumExperts = "sum_experts",
    ReduceLogits = "reduce_logits",
}

/// The facts about a model that the kernels are compiled and checked for.
#[derive(Clone, Copy)]
pub struct KernelConfig {
    pub attention: AttentionShape,
    pub delta: Option<DeltaShape>,
    pub experts: Option<ExpertsShape>,
    pub half_type: HalfType,
}

/// An address on the device.
pub type Address = u64;

/// Fails if the driver is older than this build's CUDA toolkit, because it could not load the kernels.
pub fn check_driver() -> Result<()> {
    let mut driver = 0;
    // SAFETY: the call writes one integer, and needs no context.
    unsafe { sys::cuDriverGetVersion(&raw mut driver) }.result()?;
    check_versions(driver as u32, sys::CUDA_VERSION)
}

fn check_versions(driver: u32, build: u32) -> Result<()> {
    let show = |version: u32| format!("{}.{}", version / 1000, version % 1000 / 10);
    let advice = "update the driver, rebuild with that toolkit, or use --device cpu";
    let (has, needed) = (show(driver), show(build));
    ensure!(driver >= build, "the NVIDIA driver supports CUDA {has}, but this build needs {needed}; {advice}");
    Ok(())
}

/// Compiles the kernels to PTX for compute capability 8.0, which the driver can translate for any later card.
pub fn compile(macros: &[(&str, usize)]) -> Result<Ptx> {
    let options = macros.iter().map(|(name, value)| format!("-D{name}={value}")).chain(["-std=c++17".into()]).collect();
    let options = CompileOptions { arch: Some("compute_80"), options, ..Default::default() };
    compile_ptx_with_opts(SOURCES.concat(), options).map_err(|error| match error {
        CompileError::CompileError { log, .. } => anyhow!("the kernels do not compile: {}", log.to_string_lossy()),
        error => error.into(),
    })
}

pub const MAX_ARGUMENTS: usize = 11;

/// Encodes an argument that the kernel reads with `float_parameter`.
pub fn float_argument(value: f32) -> u64 {
    value.to_bits().into()
}

/// One launch of a kernel. The arguments are padded with zeros, which the driver does not read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelLaunch {
    pub kernel: Kernel,
    pub grid: [u32; 2],
    pub threads: u32,
    pub arguments: [u64; MAX_ARGUMENTS],
}

/// Every buffer holds the `Gpu` and waits for the stream when it is dropped, so no kernel is unloaded while it runs.
pub struct Gpu {
    pub stream: Arc<CudaStream>,
    /// The 16-bit type that the kernels were compiled for.
    pub half_type: HalfType,
    functions: Vec<CudaFunction>,
}

impl Gpu {
    pub fn open(context: &Arc<CudaContext>, ptx: Ptx, half_type: HalfType) -> Result<Arc<Self>> {
        let stream = context.new_stream()?;
        let module = context.load_module(ptx).context("the driver cannot load the kernels")?;
        let functions = KERNEL_NAMES.iter().map(|name| module.load_function(name)).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { stream, half_type, functions }))
    }

    fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }

    /// # Safety
    ///
    /// `arguments` must match the kernel's parameters, and the memory that they point to must live until the stream has
    /// run the kernel.
    pub unsafe fn launch(&self, KernelLaunch { kernel, grid, threads, arguments }: &KernelLaunch) -> Result<()> {
        let mut builder = self.stream.launch_builder(&self.functions[*kernel as usize]);
        arguments.iter().for_each(|argument| _ = builder.arg(argument));
        let config = LaunchConfig { grid_dim: (grid[0], grid[1], 1), block_dim: (*threads, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller guarantees the arguments, and the driver copies them before it returns.
        unsafe { builder.launch(config) }.map(drop).with_context(|| format!("cannot launch {kernel:?}"))
    }
}

/// An allocation of device memory.
pub struct Buffer {
    gpu: Arc<Gpu>,
    pub address: Address,
    pub bytes: usize,
}

impl Buffer {
    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let stream = gpu.bind()?;
        // SAFETY: the memory is zeroed before anything can read it, and freed only by `drop`.
        let address = unsafe { result::malloc_sync(bytes) }
            .with_context(|| format!("cannot allocate {} MiB on the GPU", bytes >> 20))?;
        let buffer = Self { gpu: Arc::clone(gpu), address, bytes };
        tracing::trace!(bytes, "allocated on the device");
        // SAFETY: the range is the allocation.
        unsafe { result::memset_d8_async(address, 0, bytes, stream) }?;
        Ok(buffer)
    }

    pub fn from_slice<T: Pod>(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(gpu, size_of_val(values))?;
        buffer.write(0, values).map(|()| buffer)
    }

    /// Uploads `values` to the byte `offset`, and waits for the copy.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        // SAFETY: `values` is borrowed until the stream has been synchronised below.
        unsafe { self.start_write(offset, values) }?;
        Ok(self.gpu.stream.synchronize()?)
    }

    /// # Safety
    ///
    /// `values` must stay alive and unchanged until the stream has been synchronised.
    pub unsafe fn start_write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds, and the caller keeps `values` alive.
        Ok(unsafe { result::memcpy_htod_async(self.address + offset as u64, values, self.gpu.bind()?) }?)
    }

    /// Downloads `values` from the byte `offset`, after all earlier work on the stream.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds, any bits are a valid `T`, and `values` is borrowed until the copy ends.
        unsafe { result::memcpy_dtoh_async(values, self.address + offset as u64, self.gpu.bind()?) }?;
        Ok(self.gpu.stream.synchronize()?)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: once the stream is synchronised, no work uses the memory. `drop` cannot report a failure.
        let _ = self.gpu.stream.synchronize().and_then(|()| unsafe { result::free_sync(self.address) });
    }
}

/// Pinned (page-locked) host memory, which the GPU copies to and from directly.
pub struct Pinned<T: Pod> {
    gpu: Arc<Gpu>,
    start: *mut T,
    length: usize,
}

// SAFETY: `Pinned` owns its memory, like a `Vec`.
unsafe impl<T: Pod + Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    pub fn zeroed(gpu: &Arc<Gpu>, length: usize) -> Result<Self> {
        gpu.bind()?;
        // SAFETY: the allocation is page-aligned, and is zeroed here. No flags are passed, because write-combined
        // memory is slow to read.
        let start = unsafe {
            let start = result::malloc_host(length * size_of::<T>(), 0)?.cast::<T>();
            start.write_bytes(0, length);
            start
        };
        Ok(Self { gpu: Arc::clone(gpu), start, length })
    }

    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: the memory is initialised and owned.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl<T: Pod> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: once the stream is synchronised, no copy uses the memory. `drop` cannot report a failure.
        let _ = self.gpu.stream.synchronize().and_then(|()| unsafe { result::free_host(self.start.cast()) });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_old_driver_is_named_with_the_build() {
        let message = super::check_versions(12_040, 13_000).unwrap_err().to_string();
        assert!(
            message.contains("CUDA 12.4") && message.contains("needs 13.0") && message.contains("update the driver")
        );
        assert!(super::check_versions(13_010, 13_000).is_ok());
    }
}
