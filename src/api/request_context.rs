//! Admits a checked request and submits it to the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::Request;
use axum::http::StatusCode;

use super::access::ApiKeyIndex;
use super::access_log::AccessLog;
use super::{ApiError, Server};
use crate::budget::Account;
use crate::engine::{self, OutputReceiver};

/// What any request holds in its task and its record.
const REQUEST_BYTES: usize = 8 << 10;
/// What the channel of a request, or of a batch's item, holds while it is empty.
const CHANNEL_BYTES: usize = 4 << 10;

/// How often a request is restarted because the weights changed while its prompts were scored.
const MAX_RESTARTS: usize = 4;

/// One client's request, for as long as it is answered.
#[derive(Clone)]
pub struct RequestContext {
    pub server: Arc<Server>,
    pub account: Arc<Account>,
    api_key: Option<ApiKeyIndex>,
    pub log: Arc<AccessLog>,
}

impl RequestContext {
    pub fn open(server: &Arc<Server>, request: &Request) -> Result<Self, ApiError> {
        let log = request.extensions().get().cloned().expect("every route has a record");
        let account = server.budget.open_account();
        account.charge(REQUEST_BYTES)?;
        Ok(Self { server: Arc::clone(server), api_key: request.extensions().get().copied(), account, log })
    }

    pub fn check_admission(&self) -> Result<(), ApiError> {
        let limit = self.server.limits().queue_length;
        if self.server.is_draining.load(Ordering::Relaxed) {
            Err(ApiError::draining())
        } else if self.server.engine.tracker.queued_prompts() >= limit.most {
            Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("the queue is at {limit}; try again later")))
        } else {
            Ok(())
        }
    }

    /// Queues all or none. They may take the queue past its limit, so that no request is too large for an idle server.
    pub fn start_all(&self, mut requests: Vec<engine::Request>) -> Result<Vec<OutputReceiver>, ApiError> {
        self.check_admission()?;
        self.account.charge(requests.iter().map(|request| CHANNEL_BYTES + request.engine_bytes()).sum())?;
        self.account.mark_running();
        for request in &mut requests {
            self.log.id.get_or_init(|| Arc::clone(&request.id));
            self.separate_cache(request);
        }
        Ok(self.server.engine.generate(requests, &self.log.progress))
    }

    pub fn start(&self, request: engine::Request) -> Result<OutputReceiver, ApiError> {
        Ok(self.start_all(vec![request])?.remove(0))
    }

    /// Runs a request again from its start, in the memory that it has been charged for.
    pub fn restart(&self, mut request: engine::Request, earlier_restarts: usize) -> Result<OutputReceiver, ApiError> {
        if earlier_restarts == MAX_RESTARTS {
            let reason = "the weights were updated again and again before all prompts were scored";
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        self.separate_cache(&mut request);
        self.log.progress.stats().reset_for_restart();
        Ok(self.server.engine.generate(vec![request], &self.log.progress).remove(0))
    }

    /// `cached_tokens` would tell a caller what others have sent, so each API key has a prefix cache of its own.
    fn separate_cache(&self, request: &mut engine::Request) {
        if let Some(ApiKeyIndex(key)) = self.api_key {
            request.cache_salt = Some(format!("{key}:{}", request.cache_salt.as_deref().unwrap_or_default()).into());
        }
    }
}
