//! `POST /v1/completions`.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::body::Body;
use super::generation::{Generation, GenerationFields, OutputLimit};
use super::reply::{Format, ReplyOptions, respond};
use super::{ApiError, Server};
use crate::engine::{Request, Update};
use crate::fields::{Fields, Invalid, wire};
use crate::sampling::Scores;
use crate::sampling::grammar::GrammarFields;
use crate::text::{Detokenizer, Encoded, Tokenizer};

const DEFAULT_MAX_TOKENS: usize = 16;

wire! {
    pub struct CompletionRequest includes GenerationFields, GrammarFields {
        required prompt: Prompts;
        /// 16 by default. 0 only scores the prompt.
        optional max_tokens: usize;
        /// How many of the best tokens are reported at each position, beside the chosen one.
        optional logprobs: usize;
        /// Put the prompt before the output, and score it too.
        optional echo: bool = false;
        optional add_special_tokens: bool = true;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string, a list of strings, a list of token ids or a list of such lists")]
pub enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

pub async fn complete(body: Body) -> Result<Response, ApiError> {
    let (call, (request, options, format)) = body.admit(check).await?;
    respond(call, request, options, format).await
}

fn check(server: &Server, fields: &mut Fields) -> Result<(Request, ReplyOptions, Completion), ApiError> {
    let tokenizer = &server.environment.tokenizer;
    let CompletionRequest { prompt, max_tokens, logprobs, echo, add_special_tokens } = CompletionRequest::take(fields)?;
    server.limits().logprobs.check("logprobs", logprobs.unwrap_or(0))?;
    let limit = OutputLimit { asked: max_tokens, default: DEFAULT_MAX_TOKENS };
    let mut generation = Generation::take(server, fields, limit)?;
    generation.program.logprobs = logprobs;
    generation.prompt_logprobs = logprobs.filter(|_| echo);
    generation.program.grammar = server.grammars.take(fields)?;

    let encode = |text: String| -> Result<_, ApiError> {
        generation.check_text_length(server, "prompt", &text)?;
        let invalid = |error| Invalid::new("prompt", error);
        if !echo {
            return Ok((tokenizer.encode(&text, add_special_tokens).map_err(invalid)?, None));
        }
        let Encoded { ids, offsets } = tokenizer.encode_with_offsets(&text, add_special_tokens).map_err(invalid)?;
        let is_whole = generation.dropped_tokens(ids.len()) == 0;
        Ok((ids, is_whole.then_some(Echo { text, offsets })))
    };
    let prompts: Vec<(Vec<u32>, Option<Echo>)> = match prompt {
        Prompts::Text(text) => vec![encode(text)?],
        Prompts::Texts(texts) => {
            server.limits().choices.check("prompt", texts.len())?;
            texts.into_iter().map(encode).collect::<Result<_, _>>()?
        }
        Prompts::Ids(ids) => vec![(ids, None)],
        Prompts::IdLists(lists) => lists.into_iter().map(|ids| (ids, None)).collect(),
    };
    let (prompts, written): (Vec<_>, Vec<_>) = prompts.into_iter().unzip();
    let (request, options) = generation.into_request(server, "cmpl", "prompt", prompts)?;

    let new_cursor = || Cursor {
        detokenizer: Detokenizer::default(),
        characters: 0,
        skip_special_tokens: request.text.skip_special_tokens,
    };
    let prompts = request.prompts.iter().zip(written).map(|(prompt, written)| {
        let echo = echo.then(|| written.unwrap_or_else(|| new_cursor().echo(tokenizer, &prompt.tokens)));
        (prompt.tokens.clone(), echo)
    });
    let format = Completion {
        tokenizer: Arc::clone(tokenizer),
        options,
        with_logprobs: logprobs.is_some(),
        samples: request.samples,
        prompts: prompts.collect(),
        cursors: (0..request.prompts.len() * request.samples).map(|_| new_cursor()).collect(),
    };
    Ok((request, options, format))
}

/// A prompt as text, and the character at which each of its tokens starts.
struct Echo {
    text: String,
    offsets: Vec<usize>,
}

/// Counts the characters of a choice's tokens. The choice's own text can lag, since stop strings hold it back.
struct Cursor {
    detokenizer: Detokenizer,
    characters: usize,
    skip_special_tokens: bool,
}

impl Cursor {
    /// Where the token starts, and the text that it completes.
    fn advance(&mut self, tokenizer: &Tokenizer, id: u32) -> (usize, String) {
        let is_skipped = self.skip_special_tokens && tokenizer.is_special(id);
        let text = self.detokenizer.push(if is_skipped { &[] } else { tokenizer.bytes(id) });
        let start = self.characters;
        self.characters += text.chars().count();
        (start, text)
    }

    fn echo(mut self, tokenizer: &Tokenizer, ids: &[u32]) -> Echo {
        let (offsets, text): (_, String) = ids.iter().map(|&id| self.advance(tokenizer, id)).unzip();
        Echo { text: text + &self.detokenizer.flush(), offsets }
    }
}

/// Token names with their logprobs, best first.
#[derive(JsonSchema)]
#[schemars(inline)]
struct TopLogprobs(#[schemars(with = "std::collections::HashMap<String, f32>")] Vec<(String, f32)>);

impl Serialize for TopLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, logprob)| (name, logprob)))
    }
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<TopLogprobs>>,
    text_offset: Vec<usize>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Content {
    text: String,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

struct Completion {
    tokenizer: Arc<Tokenizer>,
    options: ReplyOptions,
    with_logprobs: bool,
    samples: usize,
    prompts: Vec<(Vec<u32>, Option<Echo>)>,
    cursors: Vec<Cursor>,
}

impl Completion {
    fn add_entry(&self, logprobs: &mut Logprobs, id: u32, scores: Option<&Scores>, offset: usize) {
        let name = |id| self.options.token_name(&self.tokenizer, id);
        logprobs.tokens.push(name(id));
        logprobs.token_logprobs.push(scores.map(|scores| scores.token.logprob));
        logprobs.top_logprobs.push(scores.map(|scores| {
            let mut top: Vec<(String, f32)> = Vec::new();
            for entry in scores.best.iter().chain([&scores.token]) {
                let name = name(entry.id);
                if top.iter().all(|(known, _)| *known != name) {
                    top.push((name, entry.logprob));
                }
            }
            TopLogprobs(top)
        }));
        logprobs.text_offset.push(offset);
    }
}

impl Format for Completion {
    type Content = Content;
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn delta(&mut self, update: &Update) -> Content {
        let mut content = Content {
            text: String::new(),
            logprobs: self.with_logprobs.then(Logprobs::default),
            prompt_token_ids: None,
        };
        if let Some(report) = &update.prompt {
            let (ids, echo) = &self.prompts[update.choice / self.samples];
            content.prompt_token_ids = self.options.return_token_ids.then(|| ids.clone());
            if let Some(Echo { text, offsets }) = echo {
                content.text.clone_from(text);
                self.cursors[update.choice].characters = text.chars().count();
                if let Some(logprobs) = &mut content.logprobs {
                    let scores = std::iter::once(None).chain(report.scores.iter().map(Some));
                    ids.iter()
                        .zip(scores)
                        .zip(offsets)
                        .for_each(|((&id, scores), &offset)| self.add_entry(logprobs, id, scores, offset));
                }
            }
        }
        content.text += &update.text;
        if let (Some(logprobs), Some(token)) = (&mut content.logprobs, &update.token) {
            let (offset, _) = self.cursors[update.choice].advance(&self.tokenizer, token.id);
            self.add_entry(logprobs, token.id, token.scores.as_ref(), offset);
        }
        content
    }

    fn append(whole: &mut Content, delta: Content) {
        whole.text += &delta.text;
        if let (Some(whole), Some(more)) = (&mut whole.logprobs, delta.logprobs) {
            whole.tokens.extend(more.tokens);
            whole.token_logprobs.extend(more.token_logprobs);
            whole.top_logprobs.extend(more.top_logprobs);
            whole.text_offset.extend(more.text_offset);
        }
    }
}
