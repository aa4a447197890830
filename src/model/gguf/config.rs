//! Turns a GGUF file's metadata back into the `config.json` that it came from.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::shards::RawTensors;
use crate::fields::{FieldError, Fields, OneOrMany};
use crate::model::config::Config;

/// The keys under the architecture's name.
struct Keys<'a> {
    metadata: &'a mut Fields,
    architecture: &'a str,
}

impl Keys<'_> {
    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, FieldError> {
        self.metadata.take(&self.name(key))
    }

    fn size(&mut self, key: &str) -> Result<Option<usize>, FieldError> {
        self.metadata.take_in(&self.name(key), 1..=1 << 30)
    }

    fn required_size(&mut self, key: &str) -> Result<usize, FieldError> {
        self.size(key)?.ok_or_else(|| FieldError::missing(&self.name(key)))
    }

    /// A size that a file may list for each layer, with 0 for a layer that has no use for it.
    fn sizes(&mut self, key: &str) -> Result<(Option<usize>, Vec<usize>), FieldError> {
        let all = self.take::<OneOrMany<usize>>(key)?.map(OneOrMany::into_vec).unwrap_or_default();
        let size = all.iter().copied().max();
        match all.iter().all(|&other| other == 0 || Some(other) == size) {
            true => Ok((size, all)),
            false => Err(FieldError::new(self.name(key), "differs between layers, which is not supported")),
        }
    }

    fn required_sizes(&mut self, key: &str) -> Result<usize, FieldError> {
        self.sizes(key)?.0.filter(|&size| size > 0).ok_or_else(|| FieldError::missing(&self.name(key)))
    }

    fn refuse(&mut self, key: &str, harmless: &[Value]) -> Result<(), FieldError> {
        self.metadata.refuse(&self.name(key), harmless)
    }
}

/// The config, and whether the file has Qwen3.5's value heads in llama.cpp's order.
pub fn read(metadata: &mut Fields, tensors: &RawTensors) -> Result<(Config, bool)> {
    if let Some(kind) = metadata.take::<String>("general.type")?.filter(|kind| kind != "model") {
        bail!("it is of the type {kind:?}; give --model the file of a language model");
    }
    let architecture: String = metadata.require("general.architecture")?;
    let model_type = match architecture.as_str() {
        "llama" | "qwen2" | "qwen3" => architecture.as_str(),
        "qwen35" => "qwen3_5_text",
        other if other.contains("moe") => {
            bail!("its architecture {other:?} is a mixture of experts; use a dense model")
        }
        other => bail!("its architecture {other:?} is not supported; use a dense Qwen3.5, Qwen3, Qwen2 or Llama model"),
    };
    if let Some(key) = metadata.names().find(|key| key.contains("hadamard")) {
        bail!("its weights are rotated ({key:?}), which is not supported");
    }
    let keys = &mut Keys { metadata, architecture: &architecture };
    let embedding = tensors.get("token_embd.weight").context("it has no tensor token_embd.weight")?;
    let (hidden, heads) = (keys.required_size("embedding_length")?, keys.required_sizes("attention.head_count")?);
    let (kv_heads, kv_heads_by_layer) = keys.sizes("attention.head_count_kv")?;
    let head_size = keys.size("attention.key_length")?.unwrap_or(hidden / heads);
    let mtp_layers = keys.take("nextn_predict_layers")?.unwrap_or(0);
    let layers = keys.required_size("block_count")?.saturating_sub(mtp_layers);
    let context = keys.required_size("context_length")?;
    refuse_missing_features(keys, head_size, context)?;
    const EPSILON: &str = "attention.layer_norm_rms_epsilon";
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": embedding.shape.first(),
        "hidden_size": hidden,
        "intermediate_size": keys.required_sizes("feed_forward_length")?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.take::<f64>(EPSILON)?.ok_or_else(|| FieldError::missing(&keys.name(EPSILON)))?,
        "rope_parameters": read_rope(keys, head_size)?,
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
    });
    if architecture == "qwen35" {
        read_recurrent_layers(keys, &kv_heads_by_layer, layers, &mut config)?;
    }
    let mut config =
        Config::read(&mut serde_json::from_value(config)?).context("as a config.json, its metadata is wrong")?;
    // Only the tensors show which layers have a bias.
    let has_bias =
        |layer: &str| tensors.keys().any(|name| name.starts_with("blk.") && name.ends_with(&format!(".{layer}.bias")));
    config.qkv_bias |= has_bias("attn_q") || has_bias("attn_qkv");
    (config.output_bias, config.mlp_bias) = (has_bias("attn_output"), has_bias("ffn_down"));
    // Only Ollama writes this key.
    Ok((config, keys.take("ssm.v_head_reordered")?.unwrap_or(true)))
}

