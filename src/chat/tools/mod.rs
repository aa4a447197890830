//! Tools: what a request offers and demands, and the calls in an output.

mod grammar;
mod json;
mod parser;
mod scan;
#[cfg(test)]
mod tests;
mod value_format;
mod xml;

use std::collections::HashSet;

pub use parser::{CallDelta, CallParser, Parsed};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use value_format::constraining_keywords;

use super::messages::read_each;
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
        /// Hold the arguments to that schema with a grammar. A call that `tool_choice` demands is held to it anyway.
        optional strict: bool = false;
    }
}

/// How a model writes a call between the tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolDialect {
    /// A JSON object with `name` and `arguments`.
    Json,
    /// `<function=NAME>` with a `<parameter=KEY>` element for each argument.
    Xml,
}

impl ToolDialect {
    pub fn of_template(source: &str) -> Option<Self> {
        source.contains(OPEN).then(|| if source.contains("<function=") { Self::Xml } else { Self::Json })
    }
}

#[derive(Debug)]
struct Function {
    name: String,
    parameters: Value,
    /// A grammar holds its arguments to `parameters`.
    is_enforced: bool,
}

impl Function {
    /// A schema that names nothing means a function without parameters, though it would allow any.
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
pub enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

#[derive(Debug)]
pub struct Tools {
    /// Those that may be called.
    functions: Vec<Function>,
    mode: ToolChoiceMode,
    is_single_call: bool,
    /// `None` if the template knows no tools.
    dialect: Option<ToolDialect>,
    /// A grammar makes every call well-formed, so a call can be streamed before its end is seen.
    has_grammar: bool,
    /// The output is either calls or an answer under another grammar, whose text must not be searched for calls.
    is_calls_or_answer: bool,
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
        Ok(Self { functions, mode, is_single_call, dialect, has_grammar, is_calls_or_answer: false })
    }

    /// Tools are in the prompt, but none may be called.
    pub fn are_forbidden(&self) -> bool {
        self.mode == ToolChoiceMode::None && !self.functions.is_empty()
    }

    /// The output must end with its first call.
    pub fn allow_one_call(&self) -> bool {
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

/// Whether a name can stand inside an element's tag.
fn is_plain_name(name: &str) -> bool {
    (1..=256).contains(&name.len()) && !name.contains(|c: char| c.is_control() || c == '<' || c == '>')
}
