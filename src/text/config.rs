//! The named special tokens and the chat templates, in the layout of `tokenizer_config.json`.

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// `templates` is either one chat template or a collection of named ones.
    pub fn new(special_tokens: impl IntoIterator<Item = (String, String)>, templates: Value) -> Self {
        let tokens = special_tokens.into_iter().map(|(name, text)| (name, text.into()));
        Self(tokens.chain([("chat_template".into(), templates)]).collect())
    }

    /// The text of a named special token, such as `eos_token` or `bos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    /// All named special tokens. The chat template receives them as variables.
    pub fn special_tokens(&self) -> Map<String, Value> {
        let tokens = self.0.iter().filter(|&(name, text)| name != "chat_template" && text.is_string());
        tokens.map(|(name, text)| (name.clone(), text.clone())).collect()
    }

    /// The template called `name`, or the model's only template if it has no named ones.
    pub fn chat_template(&self, name: &str) -> Option<&str> {
        match self.0.get("chat_template")? {
            Value::Array(templates) => templates.iter().rfind(|entry| entry["name"] == name)?["template"].as_str(),
            Value::Object(templates) => templates.get(name)?.as_str(),
            template => template.as_str(),
        }
    }

    pub fn set_chat_template(&mut self, template: String) {
        self.0.insert("chat_template".into(), template.into());
    }
}
