//! SGLang's body of `/v1/score`: the probabilities of single tokens after a query with each of several items. For a
//! classifier, the scores are its logits.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::body::CheckContext;
use crate::api::json_writer::List;
use crate::api::prompts::{PromptBatch, Prompts, TextOrIds};
use crate::api::request_builder::{RequestBuilder, SchedulingFields};
use crate::api::request_context::RequestContext;
use crate::api::score_response::{ScoreMeta, as_written, collect, softmax};
use crate::api::{ApiError, http_response};
use crate::budget;
use crate::engine::{MaxTokens, Request, check_size};
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct ItemsRequest includes SchedulingFields {
        required query: TextOrIds;
        /// Each is joined with the query. They are texts if the query is one, and otherwise token ids.
        required items: Prompts;
        /// The tokens to score. They are required, unless the model is a classifier.
        optional label_token_ids: Vec<u32> = Vec::new();
        /// Normalise each item's scores, so that they add up to 1.
        optional apply_softmax: bool = false;
        /// Put each item before the query.
        optional item_first: bool = false;
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ItemScores<'a> {
    #[serde(flatten)]
    meta: &'a ScoreMeta,
    /// For each item, a score for each label.
    scores: List<'a, Vec<f64>>,
}

#[derive(Serialize, JsonSchema)]
pub struct FirstLabelScores<'a> {
    #[serde(flatten)]
    meta: &'a ScoreMeta,
    data: List<'a, FirstLabelScore>,
}

#[derive(Serialize, JsonSchema)]
struct FirstLabelScore {
    index: usize,
    object: &'static str,
    score: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScoresForm {
    /// [`ItemScores`].
    Sglang,
    /// [`FirstLabelScores`].
    Vllm,
}

pub struct Checked {
    request: Request,
    apply_softmax: bool,
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let (server, tokenizer) = (context.server, &context.server.sampling_context.tokenizer);
    let ItemsRequest { query, items, label_token_ids, apply_softmax, item_first } = ItemsRequest::take(fields)?;
    let items = items.or_ids(context.ids.take());
    if matches!(&items, Prompts::Ids(ids) if ids.is_empty()) {
        return Err(FieldError::new("items", "must not be empty").into());
    }
    let (items, classifier) = (items.into_batch(), server.classifier());
    check_size(server.limits(), "items", items.count(), 0)?;
    let mut builder = RequestBuilder::take_without_sampling(context, fields, MaxTokens::Exact(0))?;
    match (classifier, label_token_ids.is_empty()) {
        (Some((model, _)), true) => builder.options.task = model.task(0),
        (Some(_), false) => return Err(FieldError::new("label_token_ids", "a classifier has labels of its own").into()),
        (None, true) => return Err(FieldError::missing("label_token_ids").into()),
        (None, false) => {
            server.check_generates()?;
            // The named tokens' logprobs come with one generated token, which is not used.
            builder.params.set_logprob_token_ids("label_token_ids", label_token_ids)?;
            (builder.params.logprobs, builder.options.max_tokens) = (Some(0), MaxTokens::Exact(1));
        }
    }
    let mut prompts: Vec<_> = match (query, items) {
        (TextOrIds::Text(query), PromptBatch::Texts(items)) => {
            let mut total = 0;
            let encode = |item: String| -> Result<_, ApiError> {
                let text = if item_first { item + &query } else { format!("{query}{item}") };
                builder.check_text_length("items", &text)?;
                let tokens = tokenizer.encode(&text, true).map_err(|error| FieldError::new("items", error))?;
                // Each item repeats the query, so a request that is too large must be refused before all are encoded.
                total += tokens.len();
                builder.check_length("items", tokens.len())?;
                check_size(server.limits(), "items", 1, total)?;
                Ok(tokens)
            };
            items.into_iter().map(encode).collect::<Result<_, _>>()?
        }
        (TextOrIds::Ids(query), PromptBatch::Ids(items)) => {
            server.sampling_context.check_ids("query", &query)?;
            let tokens = items.iter().map(|item| item.len() + query.len()).sum();
            check_size(server.limits(), "items", items.len(), tokens)?;
            budget::reserve_ahead(tokens * size_of::<u32>())?;
            let join = |item: Vec<u32>| if item_first { [&item[..], &query] } else { [&query[..], &item] }.concat();
            items.into_iter().map(join).collect()
        }
        _ => return Err(FieldError::new("items", "must be texts if `query` is one, and otherwise token ids").into()),
    };
    classifier.iter().for_each(|(model, _)| prompts.iter_mut().for_each(|tokens| model.drop_padding(tokens)));
    let rename = |name: String| if name == "max_tokens" { "items".into() } else { name };
    Ok(Checked {
        request: builder.build("score", "items", prompts).map_err(|error| error.renamed(rename))?,
        apply_softmax,
    })
}

pub async fn respond(
    context: RequestContext,
    Checked { request, apply_softmax }: Checked,
    form: ScoresForm,
) -> Result<Response, ApiError> {
    let labels = request.params.logprob_token_ids.len();
    context.account.charge(request.num_choices() * labels * size_of::<f32>())?;
    let (rows, mut outputs) = collect(context, &request).await?;
    outputs.usage.completion = 0;
    outputs.usage.reasoning = 0;
    let meta =
        ScoreMeta::new(if form == ScoresForm::Vllm { "list" } else { "scoring" }, Arc::clone(&request.id), &outputs);
    http_response::json_response(&outputs.context, move |writer| {
        let scores = rows.iter().map(|row| {
            let values = row.iter().map(|&value| as_written(value));
            match apply_softmax {
                true => softmax(values.collect()),
                false if labels > 0 => values.map(libm::exp).collect(),
                false => values.collect(),
            }
        });
        let first = |(index, scores): (usize, Vec<f64>)| FirstLabelScore { index, object: "score", score: scores[0] };
        match form {
            ScoresForm::Sglang => writer.json(&ItemScores { meta: &meta, scores: List::of(scores) }),
            ScoresForm::Vllm => {
                writer.json(&FirstLabelScores { meta: &meta, data: List::of(scores.enumerate().map(first)) })
            }
        }
    })
}
