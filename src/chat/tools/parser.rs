//! Splits an answer into content and tool calls as it arrives. The result does not depend on how the text is cut.

use std::sync::Arc;

use super::scan::{Scan, ScanError, after};
use super::{CLOSE, OPEN, ToolChoiceMode, ToolDialect, Tools, json, xml};
use crate::chat::Trimmer;
use crate::text::partial_suffix;

#[derive(Debug, PartialEq)]
pub struct CallDelta {
    pub index: usize,
    /// In a call's first delta.
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Debug, Default)]
pub struct Parsed {
    pub content: String,
    pub calls: Vec<CallDelta>,
}

pub struct CallParser {
    tools: Arc<Tools>,
    is_searching: bool,
    /// What is not yet decided. In a call, it starts after the opening tag.
    pending: String,
    in_call: bool,
    /// The bytes of this call's arguments that were sent, once its name was.
    sent: Option<usize>,
    finished_calls: usize,
    /// Whitespace next to a call only lays it out.
    content: Trimmer,
}

impl CallParser {
    pub fn new(tools: Arc<Tools>) -> Self {
        Self {
            is_searching: tools.demand != ToolChoiceMode::Never,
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
        self.pending += text;
        while if self.in_call { self.read_call(is_last, &mut parsed) } else { self.read_content(is_last, &mut parsed) }
        {
        }
        if is_last || !self.is_searching {
            parsed.content += &self.content.take_held();
        }
        parsed
    }

    /// Returns whether a call begins.
    fn read_content(&mut self, is_last: bool, parsed: &mut Parsed) -> bool {
        if self.tools.is_either_or && matches!(after(&self.pending, OPEN), Err(ScanError::Malformed)) {
            self.is_searching = false;
        }
        let start = self.pending.find(OPEN).filter(|_| self.is_searching);
        let doubtful = if self.is_searching && !is_last { partial_suffix(&self.pending, OPEN) } else { 0 };
        let end = start.unwrap_or(self.pending.len() - doubtful);
        parsed.content += &self.content.push(&self.pending[..end]);
        self.pending.drain(..start.map_or(end, |start| start + OPEN.len()));
        self.in_call = start.is_some();
        self.in_call
    }

    /// Returns whether the call is over.
    fn read_call(&mut self, is_last: bool, parsed: &mut Parsed) -> bool {
        let mut scan = Scan::default();
        let body = match self.tools.style {
            Some(ToolDialect::Json) | None => json::scan(&self.pending, &self.tools, &mut scan),
            Some(ToolDialect::Elements) => xml::scan(&self.pending, &self.tools, &mut scan),
        };
        // An output may end without the closing tag.
        let rest = body.and_then(|rest| match after(rest, CLOSE) {
            Err(ScanError::Unfinished) if is_last => Ok(""),
            rest => rest,
        });
        match rest.map(str::len) {
            Ok(rest) => {
                self.send(scan, parsed);
                self.pending.drain(..self.pending.len() - rest);
                (self.finished_calls, self.sent, self.content) = (self.finished_calls + 1, None, Trimmer::default());
                self.is_searching = !self.tools.is_single;
            }
            // What was streamed cannot be taken back, so only a call that is sure to be well-formed is sent early.
            Err(halt) if self.tools.is_guarded && (scan.name.is_some() || matches!(halt, ScanError::Unfinished)) => {
                self.send(scan, parsed);
                return false;
            }
            Err(ScanError::Unfinished) if !is_last => return false,
            Err(_) => parsed.content += &self.content.push(OPEN),
        }
        self.in_call = false;
        true
    }

    fn send(&mut self, Scan { name, arguments }: Scan, parsed: &mut Parsed) {
        if name.is_some() && self.sent.is_none_or(|sent| sent < arguments.len()) {
            let unsent = arguments.get(self.sent.unwrap_or(0)..).unwrap_or_default().to_owned();
            let name = name.filter(|_| self.sent.is_none());
            parsed.calls.push(CallDelta { index: self.finished_calls, name, arguments: unsent });
            (self.sent, self.content) = (Some(arguments.len()), Trimmer::default());
        }
    }
}
