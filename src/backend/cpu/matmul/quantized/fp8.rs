//! The GEMM for FP8 weights. They are not small integers, so each k-block is converted to f32 for the float
//! micro-kernel.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::gemm::{SCRATCH, Scratch};
use super::layout::{Layout, Panels, SUBBLOCK};
use super::scales;
use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::matmul::float_gemm::Operands;
use crate::backend::cpu::matmul::float_microkernel::pairs;
use crate::backend::cpu::matmul::gemm_loop::{GemmOperands, GemmTask};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS};
use crate::backend::simd::{CacheLine, Dot, F32Dot, IntVector, Isa, Kernel, Lanes, Vector};

/// Runs one task with FP8 weights.
pub fn multiply_fp8(isa: Isa, layout: &Layout, input: &Activations, task: GemmTask) {
    SCRATCH.with_borrow_mut(|scratch| isa.run(Fp8Gemm { isa, layout, input, task, scratch }));
}

struct Fp8Gemm<'a> {
    isa: Isa,
    layout: &'a Layout,
    input: &'a Activations,
    task: GemmTask<'a>,
    scratch: &'a mut Scratch,
}

impl Kernel for Fp8Gemm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { isa, layout, input, task, scratch } = self;
        let (block, activations) = (task.block, pairs::<F32Dot<D::Vector>>(input).select(task.input_rows));
        let operands = Fp8Operands::<D::Vector> { isa, layout, activations, block, scratch, vector: PhantomData };
        task.run(input.width(), operands);
    }
}

struct Fp8Operands<'a, V> {
    isa: Isa,
    layout: &'a Layout,
    activations: Strided<'a, f32>,
    block: &'a [CacheLine],
    scratch: &'a mut Scratch,
    vector: PhantomData<V>,
}

impl<V: Vector> GemmOperands for Fp8Operands<'_, V> {
    type Vector = V;
    const MAX_ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn unpack(&mut self, depths: Range<usize>) {
        let (subblocks, Scratch { weights, scales }) =
            (depths.start / SUBBLOCK..depths.end.div_ceil(SUBBLOCK), &mut *self.scratch);
        let Self { layout, block, .. } = *self;
        self.isa.run(scales::Unpack { layout, block, subblocks: subblocks.clone(), output: scales });
        weights.resize(weights.len().max(TILE_PANELS * subblocks.len() * SUBBLOCK), CacheLine::zeroed());
        let mut outputs = bytemuck::cast_slice_mut::<_, [Lanes; 4]>(weights).iter_mut();
        for panel in 0..TILE_PANELS {
            for (subblock, scales) in subblocks.clone().zip(&*scales) {
                let scale = V::load(&scales.scales[panel]);
                let quads = Panels::packed(layout, block).subblock(8, panel, subblock);
                for (quad, output) in quads.iter().zip(&mut outputs) {
                    for depth in 0..4 {
                        output[depth] = widen::<V>(V::Int::load(quad).shift_left(24 - 8 * depth)).mul(scale).lanes();
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_tile<const IS_COMPUTE_BOUND: bool>(
        &self,
        rows: Range<usize>,
        depths: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    ) {
        let operands = Operands::<F32Dot<V>> {
            activations: self.activations.offset(0, depths.start),
            weights: Strided::new(&self.scratch.weights, depths.len().next_multiple_of(SUBBLOCK)),
        };
        operands.add_tile::<IS_COMPUTE_BOUND>(rows, 0..depths.len(), sums, prefetcher);
    }
}

/// Converts the E4M3 code in the highest byte of each word to f32. No intermediate value is subnormal, which would be
/// slow.
#[inline(always)]
fn widen<V: Vector>(words: V::Int) -> V {
    const SIGN: u32 = 1 << 31;
    // With 112 added to its exponent, a normal code reads as its magnitude / 256. The sign bit is set, to negate it.
    let fields = words.shift_right(4).and(V::Int::splat(0x7f << 20)).or(V::Int::splat(SIGN | 112 << 23));
    let normal = V::load(&bytemuck::cast(fields.line()));
    // A subnormal code has no implicit leading 1, and twice the step size. The second operand is its negated value, and
    // is the greater of the two only for subnormal codes.
    let negative = normal.max(normal.mul_add(V::splat(2.0), V::splat(1.0 / 16384.0)));
    let factor = words.and(V::Int::splat(SIGN)).add(V::Int::splat((-256f32).to_bits()));
    negative.mul(V::load(&bytemuck::cast(factor.line())))
}
