//! Turns a GGUF file's metadata back into the `config.json` that it came from.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::shards::RawTensors;
use crate::fields::{FieldError, Fields, OneOrMany};
use crate::model::config::Config;
use crate::model::config_json::flatten;
use crate::model::family::{self, FAMILIES, Family, Rotaries, Scales, Windows};

/// The keys of features that the decoder lacks or that the file's family does not read, each with the value that turns
/// its feature off.
#[rustfmt::skip]
const UNSUPPORTED_KEYS: [(&str, u8); 15] = [
    ("embedding_scale", 1), ("residual_scale", 1), ("logit_scale", 1), ("rope.scaling.attn_factor", 1),
    ("rope.scaling.yarn_ext_factor", 1), ("attention.scale", 0), ("attn_logit_softcapping", 0),
    ("final_logit_softcapping", 0), ("attention.temperature_scale", 0), ("rope.scaling_beta", 0),
    ("rope.scaling.yarn_log_multiplier", 0), ("expert_weights_scale", 1), ("expert_gating_func", 1),
    ("expert_group_count", 1), ("rope.scaling.extrapolation_factor", 1),
];
const WINDOW: &str = "attention.sliding_window";
const EPSILON: &str = "attention.layer_norm_rms_epsilon";

/// Returns the config, and whether the file has Qwen3.5's value heads in llama.cpp's tiled order.
pub fn read(metadata: &mut Fields, tensors: &RawTensors) -> Result<(Config, bool)> {
    if let Some(kind) = metadata.take::<String>("general.type")?.filter(|kind| kind != "model") {
        bail!("it is of the type {kind:?}; give --model the file of a language model");
    }
    let architecture: String = metadata.require("general.architecture")?;
    let mut keys = Fields::default();
    for key in metadata.names().filter_map(|name| name.strip_prefix(&architecture)?.strip_prefix('.')) {
        keys.fill(key, metadata.get(&format!("{architecture}.{key}")).cloned());
    }
    let family = find_family(&architecture, &keys)?;
    if let Some(key) = metadata.names().find(|key| key.contains("hadamard")) {
        bail!("its weights are rotated ({key:?}), which is not supported");
    }
    let embedding = tensors.get("token_embd.weight").context("it has no tensor token_embd.weight")?;
    // Only Ollama writes this key.
    let has_tiled_value_heads = metadata.take_or(&format!("{architecture}.ssm.v_head_reordered"), true)?;
    if family.rotaries == Rotaries::GlobalAndLocal {
        mend_ollama_gemma(&mut keys, tensors);
    }
    let mut json = to_config_json(&mut keys, family).map_err(|error| error.within(&architecture))?;
    json["vocab_size"] = json!(embedding.shape.first());
    json["tie_word_embeddings"] = json!(!tensors.contains_key("output.weight"));
    let dense_layer = |name: &String| name.strip_prefix("blk.")?.strip_suffix(".ffn_down.weight")?.parse::<u32>().ok();
    json["mlp_only_layers"] = tensors.keys().filter_map(dense_layer).collect();
    let mut config = flatten(serde_json::from_value(json)?)
        .and_then(|(family, mut fields)| Config::read(family, &mut fields))
        .context("as a config.json, its metadata is wrong")?;
    // Only the tensors show which layers have a bias.
    let has_bias =
        |layer: &str| tensors.keys().any(|name| name.starts_with("blk.") && name.ends_with(&format!(".{layer}.bias")));
    config.qkv_bias |= has_bias("attn_q") || has_bias("attn_qkv");
    (config.o_proj_bias, config.mlp_bias) = (has_bias("attn_output"), has_bias("ffn_down"));
    Ok((config, has_tiled_value_heads))
}

/// `keys` holds the metadata whose names start with the architecture's name, without that prefix. The architecture
/// `llama` is Mixtral if it has experts, and Mistral if it has a window.
fn find_family(architecture: &str, keys: &Fields) -> Result<&'static Family> {
    let is_set = |key| keys.get(key).is_some_and(|value| *value != 0);
    let misfits = |family: &&Family| {
        (family.experts.is_some() != is_set("expert_count"), is_set(WINDOW) && family.windows == Windows::Never)
    };
    let family = FAMILIES.iter().filter(|family| family.gguf.architectures.contains(&architecture)).min_by_key(misfits);
    family.with_context(|| format!("its architecture {architecture:?} is not supported; {}", family::advice()))
}

