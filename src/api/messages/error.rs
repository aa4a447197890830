//! Errors in Anthropic's format.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::ApiError;
use crate::api::access_log::{ANTHROPIC_REQUEST_ID, OWN_REQUEST_ID};

/// On this code, the SDKs' tool runners send their request again, with the whole conversation.
pub const THREAD_UNSUPPORTED: &str = "thread_unsupported_request";

#[derive(Serialize, JsonSchema)]
pub struct MessagesError {
    /// `error`.
    r#type: &'static str,
    error: MessagesErrorDetail,
    request_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct MessagesErrorDetail {
    r#type: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<MessagesErrorCode>,
}

#[derive(Serialize, JsonSchema)]
struct MessagesErrorCode {
    error_code: &'static str,
}

impl MessagesError {
    pub fn new(error: &ApiError, request_id: Option<&str>) -> Self {
        let kind = match error.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            408 => "timeout_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let message = match error.overflow {
            // Agents compact their history when they read these words. A prompt that fills the context is too long as
            // well, because it leaves no room for the answer.
            Some((prompt, context)) => {
                format!("prompt is too long: {prompt} tokens > {} maximum", context.min(prompt.saturating_sub(1)))
            }
            None => error.body().error.message,
        };
        let code = error.code.filter(|&code| code == THREAD_UNSUPPORTED);
        let details = code.map(|error_code| MessagesErrorCode { error_code });
        let error = MessagesErrorDetail { r#type: kind, message, details };
        Self { r#type: "error", error, request_id: request_id.map(String::from) }
    }
}

/// Whether `path` belongs to this protocol, even if no route has it.
pub fn serves(path: &str) -> bool {
    path.strip_prefix("/v1/messages").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The outermost middleware, so that it sees the errors of all the others too.
pub async fn rewrite_errors(request: Request, next: Next) -> Response {
    if !serves(request.uri().path()) {
        return next.run(request).await;
    }
    let mut response = next.run(request).await;
    let id = response.headers().get(OWN_REQUEST_ID).cloned();
    response.headers_mut().extend(id.clone().map(|id| (ANTHROPIC_REQUEST_ID, id)));
    if let Some(error) = response.extensions_mut().remove::<Arc<ApiError>>() {
        let body = MessagesError::new(&error, id.as_ref().and_then(|id| id.to_str().ok()));
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = Json(body).into_response().into_body();
    }
    response
}
