//! The routes that run no model: what is served, and its tokenizer.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::body::Body;
use super::{ApiError, Server};
use crate::fields::Invalid;

fn model_card(server: &Server) -> Value {
    json!({
        "id": server.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "sconce",
        "root": server.model_root,
        "max_model_len": server.max_model_len,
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
        Ok(Json(json!({ "count": tokens.len(), "max_model_len": server.max_model_len, "tokens": tokens })))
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
