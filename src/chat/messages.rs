//! OpenAI's messages, in the shape that chat templates expect.

use serde_json::{Map, Value, json};

use crate::fields::{Fields, Invalid};

/// Reads each object of a list, and names the one that is at fault.
pub fn read_each<T>(
    field: &str,
    items: Vec<Fields>,
    read: impl Fn(Fields) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    let read = |(index, item)| read(item).map_err(|error| error.within(&format!("{field}[{index}]")));
    items.into_iter().enumerate().map(read).collect()
}

pub fn take(fields: &mut Fields) -> Result<Vec<Value>, Invalid> {
    let messages: Vec<Fields> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(Invalid::new("messages", "must hold at least one message"));
    }
    read_each("messages", messages, read_message)
}

fn read_message(mut fields: Fields) -> Result<Value, Invalid> {
    let role = match fields.require::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        other => {
            return Err(Invalid::new(
                "role",
                format!("must be system, developer, user, assistant or tool, not {other:?}"),
            ));
        }
    };
    let content = match fields.take_value("content") {
        None if role == "assistant" => String::new(),
        Some(Value::String(text)) => text,
        Some(parts @ Value::Array(_)) => {
            let parts = serde_json::from_value(parts).map_err(|error| Invalid::new("content", error))?;
            read_each("content", parts, read_part)?.join("\n")
        }
        _ => return Err(Invalid::new("content", "must be a string or a list of text parts")),
    };
    let mut message = json!({ "role": role, "content": content });
    for name in ["name", "tool_call_id"] {
        if let Some(text) = fields.take::<String>(name)? {
            message[name] = text.into();
        }
    }
    if let Some(reasoning) = fields.take::<String>("reasoning")?.or(fields.take("reasoning_content")?) {
        message["reasoning"] = reasoning.clone().into();
        message["reasoning_content"] = reasoning.into();
    }
    let calls = read_each("tool_calls", fields.take_or("tool_calls", Vec::new())?, read_call)?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    fields.refuse("function_call", &[])?;
    fields.refuse("audio", &[])?;
    Ok(message)
}

fn read_part(mut part: Fields) -> Result<String, Invalid> {
    match part.require::<String>("type")?.as_str() {
        "text" => part.require("text"),
        "refusal" => part.require("refusal"),
        other => Err(Invalid::new("type", format!("{other:?} is not supported; this server takes only text"))),
    }
}

fn read_call(mut call: Fields) -> Result<Value, Invalid> {
    let read_function = |mut function: Fields| {
        let arguments = match function.take_value("arguments") {
            Some(Value::String(text)) if !text.trim().is_empty() => serde_json::from_str(&text),
            None | Some(Value::String(_)) => Ok(Map::new()),
            Some(other) => serde_json::from_value(other),
        };
        let arguments =
            arguments.map_err(|error| Invalid::new("arguments", format!("must be a JSON object: {error}")))?;
        Ok(json!({ "name": function.require::<String>("name")?, "arguments": arguments }))
    };
    let function = read_function(call.require("function")?).map_err(|error: Invalid| error.within("function"))?;
    Ok(json!({ "id": call.take_or("id", String::new())?, "type": "function", "function": function }))
}
