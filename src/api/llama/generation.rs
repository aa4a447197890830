//! Turns the engine's outputs into llama-server's answers: one object for each choice, or a stream of chunks.

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::cutoff::Cutoff;
use super::options::Checked;
use super::props::generation_settings;
use crate::api::ApiError;
use crate::api::body::{Body, Check};
use crate::api::choice_buffer::ChoiceBuffer;
use crate::api::http_response::{event_stream, json_response, sse_event, sse_events};
use crate::api::json_writer::{JsonBody, List};
use crate::api::output_stream::OutputStream;
use crate::api::timings::Timings;
use crate::api::token_reports::TokenReports;
use crate::engine::{ControlCommand, FinishReason};
use crate::fields::value_bytes;
use crate::sampling::Logprob;

/// The memory of a [`Summary`] as a JSON tree, without its text and the settings.
const SUMMARY_BYTES: usize = 4 << 10;

/// A whole answer, or what a chunk adds to one. With `response_fields`, only those are present.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "LlamaAnswer", extend("required" = []))]
pub struct Answer<'a> {
    #[serde(flatten)]
    #[schemars(with = "Summary")]
    summary: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<List<'a, Probability<'a>>>,
    /// The prompt's tokens as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
    #[serde(flatten)]
    reports: TokenReports<'a>,
}

/// The fields whose size does not grow with the number of tokens, and the text.
#[derive(Serialize, JsonSchema)]
struct Summary<'a> {
    index: usize,
    content: &'a str,
    /// Whether the answer has ended.
    stop: bool,
    /// Always -1, since there are no slots.
    id_slot: i8,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(flatten)]
    ending: Option<Ending<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct Ending<'a> {
    /// `eos`, `word`, `limit` or `abort`.
    stop_type: &'static str,
    stopping_word: &'a str,
    /// Whether files of `input_extra`, or tokens past `truncate_prompt_tokens`, were left out.
    truncated: bool,
    has_new_line: bool,
    /// The prompt's tokens that came from the cache.
    tokens_cached: usize,
    generation_settings: &'a Value,
    id: &'a str,
    model: &'a str,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    seed: i128,
}

/// A token has `logprob` and `top_logprobs`, or with `post_sampling_probs` it has `prob` and `top_probs`.
#[derive(Serialize, JsonSchema)]
struct Probability<'a> {
    id: u32,
    /// The token's bytes, as far as they are UTF-8.
    token: &'a str,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    logprob: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Probability<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prob: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_probs: Option<Vec<Probability<'a>>>,
}

/// What an [`Answer`] is written from.
struct Part {
    checked: Arc<Checked>,
    index: usize,
    summary: Value,
    buffer: ChoiceBuffer,
    is_last: bool,
}

impl Part {
    fn answer(&self) -> Answer<'_> {
        let Checked { request, options, returns_traces, .. } = &*self.checked;
        let names = &options.response_fields;
        let is_wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
        let has_probabilities =
            options.n_probs > 0 && is_wanted("completion_probabilities") && !(options.stream && self.is_last);
        let probabilities = || List::of(self.buffer.logprobs().map(|(token, top)| self.probability(token, Some(top))));
        let prompt = &request.prompts[self.index / request.options.n].tokens;
        let decode_prompt = || request.params.context.tokenizer.decode(prompt, false).ok();
        Answer {
            summary: &self.summary,
            tokens: is_wanted("tokens").then_some(if options.stream || options.return_tokens {
                &self.buffer.ids
            } else {
                &[]
            }),
            completion_probabilities: has_probabilities.then(probabilities),
            prompt: (self.is_last && is_wanted("prompt")).then(decode_prompt).flatten(),
            reports: TokenReports::new(request, &self.buffer, false, *returns_traces),
        }
    }

    fn probability(&self, Logprob { id, logprob }: Logprob, top: Option<&[Logprob]>) -> Probability<'_> {
        let bytes = self.checked.request.params.context.tokenizer.bytes(id);
        let token = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let top = top.map(|top| top.iter().map(|&entry| self.probability(entry, None)).collect());
        let plain = Probability { id, token, bytes, logprob: None, top_logprobs: None, prob: None, top_probs: None };
        match self.checked.options.post_sampling_probs {
            true => Probability { prob: Some(libm::expf(logprob)), top_probs: top, ..plain },
            false => Probability { logprob: Some(logprob), top_logprobs: top, ..plain },
        }
    }
}

struct Choice {
    cutoff: Cutoff,
    /// The outputs that have not been sent yet.
    buffer: ChoiceBuffer,
    first_output: Option<Instant>,
    tokens: usize,
    cached_tokens: usize,
    has_new_line: bool,
    finish: Option<FinishReason>,
}

struct Generation {
    checked: Arc<Checked>,
    settings: Value,
    outputs: OutputStream,
    choices: Vec<Choice>,
    unfinished: usize,
    /// In a stream, the choice whose last token has been sent, but not its last chunk.
    ending: Option<usize>,
}

