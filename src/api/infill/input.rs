//! Translates a body of `/infill` into the engine's request.

use std::time::Duration;

use serde_json::json;

use super::cutoff::Cutoff;
use crate::api::body::CheckContext;
use crate::api::request_builder::{GenerationFields, RequestBuilder};
use crate::api::{ApiError, compat};
use crate::engine::{MaxTokens, Request};
use crate::fields::{AtLeast, FieldError, Fields, Must, read_each, wire};
use crate::sampling::grammar::{GrammarFields, Source};

wire! {
    pub struct InfillRequest includes GenerationFields, GrammarFields {
        /// The code before the cursor's line.
        required input_prefix: String;
        /// The code after the cursor.
        required input_suffix: String;
        /// The cursor's line up to the cursor. It is appended to the prefix.
        optional prompt: String = String::new();
        /// Other files. The first ones are left out if the prompt does not fit.
        optional input_extra: Vec<Fields> as Vec<ExtraFile> = Vec::new();
        /// `n_predict` is another name. 0 only fills the cache, and -1 runs to the end of the context.
        optional max_tokens: i64, AtLeast(-1);
        /// Stop at a new line that starts with fewer spaces and tabs than this.
        optional n_indent: usize = 0;
        /// Stop at the end of a line, once this many milliseconds have passed since the first token. 0 is no limit.
        optional t_max_predict_ms: i64 = 0;
        /// Return only these fields. A name such as `timings/prompt_n` is a path.
        optional response_fields: Vec<String> = Vec::new(), Must("at most 64 names", |names: &Vec<String>| names.len() <= 64);
        optional stream: bool = false;
    }
}

wire! {
    struct ExtraFile {
        optional filename: String = "tmp".into();
        required text: String;
    }
}

pub struct Checked {
    pub request: Request,
    pub cutoff: Cutoff,
    /// Whether files were left out.
    pub is_truncated: bool,
    pub response_fields: Vec<String>,
    pub stream: bool,
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let (server, requested) = (context.server, InfillRequest::take(fields)?);
    for name in ["n_probs", "logprobs", "trace", "return_sampling_mask", "truncate_prompt_tokens"] {
        fields.refuse(name, &[json!(false), json!(0)])?;
    }
    let ignored = compat::follow_sampler_list(fields);
    let defaults = &server.defaults.with_model;
    let max_tokens = defaults.max_tokens(requested.max_tokens, usize::MAX);
    let mut builder = RequestBuilder::take(context, fields, defaults, max_tokens.clamped())?;
    ignored.into_iter().for_each(|name| fields.add_ignored(name));
    let source = Source::take(fields, server.limits())?;
    builder.set_grammar(&mut context.grammars, fields, source)?;
    builder.params.masks = None;
    let infill = builder.set_infill("input_suffix")?;

    let prefix = requested.input_prefix + &requested.prompt;
    builder.check_text_length("input_prefix", &prefix)?;
    builder.check_text_length("input_suffix", &requested.input_suffix)?;
    let prefix = infill.encode_prefix(&prefix).map_err(|error| FieldError::new("input_prefix", error))?;
    let suffix =
        infill.encode_suffix(&requested.input_suffix).map_err(|error| FieldError::new("input_suffix", error))?;
    let invalid_extra = |error| FieldError::new("input_extra", error);
    let ([header, file_header], frame) =
        (infill.repository_frame().map_err(invalid_extra)?, infill.frame(&prefix, &suffix));
    let tokenizer = &server.sampling_context.tokenizer;
    let [bos, ..] = tokenizer.special_frame();

    let output_tokens = if let MaxTokens::Exact(count) = max_tokens { count } else { 1 };
    let needed = bos.len() + header.len() + file_header.len() + frame.len();
    let mut room = server.max_model_len().saturating_sub(needed.saturating_add(output_tokens));
    let read = |mut file: Fields| ExtraFile::take(&mut file).inspect(|_| fields.add_unread("input_extra", &file));
    let (extras, mut files) = (read_each("input_extra", requested.input_extra, read)?, Vec::new());
    for ExtraFile { filename, text } in extras.iter().rev() {
        let may_fit = tokenizer.min_token_count(filename) + tokenizer.min_token_count(text) <= room;
        let tokens = may_fit.then(|| infill.encode_file(filename, text)).transpose().map_err(invalid_extra)?;
        let Some(tokens) = tokens.filter(|tokens| tokens.len() <= room) else { break };
        room -= files.push_mut(tokens).len();
    }
    let is_truncated = files.len() < extras.len();
    let mut prompt = [bos, &header].concat();
    prompt.extend(files.iter().rev().flatten().chain(&file_header));
    // The other files stay the same while the cursor moves.
    builder.options.shared_prefix = prompt.len();
    prompt.extend(frame);

    let max_time = u64::try_from(requested.t_max_predict_ms).ok().filter(|&time| time > 0).map(Duration::from_millis);
    let longer = if suffix.len() > prefix.len() { "input_suffix" } else { "input_prefix" };
    Ok(Checked {
        request: builder.build("infill", longer, vec![prompt])?,
        cutoff: Cutoff::new(requested.n_indent, max_time),
        response_fields: requested.response_fields,
        stream: requested.stream,
        is_truncated,
    })
}
