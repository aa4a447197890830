//! Lets long work for one request yield the cores to the engine.

/// Such a thread gets a quarter of a core that it shares with one of the engine's.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 5;

/// Lowers the priority of this thread, and of the threads and processes that it starts, for good. Only Linux has a
/// niceness for each thread, so elsewhere it does nothing.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: this is the C library's signature, and any value is valid.
        unsafe extern "C" {
            safe fn nice(increment: std::ffi::c_int) -> std::ffi::c_int;
        }
        nice(NICENESS);
    }
}
