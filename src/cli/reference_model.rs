//! Runs candle-transformers' own models, as the independent reference of `sconce check` and the baseline of benchmarks.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::smol::smollm3;
use candle_transformers::models::{llama, mistral, mixtral, qwen2, qwen3, qwen3_moe};
use serde_json::{Value, from_value, json};

use crate::backend::{StoredMlp, StoredTensor, Window};
use crate::model::{Checkpoint, Config, MixerSpec, MixerWeights, MlpWeights, RopeScaling, WeightMap};

/// Runs a model over tokens that start at a position. Position 0 starts a new sequence.
type Forward = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>>;

/// A model of candle-transformers, which runs on the CPU in f32.
pub struct ReferenceModel(Forward);

impl ReferenceModel {
    /// Names a feature of the model that candle-transformers lacks or would ignore, if there is one.
    pub fn missing_feature(config: &Config) -> Option<&'static str> {
        let has_default_head_dim = config.attention.head_size * config.attention.query_heads == config.hidden_size;
        // Its windows are one position too wide, and have no effect on decoding.
        let has_windows = config.layers.iter().any(|layer| matches!(layer.window(), Some(Window::Sliding(_))));
        let has_biases = config.qkv_bias || config.o_proj_bias || config.mlp_bias;
        match (config.family.model_types[0], &config.ropes[0].scaling) {
            _ if config.delta.is_some() || config.family.has_output_gate => Some("gated layers"),
            _ if has_windows => Some("sliding windows"),
            ("granite" | "granitemoe", _) => Some("multipliers"),
            ("gemma3_text", _) => Some("query_pre_attn_scalar"),
            ("llama" | "mistral" | "mixtral" | "smollm3", _) if has_biases => Some("biases"),
            ("llama" | "qwen2" | "mixtral" | "smollm3", _) if !has_default_head_dim => Some("head_dim"),
            ("qwen3_moe", _) if config.layers.iter().any(|layer| !layer.has_experts) => Some("dense layers"),
            ("qwen3_moe", _) if candle_core::utils::cuda_is_available() => Some("experts on the CPU in a CUDA build"),
            ("llama", RopeScaling::Llama3 { .. }) => None,
            ("llama" | "qwen2" | "qwen3" | "qwen3_moe" | "mistral" | "mixtral" | "smollm3", scaling) => {
                (*scaling != RopeScaling::None).then_some("rope_scaling")
            }
            _ => Some("family"),
        }
    }

    /// Loads the model for sequences of up to `max_positions` tokens.
    pub fn load(checkpoint: &Checkpoint, max_positions: usize) -> Result<Self> {
        let (config, json) = (&checkpoint.config, config_json(&checkpoint.config, max_positions));
        let model_type = config.family.model_types[0];
        let tensors = read_tensors(checkpoint.weight_map(false)?, model_type == "mixtral")?;
        let tensors = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        // A copy of a model shares its weights, and has the empty cache that a new sequence needs.
        macro_rules! forward {
            ($model:ty) => {{
                let empty = <$model>::new(&from_value(json)?, tensors)?;
                let mut model = empty.clone();
                Self(Box::new(move |input, position| {
                    if position == 0 {
                        model = empty.clone();
                    }
                    model.forward(input, position)
                }))
            }};
        }
        Ok(match model_type {
            "llama" => {
                let mut llama_config = from_value::<llama::LlamaConfig>(json)?.into_config(false);
                llama_config.rope_scaling = llama3_scaling(&config.ropes[0].scaling);
                let empty = llama::Cache::new(true, DType::F32, &llama_config, &Device::Cpu)?;
                let (model, mut cache) = (llama::Llama::load(tensors, &llama_config)?, empty.clone());
                Self(Box::new(move |input, position| {
                    if position == 0 {
                        cache = empty.clone();
                    }
                    model.forward(input, position, &mut cache)
                }))
            }
            "qwen2" => forward!(qwen2::ModelForCausalLM),
            "qwen3" => forward!(qwen3::ModelForCausalLM),
            "qwen3_moe" => forward!(qwen3_moe::ModelForCausalLM),
            "mistral" => forward!(mistral::Model),
            "mixtral" => forward!(mixtral::Model),
            "smollm3" => forward!(smollm3::ModelForCausalLM),
            _ => bail!("candle-transformers has no {:?}", config.family),
        })
    }

    /// Returns the logits after the last of `tokens`, which start at `position`. Position 0 starts a new sequence.
    pub fn forward(&mut self, tokens: &[u32], position: usize) -> Result<Vec<f32>> {
        let input = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        Ok(self.0(&input, position)?.flatten_all()?.to_vec1()?)
    }
}

