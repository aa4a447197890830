//! How a value is written in the XML dialect, which the grammar, the parser and the prompt must agree on.
//!
//! A string is raw text, and other values are JSON or Python's `True`, `False` and `None`. Text is a string unless it
//! spells a value of another type that the schema allows. A string that would be misread stands in JSON quotes.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::shape::{Shape, shapes};

/// The end of a parameter. JSON cannot contain this text.
pub const VALUE_END: &str = "\n</parameter>";
/// The end of an empty value that shares its one newline between the two tags.
pub const EMPTY_VALUE_END: &str = "</parameter>";
/// Python's spelling, JSON's, and the value.
pub const CONSTANTS: [(&str, &str, Value); 3] =
    [("None", "null", Value::Null), ("True", "true", Value::Bool(true)), ("False", "false", Value::Bool(false))];
const TEXT_KEYWORDS: [&str; 3] = ["enum", "pattern", "allOf"];
const LENGTH_KEYWORDS: [&str; 2] = ["minLength", "maxLength"];

pub struct ValueType<'a> {
    shapes: Vec<Shape<'a>>,
}

impl<'a> ValueType<'a> {
    /// The type of the values that fit `schema`, which is a part of `root`.
    pub fn new(root: &'a Value, schema: &'a Value) -> Self {
        Self { shapes: shapes(root, schema) }
    }

    pub fn allows(&self, name: &str) -> bool {
        self.shapes.iter().any(|shape| shape.allows(name))
    }

    pub fn fits(&self, value: &Value) -> bool {
        self.shapes.iter().any(|shape| shape.fits(value))
    }

    /// Like [`Self::fits`], but this also checks patterns, which takes far longer.
    pub fn fits_exactly(&self, value: &Value) -> bool {
        let matches = |shape: &Shape| value.as_str().is_none_or(|text| shape.matches_patterns(text));
        self.shapes.iter().any(|shape| shape.fits(value) && matches(shape))
    }

    /// The shapes that allow numbers and do not limit them.
    pub fn free_numbers(&self) -> impl Iterator<Item = Shape<'a>> {
        let is_free = |shape: &Shape| shape.0.as_object().is_some_and(|keywords| keywords.keys().eq(["type"]));
        self.shapes.iter().copied().filter(move |shape| shape.allows("number") && is_free(shape))
    }

    pub fn allows_every_string(&self) -> bool {
        let is_free = |shape: &Shape| shape.lacks(&TEXT_KEYWORDS) && shape.lacks(&LENGTH_KEYWORDS);
        self.shapes.iter().any(|shape| shape.allows("string") && is_free(shape))
    }

    /// The characters that start JSON, so that no raw string may start with them.
    pub fn openers(&self) -> Vec<char> {
        let has_free_text = self.raw_strings().any(|shape| shape.lacks(&TEXT_KEYWORDS));
        let openers = [('[', self.allows("array")), ('{', self.allows("object")), ('"', !has_free_text)];
        openers.into_iter().filter_map(|(opener, is_json)| is_json.then_some(opener)).collect()
    }

    /// The shapes of the strings that a grammar can hold as raw text. Beside numbers, it cannot hold those with a
    /// pattern or a length, since the greedy lexer would take the end of a number for more of such a string.
    pub fn raw_strings(&self) -> impl Iterator<Item = Shape<'a>> {
        let takes_all = self.allows_every_string() || !self.allows("number");
        let strings = self.shapes.iter().copied().filter(|shape| shape.allows("string"));
        strings.filter(move |shape| takes_all || shape.choices().is_some())
    }

    /// Converts a value's text to JSON. Numbers keep their digits.
    pub fn read(&self, text: &str) -> String {
        let spelled = if self.allows("string") { text } else { text.trim() };
        let json = CONSTANTS.iter().find(|(python, ..)| *python == spelled).map_or(spelled, |(_, json, _)| json);
        let is_json = !self.allows("string") || text.starts_with(&self.openers()[..]) || self.is_not_raw(text);
        if is_json && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            json.into()
        } else {
            Value::from(text).to_string()
        }
    }

    /// Whether a string must be written in JSON quotes.
    pub fn needs_quotes(&self, text: &str) -> bool {
        self.allows("string") && (self.is_misread(text) || self.raw_strings().next().is_none())
    }

    /// Whether this string would be read as something else if it were written raw.
    fn is_misread(&self, text: &str) -> bool {
        text.contains(VALUE_END)
            || text.starts_with(EMPTY_VALUE_END)
            || text.starts_with(&self.openers()[..])
            || self.is_not_raw(text)
    }

    /// Whether the text spells a scalar that the schema allows, or is a string in quotes that it needs.
    fn is_not_raw(&self, text: &str) -> bool {
        if text.starts_with('"') && text.ends_with('"') {
            let needs_them = |inner: &str| self.is_misread(inner) || !self.fits(&text.into());
            return serde_json::from_str::<String>(text)
                .is_ok_and(|inner| needs_them(&inner) && self.fits(&inner.into()));
        }
        let constant = CONSTANTS.into_iter().find(|(python, json, _)| [*python, *json].contains(&text));
        let number = text.parse::<f64>().ok().filter(|_| serde_json::from_str::<IgnoredAny>(text).is_ok());
        let number = number.map(|number| number.clamp(f64::MIN, f64::MAX).into());
        constant.map(|(.., value)| value).or(number).is_some_and(|value| self.fits(&value))
    }
}
