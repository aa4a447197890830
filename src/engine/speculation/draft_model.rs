//! Drafts with a smaller model that has the same tokens.
//!
//! It has a cache of its own, and reads a sequence only when drafts are wanted for it, so it costs nothing while it
//! rests.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{DraftInput, Drafter, guess};
use crate::backend::{Capacity, PAGE_TOKENS, PageId, Plan, Recurrence, StateId};
use crate::model::ModelRunner;

/// What the model has read of one sequence.
#[derive(Default)]
struct DraftSequence {
    /// How many of the sequence's own tokens.
    num_computed_tokens: usize,
    /// The drafts after those.
    drafts: Vec<u32>,
    pages: Vec<PageId>,
    /// For a recurrent model, the state after the known tokens and after each draft.
    states: Vec<StateId>,
}

/// The pages and states that no reading holds.
#[derive(Default)]
struct Free {
    pages: Vec<PageId>,
    /// `None` for a model without states.
    states: Option<Vec<StateId>>,
}

impl DraftSequence {
    /// Keeps the drafts that came true, short of the last token, whose row is needed.
    fn commit(&mut self, tokens: &[u32], free: &mut Free) {
        let later = tokens.get(self.num_computed_tokens..tokens.len() - 1).unwrap_or_default();
        let accepted = self.drafts.drain(..).zip(later).take_while(|(guess, token)| guess == *token).count();
        self.num_computed_tokens += accepted;
        if let Some(free) = free.states.as_mut().filter(|_| !self.states.is_empty()) {
            self.states.swap(0, accepted);
            free.extend(self.states.drain(1..));
        }
    }

    /// Adds a span of `tokens` to the plan, if there is room. It keeps the state before them only if they are drafts.
    fn add_span(&mut self, tokens: &[u32], is_draft: bool, wanted: usize, free: &mut Free, plan: &mut Plan) -> bool {
        let (position, from) = (self.num_computed_tokens + self.drafts.len(), self.states.last().copied());
        let missing = (position + tokens.len()).div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len());
        let new_state = free.states.as_mut().filter(|_| is_draft || from.is_none());
        if free.pages.len() < missing || new_state.as_ref().is_some_and(|states| states.is_empty()) {
            return false;
        }
        self.states.extend(new_state.and_then(Vec::pop));
        self.pages.extend(free.pages.drain(free.pages.len() - missing..));
        let saves = self.states.last().map(|&id| (tokens.len(), id)).into_iter().collect();
        plan.push_span(tokens, position, &self.pages, wanted).recurrence = Recurrence { from, saves };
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
    vocabulary: usize,
    cost: f64,
    step_tokens: usize,
    sequences: FxHashMap<u64, DraftSequence>,
    free: Free,
}

impl DraftModel {
    pub fn new(model: Box<dyn ModelRunner>, vocabulary: usize, cost: f64) -> Self {
        Self { model, vocabulary, cost, step_tokens: 0, sequences: FxHashMap::default(), free: Free::default() }
    }

    /// Plans to read what the sequences have gained, as far as one step goes. Returns those that it reads to their end.
    fn catch_up(&mut self, inputs: &[DraftInput], plan: &mut Plan) -> Vec<usize> {
        let mut active = Vec::new();
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| input.count > 0) {
            let (sequence, tokens) = (self.sequences.entry(input.sequence_id).or_default(), input.sampler.tokens());
            sequence.commit(tokens, &mut self.free);
            // The target may pad its vocabulary further.
            let uncomputed =
                tokens[sequence.num_computed_tokens..].iter().map(|&id| id.min(self.vocabulary as u32 - 1));
            let chunk: Vec<_> = uncomputed.take(self.step_tokens - plan.tokens.len()).collect();
            let is_last = sequence.num_computed_tokens + chunk.len() == tokens.len();
            if !chunk.is_empty()
                && sequence.add_span(&chunk, false, usize::from(is_last), &mut self.free, plan)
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
            self.free.pages.extend(sequence.pages);
            self.free.states.iter_mut().for_each(|states| states.extend(&sequence.states));
        }
    }

    fn draft(&mut self, _: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>> {
        let (mut drafts, mut plan) = (vec![Vec::new(); inputs.len()], Plan::default());
        let mut active = self.catch_up(inputs, &mut plan);
        while !plan.tokens.is_empty() {
            self.model.submit(&std::mem::take(&mut plan))?;
            let samplers: Vec<_> = active.iter().map(|&index| (inputs[index].sampler, drafts[index].len())).collect();
            for (index, token) in std::mem::take(&mut active).into_iter().zip(guess(self.model.as_mut(), &samplers)?) {
                let sequence = self.sequences.entry(inputs[index].sequence_id).or_default();
                drafts[index].push(token);
                if drafts[index].len() < inputs[index].count
                    && sequence.add_span(&[token], true, 1, &mut self.free, &mut plan)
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
        let all = |count: usize| (0..count as u32).rev().collect();
        self.free =
            Free { pages: all(capacity.pages), states: (self.model.state_bytes() > 0).then(|| all(capacity.states)) };
        self.step_tokens = capacity.tokens;
        self.sequences.clear();
    }
}
