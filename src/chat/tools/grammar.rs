//! Builds the grammar that makes each tool call name a known function and match that function's schema.

use serde_json::{Value, json};

use super::value_format::{ValueFormat, constraining_keywords};
use super::xml::VALUE_END;
use super::{Function, ToolChoiceMode, ToolDialect, Tools, is_plain_name};
use crate::fields::FieldError;
use crate::sampling::grammar::{Lark, Scope, Source, json_rule, literal};
use crate::text::{ChatFormat, Marker};

const ANY_TEXT: &str = "/(?s:.*)/";

impl Tools {
    /// Returns the request's grammar, which allows tool calls, the `answer` grammar, or a choice of both. `tags` holds
    /// the ids of the tool-call tags. If the tokenizer has no such tokens, the grammar matches the tags as text.
    pub fn combine_grammar(
        &mut self,
        answer: Option<Source>,
        format: &ChatFormat,
    ) -> Result<Option<Source>, FieldError> {
        if self.mode == ToolChoiceMode::None {
            return Ok(answer);
        }
        let reason = "the chat template has no <tool_call> format; start the server with a --chat-template that has";
        let dialect = self.dialect.ok_or_else(|| FieldError::new("tools", reason))?;
        if answer.is_none() && !self.has_grammar {
            return Ok(None);
        }
        self.has_grammar = true;
        let [open, close] = [&format.call_open, &format.call_close].map(|marker| match marker {
            Some(Marker { id: Some(id), .. }) => format!("<[{id}]>"),
            Some(Marker { text, .. }) => literal(text),
            None => String::new(),
        });
        let calls =
            if self.is_single_call { format!("{open} call") } else { format!(r#"{open} call ("\n" {open} call)*"#) };
        let (start, scope) = match answer {
            _ if self.mode == ToolChoiceMode::Required => (calls, Scope::Answer),
            Some(answer) => {
                self.is_calls_or_answer = true;
                let reason =
                    "cannot be combined with tools; use a JSON schema, a regex or a choice, or tool_choice none";
                let (Lark::Expression(expression) | Lark::Terminal(expression)) = answer.lark else {
                    return Err(FieldError::new(answer.field, reason));
                };
                (format!("answer | {calls}\nanswer: {expression}"), Scope::Answer)
            }
            None => ("call".into(), Scope::ToolCall { ends_output: self.is_single_call }),
        };
        let mut rules = Vec::new();
        let mut bodies = Vec::new();
        for (function_index, function) in self.functions.iter().enumerate() {
            let body = match dialect {
                ToolDialect::Json => json_call(function, function_index, &mut rules),
                ToolDialect::Xml => xml_call(function, function_index, &mut rules),
            };
            bodies.push(body.map_err(|reason| {
                FieldError::new("tools", format!("the parameters of {:?}: {reason}", function.name))
            })?);
        }
        if dialect == ToolDialect::Xml {
            rules.push(format!("text[lazy]: {ANY_TEXT} {}", literal(&format!("{VALUE_END}\n"))));
        }
        let lark = format!("start: {start}\ncall: ({}) {close}\n{}", bodies.join(" | "), rules.join("\n"));
        Ok(Some(Source { field: "tools".into(), lark: Lark::Rules(lark), scope, ignored: Vec::new(), fallback: None }))
    }
}

/// Returns the expression for a call in the JSON dialect, and appends the rules that it uses to `rules`.
fn json_call(function: &Function, function_index: usize, rules: &mut Vec<String>) -> Result<String, String> {
    let arguments = match function.is_enforced {
        true if function.has_no_parameters() => literal("{}"),
        true => json_rule(&function.parameters)?,
        false => json_rule(&json!({ "type": "object" }))?,
    };
    rules.push(format!("arguments_{function_index}: {arguments}"));
    let head = literal(&format!("\n{{\"name\": \"{}\", \"arguments\": ", function.name));
    Ok(format!(r#"{head} arguments_{function_index} "}}\n""#))
}

/// Like [`json_call`], for the XML dialect. The parameters must come in the schema's order.
fn xml_call(function: &Function, function_index: usize, rules: &mut Vec<String>) -> Result<String, String> {
    let Function { name, parameters, is_enforced } = function;
    let mut items = vec![literal(&format!("\n<function={name}>\n"))];
    if *is_enforced {
        check_expressible(parameters)?;
        let required: Vec<&str> =
            parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let declared = parameters["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let undeclared = required.iter().copied().filter(|key| parameters["properties"].get(key).is_none());
        for (index, key) in declared.chain(undeclared).enumerate() {
            if !is_plain_name(key) {
                return Err(format!("the name {key:?} cannot stand in a <parameter> tag"));
            }
            let value = xml_value(parameters, key, &format!("value_{function_index}_{index}"), rules)?;
            let optional = if required.contains(&key) { "" } else { "?" };
            items.push(format!("({} ({value})){optional}", literal(&format!("<parameter={key}>\n"))));
        }
    } else {
        items.push(r"(/<parameter=[^<>\p{Cc}]{1,64}>\n/ text)*".into());
    }
    items.push(literal("</function>\n"));
    Ok(items.join(" "))
}

/// Returns the expression for a parameter's value and its closing tag.
fn xml_value(parameters: &Value, key: &str, rule: &str, rules: &mut Vec<String>) -> Result<String, String> {
    let ended = |text: &str| literal(&format!("{text}{VALUE_END}\n"));
    let mut options = Vec::new();
    match ValueFormat::of(parameters, key) {
        ValueFormat::Text { choices: None, .. } => options.push("text".into()),
        ValueFormat::Text { choices: Some(choices), is_nullable } => {
            let writable = choices.into_iter().filter(|choice| !choice.contains(VALUE_END));
            options.extend(writable.chain(is_nullable.then_some("None")).map(ended));
        }
        ValueFormat::Json { types } => {
            let mut schema = parameters["properties"].get(key).unwrap_or(&parameters["additionalProperties"]).clone();
            if schema.is_null() {
                schema = json!({});
            }
            if types.contains(&"boolean") && constraining_keywords(&schema).all(|(key, _)| key == "type") {
                options.extend(["True", "False"].map(ended));
            }
            if let Some(schema) = schema.as_object_mut() {
                let copy = |name: &str| Some((name.into(), parameters.get(name)?.clone()));
                schema.extend(["$defs", "definitions"].into_iter().filter_map(copy));
            }
            rules.push(format!("{rule}: {}", json_rule(&schema)?));
            options.push(format!("{rule} {}", ended("")));
        }
    }
    Ok(options.join(" | "))
}

/// Rejects a schema that the XML dialect cannot enforce. Each parameter is enforced separately, so no keyword may
/// relate several parameters, and a `$ref` may point only to a definition.
fn check_expressible(parameters: &Value) -> Result<(), String> {
    let is_known = |key: &str| ["type", "properties", "required", "additionalProperties"].contains(&key);
    if let Some((key, _)) = constraining_keywords(parameters).find(|(key, _)| !is_known(key)) {
        return Err(format!("{key} at the top cannot be enforced in this model's call format"));
    }
    let is_definition = |target: &str| target.starts_with("#/$defs/") || target.starts_with("#/definitions/");
    let mut unvisited = vec![parameters];
    while let Some(value) = unvisited.pop() {
        if let Some(target) = value["$ref"].as_str().filter(|target| !is_definition(target)) {
            return Err(format!("the reference {target:?} must point into $defs in this model's call format"));
        }
        unvisited.extend(value.as_array().into_iter().flatten());
        unvisited.extend(value.as_object().into_iter().flat_map(|object| object.values()));
    }
    Ok(())
}
