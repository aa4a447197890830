//! Paged flash attention for spans of any length. RoPE and the write to the KV cache come first.
//!
//! Attention is batch-invariant. The online softmax takes keys in blocks that start at fixed absolute positions, and a
//! masked key has probability 0 and a finite value, so it adds exactly nothing. For the same reason, skipping the
//! pages before a sliding window changes no bit.

use std::cell::RefCell;
use std::ops::Range;

use super::activations::{Activations, copy_padded};
use super::attention_metadata::{AttentionMetadata, BLOCK_PAGES, Task};
use super::kv_cache::{KEY_PANELS, KvCache, KvWriter, VALUE_DEPTH};
use super::matmul::{MicroKernel, pairs};
use super::norm::Norm;
use super::prefetch::{BurstPrefetcher, PagePrefetcher, Prefetcher};
use super::tile::{Strided, row_tiles};
use crate::backend::arithmetic::ACCUMULATOR_ROUNDER;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{CacheLine, Dot, HalfType, Kernel, LANES, Lanes, Target, Vector, prefetch_range};
use crate::backend::thread_pool::ThreadPool;
use crate::backend::{AttentionLayer, AttentionShape, PAGE_TOKENS};

const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;
/// The distance between rows of scores, in vectors.
const SCORE_STRIDE: usize = BLOCK_TOKENS / LANES + 1;
/// With at least this many tiles of queries, a task is compute-bound and prefetches in bursts.
const BURST_MIN_TILES: usize = 4;

/// The inputs of one layer's attention.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub metadata: &'a AttentionMetadata,
    pub shape: AttentionShape,
    pub layer: &'a AttentionLayer<Norm>,
    pub qkv: &'a Activations,
}

impl Attention<'_> {
    pub fn run(self, target: Target, pool: &ThreadPool, cache: &mut KvCache, output: &mut Activations) {
        let Self { metadata, shape, layer, .. } = self;
        let writer = &cache.writer(layer.cache_index);
        let write = |task: usize| {
            let (head, rows) = (task % shape.kv_heads, metadata.writes[task / shape.kv_heads].clone());
            SCRATCH.with_borrow_mut(|scratch| target.run(WriteKv { attention: self, writer, head, rows, scratch }));
        };
        pool.run(metadata.writes.len() * shape.kv_heads, write);

        let (ref output, stride) = output.reshape_shared(self.qkv.count(), shape.query_heads * shape.head_size);
        let (tasks, window) = (metadata.reads.len() * shape.kv_heads, cache.windows[layer.cache_group]);
        pool.run(tasks, |task| {
            let [task, next] = [task, (task + 1) % tasks].map(|task| metadata.task(task, layer.cache_group, window));
            let kernel = FlashAttention { attention: self, cache, task, next, output, stride };
            SCRATCH.with_borrow_mut(|scratch| target.run((&kernel, scratch)));
        });
    }

    /// Copies one head of a row of `qkv` into `values`, padded with zeros. `head` counts through the query, key, value
    /// and gate heads in that order.
    #[inline(always)]
    fn load_head(&self, row: usize, head: usize, values: &mut [Lanes]) {
        let size = self.shape.head_size;
        let stored = &self.qkv.row(row)[head * size..][..size];
        // Rows are too far apart for the hardware prefetcher, so prefetch this head two rows ahead.
        prefetch_range(stored.as_ptr().wrapping_add(2 * self.qkv.stride() * LANES).cast(), size_of_val(stored));
        copy_padded(stored, values);
    }

    /// Loads a query or key head, and applies its norm and RoPE, if the layer has them.
    #[inline(always)]
    fn load_rotated<V: Vector>(&self, row: usize, head: usize, norm: Option<&Norm>, values: &mut [Lanes]) {
        self.load_head(row, head, values);
        if let Some(norm) = norm {
            norm.apply::<V>(values);
        }
        let Some((cos, sin)) = self.layer.rotary.map(|index| &self.metadata.angles[index]) else { return };
        let half = cos.len() / self.qkv.count();
        let (cos, sin) = (&cos[row * half..][..half], &sin[row * half..][..half]);
        let (first, second) = values.as_flattened_mut()[..2 * half].split_at_mut(half);
        for i in 0..half {
            (first[i], second[i]) = (first[i] * cos[i] - second[i] * sin[i], second[i] * cos[i] + first[i] * sin[i]);
        }
    }
}

