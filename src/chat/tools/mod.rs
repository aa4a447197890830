//! Tool calling. This file reads `tools` and `tool_choice`, `grammar` constrains the calls, and `parser` extracts them
//! from the output.

mod grammar;
mod json;
mod parser;
mod scan;
#[cfg(test)]
mod tests;
mod value_format;
mod xml;

use std::collections::HashSet;

pub use parser::{Parsed, ToolCallDelta, ToolCallParser};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use value_format::constraining_keywords;

use super::messages::read_each;
use super::python_json::dumps;
use crate::fields::{FieldError, Fields, Must, wire};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

wire! {
    pub struct ToolFields {
        optional tool_choice: ToolChoice = ToolChoice::Mode(ToolChoiceMode::Auto);
        optional parallel_tool_calls: bool = true;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be none, auto, required or a function with a name")]
pub enum ToolChoice {
    Mode(ToolChoiceMode),
    Named { function: FunctionName },
}

#[derive(Deserialize, JsonSchema)]
pub struct FunctionName {
    name: String,
}

wire! {
    pub struct Tool {
        optional r#type: String, Must("function", |kind: &String| kind == "function");
        required function: Fields as FunctionDefinition;
    }
}

wire! {
    struct FunctionDefinition {
        required name: String, Must(
            "1 to 256 bytes, without quotes, backslashes, angle brackets or control characters",
            |name: &String| is_plain_name(name) && !name.contains(['"', '\\']),
        );
        /// A JSON schema.
        optional parameters: Map<String, Value> = Map::new();
        /// Enforce that schema on the arguments with a grammar. It is always enforced if `tool_choice` requires a call.
        optional strict: bool = false;
    }
}

/// The format in which a model writes a call between `<tool_call>` and `</tool_call>`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolDialect {
    /// A JSON object with `name` and `arguments`.
    Json,
    /// `<function=NAME>` with a `<parameter=KEY>` element for each argument.
    Xml,
}

impl ToolDialect {
    /// Detects the dialect from a chat template's source.
    pub fn of_template(source: &str) -> Option<Self> {
        source.contains(OPEN).then(|| if source.contains("<function=") { Self::Xml } else { Self::Json })
    }
}

/// Appends a message's `tool_calls` to its content, as the model wrote them in the JSON dialect.
pub(super) fn move_calls_to_content(message: &mut Value) {
    let calls = message.as_object_mut().and_then(|message| message.shift_remove("tool_calls"));
    if let (Some(Value::Array(calls)), Value::String(content)) = (calls, &mut message["content"]) {
        for call in calls {
            let separator = if content.is_empty() { "" } else { "\n" };
            *content += &format!("{separator}{OPEN}\n{}\n{CLOSE}", dumps(&call["function"]));
        }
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

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
// Clients that are generated from `/openapi.json` know it by this name.
#[schemars(rename = "Demand")]
pub enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

/// A request's validated tools and `tool_choice`.
#[derive(Debug)]
pub struct Tools {
    /// The request's functions, or only the one that `tool_choice` names.
    functions: Vec<Function>,
    mode: ToolChoiceMode,
    is_single_call: bool,
    /// `None` if the chat template has no tool-call format.
    dialect: Option<ToolDialect>,
    /// Whether a grammar guarantees well-formed calls, so that a call can be streamed before it is complete.
    has_grammar: bool,
    /// Whether the output is either tool calls or an answer in a `response_format`. Such an answer must not be searched
    /// for calls.
    is_calls_or_answer: bool,
    /// Whether a space at the start of the content is only SentencePiece's prefix, which the parser then drops.
    pub(super) strips_leading_space: bool,
}

impl Tools {
    pub(super) fn take(
        fields: &mut Fields,
        definitions: &[Value],
        dialect: Option<ToolDialect>,
    ) -> Result<Self, FieldError> {
        fields.refuse("functions", &[json!([])])?;
        fields.refuse("function_call", &[json!("none")])?;
        let mut functions = read_functions(definitions)?;
        let ToolFields { tool_choice, parallel_tool_calls } = ToolFields::take(fields)?;
        let is_single_call = !parallel_tool_calls || matches!(tool_choice, ToolChoice::Named { .. });
        let mode = match tool_choice {
            ToolChoice::Mode(ToolChoiceMode::Auto) if functions.is_empty() => ToolChoiceMode::None,
            ToolChoice::Mode(mode) => mode,
            ToolChoice::Named { function: named } => {
                functions.retain(|function| function.name == named.name);
                ToolChoiceMode::Required
            }
        };
        if mode == ToolChoiceMode::Required && functions.is_empty() {
            return Err(FieldError::new("tool_choice", "demands a call, but matches nothing in `tools`"));
        }
        functions.iter_mut().for_each(|function| function.is_enforced |= mode == ToolChoiceMode::Required);
        let has_grammar = mode != ToolChoiceMode::None && functions.iter().any(|function| function.is_enforced);
        Ok(Self {
            functions,
            mode,
            is_single_call,
            dialect,
            has_grammar,
            is_calls_or_answer: false,
            strips_leading_space: false,
        })
    }

    /// Whether tools are in the prompt, but `tool_choice` is `none`.
    pub fn are_forbidden(&self) -> bool {
        self.mode == ToolChoiceMode::None && !self.functions.is_empty()
    }

    /// Whether the output must end after its first call.
    pub fn ends_after_first_call(&self) -> bool {
        self.mode != ToolChoiceMode::None && self.is_single_call
    }
}

fn read_functions(definitions: &[Value]) -> Result<Vec<Function>, FieldError> {
    let definitions = serde_json::from_value(definitions.into()).map_err(|error| FieldError::new("tools", error))?;
    let functions = read_each("tools", definitions, |mut tool| {
        let Tool { r#type: _checked, function } = Tool::take(&mut tool)?;
        read_function(function).map_err(|error| error.within("function"))
    })?;
    let mut names = HashSet::new();
    if let Some(duplicate) = functions.iter().find(|function| !names.insert(&function.name)) {
        return Err(FieldError::new("tools", format!("the name {:?} is used twice", duplicate.name)));
    }
    Ok(functions)
}

fn read_function(mut fields: Fields) -> Result<Function, FieldError> {
    let FunctionDefinition { name, mut parameters, strict } = FunctionDefinition::take(&mut fields)?;
    if !parameters.contains_key("$ref") && parameters.entry("type").or_insert_with(|| "object".into()) != "object" {
        return Err(FieldError::new("parameters.type", "must be object"));
    }
    Ok(Function { name, parameters: parameters.into(), is_enforced: strict })
}

/// Whether a name can be written inside a `<function=…>` or `<parameter=…>` tag.
fn is_plain_name(name: &str) -> bool {
    (1..=256).contains(&name.len()) && !name.contains(|c: char| c.is_control() || c == '<' || c == '>')
}