fn refuse_missing_features(keys: &mut Keys, head_size: usize, context: usize) -> Result<()> {
    if keys.take::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        bail!("it is a mixture of experts; use a dense model");
    }
    let window = keys.name("attention.sliding_window");
    keys.metadata
        .take_if(&window, "0, as sliding windows are not supported", |&size: &usize| size == 0 || size >= context)?;
    keys.refuse("attention.value_length", &[head_size.into()])?;
    keys.refuse("attention.causal", &[json!(true)])?;
    for key in
        ["embedding_scale", "residual_scale", "logit_scale", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"]
    {
        keys.refuse(key, &[json!(1)])?;
    }
    for key in
        ["attention.scale", "attn_logit_softcapping", "final_logit_softcapping", "rope.scaling.yarn_log_multiplier"]
    {
        keys.refuse(key, &[json!(0)])?;
    }
    Ok(())
}

fn read_rope(keys: &mut Keys, head_size: usize) -> Result<Value, FieldError> {
    let factor =
        keys.take::<f64>("rope.scaling.factor")?.or(keys.take("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    let kind = keys.take::<String>("rope.scaling.type")?.unwrap_or_else(|| "linear".into());
    let turning = keys.size("rope.dimension_count")?.unwrap_or(head_size);
    let mut rope = json!({
        "rope_type": if kind == "none" || (kind == "linear" && factor.is_none()) { "default" } else { &kind },
        "factor": factor,
        // The half keeps the product from rounding down.
        "partial_rotary_factor": if turning == head_size { 1.0 } else { (turning as f64 + 0.5) / head_size as f64 },
    });
    for (field, key) in [
        ("rope_theta", "rope.freq_base"),
        ("original_max_position_embeddings", "rope.scaling.original_context_length"),
        ("beta_fast", "rope.scaling.yarn_beta_fast"),
        ("beta_slow", "rope.scaling.yarn_beta_slow"),
        ("truncate", "rope.scaling.yarn_truncate"),
    ] {
        rope[field] = keys.take(key)?.unwrap_or_default();
    }
    // The converter writes both an absolute factor and a relative one to this key, and llama.cpp reads neither.
    if let Some(factor) = keys.take::<f64>("rope.scaling.yarn_attn_factor")? {
        tracing::warn!("as in llama.cpp, YaRN has its usual attention factor, and not the file's {factor}");
    }
    Ok(rope)
}

fn read_recurrent_layers(
    keys: &mut Keys,
    kv_heads: &[usize],
    layers: usize,
    config: &mut Value,
) -> Result<(), FieldError> {
    let value_heads = keys.required_size("ssm.time_step_rank")?;
    config["linear_num_value_heads"] = value_heads.into();
    config["linear_value_head_dim"] = (keys.required_size("ssm.inner_size")? / value_heads).into();
    config["linear_num_key_heads"] = keys.required_size("ssm.group_count")?.into();
    config["linear_key_head_dim"] = keys.required_size("ssm.state_size")?.into();
    config["linear_conv_kernel_dim"] = keys.required_size("ssm.conv_kernel")?.into();
    config["full_attention_interval"] = keys.size("full_attention_interval")?.into();
    // Ollama marks a recurrent layer by giving it no key and value heads.
    let by_heads = kv_heads.contains(&0).then(|| kv_heads.iter().map(|&heads| heads == 0).collect());
    if let Some(is_recurrent) = keys.take::<Vec<bool>>("attention.recurrent_layers")?.or(by_heads) {
        let kind = |&is_recurrent| if is_recurrent { "linear_attention" } else { "full_attention" };
        config["layer_types"] = is_recurrent.iter().take(layers).map(kind).collect();
    }
    Ok(())
}
