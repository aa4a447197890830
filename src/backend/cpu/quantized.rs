//! The packed form of q8_0 weights, and their product with activations that are quantised in the same way.
//!
//! A *group* is 32 depths. A block has its four panels, with eight lines for each group, and then the scales of its 64
//! columns for each group. A row's groups are quantised on their own and summed in order, so its company cannot
//! change a bit.

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::lookahead::Lookahead;
use super::memory::Rows;
use super::simd::{Dot, IntegerKernel, Integers, Kernel, LANES, Lanes, Line, Vector, WEIGHT_OFFSET, prefetch_soon};
use super::sweep::{Sweep, Tiles};
use super::tile::{Strided, TILE_PANELS, TILE_ROWS, across};
use crate::backend::q8::{self, BLOCK};

/// The lines that a panel has for each group.
pub const QUADS: usize = BLOCK / 4;
const SCALE_LINES: usize = TILE_PANELS / 2;
/// How far ahead the scales are fetched, in lines.
const SCALES_AHEAD: usize = 4 * SCALE_LINES;
/// The lines that a block has for each group.
pub const GROUP_LINES: usize = SCALE_LINES + QUADS * TILE_PANELS;

/// The lines of a block that hold a column's scale in a group, and its first four weights there.
fn lines_of(block: &[Line], column: usize, group: usize) -> [usize; 2] {
    let panel_lines = block.len() / GROUP_LINES * QUADS;
    [
        TILE_PANELS * panel_lines + group * SCALE_LINES + column / (2 * LANES),
        column / LANES * panel_lines + group * QUADS,
    ]
}

/// Quantises the weights of one of a block's 64 columns.
pub struct Pack<'a> {
    pub block: &'a mut [Line],
    pub column: usize,
    pub weights: &'a [f32],
}

impl Kernel for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { block, column, weights } = self;
        for (group, weights) in weights.chunks(BLOCK).enumerate() {
            let ((scale, bytes), [scale_line, first_line]) = (q8::quantize(weights), lines_of(block, column, group));
            block[scale_line].0[column % (2 * LANES)] = f16::from_f32_const(scale).to_bits();
            for (line, four) in block[first_line..].iter_mut().zip(bytemuck::cast::<_, [u32; QUADS]>(bytes)) {
                let line: &mut [u32; LANES] = bytemuck::cast_mut(line);
                line[column % LANES] = four ^ u32::from_ne_bytes([WEIGHT_OFFSET as u8; 4]);
            }
        }
    }
}

pub fn unpack(block: &[Line], column: usize, weights: &mut [f32]) {
    for (group, weights) in weights.chunks_mut(BLOCK).enumerate() {
        let [scale_line, first_line] = lines_of(block, column, group);
        let scale = f16::from_bits(block[scale_line].0[column % (2 * LANES)]).to_f32();
        for (depth, weight) in weights.iter_mut().enumerate() {
            let byte = bytemuck::bytes_of(&block[first_line + depth / 4])[4 * (column % LANES) + depth % 4];
            *weight = (i32::from(byte) - WEIGHT_OFFSET) as f32 * scale;
        }
    }
}

/// 32 activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activations {
    quads: [i32; QUADS],
    scale: f32,
    correction: i32,
}

pub struct Quantize<'a> {
    pub input: &'a Rows,
    pub first_row: usize,
    pub output: &'a mut [Activations],
}

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        for (output, row) in self.output.chunks_mut(self.input.width().div_ceil(BLOCK)).zip(self.first_row..) {
            for (output, values) in output.iter_mut().zip(self.input.row(row).chunks(BLOCK)) {
                let (scale, bytes) = q8::quantize(values);
                (output.quads, output.scale) = (bytemuck::cast(bytes), scale);
            }
            // In a loop of its own, this sum becomes vector code.
            for Activations { quads, correction, .. } in output {
                let mut sum = 0;
                for &byte in bytemuck::cast_ref::<_, [i8; BLOCK]>(quads) {
                    sum += i32::from(byte);
                }
                *correction = -WEIGHT_OFFSET * sum;
            }
        }
    }
}

/// All rows times one block of panels.
pub struct Block<'a> {
    pub input: &'a [Activations],
    pub sweep: Sweep<'a>,
}

impl IntegerKernel for Block<'_> {
    #[inline(always)]
    fn run<I: Integers>(self) {
        let (panels, scales) = self.sweep.block.split_at(TILE_PANELS * self.sweep.depth);
        let stride = self.sweep.depth / QUADS;
        self.sweep.run(Operands::<I> {
            activations: Strided { data: self.input, stride },
            weights: Strided { data: panels.as_chunks().0, stride },
            scales: scales.as_chunks().0,
            integers: PhantomData,
        });
    }
}

