//! Bounds the work of preparing a schema. It counts steps and not time, so that load cannot change the result.

use std::cell::Cell;

use crate::budget;

/// The memory budget and the client's connection are checked once in so many steps.
const CHECK_INTERVAL: usize = 4096;

#[derive(Debug)]
pub struct TooComplex;

pub type Outcome<T> = Result<T, TooComplex>;

/// The steps that are left. A step takes about as long as a small allocation.
pub struct Work(Cell<usize>);

impl Work {
    pub fn new(steps: usize) -> Self {
        Self(Cell::new(steps))
    }

    pub fn left(&self) -> usize {
        self.0.get()
    }

    pub fn spend(&self, steps: usize) -> Outcome<()> {
        let left = self.0.get().checked_sub(steps).ok_or(TooComplex)?;
        if self.0.replace(left) / CHECK_INTERVAL != left / CHECK_INTERVAL {
            budget::reserve_ahead(64 * steps.max(CHECK_INTERVAL)).map_err(|_| TooComplex)?;
        }
        Ok(())
    }

    /// Runs `task` with half of the steps, so that the rest of the schema can be prepared if the task fails.
    pub fn attempt<T>(&self, task: impl FnOnce() -> Outcome<T>) -> Option<T> {
        let kept = self.0.get() / 2;
        self.0.set(self.0.get() - kept);
        let outcome = task();
        self.0.set(self.0.get() + kept);
        outcome.ok()
    }
}