impl Generation {
    /// Reads outputs until a choice has got further, and returns its index. `None` means that all have ended.
    async fn advance(&mut self) -> Result<Option<usize>, ApiError> {
        while self.unfinished > 0
            && let Some(mut output) = self.outputs.next().await?
        {
            let (index, request) = (output.choice, &self.checked.request);
            let choice = &mut self.choices[index];
            if choice.finish.is_some() {
                continue;
            }
            let elapsed = choice.first_output.get_or_insert_with(Instant::now).elapsed();
            if let Some(end) = choice.cutoff.push(&output.text, elapsed) {
                output.text.truncate(end);
                output.finish = Some(FinishReason::Length);
                self.outputs.context.server.engine.control(ControlCommand::AbortChoice(Arc::clone(&request.id), index));
            }
            if !self.checked.options.stream {
                // The text is copied into the summary.
                request.account.charge(output.text.len())?;
            }
            choice.tokens += usize::from(output.token.is_some());
            choice.cached_tokens += output.prompt.as_ref().map_or(0, |prompt| prompt.cached_tokens);
            choice.has_new_line |= output.text.contains('\n');
            choice.finish = output.finish.take();
            self.unfinished -= usize::from(choice.finish.is_some());
            choice.buffer.push(output)?;
            return Ok(Some(index));
        }
        if self.unfinished == 0 {
            self.outputs.context.server.recorder.flush().await;
        }
        Ok(None)
    }

    /// Takes a choice's unsent outputs.
    fn take_part(&mut self, index: usize, is_last: bool) -> Result<Part, ApiError> {
        let Checked { request, options, returns_traces, is_truncated } = &*self.checked;
        let (choice, context) = (&mut self.choices[index], &self.outputs.context);
        let buffer = std::mem::replace(&mut choice.buffer, ChoiceBuffer::new(request, *returns_traces, 0)?);
        let (stop_type, stopping_word) = match &choice.finish {
            None | Some(FinishReason::End | FinishReason::StopToken(_)) => ("eos", ""),
            Some(FinishReason::StopString(word)) => ("word", word.as_str()),
            Some(FinishReason::Length) => ("limit", ""),
            Some(FinishReason::Abort | FinishReason::Shutdown) => ("abort", ""),
        };
        let ending = Ending {
            stop_type,
            stopping_word,
            truncated: *is_truncated,
            has_new_line: choice.has_new_line,
            tokens_cached: choice.cached_tokens,
            generation_settings: &self.settings,
            id: &request.id,
            model: &context.model_name(),
            system_fingerprint: &context.server.fingerprint,
            weight_version: &self.outputs.weight_version,
            seed: request.params.seed,
        };
        let whole = json!(Summary {
            index,
            content: &buffer.text,
            stop: is_last,
            id_slot: -1,
            tokens_predicted: choice.tokens,
            tokens_evaluated: request.prompts[index / request.options.n].tokens.len(),
            timings: (is_last || options.timings_per_token).then(|| self.outputs.timings()),
            ending: is_last.then_some(ending),
        });
        let pick = |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        let names = &options.response_fields;
        let summary = if names.is_empty() { whole } else { names.iter().filter_map(pick).collect() };
        Ok(Part { checked: Arc::clone(&self.checked), index, summary, buffer, is_last })
    }

    /// As in llama-server, a choice's last chunk has no text.
    async fn next_chunk(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        let part = match self.ending.take() {
            Some(index) => self.take_part(index, true)?,
            None => {
                let Some(index) = self.advance().await? else { return Ok(None) };
                self.ending = self.choices[index].finish.as_ref().map(|_| index);
                self.take_part(index, false)?
            }
        };
        Ok(Some((sse_event(&self.outputs.context, move |writer| writer.json(&part.answer()))?, self)))
    }
}

pub async fn respond(body: Body, check: Check<Checked>) -> Result<Response, ApiError> {
    let (context, checked) = body.admit(None, check).await?;
    let Checked { request, options, returns_traces, .. } = &checked;
    let mut settings = generation_settings(&request.params, request.options.max_tokens);
    settings["stop"] = json!(request.options.text.stops);
    let (count, tokenizer) = (request.num_choices(), &request.params.context.tokenizer);
    // One prompt at a time is decoded while the answers are written.
    let text_bytes = |ids: &[u32]| ids.iter().map(|&id| size_of::<String>() + 6 * tokenizer.bytes(id).len()).sum();
    let prompt_bytes: Option<usize> = request.prompts.iter().map(|prompt| text_bytes(&prompt.tokens)).max();
    context.account.charge(count * (SUMMARY_BYTES + value_bytes(&settings)) + prompt_bytes.unwrap_or(0))?;
    let new_choice = |_| {
        let (cutoff, buffer) = (options.cutoff(), ChoiceBuffer::new(request, *returns_traces, 0)?);
        Ok(Choice {
            cutoff,
            buffer,
            first_output: None,
            tokens: 0,
            cached_tokens: 0,
            has_new_line: false,
            finish: None,
        })
    };
    let choices = (0..count).map(new_choice).collect::<Result<_, ApiError>>()?;
    let (outputs, is_streamed) = (OutputStream::submit(context, vec![request.clone()])?, options.stream);
    let mut generation =
        Generation { checked: Arc::new(checked), settings, outputs, choices, unfinished: count, ending: None };
    if is_streamed {
        return Ok(event_stream(sse_events(generation, Generation::next_chunk)));
    }
    while generation.advance().await?.is_some() {}
    let parts: Vec<_> = (0..count).map(|index| generation.take_part(index, true)).collect::<Result<_, _>>()?;
    json_response(&generation.outputs.context, move |writer| match &parts[..] {
        [only] => writer.json(&only.answer()),
        all => writer.json(&List::of(all.iter().map(Part::answer))),
    })
}
