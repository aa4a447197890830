//! Prepares a client's JSON schema for llguidance, which lacks some keywords and is inexact with others.
//!
//! `expand` turns a schema into alternative shapes, and `writer` writes those as a schema of a small, safe subset. What
//! is written may leave out rare forms of valid values. It allows invalid ones only through the keywords it reports.

mod arrays;
mod automaton;
mod conditions;
mod definitions;
mod dfa;
mod ecma;
mod expand;
mod formats;
mod keywords;
mod language;
mod numbers;
mod objects;
mod references;
mod scalars;
mod shape;
#[cfg(test)]
mod tests;
mod work;
mod writer;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use self::expand::Expander;
use self::keywords::{Keyword, named_types};
use self::objects::forbid_escaped_names;
use self::references::{REFERENCES, path_to};
use self::work::{Outcome, TooComplex, Work};
use self::writer::{Keywords, Writer};
use super::lark::json_rule;
use crate::budget;
use crate::fields::value_bytes;

/// The steps of work that each schema may take, those that each byte of it adds, and the most for any schema.
const BASE_STEPS: usize = 400_000;
const STEPS_PER_BYTE: usize = 16;
const MAX_STEPS: usize = 8_000_000;
/// How many parts of a schema that is not strict are loosened because no value fits them.
const MAX_CONTRADICTIONS: usize = 8;
/// The keywords that stay enforced in a schema's structure.
const STRUCTURE: [&str; 11] = [
    "type",
    "enum",
    "const",
    "properties",
    "required",
    "items",
    "prefixItems",
    "additionalItems",
    "anyOf",
    "allOf",
    "$ref",
];

/// The steps of work that are left for the schemas of one request's tools.
pub struct Allowance(usize);

impl Default for Allowance {
    fn default() -> Self {
        Self(2 * MAX_STEPS)
    }
}

/// A JSON schema that llguidance can enforce. Every `$ref` in it is `#/$defs/NAME`, with a name that needs no escaping,
/// and the definitions are all in the `$defs` of its root. The root is an object.
///
/// A `$ref` or an `anyOf` has no siblings but the root's `$defs`, and an `enum` has only scalars and at most a `type`
/// beside it. There is no `const`, `oneOf`, `not` or `format`, and an `allOf` only lists patterns. An object may
/// have `x-other-names`, which [`Self::rule`] turns into `patternProperties`.
#[derive(Clone, Debug)]
pub struct Schema {
    pub root: Value,
    /// The client's keywords that are not enforced, each once.
    pub ignored: Vec<String>,
    /// All of the client's keywords that constrain something.
    keywords: Vec<String>,
}

impl Schema {
    /// If `is_strict`, a keyword that cannot be enforced is an error, which names it and its path.
    pub fn new(schema: &Value, is_strict: bool) -> Result<Self, String> {
        Self::within(&mut Allowance::default(), schema, is_strict)
    }

    /// Like [`Self::new`], for one of many schemas.
    pub fn within(allowance: &mut Allowance, schema: &Value, is_strict: bool) -> Result<Self, String> {
        if !schema.is_object() && !schema.is_boolean() {
            return Err("the schema must be a JSON object".into());
        }
        let steps = (BASE_STEPS + STEPS_PER_BYTE * value_bytes(schema)).min(MAX_STEPS).min(allowance.0);
        let work = Work::new(steps);
        let outcome = Self::prepare(schema, is_strict, Vec::new(), &work);
        allowance.0 -= steps - work.left();
        let reason = match outcome {
            Ok(Ok(prepared)) => return Ok(prepared),
            Ok(Err(reason)) => reason,
            Err(TooComplex) => "the schema is too complex: it is too large, or has too many alternatives".into(),
        };
        let keywords = Vec::from_iter(Keyword::all(schema).map(|keyword| keyword.name.into()));
        if is_strict { Err(reason) } else { Ok(Self::outline(schema, keywords)) }
    }

