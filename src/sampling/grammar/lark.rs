//! Writes Lark, the grammar notation that llguidance reads.

use serde_json::{Value, json};

use crate::budget;
use crate::fields::{Limit, value_bytes};

/// The whitespace that is allowed between two JSON tokens. Its length is bounded, or a model could fill its whole
/// output with it.
const JSON_WHITESPACE: &str = r"[ \t\n\r]{1,24}";

/// A grammar in Lark. The first two forms can be embedded in another grammar.
pub enum Lark {
    /// The right-hand side of the start rule.
    Expression(String),
    /// The right-hand side of one terminal, which the lexer matches as a whole.
    Terminal(String),
    /// A complete grammar, with its own start rule.
    Rules(String),
}

impl Lark {
    /// The text of the complete grammar.
    pub fn text(&self) -> String {
        match self {
            Self::Expression(expression) => format!("start: {expression}"),
            Self::Terminal(expression) => format!("start: CHOICE\nCHOICE: {expression}"),
            Self::Rules(rules) => rules.clone(),
        }
    }
}

pub fn check_size(grammar: &str, limit: Limit) -> anyhow::Result<()> {
    anyhow::ensure!(grammar.len() <= limit.max, "the grammar is too large: {} is past {limit}", grammar.len());
    Ok(())
}

/// Returns a Lark expression that matches exactly `text`.
pub fn literal(text: &str) -> String {
    // Lark's string literals are like JSON's, except that a raw DEL character is an error.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Returns a Lark expression that matches the JSON values that are valid under `schema`.
pub fn json_rule(schema: &Value) -> Result<String, String> {
    budget::reserve_ahead(2 * value_bytes(schema)).map_err(|refusal| refusal.to_string())?;
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("the schema must be a JSON object".into()),
    };
    // Without general escapes, a model that begins `\u00e9` would be forced to write a control character.
    let options = json!({ "whitespace_pattern": JSON_WHITESPACE, "json_allow_general_unicode_escapes": true });
    schema.insert("x-guidance".into(), options);
    Ok(format!("%json {}", Value::Object(schema)))
}