/// Each has an element for each group.
struct Operands<'a, I> {
    activations: Strided<'a, Activations>,
    weights: Strided<'a, [Line; QUADS]>,
    scales: &'a [[Line; SCALE_LINES]],
    integers: PhantomData<I>,
}

impl<I: Integers> Tiles for Operands<'_, I> {
    type Vector = I::Vector;
    const ROWS: usize = I::ROWS;

    #[inline(always)]
    fn add(
        &self,
        rows: Range<usize>,
        lines: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let groups = lines.start / QUADS..lines.end / QUADS;
        match rows.len().min(I::ROWS) {
            1 => self.add_rows::<1>(rows.start, groups, sums, lookahead),
            2 => self.add_rows::<2>(rows.start, groups, sums, lookahead),
            3 => self.add_rows::<3>(rows.start, groups, sums, lookahead),
            4 => self.add_rows::<4>(rows.start, groups, sums, lookahead),
            5 => self.add_rows::<5>(rows.start, groups, sums, lookahead),
            _ => self.add_rows::<TILE_ROWS>(rows.start, groups, sums, lookahead),
        }
    }
}

impl<I: Integers> Operands<'_, I> {
    #[inline(always)]
    fn add_rows<const R: usize>(
        &self,
        first_row: usize,
        groups: Range<usize>,
        sums: &mut [[Lanes; TILE_PANELS]],
        lookahead: &mut impl Lookahead,
    ) {
        let rows = self.activations.from(first_row, groups.start).first::<R>(groups.len());
        let panels = self.weights.from(0, groups.start).first::<TILE_PANELS>(groups.len());
        lookahead.begin(panels[0].as_ptr().cast(), TILE_PANELS * QUADS * groups.len());
        // The registers are full of integer sums, so these are loaded and stored for each group.
        let sums = sums.first_chunk_mut::<R>().expect("each row has sums");
        for (group, scales) in self.scales[groups].iter().enumerate() {
            let (activations, weights) = (across(rows, group), across(panels, group));
            // Otherwise the compiler carries the sums in registers too, and spills each of them a second time.
            black_box(&mut *sums);
            for line in scales {
                prefetch_soon(std::ptr::from_ref(line).wrapping_add(SCALES_AHEAD).cast());
            }
            if I::PANELS == TILE_PANELS {
                Group { activations, weights, scales }.add_to::<I, TILE_PANELS>(0, sums, lookahead);
            } else {
                for panel in 0..TILE_PANELS {
                    Group { activations, weights, scales }.add_to::<I, 1>(panel, sums, lookahead);
                }
            }
        }
    }
}

/// One group of `R` rows and of a block.
struct Group<'a, const R: usize> {
    activations: [&'a Activations; R],
    weights: [&'a [Line; QUADS]; TILE_PANELS],
    scales: &'a [Line; SCALE_LINES],
}

impl<const R: usize> Group<'_, R> {
    /// Adds the product with `P` panels, from `panel` on.
    #[inline(always)]
    fn add_to<I: Integers, const P: usize>(
        self,
        panel: usize,
        sums: &mut [[Lanes; TILE_PANELS]; R],
        lookahead: &mut impl Lookahead,
    ) {
        let mut tile = [[I::start(0); P]; R];
        for r in 0..R {
            tile[r] = [I::start(self.activations[r].correction); P];
        }
        // Unrolled, the steps of a large tile are interleaved, which spills sums. A hidden count prevents that.
        let quads = if const { R * P > 12 } { black_box(QUADS).clamp(1, QUADS) } else { QUADS };
        for quad in 0..quads {
            let mut weights = [I::load(&self.weights[panel][quad]); P];
            for p in 0..P {
                weights[p] = I::load(&self.weights[panel + p][quad]);
            }
            // A step is a line of all panels, however many are multiplied at once.
            if quad % (TILE_PANELS / P) == 0 {
                lookahead.step::<TILE_PANELS>();
            }
            for r in 0..R {
                for p in 0..P {
                    tile[r][p] = I::add(tile[r][p], weights[p], self.activations[r].quads[quad]);
                }
            }
        }
        for p in 0..P {
            let scales = I::Vector::widen_f16(&self.scales[(panel + p) / 2], (panel + p) % 2);
            for r in 0..R {
                let (sum, scale) = (&mut sums[r][panel + p], I::Vector::splat(self.activations[r].scale));
                *sum = I::widen(tile[r][p]).mul_add(scales.mul(scale), I::Vector::load(sum)).lanes();
            }
        }
    }
}
