//! Routing replay: keeps the experts that each token was routed to, until they are sent to the client.
//!
//! A *row* is the expert ids of one token, with the shape `[layers, top k]`.

use super::output::TokenOutput;
use crate::backend::{ExpertId, PAGE_TOKENS, PageCopy, PageId, PageTable};

/// The rows of the tokens in the KV cache, so that a hit in the prefix cache can report them too. They are stored by
/// the pages of the first group of layers.
pub struct RouteCache {
    /// The number of ids in a row. It is 0 if the model records none.
    pub row_len: usize,
    pages: Vec<Box<[ExpertId]>>,
}

impl RouteCache {
    pub fn new(row_len: usize) -> Self {
        Self { row_len, pages: Vec::new() }
    }

    pub fn page(&self, id: PageId) -> &[ExpertId] {
        &self.pages[id as usize]
    }

    fn page_mut(&mut self, id: usize) -> &mut [ExpertId] {
        self.pages.resize(self.pages.len().max(id + 1), Box::default());
        if self.pages[id].is_empty() {
            self.pages[id] = vec![0; PAGE_TOKENS * self.row_len].into();
        }
        &mut self.pages[id]
    }

    /// Stores the rows of consecutive tokens, from `position` on.
    pub fn write(&mut self, table: &PageTable, position: usize, rows: &[ExpertId]) {
        for (row, position) in rows.chunks(self.row_len).zip(position..) {
            let slot = table.slot(position);
            self.page_mut(slot / PAGE_TOKENS)[slot % PAGE_TOKENS * row.len()..][..row.len()].copy_from_slice(row);
        }
    }

    /// Stores the rows of a whole page. `rows` may also be empty.
    pub fn write_page(&mut self, id: PageId, rows: &[ExpertId]) {
        if !rows.is_empty() {
            self.page_mut(id as usize).copy_from_slice(rows);
        }
    }

    pub fn copy_page(&mut self, PageCopy { from, to }: PageCopy) {
        if self.row_len > 0 {
            let rows = self.page(from).to_vec();
            self.write_page(to, &rows);
        }
    }
}

/// The rows that a sequence has collected for its client, and not sent yet.
#[derive(Clone)]
pub struct UnsentRoutes {
    row_len: usize,
    /// The position of the next row to collect. Earlier rows are ignored when a preempted sequence computes them again.
    pub next: usize,
    rows: Vec<ExpertId>,
}

impl UnsentRoutes {
    pub fn new(start: usize, row_len: usize) -> Self {
        Self { row_len, next: start, rows: Vec::new() }
    }

    /// Collects the rows of consecutive tokens from `position` on, in a sequence of `length` tokens.
    pub fn collect(&mut self, position: usize, rows: &[ExpertId], length: usize) {
        let rows = rows.get((self.next - position) * self.row_len..).unwrap_or_default();
        // A prompt's rows are allocated at once, and take exactly the memory that its request has reserved.
        self.rows.reserve_exact(rows.len().max(length.saturating_sub(self.next) * self.row_len));
        self.rows.extend(rows);
        self.next += rows.len() / self.row_len;
    }

    pub fn take_all(&mut self) -> Vec<ExpertId> {
        std::mem::take(&mut self.rows)
    }

    /// Gives each token of a step the row that it was sampled after. The remaining rows are those of rejected drafts.
    pub fn attach(&mut self, outputs: &mut [TokenOutput]) {
        let (mut rows, tokens) =
            (self.rows.chunks(self.row_len), outputs.iter_mut().flat_map(|output| &mut output.token));
        tokens.zip(&mut rows).for_each(|(token, row)| token.routes = row.to_vec());
        self.next -= rows.len();
        self.rows.clear();
    }

    /// Drops the unsent rows, so that they are collected again.
    pub fn restart(&mut self) {
        self.next -= self.rows.len() / self.row_len;
        self.rows.clear();
    }
}
