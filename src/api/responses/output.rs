//! The items of a response's output, and their JSON.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::custom_input::to_arguments;
use crate::api::json_writer::List;
use crate::api::response_store::{Item, ToolName};
use crate::api::token_reports::ChatLogprob;
use crate::chat::Role;
use crate::sampling::Logprob;
use crate::text::Tokenizer;

/// LangChain continues only the responses whose ids start like this.
pub const ID_PREFIX: &str = "resp_";

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ResponseStatus")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, tool: ToolName },
}

/// The part of an item that never changes.
pub struct Head {
    pub id: String,
    pub index: usize,
    pub kind: Kind,
}

impl Head {
    /// An item's id holds that of its response, so that a reference to it needs no index of its own.
    pub fn new(response_id: &str, index: usize, kind: Kind) -> Self {
        let prefix = match &kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { tool, .. } if tool.is_custom => "ctc",
            Kind::Call { .. } => "fc",
        };
        Self { id: format!("{prefix}_{}_{index}", response_id.trim_start_matches(ID_PREFIX)), index, kind }
    }
}

/// Returns the id of an item's response, and the item's index in it.
pub fn split_item_id(id: &str) -> Option<(String, usize)> {
    let (response, index) = id.split_once('_')?.1.split_once('_')?;
    Some((format!("{ID_PREFIX}{response}"), index.parse().ok()?))
}

/// An item, or a piece that is added to one.
#[derive(Clone)]
pub struct Output {
    pub head: Arc<Head>,
    pub status: Status,
    /// For a call, this is the arguments of a function or the input of a custom tool.
    pub text: String,
    /// Each token of a message's text, with the top logprobs at its position.
    pub logprobs: Vec<(Logprob, Vec<Logprob>)>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem<'a> {
    /// Codex drops reasoning that lacks the empty `summary`.
    Reasoning {
        id: &'a str,
        status: Status,
        summary: [(); 0],
        content: Vec<OutputPart<'a>>,
    },
    Message {
        id: &'a str,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: OutputCall<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: OutputCall<'a>,
        input: &'a str,
    },
}

#[derive(Serialize, JsonSchema)]
pub struct OutputCall<'a> {
    id: &'a str,
    status: Status,
    call_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
    name: &'a str,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: List<'a, ChatLogprob<'a>> },
}

impl Output {
    pub fn empty(head: &Arc<Head>) -> Self {
        Self { head: Arc::clone(head), status: Status::InProgress, text: String::new(), logprobs: Vec::new() }
    }

    pub fn to_json<'a>(&'a self, tokenizer: &'a Tokenizer) -> OutputItem<'a> {
        let (id, status, text) = (self.head.id.as_str(), self.status, self.text.as_str());
        // A stream adds the part of a new item with an event of its own.
        let is_new = status == Status::InProgress && text.is_empty();
        let content = || Vec::from_iter((!is_new).then(|| self.part(tokenizer)));
        match &self.head.kind {
            Kind::Reasoning => OutputItem::Reasoning { id, status, summary: [], content: content() },
            Kind::Text => OutputItem::Message { id, status, role: "assistant", content: content() },
            Kind::Call { id: call_id, tool } => {
                let call = OutputCall { id, status, call_id, namespace: tool.namespace.as_deref(), name: &tool.name };
                match tool.is_custom {
                    true => OutputItem::CustomToolCall { call, input: text },
                    false => OutputItem::FunctionCall { call, arguments: text },
                }
            }
        }
    }

    pub fn part<'a>(&'a self, tokenizer: &'a Tokenizer) -> OutputPart<'a> {
        match self.head.kind {
            Kind::Reasoning => OutputPart::ReasoningText { text: &self.text },
            _ => OutputPart::OutputText { text: &self.text, annotations: [], logprobs: self.logprobs_json(tokenizer) },
        }
    }

    pub fn logprobs_json<'a>(&'a self, tokenizer: &'a Tokenizer) -> List<'a, ChatLogprob<'a>> {
        List::of(self.logprobs.iter().map(|(token, top)| ChatLogprob::new(tokenizer, *token, top, false)))
    }

    /// The item as it would be read if the client sent it back.
    pub fn to_item(&self) -> Item {
        match &self.head.kind {
            Kind::Reasoning => Item::Reasoning(self.text.clone()),
            Kind::Text => Item::Message(Role::Assistant, self.text.clone()),
            Kind::Call { id, tool } => {
                let arguments = if tool.is_custom { to_arguments(&self.text) } else { self.text.clone() };
                Item::Call { id: id.clone(), name: tool.flat(), arguments }
            }
        }
    }
}
