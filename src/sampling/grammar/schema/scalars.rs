//! Writes the keywords of strings and numbers.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::json;

use super::keywords::{FRACTION, NUMBER};
use super::numbers::{common_multiple, is_multiple};
use super::shape::{Count, Shape};
use super::work::Outcome;
use super::writer::{Keywords, Writer, write_count};

/// llguidance refuses a string unless it can tell with this much fuel whether all of its constraints can be met.
const EMPTINESS_FUEL: u64 = 10_000;

/// The time and memory for that question grow with the square of the regexes' size, so longer ones are left to the
/// sandbox.
const MAX_CHECKED_BYTES: usize = 4096;

/// Asks what llguidance will ask. Returns `None` if it will find no answer.
fn is_satisfiable(regexes: &[String], length: &Keywords) -> Option<bool> {
    let searches = regexes.iter().map(|regex| RegexAst::SearchRegex(regex_to_lark(regex, "dw")));
    let mut all = searches.reduce(|left, right| RegexAst::And(vec![left, right]))?;
    if !length.is_empty() {
        let bound = |name: &str, default: &str| length.get(name).map_or(default.into(), ToString::to_string);
        let lengths = format!("(?s:.{{{},{}}})", bound("minLength", "0"), bound("maxLength", ""));
        all = RegexAst::And(vec![all, RegexAst::Regex(lengths)]);
    }
    let mut builder = RegexBuilder::new();
    let expression = builder.mk(&all).ok()?;
    Some(!builder.into_regex_limited(expression, EMPTINESS_FUEL).ok()?.always_empty())
}

impl<'a> Writer<'a> {
    /// Returns `None` if the shape has no string.
    pub fn strings(&mut self, shape: &Shape<'a>) -> Outcome<Option<Keywords>> {
        let (work, Count { min, max }) = (self.expander.work, shape.length);
        let (mut keywords, mut regexes) = (Keywords::new(), Vec::new());
        write_count(&mut keywords, "Length", shape.length);
        let mut languages = Vec::from_iter(&shape.languages);
        languages.sort_by_key(|(_, keyword)| keyword.name == "format");
        for (language, keyword) in languages {
            let more = match work.attempt(|| language.regexes(work)) {
                Some(Some(more)) => more.into_iter().filter(|regex| !regexes.contains(regex)),
                Some(None) => return Ok(None),
                None => {
                    self.gaps.push(*keyword);
                    continue;
                }
            };
            let all = Vec::from_iter(regexes.iter().cloned().chain(more));
            let is_time =
                keyword.name == "format" && keyword.value().as_str().is_some_and(|name| name.ends_with("time"));
            match if min <= max { self.can_all_hold(&all, &keywords)? } else { Some(true) } {
                Some(true) => regexes = all,
                // Zod gives these formats to times without a zone or seconds too, and its pattern says what it means.
                Some(false)
                    if is_time
                        && self.can_all_hold(&all, &Keywords::new())? == Some(false)
                        && keyword.schema["pattern"].is_string() => {}
                Some(false) => return Ok(None),
                None => self.gaps.push(*keyword),
            }
        }
        match &regexes[..] {
            [] => None,
            [regex] => keywords.insert("pattern".into(), regex.as_str().into()),
            _ => keywords.insert("allOf".into(), regexes.iter().map(|regex| json!({ "pattern": regex })).collect()),
        };
        Ok((min <= max).then_some(keywords))
    }

    fn can_all_hold(&mut self, regexes: &[String], length: &Keywords) -> Outcome<Option<bool>> {
        let (work, text) = (self.expander.work, json!([regexes, length]).to_string());
        work.spend(text.len() / 16)?;
        if regexes.len() + length.len().min(1) < 2 || text.len() > MAX_CHECKED_BYTES {
            return Ok(Some(true));
        } else if let Some(&known) = self.satisfiable.get(&text) {
            return Ok(known);
        }
        work.spend(1000 + text.len().pow(2) / 128 + 500 * text.matches(r"\p").count())?;
        Ok(*self.satisfiable.entry(text).or_insert(is_satisfiable(regexes, length)))
    }

    pub fn numbers(&mut self, shape: &Shape<'a>) -> Vec<Keywords> {
        let is_whole = shape.types & FRACTION == 0;
        // llguidance cannot tell a fraction from an integer that is written like one.
        if shape.types & NUMBER == FRACTION {
            self.gaps.push(shape.blame(&[]));
        }
        let divisors = [&shape.divisors[..], if is_whole { &[1.0] } else { &[] }].concat();
        let multiple = common_multiple(&divisors);
        if multiple.is_none() && !shape.divisors.is_empty() {
            self.gaps.push(shape.blame(&["multipleOf"]));
        }
        let multiple = multiple.filter(|&multiple| !is_whole || multiple != 1.0);
        let pieces = shape.interval.without(&shape.excluded_numbers).into_iter();
        let pieces = pieces.flat_map(|piece| if is_whole { vec![piece.integers()] } else { piece.with_short_ends() });
        let pieces = pieces
            .filter(|piece| piece.point().is_none_or(|at| shape.divisors.iter().all(|&step| is_multiple(at, step))));
        let write = |keywords: Option<Keywords>| {
            let mut keywords = keywords.unwrap_or_else(|| {
                self.gaps.push(shape.blame(&["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]));
                Keywords::new()
            });
            keywords.extend(multiple.map(|multiple| ("multipleOf".into(), multiple.into())));
            keywords
        };
        pieces.filter(|piece| !piece.is_empty()).map(|piece| piece.keywords()).map(write).collect()
    }
}
