//! Reads a conversation in the format of OpenAI's chat completions.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::chat::tools::TOOL_NAME;
use crate::chat::{self, Message, TemplateFields, ToolCall, parse_arguments};
use crate::fields::{FieldError, Fields, Limit, Limits, read_each, required, wire};

wire! {
    pub struct Conversation includes TemplateFields {
        required messages: Vec<Fields> as Vec<InputMessage>;
        optional tools: Vec<Fields> as Vec<Tool> = Vec::new();
        optional tool_choice: ToolChoice = ToolChoice::Mode(ToolChoiceMode::Auto);
        optional parallel_tool_calls: bool = true;
    }
}

wire! {
    struct InputMessage {
        required role: Role;
        /// Required, except in an assistant's message.
        optional content: InputContent;
        /// What an assistant said in place of an answer. It follows the content.
        optional refusal: String;
        optional name: String;
        optional tool_call_id: String;
        optional reasoning: String;
        /// Another name for `reasoning`.
        optional reasoning_content: String;
        optional tool_calls: Vec<Fields> as Vec<InputCall> = Vec::new();
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a list of text parts")]
enum InputContent {
    Text(String),
    Parts(#[schemars(with = "Vec<ContentPart>")] Vec<Fields>),
}

wire! {
    struct ContentPart {
        /// `text` or `refusal`, which is also the name of the field that holds the text.
        required r#type: String;
        optional text: String;
        optional refusal: String;
    }
}

wire! {
    struct InputCall {
        optional id: String = String::new();
        required function: Fields as CalledFunction;
    }
}

wire! {
    struct CalledFunction {
        required name: String;
        /// A JSON object, or a string that holds one. The string may be cut off.
        optional arguments: Value;
    }
}

wire! {
    struct Tool {
        /// `function`. A hosted tool, such as `web_search`, is skipped.
        optional r#type: String = "function".into();
        optional function: Fields as FunctionDefinition;
    }
}

wire! {
    struct FunctionDefinition {
        required name: String, TOOL_NAME;
        optional description: String;
        /// A JSON schema.
        optional parameters: Map<String, Value>;
        /// Refuse a schema that cannot be enforced in full.
        optional strict: bool = false;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be none, auto, required, a function with a name, or allowed_tools")]
pub enum ToolChoice {
    Mode(ToolChoiceMode),
    Named { function: FunctionName },
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
// Clients that are generated from `/openapi.json` know it by this name.
#[schemars(rename = "Demand")]
pub enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

impl From<ToolChoiceMode> for chat::ToolChoice {
    fn from(mode: ToolChoiceMode) -> Self {
        match mode {
            ToolChoiceMode::None => Self::None,
            ToolChoiceMode::Auto => Self::Auto,
            ToolChoiceMode::Required => Self::Required,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct FunctionName {
    name: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct AllowedTools {
    mode: ToolChoiceMode,
    tools: Vec<AllowedTool>,
}

#[derive(Deserialize, JsonSchema)]
struct AllowedTool {
    function: FunctionName,
}

pub fn take_conversation(fields: &mut Fields, limits: &Limits) -> Result<chat::Conversation, FieldError> {
    fields.refuse("functions", &[json!([])])?;
    fields.refuse("function_call", &[json!("none")])?;
    let Conversation { messages, tools, tool_choice, parallel_tool_calls } = Conversation::take(fields)?;
    let messages = read_each("messages", messages, |message| read_message(message, limits.json_depth))?;
    let tools = read_each("tools", tools, |tool| read_tool(tool, fields))?.into_iter().flatten().collect();
    let (tool_choice, allowed_tools) = match tool_choice {
        ToolChoice::Mode(mode) => (mode.into(), None),
        ToolChoice::Named { function } => (chat::ToolChoice::Named(function.name), None),
        ToolChoice::Allowed { allowed_tools: AllowedTools { mode, tools } } => {
            (mode.into(), Some(tools.into_iter().map(|tool| tool.function.name).collect()))
        }
    };
    Ok(chat::Conversation { messages, tools, tool_choice, allowed_tools, is_single_call: !parallel_tool_calls })
}

fn read_message(mut fields: Fields, depth: Limit) -> Result<Message, FieldError> {
    // Ollama calls the reasoning `thinking`.
    let thinking = fields.take_value("thinking");
    fields.fill("reasoning", thinking);
    let InputMessage { role, content, refusal, name, tool_call_id, reasoning, reasoning_content, tool_calls } =
        InputMessage::take(&mut fields)?;
    let role = match role {
        Role::System | Role::Developer => chat::Role::System,
        Role::User => chat::Role::User,
        Role::Assistant => chat::Role::Assistant,
        Role::Tool => chat::Role::Tool,
    };
    let content = match content {
        None if role == chat::Role::Assistant => String::new(),
        None => return Err(FieldError::missing("content")),
        Some(InputContent::Text(text)) => text,
        Some(InputContent::Parts(parts)) => read_each("content", parts, read_part)?.join("\n"),
    };
    let content = match refusal.filter(|refusal| !refusal.is_empty()) {
        Some(refusal) if content.is_empty() => refusal,
        Some(refusal) => format!("{content}\n{refusal}"),
        None => content,
    };
    let tool_calls = read_each("tool_calls", tool_calls, |call| read_call(call, depth))?;
    refuse_other_content(&mut fields)?;
    Ok(Message { role, content, name, reasoning: reasoning.or(reasoning_content), tool_calls, tool_call_id })
}

/// Fails if the unread fields of a message hold something that was meant for the model.
pub fn refuse_other_content(message: &mut Fields) -> Result<(), FieldError> {
    let names = ["tool_calls", "function_call", "audio", "images", "tools"];
    names.into_iter().try_for_each(|name| message.refuse(name, &[json!([])]))
}

fn read_part(mut fields: Fields) -> Result<String, FieldError> {
    let part = ContentPart::take(&mut fields)?;
    match part.r#type.as_str() {
        "text" => required("text", part.text),
        "refusal" => required("refusal", part.refusal),
        other => Err(unsupported_part(other)),
    }
}

/// The error for a content part of this type, such as an image or a file.
pub fn unsupported_part(kind: &str) -> FieldError {
    FieldError::new("type", format!("{kind:?} is not supported; this server takes only text, not images or files"))
}

fn read_call(mut call: Fields, depth: Limit) -> Result<ToolCall, FieldError> {
    let InputCall { id, mut function } = InputCall::take(&mut call)?;
    let CalledFunction { name, arguments } =
        CalledFunction::take(&mut function).map_err(|error| error.within("function"))?;
    let arguments = match arguments {
        None => Map::new(),
        Some(Value::Object(object)) => object,
        Some(Value::String(text)) => parse_arguments(&text, depth),
        Some(_) => {
            return Err(FieldError::new("function.arguments", "must be a JSON object, or a string that holds one"));
        }
    };
    Ok(ToolCall { id, name, arguments })
}

/// Returns `None` for a hosted tool, and reports it in the `request` as ignored.
fn read_tool(mut fields: Fields, request: &mut Fields) -> Result<Option<chat::Tool>, FieldError> {
    let Tool { r#type: kind, function } = Tool::take(&mut fields)?;
    let mut function = match (kind.as_str(), function) {
        ("function", function) => required("function", function)?,
        ("custom", _) | (_, Some(_)) => return Err(FieldError::new("type", format!("must be function, not {kind:?}"))),
        (hosted, None) => {
            request.add_ignored(format!("tools.{hosted}"));
            return Ok(None);
        }
    };
    let FunctionDefinition { name, description, parameters, strict } =
        FunctionDefinition::take(&mut function).map_err(|error| error.within("function"))?;
    Ok(Some(chat::Tool { name, description, parameters, is_strict: strict, extra: function.into_map() }))
}
