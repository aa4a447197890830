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

use super::kv_cache_manager::KvCacheManager;
use super::sequence::Sequence;
use crate::backend::{ExpertId, PAGE_TOKENS, PageTable, StateId, Window};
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

impl KvCacheManager {
    /// The longest cached prefix that ends before the first position whose logits are needed.
    pub fn find_cached_prefix<T>(&self, sequence: &mut Sequence<T>) -> CacheHit {
        let first_routes_page = sequence.routes.as_ref().map_or(usize::MAX, |routes| routes.next / PAGE_TOKENS);
        let (mut tokens, mut state, mut matching_tokens) = (0, None, 0);
        // For each group, the index after the last page that is missing.
        let mut gap_ends = vec![0; self.windows.len()];
        'pages: for index in 0..sequence.logits_start / PAGE_TOKENS {
            let (hash, end, mut is_complete) = (sequence.page_hash(index), (index + 1) * PAGE_TOKENS, true);
            for (group, (&window, gap_end)) in self.windows.iter().zip(&mut gap_ends).enumerate() {
                if self.pages.find(&(group, hash)).is_none() {
                    // The first group's pages also hold the routes, of which a client may want all.
                    if window == Window::Full || (group == 0 && index >= first_routes_page) {
                        break 'pages;
                    }
                    *gap_end = index + 1;
                }
                is_complete &= *gap_end <= window.first_page(end);
            }
            if is_complete {
                matching_tokens = end;
                let found = self.states.find(&hash);
                if found.is_some() || !self.is_recurrent() {
                    (tokens, state) = (end, found);
                }
            }
        }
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
