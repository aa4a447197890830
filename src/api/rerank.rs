//! `POST /v1/rerank`.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::{Body, Context};
use super::http_response::OneVersion;
use super::request_builder::{GenerationFields, MaxTokens, RequestBuilder, check_size};
use super::request_context::RequestContext;
use super::usage::Usage;
use super::{ApiError, Server, http_response, peers};
use crate::engine::{FinishReason, OutputReceiver, Request, TokenOutput, Verdict};
use crate::fields::{AtLeast, FieldError, Fields, wire};
use crate::sampling::grammar::Source;

const DEFAULT_MAX_TOKENS: usize = 2048;
const NOT_CONFIGURED: &str = "this server has no [rerank] in its config file; start it with \
                              --config configs/qwen3-reranker.toml or --config configs/prism-reranker.toml";

wire! {
    pub struct RerankRequest includes GenerationFields {
        required query: String;
        required documents: Vec<Document>;
        optional instruction: String;
        /// Another name for `instruction`.
        optional instruct: String;
        /// Return only so many of the best. 0 is all.
        optional top_n: usize;
        optional max_tokens_per_doc: usize;
        optional return_documents: bool = true;
        /// For each returned document that scores above 0.5, write `yes` and let the model go on.
        optional generate: bool = false;
        /// For the text after `yes`: the server's default, or else 2,048.
        optional max_tokens: i64, AtLeast(0);
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string, or an object with only `text`; images and videos are not supported")]
pub enum Document {
    Text(String),
    Object(Text),
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Text {
    text: String,
    /// A document's own keys, such as a title or an id, do no harm. Its media would be dropped in silence.
    #[serde(default, skip_serializing, rename = "image", alias = "image_url", alias = "video", alias = "video_url")]
    _media: (),
}

#[derive(Serialize, JsonSchema)]
pub struct Ranking<'a> {
    id: &'a str,
    model: &'a str,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    seed: i128,
    usage: Usage,
    /// Best first.
    results: &'a [Ranked],
}

#[derive(Default, Serialize, JsonSchema)]
struct Ranked {
    index: usize,
    relevance_score: f64,
    logit: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<&'static str>,
}

impl Ranked {
    fn push(&mut self, output: &TokenOutput) -> Result<(), ApiError> {
        if output.finish == Some(FinishReason::Shutdown) {
            return Err(ApiError::draining());
        }
        if output.prompt.is_some() {
            let aborted =
                || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the request was aborted before it was scored");
            self.logit = output.margin.ok_or_else(aborted)?;
            self.relevance_score = 1.0 / (1.0 + (-self.logit).exp());
            self.finish_reason = None;
            self.generated_text = output.token.as_ref().map(|_| String::new());
        }
        if let Some(text) = &mut self.generated_text {
            *text += &output.text;
            self.finish_reason = output.finish.as_ref().map(FinishReason::name);
        }
        Ok(())
    }
}

pub async fn rerank(body: Body) -> Result<Response, ApiError> {
    let read = |server: &Server, fields: &mut Fields, _: &mut Context| {
        peers::translated(fields, &[peers::SAMPLING, peers::RERANK], |fields| check(server, fields))
    };
    let (call, (request, mut results)) = body.admit(None, read).await?;
    let (mut outputs, mut restarts) = (call.start(request.clone())?, 0);
    let (usage, weight_version) = loop {
        match score(&call, &request, outputs, &mut results).await? {
            Some(scored) => break scored,
            None => (outputs, restarts) = (call.restart(request.clone(), restarts)?, restarts + 1),
        }
    };
    call.server.recorder.flush().await;
    results.sort_by(|a, b| b.logit.partial_cmp(&a.logit).expect("margins are finite"));
    results.truncate(request.verdict.map_or(0, |verdict| verdict.top_n));
    let (server, id, seed) = (Arc::clone(&call.server), request.id, request.params.seed);
    http_response::whole(&call, move |writer| {
        let (model, system_fingerprint) = (&server.model_name, &server.fingerprint);
        writer.json(&Ranking {
            id: &id,
            model,
            system_fingerprint,
            weight_version: &weight_version,
            seed,
            usage,
            results: &results,
        })
    })
}

/// The usage and the weights' version, or `None` if the weights changed, since scores of two models cannot be compared.
async fn score(
    call: &RequestContext,
    request: &Request,
    mut outputs: OutputReceiver,
    results: &mut [Ranked],
) -> Result<Option<(Usage, Arc<str>)>, ApiError> {
    let (mut usage, mut unfinished, mut version) = (Usage::new(request.prompt_tokens()), results.len(), None);
    let mut versions = OneVersion::default();
    while unfinished > 0 {
        let output = http_response::due(outputs.recv().await)?;
        // A text may double as it grows.
        call.account.charge(2 * output.text.len())?;
        usage.count(&output, 1);
        results[output.choice].push(&output)?;
        unfinished -= usize::from(output.finish.is_some());
        if !versions.admit(&output) {
            return Ok(None);
        }
        version = Some(output.weight_version);
    }
    Ok(Some((usage, version.unwrap_or_else(|| call.server.engine.status().weight_version))))
}

fn check(server: &Server, fields: &mut Fields) -> Result<(Request, Vec<Ranked>), ApiError> {
    let reranker = server.reranker.as_ref().ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, NOT_CONFIGURED))?;
    let requested = RerankRequest::take(fields)?;
    let (query, documents, instruction) =
        (requested.query, requested.documents, requested.instruction.or(requested.instruct));
    server.limits().documents.check("documents", documents.len())?;
    if instruction.is_some() && !reranker.takes_instruction() {
        return Err(FieldError::new("instruction", "this server's frame has no place for one").into());
    }
    // vLLM's clients send 0 for all.
    let top_n = requested.top_n.filter(|&count| count > 0).unwrap_or(documents.len());
    let max_document_tokens = requested.max_tokens_per_doc.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let (generates, returns_documents) = (requested.generate, requested.return_documents);
    let mut builder = take_builder(server, fields, requested.max_tokens)?;
    builder.check_text_length(server, "query", &query)?;
    builder.check_text_length(server, "instruction", instruction.as_deref().unwrap_or_default())?;

    let frame = reranker.frame(&query, instruction.as_deref()).map_err(|error| FieldError::new("query", error))?;
    let (context, framed) = (server.capacity.context, frame.start.len() + frame.ending.len());
    check_size(server, "documents", documents.len(), documents.len() * framed)?;
    // The output has `yes` in front. A default length takes at most half of the room from a long document.
    let MaxTokens { requested, default } = builder.limit;
    let output_tokens = requested.unwrap_or(default.min(context.saturating_sub(framed) / 2)).saturating_add(1);
    let output_tokens = if generates { output_tokens } else { 0 };
    builder.limit = MaxTokens {
        requested: (!generates || requested.is_some()).then_some(output_tokens),
        default: default.saturating_add(1),
    };
    builder.params.min_tokens *= usize::from(generates);
    let room = context.saturating_sub(framed).saturating_sub(output_tokens).min(max_document_tokens);
    if room == 0 {
        let reason = format!(
            "the context is {context} tokens, but the query and its frame take {framed} and the output {output_tokens}, \
             which leaves none for a document"
        );
        return Err(ApiError::context_length_exceeded("query", reason));
    }

    let (mut prompts, mut results) = (Vec::new(), Vec::new());
    for (index, Document::Text(text) | Document::Object(Text { text, .. })) in documents.into_iter().enumerate() {
        let prompt = frame.around(server.sampling_context.tokenizer.enough_for(&text, room), room);
        prompts.push(prompt.map_err(|error| FieldError::new(format!("documents[{index}]"), error))?);
        let document = returns_documents.then_some(Text { text, _media: () });
        results.push(Ranked { index, document, ..Ranked::default() });
    }
    let request = builder.into_request(server, "rerank", "documents", prompts)?;
    let verdict = Verdict { yes: reranker.yes, no: reranker.no, top_n, shared_prefix: frame.start.len() };
    Ok((Request { verdict: Some(verdict), ..request }, results))
}

/// The sampling fields, without those whose results this route has no place for.
fn take_builder(server: &Server, fields: &mut Fields, max_tokens: Option<i64>) -> Result<RequestBuilder, FieldError> {
    for name in ["stream", "trace", "logprobs", "return_sampling_mask", "truncate_prompt_tokens"] {
        fields.refuse(name, &[json!(false)])?;
    }
    fields.refuse("n", &[json!(1)])?;
    fields.refuse("chat_template_kwargs", &[json!({})])?;
    if let Some(source) = Source::take(fields, server.limits())? {
        return Err(FieldError::new(source.field, "a grammar is not supported on this route"));
    }
    let defaults = &server.defaults.with_model;
    let limit = MaxTokens::new(max_tokens, defaults, DEFAULT_MAX_TOKENS);
    let mut builder = RequestBuilder::take(server, fields, defaults, limit)?;
    builder.params.masks = None;
    Ok(builder)
}
