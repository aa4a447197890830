//! Expands schemas into shapes. This follows references and multiplies out `allOf` and `anyOf`, but does not descend
//! into properties or items. A keyword that a shape cannot express becomes one of its gaps, so a shape never allows too
//! little.

use std::collections::{BTreeSet, HashMap};
use std::ptr;

use serde_json::Value;

use super::formats;
use super::keywords::{ANY, ARRAY, Keyword, NULL, OBJECT, has_few_keys, type_of};
use super::language::Language;
use super::references::{REFERENCES, References};
use super::shape::{Shape, Term, Unnamed};
use super::work::{Outcome, TooComplex, Work};

/// The limit on schemas that apply to one value through each other. It protects the stack.
const MAX_NESTING: usize = 64;

pub type Shapes<'a> = Vec<Shape<'a>>;

pub struct Expander<'a> {
    pub references: References<'a>,
    pub work: &'a Work,
    /// The names of all keywords that were met.
    pub seen: BTreeSet<&'a str>,
    /// The schemas that are being applied to the current value.
    pub active: Vec<&'a Value>,
    /// Whether the shapes only serve to show that something is impossible. Conditions are then left out.
    pub is_probing: bool,
    /// Whether `additionalProperties: false` is left out.
    pub opens_objects: bool,
    languages: HashMap<String, Option<Language>>,
}

/// Marks `keyword` as not enforced.
pub fn with_gap<'a>(mut shapes: Shapes<'a>, keyword: Keyword<'a>) -> Shapes<'a> {
    shapes.iter_mut().for_each(|shape| shape.gaps.push((keyword, keyword.types())));
    shapes
}

impl<'a> Expander<'a> {
    pub fn new(root: &'a Value, work: &'a Work) -> Outcome<Self> {
        let (references, seen) = (References::new(root, work)?, BTreeSet::new());
        let (active, languages) = Default::default();
        Ok(Self { references, work, seen, active, is_probing: false, opens_objects: false, languages })
    }

