//! Checkpoints, and the one decoder that runs every family.

mod checkpoint;
mod config;
mod decoder;
mod files;
mod loader;
mod rope;
mod weights;

use anyhow::Result;
pub use checkpoint::Checkpoint;
pub use config::{Config, Family};
pub use loader::{BackendChoice, DTypeChoice, Hardware};
pub use rope::Scaling;

use crate::backend::{Capacity, Plan, Query, Row};

/// A decoder on some back end.
pub trait Model: Send {
    fn page_bytes(&self) -> usize;
    /// The bytes that the largest step needs, beside weights and pages.
    fn step_bytes(&self, capacity: Capacity) -> usize;
    /// Replaces the cache with an empty one.
    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()>;
    /// Computes the plan's tokens into the cache, and keeps the hidden states of its wanted rows.
    fn submit(&mut self, plan: &Plan) -> Result<()>;
    /// The most queries that one [`Model::collect`] takes.
    fn max_queries(&self) -> usize;
    /// Whether a query's `needs` are of any use.
    fn prepares_rows(&self) -> bool {
        false
    }
    /// A row of logits for each query. Queries count the last plan's wanted rows, in order and without gaps.
    fn collect(&mut self, queries: Vec<Query>) -> Result<Vec<Row<'_>>>;
}
