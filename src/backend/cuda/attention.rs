//! The KV cache, and the partition of a step's attention among warps. `kernels/attention.cu` explains the method.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::activations::{PADDING, View, pad_rows};
use super::gpu::{Address, Buffer, Gpu, Kernel, float_argument};
use super::queue::Queue;
use crate::backend::{AttentionLayer, AttentionShape, CacheSpec, Capacity, PAGE_TOKENS, PageId, Plan, Rotary, Window};

/// The number of pages in a segment, which is the unit of context that gets its own softmax.
pub const SEGMENT_PAGES: usize = 4;
const TILE_QUERIES: usize = 16;
/// Contexts are split among warps (split-KV) until there are this many more jobs than tiles, which fills the GPU.
const MAX_SPLIT_JOBS: usize = 1024;
/// The window that the kernel gets for full attention, which is longer than any context.
const FULL_WINDOW: usize = 1 << 31;
const BLOCK_WARPS: usize = 4;
const THREADS: usize = 32 * BLOCK_WARPS;

/// Mirrors `Tile` in `kernels/attention.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    span_row: u32,
    span_position: u32,
    pages: u32,
    first_query: u32,
    queries: u32,
    first_job: u32,
    jobs: u32,
}

/// Mirrors `Job` in `kernels/attention.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    tile: u32,
    first_page: u32,
    end_page: u32,
}

pub fn page_bytes(shape: &AttentionShape) -> usize {
    shape.layers * shape.kv_heads * 2 * PAGE_TOKENS * shape.head_size * 2
}

fn max_jobs(shape: &AttentionShape, capacity: Capacity) -> usize {
    capacity.sequences.min(capacity.tokens) + capacity.tokens * shape.group() / TILE_QUERIES + MAX_SPLIT_JOBS
}

fn partial_bytes(shape: &AttentionShape, capacity: Capacity) -> usize {
    max_jobs(shape, capacity) * shape.kv_heads * TILE_QUERIES * (shape.head_size + 4) * 4
}

fn query_bytes(shape: &AttentionShape, capacity: Capacity) -> usize {
    pad_rows(capacity.tokens) * shape.output_width() * 2
}

/// The maximum number of 32-bit words that a step stages for its page tables, copies, tiles and jobs.
pub fn list_words(CacheSpec { shape, windows }: &CacheSpec, capacity: Capacity) -> usize {
    let sequences = capacity.sequences.min(capacity.tokens);
    let full_tables = sequences * capacity.context.div_ceil(PAGE_TOKENS);
    let tables = |window: &Window| match *window {
        Window::Full => full_tables,
        // A span reads one window and its own tokens, and both ends may lie inside a page.
        Window::Sliding(size) => full_tables
            .min(sequences * (size.min(capacity.context).div_ceil(PAGE_TOKENS) + 2) + capacity.tokens / PAGE_TOKENS),
    };
    let copies_and_jobs = 2 * sequences + max_jobs(shape, capacity) * (size_of::<Tile>() + size_of::<Job>()) / 4;
    windows.iter().map(|window| tables(window) + copies_and_jobs).sum()
}

/// The number of 32-bit words that a step stages as arrays: for each group, its `Lists` and every row's `TokenSlot`.
pub fn array_words(spec: &CacheSpec, capacity: Capacity) -> usize {
    spec.windows.len() * (4 + 2 * pad_rows(capacity.tokens))
}

pub fn scratch_bytes(spec: &CacheSpec, capacity: Capacity) -> usize {
    let staged_words = list_words(spec, capacity) + array_words(spec, capacity);
    partial_bytes(&spec.shape, capacity) + query_bytes(&spec.shape, capacity) + 4 * staged_words
}

pub struct Cache {
    pub shape: AttentionShape,
    windows: Vec<Window>,
    capacity: Capacity,
    /// The pages start zeroed, because a masked slot's value is still multiplied by its zero weight, and must be
    /// finite.
    pages: Buffer,
    queries: Buffer,
    partials: Buffer,
}

