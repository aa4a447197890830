//! The routes that tell what is served and whether it works, and those of the tokenizer.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::body::Body;
use super::output::due;
use super::{ApiError, Server};
use crate::backend::PAGE_TOKENS;
use crate::engine::{Prompt, Request};
use crate::fields::{Fields, Invalid};
use crate::sampling::Program;

fn model_card(server: &Server) -> Value {
    json!({
        "id": server.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "sconce",
        "root": server.model_root,
        "max_model_len": server.capacity.context,
    })
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": [model_card(&server)] }))
}

pub async fn model(
    State(server): State<Arc<Server>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    match name.map_err(|rejection| Invalid::new("model", rejection.body_text()))?.0 {
        name if name == server.model_name => Ok(Json(model_card(&server))),
        name => Err(ApiError::model_not_found(&name, &server.model_name)),
    }
}

pub async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    match server.engine.is_running() {
        true => Ok(Json(json!({ "status": "ok" }))),
        false => Err(ApiError::internal("the engine has stopped")),
    }
}

/// Generates one token, ahead of the queue. A server that is told to wait is healthy without one.
pub async fn health_generate(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    if server.engine.status().is_halted() && server.engine.is_running() {
        return Ok(Json(json!({ "status": "paused" })));
    }
    let program = Arc::new(Program::take(&mut Fields::default(), &server.environment)?);
    let id = format!("health-{:032x}", rand::random::<u128>()).into();
    let request = Request::plain(id, vec![Prompt { tokens: vec![0], max_tokens: 1 }], program);
    due(server.engine.generate(Request { priority: i64::MIN, ..request }).recv().await)?;
    health(State(server)).await
}

pub async fn weight_version(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({ "weight_version": server.engine.status().weight_version }))
}

pub async fn model_info(State(server): State<Arc<Server>>) -> Json<Value> {
    let status = server.engine.status();
    Json(json!({
        "model_path": status.model_path,
        "tokenizer_path": server.model_root,
        "served_model_name": server.model_name,
        "weight_version": status.weight_version,
        "is_generation": true,
        "has_image_understanding": false,
        "has_audio_understanding": false,
    }))
}

/// Trainers and gateways read the ways in which a model is split, so those are there too.
pub async fn server_info(State(server): State<Arc<Server>>) -> Json<Value> {
    let (status, capacity) = (server.engine.status(), server.capacity);
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "system_fingerprint": server.fingerprint,
        "model_path": status.model_path,
        "served_model_name": server.model_name,
        "weight_version": status.weight_version,
        "is_paused": status.is_paused,
        "released": { "weights": status.released.weights, "kv_cache": status.released.cache },
        "context_length": capacity.context,
        "max_total_num_tokens": capacity.pages * PAGE_TOKENS,
        "max_running_requests": capacity.sequences,
        "chunked_prefill_size": capacity.tokens,
        "page_size": PAGE_TOKENS,
        "incremental_streaming_output": server.streams_increments,
        "tp_size": 1,
        "pp_size": 1,
        "dp_size": 1,
        "disaggregation_mode": "null",
    }))
}

pub async fn version() -> Json<Value> {
    Json(json!({ "version": env!("CARGO_PKG_VERSION") }))
}

pub async fn tokenize(body: Body) -> Result<Json<Value>, ApiError> {
    body.read(|server, fields| {
        let tokens = match fields.take::<String>("prompt")? {
            Some(prompt) => {
                let tokens = server.environment.tokenizer.encode(&prompt, fields.take_or("add_special_tokens", true)?);
                tokens.map_err(|error| Invalid::new("prompt", error))?
            }
            None if fields.names().any(|name| name == "messages") => server.chat.render(fields)?.tokens()?,
            None => return Err(Invalid::new("prompt", "this field or `messages` is required").into()),
        };
        Ok(Json(json!({ "count": tokens.len(), "max_model_len": server.capacity.context, "tokens": tokens })))
    })
    .await
}

pub async fn detokenize(body: Body) -> Result<Json<Value>, ApiError> {
    body.read(|server, fields| {
        let tokens: Vec<u32> = fields.require("tokens")?;
        server.environment.check_ids("tokens", &tokens)?;
        let text = server.environment.tokenizer.decode(&tokens, fields.take_or("skip_special_tokens", false)?);
        Ok(Json(json!({ "prompt": text.map_err(|error| Invalid::new("tokens", error))? })))
    })
    .await
}

pub async fn tokenizer_info(State(server): State<Arc<Server>>) -> Json<Value> {
    let config = &server.tokenizer_config;
    Json(json!({
        "eos_token": config.special_token("eos_token"),
        "bos_token": config.special_token("bos_token"),
        "pad_token": config.special_token("pad_token"),
        "chat_template": config.chat_template("default"),
    }))
}
