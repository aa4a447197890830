//! Lowers the priority of threads that do long work for one request, so that they do not slow the engine down.

/// At this niceness, a thread gets a quarter of a core that it shares with an engine thread.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 5;

/// Permanently lowers the priority of this thread, and of the threads and processes that it starts. Only Linux has a
/// niceness for each thread, so this does nothing on other systems.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: any value is valid.
    unsafe {
        libc::nice(NICENESS);
    }
}
