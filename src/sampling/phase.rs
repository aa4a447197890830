//! The phases of an output: thinking, tool call and answer.

use serde::{Deserialize, Serialize};

use crate::fields::FieldError;
use crate::text::ChatFormat;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Thinking,
    ToolCall,
    Answer,
}

/// The part of the output that a token belongs to. A tag that takes several tokens gives its role to the last of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    ThinkingOpen,
    Thinking,
    ThinkingClose,
    /// Whitespace between the thinking and the answer.
    Gap,
    ToolCall,
    Answer,
}

impl Role {
    pub fn phase(self) -> Phase {
        match self {
            Self::ThinkingOpen | Self::Thinking | Self::ThinkingClose => Phase::Thinking,
            Self::ToolCall => Phase::ToolCall,
            Self::Gap | Self::Answer => Phase::Answer,
        }
    }
}

/// The phases that a request's outputs can have beside the answer.
#[derive(Clone, Copy, Debug)]
pub struct Phases {
    pub thinking: bool,
    pub tool_call: bool,
}

impl Phases {
    /// Without tools, a call's tag counts only if it is a token of its own.
    pub fn of(format: &ChatFormat, has_tools: bool) -> Self {
        let tool_call = format.call_open.as_ref().is_some_and(|open| has_tools || open.id.is_some());
        Self { thinking: format.thinking.is_some(), tool_call }
    }

    /// Returns an error for `field` if the outputs cannot have `phase`.
    pub fn require(&self, phase: Phase, field: &str) -> Result<(), FieldError> {
        let cause = match phase {
            Phase::Thinking if !self.thinking => "this model has no <think> tag",
            Phase::ToolCall if !self.tool_call => "there are no tools, and this model has no token that opens a call",
            _ => return Ok(()),
        };
        Err(FieldError::new(field, format!("cannot apply, because {cause}")))
    }
}
