//! Chooses a back end and a dtype for a checkpoint, and loads its weights onto that back end.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::conversion::{Conversion, Quantization};
use super::decoder::Decoder;
use super::footprint::Storage;
use super::lora_targets::Target;
use super::{Config, ModelRunner, WeightMap};
use crate::backend::cpu::Cpu;
use crate::backend::device::{Device, DeviceChoice, MemoryBudget, NoBackend, has_bf16};
use crate::backend::encoding::Encoding;
use crate::backend::portable::Portable;
use crate::backend::{
    Backend, DType, DeviceProfile, HalfType, Isa, KeptEncodings, KernelConfig, LoraShape, StoredTensor, ThreadPool,
    arithmetic,
};

const DEFAULT_LORA_SLOTS: usize = 8;
/// The default of `--max-loras` where adapters need no slots, and that of `--max-cpu-loras`.
pub const DEFAULT_MAX_LORAS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendChoice {
    #[default]
    Auto,
    Portable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DTypeChoice {
    #[default]
    Auto,
    #[serde(alias = "bfloat16")]
    Bf16,
    #[serde(alias = "float16", alias = "half")]
    F16,
    #[serde(alias = "float32", alias = "float")]
    F32,
}

/// The room that a model keeps for LoRA adapters.
#[derive(Clone, Copy)]
pub struct LoraOptions {
    pub max_rank: usize,
    /// The most adapters in a step. The default depends on the back end.
    pub max_loras: Option<usize>,
    /// The most adapters that will ever be loaded.
    pub max_ever_loaded: usize,
}

/// The values of `--backend`, `--dtype`, `--quantize`, `--enable-return-routed-experts` and the flags of LoRA.
#[derive(Clone, Copy, Default)]
pub struct LoadOptions {
    pub backend: BackendChoice,
    pub dtype: DTypeChoice,
    pub quantization: Quantization,
    /// Whether each step records the experts that its tokens are routed to. It fails for a model without experts.
    pub records_routes: bool,
    pub lora: Option<LoraOptions>,
}

/// The device, memory budget, instruction set and thread pool that models run on.
#[derive(Clone)]
pub struct Hardware {
    name: DeviceChoice,
    /// Whether the operator named the device, so that no other may serve.
    is_named: bool,
    device: Device,
    pub memory: MemoryBudget,
    pub isa: Isa,
    pub pool: Arc<ThreadPool>,
}

/// Where and how a model was loaded.
pub struct Placement {
    pub device: DeviceChoice,
    kernels: Kernels,
    variant: String,
    pub dtype: DType,
    cache_dtype: DType,
    /// The type in which the back end takes adapters, and the most of them in a step.
    pub lora_dtype: DType,
    pub lora_slots: usize,
    /// Whether the cache takes memory as it fills, and not all at once.
    pub grows_cache: bool,
    /// The names of the matrices' encodings. The list is empty if every matrix has the type `dtype`.
    pub encodings: Vec<String>,
}

impl Placement {
    /// The dtype under its name in PyTorch.
    pub fn torch_dtype(&self) -> &'static str {
        match self.dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        }
    }

    pub fn is_tuned_cpu(&self) -> bool {
        (self.device, self.kernels) == (DeviceChoice::Cpu, Kernels::Tuned)
    }

    /// Returns `system_fingerprint`. The tuned CPU kernels give the same bits in every build of one arithmetic.
    pub fn fingerprint(&self) -> String {
        let Self { device, kernels, variant, dtype, encodings, .. } = self;
        let arithmetic = if self.is_tuned_cpu() {
            format!("cpu-v{}", arithmetic::VERSION)
        } else {
            // Two GPUs of the same model give the same bits, so the GPU's index is left out.
            let device = device.to_string();
            let kind = device.split(':').next().unwrap_or_default();
            format!("{}-{}-{kind}-{kernels}-{variant}", env!("CARGO_PKG_VERSION"), env!("SCONCE_BUILD"))
        };
        let encodings = if encodings.is_empty() { String::new() } else { format!("-{}", encodings.join("+")) };
        format!("sconce-{arithmetic}-{}{encodings}", dtype.as_str())
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { device, kernels, variant, dtype, cache_dtype, encodings, .. } = self;
        let kind = if *device != DeviceChoice::Cpu && *kernels == Kernels::Tuned { "card" } else { "instruction set" };
        write!(out, "device {device}, {kernels} back end, {kind} {variant}, ")?;
        match encodings[..] {
            [] if cache_dtype == dtype => write!(out, "{} weights", dtype.as_str()),
            [] => write!(out, "{} weights, {} cache", dtype.as_str(), cache_dtype.as_str()),
            _ => write!(out, "{} weights, {} cache", encodings.join("+"), cache_dtype.as_str()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kernels {
    Tuned,
    Portable,
}

impl fmt::Display for Kernels {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::Tuned { "tuned" } else { "portable" })
    }
}

type LoadedModel = (Box<dyn ModelRunner>, Placement);

/// A model that is ready to load, once its back end has been chosen.
struct PendingLoad<'a> {
    hardware: &'a Hardware,
    config: &'a Config,
    weights: WeightMap,
    options: LoadOptions,
}

