//! `POST /v1/completions`.

use std::collections::HashSet;
use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::body::{Body, Check, CheckContext};
use super::choice_buffer::ChoiceBuffer;
use super::json_writer::List;
use super::openai_format::{ChoicePart, PromptReports, ResponseFields, ResponseFormat, ResponseOptions};
use super::openai_response::respond;
use super::prompt_logprobs::{self, PromptLogprobsField};
use super::prompts::{PromptBatch, Prompts};
use super::request_builder::{GenerationFields, RequestBuilder};
use super::token_reports::{NamedTokens, token_name};
use super::{ApiError, compat};
use crate::budget;
use crate::engine::{Request, check_size};
use crate::fields::{AtLeast, FieldError, Fields, wire};
use crate::sampling::Logprob;
use crate::sampling::grammar::{GrammarFields, Source};
use crate::text::{Detokenizer, Encoded, Tokenizer};

const DEFAULT_MAX_TOKENS: usize = 16;
/// Editors send this with a suffix. Only `/infill` applies it.
const TIME_LIMIT: &str = "t_max_predict_ms";

wire! {
    pub struct CompletionRequest includes GenerationFields, ResponseFields, GrammarFields, NamedTokens, PromptLogprobsField {
        required prompt: Prompts;
        /// The text that follows the output, for a model that can fill in the middle.
        optional suffix: String;
        /// The default is the server's, or else 16. 0 generates nothing, and -1 runs to the end of the context.
        optional max_tokens: i64, AtLeast(-1);
        /// How many of the most likely tokens are reported at each position, beside the sampled one.
        optional logprobs: usize;
        /// Put the prompt before the output. With `logprobs`, report the prompt's logprobs too.
        optional echo: bool = false;
        optional add_special_tokens: bool = true;
    }
}

pub const CHECK: Check<(Request, Completion)> = |context, fields| {
    compat::translated(fields, &[compat::SAMPLING, compat::COMPLETIONS], |fields| check(context, fields))
};

pub async fn complete(body: Body) -> Result<Response, ApiError> {
    let (context, (request, format)) = body.admit(Some("prompt"), CHECK).await?;
    respond(context, request, format.options, format).await
}

fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<(Request, Completion), ApiError> {
    let server = context.server;
    let (tokenizer, defaults) = (&server.sampling_context.tokenizer, &server.defaults.with_model);
    let is_from_editor = fields.get("suffix").is_some();
    compat::drop_if_off(fields, "suffix");
    let CompletionRequest { prompt, suffix, max_tokens, logprobs, echo, add_special_tokens } =
        CompletionRequest::take(fields)?;
    let ignores_time_limit = is_from_editor && fields.take_value(TIME_LIMIT).is_some();
    let (named, scoring) = (NamedTokens::take_if_any(fields)?, PromptLogprobsField::take_if_any(fields)?);
    server.limits().logprobs.check("logprobs", logprobs.unwrap_or(0))?;
    let max_tokens = defaults.max_tokens(max_tokens, DEFAULT_MAX_TOKENS);
    let mut builder = RequestBuilder::take(context, fields, defaults, max_tokens)?;
    if ignores_time_limit {
        fields.add_ignored(TIME_LIMIT);
    }
    let options = ResponseOptions::take(fields, &mut builder)?;
    named.apply(&mut builder.params, logprobs)?;
    builder.options.prompt_logprobs = builder.params.logprobs.filter(|_| echo);
    let prompt_logprobs = scoring.apply(&mut builder, options.stream)?;
    let source = Source::take(fields, server.limits())?;
    builder.set_grammar(&mut context.grammars, fields, source)?;

    let mut prompts = prompt.or_ids(context.ids.take()).into_batch();
    server.limits().choices.check("prompt", prompts.count())?;
    if let Some(suffix) = suffix {
        if echo || builder.options.truncate_to != usize::MAX {
            return Err(FieldError::new("suffix", "cannot go with `echo` or `truncate_prompt_tokens`").into());
        }
        prompts = PromptBatch::Ids(infill_prompts(&mut builder, prompts, &suffix, add_special_tokens)?);
    }

    let encode = |text: String| -> Result<_, ApiError> {
        builder.check_text_length("prompt", &text)?;
        let invalid = |error| FieldError::new("prompt", error);
        if !echo {
            return Ok((tokenizer.encode(&text, add_special_tokens).map_err(invalid)?, None));
        }
        let Encoded { ids, offsets } = tokenizer.encode_with_offsets(&text, add_special_tokens).map_err(invalid)?;
        let is_whole = ids.len() <= builder.options.truncate_to;
        Ok((ids, is_whole.then_some(Echo { text, offsets })))
    };
    let prompts: Vec<(Vec<u32>, Option<Echo>)> = match prompts {
        PromptBatch::Texts(texts) => texts.into_iter().map(encode).collect::<Result<_, _>>()?,
        PromptBatch::Ids(lists) => lists.into_iter().map(|ids| (ids, None)).collect(),
    };
    let (prompts, original): (Vec<_>, Vec<_>) = prompts.into_iter().unzip();
    let request = builder.build("cmpl", "prompt", prompts)?;

    let mut format = Completion {
        tokenizer: Arc::clone(tokenizer),
        options,
        logprobs: request.params.logprobs,
        prompt_logprobs,
        num_named: request.params.logprob_token_ids.len(),
        skip_special_tokens: request.options.text.skip_special_tokens,
        n: request.options.n,
        prompts: Vec::new(),
    };
    for (prompt, original) in request.prompts.iter().zip(original) {
        let detokenized = (echo && original.is_none()).then(|| format.start().echo(tokenizer, &prompt.tokens));
        format.prompts.push((Arc::clone(&prompt.tokens), original.or(detokenized.transpose()?)));
    }
    Ok((request, format))
}

