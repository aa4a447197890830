//! Automatic prefix caching: a full page stays findable by its content, so later sequences need not compute it again.
//! The keys are defined in `page_hash`, and the LRU is in `block_pool`.
//!
//! A group of layers with a sliding window needs only the pages of the window before a hit's end. Pages that a window
//! has released stay cached, but with only sliding windows not for long; see `evict_stale`.
//!
//! A recurrent state cannot be rolled back, so for such a model a hit ends at the last page after which a state was
//! saved. States are saved near a prompt's end, where a new prompt diverges from a cached one, and at the last full
//! page of an output.

use std::ops::Range;

use super::block_key::BlockKey;
use super::kv_cache_manager::KvCacheManager;
use super::sequence::Sequence;
use crate::backend::{ExpertId, PAGE_TOKENS, PageTable, StateId, Window};
use crate::model::CacheSlot;
use crate::sampling::push_token;

/// At least this many tokens before a sliding window stay in the prefix cache, so that a model with a short window
/// still gets hits in ordinary conversations.
const MIN_KEPT_TOKENS: usize = 1024;

pub struct CacheHit {
    /// The length of the prefix.
    pub tokens: usize,
    pub tables: Vec<PageTable>,
    /// The recurrent state after the prefix.
    pub state: Option<StateId>,
    /// The tokens of all matching pages, including those that cannot be used because no state follows them.
    pub matching_tokens: usize,
}

/// The first group's pages also hold the routes, so a hit needs them from this one on, even outside a window.
fn first_routes_page<T>(sequence: &Sequence<T>) -> usize {
    sequence.routes.as_ref().map_or(usize::MAX, |routes| routes.next / PAGE_TOKENS)
}

impl KvCacheManager {
    pub fn find(&self, key: BlockKey) -> Option<CacheSlot> {
        match key {
            BlockKey::Page(group, hash) => self.pages.find(&(group, hash)).map(|id| CacheSlot::Page { group, id }),
            BlockKey::State(hash) => self.states.find(&hash).map(CacheSlot::State),
        }
    }

    /// Takes a reference to each of these blocks that is cached.
    pub fn add_refs(&mut self, keys: &[BlockKey]) -> Vec<CacheSlot> {
        let slots: Vec<_> = keys.iter().filter_map(|&key| self.find(key)).collect();
        slots.iter().for_each(|&slot| match slot {
            CacheSlot::Page { id, .. } => self.pages.add_ref(id),
            CacheSlot::State(id) => self.states.add_ref(id),
        });
        slots
    }

    /// The blocks that a hit of `tokens` tokens needs, in the order of their tokens.
    pub fn prefix_keys<T>(&self, sequence: &mut Sequence<T>, tokens: usize) -> Vec<BlockKey> {
        let (first_routes_page, mut keys) = (first_routes_page(sequence), Vec::new());
        for index in 0..tokens / PAGE_TOKENS {
            let hash = sequence.page_hash(index);
            let is_needed = |&group: &usize| {
                index >= self.windows[group].first_page(tokens) || (group == 0 && index >= first_routes_page)
            };
            keys.extend((0..self.windows.len()).filter(is_needed).map(|group| BlockKey::Page(group, hash)));
            keys.extend((self.is_recurrent() && index + 1 == tokens / PAGE_TOKENS).then_some(BlockKey::State(hash)));
        }
        keys
    }

