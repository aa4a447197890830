//! A 16-lane vector for each instruction set, and the run-time choice among them.
//!
//! Kernels are written once over [`Vector`] and [`Dot`], and reach a concrete type only through [`Target::run`].
//! All that a kernel calls with vectors must be `#[inline(always)]`, and no closure may hold vector code: either would
//! be compiled without the instruction set.

// Vectors are indexed by constant bounds, which lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

/// Defines methods whose bodies are register-only intrinsics of the implementing type's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsic_methods {
    ($(fn $name:ident($($parameters:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $output {
            // SAFETY: the body touches no memory, and the type is used only under its `run_*` function.
            unsafe { $body }
        }
    )*};
}

mod dot;
mod int8_dot;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use dot::{CacheLine, Dot, Float32, HalfType, Step};
pub use int8_dot::{Int8Dot, IntegerKernel, WEIGHT_OFFSET, Words, WordsOf};
pub use isa::{Isa, Target};

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

pub trait Vector: Copy {
    type Words: Words;
    /// How many of these vectors the registers hold.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn load(lanes: &Lanes) -> Self;
    fn lanes(self) -> Lanes;
    /// The values of signed integers.
    fn from_integers(words: Self::Words) -> Self;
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
    fn exceeds(self, bound: Self) -> u16;

    /// `e^self` for lanes below 88, within two units in the last place. Lanes below -87 give exactly 0, and NaN stays.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 × 2^23 rounds to an integer and leaves it in the lowest bits; 127 is the exponent's bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let shifted = self.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let twos = shifted.sub(Self::splat(ROUNDER));
        let rest = twos.mul_add(Self::splat(-LN_2_LOW), twos.mul_add(Self::splat(-LN_2_HIGH), self));
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(1.0 / factorial));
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
    fn sum(self) -> f32 {
        let mut lanes = self.lanes();
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let mut lanes = self.lanes();
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] = if lanes[lane] > lanes[lane + width] { lanes[lane] } else { lanes[lane + width] };
            }
        }
        lanes[0]
    }
}

/// It decides only how memory is fetched, which changes no result.
#[inline(always)]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86::IS_AMD;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and every 64-bit Arm CPU has it.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// The same, but into the first-level cache.
#[inline(always)]
pub fn prefetch_soon(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// The same for a line that will be written, which another core may hold.
#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and the x86-64 CPUs that lack this one skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

#[inline(always)]
pub fn prefetch_run(start: *const u8, bytes: usize) {
    (0..bytes.div_ceil(size_of::<CacheLine>()))
        .for_each(|line| prefetch(start.wrapping_add(line * size_of::<CacheLine>())));
}

/// Work that is compiled once for each instruction set and weight format.
pub trait Kernel {
    type Output;

    fn run<D: Dot>(self) -> Self::Output;
}
