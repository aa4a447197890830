//! Decides what each step computes: continuous batching with chunked prefill. It holds no tensors, and knows nothing of
//! sampling.
//!
//! Running and waiting sequences are in one queue. Those at the front get tokens and pages first, and every sequence
//! reaches the front in the end.

mod connector;
mod fair_queue;
mod preemption;
#[cfg(test)]
mod tests;
mod transfers;

use std::ops::Range;

use connector::Lease;
pub use connector::SchedulerConnector;
use rustc_hash::{FxHashMap, FxHashSet};

use super::kv_cache_manager::KvCacheManager;
use super::sequence::{Sequence, Wait, page_start};
use crate::backend::{Capacity, ExpertId, PAGE_TOKENS, PageCopy, Plan, Window};

/// One sequence's part of a plan.
pub struct ScheduledSequence {
    /// The sequence's index in the queue, which is valid until the queue changes.
    pub index: usize,
    /// The positions that the step computes, drafts included.
    pub positions: Range<usize>,
    /// The rows of those positions in the plan.
    pub rows: Range<usize>,
    /// The positions whose logits the plan asks for.
    pub logits_positions: Range<usize>,
    pub is_decoding: bool,
}

pub struct Scheduler<T> {
    capacity: Capacity,
    /// How many positions beyond its drafts a sequence needs pages for, because the drafter writes there.
    lookahead: usize,
    /// The most adapters in a step.
    pub max_adapters: usize,
    cache: KvCacheManager,
    queue: Vec<Sequence<T>>,
    arrivals: u64,
    pub preemptions: usize,
    /// `None` unless blocks move to the disk or between servers.
    pub connector: Option<SchedulerConnector>,
    leases: Vec<Lease>,
}

impl<T> Scheduler<T> {
    pub fn new(capacity: Capacity, windows: &[Window], lookahead: usize, routes_per_token: usize) -> Self {
        let cache = KvCacheManager::new(windows, capacity.pages, capacity.states, routes_per_token);
        Self {
            capacity,
            lookahead,
            max_adapters: 0,
            cache,
            queue: Vec::new(),
            arrivals: 0,
            preemptions: 0,
            connector: None,
            leases: Vec::new(),
        }
    }

    pub fn sequences(&mut self) -> &mut [Sequence<T>] {
        &mut self.queue
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// The fraction of all pages that sequences hold.
    pub fn cache_usage(&self) -> f64 {
        let pages = &self.cache.pages;
        (pages.capacity - pages.num_available()) as f64 / pages.capacity as f64
    }

    /// The number of sequences that hold pages.
    pub fn running(&self) -> usize {
        self.queue.iter().filter(|sequence| sequence.is_running()).count()
    }

    /// Removes the sequences for which `keep` is false, and releases their pages.
    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for mut sequence in self.queue.extract_if(.., |sequence| !keep(&sequence.state)) {
            self.connector.iter().for_each(|connector| connector.finish(&self.cache, &mut sequence));
            self.cache.release(&mut sequence);
        }
    }

    /// Each decoding sequence gets its token first. Half of the remaining token budget goes to the shortest prompts and
    /// half to the prompts at the front, and drafts get what is left. `prefill_budget` gets the number of decoding
    /// sequences, and returns the maximum of prefill tokens.
    pub fn schedule(&mut self, prefill_budget: impl FnOnce(usize) -> usize) -> (Plan, Vec<ScheduledSequence>) {
        let mut plan = Plan::default();
        let unparked = (0..self.queue.len()).filter(|&index| self.queue[index].entry.wait != Some(Wait::Caller));
        // LoRA slots go to adapters in queue order, so none starves. Once a sequence lacks a slot, no later sequence
        // with an adapter starts, because it would stall in mid-stream when that one takes the slot.
        let (mut adapters, mut is_any_waiting) = (FxHashSet::default(), false);
        let has_slot = |&index: &usize| {
            let sequence = &self.queue[index];
            let Some(digest) = sequence.adapter.as_ref().map(|adapter| adapter.digest) else { return true };
            let fits = adapters.contains(&digest) || (adapters.len() < self.max_adapters && adapters.insert(digest));
            is_any_waiting |= !fits;
            fits && (sequence.is_running() || !is_any_waiting)
        };
        let placed = unparked.filter(has_slot).take(self.capacity.sequences.min(self.capacity.tokens));
        let eligible: Vec<_> = placed.filter(|&index| self.queue[index].entry.wait.is_none()).collect();
        let num_decoding = eligible.iter().filter(|&&at| self.queue[at].is_decoding()).count();
        let spare = self.capacity.tokens - num_decoding;
        let mut lengths = self.schedule_tokens(&eligible, spare.min(prefill_budget(num_decoding)), &mut plan.copies);
        if lengths.is_empty() {
            // No decoding sequence could get a page, so a long prefill stalls none of them.
            lengths = self.schedule_tokens(&eligible, spare, &mut plan.copies);
        }
        let mut budget = self.capacity.tokens - lengths.iter().map(|(_, length)| length).sum::<usize>();
        let scheduled = |(index, length): (usize, usize)| {
            let sequence = &mut self.queue[index];
            let is_decoding = sequence.is_decoding();
            sequence.drafts.truncate(budget);
            let end = sequence.num_computed_tokens + length + sequence.drafts.len() + self.lookahead;
            self.cache.allocate_drafts(sequence, end.min(self.capacity.context));
            budget -= sequence.drafts.len();
            let tokens = [&sequence.tokens[sequence.num_computed_tokens..][..length], &sequence.drafts].concat();
            let positions = sequence.num_computed_tokens..sequence.num_computed_tokens + tokens.len();
            let logits_positions = sequence.logits_start.min(positions.end)..positions.end;
            let span = plan.push_span(&tokens, positions.start, &sequence.page_tables, logits_positions.len());
            span.adapter.clone_from(&sequence.adapter);
            span.recurrence = self.cache.plan_recurrence(sequence, &positions);
            ScheduledSequence { index, positions, rows: span.rows.clone(), logits_positions, is_decoding }
        };
        let batch = lengths.into_iter().map(scheduled).collect();
        (plan, batch)
    }

