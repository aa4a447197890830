//! Turns a GGUF file's metadata back into the `config.json` that it came from.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::shards::RawTensors;
use crate::fields::{FieldError, Fields, OneOrMany};
use crate::model::config::Config;

/// The keys of features that the decoder lacks, each with the value that turns its feature off.
#[rustfmt::skip]
const UNSUPPORTED_KEYS: [(&str, u8); 9] = [
    ("embedding_scale", 1), ("residual_scale", 1), ("logit_scale", 1), ("rope.scaling.attn_factor", 1),
    ("rope.scaling.yarn_ext_factor", 1), ("attention.scale", 0), ("attn_logit_softcapping", 0),
    ("final_logit_softcapping", 0), ("rope.scaling.yarn_log_multiplier", 0),
];

/// Returns the config, and whether the file has Qwen3.5's value heads in llama.cpp's tiled order.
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
    let embedding = tensors.get("token_embd.weight").context("it has no tensor token_embd.weight")?;
    if metadata.take::<usize>(&format!("{architecture}.expert_count"))?.is_some_and(|count| count > 0) {
        bail!("it is a mixture of experts; use a dense model");
    }
    // Only Ollama writes this key.
    let has_tiled_value_heads = metadata.take_or(&format!("{architecture}.ssm.v_head_reordered"), true)?;
    let mut keys = Fields::default();
    for key in metadata.names().filter_map(|name| name.strip_prefix(&architecture)?.strip_prefix('.')) {
        keys.fill(key, metadata.get(&format!("{architecture}.{key}")).cloned());
    }
    let mut json = to_config_json(&mut keys, model_type).map_err(|error| error.within(&architecture))?;
    json["vocab_size"] = json!(embedding.shape.first());
    json["tie_word_embeddings"] = json!(!tensors.contains_key("output.weight"));
    let mut config =
        Config::read(&mut serde_json::from_value(json)?).context("as a config.json, its metadata is wrong")?;
    // Only the tensors show which layers have a bias.
    let has_bias =
        |layer: &str| tensors.keys().any(|name| name.starts_with("blk.") && name.ends_with(&format!(".{layer}.bias")));
    config.qkv_bias |= has_bias("attn_q") || has_bias("attn_qkv");
    (config.o_proj_bias, config.mlp_bias) = (has_bias("attn_output"), has_bias("ffn_down"));
    Ok((config, has_tiled_value_heads))
}

/// `keys` holds the metadata whose names start with the architecture's name, without that prefix.
fn to_config_json(keys: &mut Fields, model_type: &str) -> Result<Value, FieldError> {
    let (hidden_size, heads) =
        (require_size(keys, "embedding_length")?, require_layer_size(keys, "attention.head_count")?);
    let (kv_heads, kv_heads_by_layer) = take_layer_sizes(keys, "attention.head_count_kv")?;
    let head_size = take_size(keys, "attention.key_length")?.unwrap_or(hidden_size / heads);
    let mtp_layers = keys.take("nextn_predict_layers")?.unwrap_or(0);
    let layers = require_size(keys, "block_count")?.saturating_sub(mtp_layers);
    let context = require_size(keys, "context_length")?;
    refuse_unsupported_features(keys, head_size, context)?;
    let mut config = json!({
        "model_type": model_type,
        "hidden_size": hidden_size,
        "intermediate_size": require_layer_size(keys, "feed_forward_length")?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_parameters": read_rope(keys, head_size)?,
    });
    if model_type == "qwen3_5_text" {
        read_recurrent_layers(keys, &kv_heads_by_layer, layers, &mut config)?;
    }
    Ok(config)
}

fn take_size(keys: &mut Fields, key: &str) -> Result<Option<usize>, FieldError> {
    keys.take_in(key, 1..=1 << 30)
}

fn require_size(keys: &mut Fields, key: &str) -> Result<usize, FieldError> {
    take_size(keys, key)?.ok_or_else(|| FieldError::missing(key))
}

