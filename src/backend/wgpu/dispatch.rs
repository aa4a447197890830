//! Turns each operation into a dispatch of one of our kernels.

use anyhow::{Context, Result, bail};

use super::geometry::{self, MAX_GROUPS, PARTS, ROUTER_LOGITS, ROUTER_ROWS, ROW_THREADS, STAGED_HEIGHT};
use super::source::{FormatKernel, ModelKernel, Sources};
use crate::backend::gpu::lora;
use crate::backend::gpu::ops::{
    AttentionOutput, BufferId, FloatBits, FormatId, Groups, Location, Lora, Matmul, Op, Routing,
};
use crate::backend::gpu::packing::STRIP;
use crate::backend::gpu::padding::PADDING;
use crate::backend::{Activation, AttentionShape};

/// The most fields that a kernel's `Params` has.
pub const MAX_PARAMS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Model(ModelKernel),
    Format(FormatKernel, FormatId),
}

/// The buffers are in the order of the kernel's bind groups. Where `params` has no offset for one, the kernel uses it
/// from its start.
pub struct Dispatch {
    pub kernel: Kernel,
    pub grid: [usize; 2],
    pub reads: Vec<Option<BufferId>>,
    pub writes: Vec<Option<BufferId>>,
    pub params: Vec<u32>,
}

/// One of the dispatches into which a long operation is cut.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

/// A value as a field of a kernel's `Params`.
trait Param {
    fn word(self) -> u32;
}

/// An offset in words.
impl Param for Location {
    fn word(self) -> u32 {
        (self.offset / 4) as u32
    }
}

impl Param for usize {
    fn word(self) -> u32 {
        self as u32
    }
}

impl Param for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

impl Param for FloatBits {
    fn word(self) -> u32 {
        self.0
    }
}

impl<T: Param> Param for Option<T> {
    fn word(self) -> u32 {
        self.map_or(PADDING, T::word)
    }
}

macro_rules! params {
    ($($param:expr),* $(,)?) => { vec![$($param.word()),*] };
}

/// Takes locations, each of which may be optional.
macro_rules! buffers {
    ($($location:expr),* $(,)?) => { vec![$(Option::<Location>::from($location).map(|at| at.buffer)),*] };
}

/// A location's offset in pieces of 16 bytes.
fn pieces(at: Location) -> usize {
    at.offset / 16
}

impl Dispatch {
    pub fn count_pass(counter: BufferId) -> Self {
        let (kernel, writes) = (Kernel::Model(ModelKernel::CountPass), vec![Some(counter)]);
        Self { kernel, grid: [1, 1], reads: Vec::new(), writes, params: Vec::new() }
    }

