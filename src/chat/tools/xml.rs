//! Converts arguments of the form `<parameter=KEY>VALUE</parameter>…</function>` to JSON as they are generated.

use serde_json::Value;

use super::json::Scan;
use super::phrase::is_space;
use super::shape::{ANY_VALUE, Shape, object_shapes};
use super::tool_set::is_plain_name;
use super::value_type::{VALUE_END, ValueType};
use crate::text::partial_match_len;

pub const PARAMETER_START: &str = "<parameter=";
pub const FUNCTION_END: &str = "</function>";

/// Starts after the `<function=…>` tag. Its methods take the schema of the function's arguments.
#[derive(Clone, Default)]
pub struct XmlScanner {
    /// The tag so far, or the part of a value that has not been written.
    text: String,
    /// `None` between values.
    value: Option<OpenValue>,
    /// The keys and texts of the values that wait for the end of the call. In a union of objects, a later argument may
    /// decide the type of an earlier one.
    waiting: Vec<(String, String)>,
    has_members: bool,
}

#[derive(Clone)]
struct OpenValue {
    key: String,
    /// The characters with which the text may turn out to be JSON. `None` if the text always must be complete.
    openers: Option<Vec<char>>,
    may_be_scalar: bool,
    is_numeric: bool,
    /// Whether the value is known to be a raw string, and its start has been written.
    is_streaming: bool,
}

/// Returns the first of the shapes that the arguments fit best. `fits` checks the value of the key with an index.
pub fn choose_shape<'a>(root: &'a Value, keys: &[String], fits: impl Fn(usize, &ValueType) -> bool) -> Shape<'a> {
    let misfits = |shape: &Shape| {
        let is_wrong = |&index: &usize| !fits(index, &ValueType::new(root, shape.property(Some(&keys[index]))));
        let missing = shape.required().filter(|required| !keys.iter().any(|key| key == required));
        ((0..keys.len()).filter(is_wrong).count(), missing.count())
    };
    match &object_shapes(root)[..] {
        [only] => *only,
        shapes => shapes.iter().copied().min_by_key(misfits).unwrap_or(Shape(ANY_VALUE)),
    }
}

impl XmlScanner {
    pub fn push(&mut self, character: char, root: &Value, json: &mut String) -> Scan {
        if self.value.is_some() {
            self.push_value(character, root, json);
            return Scan::More;
        }
        if self.text.is_empty() && is_space(character) {
            return Scan::More;
        }
        self.text.push(character);
        match self.text.strip_prefix(PARAMETER_START) {
            None if self.text == FUNCTION_END => {
                self.write_waiting(root, json);
                json.push('}');
                return Scan::Done;
            }
            None if PARAMETER_START.starts_with(&self.text) || FUNCTION_END.starts_with(&self.text) => {}
            Some(key) if key.is_empty() || is_plain_name(key) => {}
            Some(key) if key.len() > 1 && character == '>' => {
                self.value = Some(OpenValue::new(&key[..key.len() - 1], root));
                self.text.clear();
            }
            _ => return Scan::Invalid,
        }
        Scan::More
    }

    /// Writes what is known of arguments that were cut off.
    pub fn cut_off(&mut self, root: &Value, json: &mut String) {
        self.write_waiting(root, json);
        let Some(value) = self.value.take().filter(|value| !value.is_streaming) else { return };
        self.write_key(&value.key, json);
        let text = &self.text[..self.text.len() - partial_match_len(&self.text, VALUE_END)];
        let text = text.strip_prefix('\n').unwrap_or(text);
        let shape = choose_shape(root, std::slice::from_ref(&value.key), |_, kind| kind.allows("string"));
        let kind = ValueType::new(root, shape.property(Some(&value.key)));
        if kind.allows("string") && !text.starts_with(&kind.openers()[..]) {
            *json += &format!("\"{}", escaped(text));
        } else {
            *json += text;
        }
    }

    fn push_value(&mut self, character: char, root: &Value, json: &mut String) {
        let Some(mut value) = self.value.take() else { return };
        value.is_numeric &= self.text.is_empty() || matches!(character, '0'..='9' | '+' | '-' | '.' | 'e' | 'E');
        self.text.push(character);
        let is_complete = self.text.ends_with(VALUE_END);
        if is_complete {
            self.text.truncate(self.text.len() - VALUE_END.len());
        } else if partial_match_len(&self.text, VALUE_END) > 0 {
            return self.value = Some(value);
        }
        let text = if value.is_streaming { &self.text } else { self.text.strip_prefix('\n').unwrap_or(&self.text) };
        let may_be_other = value.openers.as_ref().is_none_or(|openers| text.starts_with(&openers[..]))
            || (value.may_be_scalar && (value.is_numeric || text.len() <= "False".len()));
        if value.is_streaming || !(is_complete || may_be_other) {
            let text = escaped(text);
            if !std::mem::replace(&mut value.is_streaming, true) {
                self.write_key(&value.key, json);
                json.push('"');
            }
            *json += &text;
            json.extend(is_complete.then_some('"'));
        } else if is_complete {
            self.waiting.push((value.key.clone(), text.into()));
            if object_shapes(root).len() <= 1 {
                self.write_waiting(root, json);
            }
        }
        if is_complete || value.is_streaming {
            self.text.clear();
        }
        self.value = (!is_complete).then_some(value);
    }

    fn write_waiting(&mut self, root: &Value, json: &mut String) {
        let (keys, texts): (Vec<_>, Vec<_>) = std::mem::take(&mut self.waiting).into_iter().unzip();
        let fits = |index: usize, kind: &ValueType| {
            serde_json::from_str(&kind.read(&texts[index])).is_ok_and(|value| kind.fits_exactly(&value))
        };
        let shape = choose_shape(root, &keys, fits);
        for (key, text) in keys.iter().zip(&texts) {
            self.write_key(key, json);
            *json += &ValueType::new(root, shape.property(Some(key))).read(text);
        }
    }

    fn write_key(&mut self, key: &str, json: &mut String) {
        let separator = if std::mem::replace(&mut self.has_members, true) { ", " } else { "" };
        *json += &format!("{separator}{}: ", Value::from(key));
    }
}

impl OpenValue {
    fn new(key: &str, root: &Value) -> Self {
        let kind = match object_shapes(root)[..] {
            [only] => Some(ValueType::new(root, only.property(Some(key)))).filter(|kind| kind.allows("string")),
            _ => None,
        };
        Self {
            key: key.into(),
            openers: kind.as_ref().map(|kind| [kind.openers(), vec!['"']].concat()),
            may_be_scalar: kind.is_some_and(|kind| ["null", "boolean", "number"].iter().any(|name| kind.allows(name))),
            is_numeric: true,
            is_streaming: false,
        }
    }
}

/// A text as it stands between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