#[derive(Default)]
struct Scratch {
    head: Vec<Lanes>,
    bits: Vec<u16>,
    queries: Activations,
    scores: Activations,
    probs: Activations,
    sums: Activations,
    softmax: Vec<OnlineSoftmax>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Writes one head's keys and values to the KV cache, for rows that share a page.
struct WriteKv<'a> {
    attention: Attention<'a>,
    writer: &'a KvWriter<'a>,
    head: usize,
    rows: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Kernel for WriteKv<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { attention, head, scratch, .. } = self;
        let AttentionShape { query_heads, kv_heads, head_size, .. } = attention.shape;
        let vectors = head_size.div_ceil(LANES);
        scratch.head.resize(2 * vectors, [0.0; LANES]);
        scratch.bits.resize(2 * vectors * LANES, 0);
        let (limit, slots) = (D::FORMAT.largest_finite(), &attention.metadata.slots[attention.layer.cache_group]);
        let key_norm = attention.layer.norms.as_ref().map(|norms| &norms.key);
        for row in self.rows {
            let (key, value) = scratch.head.split_at_mut(vectors);
            attention.load_rotated::<D::Vector>(row, query_heads + head, key_norm, key);
            attention.load_head(row, query_heads + kv_heads + head, value);
            if D::FORMAT == HalfType::Bf16 {
                for values in key.iter_mut().chain(&mut *value) {
                    *values = D::Vector::load(values).round_to_bf16().lanes();
                }
            }
            // A non-finite value would also corrupt the queries that mask it, because 0 * NaN is NaN. Store a zero
            // value and a NaN key instead, which affects only the queries that attend to this token.
            if !value.as_flattened().iter().fold(true, |finite, x| finite & (x.abs() <= limit)) {
                value.fill([0.0; LANES]);
                key.fill([f32::NAN; LANES]);
            }
            D::FORMAT.narrow(scratch.head.as_flattened(), &mut scratch.bits);
            let (key, value) = scratch.bits.split_at(vectors * LANES);
            // SAFETY: `AttentionMetadata::new` checked that no other range of rows writes this page, and each head of a
            // range is one task.
            unsafe { self.writer.write(slots[row], head, D::FORMAT, &key[..head_size], value) };
        }
    }
}

/// The running maximum score and softmax denominator of one query, over the blocks of keys so far.
#[derive(Clone, Copy)]
struct OnlineSoftmax {
    max: f32,
    sum: f32,
}

impl OnlineSoftmax {
    /// Turns a block's scores into unnormalised probabilities, and rescales the output `sums` to the new maximum.
    #[inline(always)]
    fn update<D: Dot>(&mut self, scores: &[Lanes], scale: f32, probs: &mut [D::Pair], sums: &mut [Lanes]) {
        let splat = D::Vector::splat;
        let mut max = splat(self.max);
        for scores in scores {
            max = D::Vector::load(scores).max(max);
        }
        let max = splat(max.reduce_max());
        let rescale = splat(self.max).sub(max).mul(splat(scale)).exp();
        let mut sum = splat(0.0);
        for (scores, probs) in scores.iter().zip(probs.as_chunks_mut().0) {
            let prob = D::Vector::load(scores).sub(max).mul(splat(scale)).exp();
            sum = sum.add(prob);
            D::to_pairs(&prob.lanes(), probs);
        }
        // A block that is wholly masked must change no bit, not even through this rounding.
        for output in if rescale.lanes()[0] == 1.0 { &mut [] } else { sums } {
            let rounder = splat(ACCUMULATOR_ROUNDER);
            *output = D::Vector::load(output).mul_add(rescale, rounder).sub(rounder).lanes();
        }
        *self = Self { max: max.lanes()[0], sum: self.sum * rescale.lanes()[0] + sum.reduce_sum() };
    }
}

/// Computes attention for all query heads that share one KV head, over a range of rows. Query `q` is head `q % group`
/// of row `q / group`.
struct FlashAttention<'a> {
    attention: Attention<'a>,
    cache: &'a KvCache,
    task: Task<'a>,
    /// The task that this thread will probably run next, whose first keys are prefetched.
    next: Task<'a>,
    output: &'a Disjoint<'a, f32>,
    stride: usize,
}

