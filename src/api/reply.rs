//! Turns the engine's updates into a response. An unstreamed response is the sum of the chunks that a stream would
//! have.

use std::sync::Arc;

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::stream;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::ApiError;
use super::body::Call;
use super::output::{self, Usage, error_event};
use crate::engine::{Finish, Request, Update, Updates};
use crate::fields::{Fields, Invalid, wire};
use crate::sampling::{Program, Trace};
use crate::text::Tokenizer;

wire! {
    pub struct ReplyFields {
        /// Answer with server-sent events.
        optional stream: bool = false;
        optional stream_options: Fields as StreamOptions = Fields::default();
        optional return_token_ids: bool = false;
        /// Name every token in logprobs by its id.
        optional return_tokens_as_token_ids: bool = false;
    }
}

wire! {
    struct StreamOptions {
        /// Add a last chunk with the usage.
        optional include_usage: bool = false;
        /// Put the usage in every chunk.
        optional continuous_usage_stats: bool = false;
    }
}

#[derive(Clone, Copy)]
pub struct ReplyOptions {
    pub stream: bool,
    include_usage: bool,
    continuous_usage: bool,
    pub trace: bool,
    pub return_token_ids: bool,
    tokens_as_ids: bool,
}

impl ReplyOptions {
    pub fn take(fields: &mut Fields, program: &Program) -> Result<Self, Invalid> {
        let mut asked = ReplyFields::take(fields)?;
        let in_stream =
            StreamOptions::take(&mut asked.stream_options).map_err(|error| error.within("stream_options"))?;
        Ok(Self {
            include_usage: in_stream.include_usage,
            continuous_usage: in_stream.continuous_usage_stats,
            stream: asked.stream,
            trace: program.trace,
            return_token_ids: asked.return_token_ids,
            tokens_as_ids: asked.return_tokens_as_token_ids,
        })
    }

    /// A token as logprobs name it. Parts of a character are escaped, so that different tokens have different names.
    pub fn token_name(&self, tokenizer: &Tokenizer, id: u32) -> String {
        let bytes = tokenizer.bytes(id);
        match std::str::from_utf8(bytes) {
            _ if self.tokens_as_ids || bytes.is_empty() => format!("token_id:{id}"),
            Ok(text) => text.into(),
            Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
        }
    }
}

/// What is particular to a route's choices.
pub trait Format: Send + 'static {
    type Content: Serialize + Send;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// What a choice starts with, in a chunk of its own that goes out with its first token.
    fn opening(&self) -> Option<Self::Content> {
        None
    }

    /// What an update adds to its choice.
    fn delta(&mut self, update: &Update) -> Self::Content;
    fn append(whole: &mut Self::Content, delta: Self::Content);

    /// Turns the sum of a choice's deltas into its unstreamed form.
    fn conclude(_whole: &mut Self::Content) {}

    /// The `finish_reason` of a choice that ended before its length.
    fn stop_name(&self, _choice: usize) -> &'static str {
        "stop"
    }

    /// For the top of the response, or of its first chunk.
    fn take_prompt_token_ids(&mut self) -> Option<Vec<u32>> {
        None
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Choice")]
struct Choice<Content> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
    /// The stop string or stop token id that ended it.
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<Vec<Trace>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_mask: Option<Vec<Vec<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_logprobs: Option<Vec<f32>>,
}

