//! The streaming tool-call parser, which splits an answer into text and calls. It reads one character at a time, so its
//! result does not depend on how the text is divided into chunks.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::dialect::ToolDialect;
use super::json::{JsonScanner, Scan};
use super::phrase::{Cursor, Phrases, Piece, Progress, is_space};
use super::shape::ANY_VALUE;
use super::tool_set::Tools;
use super::xml::XmlScanner;
use crate::chat::event::Event;
use crate::chat::trim::Trimmer;

/// The markup that the parser expects. The parts are named as in the dialect's syntax.
#[derive(Clone, Copy, PartialEq)]
enum Markup {
    /// From the opening tag to the end of the first head.
    Opening,
    Link,
    End,
    /// The separator and the next head, or else the finish.
    Next,
}

#[derive(Clone)]
enum State {
    Text,
    /// No further call can begin.
    OnlyText,
    Markup(Markup, Vec<Cursor>),
    Json(JsonScanner),
    Xml(XmlScanner),
    /// A call that has been sent turned out to be malformed, which its grammar should prevent. It never ends.
    Malformed,
}

#[derive(Clone)]
pub struct ToolCallParser {
    tools: Arc<Tools>,
    /// The alternatives for each kind of [`Markup`].
    phrases: Arc<[Vec<Vec<Piece>>; 4]>,
    is_in_thinking: bool,
    state: State,
    /// The characters that are text if the markup does not go on. In a draft, that is the whole call.
    held: String,
    /// The index of the current call's function.
    function: usize,
    /// The arguments that have not been sent. Those of a draft wait until they are known to be valid.
    arguments: String,
    /// Drops the whitespace next to a call, which is only formatting.
    content: Trimmer,
}

impl ToolCallParser {
    pub fn new(tools: Arc<Tools>) -> Self {
        let (syntax, is_xml) = (&tools.syntax, tools.dialect == ToolDialect::Xml);
        let tags = [tools.dialect.open()].into_iter().chain(tools.dialect.other_open().map(Some));
        let link = if is_xml { Vec::new() } else { [&syntax.link[..], &[Piece::Word("{")]].concat() };
        let next =
            if syntax.separator.is_empty() { Vec::new() } else { [&syntax.separator[..], &syntax.head].concat() };
        let phrases = [
            tags.map(|tag| syntax.opening(tag)).collect(),
            vec![link],
            vec![syntax.end.clone()],
            vec![next, syntax.finish.clone()],
        ];
        Self {
            phrases: Arc::new(phrases.map(|all| all.into_iter().filter(|phrase| !phrase.is_empty()).collect())),
            is_in_thinking: false,
            state: if tools.can_be_called() { State::Text } else { State::OnlyText },
            held: String::new(),
            function: 0,
            arguments: String::new(),
            content: Trimmer::keeping_leading_space(),
            tools,
        }
    }

    /// A parser for the thinking, where calls may stand anywhere and in any number, and are not always constrained. It
    /// reports a call only once its arguments are a whole and valid object.
    pub fn for_thinking(tools: Arc<Tools>) -> Self {
        Self { is_in_thinking: true, ..Self::new(tools) }
    }

