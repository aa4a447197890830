//! Integer vectors, and products of bytes. They are exact, so every instruction set gives the same sums.

use super::{IntVector, Vector};

/// An 8-bit weight is stored with this added, because the x86 instructions take one unsigned operand.
pub const WEIGHT_OFFSET: i32 = 128;

pub type IntOf<I> = <<I as Int8Dot>::Vector as Vector>::Int;

/// A way to multiply four activations by four consecutive depths of 16 columns. Activations are signed bytes, none of
/// them -128.
pub trait Int8Dot {
    type Vector: Vector;
    type Weights: Copy;
    /// The most rows whose sums fit the registers.
    const MAX_ROWS: usize;
    const IS_SIMD: bool = true;
    /// Whether [`Int8Dot::dot_low_bit`] keeps two 16-bit sums for each column.
    const HAS_I16_SUMS: bool = false;

    /// `correction` cancels the offset of 8-bit weights over a group, for those that do not remove it from the weights.
    #[inline(always)]
    fn init_sums(correction: i32) -> IntOf<Self> {
        IntVector::splat(correction as u32)
    }

    /// Takes 8-bit weights, which have [`WEIGHT_OFFSET`] added.
    fn prepare(weights: IntOf<Self>) -> Self::Weights;
    fn dot(sums: IntOf<Self>, weights: Self::Weights, activations: i32) -> IntOf<Self>;

    /// Takes unsigned weights below 64, which need no preparation. Short sums wrap.
    #[inline(always)]
    fn dot_low_bit(sums: IntOf<Self>, weights: IntOf<Self>, activations: i32) -> IntOf<Self> {
        Self::dot(sums, Self::prepare(weights), activations)
    }

    /// Turns the sums of [`Int8Dot::dot_low_bit`] into one `i32` for each column.
    #[inline(always)]
    fn widen_sums(sums: IntOf<Self>) -> IntOf<Self> {
        sums
    }
}

/// Work that is compiled once for each way to multiply bytes.
pub trait IntegerKernel {
    fn run<I: Int8Dot>(self);
}
