//! Sizes the KV cache, the context and the batch to the free memory.

use anyhow::{Result, ensure};

use super::kv_cache_manager::max_pages;
use crate::backend::{Capacity, CapacityLimits, DeviceProfile, PAGE_TOKENS};
use crate::model::ModelRunner;

const DEFAULT_MAX_NUM_SEQS: usize = 256;
/// Other servers' reservations and the requests' budget do not shrink the default cache below this, so that a server on
/// a crowded host is still usable.
const MIN_DEFAULT_CACHE_BYTES: usize = 128 << 20;

/// The operator's flags, and the memory that the default cache must leave to others.
#[derive(Clone, Copy, Default)]
pub struct CapacityOptions {
    pub max_model_len: Option<usize>,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    pub kv_cache_tokens: Option<usize>,
    pub state_cache_mib: Option<usize>,
    /// The part of the free memory that other servers have reserved.
    pub reserved_bytes: usize,
    /// The memory of requests and of adapters that may yet be loaded, if they use the same memory as the cache.
    pub headroom_bytes: usize,
}

/// Adds up a size over the served model and its draft model.
pub fn total_bytes(models: &[&dyn ModelRunner], bytes: impl Fn(&dyn ModelRunner) -> usize) -> usize {
    models.iter().map(|&model| bytes(model)).sum()
}

impl CapacityOptions {
    /// `free_bytes` is the device memory that is left after the weights. All of `models` get the same capacity. The
    /// first is the served model, and a draft model only drafts as far as its pages reach.
    pub fn fit(
        self,
        models: &[&dyn ModelRunner],
        model_context: usize,
        free_bytes: usize,
        device: DeviceProfile,
    ) -> Result<Capacity> {
        let page_bytes = total_bytes(models, |model| model.page_bytes());
        let state_bytes = total_bytes(models, |model| model.state_bytes());
        let limits = models.iter().map(|model| model.capacity_limits()).fold(CapacityLimits::NONE, CapacityLimits::min);
        self.check_buffers(limits, state_bytes)?;
        let states = self.states(state_bytes, free_bytes, device)?.min(limits.states);
        let free_bytes = free_bytes - states * state_bytes;
        let length = self.max_model_len.unwrap_or(model_context);
        ensure!(
            length <= model_context,
            "the model takes at most {model_context} tokens, not {length}; lower --max-model-len"
        );
        // A running sequence needs two states: its current one and a checkpoint.
        let default_sequences = if states > 0 { DEFAULT_MAX_NUM_SEQS.min(states / 2) } else { DEFAULT_MAX_NUM_SEQS };
        let sequences = self.max_num_seqs.unwrap_or(default_sequences);
        let mut tokens = self.max_num_batched_tokens.unwrap_or(device.batched_tokens.min(limits.tokens));
        let without_pages = |tokens| Capacity { pages: 0, states, tokens, sequences, context: length };
        let step_bytes = |tokens| total_bytes(models, |model| model.step_bytes(without_pages(tokens)));
        let slot_bytes = models[0].adapters_bytes(without_pages(tokens));
        ensure!(
            slot_bytes == 0 || slot_bytes + MIN_DEFAULT_CACHE_BYTES <= free_bytes,
            "the adapters' slots need {} MiB of the {} MiB that are left, and leave no room for the cache; lower \
             --max-loras or --max-lora-rank",
            slot_bytes >> 20,
            free_bytes >> 20
        );
        let spare_pages = |tokens| free_bytes.saturating_sub(step_bytes(tokens)) / page_bytes;
        while self.max_num_batched_tokens.is_none()
            && tokens > PAGE_TOKENS
            && spare_pages(tokens) < 2 * tokens / PAGE_TOKENS
        {
            tokens /= 2;
        }
        let spare = spare_pages(tokens);
        // The pages for each group that one sequence needs. What a sliding window saves is left to the other groups.
        let windows = models[0].windows();
        let pages_for = |length| max_pages(windows, length, tokens).div_ceil(windows.len());
        let sequence_pages = pages_for(length);
        let default_pages = self.default_cache_bytes(spare * page_bytes, device) / page_bytes;
        let minimum = if self.max_model_len.is_some() { sequence_pages.min(spare) } else { 0 };
        let pages = match self.kv_cache_tokens {
            Some(tokens) => tokens.div_ceil(PAGE_TOKENS),
            None => default_pages.min(sequences * sequence_pages).max(minimum).min(limits.pages).max(1),
        };
        let cache_tokens = pages * PAGE_TOKENS;
        ensure!(
            pages <= spare.max(1),
            "a cache of {cache_tokens} tokens needs {} MiB and the largest step {} MiB, but {} MiB are left; \
             lower --kv-cache-tokens or --max-num-batched-tokens",
            pages.saturating_mul(page_bytes) >> 20,
            step_bytes(tokens) >> 20,
            free_bytes >> 20
        );
        ensure!(
            self.max_model_len.is_none() || sequence_pages <= pages,
            "a sequence of {length} tokens does not fit a cache of {cache_tokens}; lower --max-model-len or raise --kv-cache-tokens"
        );
        // A binary search finds the longest context that fits.
        let with_bit = |context: usize, bit: u32| {
            Some(context | 1 << bit).filter(|&more| more <= length && pages_for(more) <= pages)
        };
        let context = (0..=length.ilog2()).rev().fold(0, |context, bit| with_bit(context, bit).unwrap_or(context));
        Ok(Capacity { sequences: sequences.min(pages), tokens, pages, states, context })
    }