impl PendingLoad<'_> {
    /// Converts the weights, checks that they fit in memory, and loads them onto `backend`.
    fn load_on<B: Backend>(self, backend: B, kernels: Kernels, dtype: DType) -> Result<LoadedModel> {
        let Self { hardware, config, weights, options } = self;
        let keeps_floats = B::KEPT_ENCODINGS == KeptEncodings::All
            && options.dtype == DTypeChoice::Auto
            && weights.has_per_tensor_types;
        let conversion = Conversion {
            float_dtype: (!keeps_floats).then_some(dtype),
            dequantize: options.dtype == DTypeChoice::F32,
            quantization: options.quantization,
        };
        let is_float = !weights.is_quantized();
        let weights = conversion.apply(weights);
        // The portable back end keeps the LM head in f32.
        let head_dtype = if kernels == Kernels::Portable { DType::F32 } else { dtype };
        let storage = Storage { kept: B::KEPT_ENCODINGS, matrix_bytes: B::matrix_bytes, dtype, head_dtype };
        let [needed, encoded] = storage.weight_bytes(&weights);
        let (device, left) = (hardware.name, hardware.memory.available()?);
        if needed > left {
            let quantization = match conversion.dequantize && !is_float {
                true => "--dtype f32 widens them, so leave it out".into(),
                false => storage.quantization_advice(weights, is_float, left),
            };
            let advice = if hardware.is_cpu() { "free some memory" } else { "raise --gpu-memory-utilization" };
            bail!(
                "the weights need {} MiB, but {device} has {} MiB for us; {quantization}; \
                 otherwise use a smaller model, or {advice}",
                needed >> 20,
                left >> 20
            );
        }
        let is_quantized = |matrix: &StoredTensor| matrix.encoding().is_quantized();
        if weights.fused().filter(|fused| storage.is_dequantized(fused)).flatten().any(is_quantized) {
            tracing::warn!(
                "this back end has no kernels for {} weights and widens them to {}: \
                 they take {:.1} MiB in place of {:.1}, and each step reads that much",
                weights.encodings().join("+"),
                dtype.as_str(),
                needed as f64 / f64::from(1 << 20),
                encoded as f64 / f64::from(1 << 20),
            );
        }
        let encodings = Some(weights.encodings()).filter(|names| *names != [dtype.as_str()]).unwrap_or_default();
        let lora = options.lora.map(|LoraOptions { max_rank, max_loras, max_ever_loaded }| {
            let slots = max_loras.unwrap_or(if B::HAS_LORA_SLOTS { DEFAULT_LORA_SLOTS } else { DEFAULT_MAX_LORAS });
            LoraShape {
                targets: Target::all_of(config).iter().map(Target::sizes).collect(),
                max_rank,
                slots: slots.min(max_ever_loaded),
            }
        });
        let decoder = Decoder::load(backend, config, weights, conversion, options.records_routes, lora)?;
        let (variant, cache_dtype) = (decoder.variant(), decoder.cache_dtype().unwrap_or(dtype));
        let grows_cache = hardware.is_cpu() || kernels == Kernels::Tuned && hardware.memory.is_shared_with_host();
        let placement = Placement {
            device,
            kernels,
            variant,
            dtype,
            cache_dtype,
            lora_dtype: B::LORA_DTYPE,
            lora_slots: decoder.max_adapters(),
            grows_cache,
            encodings,
        };
        Ok((Box::new(decoder), placement))
    }
}

impl Hardware {
    pub const DEFAULT_GPU_MEMORY_UTILIZATION: f64 = 0.9;

