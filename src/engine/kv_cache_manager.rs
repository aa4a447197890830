//! Allocates KV cache pages and recurrent states to sequences. The tensors themselves are in the back end.

use std::ops::Range;

use super::block_pool::BlockPool;
use super::page_hash::PageHash;
use super::routes::RouteCache;
use super::sequence::{RecurrentStates, Sequence, Transfer, page_start};
use crate::backend::{PAGE_TOKENS, PageCopy, PageTable, Recurrence, StateId, Window};
use crate::model::CacheSlot;

pub struct KvCacheManager {
    /// The window of each group of layers.
    pub windows: Vec<Window>,
    /// A page is cached under its group and its hash.
    pub pages: BlockPool<(usize, PageHash)>,
    /// A state is cached under the hash of the last page that it has seen.
    pub states: BlockPool<PageHash>,
    pub routes: RouteCache,
}

/// The most pages that a sequence of `length` tokens holds in a group, if a step has at most `step_tokens` tokens.
fn max_group_pages(window: Window, length: usize, step_tokens: usize) -> usize {
    let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
    match window {
        Window::Full => pages(length),
        // These are the window before the step's first page, and a step that starts at the end of that page.
        Window::Sliding(size) => pages(length).min(pages(size - 1) + pages(step_tokens + PAGE_TOKENS - 1)),
    }
}

/// The most pages that such a sequence holds in all groups together.
pub fn max_pages(windows: &[Window], length: usize, step_tokens: usize) -> usize {
    windows.iter().map(|&window| max_group_pages(window, length, step_tokens)).sum()
}

/// The page up to which a table must reach for a step that ends at `step_end`, in a sequence of `length` tokens.
///
/// A sequence takes all that it is sure to need when it starts, so that it does not stall in its prefill. With full
/// attention, that is every page. With a sliding window, it is one window, which then moves on step by step.
fn end_page(table: &PageTable, window: Window, step_end: usize, length: usize) -> usize {
    let window_end = table.first + max_group_pages(window, length, 1);
    window_end.max(step_end.div_ceil(PAGE_TOKENS)).min(length.div_ceil(PAGE_TOKENS))
}

impl KvCacheManager {
    /// There are `pages` pages for each group. `routes_per_token` is 0 unless the model records its routes.
    pub fn new(windows: &[Window], pages: usize, states: usize, routes_per_token: usize) -> Self {
        Self {
            windows: windows.to_vec(),
            pages: BlockPool::new(pages * windows.len()),
            states: BlockPool::new(states),
            routes: RouteCache::new(routes_per_token),
        }
    }

    pub fn is_recurrent(&self) -> bool {
        self.states.capacity > 0
    }

