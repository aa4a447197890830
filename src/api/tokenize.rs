//! `/tokenize`, `/detokenize` and `/tokenizer_info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::{Body, Check, ModelField};
use super::chat_input::{Conversation, take_conversation};
use super::{ApiError, Server, compat, http_response};
use crate::fields::{FieldError, Fields, OneOrMany, wire};

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the fields")]
pub struct TokenizeRequest {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    input: TokenizeInput,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the two groups that the route takes")]
enum TokenizeInput {
    Prompt(PromptToTokenize),
    Conversation(Conversation),
}

wire! {
    struct PromptToTokenize {
        required prompt: String;
        optional add_special_tokens: bool = true;
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

fn encode(server: &Server, fields: &mut Fields) -> Result<Tokenized, ApiError> {
    let tokens = match ["prompt", "messages"].map(|name| fields.get(name).is_some()) {
        [true, _] => {
            let PromptToTokenize { prompt, add_special_tokens } = PromptToTokenize::take(fields)?;
            let tokens = server.sampling_context.tokenizer.encode(&prompt, add_special_tokens);
            tokens.map_err(|error| FieldError::new("prompt", error))?
        }
        [_, true] => server.chat.render(take_conversation(fields, server.limits())?, fields)?.tokens()?,
        _ => return Err(FieldError::new("prompt", "this field or `messages` is required").into()),
    };
    Ok(Tokenized { count: tokens.len(), max_model_len: server.max_model_len(), tokens })
}

pub async fn tokenize(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        compat::translated(fields, &[compat::TOKENIZE, compat::CHAT], |fields| encode(context.server, fields))
    };
    let (context, response) = body.read(None, check).await?;
    http_response::json_response(&context, move |writer| writer.json(&response))
}

wire! {
    pub struct DetokenizeRequest includes ModelField {
        required tokens: Vec<u32>;
        optional skip_special_tokens: bool = false;
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: String,
}

pub async fn detokenize(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        let server = context.server;
        let DetokenizeRequest { tokens, skip_special_tokens } = DetokenizeRequest::take(fields)?;
        let tokens = match context.ids.take() {
            Some(OneOrMany::One(ids)) => ids,
            Some(OneOrMany::Many(_)) => return Err(FieldError::new("tokens", "must be one list of token ids").into()),
            None => tokens,
        };
        server.sampling_context.check_ids("tokens", &tokens)?;
        let text = server.sampling_context.tokenizer.decode(&tokens, skip_special_tokens);
        Ok(Detokenized { prompt: text.map_err(|error| FieldError::new("tokens", error))? })
    };
    let (context, response) = body.read(Some("tokens"), check).await?;
    http_response::json_response(&context, move |writer| writer.json(&response))
}

#[derive(Serialize, JsonSchema)]
pub struct TokenizerInfo {
    eos_token: Option<String>,
    bos_token: Option<String>,
    pad_token: Option<String>,
    chat_template: Option<String>,
}

pub async fn info(State(server): State<Arc<Server>>) -> Json<TokenizerInfo> {
    let config = &server.tokenizer_config;
    let [eos_token, bos_token, pad_token] =
        ["eos_token", "bos_token", "pad_token"].map(|name| config.special_token(name).map(String::from));
    Json(TokenizerInfo {
        eos_token,
        bos_token,
        pad_token,
        chat_template: config.chat_template("default").map(String::from),
    })
}
