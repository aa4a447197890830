//! What a back end is told about gated MLPs and mixtures of experts.

use anyhow::Result;

use super::{StoredLinear, StoredTensor};

/// The index of a routed expert within its layer.
pub type ExpertId = u16;

/// The function that a gated MLP applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
    /// The tanh approximation of GELU, which equals `x * sigmoid(2√(2/π) * (x + 0.044715x³))`.
    GeluTanh,
}

/// A gated MLP in the checkpoint: `down(activation(gate(x)) * up(x))`.
#[derive(Clone)]
pub struct StoredMlp {
    pub gate: StoredLinear,
    pub up: StoredLinear,
    pub down: StoredLinear,
}

/// The sizes and the routing of a model's mixture-of-experts layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsShape {
    pub num_experts: usize,
    /// The number of experts that each token is routed to.
    pub top_k: usize,
    pub hidden_size: usize,
    /// The width of a routed expert.
    pub intermediate_size: usize,
    /// The width of the shared expert, if there is one.
    pub shared_intermediate_size: Option<usize>,
    /// Whether the softmax is over the chosen experts, so that their weights add up to 1. Otherwise it is over all.
    pub renormalize: bool,
}

/// A mixture-of-experts layer in the checkpoint. Experts use SiLU, and have no biases.
#[derive(Clone)]
pub struct StoredExperts {
    pub shape: ExpertsShape,
    /// A matrix of shape `[experts, hidden size]`. A back end multiplies it in f32, whatever its encoding, because a
    /// small error in a logit can choose another expert.
    pub router: StoredTensor,
    /// Their encodings may differ, even within one expert.
    pub experts: Vec<StoredMlp>,
    pub shared: Option<StoredSharedExpert>,
}

impl StoredExperts {
    /// The router's rows, followed by the shared expert's gate if there is one, so that one matmul gives all logits.
    pub fn router_values(&self) -> Result<Vec<f32>> {
        let mut values = self.router.values()?;
        if let Some(shared) = &self.shared {
            values.extend(shared.gate.values()?);
        }
        Ok(values)
    }
}

/// An expert that every token goes through. Its weight in the sum is `sigmoid(gate · x)`.
#[derive(Clone)]
pub struct StoredSharedExpert {
    pub mlp: StoredMlp,
    /// A matrix of shape `[1, hidden size]`, which is multiplied in f32 like the router.
    pub gate: StoredTensor,
}
