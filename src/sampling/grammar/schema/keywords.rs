//! The keywords that constrain a value, in all drafts. Every other key is an annotation.

use serde_json::Value;

use super::formats;

/// A set of JSON types.
pub type Types = u8;
pub const NULL: Types = 1;
pub const TRUE: Types = 2;
pub const FALSE: Types = 4;
pub const INTEGER: Types = 8;
/// The numbers that are not integers.
pub const FRACTION: Types = 16;
pub const STRING: Types = 32;
pub const ARRAY: Types = 64;
pub const OBJECT: Types = 128;
pub const BOOLEAN: Types = TRUE | FALSE;
pub const NUMBER: Types = INTEGER | FRACTION;
pub const ANY: Types = Types::MAX;

pub fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => NULL,
        Value::Bool(true) => TRUE,
        Value::Bool(false) => FALSE,
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => INTEGER,
        Value::Number(_) => FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

/// Reads the value of `type`.
pub fn named_types(names: &Value) -> Option<Types> {
    if let Value::Array(names) = names {
        return names.iter().try_fold(0, |types, name| Some(types | named_types(name)?));
    }
    Some(match names.as_str()? {
        "null" => NULL,
        "boolean" => BOOLEAN,
        "integer" => INTEGER,
        "number" => NUMBER,
        "string" => STRING,
        "array" => ARRAY,
        "object" => OBJECT,
        _ => return None,
    })
}

/// Whether a schema is written as allowing anything.
pub fn is_trivial(schema: &Value) -> bool {
    *schema == true || has_few_keys(schema) && Keyword::all(schema).next().is_none()
}

/// A schema's keys are searched many times, so an object with hundreds of them is not taken for a schema.
pub fn has_few_keys(schema: &Value) -> bool {
    schema.as_object().is_some_and(|keys| keys.len() <= 128)
}

/// One keyword at one place in the client's schema.
#[derive(Clone, Copy)]
pub struct Keyword<'a> {
    pub schema: &'a Value,
    pub name: &'a str,
}

impl<'a> Keyword<'a> {
    /// The keywords of `schema` that may constrain a value.
    pub fn all(schema: &'a Value) -> impl Iterator<Item = Self> {
        let keywords = schema.as_object().into_iter().flatten().map(move |(name, _)| Self { schema, name });
        keywords.filter(|keyword| keyword.types() != 0 && !keyword.is_idle())
    }

    pub fn value(self) -> &'a Value {
        &self.schema[self.name]
    }

    /// The value as a list of schemas or values.
    pub fn list(self) -> Option<&'a [Value]> {
        if self.name == "const" { Some(std::slice::from_ref(self.value())) } else { Some(self.value().as_array()?) }
    }

    /// The types whose values the keyword constrains.
    pub fn types(self) -> Types {
        match self.name {
            "type" | "enum" | "const" | "allOf" | "anyOf" | "oneOf" | "not" | "if" => ANY,
            "$ref" | "$dynamicRef" | "$recursiveRef" => ANY,
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => NUMBER,
            "minLength" | "maxLength" | "pattern" | "format" | "contentEncoding" | "contentSchema" => STRING,
            "minItems" | "maxItems" | "items" | "prefixItems" | "additionalItems" | "unevaluatedItems" => ARRAY,
            "uniqueItems" | "contains" => ARRAY,
            "minProperties" | "maxProperties" | "properties" | "required" | "patternProperties" => OBJECT,
            "additionalProperties" | "unevaluatedProperties" | "propertyNames" | "discriminator" => OBJECT,
            "dependencies" | "dependentRequired" | "dependentSchemas" => OBJECT,
            _ => 0,
        }
    }

    /// Whether it has no effect of its own with this value.
    fn is_idle(self) -> bool {
        let (value, has) = (self.value(), |name: &str| !self.schema[name].is_null());
        match self.name {
            "const" => false,
            _ if value.is_null() => true,
            "additionalItems" if !self.schema["items"].is_array() => true,
            "items" | "additionalItems" | "unevaluatedItems" | "propertyNames" | "contentSchema" => is_trivial(value),
            "additionalProperties" | "unevaluatedProperties" => is_trivial(value),
            // Draft 4's flags are read with their bounds.
            "exclusiveMinimum" | "exclusiveMaximum" => value.is_boolean(),
            "uniqueItems" | "required" => *value == false,
            "contains" => self.schema["minContains"] == 0 && !has("maxContains"),
            "if" => !has("then") && !has("else"),
            "format" => value.as_str().is_some_and(|name| formats::is_annotation(name, has("pattern") || has("allOf"))),
            "contentEncoding" => *value != "base64" || has("format"),
            "discriminator" => !value["propertyName"].is_string() || !has("oneOf") && !has("anyOf"),
            _ => false,
        }
    }

    /// Whether the keyword's schemas apply to the value itself, depending on what else holds for it.
    pub fn is_conditional(self) -> bool {
        matches!(self.name, "oneOf" | "not" | "if" | "dependencies" | "dependentRequired" | "dependentSchemas")
    }
}
