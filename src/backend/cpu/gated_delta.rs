//! Gated DeltaNet layers. One task runs one value head of one span token by token, so the results do not depend on how
//! a sequence is split into steps.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;

use super::activations::{Activations, copy_padded};
use super::memory::MappedLines;
use super::norm::Norm;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::gated_delta::L2_NORM_EPSILON;
use crate::backend::simd::{Dot, Isa, Kernel, LANES, Lanes, Vector, prefetch_l2};
use crate::backend::thread_pool::ThreadPool;
use crate::backend::{DeltaShape, Plan, Recurrence, StateId, StoredDelta};

/// The tokens that are applied to a few columns of the state matrix while those columns are in the L1 cache.
const CHUNK_TOKENS: usize = 32;

/// The layout of a recurrent state. All sizes are in vectors. Each head has its convolution state (the last inputs),
/// followed by its state matrix in panels of 16 value columns.
#[derive(Clone, Copy)]
pub struct Layout(pub DeltaShape);

impl Layout {
    fn key(self) -> usize {
        self.0.key_size.div_ceil(LANES)
    }

    fn value(self) -> usize {
        self.0.value_size.div_ceil(LANES)
    }

    /// The size of one token's query, key and value together.
    fn token(self) -> usize {
        2 * self.key() + self.value()
    }

    fn conv_state(self) -> usize {
        (self.0.conv_kernel_size - 1) * self.token()
    }

    fn head(self) -> usize {
        self.conv_state() + self.value() * self.0.key_size
    }

    pub fn state(self) -> usize {
        self.0.layers * self.0.value_heads * self.head()
    }

    pub fn whole(self, state: StateId) -> Range<usize> {
        state as usize * self.state()..(state as usize + 1) * self.state()
    }

    fn range(self, state: StateId, layer: usize, head: usize) -> Range<usize> {
        let start = state as usize * self.state() + (layer * self.0.value_heads + head) * self.head();
        start..start + self.head()
    }

    /// Copies one head's query, key and value out of a row of channels, and pads each to whole vectors.
    #[inline(always)]
    fn gather(self, row: &[f32], head: usize, token: &mut [Lanes]) {
        let (query, rest) = token.split_at_mut(self.key());
        let (key, value) = rest.split_at_mut(self.key());
        for (columns, part) in self.0.columns(head).into_iter().zip([query, key, value]) {
            copy_padded(&row[columns], part);
        }
    }
}

pub struct Weights {
    /// The convolution's weights, ordered by head and then by tap.
    convolution: Vec<Lanes>,
    rates: Vec<f32>,
    dt_biases: Vec<f32>,
    norm: Norm,
}

impl Weights {
    pub fn load(shape: &DeltaShape, stored: &StoredDelta) -> Result<Self> {
        let (layout, by_channel) = (Layout(*shape), stored.convolution.values()?);
        let by_tap: Vec<Vec<f32>> = (0..shape.conv_kernel_size)
            .map(|tap| by_channel[tap..].iter().step_by(shape.conv_kernel_size).copied().collect())
            .collect();
        let mut convolution = vec![[0.0; LANES]; shape.value_heads * shape.conv_kernel_size * layout.token()];
        for (index, token) in convolution.chunks_mut(layout.token()).enumerate() {
            layout.gather(&by_tap[index % shape.conv_kernel_size], index / shape.conv_kernel_size, token);
        }
        let norm = Norm::new(&stored.norm.values()?, stored.epsilon);
        Ok(Self { convolution, rates: stored.rates()?, dt_biases: stored.dt_bias.values()?, norm })
    }
}

pub struct States {
    pub vectors: MappedLines,
    pub layout: Layout,
    count: usize,
    spans: Vec<(Range<usize>, Recurrence)>,
}

impl States {
    pub fn new(shape: DeltaShape, count: usize) -> Result<Self> {
        let layout = Layout(shape);
        Ok(Self { vectors: MappedLines::zeroed(count * layout.state())?, layout, count, spans: Vec::new() })
    }

    pub fn begin(&mut self, plan: &Plan) -> Result<()> {
        plan.check_recurrences(self.count)?;
        self.spans = plan.spans.iter().map(|span| (span.rows.clone(), span.recurrence.clone())).collect();
        Ok(())
    }

