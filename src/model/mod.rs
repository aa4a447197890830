//! Checkpoints, and the one decoder that runs every family.

mod checkpoint;
mod config;
mod conversion;
mod decoder;
mod files;
mod gguf;
mod hub;
mod layers;
mod loader;
mod location;
mod ollama;
mod rope;
mod safetensors;
mod weight_map;
mod weight_update;
mod weights;

use anyhow::Result;
pub use checkpoint::Checkpoint;
pub use config::{Config, Family};
pub use conversion::Quantization;
pub use loader::{BackendChoice, DTypeChoice, Hardware, LoadOptions};
pub use rope::Scaling;
pub use weight_map::{MixerParts, WeightMap};
pub use weight_update::WeightSource;

use crate::backend::{Capacity, LogitsRow, Plan, Query};

/// A decoder on some back end.
pub trait ModelRunner: Send {
    fn page_bytes(&self) -> usize;
    /// 0 for a model without recurrent states.
    fn state_bytes(&self) -> usize;
    /// The bytes that the largest step needs, beside weights, pages and states.
    fn step_bytes(&self, capacity: Capacity) -> usize;
    /// Frees the old weights first, and loads them again if the new ones fail. `weight_map` must fit the model's config.
    fn replace_weights(&mut self, weight_map: WeightMap) -> Result<()>;
    /// Loads the weights again, if they were released.
    fn restore_weights(&mut self) -> Result<()>;
    fn has_weights(&self) -> bool;
    fn release_weights(&mut self);
    /// Replaces the cache with an empty one.
    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()>;
    fn release_cache(&mut self);
    /// Computes the plan's tokens into the cache, and keeps the hidden states of its wanted rows.
    fn submit(&mut self, plan: &Plan) -> Result<()>;
    /// Like [`ModelRunner::submit`], for the MTP head. Each token comes with the hidden state before it: after `submit` these
    /// are counted among the plan's rows, and after this among its wanted ones.
    fn submit_to_mtp(&mut self, plan: &Plan, hidden_rows: &[u32]) -> Result<()>;
    /// The most queries that one [`ModelRunner::compute_logits`] takes.
    fn max_queries(&self) -> usize;
    /// Whether a query's `needs` are of any use.
    fn prepares_rows(&self) -> bool {
        false
    }
    /// A row of logits for each query. Queries count the last plan's wanted rows, in order and without gaps.
    fn compute_logits(&mut self, queries: Vec<Query>) -> Result<Vec<LogitsRow<'_>>>;
}
