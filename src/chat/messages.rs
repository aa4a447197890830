//! Converts OpenAI's messages to the form that chat templates expect.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::fields::{FieldError, Fields, Limit, parse_json, wire};

wire! {
    pub struct InputMessage {
        required role: Role;
        /// Required, except in an assistant's message.
        optional content: InputContent;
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
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a list of text parts")]
pub enum InputContent {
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
        /// A JSON object, or a string that holds one.
        optional arguments: Value;
    }
}

/// Reads each object of a list. An error names the index of the invalid object.
pub fn read_each<T>(
    field: &str,
    items: Vec<Fields>,
    read: impl Fn(Fields) -> Result<T, FieldError>,
) -> Result<Vec<T>, FieldError> {
    let read = |(index, item)| read(item).map_err(|error| error.within(&format!("{field}[{index}]")));
    items.into_iter().enumerate().map(read).collect()
}

/// Reads a conversation. `depth` limits the nesting of the JSON in tool-call arguments.
pub fn read(messages: Vec<Fields>, depth: Limit) -> Result<Vec<Value>, FieldError> {
    if messages.is_empty() {
        return Err(FieldError::new("messages", "must hold at least one message"));
    }
    read_each("messages", messages, |message| read_message(message, depth))
}

fn read_message(mut fields: Fields, depth: Limit) -> Result<Value, FieldError> {
    // Ollama calls the reasoning `thinking`.
    let thinking = fields.take_value("thinking");
    fields.fill("reasoning", thinking);
    let input = InputMessage::take(&mut fields)?;
    let role = match input.role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let content = match input.content {
        None if role == "assistant" => String::new(),
        None => return Err(FieldError::missing("content")),
        Some(InputContent::Text(text)) => text,
        Some(InputContent::Parts(parts)) => read_each("content", parts, read_part)?.join("\n"),
    };
    let mut message = json!({ "role": role, "content": content });
    let reasoning = input.reasoning.or(input.reasoning_content);
    for (name, text) in [
        ("name", input.name),
        ("tool_call_id", input.tool_call_id),
        ("reasoning", reasoning.clone()),
        ("reasoning_content", reasoning),
    ] {
        if let Some(text) = text {
            message[name] = text.into();
        }
    }
    let calls = read_each("tool_calls", input.tool_calls, |call| read_call(call, depth))?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    for name in ["function_call", "audio", "images", "tools"] {
        fields.refuse(name, &[json!([])])?;
    }
    Ok(message)
}

fn read_part(mut fields: Fields) -> Result<String, FieldError> {
    let part = ContentPart::take(&mut fields)?;
    match part.r#type.as_str() {
        "text" => part.text.ok_or_else(|| FieldError::missing("text")),
        "refusal" => part.refusal.ok_or_else(|| FieldError::missing("refusal")),
        other => Err(FieldError::new("type", format!("{other:?} is not supported; this server takes only text"))),
    }
}

fn read_call(mut call: Fields, depth: Limit) -> Result<Value, FieldError> {
    let InputCall { id, mut function } = InputCall::take(&mut call)?;
    let CalledFunction { name, arguments } =
        CalledFunction::take(&mut function).map_err(|error| error.within("function"))?;
    let arguments = match arguments {
        Some(Value::String(text)) if !text.trim().is_empty() => {
            parse_json(&text, depth).and_then(serde_json::from_value)
        }
        None | Some(Value::String(_)) => Ok(Map::new()),
        Some(other) => serde_json::from_value(other),
    };
    let arguments =
        arguments.map_err(|error| FieldError::new("function.arguments", format!("must be a JSON object: {error}")))?;
    let function = Value::from_iter([("name", name.into()), ("arguments", Value::Object(arguments))]);
    Ok(Value::from_iter([("id", id.into()), ("type", "function".into()), ("function", function)]))
}
