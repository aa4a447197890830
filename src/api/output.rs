//! What all generating routes do with the engine's updates: wait for them, count them and send the result.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::ApiError;
use crate::engine::{Failure, Update};
use crate::sampling::Program;

/// What a request's channel gave, when an update was due.
pub fn due(received: Option<Result<Update, Failure>>) -> Result<Update, ApiError> {
    Ok(received.ok_or_else(|| ApiError::internal("the engine has stopped"))??)
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[serde(into = "UsageReport")]
#[schemars(inline)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    reasoning: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
}

impl Usage {
    pub fn new(prompt: usize) -> Self {
        Self { prompt, ..Self::default() }
    }

    /// A prompt counts once for its `samples` choices.
    pub fn count(&mut self, update: &Update, samples: usize) {
        if let Some(prompt) = update.prompt.as_ref().filter(|_| update.choice.is_multiple_of(samples)) {
            self.cached += prompt.cached_tokens;
        }
        if let Some(token) = &update.token {
            self.completion += 1;
            self.reasoning += usize::from(token.is_thinking);
        }
        self.accepted_drafts += update.accepted_drafts;
        self.rejected_drafts += update.rejected_drafts;
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Usage")]
struct UsageReport {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<Usage> for UsageReport {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: PromptDetails { cached_tokens: usage.cached },
            completion_tokens_details: CompletionDetails {
                reasoning_tokens: usage.reasoning,
                accepted_prediction_tokens: usage.accepted_drafts,
                rejected_prediction_tokens: usage.rejected_drafts,
            },
        }
    }
}

/// Keeps the programs, so that their masks count against the server's limit until the client has read them.
struct WholeBody {
    json: Vec<u8>,
    _programs: Vec<Arc<Program>>,
}

impl AsRef<[u8]> for WholeBody {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

pub fn whole(body: &impl Serialize, programs: Vec<Arc<Program>>) -> Result<Response, ApiError> {
    let body = WholeBody { json: serde_json::to_vec(body).map_err(ApiError::internal)?, _programs: programs };
    Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(body)).into_response())
}

pub fn event(chunk: &impl Serialize) -> Event {
    serde_json::to_string(chunk)
        .map_or_else(|error| error_event(&ApiError::internal(error)), |json| Event::default().data(json))
}

pub fn error_event(error: &ApiError) -> Event {
    Event::default().data(serde_json::json!(error.body()).to_string())
}

pub fn streamed(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.chain(stream::iter([Event::default().data("[DONE]")])).map(Ok::<_, Infallible>)).into_response()
}