/// Ollama's files of Gemma 3 have other names for some keys, and leave out what Ollama's own code knows.
fn mend_ollama_gemma(keys: &mut Fields, tensors: &RawTensors) {
    let (global, local) = (keys.take_value("rope.global.freq_base"), keys.take_value("rope.local.freq_base"));
    let has_vision = tensors.keys().any(|name| name.starts_with("v."));
    let is_ollamas = global.is_some() || local.is_some() || has_vision || keys.get(EPSILON).is_none();
    // The converter that wrote this key gave every file Gemma 2's cap of 30, although Gemma 3 has none.
    if global.is_some() && keys.get("final_logit_softcapping").and_then(Value::as_f64) == Some(30.0) {
        keys.take_value("final_logit_softcapping");
    }
    keys.fill("rope.freq_base", global.unwrap_or(json!(1e6)));
    keys.fill("rope.freq_base_swa", local);
    keys.fill(EPSILON, 1e-6);
    // The 4B, 12B and 27B models have the scaling. The first files of them give a context of 8,192 in error.
    let size = |key| keys.get(key).and_then(Value::as_u64);
    let (is_large, context) = (has_vision || matches!(size("block_count"), Some(34 | 48 | 62)), size("context_length"));
    if is_ollamas && (is_large || context >= Some(131_072)) {
        keys.fill("rope.scaling.factor", 8);
        if context == Some(8192) {
            keys.take_value("context_length");
            keys.fill("context_length", 131_072);
        }
    }
}

fn to_config_json(keys: &mut Fields, family: &Family) -> Result<Value, FieldError> {
    let (hidden_size, heads) =
        (require_size(keys, "embedding_length")?, require_layer_size(keys, "attention.head_count")?);
    let (kv_heads, kv_heads_by_layer) = take_layer_sizes(keys, "attention.head_count_kv")?;
    let head_size = take_size(keys, "attention.key_length")?.unwrap_or(hidden_size / heads);
    let mtp_layers = keys.take("nextn_predict_layers")?.unwrap_or(0);
    let layers = require_size(keys, "block_count")?.saturating_sub(mtp_layers);
    let context = require_size(keys, "context_length")?;
    let width = match family.experts {
        Some(_) => take_layer_sizes(keys, "feed_forward_length")?.0,
        None => Some(require_layer_size(keys, "feed_forward_length")?),
    };
    let mut config = json!({
        "model_type": family.model_types[0],
        "hidden_size": hidden_size,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.require::<f64>(EPSILON)?,
        "rope_theta": 10_000,
        "rope_local_base_freq": keys.take_value("rope.freq_base_swa"),
        "rope_scaling": read_rope(keys, head_size)?,
    });
    read_windows(keys, family, context, &mut config)?;
    if let Some(has_rope) = keys.take::<Vec<bool>>("attention.rope_pattern")? {
        if family.rotaries != Rotaries::SomeLayers && has_rope.contains(&false) {
            return Err(FieldError::new("attention.rope_pattern", "is not supported"));
        }
        config["no_rope_layers"] = has_rope.into_iter().map(u8::from).collect();
    }
    match family.scales {
        Scales::HeadSize => {}
        Scales::Multipliers => read_multipliers(keys, head_size, &mut config)?,
        // The converter drops this value. Like llama.cpp, we know Gemma 3 27B, the one exception, by its depth.
        Scales::QueryScalar => {
            config["query_pre_attn_scalar"] = json!(if layers == 62 { hidden_size / heads } else { head_size });
        }
    }
    match family.experts {
        Some(_) => read_experts(keys, width, &mut config)?,
        None => keys.refuse("expert_count", &[json!(0)])?,
    }
    if family.has_linear_attention {
        read_recurrent_layers(keys, &kv_heads_by_layer, layers, &mut config)?;
    }
    refuse_unsupported_features(keys, head_size).map(|()| config)
}

