//! The order in which tiles of rows go through a block of weights, for every weight format.

use std::ops::Range;

use super::lookahead::{Lookahead, NextBlock, NextChunk};
use super::memory::Disjoint;
use super::simd::{Lanes, Line, Vector, prefetch_run};
use super::tile::{TILE_PANELS, TILE_ROWS, even_tiles};

/// Up to so many tiles, the time goes into waiting for the weights.
const FEW_TILES: usize = 4;
/// Two chunks of four panels take half of a small first-level cache.
const CHUNK_LINES: usize = 32;

/// For each row, a vector for each panel. No vector spans two cache lines.
#[repr(align(64))]
struct Sums<const ROWS: usize>([[Lanes; TILE_PANELS]; ROWS]);

/// Multiplies the rows of an input by one block.
pub trait Tiles {
    type Vector: Vector;
    /// The most rows in a tile.
    const ROWS: usize;

    /// Adds the product of `rows` and these lines of each panel to `sums`.
    fn add(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    );
}

pub struct Sweep<'a> {
    pub rows: usize,
    /// It starts with its panels.
    pub block: &'a [Line],
    /// The lines in a panel.
    pub depth: usize,
    pub bias: [Lanes; TILE_PANELS],
    pub sink: Sink<'a>,
}

impl Sweep<'_> {
    /// Either order adds a row's terms by depth, so the number of rows changes no bit.
    #[inline(always)]
    pub fn run<T: Tiles>(self, tiles: T) {
        if self.rows <= FEW_TILES * T::ROWS { self.chunk_by_chunk(tiles) } else { self.tile_by_tile(tiles) }
    }

    /// The weights stream past once, and each chunk serves every tile from the first-level cache.
    #[inline(always)]
    fn chunk_by_chunk<T: Tiles>(self, tiles: T) {
        let (mut sums, passes) = (Sums([self.bias; FEW_TILES * TILE_ROWS]), self.rows.div_ceil(T::ROWS));
        self.sink.prefetch(0..self.rows);
        for start in (0..self.depth).step_by(CHUNK_LINES) {
            let chunk = start..self.depth.min(start + CHUNK_LINES);
            for (pass, rows) in even_tiles(self.rows, T::ROWS).enumerate() {
                let mut lookahead = NextChunk::new(chunk.clone(), self.depth, self.block.len(), pass, passes);
                tiles.add(rows.clone(), chunk.clone(), &mut sums.0[rows], &mut lookahead);
            }
        }
        self.sink.store::<T::Vector>(0..self.rows, &sums.0);
    }

    /// The block stays in the second-level cache, and a tile's sums in registers.
    #[inline(always)]
    fn tile_by_tile<T: Tiles>(self, tiles: T) {
        let mut lookahead = NextBlock::new(self.block, self.rows.div_ceil(T::ROWS) * TILE_PANELS * self.depth);
        for rows in even_tiles(self.rows, T::ROWS) {
            self.sink.prefetch(rows.clone());
            let mut sums = Sums([self.bias; TILE_ROWS]);
            tiles.add(rows.clone(), 0..self.depth, &mut sums.0, &mut lookahead);
            self.sink.store::<T::Vector>(rows, &sums.0);
        }
    }
}

/// What becomes of a tile's sums.
#[derive(Clone, Copy)]
pub enum Finish {
    Store,
    /// Panels alternate between gate and up; store `silu(gate) * up`.
    Gate,
}

/// The columns of the output that one block makes.
pub struct Sink<'a> {
    pub block: usize,
    pub finish: Finish,
    pub output: &'a Disjoint<'a, Lanes>,
    pub stride: usize,
}

impl Sink<'_> {
    #[inline(always)]
    fn place(&self, row: usize) -> Range<usize> {
        let width = match self.finish {
            Finish::Store => TILE_PANELS,
            Finish::Gate => TILE_PANELS / 2,
        };
        let start = row * self.stride + self.block * width;
        start..start + width
    }

    /// A long prompt's output is far larger than the cache, so its lines are fetched while their sums are made.
    #[inline(always)]
    fn prefetch(&self, rows: Range<usize>) {
        for place in rows.map(|row| self.place(row)) {
            prefetch_run(self.output.address(place.start), place.len() * size_of::<Lanes>());
        }
    }

    #[inline(always)]
    fn store<V: Vector>(&self, rows: Range<usize>, sums: &[[Lanes; TILE_PANELS]]) {
        for (row, sums) in rows.zip(sums) {
            // SAFETY: these columns belong to this block, and each block is one task.
            let output = unsafe { self.output.slice(self.place(row)) };
            match self.finish {
                // `copy_from_slice` would call `memcpy` for these four vectors.
                Finish::Store => {
                    for (output, sum) in output.iter_mut().zip(sums) {
                        *output = V::load(sum).lanes();
                    }
                }
                Finish::Gate => {
                    for (output, [gate, up]) in output.iter_mut().zip(sums.as_chunks().0) {
                        *output = V::load(gate).silu().mul(V::load(up)).lanes();
                    }
                }
            }
        }
    }
}
