//! Reads checkpoints (safetensors and GGUF, from a folder, the Hub or Ollama), and runs every model family with one
//! decoder.

mod cache_groups;
mod checkpoint;
mod config;
mod config_json;
mod conversion;
mod decoder;
mod family;
mod files;
mod footprint;
mod gguf;
mod hub;
mod layer_spec;
mod layers;
mod loader;
mod location;
mod lora;
mod lora_targets;
mod ollama;
pub mod pooling;
mod rope;
mod safetensors;
mod saved_pooling;
mod weight_finder;
mod weight_map;
mod weight_update;
mod weights;
mod weights_digest;

use std::sync::Arc;

use anyhow::{Result, bail};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use conversion::Quantization;
pub use hub::HubOverrides;
pub use layer_spec::MixerSpec;
pub use loader::{BackendChoice, DEFAULT_MAX_LORAS, DTypeChoice, Hardware, LoadOptions, LoraOptions, Placement};
pub use lora::{Adapter, AdapterLoader, AdapterReader, StoredAdapter};
use pooling::Projection;
pub use rope::RopeScaling;
pub use weight_map::{MixerWeights, MlpWeights, WeightMap};
pub use weight_update::WeightSource;

use crate::backend::{Capacity, CapacityLimits, ExpertId, LogitsRow, PageId, Plan, Query, StateId, ThreadPool, Window};

/// A place in the model's cache: a page that holds one group of layers, or a recurrent state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheSlot {
    Page { group: usize, id: PageId },
    State(StateId),
}

/// Runs a model on one back end. The engine sees a model only through this trait.
pub trait ModelRunner: Send {
    /// The window of each group of layers that has a page table of its own.
    fn windows(&self) -> &[Window];
    /// The bytes of one page of the KV cache in every group together, with the routes that are kept for its tokens.
    fn page_bytes(&self) -> usize;
    /// The bytes of one recurrent state, or 0 for a model that has none.
    fn state_bytes(&self) -> usize;
    /// The bytes of activations and scratch memory that the largest step needs.
    fn step_bytes(&self, capacity: Capacity) -> usize;
    /// What the device's buffers allow, however much memory is free.
    fn capacity_limits(&self) -> CapacityLimits {
        CapacityLimits::NONE
    }
    /// Frees the old weights before it loads the new ones, and reloads the old ones if that fails. `weight_map` must
    /// match the model's config.
    fn replace_weights(&mut self, weight_map: WeightMap) -> Result<()>;
    /// Loads the weights again, if they were released.
    fn restore_weights(&mut self) -> Result<()>;
    fn has_weights(&self) -> bool;
    fn release_weights(&mut self);
    /// Replaces the KV cache and the recurrent states with empty ones.
    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()>;
    fn release_cache(&mut self);
    /// Copies a slot's contents to the host, between steps.
    fn read_slot(&self, slot: CacheSlot) -> Result<Vec<u8>>;
    fn write_slot(&mut self, slot: CacheSlot, bytes: &[u8]) -> Result<()>;
    /// A hash of the weights, the config and the layout of the slots. It reads all of the weights' files.
    fn digest(&self, pool: &ThreadPool) -> Result<[u8; 32]>;
    /// Starts the forward pass over the plan's tokens. It fills the KV cache, and keeps the hidden states of the rows
    /// that the plan wants logits for.
    fn submit(&mut self, plan: &Plan) -> Result<()>;
    /// Like [`ModelRunner::submit`], but runs the multi-token prediction (MTP) head. For each token, `hidden_rows`
    /// names the hidden state of the position before it. After `submit`, these are indices into all rows of the last
    /// plan. After `submit_to_mtp`, they are indices into its wanted rows.
    fn submit_to_mtp(&mut self, plan: &Plan, hidden_rows: &[u32]) -> Result<()>;
    /// Whether the device goes on with the pass after `submit` has returned, so that the host is free for other work.
    fn is_asynchronous(&self) -> bool {
        false
    }
    /// Waits for the pass, and reports its errors. [`ModelRunner::compute_logits`] does so too.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
    /// The number of expert ids that a step records for each token, which is layers × top k. It is 0 unless the model
    /// was loaded with [`LoadOptions::records_routes`].
    fn routes_per_token(&self) -> usize {
        0
    }
    /// The routes of all tokens of the last [`ModelRunner::submit`], with the shape `[tokens, layers, top k]`. Call
    /// this after [`ModelRunner::wait`].
    fn routes(&self) -> Result<Vec<ExpertId>> {
        Ok(Vec::new())
    }
    /// The maximum number of queries in one call of [`ModelRunner::compute_logits`].
    fn max_logits_rows(&self) -> usize;
    /// Whether the back end uses the hints in a [`Query`] to prepare its row of logits.
    fn uses_logits_hints(&self) -> bool {
        false
    }
    /// Runs the LM head, and returns a row of logits for each query. A query's row is an index into the last plan's
    /// wanted rows, and the queries must be in order.
    fn compute_logits(&mut self, queries: Vec<Query>) -> Result<Vec<LogitsRow<'_>>>;
    /// Returns the final hidden states of some of the last plan's wanted rows, one after the other.
    fn hidden_states(&mut self, _rows: &[usize]) -> Result<Vec<f32>> {
        bail!("this model gives no hidden states")
    }
    /// What the current weights apply to a pooled vector.
    fn projection(&self) -> Arc<Projection> {
        Arc::default()
    }
    /// The most adapters that the spans of one plan may have.
    fn max_adapters(&self) -> usize {
        0
    }
    /// The part of [`ModelRunner::step_bytes`] that is for those.
    fn adapters_bytes(&self, _: Capacity) -> usize {
        0
    }
}
