//! AVX2 and AVX-512 vectors. Their types are private, so only the `run_*` functions can give them to a kernel.
//!
//! A kernel is compiled with the module of its `run_*` function, so the two modules compile in parallel.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

/// VNNI adds four products of any unsigned weights to a 32-bit sum.
macro_rules! vnni_methods {
    ($words:ident, |$sums:ident, $weights:ident, $four:ident| $product:expr) => {
        type Weights = $words;

        #[inline(always)]
        fn start(correction: i32) -> $words {
            $words::splat(correction as u32)
        }

        #[inline(always)]
        fn prepare(weights: $words) -> $words {
            weights
        }

        #[inline(always)]
        fn add_small(sums: $words, weights: $words, activations: i32) -> $words {
            <Self as Int8Dot>::add(sums, weights, activations)
        }

        intrinsic_methods! {
            fn add(sums: $words, weights: $words, activations: i32) -> $words {
                let ($sums, $weights, $four) = (sums.0, weights.0, $words::splat(activations as u32).0);
                $words($product)
            }
        }
    };
}

mod avx2;
mod avx512;

pub use avx2::{run_avx_vnni, run_avx2, run_avx2_integers};
pub use avx512::{run_avx512, run_avx512_bf16, run_avx512_vnni};

/// The vendor's name starts in this register.
pub static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("bmi1")
}

pub fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn has_avx_vnni() -> bool {
    has_avx2() && is_x86_feature_detected!("avxvnni")
}

pub fn has_avx512_vnni() -> bool {
    has_avx512() && is_x86_feature_detected!("avx512vnni")
}

pub fn has_avx512_bf16() -> bool {
    has_avx512_vnni() && is_x86_feature_detected!("avx512bf16")
}
