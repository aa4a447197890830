//! A model's layers, with their weights loaded onto a back end.

use anyhow::Result;

use super::weight_map::{LayerWeights, MixerWeights, MtpWeights, StackWeights, WeightMap};
use crate::backend::{Backend, HeadNorms, StoredLinear, StoredTensor};

/// The part of a layer that mixes information between tokens.
pub enum Mixer<B: Backend> {
    Attention(Option<HeadNorms<B::Norm>>),
    GatedDelta(B::Delta),
}

pub struct Layer<B: Backend> {
    pub input_norm: B::Norm,
    pub input_proj: B::Matrix,
    pub mixer: Mixer<B>,
    /// The layer's index among those with the same kind of mixer. It selects the layer's part of the KV cache or of the
    /// recurrent states.
    pub cache_index: usize,
    pub output_proj: B::Matrix,
    pub mlp_norm: B::Norm,
    pub gate_up_proj: B::Matrix,
    pub down_proj: B::Matrix,
}

/// A run of layers and the final norm after them.
pub struct Stack<B: Backend> {
    pub layers: Vec<Layer<B>>,
    pub norm: B::Norm,
}

/// The multi-token prediction (MTP) head.
pub struct Mtp<B: Backend> {
    /// A norm and a projection for the token's embedding, and another pair for the hidden state. The two projections
    /// are the halves of `mtp.fc`, and the sum of their outputs is the stack's input.
    pub inputs: [(B::Norm, B::Matrix); 2],
    pub stack: Stack<B>,
}

pub struct Model<B: Backend> {
    /// `None` if the embedding is tied to the LM head.
    embedding: Option<B::Matrix>,
    pub stack: Stack<B>,
    pub lm_head: B::Matrix,
    pub mtp: Option<Mtp<B>>,
}

impl<B: Backend> Model<B> {
    pub fn load(backend: &B, weights: &WeightMap, epsilon: f32) -> Result<Self> {
        let mut loader = Loader { backend, epsilon, num_attention_layers: 0, num_delta_layers: 0 };
        Ok(Self {
            stack: loader.stack(&weights.stack)?,
            mtp: weights.mtp.as_ref().map(|mtp| loader.mtp(mtp)).transpose()?,
            embedding: weights.embedding.as_ref().map(|table| backend.load_embedding(table)).transpose()?,
            lm_head: backend.load_head(&weights.lm_head)?,
        })
    }

    pub fn embedding(&self) -> &B::Matrix {
        self.embedding.as_ref().unwrap_or(&self.lm_head)
    }
}

struct Loader<'a, B> {
    backend: &'a B,
    epsilon: f32,
    num_attention_layers: usize,
    num_delta_layers: usize,
}

impl<B: Backend> Loader<'_, B> {
    fn norm(&self, weight: &StoredTensor) -> Result<B::Norm> {
        self.backend.load_norm(weight, self.epsilon)
    }

    fn linear(&self, layer: &StoredLinear) -> Result<B::Matrix> {
        self.backend.load_linear(std::slice::from_ref(layer))
    }

    fn stack(&mut self, weights: &StackWeights) -> Result<Stack<B>> {
        let layers = weights.layers.iter().map(|layer| self.layer(layer)).collect::<Result<_>>()?;
        Ok(Stack { layers, norm: self.norm(&weights.norm)? })
    }

    fn layer(&mut self, weights: &LayerWeights) -> Result<Layer<B>> {
        let (mixer, next_index) = match &weights.mixer {
            MixerWeights::Attention(norms) => {
                let load = |norms: &HeadNorms<StoredTensor>| {
                    anyhow::Ok(HeadNorms { query: self.norm(&norms.query)?, key: self.norm(&norms.key)? })
                };
                (Mixer::Attention(norms.as_deref().map(load).transpose()?), &mut self.num_attention_layers)
            }
            MixerWeights::GatedDelta(shape, weights) => {
                (Mixer::GatedDelta(self.backend.load_delta(shape, weights)?), &mut self.num_delta_layers)
            }
        };
        Ok(Layer {
            cache_index: std::mem::replace(next_index, *next_index + 1),
            mixer,
            input_norm: self.norm(&weights.input_norm)?,
            input_proj: self.backend.load_linear(&weights.inputs)?,
            output_proj: self.linear(&weights.output)?,
            mlp_norm: self.norm(&weights.mlp_norm)?,
            gate_up_proj: self.backend.load_gated(&weights.gate_proj, &weights.up_proj)?,
            down_proj: self.linear(&weights.down_proj)?,
        })
    }

    fn mtp(&mut self, weights: &MtpWeights) -> Result<Mtp<B>> {
        let hidden_size = weights.fc.rows();
        let input = |half: usize, norm: &StoredTensor| {
            let columns = weights.fc.read_columns(half * hidden_size..(half + 1) * hidden_size)?;
            anyhow::Ok((self.norm(norm)?, self.linear(&(&columns).into())?))
        };
        let inputs = [input(0, &weights.embedding_norm)?, input(1, &weights.hidden_norm)?];
        Ok(Mtp { inputs, stack: self.stack(&weights.stack)? })
    }
}
