//! Gated delta layers by the chunked delta rule, which processes many tokens in a few matmuls.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops::sigmoid;

use super::bytes::{from_bytes, to_bytes};
use super::metal_limits::{gather_rows, matmul};
use super::norm::Norm;
use crate::backend::gated_delta::L2_NORM_EPSILON;
use crate::backend::{DeltaShape, Plan, StateId, StoredDelta};

const CHUNK_TOKENS: usize = 64;
/// The maximum number of elements in the recurrent states of a batch. A batch of one sequence may exceed it.
const MAX_BATCH_VALUES: usize = 1 << 22;

pub fn state_values(shape: &DeltaShape) -> usize {
    shape.layers * ((shape.conv_kernel_size - 1) * shape.channels() + shape.key_size * shape.output_width())
}

pub struct Weights {
    /// One `[channels]` tensor for each position of the convolution kernel.
    conv_weights: Vec<Tensor>,
    rates: Tensor,
    dt_bias: Tensor,
    norm: Norm,
}

impl Weights {
    pub fn load(stored: &StoredDelta, device: &Device) -> Result<Self> {
        let convolution = stored.convolution.read(DType::F32)?;
        let tap = |tap| convolution.narrow(2, tap, 1)?.force_contiguous()?.flatten_all()?.to_device(device);
        Ok(Self {
            conv_weights: (0..convolution.dim(2)?).map(tap).collect::<Result<_, _>>()?,
            rates: Tensor::new(stored.rates()?, device)?,
            dt_bias: Tensor::new(stored.dt_bias.values()?, device)?,
            norm: Norm::load(&stored.norm, stored.epsilon, device)?,
        })
    }
}

/// One layer's state for one or more sequences. The tensors are never modified in place, so clones can share them.
#[derive(Clone)]
struct State {
    /// The convolution's last inputs, of shape `[sequences, conv_kernel_size - 1, channels]`.
    conv_state: Tensor,
    /// The state matrices, of shape `[sequences × value heads, key size, value size]`.
    recurrent: Tensor,
}

/// Consecutive tokens of a span, and the slot in which the state after them is saved, if any.
#[derive(Clone)]
struct Chunk {
    span: usize,
    rows: Range<usize>,
    save: Option<StateId>,
}

/// Chunks of equal length from different spans, which are computed together.
struct Batch {
    chunks: Vec<Chunk>,
    rows: Tensor,
    masks: Masks,
}

/// Square 0/1 matrices with one row and one column for each token of a chunk.
#[derive(Clone)]
struct Masks {
    diagonal: Tensor,
    below: Tensor,
    causal: Tensor,
    /// Mask `i` selects the lower left quarter of each diagonal block of size `2^(i + 1)`.
    corners: Vec<Tensor>,
}

impl Masks {
    fn new(length: usize, device: &Device) -> Result<Self> {
        let mask = |is_set: &dyn Fn(usize, usize) -> bool| {
            let values = (0..length * length).map(|at| f32::from(is_set(at / length, at % length)));
            Tensor::from_vec(values.collect(), (1, length, length), device)
        };
        let corner = |level| mask(&|row, column| row > column && (row ^ column).ilog2() == level);
        Ok(Self {
            diagonal: mask(&|row, column| row == column)?,
            below: mask(&|row, column| row > column)?,
            causal: mask(&|row, column| row >= column)?,
            corners: (0..length.next_power_of_two().ilog2()).map(corner).collect::<Result<_, _>>()?,
        })
    }

    /// Inverts the identity plus the strictly lower triangle of `system`. It merges the inverses of diagonal blocks in
    /// pairs, because a power series would suffer from cancellation when keys repeat.
    fn invert(&self, system: &Tensor) -> Result<Tensor> {
        self.corners.iter().try_fold(self.diagonal.broadcast_as(system.shape())?.contiguous()?, |inverse, corner| {
            Ok((&inverse - matmul(&matmul(&inverse, &system.broadcast_mul(corner)?)?, &inverse)?)?)
        })
    }
}

pub struct States {
    shape: DeltaShape,
    zero: State,
    /// The saved states, indexed by layer and then by slot.
    saved: Vec<Vec<State>>,
    /// The slot of each span's initial state.
    starts: Vec<Option<StateId>>,
    /// The step's batches, ordered so that each span's chunks run in sequence.
    batches: Vec<Batch>,
    /// For each row of the step, its index in the concatenated outputs of the batches.
    order: Option<Tensor>,
}

