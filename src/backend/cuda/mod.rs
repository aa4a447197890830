//! The CUDA device of the tuned GPU back end: its kernels, and how they are compiled and launched.

mod compile;
mod cublas;
mod device;
mod geometry;
mod graphs;
mod launch;
mod module;
mod profile;
mod settings;
#[cfg(test)]
mod tests;
mod transfers;
mod versions;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use candle_core::cuda::cudarc::driver::CudaContext;
use settings::Settings;
pub use versions::check_driver_for_candle;

use super::gpu::backend::{Gpu, MatmulOptions};
use super::gpu::device::Device;
use super::gpu::disk_cache::DiskCache;
use super::gpu::self_check;
use super::{Isa, KernelConfig, ThreadPool};

/// Compiles the kernels for `config`, and checks them against the portable back end. If they cannot serve, it logs why
/// and returns `None`. What the operator should mend, such as a setting or an old driver, is an error.
pub fn open(
    context: &Arc<CudaContext>,
    config: &KernelConfig,
    isa: Isa,
    pool: &Arc<ThreadPool>,
) -> Result<Option<Gpu>> {
    let (Settings { blas, tile, uses_graphs, profile }, cache) = (Settings::from_environment()?, DiskCache::of_user());
    versions::check_driver_for_nvrtc()?;
    let checked = device::Cuda::open(context, config, uses_graphs, cache.clone()).map(Arc::new).and_then(|cuda| {
        let device: Arc<dyn Device> = cuda.clone();
        self_check::run(&device, config, isa, pool).map(|()| (cuda, device))
    });
    let warn = |why: &_| tracing::warn!("the portable back end serves in place of the tuned CUDA kernels: {why:#}");
    let Ok((cuda, device)) = checked.inspect_err(warn) else { return Ok(None) };
    profile.map_or(Ok(()), |file| cuda.start_profile(file)).context("cannot start the profile of the kernels")?;
    Gpu::new(&device, MatmulOptions { blas, tile, cache }, isa, pool).map(Some)
}
