//! One alternative of a schema: constraints that all hold at once, with nothing left to choose or to look up.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;

use super::keywords::{ANY, ARRAY, Keyword, NUMBER, OBJECT, STRING, Types, named_types, type_of};
use super::language::Language;
use super::numbers::{Bound, Interval, is_multiple};
use super::work::{Outcome, Work};

pub static NEVER: Value = Value::Bool(false);

/// A demand on a value. It points into the client's schema and is expanded only when needed, so it may be recursive.
#[derive(Clone, Copy)]
pub enum Term<'a> {
    Fits(&'a Value),
    /// The keyword is the one that negates the schema.
    Fails(&'a Value, Keyword<'a>),
    Equals(&'a Value, Keyword<'a>),
}

/// The limits on a length, or on a number of items or properties.
#[derive(Clone, Copy)]
pub struct Count {
    pub min: usize,
    pub max: usize,
}

impl Default for Count {
    fn default() -> Self {
        Self { min: 0, max: usize::MAX }
    }
}

impl Count {
    pub fn limit(&mut self, min: usize, max: usize) {
        *self = Self { min: self.min.max(min), max: self.max.min(max) };
    }
}

/// What one schema says about the properties that it does not name.
#[derive(Clone)]
pub struct Unnamed<'a> {
    /// The object whose keys are the names.
    pub named: &'a Value,
    pub patterns: Vec<(Language, &'a Value)>,
    pub rest: Option<&'a Value>,
}

