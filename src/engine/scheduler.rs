//! Decides what each step computes. It holds no tensors, and knows nothing of sampling.
//!
//! Sequences stand in one queue, in order of precedence. An earlier one may take the pages of a later one, which then
//! computes its tokens again. So the first always advances, and every sequence becomes the first in the end.

use std::ops::Range;
use std::sync::Arc;

use super::pages::{Pages, Prefix};
use crate::backend::{Capacity, PAGE_TOKENS, PageCopy, PageId, Plan};

/// After so many arrivals have gone ahead of a sequence by priority, no more do.
const MAX_OVERTAKES: usize = 256;

pub struct Sequence<T> {
    tokens: Vec<u32>,
    /// How many of the tokens are in the cache.
    computed: usize,
    /// The first position whose logits are still needed.
    first_wanted: usize,
    /// None while it waits; otherwise enough for all its tokens as of the last plan.
    pages: Vec<PageId>,
    salt: Option<Arc<str>>,
    priority: i64,
    overtakes: usize,
    /// How many tokens the cache supplied when it first ran.
    pub cached_tokens: Option<usize>,
    pub state: T,
}

impl<T> Sequence<T> {
    pub fn new(tokens: Vec<u32>, first_wanted: usize, salt: Option<Arc<str>>, priority: i64, state: T) -> Self {
        assert!(first_wanted < tokens.len());
        Self {
            tokens,
            computed: 0,
            first_wanted,
            pages: Vec::new(),
            salt,
            priority,
            overtakes: 0,
            cached_tokens: None,
            state,
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
    }

    fn is_decoding(&self) -> bool {
        !self.pages.is_empty() && self.tokens.len() - self.computed == 1
    }

    fn prefix(&self, pages: &Pages, page: usize) -> Prefix {
        page.checked_sub(1).map_or_else(|| Prefix::Start(self.salt.clone()), |last| pages.after(self.pages[last]))
    }

    /// Later pages go first, so that they are evicted before the pages through which they are found.
    fn release(&mut self, pages: &mut Pages) {
        self.pages.drain(..).rev().for_each(|page| pages.release(page));
        self.computed = 0;
    }

    /// The cached pages that it could start with.
    fn hits(&self, pages: &Pages) -> Vec<PageId> {
        let mut prefix = self.prefix(pages, 0);
        let find = |tokens| pages.find(prefix.clone(), tokens).inspect(|&page| prefix = pages.after(page));
        self.tokens[..self.first_wanted].as_chunks().0.iter().map_while(find).collect()
    }

    /// Gets pages for all its tokens, and its own copy of a shared page that it must write. On `false` nothing has
    /// changed.
    fn reserve(&mut self, pages: &mut Pages, copies: &mut Vec<PageCopy>) -> bool {
        let hits = if self.pages.is_empty() { self.hits(pages) } else { Vec::new() };
        let shared = Some(self.computed / PAGE_TOKENS)
            .filter(|&at| self.pages.get(at).is_some_and(|&page| pages.holders(page) > 1));
        let missing = self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len() - hits.len();
        let idle_hits = hits.iter().filter(|&&page| pages.holders(page) == 0).count();
        if pages.available() < idle_hits + missing + usize::from(shared.is_some()) {
            return false;
        }
        hits.iter().for_each(|&page| pages.hold(page));
        self.computed += hits.len() * PAGE_TOKENS;
        self.cached_tokens.get_or_insert(self.computed);
        self.pages.extend(hits);
        self.pages.extend((0..missing).map(|_| pages.allocate().expect("the pages were counted")));
        if let Some(at) = shared {
            let copy = PageCopy { from: self.pages[at], to: pages.allocate().expect("the pages were counted") };
            pages.release(copy.from);
            self.pages[at] = copy.to;
            copies.push(copy);
        }
        true
    }
}

/// A sequence's share of a plan.
pub struct Share {
    /// Its place in the queue, until the queue next changes.
    pub index: usize,
    pub positions: Range<usize>,
    /// The positions whose logits the plan asks for.
    pub wanted: Range<usize>,
}

pub struct Scheduler<T> {
    limits: Capacity,
    pages: Pages,
    queue: Vec<Sequence<T>>,
    preemptions: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Capacity) -> Self {
        Self { limits, pages: Pages::new(limits.pages), queue: Vec::new(), preemptions: 0 }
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

    /// A lower priority goes first. The sequence must fit the cache on its own, up to its last token.
    pub fn add(&mut self, sequence: Sequence<T>) {
        let yields = |ahead: &&mut Sequence<T>| ahead.priority > sequence.priority && ahead.overtakes < MAX_OVERTAKES;
        let passed = self.queue.iter_mut().rev().take_while(yields).map(|ahead| ahead.overtakes += 1).count();
        self.queue.insert(self.queue.len() - passed, sequence);
    }

    /// Puts a sequence behind the one at `index`, with that one's computed tokens and pages and then `token`.
    pub fn fork(&mut self, index: usize, token: u32, state: T) {
        let parent = &self.queue[index];
        parent.pages.iter().for_each(|&page| self.pages.hold(page));
        let tokens = [&parent.tokens[..parent.computed], &[token]].concat();
        let child = Sequence { tokens, pages: parent.pages.clone(), salt: parent.salt.clone(), state, ..*parent };
        self.queue.insert(index + 1, child);
    }

    /// Drops the other sequences and frees their pages.
    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for mut sequence in self.queue.extract_if(.., |sequence| !keep(&sequence.state)) {
            sequence.release(&mut self.pages);
        }
    }

