//! Drafts with a smaller model that has the same tokenizer.
//!
//! The draft model has its own KV cache, and computes a sequence only when drafts are wanted for it, so it costs
//! nothing while drafting is backed off.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::drafter::{DraftInput, Drafter, sample_drafts};
use crate::backend::{Capacity, PAGE_TOKENS, PageTable, Plan, Recurrence, StateId};
use crate::engine::kv_cache_manager::{KvCacheManager, max_pages};
use crate::model::ModelRunner;

/// The draft model's cache for one sequence.
#[derive(Default)]
struct DraftSequence {
    /// How many of the sequence's tokens the draft model has computed.
    num_computed_tokens: usize,
    /// The drafts that it has computed after those tokens.
    drafts: Vec<u32>,
    page_tables: Vec<PageTable>,
    /// For a recurrent model, the state after the computed tokens and the state after each draft.
    states: Vec<StateId>,
}

impl DraftSequence {
    /// Keeps the accepted drafts. The sequence's last token stays uncomputed, because its logits are needed.
    fn commit(&mut self, tokens: &[u32], cache: &mut KvCacheManager) {
        let later = tokens.get(self.num_computed_tokens..tokens.len() - 1).unwrap_or_default();
        let accepted = self.drafts.drain(..).zip(later).take_while(|(draft, token)| draft == *token).count();
        self.num_computed_tokens += accepted;
        self.page_tables.resize(cache.windows.len(), PageTable::default());
        cache.release_expired(&mut self.page_tables, self.num_computed_tokens);
        if !self.states.is_empty() {
            self.states.swap(0, accepted);
            self.states.drain(1..).for_each(|id| cache.states.release(id));
        }
    }

    fn release(self, cache: &mut KvCacheManager) {
        cache.release_tables(self.page_tables);
        self.states.into_iter().for_each(|id| cache.states.release(id));
    }

    /// Adds a span of `tokens` to the plan, if the cache has room. The state before a draft is kept for a rollback.
    fn add_span(
        &mut self,
        tokens: &[u32],
        is_draft: bool,
        num_logits: usize,
        cache: &mut KvCacheManager,
        plan: &mut Plan,
    ) -> bool {
        let (position, from) = (self.num_computed_tokens + self.drafts.len(), self.states.last().copied());
        let end = position + tokens.len();
        let missing = self.page_tables.iter().map(|table| end.div_ceil(PAGE_TOKENS).saturating_sub(table.end()));
        let new_states = usize::from(cache.is_recurrent() && (is_draft || from.is_none()));
        if cache.pages.num_available() < missing.sum() || cache.states.num_available() < new_states {
            return false;
        }
        self.states.extend((0..new_states).map_while(|_| cache.states.allocate()));
        cache.extend_tables(&mut self.page_tables, end);
        let saves = self.states.last().map(|&id| (tokens.len(), id)).into_iter().collect();
        plan.push_span(tokens, position, &self.page_tables, num_logits).recurrence = Recurrence { from, saves };
        if is_draft {
            self.drafts.extend(tokens)
        } else {
            self.num_computed_tokens += tokens.len()
        }
        true
    }
}

pub struct DraftModel {
    model: Box<dyn ModelRunner>,
    vocab_size: usize,
    cost: f64,
    step_tokens: usize,
    sequences: FxHashMap<u64, DraftSequence>,
    cache: KvCacheManager,
}

impl DraftModel {
    pub fn new(model: Box<dyn ModelRunner>, vocab_size: usize, cost: f64) -> Self {
        Self {
            model,
            vocab_size,
            cost,
            step_tokens: 0,
            sequences: FxHashMap::default(),
            cache: KvCacheManager::new(&[], 0, 0, 0),
        }
    }

    /// Plans the tokens that the draft model has not computed yet, as many as fit in one step. Returns the inputs that
    /// are then fully computed.
    fn catch_up(&mut self, inputs: &[DraftInput], plan: &mut Plan) -> Vec<usize> {
        let mut active = Vec::new();
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| input.max_drafts > 0) {
            let (sequence, tokens) = (self.sequences.entry(input.sequence_id).or_default(), input.sampler.tokens());
            // A target with sliding windows can outgrow the draft model's cache. Other sequences then get the pages.
            if max_pages(&self.cache.windows, tokens.len(), self.step_tokens) > self.cache.pages.capacity {
                std::mem::take(sequence).release(&mut self.cache);
                continue;
            }
            sequence.commit(tokens, &mut self.cache);
            // The target may have more padding or added tokens, so ids beyond the draft model's are clamped.
            let uncomputed =
                tokens[sequence.num_computed_tokens..].iter().map(|&id| id.min(self.vocab_size as u32 - 1));
            let chunk: Vec<_> = uncomputed.take(self.step_tokens - plan.tokens.len()).collect();
            let is_last = sequence.num_computed_tokens + chunk.len() == tokens.len();
            if !chunk.is_empty()
                && sequence.add_span(&chunk, false, usize::from(is_last), &mut self.cache, plan)
                && is_last
            {
                active.push(index);
            }
        }
        active
    }
}

impl Drafter for DraftModel {
    fn retain(&mut self, live: &FxHashSet<u64>) {
        for (_, sequence) in self.sequences.extract_if(|sequence_id, _| !live.contains(sequence_id)) {
            sequence.release(&mut self.cache);
        }
    }

    fn draft(&mut self, _: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>> {
        let (mut drafts, mut plan) = (vec![Vec::new(); inputs.len()], Plan::default());
        let mut active = self.catch_up(inputs, &mut plan);
        while !plan.tokens.is_empty() {
            self.model.submit(&std::mem::take(&mut plan))?;
            let samplers: Vec<_> = active.iter().map(|&index| (inputs[index].sampler, drafts[index].len())).collect();
            for (index, token) in std::mem::take(&mut active).into_iter().zip(sample_drafts(
                self.model.as_mut(),
                self.vocab_size,
                &samplers,
            )?) {
                let sequence = self.sequences.entry(inputs[index].sequence_id).or_default();
                drafts[index].push(token);
                if drafts[index].len() < inputs[index].max_drafts
                    && sequence.add_span(&[token], true, 1, &mut self.cache, &mut plan)
                {
                    active.push(index);
                }
            }
        }
        Ok(drafts)
    }

    fn cost(&self) -> f64 {
        self.cost
    }

    fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        Some(&mut self.model)
    }

    fn reset(&mut self, capacity: Capacity) {
        let states = if self.model.state_bytes() > 0 { capacity.states } else { 0 };
        self.cache = KvCacheManager::new(self.model.windows(), capacity.pages, states, 0);
        self.step_tokens = capacity.tokens;
        self.sequences.clear();
    }
}
