//! The packed form of q8_0 weights, and their product with activations that are quantised in the same way.
//!
//! A block of panels is one stream. For each 32 depths it has the scales of its 64 columns, and then eight times a line
//! of each panel. A row's blocks are quantised on their own and summed in order, so its company cannot change a bit.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::linear::Sink;
use super::memory::Rows;
use super::simd::{Dot, IntegerKernel, Integers, Kernel, LANES, Lanes, Line, Vector, WEIGHT_OFFSET};
use super::tile::{Lookahead, Runs, TILE_PANELS, TILE_ROWS, even_tiles};
use crate::backend::q8::{self, BLOCK};

const QUADS: usize = BLOCK / 4;
const SCALE_LINES: usize = TILE_PANELS / 2;
/// The lines for 32 depths of a block of panels.
pub const GROUP_LINES: usize = SCALE_LINES + QUADS * TILE_PANELS;

/// Where the scale and the first four weights of a column are in a group, each as a line and a place in it.
fn places(column: usize) -> [(usize, usize); 2] {
    [(column / (2 * LANES), column % (2 * LANES)), (SCALE_LINES + column / LANES, column % LANES)]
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
        let [scale_place, (first_line, lane)] = places(self.column);
        for (group, weights) in self.block.as_chunks_mut::<GROUP_LINES>().0.iter_mut().zip(self.weights.chunks(BLOCK)) {
            let (scale, bytes) = q8::quantize(weights);
            group[scale_place.0].0[scale_place.1] = f16::from_f32_const(scale).to_bits();
            for (quad, four) in bytemuck::cast::<_, [u32; QUADS]>(bytes).into_iter().enumerate() {
                let line: &mut [u32; LANES] = bytemuck::cast_mut(&mut group[first_line + quad * TILE_PANELS]);
                line[lane] = four ^ u32::from_ne_bytes([WEIGHT_OFFSET as u8; 4]);
            }
        }
    }
}

pub fn unpack(block: &[Line], column: usize, weights: &mut [f32]) {
    let [scale_place, (first_line, lane)] = places(column);
    for (group, weights) in block.chunks(GROUP_LINES).zip(weights.chunks_mut(BLOCK)) {
        let scale = f16::from_bits(group[scale_place.0].0[scale_place.1]).to_f32();
        for (depth, weight) in weights.iter_mut().enumerate() {
            let byte = bytemuck::bytes_of(&group[first_line + depth / 4 * TILE_PANELS])[4 * lane + depth % 4];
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

/// All rows times one block of panels, which stays in the cache meanwhile.
pub struct Block<'a> {
    pub input: &'a [Activations],
    pub lines: &'a [Line],
    pub bias: [Lanes; TILE_PANELS],
    pub sink: Sink<'a>,
}

/// The registers are full of integer sums, so these are loaded and stored for each group. No vector may span two lines.
#[repr(align(64))]
struct Sums([[Lanes; TILE_PANELS]; TILE_ROWS]);

impl IntegerKernel for Block<'_> {
    #[inline(always)]
    fn run<I: Integers>(self) {
        let groups = self.lines.as_chunks().0;
        let tiles = even_tiles(self.input.len() / groups.len(), I::ROWS);
        let mut lookahead = Lookahead::new(self.lines.as_ptr_range().end, tiles.len());
        for rows in tiles {
            self.sink.prefetch(rows.clone());
            let (input, mut sums) = (&self.input[rows.start * groups.len()..], Sums([self.bias; TILE_ROWS]));
            match rows.len() {
                1 => multiply::<I, 1>(input, groups, &mut sums, &mut lookahead),
                2 => multiply::<I, 2>(input, groups, &mut sums, &mut lookahead),
                3 => multiply::<I, 3>(input, groups, &mut sums, &mut lookahead),
                4 => multiply::<I, 4>(input, groups, &mut sums, &mut lookahead),
                5 => multiply::<I, 5>(input, groups, &mut sums, &mut lookahead),
                _ => multiply::<I, TILE_ROWS>(input, groups, &mut sums, &mut lookahead),
            }
            self.sink.store::<I::Vector>(rows, &sums.0);
        }
    }
}

#[inline(always)]
fn multiply<I: Integers, const R: usize>(
    input: &[Activations],
    groups: &[[Line; GROUP_LINES]],
    sums: &mut Sums,
    lookahead: &mut Lookahead,
) {
    let mut rows = [&input[..groups.len()]; R];
    for r in 0..R {
        rows[r] = &input[r * groups.len()..][..groups.len()];
    }
    // A group counts as one more line of each panel, for its scales.
    let mut ahead = lookahead.take(TILE_PANELS, groups.len() * (QUADS + 1));
    for (depth, group) in groups.iter().enumerate() {
        let mut activations = [&rows[0][depth]; R];
        for r in 0..R {
            activations[r] = &rows[r][depth];
        }
        // Otherwise the compiler carries the sums in registers too, and spills each of them a second time.
        black_box(&mut *sums);
        if I::PANELS == TILE_PANELS {
            multiply_group::<I, R, TILE_PANELS>(activations, group, 0, sums, ahead);
        } else {
            for panel in 0..TILE_PANELS {
                multiply_group::<I, R, 1>(activations, group, panel, sums, ahead.from(panel));
            }
        }
        ahead.skip(QUADS + 1);
    }
}

#[inline(always)]
fn multiply_group<I: Integers, const R: usize, const P: usize>(
    activations: [&Activations; R],
    group: &[Line; GROUP_LINES],
    panel: usize,
    sums: &mut Sums,
    mut ahead: Runs,
) {
    let mut tile = [[I::start(0); P]; R];
    for r in 0..R {
        tile[r] = [I::start(activations[r].correction); P];
    }
    for quad in 0..QUADS {
        let lines = &group[SCALE_LINES + quad * TILE_PANELS + panel..][..P];
        let mut weights = [I::load(&lines[0]); P];
        for p in 0..P {
            weights[p] = I::load(&lines[p]);
        }
        ahead.advance::<P>();
        for r in 0..R {
            for p in 0..P {
                tile[r][p] = I::add(tile[r][p], weights[p], activations[r].quads[quad]);
            }
        }
    }
    ahead.advance::<P>();
    for p in 0..P {
        let scales = I::Vector::widen_f16(&group[(panel + p) / 2], (panel + p) % 2);
        for r in 0..R {
            let (sum, scales) = (&mut sums.0[r][panel + p], scales.mul(I::Vector::splat(activations[r].scale)));
            *sum = I::widen(tile[r][p]).mul_add(scales, I::Vector::load(sum)).lanes();
        }
    }
}
