//! The AVX2 and AVX-512 vectors. Their types are private, so a kernel can get them only from the `run_*` functions.
//!
//! A kernel is compiled in the codegen unit of its `run_*` function, so having two modules lets them compile in
//! parallel.

use std::arch::x86_64::__cpuid;
use std::sync::{LazyLock, OnceLock};

use super::bf16_probe::Bf16Probe;

mod avx2;
mod avx512;

pub use avx2::{run_avx_vnni, run_avx2, run_avx2_integers};
pub use avx512::{run_avx512, run_avx512_bf16, run_avx512_vnni};

/// CPUID leaf 0 returns the start of the vendor string, "AuthenticAMD", in EBX.
pub static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

/// Whether the CPU's bf16 instructions give the bits of the arithmetic. If not, bf16 weights are widened.
///
/// # Safety
///
/// The CPU must have the features of `run_avx512_bf16`.
pub unsafe fn is_bf16_exact() -> bool {
    static IS_EXACT: OnceLock<bool> = OnceLock::new();
    // SAFETY: the caller guarantees those features, which include the ones of `run_avx512`.
    *IS_EXACT.get_or_init(|| unsafe { run_avx512_bf16(Bf16Probe) == run_avx512::<true, _>(Bf16Probe) })
}
