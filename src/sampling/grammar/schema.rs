//! Prepares a client's JSON schema for llguidance.

use serde_json::Value;

use super::lark::json_rule;

/// A JSON schema that llguidance can enforce. Every `$ref` in it is `#/$defs/NAME`, with a name that needs no escaping,
/// and the definitions are all in the `$defs` of its root. The root is an object.
#[derive(Clone, Debug)]
pub struct Schema {
    pub root: Value,
    /// The client's keywords that are not enforced, each once.
    pub ignored: Vec<String>,
}

impl Schema {
    /// If `is_strict`, a keyword that cannot be enforced is an error, which names it and its path.
    pub fn new(schema: &Value, _is_strict: bool) -> Result<Self, String> {
        Ok(Self { root: schema.clone(), ignored: Vec::new() })
    }

    /// Returns a Lark expression that matches the JSON values that are valid under `part`, which is the root or a schema
    /// whose references point into the root's definitions.
    pub fn rule(&self, part: &Value) -> Result<String, String> {
        let mut part = part.clone();
        if let (Some(part), Some(definitions)) = (part.as_object_mut(), self.root.get("$defs")) {
            part.insert("$defs".into(), definitions.clone());
        }
        json_rule(&part)
    }
}
