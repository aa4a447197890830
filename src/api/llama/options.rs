//! The request fields that `/completion` and `/infill` share.

use std::time::Duration;

use serde_json::{Value, json};

use super::cutoff::Cutoff;
use crate::api::body::CheckContext;
use crate::api::request_builder::{GenerationFields, RequestBuilder};
use crate::api::{ApiError, Server};
use crate::engine::Request;
use crate::fields::{AtLeast, FieldError, Fields, Must, wire};
use crate::sampling::LogprobsMode;
use crate::sampling::grammar::{GrammarFields, Source};

wire! {
    pub struct LlamaFields includes GenerationFields, GrammarFields {
        /// `n_predict` is another name. 0 only fills the cache, and -1 runs to the end of the context.
        optional max_tokens: i64, AtLeast(-1);
        /// Stop at a new line that starts with fewer spaces and tabs than this.
        optional n_indent: usize = 0;
        /// Stop at the end of a line, once this many milliseconds have passed since the first token. 0 is no limit.
        optional t_max_predict_ms: i64 = 0;
        /// Return this many of the most likely tokens at each position, in `completion_probabilities`.
        optional n_probs: usize = 0;
        /// Let those be the probabilities that the token was drawn from, in place of the raw logprobs.
        optional post_sampling_probs: bool = false;
        /// Return the ids of the output in `tokens`. A stream's chunks always have them.
        optional return_tokens: bool = false;
        /// Put `timings` in every chunk, and not only in a choice's last.
        optional timings_per_token: bool = false;
        /// Return only these fields. A name such as `timings/prompt_n` is a path.
        optional response_fields: Vec<String> = Vec::new(), Must("at most 64 names", |names: &Vec<String>| names.len() <= 64);
        optional stream: bool = false;
    }
}

/// A validated request of either route.
pub struct Checked {
    pub request: Request,
    pub options: LlamaFields,
    pub returns_traces: bool,
    /// Whether parts of the prompt were left out.
    pub is_truncated: bool,
}

impl LlamaFields {
    pub fn take_with_builder<'a>(
        context: &mut CheckContext<'a>,
        fields: &mut Fields,
    ) -> Result<(Self, RequestBuilder<'a>), ApiError> {
        let (server, options) = (context.server, Self::take(fields)?);
        server.limits().logprobs.check("n_probs", options.n_probs)?;
        // In llama-server, `ignore_eos` keeps the end tokens from being sampled.
        if fields.get("ignore_eos").is_some_and(|is_ignored| *is_ignored == true) {
            fields.fill("ban_eos_token", true);
        }
        let defaults = &server.defaults.llama;
        let max_tokens = defaults.max_tokens(options.max_tokens, usize::MAX).clamped();
        let mut builder = RequestBuilder::take(context, fields, defaults, max_tokens)?;
        let source = Source::take(fields, server.limits())?;
        builder.set_grammar(&mut context.grammars, fields, source)?;
        builder.params.logprobs = Some(options.n_probs).filter(|&count| count > 0);
        if options.post_sampling_probs {
            builder.params.logprobs_mode = Some(LogprobsMode::Processed);
        }
        Ok((options, builder))
    }

    pub fn cutoff(&self) -> Cutoff {
        let max_time = u64::try_from(self.t_max_predict_ms).ok().filter(|&time| time > 0);
        Cutoff::new(self.n_indent, max_time.map(Duration::from_millis))
    }
}

/// A pair of `logit_bias` may have a text in place of an id. That stands for a pair for each of the text's tokens.
pub fn tokenize_biased_texts(server: &Server, fields: &mut Fields) -> Result<(), FieldError> {
    const FIELD: &str = "logit_bias";
    let Some(Value::Array(pairs)) = fields.get(FIELD) else { return Ok(()) };
    let mut by_id = Vec::new();
    for pair in pairs {
        if let Some([Value::String(text), bias]) = pair.as_array().map(Vec::as_slice) {
            server.limits().stop_bytes.check(FIELD, text.len())?;
            let ids = server.sampling_context.tokenizer.encode(text, false);
            let bias = Some(bias).filter(|bias| bias.is_number() || bias.is_boolean());
            by_id.extend(ids.map_err(|error| FieldError::new(FIELD, error))?.into_iter().map(|id| json!([id, bias])));
        } else {
            by_id.push(pair.clone());
        }
        server.limits().bias_entries.check(FIELD, by_id.len())?;
    }
    fields.set(FIELD, by_id);
    Ok(())
}
