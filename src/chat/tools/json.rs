//! Scans tool calls of the form `{"name": …, "arguments": {…}}`.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Tools;
use super::scan::{PartialCall, ScanError, strip_expected};

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    /// The arguments stay unparsed, so that no number is rounded.
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// Scans a call into `partial`, and returns the text after the call's object.
pub fn scan<'a>(text: &'a str, tools: &Tools, partial: &mut PartialCall) -> Result<&'a str, ScanError> {
    if tools.has_grammar {
        return scan_constrained(text, partial);
    }
    let (object, rest) = split_object(text.trim_start())?;
    let call: Call = serde_json::from_str(object).map_err(|_| ScanError::Malformed)?;
    let written = call.arguments.map_or("{}", RawValue::get);
    // Models sometimes write the arguments as a string that holds the object.
    let arguments: String = serde_json::from_str(written).unwrap_or_else(|_| written.into());
    if !serde_json::from_str::<&RawValue>(&arguments).is_ok_and(|value| value.get().starts_with('{')) {
        return Err(ScanError::Malformed);
    }
    *partial = PartialCall { name: Some(call.name), arguments };
    Ok(rest)
}

/// Scans a call that was generated under the grammar. Its layout is fixed, so an unfinished call can be read too.
fn scan_constrained<'a>(text: &'a str, partial: &mut PartialCall) -> Result<&'a str, ScanError> {
    let (name, rest) = strip_expected(text, r#"{"name": ""#)?.split_once('"').ok_or(ScanError::Unfinished)?;
    partial.name = Some(name.into());
    let arguments = strip_expected(rest, r#", "arguments":"#)?.trim_start();
    let split = split_object(arguments);
    partial.arguments = split.as_ref().map_or(arguments, |(object, _)| object).into();
    strip_expected(split?.1, "}")
}

/// Splits `text` after the brace that matches its opening brace. This does not validate the JSON in between.
fn split_object(text: &str) -> Result<(&str, &str), ScanError> {
    strip_expected(text, "{")?;
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if in_string => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' => depth += 1,
            b'}' if depth == 1 => return Ok(text.split_at(at + 1)),
            b'}' => depth -= 1,
            b'<' => return Err(ScanError::Malformed),
            _ => {}
        }
    }
    Err(ScanError::Unfinished)
}
