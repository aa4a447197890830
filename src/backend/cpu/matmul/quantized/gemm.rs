//! Several rows times one block of panels, whose codes and scales are unpacked a chunk or a slab at a time.

use std::array::from_mut;
use std::cell::RefCell;
use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::activations::QuantizedInput;
use super::int8_microkernel::{Form, Stripe};
use super::layout::{Layout, Panels, QUADS, STRIPE};
use super::scales::GroupScales;
use super::{codes, scales};
use crate::backend::cpu::matmul::gemm_loop::{CHUNK_LINES, Sweep, Tiles};
use crate::backend::cpu::prefetch::Lookahead;
use crate::backend::cpu::tile::{TILE_PANELS, TILE_ROWS, across};
use crate::backend::simd::{CacheLine, Int8Dot, IntegerKernel, Isa, Lanes, Vector};

const _: () = assert!(CHUNK_LINES.is_multiple_of(STRIPE), "a chunk is whole stripes, of quads or of single depths");

/// A chunk or a slab of a block, unpacked.
#[derive(Default)]
pub struct Scratch {
    pub weights: Vec<CacheLine>,
    pub scales: Vec<GroupScales>,
}

thread_local! {
    pub static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Tiles are cut evenly, so some sizes never occur, and need not be compiled. One row alone goes to `gemv`.
const fn fewest_rows(most: usize, is_slab: bool) -> usize {
    if is_slab || most == 2 { most - 1 } else { 2 }
}

/// Runs one task with the micro-kernel that is compiled for `F`.
pub fn multiply<F: Form>(isa: Isa, layout: &Layout, input: &QuantizedInput, sweep: Sweep) {
    SCRATCH.with_borrow_mut(|scratch| {
        let operands = Operands { isa, layout, input, block: sweep.block, scratch, types: PhantomData };
        isa.run_integers(Gemm::<F>(operands, sweep));
    });
}

struct Gemm<'a, F>(Operands<'a, (), F>, Sweep<'a>);

impl<F: Form> IntegerKernel for Gemm<'_, F> {
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        let Self(Operands { isa, layout, input, block, scratch, .. }, sweep) = self;
        sweep.run(input.stripes * QUADS, Operands::<I, F> { isa, layout, input, block, scratch, types: PhantomData });
    }
}

struct Operands<'a, I, F> {
    isa: Isa,
    layout: &'a Layout,
    input: &'a QuantizedInput,
    block: &'a [CacheLine],
    scratch: &'a mut Scratch,
    types: PhantomData<(I, F)>,
}

impl<I: Int8Dot, F: Form> Tiles for Operands<'_, I, F> {
    type Vector = I::Vector;
    const ROWS: usize = I::ROWS;

    #[inline(always)]
    fn prepare(&mut self, quads: Range<usize>) {
        let Self { isa, layout, block, .. } = *self;
        let stripes = quads.start / QUADS..quads.end / QUADS;
        isa.run(scales::Expand { layout, block, stripes: stripes.clone(), output: &mut self.scratch.scales });
        if layout.scheme.bits < 8 {
            let output = &mut self.scratch.weights;
            output.resize(output.len().max(TILE_PANELS * quads.len()), CacheLine::zeroed());
            isa.run(codes::Expand { layout, block, stripes, output });
        }
    }

    #[inline(always)]
    fn add<const IS_SLAB: bool>(
        &self,
        rows: Range<usize>,
        quads: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let stripes = quads.start / QUADS..quads.end / QUADS;
        macro_rules! add_rows {
            ($($count:expr),*) => {$(
                if const { $count <= Self::ROWS && $count >= fewest_rows(Self::ROWS, IS_SLAB) } {
                    if rows.len() == $count {
                        return self.add_rows::<{ $count }>(rows.start, stripes, sums, lookahead);
                    }
                }
            )*};
        }
        add_rows!(1, 2, 3, 4, 5, TILE_ROWS);
        unreachable!("a tile has {} rows", rows.len());
    }
}

impl<I: Int8Dot, F: Form> Operands<'_, I, F> {
    #[inline(always)]
    fn add_rows<const R: usize>(
        &self,
        first_row: usize,
        stripes: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let rows = self.input.rows().from(first_row, stripes.start).first::<R>(stripes.len());
        let panels = if F::WEIGHT_BITS == 8 && self.layout.scheme.bits == 8 {
            Panels::packed(self.layout, self.block)
        } else {
            Panels::expanded(&self.scratch.weights[..TILE_PANELS * QUADS * stripes.len()], stripes.start)
        };
        lookahead.begin(0, TILE_PANELS * QUADS * stripes.len());
        let sums = sums.first_chunk_mut::<R>().expect("each row has sums");
        let scales = self.scratch.scales.chunks_exact(STRIPE / F::GROUP).take(stripes.len()).enumerate();
        if const { I::Vector::REGISTERS > 2 * 2 * I::ROWS } {
            // The registers hold the integer and the float sums of two panels.
            for pair in 0..TILE_PANELS / 2 {
                let mut own = [[Lanes::default(); 2]; R];
                (0..R).for_each(|r| own[r] = sums[r].as_chunks().0[pair]);
                for (index, scales) in scales.clone() {
                    let stripe =
                        Stripe { activations: across(rows, index), panels, number: stripes.start + index, scales };
                    stripe.add_to::<I, F, 2>(2 * pair, own.each_mut(), lookahead);
                }
                (0..R).for_each(|r| sums[r].as_chunks_mut().0[pair] = own[r]);
            }
            return;
        }
        // The registers are full of one panel's integer sums, so the others are loaded and stored for each group.
        for (index, scales) in scales {
            let stripe = Stripe { activations: across(rows, index), panels, number: stripes.start + index, scales };
            // Otherwise the compiler carries them in registers too, and spills each of them a second time.
            black_box(&mut *sums);
            for panel in 0..TILE_PANELS {
                stripe.add_to::<I, F, 1>(panel, sums.each_mut().map(|sums| from_mut(&mut sums[panel])), lookahead);
            }
        }
    }
}
