//! What the routes can read about the engine without asking its thread.

use std::sync::Arc;

use super::block_key::Namespace;
use crate::backend::{Capacity, PAGE_TOKENS};

/// The sizes that were fixed at start-up, under the names of their flags.
#[derive(Clone, Copy)]
pub struct EngineConfig {
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    pub kv_cache_tokens: usize,
    /// Hits in the prefix cache are multiples of this many tokens.
    pub cache_granularity: usize,
}

impl From<Capacity> for EngineConfig {
    fn from(capacity: Capacity) -> Self {
        Self {
            max_model_len: capacity.context,
            max_num_seqs: capacity.sequences,
            max_num_batched_tokens: capacity.tokens,
            kv_cache_tokens: capacity.pages * PAGE_TOKENS,
            cache_granularity: PAGE_TOKENS,
        }
    }
}

#[derive(Clone, Default)]
pub struct EngineStatus {
    pub weight_version: Arc<str>,
    /// The path that the current weights were loaded from.
    pub model_path: Arc<str>,
    pub is_paused: bool,
    pub released: MemoryKinds,
    /// The namespace of the current weights' blocks, if those can leave the engine.
    pub namespace: Option<Namespace>,
}

impl EngineStatus {
    /// A suspended engine queues requests, but does not run them.
    pub fn is_suspended(&self) -> bool {
        self.is_paused || self.released.weights || self.released.cache
    }
}

#[derive(Clone, Copy, Default)]
pub struct MemoryKinds {
    pub weights: bool,
    pub cache: bool,
}
