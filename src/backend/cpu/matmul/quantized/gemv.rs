//! One row times one block of panels, straight from the packed codes.

use std::marker::PhantomData;

use super::activations::{QuantizedActivations, QuantizedInput};
use super::int8_microkernel::{Form, Tile};
use super::layout::{Layout, STRIPE, STRIPES};
use super::{codes, scales};
use crate::backend::cpu::matmul::gemm_loop::Sweep;
use crate::backend::cpu::prefetch::{PanelsInTurn, Streaming};
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, Int8Dot, IntegerKernel, Vector, Words, WordsOf};

/// A layout that is known when the kernel is compiled, or `()`.
pub trait Known {
    const LAYOUT: Option<Layout>;
}

impl Known for () {
    const LAYOUT: Option<Layout> = None;
}

/// A code has `BITS` bits.
pub struct Gemv<'a, F, K, const BITS: usize> {
    layout: &'a Layout,
    input: &'a QuantizedInput,
    sweep: Sweep<'a>,
    types: PhantomData<(F, K)>,
}

impl<'a, F, K, const BITS: usize> Gemv<'a, F, K, BITS> {
    pub fn new(layout: &'a Layout, input: &'a QuantizedInput, sweep: Sweep<'a>) -> Self {
        Self { layout, input, sweep, types: PhantomData }
    }
}

impl<F: Form, K: Known, const BITS: usize> IntegerKernel for Gemv<'_, F, K, BITS> {
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        let (layout, Sweep { block, bias: mut sums, sink, .. }) = (&K::LAYOUT.unwrap_or(*self.layout), self.sweep);
        let (row, panel_lines) = (&self.input.rows().data[..self.input.stripes], block.len() / TILE_PANELS);
        let streaming = Streaming::new::<I::Vector>();
        let (streams, step_bytes, mut done) = (streaming.streams, size_of_val(block) / (TILE_PANELS * row.len()), 0);
        sink.prefetch(0..1);
        for first_panel in (0..TILE_PANELS).step_by(streams) {
            for (index, activations) in row.chunks(STRIPES).enumerate() {
                for panel in first_panel..first_panel + streams {
                    let lines = &block[panel * panel_lines + index * layout.superblock_lines()..];
                    let (header, codes) = lines.split_at(layout.header_lines);
                    let lookahead = PanelsInTurn::new(streaming, block, done, step_bytes);
                    done += activations.len() * step_bytes;
                    let superblock =
                        Superblock::<F, K, BITS> { layout, header, codes, activations, types: PhantomData };
                    sums[panel] = superblock.add_to::<I>(I::Vector::load(&sums[panel]), lookahead).lanes();
                }
            }
        }
        sink.store::<I::Vector>(0..1, &[sums]);
    }
}

/// One superblock of a panel, and the row's stripes there.
struct Superblock<'a, F, K, const BITS: usize> {
    layout: &'a Layout,
    header: &'a [CacheLine],
    codes: &'a [CacheLine],
    activations: &'a [QuantizedActivations],
    types: PhantomData<(F, K)>,
}

impl<F: Form, K: Known, const BITS: usize> Superblock<'_, F, K, BITS> {
    #[inline(always)]
    fn add_to<I: Int8Dot>(&self, mut sum: I::Vector, lookahead: PanelsInTurn) -> I::Vector {
        // Unrolled, the places of the groups' integers are constants. Only SIMD code gains enough to be worth its size.
        if const { I::IS_SIMD && matches!(K::LAYOUT, Some(layout) if layout.scheme.group_scale.is_some()) }
            && self.activations.len() == STRIPES
            && self.codes.len() >= STRIPES * BITS
        {
            unroll!(|stripe| { sum = self.add_stripe::<I>(sum, stripe, lookahead) });
            return sum;
        }
        for stripe in 0..self.activations.len() {
            sum = self.add_stripe::<I>(sum, stripe, lookahead);
        }
        sum
    }

    #[inline(always)]
    fn add_stripe<I: Int8Dot>(&self, mut sum: I::Vector, stripe: usize, lookahead: PanelsInTurn) -> I::Vector {
        let (layout, codes) = (self.layout, &self.codes[stripe * BITS..][..BITS]);
        lookahead.step(stripe, K::LAYOUT.map_or(BITS + 1, |known| known.superblock_lines().div_ceil(STRIPES)));
        let activations = [&self.activations[stripe]];
        let mut tiles = [Tile::<I, F, 1, 1>::new(activations, 0), Tile::new(activations, 1)];
        unroll!(|quad| {
            let (group, weights) = (quad / F::GROUP_QUADS, codes::unpack::<WordsOf<I>>(BITS, quad, codes));
            let book = K::LAYOUT.and_then(|known| known.book);
            tiles[group].multiply(quad, [if let Some(book) = &book { weights.look_up(book) } else { weights }]);
            if (quad + 1).is_multiple_of(F::GROUP_QUADS) {
                let scales = scales::read(layout, self.header, stripe * STRIPE + group * F::GROUP);
                sum = tiles[group].add_to(sum, [0, 0], scales);
            }
        });
        sum
    }
}