/// A file without a window has none, whatever the family's default is.
fn read_windows(keys: &mut Fields, family: &Family, context: usize, config: &mut Value) -> Result<(), FieldError> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    // Where a switch turns the window on, a file does not say whether it was on.
    let is_read = family.windows != Windows::Never && !family.has_window_switch;
    let is_valid = |&window: &usize| is_read || window == 0 || window >= context;
    let window = keys.take_if(WINDOW, "0, as this architecture's files have no sliding windows", is_valid)?;
    config["sliding_window"] = json!(window.filter(|&window| is_read && window > 0));
    match keys.take_value(PATTERN).filter(|_| !config["sliding_window"].is_null()) {
        Some(Value::Array(flags)) => {
            let kind = |flag: &Value| if *flag == false || *flag == 0 { "full_attention" } else { "sliding_attention" };
            config["layer_types"] = flags.iter().map(kind).collect();
        }
        Some(period) if family.windows == Windows::Pattern => config["sliding_window_pattern"] = period,
        Some(_) => return Err(FieldError::new(PATTERN, "must be a list")),
        None => {}
    }
    Ok(())
}

fn read_multipliers(keys: &mut Fields, head_size: usize, config: &mut Value) -> Result<(), FieldError> {
    // In Granite's files, this key says whether there is any RoPE.
    keys.refuse("rope.scaling.finetuned", &[json!(true)])?;
    for (field, key, default) in [
        ("embedding_multiplier", "embedding_scale", 1.0),
        ("attention_multiplier", "attention.scale", (head_size as f64).sqrt().recip()),
        ("residual_multiplier", "residual_scale", 1.0),
        ("logits_scaling", "logit_scale", 1.0),
    ] {
        config[field] = json!(keys.take::<f64>(key)?.filter(|&factor| factor != 0.0).unwrap_or(default));
    }
    Ok(())
}

/// `width` is the file's `feed_forward_length`. As in llama.cpp, it stands in for the widths that the file lacks.
fn read_experts(keys: &mut Fields, width: Option<usize>, config: &mut Value) -> Result<(), FieldError> {
    config["num_experts"] = require_size(keys, "expert_count")?.into();
    let top_k = require_size(keys, "expert_used_count")?;
    config["num_experts_per_tok"] = top_k.into();
    for (field, key, default) in [
        ("moe_intermediate_size", "expert_feed_forward_length", width.map(|width| width / top_k)),
        ("shared_expert_intermediate_size", "expert_shared_feed_forward_length", width),
    ] {
        config[field] = json!(take_layer_sizes(keys, key)?.0.filter(|&size| size > 0).or(default));
    }
    // llama.cpp's converter writes neither key for these families, and llama.cpp renormalises. The second is Ollama's.
    let renormalizes = keys.take("expert_weights_norm")?.or(keys.take("norm_top_k_prob")?).unwrap_or(true);
    config["norm_topk_prob"] = renormalizes.into();
    Ok(())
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

fn refuse_unsupported_features(keys: &mut Fields, head_size: usize) -> Result<(), FieldError> {
    keys.refuse("attention.value_length", &[head_size.into()])?;
    keys.refuse("attention.causal", &[json!(true)])?;
    UNSUPPORTED_KEYS.into_iter().try_for_each(|(key, off)| keys.refuse(key, &[off.into()]))
}

fn read_rope(keys: &mut Fields, head_size: usize) -> Result<Value, FieldError> {
    let factor =
        keys.take::<f64>("rope.scaling.factor")?.or(keys.take("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    // Ollama writes an empty type for a model without scaling.
    let kind =
        keys.take::<String>("rope.scaling.type")?.filter(|kind| !kind.is_empty()).unwrap_or_else(|| "linear".into());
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
    // Ollama writes these under transformers' names.
    for field in ["beta_fast", "beta_slow", "mscale", "mscale_all_dim"] {
        if let Some(value) = keys.take_value(&format!("rope.scaling.{field}")) {
            rope[field] = value;
        }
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
