//! The plan: the batch of one step, as plain data.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::lora::{LoraGroup, LoraWeights};

/// The number of tokens in a page of the KV cache, which vLLM calls the block size.
pub const PAGE_TOKENS: usize = 32;

pub type PageId = u32;
/// The index of a slot that holds one recurrent state, for all gated delta layers.
pub type StateId = u32;

/// The size of the KV cache, and the limits that every plan stays within.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The number of pages for each group of layers. The groups share one pool of `pages` × groups pages.
    pub pages: usize,
    /// The number of slots for recurrent states, or 0 for a model without gated delta layers.
    pub states: usize,
    /// The maximum number of tokens in a step.
    pub tokens: usize,
    /// The maximum number of sequences in a step.
    pub sequences: usize,
    /// The maximum length of a sequence.
    pub context: usize,
}

/// Upper bounds on the fields of a [`Capacity`] that have the same names.
#[derive(Clone, Copy, Debug)]
pub struct CapacityLimits {
    pub pages: usize,
    pub states: usize,
    pub tokens: usize,
}

impl CapacityLimits {
    pub const NONE: Self = Self { pages: usize::MAX, states: usize::MAX, tokens: usize::MAX };

    pub fn min(self, other: Self) -> Self {
        Self {
            pages: self.pages.min(other.pages),
            states: self.states.min(other.states),
            tokens: self.tokens.min(other.tokens),
        }
    }
}

/// The pages of one sequence in one group of layers.
#[derive(Clone, Debug, Default)]
pub struct PageTable {
    /// The index in the sequence of `pages[0]`. The pages before it have left the group's sliding window.
    pub first: usize,
    pub pages: Vec<PageId>,
}

impl PageTable {
    /// The index in the sequence of the page after the last.
    pub fn end(&self) -> usize {
        self.first + self.pages.len()
    }

    /// The pages with these indices in the sequence.
    pub fn slice(&self, indices: Range<usize>) -> &[PageId] {
        &self.pages[indices.start - self.first..indices.end - self.first]
    }

    /// The KV cache slot of `position`, which is its page × [`PAGE_TOKENS`] + its offset in the page.
    pub fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS - self.first] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// A copy without the pages that come after the sequence's first `tokens`.
    pub fn up_to(&self, tokens: usize) -> Self {
        Self { first: self.first, pages: self.slice(self.first..tokens.div_ceil(PAGE_TOKENS)).to_vec() }
    }
}

impl From<Vec<PageId>> for PageTable {
    fn from(pages: Vec<PageId>) -> Self {
        Self { first: 0, pages }
    }
}

/// The consecutive tokens that one sequence computes in a step.
#[derive(Clone, Debug)]
pub struct Span {
    /// The span's range in [`Plan::tokens`], which is also its range of rows in the activations.
    pub rows: Range<usize>,
    /// The position of the first token in its sequence.
    pub position: usize,
    /// The sequence's page table for each group of layers. A table starts no later than the window of the span's first
    /// token, and ends with the page of its last token.
    pub page_tables: Vec<PageTable>,
    pub recurrence: Recurrence,
    pub adapter: Option<Arc<LoraWeights>>,
}

/// The slots from which a span loads its recurrent state and to which it saves it. Models without gated delta layers
/// ignore this.
#[derive(Clone, Debug, Default)]
pub struct Recurrence {
    /// The slot of the initial state, or `None` at the start of a sequence, where the state is zero.
    pub from: Option<StateId>,
    /// Each `(count, slot)` saves the state after the span's first `count` tokens. The counts ascend, and the last is
    /// the span's length. No other span may use these slots, and only the last slot may equal `from`.
    pub saves: Vec<(usize, StateId)>,
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PageCopy {
    pub from: PageId,
    pub to: PageId,
}

/// Everything that a back end needs to know about one step.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The rows for which logits are computed, in ascending order.
    pub logits_rows: Vec<u32>,
    /// The page copies to perform, in this order, before anything is computed.
    pub copies: Vec<PageCopy>,
}

impl Plan {
    /// Appends a span of `tokens` that starts at `position`, and requests the logits of its last `num_logits` tokens.
    pub fn push_span(&mut self, tokens: &[u32], position: usize, tables: &[PageTable], num_logits: usize) -> &mut Span {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.logits_rows.extend((rows.end - num_logits) as u32..rows.end as u32);
        let page_tables = tables.iter().map(|table| table.up_to(position + tokens.len())).collect();
        self.spans.push_mut(Span { rows, position, page_tables, recurrence: Recurrence::default(), adapter: None })
    }

    /// A plan for a single sequence that uses state slot 0, and the first pages of the pool for its `groups` tables.
    pub fn single_sequence(tokens: &[u32], position: usize, num_logits: usize, groups: usize) -> Self {
        let end = (groups * (position + tokens.len()).div_ceil(PAGE_TOKENS)) as PageId;
        let table = |group| PageTable::from(Vec::from_iter((group as PageId..end).step_by(groups)));
        let mut plan = Self::default();
        plan.push_span(tokens, position, &Vec::from_iter((0..groups).map(table)), num_logits).recurrence =
            Recurrence { from: (position > 0).then_some(0), saves: vec![(tokens.len(), 0)] };
        plan
    }

    /// Checks the rules of [`Recurrence`], which the kernels rely on without checking. There are `states` slots.
    pub fn check_recurrences(&self, states: usize) -> Result<()> {
        ensure!(self.spans.is_sorted_by(|a, b| a.rows.end <= b.rows.start), "two spans share rows");
        let mut written = HashSet::new();
        for Span { rows, recurrence: Recurrence { saves, .. }, .. } in &self.spans {
            let is_ascending = saves.is_sorted_by(|a, b| a.0 < b.0) && saves.first().is_some_and(|save| save.0 > 0);
            let reaches_end = saves.last().is_some_and(|save| save.0 == rows.len());
            ensure!(is_ascending && reaches_end, "a span's saves are out of order");
            ensure!(saves.iter().all(|save| (save.1 as usize) < states && written.insert(save.1)), "saves collide");
        }
        for Recurrence { from, saves } in self.spans.iter().map(|span| &span.recurrence) {
            let is_stable = |from| !written.contains(&from) || saves.last().is_some_and(|save| save.1 == from);
            let is_kept = from.is_none_or(|from| (from as usize) < states && is_stable(from));
            ensure!(is_kept, "a state is lost while in use");
        }
        Ok(())
    }

    /// Groups some of the plan's rows by their adapters. The groups hold indices into `rows`.
    pub fn lora_groups(&self, rows: impl Iterator<Item = usize>) -> Vec<LoraGroup> {
        let span_of = |row| &self.spans[self.spans.partition_point(|span| span.rows.end <= row)];
        LoraGroup::of_rows(rows.map(|row| span_of(row).adapter.as_ref()))
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// The slot mapping of one group of layers: each row's slot in the KV cache.
    pub fn slots(&self, group: usize) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(move |span| span.positions().map(move |at| span.page_tables[group].slot(at)))
    }
}
