//! The routes for health, metrics and information about the model.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Serialize;

use super::adapters::{Adapters, NamedAdapter};
use super::{ApiError, Server};
use crate::engine::{MaxTokens, Request, RequestOptions};
use crate::fields::{FieldError, Fields};
use crate::sampling::SamplingParams;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, JsonSchema)]
pub struct ModelCard {
    id: Arc<str>,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The folder or Hub id that the model or the adapter came from.
    root: String,
    /// For an adapter, the model's name.
    parent: Option<Arc<str>>,
    max_model_len: usize,
    // Anthropic's clients read the remaining fields.
    r#type: &'static str,
    display_name: Arc<str>,
    created_at: String,
    lifecycle: &'static str,
    max_input_tokens: usize,
}

fn model_card(server: &Server, name: &Arc<str>, adapter: Option<&NamedAdapter>) -> ModelCard {
    ModelCard {
        id: Arc::clone(name),
        object: "model",
        created: server.started,
        owned_by: "sconce",
        root: adapter.map_or(&*server.model_root, |adapter| &adapter.path).into(),
        parent: adapter.map(|_| Arc::clone(&server.model_names[0])),
        max_model_len: server.max_model_len(),
        r#type: "model",
        display_name: Arc::clone(name),
        created_at: jiff::Timestamp::from_second(server.started as i64).unwrap_or_default().to_string(),
        lifecycle: "active",
        max_input_tokens: server.max_model_len(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    /// One entry for each of the model's names, and then one for each adapter.
    data: Vec<ModelCard>,
    has_more: bool,
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<ModelList> {
    let adapters =
        server.adapters.iter().flat_map(Adapters::all).map(|named| model_card(&server, &named.name, Some(&named)));
    let data = server.model_names.iter().map(|name| model_card(&server, name, None)).chain(adapters).collect();
    Json(ModelList { object: "list", data, has_more: false })
}

pub async fn model(
    State(server): State<Arc<Server>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    let Path(name) = name.map_err(|rejection| FieldError::new("model", rejection.body_text()))?;
    let (name, adapter) = server.find_model(&name)?;
    Ok(Json(model_card(&server, &name, adapter.as_ref())))
}

#[derive(Serialize, JsonSchema)]
pub struct Health {
    /// `ok`. Only `/health_generate` says `paused`, while generation is paused or memory is released.
    status: &'static str,
}

fn check_health(server: &Server) -> Result<(), ApiError> {
    if !server.engine.is_running() {
        return Err(ApiError::engine_stopped());
    }
    if server.is_draining.load(Ordering::Relaxed) { Err(ApiError::draining()) } else { Ok(()) }
}

pub async fn health(State(server): State<Arc<Server>>) -> Result<Json<Health>, ApiError> {
    check_health(&server).map(|()| Json(Health { status: "ok" }))
}

/// Generates one token, ahead of the queue. A paused server counts as healthy without generating.
pub async fn health_generate(State(server): State<Arc<Server>>) -> Result<Json<Health>, ApiError> {
    check_health(&server)?;
    let params = SamplingParams::take(&mut Fields::default(), &server.sampling_context)?;
    let options = RequestOptions { priority: i64::MIN, ..RequestOptions::new(MaxTokens::Exact(1)) };
    let request = Request::new("health", ("prompt", vec![vec![0]]), params, options, server.max_model_len())?;
    tokio::select! {
        biased;
        () = server.engine.suspended() => return Ok(Json(Health { status: "paused" })),
        output = server.engine.probe(request) => output.ok_or_else(ApiError::engine_stopped)??,
    };
    health(State(server)).await
}

pub async fn metrics(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    server.engine.tracker.metrics.request_memory.set(server.budget.held() as i64);
    let text = server.engine.tracker.metrics.to_text().map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

#[derive(Serialize, JsonSchema)]
pub struct WeightVersion {
    weight_version: Arc<str>,
}

pub async fn weight_version(State(server): State<Arc<Server>>) -> Json<WeightVersion> {
    Json(WeightVersion { weight_version: server.engine.status().weight_version })
}

#[derive(Serialize, JsonSchema)]
pub struct ModelInfo {
    model_path: Arc<str>,
    tokenizer_path: String,
    served_model_name: Arc<str>,
    weight_version: Arc<str>,
    is_generation: bool,
    has_image_understanding: bool,
    has_audio_understanding: bool,
}

pub async fn model_info(State(server): State<Arc<Server>>) -> Json<ModelInfo> {
    let status = server.engine.status();
    Json(ModelInfo {
        model_path: status.model_path,
        tokenizer_path: server.model_root.clone(),
        served_model_name: Arc::clone(&server.model_names[0]),
        weight_version: status.weight_version,
        is_generation: server.generates,
        has_image_understanding: false,
        has_audio_understanding: false,
    })
}

#[derive(Serialize, JsonSchema)]
pub struct ModelName {
    model_name: Arc<str>,
}

pub async fn model_name(State(server): State<Arc<Server>>) -> Json<ModelName> {
    Json(ModelName { model_name: Arc::clone(&server.model_names[0]) })
}

#[derive(Serialize, JsonSchema)]
pub struct Version {
    version: &'static str,
}

pub async fn version() -> Json<Version> {
    Json(Version { version: VERSION })
}
