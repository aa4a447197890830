//! Detects the CPU's instruction sets, and dispatches kernels to them at run time.

use std::fmt;

use anyhow::{Result, bail};

use super::float_dot::WideningDot;
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::scalar::Scalar;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{HalfType, IntegerKernel, Kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Plain,
    Neon,
    NeonDot,
    Avx2,
    AvxVnni,
    Avx512,
    Avx512Vnni,
    Avx512Bf16,
}

/// Whether the CPU has all of these features.
#[cfg(target_arch = "x86_64")]
macro_rules! has {
    ($($feature:tt),+) => { $(is_x86_feature_detected!($feature))&&+ };
}

impl Level {
    const NAMES: [(Level, &str); 8] = [
        (Self::Plain, "plain"),
        (Self::Neon, "neon"),
        (Self::NeonDot, "neon-dotprod"),
        (Self::Avx2, "avx2"),
        (Self::AvxVnni, "avx-vnni"),
        (Self::Avx512, "avx512"),
        (Self::Avx512Vnni, "avx512-vnni"),
        (Self::Avx512Bf16, "avx512-bf16"),
    ];

    fn is_present(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        match self {
            Self::Avx2 => return has!("avx2", "fma", "f16c", "bmi1"),
            Self::AvxVnni => return Self::Avx2.is_present() && has!("avxvnni"),
            Self::Avx512 => return Self::Avx2.is_present() && has!("avx512f", "avx512bw", "avx512dq", "avx512vl"),
            Self::Avx512Vnni => return Self::Avx512.is_present() && has!("avx512vnni"),
            Self::Avx512Bf16 => {
                // SAFETY: the features have just been detected.
                return Self::Avx512Vnni.is_present() && has!("avx512bf16") && unsafe { x86::is_bf16_exact() };
            }
            _ => {}
        }
        #[cfg(target_arch = "aarch64")]
        match self {
            Self::Neon => return true,
            Self::NeonDot => return std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => {}
        }
        self == Self::Plain
    }
}

/// An instruction set that this CPU supports. No other can be constructed, which makes running a kernel safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

impl Isa {
    /// Returns all instruction sets that this CPU supports, slowest first.
    pub fn present() -> impl Iterator<Item = Self> {
        Level::NAMES.into_iter().filter(|(level, _)| level.is_present()).map(|(level, _)| Self(level))
    }

    pub fn best() -> Self {
        Self::best_up_to(Level::Avx512Bf16)
    }

    fn best_up_to(cap: Level) -> Self {
        Self::present().filter(|isa| isa.0 <= cap).last().unwrap_or(Self(Level::Plain))
    }

    /// Returns the best instruction set that this CPU supports and that `SCONCE_ISA` allows.
    pub fn detect() -> Result<Self> {
        let Some(name) = std::env::var("SCONCE_ISA").ok().filter(|name| !name.is_empty()) else {
            return Ok(Self::best());
        };
        match Level::NAMES.into_iter().find(|(_, known)| *known == name) {
            Some((cap, _)) => Ok(Self::best_up_to(cap)),
            None => bail!("SCONCE_ISA is {name:?}; use one of {:?}", Level::NAMES.map(|(_, name)| name)),
        }
    }

    /// Runs a kernel that reads no 16-bit weights, so that their type does not matter.
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        self.run_widening::<true, K>(kernel)
    }

    fn run_widening<const IS_BF16: bool, K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Level::Plain => kernel.run::<WideningDot<Scalar, IS_BF16>>(),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` exists only for a detected instruction set. Every x86 level includes AVX2, and every
            // level from `Avx512` on includes AVX-512.
            level => unsafe {
                if level < Level::Avx512 {
                    x86::run_avx2::<IS_BF16, K>(kernel)
                } else {
                    x86::run_avx512::<IS_BF16, K>(kernel)
                }
            },
            #[cfg(target_arch = "aarch64")]
            _ => neon::run::<IS_BF16, K>(kernel),
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            _ => unreachable!("only the plain level is present"),
        }
    }

    pub fn run_integers(self, kernel: impl IntegerKernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` exists only for instruction sets that were detected.
            level if level >= Level::Avx2 => unsafe {
                match level {
                    Level::AvxVnni => x86::run_avx_vnni(kernel),
                    Level::Avx512Vnni | Level::Avx512Bf16 => x86::run_avx512_vnni(kernel),
                    _ => x86::run_avx2_integers(kernel),
                }
            },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: an `Isa` exists only for instruction sets that were detected.
            Level::NeonDot => unsafe { neon::run_dot_product(kernel) },
            #[cfg(target_arch = "aarch64")]
            Level::Neon => neon::run_integers(kernel),
            _ => kernel.run::<Scalar>(),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(Level::NAMES[self.0 as usize].1)
    }
}

/// An instruction set, and the 16-bit type of the weights or the KV cache that a kernel reads.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub isa: Isa,
    pub format: HalfType,
}

impl Target {
    /// The bytes of one activation in the form that this target's [`Dot`](super::Dot) reads.
    pub fn activation_bytes(self) -> usize {
        if (self.isa.0, self.format) == (Level::Avx512Bf16, HalfType::Bf16) { 2 } else { 4 }
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match (self.isa.0, self.format) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` exists only for instruction sets that were detected.
            (Level::Avx512Bf16, HalfType::Bf16) => unsafe { x86::run_avx512_bf16(kernel) },
            (_, HalfType::Bf16) => self.isa.run_widening::<true, K>(kernel),
            (_, HalfType::F16) => self.isa.run_widening::<false, K>(kernel),
        }
    }
}
