//! Turns the engine's outputs into a response in OpenAI's format. A stream's chunk is written from one output, and a
//! whole response is written in the same way from all of them.

use std::sync::Arc;

use axum::response::Response;

use super::choice_buffer::ChoiceBuffer;
use super::json_writer::JsonBody;
use super::openai_format::{ChoicePart, ResponseFormat, ResponseMeta, ResponseOptions, ResponsePart};
use super::output_stream::OutputStream;
use super::request_context::RequestContext;
use super::{ApiError, http_response};
use crate::engine::Request;

pub async fn respond<F: ResponseFormat>(
    context: RequestContext,
    request: Request,
    options: ResponseOptions,
    format: F,
) -> Result<Response, ApiError> {
    let (server, choices) = (Arc::clone(&context.server), request.num_choices());
    context.account.charge(choices * 2 * (size_of::<ChoicePart<F::Processed>>() + size_of::<F::State>()))?;
    let meta = Arc::new(ResponseMeta { server, format, options, request: request.clone(), created: super::now() });
    if !options.stream {
        let response = collect(&context, meta).await?;
        return http_response::json_response(&context, move |writer| writer.json(&response.to_json()));
    }
    let states = (0..choices).map(|_| meta.format.start()).collect();
    let outputs = OutputStream::submit(context, vec![request])?;
    Ok(http_response::sse_response(Chunks { meta, outputs, states, queued: None, has_sent: false }, Chunks::next))
}

impl<F> ResponseMeta<F> {
    fn buffer(&self, guaranteed_tokens: usize) -> Result<ChoiceBuffer, ApiError> {
        ChoiceBuffer::new(&self.request, self.options.trace, guaranteed_tokens)
    }
}

async fn collect<F: ResponseFormat>(
    context: &RequestContext,
    meta: Arc<ResponseMeta<F>>,
) -> Result<ResponsePart<F>, ApiError> {
    let ResponseMeta { request, format, .. } = &*meta;
    let new_buffers = || -> Result<Vec<_>, _> {
        (0..request.num_choices()).map(|choice| meta.buffer(request.guaranteed_tokens(choice)).map(Some)).collect()
    };
    // The buffers reserve their memory before the engine does any work.
    let (mut buffers, mut parts) = (new_buffers()?, Vec::with_capacity(request.num_choices()));
    let mut outputs = OutputStream::submit(context.clone(), vec![request.clone()])?;
    while let Some(output) = outputs.next().await? {
        if request.options.prompt_logprobs.is_some() && outputs.restart_if_weights_changed(&output)? {
            parts.clear();
            buffers.clear();
            buffers = new_buffers()?;
            continue;
        }
        let choice = output.choice;
        buffers[choice].as_mut().expect("a finished choice has no outputs").push(output)?;
        if let Some(mut buffer) = buffers[choice].take_if(|buffer| buffer.finish.is_some()) {
            let processed = format.process(&mut format.start(), choice, &mut buffer);
            parts.push(ChoicePart { choice, processed, buffer });
        }
    }
    parts.sort_unstable_by_key(|part| part.choice);
    Ok(ResponsePart { meta, parts, usage: Some(outputs.usage), weight_version: outputs.weight_version, is_first: true })
}

/// The state of a streamed response.
struct Chunks<F: ResponseFormat> {
    meta: Arc<ResponseMeta<F>>,
    outputs: OutputStream,
    /// The format's state for each choice. It is emptied when the last chunk is sent.
    states: Vec<F::State>,
    /// A choice's first token, which waits while the chunk that opens the choice is sent.
    queued: Option<ChoicePart<F::Processed>>,
    has_sent: bool,
}

impl<F: ResponseFormat> Chunks<F> {
    async fn next(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        let options = self.meta.options;
        let (parts, has_usage) = match self.next_part().await? {
            Some(part) => (vec![part], options.continuous_usage),
            None if options.include_usage && !std::mem::take(&mut self.states).is_empty() => (Vec::new(), true),
            None => return Ok(None),
        };
        let chunk = ResponsePart {
            meta: Arc::clone(&self.meta),
            usage: has_usage.then_some(self.outputs.usage),
            weight_version: Arc::clone(&self.outputs.weight_version),
            is_first: !std::mem::replace(&mut self.has_sent, true),
            parts,
        };
        Ok(Some((http_response::sse_event(&self.outputs.context, move |writer| writer.json(&chunk.to_json()))?, self)))
    }

    async fn next_part(&mut self) -> Result<Option<ChoicePart<F::Processed>>, ApiError> {
        if self.queued.is_some() {
            return Ok(self.queued.take());
        }
        let Some(output) = self.outputs.next().await? else { return Ok(None) };
        let (meta, choice) = (&self.meta, output.choice);
        let opening = output.prompt.as_ref().and_then(|_| meta.format.opening());
        let mut buffer = meta.buffer(0)?;
        buffer.push(output)?;
        let processed = meta.format.process(&mut self.states[choice], choice, &mut buffer);
        let part = ChoicePart { choice, processed, buffer };
        let Some(processed) = opening else { return Ok(Some(part)) };
        self.queued = Some(part);
        Ok(Some(ChoicePart { choice, processed, buffer: meta.buffer(0)? }))
    }
}
