//! Puts the saved chunks of a stream together, as a client does. No chunk may take back what an earlier one has said.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

/// The strings that come in pieces.
const PIECEWISE: [&str; 6] = ["text", "content", "reasoning", "reasoning_content", "name", "arguments"];

pub fn join_stream(mut chunks: Vec<Value>) -> Result<Value> {
    // The last chunk of each choice of `/generate` is like a whole response.
    if chunks.iter().all(|chunk| chunk["meta_info"]["finish_reason"].is_object()) {
        chunks.sort_by_key(|chunk| chunk["index"].as_u64());
        return Ok(if chunks.len() == 1 && chunks[0]["index"].is_null() { chunks.remove(0) } else { chunks.into() });
    }
    let (mut whole, mut choices) = (json!({}), Value::Null);
    for chunk in chunks {
        let Value::Object(mut chunk) = chunk else { bail!("a chunk must be an object") };
        let Some(parts) = chunk.remove("choices") else {
            bail!("only the streams of completions and chat can be checked; save the other routes' final responses")
        };
        append(&mut choices, "choices", parts)?;
        chunk.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(name, value)| whole[name] = value);
    }
    choices.as_array_mut().into_iter().for_each(|choices| choices.sort_by_key(|choice| choice["index"].as_u64()));
    whole["choices"] = choices;
    Ok(whole)
}

/// Adds `part` to `whole`. Both are the field `name`.
fn append(whole: &mut Value, name: &str, part: Value) -> Result<()> {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) if PIECEWISE.contains(&name) => *text += &more,
        (whole @ (Value::Null | Value::Object(_)), Value::Object(fields)) => {
            ensure!(whole["finish_reason"].is_null(), "a choice goes on after its finish reason");
            for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
                ensure!(name != "message", "a chunk has a `message`, and not a `delta`");
                append(&mut whole[if name == "delta" { "message" } else { &name }], &name, value)?;
            }
        }
        (whole @ (Value::Null | Value::Array(_)), Value::Array(parts)) if matches!(name, "choices" | "tool_calls") => {
            let mut items = if let Value::Array(items) = whole.take() { items } else { Vec::new() };
            for part in parts {
                let known = items.iter().position(|item| item["index"] == part["index"]);
                append(
                    match known {
                        Some(at) => &mut items[at],
                        None => items.push_mut(Value::Null),
                    },
                    "",
                    part,
                )?;
            }
            *whole = items.into();
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (whole @ Value::Null, part) => *whole = part,
        (whole, part) => ensure!(*whole == part, "a chunk contradicts an earlier one in `{name}`"),
    }
    Ok(())
}
