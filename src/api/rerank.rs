//! `POST /v1/rerank`.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::{Body, Context};
use super::output::OneVersion;
use super::request_builder::{Generation, GenerationFields, OutputLimit, check_size};
use super::request_context::RequestContext;
use super::usage::Usage;
use super::{ApiError, Server, output, peers};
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
    fn absorb(&mut self, update: &TokenOutput) -> Result<(), ApiError> {
        if update.finish == Some(FinishReason::Shutdown) {
            return Err(ApiError::draining());
        }
        if update.prompt.is_some() {
            let aborted =
                || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the request was aborted before it was scored");
            self.logit = update.margin.ok_or_else(aborted)?;
            self.relevance_score = 1.0 / (1.0 + (-self.logit).exp());
            self.finish_reason = None;
            self.generated_text = update.token.as_ref().map(|_| String::new());
        }
        if let Some(text) = &mut self.generated_text {
            *text += &update.text;
            self.finish_reason = update.finish.as_ref().map(FinishReason::name);
        }
        Ok(())
    }
}

pub async fn rerank(body: Body) -> Result<Response, ApiError> {
    let read = |server: &Server, fields: &mut Fields, _: &mut Context| {
        peers::translated(fields, &[peers::SAMPLING, peers::RERANK], |fields| check(server, fields))
    };
    let (call, (request, mut results)) = body.admit(None, read).await?;
    let (mut updates, mut restarts) = (call.start(request.clone())?, 0);
    let (usage, weight_version) = loop {
        match score(&call, &request, updates, &mut results).await? {
            Some(scored) => break scored,
            None => (updates, restarts) = (call.restart(request.clone(), restarts)?, restarts + 1),
        }
    };
    call.server.recorder.flush().await;
    results.sort_by(|a, b| b.logit.partial_cmp(&a.logit).expect("margins are finite"));
    results.truncate(request.verdict.map_or(0, |verdict| verdict.top_n));
    let (server, id, seed) = (Arc::clone(&call.server), request.id, request.params.seed);
    output::whole(&call, move |writer| {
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
    mut updates: OutputReceiver,
    results: &mut [Ranked],
) -> Result<Option<(Usage, Arc<str>)>, ApiError> {
    let (mut usage, mut unfinished, mut version) = (Usage::new(request.prompt_tokens()), results.len(), None);
    let mut versions = OneVersion::default();
    while unfinished > 0 {
        let update = output::due(updates.recv().await)?;
        // A text may double as it grows.
        call.account.charge(2 * update.text.len())?;
        usage.count(&update, 1);
        results[update.choice].absorb(&update)?;
        unfinished -= usize::from(update.finish.is_some());
        if !versions.admit(&update) {
            return Ok(None);
        }
        version = Some(update.weight_version);
    }
    Ok(Some((usage, version.unwrap_or_else(|| call.server.engine.status().weight_version))))
}

fn check(server: &Server, fields: &mut Fields) -> Result<(Request, Vec<Ranked>), ApiError> {
    let reranker = server.reranker.as_ref().ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, NOT_CONFIGURED))?;
    let asked = RerankRequest::take(fields)?;
    let (query, documents, instruction) = (asked.query, asked.documents, asked.instruction.or(asked.instruct));
    server.limits().documents.check("documents", documents.len())?;
    if instruction.is_some() && !reranker.takes_instruction() {
        return Err(FieldError::new("instruction", "this server's frame has no place for one").into());
    }
    // vLLM's clients send 0 for all.
    let top_n = asked.top_n.filter(|&count| count > 0).unwrap_or(documents.len());
    let most_of_document = asked.max_tokens_per_doc.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let (generates, returns_documents) = (asked.generate, asked.return_documents);
    let mut generation = take_generation(server, fields, asked.max_tokens)?;
    generation.check_text_length(server, "query", &query)?;
    generation.check_text_length(server, "instruction", instruction.as_deref().unwrap_or_default())?;

    let frame = reranker.frame(&query, instruction.as_deref()).map_err(|error| FieldError::new("query", error))?;
    let (context, framed) = (server.capacity.context, frame.start.len() + frame.ending.len());
    check_size(server, "documents", documents.len(), documents.len() * framed)?;
    // The output has `yes` in front. A default length takes at most half of the room from a long document.
    let OutputLimit { asked, default } = generation.limit;
    let output = asked.unwrap_or(default.min(context.saturating_sub(framed) / 2)).saturating_add(1);
    let output = if generates { output } else { 0 };
    generation.limit =
        OutputLimit { asked: (!generates || asked.is_some()).then_some(output), default: default.saturating_add(1) };
    generation.params.min_tokens *= usize::from(generates);
    let room = context.saturating_sub(framed).saturating_sub(output).min(most_of_document);
    if room == 0 {
        let reason = format!(
            "the context is {context} tokens, but the query and its frame take {framed} and the output {output}, \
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
    let request = generation.into_request(server, "rerank", "documents", prompts)?;
    let verdict = Verdict { yes: reranker.yes, no: reranker.no, top_n, shared_prefix: frame.start.len() };
    Ok((Request { verdict: Some(verdict), ..request }, results))
}

/// The sampling fields, without those whose results this route has no place for.
fn take_generation(server: &Server, fields: &mut Fields, max_tokens: Option<i64>) -> Result<Generation, FieldError> {
    for name in ["stream", "trace", "logprobs", "return_sampling_mask", "truncate_prompt_tokens"] {
        fields.refuse(name, &[json!(false)])?;
    }
    fields.refuse("n", &[json!(1)])?;
    fields.refuse("chat_template_kwargs", &[json!({})])?;
    if let Some(source) = Source::take(fields, server.limits())? {
        return Err(FieldError::new(source.field, "a grammar is not supported on this route"));
    }
    let defaults = &server.defaults.with_model;
    let limit = OutputLimit::new(max_tokens, defaults, DEFAULT_MAX_TOKENS);
    let mut generation = Generation::take(server, fields, defaults, limit)?;
    generation.params.masks = None;
    Ok(generation)
}
