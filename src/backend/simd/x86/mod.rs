//! AVX2 and AVX-512 vectors. Their types are private, so only the `run_*` functions can give them to a kernel.
//!
//! A kernel is compiled with the module of its `run_*` function, so the two modules compile in parallel.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

mod avx2;
mod avx512;

pub use avx2::{run_avx_vnni, run_avx2, run_avx2_integers};
pub use avx512::{run_avx512, run_avx512_bf16, run_avx512_vnni};

/// The vendor's name starts in this register.
pub static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
