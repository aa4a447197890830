//! `POST /invocations`, the one route of a SageMaker container. As in vLLM, it takes a chat or a completion.

use axum::response::Response;
use schemars::JsonSchema;

use super::body::{Body, Check};
use super::openai_format::OpenAiResponse;
use super::openai_response::respond;
use super::route::Route;
use super::{ApiError, chat, completions};
use crate::engine::Request;

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum Either<Chat, Completion> {
    Chat(Chat),
    Completion(Completion),
}

pub fn route() -> Route {
    Route::post("/invocations", invoke, "Answer `messages`, or continue a `prompt`")
        .with_request::<Either<chat::ChatRequest, completions::CompletionRequest>>()
        .with_response::<Either<OpenAiResponse<chat::Content>, OpenAiResponse<completions::Content>>>()
        .streams()
}

async fn invoke(body: Body) -> Result<Response, ApiError> {
    let check: Check<Either<(Request, _), (Request, _)>> = |context, fields| match fields.get("messages") {
        Some(_) => chat::CHECK(context, fields).map(Either::Chat),
        None => completions::CHECK(context, fields).map(Either::Completion),
    };
    match body.admit(Some("prompt"), check).await? {
        (context, Either::Chat((request, format))) => respond(context, request, format.options, format).await,
        (context, Either::Completion((request, format))) => respond(context, request, format.options, format).await,
    }
}
