//! vLLM's `prompt_logprobs`: for each token of a prompt, its logprob and those of the most likely tokens, with ranks.

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::choice_buffer::ChoiceBuffer;
use super::json_writer::List;
use super::request_builder::RequestBuilder;
use super::token_reports::token_name;
use crate::fields::{FieldError, Fields, wire};
use crate::sampling::{Logprob, TokenLogprobs};
use crate::text::Tokenizer;

wire! {
    pub struct PromptLogprobsField {
        /// Score the prompt, with this many of the most likely tokens at each position. It cannot go with `stream`.
        optional prompt_logprobs: usize;
    }
}

impl PromptLogprobsField {
    pub fn take_if_any(fields: &mut Fields) -> Result<Self, FieldError> {
        // 0 asks for the logprobs of the prompt's own tokens, so only `false` turns this off.
        if fields.get("prompt_logprobs").is_some_and(|value| *value == false) {
            fields.take_value("prompt_logprobs");
        }
        Self::take(fields)
    }

    /// Returns the number of top logprobs, if any were asked for.
    pub fn apply(self, builder: &mut RequestBuilder, is_streamed: bool) -> Result<Option<usize>, FieldError> {
        let Some(count) = self.prompt_logprobs else { return Ok(None) };
        builder.server.limits().logprobs.check("prompt_logprobs", count)?;
        if is_streamed {
            return Err(FieldError::new("prompt_logprobs", "cannot go with `stream`"));
        }
        builder.options.prompt_logprobs = builder.options.prompt_logprobs.max(Some(count));
        builder.options.ranks_prompt_tokens = true;
        Ok(Some(count))
    }
}

#[derive(Serialize, JsonSchema)]
struct RankedLogprob {
    logprob: f32,
    /// 1 is the most likely token.
    rank: u32,
    decoded_token: String,
}

/// The tokens at one position by their ids. The prompt's own token comes first.
#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Position(#[schemars(with = "std::collections::HashMap<String, RankedLogprob>")] Vec<(u32, RankedLogprob)>);

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, entry)| (id, entry)))
    }
}

/// The entry of the first token is null.
pub type PromptLogprobs<'a> = List<'a, Option<Position>>;

pub fn list<'a>(tokenizer: &'a Tokenizer, buffer: &'a ChoiceBuffer, count: usize) -> PromptLogprobs<'a> {
    let entry = |(Logprob { id, logprob }, rank): (Logprob, u32)| {
        (id, RankedLogprob { logprob, rank, decoded_token: token_name(tokenizer, id, false) })
    };
    let position = move |TokenLogprobs { token, top, rank }: &TokenLogprobs| {
        let others = top.iter().copied().zip(1..).take(count).filter(|(other, _)| other.id != token.id);
        Some(Position(std::iter::once((*token, *rank)).chain(others).map(entry).collect()))
    };
    List::of(std::iter::once(None).chain(buffer.prompt.iter().flat_map(|prompt| &prompt.logprobs).map(position)))
}
