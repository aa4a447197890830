//! Fits the cache, the longest context and the batch to the memory.

use anyhow::{Result, ensure};

use crate::backend::{Capacity, PAGE_TOKENS};
use crate::model::Model;

const DEFAULT_SEQUENCES: usize = 256;

/// What the operator asked for.
#[derive(Clone, Copy, Default)]
pub struct Wishes {
    pub max_model_len: Option<usize>,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    pub kv_cache_tokens: Option<usize>,
}

impl Wishes {
    /// `free_bytes` is what the device has left for us after the weights.
    pub fn fit(self, model: &dyn Model, longest_context: usize, free_bytes: usize, is_cpu: bool) -> Result<Capacity> {
        let length = self.max_model_len.unwrap_or(longest_context);
        ensure!(
            length <= longest_context,
            "the model takes at most {longest_context} tokens, not {length}; lower --max-model-len"
        );
        let sequences = self.max_num_seqs.unwrap_or(DEFAULT_SEQUENCES);
        let mut tokens = self.max_num_batched_tokens.unwrap_or(if is_cpu { 512 } else { 2048 });
        let step_bytes = |tokens| model.step_bytes(Capacity { pages: 0, tokens, sequences, context: length });
        let spare_pages = |tokens| free_bytes.saturating_sub(step_bytes(tokens)) / model.page_bytes();
        while self.max_num_batched_tokens.is_none()
            && tokens > PAGE_TOKENS
            && spare_pages(tokens) < 2 * tokens / PAGE_TOKENS
        {
            tokens /= 2;
        }
        let spare = spare_pages(tokens);
        let sequence_pages = length.div_ceil(PAGE_TOKENS);
        // The host's memory is shared with everything else that runs there.
        let share = if is_cpu { spare / 2 } else { spare };
        let least = if self.max_model_len.is_some() { sequence_pages.min(spare) } else { 0 };
        let pages = match self.kv_cache_tokens {
            Some(tokens) => tokens.div_ceil(PAGE_TOKENS),
            None => share.min(sequences * sequence_pages).max(least).max(1),
        };
        let cache_tokens = pages * PAGE_TOKENS;
        ensure!(
            pages <= spare.max(1),
            "a cache of {cache_tokens} tokens needs {} MiB and the largest step {} MiB, but {} MiB are left; \
             lower --kv-cache-tokens or --max-num-batched-tokens",
            pages.saturating_mul(model.page_bytes()) >> 20,
            step_bytes(tokens) >> 20,
            free_bytes >> 20
        );
        ensure!(
            self.max_model_len.is_none_or(|length| length <= cache_tokens),
            "a sequence of {length} tokens does not fit a cache of {cache_tokens}; lower --max-model-len or raise --kv-cache-tokens"
        );
        Ok(Capacity { sequences: sequences.min(pages), tokens, pages, context: length.min(cache_tokens) })
    }
}
