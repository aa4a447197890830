//! The matmul of linear layers and experts. This file converts the input to the form that each encoding needs, and
//! distributes the work over the threads.
//!
//! Weights are packed when they are loaded. A *panel* holds 16 output columns, one in each SIMD lane, as a run of cache
//! lines along the *depth* (the k dimension). A *block* is four panels, and one task multiplies one block by all rows
//! that its matrix is given. `gemm_loop` splits a task into k-blocks and *tiles* of a few rows. The inner loops are in
//! `float_microkernel` and `quantized::int8_microkernel`.

mod epilogue;
mod float_gemm;
mod float_microkernel;
mod gated;
mod gemm_loop;
mod matrix;
mod packing;
mod quantized;

use std::mem::{replace, take};
use std::ops::Range;

use float_gemm::FloatGemm;
pub use float_microkernel::{MicroKernel, pairs};
pub use gated::PartPlace;
pub use matrix::Matrix;
use matrix::{Epilogues, Segment};
use packing::Packing;
use quantized::QuantizedInput;

use super::activations::{Activations, ROWS_PER_TASK};
use super::tile::InputRows;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::encoding::Values;
use crate::backend::simd::{Dot, HalfType, Isa, Kernel, LANES, Lanes, Target};
use crate::backend::thread_pool::ThreadPool;

/// Reusable buffers for the converted forms of a matmul's input.
#[derive(Default)]
pub struct Scratch {
    gathered: Activations,
    reordered: Activations,
    rounded: Activations,
    quantized: QuantizedInput,
}

/// One matrix of a grouped matmul, and the rows of the output that it computes.
pub struct Group<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
}

/// Everything that a matmul needs besides its operands.
pub struct Matmul<'a> {
    pub isa: Isa,
    pub pool: &'a ThreadPool,
    pub scratch: &'a mut Scratch,
}

impl Matmul<'_> {
    pub fn multiply(&mut self, input: &Activations, matrix: &Matrix, output: &mut Activations) {
        self.multiply_grouped(input, None, &[Group { matrix, rows: 0..input.count() }], output);
    }

    /// The grouped matmul of a mixture of experts. Row `r` of the output is row `sources[r]` of the input, or else row
    /// `r`, times the matrix of its group. The matrices have the same size, and the groups cover the rows in order.
    pub fn multiply_grouped(
        &mut self,
        input: &Activations,
        sources: Option<&[u32]>,
        groups: &[Group],
        output: &mut Activations,
    ) {
        assert!(groups.is_sorted_by(|a, b| a.rows.end == b.rows.start && a.matrix.outputs == b.matrix.outputs));
        let output = output.reshape_shared(groups[groups.len() - 1].rows.end, groups[0].matrix.outputs);
        if groups.iter().all(|group| group.matrix.has_same_encodings(groups[0].matrix)) {
            let input_rows = |rows: Range<usize>| match sources {
                Some(sources) => InputRows::Listed(&sources[rows]),
                None => InputRows::From(rows.start),
            };
            return self.run(input, input_rows, groups, Epilogues::Fused, &output);
        }
        // Experts with different encodings or input orders, as with GPTQ's `desc_act`, need differently converted
        // inputs. Each run of equal ones gathers its rows first, so that it converts only those.
        for run in groups.chunk_by(|a, b| a.matrix.has_same_encodings(b.matrix)) {
            let (rows, mut gathered) =
                (run[0].rows.start..run[run.len() - 1].rows.end, take(&mut self.scratch.gathered));
            gathered.gather(input, rows.clone().map(|row| sources.map_or(row, |sources| sources[row] as usize)));
            self.run(&gathered, |own| InputRows::From(own.start - rows.start), run, Epilogues::Fused, &output);
            self.scratch.gathered = gathered;
        }
    }

    /// Multiplies groups whose matrices have the same encodings. All their blocks are the tasks of one parallel
    /// loop, so the threads have work even if each group has a single row. `input_rows` maps a group's rows of the
    /// output to those of the input.
    fn run<'r>(
        &mut self,
        input: &Activations,
        input_rows: impl Fn(Range<usize>) -> InputRows<'r> + Sync,
        groups: &[Group],
        epilogues: Epilogues,
        output: &(Disjoint<f32>, usize),
    ) {
        let (isa, pool, Scratch { reordered, rounded, quantized, .. }) = (self.isa, self.pool, &mut *self.scratch);
        assert_eq!(input.width(), groups[0].matrix.inputs);
        let mut indices = 0..;
        for segments in groups[0].matrix.segments.chunk_by(|a, b| a.input_order == b.input_order) {
            let input = segments[0].input_order.as_ref().map_or(input, |order| reorder(pool, input, order, reordered));
            let mut is_quantized = false;
            for (segment, index) in segments.iter().zip(&mut indices) {
                let (blocks, tasks) = (segment.blocks(), segment.blocks() * groups.len());
                let task = |number: usize| {
                    let Group { matrix, rows } = &groups[number / blocks];
                    let segment: &Segment = &matrix.segments[index];
                    segment.task(number % blocks, (input_rows(rows.clone()), rows.clone()), epilogues, output)
                };
                match &segment.packing {
                    &Packing::Half(format) => {
                        let target = Target { isa, format };
                        let input = if format == HalfType::Bf16 { round(target, pool, input, rounded) } else { input };
                        pool.run(tasks, |number| target.run(FloatGemm::<false> { input, task: task(number) }));
                    }
                    Packing::F32 => pool.run(tasks, |number| isa.run(FloatGemm::<true> { input, task: task(number) })),
                    Packing::Quantized(layout) if layout.scheme.values == Values::E4M3 => {
                        pool.run(tasks, |number| quantized::multiply_fp8(isa, layout, input, task(number)));
                    }
                    Packing::Quantized(layout) => {
                        quantized.fill(isa, pool, input, layout, replace(&mut is_quantized, true));
                        pool.run(tasks, |number| quantized::multiply(isa, layout, quantized, task(number)));
                    }
                }
            }
        }
    }
}

/// Permutes each row's columns into the order of the weights' inputs, as GPTQ's `desc_act` needs.
fn reorder<'a>(pool: &ThreadPool, input: &Activations, order: &[u32], output: &'a mut Activations) -> &'a Activations {
    output.reshape(input.count(), input.width());
    let stride = output.stride();
    pool.for_each_chunk(output.vectors_mut(), ROWS_PER_TASK * stride, |task, rows| {
        for (output, row) in rows.chunks_mut(stride).zip(task * ROWS_PER_TASK..) {
            let ((output, padding), row) = (output.as_flattened_mut().split_at_mut(order.len()), input.row(row));
            output.iter_mut().zip(order).for_each(|(output, &at)| *output = row[at as usize]);
            padding.fill(0.0);
        }
    });
    output
}

/// Rounds the input to bf16, in the form that the target reads.
fn round<'a>(target: Target, pool: &ThreadPool, input: &Activations, rounded: &'a mut Activations) -> &'a Activations {
    rounded
        .reshape(input.count(), input.width().next_multiple_of(LANES) * target.activation_bytes() / size_of::<f32>());
    let stride = rounded.stride();
    pool.for_each_chunk(rounded.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
        target.run(RoundToBf16 { input, first_row: task * ROWS_PER_TASK, output, stride });
    });
    rounded
}

struct RoundToBf16<'a> {
    input: &'a Activations,
    first_row: usize,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for RoundToBf16<'_> {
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
