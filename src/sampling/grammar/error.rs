//! The errors that compiling a grammar can give.

use std::io::{self, ErrorKind};

use crate::budget::BudgetError;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("{0}")]
    Invalid(String),
    /// The sandbox has no free permit. The caller should wait with [`Compiler::wait_for`](super::Compiler::wait_for)
    /// and retry.
    #[error("other grammars are being tried")]
    Busy(Lane),
    /// The machine lacks the processes, memory or CPU time for now, which says nothing about the grammar.
    #[error("the grammar cannot be compiled now: {0}; try again later")]
    Overloaded(String),
    #[error(transparent)]
    Budget(#[from] BudgetError),
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl CompileError {
    /// The error for a process or thread that did not start. Only a missing or forbidden program is no matter of load.
    pub(super) fn not_started(what: &str, error: io::Error) -> Self {
        let message = format!("cannot start {what}: {error}");
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::PermissionDenied => Self::Internal(anyhow::anyhow!(message)),
            _ => Self::Overloaded(message),
        }
    }
}

/// The sandbox's two queues, with a short and a long limit on CPU time. A permit for the slow lane also covers a quick
/// run.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Lane {
    Quick,
    Slow,
}
