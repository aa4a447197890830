//! What a back end is told about gated MLPs and mixtures of experts.

use super::{StoredLinear, StoredTensor};

/// The index of a routed expert within its layer.
pub type ExpertId = u16;

/// The function that a gated MLP applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// An expert that every token goes through. Its weight in the sum is `sigmoid(gate · x)`.
#[derive(Clone)]
pub struct StoredSharedExpert {
    pub mlp: StoredMlp,
    /// A matrix of shape `[1, hidden size]`, which is multiplied in f32 like the router.
    pub gate: StoredTensor,
}

impl ExpertsShape {
    /// Routes one token: fills `ids` with the experts that have the highest `logits`, best first, and `weights` with
    /// their weights. Of two equal logits, the lower index wins. A NaN gives valid ids, and weights that are NaN.
    pub fn route(&self, logits: &[f32], ids: &mut [ExpertId], weights: &mut [f32]) {
        // An insertion sort into the top k. Until the softmax, `weights` holds their logits.
        for (expert, &logit) in logits.iter().enumerate() {
            let mut rank = expert.min(self.top_k);
            while rank > 0 && (logit > weights[rank - 1] || logit.is_nan()) {
                if rank < self.top_k {
                    (ids[rank], weights[rank]) = (ids[rank - 1], weights[rank - 1]);
                }
                rank -= 1;
            }
            if rank < self.top_k {
                (ids[rank], weights[rank]) = (expert as ExpertId, logit);
            }
        }
        let max = weights[0];
        let sum: f32 = if self.renormalize { &*weights } else { logits }.iter().map(|logit| (logit - max).exp()).sum();
        weights.iter_mut().for_each(|weight| *weight = (*weight - max).exp() / sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(logits: &[f32], renormalize: bool) -> ([ExpertId; 3], [f32; 3]) {
        let shape = ExpertsShape {
            num_experts: logits.len(),
            top_k: 3,
            hidden_size: 1,
            intermediate_size: 1,
            shared_intermediate_size: None,
            renormalize,
        };
        let (mut ids, mut weights) = Default::default();
        shape.route(logits, <[_; 3]>::as_mut_slice(&mut ids), <[_; 3]>::as_mut_slice(&mut weights));
        (ids, weights)
    }

    #[test]
    fn the_best_experts_come_first_and_ties_go_to_the_lower_index() {
        let logits = [1f32, 2.0, 1.0, 2.0, 4.0, 2.0].map(f32::ln);
        for (renormalize, sum) in [(true, 8.0), (false, 12.0)] {
            let (ids, weights) = route(&logits, renormalize);
            assert_eq!(ids, [4, 1, 3]);
            assert!(weights.iter().zip([4.0, 2.0, 2.0]).all(|(weight, own)| (weight - own / sum).abs() < 1e-6));
        }
    }

    #[test]
    fn a_nan_is_not_lost() {
        let (ids, weights) = route(&[0.0, 3.0, 1.0, 2.0, f32::NAN], true);
        assert!(ids == [4, 1, 3] && weights.iter().all(|weight| weight.is_nan()));
    }
}