impl States {
    pub fn new(shape: DeltaShape, count: usize, device: &Device) -> Result<Self> {
        let zero = State {
            conv_state: Tensor::zeros((1, shape.conv_kernel_size - 1, shape.channels()), DType::F32, device)?,
            recurrent: Tensor::zeros((shape.value_heads, shape.key_size, shape.value_size), DType::F32, device)?,
        };
        let saved = vec![vec![zero.clone(); count]; shape.layers];
        Ok(Self { shape, zero, saved, starts: Vec::new(), batches: Vec::new(), order: None })
    }

    /// A state's tensors in all layers.
    fn tensors(&self, id: StateId) -> Vec<Tensor> {
        let states = self.saved.iter().map(|layer| layer[id as usize].clone());
        states.flat_map(|state| [state.conv_state, state.recurrent]).collect()
    }

    pub fn read(&self, id: StateId) -> Result<Vec<u8>> {
        to_bytes(&self.tensors(id))
    }

    pub fn write(&mut self, id: StateId, bytes: &[u8]) -> Result<()> {
        let tensors = from_bytes(bytes, &self.tensors(id))?;
        for (layer, [conv_state, recurrent]) in self.saved.iter_mut().zip(tensors.as_chunks().0.iter().cloned()) {
            layer[id as usize] = State { conv_state, recurrent };
        }
        Ok(())
    }

    pub fn begin(&mut self, plan: &Plan, device: &Device) -> Result<()> {
        plan.check_recurrences(self.saved[0].len())?;
        let mut groups: BTreeMap<(usize, usize), Vec<Chunk>> = BTreeMap::new();
        for (index, span) in plan.spans.iter().enumerate() {
            let (mut start, mut round) = (span.rows.start, 0);
            for &(count, id) in &span.recurrence.saves {
                let end = span.rows.start + count;
                while start < end {
                    let rows = start..end.min(start + CHUNK_TOKENS);
                    (start, round) = (rows.end, round + 1);
                    let save = (rows.end == end).then_some(id);
                    groups.entry((round, rows.len())).or_default().push(Chunk { span: index, rows, save });
                }
            }
        }
        self.starts = plan.spans.iter().map(|span| span.recurrence.from).collect();
        self.batches.clear();
        let (mut order, mut indices) = (vec![0; plan.tokens.len()], 0u32..);
        for ((_, length), chunks) in groups {
            let masks = Masks::new(length, device)?;
            for chunks in chunks.chunks((MAX_BATCH_VALUES / self.zero.recurrent.elem_count()).max(1)) {
                let rows = || chunks.iter().flat_map(|chunk| chunk.rows.clone());
                rows().zip(indices.by_ref()).for_each(|(row, index)| order[row] = index);
                let rows = Tensor::from_iter(rows().map(|row| row as u32), device)?;
                self.batches.push(Batch { chunks: chunks.into(), rows, masks: masks.clone() });
            }
        }
        self.order = Some(Tensor::new(order, device)?);
        Ok(())
    }

    pub fn run(&mut self, layer: usize, weights: &Weights, input: &Tensor) -> Result<Tensor> {
        let (saved, heads) = (&mut self.saved[layer], self.shape.value_heads);
        let start = |from: &Option<StateId>| from.map_or(&self.zero, |from| &saved[from as usize]).clone();
        let (mut current, mut outputs) = (self.starts.iter().map(start).collect::<Vec<_>>(), Vec::new());
        for Batch { chunks, rows, masks } in &self.batches {
            let join = |part: fn(&State) -> &Tensor| {
                Tensor::cat(&chunks.iter().map(|chunk| part(&current[chunk.span])).collect::<Vec<_>>(), 0)
            };
            let mut state =
                State { conv_state: join(|state| &state.conv_state)?, recurrent: join(|state| &state.recurrent)? };
            let input = gather_rows(input, rows)?.reshape((chunks.len(), (), self.shape.input_width()))?;
            outputs.push(state.advance(&self.shape, weights, masks, &input)?);
            for (index, chunk) in chunks.iter().enumerate() {
                // The slices are copied, because a view would keep the whole batch's memory alive.
                current[chunk.span] = State {
                    conv_state: state.conv_state.narrow(0, index, 1)?.force_contiguous()?,
                    recurrent: state.recurrent.narrow(0, index * heads, heads)?.force_contiguous()?,
                };
                if let Some(id) = chunk.save {
                    saved[id as usize] = current[chunk.span].clone();
                }
            }
        }
        gather_rows(&Tensor::cat(&outputs, 0)?, self.order.as_ref().context("the step has not begun")?)
    }
}