    /// Gives a sequence what it needs to compute up to `max_tokens` tokens: hits in the prefix cache, pages, and a
    /// state to write. A shared page that it must write is copied. Returns how many tokens it may compute, which is
    /// fewer if a sliding window's pages are scarce, or `None`, with nothing changed, if there is no room for any.
    pub fn allocate<T>(
        &mut self,
        sequence: &mut Sequence<T>,
        max_tokens: usize,
        copies: &mut Vec<PageCopy>,
    ) -> Option<usize> {
        let hit = (!sequence.is_running()).then(|| self.find_cached_prefix(sequence));
        let (start, tables) =
            hit.as_ref().map_or((sequence.num_computed_tokens, &sequence.page_tables), |hit| (hit.tokens, &hit.tables));
        let length = sequence.tokens.len();
        let hit_pages = hit.iter().flat_map(|hit| &hit.tables).flat_map(|table| &table.pages);
        let evictable_hits = hit_pages.filter(|&&page| self.pages.ref_count(page) == 0).count();
        let available = self.pages.num_available() - evictable_hits;
        let fits = |&tokens: &usize| {
            let needed = tables.iter().zip(&self.windows).map(|(table, &window)| {
                end_page(table, window, start + tokens, length).saturating_sub(table.end())
                    + usize::from(self.is_shared(table, start))
            });
            needed.sum::<usize>() <= available
        };
        let halves =
            std::iter::successors(Some(max_tokens.min(length - start)), |&tokens| (tokens > 1).then_some(tokens / 2));
        let owns_state = sequence.recurrent.current.is_some_and(|id| self.states.ref_count(id) == 1);
        // A prompt that will be leased needs three states to start: its hit, one to write, and one for the lease.
        let keeps_state = hit.is_some() && sequence.transfer.lease.is_some() && self.states.capacity >= 3;
        let min_states = if keeps_state { 3 } else { usize::from(self.is_recurrent() && !owns_state) };
        let has_state = self.states.num_available() >= min_states;
        let tokens = halves.filter(|_| has_state).find(fits)?;
        let (matching_tokens, state) = hit.as_ref().map_or((0, None), |hit| (hit.matching_tokens, hit.state));
        if let Some(hit) = hit {
            self.take_cached_prefix(sequence, hit);
        }
        for (group, table) in sequence.page_tables.iter_mut().enumerate() {
            let missing = table.end()..end_page(table, self.windows[group], start + tokens, length);
            table.pages.extend(missing.map(|_| self.pages.allocate().expect("the pages were counted")));
            if self.is_shared(table, start) {
                let page = &mut table.pages[start / PAGE_TOKENS - table.first];
                let copy = PageCopy { from: *page, to: self.pages.allocate().expect("the pages were counted") };
                self.pages.release(std::mem::replace(page, copy.to));
                copies.push(copy);
                if group == 0 {
                    self.routes.copy_page(copy);
                }
            }
        }
        if self.is_recurrent() {
            sequence.checkpoint_shared_prefix(matching_tokens);
            self.allocate_state(&mut sequence.recurrent, state);
        }
        if keeps_state {
            sequence.transfer.kept_state = self.states.allocate();
        }
        Some(tokens)
    }

    /// Whether the table has a page for `position` that another sequence holds too.
    fn is_shared(&self, table: &PageTable, position: usize) -> bool {
        table.pages.get(position / PAGE_TOKENS - table.first).is_some_and(|&page| self.pages.ref_count(page) > 1)
    }

    /// Extends all tables to cover `tokens` tokens, a page at a time, as far as pages are available. Returns the number
    /// of tokens that they all cover.
    pub fn extend_tables(&mut self, tables: &mut [PageTable], tokens: usize) -> usize {
        loop {
            let end = tables.iter().map(PageTable::end).min().unwrap_or(0);
            let shortest = tables.iter().filter(|table| table.end() == end).count();
            if end * PAGE_TOKENS >= tokens || self.pages.num_available() < shortest {
                return end * PAGE_TOKENS;
            }
            for table in tables.iter_mut().filter(|table| table.end() == end) {
                table.pages.extend(self.pages.allocate());
            }
        }
    }

    /// Releases the pages that have left their group's window once `computed` tokens are computed. The window before
    /// the current page is kept, because a hit in the prefix cache that ends there needs it.
    pub fn release_expired(&mut self, tables: &mut [PageTable], computed: usize) {
        for (table, window) in tables.iter_mut().zip(&self.windows) {
            let first = window.first_page(page_start(computed));
            table.pages.drain(..first - table.first).for_each(|page| self.pages.release(page));
            table.first = first;
        }
    }

    /// Later pages are released first, in all groups, so that the LRU evicts the end of a cached prefix before its
    /// start.
    pub fn release_tables(&mut self, mut tables: Vec<PageTable>) {
        while let Some(table) =
            tables.iter_mut().filter(|table| !table.pages.is_empty()).max_by_key(|table| table.end())
        {
            table.pages.pop().into_iter().for_each(|page| self.pages.release(page));
        }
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
        Sequence { tokens, drafts, page_tables, recurrent, prefills_drafts, .. }: &mut Sequence<T>,
        end: usize,
    ) {
        drafts.truncate(self.extend_tables(page_tables, end).saturating_sub(tokens.len()));
        if !self.is_recurrent() || *prefills_drafts {
            return;
        }
        drafts.truncate(self.states.num_available());
        // Any draft may be the first that is rejected, so the state before each one is saved.
        let saves = (0..drafts.len()).map_while(|draft| Some((tokens.len() + draft, self.states.allocate()?)));
        recurrent.planned.splice(..0, saves);
    }