    /// To be recorded ahead of its step, a dispatch may depend only on the operation, so kernels loop over the lists
    /// whose lengths change. Only attention can be cut into shares.
    pub fn new(sources: &Sources, op: &Op, share: Share) -> Result<Self> {
        let shape @ AttentionShape { query_heads, kv_heads, .. } = sources.config.attention;
        let (kernel, grid, reads, writes, params) = match *op {
            Op::Blas(_) | Op::AddBias { .. } => bail!("wgpu has no BLAS library"),
            Op::Matmul(matmul) => return Ok(Self::matmul(matmul)),
            Op::Embed { table, first_row, order, tokens, factor, output } => {
                let (width, stride) = (output.width, output.stride());
                return Ok(Self {
                    kernel: Kernel::Format(FormatKernel::Embed, table.format),
                    grid: [output.rows, 1],
                    reads: buffers![table.at, tokens],
                    writes: buffers![output.at],
                    params: params![pieces(table.at), first_row, table.outputs, order, tokens, factor, width, stride],
                });
            }
            Op::SelectRows { input, rows, output } => (
                ModelKernel::SelectRows,
                [output.rows, 1],
                buffers![input.at, rows],
                buffers![output.at],
                params![rows, input.row_bytes() / 16, input.precision != output.precision],
            ),
            Op::PermuteColumns { input, orders, routing, output } => {
                let (tokens, top_k) = routing.map(|routing| (routing.tokens, routing.top_k)).unzip();
                (
                    ModelKernel::PermuteColumns,
                    [output.rows, 1],
                    buffers![input.at, orders, tokens, routing.map(|routing| routing.assignments)],
                    buffers![output.at],
                    params![orders, input.width, input.stride(), tokens, top_k, output.rows / input.rows],
                )
            }
            Op::AddNorm { residual, addend, norm, output } => {
                let (update, scale) = addend.map(|addend| (addend.rows, addend.scale)).unzip();
                let update_norm = addend.and_then(|addend| addend.norm);
                (
                    ModelKernel::AddNorm,
                    [output.rows, 1],
                    buffers![update, update_norm, norm],
                    buffers![residual, output.at],
                    params![output.width, output.stride(), update.is_some(), update_norm.is_some(), scale],
                )
            }
            Op::Activate { input, run, activation, output } => (
                ModelKernel::Activate,
                [output.rows, output.width.div_ceil(ROW_THREADS)],
                buffers![input.at],
                buffers![output.at],
                params![output.width, run, input.stride(), output.stride(), activation == Activation::GeluTanh],
            ),
            Op::LoraShrink {
                input,
                lora: operands @ Lora { slots, slot_bytes, tiles, shrunk, rank_stride },
                parts,
            } => (
                ModelKernel::LoraShrink,
                lora::shrink_grid(input, operands, parts),
                buffers![tiles.data, slots, input.at],
                buffers![shrunk],
                params![tiles.header, tiles.data, slot_bytes / 4, rank_stride, input.width, input.stride()],
            ),
            Op::LoraExpand {
                lora: Lora { slots, slot_bytes, tiles, shrunk, rank_stride },
                part_ends,
                gate_run,
                sums,
            } => {
                let ([end0, end1, end2, end3], words, stride) = (part_ends, slot_bytes / 4, sums.stride());
                (
                    ModelKernel::LoraExpand,
                    lora::expand_grid(sums, end3),
                    buffers![tiles.data, slots, shrunk],
                    buffers![sums.at],
                    params![tiles.header, tiles.data, words, rank_stride, end0, end1, end2, end3, gate_run, stride],
                )
            }
            Op::CopyPages { cache, copies } => (
                ModelKernel::CopyPages,
                [(cache.page_bytes / 16).div_ceil(ROW_THREADS), 1],
                buffers![copies.data],
                buffers![cache.at],
                params![copies.header, copies.data, cache.page_bytes / 16],
            ),
            Op::RopeAndCache { qkv, token_slots, rotary, norms, queries, cache } => {
                let ((rotary, pairs), (query_norm, key_norm)) = (rotary.unzip(), norms.map(<(_, _)>::from).unzip());
                (
                    ModelKernel::RopeAndCache,
                    [qkv.rows, query_heads + kv_heads],
                    buffers![qkv.at, token_slots, query_norm, key_norm],
                    buffers![queries, cache.at],
                    params![qkv.stride(), token_slots, rotary, pairs.unwrap_or(0), norms.is_some()],
                )
            }
            Op::Attention { kernel, jobs, has_splits, queries, cache, scale, window, output } => {
                let (AttentionOutput { partials, gates, values }, Share { index, count }) = (output, share);
                let ((gates, gate_stride), parallel) = (gates.unzip(), geometry::parallel_jobs(&shape));
                // Each span may leave a tile partly empty, and splitting gives up to twice the parallel jobs.
                let tiles = values.rows * shape.group() / sources.kernels.attention_queries(kernel, &shape);
                let groups = tiles + if has_splits { 2 * parallel } else { values.rows.min(parallel) };
                let (rows, stride) = (values.rows, values.stride());
                (
                    ModelKernel::Attention(kernel),
                    [kv_heads, groups.div_ceil(count).min(MAX_GROUPS)],
                    buffers![jobs.data, queries, cache.at, gates],
                    buffers![partials, values.at],
                    params![jobs.header, jobs.data, index, count, rows, scale, window, gates, gate_stride, stride],
                )
            }
            Op::MergeAttention { merges, output: AttentionOutput { partials, gates, values } } => {
                let (gates, gate_stride) = gates.unzip();
                (
                    ModelKernel::MergeAttention,
                    [kv_heads, (values.rows * shape.group()).min(4 * geometry::parallel_jobs(&shape))],
                    buffers![merges.data, partials, gates],
                    buffers![values.at],
                    params![merges.header, merges.data, gates, gate_stride, values.stride()],
                )
            }
            Op::GatedDelta { spans, weights, input, states, output, .. } => (
                ModelKernel::GatedDelta,
                [input.rows.min(256), sources.config.delta.context("the model has no gated delta layer")?.value_heads],
                buffers![spans.data, weights, input.at],
                buffers![states, output.at],
                params![spans.header, spans.data, input.stride(), output.stride()],
            ),
            Op::RouterLogits { input, router, routing: Routing { tokens, logits, logit_count, .. } } => (
                ModelKernel::RouterLogits,
                [input.rows.div_ceil(ROUTER_ROWS), logit_count.div_ceil(ROUTER_LOGITS)],
                buffers![tokens, input.at, router],
                buffers![logits],
                params![tokens, logit_count, input.stride()],
            ),
            Op::RouteTokens { rows, routing, renormalize, record } => {
                let Routing { tokens, logits, logit_count, experts, top_k, assignments, .. } = routing;
                let (routes, stride) = record.unzip();
                (
                    ModelKernel::RouteTokens,
                    [rows, 1],
                    buffers![tokens, logits],
                    buffers![assignments, routes],
                    params![tokens, logit_count, experts, top_k, renormalize, routes, stride],
                )
            }
            Op::GroupByExpert { routing, tile_rows, .. } => (
                ModelKernel::GroupByExpert,
                [1, 1],
                buffers![routing.tokens, routing.assignments],
                buffers![routing.sorted, routing.tiles, routing.tile_count],
                params![routing.tokens, routing.experts, routing.top_k, tile_rows],
            ),
            Op::SumExperts { routing, results, shared, output } => (
                ModelKernel::SumExperts,
                [output.rows, (output.stride() / 4).div_ceil(ROW_THREADS)],
                buffers![routing.tokens, routing.assignments, results, shared, routing.logits],
                buffers![output.at],
                params![routing.tokens, routing.top_k, shared.is_some(), routing.logit_count, output.stride()],
            ),
            Op::ReduceLogits { logits, queries, count, data, results } => (
                ModelKernel::ReduceLogits,
                [count, 1],
                buffers![logits.at, data],
                buffers![results],
                params![logits.width, logits.stride(), queries, data],
            ),
        };
        Ok(Self { kernel: Kernel::Model(kernel), grid, reads, writes, params })
    }

