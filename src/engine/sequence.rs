//! A sequence's tokens, and the pages and recurrent states that it holds for them.
//!
//! A recurrent state cannot be cut back, so a hit ends at the deepest page after which one was saved. States are saved
//! near a prompt's end, where prompts are seen to part, and at the last full page of an output.

use std::ops::Range;
use std::sync::Arc;

use super::block_pool::{KvCacheManager, Prefix};
use crate::backend::{PAGE_TOKENS, PageCopy, PageId, Recurrence, StateId};
use crate::sampling::push_token;

/// A chat's next turn parts from this one inside the generation prompt, which is shorter than this.
const GENERATION_PROMPT_TOKENS: usize = 16;

pub struct Sequence<T> {
    pub(super) tokens: Vec<u32>,
    /// Guesses at the tokens that follow, for the next step to verify.
    pub drafts: Vec<u32>,
    /// How many of the tokens are in the cache.
    pub(super) num_computed_tokens: usize,
    /// The first position whose logits are still needed.
    pub(super) logits_start: usize,
    /// None while it waits; otherwise enough for all its tokens as of the last plan.
    pub(super) pages: Vec<PageId>,
    pub(super) recurrent: RecurrentStates,
    pub(super) salt: Option<Arc<str>>,
    pub(super) entry: QueueEntry,
    /// How many tokens the cache supplied when it first ran.
    pub num_cached_tokens: Option<usize>,
    pub state: T,
}

/// What the scheduler notes about a sequence.
#[derive(Clone, Copy, Default)]
pub struct QueueEntry {
    pub id: u64,
    pub priority: i64,
    pub overtakes: usize,
    /// Orders equal priorities. A client's choices have successive turns, so clients alternate.
    pub turn: u64,
    /// How many choices will fork from it, beside its own.
    pub forks: usize,
    /// The serial of a sequence ahead, and how many of this one's tokens it is about to compute.
    pub leader: Option<(u64, usize)>,
    pub is_parked: bool,
    /// Its next token is being sampled in the background. It keeps its place, and is left out of plans.
    pub is_sampling: bool,
}

#[derive(Clone, Default)]
pub struct RecurrentStates {
    /// The state after the computed tokens.
    pub current: Option<StateId>,
    /// The states that the planned step writes, by the tokens that they will have seen. It holds each, even `current`.
    pub planned: Vec<(usize, StateId)>,
    /// The positions at which states are worth keeping.
    checkpoints: Vec<usize>,
    prompt_length: usize,
    /// Each state that is kept in the output replaces the last.
    last_in_output: Option<Prefix>,
}

impl RecurrentStates {
    fn is_checkpoint(&self, position: usize) -> bool {
        position.is_multiple_of(PAGE_TOKENS) && (position >= self.prompt_length || self.checkpoints.contains(&position))
    }
}

fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

impl<T> Sequence<T> {
    pub fn new(tokens: Vec<u32>, logits_start: usize, salt: Option<Arc<str>>, priority: i64, state: T) -> Self {
        assert!(logits_start < tokens.len());
        let checkpoints = vec![page_start(tokens.len().saturating_sub(GENERATION_PROMPT_TOKENS))];
        Self {
            recurrent: RecurrentStates { checkpoints, prompt_length: tokens.len(), ..RecurrentStates::default() },
            tokens,
            drafts: Vec::new(),
            num_computed_tokens: 0,
            logits_start,
            pages: Vec::new(),
            salt,
            entry: QueueEntry { priority, ..QueueEntry::default() },
            num_cached_tokens: None,
            state,
        }
    }

    /// Notes that other prompts start with so many of its tokens.
    pub fn checkpoint_shared_prefix(&mut self, length: usize) {
        if !self.recurrent.checkpoints.contains(&page_start(length)) {
            self.recurrent.checkpoints.push(page_start(length));
        }
    }

    /// Adds tokens that were sampled after its last one. Only the logits after the last of them are wanted.
    pub fn extend(&mut self, tokens: &[u32]) {
        tokens.iter().for_each(|&token| push_token(&mut self.tokens, token));
        self.logits_start = self.tokens.len() - 1;
    }

    /// The tokens that it must compute before it gets a new one.
    pub(super) fn num_uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    /// How much of a step's budget each of its tokens takes. One that is scored needs a whole row of logits too.
    pub(super) fn budget_per_token(&self) -> usize {
        1 + usize::from(self.logits_start + 1 < self.tokens.len())
    }