#[derive(Clone, Default)]
pub struct Shape<'a> {
    pub types: Types,
    /// The only values that are allowed, if they are listed. None is an array or an object.
    pub values: Option<Vec<&'a Value>>,
    pub interval: Interval,
    pub divisors: Vec<f64>,
    pub excluded_numbers: Vec<f64>,
    pub length: Count,
    pub languages: Vec<(Language, Keyword<'a>)>,
    pub item_count: Count,
    pub items: Vec<(Range<usize>, Term<'a>)>,
    pub is_unique: bool,
    pub property_count: Count,
    /// A name may appear several times.
    pub properties: Vec<(&'a str, Term<'a>)>,
    pub required: Vec<&'a str>,
    pub unnamed: Vec<Unnamed<'a>>,
    pub names: Vec<Term<'a>>,
    /// The keywords that made this shape.
    pub origins: Vec<Keyword<'a>>,
    /// Those among them that the shape does not express, with the types for which that matters.
    pub gaps: Vec<(Keyword<'a>, Types)>,
}

/// A key under which equal values are equal, as 1 and 1.0 are.
pub fn identity(value: &Value) -> String {
    match value.as_f64() {
        Some(number) if value.is_f64() => (number + 0.0).to_string(),
        _ => value.to_string(),
    }
}

impl<'a> Shape<'a> {
    pub fn any() -> Self {
        Self { types: ANY, ..Self::default() }
    }

    /// The steps that copying the shape takes.
    pub fn weight(&self) -> usize {
        let (values, patterns) = (self.values.as_ref(), self.unnamed.iter().map(|unnamed| 8 + unnamed.patterns.len()));
        let lists = [self.origins.len(), self.items.len(), self.properties.len(), self.required.len()];
        let more = [values.map_or(0, Vec::len), self.excluded_numbers.len(), self.languages.len(), self.gaps.len()];
        6 + lists.into_iter().chain(more).chain(patterns).sum::<usize>() / 4
    }

    /// The keyword to name if a constraint cannot be written: one of `names`, or the negation that brought it in.
    pub fn blame(&self, names: &[&str]) -> Keyword<'a> {
        let latest = || self.origins.iter().rev();
        let named = latest().find(|origin| names.contains(&origin.name));
        let origin = named.or_else(|| latest().find(|origin| origin.is_conditional())).or(self.origins.last());
        origin.copied().unwrap_or(Keyword { schema: &NEVER, name: "type" })
    }

    /// Applies a keyword that limits a type, a number or a count, or its opposite unless `holds`. Returns `None` if the
    /// keyword is another one or is malformed.
    pub fn limit(&mut self, keyword: Keyword, holds: bool) -> Option<()> {
        let (name, value) = (keyword.name, keyword.value());
        let is_lower = (name.starts_with("min") || name == "exclusiveMinimum") == holds;
        let count = match name {
            "type" => return named_types(value).map(|types| self.types &= if holds { types } else { !types }),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                let flag = if name == "minimum" { "exclusiveMinimum" } else { "exclusiveMaximum" };
                let is_exclusive = (name.starts_with("exclusive") || keyword.schema[flag] == true) == holds;
                return value.as_f64().map(|value| self.interval.limit(Bound { value, is_exclusive }, is_lower));
            }
            "minLength" | "maxLength" => &mut self.length,
            "minItems" | "maxItems" => &mut self.item_count,
            "minProperties" | "maxProperties" => &mut self.property_count,
            _ => return None,
        };
        let bound = value.as_f64().filter(|bound| *bound >= 0.0 && bound.fract() == 0.0)? as usize;
        match (is_lower, holds) {
            (true, _) => count.limit(bound.saturating_add((!holds).into()), usize::MAX),
            (false, true) => count.limit(0, bound),
            (false, false) => count.limit(usize::from(bound == 0), bound.saturating_sub(1)),
        }
        Some(())
    }

    /// Allows only those of `values` that are neither arrays nor objects.
    pub fn keep_scalars(&mut self, values: &'a [Value]) {
        let known = self.values.take().map(|known| HashSet::<String>::from_iter(known.into_iter().map(identity)));
        let is_kept = |value: &&Value| {
            type_of(value) & self.types & !(ARRAY | OBJECT) != 0
                && known.as_ref().is_none_or(|known| known.contains(&identity(value)))
        };
        let kept = Vec::from_iter(values.iter().filter(is_kept));
        (self.types, self.values) = (kept.iter().fold(0, |types, value| types | type_of(value)), Some(kept));
    }

    /// Allows only `value`, which is an array or an object.
    pub fn equal(&mut self, value: &'a Value, keyword: Keyword<'a>) {
        self.types &= type_of(value);
        if let Value::Array(items) = value {
            self.item_count.limit(items.len(), items.len());
            self.items.extend(items.iter().zip(0..).map(|(item, at)| (at..at + 1, Term::Equals(item, keyword))));
        } else if let Value::Object(entries) = value {
            self.required.extend(entries.keys().map(String::as_str));
            self.properties.extend(entries.iter().map(|(name, item)| (name.as_str(), Term::Equals(item, keyword))));
            self.unnamed.push(Unnamed { named: value, patterns: Vec::new(), rest: Some(&NEVER) });
        }
    }

    pub fn exclude(&mut self, values: &'a [Value], keyword: Keyword<'a>) {
        for value in values {
            match type_of(value) {
                STRING => {}
                types if types & NUMBER != 0 => self.excluded_numbers.extend(value.as_f64()),
                types @ (ARRAY | OBJECT) => self.gaps.push((keyword, types)),
                types => self.types &= !types,
            }
        }
        if values.iter().any(Value::is_string) {
            self.languages.push((Language::texts(values.iter().filter_map(Value::as_str)).not(), keyword));
        }
    }

    /// What all of the shape's patterns match.
    pub fn language(&self) -> Language {
        Language::All(self.languages.iter().map(|(language, _)| language.clone()).collect())
    }

    /// Those of the listed values that meet the other constraints.
    pub fn valid_values(&self, work: &Work) -> Outcome<Vec<&'a Value>> {
        let (matches, mut valid) = (self.language().matcher(work)?, Vec::new());
        for &value in self.values.iter().flatten().filter(|value| type_of(value) & self.types != 0) {
            work.spend(1 + self.divisors.len() + self.excluded_numbers.len() / 16)?;
            let is_valid = match (value.as_str(), value.as_f64()) {
                (Some(text), _) => {
                    work.spend(text.len() / 16)?;
                    (self.length.min..=self.length.max).contains(&text.chars().count())
                        && (self.languages.is_empty() || matches(text)?)
                }
                (_, Some(number)) => {
                    self.interval.contains(number)
                        && !self.excluded_numbers.contains(&number)
                        && self.divisors.iter().all(|&divisor| is_multiple(number, divisor))
                }
                _ => true,
            };
            valid.extend(is_valid.then_some(value));
        }
        Ok(valid)
    }

    pub fn item_terms(&self, index: usize, work: &Work) -> Outcome<Vec<Term<'a>>> {
        work.spend(self.items.len() / 16)?;
        Ok(self.items.iter().filter(|(indices, _)| indices.contains(&index)).map(|&(_, term)| term).collect())
    }

    /// The demands on the property `name` from patterns, and from schemas that do not name it.
    pub fn unnamed_terms(&self, name: &str, work: &Work) -> Outcome<Vec<Term<'a>>> {
        let mut terms = Vec::new();
        for Unnamed { named, patterns, rest } in &self.unnamed {
            work.spend(1)?;
            let before = terms.len();
            for (language, schema) in patterns {
                terms.extend(language.matcher(work)?(name)?.then_some(Term::Fits(schema)));
            }
            terms.extend(rest.filter(|_| terms.len() == before && named.get(name).is_none()).map(Term::Fits));
        }
        Ok(terms)
    }
}
