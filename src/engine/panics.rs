//! Turns a panic into an error, so that it fails requests and does not end the engine's thread.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use super::output::EngineError;
use crate::backend::LogitsRow;

pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("an internal error, which the server's log describes"))
}

/// Makes a panic, or a failed download of the row, the failure of one request.
pub fn catch_row_error<T>(row: LogitsRow, work: impl FnOnce() -> Result<T, EngineError>) -> Result<T, EngineError> {
    let outcome = catch_panic(work);
    match row.download_error() {
        Some(fault) => Err(EngineError::Internal(fault.into())),
        None => outcome.unwrap_or_else(|error| Err(EngineError::Internal(error.to_string()))),
    }
}
