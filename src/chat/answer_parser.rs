//! Turns the text of one choice into events. Their sum does not depend on how the text is divided into chunks.

use std::sync::Arc;

use super::drafted_calls::DraftedCalls;
use super::event::Event;
use super::tools::{ToolCallParser, Tools};
use super::trim::Trimmer;

#[derive(Clone)]
pub struct AnswerParser {
    reasoning: Trimmer,
    /// `None` if no grammar holds the calls in the thinking, and once the answer has begun.
    drafts: Option<DraftedCalls>,
    calls: ToolCallParser,
    is_single_call: bool,
    /// The whitespace that the output starts with, until other text follows it. `None` once the answer has begun.
    leading_space: Option<String>,
    /// Whether a space at the start of the answer is only SentencePiece's prefix.
    strips_space: bool,
    /// The events of a call that starts in the prompt.
    queued: Vec<Event>,
    /// How many bytes of the prompt the call parser holds back. They must not be sent if it releases them as text.
    held_from_prompt: usize,
    has_calls: bool,
}

impl AnswerParser {
    /// `prefix` is the start of the answer, if the prompt ends with it.
    pub fn new(tools: Tools, prefix: &str, strips_space: bool) -> Self {
        let (tools, mut queued, mut held) = (Arc::new(tools), Vec::new(), Vec::new());
        let mut calls = ToolCallParser::new(Arc::clone(&tools));
        calls.push(prefix, &mut queued);
        calls.clone().finish(&mut held);
        let finished = queued.iter().rposition(|event| matches!(event, Event::Text(_) | Event::CallEnd));
        Self {
            reasoning: Trimmer::default(),
            is_single_call: tools.is_single_call(),
            drafts: tools.constrains_calls_in_thinking().then(|| DraftedCalls::new(tools)),
            leading_space: prefix.is_empty().then(String::new),
            queued: queued.split_off(finished.map_or(0, |at| at + 1)),
            held_from_prompt: held.iter().map(|event| if let Event::Text(text) = event { text.len() } else { 0 }).sum(),
            has_calls: false,
            calls,
            strips_space,
        }
    }

    /// Whether the answer has had a complete call so far.
    pub fn has_calls(&self) -> bool {
        self.has_calls
    }

    /// Adds a piece of the thinking, and then a piece of the answer.
    pub fn push(&mut self, reasoning: &str, text: &str, events: &mut Vec<Event>) {
        if !reasoning.is_empty() {
            let released = self.drafts.as_mut().map(|drafts| drafts.push(reasoning));
            self.send_reasoning(released.as_deref().unwrap_or(reasoning), events);
        }
        let is_first = !text.is_empty() && std::mem::take(&mut self.strips_space);
        let text = text.strip_prefix(' ').filter(|_| is_first).unwrap_or(text);
        match &mut self.leading_space {
            Some(space) if text.trim().is_empty() => *space += text,
            _ if text.is_empty() => {}
            _ => {
                self.begin_answer(events);
                self.parse(events, |calls, parsed| calls.push(text, parsed));
            }
        }
    }

    /// Ends the answer. `is_turn_over` means that the model ended it, and not a limit or a stop string.
    pub fn finish(&mut self, is_turn_over: bool, events: &mut Vec<Event>) {
        if let Some(drafts) = self.drafts.take_if(|_| is_turn_over && self.leading_space.is_some()) {
            let (reasoning, calls) = drafts.into_answer(self.is_single_call);
            self.send_reasoning(&reasoning, events);
            if !calls.is_empty() {
                self.has_calls = true;
                return events.extend(calls);
            }
        }
        self.begin_answer(events);
        self.parse(events, ToolCallParser::finish);
    }

    fn begin_answer(&mut self, events: &mut Vec<Event>) {
        if let Some(drafts) = self.drafts.take() {
            self.send_reasoning(&drafts.into_reasoning(), events);
        }
        if let Some(space) = self.leading_space.take() {
            self.parse(events, |calls, parsed| calls.push(&space, parsed));
        }
    }

    fn send_reasoning(&mut self, text: &str, events: &mut Vec<Event>) {
        events.extend(Some(self.reasoning.push(text)).filter(|text| !text.is_empty()).map(Event::Reasoning));
    }

    fn parse(&mut self, events: &mut Vec<Event>, run: impl FnOnce(&mut ToolCallParser, &mut Vec<Event>)) {
        let mut parsed = std::mem::take(&mut self.queued);
        run(&mut self.calls, &mut parsed);
        for mut event in parsed {
            self.has_calls |= event == Event::CallEnd;
            match &mut event {
                Event::Text(text) => {
                    self.held_from_prompt -=
                        text.drain(..text.floor_char_boundary(self.held_from_prompt)).as_str().len();
                }
                _ => self.held_from_prompt = 0,
            }
            events.extend(Some(event).filter(|event| !matches!(event, Event::Text(text) if text.is_empty())));
        }
    }
}
