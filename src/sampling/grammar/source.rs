//! The fields in which clients send grammars, turned into Lark.

use serde_json::{Value, json};

use super::{Scope, gbnf};
use crate::fields::{Fields, Invalid};

/// The whitespace that JSON may have between two tokens. It is bounded, or a model could fill its output with it.
const JSON_WHITESPACE: &str = r"[ \t\n\r]{1,24}";
const KINDS: [&str; 4] = ["json", "regex", "choice", "grammar"];

pub struct Source {
    /// The request field to blame.
    pub field: String,
    pub lark: String,
    pub scope: Scope,
}

/// A Lark expression for exactly this text.
pub fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that it refuses a raw DEL.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// A Lark expression for the JSON values that fit `schema`.
pub fn json_rule(schema: &Value) -> Result<String, &'static str> {
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("the schema must be a JSON object"),
    };
    // This replaces the client's own options, which could switch enforcement off.
    schema.insert("x-guidance".into(), json!({ "whitespace_pattern": JSON_WHITESPACE }));
    Ok(format!("%json {}", Value::Object(schema)))
}

impl Source {
    /// The grammar as one expression, if it is no more than that, so that another grammar can hold it.
    pub fn expression(&self) -> Option<&str> {
        let expression = self.lark.strip_prefix("start: ")?;
        Some(expression.strip_prefix("CHOICE\nCHOICE: ").unwrap_or(expression)).filter(|rest| !rest.contains('\n'))
    }

    /// The request's one grammar, in whichever spelling.
    pub fn take(fields: &mut Fields) -> Result<Option<Self>, Invalid> {
        let mut found = Vec::new();
        if let Some(mut format) = fields.take::<Fields>("response_format")? {
            found.extend(
                response_format(&mut format)
                    .map_err(|error| error.within("response_format"))?
                    .map(|lark| ("response_format".into(), lark)),
            );
        }
        let mut structured: Fields = fields.take_or("structured_outputs", Fields::default())?;
        for kind in KINDS {
            let lark = take_kind(&mut structured, kind, kind).map_err(|error| error.within("structured_outputs"))?;
            found.extend(lark.map(|lark| (format!("structured_outputs.{kind}"), lark)));
            let older = format!("guided_{kind}");
            found.extend(take_kind(fields, &older, kind)?.map(|lark| (older, lark)));
        }
        if structured.take_or("json_object", false).map_err(|error| error.within("structured_outputs"))? {
            found.push((
                "structured_outputs.json_object".into(),
                json_grammar("json_object", &json!({ "type": "object" }))?,
            ));
        }
        structured.finish().map_err(|error| error.within("structured_outputs"))?;
        if let [(first, _), (second, _), ..] = found.as_slice() {
            return Err(Invalid::new(second, format!("a request takes one grammar, and `{first}` is one too")));
        }
        Ok(found.pop().map(|(field, lark)| Self { field, lark, scope: Scope::Answer }))
    }
}

fn json_grammar(field: &str, schema: &Value) -> Result<String, Invalid> {
    Ok(format!("start: {}", json_rule(schema).map_err(|reason| Invalid::new(field, reason))?))
}

fn response_format(format: &mut Fields) -> Result<Option<String>, Invalid> {
    match format.require::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => json_grammar("type", &json!({ "type": "object" })).map(Some),
        "json_schema" => {
            let schema = format
                .require::<Fields>("json_schema")?
                .require("schema")
                .map_err(|error| error.within("json_schema"))?;
            json_grammar("json_schema.schema", &schema).map(Some)
        }
        other => Err(Invalid::new("type", format!("must be text, json_object or json_schema, not {other:?}"))),
    }
}

fn take_kind(fields: &mut Fields, name: &str, kind: &str) -> Result<Option<String>, Invalid> {
    match kind {
        "json" => match fields.take_value(name) {
            Some(Value::String(text)) => json_grammar(
                name,
                &serde_json::from_str(&text).map_err(|error| Invalid::new(name, format!("is not JSON: {error}")))?,
            )
            .map(Some),
            schema => schema.map(|schema| json_grammar(name, &schema)).transpose(),
        },
        "regex" => Ok(fields.take::<String>(name)?.map(|regex| match regex.as_str() {
            "" => r#"start: """#.into(),
            _ => format!("start: /{}/", llguidance::regex_to_lark(&regex, "")),
        })),
        "choice" => {
            let choices =
                fields.take_if(name, "a list of at least one string", |choices: &Vec<String>| !choices.is_empty())?;
            // As one terminal, the choices cannot be confused by the lexer when one begins another.
            let literals =
                |choices: Vec<String>| choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | ");
            Ok(choices.map(|choices| format!("start: CHOICE\nCHOICE: {}", literals(choices))))
        }
        _ => match fields.take::<String>(name)? {
            Some(text) if gbnf::is_gbnf(&text) => {
                gbnf::to_lark(&text).map(Some).map_err(|error| Invalid::new(name, error))
            }
            lark => Ok(lark),
        },
    }
}
