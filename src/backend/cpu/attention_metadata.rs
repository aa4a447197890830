//! Prepares a step's plan for attention, and splits the work into tasks.

use std::ops::Range;

use super::kv_cache::KvCache;
use crate::backend::{PAGE_TOKENS, PageTable, Plan, Rotary, Span, Window};

/// The pages in one block of keys. The online softmax is updated once for each block.
pub const BLOCK_PAGES: usize = 8;
/// A task has about this many queries, which share each load of a page.
const QUERIES_PER_TASK: usize = 48;

/// What attention needs from a step's plan, prepared once for all layers and split into tasks.
pub struct AttentionMetadata {
    spans: Vec<Span>,
    /// For each group of layers, the KV cache slot of each row.
    pub slots: Vec<Vec<usize>>,
    /// For each rotary embedding, the cosines and sines of its angles, row after row.
    pub angles: Vec<(Vec<f32>, Vec<f32>)>,
    /// Ranges of rows that each write to one page.
    pub writes: Vec<Range<usize>>,
    /// Ranges of rows that attend together, each with the index of its span.
    pub reads: Vec<(usize, Range<usize>)>,
}

impl AttentionMetadata {
    pub fn new(plan: &Plan, rotaries: &[Rotary], cache: &KvCache) -> Self {
        let slots: Vec<Vec<usize>> = (0..cache.windows.len()).map(|group| plan.slots(group).collect()).collect();
        let mut writes: Vec<Range<usize>> = Vec::new();
        for Span { rows, position, .. } in &plan.spans {
            let starts = rows.clone().zip(*position..).filter(|&(row, at)| row == rows.start || at % PAGE_TOKENS == 0);
            writes.extend(starts.map(|(row, at)| row..rows.end.min(row + PAGE_TOKENS - at % PAGE_TOKENS)));
        }
        let pages = slots.iter().flat_map(|slots| writes.iter().map(|run| slots[run.start] / PAGE_TOKENS));
        let mut pages: Vec<usize> = pages.collect();
        pages.sort_unstable();
        assert!(pages.is_sorted_by(|a, b| a < b), "two spans write to one page");
        assert!(plan.spans.is_sorted_by(|a, b| a.rows.end <= b.rows.start), "two spans share rows");

        let tokens = QUERIES_PER_TASK.div_ceil(cache.layout.0.group());
        let mut reads = Vec::new();
        for (index, Span { rows, .. }) in plan.spans.iter().enumerate() {
            reads.extend(rows.clone().step_by(tokens).map(|start| (index, start..rows.end.min(start + tokens))));
        }
        let angles = rotaries.iter().map(|rotary| rotary.table(plan.positions())).collect();
        Self { spans: plan.spans.clone(), slots, angles, writes, reads }
    }

    pub fn task(&self, number: usize, group: usize, window: Window) -> Task<'_> {
        let (span, rows) = self.reads[number % self.reads.len()].clone();
        let span = &self.spans[span];
        let position = span.position + rows.start - span.rows.start;
        let pages = window.first_page(position)..(position + rows.len()).div_ceil(PAGE_TOKENS);
        Task { head: number / self.reads.len(), rows, position, window, pages, table: &span.page_tables[group] }
    }
}

/// The unit of parallel work: one KV head and a range of rows.
pub struct Task<'a> {
    pub head: usize,
    pub rows: Range<usize>,
    /// The first row's position in its sequence.
    pub position: usize,
    pub window: Window,
    /// The indices in the sequence of the pages that any of the rows attends to.
    pub pages: Range<usize>,
    pub table: &'a PageTable,
}

impl Task<'_> {
    /// The task's pages from `first` to the end of that page's block.
    pub fn block(&self, first: usize) -> Range<usize> {
        first..self.pages.end.min((first + 1).next_multiple_of(BLOCK_PAGES))
    }
}
