//! Writes the keywords of objects.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::keywords::STRING;
use super::language::Language;
use super::shape::{Count, Shape, Term};
use super::work::Outcome;
use super::writer::{Keywords, Writer, write_count};

/// "At least one more property" is written as an alternative for each optional one, if there are no more than this.
const MAX_ALTERNATIVES: usize = 16;

/// Our own keyword, with a regex for an object's undeclared names.
const OTHER_NAMES: &str = "x-other-names";

/// An undeclared name could spell a declared one with escapes, and replace its value. llguidance allows no such escapes
/// in a name that has a pattern.
pub fn forbid_escaped_names(keywords: &mut Keywords) {
    if let Some(Value::String(regex)) = keywords.shift_remove(OTHER_NAMES) {
        let rest = keywords.insert("additionalProperties".into(), false.into()).unwrap_or(json!({}));
        keywords.insert("patternProperties".into(), json!({ regex: rest }));
    }
}

/// The names that `propertyNames` allows.
enum Names<'a> {
    Any,
    Listed(Vec<&'a str>),
    Matching(Language),
}

impl<'a> Writer<'a> {
    pub fn objects(&mut self, shape: &Shape<'a>) -> Outcome<Vec<Keywords>> {
        let work = self.expander.work;
        let allowed = work.attempt(|| self.allowed_names(shape)).unwrap_or_else(|| {
            self.gaps.push(shape.blame(&["propertyNames"]));
            Names::Any
        });
        let listed = if let Names::Listed(names) = &allowed { &names[..] } else { &[] };
        let matches = if let Names::Matching(names) = &allowed { Some(names.matcher(work)?) } else { None };
        let (listed_set, required) = (HashSet::<&str>::from_iter(listed.iter().copied()), &shape.required);
        let required_set = HashSet::<&str>::from_iter(required.iter().copied());
        let mut terms = HashMap::<&str, Vec<Term>>::new();
        shape.properties.iter().for_each(|&(name, term)| terms.entry(name).or_default().push(term));

        let mut properties = Keywords::new();
        for &name in shape.properties.iter().map(|(name, _)| name).chain(listed).chain(required) {
            work.spend(name.len() / 16)?;
            if properties.contains_key(name) {
                continue;
            }
            let is_allowed = match &matches {
                Some(matches) => matches(name)?,
                None => matches!(allowed, Names::Any) || listed_set.contains(name),
            };
            let terms = [terms.remove(name).unwrap_or_default(), shape.unnamed_terms(name, work)?].concat();
            // If the object forbids a name that it requires, that is no fault of the property's schema.
            let is_allowed = is_allowed && !terms.iter().any(|term| matches!(term, Term::Fits(Value::Bool(false))));
            self.contradiction = None;
            let schema = if is_allowed { self.write(terms)? } else { false.into() };
            if schema == false && required_set.contains(name) {
                return Ok(Vec::new());
            }
            properties.insert(name.into(), schema);
        }
        self.contradiction = None;

        let regions = match &allowed {
            Names::Listed(_) => Some(Vec::new()),
            Names::Any => work.attempt(|| self.regions(shape, None, &properties)),
            Names::Matching(names) => work.attempt(|| self.regions(shape, Some(names), &properties)),
        };
        let regions = regions.unwrap_or_else(|| {
            let names = ["patternProperties", "propertyNames"];
            self.gaps.extend(shape.origins.iter().filter(|origin| names.contains(&origin.name)));
            let whole = shape.unnamed.iter().filter(|unnamed| unnamed.patterns.is_empty());
            vec![(None, whole.filter_map(|unnamed| unnamed.rest).map(Term::Fits).collect())]
        });
        let (mut patterns, mut rest) = (Keywords::new(), Value::Bool(false));
        for (regex, terms) in regions {
            match regex {
                Some(regex) => _ = patterns.insert(regex, self.write(terms)?),
                None => rest = self.write(terms)?,
            }
        }
        let is_closed = rest == false && patterns.values().all(|schema| *schema == false);
        if is_closed {
            patterns.clear();
            properties.retain(|_, schema| *schema != false);
        }
        // llguidance applies a pattern's schema to the declared properties too, which matters only if it limits
        // something.
        let other_names = match rest == json!({}) {
            _ if is_closed || properties.is_empty() || !patterns.is_empty() => None,
            true => Some(String::new()),
            false => {
                work.attempt(|| Language::texts(properties.keys().map(String::as_str)).not().regex(work)).flatten()
            }
        };
        let (required, optional): (Vec<&String>, Vec<&String>) = (properties.iter())
            .filter_map(|(name, schema)| (*schema != false).then_some(name))
            .partition(|name| required_set.contains(name.as_str()));
        let variants = self.count_variants(shape, required.len(), &optional, is_closed);
        work.spend(
            variants.len() * properties.keys().chain(patterns.keys()).map(|key| 1 + key.len() / 16).sum::<usize>(),
        )?;
        let write = |(added, has_optional, count): (Option<&String>, bool, Count)| {
            let mut properties = properties.clone();
            optional.iter().filter(|_| !has_optional).for_each(|&name| properties[name] = false.into());
            let required = Vec::from_iter(required.iter().copied().chain(added));
            let parts = [
                ("properties", json!(properties)),
                ("required", json!(required)),
                ("patternProperties", json!(patterns)),
            ];
            let parts = parts.into_iter().chain([("additionalProperties", rest.clone())]);
            let is_needed = |value: &Value| *value != json!({}) && *value != json!([]);
            let mut keywords: Keywords =
                parts.filter(|(_, value)| is_needed(value)).map(|(name, value)| (name.into(), value)).collect();
            keywords.extend(other_names.clone().map(|regex| (OTHER_NAMES.into(), regex.into())));
            write_count(&mut keywords, "Properties", count);
            keywords
        };
        Ok(variants.into_iter().map(write).collect())
    }

