//! The sizes and weights of a gated delta layer.
//!
//! Its input row holds all queries, keys and values, then the output gates, and then a write strength and a time step
//! for each value head. Queries, keys and values pass a causal convolution and SiLU, and the first two are scaled to
//! length 1. Each value head has a state matrix `S`, and for each token:
//!
//! `S = decay * S`, then `S += key ⊗ strength * (value - key·S)`, and the output is `query·S / sqrt(key size)`.

use std::ops::Range;

use anyhow::Result;

use super::Stored;

/// Added to the squared length of a query or a key.
pub const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub layers: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// How many tokens the convolution sees.
    pub conv_kernel_size: usize,
}

impl DeltaShape {
    /// The inputs that are convolved.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.output_width()
    }

    pub fn output_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    pub fn input_width(&self) -> usize {
        self.channels() + self.output_width() + 2 * self.value_heads
    }

    /// Where a value head's query, key and value are in an input row.
    pub fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (keys, key_head) = (self.key_heads * self.key_size, head / (self.value_heads / self.key_heads));
        let (query, value) = (key_head * self.key_size, 2 * keys + head * self.value_size);
        [query..query + self.key_size, keys + query..keys + query + self.key_size, value..value + self.value_size]
    }
}

/// The weights between a layer's two matrices.
pub struct StoredDelta {
    /// `[channels, 1, conv_kernel_size]`, with the newest token's tap last.
    pub convolution: Stored,
    /// For each value head, `decay = exp(-exp(log_rate) * softplus(time step + time_bias))`.
    pub log_rate: Stored,
    pub time_bias: Stored,
    /// Of each head's output, before its gate.
    pub norm: Stored,
    pub epsilon: f32,
}

impl StoredDelta {
    /// What multiplies each head's softplus.
    pub fn rates(&self) -> Result<Vec<f32>> {
        Ok(self.log_rate.values()?.into_iter().map(|log_rate| -log_rate.exp()).collect())
    }
}
