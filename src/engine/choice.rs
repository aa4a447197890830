//! One output of a request: its sampler, its text, and what ends it.

use std::sync::Arc;

use super::recorder::Recorder;
use super::request::{
    EngineError, FinishReason, OutputToken, Prompt, Request, TOKEN_BYTES, TextOptions, TokenOutput, Verdict,
};
use crate::backend::{LogitsHints, LogitsRow};
use crate::budget::Reservation;
use crate::sampling::{Phase, Role, SampledToken, Sampler, SamplingError, SamplingParams};
use crate::text::{Detokenizer, StopMatcher};

pub struct Choice {
    request_id: Arc<str>,
    pub index: usize,
    params: Arc<SamplingParams>,
    pub sampler: Sampler,
    output_memory: Reservation,
    /// Until it is given.
    verdict: Option<Verdict>,
    max_tokens: usize,
    options: TextOptions,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    /// The role of the text that the detokenizer and the stop matcher hold back.
    held_role: Role,
}

impl Choice {
    /// The choices of the prompt with this index.
    pub fn all_of(request: &Request, index: usize) -> Vec<Self> {
        let (Prompt { tokens, max_tokens }, first) = (&request.prompts[index], index * request.n);
        let sampler = Sampler::new(Arc::clone(&request.params), first, Arc::clone(tokens));
        let choice = |index| Self {
            request_id: Arc::clone(&request.id),
            index,
            params: Arc::clone(&request.params),
            sampler: sampler.sibling(index),
            output_memory: request.account.empty_reservation(),
            verdict: request.verdict,
            max_tokens: *max_tokens,
            options: request.text.clone(),
            detokenizer: Detokenizer::default(),
            stops: StopMatcher::new(Arc::clone(&request.text.stops), request.text.include_stop),
            held_role: Role::Answer,
        };
        (first..first + request.n).map(choice).collect()
    }

    /// How many more tokens it may have.
    pub fn remaining_tokens(&self) -> usize {
        self.max_tokens - self.sampler.output().len()
    }

    pub fn needs(&self, ahead: usize) -> LogitsHints {
        let needs = self.sampler.needs(ahead);
        self.verdict.map_or(needs.clone(), |verdict| LogitsHints { named: vec![verdict.yes, verdict.no], ..needs })
    }

    /// Chooses the next token from its row. `accepted` is a draft that must be taken, and that can end nothing.
    pub fn sample(
        &mut self,
        row: LogitsRow,
        accepted: Option<u32>,
        recorder: &Recorder,
    ) -> Result<TokenOutput, EngineError> {
        let (mut output, mut forced) = (TokenOutput { choice: self.index, ..TokenOutput::default() }, accepted);
        if let Some(Verdict { yes, no, .. }) = self.verdict.take() {
            let margin = f64::from(row.logit(yes)) - f64::from(row.logit(no));
            output.margin = Some(Some(margin).filter(|margin| margin.is_finite()).ok_or(SamplingError::NotFinite)?);
            if margin > 0.0 { forced = Some(yes) } else { self.max_tokens = 0 }
        }
        let position = self.sampler.output().len();
        self.output_memory.grow_to((position + 1).next_multiple_of(64) * TOKEN_BYTES).map_err(SamplingError::from)?;
        if position == self.max_tokens {
            output.finish = Some(FinishReason::Length);
        } else if let Some(sampled) = self.sampler.sample(row, forced)? {
            recorder.record(&self.request_id, self.index, position, row, sampled.trace.as_ref());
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
        let SampledToken { id, role, scores, trace, mask, completes_grammar } = sampled;
        let is_stop = may_stop && self.params.stops_at(id);
        let stop_string =
            if is_stop && !self.options.include_stop { None } else { self.write(id, role, may_stop, output) };
        output.token = Some(OutputToken { id, is_thinking: role.phase() == Phase::Thinking, scores, trace, mask });
        output.finish = match stop_string {
            Some(stop) => Some(FinishReason::StopString(stop)),
            None if is_stop && self.params.stop_token_ids.contains(&id) => Some(FinishReason::StopToken(id)),
            None if is_stop || completes_grammar => Some(FinishReason::End),
            None if may_stop && role == Role::ToolCallClose && self.options.stop_after_first_tool_call => {
                Some(FinishReason::End)
            }
            None => (self.sampler.output().len() == self.max_tokens).then_some(FinishReason::Length),
        };
    }

    /// Adds the token's text to the update, and returns the stop string that it completes.
    fn write(&mut self, id: u32, role: Role, may_stop: bool, output: &mut TokenOutput) -> Option<String> {
        let role = if self.options.split_reasoning { role } else { Role::Answer };
        if role != self.held_role {
            self.flush(output);
            self.held_role = role;
        }
        let tokenizer = &self.params.context.tokenizer;
        let is_tool_tag = matches!(role, Role::ToolCallOpen | Role::ToolCallClose);
        if self.options.skip_special_tokens && tokenizer.is_special(id) && !is_tool_tag {
            return None;
        }
        let text = self.detokenizer.push(tokenizer.bytes(id));
        if role != Role::Answer {
            self.append_text(&text, output);
            return None;
        }
        let (released, stop) = self.stops.push(&text, may_stop && self.sampler.output().len() > self.params.min_tokens);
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
            Role::Thought => output.reasoning += text,
            _ => output.text += text,
        }
    }
}
