//! The state of one HTTP request: its memory account, its API key and its log line.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use axum::extract::Request;
use axum::http::StatusCode;

use super::access::ApiKeyIndex;
use super::access_log::AccessLog;
use super::{ApiError, Server};
use crate::budget::Account;

/// The memory of any request's task and log entry.
const REQUEST_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct RequestContext {
    pub server: Arc<Server>,
    pub account: Arc<Account>,
    pub api_key: Option<ApiKeyIndex>,
    pub log: Arc<AccessLog>,
    requested_model: Arc<OnceLock<Arc<str>>>,
}

impl RequestContext {
    pub fn open(server: &Arc<Server>, request: &Request) -> Result<Self, ApiError> {
        let log = request.extensions().get().cloned().expect("every route has an access log");
        let account = server.budget.open_account();
        account.charge(REQUEST_BYTES)?;
        let api_key = request.extensions().get().copied();
        Ok(Self { server: Arc::clone(server), api_key, account, log, requested_model: Arc::default() })
    }

    /// Records the body's `model`, which must be one of the served names.
    pub fn set_model(&self, requested: &str) -> Result<(), ApiError> {
        let name = self.server.find_model(requested)?;
        self.requested_model.get_or_init(|| Arc::clone(name));
        Ok(())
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
