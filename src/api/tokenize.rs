//! `/tokenize`, `/detokenize` and `/tokenizer_info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::{Body, Check, ModelField};
use super::chat_input::{Conversation, take_conversation};
use super::json_writer::List;
use super::{ApiError, Server, compat, http_response};
use crate::fields::{FieldError, Fields, OneOrMany, wire};

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the fields")]
pub struct TokenizeRequest {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    input: TokenizeInput,
    #[schemars(flatten)]
    reports: TokenizeReports,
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
        /// `content` is llama-server's name, with which no special tokens are added by default.
        required prompt: String;
        optional add_special_tokens: bool = true;
    }
}

wire! {
    struct TokenizeReports {
        /// Return `token_strs`, which has each token as the vocabulary spells it.
        optional return_token_strs: bool = false;
        /// As in llama-server, let each of `tokens` be an object with `id` and `piece`.
        optional with_pieces: bool = false;
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: List<'a, Token<'a>>,
    token_strs: Option<List<'a, Option<String>>>,
}

/// A piece is a list of bytes if it is not UTF-8.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Token<'a> {
    Id(u32),
    Text { id: u32, piece: &'a str },
    Bytes { id: u32, piece: &'a [u8] },
}

fn encode(server: &Server, fields: &mut Fields) -> Result<(Vec<u32>, TokenizeReports), ApiError> {
    if let Some(content) = fields.take::<String>("content")? {
        fields.fill("prompt", content);
        fields.fill("add_special_tokens", false);
    }
    let tokens = match ["prompt", "messages"].map(|name| fields.get(name).is_some()) {
        [true, _] => {
            let PromptToTokenize { prompt, add_special_tokens } = PromptToTokenize::take(fields)?;
            let tokens = server.sampling_context.tokenizer.encode(&prompt, add_special_tokens);
            tokens.map_err(|error| FieldError::new("prompt", error))?
        }
        [_, true] => server.chat.render(take_conversation(fields, server.limits())?, fields)?.tokens()?,
        _ => return Err(FieldError::new("prompt", "this field or `messages` is required").into()),
    };
    Ok((tokens, TokenizeReports::take(fields)?))
}

pub async fn tokenize(body: Body) -> Result<Response, ApiError> {
    respond(body, |context, fields| {
        compat::translated(fields, &[compat::TOKENIZE, compat::CHAT], |fields| encode(context.server, fields))
    })
    .await
}

wire! {
    pub struct TextToEncode {
        required text: String;
    }
}

/// text-generation-webui's route. SillyTavern bans and biases every id that it returns, so none is added.
pub async fn encode_text(body: Body) -> Result<Response, ApiError> {
    respond(body, |context, fields| {
        let TextToEncode { text } = TextToEncode::take(fields)?;
        fields.set("content", text);
        encode(context.server, fields)
    })
    .await
}

async fn respond(mut body: Body, check: Check<(Vec<u32>, TokenizeReports)>) -> Result<Response, ApiError> {
    // SillyTavern sends this if no model is selected.
    body.context.placeholder_model = Some("undefined");
    let (context, (ids, reports)) = body.read(None, check).await?;
    let server = Arc::clone(&context.server);
    http_response::json_response(&context, move |writer| {
        let tokenizer = &server.sampling_context.tokenizer;
        let token = |&id: &u32| match reports.with_pieces.then(|| tokenizer.bytes(id)) {
            None => Token::Id(id),
            Some(bytes) => {
                str::from_utf8(bytes).map_or(Token::Bytes { id, piece: bytes }, |piece| Token::Text { id, piece })
            }
        };
        writer.json(&Tokenized {
            count: ids.len(),
            max_model_len: server.max_model_len(),
            tokens: List::of(ids.iter().map(token)),
            token_strs: reports.return_token_strs.then(|| List::of(ids.iter().map(|&id| tokenizer.id_to_token(id)))),
        })
    })
}

wire! {
    pub struct DetokenizeRequest includes ModelField {
        required tokens: Vec<u32>;
        optional skip_special_tokens: bool = false;
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized<'a> {
    prompt: &'a str,
    /// The same text, under llama-server's name.
    content: &'a str,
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
        Ok(text.map_err(|error| FieldError::new("tokens", error))?)
    };
    let (context, text) = body.read(Some("tokens"), check).await?;
    http_response::json_response(&context, move |writer| writer.json(&Detokenized { prompt: &text, content: &text }))
}

#[derive(Serialize, JsonSchema)]
pub struct TokenizerInfo {
    /// The class of transformers that this server's tokenizer is equivalent to.
    tokenizer_class: &'static str,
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
        tokenizer_class: "TokenizersBackend",
        eos_token,
        bos_token,
        pad_token,
        chat_template: config.chat_template("default").map(String::from),
    })
}