    /// The shapes of the values that meet all `terms`.
    pub fn expand(&mut self, terms: &[Term<'a>]) -> Outcome<Shapes<'a>> {
        let outer = std::mem::take(&mut self.active);
        let shapes = terms.iter().try_fold(vec![Shape::any()], |shapes, &term| self.apply(shapes, term));
        self.active = outer;
        shapes
    }

    /// Narrows `shapes` to the values that meet `term`.
    pub fn apply(&mut self, shapes: Shapes<'a>, term: Term<'a>) -> Outcome<Shapes<'a>> {
        let (schema, negation) = match term {
            _ if shapes.is_empty() => return Ok(shapes),
            Term::Equals(value, keyword) => return self.among(shapes, std::slice::from_ref(value), keyword),
            Term::Fits(schema) => (schema, None),
            Term::Fails(schema, keyword) => (schema, Some(keyword)),
        };
        let keys = match schema {
            Value::Object(keys) => keys.len(),
            Value::Bool(fits) => return Ok(if *fits == negation.is_none() { shapes } else { Vec::new() }),
            _ => return Ok(with_gap(shapes, negation.unwrap_or(Keyword { schema, name: "type" }))),
        };
        if self.active.len() == MAX_NESTING || !has_few_keys(schema) {
            return Err(TooComplex);
        }
        self.work.spend(1 + keys / 2)?;
        self.active.push(schema);
        let narrowed = match negation {
            None => self.fit(shapes, schema),
            Some(keyword) => self.fail(shapes, schema, keyword),
        };
        self.active.pop();
        narrowed
    }

    pub fn copy(&self, shapes: &[Shape<'a>]) -> Outcome<Shapes<'a>> {
        self.work.spend(shapes.iter().map(Shape::weight).sum()).map(|()| shapes.to_vec())
    }

    /// Narrows `shapes` to the values that meet any of `terms`.
    pub fn branch(&mut self, shapes: &[Shape<'a>], terms: impl Iterator<Item = Term<'a>>) -> Outcome<Shapes<'a>> {
        let mut all = Vec::new();
        for term in terms {
            all.extend(self.apply(self.copy(shapes)?, term)?);
        }
        Ok(all)
    }

    /// Where a reference points, unless that is outside the document or would apply a schema to its own value for ever.
    pub fn follow(&self, Keyword { schema, name }: Keyword<'a>) -> Option<&'a Value> {
        let target = self.references.target(schema, name, self.work)?;
        (!self.active.iter().any(|&active| ptr::eq(active, target))).then_some(target)
    }

    pub fn language(&mut self, pattern: &str) -> Option<Language> {
        let work = self.work;
        work.spend(1 + pattern.len() / 64).ok()?;
        self.languages.entry(pattern.into()).or_insert_with(|| work.attempt(|| Language::parse(pattern, work))).clone()
    }

    fn fit(&mut self, mut shapes: Shapes<'a>, schema: &'a Value) -> Outcome<Shapes<'a>> {
        // OpenAPI's `nullable` allows null, whatever the other keywords say.
        let mut nulls = if schema["nullable"] == true { self.copy(&shapes)? } else { Vec::new() };
        nulls.iter_mut().for_each(|shape| shape.types &= NULL);
        nulls.retain(|shape| shape.types != 0);
        // Conditions come last, when most is known about the value.
        let mut keywords = Vec::from_iter(Keyword::all(schema));
        keywords.sort_by_key(|keyword| keyword.is_conditional());
        for keyword in keywords {
            self.seen.insert(keyword.name);
            let value = keyword.value();
            let entries = value.as_array().map(Vec::len).or(value.as_object().map(|entries| entries.len()));
            self.work.spend(shapes.len() * (1 + entries.unwrap_or(0) / 2))?;
            shapes.iter_mut().for_each(|shape| shape.origins.push(keyword));
            shapes = match (keyword.name, keyword.list()) {
                ("enum" | "const", Some(values)) => self.among(shapes, values, keyword)?,
                ("allOf", Some(all)) => {
                    all.iter().try_fold(shapes, |shapes, one| self.apply(shapes, Term::Fits(one)))?
                }
                ("anyOf", Some(options)) => self.branch(&shapes, options.iter().map(Term::Fits))?,
                (name, _) if REFERENCES.contains(&name) => match self.follow(keyword) {
                    Some(target) => self.apply(shapes, Term::Fits(target))?,
                    None => with_gap(shapes, keyword),
                },
                _ if keyword.is_conditional() => self.condition(shapes, keyword)?,
                _ => {
                    for shape in &mut shapes {
                        if self.constrain(shape, keyword).is_none() {
                            shape.gaps.push((keyword, keyword.types()));
                        }
                    }
                    shapes
                }
            };
            shapes.retain(|shape| shape.types != 0);
        }
        shapes.extend(nulls);
        Ok(shapes)
    }

    fn among(&mut self, mut shapes: Shapes<'a>, values: &'a [Value], keyword: Keyword<'a>) -> Outcome<Shapes<'a>> {
        let mut compounds = Vec::new();
        for value in values.iter().filter(|value| type_of(value) & (ARRAY | OBJECT) != 0) {
            for mut shape in self.copy(&shapes)? {
                shape.equal(value, keyword);
                self.work.spend(shape.weight())?;
                compounds.push(shape);
            }
        }
        for shape in &mut shapes {
            let compared = shape.values.iter().flatten().copied();
            let texts = compared.chain(values).map(|value| 1 + value.as_str().map_or(0, str::len) / 32);
            self.work.spend(texts.sum())?;
            shape.origins.push(keyword);
            shape.keep_scalars(values);
        }
        Ok(shapes.into_iter().chain(compounds).filter(|shape| shape.types != 0).collect())
    }

    fn patterns(&mut self, schema: &'a Value) -> Option<Vec<(Language, &'a Value)>> {
        let patterns = schema["patternProperties"].as_object().into_iter().flatten();
        patterns.map(|(pattern, one)| Some((self.language(pattern)?, one))).collect()
    }

    /// Adds a keyword that needs no alternatives to `shape`. Returns `None` if the shape cannot express it.
    fn constrain(&mut self, shape: &mut Shape<'a>, keyword: Keyword<'a>) -> Option<()> {
        let (schema, value) = (keyword.schema, keyword.value());
        let has = |name: &str| !schema[name].is_null();
        let is_alone = || {
            Keyword::all(schema).all(|other| other.name == "type" || other.types() != ANY && !other.is_conditional())
        };
        let prefix_length = || schema["items"].as_array().or(schema["prefixItems"].as_array()).map_or(0, Vec::len);
        let is_rest = |other: Keyword| {
            other.name == "additionalProperties"
                || other.name == "unevaluatedProperties" && !has("additionalProperties") && is_alone()
        };
        match keyword.name {
            "additionalProperties" if self.opens_objects && *value == false => return None,
            "multipleOf" => shape.divisors.push(value.as_f64().filter(|&divisor| divisor > 0.0)?),
            "pattern" => shape.languages.push((self.language(value.as_str()?)?, keyword)),
            "format" | "contentEncoding" => {
                shape.languages.push((self.language(&formats::pattern(value.as_str()?)?)?, keyword));
                shape.length.limit(0, formats::max_length(value.as_str()?));
            }
            "uniqueItems" => shape.is_unique |= value.as_bool()?,
            "prefixItems" | "items" if value.is_array() => {
                shape.items.extend(keyword.list()?.iter().zip(0..).map(|(item, at)| (at..at + 1, Term::Fits(item))));
            }
            "unevaluatedItems" if has("items") && !schema["items"].is_array() || has("additionalItems") => {}
            "unevaluatedItems" if has("contains") || !is_alone() => return None,
            "items" | "additionalItems" | "unevaluatedItems" => {
                shape.items.push((prefix_length()..usize::MAX, Term::Fits(value)));
            }
            // PHP writes an empty object as an empty array.
            "properties" if keyword.list().is_some_and(<[Value]>::is_empty) => {}
            "properties" => {
                shape.properties.extend(value.as_object()?.iter().map(|(name, one)| (name.as_str(), Term::Fits(one))));
            }
            "required" => shape.required.extend(keyword.list()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?),
            // Pydantic leaves a tag that has a default out of `required`, but cannot parse a value without it.
            "discriminator" => shape.required.push(value["propertyName"].as_str()?),
            "propertyNames" => shape.names.push(Term::Fits(value)),
            "unevaluatedProperties" if has("additionalProperties") => {}
            "unevaluatedProperties" if !is_alone() => return None,
            // Patterns and the rest are read together, and only once.
            "patternProperties" if self.patterns(schema).is_some() && Keyword::all(schema).any(is_rest) => {}
            "patternProperties" | "additionalProperties" | "unevaluatedProperties" => {
                let rest = is_rest(keyword).then_some(value);
                shape.unnamed.push(Unnamed { named: &schema["properties"], patterns: self.patterns(schema)?, rest });
            }
            _ => shape.limit(keyword, true)?,
        }
        Some(())
    }
}
