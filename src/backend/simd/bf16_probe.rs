//! Checks at start-up that a CPU's bf16 dot product instruction gives the bits of two fused multiply-adds.

use bytemuck::Zeroable;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{CacheLine, Dot, Kernel, LANES, Lanes, Vector};
use crate::backend::arithmetic::flush_bf16;

/// The exponent around which each round's operands lie. The lowest give the smallest products that a kernel can meet.
const EXPONENTS: [i32; 6] = [-62, -56, -50, -10, 0, 30];
const SUMS_PER_EXPONENT: usize = 32;

/// Returns the bits of some dot products of pseudo-random operands.
pub struct Bf16Probe;

impl Kernel for Bf16Probe {
    type Output = Vec<[u32; LANES]>;

    #[inline(always)]
    fn run<D: Dot>(self) -> Self::Output {
        let (mut random, mut results) = (SmallRng::seed_from_u64(0), Vec::new());
        for exponent in EXPONENTS.repeat(SUMS_PER_EXPONENT) {
            let mut operand = || libm::ldexpf(random.random_range(-1.0..1.0), exponent + random.random_range(-8..8));
            let activations: Lanes = std::array::from_fn(|_| operand());
            let (mut pairs, mut sums) = ([D::Pair::zeroed(); LANES / 2], [[D::Vector::splat(0.0)]]);
            D::to_pairs(&activations, &mut pairs);
            for pair in &pairs {
                let weights = CacheLine(std::array::from_fn(|_| flush_bf16((operand().to_bits() >> 16) as u16)));
                D::fma(&mut sums, [pair], [&weights]);
            }
            results.push(bytemuck::cast(sums[0][0].lanes()));
        }
        results
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::simd::scalar::Scalar;
    use crate::backend::simd::{FloatDot, HalfType, Isa, Target, WideningDot};

    /// `vdpbf16ps` as Intel's manual describes it, if `FIRST` is 1. It flushes subnormal inputs and results.
    struct Instruction<const FIRST: usize>;

    impl<const FIRST: usize> Dot for Instruction<FIRST> {
        const FORMAT: HalfType = HalfType::Bf16;

        fn to_pairs(values: &Lanes, pairs: &mut [[f32; 2]; LANES / 2]) {
            WideningDot::<Scalar, true>::to_pairs(values, pairs);
        }
    }

    impl<const FIRST: usize> FloatDot for Instruction<FIRST> {
        type Vector = Scalar;
        type Pair = [f32; 2];

        fn fma<const R: usize, const P: usize>(
            sums: &mut [[Scalar; P]; R],
            pairs: [&[f32; 2]; R],
            lines: [&CacheLine; P],
        ) {
            let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
            let mut lanes = sums[0][0].lanes();
            for (lane, sum) in lanes.iter_mut().enumerate() {
                for depth in [FIRST, 1 - FIRST] {
                    let activation = half::bf16::from_f32(pairs[0][depth]).to_f32();
                    let weight = HalfType::Bf16.widen(lines[0].0[2 * lane + depth]);
                    *sum = flush(flush(activation).mul_add(flush(weight), flush(*sum)));
                }
            }
            sums[0][0] = Scalar::load(&lanes);
        }
    }

    #[test]
    fn every_instruction_set_equals_the_documented_instruction_and_another_order_is_noticed() {
        for isa in Isa::present() {
            let own = Target { isa, format: HalfType::Bf16 }.run(Bf16Probe);
            assert!(own == Bf16Probe.run::<Instruction<1>>(), "{isa}");
            assert!(own != Bf16Probe.run::<Instruction<0>>(), "{isa}");
        }
    }
}
