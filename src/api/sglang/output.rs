//! Collects one choice's outputs, and writes them in the format of `/generate`.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::input::Item;
use crate::api::choice_buffer::ChoiceBuffer;
use crate::api::json_writer::List;
use crate::api::kv_transfer::TransferParams;
use crate::api::routed_experts::{EncodedRoutes, RoutesBuffer};
use crate::api::usage::Usage;
use crate::api::{ApiError, Server};
use crate::engine::{FinishReason, TokenOutput};
use crate::sampling::{Logprob, MaskLogprobs, Trace};

/// A logprob, a token id, and the token's text if it was requested.
type Entry<'a> = (Option<f32>, u32, Option<Cow<'a, str>>);

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum MaskLogprob<'a> {
    Selected(f32),
    Support(&'a [f32]),
}

pub struct OutputBuffers {
    server: Arc<Server>,
    item: Item,
    usage: Usage,
    /// With incremental streaming, this is emptied after each chunk.
    buffer: ChoiceBuffer,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Generated")]
pub struct Chunk<'a> {
    text: &'a str,
    output_ids: &'a [u32],
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<TransferParams<'a>>,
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
    named_logprobs: Option<NamedLogprobs<'a>>,
    #[serde(flatten)]
    masks: Option<Masks<'a>>,
    #[serde(flatten)]
    joined_masks: Option<JoinedMasks<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a [Trace]>,
    /// int32 in base64, with the shape [prompt + output - 1 - start, layers, top k]. Only the last chunk has it, and
    /// not if the choice was aborted before its prompt was computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<EncodedRoutes<'a>>,
}

/// The `_length` fields count from the start of the output, also in an incremental stream.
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

/// The logprobs of the tokens in `token_ids_logprob`.
#[derive(Serialize, JsonSchema)]
struct NamedLogprobs<'a> {
    input_token_ids_logprobs: List<'a, Option<Vec<Entry<'a>>>>,
    output_token_ids_logprobs: List<'a, Vec<Entry<'a>>>,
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
    /// `is_kept` says that the buffers will hold the whole output at once.
    pub fn new(server: &Arc<Server>, item: &Item, is_kept: bool) -> Result<Self, ApiError> {
        let guaranteed_tokens = if is_kept { item.request.guaranteed_tokens(0) } else { 0 };
        let mut buffer = ChoiceBuffer::new(&item.request, item.options.trace, guaranteed_tokens)?;
        buffer.routes = item.options.routes.map(|routes| RoutesBuffer::new(routes, &item.request, 0)).transpose()?;
        let usage = Usage::new(item.request.prompt_tokens());
        Ok(Self { server: Arc::clone(server), item: item.clone(), usage, buffer })
    }

    pub fn clear(&mut self) -> Result<(), ApiError> {
        let routes = self.buffer.routes.take().filter(|_| self.buffer.finish.is_none());
        self.buffer = ChoiceBuffer::new(&self.item.request, self.item.options.trace, 0)?;
        self.buffer.routes = routes;
        Ok(())
    }

    pub fn push(&mut self, output: TokenOutput) -> Result<(), ApiError> {
        self.usage.count(&output, 1);
        self.buffer.push(output)
    }

    fn entry(&self, id: u32, logprob: Option<f32>) -> Entry<'_> {
        let bytes = self.server.sampling_context.tokenizer.bytes(id);
        (logprob, id, self.item.options.token_texts.then(|| String::from_utf8_lossy(bytes)))
    }

    fn finish_reason(&self) -> Value {
        match &self.buffer.finish {
            None => Value::Null,
            Some(FinishReason::Length) => json!({ "type": "length", "length": self.usage.completion }),
            Some(FinishReason::Abort | FinishReason::Shutdown) => {
                json!({ "type": "abort", "message": "the request was aborted" })
            }
            Some(FinishReason::StopString(stop)) => json!({ "type": "stop", "matched": stop }),
            Some(FinishReason::StopToken(_) | FinishReason::End) => {
                let stop_token = self.buffer.ids.last().filter(|&&id| self.item.request.params.is_stop_token(id));
                json!({ "type": "stop", "matched": stop_token })
            }
        }
    }

    pub fn chunk(&self, index: Option<usize>) -> Chunk<'_> {
        let Self { usage, buffer, item: Item { id, request, options }, .. } = self;
        let params = &request.params;
        let entry = move |token: &Logprob| self.entry(token.id, Some(token.logprob));
        let num_named = params.logprob_token_ids.len();
        let entries =
            move |(_, all): (Logprob, &[Logprob])| Vec::from_iter(all[..all.len() - num_named].iter().map(entry));
        let named =
            move |(_, all): (Logprob, &[Logprob])| Vec::from_iter(all[all.len() - num_named..].iter().map(entry));
        let has_prompt_logprobs = request.options.prompt_logprobs.is_some() && buffer.prompt.is_some();
        let first_scored = request.prompts[0]
            .tokens
            .get(request.options.prompt_logprobs_start)
            .filter(|_| has_prompt_logprobs)
            .copied();
        let masks = || buffer.masks.iter();
        let meta_info = MetaInfo {
            id,
            finish_reason: self.finish_reason(),
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            cached_tokens: usage.cached,
            weight_version: &buffer.weight_version,
            system_fingerprint: &self.server.fingerprint,
            seed: params.seed,
            accepted_prediction_tokens: usage.accepted_drafts,
            rejected_prediction_tokens: usage.rejected_drafts,
            logprobs: params.logprobs.map(|_| Logprobs {
                input_token_logprobs: List::of(
                    (first_scored.map(|id| self.entry(id, None)).into_iter())
                        .chain(buffer.prompt_logprobs().map(move |(token, _)| entry(&token))),
                ),
                output_token_logprobs: List::of(buffer.logprobs().map(move |(token, _)| entry(&token))),
                output_token_logprobs_length: usage.completion,
            }),
            top_logprobs: (params.logprobs > Some(0)).then(|| TopLogprobs {
                input_top_logprobs: List::of(
                    first_scored.map(|_| None).into_iter().chain(buffer.prompt_logprobs().map(entries).map(Some)),
                ),
                output_top_logprobs: List::of(buffer.logprobs().map(entries)),
            }),
            named_logprobs: (num_named > 0).then(|| NamedLogprobs {
                input_token_ids_logprobs: List::of(
                    first_scored.map(|_| None).into_iter().chain(buffer.prompt_logprobs().map(named).map(Some)),
                ),
                output_token_ids_logprobs: List::of(buffer.logprobs().map(named)),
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
            trace: options.trace.then_some(&buffer.traces),
            routed_experts: buffer.finish.as_ref().and(buffer.routes.as_deref()).and_then(RoutesBuffer::encoded),
        };
        let kv_transfer_params = TransferParams::of(&self.server, request);
        Chunk { text: &buffer.text, output_ids: &buffer.ids, meta_info, index, kv_transfer_params }
    }
}