    fn matmul(Matmul { input, weights, bias, activation, output, first_column, tile_rows, groups }: Matmul) -> Self {
        let epilogue: usize = match activation {
            None => 0,
            Some(Activation::Silu) => 1,
            Some(Activation::GeluTanh) => 2,
        };
        let strips = (weights.outputs << usize::from(activation.is_some())).div_ceil(STRIP);
        let (inputs, tile_strips) = (input.stride(), if tile_rows < STAGED_HEIGHT { 1 } else { 4 });
        let part_inputs = inputs.div_ceil(PARTS).next_multiple_of(64);
        let routing = |pick: fn(Routing) -> Location| groups.map(|groups| pick(groups.routing));
        let (gated_output, plain_output) = (activation.map(|_| output.at), activation.is_none().then_some(output.at));
        Self {
            kernel: Kernel::Format(FormatKernel::Matmul(tile_rows), weights.format),
            grid: [
                groups.map_or(input.rows.div_ceil(tile_rows), |groups| groups.max_tiles),
                strips.div_ceil(tile_strips),
            ],
            reads: buffers![
                input.at,
                weights.at,
                routing(|routing| routing.sorted),
                routing(|routing| routing.tiles),
                routing(|routing| routing.tile_count),
            ],
            writes: buffers![plain_output, gated_output],
            params: params![
                input.rows,
                inputs,
                part_inputs,
                inputs.div_ceil(part_inputs),
                pieces(weights.at),
                bias,
                epilogue,
                first_column,
                weights.outputs,
                output.stride(),
                groups.map(|Groups { offsets, .. }| offsets),
                output.rows / input.rows,
            ],
        }
    }
}
