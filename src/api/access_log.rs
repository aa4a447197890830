//! The access log: one line for each request, with sizes and times, and nothing that the client wrote.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

use super::unknown_fields;
use crate::engine::RequestProgress;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Anthropic's clients look for the same id under this name.
pub const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// The line is written when this is dropped, which for a stream is at its end.
pub struct AccessLog {
    started: Instant,
    route: Option<MatchedPath>,
    /// The response's id, once the request has reached the engine.
    pub id: OnceLock<Arc<str>>,
    pub body_bytes: OnceLock<usize>,
    /// The value of the header that lists the unknown fields.
    pub ignored: OnceLock<Option<HeaderValue>>,
    pub progress: Arc<RequestProgress>,
    status: OnceLock<u16>,
}

impl AccessLog {
    fn id(&self) -> &str {
        self.id.get_or_init(|| format!("req-{:032x}", rand::random::<u128>()).into())
    }
}

pub async fn log_request(mut request: Request, next: Next) -> Response {
    let log = Arc::new(AccessLog {
        started: Instant::now(),
        route: request.extensions().get().cloned(),
        id: OnceLock::new(),
        body_bytes: OnceLock::new(),
        ignored: OnceLock::new(),
        progress: Arc::default(),
        status: OnceLock::new(),
    });
    request.extensions_mut().insert(Arc::clone(&log));
    let mut response = next.run(request).await;
    log.status.get_or_init(|| response.status().as_u16());
    response.headers_mut().extend(HeaderValue::from_str(log.id()).map(|id| (REQUEST_ID, id)));
    response.headers_mut().extend(log.ignored.get().cloned().flatten().map(|names| (unknown_fields::HEADER, names)));
    response
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        let (id, route, status) = (self.id(), self.route.as_ref().map(MatchedPath::as_str), self.status.get());
        let milliseconds = |time: Duration| time.as_millis() as u64;
        let (body_bytes, total_ms) = (self.body_bytes.get(), milliseconds(self.started.elapsed()));
        // The statistics are copied, so that the engine does not wait for their lock while the line is written.
        let stats = *self.progress.stats.lock();
        if status == Some(&200) && matches!(route, Some("/health" | "/health_generate" | "/metrics")) {
            return tracing::trace!(id, route, status, total_ms, "request");
        }
        if stats.choices == 0 && !stats.has_failed {
            return tracing::info!(id, route, status, body_bytes, total_ms, "request");
        }
        let outcome = match stats.has_failed || stats.aborted_by_shutdown {
            true => "failed",
            false if stats.finished == stats.choices => "finished",
            false => "cancelled",
        };
        tracing::info!(
            id,
            route,
            status,
            outcome,
            body_bytes,
            choices = stats.choices,
            prompt_tokens = stats.prompt_tokens,
            cached_tokens = stats.cached_tokens,
            completion_tokens = stats.completion_tokens,
            queue_ms = stats.queue_time.map(milliseconds),
            first_token_ms = stats.time_to_first_token.map(milliseconds),
            total_ms,
            "request"
        );
    }
}
