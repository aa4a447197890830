//! RMSNorm for the portable back end.

use anyhow::Result;
use candle_core::{Device, Tensor};

use crate::backend::StoredTensor;

pub struct Norm {
    weight: Tensor,
    epsilon: f32,
}

impl Norm {
    pub fn load(weight: &StoredTensor, epsilon: f32, device: &Device) -> Result<Self> {
        Ok(Self { weight: Tensor::new(weight.values()?, device)?, epsilon })
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::ops::rms_norm(input, &self.weight, self.epsilon)?)
    }
}
