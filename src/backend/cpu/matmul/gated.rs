//! Runs a gated matrix in two passes, so that adapters can be added to its sums before the activation. The bits are
//! those of the fused epilogue.

use std::ops::Range;

use super::epilogue::glu;
use super::matrix::Epilogues;
use super::{Group, Matmul, Matrix};
use crate::backend::Activation;
use crate::backend::cpu::activations::{Activations, ROWS_PER_TASK};
use crate::backend::cpu::tile::InputRows;
use crate::backend::simd::{Dot, Kernel, LANES, Lanes, Vector};

/// Where one part's outputs are in a row of sums.
#[derive(Clone, Copy)]
pub struct PartPlace {
    pub outputs: usize,
    /// The column of its first output, and the distance between its panels of 16 outputs.
    first: usize,
    panel_stride: usize,
}

impl PartPlace {
    /// The first column of a panel.
    #[inline(always)]
    pub fn start(self, panel: usize) -> usize {
        self.first + panel * self.panel_stride
    }
}

impl Matrix {
    /// The place of a part in the output of [`Matmul::multiply_without_activation`]. `columns` is its range in the
    /// outputs of all parts side by side.
    pub fn place_of_sums(&self, part: usize, columns: Range<usize>) -> PartPlace {
        let (first, panel_stride) = match (self.activation, &self.segments[..]) {
            (None, _) => (columns.start, LANES),
            (Some(_), [_]) => (part * LANES, 2 * LANES),
            (Some(_), _) => (part * self.outputs.next_multiple_of(LANES), LANES),
        };
        PartPlace { outputs: columns.len(), first, panel_stride }
    }
}

impl Matmul<'_> {
    /// Like [`Matmul::multiply`], but a gated matrix gives the sums of both its gate and its up projection.
    pub fn multiply_without_activation(&mut self, input: &Activations, matrix: &Matrix, sums: &mut Activations) {
        let width = matrix.activation.map_or(matrix.outputs, |_| 2 * matrix.outputs.next_multiple_of(LANES));
        let (groups, sums) = ([Group { matrix, rows: 0..input.count() }], sums.reshape_shared(input.count(), width));
        self.run(input, |rows| InputRows::From(rows.start), &groups, Epilogues::Skipped, &sums);
    }

    /// Turns those sums of a gated matrix into its output.
    pub fn activate(&self, sums: &Activations, matrix: &Matrix, activation: Activation, output: &mut Activations) {
        let places = [0, 1].map(|part| matrix.place_of_sums(part, 0..matrix.outputs));
        output.reshape(sums.count(), matrix.outputs);
        let stride = output.stride();
        self.pool.for_each_chunk(output.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
            self.isa.run(Activate { sums, first_row: task * ROWS_PER_TASK, places, activation, output, stride });
        });
    }
}

struct Activate<'a> {
    sums: &'a Activations,
    first_row: usize,
    places: [PartPlace; 2],
    activation: Activation,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for Activate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let [gate, up] = self.places;
        for (output, row) in self.output.chunks_mut(self.stride).zip(self.first_row..) {
            let (sums, output) = (self.sums.row_vectors(row), &mut output[..gate.outputs.div_ceil(LANES)]);
            for (panel, output) in output.iter_mut().enumerate() {
                let gate = D::Vector::load(&sums[gate.start(panel) / LANES]);
                let up = D::Vector::load(&sums[up.start(panel) / LANES]);
                *output = glu(self.activation, gate, up).lanes();
            }
            output.as_flattened_mut()[gate.outputs..].fill(0.0);
        }
    }
}
