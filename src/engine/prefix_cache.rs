//! Automatic prefix caching: a full page stays findable by its content, so later sequences need not compute it again.
//! The keys are defined in `kv_cache_manager`, and the LRU is in `block_pool`.
//!
//! A recurrent state cannot be rolled back, so for such a model a hit ends at the last page after which a state was
//! saved. States are saved near a prompt's end, where a new prompt diverges from a cached one, and at the last full
//! page of an output.

use super::kv_cache_manager::{KvCacheManager, Prefix};
use super::sequence::Sequence;
use crate::backend::{PAGE_TOKENS, PageId, StateId};
use crate::sampling::push_token;

#[derive(Default)]
pub struct CacheHit {
    pub pages: Vec<PageId>,
    /// The recurrent state after those pages.
    pub state: Option<StateId>,
    /// The tokens of all matching pages, including those that cannot be used because no state follows them.
    pub matching_tokens: usize,
}

impl KvCacheManager {
    /// The first half of a page's key: for the page after `previous`, or for the sequence's first page.
    fn prefix<T>(&self, sequence: &Sequence<T>, previous: Option<&PageId>) -> Prefix {
        previous.map_or_else(|| Prefix::Start(sequence.salt.clone()), |&page| Prefix::After(self.pages.serial(page)))
    }

    /// The longest cached prefix that ends before the first position whose logits are needed.
    pub fn find_cached_prefix<T>(&self, sequence: &Sequence<T>) -> CacheHit {
        let mut pages = Vec::new();
        for tokens in sequence.tokens[..sequence.logits_start].as_chunks().0 {
            let Some(page) = self.pages.find(&(self.prefix(sequence, pages.last()), *tokens)) else { break };
            pages.push(page);
        }
        let matching_tokens = pages.len() * PAGE_TOKENS;
        let state_after = |page: &PageId| self.states.find(&self.pages.serial(*page));
        while self.is_recurrent() && pages.pop_if(|page| state_after(page).is_none()).is_some() {}
        CacheHit { state: pages.last().and_then(state_after), pages, matching_tokens }
    }

    /// Records that the sequence is computed up to `end`, accepted drafts included, and caches the pages and the
    /// checkpoint states that are now complete.
    pub fn commit<T>(&mut self, sequence: &mut Sequence<T>, end: usize) {
        let accepted = end.saturating_sub(sequence.tokens.len());
        sequence.drafts.drain(..).take(accepted).for_each(|token| push_token(&mut sequence.tokens, token));
        for page in sequence.num_computed_tokens / PAGE_TOKENS..end / PAGE_TOKENS {
            let key = (self.prefix(sequence, sequence.pages[..page].last()), sequence.tokens.as_chunks().0[page]);
            sequence.pages[page] = self.pages.cache(sequence.pages[page], key);
        }
        (sequence.num_computed_tokens, sequence.logits_start) = (end, sequence.logits_start.max(end));
        sequence.recurrent.current.take().into_iter().for_each(|id| self.states.release(id));
        for (position, mut id) in std::mem::take(&mut sequence.recurrent.planned) {
            if position <= end && sequence.recurrent.is_checkpoint(position) {
                id = self.cache_state(sequence, position, id);
            }
            if position == end { sequence.recurrent.current = Some(id) } else { self.states.release(id) }
        }
    }

    fn cache_state<T>(&mut self, sequence: &mut Sequence<T>, position: usize, id: StateId) -> StateId {
        let key = self.pages.serial(sequence.pages[position / PAGE_TOKENS - 1]);
        // A state that was cached already belongs to another sequence, so this one must not evict it later.
        if position > sequence.recurrent.prompt_length
            && self.states.find(&key).is_none()
            && let Some(last) = sequence.recurrent.last_in_output.replace(key)
        {
            self.states.evict(&last);
        }
        self.states.cache(id, key)
    }
}
