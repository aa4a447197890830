//! A 16-lane SIMD vector for each instruction set, and run-time dispatch among them.
//!
//! Kernels are written once over [`Vector`], [`Dot`] and [`Int8Dot`], and get concrete types only from the `run`
//! methods of [`Isa`] and [`Target`]. Every function that a kernel calls with vectors must be `#[inline(always)]`, and
//! no closure may contain vector code. Otherwise that code would be compiled without the instruction set.

// The loops over vectors have constant bounds and use indices, which lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

/// Defines inlined methods whose bodies use only register intrinsics of the implementing type's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsic_methods {
    ($(fn $name:ident($($parameters:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $output {
            // SAFETY: the body dereferences no raw pointer. The type is used only under its `run_*` function, which is
            // called only if the CPU has the instruction set.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(test, target_arch = "x86_64"))]
mod bf16_probe;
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

pub use float_dot::{Dot, F32Dot, FloatDot, Kernel, WideningDot};
pub use half_type::HalfType;
pub use int8_dot::{Int8Dot, IntOf, IntegerKernel, WEIGHT_OFFSET};
pub use isa::{Isa, Target};
pub use prefetch::{is_amd, prefetch_for_write, prefetch_l1, prefetch_l2, prefetch_range};
pub use vector::{CacheLine, IntVector, LANES, Lanes, Vector};
