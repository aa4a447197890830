//! Turns the engine's updates into an answer in OpenAI's format. A chunk of a stream is written from one update, and an
//! unstreamed answer in the same way from all of them.

use std::sync::Arc;

use axum::response::Response;

use super::envelope::{Format, Header, Message, Part, ReplyOptions};
use super::json::Document;
use super::output::OneVersion;
use super::request_context::RequestContext;
use super::transcript::Transcript;
use super::usage::Usage;
use super::{ApiError, output};
use crate::engine::{FinishReason, OutputReceiver, Request, TokenOutput};

/// Dropping it, as axum does when the client leaves, cancels the request.
struct Reply<F: Format> {
    call: RequestContext,
    header: Arc<Header<F>>,
    updates: OutputReceiver,
    samples: usize,
    unfinished: usize,
    usage: Usage,
    /// That of the latest update.
    weight_version: Option<Arc<str>>,
    has_sent: bool,
}

pub async fn respond<F: Format>(
    call: RequestContext,
    request: Request,
    options: ReplyOptions,
    format: F,
) -> Result<Response, ApiError> {
    let (id, params) = (Arc::clone(&request.id), Arc::clone(&request.params));
    let header =
        Arc::new(Header { server: Arc::clone(&call.server), format, options, id, created: super::now(), params });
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
    fn transcript(&self, call: &RequestContext, certain_tokens: usize) -> Result<Transcript, ApiError> {
        Transcript::new(&call.account, &self.params, self.options.trace, certain_tokens)
    }

    fn transcripts(&self, call: &RequestContext, request: &Request) -> Result<Vec<Option<Transcript>>, ApiError> {
        let choices = 0..request.prompts.len() * request.samples;
        choices
            .map(|choice| self.transcript(call, request.certain_tokens(choice / request.samples)).map(Some))
            .collect()
    }
}

impl<F: Format> Reply<F> {
    fn new(call: &RequestContext, header: &Arc<Header<F>>, request: &Request, updates: OutputReceiver) -> Self {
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
    async fn next(&mut self) -> Result<Option<TokenOutput>, ApiError> {
        if self.unfinished == 0 {
            self.call.server.recorder.flush().await;
            return Ok(None);
        }
        let update = output::due(self.updates.recv().await)?;
        if update.finish == Some(FinishReason::Shutdown) {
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