impl Kernel for (&FlashAttention<'_>, &mut Scratch) {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let (this, scratch) = self;
        this.load_queries::<D>(scratch);
        let (task, tiles) = (&this.task, row_tiles(this.queries()).len());
        let mut first = task.pages.start;
        while first < task.pages.end {
            let block = task.block(first);
            let reads = block.len() * tiles;
            let values = PagePrefetcher::<BLOCK_PAGES>::new(this.block(task, first).map(|(_, values)| values), reads);
            first = block.end;
            let next = if first < task.pages.end {
                this.block(task, first)
            } else {
                this.block(&this.next, this.next.pages.start)
            };
            let next_keys = PagePrefetcher::<BLOCK_PAGES>::new(next.map(|(keys, _)| keys), reads);
            if tiles < BURST_MIN_TILES {
                this.add_block::<D>(block, scratch, [values, next_keys]);
            } else {
                this.add_block::<D>(block, scratch, [BurstPrefetcher(values), BurstPrefetcher(next_keys)]);
            }
        }
        this.store::<D::Vector>(scratch);
    }
}

#[inline(always)]
fn pairs_of_row<D: Dot>(rows: &mut Activations, row: usize) -> &mut [D::Pair] {
    let stride = rows.stride();
    bytemuck::cast_slice_mut(&mut rows.vectors_mut()[row * stride..][..stride])
}