    /// Tells the back end which states to read and write for a span. Checkpoints are added while a state can be
    /// allocated, which may evict a cached one.
    pub fn plan_recurrence<T>(&mut self, sequence: &mut Sequence<T>, positions: &Range<usize>) -> Recurrence {
        if sequence.recurrent.checkpoints_chunks && positions.end < sequence.recurrent.prompt_length {
            sequence.checkpoint_shared_prefix(positions.end);
        }
        let leased = sequence.leased_tokens().filter(|end| (positions.start + 1..positions.end).contains(end));
        let mut reserved = leased.zip(leased.and_then(|_| sequence.transfer.kept_state.take()));
        let (recurrent, end) = (&mut sequence.recurrent, positions.end.min(sequence.tokens.len()));
        let Some(last) = recurrent.planned.last_mut() else { return Recurrence::default() };
        last.0 = positions.end;
        let is_kept = |&position: &usize| {
            recurrent.is_checkpoint(position) && (position < recurrent.prompt_length || position + PAGE_TOKENS > end)
        };
        let kept = (positions.start + 1..end).filter(is_kept);
        let save = |position| {
            reserved.take_if(|save| save.0 == position).or_else(|| Some((position, self.states.allocate()?)))
        };
        let saves: Vec<_> = kept.filter_map(save).collect();
        recurrent.planned.splice(..0, saves);
        let saves = recurrent.planned.iter().map(|&(position, id)| (position - positions.start, id));
        Recurrence { from: recurrent.current, saves: saves.collect() }
    }

    /// A new sequence with the parent's tokens and then `token`. It shares the parent's pages and recurrent state.
    pub fn fork<T>(&mut self, parent: &Sequence<T>, token: u32, state: T) -> Sequence<T> {
        let page_tables: Vec<_> =
            parent.page_tables.iter().map(|table| table.up_to(parent.num_computed_tokens)).collect();
        page_tables.iter().flat_map(|table| &table.pages).for_each(|&page| self.pages.add_ref(page));
        let mut recurrent = parent.recurrent.clone();
        recurrent.current.iter().for_each(|&id| self.states.add_ref(id));
        recurrent.last_in_output = None;
        Sequence {
            tokens: [&parent.tokens[..], &[token]].concat(),
            logits_start: parent.tokens.len(),
            drafts: Vec::new(),
            adapter: parent.adapter.clone(),
            page_tables,
            page_hashes: parent.page_hashes.clone(),
            recurrent,
            routes: parent.routes.clone(),
            transfer: Transfer::default(),
            state,
            ..*parent
        }
    }

    /// Releases in reverse, like [`KvCacheManager::release_tables`].
    pub fn release_slots(&mut self, slots: Vec<CacheSlot>) {
        slots.into_iter().rev().for_each(|slot| match slot {
            CacheSlot::Page { id, .. } => self.pages.release(id),
            CacheSlot::State(id) => self.states.release(id),
        });
    }

    pub fn release<T>(&mut self, sequence: &mut Sequence<T>) {
        self.release_slots(std::mem::take(&mut sequence.transfer.slots));
        sequence.transfer.kept_state.take().into_iter().for_each(|id| self.states.release(id));
        self.release_tables(std::mem::take(&mut sequence.page_tables));
        let RecurrentStates { current, planned, .. } = &mut sequence.recurrent;
        planned.drain(..).map(|(_, id)| id).chain(current.take()).for_each(|id| self.states.release(id));
        sequence.drafts.clear();
        sequence.num_computed_tokens = 0;
    }
}
