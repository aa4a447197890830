//! One step of work, as plain data.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, ensure};

/// The number of tokens in a cache page.
pub const PAGE_TOKENS: usize = 32;

pub type PageId = u32;
/// A place for the recurrent state of all gated delta layers.
pub type StateId = u32;

/// The size of the cache, and bounds on every plan.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    /// Places for recurrent states, or 0 for a model without any.
    pub states: usize,
    /// The most tokens in a step.
    pub tokens: usize,
    /// The most sequences in a step.
    pub sequences: usize,
    /// The most tokens in a sequence.
    pub context: usize,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// Where the tokens are in [`Plan::tokens`].
    pub rows: Range<usize>,
    /// The position of the first token in its sequence.
    pub position: usize,
    /// The sequence's pages, through the one that holds the span's last token.
    pub pages: Vec<PageId>,
    pub recurrence: Recurrence,
}

/// Where a span's recurrent state comes from and goes to. Models without gated delta layers ignore it.
#[derive(Clone, Debug, Default)]
pub struct Recurrence {
    /// `None` at the start of a sequence.
    pub from: Option<StateId>,
    /// The state after so many of the span's tokens goes to this place. They ascend to the span's length. No other span
    /// uses these places, and only the last may be `from`.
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

/// All that varies from step to step.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The rows whose logits are wanted, ascending.
    pub wanted: Vec<u32>,
    /// Copies to make, in this order, before anything is computed.
    pub copies: Vec<PageCopy>,
}

impl Plan {
    /// Appends `tokens`, which start at `position`, and asks for the logits of the last `wanted` of them.
    pub fn push_span(&mut self, tokens: &[u32], position: usize, pages: &[PageId], wanted: usize) -> &mut Span {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.wanted.extend((rows.end - wanted) as u32..rows.end as u32);
        let pages = pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)].to_vec();
        self.spans.push_mut(Span { rows, position, pages, recurrence: Recurrence::default() })
    }

    /// A plan for a sequence that has the first pages and the first state to itself.
    pub fn alone(tokens: &[u32], position: usize, wanted: usize) -> Self {
        let pages: Vec<PageId> = (0..(position + tokens.len()).div_ceil(PAGE_TOKENS) as PageId).collect();
        let mut plan = Self::default();
        plan.push_span(tokens, position, &pages, wanted).recurrence =
            Recurrence { from: (position > 0).then_some(0), saves: vec![(tokens.len(), 0)] };
        plan
    }

    /// Checks what [`Recurrence`] promises, which kernels take on trust.
    pub fn check_recurrences(&self, states: usize) -> Result<()> {
        ensure!(self.spans.is_sorted_by(|a, b| a.rows.end <= b.rows.start), "two spans share rows");
        let mut written = HashSet::new();
        for Span { rows, recurrence: Recurrence { saves, .. }, .. } in &self.spans {
            let is_ascending = saves.is_sorted_by(|a, b| a.0 < b.0) && saves.first().is_some_and(|save| save.0 > 0);
            ensure!(
                is_ascending && saves.last().is_some_and(|save| save.0 == rows.len()),
                "a span's saves are out of order"
            );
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

    /// Each row's place in the cache: its page × [`PAGE_TOKENS`] + its offset there.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions().map(|position| slot(&span.pages, position)))
    }
}

/// The cache slot of a position in a sequence that holds `pages`.
pub fn slot(pages: &[PageId], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}