    pub(super) fn is_decoding(&self) -> bool {
        !self.pages.is_empty() && self.num_uncomputed_tokens() == 1
    }

    /// The tokens, in whole pages, that it could take from `other` once that is computed.
    pub(super) fn common_prefix_tokens(&self, other: &Self) -> usize {
        let pairs =
            self.tokens[..self.logits_start].as_chunks::<PAGE_TOKENS>().0.iter().zip(other.tokens.as_chunks().0);
        PAGE_TOKENS * pairs.take_while(|(own, theirs)| self.salt == other.salt && own == theirs).count()
    }

    /// A sequence with these tokens and then `token`, which shares the pages and the state.
    pub(super) fn fork(&self, cache: &mut KvCacheManager, token: u32, state: T) -> Self {
        let pages = self.pages[..self.num_computed_tokens.div_ceil(PAGE_TOKENS)].to_vec();
        pages.iter().for_each(|&page| cache.pages.add_ref(page));
        self.recurrent.current.iter().for_each(|&id| cache.states.add_ref(id));
        Self {
            tokens: [&self.tokens[..], &[token]].concat(),
            logits_start: self.tokens.len(),
            drafts: Vec::new(),
            pages,
            recurrent: RecurrentStates { last_in_output: None, ..self.recurrent.clone() },
            salt: self.salt.clone(),
            state,
            ..*self
        }
    }

    fn prefix(&self, cache: &KvCacheManager, page: usize) -> Prefix {
        let start = || Prefix::Start(self.salt.clone());
        page.checked_sub(1).map_or_else(start, |last| cache.pages.after(self.pages[last]))
    }

    /// Later pages go first, so that they are evicted before the pages through which they are found.
    pub(super) fn release(&mut self, cache: &mut KvCacheManager) {
        self.pages.drain(..).rev().for_each(|page| cache.pages.release(page));
        let RecurrentStates { current, planned, .. } = &mut self.recurrent;
        planned.drain(..).map(|(_, id)| id).chain(current.take()).for_each(|id| cache.states.release(id));
        self.drafts.clear();
        self.num_computed_tokens = 0;
    }

    /// The cached pages and the state that it could start with, and how many pages match whether or not they can be
    /// used.
    pub(super) fn find_cached_prefix(&self, cache: &KvCacheManager) -> (Vec<PageId>, Option<StateId>, usize) {
        let mut prefix = self.prefix(cache, 0);
        let find =
            |tokens: &_| cache.pages.find(&(prefix.clone(), *tokens)).inspect(|&id| prefix = cache.pages.after(id));
        let mut pages: Vec<_> = self.tokens[..self.logits_start].as_chunks().0.iter().map_while(find).collect();
        let (matching, state_after) = (pages.len(), |page: &PageId| cache.states.find(&cache.pages.after(*page)));
        while cache.is_recurrent() && pages.pop_if(|page| state_after(page).is_none()).is_some() {}
        let state = pages.last().and_then(state_after);
        (pages, state, matching)
    }

