//! Finds a checkpoint's tensors by name, and checks them against the config.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::config::Config;
use super::family::ExpertsTraits;
use super::layer_spec::{LayerSpec, MixerSpec};
use super::pooling::Pooling;
use super::weight_map::{LayerWeights, MixerWeights, MlpWeights, MtpWeights, StackWeights, WeightMap};
use super::weights::Weights;
use crate::backend::{DeltaShape, ExpertsShape, HeadNorms, StoredDelta, StoredExperts, StoredLinear, StoredMlp};
use crate::backend::{StoredSharedExpert, StoredTensor, Window};

const EMBED_TOKENS: &str = "embed_tokens.weight";
pub const LM_HEAD: &str = "lm_head.weight";

impl WeightMap {
    pub fn find(config: &Config, weights: &dyn Weights, with_mtp: bool) -> Result<Self> {
        let adds_one = config.family.norms_add_one && !weights.norms_include_one();
        let finder = WeightFinder { config, weights, adds_one };
        finder.check_layer_count()?;
        let (lm_head, embedding) = finder.head_and_embedding()?;
        let (mtp, has_per_tensor_types) = (with_mtp.then(|| finder.mtp()).transpose()?, weights.has_per_tensor_types());
        let stack = finder.stack("", &config.layers)?;
        Ok(Self {
            stack,
            embedding,
            lm_head,
            mtp,
            has_per_tensor_types,
            projection: Arc::default(),
            files: weights.files(),
        })
    }

    /// Like [`WeightMap::find`], but a model with `pooling` need not have an LM head. Its embedding then stands in.
    pub fn find_pooled(
        config: &Config,
        weights: &dyn Weights,
        pooling: Option<&Pooling>,
        with_mtp: bool,
    ) -> Result<Self> {
        let Some(pooling) = pooling else { return Self::find(config, weights, with_mtp) };
        let tie_word_embeddings = config.tie_word_embeddings || !weights.has(LM_HEAD);
        let found = Self::find(&Config { tie_word_embeddings, ..config.clone() }, weights, with_mtp)?;
        Ok(Self { projection: Arc::clone(&pooling.projection), ..found })
    }
}

/// The rows of a gated `q_proj` that give the queries, and those that give the output gates. In the checkpoint each
/// head's query is followed by its gate, and the back ends expect all gates last.
pub fn gated_query_rows(config: &Config) -> [Vec<usize>; 2] {
    let (query, size) = (config.query_and_kv_widths().0, config.attention.head_size);
    [0, size].map(|first| (0..query).map(|row| first + row / size * 2 * size + row % size).collect())
}

struct WeightFinder<'a> {
    config: &'a Config,
    weights: &'a dyn Weights,
    /// Whether 1 must be added to the norms' weights.
    adds_one: bool,
}

