//! The `wire!` macro, which declares a group of fields once, both to read them and to describe them in JSON Schema.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::FieldError;

/// A constraint on a field's value, such as a range. It checks the value and documents itself in the field's schema.
pub trait Rule<T: Debug> {
    fn allows(&self, value: &T) -> bool;
    /// Returns the words that follow "must be" in errors and descriptions.
    fn expected(&self) -> String;

    fn describe(&self, schema: &mut Schema) {
        let description = schema.get("description").and_then(Value::as_str).unwrap_or_default();
        schema.insert("description".into(), format!("{description} Must be {}.", self.expected()).trim().into());
    }

    fn check(&self, field: &str, value: &T) -> Result<(), FieldError> {
        if self.allows(value) { Ok(()) } else { Err(FieldError::must_be(field, self.expected(), value)) }
    }
}

impl<T: Debug + Display + PartialOrd + serde::Serialize> Rule<T> for RangeInclusive<T> {
    fn allows(&self, value: &T) -> bool {
        self.contains(value)
    }

    fn expected(&self) -> String {
        format!("from {} to {}", self.start(), self.end())
    }

    fn describe(&self, schema: &mut Schema) {
        schema.insert("minimum".into(), json!(self.start()));
        schema.insert("maximum".into(), json!(self.end()));
    }
}

pub struct AtLeast<T>(pub T);

impl<T: Debug + Display + PartialOrd + serde::Serialize> Rule<T> for AtLeast<T> {
    fn allows(&self, value: &T) -> bool {
        *value >= self.0
    }

    fn expected(&self) -> String {
        format!("at least {}", self.0)
    }

    fn describe(&self, schema: &mut Schema) {
        schema.insert("minimum".into(), json!(self.0));
    }
}

/// A custom rule: the words that follow "must be", and the predicate that checks them.
pub struct Must<T>(pub &'static str, pub fn(&T) -> bool);

impl<T: Debug> Rule<T> for Must<T> {
    fn allows(&self, value: &T) -> bool {
        self.1(value)
    }

    fn expected(&self) -> String {
        self.0.into()
    }
}

/// What [`wire!`] knows about a field, for its schema. A table of these compiles much faster than code for each field.
pub struct Property {
    pub name: &'static str,
    pub description: &'static str,
    pub is_required: bool,
    pub schema: SchemaFn,
    pub describe_rule: fn(&mut Schema),
}

pub type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

/// A builder for an object's schema.
#[derive(Default)]
pub struct Properties {
    schemas: serde_json::Map<String, Value>,
    required: Vec<Value>,
}

impl Properties {
    /// The schema of an object with its `own` properties, and those of the `included` objects.
    #[inline(never)]
    pub fn schema(own: &[Property], included: &[SchemaFn], generator: &mut SchemaGenerator) -> Schema {
        let mut properties = Self::default();
        for property in own {
            let (name, mut schema) = (property.name.trim_start_matches("r#"), (property.schema)(generator));
            if !property.description.is_empty() {
                schema.insert("description".into(), property.description.trim().into());
            }
            (property.describe_rule)(&mut schema);
            properties.schemas.insert(name.into(), schema.into());
            properties.required.extend(property.is_required.then(|| name.into()));
        }
        included.iter().for_each(|schema| properties.include(&schema(generator)));
        json_schema!({ "type": "object", "properties": properties.schemas, "required": properties.required })
    }

    /// Lists the properties in an object's schema.
    pub fn of(schema: &Schema) -> impl Iterator<Item = (&String, &Value)> {
        schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    }

    /// Adds another object's properties, except those that are already present.
    fn include(&mut self, other: &Schema) {
        for (name, schema) in Self::of(other) {
            self.schemas.entry(name).or_insert_with(|| schema.clone());
        }
        self.required.extend(other.get("required").and_then(Value::as_array).into_iter().flatten().cloned());
    }
}

/// Declares a struct, a `take` function that reads it from [`Fields`](super::Fields), and its JSON schema. The names of
/// the struct and its fields are public, and the doc comments of fields become their descriptions in the schema.
///
/// A field is `required name: Type;` or `optional name: Type;`. Three optional parts may follow the type, in this
/// order. `as Shown` gives the type that the schema shows, for a value that is parsed further later. `= default` gives
/// the default, and `, rule` gives a [`Rule`].
///
/// `includes` lists other groups that are read separately from the same object. They are added only to the schema.
macro_rules! wire {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(includes $($included:path),+)? {$(
            $(#[doc = $doc:literal])*
            $presence:ident $field:ident: $type:ty $(as $shown:ty)? $(= $default:expr)? $(, $rule:expr)?;
        )*}
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[doc = $doc])* $visibility $field: wire!(@type $presence $type $(= $default)?),)*
        }

        impl $name {
            #[allow(dead_code, reason = "few groups are also handled by name")]
            $visibility const NAMES: &[&str] = &[$(stringify!($field)),*];

            $visibility fn take(fields: &mut $crate::fields::Fields) -> Result<Self, $crate::fields::FieldError> {
                Ok(Self {$($field: {
                    let key = stringify!($field).trim_start_matches("r#");
                    let value = fields.take::<$type>(key)?;
                    $(value.iter().try_for_each(|value| $crate::fields::Rule::<$type>::check(&$rule, key, value))?;)?
                    wire!(@value $presence value, key $(, $default)?)
                },)*})
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                const OWN: &[$crate::fields::Property] = &[$($crate::fields::Property {
                    name: stringify!($field),
                    description: concat!($($doc),*),
                    is_required: matches!(stringify!($presence).as_bytes(), b"required"),
                    schema: schemars::SchemaGenerator::subschema_for::<wire!(@type $presence wire!(@first $($shown,)? $type))>,
                    describe_rule: |_schema| { $($crate::fields::Rule::<$type>::describe(&$rule, _schema);)? },
                },)*];
                $crate::fields::Properties::schema(OWN, &[$($(<$included as schemars::JsonSchema>::json_schema),+)?], generator)
            }
        }
    };
    (@first $first:ty $(, $rest:ty)?) => { $first };
    (@type required $type:ty) => { $type };
    (@type optional $type:ty) => { Option<$type> };
    (@type optional $type:ty = $default:expr) => { $type };
    (@value required $value:ident, $key:ident) => { $value.ok_or_else(|| $crate::fields::FieldError::missing($key))? };
    (@value optional $value:ident, $key:ident) => { $value };
    (@value optional $value:ident, $key:ident, $default:expr) => { $value.unwrap_or($default) };
}

pub(crate) use wire;
