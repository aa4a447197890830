//! Takes a prepared schema apart into its alternatives. Preparing has merged all other combinators into those.

use regex::RegexBuilder;
use serde_json::Value;

/// The keywords for objects that constrain more than each property by itself.
const OBJECT_KEYWORDS: [&str; 3] = ["patternProperties", "minProperties", "maxProperties"];
pub const ANY_VALUE: &Value = &Value::Bool(true);

/// A schema that is neither a reference nor a union.
#[derive(Clone, Copy)]
pub struct Shape<'a>(pub &'a Value);

/// Returns the shapes of which a value must have one to fit `schema`, which is a part of `root`.
pub fn shapes<'a>(root: &'a Value, schema: &'a Value) -> Vec<Shape<'a>> {
    let resolve = |schema: &'a Value| {
        let name = schema["$ref"].as_str().and_then(|target| target.strip_prefix("#/$defs/"));
        name.map_or(schema, |name| &root["$defs"][name])
    };
    let schema = resolve(schema);
    let options = schema.get("anyOf").map_or(std::slice::from_ref(schema), as_list);
    options.iter().map(resolve).filter(|option| **option != false).map(Shape).collect()
}

/// The shapes of a function's arguments.
pub fn object_shapes(root: &Value) -> Vec<Shape<'_>> {
    shapes(root, root).into_iter().filter(|shape| shape.allows("object")).collect()
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// An array's items, or any other value alone.
pub fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), |items| items)
}

impl<'a> Shape<'a> {
    /// The only values that are allowed, if the schema lists them.
    pub fn choices(self) -> Option<&'a [Value]> {
        self.0.get("enum").map(as_list)
    }

    pub fn lacks(self, keywords: &[&str]) -> bool {
        keywords.iter().all(|keyword| self.0.get(keyword).is_none())
    }

    pub fn has_type(self, name: &str) -> bool {
        self.0.get("type").is_none_or(|types| as_list(types).iter().any(|listed| listed == name))
    }

    /// Whether some values of a type are allowed. Integers count as `number`.
    pub fn allows(self, name: &str) -> bool {
        (self.has_type(name) || (name == "number" && self.has_type("integer")))
            && self.choices().is_none_or(|values| values.iter().any(|value| type_of(value) == name))
    }

    /// Checks a value's type, choices, bounds and length. That is all there is to check for null, booleans and numbers.
    pub fn fits(self, value: &Value) -> bool {
        let holds = |keyword: &str, test: &dyn Fn(f64) -> bool| self.0[keyword].as_f64().is_none_or(test);
        let fits_number = |number: f64| {
            (number.fract() == 0.0 || self.has_type("number"))
                && holds("minimum", &|bound| number >= bound)
                && holds("maximum", &|bound| number <= bound)
                && holds("exclusiveMinimum", &|bound| number > bound)
                && holds("exclusiveMaximum", &|bound| number < bound)
                && holds("multipleOf", &|step| (number / step - (number / step).round()).abs() < 1e-9)
        };
        let fits_text = |text: &str| {
            holds("minLength", &|bound| text.chars().count() as f64 >= bound)
                && holds("maxLength", &|bound| text.chars().count() as f64 <= bound)
        };
        let is_same = |listed: &Value| listed == value || (listed.is_number() && listed.as_f64() == value.as_f64());
        self.allows(type_of(value))
            && self.choices().is_none_or(|values| values.iter().any(is_same))
            && value.as_f64().is_none_or(fits_number)
            && value.as_str().is_none_or(fits_text)
    }

    /// The patterns that a string must all match.
    pub fn patterns(self) -> impl Iterator<Item = &'a str> {
        as_list(&self.0["allOf"]).iter().chain([self.0]).filter_map(|schema| schema["pattern"].as_str())
    }

    /// A pattern that is too large for the regex crate counts as matched.
    pub fn matches_patterns(self, text: &str) -> bool {
        let compile = |pattern| RegexBuilder::new(pattern).size_limit(1 << 18).build().ok();
        self.patterns().filter_map(compile).all(|regex| regex.is_match(text))
    }

    /// The keywords that cannot be enforced on one property at a time.
    pub fn object_keywords(self) -> impl Iterator<Item = &'static str> {
        OBJECT_KEYWORDS.into_iter().filter(move |keyword| self.0.get(keyword).is_some())
    }

    pub fn required(self) -> impl Iterator<Item = &'a str> {
        as_list(&self.0["required"]).iter().filter_map(Value::as_str)
    }

    /// The names of the declared properties, among which are all required ones.
    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        self.0["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str())
    }

    /// The schema of a property. `None` stands for the properties that are not declared.
    pub fn property(self, key: Option<&str>) -> &'a Value {
        let undeclared = match (self.0["patternProperties"].as_object(), self.0.get("additionalProperties")) {
            // One pattern stands for all the keys of a record.
            (Some(patterns), Some(Value::Bool(false))) if patterns.len() == 1 => patterns.values().next(),
            (Some(_), _) => None,
            (None, additional) => additional,
        };
        key.and_then(|key| self.0["properties"].get(key)).or(undeclared).unwrap_or(ANY_VALUE)
    }
}