    /// Forgets all that the cache holds. Every sequence computes its tokens again.
    pub fn forget_cache(&mut self) {
        self.queue.iter_mut().for_each(|sequence| sequence.release(&mut self.pages));
        self.pages = Pages::new(self.pages.capacity());
    }

    /// Decoding sequences get their token first, and the rest of the budget goes to the others in order.
    pub fn plan(&mut self) -> (Plan, Vec<Share>) {
        let (mut plan, mut shares) = (Plan::default(), Vec::new());
        let eligible = self.queue.len().min(self.limits.sequences).min(self.limits.tokens);
        let mut budget =
            self.limits.tokens - self.queue[..eligible].iter().filter(|sequence| sequence.is_decoding()).count();
        for index in 0..eligible {
            let is_decoding = self.queue[index].is_decoding();
            if !is_decoding && budget == 0 {
                continue;
            }
            if !self.make_room(index, &mut plan.copies) {
                break;
            }
            let sequence = &self.queue[index];
            let length = if is_decoding { 1 } else { budget.min(sequence.tokens.len() - sequence.computed) };
            budget -= if is_decoding { 0 } else { length };
            let positions = sequence.computed..sequence.computed + length;
            let wanted = sequence.first_wanted.min(positions.end)..positions.end;
            plan.push_span(&sequence.tokens[positions.clone()], positions.start, &sequence.pages, wanted.len());
            shares.push(Share { index, positions, wanted });
        }
        (plan, shares)
    }

    /// Reserves a sequence's pages, at the cost of the last sequences that have any.
    fn make_room(&mut self, index: usize, copies: &mut Vec<PageCopy>) -> bool {
        let (sequence, later) = self.queue[index..].split_first_mut().expect("the index is in the queue");
        let mut victims = later.iter_mut().rev().filter(|victim| !victim.pages.is_empty());
        while !sequence.reserve(&mut self.pages, copies) {
            let Some(victim) = victims.next() else { return false };
            victim.release(&mut self.pages);
            self.preemptions += 1;
        }
        true
    }

    /// Records that a plan was computed, and publishes the pages that it filled.
    pub fn commit(&mut self, shares: &[Share]) {
        for Share { index, positions, .. } in shares {
            let sequence = &mut self.queue[*index];
            sequence.computed = positions.end;
            sequence.first_wanted = sequence.first_wanted.max(positions.end);
            for page in positions.start / PAGE_TOKENS..positions.end / PAGE_TOKENS {
                let (prefix, tokens) = (sequence.prefix(&self.pages, page), &sequence.tokens.as_chunks().0[page]);
                sequence.pages[page] = self.pages.publish(sequence.pages[page], prefix, tokens);
            }
        }
    }
}

#[cfg(test)]
#[path = "scheduler_tests.rs"]
mod tests;
