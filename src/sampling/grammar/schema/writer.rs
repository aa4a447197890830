//! Writes shapes as a schema that has only the keywords which llguidance enforces exactly.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::{Map, Value, json};

use super::definitions::reference;
use super::expand::Expander;
use super::keywords::{
    ANY, ARRAY, BOOLEAN, FALSE, FRACTION, Keyword, NULL, NUMBER, OBJECT, STRING, TRUE, has_few_keys, is_trivial,
};
use super::numbers::LARGEST_EXACT;
use super::references::REFERENCES;
use super::shape::{Count, NEVER, Shape, Term};
use super::work::Outcome;

/// Deeper schemas are written later, which protects the stack.
const MAX_DEPTH: usize = 32;
/// A schema of up to so many bytes is repeated where it is needed, and a longer one is shared.
const MAX_REPEATED_BYTES: usize = 64;
/// No output is this long, so a larger maximum limits nothing.
const ENDLESS: usize = 1 << 24;

/// The keywords of one alternative for one type.
pub type Keywords = Map<String, Value>;

pub struct Writer<'a> {
    pub expander: Expander<'a>,
    /// The keywords that are not enforced.
    pub gaps: Vec<Keyword<'a>>,
    /// The latest schema that turned out to have no value, for a reason of its own.
    pub contradiction: Option<&'a Value>,
    /// Schemas that are known to have no value, and are written as looser ones.
    waived: Vec<&'a Value>,
    /// Whether the constraints of a string can all hold, by their text.
    pub satisfiable: HashMap<String, Option<bool>>,
    pub definitions: Vec<Value>,
    /// What was written for each set of terms, and for each text of a schema.
    by_terms: HashMap<Vec<(u8, *const Value)>, Value>,
    by_text: HashMap<String, usize>,
    postponed: Vec<(usize, Vec<Term<'a>>)>,
    depth: usize,
}

/// Adds `minNAME` and `maxNAME`, where they limit anything.
pub fn write_count(keywords: &mut Keywords, name: &str, Count { min, max }: Count) {
    keywords.extend((min > 0).then(|| (format!("min{name}"), min.into())));
    keywords.extend((max < ENDLESS).then(|| (format!("max{name}"), max.into())));
}

impl<'a> Writer<'a> {
    pub fn new(expander: Expander<'a>, waived: Vec<&'a Value>) -> Self {
        let (gaps, contradiction, satisfiable, definitions, by_terms, by_text, postponed) = Default::default();
        Self { expander, gaps, contradiction, waived, satisfiable, definitions, by_terms, by_text, postponed, depth: 0 }
    }

    pub fn write_root(&mut self, schema: &'a Value) -> Outcome<Value> {
        let root = self.write(vec![Term::Fits(schema)])?;
        while let Some((index, terms)) = self.postponed.pop() {
            self.definitions[index] = self.alternatives(&terms)?;
        }
        Ok(root)
    }

    /// Returns the schema of the values that meet all `terms`, or a reference to it. It is `false` if there are none.
    pub fn write(&mut self, mut terms: Vec<Term<'a>>) -> Outcome<Value> {
        self.expander.work.spend(4 + terms.len())?;
        let (mut key, mut seen) = (Vec::new(), HashSet::new());
        terms.retain_mut(|term| {
            let identity = match term {
                Term::Fits(schema) => {
                    *schema = self.skip_reference(schema);
                    (0, ptr::from_ref(*schema))
                }
                Term::Fails(schema, _) => (1, ptr::from_ref(*schema)),
                Term::Equals(value, _) => (2, ptr::from_ref(*value)),
            };
            let is_needed = !matches!(term, Term::Fits(schema) if is_trivial(schema)) && seen.insert(identity);
            key.extend(is_needed.then_some(identity));
            is_needed
        });
        if terms.is_empty() {
            return Ok(json!({}));
        } else if let Some(written) = self.by_terms.get(&key) {
            return Ok(written.clone());
        }
        // The definition exists before it is written, since it may refer to itself.
        let index = self.definitions.len();
        self.definitions.push(Value::Null);
        self.by_terms.insert(key.clone(), reference(index));
        if self.depth == MAX_DEPTH {
            self.postponed.push((index, terms));
            return Ok(reference(index));
        }
        self.depth += 1;
        let schema = self.alternatives(&terms);
        self.depth -= 1;
        self.definitions[index] = schema?;
        let text = self.definitions[index].to_string();
        self.expander.work.spend(text.len() / 16)?;
        let written = match text.len() {
            ..=MAX_REPEATED_BYTES => self.definitions[index].clone(),
            _ => reference(*self.by_text.entry(text).or_insert(index)),
        };
        self.by_terms.insert(key, written.clone());
        Ok(written)
    }

