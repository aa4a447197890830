//! The references of a written schema. Its listed values are scalars, so a `$ref` that is a string is a reference.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

const PREFIX: &str = "#/$defs/";
/// llguidance parses at most 127 levels of JSON, so definitions are not put in place below this level.
const MAX_LEVEL: usize = 64;

pub fn reference(index: usize) -> Value {
    json!({ "$ref": format!("{PREFIX}{index}") })
}

fn target(schema: &Value) -> Option<&str> {
    schema.get("$ref")?.as_str()?.strip_prefix(PREFIX)
}

fn index_of(schema: &Value) -> Option<usize> {
    target(schema)?.parse().ok()
}

pub fn resolve<'v>(schema: &'v Value, definitions: &'v [Value]) -> &'v Value {
    index_of(schema).map_or(schema, |index| &definitions[index])
}

/// The definitions that `schema` leads to, each with the number of references to it.
pub fn reachable<'v>(schema: &'v Value, find: impl Fn(&str) -> Option<&'v Value>) -> BTreeMap<&'v str, usize> {
    let (mut unvisited, mut uses) = (vec![schema], BTreeMap::new());
    while let Some(value) = unvisited.pop() {
        if let Some(name) = target(value) {
            let count = uses.entry(name).or_default();
            unvisited.extend(find(name).filter(|_| *count == 0));
            *count += 1;
        }
        let entries = value.as_object().into_iter().flatten();
        let is_root = std::ptr::eq(value, schema);
        unvisited.extend(entries.filter(|(key, _)| !is_root || *key != "$defs").map(|(_, inner)| inner));
        unvisited.extend(value.as_array().into_iter().flatten());
    }
    uses
}

/// Puts each definition that is used once in its place, and the others in the root's `$defs`.
pub fn link(root: &Value, mut definitions: Vec<Value>) -> Value {
    let mut root = resolve(root, &definitions).clone();
    let mut uses = vec![0; definitions.len()];
    for (name, count) in reachable(&root, |name| definitions.get(name.parse::<usize>().ok()?)) {
        uses[name.parse::<usize>().expect("names are numbers")] = count;
    }
    let (mut shared, mut unwritten) = (Map::new(), Vec::new());
    inline(&mut root, 0, &mut definitions, &mut uses, &mut unwritten);
    while let Some(index) = unwritten.pop() {
        let mut definition = definitions[index].take();
        inline(&mut definition, 0, &mut definitions, &mut uses, &mut unwritten);
        shared.insert(index.to_string(), definition);
    }
    if !shared.is_empty() {
        root["$defs"] = shared.into();
    }
    root
}

/// Adds the definitions that stay shared to `unwritten`, and sets their uses to 0 so that this happens once.
fn inline(value: &mut Value, level: usize, definitions: &mut [Value], uses: &mut [usize], unwritten: &mut Vec<usize>) {
    if let Some(index) = index_of(value) {
        match std::mem::take(&mut uses[index]) {
            0 => {}
            1 if level < MAX_LEVEL => *value = definitions[index].take(),
            _ => unwritten.push(index),
        }
    }
    let inner = |inner: &mut Value| inline(inner, level + 1, definitions, uses, unwritten);
    match value {
        Value::Object(entries) => entries.values_mut().for_each(inner),
        Value::Array(items) => items.iter_mut().for_each(inner),
        _ => {}
    }
}
