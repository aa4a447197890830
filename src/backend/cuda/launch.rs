//! Turns each operation into a launch of one of our kernels, or into a call of cuBLAS.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};

use super::cublas::Cublas;
use super::geometry::{self, AttentionTile, MATMUL_THREADS, MatmulTile, ROUTER_ROWS, WARP};
use super::module::{Launch, Module};
use super::transfers::address;
use crate::backend::encoding::Encoding;
use crate::backend::gpu::attention_jobs::{MIN_SEGMENT_TOKENS, Tiling, Tilings};
use crate::backend::gpu::lora;
use crate::backend::gpu::ops::{
    AttentionKernel, AttentionOutput, FormatId, Groups, Location, Lora, Matmul, Op, Routing,
};
use crate::backend::{Activation, AttentionShape, DeltaShape, KernelConfig};

const ROW_THREADS: usize = 256;
/// The warps of a block in the kernels that give each warp a task of its own.
const BLOCK_WARPS: usize = 4;
const BLOCK_THREADS: usize = BLOCK_WARPS * WARP;

/// A value as a kernel's parameter.
trait Argument {
    fn bits(self) -> u64;
}

impl Argument for Location {
    fn bits(self) -> u64 {
        address(self)
    }
}

impl Argument for usize {
    fn bits(self) -> u64 {
        self as u64
    }
}

impl Argument for u32 {
    fn bits(self) -> u64 {
        self.into()
    }
}

/// `None` is a null pointer, or 0.
impl<T: Argument> Argument for Option<T> {
    fn bits(self) -> u64 {
        self.map_or(0, T::bits)
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { &[$($argument.bits()),*] };
}

/// The kernels that read weights in one encoding.
pub struct Format {
    pub encoding: Encoding,
    pub module: Module,
}

/// The kernels for one model on one card.
pub struct Launcher {
    pub stream: Arc<CudaStream>,
    pub module: Module,
    pub formats: Vec<Format>,
    /// Opened at its first use, so that its errors concern only the probe.
    cublas: Option<Cublas>,
    config: KernelConfig,
    pub multiprocessors: usize,
    /// The blocks of the decoding kernel that fit on the card at once, for each KV head.
    decode_blocks: usize,
}

impl Launcher {
    pub fn new(stream: &Arc<CudaStream>, config: &KernelConfig, module: Module) -> Result<Self> {
        let attribute = |name| stream.context().attribute(name).map(|value| value as usize);
        let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        // The driver keeps a KiB of shared memory for each block. A multiprocessor has registers for 256 such threads.
        let tile = AttentionTile::new(AttentionKernel::Decode, &config.attention);
        let by_memory =
            attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)? / (tile.shared_bytes + 1024);
        let decode_blocks = (multiprocessors * by_memory.min(256 / tile.threads) / config.attention.kv_heads).max(1);
        let (stream, config) = (Arc::clone(stream), config.clone());
        Ok(Self { stream, module, formats: Vec::new(), cublas: None, config, multiprocessors, decode_blocks })
    }

    /// The blocks for each KV head that give every multiprocessor one.
    fn blocks_per_head(&self) -> usize {
        (self.multiprocessors / self.config.attention.kv_heads).max(1)
    }

    pub fn attention_tilings(&self) -> Tilings {
        let queries = |kernel| AttentionTile::new(kernel, &self.config.attention).queries;
        // With two decoding jobs for each block, unequal lengths even out. A prefill tile's partial result is as large
        // as a segment, so only a long context is worth splitting.
        [
            Tiling {
                queries: queries(AttentionKernel::Decode),
                parallel_jobs: 2 * self.decode_blocks,
                min_positions: MIN_SEGMENT_TOKENS,
            },
            Tiling {
                queries: queries(AttentionKernel::Prefill),
                parallel_jobs: self.blocks_per_head(),
                min_positions: 8 * MIN_SEGMENT_TOKENS,
            },
        ]
    }

    /// # Safety
    ///
    /// All memory that the operation touches must lie within buffers, which must live until the stream has run it.
    pub unsafe fn run(&mut self, op: &Op) -> Result<()> {
        // SAFETY: `translate` passes each kernel the parameters that it declares, and the caller guarantees the memory.
        unsafe {
            if let Op::Blas(blas) = op {
                let cublas = self.cublas.take().map_or_else(|| Cublas::new(&self.stream, self.config.half_type), Ok)?;
                return self.cublas.insert(cublas).gemm(blas);
            }
            let (format, launch) = self.translate(op)?;
            let module = format.map_or(&mut self.module, |format| &mut self.formats[format.0].module);
            module.launch(&self.stream, &launch)
        }
    }

