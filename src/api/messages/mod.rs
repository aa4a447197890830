//! Anthropic's Messages protocol: `POST /v1/messages` and `/v1/messages/count_tokens`.

mod error;
mod input;
mod output;
mod settings;
mod stream;

use axum::Json;
use axum::response::Response;
use error::THREAD_UNSUPPORTED;
pub use error::{MessagesError, rewrite_errors, serves};
use input::{MessagesConversation, take_conversation};
use output::FinishedMessage;
pub use output::MessagesResponse;
use schemars::JsonSchema;
use serde::Serialize;
use settings::{MessagesSettings, flatten_settings};

use super::answer::{AnswerFields, AnswerRequest, AnswerStream};
use super::body::{Body, Check, CheckContext, ModelField};
use super::{ApiError, compat, http_response};
use crate::chat::{Conversation, TemplateFields};
use crate::fields::{AtLeast, FieldError, Fields, wire};

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the groups of fields that shape the prompt")]
pub struct MessagesPrompt {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    conversation: MessagesConversation,
    #[schemars(flatten)]
    settings: MessagesSettings,
    #[schemars(flatten)]
    template: TemplateFields,
}

wire! {
    pub struct MessagesRequest includes MessagesConversation, MessagesSettings, AnswerFields {
        /// It shrinks to the room that the prompt leaves. -1 is no limit, and 0 only fills the prefix cache.
        optional max_tokens: i64, AtLeast(-1);
        /// Respond with server-sent events.
        optional stream: bool = false;
    }
}

/// Runs `read` on the conversation and on the other fields, which then have sconce's own names.
fn read_request<T>(
    context: &mut CheckContext,
    fields: &mut Fields,
    read: impl FnOnce(&mut CheckContext, &mut Fields, Conversation) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    // The later requests of a thread have only their new messages, and no tools.
    if fields.get("thread").is_some() {
        let refusal = FieldError::new("thread", "is not supported; send the whole conversation in each request");
        return Err(ApiError::from(refusal).with_code(THREAD_UNSUPPORTED));
    }
    let conversation = take_conversation(fields)?;
    flatten_settings(fields, context.server.chat.format.thinking.is_some())?;
    compat::translated(fields, &[compat::MESSAGES, compat::SAMPLING, compat::CHAT], |fields| {
        read(context, fields, conversation)
    })
}

pub async fn create(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        read_request(context, fields, |context, fields, conversation| {
            let MessagesRequest { max_tokens, stream } = MessagesRequest::take(fields)?;
            let limit = context.server.defaults.with_model.max_tokens(max_tokens, usize::MAX);
            // Agents ask for tens of thousands of tokens, whatever the context. But here the prompt is to make room.
            let is_truncated = fields.get("truncate_prompt_tokens").is_some_and(|count| count == -1);
            let fits = max_tokens.is_some_and(|tokens| tokens < context.server.max_model_len() as i64);
            let max_tokens = if is_truncated && fits { limit } else { limit.clamped() };
            Ok((
                AnswerRequest::take(context, fields, "msg", conversation, max_tokens, None, Default::default())?,
                stream,
            ))
        })
    };
    let (context, (request, is_streamed)) = body.admit(None, check).await?;
    let answer = AnswerStream::submit(context.clone(), request)?;
    if is_streamed {
        return Ok(stream::respond(answer));
    }
    let message = FinishedMessage::new(&context, answer.collect().await?)?;
    http_response::json_response(&context, move |writer| writer.json(&message.to_json()))
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

pub async fn count_tokens(body: Body) -> Result<Json<TokenCount>, ApiError> {
    let check: Check<_> = |context, fields| {
        read_request(context, fields, |context, fields, conversation| {
            // These settings do not change the prompt, and must not be reported under names that the client never used.
            for name in ["stop", "thinking_token_budget", "guided_json"] {
                fields.take_value(name);
            }
            Ok(TokenCount { input_tokens: context.server.chat.render(conversation, fields)?.tokens()?.len() })
        })
    };
    Ok(Json(body.read(None, check).await?.1))
}
