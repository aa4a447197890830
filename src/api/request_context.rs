//! The state of one HTTP request: its memory account, its API key and its log line.

use std::sync::Arc;
use std::sync::atomic::Ordering;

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
}

impl RequestContext {
    pub fn open(server: &Arc<Server>, request: &Request) -> Result<Self, ApiError> {
        let log = request.extensions().get().cloned().expect("every route has an access log");
        let account = server.budget.open_account();
        account.charge(REQUEST_BYTES)?;
        Ok(Self { server: Arc::clone(server), api_key: request.extensions().get().copied(), account, log })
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
