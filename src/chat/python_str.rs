//! Python's `str` of a template's value. SmolLM3's template prints its tools that way.

use std::sync::LazyLock;

use minijinja::Value;
use minijinja::value::ValueKind;
use regex::{Captures, Regex};

use super::python_json::float;
use super::special_tokens::MARK;

/// The characters that `repr` may escape: quotes, the backslash, and those that are not printable.
static ESCAPED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"['"\\\p{C}\p{Z}--\x20]"#).expect("it is a constant"));

pub fn string(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => format!("[{}]", items().map(|item| repr(&item)).collect::<Vec<_>>().join(", ")),
        ValueKind::Map => {
            let entry = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", items().map(entry).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Number if !value.is_integer() => match f64::try_from(value.clone()) {
            Ok(number) if number.is_finite() => float(number),
            _ => value.to_string(),
        },
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return string(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match character {
        '\'' | '"' | MARK if character != quote => character.to_string(),
        '\'' | '"' | '\\' | '\n' | '\r' | '\t' => character.escape_default().to_string(),
        ..='\u{ff}' => format!("\\x{:02x}", u32::from(character)),
        '\u{100}'..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    let escaped = ESCAPED.replace_all(text, |found: &Captures| found[0].chars().map(escape).collect::<String>());
    format!("{quote}{escaped}{quote}")
}
