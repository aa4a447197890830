//! The KV cache on the GPU, and the operations of an attention layer.
//!
//! A page has a part in each of a group's layers. There, each KV head has its keys and then its values, token by token.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::attention_jobs::{Job, MIN_SEGMENT_TOKENS, Merge, Partition};
use super::device::{Buffer, Device, Properties};
use super::layer_buffers::LayerBuffers;
use super::ops::{AttentionKernel, AttentionOutput, CacheLayer, Cost, List, Location, Op, View};
use super::padding::{PADDING, pad_head, pad_rows};
use super::queue::Queue;
use crate::backend::{AttentionLayer, AttentionShape, CacheSpec, Capacity, PAGE_TOKENS, PageId, Plan, Rotary, Window};

/// There is room for this many tokens' partial results.
const MAX_PARTIAL_TOKENS: usize = 4096;
/// The window that the kernel gets for full attention, which is longer than any context.
const FULL_WINDOW: usize = 1 << 31;
const KERNELS: [AttentionKernel; 2] = [AttentionKernel::Decode, AttentionKernel::Prefill];

/// The bytes of one token's keys and values in one layer.
fn token_bytes(shape: &AttentionShape) -> usize {
    shape.kv_heads * 2 * pad_head(shape.head_size) * 2
}

/// The bytes of one page in one layer.
pub fn layer_page_bytes(shape: &AttentionShape) -> usize {
    PAGE_TOKENS * token_bytes(shape)
}

fn max_partials(shape: &AttentionShape, capacity: Capacity, device: Properties) -> usize {
    let tokens = MAX_PARTIAL_TOKENS.min(capacity.tokens * capacity.context.div_ceil(MIN_SEGMENT_TOKENS));
    (tokens * shape.group()).min(device.max_buffer_bytes / partial_bytes(shape))
}

/// A partial result has a weighted sum of values, the largest score and the sum of the weights, for each KV head.
fn partial_bytes(shape: &AttentionShape) -> usize {
    shape.kv_heads * (pad_head(shape.head_size) + 2) * 4
}

/// A kernel may read a whole tile of queries where a span has fewer.
fn query_bytes(shape: &AttentionShape, capacity: Capacity, device: Properties) -> usize {
    let tile = device.attention_tilings[AttentionKernel::Prefill as usize].queries;
    (pad_rows(capacity.tokens) * shape.query_heads + tile) * pad_head(shape.head_size) * 2
}

/// The maximum number of 32-bit words that a step stages for its page tables, copies, jobs and merges.
pub fn list_words(CacheSpec { shape, windows }: &CacheSpec, capacity: Capacity, device: Properties) -> usize {
    let sequences = capacity.sequences.min(capacity.tokens);
    let full_tables = sequences * capacity.context.div_ceil(PAGE_TOKENS);
    let tables = |window: &Window| match *window {
        Window::Full => full_tables,
        // A span reads one window and its own tokens, and both ends may lie inside a page.
        Window::Sliding(size) => full_tables
            .min(sequences * (size.min(capacity.context).div_ceil(PAGE_TOKENS) + 2) + capacity.tokens / PAGE_TOKENS),
    };
    let tile = device.attention_tilings[AttentionKernel::Prefill as usize].queries;
    let (tiles, partials) = (sequences + capacity.tokens * shape.group() / tile, max_partials(shape, capacity, device));
    let jobs_and_merges = ((tiles + partials) * size_of::<Job>() + partials / 2 * size_of::<Merge>()) / 4;
    windows.iter().map(|window| tables(window) + 2 * sequences + jobs_and_merges).sum()
}

/// The number of 32-bit words that a step stages as arrays: for each group, the headers of three lists and every row's
/// slot and position.
pub fn array_words(spec: &CacheSpec, capacity: Capacity) -> usize {
    spec.windows.len() * (6 + 2 * pad_rows(capacity.tokens))
}

