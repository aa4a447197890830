//! The global allocator: the system's, plus a byte counter for each thread. The counter measures the memory of
//! libraries that do not report their own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The maximum number of bytes that `malloc` adds to an allocation.
pub const BLOCK_OVERHEAD: usize = 24;

/// The heap memory of a list, without that of its items.
pub fn list_bytes<T>(list: &Vec<T>) -> usize {
    if list.capacity() == 0 { 0 } else { list.capacity() * size_of::<T>() + BLOCK_OVERHEAD }
}

thread_local! {
    static NET_BYTES: Cell<isize> = const { Cell::new(0) };
    static LIMIT: Cell<isize> = const { Cell::new(isize::MAX) };
}

/// The bytes that this thread has allocated, minus those that it has freed. Only the difference between two readings is
/// meaningful.
pub fn net_bytes() -> isize {
    NET_BYTES.get()
}

/// Runs `work` without counting its allocations and frees in [`net_bytes`].
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let before = NET_BYTES.get();
    let result = work();
    NET_BYTES.set(before);
    result
}

/// Limits this thread to `bytes` more than it holds now. An allocation beyond that fails, which aborts the process.
pub fn limit_thread(bytes: usize) {
    LIMIT.set(NET_BYTES.get().saturating_add_unsigned(bytes));
}

/// Keeps glibc from holding much more memory than is in use. By default each thread gets an arena of its own, which
/// keeps its freed blocks of up to 32 MiB, so the memory that one request frees is of no use to the next.
pub fn limit_fragmentation() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature, and any values are valid.
        unsafe extern "C" {
            safe fn mallopt(parameter: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
        }
        const M_TRIM_THRESHOLD: i32 = -1;
        const M_MMAP_THRESHOLD: i32 = -3;
        const M_ARENA_MAX: i32 = -8;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        mallopt(M_ARENA_MAX, cores.div_ceil(4) as i32);
        // The threshold is above the size of a row of logits, so copying one at every position does not call `mmap`.
        mallopt(M_MMAP_THRESHOLD, 4 << 20);
        mallopt(M_TRIM_THRESHOLD, 32 << 20);
    }
}

/// Adds `bytes` to this thread's counter, and returns whether the thread is still within its limit.
fn track(bytes: isize) -> bool {
    NET_BYTES.set(NET_BYTES.get().wrapping_add(bytes));
    NET_BYTES.get() <= LIMIT.get()
}

fn block_bytes(layout: Layout) -> isize {
    (layout.size() as isize).wrapping_add_unsigned(BLOCK_OVERHEAD)
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call either goes to the system's allocator unchanged or returns null, which any allocation may. The
// counters have no destructor and allocate nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same as that of `System`.
        if track(block_bytes(layout)) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        if track(block_bytes(layout)) { unsafe { System.alloc_zeroed(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let is_allowed = track(size as isize - layout.size() as isize);
        // SAFETY: as in `alloc`, and the block came from `System`.
        if is_allowed { unsafe { System.realloc(block, layout, size) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        track(-block_bytes(layout));
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