    pub fn run(
        &mut self,
        isa: Isa,
        pool: &ThreadPool,
        layer: usize,
        weights: &Weights,
        input: &Activations,
        output: &mut Activations,
    ) {
        let Self { layout, ref spans, .. } = *self;
        let heads = layout.0.value_heads;
        let states = &Disjoint::new(bytemuck::cast_slice_mut::<_, Lanes>(&mut self.vectors));
        let (ref output, stride) = output.reshape_shared(input.count(), layout.0.output_width());
        pool.run(spans.len() * heads, |task| {
            let ((rows, Recurrence { from, saves }), head) = (&spans[task / heads], task % heads);
            let (range, last) = (|state| layout.range(state, layer, head), saves[saves.len() - 1].1);
            // SAFETY: `begin` checked that only this span uses the states that it saves, and each head is one task.
            let state = unsafe { states.slice(range(last)) };
            match *from {
                // SAFETY: `begin` checked that no span writes this state.
                Some(from) if from != last => state.copy_from_slice(unsafe { states.shared(range(from)) }),
                Some(_) => {}
                None => state.fill([0.0; LANES]),
            }
            let mut done = rows.start;
            for &(count, id) in saves {
                for start in (done..rows.start + count).step_by(CHUNK_TOKENS) {
                    let rows = start..(rows.start + count).min(start + CHUNK_TOKENS);
                    let chunk = Chunk { layout, weights, input, head, rows, output, stride };
                    SCRATCH.with_borrow_mut(|scratch| isa.run((&chunk, &mut *state, scratch)));
                }
                done = rows.start + count;
                if id != last {
                    // SAFETY: `begin` checked that only this span uses the states that it saves.
                    unsafe { states.slice(range(id)) }.copy_from_slice(state);
                }
            }
        });
    }
}

#[derive(Default)]
struct Scratch {
    /// The convolution's input: its saved state, followed by the chunk's tokens.
    window: Vec<Lanes>,
    /// Each token's query, key and value after the convolution. The value is later replaced by the output.
    tokens: Vec<Lanes>,
    /// Each token's decay factor and beta, the strength with which it writes to the state.
    decay_beta: Vec<(f32, f32)>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Consecutive tokens of one head, at most [`CHUNK_TOKENS`] of them.
struct Chunk<'a> {
    layout: Layout,
    weights: &'a Weights,
    input: &'a Activations,
    head: usize,
    rows: Range<usize>,
    output: &'a Disjoint<'a, f32>,
    stride: usize,
}

impl Kernel for (&Chunk<'_>, &mut [Lanes], &mut Scratch) {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let (chunk, state, scratch) = self;
        let (conv_state, matrix) = state.split_at_mut(chunk.layout.conv_state());
        chunk.convolve::<D::Vector>(conv_state, scratch);
        chunk.compute_decay_beta(scratch);
        let mut panel = 0;
        while panel < chunk.layout.value() {
            panel += match const { D::Vector::REGISTERS > 16 } && panel + 2 <= chunk.layout.value() {
                true => chunk.scan::<D::Vector, 2>(matrix, panel, scratch),
                false => chunk.scan::<D::Vector, 1>(matrix, panel, scratch),
            };
        }
        chunk.store::<D::Vector>(scratch);
    }
}

/// Scales a vector so that its L2 norm is `length`.
#[inline(always)]
fn l2_normalize<V: Vector>(vectors: &mut [Lanes], length: f32) {
    let mut squares = V::splat(0.0);
    for values in &*vectors {
        squares = V::load(values).mul_add(V::load(values), squares);
    }
    let scale = V::splat(length / (squares.reduce_sum() + L2_NORM_EPSILON).sqrt());
    for values in vectors {
        *values = V::load(values).mul(scale).lanes();
    }
}

