//! What the responses of embeddings, classification and label scores share.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::ApiError;
use super::output_stream::OutputStream;
use super::request_context::RequestContext;
use super::server::now;
use super::usage::Usage;
use crate::engine::Request;

#[derive(Serialize, JsonSchema)]
pub struct ScoreMeta {
    id: Arc<str>,
    object: &'static str,
    created: u64,
    model: Arc<str>,
    system_fingerprint: String,
    weight_version: Arc<str>,
    usage: Usage,
}

impl ScoreMeta {
    /// `outputs` has been read to its end.
    pub fn new(object: &'static str, id: Arc<str>, outputs: &OutputStream) -> Self {
        let OutputStream { context, weight_version, usage, .. } = outputs;
        let (system_fingerprint, weight_version) = (context.server.fingerprint.clone(), Arc::clone(weight_version));
        Self {
            id,
            object,
            created: now(),
            model: context.model_name(),
            system_fingerprint,
            weight_version,
            usage: *usage,
        }
    }
}

/// Runs the request, and returns a vector for each prompt: its pooled output, or the logprobs of `logprob_token_ids`.
pub async fn collect(context: RequestContext, request: &Request) -> Result<(Vec<Vec<f32>>, OutputStream), ApiError> {
    let mut outputs = OutputStream::submit(context, vec![request.clone()])?;
    let mut vectors = vec![Vec::new(); request.num_choices()];
    while let Some(output) = outputs.next_score().await? {
        if !outputs.restart_if_weights_changed(&output)? {
            vectors[output.choice] = match output.token.and_then(|token| token.logprobs) {
                Some(logprobs) => logprobs.top.iter().map(|entry| entry.logprob).collect(),
                None => output.pooled,
            };
        }
    }
    Ok((vectors, outputs))
}

/// The double that a client reads where a response has this float. JSON has the float's shortest decimal form, whose
/// value differs from the widened float.
pub fn as_written(value: f32) -> f64 {
    serde_json::to_string(&value).ok().and_then(|text| text.parse().ok()).unwrap_or(value.into())
}

pub fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-logit))
}

pub fn softmax(mut logits: Vec<f64>) -> Vec<f64> {
    let max = logits.iter().copied().fold(f64::MIN, f64::max);
    logits.iter_mut().for_each(|logit| *logit = libm::exp(*logit - max));
    let sum: f64 = logits.iter().sum();
    logits.iter_mut().for_each(|weight| *weight /= sum);
    logits
}
