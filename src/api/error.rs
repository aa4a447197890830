//! Errors in OpenAI's format. The SDKs retry a 5xx, so a client's mistake never gets one.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use crate::budget::BudgetError;
use crate::engine::{EngineError, Overflow, ValidationError};
use crate::fields::FieldError;
use crate::sampling::SamplingError;
use crate::sampling::grammar::Lane;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    /// The message without the field's name.
    message: String,
    param: Option<String>,
    pub code: Option<&'static str>,
    /// If this is set, the request has not failed: it is validated again once it has a place in this queue of the
    /// grammar compiler.
    pub awaited_lane: Option<Lane>,
    /// If the request does not fit in the context: the number of tokens in its prompt, and in the context.
    pub overflow: Option<(usize, usize)>,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorDetail {
    pub message: String,
    r#type: &'static str,
    /// The field that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, awaited_lane: None, overflow: None }
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn engine_stopped() -> Self {
        Self::internal("the engine has stopped")
    }

    pub fn draining() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
    }

    pub fn aborted_before_score() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the request was aborted before it was scored")
    }

    pub fn awaiting(lane: Lane) -> Self {
        Self {
            awaited_lane: Some(lane),
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, "other grammars are being compiled")
        }
    }

    /// `flag` names the option that sets the key.
    pub fn unauthorized(flag: &str) -> Self {
        let message = format!(
            "this route needs the header `Authorization: Bearer KEY` or `x-api-key: KEY`, with the key of {flag}"
        );
        Self { code: Some("invalid_api_key"), ..Self::new(StatusCode::UNAUTHORIZED, message) }
    }

    pub fn model_not_found(requested: &str, served: &[Arc<str>]) -> Self {
        let requested = &requested[..requested.floor_char_boundary(256)];
        let served = Vec::from_iter(served.iter().take(8).map(|name| format!("{name:?}"))).join(" and ");
        let reason = format!("this server has {served}, not {requested:?}; see --served-model-name");
        let invalid = FieldError::new("model", reason);
        Self { status: StatusCode::NOT_FOUND, code: Some("model_not_found"), ..invalid.into() }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Renames the error's field to the name that the client used.
    pub fn renamed(self, rename: impl FnOnce(String) -> String) -> Self {
        Self { param: self.param.map(rename), ..self }
    }

    pub fn body(&self) -> ErrorBody {
        let message = self.param.as_ref().map_or(self.message.clone(), |param| format!("`{param}`: {}", self.message));
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        ErrorBody { error: ErrorDetail { message, r#type: kind, param: self.param.clone(), code: self.code } }
    }
}

impl From<FieldError> for ApiError {
    fn from(invalid: FieldError) -> Self {
        Self { param: Some(invalid.field), ..Self::new(StatusCode::BAD_REQUEST, invalid.reason) }
    }
}

impl From<Overflow> for ApiError {
    /// LiteLLM and other clients recognise an overflow by OpenAI's first sentence.
    fn from(Overflow { field, context, prompt_tokens, cause }: Overflow) -> Self {
        let reason = format!("This model's maximum context length is {context} tokens. However, {cause}");
        let overflow = Some((prompt_tokens, context));
        Self { code: Some("context_length_exceeded"), overflow, ..FieldError::new(field, reason).into() }
    }
}

impl From<ValidationError> for ApiError {
    fn from(error: ValidationError) -> Self {
        match error {
            ValidationError::Field(error) => error.into(),
            ValidationError::ContextLength(error) => error.into(),
        }
    }
}

impl From<BudgetError> for ApiError {
    fn from(refusal: BudgetError) -> Self {
        match refusal {
            BudgetError::TooLarge(_) | BudgetError::ClientLeft => Self::new(StatusCode::BAD_REQUEST, refusal),
            BudgetError::Full(_) => Self::new(StatusCode::TOO_MANY_REQUESTS, refusal),
        }
    }
}

impl From<EngineError> for ApiError {
    fn from(failure: EngineError) -> Self {
        match failure {
            EngineError::Sampling(
                SamplingError::NothingLeft { .. }
                | SamplingError::PrefixExcluded { .. }
                | SamplingError::Grammar(_)
                | SamplingError::MasksTooLarge(_),
            )
            | EngineError::SlowClient(_) => Self::new(StatusCode::BAD_REQUEST, failure),
            EngineError::Sampling(SamplingError::MasksFillServer(_)) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, failure)
            }
            EngineError::Sampling(SamplingError::Budget(refusal)) => refusal.into(),
            EngineError::Sampling(SamplingError::NotFinite) | EngineError::Internal(_) => Self::internal(failure),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let headers = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::REQUEST_TIMEOUT => Some([(header::CONNECTION, "close")]),
            _ => None,
        };
        let (status, body) = (self.status, Json(self.body()));
        // The extension lets a protocol with another format of errors write this one again.
        (status, headers, Extension(Arc::new(self)), body).into_response()
    }
}
