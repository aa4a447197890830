//! Chooses a back end and a dtype for a checkpoint, and loads it there.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::Deserialize;

use super::decoder::Decoder;
use super::{Checkpoint, Model};
use crate::backend::DType;
use crate::backend::cpu::{Cpu, Format, Isa, Pool};
use crate::backend::device::{self, Device, DeviceChoice};
use crate::backend::portable::Portable;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendChoice {
    #[default]
    Auto,
    Portable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DTypeChoice {
    #[default]
    Auto,
    Bf16,
    F16,
    F32,
}

/// Where models run.
#[derive(Clone)]
pub struct Hardware {
    name: DeviceChoice,
    device: Device,
    pub isa: Isa,
    pub pool: Arc<Pool>,
}

/// All that decides a model's bits, apart from its weights and the build.
#[derive(Clone, Copy)]
pub struct Placement {
    device: DeviceChoice,
    isa: Isa,
    is_tuned: bool,
    pub dtype: DType,
}

impl Placement {
    fn backend(&self) -> &'static str {
        if self.is_tuned { "tuned" } else { "portable" }
    }

    pub fn fingerprint(&self) -> String {
        format!("{}-{}-{}-{}", self.device, self.backend(), self.isa, self.dtype.as_str())
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (backend, dtype) = (self.backend(), self.dtype.as_str());
        write!(out, "device {}, {backend} back end, instruction set {}, {dtype} weights", self.device, self.isa)
    }
}

impl Hardware {
    /// With `threads` unset, there is one for each physical core that this process may use.
    pub fn open(device: DeviceChoice, threads: Option<usize>) -> Result<Self> {
        let (name, device) = device.open()?;
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            threads.unwrap_or_else(|| allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed).max(2)));
        let pool = Pool::new(threads).with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        Ok(Self { name, device, isa: Isa::detect()?, pool: Arc::new(pool) })
    }

    pub fn is_cpu(&self) -> bool {
        self.device.is_cpu()
    }

    pub fn load(
        &self,
        checkpoint: &Checkpoint,
        backend: BackendChoice,
        dtype: DTypeChoice,
    ) -> Result<(Box<dyn Model>, Placement)> {
        let Checkpoint { config, weights, .. } = checkpoint;
        let (head, embedding) = weights.head_and_embedding(&[config.vocabulary, config.hidden], config.tied_head)?;
        let placement = self.place(backend, dtype, head.dtype)?;

        let (table, width) = (config.vocabulary * config.hidden, placement.dtype.size_in_bytes());
        let head_bytes = table * if placement.is_tuned { width } else { size_of::<f32>() };
        let needed = config
            .layer_weights()
            .saturating_add(embedding.as_ref().map_or(0, |_| table))
            .saturating_mul(width)
            .saturating_add(head_bytes);
        let free = device::free_memory(&self.device)?;
        ensure!(
            needed <= free,
            "the weights need {} MiB, but {} has {} MiB free; use a smaller model or free some memory",
            needed >> 20,
            self.name,
            free >> 20
        );

        let model: Box<dyn Model> = if placement.is_tuned {
            let format = if placement.dtype == DType::F16 { Format::F16 } else { Format::Bf16 };
            Box::new(Decoder::load(
                Cpu::new(self.isa, format, Arc::clone(&self.pool)),
                config,
                weights,
                &head,
                embedding,
            )?)
        } else {
            let backend = Portable::new(self.device.clone(), placement.dtype, self.isa);
            Box::new(Decoder::load(backend, config, weights, &head, embedding)?)
        };
        Ok((model, placement))
    }

    fn place(&self, backend: BackendChoice, dtype: DTypeChoice, stored: DType) -> Result<Placement> {
        // The tuned kernels have no f32 weights, so whoever insists on those gets the portable back end.
        let is_tuned = self.is_cpu() && backend == BackendChoice::Auto && dtype != DTypeChoice::F32;
        let only_f32 = self.is_cpu() && !is_tuned;
        let dtype = match dtype {
            DTypeChoice::Bf16 | DTypeChoice::F16 if only_f32 => {
                bail!("the portable back end runs only f32 on the CPU; leave out --dtype or --backend")
            }
            DTypeChoice::Bf16 => DType::BF16,
            DTypeChoice::F16 => DType::F16,
            DTypeChoice::F32 => DType::F32,
            DTypeChoice::Auto if only_f32 => DType::F32,
            // bf16 has the range of f32, so no weight overflows.
            DTypeChoice::Auto if is_tuned && stored == DType::F32 => DType::BF16,
            DTypeChoice::Auto => stored,
        };
        Ok(Placement { device: self.name, isa: self.isa, is_tuned, dtype })
    }
}
