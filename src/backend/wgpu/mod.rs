//! The wgpu device of the tuned GPU back end, for Metal and Vulkan: its kernels, and how they are compiled and
//! dispatched.

mod adapter;
mod commands;
#[cfg(test)]
mod composed_matrices;
mod connection;
mod device;
mod dispatch;
mod geometry;
mod memory;
#[cfg(test)]
mod metal_source_tests;
mod pipelines;
mod profile;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod transfers;

use std::sync::Arc;

pub use adapter::Adapter;
use anyhow::Result;
use device::Wgpu;
use geometry::{FewRows, KernelSet, Matrices};
pub use settings::Settings;

use super::gpu::backend::{Gpu, MatmulOptions};
use super::gpu::blas_probe::BlasUse;
use super::gpu::device::Device;
use super::gpu::disk_cache::DiskCache;
use super::gpu::self_check;
use super::{Isa, KernelConfig, ThreadPool};

/// Compiles the kernels for `config`, and checks them against the portable back end. It takes the first set of kernels
/// that passes, and logs why the ones before it did not. If none does, the error says why the last one failed.
pub fn open(
    adapter: &Adapter,
    settings: Settings,
    config: &KernelConfig,
    isa: Isa,
    pool: &Arc<ThreadPool>,
) -> Result<Gpu> {
    geometry::check_shapes(config)?;
    let open_checked = |kernels: KernelSet| -> Result<_> {
        let wgpu = Arc::new(Wgpu::open(adapter, kernels, settings.max_buffer_bytes, config)?);
        self_check::run(&(wgpu.clone() as Arc<dyn Device>), config, isa, pool).map(|()| wgpu)
    };
    let cooperative = adapter.matrices().filter(|_| settings.uses_matrices);
    let mut candidates = cooperative.into_iter().flat_map(Matrices::kernel_sets);
    let warn = |kernels: KernelSet, why: &_| match kernels.few_rows {
        FewRows::Matrices => tracing::warn!("the plain kernels serve in place of cooperative matrices: {why:#}"),
        // At most one of these can pass, so a failure is no fault.
        few_rows => tracing::debug!("{few_rows:?} cannot serve beside cooperative matrices: {why:#}"),
    };
    let passed = candidates.find_map(|kernels| open_checked(kernels).inspect_err(|why| warn(kernels, why)).ok());
    let wgpu = passed.map_or_else(|| open_checked(KernelSet::PLAIN), Ok)?;
    settings.profile.map_or(Ok(()), |file| wgpu.start_profile(file))?;
    let options = MatmulOptions { blas: BlasUse::Never, tile: settings.tile, cache: DiskCache::of_user() };
    Gpu::new(&(wgpu as Arc<dyn Device>), options, isa, pool)
}