    /// Fails if a flag asks for more than the device's largest buffer holds. The defaults are just lowered.
    fn check_buffers(self, limits: CapacityLimits, state_bytes: usize) -> Result<()> {
        ensure!(
            limits.tokens > 0 && limits.pages > 0 && limits.states >= 2,
            "the device's largest buffer is too small for this model; use another --device"
        );
        let cache_tokens = limits.pages.saturating_mul(PAGE_TOKENS);
        let state_mib = limits.states.saturating_mul(state_bytes.max(1)) >> 20;
        for (flag, wish, limit) in [
            ("--max-num-batched-tokens", self.max_num_batched_tokens, limits.tokens),
            ("--kv-cache-tokens", self.kv_cache_tokens, cache_tokens),
            ("--state-cache-mib", self.state_cache_mib.filter(|_| state_bytes > 0), state_mib),
        ] {
            let wish = wish.unwrap_or(0);
            ensure!(wish <= limit, "the device's largest buffer allows {flag} {limit} at most, not {wish}; lower it");
        }
        Ok(())
    }

    /// How much of `free_bytes` the cache takes by default.
    fn default_cache_bytes(self, free_bytes: usize, device: DeviceProfile) -> usize {
        let part = |bytes: usize| (bytes as f64 * device.cache_fraction) as usize;
        let ours = free_bytes.saturating_sub(self.reserved_bytes);
        part(ours).min(ours.saturating_sub(self.headroom_bytes)).max(part(free_bytes).min(MIN_DEFAULT_CACHE_BYTES))
    }

    /// The number of recurrent states. By default they get half of the cache's memory.
    fn states(self, state_bytes: usize, free_bytes: usize, device: DeviceProfile) -> Result<usize> {
        if state_bytes == 0 {
            return Ok(0);
        }
        let useful = 4 * self.max_num_seqs.unwrap_or(DEFAULT_MAX_NUM_SEQS).max(DEFAULT_MAX_NUM_SEQS);
        let default = (self.default_cache_bytes(free_bytes, device) / 2 / state_bytes).clamp(2, useful);
        let states = self.state_cache_mib.map_or(default, |mebibytes| (mebibytes << 20) / state_bytes);
        let minimum = (2 * state_bytes).div_ceil(1 << 20);
        ensure!(states >= 2, "two recurrent states need {minimum} MiB; raise --state-cache-mib");
        ensure!(
            states * state_bytes <= free_bytes,
            "the recurrent states need {} MiB, but {} MiB are left; lower --state-cache-mib or free some memory",
            (states * state_bytes) >> 20,
            free_bytes >> 20
        );
        Ok(states)
    }
}
