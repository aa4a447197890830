//! Finds a checkpoint's tensors by name, checks them against the config, and arranges them for the decoder. The
//! matrices stay on disk until a back end loads them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::config::{Config, Family, LayerType};
use super::weights::Weights;
use crate::backend::{DeltaShape, HeadNorms, StoredDelta, StoredLinear, StoredTensor};

const EMBED_TOKENS: &str = "embed_tokens.weight";
const LM_HEAD: &str = "lm_head.weight";

/// The weights of a layer's attention or Gated DeltaNet, apart from its input and output projections.
pub enum MixerWeights {
    Attention(Option<Box<HeadNorms<StoredTensor>>>),
    GatedDelta(DeltaShape, Box<StoredDelta>),
}

pub struct LayerWeights {
    pub input_norm: StoredTensor,
    /// The mixer's input projections, such as Q, K and V. A back end fuses them into one matrix, in this order.
    pub inputs: Vec<StoredLinear>,
    pub mixer: MixerWeights,
    pub output: StoredLinear,
    pub mlp_norm: StoredTensor,
    pub gate_proj: StoredLinear,
    pub up_proj: StoredLinear,
    pub down_proj: StoredLinear,
}

impl LayerWeights {
    /// The layer's matrices, in the groups that a back end fuses.
    fn fused(&self) -> [Vec<&StoredTensor>; 4] {
        let inputs = self.inputs.iter().map(|input| &input.weight).collect();
        [
            inputs,
            vec![&self.output.weight],
            vec![&self.gate_proj.weight, &self.up_proj.weight],
            vec![&self.down_proj.weight],
        ]
    }

    fn num_params(&self) -> usize {
        self.fused().iter().flatten().map(|matrix| matrix.count()).sum()
    }

    /// Returns each matrix with its role. `layer` is this layer's index, and `layers` is the number of layers.
    fn matrices_mut(&mut self, layer: usize, layers: usize) -> impl Iterator<Item = (Role, &mut StoredTensor)> {
        // A Gated DeltaNet layer has its value projection in its first matrix, with the queries and keys.
        let v_index = if matches!(self.mixer, MixerWeights::Attention(_)) { 2 } else { 0 };
        let role = move |index| if index == v_index { Role::Values { layer, layers } } else { Role::Other };
        let inputs = (0..).map(role).zip(&mut self.inputs);
        let others = [&mut self.output, &mut self.gate_proj, &mut self.up_proj].map(|matrix| (Role::Other, matrix));
        let all = inputs.chain(others).chain([(Role::Down { layer, layers }, &mut self.down_proj)]);
        all.map(|(role, matrix)| (role, &mut matrix.weight))
    }
}

/// A matrix's role in the model. `--quantize q4_k_m` gives more bits to some roles.
#[derive(Clone, Copy)]
pub enum Role {
    Head,
    Values { layer: usize, layers: usize },
    Down { layer: usize, layers: usize },
    Other,
}

/// A run of layers, and the final norm before the LM head.
pub struct StackWeights {
    pub layers: Vec<LayerWeights>,
    pub norm: StoredTensor,
}

/// The multi-token prediction (MTP) head. It drafts the next token from a token's embedding and the hidden state of the
/// position before that token.
pub struct MtpWeights {
    pub embedding_norm: StoredTensor,
    pub hidden_norm: StoredTensor,
    /// A projection of the embedding and the hidden state, concatenated in that order.
    pub fc: StoredTensor,
    pub stack: StackWeights,
}

pub struct WeightMap {
    /// `None` if the embedding is tied to the LM head.
    pub embedding: Option<StoredTensor>,
    pub stack: StackWeights,
    pub lm_head: StoredTensor,
    pub mtp: Option<MtpWeights>,
    /// See [`Weights::has_per_tensor_types`].
    pub has_per_tensor_types: bool,
}

impl WeightMap {
    pub fn find(config: &Config, weights: &dyn Weights, with_mtp: bool) -> Result<Self> {
        let finder = WeightFinder { config, weights };
        finder.check_layer_count()?;
        let (lm_head, embedding) = finder.head_and_embedding()?;
        let (mtp, has_per_tensor_types) = (with_mtp.then(|| finder.mtp()).transpose()?, weights.has_per_tensor_types());
        Ok(Self { stack: finder.stack("", &config.layer_types)?, embedding, lm_head, mtp, has_per_tensor_types })
    }

    /// All matrices, in the groups that a back end fuses. The LM head comes first.
    pub fn fused(&self) -> impl Iterator<Item = Vec<&StoredTensor>> {
        let layers = self.stack.layers.iter().chain(self.mtp.iter().flat_map(|mtp| &mtp.stack.layers));
        let unfused = [&self.lm_head].into_iter().chain(&self.embedding).chain(self.mtp.as_ref().map(|mtp| &mtp.fc));
        unfused.map(|matrix| vec![matrix]).chain(layers.flat_map(LayerWeights::fused))
    }

