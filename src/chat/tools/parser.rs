//! Splits an answer into content and tool calls as it arrives. The result does not depend on how the text is cut.

use std::sync::Arc;

use super::scan::{PartialCall, ScanError, strip_expected};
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
            is_searching: tools.mode != ToolChoiceMode::None,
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
        if self.tools.is_calls_or_answer && matches!(strip_expected(&self.pending, OPEN), Err(ScanError::Malformed)) {
            self.is_searching = false;
        }
        let start = self.pending.find(OPEN).filter(|_| self.is_searching);
        let held_back = if self.is_searching && !is_last { partial_suffix(&self.pending, OPEN) } else { 0 };
        let end = start.unwrap_or(self.pending.len() - held_back);
        parsed.content += &self.content.push(&self.pending[..end]);
        self.pending.drain(..start.map_or(end, |start| start + OPEN.len()));
        self.in_call = start.is_some();
        self.in_call
    }

    /// Returns whether the call is over.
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
            // What was streamed cannot be taken back, so only a call that is sure to be well-formed is sent early.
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
            parsed.calls.push(CallDelta { index: self.finished_calls, name, arguments: unsent });
            (self.sent, self.content) = (Some(arguments.len()), Trimmer::default());
        }
    }
}
