//! What a model's files say about the form of its inputs.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// How a client's text becomes the model's input.
#[derive(Clone, Default)]
pub struct InputFormat {
    /// The texts that may be put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt_name: Option<String>,
    /// Whether the tokens of such a prompt are left out of the pooling.
    pub excludes_prompt: bool,
    pub max_tokens: Option<usize>,
    pub lowercases: bool,
    pub omits_special_tokens: bool,
    pub chat: Option<ChatWrapping>,
}

/// Texts are written as messages, with the model's chat template.
#[derive(Clone)]
pub struct ChatWrapping {
    /// Whether a message's content is a list of parts, and not a string.
    pub has_parts: bool,
    pub variables: Map<String, Value>,
}
