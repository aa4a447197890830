//! One of a request's `n` outputs for a prompt: its sampler, its text and its stop conditions.

use std::sync::Arc;

use super::output::{EngineError, FinishReason, GeneratedToken, TokenOutput};
use super::output_text::{OutputText, TextToken};
use super::panics::catch_panic;
use super::request::{Prompt, Request, TOKEN_BYTES, Task};
use super::trace_recorder::Recorder;
use crate::backend::{LogitsHints, LogitsRow};
use crate::budget::Reservation;
use crate::sampling::{Phase, SampledToken, Sampler, SamplingError, TokenLogprobs};

pub struct Choice {
    request: Request,
    pub index: usize,
    pub sampler: Sampler,
    output_memory: Reservation,
    max_tokens: usize,
    text: OutputText,
    /// For each output that [`Choice::detokenize`] has not seen yet, the token whose text it still lacks, if any.
    undecoded: Vec<Option<TextToken>>,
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
            text: OutputText::new(&options.text),
            undecoded: Vec::new(),
        };
        (first..first + options.n).map(choice).collect()
    }

    /// How many more tokens the choice may generate.
    pub fn remaining_tokens(&self) -> usize {
        self.max_tokens - self.sampler.output().len()
    }

    /// If the choice scores a label, the tokens that it has not scored yet.
    pub fn rest_of_label(&self) -> Option<&[u32]> {
        let Task::Labels(labels) = &self.request.options.task else { return None };
        Some(&labels[self.index % labels.len()][self.sampler.output().len()..])
    }

    pub fn hints(&self, ahead: usize) -> LogitsHints {
        if let Some(rest) = self.rest_of_label() {
            return LogitsHints { requested_ids: vec![rest[ahead]], ..LogitsHints::default() };
        }
        let mut hints = self.sampler.hints(ahead);
        if let (Task::Score { token_ids, .. }, []) = (&self.request.options.task, self.sampler.output()) {
            hints.requested_ids = token_ids.to_vec();
        }
        hints
    }

    /// Samples the next token. `forced_token` is a draft that synthetic acceptance forces, and such a token never stops
    /// the output. The output's text is complete only after [`Choice::detokenize`].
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
        let mut undecoded = None;
        if let Some(&[id, ref later @ ..]) = self.rest_of_label() {
            let logprobs = Some(TokenLogprobs::of_prompt_token(row, id, 0, &[])?);
            output.token =
                Some(GeneratedToken { id, is_thinking: false, logprobs, trace: None, mask: None, routes: Vec::new() });
            output.finish = later.is_empty().then_some(FinishReason::End);
            self.sampler.push_given(id);
        } else if position == self.max_tokens {
            output.finish = Some(FinishReason::Length);
        } else if let Some(sampled) = self.sampler.sample(row, forced)? {
            recorder.record(&self.request.id, self.index, position, row, sampled.trace.as_deref());
            undecoded = self.emit(sampled, forced.is_none(), &mut output);
        } else {
            output.finish = Some(FinishReason::End);
        }
        self.undecoded.push(undecoded);
        Ok(output)
    }

    /// Completes the text of all outputs that have been sampled since the last call.
    pub fn detokenize(&mut self, outputs: &mut [TokenOutput]) -> Result<(), EngineError> {
        let complete = |(output, token): (&mut TokenOutput, _)| {
            if let Some(token) = token {
                self.text.write(&self.request, token, false, output);
            }
            if matches!(output.finish, Some(FinishReason::Length | FinishReason::End | FinishReason::StopToken(_))) {
                self.text.flush(output);
            }
        };
        catch_panic(|| outputs.iter_mut().zip(self.undecoded.drain(..)).for_each(complete))
            .map_err(|error| EngineError::Internal(error.to_string()))
    }

    pub fn abort(mut self, finish: FinishReason) -> TokenOutput {
        let mut output = TokenOutput { choice: self.index, finish: Some(finish), ..TokenOutput::default() };
        self.text.flush(&mut output);
        output
    }

    /// Returns the token if its text can wait. It cannot if a stop string in it might end the output.
    fn emit(&mut self, sampled: SampledToken, may_stop: bool, output: &mut TokenOutput) -> Option<TextToken> {
        let SampledToken { id, role, partial_thinking_tag, logprobs, trace, mask, completes_grammar } = sampled;
        let (params, options) = (&self.request.params, &self.request.options.text);
        let is_stop = may_stop && params.is_stop_token(id);
        let mut token = (!is_stop || options.include_stop).then_some(TextToken { id, role, partial_thinking_tag });
        let finds_stops = may_stop && self.sampler.output().len() > params.min_tokens;
        let urgent = token.take_if(|_| !options.stops.is_empty());
        let stop_string = urgent.and_then(|token| self.text.write(&self.request, token, finds_stops, output));
        let is_thinking = role.phase() == Phase::Thinking;
        output.token = Some(GeneratedToken { id, is_thinking, logprobs, trace, mask, routes: Vec::new() });
        output.finish = match stop_string {
            Some(stop) => Some(FinishReason::StopString(stop)),
            None if is_stop && params.stop_token_ids.contains(&id) => Some(FinishReason::StopToken(id)),
            None if is_stop || completes_grammar => Some(FinishReason::End),
            None => (self.sampler.output().len() == self.max_tokens).then_some(FinishReason::Length),
        };
        token
    }
}
