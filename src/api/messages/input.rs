//! Reads a conversation in Anthropic's format. It gives the messages that chat completions would have for it.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::api::chat_input::{refuse_other_content, unsupported_part};
use crate::chat::tools::TOOL_NAME;
use crate::chat::{Conversation, Message, Role, Tool, ToolCall, ToolChoice};
use crate::fields::{FieldError, Fields, read_each, required, wire};

/// Agents put a line with this start in the system prompt. It changes between requests, and so would defeat the prefix
/// cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

wire! {
    pub struct MessagesConversation {
        /// If the last one is the assistant's and has no calls, the answer continues it.
        required messages: Vec<Fields> as Vec<MessageParam>;
        optional system: BlockList;
        optional tools: Vec<Fields> as Vec<ToolParam> = Vec::new();
        optional tool_choice: Fields as ToolChoiceParam;
    }
}

wire! {
    struct MessageParam {
        required role: MessageRole;
        required content: BlockList;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MessageRole {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a list of content blocks")]
pub enum BlockList {
    Text(String),
    Blocks(#[schemars(with = "Vec<BlockParam>")] Vec<Fields>),
}

wire! {
    struct BlockParam {
        /// `text`, `thinking`, `redacted_thinking`, `tool_use`, `tool_result`, or within a result `tool_reference`.
        required r#type: String;
        optional text: String;
        optional thinking: String;
        optional id: String = String::new();
        optional name: String;
        optional input: Map<String, Value> = Map::new();
        optional tool_use_id: String;
        optional content: BlockList;
        optional is_error: bool = false;
        /// `failed` is another way to set `is_error`.
        optional status: String;
        optional tool_name: String;
    }
}

wire! {
    struct ToolParam {
        /// `custom`. A tool that Anthropic defines, such as `web_search_20250305`, is skipped.
        optional r#type: String = "custom".into();
        optional name: String, TOOL_NAME;
        optional description: String;
        /// A JSON schema.
        optional input_schema: Map<String, Value>;
        /// Refuse a schema that cannot be enforced in full.
        optional strict: bool = false;
    }
}

wire! {
    struct ToolChoiceParam {
        required r#type: ToolChoiceType;
        /// The tool to call, with the type `tool`.
        optional name: String;
        optional disable_parallel_tool_use: bool = false;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ToolChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

/// Also sets `continue_final_message` in `fields`, if the conversation ends with the start of the answer.
pub fn take_conversation(fields: &mut Fields) -> Result<Conversation, FieldError> {
    let MessagesConversation { messages: turns, system, tools, tool_choice } = MessagesConversation::take(fields)?;
    let mut messages = Vec::new();
    system.map_or(Ok(()), |system| read_system("system", system, &mut messages))?;
    if turns.is_empty() {
        return Err(FieldError::new("messages", "must hold at least one message"));
    }
    read_each("messages", turns, |turn| read_turn(turn, &mut messages))?;
    let is_unfinished = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    if fields.get("add_generation_prompt").is_none() && fields.get("continue_final_message").is_none() {
        // An empty start is no start, and the model may then think first.
        messages.pop_if(|last| is_unfinished(last) && last.content.is_empty() && last.reasoning.is_none());
        fields.fill("continue_final_message", messages.last().is_some_and(is_unfinished));
    }
    let tools = read_each("tools", tools, |tool| read_tool(tool, fields))?.into_iter().flatten().collect();
    let choice = tool_choice.map(read_tool_choice).transpose().map_err(|error| error.within("tool_choice"))?;
    let (tool_choice, is_single_call) = choice.unwrap_or_default();
    Ok(Conversation { messages, tools, tool_choice, allowed_tools: None, is_single_call })
}

/// Passes each block to `read`, which returns the block's text if it has any. A string is one block of text.
fn read_blocks(
    field: &str,
    content: BlockList,
    mut read: impl FnMut(BlockParam) -> Result<Option<String>, FieldError>,
) -> Result<Vec<String>, FieldError> {
    let blocks = match content {
        BlockList::Text(text) => return Ok(vec![text]),
        BlockList::Blocks(blocks) => blocks,
    };
    let texts = read_each(field, blocks, |mut block| match block.get("type").and_then(Value::as_str) {
        None | Some("text" | "thinking" | "redacted_thinking" | "tool_use" | "tool_result" | "tool_reference") => {
            read(BlockParam::take(&mut block)?)
        }
        Some(kind @ ("image" | "document" | "container_upload")) => Err(unsupported_part(kind)),
        Some(other) => Err(FieldError::new("type", format!("blocks of the type {other:?} are not supported"))),
    });
    Ok(texts?.into_iter().flatten().collect())
}

fn read_text(block: BlockParam) -> Result<Option<String>, FieldError> {
    match block.r#type.as_str() {
        "text" => required("text", block.text).map(Some),
        "tool_reference" => required("tool_name", block.tool_name).map(Some),
        other => Err(FieldError::new("type", format!("a {other} block does not belong in a message of this role"))),
    }
}

fn read_turn(mut fields: Fields, messages: &mut Vec<Message>) -> Result<(), FieldError> {
    let MessageParam { role, content } = MessageParam::take(&mut fields)?;
    refuse_other_content(&mut fields)?;
    match role {
        MessageRole::System => read_system("content", content, messages),
        MessageRole::User => read_user(content, messages),
        MessageRole::Assistant => read_assistant(content, messages),
    }
}

fn read_system(field: &str, content: BlockList, messages: &mut Vec<Message>) -> Result<(), FieldError> {
    let without_header = |text: String| match text.starts_with(BILLING_HEADER) {
        true => text.split_once('\n').map(|(_, rest)| rest.to_owned()).filter(|rest| !rest.is_empty()),
        false => Some(text),
    };
    let text =
        Vec::from_iter(read_blocks(field, content, read_text)?.into_iter().filter_map(without_header)).join("\n");
    messages.extend((!text.is_empty()).then(|| Message::new(Role::System, text)));
    Ok(())
}

/// Each result is a message of its own. The text follows them, because results must come straight after their calls.
fn read_user(content: BlockList, messages: &mut Vec<Message>) -> Result<(), FieldError> {
    let before = messages.len();
    let texts = read_blocks("content", content, |block| match block.r#type.as_str() {
        "tool_result" => {
            messages.push(read_result(block)?);
            Ok(None)
        }
        _ => read_text(block),
    })?;
    if !texts.is_empty() || messages.len() == before {
        messages.push(Message::new(Role::User, texts.join("\n")));
    }
    Ok(())
}

fn read_result(block: BlockParam) -> Result<Message, FieldError> {
    let id = required("tool_use_id", block.tool_use_id)?;
    let mut text =
        block.content.map_or(Ok(Vec::new()), |content| read_blocks("content", content, read_text))?.join("\n");
    // Templates have no place for the flag.
    if (block.is_error || block.status.as_deref() == Some("failed")) && !text.starts_with("Error") {
        text.insert_str(0, "Error: ");
    }
    Ok(Message { tool_call_id: Some(id), ..Message::new(Role::Tool, text) })
}

/// All blocks of a turn become one message, even if the client sends them in several.
fn read_assistant(content: BlockList, messages: &mut Vec<Message>) -> Result<(), FieldError> {
    let (mut thoughts, mut calls) = (Vec::new(), Vec::new());
    let texts = read_blocks("content", content, |block| {
        match block.r#type.as_str() {
            "thinking" => thoughts.push(required("thinking", block.thinking)?),
            "redacted_thinking" => {}
            "tool_use" => {
                calls.push(ToolCall { id: block.id, name: required("name", block.name)?, arguments: block.input })
            }
            _ => return read_text(block),
        }
        Ok(None)
    })?;
    let message = Message::assistant_turn(messages, !calls.is_empty());
    thoughts.iter().for_each(|thought| message.add_reasoning(thought));
    message.add_text(&texts.join("\n"));
    message.tool_calls.extend(calls);
    Ok(())
}

/// Returns `None` for a tool that has no schema because Anthropic defines it, and reports it in the `request` as
/// ignored.
fn read_tool(mut fields: Fields, request: &mut Fields) -> Result<Option<Tool>, FieldError> {
    let ToolParam { r#type: kind, name, description, input_schema, strict } = ToolParam::take(&mut fields)?;
    if input_schema.is_none() && !matches!(kind.as_str(), "custom" | "function") {
        request.add_ignored(format!("tools.{kind}"));
        return Ok(None);
    }
    let (parameters, name) = (Some(required("input_schema", input_schema)?), required("name", name)?);
    // Every prompt is cached, and all arguments are streamed as they are made.
    for hint in ["cache_control", "eager_input_streaming"] {
        fields.take_value(hint);
    }
    request.add_unread("tools", &fields);
    Ok(Some(Tool { name, description, parameters, is_strict: strict, ..Tool::default() }))
}

/// Returns the choice, and whether the answer ends with its first call.
fn read_tool_choice(mut fields: Fields) -> Result<(ToolChoice, bool), FieldError> {
    let ToolChoiceParam { r#type: kind, name, disable_parallel_tool_use } = ToolChoiceParam::take(&mut fields)?;
    let choice = match kind {
        ToolChoiceType::Auto => ToolChoice::Auto,
        ToolChoiceType::Any => ToolChoice::Required,
        ToolChoiceType::Tool => ToolChoice::Named(required("name", name)?),
        ToolChoiceType::None => ToolChoice::None,
    };
    Ok((choice, disable_parallel_tool_use))
}
