//! Divides a step's attention into jobs that fill the GPU.
//!
//! A context consists of segments at absolute positions. Each has a softmax of its own, and they are merged from first
//! to last. A tile of queries may run as one job. Or its first job takes some segments, each later segment gets a job
//! of its own (split-KV), and a merge follows. The order of the merges is the same either way, and so are the bits.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::ops::AttentionKernel;
use super::padding::PADDING;
use crate::backend::{PAGE_TOKENS, Window};

pub const MIN_SEGMENT_PAGES: usize = 4;
pub const MIN_SEGMENT_TOKENS: usize = MIN_SEGMENT_PAGES * PAGE_TOKENS;
/// Segments grow with the position, so that a long context has few partial results. This many lie between two powers of
/// two.
pub const SEGMENTS_PER_DOUBLING: usize = 32;

/// The length of the segment that holds `position`, which is a power of two and divides the segment's start. Segments
/// stop growing where the window does.
fn segment_length(position: usize, window: Window) -> usize {
    let seen = if let Window::Sliding(size) = window { position.min(size) } else { position };
    (1 << seen.max(MIN_SEGMENT_TOKENS * SEGMENTS_PER_DOUBLING).ilog2()) / SEGMENTS_PER_DOUBLING
}

/// What one attention kernel needs of its jobs.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The most queries in a job.
    pub queries: usize,
    /// The number of jobs that keep the GPU busy. Each job runs once for each KV head.
    pub parallel_jobs: usize,
    /// The fewest positions that a tile's first job is left with.
    pub min_positions: usize,
}

/// The tiling of each [`AttentionKernel`], in the order of its variants.
pub type Tilings = [Tiling; 2];

/// A tile of one span's queries that share a KV head, and the positions that it reads. Query `q` of a step is head
/// `q % group` of row `q / group`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub first_query: u32,
    pub queries: u32,
    /// What to add to a row to get its position, modulo 2³².
    pub row_to_position: u32,
    /// Page `p` of the sequence is at `pages + p` in the step's data, modulo 2³², since a table may start after page 0.
    pub pages: u32,
    pub start: u32,
    pub end: u32,
    /// The partial result of the first query, which the others' follow. It is `PADDING` if the job is the whole tile,
    /// and writes the output itself.
    pub partial: u32,
}

impl Job {
    /// Where a tile is split, if its first job takes at least `quota` positions: at the start of each later segment.
    /// Splitting off a single segment would not repay the merge.
    fn cuts(&self, quota: usize, window: Window) -> impl Iterator<Item = usize> {
        let next_cut = move |position: usize| position.next_multiple_of(segment_length(position, window));
        let (first, end) = (next_cut(self.start as usize + quota), self.end as usize);
        let first = Some(first).filter(|first| next_cut(first + 1) < end);
        std::iter::successors(first, move |cut| Some(next_cut(cut + 1))).take_while(move |&cut| cut < end)
    }

    /// The number of partial results that each of a tile's queries gets.
    fn partials(&self, quota: usize, window: Window) -> usize {
        let cuts = self.cuts(quota, window).count();
        if cuts == 0 { 0 } else { cuts + 1 }
    }
}

/// Merges `count` partial results of a query, which are `stride` apart.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    pub query: u32,
    pub partial: u32,
    pub stride: u32,
    pub count: u32,
}

#[derive(Default)]
pub struct Jobs {
    /// The jobs of each [`AttentionKernel`], the longest first.
    pub by_kernel: [Vec<Job>; 2],
    pub merges: Vec<Merge>,
}

/// Collects a step's tiles.
pub struct Partition {
    tilings: Tilings,
    group: usize,
    window: Window,
    tiles: [Vec<Job>; 2],
}

impl Partition {
    /// `group` is the number of query heads for each KV head.
    pub fn new(tilings: Tilings, group: usize, window: Window) -> Self {
        Self { tilings, group, window, tiles: Default::default() }
    }

    /// Adds a span that starts at `position`, and returns the kernel that will run it. For `pages`, see [`Job`].
    pub fn add_span(&mut self, rows: Range<usize>, position: usize, pages: u32) -> AttentionKernel {
        let queries = rows.start * self.group..rows.end * self.group;
        let is_short = queries.len() <= self.tilings[AttentionKernel::Decode as usize].queries;
        let kernel = if is_short { AttentionKernel::Decode } else { AttentionKernel::Prefill };
        let size = self.tilings[kernel as usize].queries;
        let position_of = |query: usize| position + query / self.group - rows.start;
        for first in queries.clone().step_by(size) {
            let count = size.min(queries.end - first);
            self.tiles[kernel as usize].push(Job {
                first_query: first as u32,
                queries: count as u32,
                row_to_position: position.wrapping_sub(rows.start) as u32,
                pages,
                start: self.window.first_position(position_of(first)) as u32,
                end: position_of(first + count - 1) as u32 + 1,
                partial: PADDING,
            });
        }
        kernel
    }

    /// Splits the tiles that are longer than an even share of the step's work, with up to `max_partials` partial
    /// results.
    pub fn finish(self, max_partials: usize) -> Jobs {
        let mut quotas = [0, 1].map(|kernel| {
            let positions: usize = self.tiles[kernel].iter().map(|tile| (tile.end - tile.start) as usize).sum();
            positions.div_ceil(self.tilings[kernel].parallel_jobs).max(self.tilings[kernel].min_positions)
        });
        loop {
            let partials = [0, 1].map(|kernel| -> usize {
                let of_tile = |tile: &Job| tile.partials(quotas[kernel], self.window) * tile.queries as usize;
                self.tiles[kernel].iter().map(of_tile).sum()
            });
            if partials[0] + partials[1] <= max_partials {
                break;
            }
            let quota = &mut quotas[usize::from(partials[1] >= partials[0])];
            *quota += quota.div_ceil(4);
        }
        let (mut jobs, mut partial) = (Jobs::default(), 0);
        for ((tiles, quota), list) in self.tiles.iter().zip(quotas).zip(&mut jobs.by_kernel) {
            for &tile in tiles {
                let count = tile.partials(quota, self.window) as u32;
                if count == 0 {
                    list.push(tile);
                    continue;
                }
                let merge =
                    |at| Merge { query: tile.first_query + at, partial: partial + at, stride: tile.queries, count };
                jobs.merges.extend((0..tile.queries).map(merge));
                let mut start = tile.start;
                for end in tile.cuts(quota, self.window).map(|cut| cut as u32).chain([tile.end]) {
                    list.push(Job { start, end, partial, ..tile });
                    (start, partial) = (end, partial + tile.queries);
                }
            }
            list.sort_by_key(|job| Reverse(job.end - job.start));
        }
        jobs
    }
}
