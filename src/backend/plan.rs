//! The plan: the batch of one step, as plain data.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, ensure};

/// The number of tokens in a page of the KV cache, which vLLM calls the block size.
pub const PAGE_TOKENS: usize = 32;

pub type PageId = u32;
/// The index of a slot that holds one recurrent state, for all gated delta layers.
pub type StateId = u32;

/// The size of the KV cache, and the limits that every plan stays within.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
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

/// The consecutive tokens that one sequence computes in a step.
#[derive(Clone, Debug)]
pub struct Span {
    /// The span's range in [`Plan::tokens`], which is also its range of rows in the activations.
    pub rows: Range<usize>,
    /// The position of the first token in its sequence.
    pub position: usize,
    /// The sequence's page table, up to the page that holds the span's last token.
    pub pages: Vec<PageId>,
    pub recurrence: Recurrence,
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
    pub fn push_span(&mut self, tokens: &[u32], position: usize, pages: &[PageId], num_logits: usize) -> &mut Span {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.logits_rows.extend((rows.end - num_logits) as u32..rows.end as u32);
        let pages = pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)].to_vec();
        self.spans.push_mut(Span { rows, position, pages, recurrence: Recurrence::default() })
    }

    /// A plan for a single sequence that uses pages 0, 1, 2 and so on, and state slot 0.
    pub fn single_sequence(tokens: &[u32], position: usize, num_logits: usize) -> Self {
        let pages: Vec<PageId> = (0..(position + tokens.len()).div_ceil(PAGE_TOKENS) as PageId).collect();
        let mut plan = Self::default();
        plan.push_span(tokens, position, &pages, num_logits).recurrence =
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

    /// Each row's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// The slot mapping: each row's slot in the KV cache, which is its page × [`PAGE_TOKENS`] + its offset in the page.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions().map(|position| slot(&span.pages, position)))
    }
}

/// The KV cache slot of `position` in a sequence whose page table is `pages`.
pub fn slot(pages: &[PageId], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}
