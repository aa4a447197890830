//! `POST /v1/score`, which takes two bodies: ours, with `labels`, and SGLang's, with `items`. vLLM's
//! `/generative_scoring` takes the second too.

mod items;
mod labels;

use axum::response::Response;
use items::ScoresForm;
use schemars::JsonSchema;

use super::ApiError;
use super::body::{Body, Check, CheckContext};
use super::route::Route;
use crate::fields::{FieldError, Fields};

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the two bodies")]
enum ScoreRequest {
    Labels(labels::LabelsRequest),
    Items(items::ItemsRequest),
}

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the two responses")]
enum ScoreResponse<'a> {
    Labels(labels::LabelScores<'a>),
    Items(items::ItemScores<'a>),
}

enum Checked {
    Labels(labels::Checked),
    Items(items::Checked),
}

pub fn routes() -> [Route; 2] {
    [
        Route::post("/v1/score", score, "Give the logprob of each label after a prompt")
            .with_request::<ScoreRequest>()
            .with_response::<ScoreResponse>(),
        Route::post("/generative_scoring", score_first_label, "Give the first label's probability for each item")
            .with_request::<items::ItemsRequest>()
            .with_response::<items::FirstLabelScores>(),
    ]
}

async fn score_first_label(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        fields.fill("apply_softmax", true);
        items::check(context, fields)
    };
    let (context, checked) = body.admit(Some("items"), check).await?;
    items::respond(context, checked, ScoresForm::Vllm).await
}

async fn score(body: Body) -> Result<Response, ApiError> {
    match body.admit(Some("items"), check).await? {
        (context, Checked::Labels(checked)) => labels::respond(context, checked).await,
        (context, Checked::Items(checked)) => items::respond(context, checked, ScoresForm::Sglang).await,
    }
}

fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    if let Some(name) = ["text_1", "queries", "data_1"].into_iter().find(|name| fields.get(name).is_some()) {
        return Err(FieldError::new(name, "is not supported; /v1/rerank scores documents for a query").into());
    }
    match fields.get("items").is_some() {
        true => items::check(context, fields).map(Checked::Items),
        false => labels::check(context, fields).map(Checked::Labels),
    }
}
