//! A mixture of experts: the tokens are routed, grouped by expert, multiplied and summed.
//!
//! It is batch-invariant: a row's product does not depend on which other rows share its expert, and a token's experts
//! are added in the order of their logits.

use anyhow::Result;

use super::activations::{Activations, ROWS_PER_TASK, add_scaled};
use super::matmul::{Group, Matmul, Matrix};
use super::memory::Arena;
use super::router::{Router, Routing};
use crate::backend::routing::ExpertGroups;
use crate::backend::simd::{Dot, Kernel, Lanes};
use crate::backend::thread_pool::ThreadPool;
use crate::backend::{Activation, ExpertId, ExpertsShape, StoredExperts};

pub struct Experts {
    shape: ExpertsShape,
    router: Router,
    /// The matrices of each routed expert, and then those of the shared expert.
    gate_up: Vec<Matrix>,
    down: Vec<Matrix>,
}

/// Buffers that all layers reuse.
#[derive(Default)]
pub struct Scratch {
    routing: Routing,
    groups: ExpertGroups,
    intermediate: Activations,
    /// The output of each pair of a token and one of its experts, in the order of `groups`.
    routed_outputs: Activations,
    shared_output: Activations,
}

impl Scratch {
    /// An upper bound on the bytes for each token of a step, with the matmuls' converted copies of their inputs.
    pub fn bytes_per_token(shape: &ExpertsShape) -> usize {
        let ExpertsShape { num_experts, top_k, hidden_size, intermediate_size, shared_intermediate_size, .. } = *shape;
        let widest = intermediate_size.max(shared_intermediate_size.unwrap_or(0).div_ceil(top_k));
        // 512 values cover the padding of rows, and the lists of ids and weights.
        (num_experts + hidden_size + top_k * (3 * hidden_size + 4 * widest + 512)) * size_of::<f32>()
    }

    /// The experts of each token in the last layer that ran.
    pub fn expert_ids(&self) -> &[ExpertId] {
        &self.routing.ids
    }
}

impl Experts {
    pub fn load(weights: &StoredExperts, pool: &ThreadPool, arena: &mut Arena) -> Result<Self> {
        let mlps = || weights.experts.iter().chain(weights.shared.as_ref().map(|shared| &shared.mlp));
        // Matrices that are multiplied in one pass lie side by side, so that prefetching runs on into the next one.
        let gate_up = mlps().map(|mlp| Matrix::gated(&mlp.gate, &mlp.up, Activation::Silu, pool, arena));
        let gate_up = gate_up.collect::<Result<_>>()?;
        let down = mlps().map(|mlp| Matrix::concatenate(std::slice::from_ref(&mlp.down), pool, arena));
        Ok(Self { shape: weights.shape, router: Router::load(weights)?, gate_up, down: down.collect::<Result<_>>()? })
    }

    pub fn run(&self, mut matmul: Matmul, scratch: &mut Scratch, input: &Activations, output: &mut Activations) {
        let Scratch { routing, groups, intermediate, routed_outputs, shared_output } = scratch;
        let (isa, pool, shared) = (matmul.isa, matmul.pool, self.shape.num_experts);
        self.router.route(isa, pool, input, routing);
        groups.sort(&self.shape, &routing.ids);
        let [gate_up, down] = [&self.gate_up, &self.down].map(|matrices| {
            Vec::from_iter(groups.chosen().map(|(expert, rows)| Group { matrix: &matrices[expert], rows }))
        });
        matmul.multiply_grouped(input, Some(&groups.tokens), &gate_up, intermediate);
        matmul.multiply_grouped(intermediate, None, &down, routed_outputs);
        if self.shape.shared_intermediate_size.is_some() {
            matmul.multiply(input, &self.gate_up[shared], intermediate);
            matmul.multiply(intermediate, &self.down[shared], shared_output);
        }
        output.reshape(input.count(), input.width());
        let (stride, scratch) = (output.stride(), &*scratch);
        pool.for_each_chunk(output.vectors_mut(), ROWS_PER_TASK * stride, |task, output| {
            isa.run(WeightedSum { experts: self, scratch, first_row: task * ROWS_PER_TASK, output, stride });
        });
    }
}

struct WeightedSum<'a> {
    experts: &'a Experts,
    scratch: &'a Scratch,
    first_row: usize,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for WeightedSum<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let (Experts { shape, router, .. }, scratch) = (self.experts, self.scratch);
        for (sums, row) in self.output.chunks_mut(self.stride).zip(self.first_row..) {
            sums.fill(Lanes::default());
            for pair in row * shape.top_k..(row + 1) * shape.top_k {
                let values = scratch.routed_outputs.row_vectors(scratch.groups.rows[pair] as usize);
                add_scaled::<D::Vector>(sums, values, scratch.routing.weights[pair]);
            }
            if shape.shared_intermediate_size.is_some() {
                let weight = router.shared_weight(&scratch.routing, row);
                add_scaled::<D::Vector>(sums, scratch.shared_output.row_vectors(row), weight);
            }
        }
    }
}
