//! The matmul of linear layers. This file converts the input to the form that each encoding needs, and distributes the
//! work over the threads.
//!
//! Weights are packed when they are loaded. A *panel* holds 16 output columns, one in each SIMD lane, as a run of cache
//! lines along the *depth* (the k dimension). A *block* is four panels, and one task multiplies all rows by one block.
//! `gemm_loop` splits a task into k-blocks and *tiles* of a few rows. The inner loops are in `float_microkernel` and
//! `quantized::int8_microkernel`.

mod epilogue;
mod float_gemm;
mod float_microkernel;
mod gemm_loop;
mod matrix;
mod packing;
mod quantized;

use float_gemm::FloatGemm;
pub use float_microkernel::{MicroKernel, pairs};
pub use matrix::Matrix;
use packing::Packing;
use quantized::QuantizedInput;

use super::activations::{Activations, ROWS_PER_TASK};
use crate::backend::encoding::Values;
use crate::backend::simd::{Dot, Isa, Kernel, LANES, Lanes, Target};
use crate::backend::thread_pool::ThreadPool;

/// Reusable buffers for the converted forms of a linear layer's input.
#[derive(Default)]
pub struct Scratch {
    reordered: Activations,
    rounded: Activations,
    quantized: QuantizedInput,
}

pub fn multiply(
    isa: Isa,
    pool: &ThreadPool,
    scratch: &mut Scratch,
    input: &Activations,
    matrix: &Matrix,
    output: &mut Activations,
) {
    assert_eq!(input.width(), matrix.inputs);
    let (ref output, stride) = output.reshape_shared(input.count(), matrix.outputs);
    let Scratch { reordered, rounded, quantized } = scratch;
    for segments in matrix.segments.chunk_by(|a, b| a.input_order == b.input_order) {
        let input = segments[0].input_order.as_ref().map_or(input, |order| reorder(pool, input, order, reordered));
        let mut is_quantized = false;
        for segment in segments {
            let task = |block| segment.task(block, input.count(), output, stride);
            let blocks = segment.blocks();
            match &segment.packing {
                &Packing::Half(format) => {
                    let target = Target { isa, format };
                    let input = if target.rounds_activations() { round(target, pool, input, rounded) } else { input };
                    pool.run(blocks, |block| target.run(FloatGemm::<false> { input, task: task(block) }));
                }
                Packing::F32 => pool.run(blocks, |block| isa.run(FloatGemm::<true> { input, task: task(block) })),
                Packing::Quantized(layout) if layout.scheme.values == Values::E4M3 => {
                    pool.run(blocks, |block| quantized::multiply_fp8(isa, layout, input, task(block)));
                }
                Packing::Quantized(layout) => {
                    quantized.fill(isa, pool, input, layout, std::mem::replace(&mut is_quantized, true));
                    pool.run(blocks, |block| quantized::multiply(isa, layout, quantized, task(block)));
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

/// Rounds the input to bf16 pairs, for a target that multiplies in bf16.
fn round<'a>(target: Target, pool: &ThreadPool, input: &Activations, rounded: &'a mut Activations) -> &'a Activations {
    rounded.reshape(input.count(), input.width().next_multiple_of(LANES) / 2);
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