    /// `waived` are the parts of the schema that have turned out to have no value.
    fn prepare<'a>(
        schema: &'a Value,
        is_strict: bool,
        waived: Vec<&'a Value>,
        work: &'a Work,
    ) -> Outcome<Result<Self, String>> {
        let mut writer = Writer::new(Expander::new(schema, work)?, waived.clone());
        let root = writer.write_root(schema)?;
        if root == false {
            let culprit = writer.contradiction.unwrap_or(schema);
            if !is_strict && culprit.is_object() && waived.len() < MAX_CONTRADICTIONS {
                return Self::prepare(schema, false, [&waived[..], &[culprit]].concat(), work);
            }
            let names = Vec::from_iter(Keyword::all(culprit).map(|keyword| format!("`{}`", keyword.name)));
            let names = if names.is_empty() { "`false`".into() } else { names.join(", ") };
            return Ok(Err(format!("the schema is unsatisfiable: no value fits {names} at {}", path(schema, culprit))));
        } else if let (Some(&gap), true) = (writer.gaps.first(), is_strict) {
            return Ok(Err(refusal(schema, gap)));
        }
        let ignored = BTreeSet::from_iter(writer.gaps.iter().map(|gap| gap.name));
        let [ignored, keywords] =
            [ignored, writer.expander.seen].map(|names| names.into_iter().map(Into::into).collect());
        Ok(Ok(Self { root: definitions::link(&root, writer.definitions), ignored, keywords }))
    }

    /// A schema that keeps only the type of `root`, and so ignores all other `keywords`.
    fn outline(root: &Value, keywords: Vec<String>) -> Self {
        let is_typed = named_types(&root["type"]).is_some_and(|types| types != 0);
        let ignored = keywords.iter().filter(|name| !is_typed || *name != "type").cloned().collect();
        Self { root: if is_typed { json!({ "type": root["type"] }) } else { json!({}) }, ignored, keywords }
    }

    /// Returns a schema that allows more and is easier to compile, if there is one. The first step keeps the structure,
    /// and the second only the root's type.
    pub fn looser(&self) -> Option<Self> {
        let mut structure = self.clone();
        for_each_schema(&mut structure.root, keep_structure);
        if structure.root == self.root {
            return Some(Self::outline(&self.root, self.keywords.clone())).filter(|outline| outline.root != self.root);
        }
        let has_patterns = self.keywords.iter().any(|name| name == "patternProperties" || name == "propertyNames");
        let is_kept = |name: &str| STRUCTURE.contains(&name) || name == "additionalProperties" && !has_patterns;
        let lost = self.keywords.iter().filter(|name| !is_kept(name) && !self.ignored.contains(name));
        structure.ignored.extend(lost.cloned());
        Some(structure)
    }

    /// Returns a Lark expression that matches the JSON values that are valid under `part`, which is the root or a
    /// schema whose references point into the root's definitions.
    pub fn rule(&self, part: &Value) -> Result<String, String> {
        let all = &self.root["$defs"];
        let needed = definitions::reachable(part, |name| all.get(name));
        let bytes = needed.keys().map(|&name| value_bytes(&all[name])).sum::<usize>() + value_bytes(part);
        budget::reserve_ahead(bytes).map_err(|refusal| refusal.to_string())?;
        let Value::Object(keywords) = part else { return json_rule(part) };
        let own =
            keywords.iter().filter(|(name, _)| *name != "$defs").map(|(name, value)| (name.as_str(), value.clone()));
        let definitions = (!needed.is_empty()).then(|| needed.keys().map(|&name| (name, all[name].clone())).collect());
        let mut schema = own.chain(definitions.map(|definitions| ("$defs", definitions))).collect();
        for_each_schema(&mut schema, forbid_escaped_names);
        json_rule(&schema)
    }
}

/// Changes a written schema and all schemas within it.
fn for_each_schema(schema: &mut Value, change: fn(&mut Keywords)) {
    let Value::Object(keywords) = schema else { return };
    change(keywords);
    for (name, value) in keywords {
        let visit = |inner: &mut Value| for_each_schema(inner, change);
        match (name.as_str(), value) {
            ("properties" | "patternProperties" | "$defs", Value::Object(schemas)) => {
                schemas.values_mut().for_each(visit)
            }
            (_, Value::Array(schemas)) => schemas.iter_mut().for_each(visit),
            (_, inner) => visit(inner),
        }
    }
}

/// Removes the bounds and patterns, except for the length of a tuple.
fn keep_structure(keywords: &mut Keywords) {
    if keywords.contains_key("patternProperties") {
        keywords.shift_remove("additionalProperties");
    }
    let is_tuple = keywords.contains_key("prefixItems") || keywords.get("maxItems").is_some_and(|most| most == 0);
    let is_bound = |name: &str| ["min", "max", "exclusive", "pattern"].iter().any(|start| name.starts_with(start));
    keywords.retain(|name, _| {
        (is_tuple && name.ends_with("Items")) || (!is_bound(name) && name != "multipleOf" && name != "allOf")
    });
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(256)]
}

fn path(root: &Value, schema: &Value) -> String {
    format!("#{}", shortened(&path_to(root, schema).unwrap_or_default()))
}

fn refusal(root: &Value, keyword: Keyword) -> String {
    let (name, path) = (keyword.name, path(root, keyword.schema));
    match keyword.value().as_str().map(shortened) {
        _ if !keyword.schema.is_object() => format!("the value at {path} must be a schema"),
        Some(target) if REFERENCES.contains(&name) => {
            format!("`{name}` at {path} cannot be enforced: {target:?} is not in this schema, or leads only to itself")
        }
        Some(value) => format!("`{name}` at {path} cannot be enforced with the value {value:?}"),
        None => format!("`{name}` at {path} cannot be enforced"),
    }
}
