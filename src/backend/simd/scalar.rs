//! The fallback for a CPU without AVX2 or NEON, which `SCONCE_ISA` calls `plain`. A vector is an array, which the
//! compiler auto-vectorises as far as the target allows.
//!
//! These methods need no instruction set, so their inlining is not forced. That lets LLVM optimise each of them once.

use std::array::from_fn;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{CacheLine, Int8Dot, IntVector, LANES, Lanes, Vector};

#[derive(Clone, Copy)]
pub struct Scalar(Lanes);

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $value:expr;)*) => {$(
        #[inline]
        fn $name(mut self, other: Self) -> Self {
            for lane in 0..LANES {
                let ($a, $b) = (self.0[lane], other.0[lane]);
                self.0[lane] = $value;
            }
            self
        }
    )*};
}

/// A correctly rounded `a * b + c` without an FMA instruction. It has no branch, so that it can be vectorised.
///
/// The product is exact in f64. The sum is rounded to odd, after which a second rounding to f32 does no harm.
#[inline(always)]
fn fused_mul_add(a: f32, b: f32, c: f32) -> f32 {
    let (product, addend) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + addend;
    let of_addend = sum - product;
    // The sum's exact rounding error, or NaN if the sum is not finite.
    let error = (product - (sum - of_addend)) + (addend - of_addend);
    let (is_inexact, is_rounded_away) = (error.abs() > 0.0, error * sum < 0.0);
    f64::from_bits((sum.to_bits() - u64::from(is_rounded_away)) | u64::from(is_inexact)) as f32
}

impl Vector for Scalar {
    type Int = [u32; LANES];
    const REGISTERS: usize = 8;

    lanewise! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        div: |a, b| a / b;
        max: |a, b| if a > b { a } else { b };
    }

    #[inline]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline]
    fn load(lanes: &Lanes) -> Self {
        Self(*lanes)
    }

    #[inline]
    fn lanes(self) -> Lanes {
        self.0
    }

    #[inline]
    fn from_integers(words: Self::Int) -> Self {
        Self(words.map(|word| word as i32 as f32))
    }

    #[inline]
    fn widen_bf16(line: &CacheLine, half: usize) -> Self {
        let pairs: &[u32; LANES] = bytemuck::cast_ref(line);
        Self(from_fn(|lane| f32::from_bits(if half == 0 { pairs[lane] << 16 } else { pairs[lane] & 0xffff_0000 })))
    }

    #[inline]
    fn widen_f16(line: &CacheLine, half: usize) -> Self {
        let mut lanes = [0.0; LANES];
        line.0[half * LANES..][..LANES].reinterpret_cast::<half::f16>().convert_to_f32_slice(&mut lanes);
        Self(lanes)
    }

    /// This compiles to over a hundred instructions, which inlining would repeat throughout the kernels.
    #[inline(never)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| fused_mul_add(self.0[lane], factor.0[lane], addend.0[lane])))
    }

    /// The product has at most 16 bits. For a sum of such short terms, rounding to f64 first changes nothing.
    #[inline]
    fn mul_add_bf16(self, factor: Self, addend: Self) -> Self {
        let [a, b, c] = [self, factor, addend].map(|vector| vector.0);
        Self(from_fn(|lane| (f64::from(a[lane]) * f64::from(b[lane]) + f64::from(c[lane])) as f32))
    }

    #[inline]
    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline]
    fn zero_where_below(self, value: Self, floor: Self) -> Self {
        Self(from_fn(|lane| if value.0[lane] < floor.0[lane] { 0.0 } else { self.0[lane] }))
    }

    #[inline]
    fn mask_above(self, bound: Self) -> u16 {
        !(0..LANES).fold(0, |bits, lane| bits | u16::from(self.0[lane] <= bound.0[lane]) << lane)
    }
}

impl IntVector for [u32; LANES] {
    #[inline]
    fn splat(word: u32) -> Self {
        [word; LANES]
    }

    #[inline]
    fn load(line: &CacheLine) -> Self {
        bytemuck::cast(*line)
    }

    #[inline]
    fn line(self) -> CacheLine {
        bytemuck::cast(self)
    }

    #[inline]
    fn shift_left(self, bits: usize) -> Self {
        self.map(|word| word << bits)
    }

    #[inline]
    fn shift_right(self, bits: usize) -> Self {
        self.map(|word| word >> bits)
    }

    #[inline]
    fn and(self, other: Self) -> Self {
        from_fn(|lane| self[lane] & other[lane])
    }

    #[inline]
    fn or(self, other: Self) -> Self {
        from_fn(|lane| self[lane] | other[lane])
    }

    #[inline]
    fn add(self, other: Self) -> Self {
        from_fn(|lane| self[lane].wrapping_add(other[lane]))
    }

    #[inline]
    fn lookup(self, table: &[u8; 16]) -> Self {
        self.map(|word| u32::from_le_bytes(word.to_le_bytes().map(|code| table[usize::from(code & 15)])))
    }
}

impl Int8Dot for Scalar {
    type Vector = Self;
    type Weights = [u32; LANES];
    const MAX_ROWS: usize = 2;
    const IS_SIMD: bool = false;

    #[inline]
    fn prepare(weights: [u32; LANES]) -> Self::Weights {
        weights
    }

    /// This compiles to about a hundred instructions, and inlining it would double the kernels' compile time.
    #[inline(never)]
    fn dot(sums: [u32; LANES], weights: Self::Weights, activations: i32) -> [u32; LANES] {
        let (mut sums, weights): ([i32; LANES], [[u8; 4]; LANES]) = (bytemuck::cast(sums), bytemuck::cast(weights));
        let activations: [i8; 4] = bytemuck::cast(activations);
        for lane in 0..LANES {
            for depth in 0..4 {
                sums[lane] += i32::from(weights[lane][depth]) * i32::from(activations[depth]);
            }
        }
        bytemuck::cast(sums)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::cases(20_000))]

        #[test]
        fn the_software_fma_rounds_like_the_standard_library(bits: [u32; 3], zeros in 0..24u32, shift in -30..30i32) {
            // Short significands give ties, and an addend near the product gives cancellation.
            let [a, b, c] = bits.map(|bits| f32::from_bits(bits >> zeros << zeros));
            for c in [c, a * b * 2f32.powi(shift), -a * b, f32::from_bits(bits[2] >> 9)] {
                let (own, expected) = (fused_mul_add(a, b, c), a.mul_add(b, c));
                prop_assert!(own.to_bits() == expected.to_bits() || own.is_nan() && expected.is_nan());
            }
        }
    }

    #[test]
    fn the_software_fma_does_not_round_twice() {
        // The product is 2^-24 - 2^-70. In f64, the sum would become a tie, which goes up to the even neighbour.
        let (above, below) = (1.0 + f32::EPSILON, 1.0 - f32::EPSILON);
        assert_eq!(fused_mul_add(above, below * f32::EPSILON / 2.0, above), above);
    }
}
