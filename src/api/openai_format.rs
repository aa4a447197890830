//! The JSON that completions and chat completions share in OpenAI's format, for whole responses and for chunks.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Server;
use super::choice_buffer::ChoiceBuffer;
use super::json_writer::List;
use super::kv_transfer::TransferParams;
use super::prompt_logprobs::PromptLogprobs;
use super::request_builder::RequestBuilder;
use super::routed_experts::{EncodedRoutes, RoutesBuffer, RoutesFields, RoutesRequest};
use super::timings::Timings;
use super::token_reports::TokenReports;
use super::usage::Usage;
use crate::engine::{FinishReason, Request};
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct ResponseFields includes RoutesFields {
        /// Respond with server-sent events.
        optional stream: bool = false;
        optional stream_options: Fields as StreamOptions = Fields::default();
        optional return_token_ids: bool = false;
        /// Name every token in logprobs by its id.
        optional return_tokens_as_token_ids: bool = false;
        /// Put `timings` in every chunk, and not only in the last.
        optional timings_per_token: bool = false;
    }
}

wire! {
    struct StreamOptions {
        /// Add a last chunk with the usage.
        optional include_usage: bool = false;
        /// Put the usage in every chunk.
        optional continuous_usage_stats: bool = false;
    }
}

#[derive(Clone, Copy)]
pub struct ResponseOptions {
    pub stream: bool,
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub timings_per_token: bool,
    pub trace: bool,
    pub return_token_ids: bool,
    pub routes: Option<RoutesRequest>,
    pub tokens_as_ids: bool,
}

impl ResponseOptions {
    /// Also tells `builder` what the response needs from the engine.
    pub fn take(fields: &mut Fields, builder: &mut RequestBuilder) -> Result<Self, FieldError> {
        fields.inherit(&builder.server.response_defaults);
        let mut requested = ResponseFields::take(fields)?;
        let in_stream =
            StreamOptions::take(&mut requested.stream_options).map_err(|error| error.within("stream_options"))?;
        fields.add_unread("stream_options", &requested.stream_options);
        builder.offer_transfer();
        builder.routes = RoutesRequest::take(builder.server.routes_shape, fields, requested.stream)?;
        Ok(Self {
            include_usage: in_stream.include_usage,
            continuous_usage: in_stream.continuous_usage_stats,
            timings_per_token: requested.timings_per_token,
            stream: requested.stream,
            trace: builder.returns_traces,
            routes: builder.routes,
            return_token_ids: requested.return_token_ids,
            tokens_as_ids: requested.return_tokens_as_token_ids,
        })
    }
}

/// The part of a response that differs between completions and chat completions.
pub trait ResponseFormat: Send + Sync + 'static {
    /// What the format keeps for each choice from one chunk to the next.
    type State: Send;
    /// What the format derives from a buffer before it is serialised.
    type Processed: Send + 'static;
    type Content<'a>: Serialize;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn start(&self) -> Self::State;

    /// The chunk that opens a streamed choice, if any. It is sent just before the choice's first token.
    fn opening(&self) -> Option<Self::Processed> {
        None
    }

    /// This may move the text out of the buffer.
    fn process(&self, state: &mut Self::State, choice: usize, buffer: &mut ChoiceBuffer) -> Self::Processed;
    fn content<'a>(&'a self, part: &'a ChoicePart<Self::Processed>) -> Self::Content<'a>;

    /// The `finish_reason` of a choice that ended with EOS or another stop condition.
    fn finish_reason_on_stop(_: &Self::Processed) -> &'static str {
        "stop"
    }

    /// What the top level of the response, or of its first chunk, says about the prompt.
    fn prompt_reports<'a>(&'a self, _first_choice: Option<&'a ChoiceBuffer>) -> PromptReports<'a> {
        PromptReports::default()
    }
}

/// As in vLLM, a whole response has null for each of these that was not asked for. A chunk leaves those out.
#[derive(Default, Serialize, JsonSchema)]
pub struct PromptReports<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Option<&'a [u32]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Option<PromptLogprobs<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_text: Option<Option<&'a str>>,
}

