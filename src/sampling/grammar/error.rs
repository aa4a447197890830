//! The errors that compiling a grammar can give.

use crate::budget::BudgetError;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("{0}")]
    Invalid(String),
    /// The sandbox has no free permit. The caller should wait with [`Compiler::wait_for`](super::Compiler::wait_for)
    /// and retry.
    #[error("other grammars are being tried")]
    Busy(Lane),
    #[error(transparent)]
    Budget(#[from] BudgetError),
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

/// The sandbox's two queues, with a short and a long timeout. A permit for the slow lane also covers a quick run.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Lane {
    Quick,
    Slow,
}