/// Returns the prompts after which the model writes what belongs between each of `prefixes` and `suffix`.
fn infill_prompts(
    builder: &mut RequestBuilder,
    prefixes: PromptBatch,
    suffix: &str,
    add_bos: bool,
) -> Result<Vec<Vec<u32>>, ApiError> {
    let (infill, server) = (builder.set_infill("suffix")?, builder.server);
    builder.check_text_length("suffix", suffix)?;
    let suffix = infill.encode_suffix(suffix).map_err(|error| FieldError::new("suffix", error))?;
    check_size(server.limits(), "suffix", prefixes.count(), prefixes.count() * suffix.len())?;
    budget::reserve_ahead(prefixes.count() * size_of_val(&suffix[..]))?;
    let bos = if add_bos { server.sampling_context.tokenizer.special_frame()[0] } else { &[] };
    let frame = |prefix: Vec<u32>| [bos, &infill.frame(&prefix, &suffix)].concat();
    let encode = |text: String| {
        builder.check_text_length("prompt", &text)?;
        Ok(frame(infill.encode_prefix(&text).map_err(|error| FieldError::new("prompt", error))?))
    };
    match prefixes {
        PromptBatch::Texts(texts) => texts.into_iter().map(encode).collect(),
        PromptBatch::Ids(lists) => Ok(lists.into_iter().map(frame).collect()),
    }
}

/// A prompt as text, and the character offset of each of its tokens.
struct Echo {
    text: String,
    offsets: Vec<usize>,
}

/// Computes the character offsets of a choice's tokens. The choice's own text cannot be used for that, because the stop
/// matcher holds parts of it back.
pub struct Cursor {
    detokenizer: Detokenizer,
    characters: usize,
    skip_special_tokens: bool,
}

impl Cursor {
    /// Returns the token's offset, and the text that the token completes.
    fn advance(&mut self, tokenizer: &Tokenizer, id: u32) -> (usize, String) {
        let is_skipped = self.skip_special_tokens && tokenizer.is_special(id);
        let text = self.detokenizer.push(if is_skipped { &[] } else { tokenizer.bytes(id) });
        let start = self.characters;
        self.characters += text.chars().count();
        (start, text)
    }

    /// The special tokens are kept, as they are in a prompt that came as text.
    fn echo(mut self, tokenizer: &Tokenizer, ids: &[u32]) -> Result<Echo, ApiError> {
        self.skip_special_tokens = false;
        // A byte may become a three-byte replacement character, and the string's capacity may double as it grows.
        budget::reserve_ahead(ids.iter().map(|&id| size_of::<usize>() + 6 * tokenizer.bytes(id).len()).sum())?;
        let (offsets, text): (_, String) = ids.iter().map(|&id| self.advance(tokenizer, id)).unzip();
        Ok(Echo { text: text + &self.detokenizer.flush(), offsets })
    }
}

