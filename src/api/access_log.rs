//! The access log: one line for each request, with sizes and times. Of what the client wrote, it has only the
//! request's id, and a path that matches no route.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

use super::unknown_fields;
use crate::engine::RequestProgress;

/// It has the client's id if the request has one, and else ours.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const OWN_REQUEST_ID: HeaderName = HeaderName::from_static("x-sconce-request-id");
/// Anthropic's clients look for our id under this name.
pub const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// A longer id of a client is not used, and a longer path is cut.
const MAX_LOGGED_BYTES: usize = 256;

/// The line is written when this is dropped, which for a stream is at its end.
pub struct AccessLog {
    started: Instant,
    route: Option<MatchedPath>,
    /// It is set if no route has the path.
    path: Option<String>,
    client_id: Option<HeaderValue>,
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
    let (route, path) = (request.extensions().get::<MatchedPath>().cloned(), request.uri().path());
    let client_id = request.headers().get(REQUEST_ID).filter(|id| (1..=MAX_LOGGED_BYTES).contains(&id.len()));
    let log = Arc::new(AccessLog {
        started: Instant::now(),
        path: route.is_none().then(|| path[..path.floor_char_boundary(MAX_LOGGED_BYTES)].into()),
        // A clone would keep the connection's whole buffer alive.
        client_id: client_id.and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok()),
        route,
        id: OnceLock::new(),
        body_bytes: OnceLock::new(),
        ignored: OnceLock::new(),
        progress: Arc::default(),
        status: OnceLock::new(),
    });
    request.extensions_mut().insert(Arc::clone(&log));
    let mut response = next.run(request).await;
    log.status.get_or_init(|| response.status().as_u16());
    if let Ok(id) = HeaderValue::from_str(log.id()) {
        let echoed = log.client_id.clone().unwrap_or_else(|| id.clone());
        response.headers_mut().extend([(REQUEST_ID, echoed), (OWN_REQUEST_ID, id)]);
    }
    response.headers_mut().extend(log.ignored.get().cloned().flatten().map(|names| (unknown_fields::HEADER, names)));
    response
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        let (id, route, status) = (self.id(), self.route.as_ref().map(MatchedPath::as_str), self.status.get());
        let client_id = self.client_id.as_ref().map(|id| String::from_utf8_lossy(id.as_bytes()));
        let (client_id, path) = (client_id.as_deref(), self.path.as_deref());
        let milliseconds = |time: Duration| time.as_millis() as u64;
        let (body_bytes, total_ms) = (self.body_bytes.get(), milliseconds(self.started.elapsed()));
        // The statistics are copied, so that the engine does not wait for their lock while the line is written.
        let stats = *self.progress.stats.lock();
        if status == Some(&200)
            && matches!(route, Some("/health" | "/v1/health" | "/ping" | "/health_generate" | "/metrics"))
        {
            return tracing::trace!(id, route, status, total_ms, "request");
        }
        if stats.choices == 0 && !stats.has_failed {
            return tracing::info!(id, client_id, route, path, status, body_bytes, total_ms, "request");
        }
        let outcome = match stats.has_failed || stats.aborted_by_shutdown {
            true => "failed",
            false if stats.finished == stats.choices => "finished",
            false => "cancelled",
        };
        tracing::info!(
            id,
            client_id,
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
