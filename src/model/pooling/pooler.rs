//! Pools a prompt's hidden states into one vector, as they arrive.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The modes of sentence-transformers, under its names. `lasttoken` is also `last`, as in llama.cpp.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolingMode {
    /// The first token.
    Cls,
    Max,
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    /// The mean, in which position `i` has the weight `i + 1`.
    WeightedMean,
    #[serde(alias = "lasttoken")]
    Last,
}

/// Batch-invariant: hidden states are added one by one in the order of their positions, however a prompt is chunked.
pub struct Pooler {
    modes: Arc<[PoolingMode]>,
    /// The running result of each mode, side by side.
    values: Vec<f32>,
    /// The number of hidden states so far.
    pub count: usize,
    total_weight: f64,
}

impl Pooler {
    pub fn new(modes: &Arc<[PoolingMode]>) -> Self {
        Self { modes: Arc::clone(modes), values: Vec::new(), count: 0, total_weight: 0.0 }
    }

    pub fn add(&mut self, position: usize, hidden: &[f32]) {
        self.values.resize(self.modes.len() * hidden.len(), 0.0);
        let (is_first, weight) = (self.count == 0, (position + 1) as f32);
        for (mode, values) in self.modes.iter().zip(self.values.chunks_mut(hidden.len())) {
            let pairs = values.iter_mut().zip(hidden);
            match mode {
                PoolingMode::Cls if !is_first => {}
                // Unlike `f32::max`, this keeps a NaN, which then fails the request.
                PoolingMode::Max if !is_first => {
                    pairs.filter(|(old, new)| **new > **old || new.is_nan()).for_each(|(old, &new)| *old = new)
                }
                PoolingMode::Cls | PoolingMode::Max | PoolingMode::Last => pairs.for_each(|(old, &new)| *old = new),
                PoolingMode::Mean | PoolingMode::MeanSqrtLen => pairs.for_each(|(sum, new)| *sum += new),
                PoolingMode::WeightedMean => pairs.for_each(|(sum, new)| *sum += weight * new),
            }
        }
        self.count += 1;
        self.total_weight += f64::from(weight);
    }

    /// Returns the pooled vector. At least one hidden state must have been added.
    pub fn finish(mut self) -> Vec<f32> {
        let width = self.values.len() / self.modes.len();
        for (mode, values) in self.modes.iter().zip(self.values.chunks_mut(width)) {
            let divisor = match mode {
                PoolingMode::Cls | PoolingMode::Max | PoolingMode::Last => continue,
                PoolingMode::Mean => self.count as f32,
                PoolingMode::MeanSqrtLen => (self.count as f32).sqrt(),
                PoolingMode::WeightedMean => self.total_weight as f32,
            };
            values.iter_mut().for_each(|value| *value /= divisor);
        }
        self.values
    }
}
