//! `POST /v1/embeddings`.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::input::{InputTokenizer, PoolingFields, PoolingRequest, take_request};
use crate::api::body::{Body, CheckContext};
use crate::api::json_writer::List;
use crate::api::score_response::{ScoreMeta, collect};
use crate::api::{ApiError, http_response};
use crate::fields::{AtLeast, FieldError, Fields, wire};
use crate::model::pooling::Projection;

wire! {
    pub struct EmbeddingsRequest includes PoolingFields {
        optional encoding_format: EncodingFormat = EncodingFormat::Float;
        /// Keep only this many of the first values. They are normalised again if the model normalises.
        optional dimensions: usize, AtLeast(1);
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EncodingFormat {
    Float,
    /// Little-endian f32.
    Base64,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Vector<'a> {
    Float(&'a [f32]),
    Base64(String),
}

#[derive(Serialize, JsonSchema)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct Embeddings<'a> {
    #[serde(flatten)]
    meta: &'a ScoreMeta,
    data: List<'a, Embedding<'a>>,
    /// How the input's token ids were read, if it had any.
    #[serde(skip_serializing_if = "Option::is_none")]
    input_tokenizer: Option<InputTokenizer>,
}

struct Shape {
    format: EncodingFormat,
    width: usize,
    normalizes: bool,
}

pub async fn embed(body: Body) -> Result<Response, ApiError> {
    let (context, (PoolingRequest { request, input_tokenizer }, shape)) = body.admit(Some("input"), check).await?;
    let (mut vectors, outputs) = collect(context, &request).await?;
    for vector in vectors.iter_mut().filter(|vector| vector.len() > shape.width) {
        vector.truncate(shape.width);
        if shape.normalizes {
            Projection::normalize(vector);
        }
    }
    let meta = ScoreMeta::new("list", Arc::clone(&request.id), &outputs);
    http_response::json_response(&outputs.context, move |writer| {
        let data = vectors.iter().enumerate().map(|(index, vector)| {
            let embedding = match shape.format {
                EncodingFormat::Float => Vector::Float(vector),
                EncodingFormat::Base64 => {
                    Vector::Base64(STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()))))
                }
            };
            Embedding { object: "embedding", index, embedding }
        });
        writer.json(&Embeddings { meta: &meta, data: List::of(data), input_tokenizer })
    })
}

fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<(PoolingRequest, Shape), ApiError> {
    let refusal =
        |reason: &str| ApiError::new(StatusCode::BAD_REQUEST, format!("this model gives no embeddings: {reason}"));
    let model = context.server.pooling.as_ref().map_err(|reason| refusal(reason))?;
    if model.config.classifier.is_some() {
        return Err(refusal("it is a classifier; use /classify"));
    }
    let (normalizes, width) = (model.config.projection.ends_normalized(), model.width);
    let saved_width = model.config.truncate_dim.map_or(width, |saved| saved.min(width));
    // These are vLLM's and llama-server's fields, which must ask for what happens anyway.
    for name in ["normalize", "use_activation"] {
        fields.refuse(name, &[json!(normalizes)])?;
    }
    fields.refuse("embd_normalize", &[json!(if normalizes { 2 } else { -1 })])?;
    fields.refuse("embed_dtype", &[json!("float32")])?;
    fields.refuse("endianness", &[json!("native"), json!("little")])?;
    // Other APIs choose a prompt by these.
    for name in ["input_type", "instruction", "task"] {
        fields.refuse(name, &[]).map_err(|_| FieldError::new(name, "is not supported; use `prompt_name`"))?;
    }
    let EmbeddingsRequest { encoding_format: format, dimensions } = EmbeddingsRequest::take(fields)?;
    if let Some(count) = dimensions.filter(|&count| count > width) {
        return Err(FieldError::new("dimensions", format!("must be at most the model's {width}, not {count}")).into());
    }
    let shape =
        Shape { format, width: dimensions.unwrap_or(saved_width), normalizes: normalizes && dimensions.is_some() };
    Ok((take_request(context, fields, model, "embd", context.is_openai_sdk)?, shape))
}
