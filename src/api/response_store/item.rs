//! What is kept of the items of a request or a response: the parts that can reach a later prompt.

use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::chat::{self, Role};
use crate::fields::value_bytes;

/// The memory of a tool, apart from its texts and the values of its schema.
const TOOL_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub enum Item {
    Message(Role, String),
    Reasoning(String),
    /// The name is the one that the model knows, and the arguments are JSON that may be cut off.
    Call {
        id: String,
        name: String,
        arguments: String,
    },
    Result {
        call_id: String,
        output: String,
    },
    /// Tools that are offered beside those of the request.
    Tools(Vec<Tool>),
}

/// A function or a custom tool.
#[derive(Clone)]
pub struct Tool {
    /// The tool as the model sees it, which is always a function outside any namespace.
    pub function: chat::Tool,
    pub name: ToolName,
}

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

impl ToolName {
    /// The name that the model knows.
    pub fn flat(&self) -> String {
        self.namespace.as_ref().map_or_else(|| self.name.clone(), |namespace| format!("{namespace}__{}", self.name))
    }
}

impl Item {
    pub fn bytes(&self) -> usize {
        let held = |text: &String| BLOCK_OVERHEAD + text.capacity();
        let tool_bytes = |Tool { function, .. }: &Tool| {
            // The lists and maps of a schema may have twice the capacity that they need.
            let schema = function.parameters.iter().flatten().map(|(key, value)| held(key) + 2 * value_bytes(value));
            TOOL_BYTES + 2 * held(&function.name) + function.description.iter().map(held).chain(schema).sum::<usize>()
        };
        size_of::<Self>()
            + match self {
                Self::Message(_, text) | Self::Reasoning(text) => held(text),
                Self::Call { id, name, arguments } => held(id) + held(name) + held(arguments),
                Self::Result { call_id, output } => held(call_id) + held(output),
                Self::Tools(tools) => tools.iter().map(tool_bytes).sum(),
            }
    }
}
