//! One step of work, as plain data.

use std::ops::Range;

/// The number of tokens in a cache page.
pub const PAGE_TOKENS: usize = 32;

pub type PageId = u32;

/// The size of the cache, and bounds on every plan.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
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
    pub fn push_span(&mut self, tokens: &[u32], position: usize, pages: &[PageId], wanted: usize) {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.wanted.extend((rows.end - wanted) as u32..rows.end as u32);
        let pages = pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)].to_vec();
        self.spans.push(Span { rows, position, pages });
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
