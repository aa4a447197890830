//! The sampling defaults in `generation_config.json`.

use serde_json::{Map, Value, json};

use crate::fields::Fields;
use crate::sampling::SamplingFields;

/// These say what an answer reports, which is not for the model to decide.
const REPORTING_FIELDS: [&str; 3] = ["trace", "logprobs_mode", "return_sampling_mask"];
/// transformers' names for our fields, and our fields that the sampler does not read.
const OTHER_FIELDS: [(&str, &str); 5] = [
    ("max_new_tokens", "max_tokens"),
    ("min_new_tokens", "min_tokens"),
    ("stop_strings", "stop"),
    ("max_tokens", "max_tokens"),
    ("stop", "stop"),
];

pub fn sampling_defaults(mut file: Fields) -> Fields {
    let mut defaults = Fields::default();
    let schema = schemars::schema_for!(SamplingFields);
    let names = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    for name in names.filter(|name| !REPORTING_FIELDS.contains(&name.as_str())) {
        defaults.fill(name, file.take_value(name));
    }
    for (theirs, ours) in OTHER_FIELDS {
        defaults.fill(ours, file.take_value(theirs));
    }
    // transformers adds this bias before the repetition penalty, and ours comes after it.
    let penalty = defaults.clone().take_value("repetition_penalty");
    if let Some(biases) = file.clone().take_value("sequence_bias").and_then(as_logit_bias)
        && penalty.is_none_or(|penalty| penalty == 1.0)
        && !defaults.names().any(|name| name == "logit_bias")
    {
        defaults.fill("logit_bias", file.take_value("sequence_bias").and(Some(biases)));
    }
    let lacking = lacking_settings().into_iter().filter_map(|(name, off)| file.refuse(&name, &[off]).err());
    let lacking: Vec<_> = lacking.map(|refusal| refusal.field).collect();
    if !lacking.is_empty() {
        tracing::warn!("generation_config.json sets {}, but answers are sampled without that", lacking.join(", "));
    }
    defaults
}

/// `logit_bias` has only single tokens, and a range.
fn as_logit_bias(biases: Value) -> Option<Map<String, Value>> {
    let biases: Vec<([u32; 1], f64)> = serde_json::from_value(biases).ok()?;
    biases.into_iter().map(|([id], bias)| (bias.abs() <= 100.0).then(|| (id.to_string(), bias.into()))).collect()
}

/// The settings that change transformers' answers but not ours, each with the value that turns it off.
fn lacking_settings() -> Map<String, Value> {
    let Value::Object(settings) = json!({
        "do_sample": true, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "penalty_alpha": 0,
        "dola_layers": null, "guidance_scale": 1, "token_healing": false, "watermarking_config": null,
        "typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0,
        "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
        "min_length": 0, "max_time": null, "exponential_decay_length_penalty": null,
        // Old versions of transformers wrote their own default into the file.
        "max_length": 20,
        "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
        "force_words_ids": [], "constraints": [], "forced_bos_token_id": null, "forced_eos_token_id": null,
    }) else {
        unreachable!("it is an object")
    };
    settings
}
