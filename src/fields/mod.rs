//! Reads typed, range-checked fields out of a JSON object, with errors that name the field.

mod limits;
mod parse;
mod plain_words;
mod wire;

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;

pub use limits::{Limit, Limits, MAX_LOGPROBS};
pub use parse::{TokenIds, decode, parse_body, parse_json, read_text, value_bytes};
pub use plain_words::in_plain_words;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub(crate) use wire::wire;
pub use wire::{AtLeast, Must, Properties, Property, Rule, SchemaFn};

/// An invalid or missing field, and the reason why it was refused.
#[derive(Debug, thiserror::Error)]
#[error("`{field}`: {reason}")]
pub struct FieldError {
    pub field: String,
    pub reason: String,
}

impl FieldError {
    pub fn new(field: impl Into<String>, reason: impl Display) -> Self {
        // The field name and the reason may both quote the input, which can be megabytes long.
        let truncate = |text: String| text.chars().take(600).collect();
        Self { field: truncate(field.into()), reason: truncate(in_plain_words(reason)) }
    }

    pub fn missing(field: &str) -> Self {
        Self::new(field, "this field is required")
    }

    fn must_be(field: &str, expected: impl Display, value: &impl Debug) -> Self {
        Self::new(field, format!("must be {expected}, not {value:?}"))
    }

    /// Prefixes the field's path with `parent`, the key of the enclosing object.
    pub fn within(self, parent: &str) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

/// The fields of a JSON object that have not been read yet. Each `take` method removes the field that it reads, so
/// whatever remains at the end is unknown. A null field counts as absent.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(from = "Map<String, Value>")]
pub struct Fields(Map<String, Value>);

impl From<Map<String, Value>> for Fields {
    fn from(mut object: Map<String, Value>) -> Self {
        object.retain(|_, value| !value.is_null());
        Self(object)
    }
}

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, FieldError> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        // A string is moved into the result. Lists and objects are copied, so their memory must be reserved.
        let copy_bytes = if value.is_string() { 0 } else { value_bytes(&value) };
        crate::budget::reserve_ahead(copy_bytes).map_err(|refusal| FieldError::new(name, refusal))?;
        serde_path_to_error::deserialize(whole_float_to_integer(value)).map(Some).map_err(|error| {
            let path = error.path().to_string();
            let field = match path.as_str() {
                "." => name.to_owned(),
                index if index.starts_with('[') => format!("{name}{index}"),
                key => format!("{name}.{key}"),
            };
            FieldError::new(field, error.into_inner())
        })
    }

    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.0.swap_remove(name)
    }

    pub fn take_or<T: DeserializeOwned>(&mut self, name: &str, default: T) -> Result<T, FieldError> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, FieldError> {
        self.take(name)?.ok_or_else(|| FieldError::missing(name))
    }

    /// Takes a field that must pass `is_valid`. In the error message, `expected` follows "must be".
    pub fn take_if<T: DeserializeOwned + Debug>(
        &mut self,
        name: &str,
        expected: impl Display,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<Option<T>, FieldError> {
        match self.take(name)? {
            Some(value) if !is_valid(&value) => Err(FieldError::must_be(name, expected, &value)),
            value => Ok(value),
        }
    }

    pub fn take_in<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, FieldError>
    where
        T: DeserializeOwned + Debug + Display + PartialOrd,
    {
        self.take_if(name, format_args!("from {} to {}", range.start(), range.end()), |value| range.contains(value))
    }

    /// Takes a field for an unsupported feature, and fails unless it has one of the `neutral` values, which ask for
    /// what happens anyway.
    pub fn refuse(&mut self, name: &str, neutral: &[Value]) -> Result<(), FieldError> {
        self.refuse_unless(name, |value| neutral.iter().any(|known| json_eq(known, value)))
    }

    /// Like [`Self::refuse`], but a predicate decides which values are neutral.
    pub fn refuse_unless(&mut self, name: &str, is_neutral: impl Fn(&Value) -> bool) -> Result<(), FieldError> {
        match self.take_value(name) {
            Some(value) if !is_neutral(&value) => Err(FieldError::new(name, "is not supported")),
            _ => Ok(()),
        }
    }

    /// Sets a field, unless it is already present or `value` is null.
    pub fn fill(&mut self, name: &str, value: impl Into<Value>) {
        if let Some(value) = Some(value.into()).filter(|value| !value.is_null()) {
            self.0.entry(name).or_insert(value);
        }
    }

    /// Sets a field, whether or not it is present.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.take_value(name);
        self.fill(name, value);
    }

    /// Copies from `defaults` every field that is absent here.
    pub fn inherit(&mut self, defaults: &Self) {
        for (name, value) in &defaults.0 {
            self.0.entry(name).or_insert_with(|| value.clone());
        }
    }

    /// Adds the unread fields of a nested object as `parent.name`, so that they are reported as ignored too.
    pub fn add_unread(&mut self, parent: &str, unread: &Self) {
        unread.names().for_each(|name| self.add_ignored(format!("{parent}.{name}")));
    }

    /// Reports `name` to the client as ignored, like a field that no route reads.
    pub fn add_ignored(&mut self, name: impl Into<String>) {
        self.0.insert(name.into(), Value::Bool(true));
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Estimates the bytes that a copy of the named fields takes.
    pub fn bytes_of(&self, names: &[&str]) -> usize {
        names.iter().filter_map(|&name| self.get(name)).map(value_bytes).sum()
    }

    /// The fields that are still unread.
    pub fn into_map(self) -> Map<String, Value> {
        self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Fails if any field is still unread. Call this for objects that allow no unknown fields.
    pub fn finish(self) -> Result<(), FieldError> {
        self.names().next().map_or(Ok(()), |name| Err(FieldError::new(name, "is not a known field here")))
    }
}

/// Unwraps a field that is optional in its object's type, but not in this kind of object.
pub fn required<T>(field: &str, value: Option<T>) -> Result<T, FieldError> {
    value.ok_or_else(|| FieldError::missing(field))
}

/// Reads each object of a list. An error names the index of the invalid object.
pub fn read_each<T>(
    field: &str,
    items: Vec<Fields>,
    mut read: impl FnMut(Fields) -> Result<T, FieldError>,
) -> Result<Vec<T>, FieldError> {
    let read = |(index, item)| read(item).map_err(|error| error.within(&format!("{field}[{index}]")));
    items.into_iter().enumerate().map(read).collect()
}

/// Turns `3.0` into `3`, because clients whose numbers are all floats write integers that way.
fn whole_float_to_integer(value: Value) -> Value {
    let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < (1u64 << 53) as f64);
    whole.map_or(value, |number| (number as i64).into())
}

/// Compares two values as JSON does, where 1 equals 1.0. `Value`'s own equality tells them apart.
pub fn json_eq(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

impl Display for Fields {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        Display::fmt(&Value::Object(self.0.clone()), out)
    }
}

/// A field that takes one value or a list of them.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, JsonSchema)]
#[schemars(inline)]
#[serde(untagged, expecting = "must be one value or a list of values of the right type")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::Many(values) => values,
        }
    }
}