    /// The length of the longest prefix for which `has` all blocks, and which ends before the first position whose
    /// logits are needed. The second length is [`CacheHit::matching_tokens`].
    pub fn longest_prefix<T>(&self, sequence: &mut Sequence<T>, has: impl Fn(BlockKey) -> bool) -> (usize, usize) {
        let (first_routes_page, mut tokens, mut matching_tokens) = (first_routes_page(sequence), 0, 0);
        // For each group, the index after the last page that is missing.
        let mut gap_ends = vec![0; self.windows.len()];
        'pages: for index in 0..sequence.logits_start / PAGE_TOKENS {
            let (hash, end, mut is_complete) = (sequence.page_hash(index), (index + 1) * PAGE_TOKENS, true);
            for (group, (&window, gap_end)) in self.windows.iter().zip(&mut gap_ends).enumerate() {
                if !has(BlockKey::Page(group, hash)) {
                    if window == Window::Full || (group == 0 && index >= first_routes_page) {
                        break 'pages;
                    }
                    *gap_end = index + 1;
                }
                is_complete &= *gap_end <= window.first_page(end);
            }
            if is_complete {
                matching_tokens = end;
                if !self.is_recurrent() || has(BlockKey::State(hash)) {
                    tokens = end;
                }
            }
        }
        (tokens, matching_tokens)
    }

    /// The longest such prefix in this cache.
    pub fn find_cached_prefix<T>(&self, sequence: &mut Sequence<T>) -> CacheHit {
        let (tokens, matching_tokens) = self.longest_prefix(sequence, |key| self.find(key).is_some());
        let state = (tokens / PAGE_TOKENS).checked_sub(1).and_then(|last| self.states.find(&sequence.page_hash(last)));
        let table = |(group, window): (usize, &Window)| {
            let first = window.first_page(tokens);
            let pages =
                (first..tokens / PAGE_TOKENS).flat_map(|index| self.pages.find(&(group, sequence.page_hash(index))));
            PageTable { first, pages: pages.collect() }
        };
        CacheHit { tokens, tables: self.windows.iter().enumerate().map(table).collect(), state, matching_tokens }
    }

    /// Starts a sequence after a hit that was just found.
    pub(super) fn take_cached_prefix<T>(&mut self, sequence: &mut Sequence<T>, hit: CacheHit) {
        hit.tables.iter().flat_map(|table| &table.pages).for_each(|&page| self.pages.add_ref(page));
        (sequence.num_computed_tokens, sequence.page_tables) = (hit.tokens, hit.tables);
        sequence.num_cached_tokens.get_or_insert(hit.tokens);
        let Sequence { routes: Some(routes), page_hashes, tokens, .. } = sequence else { return };
        for index in routes.next / PAGE_TOKENS..hit.tokens / PAGE_TOKENS {
            let page = self.pages.find(&(0, page_hashes.get(tokens, index))).expect("a hit has the wanted routes");
            routes.collect(index * PAGE_TOKENS, self.routes.page(page), tokens.len());
        }
    }

    /// Records that the sequence is computed up to `end`, accepted drafts included. It caches the pages and the
    /// checkpoint states that are now complete, and releases the pages that have left a window. `routes` has a row for
    /// each token of the sequence's span, or is empty if the model records none.
    pub fn commit<T>(&mut self, sequence: &mut Sequence<T>, end: usize, routes: &[ExpertId]) {
        let start = sequence.num_computed_tokens;
        if !routes.is_empty() {
            self.routes.write(&sequence.page_tables[0], start, routes);
            // The drafts' rows are collected too, since a background thread may still accept them.
            sequence.routes.iter_mut().for_each(|unsent| unsent.collect(start, routes, sequence.tokens.len()));
        }
        let accepted = end.saturating_sub(sequence.tokens.len());
        sequence.drafts.drain(..).take(accepted).for_each(|token| push_token(&mut sequence.tokens, token));
        for index in start / PAGE_TOKENS..end / PAGE_TOKENS {
            let hash = sequence.page_hash(index);
            for (group, table) in sequence.page_tables.iter_mut().enumerate() {
                let page = &mut table.pages[index - table.first];
                *page = self.pages.cache(*page, (group, hash));
            }
        }
        self.release_expired(&mut sequence.page_tables, end);
        if !self.windows.contains(&Window::Full) {
            self.evict_stale(sequence, start..end);
        }
        (sequence.num_computed_tokens, sequence.logits_start) = (end, sequence.logits_start.max(end));
        sequence.recurrent.current.take().into_iter().for_each(|id| self.states.release(id));
        for (position, mut id) in std::mem::take(&mut sequence.recurrent.planned) {
            if position <= end && sequence.recurrent.is_checkpoint(position) {
                id = self.cache_state(sequence, position, id);
            }
            if Some(position) == sequence.leased_tokens() {
                self.states.add_ref(id);
                sequence.transfer.kept_state.replace(id).into_iter().for_each(|empty| self.states.release(empty));
            }
            if position == end { sequence.recurrent.current = Some(id) } else { self.states.release(id) }
        }
    }

    /// With only sliding windows, a sequence must not fill the cache as it grows. So the pages that it computed are
    /// evicted once they lie a further window behind, after `computed` positions have moved it on. Until then, a prompt
    /// that diverges near its end still finds the window before that point.
    fn evict_stale<T>(&mut self, sequence: &mut Sequence<T>, computed: Range<usize>) {
        let first_own = sequence.num_cached_tokens.unwrap_or(0) / PAGE_TOKENS;
        for (group, &window) in self.windows.iter().enumerate() {
            let Window::Sliding(size) = window else { continue };
            let first_kept = |end: usize| window.first_page(end.saturating_sub(size.max(MIN_KEPT_TOKENS)));
            for index in first_kept(computed.start).max(first_own)..first_kept(computed.end) {
                let key = (group, sequence.page_hash(index));
                if self.pages.find(&key).is_some_and(|page| self.pages.ref_count(page) == 0) {
                    self.pages.evict(&key);
                }
            }
        }
    }

    fn cache_state<T>(&mut self, sequence: &mut Sequence<T>, position: usize, id: StateId) -> StateId {
        let key = sequence.page_hash(position / PAGE_TOKENS - 1);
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
