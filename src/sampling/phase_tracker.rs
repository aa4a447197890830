//! Follows the phase of an output from token to token.

use super::SamplingContext;
use super::phase::{Phase, Role};
use crate::text::{Marker, ThinkingTags};

/// After this many whitespace tokens behind the thinking, the answer starts even if more whitespace follows.
const MAX_GAP_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The prompt ends at the assistant's header.
    TurnStart,
    /// No text has come yet, so the thinking may still open. Unlike at `TurnStart`, a grammar does not allow that.
    BeforeThinking,
    Thinking,
    /// The thinking has ended, and only this many whitespace tokens have followed it.
    Gap(usize),
    ToolCall,
    Answer,
}

/// How the request's grammar has read a token. That decides which tags in the token count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    /// No grammar applies to the token.
    Free,
    /// The token is part of a constrained answer, so it does not open the thinking.
    Matched,
    /// The token is a tag, but stands within a value of such an answer, where it is ordinary text.
    Text,
    /// The token opens a call or is within one, where a tag is ordinary text too.
    Call,
    /// The token ends a call.
    CallEnd,
}

#[derive(Clone, Copy)]
pub struct PhaseTracker {
    state: State,
    /// With tools, their grammar tells where calls are. Without, the tags do.
    has_tools: bool,
    /// How many bytes of the next thinking tag the output ends with. It is 0 if that tag is a single token.
    pub partial_thinking_tag: usize,
    /// The number of output tokens since the current phase began.
    pub position: usize,
    /// The number of output tokens between thinking tags.
    pub num_thinking_tokens: usize,
}

impl PhaseTracker {
    /// Finds the phase in which the output starts. Only an unfinished assistant turn at the prompt's end is read, so
    /// tags in other turns have no effect.
    pub fn after_prompt(context: &SamplingContext, prompt: &[u32], has_tools: bool, starts_in_call: bool) -> Self {
        let mut tracker = Self {
            state: State::BeforeThinking,
            has_tools,
            partial_thinking_tag: 0,
            position: 0,
            num_thinking_tokens: 0,
        };
        let start = tracker;
        let state = match context.format.open_turn(&context.tokenizer, prompt) {
            Some(turn) => {
                turn.into_iter().for_each(|(id, bytes)| _ = tracker.read(context, id, bytes, Reading::Free));
                match tracker.state {
                    State::BeforeThinking if tracker.partial_thinking_tag == 0 => State::TurnStart,
                    State::BeforeThinking | State::Gap(1..) => State::Answer,
                    state => state,
                }
            }
            None if ends_with_opening_tag(context, prompt) => State::Thinking,
            None => State::BeforeThinking,
        };
        Self { state: if starts_in_call { State::ToolCall } else { state }, ..start }
    }

    pub fn phase(&self) -> Phase {
        match self.state {
            State::Thinking => Phase::Thinking,
            State::ToolCall => Phase::ToolCall,
            State::TurnStart | State::BeforeThinking | State::Gap(_) | State::Answer => Phase::Answer,
        }
    }

    /// The token with which the model may open its thinking here, although a grammar constrains the answer.
    pub fn thinking_opener(&self, context: &SamplingContext) -> Option<u32> {
        context.format.thinking.as_ref().filter(|_| self.state == State::TurnStart)?.open.id
    }

    /// Whether the thinking has ended and the answer has not begun yet.
    pub fn is_in_gap(&self) -> bool {
        matches!(self.state, State::Gap(_))
    }

    /// Whether `id`, as the next token, belongs to the thinking or to the gap after it.
    pub fn precedes_answer(&self, context: &SamplingContext, id: u32) -> bool {
        self.state == State::Thinking
            || self.thinking_opener(context) == Some(id)
            || (self.is_in_gap() && context.whitespace.binary_search(&id).is_ok())
    }

    /// Moves past a token, and returns the token's role.
    pub fn advance(&mut self, context: &SamplingContext, id: u32, reading: Reading) -> Role {
        self.read(context, id, context.tokenizer.bytes(id), reading)
    }

