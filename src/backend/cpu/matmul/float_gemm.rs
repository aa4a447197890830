//! The GEMM for bf16, f16 and f32 weights, which connects the loops of `gemm_loop` to the float micro-kernel.

use std::ops::Range;

use super::float_microkernel::{MicroKernel, pairs};
use super::gemm_loop::{GemmOperands, GemmTask};
use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS};
use crate::backend::simd::{CacheLine, Dot, F32Dot, FloatDot, Kernel, Lanes};

/// Runs one task with float weights. The weights are f32 if `IS_F32`, and otherwise have the format of the kernel's
/// [`Dot`].
pub struct FloatGemm<'a, const IS_F32: bool> {
    pub input: &'a Activations,
    pub task: GemmTask<'a>,
}

impl<const IS_F32: bool> Kernel for FloatGemm<'_, IS_F32> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        if IS_F32 { self.multiply::<F32Dot<D::Vector>>() } else { self.multiply::<D>() }
    }
}

impl<const IS_F32: bool> FloatGemm<'_, IS_F32> {
    #[inline(always)]
    fn multiply<S: FloatDot>(self) {
        let (block, activations) = (self.task.block, pairs::<S>(self.input).select(self.task.input_rows));
        let depth = block.len() / TILE_PANELS;
        self.task.run(depth, Operands::<S> { activations, weights: Strided::new(block, depth) });
    }
}

pub struct Operands<'a, S: FloatDot> {
    pub activations: Strided<'a, S::Pair>,
    pub weights: Strided<'a, CacheLine>,
}

impl<S: FloatDot> GemmOperands for Operands<'_, S> {
    type Vector = S::Vector;
    const MAX_ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn add_tile<const IS_COMPUTE_BOUND: bool>(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    ) {
        let kernel = MicroKernel::<S> {
            activations: self.activations.offset(rows.start, lines.start),
            rows: rows.len(),
            weights: self.weights.offset(0, lines.start),
            panels: TILE_PANELS,
            depth: lines.len(),
        };
        kernel.add_to(sums.as_flattened_mut(), TILE_PANELS, prefetcher);
    }
}
