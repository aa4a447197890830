//! Turns the engine's updates into an answer in OpenAI's format. A chunk of a stream is written from one update, and an
//! unstreamed answer in the same way from all of them.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::body::Call;
use super::json::{Document, List};
use super::output::OneVersion;
use super::transcript::Transcript;
use super::usage::Usage;
use super::{ApiError, Server, output};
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
    trace: bool,
    pub return_token_ids: bool,
    tokens_as_ids: bool,
}

impl ReplyOptions {
    pub fn take(fields: &mut Fields, trace: bool) -> Result<Self, Invalid> {
        let mut asked = ReplyFields::take(fields)?;
        let in_stream =
            StreamOptions::take(&mut asked.stream_options).map_err(|error| error.within("stream_options"))?;
        fields.add_unread("stream_options", &asked.stream_options);
        Ok(Self {
            include_usage: in_stream.include_usage,
            continuous_usage: in_stream.continuous_usage_stats,
            stream: asked.stream,
            trace,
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
pub trait Format: Send + Sync + 'static {
    /// What it keeps of a choice from chunk to chunk.
    type State: Send;
    /// What it has worked out about a transcript.
    type Digest: Send + 'static;
    type Content<'a>: Serialize;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn start(&self) -> Self::State;

    /// What a streamed choice starts with, in a chunk of its own that goes out with its first token.
    fn opening(&self) -> Option<Self::Digest> {
        None
    }

    /// It may take the transcript's texts.
    fn digest(&self, state: &mut Self::State, choice: usize, transcript: &mut Transcript) -> Self::Digest;
    fn content<'a>(&'a self, part: &'a Part<Self::Digest>) -> Self::Content<'a>;

    /// The `finish_reason` of a choice that ended before its length.
    fn stop_name(_: &Self::Digest) -> &'static str {
        "stop"
    }

    /// For the top of the response, or of its first chunk.
    fn prompt_token_ids(&self) -> Option<&[u32]> {
        None
    }
}

/// A whole choice, or what a chunk adds to one.
pub struct Part<Digest> {
    pub choice: usize,
    pub transcript: Transcript,
    pub digest: Digest,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Choice")]
struct Choice<'a, Content> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    finish_reason: Option<&'static str>,
    /// The stop string, or the id from `stop_token_ids`, that ended it.
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a [Trace]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_mask: Option<List<'a, &'a [u32]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_logprobs: Option<List<'a, f32>>,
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
    choices: List<'a, Choice<'a, Content>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

/// What all chunks of an answer have in common.
struct Header<F> {
    server: Arc<Server>,
    format: F,
    options: ReplyOptions,
    id: Arc<str>,
    created: u64,
    program: Arc<Program>,
}

/// An unstreamed answer, or a chunk.
struct Message<F: Format> {
    header: Arc<Header<F>>,
    parts: Vec<Part<F::Digest>>,
    usage: Option<Usage>,
    weight_version: Arc<str>,
    is_first: bool,
}

impl<F: Format> Message<F> {
    fn choice<'a>(&'a self, part: &'a Part<F::Digest>) -> Choice<'a, F::Content<'a>> {
        let (Header { format, options, program, .. }, transcript) = (&*self.header, &part.transcript);
        let masks = || program.masks.map(|_| transcript.masks.iter());
        Choice {
            index: part.choice,
            content: format.content(part),
            finish_reason: transcript.finish.as_ref().map(|finish| match finish.name() {
                "stop" => F::stop_name(&part.digest),
                other => other,
            }),
            stop_reason: match &transcript.finish {
                Some(Finish::StopString(stop)) => stop.as_str().into(),
                Some(Finish::StopToken(id)) => (*id).into(),
                _ => Value::Null,
            },
            token_ids: options.return_token_ids.then_some(&transcript.ids),
            trace: options.trace.then_some(&transcript.traces),
            sampling_mask: masks().map(|masks| List::of(masks.map(|mask| &mask.ids[..]))),
            sampling_logprobs: masks().map(|masks| List::of(masks.map(|mask| mask.logprob))),
        }
    }

    fn envelope(&self) -> Envelope<'_, F::Content<'_>> {
        let Header { server, format, options, id, created, program } = &*self.header;
        Envelope {
            id,
            object: if options.stream { F::CHUNK_OBJECT } else { F::OBJECT },
            created: *created,
            model: &server.model_name,
            system_fingerprint: &server.fingerprint,
            weight_version: &self.weight_version,
            seed: self.is_first.then_some(program.seed),
            choices: List::of(self.parts.iter().map(|part| self.choice(part))),
            usage: self.usage,
            prompt_token_ids: format.prompt_token_ids().filter(|_| self.is_first),
        }
    }
}

/// Dropping it, as axum does when the client leaves, cancels the request.
struct Reply<F: Format> {
    call: Call,
    header: Arc<Header<F>>,
    updates: Updates,
    samples: usize,
    unfinished: usize,
    usage: Usage,
    /// That of the latest update.
    weight_version: Option<Arc<str>>,
    has_sent: bool,
}

pub async fn respond<F: Format>(
    call: Call,
    request: Request,
    options: ReplyOptions,
    format: F,
) -> Result<Response, ApiError> {
    let (id, program) = (Arc::clone(&request.id), Arc::clone(&request.program));
    let header =
        Arc::new(Header { server: Arc::clone(&call.server), format, options, id, created: super::now(), program });
    let choices = request.prompts.len() * request.samples;
    call.account.charge(choices * 2 * (size_of::<Part<F::Digest>>() + size_of::<F::State>()))?;
    if options.stream {
        let states = (0..choices).map(|_| header.format.start()).collect();
        let reply = Reply::new(&call, &header, &request, call.start(request.clone())?);
        return Ok(output::streamed(Stream { reply, states, queued: None }, Stream::next));
    }
    let mut transcripts = header.transcripts(&call, &request)?;
    let (mut updates, mut restarts) = (call.start(request.clone())?, 0);
    loop {
        // The logprobs of all prompts must come from the same weights.
        let needs_one_version = request.prompt_logprobs.is_some();
        if let Some(answer) =
            Reply::new(&call, &header, &request, updates).collect(transcripts, needs_one_version).await?
        {
            return output::whole(&call, move |writer| writer.json(&answer.envelope()));
        }
        (transcripts, updates) = (header.transcripts(&call, &request)?, call.restart(request.clone(), restarts)?);
        restarts += 1;
    }
}

impl<F> Header<F> {
    fn transcript(&self, call: &Call, certain_tokens: usize) -> Result<Transcript, ApiError> {
        Transcript::new(&call.account, &self.program, self.options.trace, certain_tokens)
    }

    fn transcripts(&self, call: &Call, request: &Request) -> Result<Vec<Option<Transcript>>, ApiError> {
        let choices = 0..request.prompts.len() * request.samples;
        choices
            .map(|choice| self.transcript(call, request.certain_tokens(choice / request.samples)).map(Some))
            .collect()
    }
}

impl<F: Format> Reply<F> {
    fn new(call: &Call, header: &Arc<Header<F>>, request: &Request, updates: Updates) -> Self {
        Self {
            call: call.clone(),
            header: Arc::clone(header),
            samples: request.samples,
            unfinished: request.prompts.len() * request.samples,
            usage: Usage::new(request.prompt_tokens()),
            weight_version: None,
            has_sent: false,
            updates,
        }
    }

    /// The next update, until all choices have finished.
    async fn next(&mut self) -> Result<Option<Update>, ApiError> {
        if self.unfinished == 0 {
            self.call.server.recorder.flush().await;
            return Ok(None);
        }
        let update = output::due(self.updates.recv().await)?;
        if update.finish == Some(Finish::Shutdown) {
            return Err(ApiError::draining());
        }
        self.usage.count(&update, self.samples);
        self.weight_version = Some(Arc::clone(&update.weight_version));
        self.unfinished -= usize::from(update.finish.is_some());
        Ok(Some(update))
    }

    fn message(&mut self, parts: Vec<Part<F::Digest>>, with_usage: bool) -> Message<F> {
        Message {
            header: Arc::clone(&self.header),
            usage: with_usage.then_some(self.usage),
            weight_version: self.weight_version.clone().unwrap_or_default(),
            is_first: !std::mem::replace(&mut self.has_sent, true),
            parts,
        }
    }

    /// The unstreamed answer, or `None` if it `needs_one_version` and the weights have changed.
    async fn collect(
        mut self,
        mut transcripts: Vec<Option<Transcript>>,
        needs_one_version: bool,
    ) -> Result<Option<Message<F>>, ApiError> {
        let (mut parts, mut version) = (Vec::with_capacity(transcripts.len()), OneVersion::default());
        while let Some(update) = self.next().await? {
            if needs_one_version && !version.admit(&update) {
                return Ok(None);
            }
            let (choice, format) = (update.choice, &self.header.format);
            transcripts[choice].as_mut().expect("a finished choice has no updates").push(update)?;
            if let Some(mut transcript) = transcripts[choice].take_if(|transcript| transcript.finish.is_some()) {
                parts.push(Part {
                    choice,
                    digest: format.digest(&mut format.start(), choice, &mut transcript),
                    transcript,
                });
            }
        }
        parts.sort_unstable_by_key(|part| part.choice);
        Ok(Some(self.message(parts, true)))
    }
}

struct Stream<F: Format> {
    reply: Reply<F>,
    /// For each choice, and none after the last chunk.
    states: Vec<F::State>,
    /// Waits while its choice's opening is sent.
    queued: Option<Part<F::Digest>>,
}

impl<F: Format> Stream<F> {
    async fn next(mut self) -> Result<Option<(Document, Self)>, ApiError> {
        let options = self.reply.header.options;
        let message = match self.next_part().await? {
            Some(part) => self.reply.message(vec![part], options.continuous_usage),
            None if options.include_usage && !std::mem::take(&mut self.states).is_empty() => {
                self.reply.message(Vec::new(), true)
            }
            None => return Ok(None),
        };
        Ok(Some((output::event(&self.reply.call, move |writer| writer.json(&message.envelope()))?, self)))
    }

    async fn next_part(&mut self) -> Result<Option<Part<F::Digest>>, ApiError> {
        if self.queued.is_some() {
            return Ok(self.queued.take());
        }
        let Some(update) = self.reply.next().await? else { return Ok(None) };
        let (Reply { header, call, .. }, choice) = (&self.reply, update.choice);
        let opening = update.prompt.as_ref().and_then(|_| header.format.opening());
        let mut transcript = header.transcript(call, 0)?;
        transcript.push(update)?;
        let part = Part {
            choice,
            digest: header.format.digest(&mut self.states[choice], choice, &mut transcript),
            transcript,
        };
        let Some(digest) = opening else { return Ok(Some(part)) };
        self.queued = Some(part);
        Ok(Some(Part { choice, digest, transcript: header.transcript(call, 0)? }))
    }
}
