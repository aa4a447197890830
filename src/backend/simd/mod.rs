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

mod float_dot;
mod half_type;
mod int8_dot;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod prefetch;
mod scalar;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use float_dot::{Dot, F32Dot, FloatDot, Kernel};
pub use half_type::HalfType;
pub use int8_dot::{Int8Dot, IntOf, IntegerKernel, WEIGHT_OFFSET};
pub use isa::{Isa, Target};
pub use prefetch::{is_amd, prefetch_for_write, prefetch_l1, prefetch_l2, prefetch_range};
pub use vector::{CacheLine, IntVector, LANES, Lanes, Vector};