/// A step's attention metadata: mostly the device addresses to which the queue will upload it.
pub struct Step {
    rows: usize,
    groups: Vec<GroupStep>,
    /// The address of each rotary embedding's frequencies and scale, and its number of pairs.
    rotaries: Vec<(Address, u64)>,
}

/// The part of a [`Step`] that belongs to one group of layers.
#[derive(Clone, Copy)]
struct GroupStep {
    token_slots: Address,
    lists: Address,
}

impl Cache {
    pub fn new(gpu: &Arc<Gpu>, CacheSpec { shape, windows }: &CacheSpec, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            pages: Buffer::zeroed(gpu, windows.len() * capacity.pages * page_bytes(shape))?,
            queries: Buffer::zeroed(gpu, query_bytes(shape, capacity))?,
            partials: Buffer::zeroed(gpu, partial_bytes(shape, capacity))?,
            shape: *shape,
            windows: windows.clone(),
            capacity,
        })
    }

    /// Checks the bounds that the kernels rely on, queues the page copies, and stages the step's metadata.
    pub fn begin(&self, queue: &mut Queue, plan: &Plan, rotaries: &[Rotary]) -> Result<Step> {
        let Capacity { tokens, sequences, .. } = self.capacity;
        ensure!(plan.tokens.len() <= tokens && plan.spans.len() <= sequences, "the step is too large");
        let copies: Vec<[u32; 2]> = plan.copies.iter().map(|copy| [copy.from, copy.to]).collect();
        self.check_pages(copies.as_flattened())?;
        if !copies.is_empty() {
            let list = [queue.list(&copies)?, copies.len() as u32];
            let arguments =
                [self.pages.address, queue.lists(), queue.array(&list, 2, 0)?, page_bytes(&self.shape) as u64 / 16];
            // SAFETY: the pages are in the cache, which outlives the step.
            unsafe { queue.launch(Kernel::CopyPages, [64, 1], 256, &arguments) };
        }
        let mut step = Step { rows: pad_rows(plan.tokens.len()), groups: Vec::new(), rotaries: Vec::new() };
        for group in 0..self.windows.len() {
            let (tiles, jobs) = self.partition(queue, plan, group)?;
            let lists = [queue.list(&tiles)?, tiles.len() as u32, queue.list(&jobs)?, jobs.len() as u32];
            let token_slots: Vec<_> =
                plan.slots(group).zip(plan.positions()).map(|(slot, at)| [slot as u32, at as u32]).collect();
            step.groups.push(GroupStep {
                token_slots: queue.array(&token_slots, step.rows, [PADDING; 2])?,
                lists: queue.array(&lists, lists.len(), 0)?,
            });
        }
        for Rotary { frequencies, scale } in rotaries {
            ensure!(frequencies.len() <= self.shape.head_size / 2, "the rotation is wider than a head");
            step.rotaries.push((queue.array(frequencies, frequencies.len() + 1, *scale)?, frequencies.len() as u64));
        }
        Ok(step)
    }

    fn check_pages(&self, pages: &[PageId]) -> Result<()> {
        let count = self.windows.len() * self.capacity.pages;
        ensure!(pages.iter().all(|&page| (page as usize) < count), "a page is outside the cache");
        Ok(())
    }

    /// Divides the step's queries into tiles, and the pages that each tile sees in `cache_group` into jobs. It also
    /// stages those parts of the page tables.
    fn partition(&self, queue: &mut Queue, plan: &Plan, cache_group: usize) -> Result<(Vec<Tile>, Vec<Job>)> {
        let (mut tiles, mut jobs) = (Vec::new(), Vec::new());
        let (group, window) = (self.shape.group(), self.windows[cache_group]);
        let pages_seen = |at: Range<usize>| window.first_page(at.start)..at.end.div_ceil(PAGE_TOKENS);
        for span in &plan.spans {
            let seen = pages_seen(span.positions());
            let table = span.page_tables.get(cache_group);
            let table = table.filter(|table| table.first <= seen.start && seen.end <= table.end());
            let pages = table.context("a page table does not cover its window")?.slice(seen.clone());
            self.check_pages(pages)?;
            let (pages, queries) = (queue.list(pages)?.wrapping_sub(seen.start as u32), span.rows.len() * group);
            for first_query in (0..queries).step_by(TILE_QUERIES) {
                let end_query = queries.min(first_query + TILE_QUERIES);
                let seen = pages_seen(span.position + first_query / group..span.position + end_query.div_ceil(group));
                let segments = seen.start / SEGMENT_PAGES..seen.end.div_ceil(SEGMENT_PAGES);
                let is_split = jobs.len() - tiles.len() + segments.len() <= MAX_SPLIT_JOBS;
                let (first_job, length) = (jobs.len(), if is_split { 1 } else { segments.len() });
                jobs.extend(segments.step_by(length).map(|first| Job {
                    tile: tiles.len() as u32,
                    first_page: seen.start.max(first * SEGMENT_PAGES) as u32,
                    end_page: seen.end.min((first + length) * SEGMENT_PAGES) as u32,
                }));
                tiles.push(Tile {
                    span_row: span.rows.start as u32,
                    span_position: span.position as u32,
                    pages,
                    first_query: first_query as u32,
                    queries: (end_query - first_query) as u32,
                    first_job: first_job as u32,
                    jobs: (jobs.len() - first_job) as u32,
                });
            }
        }
        Ok((tiles, jobs))
    }

    /// Queues one layer's attention.
    pub fn attend(&self, queue: &mut Queue, step: &Step, layer: &AttentionLayer<Buffer>, qkv: View, output: View) {
        let AttentionShape { layers, query_heads, kv_heads, .. } = self.shape;
        let width = self.shape.qkv_width() + if layer.has_output_gate { output.width } else { 0 };
        assert!(layer.cache_index < layers && (qkv.rows, qkv.width) == (step.rows, width));
        let gates = if layer.has_output_gate { qkv.address + 4 * self.shape.qkv_width() as u64 } else { 0 };
        let GroupStep { token_slots, lists } = step.groups[layer.cache_group];
        let window = match self.windows[layer.cache_group] {
            Window::Full => FULL_WINDOW,
            Window::Sliding(size) => size.min(FULL_WINDOW),
        };
        let (rotary, pairs) = layer.rotary.map_or((0, 0), |index| step.rotaries[index]);
        let [q_norm, k_norm] = layer.norms.as_ref().map_or([0; 2], |norms| [norms.query.address, norms.key.address]);
        let (page_values, stride) = (page_bytes(&self.shape) as u64 / 2, qkv.stride() as u64);
        let cache = self.pages.address + (layer.cache_index * page_bytes(&self.shape) / layers) as u64;
        let (queries, partials, data) = (self.queries.address, self.partials.address, queue.lists());
        let head_grid = [step.rows, (query_heads + kv_heads).div_ceil(BLOCK_WARPS)];
        // To reuse a CUDA graph, the grid may depend only on the padded row count. Its warps loop over the jobs.
        let job_grid = [(step.rows * self.shape.group() / TILE_QUERIES).clamp(32, 256), kv_heads];
        let rope = [qkv.address, stride, token_slots, rotary, pairs, q_norm, k_norm, queries, cache, page_values];
        let attend = [data, lists, queries, cache, page_values, float_argument(layer.scale), window as u64, partials];
        let reduce = [data, lists, partials, gates, stride, output.address];
        // SAFETY: `begin` checked the plan against the capacity for which the scratch buffers were allocated, and the
        // sizes were checked above.
        unsafe {
            queue.launch(Kernel::RopeAndCache, head_grid, THREADS, &rope);
            queue.launch(Kernel::PagedAttention, job_grid, THREADS, &attend);
            queue.launch(Kernel::PagedAttentionReduce, job_grid, THREADS, &reduce);
        }
    }
}
