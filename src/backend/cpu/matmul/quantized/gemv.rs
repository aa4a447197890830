//! The quantised GEMV, for a single row as in decoding. It unpacks codes and scales in registers.

use std::marker::PhantomData;

use super::activations::{QuantizedActivations, QuantizedInput};
use super::int8_microkernel::{Accumulators, QuantParams};
use super::layout::{Layout, SUBBLOCK, SUBBLOCKS};
use super::{codes, scales};
use crate::backend::cpu::matmul::gemm_loop::GemmTask;
use crate::backend::cpu::prefetch::{GemvPrefetcher, PrefetchPolicy};
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, Int8Dot, IntOf, IntVector, IntegerKernel, Vector};

/// Gives a kernel its layout at compile time. With `()`, the kernel reads the layout at run time.
pub trait StaticLayout {
    const LAYOUT: Option<Layout>;
}

impl StaticLayout for () {
    const LAYOUT: Option<Layout> = None;
}

/// Runs one task that has a single row, with codes of `BITS` bits.
pub struct Gemv<'a, Q, K, const BITS: usize> {
    layout: &'a Layout,
    input: &'a QuantizedInput,
    task: GemmTask<'a>,
    types: PhantomData<(Q, K)>,
}

impl<'a, Q, K, const BITS: usize> Gemv<'a, Q, K, BITS> {
    pub fn new(layout: &'a Layout, input: &'a QuantizedInput, task: GemmTask<'a>) -> Self {
        Self { layout, input, task, types: PhantomData }
    }
}

impl<Q: QuantParams, K: StaticLayout, const BITS: usize> IntegerKernel for Gemv<'_, Q, K, BITS> {
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        let GemmTask { input_rows, block, bias: mut sums, output, .. } = self.task;
        let [row] = self.input.rows().select(input_rows).rows(self.input.subblocks);
        let (layout, panel_lines) = (&K::LAYOUT.unwrap_or(*self.layout), block.len() / TILE_PANELS);
        let policy = PrefetchPolicy::new::<I::Vector>();
        let (streams, step_bytes, mut done) = (policy.streams, size_of_val(block) / (TILE_PANELS * row.len()), 0);
        output.prefetch(0..1);
        for first_panel in (0..TILE_PANELS).step_by(streams) {
            for (index, activations) in row.chunks(SUBBLOCKS).enumerate() {
                for panel in first_panel..first_panel + streams {
                    let lines = &block[panel * panel_lines + index * layout.superblock_lines()..];
                    let (header, codes) = lines.split_at(layout.header_lines);
                    let prefetcher = GemvPrefetcher::new(policy, block, done, step_bytes);
                    done += activations.len() * step_bytes;
                    let superblock =
                        Superblock::<Q, K, BITS> { layout, header, codes, activations, types: PhantomData };
                    sums[panel] = superblock.add_to::<I>(I::Vector::load(&sums[panel]), prefetcher).lanes();
                }
            }
        }
        output.store::<I::Vector>(0..1, &[sums]);
    }
}

/// One superblock of a panel, and the activations that it is multiplied by.
struct Superblock<'a, Q, K, const BITS: usize> {
    layout: &'a Layout,
    header: &'a [CacheLine],
    codes: &'a [CacheLine],
    activations: &'a [QuantizedActivations],
    types: PhantomData<(Q, K)>,
}

impl<Q: QuantParams, K: StaticLayout, const BITS: usize> Superblock<'_, Q, K, BITS> {
    #[inline(always)]
    fn add_to<I: Int8Dot>(&self, mut sum: I::Vector, prefetcher: GemvPrefetcher) -> I::Vector {
        // Unrolling makes the positions of the group scales constants. Only SIMD code gains enough to justify the size.
        if const { I::IS_SIMD && matches!(K::LAYOUT, Some(layout) if layout.scheme.group_scale.is_some()) }
            && self.activations.len() == SUBBLOCKS
            && self.codes.len() >= SUBBLOCKS * BITS
        {
            unrolled!(subblock, 8, { sum = self.add_subblock::<I>(sum, subblock, prefetcher) });
            return sum;
        }
        for subblock in 0..self.activations.len() {
            sum = self.add_subblock::<I>(sum, subblock, prefetcher);
        }
        sum
    }

    #[inline(always)]
    fn add_subblock<I: Int8Dot>(&self, mut sum: I::Vector, subblock: usize, prefetcher: GemvPrefetcher) -> I::Vector {
        let (layout, codes) = (self.layout, &self.codes[subblock * BITS..][..BITS]);
        prefetcher.step(subblock, K::LAYOUT.map_or(BITS + 1, |known| known.superblock_lines().div_ceil(SUBBLOCKS)));
        let activations = [&self.activations[subblock]];
        let mut accs = [Accumulators::<I, Q, 1, 1>::new(activations, 0), Accumulators::new(activations, 1)];
        unrolled!(quad, 8, {
            let (group, weights) = (quad / Q::GROUP_QUADS, codes::unpack::<IntOf<I>>(BITS, quad, codes));
            let table = K::LAYOUT.and_then(|known| known.codebook);
            accs[group].multiply(quad, [if let Some(table) = &table { weights.lookup(table) } else { weights }]);
            if (quad + 1).is_multiple_of(Q::GROUP_QUADS) {
                let scales = scales::read(layout, self.header, subblock * SUBBLOCK + group * Q::GROUP);
                sum = accs[group].add_to(sum, [0, 0], scales);
            }
        });
        sum
    }
}
