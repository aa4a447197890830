//! Turns the engine's updates into an answer in OpenAI's format. A chunk of a stream is written from one update, and an
//! unstreamed answer in the same way from all of them.

use std::sync::Arc;

use axum::response::Response;

use super::http_response::OneVersion;
use super::json_writer::JsonBody;
use super::openai_format::{ChoicePart, ResponseFormat, ResponseHeader, ResponseOptions, ResponsePart};
use super::request_context::RequestContext;
use super::transcript::Transcript;
use super::usage::Usage;
use super::{ApiError, http_response};
use crate::engine::{FinishReason, OutputReceiver, Request, TokenOutput};

/// Dropping it, as axum does when the client leaves, cancels the request.
struct ResponseWriter<F: ResponseFormat> {
    context: RequestContext,
    header: Arc<ResponseHeader<F>>,
    outputs: OutputReceiver,
    n: usize,
    unfinished: usize,
    usage: Usage,
    /// That of the latest update.
    weight_version: Option<Arc<str>>,
    has_sent: bool,
}

pub async fn respond<F: ResponseFormat>(
    context: RequestContext,
    request: Request,
    options: ResponseOptions,
    format: F,
) -> Result<Response, ApiError> {
    let (id, params) = (Arc::clone(&request.id), Arc::clone(&request.params));
    let header = Arc::new(ResponseHeader {
        server: Arc::clone(&context.server),
        format,
        options,
        id,
        created: super::now(),
        params,
    });
    let choices = request.prompts.len() * request.n;
    context.account.charge(choices * 2 * (size_of::<ChoicePart<F::Processed>>() + size_of::<F::State>()))?;
    if options.stream {
        let states = (0..choices).map(|_| header.format.start()).collect();
        let writer = ResponseWriter::new(&context, &header, &request, context.start(request.clone())?);
        return Ok(http_response::streamed(Stream { writer, states, queued: None }, Stream::next));
    }
    let mut transcripts = header.transcripts(&context, &request)?;
    let (mut outputs, mut restarts) = (context.start(request.clone())?, 0);
    loop {
        // The logprobs of all prompts must come from the same weights.
        let needs_one_version = request.prompt_logprobs.is_some();
        if let Some(answer) =
            ResponseWriter::new(&context, &header, &request, outputs).collect(transcripts, needs_one_version).await?
        {
            return http_response::whole(&context, move |writer| writer.json(&answer.to_json()));
        }
        (transcripts, outputs) = (header.transcripts(&context, &request)?, context.restart(request.clone(), restarts)?);
        restarts += 1;
    }
}

impl<F> ResponseHeader<F> {
    fn transcript(&self, context: &RequestContext, guaranteed_tokens: usize) -> Result<Transcript, ApiError> {
        Transcript::new(&context.account, &self.params, self.options.trace, guaranteed_tokens)
    }

    fn transcripts(&self, context: &RequestContext, request: &Request) -> Result<Vec<Option<Transcript>>, ApiError> {
        let choices = 0..request.prompts.len() * request.n;
        choices
            .map(|choice| self.transcript(context, request.guaranteed_tokens(choice / request.n)).map(Some))
            .collect()
    }
}

impl<F: ResponseFormat> ResponseWriter<F> {
    fn new(
        context: &RequestContext,
        header: &Arc<ResponseHeader<F>>,
        request: &Request,
        outputs: OutputReceiver,
    ) -> Self {
        Self {
            context: context.clone(),
            header: Arc::clone(header),
            n: request.n,
            unfinished: request.prompts.len() * request.n,
            usage: Usage::new(request.prompt_tokens()),
            weight_version: None,
            has_sent: false,
            outputs,
        }
    }

    /// The next update, until all choices have finished.
    async fn next(&mut self) -> Result<Option<TokenOutput>, ApiError> {
        if self.unfinished == 0 {
            self.context.server.recorder.flush().await;
            return Ok(None);
        }
        let output = http_response::due(self.outputs.recv().await)?;
        if output.finish == Some(FinishReason::Shutdown) {
            return Err(ApiError::draining());
        }
        self.usage.count(&output, self.n);
        self.weight_version = Some(Arc::clone(&output.weight_version));
        self.unfinished -= usize::from(output.finish.is_some());
        Ok(Some(output))
    }

    fn message(&mut self, parts: Vec<ChoicePart<F::Processed>>, with_usage: bool) -> ResponsePart<F> {
        ResponsePart {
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
    ) -> Result<Option<ResponsePart<F>>, ApiError> {
        let (mut parts, mut version) = (Vec::with_capacity(transcripts.len()), OneVersion::default());
        while let Some(output) = self.next().await? {
            if needs_one_version && !version.admit(&output) {
                return Ok(None);
            }
            let (choice, format) = (output.choice, &self.header.format);
            transcripts[choice].as_mut().expect("a finished choice has no updates").push(output)?;
            if let Some(mut transcript) = transcripts[choice].take_if(|transcript| transcript.finish.is_some()) {
                parts.push(ChoicePart {
                    choice,
                    processed: format.process(&mut format.start(), choice, &mut transcript),
                    transcript,
                });
            }
        }
        parts.sort_unstable_by_key(|part| part.choice);
        Ok(Some(self.message(parts, true)))
    }
}

struct Stream<F: ResponseFormat> {
    writer: ResponseWriter<F>,
    /// For each choice, and none after the last chunk.
    states: Vec<F::State>,
    /// Waits while its choice's opening is sent.
    queued: Option<ChoicePart<F::Processed>>,
}

impl<F: ResponseFormat> Stream<F> {
    async fn next(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        let options = self.writer.header.options;
        let message = match self.next_part().await? {
            Some(part) => self.writer.message(vec![part], options.continuous_usage),
            None if options.include_usage && !std::mem::take(&mut self.states).is_empty() => {
                self.writer.message(Vec::new(), true)
            }
            None => return Ok(None),
        };
        Ok(Some((http_response::event(&self.writer.context, move |writer| writer.json(&message.to_json()))?, self)))
    }

    async fn next_part(&mut self) -> Result<Option<ChoicePart<F::Processed>>, ApiError> {
        if self.queued.is_some() {
            return Ok(self.queued.take());
        }
        let Some(output) = self.writer.next().await? else { return Ok(None) };
        let (ResponseWriter { header, context, .. }, choice) = (&self.writer, output.choice);
        let opening = output.prompt.as_ref().and_then(|_| header.format.opening());
        let mut transcript = header.transcript(context, 0)?;
        transcript.push(output)?;
        let part = ChoicePart {
            choice,
            processed: header.format.process(&mut self.states[choice], choice, &mut transcript),
            transcript,
        };
        let Some(processed) = opening else { return Ok(Some(part)) };
        self.queued = Some(part);
        Ok(Some(ChoicePart { choice, processed, transcript: header.transcript(context, 0)? }))
    }
}
