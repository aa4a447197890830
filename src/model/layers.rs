//! A model's layers, with their weights loaded onto a back end.

use anyhow::Result;

use super::config::Config;
use super::layer_spec::MixerSpec;
use super::weight_map::{LayerWeights, MixerWeights, MlpWeights, MtpWeights, StackWeights, WeightMap};
use crate::backend::{AttentionLayer, Backend, HeadNorms, StoredLinear, StoredTensor};

/// The part of a layer that mixes information between tokens.
pub enum Mixer<B: Backend> {
    Attention(AttentionLayer<B::Norm>),
    /// The layer's index in a recurrent state, and its weights.
    GatedDelta(usize, B::Delta),
}

pub enum Mlp<B: Backend> {
    Dense { gate_up_proj: B::Matrix, down_proj: B::Matrix },
    Experts(B::Experts),
}

pub struct Layer<B: Backend> {
    pub input_norm: B::Norm,
    pub input_proj: B::Matrix,
    pub mixer: Mixer<B>,
    pub output_proj: B::Matrix,
    pub mixer_output_norm: Option<B::Norm>,
    pub mlp_norm: B::Norm,
    pub mlp: Mlp<B>,
    pub mlp_output_norm: Option<B::Norm>,
}

/// A run of layers and the final norm after them.
pub struct Stack<B: Backend> {
    pub layers: Vec<Layer<B>>,
    pub norm: B::Norm,
    /// The factor of what each mixer and each MLP adds to the residual.
    pub residual_multiplier: f32,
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
    /// `cache_places` has the cache group of each attention layer, and the layer's index within that group.
    pub fn load(backend: &B, config: &Config, weights: &WeightMap, cache_places: &[[usize; 2]]) -> Result<Self> {
        let mut loader = Loader { backend, config, cache_places, num_attention_layers: 0, num_delta_layers: 0 };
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
    config: &'a Config,
    cache_places: &'a [[usize; 2]],
    num_attention_layers: usize,
    num_delta_layers: usize,
}

impl<B: Backend> Loader<'_, B> {
    fn norm(&self, weight: &StoredTensor) -> Result<B::Norm> {
        self.backend.load_norm(weight, self.config.rms_norm_eps as f32)
    }

    fn linear(&self, layer: &StoredLinear) -> Result<B::Matrix> {
        self.backend.load_linear(std::slice::from_ref(layer))
    }

    fn stack(&mut self, weights: &StackWeights) -> Result<Stack<B>> {
        let layers = weights.layers.iter().map(|layer| self.layer(layer)).collect::<Result<_>>()?;
        let residual_multiplier = self.config.multipliers.residual_multiplier;
        Ok(Stack { layers, norm: self.norm(&weights.norm)?, residual_multiplier })
    }

    fn mixer(&mut self, weights: &LayerWeights) -> Result<Mixer<B>> {
        Ok(match &weights.mixer {
            MixerWeights::Attention(norms) => {
                let [cache_group, cache_index] = self.cache_places[self.num_attention_layers];
                self.num_attention_layers += 1;
                let load = |norms: &HeadNorms<StoredTensor>| {
                    anyhow::Ok(HeadNorms { query: self.norm(&norms.query)?, key: self.norm(&norms.key)? })
                };
                Mixer::Attention(AttentionLayer {
                    cache_group,
                    cache_index,
                    rotary: if let MixerSpec::Attention { rotary, .. } = weights.spec.mixer { rotary } else { None },
                    scale: self.config.multipliers.attention_multiplier,
                    has_output_gate: self.config.family.has_output_gate,
                    norms: norms.as_deref().map(load).transpose()?,
                })
            }
            MixerWeights::GatedDelta(shape, weights) => {
                self.num_delta_layers += 1;
                Mixer::GatedDelta(self.num_delta_layers - 1, self.backend.load_delta(shape, weights)?)
            }
        })
    }

    fn layer(&mut self, weights: &LayerWeights) -> Result<Layer<B>> {
        let mixer = self.mixer(weights)?;
        let output_norm =
            |index: usize| weights.output_norms.as_ref().map(|norms| self.norm(&norms[index])).transpose();
        Ok(Layer {
            mixer,
            input_norm: self.norm(&weights.input_norm)?,
            input_proj: self.backend.load_linear(&weights.inputs)?,
            output_proj: self.linear(&weights.output)?,
            mixer_output_norm: output_norm(0)?,
            mlp_norm: self.norm(&weights.mlp_norm)?,
            mlp: match &weights.mlp {
                MlpWeights::Dense(mlp) => Mlp::Dense {
                    gate_up_proj: self.backend.load_gated(&mlp.gate, &mlp.up, self.config.family.activation.1)?,
                    down_proj: self.linear(&mlp.down)?,
                },
                MlpWeights::Experts(experts) => Mlp::Experts(self.backend.load_experts(experts)?),
            },
            mlp_output_norm: output_norm(1)?,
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
