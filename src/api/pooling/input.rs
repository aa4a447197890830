//! Reads the inputs of embeddings and classification.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cl100k;
use crate::api::ApiError;
use crate::api::body::CheckContext;
use crate::api::chat_input::take_conversation;
use crate::api::pooling_model::PoolingModel;
use crate::api::prompts::{PromptBatch, Prompts};
use crate::api::request_builder::{RequestBuilder, SchedulingFields, TRUNCATION};
use crate::engine::{MaxTokens, Overflow, Request, check_size};
use crate::fields::{FieldError, Fields, wire};

wire! {
    pub struct PoolingFields includes SchedulingFields {
        /// Either this or `messages`, a conversation as in chat completions, is required.
        optional input: Prompts;
        /// One of the prompts that the model's files name, such as `query`. It is put before each text.
        optional prompt_name: String;
        /// Keep only this many tokens: an input's first ones and its end token, or a conversation's last ones. -1 keeps
        /// as many as fit.
        optional truncate_prompt_tokens: i64, TRUNCATION;
        /// Whether texts get the tokenizer's special tokens. They do by default.
        optional add_special_tokens: bool;
        /// Whose token ids `input` has. By default they are the model's, unless LangChain may have sent them.
        optional input_tokenizer: InputTokenizer;
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InputTokenizer {
    Model,
    Cl100kBase,
}

pub struct PoolingRequest {
    pub request: Request,
    /// How the input's token ids were read, if it had any.
    pub input_tokenizer: Option<InputTokenizer>,
}

/// `may_be_langchain` lets lists of ids be recognised as those of OpenAI's tokenizer.
pub fn take_request(
    context: &mut CheckContext,
    fields: &mut Fields,
    model: &PoolingModel,
    id_prefix: &str,
    may_be_langchain: bool,
) -> Result<PoolingRequest, ApiError> {
    let (server, mut start, mut input_tokenizer) = (context.server, 0, None);
    fields.refuse("truncation_side", &[json!(if fields.get("messages").is_some() { "left" } else { "right" })])?;
    let conversation =
        fields.get("messages").is_some().then(|| take_conversation(fields, server.limits())).transpose()?;
    fields.fill("add_generation_prompt", conversation.as_ref().map(|_| false));
    let rendered = conversation.map(|conversation| server.chat.render(conversation, fields)).transpose()?;
    let requested = PoolingFields::take(fields)?;
    let mut builder = RequestBuilder::take_without_sampling(context, fields, MaxTokens::Exact(0))?;
    let limit = model.max_tokens(server.max_model_len());
    let truncate_to = requested.truncate_prompt_tokens.map(|count| count.try_into().unwrap_or(limit));
    let field = if rendered.is_some() { "messages" } else { "input" };
    let check_length =
        |tokens: usize, cause: String| match truncate_to.map_or(tokens, |count| tokens.min(count)) > limit {
            true => Err(Overflow {
                field: field.into(),
                context: limit,
                prompt_tokens: tokens,
                cause: cause + "; see `truncate_prompt_tokens`",
            }),
            false => Ok(()),
        };
    let tokenizer = &server.sampling_context.tokenizer;
    let check_text = |text: &str| {
        let fewest = tokenizer.min_token_count(text);
        check_length(fewest, format!("an input has at least {fewest}"))
    };

    let input = requested.input.map(|input| input.or_ids(context.ids.take()));
    let may_be_langchain = may_be_langchain && matches!(input, Some(Prompts::IdLists(_)));
    let mut input = input.map(Prompts::into_batch);
    input.iter().try_for_each(|input| check_size(server.limits(), field, input.count(), 0))?;
    if let Some(PromptBatch::Ids(lists)) = &input {
        let detect = || {
            if may_be_langchain && cl100k::round_trips(lists) {
                InputTokenizer::Cl100kBase
            } else {
                InputTokenizer::Model
            }
        };
        if *input_tokenizer.insert(requested.input_tokenizer.unwrap_or_else(detect)) == InputTokenizer::Cl100kBase {
            input =
                Some(PromptBatch::Texts(lists.iter().map(|ids| cl100k::decode(field, ids)).collect::<Result<_, _>>()?));
        }
    }
    let mut prompts = match (input, rendered) {
        (Some(PromptBatch::Texts(texts)), None) => {
            let (prompt, invalid) =
                (model.input.prompt(requested.prompt_name.as_deref())?, |error| FieldError::new(field, error));
            let add_special_tokens = requested.add_special_tokens.unwrap_or(!model.input.format.omits_special_tokens);
            let encoder = model.input.texts(&server.chat, prompt, add_special_tokens).map_err(invalid)?;
            start = model.input.pooling_start(prompt, add_special_tokens).map_err(invalid)?;
            let encode = |text: String| -> Result<_, ApiError> {
                check_text(&text)?;
                let kept = truncate_to.map_or(&text[..], |count| tokenizer.prefix_with_tokens(&text, count.min(limit)));
                Ok(encoder.encode(kept, truncate_to.unwrap_or(usize::MAX)).map_err(invalid)?)
            };
            texts.into_iter().map(encode).collect::<Result<_, _>>()?
        }
        _ if requested.prompt_name.is_some() => {
            return Err(FieldError::new("prompt_name", "needs texts as the input").into());
        }
        (Some(PromptBatch::Ids(lists)), None) => lists,
        (None, Some(rendered)) => {
            check_text(rendered.text())?;
            vec![rendered.tokens()?]
        }
        _ => return Err(FieldError::new("input", "either this field or `messages` is required, and not both").into()),
    };
    for (index, tokens) in prompts.iter_mut().enumerate() {
        check_length(tokens.len(), format!("input {index} has {}", tokens.len()))?;
        if tokens.is_empty() {
            return Err(FieldError::new(field, format!("input {index} has no tokens")).into());
        }
        // Most models read the last token, so it stays: a conversation loses its start, as in chat completions.
        let kept = tokens.len().min(truncate_to.unwrap_or(usize::MAX));
        let [.., ending] = tokenizer.special_frame();
        let from_end = match field {
            "messages" => kept,
            _ if tokens.ends_with(ending) => ending.len().min(kept),
            _ => 0,
        };
        tokens.drain(kept - from_end..tokens.len() - from_end);
        model.drop_padding(tokens);
    }
    builder.options.task = model.task(start);
    Ok(PoolingRequest { request: builder.build(id_prefix, field, prompts)?, input_tokenizer })
}
