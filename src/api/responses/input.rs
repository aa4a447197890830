//! Reads the items of a request, and makes a conversation of them and of those that came before.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::custom_input::to_arguments;
use super::output::split_item_id;
use super::tools::{ResponsesTool, ResponsesToolChoice, ToolReader};
use crate::api::ApiError;
use crate::api::body::CheckContext;
use crate::api::chat_input::{ToolChoiceMode, refuse_other_content, unsupported_part};
use crate::api::response_store::{Item, Tool, ToolName, Turn};
use crate::budget;
use crate::chat::{Conversation, Message, Role, ToolCall, parse_arguments};
use crate::fields::{FieldError, Fields, Limit, read_each, required, wire};

pub const NOT_STORED: &str = "is not stored: it is unknown, was deleted, had `store` off, or made room for newer ones";

/// The items that record what another server's hosted tools did.
const HOSTED_ITEMS: [&str; 6] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
];

wire! {
    pub struct ResponsesInput {
        /// The user's message, or a list of items.
        optional input: TextOrList as TextOrList<InputItem> = TextOrList::List(Vec::new());
        /// A system message before all others. A later request does not inherit it.
        optional instructions: String;
        /// The stored response whose conversation the input continues.
        optional previous_response_id: String;
        optional tools: Vec<Fields> as Vec<ResponsesTool> = Vec::new();
        optional tool_choice: ResponsesToolChoice = ResponsesToolChoice::Mode(ToolChoiceMode::Auto);
        optional parallel_tool_calls: bool = true;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a list of objects")]
#[schemars(inline)]
pub enum TextOrList<T = Fields> {
    Text(String),
    List(Vec<T>),
}

wire! {
    #[expect(dead_code, reason = "the type is read before the other fields")]
    struct InputItem {
        /// `message`, `agent_message`, `reasoning`, `function_call`, `function_call_output`, `custom_tool_call`,
        /// `custom_tool_call_output`, `additional_tools` or `item_reference`.
        optional r#type: String;
        /// In a reference, the id of an item in the output of a stored response.
        optional id: String;
        /// `system`, `developer`, `user` or `assistant`.
        optional role: String;
        optional content: TextOrList as TextOrList<InputPart>;
        /// It stands for the content of reasoning that has none.
        optional summary: TextOrList as TextOrList<InputPart>;
        optional call_id: String;
        optional namespace: String;
        optional name: String;
        /// A function's arguments as JSON, which may be cut off.
        optional arguments: String = String::new();
        /// A custom tool's input.
        optional input: String = String::new();
        optional output: TextOrList as TextOrList<InputPart>;
        optional tools: Vec<Fields> as Vec<ResponsesTool> = Vec::new();
    }
}

wire! {
    struct InputPart {
        /// `input_text`, `output_text`, `reasoning_text`, `summary_text` or `refusal`.
        required r#type: String;
        optional text: String;
        optional refusal: String;
    }
}

/// What a request adds to a conversation, apart from the answer.
pub struct NewItems {
    pub previous: Option<Arc<Turn>>,
    pub items: Vec<Item>,
    pub cache_salt: Option<String>,
}

/// The client's name for each tool, by the name that the model knows.
pub type ToolNames = HashMap<String, ToolName>;

pub fn take_conversation(
    context: &CheckContext,
    fields: &mut Fields,
) -> Result<(Conversation, NewItems, ToolNames), ApiError> {
    for name in ["conversation", "prompt", "context_management"] {
        fields.refuse(name, &[json!([])])?;
    }
    fields.refuse("truncation", &[json!("disabled")])?;
    let ResponsesInput { input, instructions, previous_response_id, tools, tool_choice, parallel_tool_calls } =
        ResponsesInput::take(fields)?;
    let find_turn = |id: String| {
        let missing = || FieldError::new("previous_response_id", format!("the response {id:?} {NOT_STORED}"));
        let stored = context.server.responses.get(context.api_key, &id);
        let stored = stored.ok_or_else(|| ApiError::from(missing()).with_code("previous_response_not_found"));
        stored.map(|stored| Arc::clone(&stored.turn))
    };
    let (previous, limits) = (previous_response_id.map(find_turn).transpose()?, context.server.limits());
    // A conversation that was kept apart in the prefix cache stays so.
    fields.fill("cache_salt", previous.as_ref().and_then(|turn| turn.cache_salt.clone()));
    let cache_salt = fields.get("cache_salt").and_then(Value::as_str).map(String::from);
    let mut reader = ToolReader { request: fields, limits };
    let mut tools = reader.read(tools, None)?;
    let items = match input {
        TextOrList::Text(text) => vec![Item::Message(Role::User, text)],
        TextOrList::List(items) => {
            read_each("input", items, |item| read_item(item, context, &mut reader))?.into_iter().flatten().collect()
        }
    };
    if items.is_empty() && previous.is_none() && instructions.is_none() {
        return Err(FieldError::new("input", "is required, and must hold at least one message").into());
    }

    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    let own_names = HashSet::<_>::from_iter(tools.iter().map(|tool| tool.function.name.clone()));
    let earlier = previous.iter().flat_map(|turn| turn.history()).map(|item| (item, true));
    for (item, is_stored) in earlier.chain(items.iter().map(|item| (item, false))) {
        let is_current = |tool: &&Tool| !is_stored || !own_names.contains(&tool.function.name);
        budget::reserve(&mut messages, 1)?;
        budget::reserve_ahead(2 * item.bytes())?;
        match item {
            Item::Tools(more) => {
                more.iter().filter(is_current).try_for_each(|tool| add_tool(&mut tools, tool, limits.tools))?
            }
            item => add_item(&mut messages, item, limits.json_depth),
        }
    }
    limits.tools.check("tools", tools.len())?;
    let (tool_choice, allowed_tools) = tool_choice.resolve(&tools, limits)?;
    let (names, tools) = tools.into_iter().map(|tool| ((tool.function.name.clone(), tool.name), tool.function)).unzip();
    let conversation =
        Conversation { messages, tools, tool_choice, allowed_tools, is_single_call: !parallel_tool_calls };
    Ok((conversation, NewItems { previous, items, cache_salt }, names))
}

/// Returns `None` for an item that has nothing for the prompt.
fn read_item(mut fields: Fields, context: &CheckContext, reader: &mut ToolReader) -> Result<Option<Item>, FieldError> {
    let is_reference = fields.get("id").is_some() && fields.get("role").is_none();
    let kind: String = fields.take_or("type", if is_reference { "item_reference" } else { "message" }.into())?;
    if HOSTED_ITEMS.contains(&kind.as_str()) {
        reader.request.add_ignored(format!("input.{kind}"));
        return Ok(None);
    }
    let mut take = || InputItem::take(&mut fields);
    Ok(Some(match kind.as_str() {
        "message" => {
            let InputItem { role, content, .. } = take()?;
            refuse_other_content(&mut fields)?;
            let role = match required("role", role)?.as_str() {
                "system" | "developer" => Role::System,
                "user" => Role::User,
                "assistant" => Role::Assistant,
                other => {
                    let reason = format!("must be system, developer, user or assistant, not {other:?}");
                    return Err(FieldError::new("role", reason));
                }
            };
            Item::Message(role, required("content", read_text("content", content)?)?)
        }
        // Codex gives a sub-agent its task in this item. With an open model, the encrypted part is plain text.
        "agent_message" => {
            let read_part = |mut part: Fields| match part.take("encrypted_content")? {
                Some(text) => Ok(text),
                None => part.require::<String>("text"),
            };
            Item::Message(Role::User, read_each("content", fields.require("content")?, read_part)?.concat())
        }
        "reasoning" => {
            let InputItem { content, summary, .. } = take()?;
            if fields.get("encrypted_content").is_some() {
                reader.request.add_ignored("input.encrypted_content");
            }
            let texts = [read_text("content", content)?, read_text("summary", summary)?];
            return Ok(texts.into_iter().flatten().find(|text| !text.is_empty()).map(Item::Reasoning));
        }
        "function_call" | "custom_tool_call" => {
            let InputItem { call_id, namespace, name, arguments, input, .. } = take()?;
            let name = ToolName { namespace, name: required("name", name)?, is_custom: kind == "custom_tool_call" };
            let arguments = if name.is_custom { to_arguments(&input) } else { arguments };
            Item::Call { id: required("call_id", call_id)?, name: name.flat(), arguments }
        }
        "function_call_output" | "custom_tool_call_output" => {
            let InputItem { call_id, output, .. } = take()?;
            let output = required("output", read_text("output", output)?)?;
            Item::Result { call_id: required("call_id", call_id)?, output }
        }
        "additional_tools" => Item::Tools(reader.read(take()?.tools, None)?),
        "item_reference" => find_item(context, &required("id", take()?.id)?)?,
        "input_image" | "input_file" | "input_audio" => return Err(unsupported_part(&kind)),
        other => return Err(FieldError::new("type", format!("items of the type {other:?} are not supported"))),
    }))
}

fn read_text(field: &str, content: Option<TextOrList>) -> Result<Option<String>, FieldError> {
    let read_part = |mut fields: Fields| {
        let InputPart { r#type: kind, text, refusal } = InputPart::take(&mut fields)?;
        match kind.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => required("text", text),
            "refusal" => required("refusal", refusal),
            other => Err(unsupported_part(other)),
        }
    };
    let read = |content| match content {
        TextOrList::Text(text) => Ok(text),
        TextOrList::List(parts) => Ok(read_each(field, parts, read_part)?.join("\n")),
    };
    content.map(read).transpose()
}

fn find_item(context: &CheckContext, id: &str) -> Result<Item, FieldError> {
    let missing = || FieldError::new("id", format!("the item {id:?} is not in the output of a stored response"));
    let (response_id, index) = split_item_id(id).ok_or_else(missing)?;
    let stored = context.server.responses.get(context.api_key, &response_id).ok_or_else(missing)?;
    let item = stored.turn.output.get(index).ok_or_else(missing)?;
    budget::reserve_ahead(item.bytes()).map_err(|refusal| FieldError::new("id", refusal))?;
    Ok(item.clone())
}

/// A tool that is defined again keeps its place.
fn add_tool(tools: &mut Vec<Tool>, tool: &Tool, limit: Limit) -> Result<(), FieldError> {
    match tools.iter_mut().find(|known| known.function.name == tool.function.name) {
        Some(known) => known.clone_from(tool),
        None => tools.push(tool.clone()),
    }
    limit.check("tools", tools.len())
}

/// The reasoning, the text and the calls of one turn become one message, as they are in chat completions.
fn add_item(messages: &mut Vec<Message>, item: &Item, depth: Limit) {
    match item {
        Item::Message(Role::Assistant, text) => Message::assistant_turn(messages, false).add_text(text),
        Item::Message(role, text) => messages.push(Message::new(*role, text)),
        Item::Reasoning(text) => Message::assistant_turn(messages, false).add_reasoning(text),
        Item::Call { id, name, arguments } => {
            let call = ToolCall { id: id.clone(), name: name.clone(), arguments: parse_arguments(arguments, depth) };
            Message::assistant_turn(messages, true).tool_calls.push(call);
        }
        Item::Result { call_id, output } => {
            messages.push(Message { tool_call_id: Some(call_id.clone()), ..Message::new(Role::Tool, output) });
        }
        Item::Tools(_) => {}
    }
}
