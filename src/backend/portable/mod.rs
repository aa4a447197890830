//! The portable back end: plain candle calls on any device. It is the reference that the tuned kernels are tested
//! against.
//!
//! The KV cache and the weights have the chosen dtype, except that q8_0 weights stay quantised. Activations are f32
//! between matmuls.

mod attention;
mod gated_delta;
mod metal_limits;
mod norm;

use anyhow::{Context, Result};
use attention::{Cache, Step};
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};
use metal_limits::{gather_rows, matmul};
use norm::Norm;

use super::{
    AttentionShape, Backend, Capacity, DeltaShape, HeadNorms, Isa, LogitsRow, PAGE_TOKENS, Plan, Query, Rotary,
    StoredDelta, StoredLinear, StoredTensor, q8,
};

pub struct Portable {
    device: Device,
    dtype: DType,
    /// The instruction set with which the host reduces rows of logits.
    isa: Isa,
    logits: Vec<f32>,
}

/// A weight of shape `[outputs, inputs]`.
enum Weight {
    Plain(Tensor),
    /// A q8_0 weight, whose rows are padded to whole blocks.
    Quantized(QMatMul),
}

pub struct Matrix {
    weight: Weight,
    inputs: usize,
    bias: Option<Tensor>,
}

impl Matrix {
    fn apply(&self, input: &Activations) -> Result<Tensor> {
        let product = match &self.weight {
            Weight::Plain(weight) => {
                matmul(&input.tensor()?.to_dtype(weight.dtype())?, &weight.t()?)?.to_dtype(DType::F32)?
            }
            Weight::Quantized(weight) => weight.forward(&pad_to_blocks(input.tensor()?)?)?,
        };
        Ok(match &self.bias {
            Some(bias) => product.broadcast_add(bias)?,
            None => product,
        })
    }
}

#[derive(Default)]
pub struct Activations(Option<Tensor>);

impl Activations {
    fn tensor(&self) -> Result<&Tensor> {
        self.0.as_ref().context("rows were read before they were written")
    }

    fn set(&mut self, tensor: Tensor) -> Result<()> {
        self.0 = Some(tensor);
        Ok(())
    }
}

impl Portable {
    pub fn new(device: Device, dtype: DType, isa: Isa) -> Self {
        Self { device, dtype, isa, logits: Vec::new() }
    }

    fn load(&self, parts: &[StoredLinear], dtype: DType) -> Result<Matrix> {
        let join = |parts: Vec<&StoredTensor>, dtype| {
            let tensors = parts.iter().map(|part| part.read(dtype)).collect::<Result<Vec<_>>>()?;
            anyhow::Ok(Tensor::cat(&tensors, 0)?.to_device(&self.device)?)
        };
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let weight = if q8::is_uniform(weights.iter().copied()) {
            Weight::Quantized(self.load_q8_0(&weights)?)
        } else {
            Weight::Plain(join(weights, dtype)?)
        };
        let biases: Vec<_> = parts.iter().flat_map(|part| &part.bias).collect();
        let bias = (!biases.is_empty()).then(|| join(biases, DType::F32)).transpose()?;
        Ok(Matrix { weight, inputs: parts[0].weight.columns(), bias })
    }

    fn load_q8_0(&self, parts: &[&StoredTensor]) -> Result<QMatMul> {
        // The buffer is of `u16` for its alignment, because candle reads the f16 scales in place.
        let mut words = Vec::<u16>::new();
        for part in parts {
            for slab in part.slabs()? {
                for (scale, bytes) in q8::read_blocks(&slab)? {
                    words.push(scale.to_bits());
                    words.extend(bytemuck::cast::<_, [u16; q8::BLOCK / 2]>(bytes));
                }
            }
        }
        let shape = vec![parts.iter().map(|part| part.rows()).sum(), parts[0].columns().next_multiple_of(q8::BLOCK)];
        let tensor = qtensor_from_ggml(GgmlDType::Q8_0, bytemuck::cast_slice(&words), shape, &self.device)?;
        Ok(QMatMul::from_qtensor(tensor)?)
    }
}

