//! Allocates KV cache pages and recurrent states to sequences. It only keeps the books: the tensors are in the back
//! end.

use std::ops::Range;
use std::sync::Arc;

use super::block_pool::BlockPool;
use super::sequence::{RecurrentStates, Sequence};
use crate::backend::{PAGE_TOKENS, PageCopy, Recurrence, StateId};

/// Identifies all tokens before a page.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// There are no tokens before the page. Sequences with different salts share nothing.
    Start(Option<Arc<str>>),
    /// The tokens through the cached page with this serial number.
    After(u64),
}

pub struct KvCacheManager {
    /// A page is cached under its prefix and its own tokens.
    pub pages: BlockPool<(Prefix, [u32; PAGE_TOKENS])>,
    /// A state is cached under the serial number of the last page that it has seen. Once that page is evicted, the
    /// state can no longer be found, and stays until the LRU evicts it too.
    pub states: BlockPool<u64>,
}

impl KvCacheManager {
    pub fn new(pages: usize, states: usize) -> Self {
        Self { pages: BlockPool::new(pages), states: BlockPool::new(states) }
    }

    pub fn is_recurrent(&self) -> bool {
        self.states.capacity > 0
    }

    /// Gives a sequence pages for all its tokens, starting with hits in the prefix cache, and a state to write. A
    /// shared page that it must write is copied. Returns `false`, with nothing changed, if there is not enough room.
    pub fn allocate<T>(&mut self, sequence: &mut Sequence<T>, copies: &mut Vec<PageCopy>) -> bool {
        let hit = if sequence.pages.is_empty() { self.find_cached_prefix(sequence) } else { Default::default() };
        let shared = Some(sequence.num_computed_tokens / PAGE_TOKENS)
            .filter(|&at| sequence.pages.get(at).is_some_and(|&page| self.pages.ref_count(page) > 1));
        let missing =
            sequence.tokens.len().div_ceil(PAGE_TOKENS).saturating_sub(sequence.pages.len() + hit.pages.len());
        let evictable_hits = hit.pages.iter().filter(|&&page| self.pages.ref_count(page) == 0).count();
        let owns_state = sequence.recurrent.current.is_some_and(|id| self.states.ref_count(id) == 1);
        if self.pages.num_available() < evictable_hits + missing + usize::from(shared.is_some())
            || (self.is_recurrent() && !owns_state && self.states.num_available() == 0)
        {
            return false;
        }
        hit.pages.iter().for_each(|&page| self.pages.add_ref(page));
        sequence.num_computed_tokens += hit.pages.len() * PAGE_TOKENS;
        sequence.num_cached_tokens.get_or_insert(sequence.num_computed_tokens);
        sequence.pages.extend(hit.pages);
        sequence.pages.extend((0..missing).map(|_| self.pages.allocate().expect("the pages were counted")));
        if let Some(at) = shared {
            let copy =
                PageCopy { from: sequence.pages[at], to: self.pages.allocate().expect("the pages were counted") };
            self.pages.release(copy.from);
            sequence.pages[at] = copy.to;
            copies.push(copy);
        }
        if self.is_recurrent() {
            sequence.checkpoint_shared_prefix(hit.matching_tokens);
            self.allocate_state(&mut sequence.recurrent, hit.state);
        }
        true
    }

    /// Picks the state that the step writes: the current one if it is neither shared nor cached, and otherwise a new
    /// one. A cached state is overwritten only if no other is available.
    fn allocate_state(&mut self, recurrent: &mut RecurrentStates, hit: Option<StateId>) {
        let states = &mut self.states;
        hit.iter().for_each(|&id| states.add_ref(id));
        recurrent.current = hit.or(recurrent.current);
        let is_writable =
            |&id: &StateId| states.ref_count(id) == 1 && (!states.is_cached(id) || states.num_available() == 0);
        let target = match recurrent.current.filter(is_writable) {
            Some(id) => {
                states.uncache(id);
                states.add_ref(id);
                id
            }
            None => states.allocate().expect("the states were counted"),
        };
        recurrent.planned = vec![(0, target)];
    }

    /// Allocates for the sequence's drafts, and pages up to `end`, without preempting. Drafts that do not fit are
    /// dropped.
    pub fn allocate_drafts<T>(
        &mut self,
        Sequence { tokens, drafts, pages, recurrent, .. }: &mut Sequence<T>,
        end: usize,
    ) {
        let missing = end.div_ceil(PAGE_TOKENS).saturating_sub(pages.len());
        pages.extend((0..missing).map_while(|_| self.pages.allocate()));
        drafts.truncate(pages.len() * PAGE_TOKENS - tokens.len());
        if self.is_recurrent() {
            drafts.truncate(self.states.num_available());
        }
        // Any draft may be the first that is rejected, so the state before each one is saved.
        let saves = (0..drafts.len()).map_while(|draft| Some((tokens.len() + draft, self.states.allocate()?)));
        recurrent.planned.splice(..0, saves);
    }

    /// Tells the back end which states to read and write for a span. Checkpoints are added while a state can be
    /// allocated, which may evict a cached one.
    pub fn plan_recurrence<T>(&mut self, sequence: &mut Sequence<T>, positions: &Range<usize>) -> Recurrence {
        let (recurrent, end) = (&mut sequence.recurrent, positions.end.min(sequence.tokens.len()));
        let Some(last) = recurrent.planned.last_mut() else { return Recurrence::default() };
        last.0 = positions.end;
        let is_kept = |&position: &usize| {
            recurrent.is_checkpoint(position) && (position < recurrent.prompt_length || position + PAGE_TOKENS > end)
        };
        let kept = (positions.start + 1..end).filter(is_kept);
        let saves: Vec<_> = kept.map_while(|position| Some((position, self.states.allocate()?))).collect();
        recurrent.planned.splice(..0, saves);
        let saves = recurrent.planned.iter().map(|&(position, id)| (position - positions.start, id));
        Recurrence { from: recurrent.current, saves: saves.collect() }
    }

    /// A new sequence with the parent's tokens and then `token`. It shares the parent's pages and recurrent state.
    pub fn fork<T>(&mut self, parent: &Sequence<T>, token: u32, state: T) -> Sequence<T> {
        let pages = parent.pages[..parent.num_computed_tokens.div_ceil(PAGE_TOKENS)].to_vec();
        pages.iter().for_each(|&page| self.pages.add_ref(page));
        let mut recurrent = parent.recurrent.clone();
        recurrent.current.iter().for_each(|&id| self.states.add_ref(id));
        recurrent.last_in_output = None;
        let (tokens, salt) = ([&parent.tokens[..], &[token]].concat(), parent.salt.clone());
        Sequence {
            tokens,
            logits_start: parent.tokens.len(),
            drafts: Vec::new(),
            pages,
            recurrent,
            salt,
            state,
            ..*parent
        }
    }

    /// Later pages are released first, so that they are evicted before the pages through which they are found.
    pub fn release<T>(&mut self, sequence: &mut Sequence<T>) {
        sequence.pages.drain(..).rev().for_each(|page| self.pages.release(page));
        let RecurrentStates { current, planned, .. } = &mut sequence.recurrent;
        planned.drain(..).map(|(_, id)| id).chain(current.take()).for_each(|id| self.states.release(id));
        sequence.drafts.clear();
        sequence.num_computed_tokens = 0;
    }
}
