//! `POST /v1/rerank`.

use std::cmp::Ordering;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::{Body, Check, CheckContext};
use super::output_stream::OutputStream;
use super::pooling_model::PoolingModel;
use super::request_builder::{GenerationFields, RequestBuilder};
use super::score_response::{as_written, sigmoid};
use super::usage::Usage;
use super::{ApiError, Server, compat, http_response};
use crate::chat::{Frame, Reranker};
use crate::engine::{ControlCommand, FinishReason, MaxTokens, Overflow, Request, Task, TokenOutput, check_size};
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
        /// Return only this many of the best documents. 0 returns all.
        optional top_n: usize;
        optional max_tokens_per_doc: usize;
        optional return_documents: bool = true;
        /// For each returned document that scores above 0.5, write `yes` and let the model continue.
        optional generate: bool = false;
        /// The limit for the text after `yes`. The default is the server's, or else 2,048. -1 is no limit.
        optional max_tokens: i64, AtLeast(-1);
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
    /// Unknown keys of a document, such as a title or an id, are ignored. Media is refused, because ignoring it would
    /// change the score.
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
        if output.prompt.is_some() {
            self.logit = match (&output.logits[..], &output.pooled[..]) {
                (&[yes, no], _) => f64::from(yes) - f64::from(no),
                (_, &[logit]) => as_written(logit),
                _ => return Err(ApiError::aborted_before_score()),
            };
            self.relevance_score = sigmoid(self.logit);
            self.finish_reason = None;
            self.generated_text = output.token.as_ref().map(|_| String::new());
        }
        if let Some(text) = &mut self.generated_text {
            *text += &output.text;
            self.finish_reason = output.finish.as_ref().map(FinishReason::name);
        }
        Ok(())
    }

    /// Higher logits come first, and equal ones in the order of the documents.
    fn compare(&self, other: &Self) -> Ordering {
        other.logit.partial_cmp(&self.logit).expect("logits are finite").then(self.index.cmp(&other.index))
    }
}

pub async fn rerank(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        compat::translated(fields, &[compat::SAMPLING, compat::RERANK], |fields| check(context, fields))
    };
    let (context, (request, mut results, top_n)) = body.admit(None, check).await?;
    let mut outputs = OutputStream::submit(context, vec![request.clone()])?;
    collect(&mut outputs, &request, &mut results, top_n).await?;
    results.sort_by(Ranked::compare);
    results.truncate(top_n);
    let OutputStream { context, usage, weight_version, .. } = outputs;
    let (server, model) = (Arc::clone(&context.server), context.model_name());
    http_response::json_response(&context, move |writer| {
        let (id, model, system_fingerprint) = (&request.id, &model, &server.fingerprint);
        let (weight_version, seed, results) = (&weight_version, request.params.seed, &results);
        writer.json(&Ranking { id, model, system_fingerprint, weight_version, seed, usage, results })
    })
}

/// Reads all outputs into `results`. If only the `top_n` best documents may generate, each waits in the engine after
/// its first token: it is aborted as soon as `top_n` better ones are known, and woken once all have been scored.
async fn collect(
    outputs: &mut OutputStream,
    request: &Request,
    results: &mut [Ranked],
    top_n: usize,
) -> Result<(), ApiError> {
    let (mut unscored, mut waiting) = (results.len(), Vec::new());
    while let Some(output) = outputs.next().await? {
        if outputs.restart_if_weights_changed(&output)? {
            (unscored, waiting) = (results.len(), Vec::new());
            continue;
        }
        // A string's capacity may double as it grows.
        request.account.charge(2 * output.text.len())?;
        results[output.choice].push(&output)?;
        if request.options.waits_after_prefill && output.prompt.is_some() {
            let (engine, id) = (&outputs.context.server.engine, || Arc::clone(&request.id));
            waiting.extend(output.finish.is_none().then_some(output.choice));
            waiting.sort_by(|&a, &b| results[a].compare(&results[b]));
            for loser in waiting.drain(top_n.min(waiting.len())..) {
                engine.control(ControlCommand::AbortChoice(id(), loser));
            }
            unscored -= 1;
            if unscored == 0 {
                engine.control(ControlCommand::Wake(id()));
            }
        }
    }
    Ok(())
}

