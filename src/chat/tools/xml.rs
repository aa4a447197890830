//! Scans tool calls of the form `<function=NAME><parameter=KEY>VALUE</parameter>…</function>`, and converts their
//! arguments to JSON.

use serde_json::Value;

use super::scan::{PartialCall, ScanError, strip_expected};
use super::value_format::ValueFormat;
use super::{Tools, is_plain_name};
use crate::text::partial_match_len;

/// The end of a parameter, as the template and the grammar write it. A JSON value cannot contain this text.
pub const VALUE_END: &str = "\n</parameter>";

/// Scans a call into `partial`, and returns the text after `</function>`.
pub fn scan<'a>(text: &'a str, tools: &Tools, partial: &mut PartialCall) -> Result<&'a str, ScanError> {
    let (name, mut rest) = named_tag(text, "<function=")?;
    partial.name = Some(name.into());
    let function = tools.functions.iter().find(|function| function.name == name);
    let (parameters, is_enforced) =
        function.map_or((&Value::Null, false), |function| (&function.parameters, function.is_enforced));
    // Without a grammar, a model may omit the newline.
    let value_end = if tools.has_grammar { VALUE_END } else { VALUE_END.trim_start() };
    partial.arguments.push('{');
    for separator in std::iter::once("").chain(std::iter::repeat(", ")) {
        match strip_expected(rest, "</function>") {
            Err(ScanError::Malformed) => {}
            end => {
                rest = end?;
                break;
            }
        }
        let (key, value) = named_tag(rest, "<parameter=")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let format = ValueFormat::of(parameters, key);
        partial.arguments += &format!("{separator}{}: ", Value::from(key));
        let Some((value, next)) = value.split_once(value_end) else {
            if format.is_verbatim() {
                let mut certain = Value::from(&value[..value.len() - partial_match_len(value, VALUE_END)]).to_string();
                certain.pop();
                partial.arguments += &certain;
            }
            return Err(ScanError::Unfinished);
        };
        let value = if tools.has_grammar { value } else { value.strip_suffix('\n').unwrap_or(value) };
        partial.arguments += &format.to_json(value, is_enforced);
        rest = next;
    }
    partial.arguments.push('}');
    Ok(rest)
}

/// Reads `<function=NAME>` or `<parameter=NAME>`.
fn named_tag<'a>(text: &'a str, start: &str) -> Result<(&'a str, &'a str), ScanError> {
    let (name, rest) = strip_expected(text, start)?.split_once('>').ok_or(ScanError::Unfinished)?;
    if is_plain_name(name) { Ok((name, rest)) } else { Err(ScanError::Malformed) }
}
