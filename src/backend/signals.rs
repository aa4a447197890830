//! Reads how this process handles a signal, which the standard library and tokio cannot tell.

/// Whether SIGHUP is ignored, as it is under `nohup`.
pub fn is_hangup_ignored() -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action, the call only writes the current one to a valid place. All zeros are a valid
    // `sigaction` too, in case the call fails.
    unsafe {
        libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
