//! A 16-lane vector for each instruction set, and the run-time choice among them.
//!
//! Kernels are written once over [`Vector`] and [`Dot`], and reach a concrete type only through [`Target::run`].
//! All that a kernel calls with vectors must be `#[inline(always)]`, and no closure may hold vector code: either would
//! be compiled without the instruction set.

mod dot;
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

use anyhow::{Context, Result};
use dot::{Bf16, F16, Widening};
pub use dot::{Dot, Format, Line};

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

pub trait Vector: Copy {
    /// How many of these vectors the registers hold.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn load(lanes: &Lanes) -> Self;
    fn lanes(self) -> Lanes;
    /// The first (`half` 0) or second value of each column of a bf16 line.
    fn widen_bf16(line: &Line, half: usize) -> Self;
    /// The first (`half` 0) or second value of each column of an f16 line.
    fn widen_f16(line: &Line, half: usize) -> Self;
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

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Work that is compiled once for each instruction set and weight format.
pub trait Kernel {
    type Output;

    fn run<D: Dot>(self) -> Self::Output;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Plain,
    Avx2,
    Avx512,
    Avx512Bf16,
}

impl Level {
    const NAMES: [(Level, &str); 4] =
        [(Self::Plain, "plain"), (Self::Avx2, "avx2"), (Self::Avx512, "avx512"), (Self::Avx512Bf16, "avx512-bf16")];

    fn is_present(self) -> bool {
        match self {
            Self::Plain => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::has_avx2(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::has_avx512(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => x86::has_avx512_bf16(),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }
}

/// An instruction set that this CPU has. Nothing else can be constructed, which is what makes [`Target::run`] safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

impl Isa {
    /// All that this CPU has, slowest first.
    pub fn present() -> impl Iterator<Item = Self> {
        Level::NAMES.into_iter().filter(|(level, _)| level.is_present()).map(|(level, _)| Self(level))
    }

    /// The best that this CPU has and that `SCONCE_ISA` allows.
    pub fn detect() -> Result<Self> {
        let cap = match std::env::var("SCONCE_ISA") {
            Ok(name) if !name.is_empty() => (Level::NAMES.iter().find(|(_, known)| *known == name))
                .map(|(level, _)| *level)
                .with_context(|| format!("SCONCE_ISA is {name:?}; use plain, avx2, avx512 or avx512-bf16"))?,
            _ => Level::Avx512Bf16,
        };
        Ok(Self::present().filter(|isa| isa.0 <= cap).last().unwrap_or(Self(Level::Plain)))
    }

    /// Runs a kernel that reads no weights.
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        Target { isa: self, format: Format::Bf16 }.run(kernel)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(Level::NAMES[self.0 as usize].1)
    }
}

/// An instruction set and the format of weights and cache.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub isa: Isa,
    pub format: Format,
}

impl Target {
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match (self.isa.0, self.format) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` exists only for instruction sets that were detected.
            (level, format) if level != Level::Plain => unsafe {
                match (level, format) {
                    (Level::Avx2, Format::Bf16) => x86::run_avx2::<Bf16, K>(kernel),
                    (Level::Avx2, Format::F16) => x86::run_avx2::<F16, K>(kernel),
                    (Level::Avx512Bf16, Format::Bf16) => x86::run_avx512_bf16(kernel),
                    (_, Format::Bf16) => x86::run_avx512::<Bf16, K>(kernel),
                    (_, Format::F16) => x86::run_avx512::<F16, K>(kernel),
                }
            },
            (_, Format::Bf16) => kernel.run::<Widening<plain::Plain, Bf16>>(),
            (_, Format::F16) => kernel.run::<Widening<plain::Plain, F16>>(),
        }
    }
}
