//! Linear layers over packed weights.

use std::ops::Range;

use bytemuck::Zeroable;

use super::lookahead::Lookahead;
use super::matrix::{Matrix, Packing};
use super::memory::{Disjoint, Rows};
use super::pool::Pool;
use super::quantized::{self, Activations, Quantize};
use super::simd::{Dot, Kernel, LANES, Lanes, Line, Target};
use super::sweep::{Finish, Sink, Sweep, Tiles};
use super::tile::{Product, Strided, TILE_PANELS, TILE_ROWS, pairs};
use crate::backend::q8;

/// Rows for one task of a row-by-row operation. Fewer are not worth waking a worker.
pub const ROWS_PER_TASK: usize = 16;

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
        let sweep = |index| {
            let ((block, bias), sink) = (matrix.block(index), Sink { block: index, finish, output, stride });
            Sweep { rows: input.count(), block, depth: matrix.depth(), bias, sink }
        };
        if matrix.packing == Packing::Q8 {
            let input = self.quantize(target, pool, &mut scratch.quantized);
            pool.run(matrix.blocks(), |block| target.isa.run_integers(quantized::Block { input, sweep: sweep(block) }));
        } else {
            let input =
                if target.run(RoundsActivations) { self.round(target, pool, &mut scratch.rounded) } else { input };
            pool.run(matrix.blocks(), |block| target.run(Block { input, sweep: sweep(block) }));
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

/// All rows times one block of 16-bit panels.
struct Block<'a> {
    input: &'a Rows,
    sweep: Sweep<'a>,
}

impl Kernel for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let weights = Strided { data: self.sweep.block, stride: self.sweep.depth };
        self.sweep.run(Operands::<D> { activations: pairs::<D>(self.input), weights });
    }
}

struct Operands<'a, D: Dot> {
    activations: Strided<'a, D::Pair>,
    weights: Strided<'a, Line>,
}

impl<D: Dot> Tiles for Operands<'_, D> {
    type Vector = D::Vector;
    const ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn add(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let product = Product::<D> {
            activations: self.activations.from(rows.start, lines.start),
            rows: rows.len(),
            weights: self.weights.from(0, lines.start),
            panels: TILE_PANELS,
            depth: lines.len(),
        };
        product.add_to(sums.as_flattened_mut(), TILE_PANELS, lookahead);
    }
}
