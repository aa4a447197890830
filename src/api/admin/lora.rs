//! The control routes that load and unload LoRA adapters, under vLLM's and SGLang's names.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::adapters::Adapters;
use crate::api::body::Body;
use crate::api::error::ErrorDetail;
use crate::api::request_builder::SHORT_NAME;
use crate::api::route::Route;
use crate::api::{ApiError, Server};
use crate::fields::{FieldError, wire};

wire! {
    struct LoadAdapterRequest {
        /// The name by which requests pick the adapter.
        required lora_name: Arc<str>, SHORT_NAME;
        /// A folder that PEFT saved, below `--weights-root`.
        required lora_path: String;
        /// Replace the adapter of that name, if there is one.
        optional load_inplace: bool = false;
    }
}

wire! {
    struct UnloadAdapterRequest {
        required lora_name: Arc<str>, SHORT_NAME;
    }
}

#[derive(Serialize, JsonSchema)]
struct AdapterReport {
    success: bool,
    error_message: Option<String>,
    /// The path of each adapter, by its name.
    loaded_adapters: BTreeMap<Arc<str>, Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorDetail>,
}

pub fn routes() -> [Route; 4] {
    let (load_summary, unload_summary) = ("Serve a LoRA adapter", "Stop serving a LoRA adapter");
    [
        Route::post("/v1/load_lora_adapter", load, load_summary).with_request::<LoadAdapterRequest>(),
        Route::post("/v1/unload_lora_adapter", unload, unload_summary).with_request::<UnloadAdapterRequest>(),
        Route::post("/load_lora_adapter", |body| with_report(body, load), load_summary)
            .with_request::<LoadAdapterRequest>()
            .with_response::<AdapterReport>(),
        Route::post("/unload_lora_adapter", |body| with_report(body, unload), unload_summary)
            .with_request::<UnloadAdapterRequest>()
            .with_response::<AdapterReport>(),
    ]
}

fn adapters(server: &Server) -> Result<&Adapters, FieldError> {
    server.adapters.as_ref().ok_or_else(|| FieldError::new("lora_name", "this server needs --enable-lora"))
}

/// This never answers 404, because TRL would conclude that the route is missing.
async fn load(body: Body) -> Result<String, ApiError> {
    let (context, requested) = body.or_empty().read(None, |_, fields| Ok(LoadAdapterRequest::take(fields)?)).await?;
    let LoadAdapterRequest { lora_name: name, lora_path: path, load_inplace } = requested;
    let work = move || {
        let (adapters, source) = (adapters(&context.server)?, context.server.weight_source.as_ref());
        let root = &source.ok_or_else(|| FieldError::new("lora_path", "this server has no --weights-root"))?.root;
        let stored = adapters.loader.reader.open_below(root, Path::new(&path));
        let loaded = stored.and_then(|stored| adapters.load(&name, &path, &stored, load_inplace));
        loaded.map_err(|error| match error.downcast_ref::<FieldError>() {
            Some(FieldError { field, reason }) if field == "lora_name" => FieldError::new(field, reason),
            _ => FieldError::new("lora_path", format!("{error:#}")),
        })?;
        Ok(format!("Success: LoRA adapter '{name}' added successfully."))
    };
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

async fn unload(body: Body) -> Result<String, ApiError> {
    let (context, requested) = body.or_empty().read(None, |_, fields| Ok(UnloadAdapterRequest::take(fields)?)).await?;
    let name = requested.lora_name;
    if !adapters(&context.server)?.unload(&name) {
        let mut error = ApiError::from(FieldError::new("lora_name", format!("no adapter is loaded as {name:?}")));
        error.status = StatusCode::NOT_FOUND;
        return Err(error);
    }
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}

/// Runs vLLM's form of a route, and answers in SGLang's.
async fn with_report<F: Future<Output = Result<String, ApiError>>>(body: Body, run: fn(Body) -> F) -> Response {
    let server = Arc::clone(&body.context.server);
    let error = run(body).await.err();
    let status = match error.as_ref().map(|error| error.status) {
        Some(StatusCode::NOT_FOUND) => StatusCode::BAD_REQUEST,
        status => status.unwrap_or(StatusCode::OK),
    };
    let (error, loaded) = (error.map(|error| error.body().error), server.adapters.iter().flat_map(Adapters::all));
    let report = AdapterReport {
        success: error.is_none(),
        error_message: error.as_ref().map(|error| error.message.clone()),
        loaded_adapters: loaded.map(|named| (named.name, named.path)).collect(),
        error,
    };
    (status, Json(report)).into_response()
}
