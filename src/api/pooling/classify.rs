//! `POST /classify`, in vLLM's format.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::input::{PoolingFields, take_request};
use crate::api::body::{Body, Check, CheckContext};
use crate::api::json_writer::List;
use crate::api::score_response::{ScoreMeta, as_written, collect, sigmoid, softmax};
use crate::api::{ApiError, compat, http_response};
use crate::engine::Request;
use crate::fields::{Fields, wire};
use crate::model::pooling::{ClassActivation, Classifier};

wire! {
    pub struct ClassifyRequest includes PoolingFields {
        /// With false, `probs` are the raw logits, which is what reward models give.
        optional use_activation: bool = true;
    }
}

#[derive(Serialize, JsonSchema)]
struct Classification<'a> {
    index: usize,
    /// The label with the highest score.
    label: &'a str,
    probs: Vec<f64>,
    logits: &'a [f32],
    num_classes: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Classifications<'a> {
    #[serde(flatten)]
    meta: &'a ScoreMeta,
    data: List<'a, Classification<'a>>,
}

pub async fn classify(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> =
        |context, fields| compat::translated(fields, &[compat::CLASSIFY], |fields| check(context, fields));
    let (context, (request, classifier)) = body.admit(Some("input"), check).await?;
    let (rows, outputs) = collect(context, &request).await?;
    let meta = ScoreMeta::new("list", Arc::clone(&request.id), &outputs);
    http_response::json_response(&outputs.context, move |writer| {
        let data = rows.iter().enumerate().map(|(index, logits)| {
            let best = (0..logits.len()).fold(0, |best, label| if logits[label] > logits[best] { label } else { best });
            let widened = logits.iter().map(|&logit| as_written(logit));
            let probs = match classifier.activation {
                ClassActivation::None => widened.collect(),
                ClassActivation::Sigmoid => widened.map(sigmoid).collect(),
                ClassActivation::Softmax => softmax(widened.collect()),
            };
            Classification { index, label: &classifier.labels[best], probs, logits, num_classes: logits.len() }
        });
        writer.json(&Classifications { meta: &meta, data: List::of(data) })
    })
}

/// The request, and the classifier with the activation that was asked for.
fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<(Request, Classifier), ApiError> {
    let Some((model, classifier)) = context.server.classifier() else {
        let reason =
            "this model is not a *ForSequenceClassification checkpoint; /v1/score scores labels with a language model";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, reason));
    };
    let activation =
        if ClassifyRequest::take(fields)?.use_activation { classifier.activation } else { ClassActivation::None };
    let request = take_request(context, fields, model, "classify", false)?.request;
    Ok((request, Classifier { activation, ..classifier.clone() }))
}
