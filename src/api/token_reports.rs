//! The JSON about single tokens that several protocols share: ids, traces, sampling masks and logprobs.

use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::Serialize;

use super::choice_buffer::ChoiceBuffer;
use super::compat;
use super::json_writer::List;
use crate::engine::Request;
use crate::fields::{FieldError, Fields, wire};
use crate::sampling::{Logprob, SamplingParams, Trace};
use crate::text::Tokenizer;

wire! {
    #[derive(Default)]
    pub struct NamedTokens {
        /// These tokens are in every position's `top_logprobs`, after the most likely ones. They turn logprobs on.
        optional logprob_token_ids: Vec<u32> = Vec::new();
    }
}

impl NamedTokens {
    pub fn take_if_any(fields: &mut Fields) -> Result<Self, FieldError> {
        compat::drop_if_off(fields, "logprob_token_ids");
        Self::take(fields)
    }

    /// Sets the logprobs that a request gets. `top` is their number for each token, if it has asked for logprobs.
    pub fn apply(self, params: &mut SamplingParams, top: Option<usize>) -> Result<(), FieldError> {
        params.logprobs = top.or((!self.logprob_token_ids.is_empty()).then_some(0));
        params.set_logprob_token_ids("logprob_token_ids", self.logprob_token_ids)
    }
}

// The lists with one entry for each output token. Each is present only if the request asked for it.
#[derive(Serialize, JsonSchema)]
pub struct TokenReports<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a [Trace]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_mask: Option<List<'a, &'a [u32]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_logprobs: Option<List<'a, f32>>,
}

impl<'a> TokenReports<'a> {
    pub fn new(request: &Request, buffer: &'a ChoiceBuffer, has_token_ids: bool, has_traces: bool) -> Self {
        let masks = || request.params.masks.map(|_| buffer.masks.iter());
        Self {
            token_ids: has_token_ids.then_some(&buffer.ids),
            trace: has_traces.then_some(&buffer.traces),
            sampling_mask: masks().map(|masks| List::of(masks.map(|mask| &mask.ids[..]))),
            sampling_logprobs: masks().map(|masks| List::of(masks.map(|mask| mask.logprob))),
        }
    }
}

// One token's logprob, as chat completions and Responses write it.
#[derive(Serialize, JsonSchema)]
pub struct ChatLogprob<'a> {
    token: String,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatLogprob<'a>>>,
}

impl<'a> ChatLogprob<'a> {
    pub fn new(tokenizer: &'a Tokenizer, token: Logprob, top: &[Logprob], tokens_as_ids: bool) -> Self {
        let plain = |&Logprob { id, logprob }: &Logprob| Self {
            token: token_name(tokenizer, id, tokens_as_ids),
            logprob,
            bytes: tokenizer.bytes(id),
            top_logprobs: None,
        };
        // A named token may also be among the most likely ones.
        let mut seen = FxHashSet::default();
        Self {
            top_logprobs: Some(top.iter().filter(|entry| seen.insert(entry.id)).map(plain).collect()),
            ..plain(&token)
        }
    }
}

/// A token's name in logprobs. Incomplete UTF-8 is escaped, so that different tokens have different names.
pub fn token_name(tokenizer: &Tokenizer, id: u32, as_id: bool) -> String {
    let bytes = tokenizer.bytes(id);
    match std::str::from_utf8(bytes) {
        _ if as_id || bytes.is_empty() => format!("token_id:{id}"),
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}
