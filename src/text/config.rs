//! `tokenizer_config.json`: the names of special tokens, and the chat template.

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// The text of `eos_token`, `bos_token` and the like, which a file gives as a string or as an object.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        let token = self.0.get(name)?;
        token.as_str().or_else(|| token["content"].as_str())
    }

    /// The only template, or the one with this name if the file lists several.
    pub fn chat_template(&self, name: &str) -> Option<&str> {
        let templates = self.0.get("chat_template")?;
        templates
            .as_str()
            .or_else(|| templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str())
    }

    pub fn set_chat_template(&mut self, template: String) {
        self.0.insert("chat_template".into(), template.into());
    }
}
