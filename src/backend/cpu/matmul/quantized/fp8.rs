//! FP8 weights. Their values are no small integers, so they are widened to f32 as they are needed.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::gemm::{SCRATCH, Scratch};
use super::layout::{Layout, Panels, STRIPE};
use super::scales;
use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::matmul::float_gemm::Operands;
use crate::backend::cpu::matmul::float_microkernel::pairs;
use crate::backend::cpu::matmul::gemm_loop::{Sweep, Tiles};
use crate::backend::cpu::prefetch::Lookahead;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS};
use crate::backend::simd::{CacheLine, Dot, Float32, Isa, Kernel, Lanes, Vector, Words};

/// All rows times one block of FP8 codes.
pub fn multiply_fp8(isa: Isa, layout: &Layout, input: &Activations, sweep: Sweep) {
    SCRATCH.with_borrow_mut(|scratch| isa.run(Block { isa, layout, input, sweep, scratch }));
}

struct Block<'a> {
    isa: Isa,
    layout: &'a Layout,
    input: &'a Activations,
    sweep: Sweep<'a>,
    scratch: &'a mut Scratch,
}

impl Kernel for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { isa, layout, input, sweep, scratch } = self;
        let tiles = Widened::<D::Vector> { isa, layout, input, block: sweep.block, scratch, vector: PhantomData };
        sweep.run(input.width(), tiles);
    }
}

struct Widened<'a, V> {
    isa: Isa,
    layout: &'a Layout,
    input: &'a Activations,
    block: &'a [CacheLine],
    scratch: &'a mut Scratch,
    vector: PhantomData<V>,
}

impl<V: Vector> Tiles for Widened<'_, V> {
    type Vector = V;
    const ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn prepare(&mut self, depths: Range<usize>) {
        let (stripes, Scratch { weights, scales }) =
            (depths.start / STRIPE..depths.end.div_ceil(STRIPE), &mut *self.scratch);
        let Self { layout, block, .. } = *self;
        self.isa.run(scales::Expand { layout, block, stripes: stripes.clone(), output: scales });
        weights.resize(weights.len().max(TILE_PANELS * stripes.len() * STRIPE), CacheLine::zeroed());
        let mut outputs = bytemuck::cast_slice_mut::<_, [Lanes; 4]>(weights).iter_mut();
        for panel in 0..TILE_PANELS {
            for (stripe, scales) in stripes.clone().zip(&*scales) {
                let scale = V::load(&scales.scales[panel]);
                for (quad, output) in Panels::packed(layout, block).stripe(8, panel, stripe).iter().zip(&mut outputs) {
                    for depth in 0..4 {
                        output[depth] = widen::<V>(V::Words::load(quad).shift_left(24 - 8 * depth)).mul(scale).lanes();
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add<const IS_SLAB: bool>(
        &self,
        rows: Range<usize>,
        depths: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let operands = Operands::<Float32<V>> {
            activations: pairs::<Float32<V>>(self.input).from(0, depths.start),
            weights: Strided { data: &self.scratch.weights, stride: depths.len().next_multiple_of(STRIPE) },
        };
        operands.add::<IS_SLAB>(rows, 0..depths.len(), sums, lookahead);
    }
}

/// The values of the E4M3 codes in the highest byte of each word. No step has a subnormal, which would be slow.
#[inline(always)]
fn widen<V: Vector>(words: V::Words) -> V {
    const SIGN: u32 = 1 << 31;
    // With 112 added to its exponent, a normal code reads as its magnitude over 256. This is the negative of that.
    let fields = words.shift_right(4).and(V::Words::splat(0x7f << 20)).or(V::Words::splat(SIGN | 112 << 23));
    let normal = V::load(&bytemuck::cast(fields.line()));
    // A subnormal code has no leading 1 and twice the step. For such codes alone, this is the greater of the two.
    let negative = normal.max(normal.mul_add(V::splat(2.0), V::splat(1.0 / 16384.0)));
    let factor = words.and(V::Words::splat(SIGN)).add(V::Words::splat((-256f32).to_bits()));
    negative.mul(V::load(&bytemuck::cast(factor.line())))
}
