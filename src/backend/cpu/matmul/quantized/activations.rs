//! Quantises activations to q8_0, and computes the group sums that the weights' zero points and offsets need.

use bytemuck::{Pod, Zeroable};

use super::layout::{Layout, QUADS, SUBBLOCK};
use crate::backend::cpu::activations::{Activations, ROWS_PER_TASK};
use crate::backend::cpu::tile::Strided;
use crate::backend::q8;
use crate::backend::simd::{Dot, Int8Dot, IntegerKernel, Isa, Kernel};
use crate::backend::thread_pool::ThreadPool;

/// The 32 activations of one sub-block of a row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedActivations {
    pub quads: [i32; QUADS],
    pub scale: f32,
    /// For each group, the initial value of the integer accumulators, which cancels the weights' zero point.
    pub corrections: [i32; 2],
    /// For each group, the sum of the dequantised activations, which the weights' offset multiplies.
    pub sums: [f32; 2],
}

#[derive(Default)]
pub struct QuantizedInput {
    data: Vec<QuantizedActivations>,
    pub subblocks: usize,
}

impl QuantizedInput {
    /// Quantises `input` for weights of this layout. `is_quantized` says that the previous call had the same input, so
    /// that only the group sums need to be computed again.
    pub fn fill(&mut self, isa: Isa, pool: &ThreadPool, input: &Activations, layout: &Layout, is_quantized: bool) {
        self.subblocks = input.width().div_ceil(SUBBLOCK);
        let used = input.count() * self.subblocks;
        self.data.resize(self.data.len().max(used), QuantizedActivations::zeroed());
        // Tasks have half the usual rows, because quantising costs more per row.
        pool.for_each_chunk(&mut self.data[..used], ROWS_PER_TASK / 2 * self.subblocks, |task, output| {
            if !is_quantized {
                isa.run(Quantize { input, first_row: task * ROWS_PER_TASK / 2, output });
            }
            isa.run_integers(SumGroups { layout, output });
        });
    }

    #[inline(always)]
    pub fn rows(&self) -> Strided<'_, QuantizedActivations> {
        Strided::new(&self.data, self.subblocks)
    }
}

struct Quantize<'a> {
    input: &'a Activations,
    first_row: usize,
    output: &'a mut [QuantizedActivations],
}

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        for (output, row) in self.output.chunks_mut(self.input.width().div_ceil(SUBBLOCK)).zip(self.first_row..) {
            for (output, values) in output.iter_mut().zip(self.input.row(row).chunks(SUBBLOCK)) {
                let (scale, bytes) = q8::quantize(values);
                (output.quads, output.scale) = (bytemuck::cast(bytes), scale);
            }
        }
    }
}

struct SumGroups<'a> {
    layout: &'a Layout,
    output: &'a mut [QuantizedActivations],
}

impl IntegerKernel for SumGroups<'_> {
    #[inline(always)]
    fn run<I: Int8Dot>(self) {
        let is_i16 = I::HAS_I16_SUMS && self.layout.weight_bits() < 8 && !self.layout.has_offsets();
        match (self.layout.group(), is_i16) {
            (SUBBLOCK, false) => self.sum::<SUBBLOCK, false>(),
            (SUBBLOCK, true) => self.sum::<SUBBLOCK, true>(),
            (_, false) => self.sum::<{ SUBBLOCK / 2 }, false>(),
            (_, true) => self.sum::<{ SUBBLOCK / 2 }, true>(),
        }
    }
}

impl SumGroups<'_> {
    /// With `IS_I16`, a correction is two 16-bit values: one for the first two depths of each quad, and one for the
    /// last two.
    #[inline(always)]
    fn sum<const GROUP: usize, const IS_I16: bool>(self) {
        let minus_zero = -i32::from(self.layout.zero);
        for QuantizedActivations { quads, scale, corrections, sums } in self.output {
            for (group, bytes) in bytemuck::cast_slice::<_, i8>(quads).as_chunks::<GROUP>().0.iter().enumerate() {
                let [mut total, mut last_two] = [0; 2];
                for depth in 0..GROUP {
                    total += i32::from(bytes[depth]);
                    last_two += i32::from(if IS_I16 && depth % 4 >= 2 { bytes[depth] } else { 0 });
                }
                let short = bytemuck::cast([total - last_two, last_two].map(|sum| (minus_zero * sum) as i16));
                corrections[group] = if IS_I16 { short } else { minus_zero * total };
                sums[group] = total as f32 * *scale;
            }
        }
    }
}
