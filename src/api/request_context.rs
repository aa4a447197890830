//! The state of one HTTP request: its memory account, its API key and its log line.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use axum::extract::Request;
use axum::http::{StatusCode, header};

use super::access::ApiKeyIndex;
use super::access_log::AccessLog;
use super::adapters::NamedAdapter;
use super::{ApiError, Server};
use crate::budget::Account;

/// The memory of any request's task and log entry.
const REQUEST_BYTES: usize = 8 << 10;

/// A request extension: the seed to use in place of a random one, if neither the request nor the server names any.
#[derive(Clone, Copy)]
pub struct FallbackSeed(pub u64);

#[derive(Clone)]
pub struct RequestContext {
    pub server: Arc<Server>,
    pub account: Arc<Account>,
    pub api_key: Option<ApiKeyIndex>,
    pub is_openai_sdk: bool,
    pub fallback_seed: Option<FallbackSeed>,
    /// A value of `model` that counts as absent on this route, unless something is served under it.
    pub placeholder_model: Option<&'static str>,
    pub log: Arc<AccessLog>,
    requested_model: Arc<OnceLock<Arc<str>>>,
}

impl RequestContext {
    pub fn open(server: &Arc<Server>, request: &Request) -> Result<Self, ApiError> {
        let log: Arc<AccessLog> = request.extensions().get().cloned().expect("every route has an access log");
        if let Some(prediction) = request.extensions().get() {
            log.progress.prediction.get_or_init(|| Arc::clone(prediction));
        }
        let account = server.budget.open_account();
        account.charge(REQUEST_BYTES)?;
        let api_key = request.extensions().get().copied();
        let agent = request.headers().get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
        let is_openai_sdk = agent.is_some_and(|agent| agent.contains("OpenAI/"));
        let (server, requested_model) = (Arc::clone(server), Arc::default());
        let fallback_seed = request.extensions().get().copied();
        Ok(Self {
            server,
            api_key,
            is_openai_sdk,
            fallback_seed,
            placeholder_model: None,
            account,
            log,
            requested_model,
        })
    }

    /// Records the body's `model`, which must be one of the served names, and returns the adapter that it names.
    pub fn set_model(&self, requested: &str) -> Result<Option<NamedAdapter>, ApiError> {
        let (name, adapter) = match self.server.find_model(requested) {
            Err(_) if self.placeholder_model == Some(requested) => return Ok(None),
            found => found?,
        };
        self.requested_model.get_or_init(|| name);
        Ok(adapter)
    }

    /// The model's name in the response: the one that was asked for, or else the first.
    pub fn model_name(&self) -> Arc<str> {
        Arc::clone(self.requested_model.get().unwrap_or(&self.server.model_names[0]))
    }

    pub fn check_admission(&self) -> Result<(), ApiError> {
        let limit = self.server.limits().queue_length;
        if self.server.is_draining.load(Ordering::Relaxed) {
            Err(ApiError::draining())
        } else if self.server.engine.tracker.queued_prompts() >= limit.max {
            Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("the queue is at {limit}; try again later")))
        } else {
            Ok(())
        }
    }
}