    pub fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        let mut parsed = Vec::new();
        text.chars().for_each(|character| self.read(character, &mut parsed));
        if !self.is_in_thinking {
            self.send_arguments(&mut parsed);
        }
        if matches!(self.state, State::OnlyText) {
            self.send_held_space(&mut parsed);
        }
        events.append(&mut parsed);
    }

    pub fn finish(&mut self, events: &mut Vec<Event>) {
        let held = std::mem::take(&mut self.held);
        match std::mem::replace(&mut self.state, State::OnlyText) {
            // The arguments are whole, and only some markup is missing.
            State::Markup(Markup::End, _) => self.end_call(events),
            // Only markup can follow a call in its list.
            State::Markup(Markup::Next, _) if !self.is_in_thinking => {}
            State::Markup(Markup::Opening, _) if !self.is_in_thinking && self.is_surely_call(&held) => {}
            State::Markup(Markup::Opening | Markup::Next, _) => self.send_text(&held, events),
            _ if self.is_in_thinking => self.send_text(&held, events),
            State::Xml(mut scanner) => scanner.cut_off(schema(&self.tools, self.function), &mut self.arguments),
            _ => {}
        }
        if !self.is_in_thinking {
            self.send_arguments(events);
        }
        self.send_held_space(events);
    }

    /// Whether the grammar allows only a call after this start of an opening, which has no name yet.
    fn is_surely_call(&self, start: &str) -> bool {
        let Tools { dialect, is_required, .. } = *self.tools;
        let mut tags = dialect.open().into_iter().chain(dialect.other_open());
        is_required || tags.any(|tag| start.strip_prefix(tag).is_some_and(|rest| !rest.trim().is_empty()))
    }

    fn read(&mut self, character: char, events: &mut Vec<Event>) {
        let scan = match &mut self.state {
            State::Text if matches!(character, '<' | '[' | '{') => {
                self.expect(Markup::Opening, events);
                return self.read(character, events);
            }
            State::Text | State::OnlyText => return self.read_text(character, events),
            State::Malformed => return self.arguments.push(character),
            State::Markup(markup, cursors) => {
                self.held.push(character);
                let phrases = Phrases { alternatives: &self.phrases[*markup as usize], names: &self.tools.names };
                return match (*markup, phrases.advance(cursors, character)) {
                    (_, Progress::Partial) => {}
                    (markup, Progress::Complete(cursor)) => self.pass(markup, cursor.name, events),
                    (markup, Progress::Failed) => self.miss(markup, events),
                };
            }
            State::Json(scanner) => scanner.push(character, &mut self.arguments),
            State::Xml(scanner) => scanner.push(character, schema(&self.tools, self.function), &mut self.arguments),
        };
        self.held.extend(self.is_in_thinking.then_some(character));
        let is_valid = |json: &str| !self.is_in_thinking || serde_json::from_str::<IgnoredAny>(json).is_ok();
        match scan {
            Scan::More => {}
            Scan::Done if is_valid(&self.arguments) => {
                self.held.clear();
                self.expect(Markup::End, events);
            }
            Scan::Done | Scan::Invalid => self.give_up(character, events),
        }
    }

    fn read_text(&mut self, character: char, events: &mut Vec<Event>) {
        if self.tools.is_calls_or_text && !self.is_in_thinking && !is_space(character) {
            self.state = State::OnlyText;
        }
        self.send_text(character.encode_utf8(&mut [0; 4]), events);
    }

    fn expect(&mut self, markup: Markup, events: &mut Vec<Event>) {
        let phrases = Phrases { alternatives: &self.phrases[markup as usize], names: &self.tools.names };
        match phrases.start() {
            cursors if cursors.is_empty() => self.pass(markup, None, events),
            cursors => self.state = State::Markup(markup, cursors),
        }
    }

    /// Goes on after some markup, which has named a function if it ends with a head.
    fn pass(&mut self, markup: Markup, function: Option<usize>, events: &mut Vec<Event>) {
        if !self.is_in_thinking || (function.is_none() && markup != Markup::Link) {
            self.held.clear();
        }
        match (function, markup) {
            (Some(function), _) => {
                self.function = function;
                if !self.is_in_thinking {
                    self.start_call(events);
                }
                self.expect(Markup::Link, events);
            }
            (None, Markup::Link) => {
                self.arguments.push('{');
                self.state = match self.tools.dialect {
                    ToolDialect::Xml => State::Xml(XmlScanner::default()),
                    _ => State::Json(JsonScanner::default()),
                };
            }
            (None, Markup::End) => {
                self.end_call(events);
                self.expect(Markup::Next, events);
            }
            (None, _) if self.tools.is_single_call() && !self.is_in_thinking => self.state = State::OnlyText,
            (None, _) => self.state = State::Text,
        }
    }

    /// Goes on after text that is not the expected markup.
    fn miss(&mut self, markup: Markup, events: &mut Vec<Event>) {
        if markup == Markup::Link {
            let last = self.held.chars().next_back();
            return last.into_iter().for_each(|last| self.give_up(last, events));
        }
        if markup == Markup::End {
            self.end_call(events);
        }
        self.state = State::Text;
        // A tag may start within the held text. Markup holds few characters that can start one, so this stays linear.
        let held = std::mem::take(&mut self.held);
        let mut characters = held.chars();
        if markup == Markup::Opening {
            characters.next().into_iter().for_each(|first| self.read_text(first, events));
        }
        characters.for_each(|character| self.read(character, events));
    }

    /// Leaves a call that cannot go on with `last`, the character that was just read.
    fn give_up(&mut self, last: char, events: &mut Vec<Event>) {
        let mut held = std::mem::take(&mut self.held);
        if self.is_in_thinking {
            held.pop();
            self.arguments.clear();
            self.send_text(&held, events);
        }
        self.state = if self.is_in_thinking { State::Text } else { State::Malformed };
        self.read(last, events);
    }

    fn start_call(&mut self, events: &mut Vec<Event>) {
        self.content = Trimmer::default();
        events.push(Event::CallStart(self.tools.names[self.function].clone()));
    }

    fn end_call(&mut self, events: &mut Vec<Event>) {
        if self.is_in_thinking {
            self.start_call(events);
        }
        self.send_arguments(events);
        events.push(Event::CallEnd);
    }

    fn send_arguments(&mut self, events: &mut Vec<Event>) {
        if !self.arguments.is_empty() {
            events.push(Event::Arguments(std::mem::take(&mut self.arguments)));
        }
    }

    fn send_text(&mut self, text: &str, events: &mut Vec<Event>) {
        append_text(self.content.push(text), events);
    }

    fn send_held_space(&mut self, events: &mut Vec<Event>) {
        append_text(self.content.take_held(), events);
    }
}

fn append_text(text: String, events: &mut Vec<Event>) {
    match events.last_mut() {
        Some(Event::Text(last)) => *last += &text,
        _ => events.extend((!text.is_empty()).then_some(Event::Text(text))),
    }
}

fn schema(tools: &Tools, function: usize) -> &Value {
    tools.functions[function].schema.as_ref().map_or(ANY_VALUE, |schema| &schema.root)
}
