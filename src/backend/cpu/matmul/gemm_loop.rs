//! The order in which tiles of rows go through a block of weights, for every encoding.

use std::cell::Cell;
use std::ops::Range;

use super::epilogue::OutputTile;
use crate::backend::cpu::prefetch::{LaterChunk, Lookahead, NextBlock, Streaming};
use crate::backend::cpu::tile::{TILE_PANELS, TILE_ROWS, even_tiles};
use crate::backend::simd::{CacheLine, Lanes, Vector};

/// Up to so many tiles, the time goes into waiting for the weights.
const FEW_TILES: usize = 4;
const _: () = assert!(FEW_TILES + 2 >= TILE_ROWS, "more tiles than a few are full, give or take a row");
/// Two chunks of four panels take half of a small first-level cache.
pub const CHUNK_LINES: usize = 32;
/// A slab of four panels takes a quarter of a small second-level cache.
const SLAB_LINES: usize = 16 * CHUNK_LINES;

thread_local! {
    /// For each row, a line of sums for each panel.
    static SUMS: Cell<Vec<[CacheLine; TILE_PANELS]>> = Cell::default();
}

/// Multiplies the rows of an input by one block. Depths are counted in the lines that a tile reads of a panel.
pub trait Tiles {
    type Vector: Vector;
    /// The most rows in a tile.
    const ROWS: usize;

    /// Unpacks what the next calls of [`Tiles::add`] share. The range starts with a chunk, and is no longer than a
    /// slab.
    #[inline(always)]
    fn prepare(&mut self, _lines: Range<usize>) {}

    /// Adds the product of `rows` and these lines of each panel to `sums`. A slab's tile lacks at most one row.
    fn add<const IS_SLAB: bool>(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    );
}

pub struct Sweep<'a> {
    pub rows: usize,
    /// Its panels, one after the other.
    pub block: &'a [CacheLine],
    pub bias: [Lanes; TILE_PANELS],
    pub sink: OutputTile<'a>,
}

impl Sweep<'_> {
    /// A panel has `depth` lines once it is unpacked. Either order adds a row's terms by depth, so the number of rows
    /// changes no bit.
    #[inline(always)]
    pub fn run<T: Tiles>(self, depth: usize, tiles: T) {
        let mut lines = SUMS.take();
        lines.resize(lines.len().max(self.rows), bytemuck::Zeroable::zeroed());
        let sums = bytemuck::cast_slice_mut(&mut lines[..self.rows]);
        if self.rows <= FEW_TILES * T::ROWS {
            self.chunk_by_chunk(depth, tiles, sums);
        } else {
            self.slab_by_slab(depth, tiles, sums);
        }
        SUMS.set(lines);
    }

    /// The weights stream past once, and each chunk serves every tile from the first-level cache.
    #[inline(always)]
    fn chunk_by_chunk<T: Tiles>(self, depth: usize, mut tiles: T, sums: &mut [[Lanes; TILE_PANELS]]) {
        let (passes, panel_bytes) = (self.rows.div_ceil(T::ROWS), size_of_val(self.block) / TILE_PANELS);
        let (chunk_bytes, bytes_per_line) = (panel_bytes * CHUNK_LINES / depth, panel_bytes.div_ceil(depth * passes));
        let (chunks, streaming) = (depth.div_ceil(CHUNK_LINES), Streaming::new::<T::Vector>());
        let ahead = streaming.ahead_bytes.div_ceil(chunk_bytes).min(chunks);
        sums.fill(self.bias);
        self.sink.prefetch(0..self.rows);
        for (index, start) in (0..depth).step_by(CHUNK_LINES).enumerate() {
            let chunk = start..depth.min(start + CHUNK_LINES);
            tiles.prepare(chunk.clone());
            // The last chunk is followed by the first of the next block.
            let later = (index + ahead).checked_sub(chunks);
            let later =
                later.map_or((index + ahead) * chunk_bytes, |index| size_of_val(self.block) + index * chunk_bytes);
            for (pass, rows) in even_tiles(self.rows, T::ROWS).enumerate() {
                let start = self.block.as_ptr().cast::<u8>().wrapping_add(later + pass * chunk.len() * bytes_per_line);
                let mut lookahead = LaterChunk::new(streaming, start, panel_bytes, bytes_per_line);
                tiles.add::<false>(rows.clone(), chunk.clone(), &mut sums[rows], &mut lookahead);
            }
        }
        self.sink.store::<T::Vector>(0..self.rows, sums);
    }

    /// A slab stays in the second-level cache, while each tile goes through it with its sums in registers.
    #[inline(always)]
    fn slab_by_slab<T: Tiles>(self, depth: usize, mut tiles: T, sums: &mut [[Lanes; TILE_PANELS]]) {
        let mut lookahead = NextBlock::new(self.block, self.rows.div_ceil(T::ROWS) * TILE_PANELS * depth);
        for start in (0..depth).step_by(SLAB_LINES) {
            let slab = start..depth.min(start + SLAB_LINES);
            tiles.prepare(slab.clone());
            for rows in even_tiles(self.rows, T::ROWS) {
                // With one slab, no sums outlive their tile, so all tiles use the same few.
                let sums = if slab.len() == depth { &mut sums[..rows.len()] } else { &mut sums[rows.clone()] };
                if slab.start == 0 {
                    sums.fill(self.bias);
                }
                if slab.end == depth {
                    self.sink.prefetch(rows.clone());
                }
                tiles.add::<true>(rows.clone(), slab.clone(), sums, &mut lookahead);
                if slab.end == depth {
                    self.sink.store::<T::Vector>(rows, sums);
                }
            }
        }
    }
}
