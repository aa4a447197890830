//! Finds the schemas that references point to. Only the client's own document is searched, and nothing is fetched.

use std::collections::HashMap;
use std::ptr;
use std::rc::Rc;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use super::work::{Outcome, Work};

pub const REFERENCES: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];
/// The keywords whose keys are the client's own names.
const MAPS: [&str; 6] = ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"];
/// The keywords that hold values and not schemas.
const DATA: [&str; 5] = ["const", "enum", "default", "examples", "example"];

pub struct References<'a> {
    root: &'a Value,
    /// The schemas that have an address, by that address and the name of their anchor, which may be empty.
    targets: HashMap<(Rc<Url>, &'a str), &'a Value>,
    /// The address that is in force at the root, and at each schema that has a reference.
    bases: HashMap<*const Value, Rc<Url>>,
    dynamic_anchors: HashMap<&'a str, usize>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value, work: &Work) -> Outcome<Self> {
        let base = Rc::new(Url::parse("schema:///").expect("it is a URL"));
        let targets = HashMap::from([((Rc::clone(&base), ""), root)]);
        let mut references = Self { root, targets, bases: HashMap::new(), dynamic_anchors: HashMap::new() };
        references.index(root, base, work).map(|()| references)
    }

    fn index(&mut self, schema: &'a Value, mut base: Rc<Url>, work: &Work) -> Outcome<()> {
        let Value::Object(keywords) = schema else {
            return schema.as_array().into_iter().flatten().try_for_each(|item| self.index(item, base.clone(), work));
        };
        work.spend(1 + base.as_str().len() / 64)?;
        let id = schema["$id"].as_str().or(schema["id"].as_str()).unwrap_or_default();
        let (address, old_anchor) = id.split_once('#').unwrap_or((id, ""));
        if let Some(url) = Some(address).filter(|address| !address.is_empty()).and_then(|text| base.join(text).ok()) {
            let url = Rc::new(url);
            self.targets.entry((url.clone(), "")).or_insert(schema);
            // After draft 4, `id` is only a name, which Zod gives to its definitions.
            if schema["$id"].is_string()
                || self.root["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04"))
            {
                base = url;
            }
        }
        let dynamic_anchor = schema["$dynamicAnchor"].as_str();
        dynamic_anchor.inspect(|&name| *self.dynamic_anchors.entry(name).or_default() += 1);
        for name in [Some(old_anchor), schema["$anchor"].as_str(), dynamic_anchor].into_iter().flatten() {
            self.targets.entry((base.clone(), name)).or_insert(schema);
        }
        if ptr::eq(schema, self.root) || REFERENCES.iter().any(|&name| keywords.contains_key(name)) {
            self.bases.insert(schema, base.clone());
        }
        for (name, value) in keywords.iter().filter(|(name, _)| !DATA.contains(&name.as_str())) {
            match value.as_object().filter(|_| MAPS.contains(&name.as_str())) {
                Some(map) => map.values().try_for_each(|inner| self.index(inner, base.clone(), work))?,
                None => self.index(value, base.clone(), work)?,
            }
        }
        Ok(())
    }

    /// The schema that `keyword`, one of [`REFERENCES`], points to in `schema`.
    pub fn target(&self, schema: &'a Value, keyword: &str, work: &Work) -> Option<&'a Value> {
        let (reference, root_base) = (schema[keyword].as_str()?, &self.bases[&ptr::from_ref(self.root)]);
        let base = self.bases.get(&ptr::from_ref(schema)).unwrap_or(root_base);
        work.spend(4 + (reference.len() + base.as_str().len()) / 16).ok()?;
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let decoded = percent_decode_str(fragment).decode_utf8_lossy();
        let find = |base: &Rc<Url>| match self.targets.get(&(base.clone(), "")) {
            // Some generators do not encode a `%` in a name.
            Some(document) if decoded.starts_with('/') => document.pointer(&decoded).or(document.pointer(fragment)),
            _ => self.targets.get(&(base.clone(), fragment)).copied(),
        };
        let target = match address {
            // Generators also give definitions an `id` as a mere name, and still point into the whole document.
            "" => find(base).or_else(|| find(root_base))?,
            _ => find(&Rc::new(base.join(address).ok()?))?,
        };
        // A dynamic anchor yields to the outermost one of its name. If the root has none, that depends on the way here.
        match keyword {
            "$dynamicRef" if target["$dynamicAnchor"] == fragment => find(root_base)
                .filter(|outer| outer["$dynamicAnchor"] == fragment)
                .or((self.dynamic_anchors.get(fragment) == Some(&1)).then_some(target)),
            "$recursiveRef" if [target, self.root].iter().all(|schema| schema["$recursiveAnchor"] == true) => {
                Some(self.root)
            }
            _ => Some(target),
        }
    }
}

/// The JSON pointer from `document` to `part`, which is found by its place in memory.
pub fn path_to(document: &Value, part: &Value) -> Option<String> {
    match document {
        _ if ptr::eq(document, part) => Some(String::new()),
        Value::Array(items) => {
            items.iter().zip(0..).find_map(|(item, at)| Some(format!("/{at}{}", path_to(item, part)?)))
        }
        Value::Object(entries) => entries.iter().find_map(|(key, value)| {
            path_to(value, part).map(|rest| format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")))
        }),
        _ => None,
    }
}