    /// # Safety
    ///
    /// As for [`Launcher::run`].
    pub unsafe fn run_all(&mut self, ops: &[Op]) -> Result<()> {
        // SAFETY: the caller guarantees the operations.
        ops.iter().try_for_each(|op| unsafe { self.run(op) })
    }

    /// Names the kernel of an operation, and the sizes that its time depends on.
    pub fn describe(&self, op: &Op) -> Result<String> {
        Ok(match op {
            Op::Blas(blas) => format!("cublas {}x{}x{}", blas.m, blas.k, blas.n),
            Op::Matmul(Matmul { input, weights, activation, output, groups, .. }) => {
                let (name, encoding) = (self.translate(op)?.1.name, self.formats[weights.format.0].encoding);
                let (n, grouped) =
                    (weights.outputs << usize::from(activation.is_some()), groups.map_or("", |_| " grouped"));
                format!("{name} {encoding}{grouped} {}x{}x{n}", output.rows, input.width)
            }
            _ => self.translate(op)?.1.name,
        })
    }

    /// Returns the format whose module has the kernel, if any, and the launch. To be replayed from a graph, a launch
    /// may depend only on the operation, so kernels loop over the lists whose lengths change.
    fn translate(&self, op: &Op) -> Result<(Option<FormatId>, Launch)> {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = self.config.attention;
        let launch = match *op {
            Op::Blas(_) => anyhow::bail!("cuBLAS has its own kernels"),
            Op::Matmul(matmul) => return Ok((Some(matmul.weights.format), self.matmul(&matmul)?)),
            // No buffer is too large for CUDA, so a table is never in parts.
            Op::Embed { table, order, tokens, factor, output, .. }
                if self.formats[table.format.0].encoding.is_quantized() =>
            {
                let arguments = arguments![table.at, order, tokens, factor.0, output.at, output.width, output.stride()];
                return Ok((
                    Some(table.format),
                    Launch::new("embed_quantized", [output.rows, 1], ROW_THREADS, arguments),
                ));
            }
            Op::Embed { table, tokens, factor, output, .. } => {
                let arguments = arguments![table.at, tokens, factor.0, output.at, output.stride()];
                Launch::new("embed", [output.rows, 1], ROW_THREADS, arguments)
            }
            // 16-bit activations have the layout of float weights.
            Op::SelectRows { input, rows, output } if input.precision != output.precision => {
                let arguments = arguments![input.at, rows, 1f32.to_bits(), output.at, output.stride()];
                Launch::new("embed", [output.rows, 1], ROW_THREADS, arguments)
            }
            Op::SelectRows { input, rows, output } => {
                let arguments = arguments![input.at, rows, output.at, output.row_bytes() / 16];
                Launch::new("select_rows", [output.rows, 1], ROW_THREADS, arguments)
            }
            Op::PermuteColumns { input, orders, routing, output } => {
                let assignments = routing.map(|routing| routing.assignments);
                let (tokens, top_k) = routing.map(|routing| (routing.tokens, routing.top_k)).unzip();
                let (width, stride, fan_out) = (input.width, input.stride(), output.rows / input.rows);
                let arguments =
                    arguments![input.at, orders, output.at, width, stride, assignments, tokens, top_k, fan_out];
                Launch::new("permute_columns", [output.rows, 1], ROW_THREADS, arguments)
            }
            Op::AddNorm { residual, addend, norm, output } => {
                let (update, scale) = addend.map(|addend| (addend.rows, addend.scale.0)).unzip();
                let (update_norm, width) = (addend.and_then(|addend| addend.norm), output.width);
                let arguments =
                    arguments![residual, update, update_norm, scale, norm, output.at, width, output.stride()];
                // The block size decides the order of the sum, so only the width may decide it.
                Launch::new(
                    "add_rms_norm",
                    [output.rows, 1],
                    width.div_ceil(4).next_multiple_of(WARP).min(1024),
                    arguments,
                )
            }
            Op::AddBias { rows, bias } => Launch::new(
                "add_bias",
                [rows.rows, 1],
                ROW_THREADS,
                arguments![rows.at, bias, rows.width, rows.stride()],
            ),
            Op::Activate { input, run, activation, output } => {
                let is_gelu = usize::from(activation == Activation::GeluTanh);
                let arguments =
                    arguments![input.at, output.at, output.width, run, input.stride(), output.stride(), is_gelu];
                Launch::new(
                    "activation_and_mul",
                    [output.rows, output.width.div_ceil(ROW_THREADS)],
                    ROW_THREADS,
                    arguments,
                )
            }
            Op::LoraShrink { input, lora: operands, parts } => {
                let Lora { slots, slot_bytes, tiles, shrunk, rank_stride } = operands;
                let (slot_words, width, stride) = (slot_bytes / 4, input.width, input.stride());
                let arguments = arguments![
                    tiles.data,
                    tiles.header,
                    slots,
                    slot_words,
                    shrunk,
                    rank_stride,
                    input.at,
                    width,
                    stride
                ];
                Launch::new("lora_shrink", lora::shrink_grid(input, operands, parts), lora::THREADS, arguments)
            }
            Op::LoraExpand {
                lora: Lora { slots, slot_bytes, tiles, shrunk, rank_stride },
                part_ends,
                gate_run,
                sums,
            } => {
                let ([end0, end1, end2, end3], slot_words) = (part_ends, slot_bytes / 4);
                let arguments = arguments![
                    tiles.data,
                    tiles.header,
                    slots,
                    slot_words,
                    shrunk,
                    rank_stride,
                    end0,
                    end1,
                    end2,
                    end3,
                    gate_run,
                    sums.at,
                    sums.stride()
                ];
                Launch::new("lora_expand", lora::expand_grid(sums, end3), lora::THREADS, arguments)
            }
            Op::CopyPages { cache, copies } => {
                let arguments = arguments![cache.at, copies.data, copies.header, cache.page_bytes / 16];
                Launch::new("copy_pages", [(cache.page_bytes / 16).div_ceil(ROW_THREADS), 1], ROW_THREADS, arguments)
            }
            Op::RopeAndCache { qkv, token_slots, rotary, norms, queries, cache } => {
                let ((rotary, pairs), (q_norm, k_norm)) = (rotary.unzip(), norms.map(<(_, _)>::from).unzip());
                let (stride, page_values) = (qkv.stride(), cache.page_bytes / 2);
                let arguments = arguments![
                    qkv.at,
                    stride,
                    token_slots,
                    rotary,
                    pairs,
                    q_norm,
                    k_norm,
                    queries,
                    cache.at,
                    page_values
                ];
                Launch::new(
                    "rope_and_cache",
                    [qkv.rows, (query_heads + kv_heads).div_ceil(BLOCK_WARPS)],
                    BLOCK_THREADS,
                    arguments,
                )
            }
            Op::Attention { kernel, jobs, has_splits, queries, cache, scale, window, output } => {
                let (tile, AttentionOutput { partials, gates, values }) =
                    (AttentionTile::new(kernel, &self.config.attention), output);
                let (name, blocks) = match kernel {
                    AttentionKernel::Decode => ("decode_attention", self.decode_blocks),
                    AttentionKernel::Prefill => {
                        let tiles = values.rows * self.config.attention.group() / tile.queries;
                        ("prefill_attention", tiles.clamp(self.blocks_per_head(), u16::MAX.into()))
                    }
                };
                let blocks = if has_splits { blocks } else { blocks.min(values.rows) };
                let ((gates, gate_stride), page_values) = (gates.unzip(), cache.page_bytes / 2);
                let arguments = arguments![
                    jobs.data,
                    jobs.header,
                    queries,
                    cache.at,
                    page_values,
                    scale.0,
                    window,
                    partials,
                    gates,
                    gate_stride,
                    values.at
                ];
                Launch {
                    shared_bytes: tile.shared_bytes,
                    ..Launch::new(name, [kv_heads, blocks], tile.threads, arguments)
                }
            }
            Op::MergeAttention { merges, output: AttentionOutput { partials, gates, values } } => {
                let (gates, gate_stride) = gates.unzip();
                let arguments = arguments![merges.data, merges.header, partials, gates, gate_stride, values.at];
                let blocks = (values.rows * self.config.attention.group()).min(8 * self.blocks_per_head());
                Launch::new("merge_attention", [kv_heads, blocks], head_size / 2, arguments)
            }
            Op::GatedDelta { spans, weights, input, states, state_bytes, output } => {
                let shape @ DeltaShape { value_heads, value_size, .. } =
                    self.config.delta.context("the model has no gated delta layer")?;
                let arguments = arguments![
                    spans.data,
                    spans.header,
                    weights,
                    input.at,
                    input.stride(),
                    states,
                    state_bytes / 4,
                    output.at,
                    output.stride()
                ];
                let launch = Launch::new("gated_delta", [input.rows.min(256), value_heads], 4 * value_size, arguments);
                Launch { shared_bytes: geometry::delta_shared_bytes(&shape), ..launch }
            }
            Op::RouterLogits { input, router, routing: Routing { tokens, logits, logit_count, .. } } => {
                let grid = [input.rows.div_ceil(ROUTER_ROWS), logit_count.div_ceil(BLOCK_WARPS)];
                Launch::new(
                    "router_logits",
                    grid,
                    BLOCK_THREADS,
                    arguments![tokens, input.at, router, logits, logit_count, input.stride()],
                )
            }
            Op::RouteTokens { rows, routing, renormalize, record } => {
                let Routing { tokens, logits, logit_count, experts, top_k, assignments, .. } = routing;
                let ((routes, stride), renormalize) = (record.unzip(), usize::from(renormalize));
                let arguments =
                    arguments![tokens, logits, logit_count, experts, top_k, renormalize, assignments, routes, stride];
                Launch::new("route_tokens", [rows.div_ceil(BLOCK_WARPS), 1], BLOCK_THREADS, arguments)
            }
            Op::GroupByExpert { rows, routing, tile_rows } => {
                let Routing { tokens, assignments, experts, top_k, sorted, tiles, tile_count, .. } = routing;
                let arguments = arguments![tokens, assignments, experts, top_k, tile_rows, sorted, tiles, tile_count];
                Launch::new(
                    "group_by_expert",
                    [1, 1],
                    (rows * top_k).max(experts).next_multiple_of(WARP).min(1024),
                    arguments,
                )
            }
            Op::SumExperts {
                routing: Routing { tokens, assignments, top_k, logits, logit_count, .. },
                results,
                shared,
                output,
            } => {
                let arguments = arguments![
                    tokens,
                    assignments,
                    results,
                    top_k,
                    shared,
                    logits,
                    logit_count,
                    output.at,
                    output.stride()
                ];
                Launch::new(
                    "sum_experts",
                    [output.rows, output.stride().div_ceil(BLOCK_THREADS)],
                    BLOCK_THREADS,
                    arguments,
                )
            }
            Op::ReduceLogits { logits, queries, count, data, results } => {
                // A thread for each logit, and never fewer than the kernel's `THRESHOLD_RANK`.
                let threads = logits.width.next_multiple_of(WARP).clamp(192, 1024);
                Launch::new(
                    "reduce_logits",
                    [count, 1],
                    threads,
                    arguments![logits.at, logits.width, logits.stride(), queries, data, results],
                )
            }
        };
        Ok((None, launch))
    }

