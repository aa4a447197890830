//! Opens a device, and tracks how much of its memory this process may still use.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

pub use super::host_memory::{free_host_memory, total_host_memory};
pub use super::reservations::{Reservations, current_user};
#[cfg(feature = "wgpu")]
use super::wgpu;
use super::{Backend, Isa, KernelConfig, ThreadPool};
#[cfg(feature = "cuda")]
use super::{cuda, cuda_pool};

/// A device that has been opened.
#[derive(Clone)]
pub enum Device {
    Cpu,
    /// candle opens the card only for the portable back end, since it needs more of the driver and of cuBLAS.
    #[cfg(feature = "cuda")]
    Cuda(Arc<cuda::CudaContext>),
    Metal(candle_core::Device),
    #[cfg(feature = "vulkan")]
    Vulkan(wgpu::Adapter),
}

/// The device has no back end that can run the model.
#[derive(Debug, thiserror::Error)]
#[error("{0}; use --device cpu")]
#[cfg_attr(not(feature = "vulkan"), allow(dead_code))]
pub struct NoBackend(String);

/// The value of `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    Metal,
    Vulkan(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (kind, index) = name.split_once(':').map_or((name, Ok(0)), |(kind, index)| (kind, index.parse()));
        match (name, kind, index) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            ("metal", ..) => Ok(Self::Metal),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "vulkan", Ok(index)) => Ok(Self::Vulkan(index)),
            _ => Err(format!("unknown device {name:?}; use auto, cpu, cuda, cuda:N, metal, vulkan or vulkan:N")),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(out, "auto"),
            Self::Cpu => write!(out, "cpu"),
            Self::Cuda(index) => write!(out, "cuda:{index}"),
            Self::Metal => write!(out, "metal"),
            Self::Vulkan(index) => write!(out, "vulkan:{index}"),
        }
    }
}

