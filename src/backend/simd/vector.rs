//! The 16-lane float and integer vectors that kernels are written over.

use bytemuck::{Pod, Zeroable};

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// One cache line: two consecutive depths of 16 output columns. A run of lines is a *panel*.
///
/// A column stays in its lane, so a product needs no horizontal sum and adds its terms in depth order. That is why
/// neither the tile shape, nor the number of rows, nor the threads can change a bit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine(pub [u16; 2 * LANES]);

pub trait Vector: Copy {
    type Int: IntVector;
    /// How many of these vectors the registers hold.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn load(lanes: &Lanes) -> Self;
    fn lanes(self) -> Lanes;
    /// The values of signed integers.
    fn from_integers(words: Self::Int) -> Self;
    /// The first (`half` 0) or second value of each column of a bf16 line.
    fn widen_bf16(line: &CacheLine, half: usize) -> Self;
    /// The first (`half` 0) or second value of each column of an f16 line.
    fn widen_f16(line: &CacheLine, half: usize) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// The larger value, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Moves each lane's lowest bits into the place of the exponent.
    fn low_bits_as_exponent(self) -> Self;
    /// `self`, with 0 in the lanes where `value < floor`.
    fn zero_where_below(self, value: Self, floor: Self) -> Self;
    /// One bit for each lane that is above `bound` or NaN.
    fn mask_above(self, bound: Self) -> u16;

    /// `e^self` for lanes below 88, within two units in the last place. Lanes below -87 give exactly 0, and NaN stays.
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
        // The floor keeps `exp` in its range; below it the result is as good as zero.
        factor.div(Self::splat(1.0).add(Self::splat(0.0).sub(Self::splat(-87.0).max(self)).exp()))
    }

    #[inline(always)]
    fn silu(self) -> Self {
        self.sigmoid_times(Self::splat(-87.0).max(self))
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

/// 32 bits for each of 16 columns: a sum, packed scales, or the codes of four consecutive depths.
pub trait IntVector: Copy {
    fn splat(word: u32) -> Self;
    fn load(line: &CacheLine) -> Self;
    fn line(self) -> CacheLine;
    /// `bits` is below 32.
    fn shift_left(self, bits: usize) -> Self;
    /// `bits` is below 32. Zeros come in.
    fn shift_right(self, bits: usize) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add(self, other: Self) -> Self;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn lookup(self, table: &[u8; 16]) -> Self;
}
