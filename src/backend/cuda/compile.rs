//! Puts together the sources of the kernels for one model, and compiles them with NVRTC.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow};
use candle_core::cuda::cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

use super::geometry::{self, AttentionTile, MatmulTile};
use crate::backend::encoding::Encoding;
use crate::backend::gpu::attention_jobs::{MIN_SEGMENT_PAGES, SEGMENTS_PER_DOUBLING};
use crate::backend::gpu::disk_cache::DiskCache;
use crate::backend::gpu::logits_reduce::MAX_SHORTLIST;
use crate::backend::gpu::lora;
use crate::backend::gpu::ops::AttentionKernel;
use crate::backend::gpu::packing::scheme_constants;
use crate::backend::lora::MAX_PARTS;
use crate::backend::{HalfType, KernelConfig, MAX_REQUESTED_IDS};

const HELPERS: &str = concat!(include_str!("kernels/common.cu"), include_str!("kernels/tensor_cores.cu"));
/// Each file may use what the earlier ones define.
const MODEL_KERNELS: [&str; 10] = [
    include_str!("kernels/row_ops.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/activation.cu"),
    include_str!("kernels/lora.cu"),
    include_str!("kernels/cache.cu"),
    include_str!("kernels/attention.cu"),
    include_str!("kernels/gated_delta.cu"),
    include_str!("kernels/routing.cu"),
    include_str!("kernels/logits_reduce.cu"),
    include_str!("kernels/peaks.cu"),
];
const FLOAT_WEIGHTS: &str = include_str!("kernels/float_weights.cu");
const QUANTIZED_WEIGHTS: &str = include_str!("kernels/quantized_weights.cu");
const MATMUL: &str = include_str!("kernels/matmul.cu");

/// PTX for compute capability 8.0 can be translated for any later card. Without fused multiply-adds of the compiler's
/// choosing, an expression rounds alike in every kernel.
const OPTIONS: [&str; 3] = ["-arch=compute_80", "-std=c++17", "--fmad=false"];

fn with_macros(half_type: HalfType, macros: &[(&str, usize)]) -> String {
    let macros = macros.iter().copied().chain([("IS_BF16", (half_type == HalfType::Bf16).into())]);
    macros.map(|(name, value)| format!("#define {name} {value:#x}u\n")).collect::<String>() + HELPERS
}

/// The source of all kernels that do not read weight matrices.
pub fn model_source(config: &KernelConfig) -> String {
    let (shape, delta) = (&config.attention, config.delta.unwrap_or(geometry::PLACEHOLDER_DELTA));
    let [decode, prefill] =
        [AttentionKernel::Decode, AttentionKernel::Prefill].map(|kernel| AttentionTile::new(kernel, shape));
    let macros = [
        ("HEAD_SIZE", shape.head_size),
        ("QUERY_HEADS", shape.query_heads),
        ("KV_HEADS", shape.kv_heads),
        ("HEAD_PARTS", geometry::head_parts(shape)),
        ("DECODE_QUERIES", decode.queries),
        ("DECODE_STAGES", decode.stages),
        ("PREFILL_QUERIES", prefill.queries),
        ("PREFILL_STAGES", prefill.stages),
        ("MIN_SEGMENT_PAGES", MIN_SEGMENT_PAGES),
        ("SEGMENTS_PER_DOUBLING", SEGMENTS_PER_DOUBLING),
        ("KEY_HEADS", delta.key_heads),
        ("VALUE_HEADS", delta.value_heads),
        ("KEY_SIZE", delta.key_size),
        ("VALUE_SIZE", delta.value_size),
        ("CONV_SIZE", delta.conv_kernel_size),
        ("DELTA_CHUNK", geometry::DELTA_CHUNK),
        ("MAX_EXPERTS", geometry::MAX_EXPERTS),
        ("ROUTER_ROWS", geometry::ROUTER_ROWS),
        ("LORA_ROWS", lora::TILE_ROWS),
        ("LORA_THREADS", lora::THREADS),
        ("LORA_PARTS", MAX_PARTS),
        ("MAX_SHORTLIST", MAX_SHORTLIST),
        ("MAX_REQUESTED", MAX_REQUESTED_IDS),
        ("PEAK_CHAINS", geometry::PEAK_CHAINS),
    ];
    with_macros(config.half_type, &macros) + &MODEL_KERNELS.concat()
}

/// The source of the kernels that read matrices in this encoding.
pub fn format_source(encoding: Encoding, half_type: HalfType) -> String {
    let mut source = match encoding {
        Encoding::Float(_) => with_macros(half_type, &[]) + FLOAT_WEIGHTS + MATMUL,
        Encoding::Quantized(scheme) => with_macros(half_type, &scheme_constants(&scheme)) + QUANTIZED_WEIGHTS + MATMUL,
    };
    for tile @ MatmulTile { tokens, columns, warp_tokens, warp_columns, depth, stages, shared_bytes } in
        MatmulTile::all(encoding)
    {
        let (name, blocks) = (tile.name(), if tokens <= 32 { 2 } else { 1 });
        let sizes = format!("{tokens}, {columns}, {warp_tokens}, {warp_columns}, {depth}, {stages}, {shared_bytes}");
        let _ = writeln!(source, "MATMUL({name}, {blocks}, {sizes})");
    }
    source
}

fn run_nvrtc(source: &str) -> Result<String> {
    let options = CompileOptions { options: OPTIONS.map(String::from).into(), ..Default::default() };
    compile_ptx_with_opts(source, options).map(|ptx| ptx.to_src()).map_err(|error| match error {
        CompileError::CompileError { log, .. } => anyhow!("the kernels do not compile: {}", log.to_string_lossy()),
        error => error.into(),
    })
}

pub struct Compiler {
    /// NVRTC's full version, as in `13.0.88`.
    pub version: String,
    cache: DiskCache,
}

impl Compiler {
    pub fn new(cache: DiskCache) -> Result<Self> {
        // `nvrtcVersion` leaves out the patch level, but every PTX file starts with "… release 13.0, V13.0.88".
        let empty = run_nvrtc("")?;
        let version =
            empty.lines().find_map(|line| line.split_once(", V")).context("NVRTC does not name its version")?;
        Ok(Self { version: version.1.trim().into(), cache })
    }

    /// Returns the PTX.
    pub fn compile(&self, source: &str) -> Result<String> {
        let key = format!("PTX from NVRTC {} with {OPTIONS:?} of {source}", self.version);
        self.cache.get(&key).map_or_else(|| run_nvrtc(source).inspect(|ptx| self.cache.put(&key, ptx)), Ok)
    }
}
