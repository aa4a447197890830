//! Linear layers: puts the input into the form that each run of a matrix reads, and shares out the run's blocks.

mod epilogue;
mod float_gemm;
mod float_microkernel;
mod gemm_loop;
mod matrix;
mod packing;
mod quantized;

use epilogue::OutputTile;
pub use float_microkernel::{MicroKernel, pairs};
use gemm_loop::Sweep;
pub use matrix::Matrix;
use matrix::Run;
use packing::Packing;
use quantized::QuantizedInput;

use super::activations::{Activations, ROWS_PER_TASK};
use crate::backend::disjoint::Disjoint;
use crate::backend::encoding::Values;
use crate::backend::simd::{Dot, Isa, Kernel, LANES, Lanes, Target};
use crate::backend::thread_pool::ThreadPool;

/// The input of a linear layer, in the forms that are multiplied.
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
    let (ref output, stride) = output.share(input.count(), matrix.outputs);
    let Scratch { reordered, rounded, quantized } = scratch;
    for runs in matrix.runs.chunk_by(|a, b| a.input_order == b.input_order) {
        let input = runs[0].input_order.as_ref().map_or(input, |order| reorder(pool, input, order, reordered));
        let mut is_quantized = false;
        for run in runs {
            let sweep = |block| sweep(run, block, input.count(), output, stride);
            let blocks = run.blocks();
            match &run.packing {
                &Packing::Half(format) => {
                    let target = Target { isa, format };
                    let input = if target.rounds_activations() { round(target, pool, input, rounded) } else { input };
                    pool.run(blocks, |block| target.run(float_gemm::Block::<false> { input, sweep: sweep(block) }));
                }
                Packing::F32 => {
                    pool.run(blocks, |block| isa.run(float_gemm::Block::<true> { input, sweep: sweep(block) }))
                }
                Packing::Quantized(layout) if layout.scheme.values == Values::E4M3 => {
                    pool.run(blocks, |block| quantized::multiply_fp8(isa, layout, input, sweep(block)));
                }
                Packing::Quantized(layout) => {
                    quantized.fill(isa, pool, input, layout, std::mem::replace(&mut is_quantized, true));
                    pool.run(blocks, |block| quantized::multiply(isa, layout, quantized, sweep(block)));
                }
            }
        }
    }
}

fn sweep<'a>(run: &'a Run, block: usize, rows: usize, output: &'a Disjoint<'a, f32>, stride: usize) -> Sweep<'a> {
    let start = run.outputs.start + block * run.finish.block_outputs();
    let columns = start..run.outputs.end.min(start + run.finish.block_outputs());
    let (block, bias) = run.block(block);
    Sweep { rows, block, bias, sink: OutputTile { columns, finish: run.finish, output, stride } }
}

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

fn round<'a>(target: Target, pool: &ThreadPool, input: &Activations, rounded: &'a mut Activations) -> &'a Activations {
    rounded.reshape(input.count(), input.width().next_multiple_of(LANES) / 2);
    let stride = rounded.stride();
    pool.for_each_chunk(rounded.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
        target.run(Round { input, first_row: task * ROWS_PER_TASK, output, stride });
    });
    rounded
}

struct Round<'a> {
    input: &'a Activations,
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
