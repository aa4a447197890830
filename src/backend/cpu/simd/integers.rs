//! Products of bytes, for q8_0. They are exact, so every instruction set gives the same sums.

use super::{Line, Vector};

/// A weight is stored with this added, because the x86 instructions take one unsigned operand.
pub const WEIGHT_OFFSET: i32 = 128;

/// A way to multiply four activations by a [`Line`] of bytes, which holds four consecutive depths of 16 columns.
pub trait Integers {
    type Vector: Vector;
    /// An `i32` for each column.
    type Sums: Copy;
    type Weights: Copy;
    /// The most rows and panels whose sums fit the registers.
    const ROWS: usize;
    const PANELS: usize;

    /// `correction` cancels the weights' offset over a block, for those that do not remove it from the weights.
    fn start(correction: i32) -> Self::Sums;
    fn load(line: &Line) -> Self::Weights;
    /// `activations` are four signed bytes, none of them -128.
    fn add(sums: Self::Sums, weights: Self::Weights, activations: i32) -> Self::Sums;
    fn widen(sums: Self::Sums) -> Self::Vector;
}

/// Work that is compiled once for each way to multiply bytes.
pub trait IntegerKernel {
    fn run<I: Integers>(self);
}
