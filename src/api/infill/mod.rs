//! `POST /infill`, in llama-server's format.

mod cutoff;
mod input;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::response::Response;
use cutoff::Cutoff;
use input::{Checked, InfillRequest};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::body::{Body, Check};
use super::http_response::{event_stream, json_response, sse_event, sse_events};
use super::json_writer::{JsonBody, List};
use super::output_stream::OutputStream;
use super::route::Route;
use super::{ApiError, compat};
use crate::engine::{ControlCommand, FinishReason, TokenOutput};
use crate::fields::OneOrMany;

/// A whole suggestion, or what a chunk adds to one. With `response_fields`, only those are present.
#[derive(Serialize, JsonSchema)]
#[schemars(extend("required" = []))]
struct Suggestion<'a> {
    index: usize,
    content: &'a str,
    /// Whether the suggestion has ended.
    stop: bool,
    /// `none`, `eos`, `word`, `limit` or `abort`.
    stop_type: &'static str,
    stopping_word: &'a str,
    /// Whether files of `input_extra` were left out.
    truncated: bool,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    tokens_cached: usize,
    timings: Timings,
    id: &'a str,
    model: &'a str,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    seed: i128,
}

#[derive(Serialize, JsonSchema)]
struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
}

impl Timings {
    fn new(cache_n: usize, (prompt_n, prompt_time): (usize, Duration), (predicted_n, time): (usize, Duration)) -> Self {
        let rates = |tokens: usize, time: Duration| {
            let milliseconds = time.as_secs_f64() * 1e3;
            let per_second = if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() };
            [milliseconds, milliseconds / tokens.max(1) as f64, per_second]
        };
        let [prompt_ms, prompt_per_token_ms, prompt_per_second] = rates(prompt_n, prompt_time);
        let [predicted_ms, predicted_per_token_ms, predicted_per_second] = rates(predicted_n, time);
        Self {
            cache_n,
            prompt_n,
            prompt_ms,
            prompt_per_token_ms,
            prompt_per_second,
            predicted_n,
            predicted_ms,
            predicted_per_token_ms,
            predicted_per_second,
        }
    }
}

#[derive(Clone)]
struct Choice {
    cutoff: Cutoff,
    /// The text that has not been sent yet.
    text: String,
    tokens: usize,
    /// When the first output and the latest one came, from the start of the request.
    times: Option<[Duration; 2]>,
    finish: Option<FinishReason>,
}

struct Generation {
    checked: Checked,
    outputs: OutputStream,
    choices: Vec<Choice>,
    start: Instant,
}

impl Generation {
    /// Reads outputs until a choice has got further, and returns its index. `None` means that all have ended.
    async fn advance(&mut self) -> Result<Option<usize>, ApiError> {
        while self.choices.iter().any(|choice| choice.finish.is_none())
            && let Some(TokenOutput { choice: index, token, text, finish, .. }) = self.outputs.next().await?
        {
            let (choice, now, request) = (&mut self.choices[index], self.start.elapsed(), &self.checked.request);
            if choice.finish.is_some() {
                continue;
            }
            let [first, _] = *choice.times.insert([choice.times.map_or(now, |[first, _]| first), now]);
            let end = choice.cutoff.push(&text, now - first);
            if !self.checked.stream {
                // The text is kept in a string whose capacity may double, and copied when the response is written.
                request.account.charge(3 * text.len())?;
            }
            choice.text += &text[..end.unwrap_or(text.len())];
            choice.tokens += usize::from(token.is_some());
            choice.finish = end.map(|_| FinishReason::Length).or(finish);
            if end.is_some() {
                self.outputs.context.server.engine.control(ControlCommand::AbortChoice(Arc::clone(&request.id), index));
            }
            return Ok(Some(index));
        }
        Ok(None)
    }

    /// Takes a choice's unsent text, and returns it with the fields that the client wants.
    fn take_suggestion(&mut self, index: usize) -> Value {
        let content = std::mem::take(&mut self.choices[index].text);
        let Self { checked: Checked { request, is_truncated, response_fields, .. }, outputs, choices, .. } = self;
        let (Choice { tokens, times, finish, .. }, usage) = (&choices[index], outputs.usage);
        let (stop_type, stopping_word) = match finish {
            None => ("none", ""),
            Some(FinishReason::End | FinishReason::StopToken(_)) => ("eos", ""),
            Some(FinishReason::StopString(word)) => ("word", word.as_str()),
            Some(FinishReason::Length) => ("limit", ""),
            Some(FinishReason::Abort | FinishReason::Shutdown) => ("abort", ""),
        };
        let [first, latest] = times.unwrap_or_default();
        let whole = json!(Suggestion {
            index,
            content: &content,
            stop: finish.is_some(),
            stop_type,
            stopping_word,
            truncated: *is_truncated,
            tokens_predicted: *tokens,
            tokens_evaluated: usage.prompt,
            tokens_cached: usage.cached,
            timings: Timings::new(usage.cached, (usage.prompt - usage.cached, first), (*tokens, latest - first)),
            id: &request.id,
            model: &outputs.context.model_name(),
            system_fingerprint: &outputs.context.server.fingerprint,
            weight_version: &outputs.weight_version,
            seed: request.params.seed,
        });
        let pick = |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        if response_fields.is_empty() { whole } else { response_fields.iter().filter_map(pick).collect() }
    }

    async fn next_chunk(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        let Some(index) = self.advance().await? else { return Ok(None) };
        let chunk = self.take_suggestion(index);
        Ok(Some((sse_event(&self.outputs.context, move |writer| writer.json(&chunk))?, self)))
    }
}

/// The memory of a [`Suggestion`] as a JSON tree, without its text.
const SUGGESTION_BYTES: usize = 4 << 10;

pub fn route() -> Route {
    Route::post("/infill", infill, "Fill in the middle of a file, in llama-server's format")
        .with_request::<InfillRequest>()
        .with_response::<OneOrMany<Suggestion>>()
        .streams()
}

async fn infill(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> =
        |context, fields| compat::translated(fields, &[compat::SAMPLING], |fields| input::check(context, fields));
    let (context, checked) = body.admit(None, check).await?;
    let count = checked.request.num_choices();
    context.account.charge(count * SUGGESTION_BYTES)?;
    let choice = Choice { cutoff: checked.cutoff.clone(), text: String::new(), tokens: 0, times: None, finish: None };
    let (start, outputs) = (Instant::now(), OutputStream::submit(context, vec![checked.request.clone()])?);
    let mut generation = Generation { checked, outputs, choices: vec![choice; count], start };
    if generation.checked.stream {
        return Ok(event_stream(sse_events(generation, Generation::next_chunk)));
    }
    while generation.advance().await?.is_some() {}
    let suggestions = Vec::from_iter((0..count).map(|index| generation.take_suggestion(index)));
    json_response(&generation.outputs.context, move |writer| match &suggestions[..] {
        [only] => writer.json(only),
        all => writer.json(&List::of(all)),
    })
}