    /// Gets pages for all its tokens, its own copy of a shared page that it must write, and a state to write. On
    /// `false` nothing has changed.
    pub(super) fn allocate(&mut self, cache: &mut KvCacheManager, copies: &mut Vec<PageCopy>) -> bool {
        let (hits, hit_state, matching) =
            if self.pages.is_empty() { self.find_cached_prefix(cache) } else { Default::default() };
        let shared = Some(self.num_computed_tokens / PAGE_TOKENS)
            .filter(|&at| self.pages.get(at).is_some_and(|&page| cache.pages.ref_count(page) > 1));
        let missing = self.tokens.len().div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len() + hits.len());
        let evictable_hits = hits.iter().filter(|&&page| cache.pages.ref_count(page) == 0).count();
        let owns_state = self.recurrent.current.is_some_and(|id| cache.states.ref_count(id) == 1);
        if cache.pages.num_available() < evictable_hits + missing + usize::from(shared.is_some())
            || (cache.is_recurrent() && !owns_state && cache.states.num_available() == 0)
        {
            return false;
        }
        hits.iter().for_each(|&page| cache.pages.add_ref(page));
        self.num_computed_tokens += hits.len() * PAGE_TOKENS;
        self.num_cached_tokens.get_or_insert(self.num_computed_tokens);
        self.pages.extend(hits);
        self.pages.extend((0..missing).map(|_| cache.pages.allocate().expect("the pages were counted")));
        if let Some(at) = shared {
            let copy = PageCopy { from: self.pages[at], to: cache.pages.allocate().expect("the pages were counted") };
            cache.pages.release(copy.from);
            self.pages[at] = copy.to;
            copies.push(copy);
        }
        if cache.is_recurrent() {
            self.checkpoint_shared_prefix(matching * PAGE_TOKENS);
            self.allocate_state(cache, hit_state);
        }
        true
    }

    /// A state that others use or may find is left as it is, unless there is no other.
    fn allocate_state(&mut self, KvCacheManager { states, .. }: &mut KvCacheManager, hit: Option<StateId>) {
        hit.iter().for_each(|&id| states.add_ref(id));
        self.recurrent.current = hit.or(self.recurrent.current);
        let is_writable =
            |&id: &StateId| states.ref_count(id) == 1 && (!states.is_cached(id) || states.num_available() == 0);
        let target = match self.recurrent.current.filter(is_writable) {
            Some(id) => {
                states.uncache(id);
                states.add_ref(id);
                id
            }
            None => states.allocate().expect("the states were counted"),
        };
        self.recurrent.planned = vec![(0, target)];
    }

    /// Takes what is spare for drafts, and for `lookahead` positions after them. Drafts that find no room are dropped.
    pub(super) fn allocate_drafts(
        &mut self,
        cache: &mut KvCacheManager,
        most: usize,
        lookahead: usize,
        context: usize,
    ) {
        let length = (self.tokens.len() + most.min(self.drafts.len()) + lookahead).min(context);
        let missing = length.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len());
        self.pages.extend((0..missing).map_while(|_| cache.pages.allocate()));
        let states = if cache.is_recurrent() { cache.states.num_available() } else { most };
        self.drafts.truncate(most.min(states).min(self.pages.len() * PAGE_TOKENS - self.tokens.len()));
        // Any draft may be the first that is wrong, so the state before each is saved.
        let saves =
            (0..self.drafts.len()).map_while(|draft| Some((self.tokens.len() + draft, cache.states.allocate()?)));
        self.recurrent.planned.splice(..0, saves);
    }

    /// Completes the planned states for a span, with those that are worth keeping and find a place.
    pub(super) fn plan_recurrence(&mut self, cache: &mut KvCacheManager, positions: &Range<usize>) -> Recurrence {
        let Some(last) = self.recurrent.planned.last_mut() else { return Recurrence::default() };
        last.0 = positions.end;
        let end = positions.end.min(self.tokens.len());
        let is_kept = |&position: &usize| {
            self.recurrent.is_checkpoint(position)
                && (position < self.recurrent.prompt_length || position + PAGE_TOKENS > end)
        };
        let kept = (positions.start + 1..end).filter(is_kept);
        let saves: Vec<_> = kept.map_while(|position| Some((position, cache.states.allocate()?))).collect();
        self.recurrent.planned.splice(..0, saves);
        let saves = self.recurrent.planned.iter().map(|&(position, id)| (position - positions.start, id));
        Recurrence { from: self.recurrent.current, saves: saves.collect() }
    }

    /// Records that it is computed up to `end`, accepted drafts included, and publishes what that completes.
    pub(super) fn commit(&mut self, cache: &mut KvCacheManager, end: usize) {
        let accepted = end.saturating_sub(self.tokens.len());
        self.drafts.drain(..).take(accepted).for_each(|token| push_token(&mut self.tokens, token));
        for page in self.num_computed_tokens / PAGE_TOKENS..end / PAGE_TOKENS {
            let key = (self.prefix(cache, page), self.tokens.as_chunks().0[page]);
            self.pages[page] = cache.pages.cache(self.pages[page], key);
        }
        (self.num_computed_tokens, self.logits_start) = (end, self.logits_start.max(end));
        self.recurrent.current.take().into_iter().for_each(|id| cache.states.release(id));
        for (position, mut id) in std::mem::take(&mut self.recurrent.planned) {
            if position <= end && self.recurrent.is_checkpoint(position) {
                id = self.cache_state(cache, position, id);
            }
            if position == end { self.recurrent.current = Some(id) } else { cache.states.release(id) }
        }
    }

    fn cache_state(&mut self, cache: &mut KvCacheManager, position: usize, id: StateId) -> StateId {
        let prefix = self.prefix(cache, position / PAGE_TOKENS);
        // One that was there already is someone else's to give up.
        if position > self.recurrent.prompt_length
            && cache.states.find(&prefix).is_none()
            && let Some(last) = self.recurrent.last_in_output.replace(prefix.clone())
        {
            cache.states.evict(&last);
        }
        cache.states.cache(id, prefix)
    }
}