fn pad_to_blocks(rows: &Tensor) -> Result<Tensor> {
    Ok(rows.pad_with_zeros(1, 0, rows.dim(1)?.next_multiple_of(q8::BLOCK) - rows.dim(1)?)?.contiguous()?)
}

impl Backend for Portable {
    type Matrix = Matrix;
    type Norm = Norm;
    type Activations = Activations;
    type Cache = Cache;
    type Step = Step;
    type Delta = gated_delta::Weights;
    type States = gated_delta::States;

    fn variant(&self) -> String {
        self.isa.to_string()
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        self.load(parts, self.dtype)
    }

    /// The head is f32 whatever the dtype. candle's matmul returns its operands' type, and 16-bit logits often tie.
    fn load_head(&self, weight: &StoredTensor) -> Result<Matrix> {
        self.load(&[weight.into()], DType::F32)
    }

    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Norm> {
        Norm::load(weight, epsilon, &self.device)
    }

    fn load_delta(&self, _: &DeltaShape, weights: &StoredDelta) -> Result<gated_delta::Weights> {
        gated_delta::Weights::load(weights, &self.device)
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        2 * shape.layers * PAGE_TOKENS * shape.kv_heads * shape.head_size * self.dtype.size_in_bytes()
    }

    fn attention_scratch_bytes(&self, shape: &AttentionShape, capacity: Capacity) -> usize {
        attention::scratch_bytes(shape, capacity.tokens, capacity.context)
    }

    fn new_cache(&self, shape: &AttentionShape, capacity: Capacity) -> Result<Cache> {
        Cache::new(*shape, capacity.pages, self.dtype, &self.device)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        // On Metal, candle rounds the buffer of each result up to a power of two.
        let rounding = if self.device.is_metal() { 2 } else { 1 };
        rounding * gated_delta::state_values(shape) * size_of::<f32>()
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<gated_delta::States> {
        gated_delta::States::new(*shape, count, &self.device)
    }

    fn begin(&self, plan: &Plan, rotary: &Rotary, cache: &mut Cache) -> Result<Step> {
        Step::new(plan, rotary, cache, &self.device)
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut gated_delta::States) -> Result<()> {
        states.begin(plan, &self.device)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], output: &mut Activations) -> Result<()> {
        let ids = Tensor::new(tokens, &self.device)?;
        output.set(match &table.weight {
            Weight::Plain(weight) => gather_rows(weight, &ids)?.to_dtype(DType::F32)?,
            Weight::Quantized(weight) => weight.embedding(&ids)?.narrow(1, 0, table.inputs)?.contiguous()?,
        })
    }

    fn add_norm(
        &self,
        residual: &mut Activations,
        update: Option<&Activations>,
        norm: &Norm,
        output: &mut Activations,
    ) -> Result<()> {
        if let Some(update) = update {
            residual.set((residual.tensor()? + update.tensor()?)?)?;
        }
        output.set(norm.apply(residual.tensor()?)?)
    }

    fn linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        output.set(matrix.apply(input)?)
    }

    fn gated_linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        let halves = matrix.apply(input)?.chunk(2, 1)?;
        output.set((halves[0].silu()? * &halves[1])?)
    }

    fn attention(
        &self,
        step: &Step,
        cache: &mut Cache,
        layer: usize,
        norms: Option<&HeadNorms<Norm>>,
        qkv: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        output.set(step.attend(cache, layer, norms, qkv.tensor()?)?)
    }

    fn gated_delta(
        &self,
        states: &mut gated_delta::States,
        layer: usize,
        weights: &gated_delta::Weights,
        input: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        output.set(states.run(layer, weights, input.tensor()?)?)
    }

    fn select(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        output.set(gather_rows(input.tensor()?, &Tensor::new(rows, &self.device)?)?)
    }

    fn head(&mut self, input: &Activations, matrix: &Matrix, queries: &[Query]) -> Result<Vec<LogitsRow<'_>>> {
        let logits = matrix.apply(input)?;
        let width = logits.dim(1)?;
        self.logits = logits.flatten_all()?.to_vec1()?;
        Ok(queries.iter().map(|query| LogitsRow::new(&self.logits[query.row * width..][..width], self.isa)).collect())
    }
}
