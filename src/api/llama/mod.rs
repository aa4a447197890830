//! llama-server's own routes: `/completion`, `/infill` and `/props`.

mod completion;
mod cutoff;
mod generation;
mod infill;
mod options;
mod props;

use axum::response::Response;
use generation::{Answer, respond};
use options::Checked;

use super::body::{Body, Check, CheckContext};
use super::route::Route;
use super::{ApiError, compat};
use crate::fields::{Fields, OneOrMany};

pub fn routes() -> impl Iterator<Item = Route> {
    let completions = ["/completion", "/completions"].map(|path| {
        Route::post(path, complete, "Continue prompts, in llama-server's format")
            .with_request::<completion::LlamaCompletionRequest>()
    });
    let infill = Route::post("/infill", fill_in, "Fill in the middle of a file, in llama-server's format")
        .with_request::<infill::InfillRequest>();
    let props = Route::get("/props", props::props, "The context's size, the chat template and the sampling defaults")
        .with_response::<props::Props>();
    let generating = completions.into_iter().chain([infill]);
    generating.map(|route| route.with_response::<OneOrMany<Answer>>().streams()).chain([props])
}

async fn complete(body: Body) -> Result<Response, ApiError> {
    respond(body, |context, fields| check_translated(context, fields, completion::check)).await
}

async fn fill_in(body: Body) -> Result<Response, ApiError> {
    respond(body, |context, fields| check_translated(context, fields, infill::check)).await
}

/// Translates llama-server's field names and values into ours, and then runs the route's `check`.
fn check_translated(
    context: &mut CheckContext,
    fields: &mut Fields,
    check: Check<Checked>,
) -> Result<Checked, ApiError> {
    options::tokenize_biased_texts(context.server, fields)?;
    compat::translated(fields, &[compat::SAMPLING, compat::LLAMA], |fields| check(context, fields))
}
