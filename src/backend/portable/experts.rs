//! A mixture of experts for the portable back end. The router's logits are downloaded, and the host groups the tokens.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::matrix::Matrix;
use super::metal_limits::{gather_rows, matmul};
use crate::backend::routing::ExpertGroups;
use crate::backend::{Activation, ExpertId, ExpertsShape, StoredExperts, StoredMlp};

pub fn scratch_bytes_per_token(shape: &ExpertsShape) -> usize {
    let widest = shape.intermediate_size.max(shape.shared_intermediate_size.unwrap_or(0));
    // The experts' outputs exist four times: apart, joined, in the tokens' order, and weighted.
    (2 * shape.num_experts + (4 * shape.top_k + 2) * shape.hidden_size + 6 * widest) * size_of::<f32>()
}

struct Mlp {
    gate_up: Matrix,
    down: Matrix,
}

impl Mlp {
    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        self.down.apply(&self.gate_up.apply(input)?)
    }
}

pub struct Experts {
    shape: ExpertsShape,
    router: Tensor,
    experts: Vec<Mlp>,
    /// The shared expert and its gate.
    shared: Option<(Mlp, Tensor)>,
}

impl Experts {
    pub fn load(weights: &StoredExperts, dtype: DType, device: &Device) -> Result<Self> {
        let mlp = |StoredMlp { gate, up, down }: &StoredMlp| {
            let gate_up = Matrix::load_gated([gate, up], Activation::Silu, dtype, device)?;
            anyhow::Ok(Mlp { gate_up, down: Matrix::load(std::slice::from_ref(down), dtype, device)? })
        };
        let shared = match &weights.shared {
            Some(shared) => Some((mlp(&shared.mlp)?, shared.gate.read(DType::F32)?.to_device(device)?)),
            None => None,
        };
        let router = weights.router.read(DType::F32)?.to_device(device)?;
        Ok(Self {
            shape: weights.shape,
            router,
            experts: weights.experts.iter().map(mlp).collect::<Result<_>>()?,
            shared,
        })
    }

    /// Returns the output, and each token's experts.
    pub fn run(&self, input: &Tensor) -> Result<(Tensor, Vec<ExpertId>)> {
        let (tokens, top_k, device) = (input.dim(0)?, self.shape.top_k, input.device());
        let logits: Vec<Vec<f32>> = matmul(input, &self.router.t()?)?.to_vec2()?;
        let (mut ids, mut weights) = (vec![0; tokens * top_k], vec![0.0; tokens * top_k]);
        for ((logits, ids), weights) in logits.iter().zip(ids.chunks_mut(top_k)).zip(weights.chunks_mut(top_k)) {
            self.shape.route(logits, ids, weights);
        }
        let mut groups = ExpertGroups::default();
        groups.sort(&self.shape, &ids);
        let outputs = groups.chosen().map(|(expert, rows)| {
            self.experts[expert].apply(&gather_rows(input, &Tensor::new(&groups.tokens[rows], device)?)?)
        });
        let outputs = Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?;
        let outputs = gather_rows(&outputs, &Tensor::new(&groups.rows[..], device)?)?.reshape((tokens, top_k, ()))?;
        let mut sums = outputs.broadcast_mul(&Tensor::from_vec(weights, (tokens, top_k, 1), device)?)?.sum(1)?;
        if let Some((mlp, gate)) = &self.shared {
            let weight = candle_nn::ops::sigmoid(&matmul(input, &gate.t()?)?)?;
            sums = (sums + mlp.apply(input)?.broadcast_mul(&weight)?)?;
        }
        Ok((sums, ids))
    }
}
