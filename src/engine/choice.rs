//! One output of a request: its sampler, its text, and what ends it.

use std::sync::Arc;

use super::recorder::Recorder;
use super::request::{Failure, Finish, Prompt, Request, TextOptions, Token, Update};
use crate::backend::{Needs, Row};
use crate::sampling::{Decision, Phase, Program, Role, Sampler};
use crate::text::{Detokenizer, StopMatcher};

pub struct Choice {
    request_id: Arc<str>,
    index: usize,
    program: Arc<Program>,
    sampler: Sampler,
    max_tokens: usize,
    options: TextOptions,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    /// The role of the text that the detokenizer and the stop matcher hold back.
    held_role: Role,
}

impl Choice {
    pub fn new(request: &Request, prompt: &Prompt, index: usize) -> Self {
        Self {
            request_id: Arc::clone(&request.id),
            index,
            program: Arc::clone(&request.program),
            sampler: Sampler::new(Arc::clone(&request.program), index, &prompt.tokens),
            max_tokens: prompt.max_tokens,
            options: request.text.clone(),
            detokenizer: Detokenizer::default(),
            stops: StopMatcher::new(Arc::clone(&request.text.stops), request.text.include_stop),
            held_role: Role::Answer,
        }
    }

    pub fn needs(&self) -> Needs {
        self.sampler.needs()
    }

    /// Chooses the next token from its row.
    pub fn advance(&mut self, row: Row, recorder: &Recorder) -> Result<Update, Failure> {
        let mut update = Update {
            choice: self.index,
            prompt: None,
            token: None,
            reasoning: String::new(),
            text: String::new(),
            finish: None,
        };
        let position = self.sampler.output().len();
        if position == self.max_tokens {
            update.finish = Some(Finish::Length);
        } else if let Some(decision) = self.sampler.choose(row)? {
            recorder.record(&self.request_id, self.index, position, row, decision.trace.as_ref());
            self.emit(decision, &mut update);
        } else {
            update.finish = Some(Finish::End);
        }
        if matches!(update.finish, Some(Finish::Length | Finish::End | Finish::StopToken(_))) {
            self.flush(&mut update);
        }
        Ok(update)
    }

    fn emit(&mut self, Decision { id, role, scores, trace, completes_grammar }: Decision, update: &mut Update) {
        let is_stop = self.program.stops_at(id);
        let stop_string = if is_stop && !self.options.include_stop { None } else { self.write(id, role, update) };
        update.token = Some(Token { id, is_thinking: role.phase() == Phase::Thinking, scores, trace });
        update.finish = match stop_string {
            Some(stop) => Some(Finish::StopString(stop)),
            None if is_stop && self.program.stop_token_ids.contains(&id) => Some(Finish::StopToken(id)),
            None if is_stop || completes_grammar => Some(Finish::End),
            None if role == Role::ToolCallClose && self.options.ends_with_first_call => Some(Finish::End),
            None => (self.sampler.output().len() == self.max_tokens).then_some(Finish::Length),
        };
    }

    /// Adds the token's text to the update, and returns the stop string that it completes.
    fn write(&mut self, id: u32, role: Role, update: &mut Update) -> Option<String> {
        let role = if self.options.split_reasoning { role } else { Role::Answer };
        if role != self.held_role {
            self.flush(update);
            self.held_role = role;
        }
        let tokenizer = &self.program.environment.tokenizer;
        let is_tool_tag = matches!(role, Role::ToolCallOpen | Role::ToolCallClose);
        if self.options.skip_special_tokens && tokenizer.is_special(id) && !is_tool_tag {
            return None;
        }
        let text = self.detokenizer.push(tokenizer.bytes(id));
        if role != Role::Answer {
            self.route(&text, update);
            return None;
        }
        let (released, stop) = self.stops.push(&text, self.sampler.output().len() > self.program.min_tokens);
        update.text += &released;
        stop
    }

    fn flush(&mut self, update: &mut Update) {
        let held = self.stops.flush() + &self.detokenizer.flush();
        self.route(&held, update);
    }

    fn route(&self, text: &str, update: &mut Update) {
        match self.held_role {
            Role::ThinkingTag | Role::Gap => {}
            Role::Thought => update.reasoning += text,
            _ => update.text += text,
        }
    }
}
