//! Refuses other servers' features that we lack. They would change the output, so they must not be ignored silently.

use serde_json::{Value, json};

use crate::fields::{FieldError, Fields, json_eq};

/// These fields are accepted only as 0, `false`, or an empty string, list or object. A route that supports one of them
/// takes it first.
#[rustfmt::skip]
const NEUTRAL_AT_ZERO: &[&str] = &[
    // Sampling.
    "smoothing_factor", "skew", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "repetition_decay", "top_p_min",
    "n_indent", "no_repeat_ngram_size", "use_beam_search", "token_healing", "use_default_badwordsids", "bypass_eos",
    "repetition_detection", "loop_detect_window", "stop_regex", "logits_processors", "custom_logit_processor",
    "vllm_xargs", "watermark", "watermarking",
    // Grammars and thinking.
    "grammar_lazy", "grammar_retain_state", "guided_whitespace_pattern", "structural_tag", "ebnf_full_assistant",
    "preserved_tokens", "require_reasoning", "reasoning_budget_message", "reasoning_budget_start_tag",
    "reasoning_budget_end_tag", "reasoning_budget_end_tags",
    // The prompt and the model.
    "suffix", "input_prefix", "input_suffix", "system", "system_prompt", "template", "prompt_template",
    "response_prefix", "context", "memory", "raw", "images", "image_data", "video_data", "audio_data", "prompt_embeds",
    "input_embeds", "input_ids", "prompt_token_ids", "positional_embed_overrides", "lora", "lora_id",
    "lora_request", "session_params", "moderation", "max_tokens_per_query", "raw_scores",
    // The shape of the response.
    "post_sampling_probs", "return_tokens", "response_fields", "logprob_token_ids", "token_ids_logprob",
    "return_prompt_text", "return_prompt_token_ids", "return_token_offsets", "return_weight_versions",
    "return_hidden_states", "return_indexer_topk", "return_entropy", "return_bytes", "return_meta_info",
    "return_context_logits", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask",
];

/// These fields are accepted only as 1 or `true`.
#[rustfmt::skip]
const NEUTRAL_AT_ONE: &[&str] = &[
    "length_penalty", "tfs", "tfs_z", "rep_pen_slope", "encoder_repetition_penalty", "guidance_scale", "num_beams",
    "beam_width", "best_of", "do_sample", "include_reasoning", "separate_reasoning", "stream_reasoning", "detokenize",
    "use_activation",
];

fn is_off(value: &Value) -> bool {
    [json!(0), json!(false), json!(""), json!([]), json!({})].iter().any(|off| json_eq(off, value))
}

/// Removes a field that other servers' clients turn off with any empty value, whatever its type.
pub fn drop_if_off(fields: &mut Fields, name: &str) {
    if fields.get(name).is_some_and(is_off) {
        fields.take_value(name);
    }
}

/// Takes every unsupported field, and fails on the first whose value is not neutral.
pub fn refuse_unsupported(fields: &mut Fields) -> Result<(), FieldError> {
    let is_at_most = |max: f64| move |value: &Value| value.as_f64().is_some_and(|number| number <= max);
    NEUTRAL_AT_ZERO.iter().try_for_each(|name| fields.refuse_unless(name, is_off))?;
    NEUTRAL_AT_ONE.iter().try_for_each(|name| fields.refuse(name, &[json!(1), json!(true)]))?;
    // 0 is not neutral here, because it asks for the logprobs of the prompt's own tokens.
    fields.refuse_unless("prompt_logprobs", |value| is_off(value) && *value != 0.0)?;
    fields.refuse_unless("min_keep", is_at_most(1.0))?;
    fields.refuse_unless("t_max_predict_ms", is_at_most(0.0))?;
    fields.refuse_unless("adaptive_target", |value| *value == 1.0 || is_at_most(-f64::MIN_POSITIVE)(value))?;
    fields.refuse("logit_bias_type", &[json!("input_ids")])?;
    fields.refuse("reasoning_format", &[json!("auto"), json!("deepseek")])?;
    fields.refuse("truncation_side", &[json!("left")])?;
    fields.refuse("verbosity", &[json!("medium")])?;
    fields.refuse("sampling_logprobs_mode", &[json!("selected")])?;
    fields.refuse_unless("custom_params", is_off)
}
