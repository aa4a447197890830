//! Decides what each step computes. It holds no tensors, and knows nothing of sampling.
//!
//! Sequences stand in one queue, in order of precedence. An earlier one may take the pages and the state of a later
//! one, which then computes its tokens again. So the first always advances, and every sequence becomes the first in the
//! end.

mod fair_queue;
mod preemption;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::kv_cache_manager::KvCacheManager;
use super::sequence::{Sequence, Wait};
use crate::backend::{Capacity, PAGE_TOKENS, PageCopy, Plan};

/// A sequence's share of a plan.
pub struct ScheduledSequence {
    /// Its place in the queue, until the queue next changes.
    pub index: usize,
    /// Drafts included.
    pub positions: Range<usize>,
    /// The positions whose logits the plan asks for.
    pub wanted: Range<usize>,
    pub is_decoding: bool,
}

pub struct Scheduler<T> {
    capacity: Capacity,
    /// How many positions a drafter writes beyond a span.
    lookahead: usize,
    cache: KvCacheManager,
    queue: Vec<Sequence<T>>,
    arrivals: u64,
    pub preemptions: usize,
}

impl<T> Scheduler<T> {
    pub fn new(capacity: Capacity, lookahead: usize) -> Self {
        let cache = KvCacheManager::new(capacity.pages, capacity.states);
        Self { capacity, lookahead, cache, queue: Vec::new(), arrivals: 0, preemptions: 0 }
    }

    pub fn sequences(&mut self) -> &mut [Sequence<T>] {
        &mut self.queue
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn used_pages(&self) -> usize {
        self.capacity.pages - self.cache.pages.num_available()
    }

    /// The sequences that hold pages.
    pub fn running(&self) -> usize {
        self.queue.iter().filter(|sequence| !sequence.pages.is_empty()).count()
    }

    /// Drops the other sequences and frees their pages.
    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for mut sequence in self.queue.extract_if(.., |sequence| !keep(&sequence.state)) {
            self.cache.release(&mut sequence);
        }
    }

    /// Decoding sequences get their token first. Half of the other tokens go to the shortest prompts and half to those
    /// at the front, and drafts get what is left. `prompt_limit` bounds the prompts' tokens by the number of decoding
    /// sequences.
    pub fn plan(&mut self, prompt_limit: impl FnOnce(usize) -> usize) -> (Plan, Vec<ScheduledSequence>) {
        let mut plan = Plan::default();
        let unparked = (0..self.queue.len()).filter(|&index| self.queue[index].entry.wait != Some(Wait::Caller));
        let placed = unparked.take(self.capacity.sequences.min(self.capacity.tokens));
        let eligible: Vec<_> = placed.filter(|&index| self.queue[index].entry.wait.is_none()).collect();
        let num_decoding = eligible.iter().filter(|&&at| self.queue[at].is_decoding()).count();
        let spare = self.capacity.tokens - num_decoding;
        let mut lengths = self.schedule_tokens(&eligible, spare.min(prompt_limit(num_decoding)), &mut plan.copies);
        if lengths.is_empty() {
            // The streams lack pages, so there is nobody to stall.
            lengths = self.schedule_tokens(&eligible, spare, &mut plan.copies);
        }
        let mut budget = self.capacity.tokens - lengths.iter().map(|(_, length)| length).sum::<usize>();
        let scheduled = |(index, length): (usize, usize)| {
            let sequence = &mut self.queue[index];
            let is_decoding = sequence.is_decoding();
            sequence.drafts.truncate(budget);
            let end = sequence.tokens.len() + sequence.drafts.len() + self.lookahead;
            self.cache.allocate_drafts(sequence, end.min(self.capacity.context));
            budget -= sequence.drafts.len();
            let tokens = [&sequence.tokens[sequence.num_computed_tokens..][..length], &sequence.drafts].concat();
            let positions = sequence.num_computed_tokens..sequence.num_computed_tokens + tokens.len();
            let wanted = sequence.logits_start.min(positions.end)..positions.end;
            let span = plan.push_span(&tokens, positions.start, &sequence.pages, wanted.len());
            span.recurrence = self.cache.plan_recurrence(sequence, &positions);
            ScheduledSequence { index, positions, wanted, is_decoding }
        };
        let batch = lengths.into_iter().map(scheduled).collect();
        (plan, batch)
    }

