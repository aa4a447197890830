//! Finding a device, and how much memory it has left.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
pub use candle_core::Device;
use serde::Deserialize;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// A device as the operator names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    Metal,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "metal" => Ok(Self::Metal),
            _ => (name.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| format!("unknown device {name:?}; use auto, cpu, cuda, cuda:N or metal")),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(out, "auto"),
            Self::Cpu => write!(out, "cpu"),
            Self::Cuda(index) => write!(out, "cuda:{index}"),
            Self::Metal => write!(out, "metal"),
        }
    }
}

impl DeviceChoice {
    /// Opens the device. The choice that comes back is never `Auto`.
    pub fn open(self) -> Result<(Self, Device)> {
        let device = match self {
            Self::Auto if cfg!(feature = "cuda") => return Self::Cuda(0).open_or_cpu(),
            Self::Auto if cfg!(feature = "metal") => return Self::Metal.open_or_cpu(),
            Self::Auto => return Self::Cpu.open(),
            Self::Cpu => Device::Cpu,
            Self::Cuda(_) if !cfg!(feature = "cuda") => {
                bail!("this build has no CUDA support; rebuild with `--features cuda` or use --device cpu")
            }
            Self::Cuda(index) => Device::new_cuda(index)
                .with_context(|| format!("cannot open {self}; check the driver with nvidia-smi or use --device cpu"))?,
            Self::Metal => open_metal()?,
        };
        Ok((self, device))
    }

    fn open_or_cpu(self) -> Result<(Self, Device)> {
        self.open().or_else(|error| {
            tracing::warn!("serving on the CPU: {error:#}");
            Self::Cpu.open()
        })
    }
}

#[cfg(feature = "metal")]
fn open_metal() -> Result<Device> {
    // candle panics when there is no device.
    if candle_metal_kernels::metal::Device::all().is_empty() {
        bail!("this machine has no Metal device; use --device cpu");
    }
    Ok(Device::new_metal(0)?)
}

#[cfg(not(feature = "metal"))]
fn open_metal() -> Result<Device> {
    bail!("this build has no Metal support; rebuild on a Mac with `--features metal` or use --device cpu")
}

/// The bytes that can still be allocated on `device`.
pub fn free_memory(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => Ok(cuda.cuda_stream().context().mem_get_info()?.0),
        #[cfg(feature = "metal")]
        Device::Metal(metal) => {
            let gpu = metal.metal_device();
            // Buffers round up to a power of two, so only half of what is left is sure to be usable.
            Ok(gpu.recommended_max_working_set_size().saturating_sub(gpu.current_allocated_size()) / 2)
        }
        _ => Ok(free_host_memory()),
    }
}

/// The memory that the machine and this process's container both still allow.
pub fn free_host_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let me = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[me]), false, ProcessRefreshKind::nothing());
    let limits = [system.cgroup_limits(), system.process(me).and_then(|process| process.cgroup_limits())];
    // A container's own count of free memory treats the file cache as used, though the kernel would give it up.
    let allowed = limits.into_iter().flatten().map(|limit| limit.total_memory.saturating_sub(limit.rss));
    allowed.fold(system.available_memory(), u64::min) as usize
}