pub fn scratch_bytes(spec: &CacheSpec, capacity: Capacity, device: Properties) -> usize {
    let (shape, staged_words) = (&spec.shape, list_words(spec, capacity, device) + array_words(spec, capacity));
    max_partials(shape, capacity, device) * partial_bytes(shape)
        + query_bytes(shape, capacity, device)
        + 4 * staged_words
}

pub struct Cache {
    pub shape: AttentionShape,
    windows: Vec<Window>,
    capacity: Capacity,
    pub pages: LayerBuffers,
    queries: Buffer,
    partials: Buffer,
}

/// A step's attention metadata: mostly the places to which the queue will upload it.
pub struct Step {
    rows: usize,
    groups: Vec<GroupStep>,
    /// Each rotary embedding's frequencies and scale, and its number of pairs.
    rotaries: Vec<(Location, usize)>,
}

/// The part of a [`Step`] that belongs to one group of layers. A list that is empty is `None`, and gets no operation.
struct GroupStep {
    token_slots: Location,
    jobs: [Option<(List, Cost)>; 2],
    merges: Option<(List, Cost)>,
}

impl Cache {
    pub fn new(device: &Arc<dyn Device>, CacheSpec { shape, windows }: &CacheSpec, capacity: Capacity) -> Result<Self> {
        let properties = device.properties();
        Ok(Self {
            pages: LayerBuffers::new(device, shape.layers, layer_page_bytes(shape), windows.len() * capacity.pages)?,
            queries: Buffer::zeroed(device, query_bytes(shape, capacity, properties))?,
            partials: Buffer::zeroed(device, max_partials(shape, capacity, properties) * partial_bytes(shape))?,
            shape: *shape,
            windows: windows.clone(),
            capacity,
        })
    }

    fn layer(&self, index: usize) -> CacheLayer {
        CacheLayer { at: self.pages.layer(index), page_bytes: self.pages.slot_bytes }
    }

    /// Checks the bounds that the kernels rely on, gives the step's pages their memory, queues the page copies, and
    /// stages the step's metadata. No operation may be queued yet.
    pub fn begin(&mut self, queue: &mut Queue, plan: &Plan, rotaries: &[Rotary]) -> Result<Step> {
        let Capacity { tokens, sequences, .. } = self.capacity;
        ensure!(plan.tokens.len() <= tokens && plan.spans.len() <= sequences, "the step is too large");
        let copies: Vec<[u32; 2]> = plan.copies.iter().map(|copy| [copy.from, copy.to]).collect();
        self.reserve_pages(copies.as_flattened())?;
        let groups = (0..self.windows.len()).map(|group| self.stage_group(queue, plan, group));
        let mut step =
            Step { rows: pad_rows(plan.tokens.len()), groups: groups.collect::<Result<_>>()?, rotaries: Vec::new() };
        if !copies.is_empty() {
            let (cost, copies) = (Cost::bytes(2 * copies.len() * self.pages.slot_bytes), queue.list(&copies)?);
            for cache in (0..self.shape.layers).map(|index| self.layer(index)) {
                // SAFETY: the pages are in the cache, which keeps its buffers for the rest of the step.
                unsafe { queue.push(Op::CopyPages { cache, copies }, cost) };
            }
        }
        for Rotary { frequencies, scale } in rotaries {
            ensure!(frequencies.len() <= self.shape.head_size / 2, "the rotation is wider than a head");
            step.rotaries.push((queue.array(frequencies, frequencies.len() + 1, *scale)?, frequencies.len()));
        }
        Ok(step)
    }

    fn reserve_pages(&mut self, pages: &[PageId]) -> Result<()> {
        ensure!(pages.iter().all(|&page| (page as usize) < self.pages.max_slots), "a page is outside the cache");
        self.pages.reserve(pages.iter().copied())
    }