    /// Allocates pages for the sequences that will run. Returns the queue index and the number of tokens of each.
    fn schedule_tokens(
        &mut self,
        eligible: &[usize],
        token_budget: usize,
        copies: &mut Vec<PageCopy>,
    ) -> Vec<(usize, usize)> {
        let reserved = self.reserve_for_shortest(eligible, token_budget / 2);
        let mut budget = token_budget - reserved.values().sum::<usize>();
        let (mut lengths, mut forks, mut is_cache_full) = (Vec::new(), 0, false);
        for &index in eligible {
            let (sequence, reserved_tokens) = (&self.queue[index], reserved.get(&index).copied().unwrap_or(0));
            let (is_decoding, own_forks) = (sequence.is_decoding(), sequence.entry.forks);
            budget += reserved_tokens;
            // Once a sequence has failed to get pages, a later one runs only if it is a new prompt that its reserved
            // tokens cover, and that takes no part in a transfer.
            let is_quick = sequence.num_cached_tokens.is_none()
                && reserved_tokens >= sequence.num_uncomputed_tokens()
                && (sequence.transfer.lease.is_none() && sequence.transfer.remote.is_none());
            // The sequence may have started a load in the previous pass over this plan.
            let is_blocked = (is_cache_full && !is_quick) || sequence.entry.wait.is_some();
            // A prompt's choices are all sampled in one step, so once this step has `--max-num-seqs` forks, it takes no
            // more prompts with `n` > 1.
            let has_too_many_choices = own_forks > 0 && forks >= self.capacity.sequences;
            let (is_starting, num_cached_tokens) = (!sequence.is_running(), sequence.num_cached_tokens);
            if is_blocked || has_too_many_choices || (!is_decoding && (budget == 0 || self.awaits_leader(index))) {
                continue;
            }
            let cost = self.queue[index].budget_per_token();
            let max_length = if is_decoding { 1 } else { budget.div_ceil(cost) };
            let Some(length) = self.allocate_or_preempt(index, max_length, copies) else {
                is_cache_full = true;
                continue;
            };
            self.cache.release_slots(std::mem::take(&mut self.queue[index].transfer.slots));
            if is_starting && !is_cache_full && self.start_load(index) {
                self.queue[index].num_cached_tokens = num_cached_tokens;
                continue;
            }
            let uncomputed = self.queue[index].num_uncomputed_tokens();
            let Sequence { tokens, drafts, .. } = &mut self.queue[index];
            if !is_decoding {
                // The only drafts here are those of a label or a prediction, which count against the prefill budget.
                drafts.truncate(max_length - length);
                // A span that ends with a page saves its recurrent state, to which a wrong prediction goes back.
                if self.cache.is_recurrent() && drafts.len() >= PAGE_TOKENS {
                    drafts.truncate(page_start(tokens.len() + drafts.len()) - tokens.len());
                }
                budget = budget.saturating_sub((length + drafts.len()) * cost);
            }
            forks += if length == uncomputed { own_forks } else { 0 };
            lengths.push((index, length));
        }
        lengths
    }

    /// Reserves tokens for the prompts with the least left to compute, so that a long prompt does not delay a short
    /// one. Only prompts within one turn of the first prompt qualify, or else one client's batch of short prompts could
    /// take all tokens.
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

    /// Whether a sequence should not start yet, because its leader is still computing their common prefix.
    fn awaits_leader(&mut self, index: usize) -> bool {
        let (ahead, [sequence, ..]) = self.queue.split_at_mut(index) else { return false };
        sequence.entry.leader = sequence.entry.leader.filter(|&(id, shared)| {
            let leader = ahead.iter().rfind(|leader| leader.entry.id == id);
            leader.is_some_and(|leader| leader.num_computed_tokens < shared && leader.entry.wait != Some(Wait::Sampler))
                && self.cache.find_cached_prefix(sequence).tokens < shared
        });
        sequence.entry.leader.is_some()
    }

    /// Records that a scheduled sequence is computed up to `end`, which excludes its rejected drafts. `routes` are
    /// those of the whole step, if the model records them.
    pub fn commit(&mut self, scheduled: &ScheduledSequence, end: usize, routes: &[ExpertId]) {
        let (rows, row_len) = (&scheduled.rows, self.cache.routes.row_len);
        let sequence = &mut self.queue[scheduled.index];
        self.cache.commit(sequence, end, &routes[rows.start * row_len..rows.end * row_len]);
        if self.cache.is_recurrent() && sequence.recurrent.current.is_none() {
            // A prediction was wrong, and no state was saved there. The sequence starts again from the prefix cache.
            self.cache.release(sequence);
        } else if (scheduled.positions.start + 1..=end).contains(&sequence.recurrent.prompt_length) {
            self.finish_prompt(scheduled.index);
        }
    }
}