/// The keys that the configs of candle-transformers' models require. Each of them ignores the keys of the others.
fn config_json(config: &Config, max_positions: usize) -> Value {
    let has_rope =
        config.layers.iter().map(|layer| matches!(layer.mixer, MixerSpec::Attention { rotary: Some(_), .. }));
    let mut json = json!({
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers.len(),
        "num_attention_heads": config.attention.query_heads,
        "num_key_value_heads": config.attention.kv_heads,
        "head_dim": config.attention.head_size,
        "attention_bias": config.qkv_bias,
        "max_position_embeddings": max_positions,
        "rope_theta": config.ropes[0].theta,
        "no_rope_layers": Vec::from_iter(has_rope.map(u8::from)),
        "rms_norm_eps": config.rms_norm_eps,
        "hidden_act": "silu", "tie_word_embeddings": false, "use_flash_attn": false,
        "sliding_window": max_positions, "use_sliding_window": false, "max_window_layers": 0,
    });
    if let Some(experts) = config.experts {
        for (keys, size) in [
            (&["num_experts", "num_local_experts"][..], experts.num_experts),
            (&["intermediate_size", "moe_intermediate_size"], experts.intermediate_size),
            (&["num_experts_per_tok"], experts.top_k),
            (&["decoder_sparse_step"], 1),
        ] {
            keys.iter().for_each(|&key| json[key] = size.into());
        }
        json["norm_topk_prob"] = experts.renormalize.into();
    }
    json
}

/// Reads the weights as f32 tensors, under transformers' names. Mixtral has names of its own for its experts.
fn read_tensors(weights: WeightMap, is_mixtral: bool) -> Result<HashMap<String, Tensor>> {
    let (block, projections) = match is_mixtral {
        true => ("block_sparse_moe", ["w1", "w3", "w2"]),
        false => ("mlp", ["gate_proj", "up_proj", "down_proj"]),
    };
    let mut tensors = HashMap::new();
    let mut add = |name: &str, stored: &StoredTensor| {
        stored.read(DType::F32).map(|tensor| _ = tensors.insert(name.into(), tensor))
    };
    for (index, layer) in weights.stack.layers.iter().enumerate() {
        let mut add = |name: &str, kind, stored| add(&format!("model.layers.{index}.{name}.{kind}"), stored);
        let mlps: Vec<(String, &StoredMlp)> = match &layer.mlp {
            MlpWeights::Dense(mlp) => vec![(block.into(), mlp)],
            MlpWeights::Experts(layer) => {
                add(&format!("{block}.gate"), "weight", &layer.router)?;
                layer.experts.iter().enumerate().map(|(id, mlp)| (format!("{block}.experts.{id}"), mlp)).collect()
            }
        };
        let mlps = mlps.into_iter().flat_map(|(module, StoredMlp { gate, up, down })| {
            projections.map(|name| format!("{module}.{name}")).into_iter().zip([gate, up, down])
        });
        let attention = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}_proj"));
        for (name, linear) in attention.into_iter().zip(layer.inputs.iter().chain([&layer.output])).chain(mlps) {
            add(&name, "weight", &linear.weight)?;
            linear.bias.iter().try_for_each(|bias| add(&name, "bias", bias))?;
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
