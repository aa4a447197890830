//! How a parameter's schema decides the format of its value in the XML dialect. The grammar and the parser both use
//! this.

use serde_json::Value;

/// JSON Schema keywords that do not constrain a value.
const ANNOTATIONS: [&str; 8] =
    ["title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"];
const MAX_ALTERNATIVES: usize = 64;

#[derive(Debug, PartialEq)]
pub enum ValueFormat<'a> {
    /// An unquoted string, which must be one of `choices` if those are given.
    Text { choices: Option<Vec<&'a str>>, is_nullable: bool },
    /// JSON, or Python's `True`, `False` and `None`. Under a grammar, strings with a pattern, format or length limit
    /// use this format too, since those can be enforced only on a quoted string.
    Json { types: Vec<&'a str> },
}

impl<'a> ValueFormat<'a> {
    /// Returns the format of the parameter `key`. `parameters` is the function's whole schema.
    pub fn of(parameters: &'a Value, key: &str) -> Self {
        let alternatives = alternatives(parameters, &parameters["properties"][key]);
        let types: Vec<&str> = alternatives.iter().flat_map(|schema| types(schema)).collect();
        let mut non_null = alternatives.iter().filter(|schema| schema["type"] != "null");
        let is_plain = |schema| constraining_keywords(schema).all(|(key, _)| ["type", "enum", "const"].contains(&key));
        match (non_null.next(), non_null.next()) {
            (Some(schema @ Value::Object(_)), None)
                if is_plain(schema)
                    && types.contains(&"string")
                    && types.iter().all(|kind| ["string", "null"].contains(kind)) =>
            {
                let choices = enum_values(schema).map(|values| values.iter().filter_map(Value::as_str).collect());
                Self::Text { choices, is_nullable: types.contains(&"null") }
            }
            _ => Self::Json { types },
        }
    }

    /// Whether the text is always the string value itself, so that it can be streamed before it is complete.
    pub fn is_verbatim(&self) -> bool {
        matches!(self, Self::Text { is_nullable: false, .. })
    }

    /// Converts a value's text to JSON. `is_enforced` means that the text was generated under the schema's grammar.
    pub fn to_json(&self, text: &str, is_enforced: bool) -> String {
        let as_string = || Value::from(text).to_string();
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        match self {
            Self::Text { is_nullable: true, .. } if json == "null" => json.into(),
            Self::Text { .. } => as_string(),
            Self::Json { .. } if is_enforced => json.into(),
            Self::Json { types } => {
                // Where a string is allowed, the text counts as another type only if the schema lists that type.
                let fits = |value: &Value| !types.contains(&"string") || types.iter().any(|kind| has_type(value, kind));
                let is_json = serde_json::from_str::<Value>(json).is_ok_and(|value| !value.is_string() && fits(&value));
                if is_json { json.into() } else { as_string() }
            }
        }
    }
}

/// The keywords of a schema with their values, except for annotations.
pub fn constraining_keywords(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let keywords = schema.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
    keywords.filter(|(key, _)| !ANNOTATIONS.contains(key))
}

/// Flattens a schema into its alternatives, by expanding each `$ref` or `anyOf` that is its schema's only constraint.
fn alternatives<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let (mut unvisited, mut found) = (vec![schema], Vec::new());
    // The bound on iterations stops a cycle of references.
    for _ in 0..MAX_ALTERNATIVES {
        let Some(schema) = unvisited.pop() else { break };
        let mut keywords = constraining_keywords(schema);
        match (keywords.next(), keywords.next()) {
            (Some(("anyOf", Value::Array(options))), None) => unvisited.extend(options),
            (Some(("$ref", Value::String(target))), None) => {
                unvisited
                    .push(target.strip_prefix('#').and_then(|pointer| root.pointer(pointer)).unwrap_or(&Value::Null));
            }
            _ => found.push(schema),
        }
    }
    found.extend(unvisited);
    found
}

fn enum_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema["enum"].as_array()?))
}

/// The JSON types that a schema declares, narrowed to those of its `enum` or `const` values if it has any.
fn types(schema: &Value) -> Vec<&str> {
    let declared: Vec<&str> = match &schema["type"] {
        Value::String(kind) => vec![kind],
        Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).collect(),
        _ if enum_values(schema).is_some() => vec!["string", "number", "boolean", "null", "array", "object"],
        _ => Vec::new(),
    };
    let is_possible = |kind: &&str| enum_values(schema).is_none_or(|all| all.iter().any(|value| has_type(value, kind)));
    declared.into_iter().filter(is_possible).collect()
}

fn has_type(value: &Value, kind: &str) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => kind == "number" || (kind == "integer" && !number.is_f64()),
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}
