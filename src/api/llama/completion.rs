//! Translates a body of `/completion` into the engine's request.

use schemars::JsonSchema;
use serde::Deserialize;

use super::options::{Checked, LlamaFields};
use crate::api::ApiError;
use crate::api::body::CheckContext;
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct LlamaCompletionRequest includes LlamaFields {
        /// A string, or a list with token ids that may also hold strings. Any other list is a list of such prompts.
        required prompt: PromptPart;
        /// Let the tokenizer add BOS before a prompt that starts with text.
        optional add_special_tokens: bool = true;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string, a list of token ids and strings, or a list of such prompts")]
pub enum PromptPart {
    Text(String),
    Id(u32),
    List(Vec<PromptPart>),
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let LlamaCompletionRequest { prompt, add_special_tokens } = LlamaCompletionRequest::take(fields)?;
    let (options, builder) = LlamaFields::take_with_builder(context, fields)?;
    let prompts = match prompt {
        PromptPart::List(parts) if !parts.is_empty() && !parts.iter().any(|part| matches!(part, PromptPart::Id(_))) => {
            parts
        }
        single => vec![single],
    };
    context.server.limits().choices.check("prompt", prompts.len())?;
    let encode = |prompt| -> Result<Vec<u32>, ApiError> {
        let (parts, mut ids) = (if let PromptPart::List(parts) = prompt { parts } else { vec![prompt] }, Vec::new());
        for (index, part) in parts.into_iter().enumerate() {
            match part {
                PromptPart::Id(id) => ids.push(id),
                PromptPart::Text(text) => {
                    builder.check_text_length("prompt", &text)?;
                    let tokenizer = &context.server.sampling_context.tokenizer;
                    let encoded = tokenizer.encode(&text, add_special_tokens && index == 0);
                    ids.extend(encoded.map_err(|error| FieldError::new("prompt", error))?);
                    builder.check_length("prompt", ids.len())?;
                }
                PromptPart::List(_) => return Err(FieldError::new("prompt", "has a list within a prompt").into()),
            }
        }
        Ok(ids)
    };
    let prompts: Vec<_> = prompts.into_iter().map(encode).collect::<Result<_, _>>()?;
    let is_truncated = prompts.iter().any(|ids| ids.len() > builder.options.truncate_to);
    let returns_traces = builder.returns_traces;
    Ok(Checked { request: builder.build("cmpl", "prompt", prompts)?, options, returns_traces, is_truncated })
}
