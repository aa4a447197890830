//! A request's validated tools and `tool_choice`.

use std::collections::HashSet;

use serde_json::Value;

use super::dialect::ToolDialect;
use super::shape::as_list;
use super::syntax::Syntax;
use crate::chat::conversation::{Conversation, Tool, ToolChoice};
use crate::fields::{FieldError, Must};
use crate::sampling::grammar::{Allowance, Schema};

pub const TOOL_NAME: Must<String> =
    Must("1 to 256 bytes, without quotes, backslashes, angle brackets or control characters", |name| {
        is_plain_name(name) && !name.contains(['"', '\\'])
    });

/// With one of these keywords, a schema may ask for arguments that its `properties` do not list.
const OPEN_KEYWORDS: &str = "additionalProperties unevaluatedProperties patternProperties propertyNames minProperties \
                             $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if enum const dependencies \
                             dependentRequired dependentSchemas";

/// Whether a name can be written inside a `<function=…>` or `<parameter=…>` tag.
pub fn is_plain_name(name: &str) -> bool {
    (1..=256).contains(&name.len()) && !name.contains(|c: char| c.is_control() || c == '<' || c == '>')
}

#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub is_strict: bool,
    /// The schema of the arguments, or the reason why it cannot be enforced.
    pub schema: Result<Schema, String>,
}

impl Function {
    fn new(tool: &Tool, allowance: &mut Allowance) -> Self {
        let mut parameters = tool.parameters.clone().unwrap_or_default();
        // JSON Schema allows undeclared properties by default, but a function has no use for those that a model
        // invents.
        let declared = parameters.get("properties").unwrap_or(&Value::Null);
        let mut required = parameters.get("required").map_or(&[][..], as_list).iter().filter_map(Value::as_str);
        let is_declared = required.all(|key| declared.get(key).is_some());
        if is_declared && !OPEN_KEYWORDS.split(' ').any(|keyword| parameters.contains_key(keyword)) {
            parameters.insert("additionalProperties".into(), false.into());
        }
        let schema = Schema::within(allowance, &parameters.into(), tool.is_strict);
        Self { name: tool.name.clone(), is_strict: tool.is_strict, schema }
    }
}

#[derive(Debug)]
pub struct Tools {
    pub dialect: ToolDialect,
    pub(super) syntax: Syntax,
    /// All functions. Those that may be called come first.
    pub(super) functions: Vec<Function>,
    /// The names of the functions that may be called.
    pub(super) names: Vec<String>,
    pub(super) is_required: bool,
    is_single_call: bool,
    /// Whether calls can stand only at the start of the answer, so that an answer with other text has none.
    pub(super) is_calls_or_text: bool,
}

impl Tools {
    pub(in crate::chat) fn new(conversation: &Conversation, dialect: ToolDialect) -> Result<Self, FieldError> {
        let Conversation { tools, tool_choice, allowed_tools, is_single_call, .. } = conversation;
        let mut known = HashSet::new();
        if let Some(duplicate) = tools.iter().find(|tool| !known.insert(&tool.name)) {
            return Err(FieldError::new("tools", format!("the name {:?} is used twice", duplicate.name)));
        }
        let named = if let ToolChoice::Named(name) = tool_choice { Some(name) } else { None };
        if let Some(name) = allowed_tools.iter().flatten().chain(named).find(|name| !known.contains(name)) {
            return Err(FieldError::new("tool_choice", format!("{name:?} matches nothing in `tools`")));
        }
        let allowed: Option<HashSet<_>> = allowed_tools.as_ref().map(HashSet::from_iter);
        let (callable, others): (Vec<_>, Vec<_>) = tools.iter().partition(|tool| {
            *tool_choice != ToolChoice::None
                && named.is_none_or(|name| *name == tool.name)
                && allowed.as_ref().is_none_or(|names| names.contains(&tool.name))
        });
        let is_required = *tool_choice == ToolChoice::Required || named.is_some();
        if is_required && callable.is_empty() {
            return Err(FieldError::new("tool_choice", "demands a call, but matches nothing in `tools`"));
        }
        let mut allowance = Allowance::default();
        Ok(Self {
            syntax: Syntax::of(dialect),
            names: callable.iter().map(|tool| tool.name.clone()).collect(),
            functions: callable.into_iter().chain(others).map(|tool| Function::new(tool, &mut allowance)).collect(),
            is_single_call: *is_single_call || named.is_some(),
            is_calls_or_text: dialect.open().is_none(),
            is_required,
            dialect,
        })
    }

    pub fn can_be_called(&self) -> bool {
        !self.names.is_empty()
    }

    /// Whether there are tools, but none may be called.
    pub fn are_forbidden(&self) -> bool {
        !self.can_be_called() && !self.functions.is_empty()
    }

    /// Whether the grammar holds the calls within the thinking too, so that they can become the answer.
    pub fn constrains_calls_in_thinking(&self) -> bool {
        self.can_be_called() && !self.is_required && !self.is_calls_or_text
    }

    pub fn is_single_call(&self) -> bool {
        self.is_single_call
    }
}
