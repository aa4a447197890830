//! A conversation, independent of the protocol that it arrived in.

use serde_json::{Map, Value, json};

use crate::fields::value_bytes;

/// The memory of a small JSON object, apart from its texts.
const OBJECT_BYTES: usize = 512;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// If this is set, all tools are in the prompt, but only those with these names may be called.
    pub allowed_tools: Option<Vec<String>>,
    /// Whether the answer ends with its first call.
    pub is_single_call: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    System,
    User,
    Assistant,
    /// A call's result.
    Tool,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

/// A function that the model may call.
#[derive(Clone, Default)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Map<String, Value>>,
    /// Whether a keyword of the schema that cannot be enforced is an error.
    pub is_strict: bool,
    /// Further keys of the definition, such as transformers' `return`, which only the template reads.
    pub extra: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    /// Exactly one call, of the function with this name.
    Named(String),
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), name: None, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }

    /// The message that a further part of the assistant's belongs to, for protocols that send the reasoning, the text
    /// and the calls of one turn apart. A text that no call follows is the end of its turn.
    pub fn assistant_turn(messages: &mut Vec<Self>, adds_calls: bool) -> &mut Self {
        let goes_on = |last: &Self| adds_calls || last.content.is_empty() || !last.tool_calls.is_empty();
        if !messages.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
            messages.push(Self::new(Role::Assistant, ""));
        }
        messages.last_mut().expect("there is a message")
    }

    pub fn add_text(&mut self, text: &str) {
        append(&mut self.content, "\n", text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.reasoning.get_or_insert_default(), "\n", text);
        }
    }

    /// Estimates the memory that a copy takes, in this form or as a template's value.
    pub fn bytes(&self) -> usize {
        let call_bytes =
            |ToolCall { id, name, arguments }: &ToolCall| OBJECT_BYTES + id.len() + name.len() + map_bytes(arguments);
        // Templates get the reasoning under two names.
        let texts = [&self.name, &self.reasoning, &self.reasoning, &self.tool_call_id].into_iter().flatten();
        OBJECT_BYTES
            + self.content.len()
            + texts.map(String::len).chain(self.tool_calls.iter().map(call_bytes)).sum::<usize>()
    }

    /// The message as chat templates expect it.
    pub(super) fn to_value(&self) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({ "role": role, "content": self.content });
        for (key, text) in [
            ("name", &self.name),
            ("tool_call_id", &self.tool_call_id),
            ("reasoning", &self.reasoning),
            ("reasoning_content", &self.reasoning),
        ] {
            if let Some(text) = text {
                message[key] = text.as_str().into();
            }
        }
        if !self.tool_calls.is_empty() {
            let call_value = |ToolCall { id, name, arguments }: &ToolCall| {
                let function = json!({ "name": name, "arguments": arguments });
                json!({ "id": id, "type": "function", "function": function })
            };
            message["tool_calls"] = self.tool_calls.iter().map(call_value).collect();
        }
        message
    }
}

impl Tool {
    /// Estimates the memory that a copy takes.
    pub fn bytes(&self) -> usize {
        let texts = self.name.len() + self.description.as_ref().map_or(0, String::len);
        texts + self.parameters.iter().chain([&self.extra]).map(map_bytes).sum::<usize>()
    }

    /// The definition as chat templates expect it. It is the same in every protocol, and whether or not it is strict.
    pub(super) fn into_value(self) -> Value {
        let mut function = Map::from_iter([("name".into(), self.name.into())]);
        function.extend(self.description.map(|text| ("description".into(), text.into())));
        function.extend(self.parameters.map(|schema| ("parameters".into(), schema.into())));
        function.extend(self.extra);
        Value::from_iter([("type", "function".into()), ("function", Value::Object(function))])
    }
}

fn map_bytes(map: &Map<String, Value>) -> usize {
    OBJECT_BYTES + map.iter().map(|(key, value)| OBJECT_BYTES / 4 + key.len() + value_bytes(value)).sum::<usize>()
}

/// Adds `text`, after a `separator` unless either side is empty.
pub(super) fn append(content: &mut String, separator: &str, text: &str) {
    if !content.is_empty() && !text.is_empty() {
        *content += separator;
    }
    *content += text;
}
