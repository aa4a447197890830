//! Turns a choice's tokens into text: it separates the reasoning from the answer, and finds stop strings.

use std::sync::Arc;

use super::output::TokenOutput;
use super::request::{Request, TextOptions};
use crate::sampling::Role;
use crate::text::{Detokenizer, StopMatcher};

/// What a token's text depends on. See [`crate::sampling::SampledToken`].
#[derive(Clone, Copy)]
pub struct TextToken {
    pub id: u32,
    pub role: Role,
    pub partial_thinking_tag: usize,
}

pub struct OutputText {
    detokenizer: Detokenizer,
    stops: StopMatcher,
    /// The bytes that may be the start of a thinking tag of several tokens.
    undecided: Vec<u8>,
    /// The role of the bytes that are being held back: `Thinking`, `ToolCall` or `Answer`.
    role: Role,
}

impl OutputText {
    pub fn new(options: &TextOptions) -> Self {
        let stops = StopMatcher::new(Arc::clone(&options.stops), options.include_stop);
        Self { detokenizer: Detokenizer::default(), stops, undecided: Vec::new(), role: Role::Answer }
    }

    /// Adds the token's text to the output, and returns the stop string that the token completes, if any.
    pub fn write(
        &mut self,
        request: &Request,
        token: TextToken,
        may_stop: bool,
        output: &mut TokenOutput,
    ) -> Option<String> {
        let (params, options, id) = (&request.params, &request.options.text, token.id);
        let (tokenizer, format) = (&params.context.tokenizer, &params.context.format);
        let (role, num_undecided) = match token.role {
            _ if !options.split_reasoning => (Role::Answer, 0),
            Role::ToolCall if !params.has_tools => (Role::Answer, 0),
            role => (role, token.partial_thinking_tag),
        };
        let is_call_markup = params.has_tools && format.call_tokens().any(|marker| marker == id);
        if options.skip_special_tokens && tokenizer.is_special(id) && !is_call_markup {
            if role != Role::Answer {
                return None;
            }
            let (released, stop) = self.stops.push_hidden(&String::from_utf8_lossy(tokenizer.bytes(id)), may_stop);
            output.text += &released;
            return stop;
        }
        let mut bytes = std::mem::take(&mut self.undecided);
        bytes.extend(tokenizer.bytes(id));
        match (role, &format.thinking) {
            (Role::ThinkingOpen, Some(tags)) => {
                self.push(Role::Thinking, split_around(&bytes, tags.open.text).1, may_stop, output)
            }
            (Role::ThinkingClose, Some(tags)) => {
                let (thinking, answer) = split_around(&bytes, tags.close.text);
                self.push(Role::Thinking, thinking, may_stop, output);
                self.push(Role::Answer, answer.trim_ascii_start(), may_stop, output)
            }
            (Role::Gap, _) => None,
            _ => {
                self.undecided = bytes.split_off(bytes.len().saturating_sub(num_undecided));
                self.push(role, &bytes, may_stop, output)
            }
        }
    }

    /// Adds all that is still held back to the output.
    pub fn flush(&mut self, output: &mut TokenOutput) {
        let undecided = self.detokenizer.push(&std::mem::take(&mut self.undecided));
        let held = self.stops.flush() + &undecided + &self.detokenizer.flush();
        self.append(&held, output);
    }

    fn push(&mut self, role: Role, bytes: &[u8], may_stop: bool, output: &mut TokenOutput) -> Option<String> {
        if role != self.role {
            // A character may straddle the edge of a call, since both sides belong to one text.
            let is_same_text = role != Role::Thinking && self.role != Role::Thinking;
            let held = self.stops.flush() + &if is_same_text { String::new() } else { self.detokenizer.flush() };
            self.append(&held, output);
            self.role = role;
        }
        let text = self.detokenizer.push(bytes);
        let (released, stop) = if role == Role::Answer { self.stops.push(&text, may_stop) } else { (text, None) };
        self.append(&released, output);
        stop
    }

    fn append(&self, text: &str, output: &mut TokenOutput) {
        *(if self.role == Role::Thinking { &mut output.reasoning } else { &mut output.text }) += text;
    }
}

/// The bytes before and after a tag.
fn split_around<'a>(bytes: &'a [u8], tag: &str) -> (&'a [u8], &'a [u8]) {
    let start = bytes.windows(tag.len()).position(|window| window == tag.as_bytes());
    start.map_or((&[], &[]), |start| (&bytes[..start], &bytes[start + tag.len()..]))
}
