//! The phases of an output (thinking, tool call and answer), and the tags that delimit them.

use serde::{Deserialize, Serialize};

use crate::fields::FieldError;
use crate::text::Tokenizer;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Thinking,
    ToolCall,
    Answer,
}

/// The part of the output that a token belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    ThinkingTag,
    Thinking,
    /// Whitespace between the thinking and the answer.
    Gap,
    ToolCallOpen,
    ToolCall,
    ToolCallClose,
    Answer,
}

impl Role {
    pub fn phase(self) -> Phase {
        match self {
            Self::ThinkingTag | Self::Thinking => Phase::Thinking,
            Self::ToolCallOpen | Self::ToolCall | Self::ToolCallClose => Phase::ToolCall,
            Self::Gap | Self::Answer => Phase::Answer,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TagPair {
    pub open: u32,
    pub close: u32,
}

/// The ids of the tags that delimit phases. A pair is `None` if the tokenizer lacks either tag.
#[derive(Clone, Copy, Debug)]
pub struct Tags {
    pub thinking: Option<TagPair>,
    pub tool_call: Option<TagPair>,
}

impl Tags {
    pub fn find(tokenizer: &Tokenizer, vocab_size: usize) -> Self {
        let id = |token| tokenizer.id(token).filter(|&id| (id as usize) < vocab_size);
        let pair = |open, close| Some(TagPair { open: id(open)?, close: id(close)? });
        Self { thinking: pair("<think>", "</think>"), tool_call: pair("<tool_call>", "</tool_call>") }
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.thinking.into_iter().chain(self.tool_call).flat_map(|pair| [pair.open, pair.close])
    }

    /// Returns an error for `field` if the model lacks the tags of `phase`.
    pub fn require(&self, phase: Phase, field: &str) -> Result<(), FieldError> {
        let tag = match phase {
            Phase::Thinking if self.thinking.is_none() => "<think>",
            Phase::ToolCall if self.tool_call.is_none() => "<tool_call>",
            _ => return Ok(()),
        };
        Err(FieldError::new(field, format!("cannot apply, because this model's tokenizer has no {tag} token")))
    }
}
