//! The settings in force, for the log and for `/server_info`. They have what start-up has chosen in place of `auto`.

use serde_json::{Value, json};

use super::options::{JsonObject, ServeOptions};
use crate::api::Server;
use crate::engine::speculation::SpeculativeConfig;

/// These have lines of their own in the log, or are too long for one.
const UNLOGGED: [&str; 7] =
    ["sampling", "speculative_config", "override_generation_config", "limits", "adaptive", "reasoning", "rerank"];

/// Each setting under its key in the config file. Keys and tokens are hidden.
pub fn settings_in_force(
    options: &ServeOptions,
    server: &Server,
    speculation: Option<&SpeculativeConfig>,
    threads: usize,
) -> JsonObject {
    let (config, context) = (server.engine.config, &server.sampling_context);
    let adapters = server.adapters.as_ref().map(|adapters| adapters.limits);
    let chosen = [
        ("served_model_name", json!(server.model_names)),
        ("api_key", json!(vec!["(hidden)"; server.access.keys.len()])),
        ("device", json!(server.placement.device)),
        ("dtype", json!(server.placement.dtype.as_str())),
        ("threads", json!(threads)),
        ("max_model_len", json!(config.max_model_len)),
        ("max_num_seqs", json!(config.max_num_seqs)),
        ("max_num_batched_tokens", json!(config.max_num_batched_tokens)),
        ("kv_cache_tokens", json!(config.kv_cache_tokens)),
        ("speculative_config", json!(speculation.map(SpeculativeConfig::to_json))),
        ("tool_call_parser", json!(server.chat.dialect)),
        ("enable_lora", json!(adapters.is_some())),
        ("max_loras", json!(adapters.map(|limits| limits.max_loras))),
        ("max_lora_rank", json!(adapters.map(|limits| limits.max_lora_rank))),
        ("max_cpu_loras", json!(adapters.map(|limits| limits.max_cpu_loras))),
        ("max_mask_ids", json!(context.mask_limits.per_request)),
        ("max_total_mask_ids", json!(context.mask_limits.total)),
        ("sampling", json!(server.defaults.in_force())),
        ("limits", context.limits.to_json()),
        ("adaptive", json!(context.adaptive)),
        ("reasoning", json!(server.chat.reasoning_config())),
    ];
    let Value::Object(mut settings) = json!(options) else { unreachable!("the options are a struct") };
    settings.extend(chosen.map(|(name, value)| (name.into(), value)));
    settings
}

/// Logs the speculation, and then every other setting that is neither unset nor off.
pub fn log(settings: &JsonObject) {
    match &settings["speculative_config"] {
        Value::Null => tracing::info!("speculation: off; see --speculative-config"),
        config => tracing::info!("speculation: {config}"),
    }
    let is_set = |value: &Value| !value.is_null() && *value != false && *value != json!([]);
    let shown = settings.iter().filter(|(name, value)| is_set(value) && !UNLOGGED.contains(&name.as_str()));
    tracing::info!("settings: {}", Vec::from_iter(shown.map(|(name, value)| format!("{name}={value}"))).join(" "));
}
