//! vLLM's routes that pause and flush. They take their options from the query string.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::api::route::Route;
use crate::api::{ApiError, Server};
use crate::engine::ControlCommand;
use crate::fields::FieldError;

/// Python's clients may write a boolean as `True`.
#[derive(Clone, Copy)]
struct Flag(bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.to_lowercase().parse().map(Self).map_err(serde::de::Error::custom)
    }
}

#[derive(Deserialize)]
struct Options {
    mode: Option<String>,
    clear_cache: Option<Flag>,
    wait_for_inflight_requests: Option<Flag>,
    reset_running_requests: Option<Flag>,
}

type OptionsResult = Result<Query<Options>, QueryRejection>;

fn read(options: OptionsResult) -> Result<Options, ApiError> {
    Ok(options.map_err(|rejection| ApiError::new(StatusCode::BAD_REQUEST, rejection.body_text()))?.0)
}

#[derive(Serialize, JsonSchema)]
struct PauseStatus {
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct IsPaused {
    is_paused: bool,
}

#[derive(Serialize, JsonSchema)]
struct CacheReset {
    /// It is false if sequences still hold pages.
    success: bool,
}

pub fn routes() -> [Route; 4] {
    let is_paused =
        async |State(server): State<Arc<Server>>| Json(IsPaused { is_paused: server.engine.status().is_paused });
    [
        Route::post("/pause", pause, "Pause generation, with `?mode=abort|keep&clear_cache=true|false`")
            .with_response::<PauseStatus>(),
        Route::post("/resume", resume, "End a pause").with_response::<PauseStatus>(),
        Route::get("/is_paused", is_paused, "Whether generation is paused").with_response::<IsPaused>(),
        Route::post(
            "/reset_prefix_cache",
            reset,
            "Empty the prefix cache. `?reset_running_requests=true` also preempts running requests",
        )
        .with_response::<CacheReset>(),
    ]
}

/// Returns whether the engine could carry the command out.
async fn run(server: &Server, command: ControlCommand) -> Result<bool, ApiError> {
    Ok(server.engine.control(command).await.map_err(|_| ApiError::engine_stopped())?.is_ok())
}

async fn pause(State(server): State<Arc<Server>>, options: OptionsResult) -> Result<Json<PauseStatus>, ApiError> {
    let Options { mode, clear_cache, wait_for_inflight_requests, .. } = read(options)?;
    let command = match (mode.as_deref(), wait_for_inflight_requests) {
        (None | Some("abort"), None | Some(Flag(false))) => ControlCommand::PauseAndAbort,
        (Some("keep"), _) => ControlCommand::Pause,
        _ => {
            return Err(
                FieldError::new("mode", "must be abort or keep; waiting for open requests is not supported").into()
            );
        }
    };
    run(&server, command).await?;
    if clear_cache.is_none_or(|Flag(clears)| clears) {
        run(&server, ControlCommand::RetractAndResetCache).await?;
    }
    Ok(Json(PauseStatus { status: "paused" }))
}

async fn resume(State(server): State<Arc<Server>>) -> Result<Json<PauseStatus>, ApiError> {
    run(&server, ControlCommand::Continue).await.map(|_| Json(PauseStatus { status: "resumed" }))
}

async fn reset(State(server): State<Arc<Server>>, options: OptionsResult) -> Result<Json<CacheReset>, ApiError> {
    let command = match read(options)?.reset_running_requests {
        Some(Flag(true)) => ControlCommand::RetractAndResetCache,
        _ => ControlCommand::ResetPrefixCache,
    };
    Ok(Json(CacheReset { success: run(&server, command).await? }))
}
