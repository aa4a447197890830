//! The cache-blocking loops around the micro-kernels, shared by all encodings. They split the depth into k-blocks and
//! the rows into tiles.

use std::cell::Cell;
use std::ops::Range;

use super::epilogue::OutputTile;
use crate::backend::cpu::prefetch::{KBlockPrefetcher, NextBlockPrefetcher, PrefetchPolicy, Prefetcher};
use crate::backend::cpu::tile::{InputRows, TILE_PANELS, TILE_ROWS, even_tiles};
use crate::backend::simd::{CacheLine, Lanes, Vector};

/// With at most this many tiles of rows, a matmul is memory-bound.
const MEMORY_BOUND_TILES: usize = 4;
const _: () = assert!(MEMORY_BOUND_TILES + 2 >= TILE_ROWS, "compute-bound tiles lack at most one row");
/// The cache lines per panel in a k-block of the memory-bound loop. Two such k-blocks fill half of a small L1 cache.
pub const KC_L1: usize = 32;
/// The cache lines per panel in a k-block of the compute-bound loop. One such k-block fills a quarter of a small L2
/// cache.
const KC_L2: usize = 16 * KC_L1;

thread_local! {
    /// The partial sums between k-blocks: one vector for each row and panel.
    static SUMS: Cell<Vec<[CacheLine; TILE_PANELS]>> = Cell::default();
}

/// The activations and one block of weights, in one encoding. Depths are counted in the cache lines that the
/// micro-kernel reads from a panel.
pub trait GemmOperands {
    type Vector: Vector;
    /// The maximum number of rows in a tile.
    const MAX_ROWS: usize;

    /// Unpacks one k-block of the weights for the following calls of [`GemmOperands::add_tile`]. The range starts at a
    /// multiple of [`KC_L1`] and has at most [`KC_L2`] lines.
    #[inline(always)]
    fn unpack(&mut self, _lines: Range<usize>) {}

    /// Adds the product of `rows` and the k-block `lines` to `sums`. If `IS_COMPUTE_BOUND`, there are `MAX_ROWS` or
    /// `MAX_ROWS - 1` rows.
    fn add_tile<const IS_COMPUTE_BOUND: bool>(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    );
}

/// The unit of parallel work: all rows that a matrix is multiplied with, times one block of its panels.
pub struct GemmTask<'a> {
    pub rows: usize,
    pub input_rows: InputRows<'a>,
    /// The block's panels, one after the other.
    pub block: &'a [CacheLine],
    pub bias: [Lanes; TILE_PANELS],
    pub output: OutputTile<'a>,
}

impl GemmTask<'_> {
    /// Runs the task. `depth` is the number of lines in an unpacked panel. Both loops add a row's terms in depth order,
    /// so the result is batch-invariant.
    #[inline(always)]
    pub fn run<T: GemmOperands>(self, depth: usize, operands: T) {
        let mut lines = SUMS.take();
        lines.resize(lines.len().max(self.rows), bytemuck::Zeroable::zeroed());
        let sums = bytemuck::cast_slice_mut(&mut lines[..self.rows]);
        if self.rows <= MEMORY_BOUND_TILES * T::MAX_ROWS {
            self.run_memory_bound(depth, operands, sums);
        } else {
            self.run_compute_bound(depth, operands, sums);
        }
        SUMS.set(lines);
    }

    /// The loop for few rows. The weights stream from memory once, and all tiles read each k-block from the L1 cache.
    #[inline(always)]
    fn run_memory_bound<T: GemmOperands>(self, depth: usize, mut operands: T, sums: &mut [[Lanes; TILE_PANELS]]) {
        let (tiles, panel_bytes) = (self.rows.div_ceil(T::MAX_ROWS), size_of_val(self.block) / TILE_PANELS);
        let (k_block_bytes, bytes_per_line) = (panel_bytes * KC_L1 / depth, panel_bytes.div_ceil(depth * tiles));
        let (k_blocks, policy) = (depth.div_ceil(KC_L1), PrefetchPolicy::new::<T::Vector>());
        let ahead = policy.distance.div_ceil(k_block_bytes).min(k_blocks);
        sums.fill(self.bias);
        self.output.prefetch(0..self.rows);
        for (index, start) in (0..depth).step_by(KC_L1).enumerate() {
            let k_block = start..depth.min(start + KC_L1);
            operands.unpack(k_block.clone());
            // The prefetch runs ahead of the reads. Past the last k-block, it continues in the next block of panels.
            let offset = (index + ahead).checked_sub(k_blocks);
            let offset =
                offset.map_or((index + ahead) * k_block_bytes, |index| size_of_val(self.block) + index * k_block_bytes);
            for (tile, rows) in even_tiles(self.rows, T::MAX_ROWS).enumerate() {
                let start =
                    self.block.as_ptr().cast::<u8>().wrapping_add(offset + tile * k_block.len() * bytes_per_line);
                let mut prefetcher = KBlockPrefetcher::new(policy, start, panel_bytes, bytes_per_line);
                operands.add_tile::<false>(rows.clone(), k_block.clone(), &mut sums[rows], &mut prefetcher);
            }
        }
        self.output.store::<T::Vector>(0..self.rows, sums);
    }

    /// The loop for many rows. A k-block stays in the L2 cache, while each tile runs through it with its accumulators
    /// in registers.
    #[inline(always)]
    fn run_compute_bound<T: GemmOperands>(self, depth: usize, mut operands: T, sums: &mut [[Lanes; TILE_PANELS]]) {
        let mut prefetcher =
            NextBlockPrefetcher::new(self.block, self.rows.div_ceil(T::MAX_ROWS) * TILE_PANELS * depth);
        for start in (0..depth).step_by(KC_L2) {
            let k_block = start..depth.min(start + KC_L2);
            operands.unpack(k_block.clone());
            for rows in even_tiles(self.rows, T::MAX_ROWS) {
                // With a single k-block, a tile's sums are stored at once, so all tiles reuse the same buffer rows.
                let sums = if k_block.len() == depth { &mut sums[..rows.len()] } else { &mut sums[rows.clone()] };
                if k_block.start == 0 {
                    sums.fill(self.bias);
                }
                if k_block.end == depth {
                    self.output.prefetch(rows.clone());
                }
                operands.add_tile::<true>(rows.clone(), k_block.clone(), sums, &mut prefetcher);
                if k_block.end == depth {
                    self.output.store::<T::Vector>(rows, sums);
                }
            }
        }
    }
}
