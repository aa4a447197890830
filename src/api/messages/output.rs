//! An answer as a message in Anthropic's format.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::answer::{Answer, AnswerExtensions, Item, ItemKind};
use crate::api::request_context::RequestContext;
use crate::api::usage::Usage;
use crate::api::{ApiError, Server};
use crate::chat::parse_arguments;
use crate::engine::FinishReason;

/// Clients drop a thinking block that has no signature. This one is "sconce" in base64, and is never checked.
pub const SIGNATURE: &str = "c2NvbmNl";

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: &'a Map<String, Value> },
}

impl<'a> ContentBlock<'a> {
    pub fn new(kind: &'a ItemKind, text: &'a str, input: &'a Map<String, Value>) -> Self {
        match kind {
            ItemKind::Reasoning => {
                Self::Thinking { thinking: text, signature: if text.is_empty() { "" } else { SIGNATURE } }
            }
            ItemKind::Text => Self::Text { text },
            ItemKind::Call { id, name } => Self::ToolUse { id, name, input },
        }
    }
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct MessagesUsage {
    /// The prompt's tokens that were not in the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0, because every prompt is cached without being asked for.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingUsage,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
struct ThinkingUsage {
    thinking_tokens: usize,
}

impl From<Usage> for MessagesUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt - usage.cached,
            cache_read_input_tokens: usage.cached,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion,
            output_tokens_details: ThinkingUsage { thinking_tokens: usage.reasoning },
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Stop<'a> {
    /// `end_turn`, `tool_use`, `stop_sequence`, or `max_tokens`, which also stands for an operator's abort.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> Stop<'a> {
    pub fn of(answer: &'a Answer) -> Self {
        let (reason, stop_sequence) = match &answer.buffer.finish {
            // After `pause_turn`, the SDK's tool runner would send an aborted request again.
            Some(FinishReason::Length | FinishReason::Abort | FinishReason::Shutdown) | None => ("max_tokens", None),
            Some(_) if answer.has_calls() => ("tool_use", None),
            Some(FinishReason::StopString(stop)) => ("stop_sequence", Some(stop.as_str())),
            Some(FinishReason::End | FinishReason::StopToken(_)) => ("end_turn", None),
        };
        Self { stop_reason: Some(reason), stop_sequence }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct MessagesResponse<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<ContentBlock<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: MessagesUsage,
    #[serde(flatten)]
    extensions: Option<AnswerExtensions<'a>>,
}

impl<'a> MessagesResponse<'a> {
    /// The message before its first block.
    pub fn empty(id: &'a str, model: &'a str, usage: Usage) -> Self {
        Self {
            id,
            r#type: "message",
            role: "assistant",
            model,
            content: Vec::new(),
            stop: Stop::default(),
            usage: usage.into(),
            extensions: None,
        }
    }
}

/// All that a whole response is written from.
pub struct FinishedMessage {
    server: Arc<Server>,
    model: Arc<str>,
    answer: Arc<Answer>,
    /// The arguments of each item, which are empty unless it is a call.
    inputs: Vec<Map<String, Value>>,
}

impl FinishedMessage {
    pub fn new(context: &RequestContext, answer: Arc<Answer>) -> Result<Self, ApiError> {
        let input = |Item { kind, text, .. }: &Item| match kind {
            ItemKind::Call { .. } => parse_arguments(text, context.server.limits().json_depth),
            ItemKind::Reasoning | ItemKind::Text => Map::new(),
        };
        let inputs = context.account.track(|| answer.items.iter().map(input).collect())?;
        Ok(Self { server: Arc::clone(&context.server), model: context.model_name(), answer, inputs })
    }

    pub fn to_json(&self) -> MessagesResponse<'_> {
        let Self { server, model, answer, inputs } = self;
        let blocks =
            answer.items.iter().zip(inputs).map(|(item, input)| ContentBlock::new(&item.kind, &item.text, input));
        MessagesResponse {
            content: blocks.collect(),
            stop: Stop::of(answer),
            extensions: Some(answer.extensions(server)),
            ..MessagesResponse::empty(&answer.request.id, model, answer.usage)
        }
    }
}
