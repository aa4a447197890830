//! Tool calling. This file reads `tools` and `tool_choice`, `grammar` constrains the calls, and `parser` extracts them
//! from the output.

mod grammar;
mod json;
mod parser;
mod scan;
mod value_format;
mod xml;

use std::collections::HashSet;

pub use parser::ToolCallParser;
use serde_json::{Value, json};
use value_format::constraining_keywords;

use super::conversation::{Conversation, Tool, ToolCall, ToolChoice};
use super::python_json::dumps;
use crate::fields::{FieldError, Must};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

pub const TOOL_NAME: Must<String> =
    Must("1 to 256 bytes, without quotes, backslashes, angle brackets or control characters", |name| {
        is_plain_name(name) && !name.contains(['"', '\\'])
    });

/// The format in which a model writes its calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolDialect {
    Json,
    Xml,
}

impl ToolDialect {
    /// Detects the dialect from a chat template's source.
    pub fn of_template(source: &str) -> Option<Self> {
        source.contains(OPEN).then(|| if source.contains("<function=") { Self::Xml } else { Self::Json })
    }

    /// The dialect that a model is asked for if its template shows none.
    pub fn fallback(_source: &str) -> Self {
        Self::Json
    }

    /// The tag that opens a call.
    pub fn open(self) -> Option<&'static str> {
        Some(OPEN)
    }

    pub fn close(self) -> Option<&'static str> {
        Some(CLOSE)
    }

    /// All the markup that may be a token of its own.
    pub fn markers(self) -> Vec<&'static str> {
        vec![OPEN, CLOSE]
    }

    /// The part of the system message that lists the tools, for a template that does not.
    pub fn instructions(self, tools: &[Value]) -> String {
        tools.iter().map(dumps).collect()
    }

    /// An earlier turn's calls as the model writes them, for a template that does not.
    pub fn write_calls(self, calls: &[ToolCall]) -> String {
        let write = |call: &ToolCall| {
            format!("{OPEN}\n{}\n{CLOSE}", dumps(&json!({ "name": call.name, "arguments": call.arguments })))
        };
        Vec::from_iter(calls.iter().map(write)).join("\n")
    }

    /// Escapes the values that the template would write ambiguously.
    pub fn prepare_calls(self, _calls: &mut [ToolCall]) {}

    /// A call's result as the text of a user's turn, for a template that has no turn for results.
    pub fn write_result(self, result: &str) -> String {
        format!("<tool_response>\n{result}\n</tool_response>")
    }
}

#[derive(Debug)]
struct Function {
    name: String,
    parameters: Value,
    /// Whether a grammar enforces the `parameters` schema on the arguments.
    is_enforced: bool,
}

impl Function {
    /// Whether the schema declares no parameters. That means a function without arguments, although as JSON Schema it
    /// may allow any.
    fn has_no_parameters(&self) -> bool {
        constraining_keywords(&self.parameters).all(|(key, value)| match key {
            "properties" => *value == json!({}),
            "required" => *value == json!([]),
            "additionalProperties" => *value == false,
            _ => key == "type",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

/// A request's validated tools and `tool_choice`.
#[derive(Debug)]
pub struct Tools {
    /// The functions that may be called.
    functions: Vec<Function>,
    mode: ToolChoiceMode,
    is_single_call: bool,
    dialect: Option<ToolDialect>,
    has_grammar: bool,
    /// Whether the output is either tool calls or an answer in a `response_format`. Such an answer must not be searched
    /// for calls.
    is_calls_or_answer: bool,
}

impl Tools {
    pub(super) fn new(conversation: &Conversation, dialect: ToolDialect) -> Result<Self, FieldError> {
        let Conversation { tools, tool_choice, allowed_tools, is_single_call, .. } = conversation;
        let mut names = HashSet::new();
        if let Some(duplicate) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(FieldError::new("tools", format!("the name {:?} is used twice", duplicate.name)));
        }
        let named = if let ToolChoice::Named(name) = tool_choice { Some(name) } else { None };
        if let Some(name) = allowed_tools.iter().flatten().chain(named).find(|name| !names.contains(name)) {
            return Err(FieldError::new("tool_choice", format!("{name:?} matches nothing in `tools`")));
        }
        let is_allowed = |tool: &&Tool| {
            named.is_none_or(|name| *name == tool.name)
                && allowed_tools.as_ref().is_none_or(|names| names.contains(&tool.name))
        };
        let functions: Vec<_> = tools.iter().filter(is_allowed).map(read_function).collect::<Result<_, _>>()?;
        let mode = match tool_choice {
            ToolChoice::Auto if !functions.is_empty() => ToolChoiceMode::Auto,
            ToolChoice::Auto | ToolChoice::None => ToolChoiceMode::None,
            _ if functions.is_empty() => {
                return Err(FieldError::new("tool_choice", "demands a call, but matches nothing in `tools`"));
            }
            ToolChoice::Required | ToolChoice::Named(_) => ToolChoiceMode::Required,
        };
        let is_single_call = *is_single_call || named.is_some();
        Ok(Self {
            functions,
            mode,
            is_single_call,
            dialect: Some(dialect),
            has_grammar: true,
            is_calls_or_answer: false,
        })
    }

    pub fn can_be_called(&self) -> bool {
        self.mode != ToolChoiceMode::None
    }

    /// Whether there are tools, but `tool_choice` is `none`.
    pub fn are_forbidden(&self) -> bool {
        self.mode == ToolChoiceMode::None && !self.functions.is_empty()
    }

    pub fn is_single_call(&self) -> bool {
        self.is_single_call
    }
}

fn read_function(tool: &Tool) -> Result<Function, FieldError> {
    let mut parameters = tool.parameters.clone().unwrap_or_default();
    if !parameters.contains_key("$ref") && parameters.entry("type").or_insert_with(|| "object".into()) != "object" {
        return Err(FieldError::new("tools", format!("the parameters of {:?} must have the type object", tool.name)));
    }
    Ok(Function { name: tool.name.clone(), parameters: parameters.into(), is_enforced: true })
}

/// Whether a name can be written inside a `<function=…>` or `<parameter=…>` tag.
fn is_plain_name(name: &str) -> bool {
    (1..=256).contains(&name.len()) && !name.contains(|c: char| c.is_control() || c == '<' || c == '>')
}
