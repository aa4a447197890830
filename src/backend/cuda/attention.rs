//! The KV cache, and the partition of a step's attention among warps. `kernels/attention.cu` explains the method.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::activations::{PADDING, View, pad_rows};
use super::gpu::{Address, Buffer, Gpu, Kernel};
use super::queue::Queue;
use crate::backend::{AttentionShape, Capacity, PAGE_TOKENS, Plan, Rotary};

/// The number of pages in a segment, which is the unit of context that gets its own softmax.
pub const SEGMENT_PAGES: usize = 4;
const TILE_QUERIES: usize = 16;
/// Contexts are split among warps (split-KV) until there are this many more jobs than tiles, which fills the GPU.
const MAX_SPLIT_JOBS: usize = 1024;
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
pub fn list_words(shape: &AttentionShape, capacity: Capacity) -> usize {
    let per_sequence = capacity.context.div_ceil(PAGE_TOKENS) + 2;
    capacity.sequences.min(capacity.tokens) * per_sequence
        + max_jobs(shape, capacity) * (size_of::<Tile>() + size_of::<Job>()) / 4
}

pub fn scratch_bytes(shape: &AttentionShape, capacity: Capacity) -> usize {
    partial_bytes(shape, capacity) + query_bytes(shape, capacity) + 4 * list_words(shape, capacity)
}

pub struct Cache {
    pub shape: AttentionShape,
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
    token_slots: Address,
    rotary: Address,
    pairs: usize,
    lists: Address,
}

impl Cache {
    pub fn new(gpu: &Arc<Gpu>, shape: AttentionShape, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            pages: Buffer::zeroed(gpu, capacity.pages * page_bytes(&shape))?,
            queries: Buffer::zeroed(gpu, query_bytes(&shape, capacity))?,
            partials: Buffer::zeroed(gpu, partial_bytes(&shape, capacity))?,
            shape,
            capacity,
        })
    }

    /// Checks the bounds that the kernels rely on, queues the page copies, and stages the step's metadata.
    pub fn begin(&self, queue: &mut Queue, plan: &Plan, rotary: &Rotary) -> Result<Step> {
        let copies: Vec<[u32; 2]> = plan.copies.iter().map(|copy| [copy.from, copy.to]).collect();
        let mut pages = plan.spans.iter().flat_map(|span| &span.pages).chain(copies.as_flattened());
        ensure!(pages.all(|&page| (page as usize) < self.capacity.pages), "a page is outside the cache");
        let Capacity { tokens, sequences, .. } = self.capacity;
        ensure!(plan.tokens.len() <= tokens && plan.spans.len() <= sequences, "the step is too large");
        ensure!(rotary.frequencies.len() <= self.shape.head_size / 2, "the rotation is wider than a head");
        if !copies.is_empty() {
            let list = [queue.list(&copies)?, copies.len() as u32];
            let arguments =
                [self.pages.address, queue.lists(), queue.array(&list, 2, 0)?, page_bytes(&self.shape) as u64 / 16];
            // SAFETY: the pages are in the cache, which outlives the step.
            unsafe { queue.launch(Kernel::CopyPages, [64, 1], 256, &arguments) };
        }
        let rows = pad_rows(plan.tokens.len());
        let token_slots: Vec<_> =
            plan.slots().zip(plan.positions()).map(|(slot, position)| [slot as u32, position as u32]).collect();
        let (tiles, jobs) = self.partition(queue, plan)?;
        let lists = [queue.list(&tiles)?, tiles.len() as u32, queue.list(&jobs)?, jobs.len() as u32];
        Ok(Step {
            rows,
            token_slots: queue.array(&token_slots, rows, [PADDING; 2])?,
            rotary: queue.array(&rotary.frequencies, rotary.frequencies.len() + 1, rotary.scale)?,
            pairs: rotary.frequencies.len(),
            lists: queue.array(&lists, lists.len(), 0)?,
        })
    }

    /// Divides the step's queries into tiles, and each tile's context into jobs. It also stages the page tables.
    fn partition(&self, queue: &mut Queue, plan: &Plan) -> Result<(Vec<Tile>, Vec<Job>)> {
        let (mut tiles, mut jobs, group) = (Vec::new(), Vec::new(), self.shape.group());
        for span in &plan.spans {
            let (pages, queries) = (queue.list(&span.pages)?, span.rows.len() * group);
            for first_query in (0..queries).step_by(TILE_QUERIES) {
                let end_query = queries.min(first_query + TILE_QUERIES);
                let page_count = (span.position + end_query.div_ceil(group)).div_ceil(PAGE_TOKENS);
                let is_split = jobs.len() - tiles.len() + page_count.div_ceil(SEGMENT_PAGES) <= MAX_SPLIT_JOBS;
                let (first_job, length) = (jobs.len(), if is_split { SEGMENT_PAGES } else { page_count });
                jobs.extend((0..page_count).step_by(length).map(|first| Job {
                    tile: tiles.len() as u32,
                    first_page: first as u32,
                    end_page: page_count.min(first + length) as u32,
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

    /// Queues one layer's attention. `norms` are the addresses of the query norm and the key norm, or null.
    pub fn attend(&self, queue: &mut Queue, step: &Step, layer: usize, norms: [Address; 2], qkv: View, output: View) {
        let AttentionShape { layers, query_heads, kv_heads, .. } = self.shape;
        let gate_width = qkv.width - self.shape.qkv_width();
        assert!(layer < layers && qkv.rows == step.rows && [0, output.width].contains(&gate_width));
        let gates = if gate_width == 0 { 0 } else { qkv.address + 4 * self.shape.qkv_width() as u64 };
        let page_values = page_bytes(&self.shape) as u64 / 2;
        let cache = self.pages.address + (layer * page_bytes(&self.shape) / layers) as u64;
        let (queries, partials, data) = (self.queries.address, self.partials.address, queue.lists());
        let head_grid = [step.rows, (query_heads + kv_heads).div_ceil(BLOCK_WARPS)];
        // To reuse a CUDA graph, the grid may depend only on the padded row count. Its warps loop over the jobs.
        let job_grid = [(step.rows * self.shape.group() / TILE_QUERIES).clamp(32, 256), kv_heads];
        let (stride, pairs, [q_norm, k_norm]) = (qkv.stride() as u64, step.pairs as u64, norms);
        let rope =
            [qkv.address, stride, step.token_slots, step.rotary, pairs, q_norm, k_norm, queries, cache, page_values];
        let attend = [data, step.lists, queries, cache, page_values, partials];
        let reduce = [data, step.lists, partials, gates, stride, output.address];
        // SAFETY: `begin` checked the plan against the capacity for which the scratch buffers were allocated, and the
        // sizes were checked above.
        unsafe {
            queue.launch(Kernel::RopeAndCache, head_grid, THREADS, &rope);
            queue.launch(Kernel::PagedAttention, job_grid, THREADS, &attend);
            queue.launch(Kernel::PagedAttentionReduce, job_grid, THREADS, &reduce);
        }
    }
}