impl State {
    /// `input` is `[sequences, tokens, input width]`, and the result `[sequences × tokens, output width]`.
    fn advance(&mut self, shape: &DeltaShape, weights: &Weights, masks: &Masks, input: &Tensor) -> Result<Tensor> {
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = *shape;
        let (sequences, tokens, _) = input.dims3()?;
        let columns = |rows: &Tensor, start, width| rows.narrow(2, start, width)?.contiguous();
        // Reshapes to `[sequences × value heads, tokens, size]`, and repeats each key head for its value heads.
        let by_head = |rows: Tensor, heads: usize| {
            let rows = rows.reshape((sequences, tokens, heads, 1, ()))?.permute((0, 2, 3, 1, 4))?;
            let rows = rows.broadcast_as((sequences, heads, value_heads / heads, tokens, rows.dim(4)?))?;
            rows.contiguous()?.reshape((sequences * value_heads, tokens, ()))
        };
        let l2_norm =
            |rows: Tensor| rows.broadcast_div(&(rows.sqr()?.sum_keepdim(2)? + f64::from(L2_NORM_EPSILON))?.sqrt()?);

        let (mixed, key_width) = (self.convolve(weights, &columns(input, 0, shape.channels())?)?, key_heads * key_size);
        let queries = (l2_norm(by_head(columns(&mixed, 0, key_width)?, key_heads)?)? / (key_size as f64).sqrt())?;
        let keys = l2_norm(by_head(columns(&mixed, key_width, key_width)?, key_heads)?)?;
        let values = by_head(columns(&mixed, 2 * key_width, shape.output_width())?, value_heads)?;
        let scalars = shape.channels() + shape.output_width();
        let betas = by_head(sigmoid(&columns(input, scalars, value_heads)?)?, value_heads)?;
        let dt = columns(input, scalars + value_heads, value_heads)?.broadcast_add(&weights.dt_bias)?;
        let softplus = (dt.relu()? + (dt.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
        let log_decays = by_head(softplus.broadcast_mul(&weights.rates)?, value_heads)?;

        let output = self.delta_rule(masks, [&queries, &keys, &values], &betas, &log_decays)?;
        let output = weights.norm.apply(&output)?.reshape((sequences, value_heads, tokens, value_size))?;
        let output = output.transpose(1, 2)?.contiguous()?.flatten_from(D::Minus2)?;
        Ok((output * columns(input, shape.channels(), shape.output_width())?.silu()?)?.flatten_to(1)?)
    }

    /// The causal convolution and SiLU. It uses shifted multiply-adds, because candle's grouped `conv1d` runs once for
    /// each channel.
    fn convolve(&mut self, weights: &Weights, inputs: &Tensor) -> Result<Tensor> {
        let (window, tokens) = (Tensor::cat(&[&self.conv_state, inputs], 1)?, inputs.dim(1)?);
        self.conv_state = window.narrow(1, tokens, weights.conv_weights.len() - 1)?;
        let term = |tap: usize| window.narrow(1, tap, tokens)?.broadcast_mul(&weights.conv_weights[tap]);
        Ok((1..weights.conv_weights.len()).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?.silu()?)
    }

    /// Applies the delta rule to a chunk. Each token's update of the state depends linearly on the earlier updates, so
    /// one triangular system gives them all.
    fn delta_rule(
        &mut self,
        masks: &Masks,
        [queries, keys, values]: [&Tensor; 3],
        betas: &Tensor,
        log_decays: &Tensor,
    ) -> Result<Tensor> {
        let (heads, tokens, _) = keys.dims3()?;
        let running_sum = masks.causal.broadcast_as((heads, tokens, tokens))?.contiguous()?;
        // These are the decays from the chunk's start to each token, and from each token to each later one.
        let from_start = matmul(&running_sum, log_decays)?.exp()?;
        let between = (matmul(&running_sum, &log_decays.broadcast_mul(&masks.below)?)?.exp()? * &running_sum)?;

        let read_state = |rows| Ok::<_, anyhow::Error>(matmul(rows, &self.recurrent)?.broadcast_mul(&from_start)?);
        let system = (matmul(keys, &keys.t()?)? * &between)?.broadcast_mul(betas)?;
        let deltas = matmul(&masks.invert(&system)?, &(values - read_state(keys)?)?.broadcast_mul(betas)?)?;
        let output = (read_state(queries)? + matmul(&(matmul(queries, &keys.t()?)? * &between)?, &deltas)?)?;

        let to_end = between.narrow(1, tokens - 1, 1)?.contiguous()?.reshape((heads, tokens, 1))?;
        let update = matmul(&keys.broadcast_mul(&to_end)?.t()?, &deltas)?;
        self.recurrent = (self.recurrent.broadcast_mul(&from_start.narrow(1, tokens - 1, 1)?)? + update)?;
        Ok(output)
    }
}
