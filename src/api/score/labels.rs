//! Scores labels of any length after one prompt. The prompt is computed once, and each label forks from it.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::body::CheckContext;
use crate::api::chat_input::take_conversation;
use crate::api::json_writer::List;
use crate::api::output_stream::OutputStream;
use crate::api::prompts::TextOrIds;
use crate::api::request_builder::{RequestBuilder, SchedulingFields};
use crate::api::request_context::RequestContext;
use crate::api::score_response::{ScoreMeta, as_written, softmax};
use crate::api::{ApiError, http_response};
use crate::engine::{MaxTokens, Request, Task};
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct LabelsRequest includes SchedulingFields {
        /// Either this or `messages`, a conversation as in chat completions, is required.
        optional prompt: TextOrIds;
        /// The continuations to score. Each is tokenized by itself, so one that starts a word needs its space.
        required labels: Vec<TextOrIds>;
        /// Whether a `prompt` that is text gets the tokenizer's special tokens.
        optional add_special_tokens: bool = true;
    }
}

#[derive(Serialize, JsonSchema)]
struct LabelScore<'a> {
    index: usize,
    label: &'a TextOrIds,
    /// The sum of `token_logprobs`, which are added as doubles from the first to the last.
    logprob: f64,
    /// The label's probability, divided by the sum of those of all labels.
    share: f64,
    token_ids: &'a [u32],
    token_logprobs: &'a [f32],
}

#[derive(Serialize, JsonSchema)]
pub struct LabelScores<'a> {
    #[serde(flatten)]
    meta: &'a ScoreMeta,
    /// In the order of `labels`.
    data: List<'a, LabelScore<'a>>,
}

pub struct Checked {
    request: Request,
    labels: Vec<TextOrIds>,
    tokens: Arc<[Vec<u32>]>,
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let (server, tokenizer) = (context.server, &context.server.sampling_context.tokenizer);
    server.check_generates()?;
    let conversation =
        fields.get("messages").is_some().then(|| take_conversation(fields, server.limits())).transpose()?;
    let rendered = conversation.map(|conversation| server.chat.render(conversation, fields)).transpose()?;
    let LabelsRequest { prompt, labels, add_special_tokens } = LabelsRequest::take(fields)?;
    server.limits().labels.check("labels", labels.len())?;
    let mut builder = RequestBuilder::take_without_sampling(context, fields, MaxTokens::Exact(0))?;

    // A new answer starts with the space that some tokenizers put before any text.
    let starts_answer = rendered.as_ref().is_some_and(|rendered| !rendered.is_continued);
    let (field, prompt) = match (prompt, rendered) {
        (Some(TextOrIds::Ids(ids)), None) => ("prompt", ids),
        (Some(TextOrIds::Text(text)), None) => {
            builder.check_text_length("prompt", &text)?;
            ("prompt", tokenizer.encode(&text, add_special_tokens).map_err(|error| FieldError::new("prompt", error))?)
        }
        (None, Some(rendered)) => {
            builder.check_text_length("messages", rendered.text())?;
            ("messages", rendered.tokens()?)
        }
        _ => return Err(FieldError::new("prompt", "either this field or `messages` is required, and not both").into()),
    };
    let encode = |(index, label): (usize, &TextOrIds)| -> Result<_, ApiError> {
        let (field, plain) = (format!("labels[{index}]"), |text: &str| tokenizer.encode(text, false));
        let tokens = match label {
            TextOrIds::Ids(ids) => Ok(ids.clone()),
            TextOrIds::Text(text) => {
                builder.check_text_length(&field, text)?;
                if starts_answer { plain(text) } else { tokenizer.encode_continuation(text, plain) }
            }
        };
        let tokens = tokens.map_err(|error| FieldError::new(&field, error))?;
        if tokens.is_empty() { Err(FieldError::new(field, "must have at least one token").into()) } else { Ok(tokens) }
    };
    let tokens: Arc<[Vec<u32>]> = labels.iter().enumerate().map(encode).collect::<Result<_, _>>()?;
    let longest = tokens.iter().map(Vec::len).max().ok_or_else(|| FieldError::new("labels", "must not be empty"))?;
    (builder.options.n, builder.options.max_tokens) = (tokens.len(), MaxTokens::Exact(longest));
    builder.options.task = Task::Labels(Arc::clone(&tokens));
    let rename = |name: String| if name == "max_tokens" { "labels".into() } else { name };
    let request = builder.build("score", field, vec![prompt]).map_err(|error| error.renamed(rename))?;
    Ok(Checked { request, labels, tokens })
}

pub async fn respond(
    context: RequestContext,
    Checked { request, labels, tokens }: Checked,
) -> Result<Response, ApiError> {
    context.account.charge(tokens.iter().map(|label| size_of::<Vec<f32>>() + label.len() * size_of::<f32>()).sum())?;
    let mut logprobs = Vec::from_iter(tokens.iter().map(|label| Vec::with_capacity(label.len())));
    let mut outputs = OutputStream::submit(context, vec![request.clone()])?;
    while let Some(output) = outputs.next_score().await? {
        if outputs.restart_if_weights_changed(&output)? {
            logprobs.iter_mut().for_each(Vec::clear);
        } else {
            logprobs[output.choice].extend(output.token.and_then(|token| Some(token.logprobs?.token.logprob)));
        }
    }
    let sums =
        Vec::from_iter(logprobs.iter().map(|own| own.iter().fold(0.0, |sum, &logprob| sum + as_written(logprob))));
    let (shares, meta) = (softmax(sums.clone()), ScoreMeta::new("score", Arc::clone(&request.id), &outputs));
    http_response::json_response(&outputs.context, move |writer| {
        let data = labels.iter().enumerate().map(|(index, label)| LabelScore {
            index,
            label,
            logprob: sums[index],
            share: shares[index],
            token_ids: &tokens[index],
            token_logprobs: &logprobs[index],
        });
        writer.json(&LabelScores { meta: &meta, data: List::of(data) })
    })
}
