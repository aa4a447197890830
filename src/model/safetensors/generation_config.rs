//! Reads the sampling defaults in `generation_config.json`.

use serde_json::{Map, Value, json};

use crate::fields::Fields;

/// Translates transformers' settings to a request's fields, and warns of those that have no equivalent.
/// All other keys are passed on as they are.
pub fn sampling_defaults(mut file: Fields) -> Fields {
    // The file may use our names too. `max_new_tokens` and `stop_strings` win over ours, and `min_tokens` wins over
    // `min_new_tokens`.
    let mut defaults = Fields::default();
    defaults.fill("max_tokens", file.take_value("max_new_tokens"));
    defaults.fill("stop", file.take_value("stop_strings"));
    defaults.inherit(&file);
    defaults.fill("min_tokens", file.take_value("min_new_tokens"));
    // transformers adds `sequence_bias` before the repetition penalty and we add `logit_bias` after it, so the two are
    // equivalent only without a penalty.
    if let Some(biases) = file.get("sequence_bias").cloned().and_then(as_logit_bias)
        && file.get("repetition_penalty").is_none_or(|penalty| *penalty == 1.0)
        && file.get("logit_bias").is_none()
    {
        file.take_value("sequence_bias");
        defaults.fill("logit_bias", biases);
    }
    let unsupported = unsupported_settings().into_iter().filter_map(|(name, off)| file.refuse(&name, &[off]).err());
    let unsupported: Vec<_> = unsupported.map(|refusal| refusal.field).collect();
    if !unsupported.is_empty() {
        tracing::warn!("generation_config.json sets {}, but answers are sampled without that", unsupported.join(", "));
    }
    defaults
}

/// Converts `sequence_bias`. Returns `None` unless every entry is a single token with a bias in `logit_bias`'s range.
fn as_logit_bias(biases: Value) -> Option<Map<String, Value>> {
    let biases: Vec<([u32; 1], f64)> = serde_json::from_value(biases).ok()?;
    biases.into_iter().map(|([id], bias)| (bias.abs() <= 100.0).then(|| (id.to_string(), bias.into()))).collect()
}

/// The settings that change transformers' answers but not ours, each with the value that turns it off.
fn unsupported_settings() -> Map<String, Value> {
    let settings = json!({
        "do_sample": true, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "penalty_alpha": 0,
        "dola_layers": null, "guidance_scale": 1, "token_healing": false, "watermarking_config": null,
        "typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0,
        "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
        "min_length": 0, "max_time": null, "exponential_decay_length_penalty": null,
        // Old versions of transformers wrote their own default into the file.
        "max_length": 20,
        "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
        "force_words_ids": [], "constraints": [], "forced_bos_token_id": null, "forced_eos_token_id": null,
    });
    serde_json::from_value(settings).expect("the settings are an object")
}