/// What gives a document's logit.
#[derive(Clone, Copy)]
enum Scorer<'a> {
    LanguageModel(&'a Reranker),
    CrossEncoder(&'a PoolingModel),
}

impl<'a> Scorer<'a> {
    fn of(server: &'a Server) -> Result<Self, ApiError> {
        let reason = match (server.classifier(), &server.reranker) {
            (Some((model, classifier)), _) if classifier.labels.len() == 1 => return Ok(Self::CrossEncoder(model)),
            (None, Some(reranker)) => return Ok(Self::LanguageModel(reranker)),
            (Some(_), _) => "this classifier has several labels; use /classify",
            (None, None) => NOT_CONFIGURED,
        };
        Err(ApiError::new(StatusCode::BAD_REQUEST, reason))
    }
}

/// The request, an empty result for each document, and `top_n`.
fn check(context: &CheckContext, fields: &mut Fields) -> Result<(Request, Vec<Ranked>, usize), ApiError> {
    let server = context.server;
    let (scorer, reranker) = (Scorer::of(server)?, server.reranker.as_ref());
    fields.refuse("return_routed_experts", &[false.into()])?;
    let requested = RerankRequest::take(fields)?;
    let (query, documents, instruction) =
        (requested.query, requested.documents, requested.instruction.or(requested.instruct));
    server.limits().documents.check("documents", documents.len())?;
    if instruction.is_some() && !reranker.is_some_and(Reranker::takes_instruction) {
        return Err(FieldError::new("instruction", "this server's frame has no place for one").into());
    }
    // vLLM's clients send 0 for all.
    let top_n = requested.top_n.filter(|&count| count > 0).unwrap_or(documents.len());
    let max_document_tokens = requested.max_tokens_per_doc.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let (generates, returns_documents) = (requested.generate, requested.return_documents);
    let (mut builder, context) = match scorer {
        Scorer::LanguageModel(_) => (take_builder(context, fields, requested.max_tokens)?, server.max_model_len()),
        Scorer::CrossEncoder(_) if generates => {
            return Err(FieldError::new("generate", "a classifier cannot generate").into());
        }
        Scorer::CrossEncoder(model) => {
            let builder = RequestBuilder::take_without_sampling(context, fields, MaxTokens::Exact(0))?;
            (builder, model.max_tokens(server.max_model_len()))
        }
    };
    builder.check_text_length("query", &query)?;
    builder.check_text_length("instruction", instruction.as_deref().unwrap_or_default())?;

    let frame = match (scorer, reranker) {
        (Scorer::LanguageModel(reranker), _) | (_, Some(reranker)) => reranker.frame(&query, instruction.as_deref()),
        (Scorer::CrossEncoder(model), None) => model.input.pairs(&server.chat, &query).and_then(Frame::of_pairs),
    };
    let frame = frame.map_err(|error| FieldError::new("query", error))?;
    let framed = frame.num_tokens;
    check_size(server.limits(), "documents", documents.len(), documents.len() * framed)?;
    // The output needs one more token for `yes`. A default length takes at most half of the room from a long document.
    let (max_tokens, output_tokens) = match builder.options.max_tokens {
        _ if !generates => (MaxTokens::Exact(0), 0),
        MaxTokens::Exact(count) => (MaxTokens::Exact(count + 1), count + 1),
        MaxTokens::UpTo(count) => {
            (MaxTokens::UpTo(count.saturating_add(1)), count.min(context.saturating_sub(framed) / 2) + 1)
        }
    };
    builder.options.max_tokens = max_tokens;
    builder.params.min_tokens *= usize::from(generates);
    let room = context.saturating_sub(framed).saturating_sub(output_tokens).min(max_document_tokens);
    if room == 0 {
        let cause = format!(
            "the query and its frame take {framed} and the output {output_tokens}, which leaves none for a document"
        );
        return Err(Overflow { field: "query".into(), context, prompt_tokens: framed + 1, cause }.into());
    }

    let (mut prompts, mut results) = (Vec::new(), Vec::new());
    for (index, Document::Text(text) | Document::Object(Text { text, .. })) in documents.into_iter().enumerate() {
        let prompt = frame.around(server.sampling_context.tokenizer.prefix_with_tokens(&text, room), room);
        prompts.push(prompt.map_err(|error| FieldError::new(format!("documents[{index}]"), error))?);
        let document = returns_documents.then_some(Text { text, _media: () });
        results.push(Ranked { index, document, ..Ranked::default() });
    }
    match scorer {
        Scorer::LanguageModel(&Reranker { yes, no, .. }) => {
            // Where `yes` beats `no`, the output starts with `yes`.
            let first_token = |logits: &[f32]| (logits[0] > logits[1]).then_some(0);
            builder.options.task = Task::Score { token_ids: [yes, no].into(), first_token };
            builder.options.waits_after_prefill = top_n < prompts.len();
        }
        Scorer::CrossEncoder(model) => {
            builder.options.task = model.task(0);
            prompts.iter_mut().for_each(|prompt| model.drop_padding(prompt));
        }
    }
    builder.options.shared_prefix = frame.shared_tokens;
    Ok((builder.build("rerank", "documents", prompts)?, results, top_n))
}

/// Reads the sampling fields, and refuses those whose results a rerank response has no place for.
fn take_builder<'a>(
    context: &CheckContext<'a>,
    fields: &mut Fields,
    max_tokens: Option<i64>,
) -> Result<RequestBuilder<'a>, ApiError> {
    let server = context.server;
    for name in ["stream", "trace", "logprobs", "return_sampling_mask", "truncate_prompt_tokens", "output_prefix_ids"] {
        fields.refuse(name, &[json!(false)])?;
    }
    fields.refuse("n", &[json!(1)])?;
    fields.refuse("chat_template_kwargs", &[json!({})])?;
    if let Some(source) = Source::take(fields, server.limits())? {
        return Err(FieldError::new(source.field, "a grammar is not supported on this route").into());
    }
    let defaults = &server.defaults.with_model;
    let max_tokens = defaults.max_tokens(max_tokens, DEFAULT_MAX_TOKENS);
    let mut builder = RequestBuilder::take(context, fields, defaults, max_tokens)?;
    builder.params.masks = None;
    Ok(builder)
}
