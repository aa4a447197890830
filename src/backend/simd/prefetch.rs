//! Software prefetch instructions. None of them changes a result.

use super::CacheLine;

/// It decides only how memory is fetched, which changes no result.
#[inline(always)]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *super::x86::IS_AMD;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_l2(address: *const u8) {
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
pub fn prefetch_l1(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch_l2(address);
}

/// The same for a line that will be written, which another core may hold.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and the x86-64 CPUs that lack this one skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch_l2(address);
}

#[inline(always)]
pub fn prefetch_range(start: *const u8, bytes: usize) {
    (0..bytes.div_ceil(size_of::<CacheLine>()))
        .for_each(|line| prefetch_l2(start.wrapping_add(line * size_of::<CacheLine>())));
}
