//! The sets of kernels, and the sizes of their tiles. The kernels get them as constants.

use std::fmt;

use anyhow::{Result, ensure};

use crate::backend::gpu::attention_jobs::{MIN_SEGMENT_TOKENS, Tiling, Tilings};
use crate::backend::gpu::ops::AttentionKernel;
use crate::backend::gpu::tiles::Tile;
use crate::backend::{AttentionShape, DeltaShape, KernelConfig};

/// A matmul divides its inputs into this many parts, which decides the order of its sums.
pub const PARTS: usize = 8;
/// The subgroups of a workgroup that multiply cooperative matrices.
pub const TEAMS: usize = 4;
/// The height of the smallest tile that is staged in workgroup memory. Lower ones have a kernel for few rows.
pub const STAGED_HEIGHT: usize = 32;
/// The threads of the kernels that give each a place in a row.
pub const ROW_THREADS: usize = 128;
/// `group_by_expert` has a counter for each expert in workgroup memory.
pub const MAX_EXPERTS: usize = 1024;
/// `route_tokens` gives each of a token's experts to one thread.
const MAX_TOP_K: usize = 256;
/// The rows and the logits of a workgroup of the router.
pub const ROUTER_ROWS: usize = 4;
pub const ROUTER_LOGITS: usize = 4;
/// Every device can have this many workgroups along each side of a grid.
pub const MAX_GROUPS: usize = 65_535;
/// wgpu does not tell how many cores a GPU has. This many workgroups fill a large one, and cost a small one little.
const PARALLEL_GROUPS: usize = 512;

/// A GPU's cooperative matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrices {
    /// They have this many rows and columns.
    pub size: usize,
    /// The most lanes that a subgroup can have.
    pub max_lanes: usize,
}

impl Matrices {
    /// The sets to try, best first.
    pub fn kernel_sets(self) -> Vec<KernelSet> {
        // Matrices of 8 × 8 run on the ordinary arithmetic units, so the faster matvec may be able to sum as they do.
        // The start-up check decides. Tensor cores round in a way of their own.
        let all = [FewRows::Matvec, FewRows::MatvecByOctets, FewRows::Matrices];
        let possible = all.into_iter().filter(|&few_rows| self.size == 8 || few_rows == FewRows::Matrices);
        possible.map(|few_rows| KernelSet { matrices: Some(self), few_rows }).collect()
    }

    /// The threads of a matmul's workgroup, which make at least [`TEAMS`] subgroups of any width.
    pub fn threads(self) -> usize {
        (TEAMS * self.max_lanes).max(128)
    }
}

/// The kernel that multiplies few rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FewRows {
    /// `matvec.wgsl`, which adds each product to the sum.
    Matvec,
    /// `matvec.wgsl`, which adds up eight products first.
    MatvecByOctets,
    /// `matmul_narrow.wgsl`.
    Matrices,
}

/// Kernels that give a row the same bits in any batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelSet {
    pub matrices: Option<Matrices>,
    pub few_rows: FewRows,
}

impl fmt::Display for KernelSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.matrices {
            Some(Matrices { size, .. }) if self.few_rows != FewRows::Matrices => write!(out, "coop{size}+matvec"),
            Some(Matrices { size, .. }) => write!(out, "coop{size}"),
            None => write!(out, "plain"),
        }
    }
}

impl KernelSet {
    pub const PLAIN: Self = Self { matrices: None, few_rows: FewRows::Matvec };

    pub fn tile_height(self, tile: Tile, rows: usize) -> usize {
        match (tile, self.matrices) {
            (Tile::Small, Some(matrices)) if self.few_rows == FewRows::Matrices => matrices.size,
            (Tile::Small, _) => rows.next_power_of_two().min(8),
            (Tile::Medium, _) => STAGED_HEIGHT,
            (Tile::Large, _) => 2 * STAGED_HEIGHT,
        }
    }

    pub fn tile_heights(self) -> Vec<usize> {
        let small = [1, 2, 4, 8].map(|rows| self.tile_height(Tile::Small, rows));
        let mut heights = [&small[..], &[Tile::Medium, Tile::Large].map(|tile| self.tile_height(tile, 1))].concat();
        heights.dedup();
        heights
    }

    /// The most queries in a job of attention. Their scores and sums must fit in 32 KiB of workgroup memory.
    pub fn attention_queries(self, kernel: AttentionKernel, shape: &AttentionShape) -> usize {
        let most = if shape.head_size <= 128 { 32 } else { 16 };
        let fewest = self.matrices.map_or(4, |matrices| matrices.size);
        match kernel {
            AttentionKernel::Decode => shape.group().next_power_of_two().clamp(fewest, most),
            AttentionKernel::Prefill => most,
        }
    }

    pub fn attention_tilings(self, shape: &AttentionShape) -> Tilings {
        // A prefill tile's partial result is large, so only a long context is worth splitting.
        [(AttentionKernel::Decode, 1), (AttentionKernel::Prefill, 8)].map(|(kernel, segments)| Tiling {
            queries: self.attention_queries(kernel, shape),
            parallel_jobs: parallel_jobs(shape),
            min_positions: segments * MIN_SEGMENT_TOKENS,
        })
    }
}

/// The jobs of attention that fill the GPU. Each runs once for each KV head.
pub fn parallel_jobs(shape: &AttentionShape) -> usize {
    PARALLEL_GROUPS.div_ceil(shape.kv_heads)
}

/// Fails unless the kernels support the model.
pub fn check_shapes(config: &KernelConfig) -> Result<()> {
    let size = config.attention.head_size;
    ensure!(size <= 256, "they take head sizes up to 256, and this model has {size}");
    // A head's state matrix must fit in the registers of one workgroup.
    if let Some(DeltaShape { key_size, value_size, conv_kernel_size, .. }) = config.delta {
        ensure!(
            [key_size, value_size].iter().all(|size| size.is_multiple_of(8) && *size <= 128)
                && (2..=8).contains(&conv_kernel_size),
            "they take gated delta heads of 8, 16, … 128 values and 2 to 8 taps, and this model has {key_size}, \
             {value_size} and {conv_kernel_size}"
        );
    }
    config.check_experts(MAX_TOP_K, MAX_EXPERTS)
}