    /// The target of a schema that is only a reference, so that all references to it share one definition.
    fn skip_reference(&self, schema: &'a Value) -> &'a Value {
        if !has_few_keys(schema) {
            return schema;
        }
        let mut keywords = Keyword::all(schema);
        let only = keywords.next().filter(|first| REFERENCES.contains(&first.name) && keywords.next().is_none());
        only.filter(|_| schema["nullable"] != true).and_then(|only| self.expander.follow(only)).unwrap_or(schema)
    }

    fn alternatives(&mut self, terms: &[Term<'a>]) -> Outcome<Value> {
        let (mut options, mut values, earlier) = (Vec::new(), Vec::new(), self.contradiction.take());
        let own = terms.iter().find_map(|term| match *term {
            Term::Fits(schema) => Some(schema).filter(|&schema| !ptr::eq(schema, &NEVER)),
            Term::Fails(_, keyword) | Term::Equals(_, keyword) => Some(keyword.schema),
        });
        let waived = own.filter(|&own| self.waived.iter().any(|&waived| ptr::eq(waived, own)));
        // The usual contradiction is an `allOf` of closed objects, which Zod writes for an intersection.
        self.expander.opens_objects = waived.is_some();
        let shapes = self.expander.expand(terms);
        self.expander.opens_objects = false;
        for shape in shapes? {
            self.expander.work.spend(shape.weight())?;
            self.write_shape(shape, &mut options, &mut values)?;
        }
        if !values.is_empty() {
            let mut seen = HashSet::new();
            values.retain(|value| seen.insert(value.to_string()));
            let is_text = values.iter().all(Value::is_string);
            options.insert(
                0,
                if is_text { json!({ "type": "string", "enum": values }) } else { json!({ "enum": values }) },
            );
        }
        if let Some(waived) = waived.filter(|_| options.is_empty()) {
            self.gaps.extend(Keyword::all(waived));
            options.push(json!({}));
        }
        self.contradiction = if options.is_empty() { self.contradiction.or(own) } else { earlier };
        Ok(match options.len() {
            0 => false.into(),
            1 => options.remove(0),
            _ => json!({ "anyOf": options }),
        })
    }

    fn write_shape(&mut self, mut shape: Shape<'a>, options: &mut Vec<Value>, values: &mut Vec<Value>) -> Outcome<()> {
        let (mut merged, mut names, mut types) = (Keywords::new(), Vec::new(), 0);
        if shape.values.is_some() {
            let valid = shape.valid_values(self.expander.work)?;
            // llguidance would round such an integer to a double.
            let is_rounded = |value: &Value| {
                value.as_u64().or(value.as_i64().map(i64::unsigned_abs)).is_some_and(|size| size > LARGEST_EXACT)
            };
            if valid.iter().any(|value| is_rounded(value)) {
                self.gaps.push(shape.blame(&["enum", "const"]));
                options.push(json!({ "type": "integer" }));
            }
            types = if valid.is_empty() { 0 } else { shape.types };
            values.extend(valid.into_iter().filter(|value| !is_rounded(value)).cloned());
            shape.types = 0;
        } else if let TRUE | FALSE = shape.types & BOOLEAN {
            values.push((shape.types & TRUE != 0).into());
            (types, shape.types) = (shape.types & BOOLEAN, shape.types & !BOOLEAN);
        }
        let number = if shape.types & FRACTION != 0 { "number" } else { "integer" };
        let kinds = [
            (OBJECT, "object"),
            (ARRAY, "array"),
            (STRING, "string"),
            (NUMBER, number),
            (BOOLEAN, "boolean"),
            (NULL, "null"),
        ];
        for (kind, name) in kinds.into_iter().filter(|(kind, _)| shape.types & kind != 0) {
            let mut written = match kind {
                OBJECT => self.objects(&shape)?,
                ARRAY => self.arrays(&shape)?,
                STRING => Vec::from_iter(self.strings(&shape)?),
                NUMBER => self.numbers(&shape),
                _ => vec![Keywords::new()],
            };
            types |= if written.is_empty() { 0 } else { kind };
            // Each keyword applies to one type, so types with one alternative can share a schema.
            if let [only] = &mut written[..] {
                merged.append(only);
                names.push(name);
            } else {
                options.extend(written.into_iter().map(|keywords| typed(name.into(), keywords)));
            }
        }
        self.gaps.extend(shape.gaps.iter().filter(|(_, kinds)| kinds & types != 0).map(|&(keyword, _)| keyword));
        match names[..] {
            [] => {}
            [name] => options.push(typed(name.into(), merged)),
            _ if shape.types == ANY && names.len() == kinds.len() => options.push(merged.into()),
            _ => options.push(typed(names.into(), merged)),
        }
        Ok(())
    }
}

fn typed(names: Value, keywords: Keywords) -> Value {
    Value::from_iter([("type".into(), names)].into_iter().chain(keywords))
}
