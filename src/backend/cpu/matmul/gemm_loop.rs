//! The order in which tiles of rows go through a block of weights, for every encoding.

use std::cell::Cell;
use std::ops::Range;

use super::epilogue::OutputTile;
use crate::backend::cpu::prefetch::{KBlockPrefetcher, NextBlockPrefetcher, PrefetchPolicy, Prefetcher};
use crate::backend::cpu::tile::{TILE_PANELS, TILE_ROWS, even_tiles};
use crate::backend::simd::{CacheLine, Lanes, Vector};

/// Up to so many tiles, the time goes into waiting for the weights.
const MEMORY_BOUND_TILES: usize = 4;
const _: () = assert!(MEMORY_BOUND_TILES + 2 >= TILE_ROWS, "more tiles than a few are full, give or take a row");
/// Two chunks of four panels take half of a small first-level cache.
pub const KC_L1: usize = 32;
/// A slab of four panels takes a quarter of a small second-level cache.
const KC_L2: usize = 16 * KC_L1;

thread_local! {
    /// For each row, a line of sums for each panel.
    static SUMS: Cell<Vec<[CacheLine; TILE_PANELS]>> = Cell::default();
}

/// Multiplies the rows of an input by one block. Depths are counted in the lines that a tile reads of a panel.
pub trait GemmOperands {
    type Vector: Vector;
    /// The most rows in a tile.
    const MAX_ROWS: usize;

    /// Unpacks what the next calls of [`GemmOperands::add`] share. The range starts with a chunk, and is no longer than a
    /// slab.
    #[inline(always)]
    fn unpack(&mut self, _lines: Range<usize>) {}

    /// Adds the product of `rows` and these lines of each panel to `sums`. A slab's tile lacks at most one row.
    fn add_tile<const IS_COMPUTE_BOUND: bool>(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    );
}

pub struct GemmTask<'a> {
    pub rows: usize,
    /// Its panels, one after the other.
    pub block: &'a [CacheLine],
    pub bias: [Lanes; TILE_PANELS],
    pub output: OutputTile<'a>,
}

impl GemmTask<'_> {
    /// A panel has `depth` lines once it is unpacked. Either order adds a row's terms by depth, so the number of rows
    /// changes no bit.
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

    /// The weights stream past once, and each chunk serves every tile from the first-level cache.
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
            // The last chunk is followed by the first of the next block.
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

    /// A slab stays in the second-level cache, while each tile goes through it with its sums in registers.
    #[inline(always)]
    fn run_compute_bound<T: GemmOperands>(self, depth: usize, mut operands: T, sums: &mut [[Lanes; TILE_PANELS]]) {
        let mut prefetcher =
            NextBlockPrefetcher::new(self.block, self.rows.div_ceil(T::MAX_ROWS) * TILE_PANELS * depth);
        for start in (0..depth).step_by(KC_L2) {
            let k_block = start..depth.min(start + KC_L2);
            operands.unpack(k_block.clone());
            for rows in even_tiles(self.rows, T::MAX_ROWS) {
                // With one slab, no sums outlive their tile, so all tiles use the same few.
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
