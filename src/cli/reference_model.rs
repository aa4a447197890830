//! Runs candle-transformers' own models, as the independent reference of `sconce check` and the baseline of benchmarks.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::{Activation, VarBuilder};
use candle_transformers::models::{llama, qwen2, qwen3};

use crate::backend::StoredTensor;
use crate::model::{Checkpoint, Config, Family, MixerWeights, RopeScaling, WeightMap};

/// A model of candle-transformers, which runs on the CPU in f32.
pub enum ReferenceModel {
    /// The model, its KV cache, and an empty cache that is copied to start a new sequence.
    Llama(llama::Llama, Box<[llama::Cache; 2]>),
    Qwen2(qwen2::ModelForCausalLM),
    Qwen3(qwen3::ModelForCausalLM),
}

impl ReferenceModel {
    /// Names a feature of the model that candle-transformers lacks or would ignore, if there is one.
    pub fn missing_feature(config: &Config) -> Option<&'static str> {
        let has_default_head_dim = config.attention.head_size * config.attention.query_heads == config.hidden_size;
        match (config.family, &config.rope.scaling) {
            (Family::Qwen3_5, _) => Some("gated layers"),
            (Family::Llama, _) if config.qkv_bias || config.mlp_bias => Some("biases"),
            (Family::Llama | Family::Qwen2, _) if !has_default_head_dim => Some("head_dim"),
            (_, RopeScaling::None) | (Family::Llama, RopeScaling::Llama3 { .. }) => None,
            _ => Some("rope_scaling"),
        }
    }

    /// Loads the model for sequences of up to `max_positions` tokens.
    pub fn load(checkpoint: &Checkpoint, max_positions: usize) -> Result<Self> {
        let config = &checkpoint.config;
        let tensors = VarBuilder::from_tensors(read_tensors(checkpoint.weight_map(false)?)?, DType::F32, &Device::Cpu);

        macro_rules! config {
            ($family:ident { $($rest:tt)* }) => {
                $family::Config {
                    vocab_size: config.vocab_size,
                    hidden_size: config.hidden_size,
                    intermediate_size: config.intermediate_size,
                    num_hidden_layers: config.attention.layers,
                    num_attention_heads: config.attention.query_heads,
                    num_key_value_heads: config.attention.kv_heads,
                    max_position_embeddings: max_positions,
                    tie_word_embeddings: false,
                    rope_theta: config.rope.theta as _,
                    rms_norm_eps: config.rms_norm_eps,
                    $($rest)*
                }
            };
        }
        Ok(match config.family {
            Family::Llama => {
                let rope_scaling = llama3_scaling(&config.rope.scaling);
                let config =
                    config!(llama { use_flash_attn: false, bos_token_id: None, eos_token_id: None, rope_scaling });
                let cache = llama::Cache::new(true, DType::F32, &config, &Device::Cpu)?;
                Self::Llama(llama::Llama::load(tensors, &config)?, Box::new([cache.clone(), cache]))
            }
            Family::Qwen3_5 => bail!("candle-transformers has no Qwen3.5"),
            Family::Qwen2 => {
                let config = config!(qwen2 {
                    sliding_window: max_positions,
                    max_window_layers: 0,
                    use_sliding_window: false,
                    hidden_act: Activation::Silu
                });
                Self::Qwen2(qwen2::ModelForCausalLM::new(&config, tensors)?)
            }
            Family::Qwen3 => {
                let config = config!(qwen3 {
                    head_dim: config.attention.head_size,
                    attention_bias: config.qkv_bias,
                    sliding_window: None,
                    max_window_layers: 0,
                    use_sliding_window: false,
                    hidden_act: Activation::Silu,
                });
                Self::Qwen3(qwen3::ModelForCausalLM::new(&config, tensors)?)
            }
        })
    }

    /// Returns the logits after the last of `tokens`, which start at `position`. Position 0 starts a new sequence.
    pub fn forward(&mut self, tokens: &[u32], position: usize) -> Result<Vec<f32>> {
        if position == 0 {
            match self {
                Self::Llama(_, caches) => caches[0] = caches[1].clone(),
                Self::Qwen2(model) => model.clear_kv_cache(),
                Self::Qwen3(model) => model.clear_kv_cache(),
            }
        }
        let input = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        let logits = match self {
            Self::Llama(model, caches) => model.forward(&input, position, &mut caches[0]),
            Self::Qwen2(model) => model.forward(&input, position),
            Self::Qwen3(model) => model.forward(&input, position),
        };
        Ok(logits?.flatten_all()?.to_vec1()?)
    }
}

/// Reads the weights as f32 tensors, under transformers' names.
fn read_tensors(weights: WeightMap) -> Result<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    let mut add = |name: &str, stored: &StoredTensor| {
        stored.read(DType::F32).map(|tensor| _ = tensors.insert(name.into(), tensor))
    };
    for (index, layer) in weights.stack.layers.iter().enumerate() {
        let mut add = |name: &str, kind, stored| add(&format!("model.layers.{index}.{name}.{kind}"), stored);
        let inputs = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].into_iter().zip(&layer.inputs);
        let mlp =
            [("mlp.gate_proj", &layer.gate_proj), ("mlp.up_proj", &layer.up_proj), ("mlp.down_proj", &layer.down_proj)];
        for (name, linear) in inputs.chain(mlp).chain([("self_attn.o_proj", &layer.output)]) {
            add(name, "weight", &linear.weight)?;
            linear.bias.iter().try_for_each(|bias| add(name, "bias", bias))?;
        }
        add("input_layernorm", "weight", &layer.input_norm)?;
        add("post_attention_layernorm", "weight", &layer.mlp_norm)?;
        if let MixerWeights::Attention(Some(norms)) = &layer.mixer {
            add("self_attn.q_norm", "weight", &norms.query)?;
            add("self_attn.k_norm", "weight", &norms.key)?;
        }
    }
    add("model.norm.weight", &weights.stack.norm)?;
    let lm_head = weights.lm_head.read(DType::F32)?;
    let embedding = weights.embedding.map_or(Ok(lm_head.clone()), |table| table.read(DType::F32))?;
    tensors.extend([("lm_head.weight".into(), lm_head), ("model.embed_tokens.weight".into(), embedding)]);
    Ok(tensors)
}

fn llama3_scaling(scaling: &RopeScaling) -> Option<llama::Llama3RopeConfig> {
    let RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_length } = *scaling else {
        return None;
    };
    Some(llama::Llama3RopeConfig {
        factor: factor as f32,
        low_freq_factor: low_freq_factor as f32,
        high_freq_factor: high_freq_factor as f32,
        original_max_position_embeddings: original_length,
        rope_type: llama::Llama3RopeType::Llama3,
    })
}
