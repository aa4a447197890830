//! Rewords serde's errors, which name Rust's types.

use std::fmt::Display;

/// Replaces the type in a message that ends like "expected usize", with or without a position after it.
pub fn in_plain_words(error: impl Display) -> String {
    let message = error.to_string();
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message };
    let (name, position) = expected.split_at(expected.find(" at line ").unwrap_or(expected.len()));
    let words = match name {
        "usize" | "u64" => "a whole number from 0",
        "u32" => "a whole number from 0 to 4294967295",
        "u16" => "a whole number from 0 to 65535",
        "u8" => "a whole number from 0 to 255",
        "a nonzero u32" => "a whole number from 1 to 4294967295",
        "a nonzero usize" | "a nonzero u64" => "a whole number from 1",
        "isize" | "i64" | "i32" => "a whole number",
        "f64" | "f32" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "path string" => "a path",
        _ if name == "a map" || name.starts_with("struct ") || name.starts_with("internally tagged enum ") => {
            "an object"
        }
        _ if name.starts_with("a tuple of size ") => &name.replace("a tuple of size", "a list of length"),
        _ => name,
    };
    let found = [("floating point", "number"), ("sequence", "list"), ("map", "object"), ("unit value", "null")]
        .into_iter()
        .find_map(|(serde, plain)| {
            Some(format!("invalid type: {plain}{}", found.strip_prefix("invalid type: ")?.strip_prefix(serde)?))
        })
        .unwrap_or_else(|| found.into());
    format!("{found}, expected {words}{position}")
}
