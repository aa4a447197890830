//! The table of routes, from which both the router and the OpenAPI description are built.

use std::sync::Arc;

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state, map_request};
use axum::{Json, Router};

use super::access::{self, Access, AuthLevel};
use super::openai_format::OpenAiResponse;
use super::route::Route;
use super::{
    ApiError, Server, access_log, admin, chat, completions, connections, info, invocations, kv_transfer, llama,
    load_report, messages, openapi, playground, pooling, rerank, responses, score, server_info, sglang, tokenize,
};
use crate::connector::{Claim, TRANSFER_PATH};

fn table(server: &Server) -> Vec<Route> {
    let describe = async |State(server): State<Arc<Server>>| Json(openapi::description(&table(&server)));
    let mut routes = vec![
        Route::post("/v1/completions", completions::complete, "Continue prompts")
            .with_request::<completions::CompletionRequest>()
            .with_response::<OpenAiResponse<completions::Content>>()
            .streams(),
        Route::post("/v1/chat/completions", chat::complete, "Answer a conversation")
            .with_request::<chat::ChatRequest>()
            .with_response::<OpenAiResponse<chat::Content>>()
            .streams(),
        Route::post("/v1/chat/completions/batch", chat::complete_batch, "Answer several conversations, as vLLM does")
            .with_request::<chat::ChatBatchRequest>()
            .with_response::<OpenAiResponse<chat::Content>>(),
        Route::post("/v1/messages", messages::create, "Answer a conversation, in Anthropic's format")
            .with_request::<messages::MessagesRequest>()
            .with_response::<messages::MessagesResponse>()
            .streams(),
        Route::post("/v1/messages/count_tokens", messages::count_tokens, "Count the tokens of such a conversation")
            .with_request::<messages::MessagesPrompt>()
            .with_response::<messages::TokenCount>(),
        Route::post("/generate", sglang::generate, "Roll out prompts, in SGLang's format")
            .with_request::<sglang::GenerateRequest>()
            .with_response::<sglang::GenerateResponse>()
            .streams(),
        Route::post("/tokenize", tokenize::tokenize, "Turn a prompt or a conversation into tokens")
            .with_request::<tokenize::TokenizeRequest>()
            .with_response::<tokenize::Tokenized>(),
        Route::post(
            "/v1/internal/encode",
            tokenize::encode_text,
            "Turn `text` into tokens, for text-generation-webui's clients",
        )
        .with_request::<tokenize::TextToEncode>()
        .with_response::<tokenize::Tokenized>(),
        Route::get(
            "/v1/internal/model/info",
            info::model_name,
            "The model's name, for text-generation-webui's clients",
        )
        .with_response::<info::ModelName>(),
        Route::post("/detokenize", tokenize::detokenize, "Turn tokens into text")
            .with_request::<tokenize::DetokenizeRequest>()
            .with_response::<tokenize::Detokenized>(),
        Route::get("/tokenizer_info", tokenize::info, "The special tokens and the chat template")
            .with_response::<tokenize::TokenizerInfo>(),
        Route::get("/v1/models", info::models, "List the served model's names, and the adapters")
            .with_response::<info::ModelList>(),
        Route::get("/v1/models/{*model}", info::model, "The served model").with_response::<info::ModelCard>(),
        Route::get("/health", info::health, "Whether the server takes requests")
            .with_response::<info::Health>()
            .with_auth(AuthLevel::None),
        Route::get("/health_generate", info::health_generate, "Generate one token, unless generation is paused")
            .with_response::<info::Health>(),
        Route::get("/metrics", info::metrics, "Prometheus metrics").with_auth(AuthLevel::None),
        Route::get("/version", info::version, "The server's version").with_response::<info::Version>(),
        Route::get("/get_weight_version", info::weight_version, "The name of the weights")
            .with_response::<info::WeightVersion>(),
        Route::get("/openapi.json", describe, "This description").with_response::<serde_json::Value>(),
    ];
    // These are the paths of llama-server and of vLLM's containers.
    routes.extend(
        ["/v1/health", "/ping"]
            .map(|path| Route::get(path, info::health, "The same as /health").with_response::<info::Health>()),
    );
    routes.extend(responses::routes());
    routes.extend(pooling::routes());
    routes.extend(score::routes());
    routes.push(invocations::route());
    routes.extend(llama::routes());
    routes.extend(server_info::routes());
    routes.extend(["/v1/rerank", "/v2/rerank", "/rerank"].map(|path| {
        Route::post(path, rerank::rerank, "Rank documents by a query")
            .with_request::<rerank::RerankRequest>()
            .with_response::<rerank::Ranking>()
    }));
    routes.extend(
        ["/model_info", "/get_model_info"]
            .map(|path| Route::get(path, info::model_info, "The served weights").with_response::<info::ModelInfo>()),
    );
    if server.access.has_admin {
        routes.extend(admin::routes());
    }
    routes.extend(server.block_sender().map(|_| {
        Route::post(TRANSFER_PATH, kv_transfer::send_blocks, "Send a prompt's pages to a decode server")
            .with_request::<Claim>()
            .with_auth(AuthLevel::Transfer)
    }));
    routes
}

pub fn router(server: &Arc<Server>) -> Router {
    let access = Arc::new(server.access.clone());
    let check_key = |auth| from_fn_with_state((Arc::clone(&access), auth), access::check_key);
    let no_route = async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()));
    let add = |router: Router<_>, Route { path, handler, auth, .. }| {
        let handler = match auth {
            AuthLevel::Key => handler.layer(map_request(connections::refuse_overload)),
            AuthLevel::None | AuthLevel::Admin | AuthLevel::Transfer => handler,
        };
        router.route(path, handler.layer(check_key(auth)))
    };
    table(server)
        .into_iter()
        .fold(playground::router(), add)
        .fallback(no_route.layer(check_key(AuthLevel::Key)))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(from_fn_with_state(Arc::clone(server), load_report::add_header))
        .layer(server.access.cors())
        .layer(from_fn_with_state(Arc::clone(&access), access::check_origin))
        .layer(from_fn(access_log::log_request))
        .layer(from_fn(messages::rewrite_errors))
        .with_state(Arc::clone(server))
}

/// What a server is doing before it is ready.
#[derive(Clone, Copy)]
pub enum StartupStage {
    Downloading,
    Loading,
}

/// The router that answers every request with 503 until the model is ready. It logs nothing, so that a failed start-up
/// prints only its error.
pub fn starting(access: &Access, stage: StartupStage) -> Router {
    let message = match stage {
        StartupStage::Downloading => "the server is downloading its model; try again later",
        StartupStage::Loading => "the server is loading its model; try again later",
    };
    Router::new()
        .fallback(async move || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
        .layer(access.cors())
        .layer(from_fn_with_state(Arc::new(access.clone()), access::check_origin))
        .layer(from_fn(messages::rewrite_errors))
}