    /// Reserves pages for the sequences that will run, and returns their places and how many tokens each computes.
    fn schedule_tokens(
        &mut self,
        eligible: &[usize],
        prompt_tokens: usize,
        copies: &mut Vec<PageCopy>,
    ) -> Vec<(usize, usize)> {
        let reserved = self.reserve_for_shortest(eligible, prompt_tokens / 2);
        let mut budget = prompt_tokens - reserved.values().sum::<usize>();
        let (mut lengths, mut forks, mut is_cache_full) = (Vec::new(), 0, false);
        for &index in eligible {
            let (sequence, own) = (&self.queue[index], reserved.get(&index).copied().unwrap_or(0));
            let (is_decoding, own_forks) = (sequence.is_decoding(), sequence.entry.forks);
            budget += own;
            // Behind a sequence that lacks pages, only a new prompt that needs a single step gets one.
            let is_blocked =
                is_cache_full && (sequence.num_cached_tokens.is_some() || own < sequence.num_uncomputed_tokens());
            // All choices of a prompt are sampled in one step.
            let has_too_many_choices = own_forks > 0 && forks >= self.capacity.sequences;
            if is_blocked || has_too_many_choices || (!is_decoding && (budget == 0 || self.awaits_leader(index))) {
                continue;
            }
            if !self.allocate_or_preempt(index, copies) {
                is_cache_full = true;
                continue;
            }
            let (weight, uncomputed) =
                (self.queue[index].budget_per_token(), self.queue[index].num_uncomputed_tokens());
            let length = if is_decoding { 1 } else { budget.div_ceil(weight).min(uncomputed) };
            budget = if is_decoding { budget } else { budget.saturating_sub(length * weight) };
            forks += if length == uncomputed { own_forks } else { 0 };
            lengths.push((index, length));
        }
        lengths
    }

    /// Shares out tokens by the shortest remaining prompt, so that a long prompt does not hold up a short one. Only the
    /// prompts of the next turn compete, or a batch of short ones could take all.
    fn reserve_for_shortest(&mut self, eligible: &[usize], mut tokens: usize) -> FxHashMap<usize, usize> {
        let mut prompts: Vec<_> = eligible.iter().copied().filter(|&at| !self.queue[at].is_decoding()).collect();
        let place = |at: usize| (self.queue[at].entry.priority, self.queue[at].entry.turn);
        let (priority, turn) = prompts.first().map_or((0, 0), |&first| place(first));
        prompts.retain(|&at| place(at) <= (priority, turn + 1));
        prompts.sort_by_key(|&at| self.queue[at].num_uncomputed_tokens());
        let mut reserved = FxHashMap::default();
        for index in prompts {
            if tokens > 0 && !self.awaits_leader(index) {
                let needed = self.queue[index].num_uncomputed_tokens() * self.queue[index].budget_per_token();
                tokens -= *reserved.entry(index).or_insert(tokens.min(needed));
            }
        }
        reserved
    }

    /// Whether a sequence should not start yet, because one ahead is computing their common prefix.
    fn awaits_leader(&mut self, index: usize) -> bool {
        let (ahead, [sequence, ..]) = self.queue.split_at_mut(index) else { return false };
        sequence.entry.leader = sequence.entry.leader.filter(|&(id, shared)| {
            let leader = ahead.iter().rfind(|leader| leader.entry.id == id);
            leader.is_some_and(|leader| leader.num_computed_tokens < shared && leader.entry.wait != Some(Wait::Sampler))
                && self.cache.find_cached_prefix(sequence).pages.len() * PAGE_TOKENS < shared
        });
        sequence.entry.leader.is_some()
    }

    /// Records that a share was computed, and that its positions before `end` stand.
    pub fn commit(&mut self, scheduled: &ScheduledSequence, end: usize) {
        self.cache.commit(&mut self.queue[scheduled.index], end);
    }
}
