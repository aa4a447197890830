//! The shape and weights of a gated delta layer (Gated DeltaNet), the linear attention of Qwen3.5.
//!
//! An input row holds all queries, keys and values, then the output gates, and then `b` and the time step `dt` for each
//! value head. Queries, keys and values pass through a causal convolution and SiLU, and the queries and keys are then
//! L2-normalised. Each value head has a state matrix `S`. With `beta = sigmoid(b)`, each token does:
//!
//! `S = decay * S`, then `S += key ⊗ beta * (value - key·S)`, and the output is `query·S / sqrt(key_size)`.

use std::ops::Range;

use anyhow::Result;

use super::StoredTensor;

/// The epsilon of the L2 norm of queries and keys. It is added to the sum of squares.
pub const L2_NORM_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub layers: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The number of tokens that the causal convolution spans.
    pub conv_kernel_size: usize,
}

impl DeltaShape {
    /// The number of convolution channels: all queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.output_width()
    }

    pub fn output_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    pub fn input_width(&self) -> usize {
        self.channels() + self.output_width() + 2 * self.value_heads
    }

    /// The columns of an input row that hold the query, the key and the value of a value head.
    pub fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (keys, key_head) = (self.key_heads * self.key_size, head / (self.value_heads / self.key_heads));
        let (query, value) = (key_head * self.key_size, 2 * keys + head * self.value_size);
        [query..query + self.key_size, keys + query..keys + query + self.key_size, value..value + self.value_size]
    }
}

/// The weights of a gated delta layer, apart from its input and output projections.
pub struct StoredDelta {
    /// `[channels, 1, conv_kernel_size]`. The last weight of a channel multiplies the newest token.
    pub convolution: StoredTensor,
    /// transformers' `A_log`. For each value head, `decay = exp(-exp(a_log) * softplus(dt + dt_bias))`.
    pub a_log: StoredTensor,
    pub dt_bias: StoredTensor,
    /// The weight of the RMSNorm that is applied to each head's output, before the gate.
    pub norm: StoredTensor,
    pub epsilon: f32,
}

impl StoredDelta {
    /// Returns `-exp(a_log)` for each value head, which is the factor of the softplus in the log of the decay.
    pub fn rates(&self) -> Result<Vec<f32>> {
        Ok(self.a_log.values()?.into_iter().map(|a_log| -libm::expf(a_log)).collect())
    }
}
