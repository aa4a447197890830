//! Dot products of 8-bit integers. They are exact, so every instruction set gives the same sums.

use super::{IntVector, Vector};

/// This is added to each 8-bit weight when it is stored, because the x86 instructions need one unsigned operand.
pub const WEIGHT_OFFSET: i32 = 128;

/// The integer vector of an [`Int8Dot`].
pub type IntOf<I> = <<I as Int8Dot>::Vector as Vector>::Int;

/// Multiplies four activations by four consecutive depths of 16 columns, with one instruction set. The activations are
/// signed bytes in one `i32`, and none may be -128.
pub trait Int8Dot {
    type Vector: Vector;
    type Weights: Copy;
    /// The maximum number of rows whose accumulators fit in the registers.
    const MAX_ROWS: usize;
    const IS_SIMD: bool = true;
    /// Whether [`Int8Dot::dot_low_bit`] keeps two 16-bit sums for each column.
    const HAS_I16_SUMS: bool = false;

    /// Returns the initial accumulators for 8-bit weights. `correction` cancels [`WEIGHT_OFFSET`] over a group, so an
    /// implementation that removes the offset in [`Int8Dot::prepare`] must ignore it.
    #[inline(always)]
    fn init_sums(correction: i32) -> IntOf<Self> {
        IntVector::splat(correction as u32)
    }

    /// Converts 8-bit weights, which have [`WEIGHT_OFFSET`] added, to the form that [`Int8Dot::dot`] reads.
    fn prepare(weights: IntOf<Self>) -> Self::Weights;
    /// Adds each column's four products to its sum.
    fn dot(sums: IntOf<Self>, weights: Self::Weights, activations: i32) -> IntOf<Self>;

    /// Like [`Int8Dot::dot`], for unsigned weights below 64. 16-bit sums wrap on overflow. The default is correct only
    /// if [`Int8Dot::prepare`] leaves the weights unchanged.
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

/// A computation that is compiled once for each [`Int8Dot`].
pub trait IntegerKernel {
    fn run<I: Int8Dot>(self);
}
