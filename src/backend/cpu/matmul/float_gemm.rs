//! All rows times one block of float panels.

use std::ops::Range;

use super::float_microkernel::{MicroKernel, pairs};
use super::gemm_loop::{Sweep, Tiles};
use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::prefetch::Lookahead;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS};
use crate::backend::simd::{CacheLine, Dot, Float32, Kernel, Lanes, Step};

/// The weights have 32 bits if `IS_F32`, and otherwise the format of the kernel's [`Dot`].
pub struct Block<'a, const IS_F32: bool> {
    pub input: &'a Activations,
    pub sweep: Sweep<'a>,
}

impl<const IS_F32: bool> Kernel for Block<'_, IS_F32> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        if IS_F32 { self.multiply::<Float32<D::Vector>>() } else { self.multiply::<D>() }
    }
}

impl<const IS_F32: bool> Block<'_, IS_F32> {
    #[inline(always)]
    fn multiply<S: Step>(self) {
        let weights = Strided { data: self.sweep.block, stride: self.sweep.block.len() / TILE_PANELS };
        self.sweep.run(weights.stride, Operands::<S> { activations: pairs::<S>(self.input), weights });
    }
}

pub struct Operands<'a, S: Step> {
    pub activations: Strided<'a, S::Pair>,
    pub weights: Strided<'a, CacheLine>,
}

impl<S: Step> Tiles for Operands<'_, S> {
    type Vector = S::Vector;
    const ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn add<const IS_SLAB: bool>(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let product = MicroKernel::<S> {
            activations: self.activations.from(rows.start, lines.start),
            rows: rows.len(),
            weights: self.weights.from(0, lines.start),
            panels: TILE_PANELS,
            depth: lines.len(),
        };
        product.add_to(sums.as_flattened_mut(), TILE_PANELS, lookahead);
    }
}