/// Takes a size that is given either once or for each layer, with 0 for a layer that does not use it. Returns the
/// common size and the list.
fn take_layer_sizes(keys: &mut Fields, key: &str) -> Result<(Option<usize>, Vec<usize>), FieldError> {
    let all = keys.take::<OneOrMany<usize>>(key)?.map(OneOrMany::into_vec).unwrap_or_default();
    let size = all.iter().copied().max();
    match all.iter().all(|&other| other == 0 || Some(other) == size) {
        true => Ok((size, all)),
        false => Err(FieldError::new(key, "differs between layers, which is not supported")),
    }
}

fn require_layer_size(keys: &mut Fields, key: &str) -> Result<usize, FieldError> {
    take_layer_sizes(keys, key)?.0.filter(|&size| size > 0).ok_or_else(|| FieldError::missing(key))
}

fn refuse_unsupported_features(keys: &mut Fields, head_size: usize, context: usize) -> Result<(), FieldError> {
    let is_off = |&window: &usize| window == 0 || window >= context;
    keys.take_if("attention.sliding_window", "0, as sliding windows are not supported", is_off)?;
    keys.refuse("attention.value_length", &[head_size.into()])?;
    keys.refuse("attention.causal", &[json!(true)])?;
    UNSUPPORTED_KEYS.into_iter().try_for_each(|(key, off)| keys.refuse(key, &[off.into()]))
}

fn read_rope(keys: &mut Fields, head_size: usize) -> Result<Value, FieldError> {
    let factor =
        keys.take::<f64>("rope.scaling.factor")?.or(keys.take("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    let kind = keys.take::<String>("rope.scaling.type")?.unwrap_or_else(|| "linear".into());
    let rotary_dim = take_size(keys, "rope.dimension_count")?.unwrap_or(head_size);
    // Adding 0.5 keeps `head_size * fraction` from rounding down to one dimension too few.
    let fraction = if rotary_dim == head_size { 1.0 } else { (rotary_dim as f64 + 0.5) / head_size as f64 };
    let mut rope = json!({
        "rope_type": if kind == "none" || (kind == "linear" && factor.is_none()) { "default" } else { &kind },
        "factor": factor,
        "partial_rotary_factor": fraction,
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
    // The converter writes either an absolute or a relative factor to this key, and llama.cpp ignores it.
    if let Some(factor) = keys.take::<f64>("rope.scaling.yarn_attn_factor")? {
        tracing::warn!("as in llama.cpp, YaRN has its usual attention factor, and not the file's {factor}");
    }
    Ok(rope)
}

fn read_recurrent_layers(
    keys: &mut Fields,
    kv_heads: &[usize],
    layers: usize,
    config: &mut Value,
) -> Result<(), FieldError> {
    let value_heads = require_size(keys, "ssm.time_step_rank")?;
    config["linear_num_value_heads"] = value_heads.into();
    config["linear_value_head_dim"] = (require_size(keys, "ssm.inner_size")? / value_heads).into();
    config["linear_num_key_heads"] = require_size(keys, "ssm.group_count")?.into();
    config["linear_key_head_dim"] = require_size(keys, "ssm.state_size")?.into();
    config["linear_conv_kernel_dim"] = require_size(keys, "ssm.conv_kernel")?.into();
    config["full_attention_interval"] = take_size(keys, "full_attention_interval")?.into();
    // Ollama marks a recurrent layer by giving it no key and value heads.
    let by_heads = kv_heads.contains(&0).then(|| kv_heads.iter().map(|&heads| heads == 0).collect());
    if let Some(is_recurrent) = keys.take::<Vec<bool>>("attention.recurrent_layers")?.or(by_heads) {
        let kind = |&is_recurrent| if is_recurrent { "linear_attention" } else { "full_attention" };
        config["layer_types"] = is_recurrent.iter().take(layers).map(kind).collect();
    }
    Ok(())
}
