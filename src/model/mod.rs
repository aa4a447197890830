//! Checkpoints, and the one decoder that runs every family.

mod checkpoint;
mod config;
mod decoder;
mod files;
mod loader;
mod rope;
mod weights;

use std::ops::Range;

use anyhow::Result;
pub use checkpoint::Checkpoint;
pub use config::{Config, Family};
pub use loader::{BackendChoice, DTypeChoice, Hardware};
pub use rope::Scaling;

use crate::backend::{Plan, Row};

/// The most rows of logits that exist at once.
pub const LOGIT_ROWS: usize = 64;

/// A decoder on some back end.
pub trait Model: Send {
    fn page_bytes(&self) -> usize;
    /// The device's free bytes, less what a step of `tokens` tokens over `context` positions needs.
    fn spare_bytes(&self, tokens: usize, context: usize) -> Result<usize>;
    /// Replaces the cache with an empty one.
    fn allocate_cache(&mut self, pages: usize) -> Result<()>;
    /// Computes the plan's tokens into the cache, and keeps the hidden states of its wanted rows.
    fn submit(&mut self, plan: &Plan) -> Result<()>;
    /// The logits of some of the last plan's wanted rows, at most [`LOGIT_ROWS`] of them.
    fn collect(&mut self, wanted: Range<usize>) -> Result<Vec<Row<'_>>>;
}
