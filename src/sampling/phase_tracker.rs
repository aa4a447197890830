//! Follows the phase of an output from token to token.

use super::SamplingContext;
use super::phase::{Phase, Role, TagPair, Tags};
use crate::text::Tokenizer;

const TURN_START: &str = "<|im_start|>";
const ASSISTANT_HEADER: &[u8] = b"assistant\n";
/// After this many whitespace tokens behind the thinking, the answer starts even if more whitespace follows.
const MAX_GAP_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The prompt ends at the assistant header, so the next token may open the thinking phase.
    BeforeThinking,
    Thinking,
    /// The thinking has ended, and only this many whitespace tokens have followed it.
    Gap(usize),
    ToolCall,
    Answer,
}

#[derive(Clone)]
pub struct PhaseTracker {
    state: State,
    /// The number of output tokens since the current phase began.
    pub position: usize,
    /// The number of output tokens between thinking tags.
    pub num_thinking_tokens: usize,
}

impl PhaseTracker {
    /// Finds the phase in which the output starts. Only an unfinished assistant turn at the prompt's end is read, so
    /// tags in other turns have no effect.
    pub fn after_prompt(context: &SamplingContext, prompt: &[u32]) -> Self {
        let mut tracker = Self { state: State::Answer, position: 0, num_thinking_tokens: 0 };
        match open_assistant_turn(&context.tokenizer, prompt) {
            Some([]) if context.tags.thinking.is_some() => tracker.state = State::BeforeThinking,
            Some(turn) => turn.iter().for_each(|&id| _ = tracker.advance(context, id)),
            None => {}
        }
        let state = if matches!(tracker.state, State::Gap(1..)) { State::Answer } else { tracker.state };
        Self { state, position: 0, num_thinking_tokens: 0 }
    }

    pub fn phase(&self) -> Phase {
        match self.state {
            State::Thinking => Phase::Thinking,
            State::ToolCall => Phase::ToolCall,
            State::BeforeThinking | State::Gap(_) | State::Answer => Phase::Answer,
        }
    }

    pub fn may_start_thinking(&self) -> bool {
        self.state == State::BeforeThinking
    }

    /// Whether the thinking has ended and the answer has not begun yet.
    pub fn is_in_gap(&self) -> bool {
        matches!(self.state, State::Gap(_))
    }

    /// Moves past a token, and returns the token's role.
    pub fn advance(&mut self, context: &SamplingContext, id: u32) -> Role {
        let Tags { thinking, tool_call } = context.tags;
        let opens = |pair: Option<TagPair>| pair.is_some_and(|pair| pair.open == id);
        let closes = |pair: Option<TagPair>| pair.is_some_and(|pair| pair.close == id);
        let (role, state, position) = match self.state {
            State::Thinking if closes(thinking) => (Role::ThinkingTag, State::Gap(0), 0),
            State::Thinking => (Role::Thinking, State::Thinking, self.position + 1),
            State::ToolCall if closes(tool_call) => (Role::ToolCallClose, State::Answer, 0),
            State::ToolCall => (Role::ToolCall, State::ToolCall, self.position + 1),
            _ if opens(thinking) => (Role::ThinkingTag, State::Thinking, 1),
            _ if opens(tool_call) => (Role::ToolCallOpen, State::ToolCall, 1),
            State::Gap(length) if context.whitespace.binary_search(&id).is_ok() => {
                (Role::Gap, if length + 1 < MAX_GAP_TOKENS { State::Gap(length + 1) } else { State::Answer }, 0)
            }
            _ => (Role::Answer, State::Answer, self.position + 1),
        };
        *self = Self {
            state,
            position,
            num_thinking_tokens: self.num_thinking_tokens + usize::from(role == Role::Thinking),
        };
        role
    }
}

/// Returns the tokens after the header of the prompt's last turn, if that turn is the assistant's.
fn open_assistant_turn<'a>(tokenizer: &Tokenizer, prompt: &'a [u32]) -> Option<&'a [u32]> {
    let turn_start = tokenizer.id(TURN_START)?;
    let mut turn = &prompt[prompt.iter().rposition(|&id| id == turn_start)? + 1..];
    let mut header = Vec::new();
    while header.len() < ASSISTANT_HEADER.len() {
        header.extend(tokenizer.bytes(*turn.split_off_first()?));
    }
    header.starts_with(ASSISTANT_HEADER).then_some(turn)
}