impl WeightFinder<'_> {
    /// Fails if the checkpoint has more layers than the config. Its first layers alone would run, but give nonsense.
    fn check_layer_count(&self) -> Result<()> {
        let has = |layer: usize, module| self.weights.has(&format!("layers.{layer}.{module}.weight"));
        let count = self.config.layers.len();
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
        if self.adds_one { map_values(&stored, |weight| 1.0 + weight) } else { Ok(stored) }
    }

    fn stack(&self, prefix: &str, specs: &[LayerSpec]) -> Result<StackWeights> {
        let layer = |(index, &spec)| self.layer(&format!("{prefix}layers.{index}"), spec);
        let layers = specs.iter().enumerate().map(layer).collect::<Result<_>>()?;
        let mut norm = self.norm(&format!("{prefix}norm"), self.config.hidden_size)?;
        // The LM head is linear, so dividing its input divides the logits, at no cost for each token.
        let divisor = self.config.multipliers.logits_scaling;
        if divisor != 1.0 {
            norm = map_values(&norm, |weight| weight / divisor)?;
        }
        Ok(StackWeights { layers, norm })
    }

    fn layer(&self, name: &str, spec: LayerSpec) -> Result<LayerWeights> {
        let Config { family, hidden_size, intermediate_size, mlp_bias, delta, experts, .. } = *self.config;
        let (inputs, mixer, output) = match delta.filter(|_| spec.mixer == MixerSpec::GatedDelta) {
            Some(shape) => self.delta(&format!("{name}.linear_attn"), shape)?,
            None => self.attention(&format!("{name}.self_attn"))?,
        };
        let norm = |module| self.norm(&format!("{name}.{module}_layernorm"), hidden_size);
        let (input_norm, post_attention) = (norm("input")?, norm("post_attention")?);
        let (mlp_norm, output_norms) = match family.has_sandwich_norms {
            true => (norm("pre_feedforward")?, Some([post_attention, norm("post_feedforward")?])),
            false => (post_attention, None),
        };
        let mlp = match family.experts.as_ref().zip(experts).filter(|_| spec.has_experts) {
            Some((traits, shape)) => MlpWeights::Experts(Box::new(self.experts(name, traits, shape)?)),
            None => MlpWeights::Dense(Box::new(self.mlp(&format!("{name}.mlp"), intermediate_size, mlp_bias)?)),
        };
        Ok(LayerWeights { spec, input_norm, inputs, mixer, output, mlp_norm, mlp, output_norms })
    }

    fn mlp(&self, name: &str, width: usize, has_bias: bool) -> Result<StoredMlp> {
        let hidden_size = self.config.hidden_size;
        let linear = |module, outputs, inputs| self.linear(&format!("{name}.{module}"), outputs, inputs, has_bias);
        Ok(StoredMlp {
            gate: linear("gate_proj", width, hidden_size)?,
            up: linear("up_proj", width, hidden_size)?,
            down: linear("down_proj", hidden_size, width)?,
        })
    }

    fn experts(&self, layer: &str, traits: &ExpertsTraits, shape: ExpertsShape) -> Result<StoredExperts> {
        let is_present = |router: &&&str| self.weights.has(&format!("{layer}.{router}.weight"));
        let router = traits.routers.iter().find(is_present).unwrap_or(&traits.routers[0]);
        let block = format!("{layer}.{}", router.split('.').next().unwrap_or(router));
        let matrix = |name: String, rows| self.weights.tensor(&format!("{name}.weight"), &[rows, shape.hidden_size]);
        let shared = |width| {
            let mlp = self.mlp(&format!("{block}.shared_expert"), width, false)?;
            anyhow::Ok(StoredSharedExpert { mlp, gate: matrix(format!("{block}.shared_expert_gate"), 1)? })
        };
        Ok(StoredExperts {
            shape,
            router: matrix(format!("{layer}.{router}"), shape.num_experts)?,
            experts: self.weights.experts(&block, &shape)?,
            shared: shape.shared_intermediate_size.map(shared).transpose()?,
        })
    }

    fn attention(&self, name: &str) -> Result<(Vec<StoredLinear>, MixerWeights, StoredLinear)> {
        let Config { hidden_size, qkv_bias, o_proj_bias, attention, family, .. } = *self.config;
        let ((query, kv), size) = (self.config.query_and_kv_widths(), attention.head_size);
        let input = |module, outputs| self.linear(&format!("{name}.{module}"), outputs, hidden_size, qkv_bias);
        let (queries, gates) = if family.has_output_gate {
            let both = input("q_proj", 2 * query)?;
            let [queries, gates] = gated_query_rows(self.config).map(|rows| {
                let select = |tensor: &StoredTensor| tensor.select_rows(rows.iter().copied());
                StoredLinear { weight: select(&both.weight), bias: both.bias.as_ref().map(select) }
            });
            (queries, Some(gates))
        } else {
            (input("q_proj", query)?, None)
        };
        let norm = |module| self.norm(&format!("{name}.{module}"), size);
        let norms = || anyhow::Ok(Box::new(HeadNorms { query: norm("q_norm")?, key: norm("k_norm")? }));
        Ok((
            [queries, input("k_proj", kv)?, input("v_proj", kv)?].into_iter().chain(gates).collect(),
            MixerWeights::Attention(family.has_qk_norm.then(norms).transpose()?),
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
        let is_full = self.config.layers.iter().filter_map(LayerSpec::window).all(|window| window == Window::Full);
        ensure!(is_full, "an MTP head is not supported with sliding windows; use another speculative method");
        let mixer = MixerSpec::Attention { window: Window::Full, rotary: Some(0) };
        Ok(MtpWeights {
            embedding_norm: self.norm("mtp.pre_fc_norm_embedding", hidden_size)?,
            hidden_norm: self.norm("mtp.pre_fc_norm_hidden", hidden_size)?,
            fc: self.weights.tensor(FC, &[hidden_size, 2 * hidden_size])?,
            stack: self.stack("mtp.", &[LayerSpec { mixer, has_experts: self.config.experts.is_some() }])?,
        })
    }
}

fn map_values(stored: &StoredTensor, map: impl Fn(f32) -> f32) -> Result<StoredTensor> {
    Ok(StoredTensor::from_values(&stored.values()?.into_iter().map(map).collect::<Vec<_>>(), &stored.shape))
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
