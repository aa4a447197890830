//! One of a request's `n` outputs for a prompt: its sampler, its detokenizer and its stop conditions.

use std::sync::Arc;

use super::output::{EngineError, FinishReason, GeneratedToken, TokenOutput};
use super::request::{Prompt, Request, TOKEN_BYTES, Task};
use super::trace_recorder::Recorder;
use crate::backend::{LogitsHints, LogitsRow};
use crate::budget::Reservation;
use crate::sampling::{Phase, Role, SampledToken, Sampler, SamplingError};
use crate::text::{Detokenizer, StopMatcher};

pub struct Choice {
    request: Request,
    pub index: usize,
    pub sampler: Sampler,
    output_memory: Reservation,
    max_tokens: usize,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    /// The role of the text that the detokenizer and the stop matcher are holding back.
    held_role: Role,
}

impl Choice {
    /// Creates the choices for the prompt with this index.
    pub fn all_of(request: &Request, index: usize) -> Vec<Self> {
        let (Prompt { tokens, max_tokens }, options) = (&request.prompts[index], &request.options);
        let first = index * options.n;
        let sampler = Sampler::new(Arc::clone(&request.params), first, Arc::clone(tokens));
        let choice = |index| Self {
            request: request.clone(),
            index,
            sampler: sampler.fork(index),
            output_memory: request.account.empty_reservation(),
            max_tokens: *max_tokens,
            detokenizer: Detokenizer::default(),
            stops: StopMatcher::new(Arc::clone(&options.text.stops), options.text.include_stop),
            held_role: Role::Answer,
        };
        (first..first + options.n).map(choice).collect()
    }

    /// How many more tokens the choice may generate.
    pub fn remaining_tokens(&self) -> usize {
        self.max_tokens - self.sampler.output().len()
    }

    pub fn hints(&self, ahead: usize) -> LogitsHints {
        let mut hints = self.sampler.hints(ahead);
        if let (Task::Score { token_ids, .. }, []) = (&self.request.options.task, self.sampler.output()) {
            hints.requested_ids = token_ids.to_vec();
        }
        hints
    }

    /// Samples the next token. `forced_token` is a draft that synthetic acceptance forces, and such a token never stops
    /// the output.
    pub fn sample(
        &mut self,
        row: LogitsRow,
        forced_token: Option<u32>,
        recorder: &Recorder,
    ) -> Result<TokenOutput, EngineError> {
        let (mut output, mut forced) = (TokenOutput { choice: self.index, ..TokenOutput::default() }, forced_token);
        let position = self.sampler.output().len();
        if let (Task::Score { token_ids, first_token }, 0) = (&self.request.options.task, position) {
            output.logits = token_ids.iter().map(|&id| row.logit(id)).collect();
            if !output.logits.iter().all(|logit| logit.is_finite()) {
                return Err(SamplingError::NotFinite.into());
            }
            match first_token(&output.logits) {
                Some(index) => forced = Some(token_ids[index]),
                None => self.max_tokens = 0,
            }
        }
        self.output_memory.grow_to((position + 1).next_multiple_of(64) * TOKEN_BYTES).map_err(SamplingError::from)?;
        if position == self.max_tokens {
            output.finish = Some(FinishReason::Length);
        } else if let Some(sampled) = self.sampler.sample(row, forced)? {
            recorder.record(&self.request.id, self.index, position, row, sampled.trace.as_ref());
            self.emit(sampled, forced.is_none(), &mut output);
        } else {
            output.finish = Some(FinishReason::End);
        }
        if matches!(output.finish, Some(FinishReason::Length | FinishReason::End | FinishReason::StopToken(_))) {
            self.flush(&mut output);
        }
        Ok(output)
    }

    pub fn abort(mut self, finish: FinishReason) -> TokenOutput {
        let mut output = TokenOutput { choice: self.index, finish: Some(finish), ..TokenOutput::default() };
        self.flush(&mut output);
        output
    }

    fn emit(&mut self, sampled: SampledToken, may_stop: bool, output: &mut TokenOutput) {
        let SampledToken { id, role, logprobs, trace, mask, completes_grammar } = sampled;
        let is_stop = may_stop && self.request.params.is_stop_token(id);
        let has_text = !is_stop || self.request.options.text.include_stop;
        let stop_string = if has_text { self.write(id, role, may_stop, output) } else { None };
        let (params, options) = (&self.request.params, &self.request.options.text);
        let is_thinking = role.phase() == Phase::Thinking;
        output.token = Some(GeneratedToken { id, is_thinking, logprobs, trace, mask, routes: Vec::new() });
        output.finish = match stop_string {
            Some(stop) => Some(FinishReason::StopString(stop)),
            None if is_stop && params.stop_token_ids.contains(&id) => Some(FinishReason::StopToken(id)),
            None if is_stop || completes_grammar => Some(FinishReason::End),
            None if may_stop && role == Role::ToolCallClose && options.stop_after_first_tool_call => {
                Some(FinishReason::End)
            }
            None => (self.sampler.output().len() == self.max_tokens).then_some(FinishReason::Length),
        };
    }

    /// Adds the token's text to the output, and returns the stop string that the token completes, if any.
    fn write(&mut self, id: u32, role: Role, may_stop: bool, output: &mut TokenOutput) -> Option<String> {
        let role = if self.request.options.text.split_reasoning { role } else { Role::Answer };
        if role != self.held_role {
            self.flush(output);
            self.held_role = role;
        }
        let tokenizer = &self.request.params.context.tokenizer;
        let is_tool_tag = matches!(role, Role::ToolCallOpen | Role::ToolCallClose);
        if self.request.options.text.skip_special_tokens && tokenizer.is_special(id) && !is_tool_tag {
            return None;
        }
        let text = self.detokenizer.push(tokenizer.bytes(id));
        if role != Role::Answer {
            self.append_text(&text, output);
            return None;
        }
        let (released, stop) =
            self.stops.push(&text, may_stop && self.sampler.output().len() > self.request.params.min_tokens);
        output.text += &released;
        stop
    }

    fn flush(&mut self, output: &mut TokenOutput) {
        let held = self.stops.flush() + &self.detokenizer.flush();
        self.append_text(&held, output);
    }

    fn append_text(&self, text: &str, output: &mut TokenOutput) {
        match self.held_role {
            Role::ThinkingTag | Role::Gap => {}
            Role::Thinking => output.reasoning += text,
            _ => output.text += text,
        }
    }
}
