//! One card: its stream, its memory and our compiled kernels.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, result, sys};
use candle_core::cuda::cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

/// In the order in which they build on each other.
const SOURCES: [&str; 9] = [
    include_str!("kernels/common.cu"),
    include_str!("kernels/rows.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/activation.cu"),
    include_str!("kernels/cache.cu"),
    include_str!("kernels/attention.cu"),
    include_str!("kernels/gated_delta.cu"),
    include_str!("kernels/matmul.cu"),
    include_str!("kernels/logits_reduce.cu"),
];

macro_rules! kernels {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Kernel {
            $($variant,)*
        }

        const KERNEL_NAMES: &[&str] = &[$($name,)*];
    };
}

kernels! {
    Embed = "embed",
    SelectRows = "select_rows",
    AddBias = "add_bias",
    AddNorm = "add_norm",
    Gate = "gate",
    CopyPages = "copy_pages",
    RotateAndStore = "rotate_and_store",
    Attend = "attend",
    FinishAttention = "finish_attention",
    GatedDelta = "gated_delta",
    Matmul16x8 = "matmul_16x8",
    Matmul32x32 = "matmul_32x32",
    Matmul64x64 = "matmul_64x64",
    MatmulQ8_16x8 = "matmul_q8_16x8",
    MatmulQ8_32x32 = "matmul_q8_32x32",
    MatmulQ8_64x32 = "matmul_q8_64x32",
    ReportRows = "report_rows",
}

/// An address on the device.
pub type Address = u64;

/// Fails if the driver is older than the toolkit of this build, since it could not load the kernels.
pub fn check_driver() -> Result<()> {
    let mut driver = 0;
    // SAFETY: the call writes one integer, and needs no context.
    unsafe { sys::cuDriverGetVersion(&raw mut driver) }.result()?;
    check_versions(driver as u32, sys::CUDA_VERSION)
}

fn check_versions(driver: u32, build: u32) -> Result<()> {
    let show = |version: u32| format!("{}.{}", version / 1000, version % 1000 / 10);
    ensure!(
        driver >= build,
        "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver, rebuild with that toolkit, or use --device cpu",
        show(driver),
        show(build)
    );
    Ok(())
}

/// PTX for compute capability 8.0, which the driver turns into code for any later card.
pub fn compile(macros: &[(&str, usize)]) -> Result<String> {
    let options = macros.iter().map(|(name, value)| format!("-D{name}={value}")).chain(["-std=c++17".into()]).collect();
    match compile_ptx_with_opts(
        SOURCES.concat(),
        CompileOptions { arch: Some("compute_80"), options, ..Default::default() },
    ) {
        Ok(ptx) => Ok(ptx.to_src()),
        Err(CompileError::CompileError { log, .. }) => {
            Err(anyhow!("the kernels do not compile: {}", log.to_string_lossy()))
        }
        Err(error) => Err(error.into()),
    }
}

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    module: sys::CUmodule,
    functions: Vec<sys::CUfunction>,
}

// SAFETY: the driver's handles may be used from any thread that has bound the context, which every method here does.
unsafe impl Send for Gpu {}
// SAFETY: as above, and the driver locks for itself.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(context: &Arc<CudaContext>, ptx: &str) -> Result<Self> {
        let (stream, ptx) = (context.new_stream()?, CString::new(ptx)?);
        // SAFETY: the image is PTX that ends with a zero byte.
        let module =
            unsafe { result::module::load_data(ptx.as_ptr().cast()) }.context("the driver cannot load the kernels")?;
        let mut gpu = Self { stream, module, functions: Vec::new() };
        for name in KERNEL_NAMES {
            // SAFETY: the module is loaded.
            gpu.functions.push(unsafe { result::module::get_function(module, CString::new(*name)?) }?);
        }
        Ok(gpu)
    }

    pub fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }

    /// # Safety
    ///
    /// `arguments` must be the kernel's parameters, and their memory must live until the stream has run it.
    pub unsafe fn launch(&self, kernel: Kernel, grid: [u32; 2], threads: u32, arguments: &[u64]) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        let (function, stream) = (self.functions[kernel as usize], self.bind()?);
        // SAFETY: the caller vouches for the arguments, and the driver copies them before it returns.
        unsafe { result::launch_kernel(function, (grid[0], grid[1], 1), (threads, 1, 1), 0, stream, &mut pointers) }
            .with_context(|| format!("cannot launch {kernel:?}"))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: all that can launch a kernel holds this `Gpu`, so none is left. A failure cannot be acted on here.
        let _ = self.stream.synchronize().and_then(|()| unsafe { result::module::unload(self.module) });
    }
}

/// Memory on the device.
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

    pub fn holding<T: Pod>(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(gpu, size_of_val(values))?;
        buffer.write(0, values).map(|()| buffer)
    }

    /// Writes from the byte `offset` on, and waits for that.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        // SAFETY: `values` outlives the wait.
        unsafe { self.start_write(offset, values) }?;
        Ok(self.gpu.stream.synchronize()?)
    }

    /// # Safety
    ///
    /// `values` must stay as they are until the stream has been waited for.
    pub unsafe fn start_write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds, and the caller keeps the source.
        Ok(unsafe { result::memcpy_htod_async(self.address + offset as u64, values, self.gpu.bind()?) }?)
    }

    /// Reads from the byte `offset` on, after all earlier work.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds, any bits are a `T`, and `values` outlives the wait.
        unsafe { result::memcpy_dtoh_async(values, self.address + offset as u64, self.gpu.bind()?) }?;
        Ok(self.gpu.stream.synchronize()?)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: after the wait, no work uses the memory. A failure cannot be acted on here.
        let _ = self.gpu.stream.synchronize().and_then(|()| unsafe { result::free_sync(self.address) });
    }
}

/// Host memory that the device copies to and from directly.
pub struct Pinned<T: Pod> {
    gpu: Arc<Gpu>,
    start: *mut T,
    length: usize,
}

// SAFETY: it owns its memory, like a `Vec`.
unsafe impl<T: Pod + Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    pub fn zeroed(gpu: &Arc<Gpu>, length: usize) -> Result<Self> {
        gpu.bind()?;
        // SAFETY: the allocation is page-aligned, and is zeroed here. Without flags it is not write-combined, so it
        // reads fast.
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
        // SAFETY: after the wait, no copy uses the memory. A failure cannot be acted on here.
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
