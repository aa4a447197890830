//! The small layers that follow pooling: a classifier's `score`, or the modules of sentence-transformers. They run on
//! the host in f32, one vector at a time.

use anyhow::Result;

use crate::backend::StoredTensor;

const LAYER_NORM_EPSILON: f32 = 1e-5;

/// A row-major matrix with the shape `[outputs, inputs]`.
pub struct Linear {
    weight: Vec<f32>,
    outputs: usize,
}

impl Linear {
    pub fn load(weight: &StoredTensor) -> Result<Self> {
        Ok(Self { weight: weight.values()?, outputs: weight.rows() })
    }

    fn apply(&self, input: &[f32]) -> Vec<f32> {
        self.weight.chunks(input.len()).map(|row| dot(row, input)).collect()
    }
}

/// Sums in 16 lanes, which the compiler can vectorise without changing the order.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.chunks(lanes.len()).zip(b.chunks(lanes.len())) {
        lanes.iter_mut().zip(a.iter().zip(b)).for_each(|(lane, (a, b))| *lane += a * b);
    }
    lanes.iter().sum()
}

pub enum Residual {
    None,
    Input,
    Projected(Linear),
}

pub enum Module {
    /// `bias` may be empty.
    Dense {
        linear: Linear,
        bias: Vec<f32>,
        activation: fn(f32) -> f32,
        residual: Residual,
    },
    LayerNorm {
        weight: Vec<f32>,
        bias: Vec<f32>,
    },
    Normalize,
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

impl Module {
    fn apply(&self, mut input: Vec<f32>) -> Vec<f32> {
        match self {
            Self::Dense { linear, bias, activation, residual } => {
                let mut output = linear.apply(&input);
                add(&mut output, bias);
                output.iter_mut().for_each(|value| *value = activation(*value));
                match residual {
                    Residual::None => {}
                    Residual::Input => add(&mut output, &input),
                    Residual::Projected(linear) => add(&mut output, &linear.apply(&input)),
                }
                return output;
            }
            Self::LayerNorm { weight, bias } => {
                let mean = input.iter().sum::<f32>() / input.len() as f32;
                input.iter_mut().for_each(|value| *value -= mean);
                let deviation = (dot(&input, &input) / input.len() as f32 + LAYER_NORM_EPSILON).sqrt();
                input.iter_mut().zip(weight).for_each(|(value, weight)| *value *= weight / deviation);
                add(&mut input, bias);
            }
            Self::Normalize => Projection::normalize(&mut input),
        }
        input
    }
}

#[derive(Default)]
pub struct Projection(pub(in crate::model) Vec<Module>);

impl Projection {
    pub(super) fn normalizing() -> Self {
        Self(vec![Module::Normalize])
    }

    /// A linear layer without a bias.
    pub fn linear(weight: &StoredTensor) -> Result<Self> {
        let linear = Linear::load(weight)?;
        Ok(Self(vec![Module::Dense { linear, bias: Vec::new(), activation: |value| value, residual: Residual::None }]))
    }

    pub fn apply(&self, pooled: Vec<f32>) -> Vec<f32> {
        self.0.iter().fold(pooled, |values, layer| layer.apply(values))
    }

    pub fn outputs(&self, inputs: usize) -> usize {
        self.0
            .iter()
            .fold(inputs, |width, layer| if let Module::Dense { linear, .. } = layer { linear.outputs } else { width })
    }

    pub fn has_weights(&self) -> bool {
        self.0.iter().any(|layer| !matches!(layer, Module::Normalize))
    }

    pub fn ends_normalized(&self) -> bool {
        matches!(self.0.last(), Some(Module::Normalize))
    }

    /// Scales a vector to a Euclidean length of 1.
    pub fn normalize(values: &mut [f32]) {
        let length = dot(values, values).sqrt().max(1e-12);
        values.iter_mut().for_each(|value| *value /= length);
    }
}