    pub fn matrices_mut(&mut self) -> impl Iterator<Item = (Role, &mut StoredTensor)> {
        let (fc, mtp_layers) = self.mtp.as_mut().map(|mtp| (&mut mtp.fc, &mut mtp.stack.layers)).unzip();
        // The MTP layer comes after the last layer but is left out of the count, so the other layers keep their roles.
        let count = self.stack.layers.len();
        let layers = self.stack.layers.iter_mut().chain(mtp_layers.into_iter().flatten()).enumerate();
        let others = self.embedding.iter_mut().chain(fc).map(|matrix| (Role::Other, matrix));
        let layers = layers.flat_map(move |(index, layer)| layer.matrices_mut(index, count));
        [(Role::Head, &mut self.lm_head)].into_iter().chain(others).chain(layers)
    }

    /// The sorted names of the encodings that the matrices have, without duplicates.
    pub fn encodings(&self) -> Vec<String> {
        let names: BTreeSet<_> = self.fused().flatten().map(|matrix| matrix.encoding().to_string()).collect();
        names.into_iter().collect()
    }

    pub fn is_quantized(&self) -> bool {
        self.fused().flatten().any(|matrix| matrix.encoding().is_quantized())
    }

    /// The number of parameters in the LM head, which every step reads.
    pub fn head_params(&self) -> usize {
        self.lm_head.count()
    }

    pub fn layer_params(&self) -> usize {
        self.stack.layers.iter().map(LayerWeights::num_params).sum()
    }

    pub fn mtp_params(&self) -> usize {
        self.mtp.as_ref().map_or(0, |mtp| mtp.fc.count() + mtp.stack.layers[0].num_params())
    }
}

struct WeightFinder<'a> {
    config: &'a Config,
    weights: &'a dyn Weights,
}