    fn allowed_names(&mut self, shape: &Shape<'a>) -> Outcome<Names<'a>> {
        let (work, mut listed, mut languages) = (self.expander.work, Vec::new(), Vec::new());
        for names in self.expander.expand(&shape.names)?.iter().filter(|names| names.types & STRING != 0) {
            self.gaps.extend(names.gaps.iter().filter(|(_, types)| types & STRING != 0).map(|&(keyword, _)| keyword));
            if names.values.is_some() {
                listed.extend(names.valid_values(work)?.into_iter().filter_map(Value::as_str));
                continue;
            }
            let mut all = Vec::from_iter(names.languages.iter().map(|(language, _)| language.clone()));
            let Count { min, max } = names.length;
            let max = if max == usize::MAX { String::new() } else { max.to_string() };
            if min > 0 || !max.is_empty() {
                all.push(Language::parse(&format!("^[^]{{{min},{max}}}$"), work)?);
            } else if all.is_empty() {
                return Ok(Names::Any);
            }
            languages.push(Language::All(all.into()));
        }
        if languages.is_empty() {
            return Ok(Names::Listed(listed));
        }
        languages.extend((!listed.is_empty()).then(|| Language::texts(listed)));
        Ok(Names::Matching(Language::Any(languages.into())))
    }

    /// Splits the names that are not `named` by the patterns that they match, since llguidance's patterns must not
    /// overlap. Returns each region's regex, which all other names lack, and the demands on its values.
    fn regions(
        &self,
        shape: &Shape<'a>,
        allowed: Option<&Language>,
        named: &Keywords,
    ) -> Outcome<Vec<(Option<String>, Vec<Term<'a>>)>> {
        let work = self.expander.work;
        let mut regions = vec![(Vec::from_iter(allowed.cloned()), Vec::new())];
        for unnamed in &shape.unnamed {
            let mut split = Vec::from_iter(regions.into_iter().map(|(all, terms)| (all, terms, unnamed.rest)));
            for (pattern, schema) in &unnamed.patterns {
                for (all, terms, rest) in std::mem::take(&mut split) {
                    work.spend(8 + all.len())?;
                    let with = |language: Language| [&all[..], &[language]].concat();
                    // Only a region that the pattern cuts in two needs to mention it.
                    if all.is_empty() || !Language::All(with(pattern.clone()).into()).is_surely_empty(work) {
                        split.push((with(pattern.clone()), [&terms[..], &[Term::Fits(schema)]].concat(), None));
                        split.push((with(pattern.clone().not()), terms, rest));
                    } else {
                        split.push((all, terms, rest));
                    }
                }
            }
            let finish = |(all, terms, rest): (_, Vec<_>, Option<_>)| {
                (all, [terms, Vec::from_iter(rest.map(Term::Fits))].concat())
            };
            regions = split.into_iter().map(finish).collect();
        }
        let mut written = Vec::new();
        for (mut all, terms) in regions {
            if allowed.is_none() && all.iter().all(|language| matches!(language, Language::Not(_))) {
                written.push((None, terms));
                continue;
            }
            // llguidance also applies a pattern to the named properties, which `additionalProperties` must not reach.
            let mut inside = Vec::new();
            if !named.is_empty() && (allowed.is_some() || shape.unnamed.len() > 1) {
                let matches = Language::All(all[..].into()).matcher(work)?;
                for name in named.keys() {
                    inside.extend(matches(name)?.then_some(name.as_str()));
                }
            }
            all.extend((!inside.is_empty() && !terms.is_empty()).then(|| Language::texts(inside).not()));
            written.extend(Language::All(all.into()).regex(work)?.map(|regex| (Some(regex), terms)));
        }
        Ok(written)
    }

    /// The alternatives that keep to the shape's count of properties. Each has one more property that it requires,
    /// whether it allows the optional ones, and the count that is left to llguidance.
    fn count_variants<'n>(
        &mut self,
        shape: &Shape<'a>,
        required: usize,
        optional: &[&'n String],
        is_closed: bool,
    ) -> Vec<(Option<&'n String>, bool, Count)> {
        let (Count { min, max }, free) = (shape.property_count, Count::default());
        let most = if is_closed { required + optional.len() } else { usize::MAX };
        if min.max(required) > max.min(most) {
            return Vec::new();
        }
        let count = Count { min: if min > required { min } else { 0 }, max: if max < most { max } else { usize::MAX } };
        let (needs_several, has_max) = (count.min > required + 1, count.max != usize::MAX);
        if optional.is_empty() || max == required {
            // A grammar cannot keep a name from being repeated, and then it counts once.
            self.gaps.extend(needs_several.then(|| shape.blame(&["minProperties"])));
            vec![(None, false, count)]
        } else if is_closed && !needs_several && (!has_max || max == required + 1) {
            vec![(None, true, count)]
        } else if count.min == required + 1 && !has_max && optional.len() <= MAX_ALTERNATIVES {
            optional.iter().map(|&name| (Some(name), true, free)).chain([(None, false, count)]).collect()
        } else {
            self.gaps.extend((count.min > 0).then(|| shape.blame(&["minProperties"])));
            self.gaps.extend(has_max.then(|| shape.blame(&["maxProperties"])));
            vec![(None, true, free)]
        }
    }
}