    fn matmul(
        &self,
        &Matmul { input, weights, bias, activation, output, first_column, tile_rows, groups }: &Matmul,
    ) -> Result<Launch> {
        let tiles = MatmulTile::all(self.formats[weights.format.0].encoding);
        let tile = tiles.iter().find(|tile| tile.tokens == tile_rows).context("no tile has this height")?;
        let (epilogue, tile_outputs): (usize, _) = match activation {
            None => (0, tile.columns),
            Some(Activation::Silu) => (1, tile.columns / 2),
            Some(Activation::GeluTanh) => (2, tile.columns / 2),
        };
        let row_tiles = groups.map_or(input.rows.div_ceil(tile_rows), |groups| groups.max_tiles);
        let part = |pick: fn(Groups) -> Location| groups.map(pick);
        let arguments = arguments![
            input.at,
            input.rows,
            input.stride(),
            weights.at,
            bias,
            epilogue,
            output.at.plus(first_column * output.precision.bytes()),
            weights.outputs,
            output.stride(),
            part(|groups| groups.routing.tiles),
            part(|groups| groups.routing.tile_count),
            part(|groups| groups.routing.sorted),
            part(|groups| groups.offsets),
            output.rows / input.rows,
        ];
        let launch =
            Launch::new(&tile.name(), [row_tiles, weights.outputs.div_ceil(tile_outputs)], MATMUL_THREADS, arguments);
        Ok(Launch { shared_bytes: tile.shared_bytes, ..launch })
    }
}
