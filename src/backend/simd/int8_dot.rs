//! Integer vectors, and products of bytes. They are exact, so every instruction set gives the same sums.

use super::{Vector, Words};

/// An 8-bit weight is stored with this added, because the x86 instructions take one unsigned operand.
pub const WEIGHT_OFFSET: i32 = 128;

pub type WordsOf<I> = <<I as Int8Dot>::Vector as Vector>::Words;

/// A way to multiply four activations by four consecutive depths of 16 columns. Activations are signed bytes, none of
/// them -128.
pub trait Int8Dot {
    type Vector: Vector;
    type Weights: Copy;
    /// The most rows whose sums fit the registers.
    const ROWS: usize;
    const IS_SIMD: bool = true;
    /// Whether [`Int8Dot::add_small`] keeps two 16-bit sums for each column.
    const HAS_SHORT_SUMS: bool = false;

    /// `correction` cancels the offset of 8-bit weights over a group, for those that do not remove it from the weights.
    #[inline(always)]
    fn start(correction: i32) -> WordsOf<Self> {
        Words::splat(correction as u32)
    }

    /// Takes 8-bit weights, which have [`WEIGHT_OFFSET`] added.
    fn prepare(weights: WordsOf<Self>) -> Self::Weights;
    fn add(sums: WordsOf<Self>, weights: Self::Weights, activations: i32) -> WordsOf<Self>;

    /// Takes unsigned weights below 64, which need no preparation. Short sums wrap.
    #[inline(always)]
    fn add_small(sums: WordsOf<Self>, weights: WordsOf<Self>, activations: i32) -> WordsOf<Self> {
        Self::add(sums, Self::prepare(weights), activations)
    }

    /// Turns the sums of [`Int8Dot::add_small`] into one `i32` for each column.
    #[inline(always)]
    fn finish_small(sums: WordsOf<Self>) -> WordsOf<Self> {
        sums
    }
}

/// Work that is compiled once for each way to multiply bytes.
pub trait IntegerKernel {
    fn run<I: Int8Dot>(self);
}
