//! Linear layers over packed weights.

use std::ops::Range;

use bytemuck::Zeroable;

use super::matrix::{Matrix, Packing};
use super::memory::{Disjoint, Rows};
use super::pool::Pool;
use super::quantized::{self, Activations, Quantize};
use super::simd::{Dot, Kernel, LANES, Lanes, Target, Vector, prefetch_run};
use super::tile::{Lookahead, Product, Strided, TILE_PANELS, TILE_ROWS, row_tiles};
use crate::backend::q8;

/// Rows for one task of a row-by-row operation. Fewer are not worth waking a worker.
pub const ROWS_PER_TASK: usize = 16;

/// What becomes of a tile's sums.
#[derive(Clone, Copy)]
pub enum Finish {
    Store,
    /// Panels alternate between gate and up; store `silu(gate) * up`.
    Gate,
}

pub struct Linear<'a> {
    pub input: &'a Rows,
    pub matrix: &'a Matrix,
    pub finish: Finish,
}

/// The input of a linear layer, in the forms that are multiplied.
#[derive(Default)]
pub struct Scratch {
    rounded: Rows,
    quantized: Vec<Activations>,
}

impl Linear<'_> {
    pub fn run(&self, target: Target, pool: &Pool, scratch: &mut Scratch, output: &mut Rows) {
        let Self { input, matrix, finish } = *self;
        assert_eq!(input.width(), matrix.inputs);
        output.reshape(input.count(), matrix.outputs);
        let stride = output.stride();
        let output = &Disjoint::new(output.vectors_mut());
        let sink = |block| Sink { block, finish, output, stride };
        if matrix.packing == Packing::Q8 {
            let input = self.quantize(target, pool, &mut scratch.quantized);
            pool.run(matrix.blocks(), |block| {
                let (lines, bias) = matrix.block(block);
                target.isa.run_integers(quantized::Block { input, lines, bias, sink: sink(block) });
            });
        } else {
            let input =
                if target.run(RoundsActivations) { self.round(target, pool, &mut scratch.rounded) } else { input };
            pool.run(matrix.blocks(), |block| target.run(Block { input, matrix, sink: sink(block) }));
        }
    }

    fn round<'a>(&self, target: Target, pool: &Pool, rounded: &'a mut Rows) -> &'a Rows {
        let input = self.input;
        rounded.reshape(input.count(), input.width().next_multiple_of(LANES) / 2);
        let stride = rounded.stride();
        pool.for_each_chunk(rounded.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
            target.run(Round { input, first_row: task * ROWS_PER_TASK, output, stride });
        });
        rounded
    }

    fn quantize<'a>(&self, target: Target, pool: &Pool, all: &'a mut Vec<Activations>) -> &'a [Activations] {
        let (input, blocks) = (self.input, self.input.width().div_ceil(q8::BLOCK));
        all.resize(all.len().max(input.count() * blocks), Activations::zeroed());
        let used = &mut all[..input.count() * blocks];
        // Half as many rows, since this is more work for each.
        pool.for_each_chunk(used, ROWS_PER_TASK / 2 * blocks, |task, output| {
            target.isa.run(Quantize { input, first_row: task * ROWS_PER_TASK / 2, output });
        });
        used
    }
}

struct RoundsActivations;

impl Kernel for RoundsActivations {
    type Output = bool;

    fn run<D: Dot>(self) -> bool {
        size_of::<D::Pair>() < size_of::<[f32; 2]>()
    }
}

struct Round<'a> {
    input: &'a Rows,
    first_row: usize,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        for (output, row) in self.output.chunks_mut(self.stride).zip(self.first_row..) {
            let pairs = bytemuck::cast_slice_mut::<_, D::Pair>(output).as_chunks_mut().0;
            for (values, pairs) in self.input.row_vectors(row).iter().zip(pairs) {
                D::to_pairs(values, pairs);
            }
        }
    }
}

/// All rows times one block of panels, which stays in the cache meanwhile.
struct Block<'a> {
    input: &'a Rows,
    matrix: &'a Matrix,
    sink: Sink<'a>,
}

impl Kernel for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let (lines, bias) = self.matrix.block(self.sink.block);
        let depth = self.matrix.depth();
        let activations = Strided {
            data: bytemuck::cast_slice(self.input.vectors()),
            stride: self.input.stride() * size_of::<Lanes>() / size_of::<D::Pair>(),
        };
        let tiles = row_tiles(self.input.count());
        let mut lookahead = Lookahead::new(lines.as_ptr_range().end, tiles.len());
        for rows in tiles {
            self.sink.prefetch(rows.clone());
            let mut sums = [bias; TILE_ROWS];
            let product = Product::<D> {
                activations: activations.from(rows.start, 0),
                rows: rows.len(),
                weights: Strided { data: lines, stride: depth },
                panels: TILE_PANELS,
                depth,
            };
            product.add_to(sums.as_flattened_mut(), TILE_PANELS, &mut lookahead);
            self.sink.store::<D::Vector>(rows, &sums);
        }
    }
}

/// The columns of the output that one block makes.
pub struct Sink<'a> {
    block: usize,
    finish: Finish,
    output: &'a Disjoint<'a, Lanes>,
    stride: usize,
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
    pub fn prefetch(&self, rows: Range<usize>) {
        for place in rows.map(|row| self.place(row)) {
            prefetch_run(self.output.address(place.start), place.len() * size_of::<Lanes>());
        }
    }

    #[inline(always)]
    pub fn store<V: Vector>(&self, rows: Range<usize>, sums: &[[Lanes; TILE_PANELS]]) {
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
