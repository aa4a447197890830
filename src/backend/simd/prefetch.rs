//! Software prefetch instructions. None of them changes a result.

use super::CacheLine;

/// Whether the CPU is AMD's. This only selects the prefetch policy.
#[inline(always)]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *super::x86::IS_AMD;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Prefetches the cache line at `address` into the L2 cache. The address need not be valid.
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

/// Prefetches into the L1 cache on x86, and into the L2 cache elsewhere.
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

/// Prefetches a cache line that will be written, and that another core may hold.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and x86-64 CPUs without this instruction treat it as a no-op.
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
