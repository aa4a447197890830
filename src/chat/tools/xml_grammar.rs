//! Writes the grammar of a value in the XML dialect, with the tag that ends it.

use serde_json::Value;

use super::rules::{Expression, Rules, any_of};
use super::shape::Shape;
use super::value_type::{CONSTANTS, EMPTY_VALUE_END, VALUE_END, ValueType};
use crate::sampling::grammar::{Schema, literal};

const INTEGER: &str = "/-?(0|[1-9][0-9]*)/";
const NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/";

/// The rule for the values that fit `part` of a schema. `is_plain` leaves strings with a pattern to JSON.
pub fn typed_value(rules: &mut Rules, schema: &Schema, part: &Value, is_plain: bool) -> Expression {
    let kind = ValueType::new(&schema.root, part);
    let strings = match kind.allows_every_string() {
        true => vec!["ANY".into()],
        false => {
            kind.raw_strings().filter(|shape| !is_plain || shape.patterns().next().is_none()).map(string).collect()
        }
    };
    let constants = CONSTANTS.into_iter().filter(|(.., value)| kind.fits(value));
    let constants = constants.flat_map(|(python, json, _)| [python, json].map(literal));
    // In a union of objects, another member's raw string would outlast a JSON number in the greedy lexer.
    let numbers = kind.free_numbers().map(|shape| if shape.has_type("number") { NUMBER } else { INTEGER }.to_owned());
    let constants = Vec::from_iter(constants.chain(numbers));
    let (openers, mut options) = (kind.openers(), Vec::new());
    if !strings.is_empty() || !constants.is_empty() {
        options.push(raw_text(rules, strings, &openers, constants)?);
    }
    if kind.allows_every_string() {
        options.push(literal(EMPTY_VALUE_END));
    }
    if !openers.is_empty() {
        options.push(format!("{} {}", rules.rule(schema.rule(part)?)?, literal(VALUE_END)));
    }
    rules.rule(format!(r#""\n" {}"#, any_of(options)))
}

pub fn any_value(rules: &mut Rules) -> Expression {
    Ok(format!(r#""\n" {}"#, raw_text(rules, vec!["ANY".into()], &[], Vec::new())?))
}

/// A terminal for one of `strings` that starts with none of the `openers`, or for one of `constants`.
fn raw_text(rules: &mut Rules, strings: Vec<String>, openers: &[char], constants: Vec<String>) -> Expression {
    let starts = openers.iter().map(|opener| literal(&opener.to_string()));
    let starts = any_of(starts.chain([literal(EMPTY_VALUE_END), format!("ANY {}", literal(VALUE_END))]));
    let unambiguous = rules.terminal(format!("~({starts} REST)"))?;
    let strings = strings.into_iter().map(|string| format!("{string} & {unambiguous}"));
    rules.terminal(format!("{} {}", any_of(strings.chain(constants)), literal(VALUE_END)))
}

/// The body of a terminal for the strings of a shape.
fn string(shape: Shape) -> String {
    if let Some(values) = shape.choices() {
        return any_of(values.iter().filter_map(Value::as_str).map(literal));
    }
    let bound = |keyword: &str| shape.0[keyword].as_u64().map(|length| length.to_string());
    let length =
        format!("/(?s:.{{{},{}}})/", bound("minLength").unwrap_or("0".into()), bound("maxLength").unwrap_or_default());
    Vec::from_iter(shape.patterns().map(search).chain([length])).join(" & ")
}

/// Matches the texts in which a pattern is found. If any branch of the pattern has an anchor, all count as anchored.
fn search(pattern: &str) -> String {
    let bare = [r"\\", r"\^", r"\$", "[^"].iter().fold(pattern.to_owned(), |text, pair| text.replace(pair, "_"));
    let margin = |anchors: [&str; 2]| if anchors.iter().any(|anchor| bare.contains(anchor)) { "" } else { "ANY" };
    let regex = llguidance::regex_to_lark(pattern, "dw");
    format!("{} /(?:{regex})/ {}", margin(["^", r"\A"]), margin(["$", r"\z"]))
}
