//! The errors that compiling a grammar can give.

use crate::budget::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("{0}")]
    FieldError(String),
    /// The caller waits with [`Compiler::wait_for`], and tries again.
    #[error("other grammars are being tried")]
    Busy(Lane),
    #[error(transparent)]
    Budget(#[from] Refusal),
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

/// The two queues of trials. A place in the slow one is good for both kinds.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Lane {
    Quick,
    Slow,
}
