//! The streaming tool-call parser, which splits an answer into content and tool calls. The result does not depend on
//! how the text is divided into chunks.

use std::sync::Arc;

use super::scan::{PartialCall, ScanError, strip_expected};
use super::{CLOSE, OPEN, ToolChoiceMode, ToolDialect, Tools, json, xml};
use crate::chat::event::Event;
use crate::chat::trim::Trimmer;
use crate::text::partial_match_len;

#[derive(Clone)]
pub struct ToolCallParser {
    tools: Arc<Tools>,
    /// Whether another call may still begin.
    is_searching: bool,
    /// The text that has not been classified yet. Inside a call, it starts after the opening tag.
    pending: String,
    in_call: bool,
    /// How many bytes of the current call's arguments have been sent. `None` until the call's name has been sent.
    sent: Option<usize>,
    finished_calls: usize,
    /// Drops the whitespace next to a call, which is only formatting.
    content: Trimmer,
}

impl ToolCallParser {
    pub fn new(tools: Arc<Tools>) -> Self {
        Self {
            is_searching: tools.mode != ToolChoiceMode::None,
            tools,
            pending: String::new(),
            in_call: false,
            sent: None,
            finished_calls: 0,
            content: Trimmer::keeping_leading_space(),
        }
    }

    /// A parser for the thinking, where calls may stand anywhere and in any number, and are not always constrained.
    pub fn for_drafts(tools: Arc<Tools>) -> Self {
        Self::new(tools)
    }

    pub fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        self.pending += text;
        self.run(false, events);
    }

    pub fn finish(&mut self, events: &mut Vec<Event>) {
        self.run(true, events);
    }

    fn run(&mut self, is_last: bool, parsed: &mut Vec<Event>) {
        while if self.in_call { self.read_call(is_last, parsed) } else { self.read_content(is_last, parsed) } {}
        if is_last || !self.is_searching {
            parsed.push(Event::Text(self.content.take_held()));
        }
    }

    /// Moves pending text to the content, up to the next opening tag. Returns whether a call begins there.
    fn read_content(&mut self, is_last: bool, parsed: &mut Vec<Event>) -> bool {
        if self.tools.is_calls_or_answer && matches!(strip_expected(&self.pending, OPEN), Err(ScanError::Malformed)) {
            self.is_searching = false;
        }
        let start = self.pending.find(OPEN).filter(|_| self.is_searching);
        let held_back = if self.is_searching && !is_last { partial_match_len(&self.pending, OPEN) } else { 0 };
        let end = start.unwrap_or(self.pending.len() - held_back);
        parsed.push(Event::Text(self.content.push(&self.pending[..end])));
        self.pending.drain(..start.map_or(end, |start| start + OPEN.len()));
        self.in_call = start.is_some();
        self.in_call
    }

    /// Scans the pending call, and returns whether it has ended. Without a grammar, a malformed call becomes content.
    fn read_call(&mut self, is_last: bool, parsed: &mut Vec<Event>) -> bool {
        let mut partial = PartialCall::default();
        let body = match self.tools.dialect {
            Some(ToolDialect::Json) | None => json::scan(&self.pending, &self.tools, &mut partial),
            Some(ToolDialect::Xml) => xml::scan(&self.pending, &self.tools, &mut partial),
        };
        // An output may end without the closing tag.
        let rest = body.and_then(|rest| match strip_expected(rest, CLOSE) {
            Err(ScanError::Unfinished) if is_last => Ok(""),
            rest => rest,
        });
        match rest.map(str::len) {
            Ok(rest) => {
                self.send(partial, parsed);
                parsed.push(Event::CallEnd);
                self.pending.drain(..self.pending.len() - rest);
                (self.finished_calls, self.sent, self.content) = (self.finished_calls + 1, None, Trimmer::default());
                self.is_searching = !self.tools.is_single_call;
            }
            // Streamed text cannot be retracted, so an unfinished call is sent only if a grammar makes it well-formed.
            Err(error)
                if self.tools.has_grammar && (partial.name.is_some() || matches!(error, ScanError::Unfinished)) =>
            {
                self.send(partial, parsed);
                return false;
            }
            Err(ScanError::Unfinished) if !is_last => return false,
            Err(_) => parsed.push(Event::Text(self.content.push(OPEN))),
        }
        self.in_call = false;
        true
    }

    fn send(&mut self, PartialCall { name, arguments }: PartialCall, parsed: &mut Vec<Event>) {
        if name.is_some() && self.sent.is_none_or(|sent| sent < arguments.len()) {
            let unsent = arguments.get(self.sent.unwrap_or(0)..).unwrap_or_default().to_owned();
            let name = name.filter(|_| self.sent.is_none());
            parsed.extend(name.map(Event::CallStart));
            parsed.extend((!unsent.is_empty()).then_some(Event::Arguments(unsent)));
            (self.sent, self.content) = (Some(arguments.len()), Trimmer::default());
        }
    }
}
