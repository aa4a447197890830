//! Decides what each step computes. It holds no tensors, and knows nothing of sampling.
//!
//! Sequences stand in one queue, in order of precedence. An earlier one may take the pages and the state of a later
//! one, which then computes its tokens again. So the first always advances, and every sequence becomes the first in the
//! end.

use std::ops::Range;

use super::sequence::Sequence;
use super::slots::Cache;
use crate::backend::{Capacity, PAGE_TOKENS, PageCopy, Plan};

/// After so many arrivals have gone ahead of a sequence by priority, no more do.
const MAX_OVERTAKES: usize = 256;
/// An arrival looks for its prefix in so many of the prompts ahead of it.
const LEADER_CANDIDATES: usize = 16;

/// A sequence's share of a plan.
pub struct Share {
    /// Its place in the queue, until the queue next changes.
    pub index: usize,
    /// Drafts included.
    pub positions: Range<usize>,
    /// The positions whose logits the plan asks for.
    pub wanted: Range<usize>,
    pub is_decoding: bool,
}

pub struct Scheduler<T> {
    limits: Capacity,
    /// How many positions a drafter writes beyond a span.
    lookahead: usize,
    cache: Cache,
    queue: Vec<Sequence<T>>,
    arrivals: u64,
    preemptions: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Capacity, lookahead: usize) -> Self {
        Self { limits, lookahead, cache: Cache::new(limits), queue: Vec::new(), arrivals: 0, preemptions: 0 }
    }

    pub fn sequences(&mut self) -> &mut [Sequence<T>] {
        &mut self.queue
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn preemptions(&self) -> usize {
        self.preemptions
    }

    pub fn queue_length(&self) -> usize {
        self.queue.len()
    }

    pub fn held_pages(&self) -> usize {
        self.limits.pages - self.cache.pages.available()
    }

    /// The sequences that hold pages.
    pub fn running(&self) -> usize {
        self.queue.iter().filter(|sequence| !sequence.pages.is_empty()).count()
    }

    /// A lower priority goes first. The sequence must fit the cache on its own, up to its last token.
    pub fn add(&mut self, mut sequence: Sequence<T>) {
        self.arrivals += 1;
        sequence.rank.serial = self.arrivals;
        let place = self.place_for(sequence.rank.priority);
        let prompts = self.queue[..place].iter_mut().rev().filter(|ahead| !ahead.is_decoding());
        let sharing = prompts.take(LEADER_CANDIDATES).map(|ahead| (sequence.shared_with(ahead), ahead));
        // Of equals this takes the last, which is the furthest ahead.
        let best = sharing.filter(|(shared, ahead)| *shared > ahead.computed).max_by_key(|(shared, _)| *shared);
        if let Some((shared, leader)) = best {
            leader.mark_shared(shared);
            sequence.rank.leader = Some((leader.rank.serial, shared));
        }
        self.queue.insert(place, sequence);
    }

    fn place_for(&mut self, priority: i64) -> usize {
        let yields = |ahead: &&mut Sequence<T>| ahead.rank.priority > priority && ahead.rank.overtakes < MAX_OVERTAKES;
        self.queue.len() - self.queue.iter_mut().rev().take_while(yields).map(|ahead| ahead.rank.overtakes += 1).count()
    }

    /// Puts a sequence behind the one at `index`, with that one's computed tokens and pages and then `token`.
    pub fn fork(&mut self, index: usize, token: u32, state: T) {
        let mut child = self.queue[index].fork(&mut self.cache, token, state);
        self.arrivals += 1;
        child.rank.serial = self.arrivals;
        self.queue.insert(index + 1, child);
    }

    /// Keeps a sequence out of plans until its `is_parked` is cleared. It moves behind its equals, for which it may
    /// wait.
    pub fn park(&mut self, index: usize) {
        let mut sequence = self.queue.remove(index);
        sequence.rank.is_parked = true;
        let place = self.place_for(sequence.rank.priority);
        self.queue.insert(place, sequence);
    }

    /// Drops the other sequences and frees their pages.
    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for mut sequence in self.queue.extract_if(.., |sequence| !keep(&sequence.state)) {
            sequence.release(&mut self.cache);
        }
    }

    /// Takes every sequence's pages away. They stay findable.
    pub fn retract(&mut self) {
        self.queue.iter_mut().for_each(|sequence| sequence.release(&mut self.cache));
    }

    /// Forgets all that the cache holds. Every sequence computes its tokens again.
    pub fn forget_cache(&mut self) {
        self.retract();
        self.cache = Cache::new(self.limits);
    }

    /// Decoding sequences get their token first, then the others get theirs in order, and drafts get what is left.
    /// Beside decoding sequences, the others get at most `beside_streams` tokens.
    pub fn plan(&mut self, beside_streams: usize) -> (Plan, Vec<Share>) {
        let (mut plan, mut lengths) = (Plan::default(), Vec::new());
        let unparked = (0..self.queue.len()).filter(|&index| !self.queue[index].rank.is_parked);
        let eligible: Vec<_> = unparked.take(self.limits.sequences.min(self.limits.tokens)).collect();
        let streams = eligible.iter().filter(|&&at| self.queue[at].is_decoding()).count();
        let mut budget = self.limits.tokens - streams;
        let withheld = if streams > 0 { budget.saturating_sub(beside_streams) } else { 0 };
        budget -= withheld;
        for index in eligible {
            let is_decoding = self.queue[index].is_decoding();
            if !is_decoding && (budget == 0 || self.awaits_leader(index)) {
                continue;
            }
            if !self.make_room(index, &mut plan.copies) {
                break;
            }
            let sequence = &self.queue[index];
            let length = if is_decoding { 1 } else { budget.min(sequence.tokens.len() - sequence.computed) };
            budget -= if is_decoding { 0 } else { length };
            lengths.push((index, length));
        }
        budget += withheld;
        let share = |(index, length): (usize, usize)| {
            let sequence = &mut self.queue[index];
            let is_decoding = sequence.is_decoding();
            sequence.reserve_drafts(&mut self.cache, budget, self.lookahead, self.limits.context);
            budget -= sequence.drafts.len();
            let tokens = [&sequence.tokens[sequence.computed..][..length], &sequence.drafts].concat();
            let positions = sequence.computed..sequence.computed + tokens.len();
            let wanted = sequence.first_wanted.min(positions.end)..positions.end;
            let span = plan.push_span(&tokens, positions.start, &sequence.pages, wanted.len());
            span.recurrence = sequence.plan_recurrence(&mut self.cache, &positions);
            Share { index, positions, wanted, is_decoding }
        };
        let shares = lengths.into_iter().map(share).collect();
        (plan, shares)
    }

    /// Whether a sequence should not start yet, because one ahead is computing their common prefix.
    fn awaits_leader(&mut self, index: usize) -> bool {
        let (ahead, [sequence, ..]) = self.queue.split_at_mut(index) else { return false };
        sequence.rank.leader = sequence.rank.leader.filter(|&(serial, shared)| {
            ahead.iter().rev().any(|leader| leader.rank.serial == serial && leader.computed < shared)
                && sequence.hits(&self.cache).0.len() * PAGE_TOKENS < shared
        });
        sequence.rank.leader.is_some()
    }

    /// Reserves a sequence's pages and state, at the cost of the last sequences that have any.
    fn make_room(&mut self, index: usize, copies: &mut Vec<PageCopy>) -> bool {
        let (sequence, later) = self.queue[index..].split_first_mut().expect("the index is in the queue");
        let mut victims = later.iter_mut().rev().filter(|victim| !victim.pages.is_empty());
        while !sequence.reserve(&mut self.cache, copies) {
            let Some(victim) = victims.next() else { return false };
            victim.release(&mut self.cache);
            self.preemptions += 1;
        }
        true
    }

    /// Records that a share was computed, and that its positions before `end` stand.
    pub fn commit(&mut self, share: &Share, end: usize) {
        self.queue[share.index].commit(&mut self.cache, end);
    }
}

#[cfg(test)]
#[path = "scheduler_tests.rs"]
mod tests;