impl ResponseOptions {
    /// Wraps an optional field so that, if it is absent, it is null in a whole response and left out of a chunk.
    pub fn or_null<T>(self, value: Option<T>) -> Option<Option<T>> {
        Some(value).filter(|value| value.is_some() || !self.stream)
    }
}

/// A whole choice, or what a chunk adds to one.
pub struct ChoicePart<Processed> {
    pub choice: usize,
    pub buffer: ChoiceBuffer,
    pub processed: Processed,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Choice")]
struct Choice<'a, Content> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
    /// The stop string, or the id from `stop_token_ids`, that ended the choice.
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Option<&'a [u32]>>,
    #[serde(flatten)]
    reports: TokenReports<'a>,
    /// A `.npy` file in base64, with the shape [prompt + output - 1 - start, layers, top k]. It is in a stream's last
    /// chunk for the choice, and null if the choice was aborted before its prompt was computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<Option<EncodedRoutes<'a>>>,
}

/// SGLang's additions to a response.
#[derive(Serialize, JsonSchema)]
struct SglExt<'a> {
    /// The first choice's routed experts: int32 in base64, with the shape [prompt + output - 1 - start, layers, top k].
    routed_experts: EncodedRoutes<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Response")]
pub struct OpenAiResponse<'a, Content> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<i128>,
    choices: List<'a, Choice<'a, Content>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(flatten)]
    prompt: PromptReports<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sglext: Option<SglExt<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<TransferParams<'a>>,
}

/// What all chunks of a response have in common.
pub struct ResponseMeta<F> {
    pub server: Arc<Server>,
    pub model: Arc<str>,
    pub format: F,
    pub options: ResponseOptions,
    pub created: u64,
    pub request: Request,
}

/// A whole response, or one chunk of a stream.
pub struct ResponsePart<F: ResponseFormat> {
    pub meta: Arc<ResponseMeta<F>>,
    pub parts: Vec<ChoicePart<F::Processed>>,
    pub usage: Option<Usage>,
    pub timings: Option<Timings>,
    pub weight_version: Arc<str>,
    pub is_first: bool,
    pub sglext_routes: Option<Box<RoutesBuffer>>,
}

impl<F: ResponseFormat> ResponsePart<F> {
    fn choice<'a>(&'a self, part: &'a ChoicePart<F::Processed>) -> Choice<'a, F::Content<'a>> {
        let (ResponseMeta { format, options, request, .. }, buffer) = (&*self.meta, &part.buffer);
        Choice {
            index: part.choice,
            content: format.content(part),
            finish_reason: buffer.finish.as_ref().map(|finish| match finish.name() {
                "stop" => F::finish_reason_on_stop(&part.processed),
                other => other,
            }),
            stop_reason: match &buffer.finish {
                Some(FinishReason::StopString(stop)) => stop.as_str().into(),
                Some(FinishReason::StopToken(id)) => (*id).into(),
                _ => Value::Null,
            },
            token_ids: options.or_null(options.return_token_ids.then_some(&buffer.ids)),
            reports: TokenReports::new(request, buffer, false, options.trace),
            routed_experts: buffer.routes.as_deref().map(RoutesBuffer::encoded),
        }
    }

    pub fn to_json(&self) -> OpenAiResponse<'_, F::Content<'_>> {
        let ResponseMeta { server, model, format, options, created, request } = &*self.meta;
        let sglext_routes = self.sglext_routes.as_deref().and_then(RoutesBuffer::encoded);
        OpenAiResponse {
            id: &request.id,
            object: if options.stream { F::CHUNK_OBJECT } else { F::OBJECT },
            created: *created,
            model,
            system_fingerprint: &server.fingerprint,
            weight_version: &self.weight_version,
            seed: self.is_first.then_some(request.params.seed),
            choices: List::of(self.parts.iter().map(|part| self.choice(part))),
            usage: self.usage,
            timings: self.timings,
            prompt: if self.is_first {
                format.prompt_reports(self.parts.first().map(|part| &part.buffer))
            } else {
                PromptReports::default()
            },
            sglext: sglext_routes.map(|routed_experts| SglExt { routed_experts }),
            kv_transfer_params: TransferParams::of(server, request),
        }
    }
}
