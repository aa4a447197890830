//! The 16-lane float and integer vectors that kernels are written over.

use bytemuck::{Pod, Zeroable, cast};

use crate::backend::arithmetic::MIN_BF16_OPERAND;

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// One cache line of packed weights. For 16-bit weights, it holds two consecutive depths of 16 output columns. A
/// *panel* is a sequence of such lines along the depth.
///
/// A column stays in its lane, so a product needs no horizontal sum and adds its terms in depth order. The result
/// therefore does not depend on the tile shape, the number of rows or the number of threads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine(pub [u16; 2 * LANES]);

/// 16 lanes of f32, in one or more SIMD registers.
pub trait Vector: Copy {
    type Int: IntVector;
    /// The number of these vectors that fit in the register file.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn load(lanes: &Lanes) -> Self;
    fn lanes(self) -> Lanes;
    /// Converts signed 32-bit integers to f32.
    fn from_integers(words: Self::Int) -> Self;
    /// Converts the first (`half` 0) or second depth of a bf16 line to f32.
    fn widen_bf16(line: &CacheLine, half: usize) -> Self;
    /// Converts the first (`half` 0) or second depth of an f16 line to f32.
    fn widen_f16(line: &CacheLine, half: usize) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// The larger value, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// [`Vector::mul_add`] for two factors that are bf16 values, which software can do faster.
    #[inline(always)]
    fn mul_add_bf16(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }
    /// Shifts each lane's lowest bits into the exponent field.
    fn low_bits_as_exponent(self) -> Self;
    /// `self`, with 0 in the lanes where `value < floor`.
    fn zero_where_below(self, value: Self, floor: Self) -> Self;
    /// Returns a bit mask of the lanes that are above `bound` or NaN.
    fn mask_above(self, bound: Self) -> u16;

    /// Rounds to the nearest bf16 value that is a multiple of 2^-63, with ties to even. From 2^112 on, it gives NaN.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let exponent = Self::Int::load(&cast(self.lanes())).and(Self::Int::splat(f32::INFINITY.to_bits()));
        let power_of_two = Self::load(&cast(exponent.line())).max(Self::splat(MIN_BF16_OPERAND));
        // A sum with this keeps the 8 leading bits of the value.
        let rounder = power_of_two.mul(Self::splat(1.5 * 65536.0));
        self.add(rounder).sub(rounder)
    }

    /// Computes `e^self` for lanes below 88, to within 2 ULP. Lanes below -87 give exactly 0, and NaN gives NaN.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 × 2^23 rounds to an integer and leaves it in the lowest bits; 127 is the exponent's bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let shifted = self.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let exponent = shifted.sub(Self::splat(ROUNDER));
        let remainder = exponent.mul_add(Self::splat(-LN_2_LOW), exponent.mul_add(Self::splat(-LN_2_HIGH), self));
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(remainder, Self::splat(1.0 / factorial));
        }
        series.mul(shifted.low_bits_as_exponent()).zero_where_below(self, Self::splat(-87.0))
    }

    /// `factor * sigmoid(self)`.
    #[inline(always)]
    fn sigmoid_times(self, factor: Self) -> Self {
        // Clamping at -87 keeps `exp` in its range. Below that, the result is practically zero anyway.
        factor.div(Self::splat(1.0).add(Self::splat(0.0).sub(Self::splat(-87.0).max(self)).exp()))
    }

    #[inline(always)]
    fn silu(self) -> Self {
        self.sigmoid_times(Self::splat(-87.0).max(self))
    }

    /// The tanh approximation of GELU. Below -8 it gives 0 for values under 1e-20, so that no product is subnormal.
    #[inline(always)]
    fn gelu_tanh(self) -> Self {
        // (1 + tanh(u)) / 2 is sigmoid(2u), and this is 2√(2/π).
        const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        let argument = self.mul(self.mul(self).mul_add(Self::splat(0.044715 * SLOPE), Self::splat(SLOPE)));
        argument.sigmoid_times(self).zero_where_below(self, Self::splat(-8.0))
    }

    /// The sum of the lanes, in a fixed order.
    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        let mut lanes = self.lanes();
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        let mut lanes = self.lanes();
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] = if lanes[lane] > lanes[lane + width] { lanes[lane] } else { lanes[lane + width] };
            }
        }
        lanes[0]
    }
}

/// 16 lanes of 32-bit integers. A lane holds one column's sum, its packed scales, or its codes at four depths.
pub trait IntVector: Copy {
    fn splat(word: u32) -> Self;
    fn load(line: &CacheLine) -> Self;
    fn line(self) -> CacheLine;
    /// `bits` must be below 32.
    fn shift_left(self, bits: usize) -> Self;
    /// A logical shift. `bits` must be below 32.
    fn shift_right(self, bits: usize) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add(self, other: Self) -> Self;
    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn lookup(self, table: &[u8; 16]) -> Self;
}
