//! The register tile of integer products: a few rows times a few panels, over one group.

use std::marker::PhantomData;

use super::activations::QuantizedActivations;
use super::layout::{Panels, STRIPE};
use super::scales::GroupScales;
use crate::backend::cpu::prefetch::Lookahead;
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{Int8Dot, Lanes, Vector, Words, WordsOf};

/// What a tile is compiled for: the results of the methods of [`super::Layout`] that have these names.
pub trait Form {
    const WEIGHT_BITS: usize;
    const GROUP: usize;
    const HAS_OFFSETS: bool;
    const GROUP_QUADS: usize = Self::GROUP / 4;
}

pub struct Arithmetic<const WEIGHT_BITS: usize, const GROUP: usize, const HAS_OFFSETS: bool>;

impl<const W: usize, const G: usize, const O: bool> Form for Arithmetic<W, G, O> {
    const WEIGHT_BITS: usize = W;
    const GROUP: usize = G;
    const HAS_OFFSETS: bool = O;
}

/// The integer sums of `R` rows and `P` panels.
pub struct Tile<'a, I: Int8Dot, F, const R: usize, const P: usize> {
    activations: [&'a QuantizedActivations; R],
    /// Its number within the stripe.
    group: usize,
    sums: [[WordsOf<I>; P]; R],
    /// The short sums that could hold no more.
    carried: [[WordsOf<I>; P]; R],
    form: PhantomData<F>,
}

impl<'a, I: Int8Dot, F: Form, const R: usize, const P: usize> Tile<'a, I, F, R, P> {
    const IS_SMALL: bool = F::WEIGHT_BITS < 8;
    pub const HAS_SHORT_SUMS: bool = Self::IS_SMALL && I::HAS_SHORT_SUMS;
    /// The quads that a short sum holds. Weights around zero have half the magnitude, and their sum may wrap on its
    /// way.
    const SHORT_QUADS: usize =
        if Self::HAS_SHORT_SUMS { (if F::HAS_OFFSETS { 128 } else { 256 }) >> F::WEIGHT_BITS } else { 8 };

    #[inline(always)]
    pub fn new(activations: [&'a QuantizedActivations; R], group: usize) -> Self {
        let zeros = [[WordsOf::<I>::splat(0); P]; R];
        let mut sums = zeros;
        for r in 0..R {
            let correction = activations[r].corrections[group];
            if !Self::IS_SMALL {
                sums[r] = [I::start(correction); P];
            } else if !F::HAS_OFFSETS {
                sums[r] = [Words::splat(correction as u32); P];
            }
        }
        Self { activations, group, sums, carried: zeros, form: PhantomData }
    }

    /// `quad` counts from the start of the stripe.
    #[inline(always)]
    pub fn multiply(&mut self, quad: usize, weights: [WordsOf<I>; P]) {
        let is_full = Self::SHORT_QUADS < F::GROUP_QUADS && quad == Self::SHORT_QUADS;
        for r in 0..R {
            for p in 0..P {
                if is_full {
                    (self.carried[r][p], self.sums[r][p]) = (I::finish_small(self.sums[r][p]), Words::splat(0));
                }
                let (sums, four) = (self.sums[r][p], self.activations[r].quads[quad]);
                self.sums[r][p] = match Self::IS_SMALL {
                    true => I::add_small(sums, weights[p], four),
                    false => I::add(sums, I::prepare(weights[p]), four),
                };
            }
        }
    }

    /// `sum` plus the group's product of row `r` and panel `p`. Both kernels round here, and nowhere else.
    #[inline(always)]
    pub fn add_to(&self, mut sum: I::Vector, [r, p]: [usize; 2], [scale, offset]: [I::Vector; 2]) -> I::Vector {
        const { assert!(2 * Self::SHORT_QUADS >= F::GROUP_QUADS, "a group is carried at most once") };
        let (activations, mut integers) = (self.activations[r], self.sums[r][p]);
        if Self::HAS_SHORT_SUMS {
            integers = self.carried[r][p].add(I::finish_small(integers));
        }
        // The offset goes first, since it need not wait for the integers.
        if F::HAS_OFFSETS {
            sum = offset.mul_add(I::Vector::splat(activations.sums[self.group]), sum);
        }
        I::Vector::from_integers(integers).mul_add(scale.mul(I::Vector::splat(activations.scale)), sum)
    }
}

/// One stripe of `R` rows and of a block.
pub struct Stripe<'a, const R: usize> {
    pub activations: [&'a QuantizedActivations; R],
    pub panels: Panels<'a>,
    pub number: usize,
    pub scales: &'a [GroupScales],
}

impl<const R: usize> Stripe<'_, R> {
    /// Adds the product with `P` panels, from `panel` on.
    #[inline(always)]
    pub fn add_to<I: Int8Dot, F: Form, const P: usize>(
        &self,
        panel: usize,
        sums: [&mut [Lanes; P]; R],
        lookahead: &mut impl Lookahead,
    ) {
        let mut lines = [&[][..]; P];
        for p in 0..P {
            lines[p] = self.panels.stripe(8, panel + p, self.number);
        }
        for group in 0..STRIPE / F::GROUP {
            let mut tile = Tile::<I, F, R, P>::new(self.activations, group);
            unroll!(|step| {
                if step < F::GROUP_QUADS {
                    let (quad, mut weights) = (group * F::GROUP_QUADS + step, [WordsOf::<I>::splat(0); P]);
                    for p in 0..P {
                        weights[p] = Words::load(&lines[p][quad]);
                    }
                    // The lookahead is told of four lines at a time, however many panels they are from.
                    if step.is_multiple_of(TILE_PANELS / P) {
                        lookahead.step::<TILE_PANELS>();
                    }
                    tile.multiply(quad, weights);
                }
            });
            let GroupScales { scales, offsets } = &self.scales[group];
            for p in 0..P {
                let scales = [I::Vector::load(&scales[panel + p]), I::Vector::load(&offsets[panel + p])];
                for r in 0..R {
                    sums[r][p] = tile.add_to(I::Vector::load(&sums[r][p]), [r, p], scales).lanes();
                }
            }
        }
    }
}
