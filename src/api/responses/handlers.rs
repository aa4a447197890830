//! The routes of the Responses API.

use std::io::Write;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::events::stream_response;
use super::generation::Generation;
use super::input::NOT_STORED;
use super::output::ID_PREFIX;
use super::request::{self, Checked, InputTokensRequest, ResponsesRequest};
use super::response::{ResponseObject, Snapshot};
use crate::api::answer::AnswerStream;
use crate::api::body::Body;
use crate::api::http_response::json_response;
use crate::api::request_context::RequestContext;
use crate::api::route::Route;
use crate::api::{ApiError, Server};
use crate::engine;
use crate::fields::FieldError;

pub fn routes() -> [Route; 4] {
    [
        Route::post("/v1/responses", create, "Answer a conversation, in the format of OpenAI's Responses")
            .with_request::<ResponsesRequest>()
            .with_response::<ResponseObject>()
            .streams(),
        Route::post("/v1/responses/input_tokens", count_tokens, "Count the tokens of a response's prompt")
            .with_request::<InputTokensRequest>()
            .with_response::<InputTokens>(),
        Route::get("/v1/responses/{id}", retrieve, "A stored response").with_response::<ResponseObject>(),
        Route::delete("/v1/responses/{id}", delete, "Delete a stored response").with_response::<DeletedResponse>(),
    ]
}

async fn create(body: Body) -> Result<Response, ApiError> {
    let (context, Checked { answer, settings, is_streamed, tool_names, new_items }) =
        body.admit(None, request::check).await?;
    let request_id = match &answer {
        Ok(answer) => Arc::clone(&answer.request.id),
        Err(_) => engine::Request::new_id(ID_PREFIX),
    };
    // The request's id is in logs and trace files, so it must not be enough to read the stored response.
    let id = format!("{}{:024x}", context.log.id.get_or_init(|| request_id), rand::random::<u128>() >> 32);
    let start = Snapshot::new(&context, id.into(), settings, new_items.is_some());
    let stream = match answer {
        Ok(answer) => AnswerStream::submit(context.clone(), answer)?,
        Err(overflow) => {
            context.log.progress.stats.lock().has_failed = true;
            return Ok(stream_response(context, start.clone(), Err(start.failed(overflow))));
        }
    };
    let generation = Generation::new(start.clone(), stream, tool_names, new_items);
    if is_streamed {
        return Ok(stream_response(context, start, Ok(generation)));
    }
    let response = generation.finish().await?;
    json_response(&context, move |writer| writer.json(&response.to_json()))
}

#[derive(Serialize, JsonSchema)]
struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

async fn count_tokens(body: Body) -> Result<Json<InputTokens>, ApiError> {
    let (_, input_tokens) = body.read(None, request::count_tokens).await?;
    Ok(Json(InputTokens { object: "response.input_tokens", input_tokens }))
}

fn response_id(request: &Request) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("the response {:?} {NOT_STORED}", &id[..id.floor_char_boundary(256)]))
}

async fn retrieve(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    if request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(FieldError::new("stream", "is not supported for a stored response").into());
    }
    let (context, id) = (RequestContext::open(&server, &request)?, response_id(&request));
    let stored = server.responses.get(context.api_key, id).ok_or_else(|| not_found(id))?;
    json_response(&context, move |writer| writer.write_all(&stored.json))
}

#[derive(Serialize, JsonSchema)]
struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

async fn delete(State(server): State<Arc<Server>>, request: Request) -> Result<Json<DeletedResponse>, ApiError> {
    let id = response_id(&request);
    server.responses.remove(request.extensions().get().copied(), id).ok_or_else(|| not_found(id))?;
    Ok(Json(DeletedResponse { id: id.into(), object: "response.deleted", deleted: true }))
}
