//! The quantised GEMM, for several rows. It unpacks each k-block's codes and scales once, and runs the int8
//! micro-kernel on them for each tile of rows.

use std::array::from_mut;
use std::cell::RefCell;
use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::activations::{QuantizedActivations, QuantizedInput};
use super::int8_microkernel::{MicroKernel, QuantParams};
use super::layout::{Layout, Panels, QUADS, SUBBLOCK};
use super::scales::GroupScales;
use super::{codes, scales};
use crate::backend::cpu::matmul::gemm_loop::{GemmOperands, GemmTask, KC_L1};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS, column};
use crate::backend::simd::{CacheLine, Int8Dot, IntegerKernel, Isa, Lanes, Vector};

const _: () = assert!(KC_L1.is_multiple_of(SUBBLOCK), "a k-block is whole sub-blocks, in quads or in single depths");

/// The unpacked weights and scales of one k-block.
#[derive(Default)]
pub struct Scratch {
    pub weights: Vec<CacheLine>,
    pub scales: Vec<GroupScales>,
}

thread_local! {
    pub static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// The smallest tile that can occur, so that smaller ones need not be compiled. Rows are split evenly into tiles, and a
/// single row normally goes to `gemv`.
const fn min_rows(max_rows: usize, is_compute_bound: bool) -> usize {
    if is_compute_bound || max_rows == 2 { max_rows - 1 } else { 2 }
}

/// Runs one task with the micro-kernel that is compiled for `Q`.
pub fn multiply<Q: QuantParams>(isa: Isa, layout: &Layout, input: &QuantizedInput, task: GemmTask) {
    SCRATCH.with_borrow_mut(|scratch| {
        let (depth, input) = (input.subblocks * QUADS, input.rows().select(task.input_rows));
        let operands = Operands { isa, layout, input, block: task.block, scratch, types: PhantomData };
        isa.run_integers(Gemm::<Q> { operands, depth, task });
    });
}

struct Gemm<'a, Q> {
    operands: Operands<'a, (), Q>,
    depth: usize,
    task: GemmTask<'a>,
}

impl<Q: QuantParams> IntegerKernel for Gemm<'_, Q> {
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        let Self { operands: Operands { isa, layout, input, block, scratch, .. }, depth, task } = self;
        task.run(depth, Operands::<I, Q> { isa, layout, input, block, scratch, types: PhantomData });
    }
}

struct Operands<'a, I, Q> {
    isa: Isa,
    layout: &'a Layout,
    input: Strided<'a, QuantizedActivations>,
    block: &'a [CacheLine],
    scratch: &'a mut Scratch,
    types: PhantomData<(I, Q)>,
}

impl<I: Int8Dot, Q: QuantParams> GemmOperands for Operands<'_, I, Q> {
    type Vector = I::Vector;
    const MAX_ROWS: usize = I::MAX_ROWS;

    #[inline(always)]
    fn unpack(&mut self, quads: Range<usize>) {
        let Self { isa, layout, block, .. } = *self;
        let subblocks = quads.start / QUADS..quads.end / QUADS;
        isa.run(scales::Unpack { layout, block, subblocks: subblocks.clone(), output: &mut self.scratch.scales });
        if layout.scheme.bits < 8 {
            let output = &mut self.scratch.weights;
            output.resize(output.len().max(TILE_PANELS * quads.len()), CacheLine::zeroed());
            isa.run(codes::Unpack { layout, block, subblocks, output });
        }
    }

    #[inline(always)]
    fn add_tile<const IS_COMPUTE_BOUND: bool>(
        &self,
        rows: Range<usize>,
        quads: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    ) {
        let subblocks = quads.start / QUADS..quads.end / QUADS;
        macro_rules! add_rows {
            ($($count:expr),*) => {$(
                if const { $count <= Self::MAX_ROWS && $count >= min_rows(Self::MAX_ROWS, IS_COMPUTE_BOUND) } {
                    if rows.len() == $count {
                        return self.add_rows::<{ $count }>(rows.start, subblocks, sums, prefetcher);
                    }
                }
            )*};
        }
        add_rows!(1, 2, 3, 4, 5, TILE_ROWS);
        unreachable!("a tile has {} rows", rows.len());
    }
}

impl<I: Int8Dot, Q: QuantParams> Operands<'_, I, Q> {
    #[inline(always)]
    fn add_rows<const R: usize>(
        &self,
        first_row: usize,
        subblocks: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        prefetcher: &mut impl Prefetcher,
    ) {
        let rows = self.input.offset(first_row, subblocks.start).rows::<R>(subblocks.len());
        let panels = if Q::WEIGHT_BITS == 8 && self.layout.scheme.bits == 8 {
            Panels::packed(self.layout, self.block)
        } else {
            Panels::unpacked(&self.scratch.weights[..TILE_PANELS * QUADS * subblocks.len()], subblocks.start)
        };
        prefetcher.begin(0, TILE_PANELS * QUADS * subblocks.len());
        let sums = sums.first_chunk_mut::<R>().expect("each row has sums");
        let scales = self.scratch.scales.chunks_exact(SUBBLOCK / Q::GROUP).take(subblocks.len()).enumerate();
        if const { I::Vector::REGISTERS > 2 * 2 * I::MAX_ROWS } {
            // There are enough registers for the integer and the float accumulators of two panels.
            for pair in 0..TILE_PANELS / 2 {
                let mut acc = [[Lanes::default(); 2]; R];
                unrolled!(r, R, { acc[r] = sums[r].as_chunks().0[pair] });
                for (index, scales) in scales.clone() {
                    let kernel = MicroKernel {
                        activations: column(rows, index),
                        panels,
                        index: subblocks.start + index,
                        scales,
                    };
                    kernel.add_to::<I, Q, 2>(2 * pair, acc.each_mut(), prefetcher);
                }
                unrolled!(r, R, { sums[r].as_chunks_mut().0[pair] = acc[r] });
            }
            return;
        }
        // One panel's integer accumulators fill the registers, so the float sums are loaded and stored for each group.
        for (index, scales) in scales {
            let kernel =
                MicroKernel { activations: column(rows, index), panels, index: subblocks.start + index, scales };
            // Without this, the compiler also keeps the float sums in registers, and then spills a second copy of each.
            black_box(&mut *sums);
            for panel in 0..TILE_PANELS {
                kernel.add_to::<I, Q, 1>(panel, sums.each_mut().map(|sums| from_mut(&mut sums[panel])), prefetcher);
            }
        }
    }
}