    fn read(&mut self, context: &SamplingContext, id: u32, bytes: &[u8], reading: Reading) -> Role {
        let (role, state) = match (self.state, &context.format.thinking) {
            (State::Thinking, Some(tags)) => self.read_thinking(tags, id, bytes, reading),
            (State::Gap(length), _) if context.whitespace.binary_search(&id).is_ok() => {
                (Role::Gap, if length + 1 < MAX_GAP_TOKENS { State::Gap(length + 1) } else { State::Answer })
            }
            (State::TurnStart | State::BeforeThinking, Some(tags)) if reading == Reading::Free => {
                match (self.read_opening(&tags.open, id, bytes), self.read_answer(context, id, reading)) {
                    (State::Thinking, _) => (Role::ThinkingOpen, State::Thinking),
                    (State::BeforeThinking, _) => (Role::Answer, State::BeforeThinking),
                    (_, in_answer) => in_answer,
                }
            }
            _ => self.read_answer(context, id, reading),
        };
        let before = self.phase();
        self.state = state;
        // An opening tag is the first position of its phase, and the answer's first position follows a closing tag.
        self.position = match self.phase() {
            _ if role == Role::Gap => 0,
            phase if phase == before => self.position + 1,
            phase => usize::from(phase == role.phase()),
        };
        self.num_thinking_tokens += usize::from(role == Role::Thinking);
        role
    }

    /// Returns the state after a token at the start of a turn, where whitespace may precede the opening tag.
    fn read_opening(&mut self, open: &Marker, id: u32, bytes: &[u8]) -> State {
        let matched = std::mem::take(&mut self.partial_thinking_tag);
        let (bytes, rest) =
            (if matched == 0 { bytes.trim_ascii_start() } else { bytes }, &open.text.as_bytes()[matched..]);
        if open.id.map_or(bytes.starts_with(rest), |open| open == id) {
            State::Thinking
        } else if bytes.is_empty() || (open.id.is_none() && rest.starts_with(bytes)) {
            self.partial_thinking_tag = matched + bytes.len();
            State::BeforeThinking
        } else {
            State::Answer
        }
    }

    fn read_thinking(&mut self, tags: &ThinkingTags, id: u32, bytes: &[u8], reading: Reading) -> (Role, State) {
        let after_tag = match tags.close.id {
            _ if matches!(reading, Reading::Call | Reading::CallEnd) => {
                self.partial_thinking_tag = 0;
                None
            }
            Some(close) => (close == id).then_some(&[][..]),
            None => tags.close.scan(&mut self.partial_thinking_tag, bytes),
        };
        match after_tag.map(<[u8]>::trim_ascii) {
            None => (Role::Thinking, State::Thinking),
            Some([]) => (Role::ThinkingClose, State::Gap(0)),
            Some(_) => (Role::ThinkingClose, State::Answer),
        }
    }

    fn read_answer(&self, context: &SamplingContext, id: u32, reading: Reading) -> (Role, State) {
        let is_in_call = self.state == State::ToolCall;
        let next_tag = if is_in_call { &context.format.call_close } else { &context.format.call_open };
        let is_tag = reading != Reading::Text && next_tag.as_ref().is_some_and(|tag| tag.id == Some(id));
        match (reading, is_in_call, is_tag) {
            (Reading::Call, ..) => (Role::ToolCall, State::ToolCall),
            (Reading::CallEnd, ..) => (Role::ToolCall, State::Answer),
            _ if self.has_tools => (Role::Answer, State::Answer),
            (_, false, false) => (Role::Answer, State::Answer),
            (_, true, true) => (Role::ToolCall, State::Answer),
            _ => (Role::ToolCall, State::ToolCall),
        }
    }
}

/// Whether a prompt ends with the tag that opens the thinking, and perhaps some whitespace.
fn ends_with_opening_tag(context: &SamplingContext, prompt: &[u32]) -> bool {
    context.format.thinking.as_ref().is_some_and(|ThinkingTags { open, .. }| {
        let last = &prompt[prompt.len().saturating_sub(open.text.len() + MAX_GAP_TOKENS)..];
        let bytes = Vec::from_iter(last.iter().flat_map(|&id| context.tokenizer.bytes(id)).copied());
        bytes.trim_ascii_end().ends_with(open.text.as_bytes()) && open.id.is_none_or(|open| last.contains(&open))
    })
}
