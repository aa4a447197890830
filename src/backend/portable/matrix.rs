//! Weight matrices for the portable back end.

use anyhow::Result;
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};

use super::metal_limits::{gather_rows, matmul};
use crate::backend::{Activation, StoredLinear, StoredTensor, q8};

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
    /// If present, the first half of the outputs is a gate, and the result is `activation(gate) * up`.
    activation: Option<Activation>,
}

impl Matrix {
    pub fn load(parts: &[StoredLinear], dtype: DType, device: &Device) -> Result<Self> {
        let join = |parts: Vec<&StoredTensor>, dtype| {
            let tensors = parts.iter().map(|part| part.read(dtype)).collect::<Result<Vec<_>>>()?;
            anyhow::Ok(Tensor::cat(&tensors, 0)?.to_device(device)?)
        };
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let weight = if q8::is_uniform(weights.iter().copied()) {
            Weight::Quantized(load_q8_0(&weights, device)?)
        } else {
            Weight::Plain(join(weights, dtype)?)
        };
        let biases: Vec<_> = parts.iter().flat_map(|part| &part.bias).collect();
        let bias = (!biases.is_empty()).then(|| join(biases, DType::F32)).transpose()?;
        Ok(Self { weight, inputs: parts[0].weight.columns(), bias, activation: None })
    }

    pub fn load_gated(
        [gate, up]: [&StoredLinear; 2],
        activation: Activation,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self { activation: Some(activation), ..Self::load(&[gate.clone(), up.clone()], dtype, device)? })
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        self.activate(self.sums(input)?)
    }

    /// The product with its bias, before any activation.
    pub fn sums(&self, input: &Tensor) -> Result<Tensor> {
        let product = match &self.weight {
            Weight::Plain(weight) => matmul(&input.to_dtype(weight.dtype())?, &weight.t()?)?.to_dtype(DType::F32)?,
            Weight::Quantized(weight) => weight.forward(&pad_to_blocks(input)?)?,
        };
        Ok(match &self.bias {
            Some(bias) => product.broadcast_add(bias)?,
            None => product,
        })
    }

    pub fn activate(&self, sums: Tensor) -> Result<Tensor> {
        let Some(activation) = self.activation else { return Ok(sums) };
        let halves = sums.chunk(2, 1)?;
        let gate = match activation {
            Activation::Silu => halves[0].silu()?,
            Activation::GeluTanh => halves[0].gelu()?,
        };
        Ok((gate * &halves[1])?)
    }

    /// The rows `ids` of the weight, in f32.
    pub fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        Ok(match &self.weight {
            Weight::Plain(weight) => gather_rows(weight, ids)?.to_dtype(DType::F32)?,
            Weight::Quantized(weight) => weight.embedding(ids)?.narrow(1, 0, self.inputs)?.contiguous()?,
        })
    }
}

fn load_q8_0(parts: &[&StoredTensor], device: &Device) -> Result<QMatMul> {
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
    let tensor = qtensor_from_ggml(GgmlDType::Q8_0, bytemuck::cast_slice(&words), shape, device)?;
    Ok(QMatMul::from_qtensor(tensor)?)
}

fn pad_to_blocks(rows: &Tensor) -> Result<Tensor> {
    Ok(rows.pad_with_zeros(1, 0, rows.dim(1)?.next_multiple_of(q8::BLOCK) - rows.dim(1)?)?.contiguous()?)
}
