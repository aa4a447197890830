//! The streaming tool-call parser, which splits an answer into content and tool calls. The result does not depend on
//! how the text is divided into chunks.

use std::sync::Arc;

use super::scan::{PartialCall, ScanError, strip_expected};
use super::{CLOSE, OPEN, ToolChoiceMode, ToolDialect, Tools, json, xml};
use crate::chat::Trimmer;
use crate::text::partial_match_len;

#[derive(Debug, PartialEq)]
pub struct ToolCallDelta {
    pub index: usize,
    /// Set only in a call's first delta.
    pub name: Option<String>,
    pub arguments: String,
}

/// The content and the tool-call deltas that one chunk of text yields.
#[derive(Debug, Default)]
pub struct Parsed {
    pub content: String,
    pub calls: Vec<ToolCallDelta>,
}

pub struct ToolCallParser {
    tools: Arc<Tools>,
    /// Whether another call may still begin.
    is_searching: bool,
    /// Whether no text has arrived yet, and a space at its start is to be dropped.
    strips_space: bool,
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
            strips_space: tools.strips_leading_space,
            tools,
            pending: String::new(),
            in_call: false,
            sent: None,
            finished_calls: 0,
            content: Trimmer::keeping_leading_space(),
        }
    }

    pub fn has_calls(&self) -> bool {
        self.finished_calls > 0
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Parsed {
        let mut parsed = Parsed::default();
        self.pending += text.strip_prefix(' ').filter(|_| self.strips_space).unwrap_or(text);
        self.strips_space &= text.is_empty();
        while if self.in_call { self.read_call(is_last, &mut parsed) } else { self.read_content(is_last, &mut parsed) }
        {
        }
        if is_last || !self.is_searching {
            parsed.content += &self.content.take_held();
        }
        parsed
    }

    /// Moves pending text to the content, up to the next opening tag. Returns whether a call begins there.
    fn read_content(&mut self, is_last: bool, parsed: &mut Parsed) -> bool {
        if self.tools.is_calls_or_answer && matches!(strip_expected(&self.pending, OPEN), Err(ScanError::Malformed)) {
            self.is_searching = false;
        }
        let start = self.pending.find(OPEN).filter(|_| self.is_searching);
        let held_back = if self.is_searching && !is_last { partial_match_len(&self.pending, OPEN) } else { 0 };
        let end = start.unwrap_or(self.pending.len() - held_back);
        parsed.content += &self.content.push(&self.pending[..end]);
        self.pending.drain(..start.map_or(end, |start| start + OPEN.len()));
        self.in_call = start.is_some();
        self.in_call
    }

    /// Scans the pending call, and returns whether it has ended. Without a grammar, a malformed call becomes content.
    fn read_call(&mut self, is_last: bool, parsed: &mut Parsed) -> bool {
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
            Err(_) => parsed.content += &self.content.push(OPEN),
        }
        self.in_call = false;
        true
    }

    fn send(&mut self, PartialCall { name, arguments }: PartialCall, parsed: &mut Parsed) {
        if name.is_some() && self.sent.is_none_or(|sent| sent < arguments.len()) {
            let unsent = arguments.get(self.sent.unwrap_or(0)..).unwrap_or_default().to_owned();
            let name = name.filter(|_| self.sent.is_none());
            parsed.calls.push(ToolCallDelta { index: self.finished_calls, name, arguments: unsent });
            (self.sent, self.content) = (Some(arguments.len()), Trimmer::default());
        }
    }
}
