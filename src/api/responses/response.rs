//! The response object, which a stream also sends at its start and at its end.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::output::{Output, OutputItem, Status};
use crate::api::answer::{Answer, AnswerExtensions};
use crate::api::request_context::RequestContext;
use crate::api::usage::Usage;
use crate::api::{ApiError, Server, now};
use crate::engine::FinishReason;

/// The settings of a request that its response repeats.
#[derive(Serialize, JsonSchema)]
pub struct Settings {
    pub instructions: Value,
    pub previous_response_id: Value,
    /// The request's tools without the hosted ones.
    pub tools: Vec<Value>,
    pub tool_choice: Value,
    pub parallel_tool_calls: Value,
    pub text: Value,
    pub reasoning: Value,
    pub temperature: Value,
    pub top_p: Value,
    pub max_output_tokens: Option<i64>,
    pub metadata: BTreeMap<String, String>,
}

/// A response at one moment.
#[derive(Clone)]
pub struct Snapshot {
    server: Arc<Server>,
    pub id: Arc<str>,
    model: Arc<str>,
    created_at: u64,
    settings: Arc<Settings>,
    pub is_stored: bool,
    pub output: Vec<Arc<Output>>,
    /// The answer and the time, once it has finished.
    pub finished: Option<(Arc<Answer>, u64)>,
    pub error: Option<ResponseError>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct ResponseError {
    pub code: &'static str,
    pub message: String,
}

impl From<ApiError> for ResponseError {
    /// Clients decide by the code whether to try again, or to shorten the conversation.
    fn from(error: ApiError) -> Self {
        let code = match error.status {
            _ if error.overflow.is_some() => "context_length_exceeded",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        Self { code, message: error.body().error.message }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseObject<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    completed_at: Option<u64>,
    model: &'a str,
    status: Status,
    error: Option<&'a ResponseError>,
    incomplete_details: Option<IncompleteDetails>,
    output: Vec<OutputItem<'a>>,
    usage: Option<ResponseUsage>,
    /// Whether a later request can continue this response.
    store: bool,
    background: bool,
    truncation: &'static str,
    #[serde(flatten)]
    settings: &'a Settings,
    #[serde(flatten)]
    extensions: Option<AnswerExtensions<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct IncompleteDetails {
    /// It is null if the operator aborted the request.
    reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens_details: OutputTokensDetails,
}

#[derive(Serialize, JsonSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    /// Always 0, because writing to the prefix cache costs nothing extra.
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputTokensDetails {
    reasoning_tokens: usize,
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt,
            output_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            input_tokens_details: InputTokensDetails { cached_tokens: usage.cached, cache_write_tokens: 0 },
            output_tokens_details: OutputTokensDetails { reasoning_tokens: usage.reasoning },
        }
    }
}

impl Snapshot {
    pub fn new(context: &RequestContext, id: Arc<str>, settings: Settings, is_stored: bool) -> Self {
        let (server, model, settings) = (Arc::clone(&context.server), context.model_name(), Arc::new(settings));
        Self {
            server,
            id,
            model,
            created_at: now(),
            settings,
            is_stored,
            output: Vec::new(),
            finished: None,
            error: None,
        }
    }

    pub fn failed(self, error: ApiError) -> Self {
        Self { error: Some(error.into()), is_stored: false, ..self }
    }

    fn finish_reason(&self) -> Option<&FinishReason> {
        self.finished.as_ref()?.0.buffer.finish.as_ref()
    }

    pub fn status(&self) -> Status {
        match self.finish_reason() {
            _ if self.error.is_some() => Status::Failed,
            None => Status::InProgress,
            Some(reason) if reason.name() == "stop" => Status::Completed,
            Some(_) => Status::Incomplete,
        }
    }

    pub fn to_json(&self) -> ResponseObject<'_> {
        let (server, status) = (&self.server, self.status());
        let (answer, finished_at) = self.finished.as_ref().map(|(answer, time)| (answer, *time)).unzip();
        let reason = matches!(self.finish_reason(), Some(FinishReason::Length)).then_some("max_output_tokens");
        ResponseObject {
            id: &self.id,
            object: "response",
            created_at: self.created_at,
            completed_at: finished_at.filter(|_| status == Status::Completed),
            model: &self.model,
            status,
            error: self.error.as_ref(),
            incomplete_details: (status == Status::Incomplete).then_some(IncompleteDetails { reason }),
            output: self.output.iter().map(|item| item.to_json(&server.sampling_context.tokenizer)).collect(),
            usage: answer.map(|answer| answer.usage.into()),
            store: self.is_stored,
            background: false,
            truncation: "disabled",
            settings: &self.settings,
            extensions: answer.map(|answer| answer.extensions(server)),
        }
    }
}
