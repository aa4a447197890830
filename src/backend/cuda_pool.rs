//! The CUDA driver's memory pool, from which candle allocates its tensors. The tuned back end's buffers do not use it.

use anyhow::Result;
use candle_core::cuda::cudarc::driver::{CudaContext, result, sys};

/// By default the pool returns its free memory at every synchronisation, and the next step allocates it again.
pub fn keep_memory(context: &CudaContext) -> Result<()> {
    if context.has_async_alloc() {
        let (attribute, mut bytes) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the device and its pool are the context's, and this attribute is a 64-bit integer.
        unsafe {
            let pool = result::device::get_mem_pool(context.cu_device())?;
            result::mem_pool::set_attribute(pool, attribute, (&raw mut bytes).cast())?;
        }
    }
    Ok(())
}

/// Returns the pool's free memory to the driver.
pub fn trim(context: &CudaContext) -> Result<()> {
    if context.has_async_alloc() {
        // Memory counts as free only once the work that was queued before its release is done.
        context.synchronize()?;
        // SAFETY: the device and its pool are the context's.
        unsafe { result::mem_pool::trim_to(result::device::get_mem_pool(context.cu_device())?, 0) }?;
    }
    Ok(())
}
