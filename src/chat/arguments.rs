//! Reads the arguments of a call from the text in which they were generated.

use serde_json::{Map, Value};

use crate::fields::{Limit, parse_json};

/// Every text gives an object, because a client must be able to send back any answer. If `max_tokens` cut the JSON off,
/// the object has the values that were begun. Any other text becomes the one value `arguments`.
pub fn parse_arguments(text: &str, depth: Limit) -> Map<String, Value> {
    if text.trim().is_empty() {
        return Map::new();
    }
    let parse = |text: &str| match parse_json(text, depth) {
        Ok(Value::Object(object)) => Some(object),
        _ => None,
    };
    let is_cut_off = || parse_json(text, depth).is_err_and(|error| error.is_eof());
    let repair = || is_cut_off().then(|| completions(text).find_map(|text| parse(&text))).flatten();
    parse(text).or_else(repair).unwrap_or_else(|| Map::from_iter([("arguments".into(), text.into())]))
}

/// Ways to close unfinished JSON, from the one that keeps most of it to one that drops its whole last item.
fn completions(text: &str) -> impl Iterator<Item = String> {
    let (mut closers, mut in_string, mut is_escaped, mut item_start) = (Vec::new(), false, false, 0);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' => item_start = at,
            b'{' | b'[' => {
                closers.push(if byte == b'{' { '}' } else { ']' });
                item_start = at + 1;
            }
            b'}' | b']' => {
                closers.pop();
                item_start = at + 1;
            }
            _ => {}
        }
    }
    let (closers, quote) = (String::from_iter(closers.iter().rev()), if in_string { "\"" } else { "" });
    // A string may end within an escape.
    let ends = [text.len()].into_iter().chain(text.rfind('\\').filter(|&at| in_string && at > item_start));
    let ends = ends.map(move |end| (end, quote)).chain([(item_start, "")]);
    ends.map(move |(end, quote)| format!("{}{quote}{closers}", &text[..end]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fields::Limits;

    fn parse(text: &str) -> Value {
        parse_arguments(text, Limits::default().json_depth).into()
    }

    #[test]
    fn cut_off_arguments_keep_the_values_that_were_begun() {
        for (text, expected) in [
            ("", json!({})),
            (r#"{"ci"#, json!({})),
            (r#"{"a": 1, "b": "Par"#, json!({ "a": 1, "b": "Par" })),
            (r#"{"a": [1, {"b": tr"#, json!({ "a": [1, {}] })),
            (r#"{"a": "x\ud83e\udd"#, json!({ "a": "x\u{fffd}" })),
            (r#"{"a": [1], "b":"#, json!({ "a": [1] })),
            ("{oops", json!({ "arguments": "{oops" })),
            (r#"{"a": 1, "a": 2}"#, json!({ "arguments": r#"{"a": 1, "a": 2}"# })),
        ] {
            assert_eq!(parse(text), expected, "{text}");
        }
        let whole = r#"{"k": "a\\\"\ud83e\udd9c🦜,]", "l": [-1.5e+3, null, {"m": []}], "n": false}"#;
        for (end, _) in whole.char_indices().skip(8) {
            assert!(parse(&whole[..end])["k"].as_str().is_some_and(|text| text.starts_with('a')), "{}", &whole[..end]);
        }
    }
}
