//! The load report (ORCA) that vLLM puts in a response's header if a load balancer asks for it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;

use super::Server;

pub async fn add_header(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let format = request.headers().get("endpoint-load-metrics-format").map(|name| name.as_bytes().to_ascii_uppercase());
    let mut response = next.run(request).await;
    let metrics = &server.engine.tracker.metrics;
    let (usage, waiting) = (metrics.cache_usage.get(), metrics.waiting.get() as f64);
    let report = match format.as_deref() {
        Some(b"TEXT") => {
            format!("TEXT named_metrics.kv_cache_usage_perc={usage:?}, named_metrics.num_requests_waiting={waiting:?}")
        }
        Some(b"JSON") => {
            format!(
                "JSON {}",
                json!({ "named_metrics": { "kv_cache_usage_perc": usage, "num_requests_waiting": waiting } })
            )
        }
        _ => return response,
    };
    if let Ok(report) = HeaderValue::from_str(&report) {
        response.headers_mut().insert("endpoint-load-metrics", report);
    }
    response
}