impl DeviceChoice {
    /// Opens the device. The returned choice names the device that was opened, and is never `Auto`.
    pub fn open(self) -> Result<(Self, Device)> {
        let device = match self {
            Self::Auto => return Ok(Self::open_best()),
            Self::Cpu => Device::Cpu,
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => {
                bail!("this build has no CUDA support; rebuild with `--features cuda` or use --device cpu")
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => match cuda::CudaContext::new(index) {
                Ok(context) => Device::Cuda(context),
                Err(error) => {
                    bail!("cannot open {self}; check the driver with nvidia-smi or use --device cpu: {error}")
                }
            },
            Self::Metal if !cfg!(feature = "metal") => {
                bail!("this build has no Metal support; rebuild on a Mac with `--features metal` or use --device cpu")
            }
            // candle panics when there is no device.
            #[cfg(feature = "metal")]
            Self::Metal if candle_metal_kernels::metal::Device::all().is_empty() => {
                bail!("this machine has no Metal device; use --device cpu")
            }
            Self::Metal => Device::Metal(candle_core::Device::new_metal(0)?),
            #[cfg(not(feature = "vulkan"))]
            Self::Vulkan(_) => {
                bail!("this build has no Vulkan support; rebuild with `--features vulkan` or use --device cpu")
            }
            #[cfg(feature = "vulkan")]
            Self::Vulkan(index) => Device::Vulkan(wgpu::Adapter::vulkan(index)?),
        };
        Ok((self, device))
    }

    /// Opens the first GPU that this build supports and that is no software driver, or else the CPU.
    fn open_best() -> (Self, Device) {
        let gpus = [
            (cfg!(feature = "cuda"), Self::Cuda(0)),
            (cfg!(feature = "metal"), Self::Metal),
            (cfg!(feature = "vulkan"), Self::Vulkan(0)),
        ];
        let mut reasons = Vec::new();
        for (_, gpu) in gpus.into_iter().filter(|(is_built, _)| *is_built) {
            match gpu.open() {
                #[cfg(feature = "vulkan")]
                Ok((_, Device::Vulkan(adapter))) if adapter.is_software() => {
                    reasons.push(format!("{gpu} is a software driver, {:?}", adapter.name()));
                }
                Ok(opened) => return opened,
                Err(error) => reasons.push(format!("{error:#}")),
            }
        }
        reasons.iter().for_each(|reason| tracing::warn!("serving on the CPU: {reason}"));
        (Self::Cpu, Device::Cpu)
    }
}

impl Device {
    /// The device for the portable back end.
    pub fn for_candle(&self) -> Result<candle_core::Device> {
        match self {
            Self::Cpu => Ok(candle_core::Device::Cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda(context) => {
                cuda::check_driver_for_candle()?;
                cuda_pool::keep_memory(context)?;
                Ok(candle_core::Device::new_cuda(context.ordinal())?)
            }
            Self::Metal(device) => Ok(device.clone()),
            #[cfg(feature = "vulkan")]
            Self::Vulkan(_) => {
                bail!(NoBackend("--backend portable and --dtype f32 need candle, which does not run on Vulkan".into()))
            }
        }
    }

    /// Opens the GPU's tuned back end. If that cannot run the model, it logs why and returns `None`, so that the
    /// portable one serves. On Vulkan, which has no other, it fails with [`NoBackend`]. A setting that is not
    /// understood is an error, and so is an old driver.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(unused_variables))]
    pub fn open_tuned_gpu(
        &self,
        config: &KernelConfig,
        isa: Isa,
        pool: &Arc<ThreadPool>,
    ) -> Result<Option<impl Backend + use<>>> {
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        type Tuned = super::gpu::backend::Gpu;
        #[cfg(not(any(feature = "cuda", feature = "wgpu")))]
        type Tuned = super::portable::Portable;
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(context) => cuda::open(context, config, isa, pool),
            #[cfg(feature = "metal")]
            Self::Metal(_) => {
                let settings = wgpu::Settings::from_environment()?;
                let gpu = wgpu::Adapter::metal().and_then(|adapter| wgpu::open(&adapter, settings, config, isa, pool));
                let warn = |why: &_| tracing::warn!("the portable back end serves in place of the tuned one: {why:#}");
                Ok(gpu.inspect_err(warn).ok())
            }
            #[cfg(feature = "vulkan")]
            Self::Vulkan(adapter) => {
                match wgpu::open(adapter, wgpu::Settings::from_environment()?, config, isa, pool) {
                    Ok(gpu) => Ok(Some(gpu)),
                    Err(why) => bail!(NoBackend(format!("the kernels cannot serve on {:?}: {why:#}", adapter.name()))),
                }
            }
            _ => Ok(None::<Tuned>),
        }
    }
}

/// Whether candle has bf16 kernels for the device. It has none for older cards and Macs.
pub fn has_bf16(device: &candle_core::Device) -> bool {
    let square =
        |ones: Tensor| ones.to_device(device)?.matmul(&ones.to_device(device)?)?.to_dtype(DType::F32)?.to_vec2::<f32>();
    Tensor::ones((2, 2), DType::BF16, &candle_core::Device::Cpu).and_then(square).is_ok()
}

/// The memory that this process may use on a device.
#[derive(Clone)]
pub struct MemoryBudget {
    device: Device,
    /// For a GPU, the bytes that this process may use, and the bytes that were free before it allocated any.
    gpu: Option<(usize, usize)>,
}

impl MemoryBudget {
    /// `utilization` is the fraction of a GPU's total memory that this process may use. The memory of other processes
    /// does not count against it.
    pub fn new(device: &Device, utilization: f64) -> Result<Self> {
        let gpu = gpu_memory(device)?.map(|(free, total)| ((total as f64 * utilization) as usize, free));
        Ok(Self { device: device.clone(), gpu })
    }

    /// Whether the device uses the host's memory, as the CPU, a Mac's GPU and an integrated one do.
    pub fn is_shared_with_host(&self) -> bool {
        match &self.device {
            Device::Cpu | Device::Metal(_) => true,
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => false,
            #[cfg(feature = "vulkan")]
            Device::Vulkan(adapter) => adapter.is_shared_with_host(),
        }
    }

    /// The bytes that this process can still allocate.
    pub fn available(&self) -> Result<usize> {
        let Some(((free_on_gpu, _), (allowance, free_before))) = gpu_memory(&self.device)?.zip(self.gpu) else {
            return Ok(free_host_memory());
        };
        let free = if self.is_shared_with_host() { free_host_memory() } else { usize::MAX }.min(free_on_gpu);
        Ok(free.min(allowance.saturating_sub(free_before.saturating_sub(free_on_gpu))))
    }
}

/// The free and the total bytes of a GPU, or `None` for the CPU.
fn gpu_memory(device: &Device) -> Result<Option<(usize, usize)>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(context) => {
            cuda_pool::trim(context)?;
            Ok(Some(context.mem_get_info()?))
        }
        #[cfg(feature = "metal")]
        Device::Metal(candle_core::Device::Metal(metal)) => {
            let (gpu, total) = (metal.metal_device(), metal.metal_device().recommended_max_working_set_size());
            Ok(Some((total.saturating_sub(gpu.current_allocated_size()), total)))
        }
        #[cfg(feature = "vulkan")]
        Device::Vulkan(adapter) => adapter.vulkan_memory().map(Some),
        _ => Ok(None),
    }
}