    /// Opens the device and starts the thread pool. By default, the pool has one thread for each physical core that
    /// this process may use.
    pub fn open(device: DeviceChoice, threads: Option<usize>) -> Result<Self> {
        let (is_named, (name, device)) = (device != DeviceChoice::Auto, device.open()?);
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            threads.unwrap_or_else(|| allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed).max(2)));
        let pool =
            ThreadPool::new(threads).with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        let memory = MemoryBudget::new(&device, Self::DEFAULT_GPU_MEMORY_UTILIZATION)?;
        Ok(Self { name, is_named, device, memory, isa: Isa::detect()?, pool: Arc::new(pool) })
    }

    pub fn with_gpu_memory_utilization(self, fraction: f64) -> Result<Self> {
        ensure!(
            fraction > 0.0 && fraction <= 1.0,
            "--gpu-memory-utilization must be above 0 and at most 1, not {fraction}"
        );
        Ok(Self { memory: MemoryBudget::new(&self.device, fraction)?, ..self })
    }

    pub fn profile(&self) -> DeviceProfile {
        match self.memory.is_shared_with_host() {
            _ if self.is_cpu() => DeviceProfile::CPU,
            true => DeviceProfile::INTEGRATED_GPU,
            false => DeviceProfile::GPU,
        }
    }

    /// Calls `run` with this hardware. If `--device auto` chose a device that has no back end for the model, it calls
    /// `run` again with the CPU.
    pub fn run_or_fall_back<T>(&self, run: impl Fn(&Self) -> Result<T>) -> Result<T> {
        match run(self) {
            Err(error) if !self.is_named && error.is::<NoBackend>() => {
                tracing::warn!("serving on the CPU: {error:#}");
                let (name, device) = DeviceChoice::Cpu.open()?;
                run(&Self { name, memory: MemoryBudget::new(&device, 1.0)?, device, ..self.clone() })
            }
            outcome => outcome,
        }
    }

    pub fn is_cpu(&self) -> bool {
        matches!(self.device, Device::Cpu)
    }

    pub fn load(&self, config: &Config, weights: WeightMap, options: LoadOptions) -> Result<LoadedModel> {
        let LoadOptions { backend, dtype, quantization, records_routes, lora } = options;
        ensure!(
            !records_routes || config.experts.is_some(),
            "this {:?} model has no experts, and so no routes to return; leave out --enable-return-routed-experts",
            config.family
        );
        ensure!(
            quantization == Quantization::None || !weights.is_quantized(),
            "the weights are {} already, and --quantize would round them again; leave it out",
            weights.encodings().join("+")
        );
        let preferred = match (dtype, weights.lm_head.encoding()) {
            (DTypeChoice::Auto, Encoding::Float(stored)) => stored,
            (DTypeChoice::Auto | DTypeChoice::Bf16, _) => DType::BF16,
            (DTypeChoice::F16, _) => DType::F16,
            (DTypeChoice::F32, _) => DType::F32,
        };
        let mut pending = PendingLoad { hardware: self, config, weights, options };
        // The tuned kernels have no f32 KV cache, so `--dtype f32` selects the portable back end.
        if backend == BackendChoice::Auto && dtype != DTypeChoice::F32 {
            // An f32 checkpoint becomes bf16, which has the same range, so no weight overflows.
            let half_type = if preferred == DType::F16 { HalfType::F16 } else { HalfType::Bf16 };
            if self.is_cpu() {
                let cpu = Cpu::new(self.isa, half_type, Arc::clone(&self.pool));
                return pending.load_on(cpu, Kernels::Tuned, half_type.dtype());
            }
            let (attention, schemes) = (config.attention, quantization.schemes_of(&mut pending.weights));
            let kernels = KernelConfig {
                attention,
                delta: config.delta,
                experts: config.experts,
                has_adapters: lora.is_some(),
                half_type,
                schemes,
            };
            if let Some(gpu) = self.device.open_tuned_gpu(&kernels, self.isa, &self.pool)? {
                return pending.load_on(gpu, Kernels::Tuned, half_type.dtype());
            }
        }
        let device = self.device.for_candle()?;
        let dtype = match dtype {
            DTypeChoice::Auto if self.is_cpu() => DType::F32,
            DTypeChoice::Auto if preferred == DType::BF16 && !has_bf16(&device) => DType::F16,
            DTypeChoice::Bf16 | DTypeChoice::F16 if self.is_cpu() => {
                bail!("the portable back end runs only f32 on the CPU; leave out --dtype or --backend")
            }
            _ => preferred,
        };
        pending.load_on(Portable::new(device, dtype, self.isa), Kernels::Portable, dtype)
    }
}
