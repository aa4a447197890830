//! The version of the CPU's arithmetic, which gives the same bits on every instruction set and operating system.
//!
//! It rests on four rules:
//!
//! 1. Every operation is one of IEEE 754's correctly rounded ones, in an order that the generic kernel fixes. A
//!    multiply-add is fused on every CPU, in software if need be. Sums of integers are exact.
//! 2. The micro-kernel for 16-bit weights takes depths in pairs, and adds the odd one first. With bf16 weights, keys or
//!    values, the other operand is rounded to bf16 too. Both are what x86's `vdpbf16ps` does.
//! 3. That instruction flushes subnormal numbers to zero, and the others do not. So it never meets one: its operands
//!    are multiples of 2^-63 and its accumulators multiples of 2^-126, and then so is every partial sum.
//! 4. Exponentials, logarithms and the like come from `Vector::exp` or from one release of the `libm` crate, and never
//!    from the platform's library. `clippy.toml` lists the methods that would call that.

/// It is part of `system_fingerprint` and of the names of stored pages. Raise it with any change that alters a token or
/// a logprob's bit, in the model or in the sampler. `tests/server/golden.rs` pins the bits of each version.
pub const VERSION: u32 = 1;

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// Every bf16 value of at least this magnitude is a multiple of 2^-63.
pub(super) const MIN_BF16_OPERAND: f32 = power_of_two(-56);
/// Adding this to an f32 and subtracting it again leaves a multiple of 2^-126. It changes no value above 2^-77.
pub(super) const ACCUMULATOR_ROUNDER: f32 = power_of_two(-102);

/// Turns a bf16 weight below [`MIN_BF16_OPERAND`] into zero.
#[inline(always)]
pub(super) fn flush_bf16(bits: u16) -> u16 {
    if bits & 0x7fff < (MIN_BF16_OPERAND.to_bits() >> 16) as u16 { 0 } else { bits }
}

/// Makes a bias fit to start an accumulator.
pub(super) fn round_accumulator(value: f32) -> f32 {
    value + ACCUMULATOR_ROUNDER - ACCUMULATOR_ROUNDER
}
