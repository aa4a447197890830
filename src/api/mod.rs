//! The HTTP routes. This is the only module that knows HTTP.

mod access;
mod admin;
mod body;
mod chat;
mod completions;
mod error;
mod generate;
mod generation;
mod info;
mod output;
mod reply;
mod rerank;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
pub use body::UnknownFields;
use error::ApiError;
pub use generation::Defaults;

use crate::backend::Capacity;
use crate::chat::{Chat, Reranker};
use crate::engine::{Engine, Recorder};
use crate::model::WeightSource;
use crate::sampling::{Environment, grammar};
use crate::text::TokenizerConfig;

const MAX_BODY_BYTES: usize = 8 << 20;

/// What the routes share.
pub struct Server {
    pub engine: Engine,
    pub recorder: Arc<Recorder>,
    pub environment: Arc<Environment>,
    pub tokenizer_config: TokenizerConfig,
    pub chat: Chat,
    pub grammars: grammar::Compiler,
    pub defaults: Defaults,
    pub model_name: String,
    /// The folder or Hub id that the model came from.
    pub model_root: String,
    pub capacity: Capacity,
    pub reranker: Option<Reranker>,
    /// `Some` if the routes that change state exist, with their key if they need one.
    pub admin: Option<Option<String>>,
    pub weight_source: Option<WeightSource>,
    /// Chunks of `/generate` hold only what is new.
    pub streams_increments: bool,
    /// Drafts are accepted by force.
    pub accepts_by_coin: bool,
    pub fingerprint: String,
    pub started: u64,
    pub unknown_fields: UnknownFields,
}

pub fn router(server: Server) -> Router {
    Router::new()
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/generate", post(generate::generate))
        .route("/rerank", post(rerank::rerank))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/health_generate", get(info::health_generate))
        .route("/model_info", get(info::model_info))
        .route("/get_model_info", get(info::model_info))
        .route("/server_info", get(info::server_info))
        .route("/get_server_info", get(info::server_info))
        .route("/get_weight_version", get(info::weight_version))
        .merge(server.admin.clone().map(admin::routes).unwrap_or_default())
        .route("/v1/models", get(info::models))
        .route("/v1/models/{*model}", get(info::model))
        .route("/health", get(info::health))
        .route("/version", get(info::version))
        .route("/tokenize", post(info::tokenize))
        .route("/detokenize", post(info::detokenize))
        .route("/tokenizer_info", get(info::tokenizer_info))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(server))
}

/// Seconds since 1970.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
