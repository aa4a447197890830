//! Expands the keywords that need a schema's opposite: `not`, `oneOf`, `if` and the dependencies.

use std::collections::HashSet;

use serde_json::Value;

use super::expand::{Expander, Shapes, with_gap};
use super::keywords::{ARRAY, BOOLEAN, FRACTION, INTEGER, Keyword, NULL, OBJECT, STRING, is_trivial};
use super::references::REFERENCES;
use super::shape::{NEVER, Shape, Term, identity};
use super::work::{Outcome, TooComplex};

/// Conditions multiply the alternatives that the parser tracks at once. One that would make more is not enforced.
const MAX_ALTERNATIVES: usize = 64;
/// How many levels of properties and items are searched for a contradiction.
const PROBE_DEPTH: usize = 3;

/// Whether each shape lists its values, and no value is listed twice.
fn have_distinct_values(shapes: &[Shape]) -> bool {
    let mut seen = HashSet::new();
    shapes
        .iter()
        .all(|shape| shape.values.as_ref().is_some_and(|values| values.iter().all(|one| seen.insert(identity(one)))))
}

impl<'a> Expander<'a> {
    pub fn condition(&mut self, shapes: Shapes<'a>, keyword: Keyword<'a>) -> Outcome<Shapes<'a>> {
        let options = keyword.list().filter(|_| keyword.name == "oneOf");
        let loose = match options {
            Some(options) => self.branch(&shapes, options.iter().map(Term::Fits))?,
            None if keyword.name == "not" && is_trivial(keyword.value()) => Vec::new(),
            None => self.copy(&shapes)?,
        };
        if self.is_probing || loose.is_empty() || (options.is_some() && have_distinct_values(&loose)) {
            return Ok(loose);
        }
        let exact = self.work.attempt(|| self.exact_condition(shapes, keyword));
        let is_small = |exact: &Shapes| exact.len() <= MAX_ALTERNATIVES.max(loose.len());
        Ok(exact.filter(is_small).unwrap_or_else(|| with_gap(loose, keyword)))
    }

    fn exact_condition(&mut self, mut shapes: Shapes<'a>, keyword: Keyword<'a>) -> Outcome<Shapes<'a>> {
        let (value, mut all) = (keyword.value(), Vec::new());
        match keyword.name {
            "not" => return self.apply(shapes, Term::Fails(value, keyword)),
            "oneOf" => {
                let options = keyword.list().ok_or(TooComplex)?;
                for (index, option) in options.iter().enumerate() {
                    let mut others = options[..index].iter().chain(&options[index + 1..]);
                    let fitting = self.apply(self.copy(&shapes)?, Term::Fits(option))?;
                    let declared = fitting.iter().flat_map(|shape| &shape.properties).map(|&(name, _)| name);
                    let known = HashSet::<&str>::from_iter(
                        declared.chain(fitting.iter().flat_map(|shape| shape.required.clone())),
                    );
                    let alone =
                        others.try_fold(fitting, |left, other| self.apply(left, Term::Fails(other, keyword)))?;
                    // An option that differs from the others only through a property of theirs would force nonsense.
                    let is_foreign = |shape: &Shape| shape.required.iter().any(|name| !known.contains(name));
                    if !alone.is_empty() && alone.iter().all(is_foreign) {
                        return Err(TooComplex);
                    }
                    all.extend(alone);
                }
            }
            "if" => {
                for (term, outcome) in [(Term::Fits(value), "then"), (Term::Fails(value, keyword), "else")] {
                    let side = self.apply(self.copy(&shapes)?, term)?;
                    all.extend(match keyword.schema.get(outcome) {
                        Some(outcome) => self.apply(side, Term::Fits(outcome))?,
                        None => side,
                    });
                }
            }
            _ => {
                for (name, demand) in value.as_object().ok_or(TooComplex)? {
                    let mut present = self.copy(&shapes)?;
                    let names = demand.as_array().into_iter().flatten().filter_map(Value::as_str);
                    for shape in &mut present {
                        shape.types &= OBJECT;
                        shape.required.extend([name.as_str()].into_iter().chain(names.clone()));
                    }
                    shapes.iter_mut().for_each(|shape| shape.properties.push((name, Term::Fits(&NEVER))));
                    shapes.extend(if demand.is_array() { present } else { self.apply(present, Term::Fits(demand))? });
                    shapes = self.possible(shapes)?;
                }
                all = shapes;
            }
        }
        Ok(all)
    }

    /// Narrows `shapes` to the values that do not fit `schema`, as `cause` demands.
    pub fn fail(&mut self, shapes: Shapes<'a>, schema: &'a Value, cause: Keyword<'a>) -> Outcome<Shapes<'a>> {
        let (mut all, mut overlapping) = (Vec::new(), Vec::new());
        for mut shape in shapes {
            // Most often no value of the shape fits anyway, as in a union whose members have different tags.
            let overlaps = self.is_probing
                || self.probe(|this| {
                    let both = this.apply(this.copy(std::slice::from_ref(&shape))?, Term::Fits(schema))?;
                    Ok(!this.possible(both)?.is_empty())
                })?;
            if overlaps {
                shape.origins.push(cause);
                shape.types &= if schema["nullable"] == true { !NULL } else { shape.types };
            }
            if overlaps { &mut overlapping } else { &mut all }.push(shape);
        }
        for keyword in Keyword::all(schema).filter(|_| !overlapping.is_empty()) {
            let mut shapes = self.copy(&overlapping)?;
            shapes.iter_mut().for_each(|shape| shape.types &= keyword.types());
            shapes.retain(|shape| shape.types != 0);
            let mut broken = self.break_keyword(shapes, keyword, cause)?;
            broken.retain(|shape| shape.types != 0);
            all.extend(if self.is_probing { broken } else { self.possible(broken)? });
        }
        Ok(all)
    }

    fn break_keyword(
        &mut self,
        mut shapes: Shapes<'a>,
        keyword: Keyword<'a>,
        cause: Keyword<'a>,
    ) -> Outcome<Shapes<'a>> {
        let (value, fails) = (keyword.value(), |schema| Term::Fails(schema, cause));
        let target = Some(keyword).filter(|_| REFERENCES.contains(&keyword.name)).and_then(|_| self.follow(keyword));
        let pattern = value.as_str().filter(|_| keyword.name == "pattern").and_then(|pattern| self.language(pattern));
        if let Some(target) = target {
            return self.apply(shapes, fails(target));
        }
        let properties = match (keyword.name, keyword.list()) {
            ("not", _) => return self.apply(shapes, Term::Fits(value)),
            ("allOf", Some(all)) => return self.branch(&shapes, all.iter().map(fails)),
            ("anyOf", Some(any)) => return any.iter().try_fold(shapes, |shapes, one| self.apply(shapes, fails(one))),
            ("required", Some(names)) => names.iter().filter_map(Value::as_str).map(|name| (name, None)).collect(),
            ("properties", _) => {
                Vec::from_iter(value.as_object().into_iter().flatten().map(|(name, one)| (name.as_str(), Some(one))))
            }
            (name, values) => {
                for shape in &mut shapes {
                    match (name, values, &pattern) {
                        ("enum" | "const", Some(values), _) => {
                            self.work.spend(values.iter().map(|value| 1 + value.as_str().map_or(0, str::len)).sum())?;
                            shape.exclude(values, cause);
                        }
                        (_, _, Some(pattern)) => shape.languages.push((pattern.clone().not(), cause)),
                        _ if shape.limit(keyword, false).is_some() => {}
                        _ => shape.gaps.push((cause, keyword.types())),
                    }
                }
                return Ok(shapes);
            }
        };
        // One property is enough: it is missing although it is required, or it is there and fails its schema.
        let mut all = Vec::new();
        for (name, schema) in properties {
            for mut shape in self.copy(&shapes)? {
                shape.required.extend(schema.map(|_| name));
                shape.properties.push((name, schema.map_or(Term::Fits(&NEVER), fails)));
                all.push(shape);
            }
        }
        Ok(all)
    }

    fn probe<T>(&mut self, task: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.is_probing, true);
        let result = task(self);
        self.is_probing = outer;
        result
    }

    /// Drops the shapes that can be shown to have no value.
    fn possible(&mut self, shapes: Shapes<'a>) -> Outcome<Shapes<'a>> {
        let mut kept = Vec::new();
        'shapes: for shape in shapes {
            for depth in 1..=PROBE_DEPTH {
                if !self.probe(|this| this.may_exist(&shape, depth))? {
                    continue 'shapes;
                }
            }
            kept.push(shape);
        }
        Ok(kept)
    }

    fn may_exist(&mut self, shape: &Shape<'a>, depth: usize) -> Outcome<bool> {
        let (work, allows) = (self.work, |types| shape.types & types != 0);
        if shape.values.is_some() {
            return Ok(!shape.valid_values(work)?.is_empty());
        }
        let has_strings = || shape.languages.len() < 2 || !shape.language().is_surely_empty(work);
        if allows(NULL | BOOLEAN)
            || allows(FRACTION) && !shape.interval.is_empty()
            || allows(INTEGER) && !shape.interval.integers().is_empty()
            || allows(STRING) && shape.length.min <= shape.length.max && has_strings()
        {
            return Ok(true);
        }
        let items = (0..shape.item_count.min.min(shape.items.len())).map(|index| shape.item_terms(index, work));
        if allows(ARRAY) && shape.item_count.min <= shape.item_count.max && self.may_all_exist(items, depth)? {
            return Ok(true);
        }
        let properties = shape.required.iter().map(|&name| {
            work.spend(shape.properties.len() / 16)?;
            let named = shape.properties.iter().filter(|(other, _)| *other == name).map(|&(_, term)| term);
            Ok(named.chain(shape.unnamed_terms(name, work)?).collect())
        });
        let has_room = shape.property_count.min <= shape.property_count.max;
        Ok(allows(OBJECT) && has_room && self.may_all_exist(properties, depth)?)
    }

    fn may_all_exist(&mut self, parts: impl Iterator<Item = Outcome<Vec<Term<'a>>>>, depth: usize) -> Outcome<bool> {
        'parts: for terms in parts.take_while(|_| depth > 0) {
            for shape in self.expand(&terms?)? {
                if self.may_exist(&shape, depth - 1)? {
                    continue 'parts;
                }
            }
            return Ok(false);
        }
        Ok(true)
    }
}