impl FlashAttention<'_> {
    fn queries(&self) -> usize {
        self.task.rows.len() * self.attention.shape.group()
    }

    /// Returns a query's row in the step and its query head.
    fn locate(&self, query: usize) -> (usize, usize) {
        let group = self.attention.shape.group();
        (self.task.rows.start + query / group, self.task.head * group + query % group)
    }

    /// Returns the keys and values of each page in the block that starts at a task's page `first`.
    #[inline(always)]
    fn block(&self, task: &Task, first: usize) -> impl ExactSizeIterator<Item = (&[CacheLine], &[CacheLine])> {
        let layer = self.attention.layer.cache_index;
        task.table.slice(task.block(first)).iter().map(move |&page| self.cache.read(page, layer, task.head))
    }

    #[inline(always)]
    fn load_queries<D: Dot>(&self, scratch: &mut Scratch) {
        let (queries, size) = (self.queries(), self.attention.shape.head_size);
        scratch.head.resize(size.div_ceil(LANES), [0.0; LANES]);
        scratch.queries.reshape(queries, size);
        scratch.scores.reshape(queries, BLOCK_TOKENS);
        scratch.probs.reshape(queries, BLOCK_TOKENS);
        scratch.sums.reshape(queries, size);
        scratch.sums.vectors_mut().fill([0.0; LANES]);
        scratch.softmax.clear();
        // The maximum starts finite, because a query's first block may lie wholly before its window.
        scratch.softmax.resize(queries, OnlineSoftmax { max: f32::MIN, sum: 0.0 });
        let norm = self.attention.layer.norms.as_ref().map(|norms| &norms.query);
        for query in 0..queries {
            let (row, head) = self.locate(query);
            self.attention.load_rotated::<D::Vector>(row, head, norm, &mut scratch.head);
            prefetch_range(self.output.address(row * self.stride + head * size), size * size_of::<f32>());
            let pairs = pairs_of_row::<D>(&mut scratch.queries, query).as_chunks_mut().0;
            for (values, pairs) in scratch.head.iter().zip(pairs) {
                D::to_pairs(values, pairs);
            }
        }
    }

    /// Adds one block of keys and values to the output. The block's values are prefetched during `Q·K`, and the next
    /// block's keys during `P·V`.
    #[inline(always)]
    fn add_block<D: Dot>(&self, block: Range<usize>, scratch: &mut Scratch, [values, next_keys]: [impl Prefetcher; 2]) {
        self.compute_scores::<D>(block.clone(), scratch, values);
        self.update_softmax::<D>(block.clone(), scratch);
        self.accumulate_values::<D>(block, scratch, next_keys);
    }

    #[inline(always)]
    fn compute_scores<D: Dot>(&self, block: Range<usize>, scratch: &mut Scratch, mut prefetcher: impl Prefetcher) {
        debug_assert_eq!(scratch.scores.stride(), SCORE_STRIDE);
        let depth = self.cache.layout.key_depth();
        let scores = scratch.scores.vectors_mut();
        scores.fill([0.0; LANES]);
        for (index, (keys, _)) in self.block(&self.task, block.start).enumerate() {
            for queries in row_tiles(self.queries()) {
                let kernel = MicroKernel::<D> {
                    activations: pairs::<D>(&scratch.queries).offset(queries.start, 0),
                    rows: queries.len(),
                    weights: Strided::new(keys, depth),
                    panels: KEY_PANELS,
                    depth,
                };
                let scores = &mut scores[queries.start * SCORE_STRIDE + index * KEY_PANELS..];
                kernel.add_to(scores, SCORE_STRIDE, &mut prefetcher);
            }
        }
    }

    /// Applies the causal mask and the window to a block's scores, and updates each query's online softmax.
    #[inline(always)]
    fn update_softmax<D: Dot>(&self, block: Range<usize>, scratch: &mut Scratch) {
        let (scale, sum_stride) = (self.attention.layer.scale, scratch.sums.stride());
        for (query, softmax) in scratch.softmax.iter_mut().enumerate() {
            let scores = &mut scratch.scores.vectors_mut()[query * SCORE_STRIDE..][..block.len() * KEY_PANELS];
            let position = self.task.position + query / self.attention.shape.group();
            let visible = (position + 1).saturating_sub(block.start * PAGE_TOKENS);
            if let Some(masked) = scores.as_flattened_mut().get_mut(visible..) {
                masked.fill(f32::NEG_INFINITY);
            }
            let expired = self.task.window.first_position(position).saturating_sub(block.start * PAGE_TOKENS);
            scores.as_flattened_mut()[..expired.min(block.len() * PAGE_TOKENS)].fill(f32::NEG_INFINITY);
            let sums = &mut scratch.sums.vectors_mut()[query * sum_stride..][..self.cache.layout.value_panels()];
            softmax.update::<D>(scores, scale, pairs_of_row::<D>(&mut scratch.probs, query), sums);
        }
    }

    #[inline(always)]
    fn accumulate_values<D: Dot>(&self, block: Range<usize>, scratch: &mut Scratch, mut prefetcher: impl Prefetcher) {
        let sum_stride = scratch.sums.stride();
        for (index, (_, values)) in self.block(&self.task, block.start).enumerate() {
            for queries in row_tiles(self.queries()) {
                let kernel = MicroKernel::<D> {
                    activations: pairs::<D>(&scratch.probs).offset(queries.start, index * VALUE_DEPTH),
                    rows: queries.len(),
                    weights: Strided::new(values, VALUE_DEPTH),
                    panels: self.cache.layout.value_panels(),
                    depth: VALUE_DEPTH,
                };
                let sums = &mut scratch.sums.vectors_mut()[queries.start * sum_stride..];
                kernel.add_to(sums, sum_stride, &mut prefetcher);
            }
        }
    }

    /// Applies the output gate, if the layer has one, divides by the softmax denominator, and writes the output.
    #[inline(always)]
    fn store<V: Vector>(&self, scratch: &mut Scratch) {
        let Attention { shape, layer, .. } = self.attention;
        let (size, sum_stride) = (shape.head_size, scratch.sums.stride());
        for (query, softmax) in scratch.softmax.iter().enumerate() {
            let (row, head) = self.locate(query);
            let sums = &mut scratch.sums.vectors_mut()[query * sum_stride..][..scratch.head.len()];
            if layer.has_output_gate {
                self.attention.load_head(row, shape.qkv_width() / size + head, &mut scratch.head);
                for (sum, gate) in sums.iter_mut().zip(&scratch.head) {
                    *sum = V::load(gate).sigmoid_times(V::load(sum)).lanes();
                }
            }
            let start = row * self.stride + head * size;
            // SAFETY: `AttentionMetadata::new` put each row in one range, and each head of a range is one task.
            let output = unsafe { self.output.slice(start..start + size) };
            let scale = softmax.sum.recip();
            for (output, sum) in output.iter_mut().zip(sums.as_flattened()) {
                *output = sum * scale;
            }
        }
    }
}