    /// Stages a group's jobs, the parts of its page tables that they read, and each row's slot.
    fn stage_group(&mut self, queue: &mut Queue, plan: &Plan, group: usize) -> Result<GroupStep> {
        let (shape, window, mut costs) = (&{ self.shape }, self.windows[group], [Cost::default(); 2]);
        let device = queue.device.properties();
        let mut partition = Partition::new(device.attention_tilings, shape.group(), window);
        for span in &plan.spans {
            let (start, end) = (window.first_position(span.position), span.positions().end);
            let seen = start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS);
            let table =
                span.page_tables.get(group).filter(|table| table.first <= seen.start && seen.end <= table.end());
            let pages = table.context("a page table does not cover its window")?.slice(seen.clone());
            self.reserve_pages(pages)?;
            let pages = queue.append(pages)?.wrapping_sub(seen.start as u32);
            let cost = &mut costs[partition.add_span(span.rows.clone(), span.position, pages) as usize];
            let scores: usize = span.positions().map(|at| at + 1 - window.first_position(at)).sum();
            cost.bytes += (end - start) * token_bytes(shape) + 4 * span.rows.len() * shape.output_width();
            cost.operations += 4 * scores * shape.output_width();
        }
        let jobs = partition.finish(max_partials(shape, self.capacity, device));
        let mut stage_jobs = |kernel: usize| -> Result<_> {
            let list = queue.list(&jobs.by_kernel[kernel])?;
            Ok((!jobs.by_kernel[kernel].is_empty()).then_some((list, costs[kernel])))
        };
        let partials: usize = jobs.merges.iter().map(|merge| merge.count as usize).sum();
        let slots: Vec<_> =
            plan.slots(group).zip(plan.positions()).map(|(slot, at)| [slot as u32, at as u32]).collect();
        Ok(GroupStep {
            jobs: [stage_jobs(0)?, stage_jobs(1)?],
            merges: Some((queue.list(&jobs.merges)?, Cost::bytes(partials * partial_bytes(shape))))
                .filter(|_| partials > 0),
            token_slots: queue.array(&slots, pad_rows(plan.tokens.len()), [PADDING; 2])?,
        })
    }

    /// Queues one layer's attention.
    pub fn attend(&self, queue: &mut Queue, step: &Step, layer: &AttentionLayer<Buffer>, qkv: View, values: View) {
        let width = self.shape.qkv_width() + if layer.has_output_gate { values.width } else { 0 };
        assert!(layer.cache_index < self.shape.layers && (qkv.rows, qkv.width) == (step.rows, width));
        let GroupStep { token_slots, jobs, merges } = step.groups[layer.cache_group];
        let window = match self.windows[layer.cache_group] {
            Window::Full => FULL_WINDOW,
            Window::Sliding(size) => size.min(FULL_WINDOW),
        };
        let (queries, cache, scale) = (self.queries.start(), self.layer(layer.cache_index), layer.scale.into());
        let rotary = layer.rotary.map(|index| step.rotaries[index]);
        let norms = layer.norms.as_ref().map(|norms| [norms.query.start(), norms.key.start()]);
        let gates = layer.has_output_gate.then(|| (qkv.at.plus(4 * self.shape.qkv_width()), qkv.stride()));
        let output = AttentionOutput { partials: self.partials.start(), gates, values };
        let rope = Op::RopeAndCache { qkv, token_slots, rotary, norms, queries, cache };
        let attend = |(kernel, jobs): (_, Option<_>)| {
            jobs.map(|(jobs, cost)| {
                (
                    Op::Attention { kernel, jobs, has_splits: merges.is_some(), queries, cache, scale, window, output },
                    cost,
                )
            })
        };
        let ops = [(rope, Cost::bytes(6 * qkv.rows * self.shape.qkv_width()))]
            .into_iter()
            .chain(KERNELS.into_iter().zip(jobs).filter_map(attend))
            .chain(merges.map(|(merges, cost)| (Op::MergeAttention { merges, output }, cost)));
        // SAFETY: `begin` checked the plan against the capacity for which the scratch buffers were allocated, and the
        // sizes were checked above.
        ops.for_each(|(op, cost)| unsafe { queue.push(op, cost) });
    }
}
