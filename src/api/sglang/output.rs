//! One output of `/generate`, as it grows.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::input::{Item, OutputOptions};
use crate::api::json_writer::List;
use crate::api::request_context::RequestContext;
use crate::api::transcript::Transcript;
use crate::api::usage::Usage;
use crate::api::{ApiError, Server};
use crate::engine::{FinishReason, TokenOutput};
use crate::sampling::{Logprob, MaskLogprobs, SamplingParams, Trace};

/// A logprob, an id and perhaps its text.
type Entry<'a> = (Option<f32>, u32, Option<Cow<'a, str>>);

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum MaskLogprob<'a> {
    Selected(f32),
    Support(&'a [f32]),
}

pub struct OutputBuffers {
    server: Arc<Server>,
    id: Arc<str>,
    params: Arc<SamplingParams>,
    options: OutputOptions,
    /// The prompt's token at `logprob_start_len`.
    first_scored: Option<u32>,
    usage: Usage,
    /// An incremental stream empties it after each chunk.
    transcript: Transcript,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Generated")]
pub struct Chunk<'a> {
    text: &'a str,
    output_ids: &'a [u32],
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct MetaInfo<'a> {
    id: &'a str,
    finish_reason: Value,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    weight_version: &'a str,
    system_fingerprint: &'a str,
    seed: i128,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
    #[serde(flatten)]
    logprobs: Option<Logprobs<'a>>,
    #[serde(flatten)]
    top_logprobs: Option<TopLogprobs<'a>>,
    #[serde(flatten)]
    masks: Option<Masks<'a>>,
    #[serde(flatten)]
    joined_masks: Option<JoinedMasks<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a [Trace]>,
}

/// The `_length` fields count from the output's start, also in an incremental stream.
#[derive(Serialize, JsonSchema)]
struct Logprobs<'a> {
    input_token_logprobs: List<'a, Entry<'a>>,
    output_token_logprobs: List<'a, Entry<'a>>,
    output_token_logprobs_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct TopLogprobs<'a> {
    input_top_logprobs: List<'a, Option<Vec<Entry<'a>>>>,
    output_top_logprobs: List<'a, Vec<Entry<'a>>>,
}

#[derive(Serialize, JsonSchema)]
struct Masks<'a> {
    output_token_sampling_mask: List<'a, &'a [u32]>,
    output_token_sampling_logprobs: List<'a, MaskLogprob<'a>>,
    output_token_sampling_mask_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct JoinedMasks<'a> {
    top_p_token_ids: List<'a, u32>,
    top_p_token_offsets: List<'a, usize>,
}

impl OutputBuffers {
    /// `is_kept` says that it will hold all of its tokens at once.
    pub fn new(context: &RequestContext, Item { request, options }: &Item, is_kept: bool) -> Result<Self, ApiError> {
        let guaranteed_tokens = if is_kept { request.guaranteed_tokens(0) } else { 0 };
        Ok(Self {
            server: Arc::clone(&context.server),
            id: Arc::clone(request.label.as_ref().unwrap_or(&request.id)),
            params: Arc::clone(&request.params),
            options: *options,
            first_scored: request
                .prompt_logprobs
                .and(request.prompts[0].tokens.get(request.prompt_logprobs_start).copied()),
            usage: Usage::new(request.prompt_tokens()),
            transcript: Transcript::new(&context.account, &request.params, options.trace, guaranteed_tokens)?,
        })
    }

    pub fn clear(&mut self, context: &RequestContext) -> Result<(), ApiError> {
        self.transcript = Transcript::new(&context.account, &self.params, self.options.trace, 0)?;
        Ok(())
    }

    pub fn push(&mut self, output: TokenOutput) -> Result<(), ApiError> {
        self.usage.count(&output, 1);
        self.transcript.push(output)
    }

    fn entry(&self, id: u32, logprob: Option<f32>) -> Entry<'_> {
        let bytes = self.server.sampling_context.tokenizer.bytes(id);
        (logprob, id, self.options.token_texts.then(|| String::from_utf8_lossy(bytes)))
    }

    fn finish_reason(&self) -> Value {
        match &self.transcript.finish {
            None => Value::Null,
            Some(FinishReason::Length) => json!({ "type": "length", "length": self.usage.completion }),
            Some(FinishReason::Abort | FinishReason::Shutdown) => {
                json!({ "type": "abort", "message": "the request was aborted" })
            }
            Some(FinishReason::StopString(stop)) => json!({ "type": "stop", "matched": stop }),
            Some(FinishReason::StopToken(_) | FinishReason::End) => {
                json!({ "type": "stop", "matched": self.transcript.ids.last().filter(|&&id| self.params.stops_at(id)) })
            }
        }
    }

    pub fn chunk(&self, index: Option<usize>) -> Chunk<'_> {
        let Self { usage, transcript, params, options, .. } = self;
        let entry = move |token: &Logprob| self.entry(token.id, Some(token.logprob));
        let entries = move |(_, best): (Logprob, &[Logprob])| Vec::from_iter(best.iter().map(entry));
        let first_scored = self.first_scored.filter(|_| transcript.prompt.is_some());
        let masks = || transcript.masks.iter();
        let meta_info = MetaInfo {
            id: &self.id,
            finish_reason: self.finish_reason(),
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            cached_tokens: usage.cached,
            weight_version: &transcript.weight_version,
            system_fingerprint: &self.server.fingerprint,
            seed: params.seed,
            accepted_prediction_tokens: usage.accepted_drafts,
            rejected_prediction_tokens: usage.rejected_drafts,
            logprobs: params.logprobs.map(|_| Logprobs {
                input_token_logprobs: List::of(
                    (first_scored.map(|id| self.entry(id, None)).into_iter())
                        .chain(transcript.prompt_scores().map(move |(token, _)| entry(&token))),
                ),
                output_token_logprobs: List::of(transcript.scores().map(move |(token, _)| entry(&token))),
                output_token_logprobs_length: usage.completion,
            }),
            top_logprobs: (params.logprobs > Some(0)).then(|| TopLogprobs {
                input_top_logprobs: List::of(
                    first_scored.map(|_| None).into_iter().chain(transcript.prompt_scores().map(entries).map(Some)),
                ),
                output_top_logprobs: List::of(transcript.scores().map(entries)),
            }),
            masks: options.masks.then(|| Masks {
                output_token_sampling_mask: List::of(masks().map(|mask| &mask.ids[..])),
                output_token_sampling_logprobs: List::of(masks().map(|mask| match params.masks {
                    Some(MaskLogprobs::Support) => MaskLogprob::Support(&mask.support),
                    _ => MaskLogprob::Selected(mask.logprob),
                })),
                output_token_sampling_mask_length: usage.completion,
            }),
            joined_masks: options.joined_masks.then(|| JoinedMasks {
                top_p_token_ids: List::of(masks().flat_map(|mask| mask.ids.iter().copied())),
                top_p_token_offsets: List::of(std::iter::once(0).chain(masks().scan(0, |end, mask| {
                    *end += mask.ids.len();
                    Some(*end)
                }))),
            }),
            trace: options.trace.then_some(&transcript.traces),
        };
        Chunk { text: &transcript.text, output_ids: &transcript.ids, meta_info, index }
    }
}
