//! Turns the engine's outputs into a response in OpenAI's format. A stream's chunk is written from one output, and a
//! whole response is written in the same way from all of them.

use std::sync::Arc;

use axum::response::Response;

use super::choice_buffer::ChoiceBuffer;
use super::json_writer::JsonBody;
use super::openai_format::{ChoicePart, ResponseFormat, ResponseMeta, ResponseOptions, ResponsePart};
use super::output_stream::OutputStream;
use super::request_context::RequestContext;
use super::routed_experts::{RoutesBuffer, RoutesForm};
use super::usage::Usage;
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
    let (model, created) = (context.model_name(), super::now());
    let meta = Arc::new(ResponseMeta { server, model, format, options, request: request.clone(), created });
    if !options.stream {
        let response = collect(&context, meta).await?;
        return http_response::json_response(&context, move |writer| writer.json(&response.to_json()));
    }
    let states = (0..choices).map(|_| meta.format.start()).collect();
    let routes = (0..choices).map_while(|choice| meta.routes(choice).transpose()).map(|routes| routes.map(Some));
    let routes = routes.collect::<Result<_, _>>()?;
    let outputs = OutputStream::submit(context, vec![request])?;
    let chunks = Chunks { meta, outputs, states, routes, queued: None, has_sent: false };
    Ok(http_response::sse_response(chunks, Chunks::next))
}

impl<F> ResponseMeta<F> {
    fn buffer(&self, guaranteed_tokens: usize) -> Result<ChoiceBuffer, ApiError> {
        ChoiceBuffer::new(&self.request, self.options.trace, guaranteed_tokens)
    }

    /// SGLang's form has room only for the routes of the first choice.
    fn routes(&self, choice: usize) -> Result<Option<Box<RoutesBuffer>>, ApiError> {
        let requested = self.options.routes.filter(|routes| routes.form == RoutesForm::Vllm || choice == 0);
        Ok(requested.map(|requested| RoutesBuffer::new(requested, &self.request, choice)).transpose()?)
    }
}

async fn collect<F: ResponseFormat>(
    context: &RequestContext,
    meta: Arc<ResponseMeta<F>>,
) -> Result<ResponsePart<F>, ApiError> {
    let ResponseMeta { request, format, .. } = &*meta;
    let new_buffer = |choice| -> Result<_, ApiError> {
        let mut buffer = meta.buffer(request.guaranteed_tokens(choice))?;
        buffer.routes = meta.routes(choice)?;
        Ok(Some(buffer))
    };
    let new_buffers = || (0..request.num_choices()).map(new_buffer).collect::<Result<Vec<_>, _>>();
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
    let first = parts.first_mut();
    let sglext_routes = first.and_then(|part| part.buffer.routes.take_if(|routes| routes.form() == RoutesForm::Sglang));
    let (usage, timings, weight_version) = (Some(outputs.usage), Some(outputs.timings()), outputs.weight_version);
    Ok(ResponsePart { meta, parts, usage, timings, weight_version, is_first: true, sglext_routes })
}

/// The state of a streamed response.
struct Chunks<F: ResponseFormat> {
    meta: Arc<ResponseMeta<F>>,
    outputs: OutputStream,
    /// The format's state for each choice. It is emptied when the last chunk is sent.
    states: Vec<F::State>,
    /// The routes of the choices that return any, until they are sent.
    routes: Vec<Option<Box<RoutesBuffer>>>,
    /// A choice's first token, which waits while the chunk that opens the choice is sent.
    queued: Option<ChoicePart<F::Processed>>,
    has_sent: bool,
}

impl<F: ResponseFormat> Chunks<F> {
    async fn next(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        let options = self.meta.options;
        let part = self.next_part().await?;
        // As in SGLang, `sglext` has a chunk of its own between the choices and the usage.
        let sglext_routes = self.routes.first_mut().and_then(|routes| routes.take_if(|_| part.is_none()));
        let (parts, has_usage) = match part {
            Some(part) => (vec![part], options.continuous_usage),
            None if sglext_routes.is_some() => (Vec::new(), options.continuous_usage),
            None if options.include_usage && !std::mem::take(&mut self.states).is_empty() => (Vec::new(), true),
            None => return Ok(None),
        };
        let is_last = if options.include_usage {
            self.states.is_empty()
        } else {
            self.outputs.has_ended() && self.queued.is_none()
        };
        // The chunk that opens a choice comes before the token that is queued.
        let unsent_tokens = self.queued.as_ref().map_or(0, |part| part.buffer.ids.len());
        let usage = self.outputs.usage;
        let completion = usage.completion - unsent_tokens;
        let chunk = ResponsePart {
            timings: (is_last || options.timings_per_token).then(|| self.outputs.timings()),
            meta: Arc::clone(&self.meta),
            usage: has_usage.then_some(Usage { completion, reasoning: usage.reasoning.min(completion), ..usage }),
            weight_version: Arc::clone(&self.outputs.weight_version),
            is_first: !std::mem::replace(&mut self.has_sent, true),
            parts,
            sglext_routes,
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
        buffer.routes = self.routes.get_mut(choice).and_then(Option::take);
        buffer.push(output)?;
        // A chunk has routes only if it ends its choice, and if they belong in the choice.
        if let Some(routes) =
            buffer.routes.take_if(|routes| buffer.finish.is_none() || routes.form() != RoutesForm::Vllm)
        {
            self.routes[choice] = Some(routes);
        }
        let processed = meta.format.process(&mut self.states[choice], choice, &mut buffer);
        let part = ChoicePart { choice, processed, buffer };
        let Some(processed) = opening else { return Ok(Some(part)) };
        self.queued = Some(part);
        Ok(Some(ChoicePart { choice, processed, buffer: meta.buffer(0)? }))
    }
}