/// Joins two lists that are both asked for or both not.
fn extend<T>(whole: &mut Option<Vec<T>>, more: Option<Vec<T>>) {
    if let (Some(whole), Some(more)) = (whole, more) {
        whole.extend(more);
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Response")]
pub struct Envelope<'a, Content> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<i128>,
    choices: Vec<Choice<Content>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<&'a Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

/// Dropping it, as axum does when the client leaves, cancels the request.
struct Reply<F: Format> {
    call: Call,
    format: F,
    options: ReplyOptions,
    updates: Updates,
    /// Waits while its choice's opening is sent.
    queued: Option<Choice<F::Content>>,
    id: Arc<str>,
    created: u64,
    /// Until it is sent.
    seed: Option<i128>,
    samples: usize,
    unfinished: usize,
    usage: Usage,
    program: Arc<Program>,
    /// That of the latest update.
    weight_version: Arc<str>,
}

pub async fn respond<F: Format>(
    call: Call,
    request: Request,
    options: ReplyOptions,
    format: F,
) -> Result<Response, ApiError> {
    let reply = Reply {
        id: Arc::clone(&request.id),
        created: super::now(),
        seed: Some(request.program.seed),
        samples: request.samples,
        unfinished: request.prompts.len() * request.samples,
        usage: Usage::new(request.prompt_tokens()),
        program: Arc::clone(&request.program),
        weight_version: Arc::default(),
        queued: None,
        updates: call.start(request)?,
        call,
        format,
        options,
    };
    if options.stream { Ok(reply.stream()) } else { reply.whole().await }
}

impl<F: Format> Reply<F> {
    /// The next piece of some choice, until all have finished.
    async fn next(&mut self) -> Result<Option<Choice<F::Content>>, ApiError> {
        if self.queued.is_some() {
            return Ok(self.queued.take());
        }
        if self.unfinished == 0 {
            self.call.server.recorder.flush().await;
            return Ok(None);
        }
        let update = output::due(self.updates.recv().await)?;
        self.usage.count(&update, self.samples);
        self.weight_version.clone_from(&update.weight_version);
        self.unfinished -= usize::from(update.finish.is_some());
        let opening = update.prompt.as_ref().and_then(|_| self.format.opening());
        let opening = opening.map(|content| self.piece(content, Update { choice: update.choice, ..Update::default() }));
        let content = self.format.delta(&update);
        self.queued = Some(self.piece(content, update));
        Ok(opening.or_else(|| self.queued.take()))
    }

    fn piece(&self, content: F::Content, update: Update) -> Choice<F::Content> {
        let Update { choice: index, mut token, finish, .. } = update;
        let mask = token.as_mut().and_then(|token| token.mask.take());
        let (sampling_mask, sampling_logprobs) =
            self.program.masks.map(|_| mask.into_iter().map(|mask| (mask.ids, mask.logprob)).unzip()).unzip();
        Choice {
            index,
            content,
            finish_reason: finish.as_ref().map(|finish| match finish {
                Finish::Length | Finish::Abort => finish.name(),
                _ => self.format.stop_name(index),
            }),
            sampling_mask,
            sampling_logprobs,
            stop_reason: match finish {
                Some(Finish::StopString(stop)) => stop.into(),
                Some(Finish::StopToken(id)) => id.into(),
                _ => Value::Null,
            },
            token_ids: self.options.return_token_ids.then(|| token.iter().map(|token| token.id).collect()),
            trace: self.options.trace.then(|| token.and_then(|token| token.trace).into_iter().collect()),
        }
    }

    fn envelope(
        &mut self,
        object: &'static str,
        choices: Vec<Choice<F::Content>>,
        with_usage: bool,
    ) -> Envelope<'_, F::Content> {
        Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.call.server.model_name,
            system_fingerprint: &self.call.server.fingerprint,
            weight_version: &self.weight_version,
            seed: self.seed.take(),
            choices,
            usage: with_usage.then_some(&self.usage),
            prompt_token_ids: self.format.take_prompt_token_ids(),
        }
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut choices: Vec<Option<Choice<F::Content>>> = (0..self.unfinished).map(|_| None).collect();
        while let Some(piece) = self.next().await? {
            match &mut choices[piece.index] {
                Some(whole) => {
                    F::append(&mut whole.content, piece.content);
                    (whole.finish_reason, whole.stop_reason) = (piece.finish_reason, piece.stop_reason);
                    extend(&mut whole.token_ids, piece.token_ids);
                    extend(&mut whole.trace, piece.trace);
                    extend(&mut whole.sampling_mask, piece.sampling_mask);
                    extend(&mut whole.sampling_logprobs, piece.sampling_logprobs);
                }
                empty => *empty = Some(piece),
            }
        }
        let mut choices: Vec<_> = choices.into_iter().flatten().collect();
        choices.iter_mut().for_each(|choice| F::conclude(&mut choice.content));
        let programs = vec![Arc::clone(&self.program)];
        output::whole(&self.envelope(F::OBJECT, choices, true), programs)
    }

    fn chunk(&mut self, choices: Vec<Choice<F::Content>>, with_usage: bool) -> Event {
        output::event(&self.envelope(F::CHUNK_OBJECT, choices, with_usage))
    }

    fn stream(self) -> Response {
        output::streamed(stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            match reply.next().await {
                Ok(Some(piece)) => Some((reply.chunk(vec![piece], reply.options.continuous_usage), Some(reply))),
                Ok(None) => reply.options.include_usage.then(|| (reply.chunk(Vec::new(), true), None)),
                Err(error) => Some((error_event(&error), None)),
            }
        }))
    }
}
