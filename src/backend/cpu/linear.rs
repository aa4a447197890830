//! Linear layers over packed weights.

use std::ops::Range;

use super::matrix::Matrix;
use super::memory::{Disjoint, Rows};
use super::pool::Pool;
use super::simd::{Dot, Kernel, LANES, Lanes, Target, Vector};
use super::tile::{Lookahead, Product, Strided, TILE_PANELS, TILE_ROWS, row_tiles};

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

impl Linear<'_> {
    /// `scratch` takes the input in the form that the instruction set multiplies.
    pub fn run(&self, target: Target, pool: &Pool, scratch: &mut Rows, output: &mut Rows) {
        let Self { input, matrix, finish } = *self;
        assert_eq!(input.width(), matrix.inputs);
        let input = if target.run(RoundsActivations) {
            scratch.reshape(input.count(), input.width().next_multiple_of(LANES) / 2);
            let stride = scratch.stride();
            pool.for_each_chunk(scratch.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
                target.run(Round { input, first_row: task * ROWS_PER_TASK, output, stride });
            });
            scratch
        } else {
            input
        };
        output.reshape(input.count(), matrix.outputs);
        let stride = output.stride();
        let output = &Disjoint::new(output.vectors_mut());
        pool.run(matrix.blocks(), |block| target.run(Block { input, matrix, block, finish, output, stride }));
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
    block: usize,
    finish: Finish,
    output: &'a Disjoint<'a, Lanes>,
    stride: usize,
}

impl Kernel for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let (lines, bias) = self.matrix.block(self.block);
        let depth = self.matrix.depth();
        let activations = Strided {
            data: bytemuck::cast_slice(self.input.vectors()),
            stride: self.input.stride() * size_of::<Lanes>() / size_of::<D::Pair>(),
        };
        let tiles = row_tiles(self.input.count());
        let mut lookahead = Lookahead::new(lines.as_ptr_range().end, tiles.len());
        for rows in tiles {
            let mut sums = [bias; TILE_ROWS];
            let product = Product::<D> {
                activations: activations.from(rows.start, 0),
                rows: rows.len(),
                weights: Strided { data: lines, stride: depth },
                panels: TILE_PANELS,
                depth,
            };
            product.add_to(sums.as_flattened_mut(), TILE_PANELS, &mut lookahead);
            self.store::<D::Vector>(rows, &sums);
        }
    }
}

impl Block<'_> {
    #[inline(always)]
    fn store<V: Vector>(&self, rows: Range<usize>, sums: &[[Lanes; TILE_PANELS]]) {
        let width = match self.finish {
            Finish::Store => TILE_PANELS,
            Finish::Gate => TILE_PANELS / 2,
        };
        for (row, sums) in rows.zip(sums) {
            let start = row * self.stride + self.block * width;
            // SAFETY: these columns belong to this block, and each block is one task.
            let output = unsafe { self.output.slice(start..start + width) };
            match self.finish {
                Finish::Store => output.copy_from_slice(sums),
                Finish::Gate => {
                    for (output, [gate, up]) in output.iter_mut().zip(sums.as_chunks().0) {
                        *output = V::load(gate).silu().mul(V::load(up)).lanes();
                    }
                }
            }
        }
    }
}