impl Chunk<'_> {
    /// Applies the causal convolution and SiLU, normalises queries and keys, and updates the convolution state.
    #[inline(always)]
    fn convolve<V: Vector>(&self, conv_state: &mut [Lanes], Scratch { window, tokens, .. }: &mut Scratch) {
        let (layout, width, conv_kernel_size) = (self.layout, self.layout.token(), self.layout.0.conv_kernel_size);
        tokens.resize(self.rows.len() * width, [0.0; LANES]);
        window.resize(conv_state.len() + tokens.len(), [0.0; LANES]);
        window[..conv_state.len()].copy_from_slice(conv_state);
        for (row, token) in self.rows.clone().zip(window[conv_state.len()..].chunks_mut(width)) {
            layout.gather(self.input.row(row), self.head, token);
        }
        conv_state.copy_from_slice(&window[tokens.len()..]);
        let weights = &self.weights.convolution[self.head * conv_kernel_size * width..][..conv_kernel_size * width];
        for (index, token) in tokens.chunks_mut(width).enumerate() {
            let inputs = &window[index * width..][..weights.len()];
            for (at, values) in token.iter_mut().enumerate() {
                let mut sum = V::splat(0.0);
                for tap in 0..conv_kernel_size {
                    sum = V::load(&inputs[tap * width + at]).mul_add(V::load(&weights[tap * width + at]), sum);
                }
                *values = sum.silu().lanes();
            }
            l2_normalize::<V>(&mut token[..layout.key()], (layout.0.key_size as f32).sqrt().recip());
            l2_normalize::<V>(&mut token[layout.key()..2 * layout.key()], 1.0);
        }
    }

    #[inline(always)]
    fn compute_decay_beta(&self, scratch: &mut Scratch) {
        let Self { layout: Layout(shape), weights, head, .. } = *self;
        scratch.decay_beta.clear();
        for row in self.rows.clone() {
            let scalars = &self.input.row(row)[shape.channels() + shape.output_width()..];
            let dt = scalars[shape.value_heads + head] + weights.dt_biases[head];
            let softplus = dt.max(0.0) + libm::log1pf(libm::expf(-dt.abs()));
            let beta = (1.0 + libm::expf(-scalars[head])).recip();
            scratch.decay_beta.push((libm::expf(weights.rates[head] * softplus), beta));
        }
    }

    /// Applies the delta rule for all of the chunk's tokens to `P` panels of the state matrix, and returns `P`. The
    /// pass that updates the state for one token also computes `kv_mem`, which is `key·state`, for the next token.
    #[inline(always)]
    fn scan<V: Vector, const P: usize>(&self, matrix: &mut [Lanes], panel: usize, scratch: &mut Scratch) -> usize {
        let (layout, depth, width) = (self.layout, self.layout.0.key_size, self.layout.token());
        let columns = &mut matrix[panel * depth..][..P * depth];
        let mut kv_mem = [V::splat(0.0); P];
        for (i, &key) in scratch.tokens[layout.key()..].as_flattened()[..depth].iter().enumerate() {
            for p in 0..P {
                kv_mem[p] = V::splat(key).mul_add(V::load(&columns[p * depth + i]), kv_mem[p]);
            }
        }
        for (index, &(decay, beta)) in scratch.decay_beta.iter().enumerate() {
            let (start, decay) = (index * width, V::splat(decay));
            let next = if index + 1 < scratch.decay_beta.len() { start + width } else { start };
            let query = &scratch.tokens[start..].as_flattened()[..depth];
            let key = &scratch.tokens[start + layout.key()..].as_flattened()[..depth];
            let next_key = &scratch.tokens[next + layout.key()..].as_flattened()[..depth];
            let values = start + 2 * layout.key() + panel;
            let (mut delta, mut output) = ([V::splat(0.0); P], [V::splat(0.0); P]);
            for p in 0..P {
                delta[p] = V::load(&scratch.tokens[values + p]).sub(kv_mem[p].mul(decay)).mul(V::splat(beta));
                kv_mem[p] = V::splat(0.0);
            }
            // Decoding is memory-bound, so the first token's pass prefetches the next panels.
            let next_panels = columns.as_ptr_range().end;
            for i in 0..depth {
                for p in 0..P {
                    if index == 0 {
                        prefetch_l2(next_panels.wrapping_add(i * P + p).cast());
                    }
                    let cell = V::splat(key[i]).mul_add(delta[p], V::load(&columns[p * depth + i]).mul(decay));
                    columns[p * depth + i] = cell.lanes();
                    output[p] = V::splat(query[i]).mul_add(cell, output[p]);
                    kv_mem[p] = V::splat(next_key[i]).mul_add(cell, kv_mem[p]);
                }
            }
            for p in 0..P {
                scratch.tokens[values + p] = output[p].lanes();
            }
        }
        P
    }

    /// Applies the output norm and the gate, and writes the output.
    #[inline(always)]
    fn store<V: Vector>(&self, Scratch { window, tokens, .. }: &mut Scratch) {
        let (layout, size) = (self.layout, self.layout.0.value_size);
        let gates = &mut window[..layout.value()];
        for (row, token) in self.rows.clone().zip(tokens.chunks_mut(layout.token())) {
            let values = &mut token[2 * layout.key()..];
            self.weights.norm.apply::<V>(values);
            copy_padded(&self.input.row(row)[layout.0.channels() + self.head * size..][..size], gates);
            for (value, gate) in values.iter_mut().zip(&*gates) {
                *value = V::load(value).mul(V::load(gate).silu()).lanes();
            }
            let start = row * self.stride + self.head * size;
            // SAFETY: spans share no rows, and each head of a span is one task.
            unsafe { self.output.slice(start..start + size) }.copy_from_slice(&values.as_flattened()[..size]);
        }
    }
}
