//! What the routes know of an embedding model or a classifier.

use std::sync::Arc;

use crate::chat::PoolingInput;
use crate::engine::Task;
use crate::model::pooling::Pooling;
use crate::text::Tokenizer;

pub struct PoolingModel {
    pub config: Pooling,
    pub input: PoolingInput,
    /// The width of the vectors that the engine returns.
    pub width: usize,
    hidden_size: usize,
}

impl PoolingModel {
    pub fn new(config: &Pooling, hidden_size: usize, tokenizer: &Arc<Tokenizer>) -> Self {
        let input = PoolingInput::new(config.input.clone(), tokenizer);
        Self { config: config.clone(), input, width: config.width(hidden_size), hidden_size }
    }

    /// The task that pools from position `start` on.
    pub fn task(&self, start: usize) -> Task {
        let modes = Arc::clone(&self.config.modes);
        Task::Pool { width: self.width.max(modes.len() * self.hidden_size), modes, start }
    }

    /// The most tokens in an input, if the engine's context has `max_model_len`.
    pub fn max_tokens(&self, max_model_len: usize) -> usize {
        self.input.format.max_tokens.unwrap_or(usize::MAX).min(max_model_len)
    }

    /// A classifier reads the last token that is not padding, or else the first. Later tokens cannot change that one's
    /// hidden state, so they are dropped.
    pub fn drop_padding(&self, tokens: &mut Vec<u32>) {
        let pad = self.config.classifier.as_ref().and_then(|classifier| classifier.pad_token_id);
        tokens.truncate(tokens.iter().rposition(|&id| Some(id) != pad).unwrap_or(0) + 1);
    }
}
