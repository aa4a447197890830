//! The routes by which a trainer changes the server's state, under SGLang's names.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::json;

use super::access::check_key;
use super::body::Body;
use super::{ApiError, Server};
use crate::engine::{Memory, Order, PauseMode};
use crate::fields::{Fields, Invalid};

type Check = fn(&Server, &mut Fields) -> Result<Order, ApiError>;

pub fn routes(key: Option<String>) -> Router<Arc<Server>> {
    let handler = |check: Check| move |body| obey(body, check);
    let flush = handler(|_, _| Ok(Order::Flush));
    Router::new()
        .route("/abort_request", post(handler(abort)))
        .route(
            "/pause_generation",
            post(handler(|_, fields| Ok(Order::Pause(fields.take_or("mode", PauseMode::Abort)?)))),
        )
        .route("/continue_generation", post(handler(|_, _| Ok(Order::Continue))))
        .route("/flush_cache", get(flush).post(flush))
        .route("/update_weights_from_disk", post(handler(update_weights)))
        .route("/release_memory_occupation", post(handler(|_, fields| Ok(Order::Release(take_tags(fields)?)))))
        .route("/resume_memory_occupation", post(handler(|_, fields| Ok(Order::Resume(take_tags(fields)?)))))
        .route_layer(middleware::from_fn(move |request: Request, next: Next| {
            let checked = check_key(request.headers(), key.as_deref(), "--admin-api-key");
            async move { Ok::<_, ApiError>(checked.map(|()| next.run(request))?.await) }
        }))
}

/// Trainers read `success` and `message`, so an error has those beside its usual shape.
async fn obey(body: Body, check: Check) -> Response {
    let server = Arc::clone(&body.server);
    let outcome = async {
        let order = body.or_empty().read(check).await?;
        server.engine.order(order).await.map_err(ApiError::internal)?.map_err(refusal)
    };
    match outcome.await {
        Ok(()) => {
            let weight_version = server.engine.status().weight_version;
            Json(json!({ "success": true, "message": "done", "weight_version": weight_version })).into_response()
        }
        Err(error) => {
            let mut body = error.body();
            (body["success"], body["message"]) = (false.into(), body["error"]["message"].clone());
            (error.status, Json(body)).into_response()
        }
    }
}

fn refusal(error: anyhow::Error) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("{error:#}"))
}

fn abort(_: &Server, fields: &mut Fields) -> Result<Order, ApiError> {
    match (fields.take_or("abort_all", false)?, fields.take::<String>("rid")?.filter(|rid| !rid.is_empty())) {
        (true, _) => Ok(Order::Abort(None)),
        (false, None) => Err(Invalid::new("rid", "this field or `abort_all` is required").into()),
        (false, rid) => Ok(Order::Abort(rid)),
    }
}

fn update_weights(server: &Server, fields: &mut Fields) -> Result<Order, ApiError> {
    let path: PathBuf = fields.require("model_path")?;
    fields.refuse("load_format", &[json!("auto"), json!("safetensors")])?;
    fields.refuse("abort_all_requests", &[json!(false)])?;
    let version =
        fields.take_if("weight_version", "1 to 256 bytes", |name: &Arc<str>| (1..=256).contains(&name.len()))?;
    let source =
        server.weight_source.as_ref().ok_or_else(|| Invalid::new("model_path", "this server has no --weights-root"))?;
    let parts = source.open(&path).map_err(|error| Invalid::new("model_path", format!("{error:#}")))?;
    // Two sets of weights must never share a name by default.
    let version = version.unwrap_or_else(|| format!("update-{:08x}", rand::random::<u32>()).into());
    Ok(Order::UpdateWeights { parts: parts.into(), path: path.to_string_lossy().into(), version })
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Tag {
    Weights,
    KvCache,
    /// Trainers send it with the cache. Ours hold no memory to speak of.
    CudaGraph,
}

fn take_tags(fields: &mut Fields) -> Result<Memory, Invalid> {
    let tags: Vec<Tag> = fields.take_or("tags", Vec::new())?;
    let has = |tag| tags.is_empty() || tags.contains(&tag);
    Ok(Memory { weights: has(Tag::Weights), cache: has(Tag::KvCache) })
}