impl WeightFinder<'_> {
    /// Fails if the checkpoint has more layers than the config. Its first layers alone would run, but give nonsense.
    fn check_layer_count(&self) -> Result<()> {
        let has = |layer: usize, module| self.weights.has(&format!("layers.{layer}.{module}.weight"));
        let count = self.config.layer_types.len();
        // Some checkpoints store an MTP layer, which has `eh_proj`, under the index after the model's last layer.
        let extra = (count..).take_while(|&layer| has(layer, "input_layernorm") && !has(layer, "eh_proj")).count();
        ensure!(
            extra == 0,
            "the weights have {} layers, but num_hidden_layers is {count}; use the config.json that belongs to them",
            count + extra
        );
        Ok(())
    }

    fn linear(&self, name: &str, outputs: usize, inputs: usize, has_bias: bool) -> Result<StoredLinear> {
        let weight = self.weights.tensor(&format!("{name}.weight"), &[outputs, inputs])?;
        let bias = has_bias.then(|| self.weights.tensor(&format!("{name}.bias"), &[outputs])).transpose()?;
        Ok(StoredLinear { weight, bias })
    }

    /// Returns the LM head, and the embedding unless the two are tied. As in transformers, two tensors that differ stay
    /// separate even if the config ties them.
    fn head_and_embedding(&self) -> Result<(StoredTensor, Option<StoredTensor>)> {
        let tensor = |name| self.weights.tensor(name, &[self.config.vocab_size, self.config.hidden_size]);
        for (missing, other) in [(LM_HEAD, EMBED_TOKENS), (EMBED_TOKENS, LM_HEAD)] {
            if self.config.tie_word_embeddings && !self.weights.has(missing) {
                return Ok((tensor(other)?, None));
            }
        }
        let (lm_head, embedding) = (tensor(LM_HEAD)?, tensor(EMBED_TOKENS)?);
        let is_shared = self.config.tie_word_embeddings && are_equal(&lm_head, &embedding)?;
        Ok((lm_head, (!is_shared).then_some(embedding)))
    }

    fn norm(&self, name: &str, width: usize) -> Result<StoredTensor> {
        let stored = self.weights.tensor(&format!("{name}.weight"), &[width])?;
        if self.config.family != Family::Qwen3_5 || self.weights.norms_include_one() {
            return Ok(stored);
        }
        Ok(StoredTensor::from_values(&stored.values()?.iter().map(|weight| 1.0 + weight).collect::<Vec<_>>(), &[width]))
    }

    fn stack(&self, prefix: &str, layer_types: &[LayerType]) -> Result<StackWeights> {
        let layer = |(index, &layer_type)| self.layer(&format!("{prefix}layers.{index}"), layer_type);
        let layers = layer_types.iter().enumerate().map(layer).collect::<Result<_>>()?;
        Ok(StackWeights { layers, norm: self.norm(&format!("{prefix}norm"), self.config.hidden_size)? })
    }

    fn layer(&self, name: &str, layer_type: LayerType) -> Result<LayerWeights> {
        let Config { hidden_size, intermediate_size, mlp_bias, delta, .. } = *self.config;
        let mlp = |module, outputs, inputs| self.linear(&format!("{name}.mlp.{module}"), outputs, inputs, mlp_bias);
        let (inputs, mixer, output) = match delta.filter(|_| layer_type == LayerType::LinearAttention) {
            Some(shape) => self.delta(&format!("{name}.linear_attn"), shape)?,
            None => self.attention(&format!("{name}.self_attn"))?,
        };
        Ok(LayerWeights {
            input_norm: self.norm(&format!("{name}.input_layernorm"), hidden_size)?,
            mlp_norm: self.norm(&format!("{name}.post_attention_layernorm"), hidden_size)?,
            gate_proj: mlp("gate_proj", intermediate_size, hidden_size)?,
            up_proj: mlp("up_proj", intermediate_size, hidden_size)?,
            down_proj: mlp("down_proj", hidden_size, intermediate_size)?,
            inputs,
            mixer,
            output,
        })
    }

    fn attention(&self, name: &str) -> Result<(Vec<StoredLinear>, MixerWeights, StoredLinear)> {
        let Config { hidden_size, qkv_bias, o_proj_bias, attention, family, .. } = *self.config;
        let ((query, kv), size) = (self.config.query_and_kv_widths(), attention.head_size);
        let input = |module, outputs| self.linear(&format!("{name}.{module}"), outputs, hidden_size, qkv_bias);
        let (queries, gates) = if family == Family::Qwen3_5 {
            // In `q_proj`, each head's query is followed by its output gate. The back ends expect all gates last.
            let both = input("q_proj", 2 * query)?;
            let half = |first: usize| {
                let select = |tensor: &StoredTensor| {
                    tensor.select_rows((0..query).map(|row| first + row / size * 2 * size + row % size))
                };
                StoredLinear { weight: select(&both.weight), bias: both.bias.as_ref().map(select) }
            };
            (half(0), Some(half(size)))
        } else {
            (input("q_proj", query)?, None)
        };
        let norm = |module| self.norm(&format!("{name}.{module}"), size);
        let norms = || anyhow::Ok(Box::new(HeadNorms { query: norm("q_norm")?, key: norm("k_norm")? }));
        Ok((
            [queries, input("k_proj", kv)?, input("v_proj", kv)?].into_iter().chain(gates).collect(),
            MixerWeights::Attention(self.config.qk_norm.then(norms).transpose()?),
            self.linear(&format!("{name}.o_proj"), hidden_size, query, o_proj_bias)?,
        ))
    }

    fn delta(&self, name: &str, shape: DeltaShape) -> Result<(Vec<StoredLinear>, MixerWeights, StoredLinear)> {
        let (hidden_size, heads) = (self.config.hidden_size, shape.value_heads);
        let tensor = |module, sizes: &[usize]| self.weights.tensor(&format!("{name}.{module}"), sizes);
        let input = |(module, outputs)| self.linear(&format!("{name}.in_proj_{module}"), outputs, hidden_size, false);
        let inputs = [("qkv", shape.channels()), ("z", shape.output_width()), ("b", heads), ("a", heads)].map(input);
        let weights = StoredDelta {
            convolution: tensor("conv1d.weight", &[shape.channels(), 1, shape.conv_kernel_size])?,
            a_log: tensor("A_log", &[heads])?,
            dt_bias: tensor("dt_bias", &[heads])?,
            norm: tensor("norm.weight", &[shape.value_size])?,
            epsilon: self.config.rms_norm_eps as f32,
        };
        Ok((
            inputs.into_iter().collect::<Result<_>>()?,
            MixerWeights::GatedDelta(shape, Box::new(weights)),
            self.linear(&format!("{name}.out_proj"), hidden_size, shape.output_width(), false)?,
        ))
    }

    fn mtp(&self) -> Result<MtpWeights> {
        const FC: &str = "mtp.fc.weight";
        let hidden_size = self.config.hidden_size;
        ensure!(self.weights.has(FC), "the checkpoint has no MTP head (no {FC}); use another speculative method");
        Ok(MtpWeights {
            embedding_norm: self.norm("mtp.pre_fc_norm_embedding", hidden_size)?,
            hidden_norm: self.norm("mtp.pre_fc_norm_hidden", hidden_size)?,
            fc: self.weights.tensor(FC, &[hidden_size, 2 * hidden_size])?,
            stack: self.stack("mtp.", &[LayerType::FullAttention])?,
        })
    }
}

fn are_equal(a: &StoredTensor, b: &StoredTensor) -> Result<bool> {
    if a.encoding() != b.encoding() {
        return Ok(false);
    }
    for (a, b) in a.slabs()?.zip(b.slabs()?) {
        if bytemuck::cast_slice::<_, u32>(&a.values()?) != bytemuck::cast_slice::<_, u32>(&b.values()?) {
            return Ok(false);
        }
    }
    Ok(true)
}
