//! The sizes of the kernels' tiles and of their shared memory. The kernels get them as macros. None changes a bit of
//! any result.

use anyhow::{Result, ensure};

use crate::backend::encoding::Encoding;
use crate::backend::gpu::ops::AttentionKernel;
use crate::backend::gpu::packing::{SLICE, STRIP, strip_bytes};
use crate::backend::gpu::tiles::Tile;
use crate::backend::{AttentionShape, DeltaShape, KernelConfig, PAGE_TOKENS};

pub const WARP: usize = 32;
/// The shared memory that a thread block can have on every card of compute capability 8.0 and up.
const SHARED_BYTES: usize = 99 << 10;
const HEAD_SIZES: [usize; 3] = [64, 128, 256];
/// `group_by_expert` has a counter for each expert in shared memory.
pub const MAX_EXPERTS: usize = 1024;
/// `route_tokens` gives each of a token's experts to one lane of a warp.
const MAX_TOP_K: usize = WARP;
/// The number of rows for which one warp computes a router's logit.
pub const ROUTER_ROWS: usize = 8;
/// The number of tokens that a gated delta layer processes between two barriers.
pub const DELTA_CHUNK: usize = 16;
/// The independent sums of each warp when the tensor cores' peak is measured.
pub const PEAK_CHAINS: usize = 8;
pub const MATMUL_THREADS: usize = 8 * WARP;

/// The shape that is compiled in when a model has no gated delta layer, so that all kernels always compile.
pub const PLACEHOLDER_DELTA: DeltaShape =
    DeltaShape { layers: 2, key_heads: 1, value_heads: 1, key_size: 16, value_size: 16, conv_kernel_size: 2 };

/// Fails unless the kernels support the model.
pub fn check_shapes(config: &KernelConfig) -> Result<()> {
    let size = config.attention.head_size;
    ensure!(HEAD_SIZES.contains(&size), "they take head sizes of {HEAD_SIZES:?}, and this model has {size}");
    // A head's state matrix must fit in the registers of one thread block.
    if let Some(DeltaShape { key_size, value_size, conv_kernel_size, .. }) = config.delta {
        ensure!(
            [key_size, value_size].iter().all(|size| size.is_multiple_of(16) && *size <= 128) && conv_kernel_size <= 8,
            "they take gated delta heads of 16, 32, … 128 values and up to 8 taps, and this model has {key_size}, \
             {value_size} and {conv_kernel_size}"
        );
    }
    config.check_experts(MAX_TOP_K, MAX_EXPERTS)
}

/// The small and the medium tile have a version of half the height, which leaves more room for weights on their way.
pub fn tile_height(tile: Tile, rows: usize) -> usize {
    match tile {
        Tile::Small if rows <= 8 => 8,
        Tile::Small => 16,
        Tile::Medium if rows <= 32 => 32,
        Tile::Medium => 64,
        Tile::Large => 128,
    }
}

/// The template arguments of `MatmulTile` in `kernels/matmul.cu`.
#[derive(Clone, Copy)]
pub struct MatmulTile {
    pub tokens: usize,
    pub columns: usize,
    pub warp_tokens: usize,
    pub warp_columns: usize,
    pub depth: usize,
    pub stages: usize,
    pub shared_bytes: usize,
}

impl MatmulTile {
    /// A tile for each height. The small ones are narrow, so that a narrow matrix still has a block for most
    /// multiprocessors.
    pub fn all(encoding: Encoding) -> [Self; 5] {
        [[8, 32, 8, 16], [16, 32, 16, 16], [32, 64, 32, 32], [64, 64, 64, 32], [128, 128, 64, 32]]
            .map(|sizes| Self::new(sizes, encoding))
    }

    /// Takes the deepest stages of which three fit, and as many of those as fit.
    fn new([tokens, columns, warp_tokens, warp_columns]: [usize; 4], encoding: Encoding) -> Self {
        const MAX_STAGES: usize = 8;
        // A team is the warps that share one part of K; see `kernels/matmul.cu`.
        let teams = MATMUL_THREADS / WARP / (tokens / warp_tokens * (columns / warp_columns));
        let stage_bytes = |depth: usize| teams * (2 * tokens * depth + columns / STRIP * strip_bytes(encoding, depth));
        let depth = if 3 * stage_bytes(2 * SLICE) <= SHARED_BYTES { 2 * SLICE } else { SLICE };
        let stages = MAX_STAGES.min(SHARED_BYTES / stage_bytes(depth));
        let shared_bytes = (stages * stage_bytes(depth)).max(teams * tokens * (columns + 4) * 4);
        Self { tokens, columns, warp_tokens, warp_columns, depth, stages, shared_bytes }
    }

    pub fn name(&self) -> String {
        format!("matmul_{}x{}", self.tokens, self.columns)
    }
}

/// The number of warps that share the dimensions of a head.
pub fn head_parts(shape: &AttentionShape) -> usize {
    shape.head_size.div_ceil(128)
}

/// The template arguments of `AttentionTile` in `kernels/attention.cu`, and what its launches need.
#[derive(Clone, Copy)]
pub struct AttentionTile {
    pub queries: usize,
    pub stages: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl AttentionTile {
    pub fn new(kernel: AttentionKernel, shape: &AttentionShape) -> Self {
        // A decoding tile has room for all heads of a group, or for a few tokens of a smaller group.
        let queries = match kernel {
            AttentionKernel::Decode => shape.group().next_power_of_two().clamp(32, 64),
            AttentionKernel::Prefill => 128 / head_parts(shape),
        };
        let bytes = |stages: usize| (queries + stages * 2 * PAGE_TOKENS) * (2 * shape.head_size + 16);
        let stages = if bytes(3) <= SHARED_BYTES { 3 } else { 2 };
        Self { queries, stages, threads: queries / 16 * head_parts(shape) * WARP, shared_bytes: bytes(stages) }
    }
}

/// Two chunks of a head's queries, keys, values and gates.
pub fn delta_shared_bytes(shape: &DeltaShape) -> usize {
    2 * DELTA_CHUNK * 2 * (shape.key_size + shape.value_size) * 4
}
