//! Translates a body of `/infill` into the engine's request.

use super::options::{Checked, LlamaFields};
use crate::api::ApiError;
use crate::api::body::CheckContext;
use crate::fields::{FieldError, Fields, read_each, wire};

wire! {
    pub struct InfillRequest includes LlamaFields {
        /// The code before the cursor's line.
        required input_prefix: String;
        /// The code after the cursor.
        required input_suffix: String;
        /// The cursor's line up to the cursor. It is appended to the prefix.
        optional prompt: String = String::new();
        /// Other files. The first ones are left out if the prompt does not fit.
        optional input_extra: Vec<Fields> as Vec<ExtraFile> = Vec::new();
    }
}

wire! {
    struct ExtraFile {
        optional filename: String = "tmp".into();
        required text: String;
    }
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let (server, requested) = (context.server, InfillRequest::take(fields)?);
    fields.refuse("truncate_prompt_tokens", &[false.into(), 0.into()])?;
    let (options, mut builder) = LlamaFields::take_with_builder(context, fields)?;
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

    let output_tokens = options.max_tokens.and_then(|count| count.try_into().ok()).unwrap_or(1);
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

    let longer = if suffix.len() > prefix.len() { "input_suffix" } else { "input_prefix" };
    let returns_traces = builder.returns_traces;
    Ok(Checked { request: builder.build("infill", longer, vec![prompt])?, options, returns_traces, is_truncated })
}
