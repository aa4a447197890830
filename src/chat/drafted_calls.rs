//! Finds tool calls within the thinking. If the model ends its turn without an answer, they are its answer.

use std::sync::Arc;

use super::event::Event;
use super::tools::{ToolCallParser, Tools};

#[derive(Clone)]
pub struct DraftedCalls {
    parser: ToolCallParser,
    /// The thinking since its last ordinary text. It is not reasoning if the calls in it become the answer.
    held: String,
    /// The events of the latest run of calls that has no other text between them.
    calls: Vec<Event>,
    /// Whether text has followed those calls, so that the next call starts a new run.
    is_run_over: bool,
}

impl DraftedCalls {
    pub fn new(tools: Arc<Tools>) -> Self {
        Self { parser: ToolCallParser::for_thinking(tools), held: String::new(), calls: Vec::new(), is_run_over: false }
    }

    /// Adds a piece of the thinking, and returns the text that is certainly reasoning.
    pub fn push(&mut self, thinking: &str) -> String {
        let (mut released, mut events) = (String::new(), Vec::new());
        // Parsing by characters makes the edge of the held text independent of the tokens.
        for character in thinking.chars() {
            self.held.push(character);
            self.parser.push(character.encode_utf8(&mut [0; 4]), &mut events);
            events.drain(..).for_each(|event| self.record(event, &mut released));
        }
        released
    }

    fn record(&mut self, event: Event, released: &mut String) {
        match event {
            Event::Text(text) if text.trim().is_empty() => {}
            Event::Text(text) => {
                let end = self.held.rfind(text.trim()).map_or(self.held.len(), |start| start + text.trim().len());
                released.extend(self.held.drain(..end));
                self.is_run_over = true;
            }
            event => {
                if std::mem::take(&mut self.is_run_over) {
                    self.calls.clear();
                }
                self.calls.push(event);
            }
        }
    }

    /// The rest of the thinking, if its calls were only drafts.
    pub fn into_reasoning(self) -> String {
        self.held
    }

    /// The rest of the thinking and the events of its complete calls, if nothing else answers the turn.
    pub fn into_answer(mut self, is_single_call: bool) -> (String, Vec<Event>) {
        let (mut reasoning, mut events) = (String::new(), Vec::new());
        self.parser.finish(&mut events);
        events.into_iter().for_each(|event| self.record(event, &mut reasoning));
        let mut ends = self.calls.iter().enumerate().filter(|(_, event)| **event == Event::CallEnd);
        let last = if is_single_call { ends.next() } else { ends.next_back() };
        self.calls.truncate(last.map_or(0, |(at, _)| at + 1));
        (if self.calls.is_empty() { reasoning + &self.held } else { reasoning }, self.calls)
    }
}