/// An echoed prompt and the output, which are written as one string without being joined.
struct Text<'a>(&'a str, &'a str);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}{}", self.0, self.1))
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

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs<'a> {
    tokens: List<'a, String>,
    token_logprobs: List<'a, Option<f32>>,
    top_logprobs: List<'a, Option<TopLogprobs>>,
    text_offset: List<'a, usize>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Content<'a> {
    #[schemars(with = "String")]
    text: Text<'a>,
    logprobs: Option<Logprobs<'a>>,
    #[serde(flatten)]
    prompt: PromptReports<'a>,
}

pub struct Completion {
    tokenizer: Arc<Tokenizer>,
    pub options: ResponseOptions,
    /// The numbers of top logprobs that the fields of these names ask for.
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    /// The number of `logprob_token_ids`.
    num_named: usize,
    skip_special_tokens: bool,
    n: usize,
    prompts: Vec<(Arc<Vec<u32>>, Option<Echo>)>,
}

impl Completion {
    /// The choice's prompt and its echo, if the buffer holds the choice's first output.
    fn prompt(&self, choice: usize, buffer: &ChoiceBuffer) -> Option<(&[u32], Option<&Echo>)> {
        let (ids, echo) = buffer.prompt.as_ref().map(|_| &self.prompts[choice / self.n])?;
        Some((ids, echo.as_ref()))
    }

    fn name(&self, id: u32) -> String {
        token_name(&self.tokenizer, id, self.options.tokens_as_ids)
    }

    fn top_logprobs(&self, (token, best): (Logprob, &[Logprob])) -> TopLogprobs {
        let mut seen = HashSet::new();
        // With `prompt_logprobs`, a prompt's position can have more top logprobs than `logprobs` asks for.
        let (top, named) = best.split_at(best.len() - self.num_named);
        let named = top
            .iter()
            .take(self.logprobs.unwrap_or(0))
            .chain(named)
            .chain([&token])
            .map(|entry| (self.name(entry.id), entry.logprob));
        TopLogprobs(named.filter(|(name, _)| seen.insert(name.clone())).collect())
    }
}

impl ResponseFormat for Completion {
    type State = Cursor;
    /// The character offset of each token, if logprobs were requested.
    type Processed = Vec<u32>;
    type Content<'a> = Content<'a>;
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn start(&self) -> Cursor {
        Cursor { detokenizer: Detokenizer::default(), characters: 0, skip_special_tokens: self.skip_special_tokens }
    }

    fn process(&self, cursor: &mut Cursor, choice: usize, buffer: &mut ChoiceBuffer) -> Vec<u32> {
        if self.logprobs.is_none() {
            return Vec::new();
        }
        if let Some((_, Some(echo))) = self.prompt(choice, buffer) {
            cursor.characters = echo.text.chars().count();
        }
        buffer.ids.iter().map(|&id| cursor.advance(&self.tokenizer, id).0 as u32).collect()
    }

    fn content<'a>(
        &'a self,
        ChoicePart { choice, buffer, processed: offsets }: &'a ChoicePart<Vec<u32>>,
    ) -> Content<'a> {
        let prompt = self.prompt(*choice, buffer);
        let (echoed_ids, echoed_text, echoed_offsets) = match prompt {
            Some((ids, Some(Echo { text, offsets }))) => (ids, &text[..], &offsets[..]),
            _ => Default::default(),
        };
        // The first token has no logprob. If the prompt was aborted, it is listed as far as its logprobs were computed.
        let listed = echoed_ids.len().min(1 + buffer.prompt_logprobs().count());
        let scores = || {
            let of_prompt = std::iter::once(None).chain(buffer.prompt_logprobs().map(Some)).take(listed);
            of_prompt.chain(buffer.logprobs().map(Some))
        };
        let logprobs = self.logprobs.map(|_| Logprobs {
            tokens: List::of(echoed_ids[..listed].iter().chain(&buffer.ids).map(|&id| self.name(id))),
            token_logprobs: List::of(scores().map(|scores| Some(scores?.0.logprob))),
            top_logprobs: List::of(scores().map(|scores| Some(self.top_logprobs(scores?)))),
            text_offset: List::of(
                echoed_offsets[..listed].iter().copied().chain(offsets.iter().map(|&at| at as usize)),
            ),
        });
        let options = self.options;
        let prompt = PromptReports {
            prompt_token_ids: options.or_null(prompt.filter(|_| options.return_token_ids).map(|(ids, _)| ids)),
            prompt_logprobs: options
                .or_null(self.prompt_logprobs.map(|count| prompt_logprobs::list(&self.tokenizer, buffer, count))),
            prompt_text: None,
        };
        Content { text: Text(echoed_text, &buffer.text), logprobs, prompt }
    }
}
