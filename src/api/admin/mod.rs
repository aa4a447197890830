//! The control routes that RL trainers use. This file has those under SGLang's names.

mod lora;
mod transfers;
mod vllm;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ApiError;
use super::access::AuthLevel;
use super::body::{Body, Check, CheckContext};
use super::request_builder::SHORT_NAME;
use super::route::Route;
use crate::engine::{ControlCommand, MemoryKinds};
use crate::fields::{FieldError, Fields, wire};

wire! {
    struct AbortRequest {
        /// The request's `rid`, or the `id` of its response.
        optional rid: String;
        optional abort_all: bool = false;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum PauseMode {
    Abort,
    /// Sequences release their KV cache, and continue after the pause.
    Retract,
    /// Sequences keep their KV cache.
    InPlace,
}

impl PauseMode {
    fn command(self) -> ControlCommand {
        match self {
            Self::Abort => ControlCommand::PauseAndAbort,
            Self::Retract => ControlCommand::PauseAndRetract,
            Self::InPlace => ControlCommand::Pause,
        }
    }
}

wire! {
    struct PauseRequest {
        optional mode: PauseMode = PauseMode::Abort;
    }
}

wire! {
    struct UpdateRequest {
        /// A checkpoint's folder or GGUF file, below `--weights-root`.
        required model_path: PathBuf;
        optional weight_version: Arc<str>, SHORT_NAME;
    }
}

wire! {
    struct MemoryRequest {
        /// An empty or missing list means all.
        optional tags: Vec<Tag> = Vec::new();
    }
}

#[derive(Serialize, JsonSchema)]
struct Done {
    success: bool,
    message: &'static str,
    weight_version: Arc<str>,
}

pub fn routes() -> impl Iterator<Item = Route> {
    let handler = |check: Check<ControlCommand>| move |body| handle_control(body, check);
    let pause = handler(|_, fields| Ok(PauseRequest::take(fields)?.mode.command()));
    let flush = handler(|_, _| Ok(ControlCommand::ResetPrefixCache));
    let release = handler(|_, fields| Ok(ControlCommand::ReleaseMemory(take_tags(fields)?)));
    let resume = handler(|_, fields| Ok(ControlCommand::ResumeMemory(take_tags(fields)?)));
    let routes = [
        Route::post("/abort_request", handler(abort), "End one request or all").with_request::<AbortRequest>(),
        Route::post("/pause_generation", pause, "Pause generation. By default this aborts all open requests")
            .with_request::<PauseRequest>(),
        Route::post("/continue_generation", handler(|_, _| Ok(ControlCommand::Continue)), "End a pause"),
        Route::get("/flush_cache", flush, "Empty the prefix cache"),
        Route::post("/flush_cache", flush, "Empty the prefix cache"),
        Route::post("/update_weights_from_disk", handler(update_weights), "Serve other weights")
            .with_request::<UpdateRequest>(),
        Route::post("/release_memory_occupation", release, "Free the weights or the cache")
            .with_request::<MemoryRequest>(),
        Route::post("/resume_memory_occupation", resume, "Take that memory back").with_request::<MemoryRequest>(),
    ];
    let routes = routes.map(Route::with_response::<Done>).into_iter().chain(vllm::routes()).chain(lora::routes());
    routes.chain(transfers::routes()).map(|route| route.with_auth(AuthLevel::Admin))
}

/// Trainers read `success` and `message`, so an error has those fields beside the usual `error`.
async fn handle_control(body: Body, check: Check<ControlCommand>) -> Response {
    let server = Arc::clone(&body.context.server);
    let outcome = async {
        let (_, command) = body.or_empty().read(None, check).await?;
        server.engine.control(command).await.map_err(|_| ApiError::engine_stopped())?.map_err(refusal)
    };
    match outcome.await {
        Ok(()) => Json(Done { success: true, message: "done", weight_version: server.engine.status().weight_version })
            .into_response(),
        Err(error) => {
            let detail = error.body().error;
            (error.status, Json(json!({ "error": detail, "success": false, "message": detail.message })))
                .into_response()
        }
    }
}

fn refusal(error: anyhow::Error) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("{error:#}"))
}

fn abort(_: &mut CheckContext, fields: &mut Fields) -> Result<ControlCommand, ApiError> {
    let AbortRequest { rid, abort_all } = AbortRequest::take(fields)?;
    match (abort_all, rid.filter(|rid| !rid.is_empty())) {
        (true, _) => Ok(ControlCommand::Abort(None)),
        (false, None) => Err(FieldError::new("rid", "this field or `abort_all` is required").into()),
        (false, rid) => Ok(ControlCommand::Abort(rid)),
    }
}

fn update_weights(context: &mut CheckContext, fields: &mut Fields) -> Result<ControlCommand, ApiError> {
    let UpdateRequest { model_path: path, weight_version: version } = UpdateRequest::take(fields)?;
    fields.refuse("load_format", &[json!("auto"), json!("safetensors")])?;
    fields.refuse("abort_all_requests", &[json!(false)])?;
    let source = context
        .server
        .weight_source
        .as_ref()
        .ok_or_else(|| FieldError::new("model_path", "this server has no --weights-root"))?;
    let weights = source.open(&path).map_err(|error| FieldError::new("model_path", format!("{error:#}")))?;
    // The default name is random, so that two sets of weights never share a version by accident.
    let version = version.unwrap_or_else(|| format!("update-{:08x}", rand::random::<u32>()).into());
    Ok(ControlCommand::UpdateWeights { weights: weights.into(), path: path.to_string_lossy().into(), version })
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Tag {
    Weights,
    KvCache,
    /// Trainers send this tag along with the cache's. It has no effect, since our CUDA graphs hold little memory.
    CudaGraph,
}

fn take_tags(fields: &mut Fields) -> Result<MemoryKinds, FieldError> {
    let tags = MemoryRequest::take(fields)?.tags;
    let has = |tag| tags.is_empty() || tags.contains(&tag);
    Ok(MemoryKinds { weights: has(Tag::Weights), cache: has(Tag::KvCache) })
}
