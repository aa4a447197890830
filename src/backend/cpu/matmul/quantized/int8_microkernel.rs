//! The int8 micro-kernel: the inner loop of the quantised matmul. `gemm` calls [`MicroKernel`], and `gemv` uses the
//! same [`Accumulators`] directly.

use std::marker::PhantomData;

use super::activations::QuantizedActivations;
use super::layout::{Panels, SUBBLOCK};
use super::scales::GroupScales;
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{Int8Dot, IntOf, IntVector, Lanes, Vector};

/// The properties of a layout that a kernel is compiled for. Each is the result of the [`super::Layout`] method of the
/// same name.
pub trait QuantParams {
    const WEIGHT_BITS: usize;
    const GROUP: usize;
    const HAS_OFFSETS: bool;
    const GROUP_QUADS: usize = Self::GROUP / 4;
}

pub struct ConstParams<const WEIGHT_BITS: usize, const GROUP: usize, const HAS_OFFSETS: bool>;

impl<const W: usize, const G: usize, const O: bool> QuantParams for ConstParams<W, G, O> {
    const WEIGHT_BITS: usize = W;
    const GROUP: usize = G;
    const HAS_OFFSETS: bool = O;
}

/// The integer accumulators of `R` rows and `P` panels, over one group of weights.
pub struct Accumulators<'a, I: Int8Dot, Q, const R: usize, const P: usize> {
    activations: [&'a QuantizedActivations; R],
    /// The group's index within its sub-block.
    group: usize,
    sums: [[IntOf<I>; P]; R],
    /// The 16-bit sums that were widened to 32 bits before they could overflow.
    widened: [[IntOf<I>; P]; R],
    params: PhantomData<Q>,
}

impl<'a, I: Int8Dot, Q: QuantParams, const R: usize, const P: usize> Accumulators<'a, I, Q, R, P> {
    const IS_LOW_BIT: bool = Q::WEIGHT_BITS < 8;
    pub const HAS_I16_SUMS: bool = Self::IS_LOW_BIT && I::HAS_I16_SUMS;
    /// The number of quads that a 16-bit sum can hold. Weights without offsets are centred on zero and have half the
    /// magnitude, so twice as many fit. Their partial sums may wrap, which does not affect the total.
    const I16_QUADS: usize =
        if Self::HAS_I16_SUMS { (if Q::HAS_OFFSETS { 128 } else { 256 }) >> Q::WEIGHT_BITS } else { 8 };

    #[inline(always)]
    pub fn new(activations: [&'a QuantizedActivations; R], group: usize) -> Self {
        let zeros = [[IntOf::<I>::splat(0); P]; R];
        let mut sums = zeros;
        unrolled!(r, R, {
            let correction = activations[r].corrections[group];
            if !Self::IS_LOW_BIT {
                sums[r] = [I::init_sums(correction); P];
            } else if !Q::HAS_OFFSETS {
                sums[r] = [IntVector::splat(correction as u32); P];
            }
        });
        Self { activations, group, sums, widened: zeros, params: PhantomData }
    }

    /// Adds the products of one quad to the accumulators. `quad` counts from the start of the sub-block.
    #[inline(always)]
    pub fn multiply(&mut self, quad: usize, weights: [IntOf<I>; P]) {
        let is_full = Self::I16_QUADS < Q::GROUP_QUADS && quad == Self::I16_QUADS;
        unrolled!(r, R, {
            unrolled!(p, P, {
                if is_full {
                    (self.widened[r][p], self.sums[r][p]) = (I::widen_sums(self.sums[r][p]), IntVector::splat(0));
                }
                let (sums, activations) = (self.sums[r][p], self.activations[r].quads[quad]);
                self.sums[r][p] = match Self::IS_LOW_BIT {
                    true => I::dot_low_bit(sums, weights[p], activations),
                    false => I::dot(sums, I::prepare(weights[p]), activations),
                };
            });
        });
    }

    /// Returns `sum` plus the group's scaled product of row `r` and panel `p`. This is the only place where `gemm` and
    /// `gemv` round a product, so they give the same bits.
    #[inline(always)]
    pub fn add_to(&self, mut sum: I::Vector, [r, p]: [usize; 2], [scale, offset]: [I::Vector; 2]) -> I::Vector {
        const { assert!(2 * Self::I16_QUADS >= Q::GROUP_QUADS, "a group is widened at most once") };
        let (activations, mut integers) = (self.activations[r], self.sums[r][p]);
        if Self::HAS_I16_SUMS {
            integers = self.widened[r][p].add(I::widen_sums(integers));
        }
        // The offset is added first, because it does not depend on the integer sums.
        if Q::HAS_OFFSETS {
            sum = offset.mul_add(I::Vector::splat(activations.sums[self.group]), sum);
        }
        I::Vector::from_integers(integers).mul_add(scale.mul(I::Vector::splat(activations.scale)), sum)
    }
}

/// The operands for sub-block `index` of `R` rows and of one block of panels.
pub struct MicroKernel<'a, const R: usize> {
    pub activations: [&'a QuantizedActivations; R],
    pub panels: Panels<'a>,
    pub index: usize,
    pub scales: &'a [GroupScales],
}

impl<const R: usize> MicroKernel<'_, R> {
    /// Adds the product of the rows and the `P` panels from `panel` on to `sums`.
    #[inline(always)]
    pub fn add_to<I: Int8Dot, Q: QuantParams, const P: usize>(
        &self,
        panel: usize,
        sums: [&mut [Lanes; P]; R],
        prefetcher: &mut impl Prefetcher,
    ) {
        let mut lines = [&[][..]; P];
        unrolled!(p, P, {
            lines[p] = self.panels.subblock(8, panel + p, self.index);
        });
        for group in 0..SUBBLOCK / Q::GROUP {
            let mut acc = Accumulators::<I, Q, R, P>::new(self.activations, group);
            unrolled!(step, 8, {
                if step < Q::GROUP_QUADS {
                    let (quad, mut weights) = (group * Q::GROUP_QUADS + step, [IntOf::<I>::splat(0); P]);
                    unrolled!(p, P, {
                        weights[p] = IntVector::load(&lines[p][quad]);
                    });
                    // The prefetcher advances by four lines at a time, however many panels those lines come from.
                    if step.is_multiple_of(TILE_PANELS / P) {
                        prefetcher.step::<TILE_PANELS>();
                    }
                    acc.multiply(quad, weights);
                }
            });
            let GroupScales { scales, offsets } = &self.scales[group];
            unrolled!(p, P, {
                let scales = [I::Vector::load(&scales[panel + p]), I::Vector::load(&offsets[panel + p])];
                unrolled!(r, R, {
                    sums[r][p] = acc.add_to(I::Vector::load(&sums[r][p]), [r, p], scales).lanes();
                });
            });
        }
    }
}
