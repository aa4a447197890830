//! A Jinja chat template, with the settings, filters and functions that transformers provides.

use std::io;

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, escape_formatter};

use super::python_json::tojson;
use super::python_str::string;
use super::special_tokens::is_space;
use crate::budget;
use crate::fields::Limit;

const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
    steps: Limit,
}

impl Template {
    pub fn compile(source: &str, steps: Limit) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(call_method);
        environment.set_formatter(|output, state, value| match value.kind() {
            ValueKind::Seq | ValueKind::Map | ValueKind::Number => {
                escape_formatter(output, state, &string(value).into())
            }
            _ => escape_formatter(output, state, value),
        });
        environment.set_fuel(Some(steps.max as u64));
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", string);
        environment
            .add_filter("trim", |value: &Value, characters: Option<&str>| strip("strip", &string(value), characters));
        // These tests have Python's results. minijinja's own take none for iterable, and only a list for a sequence.
        let is_collection = |value: &Value| {
            use ValueKind::{Iterable, Map, Seq, String, Undefined};
            matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
        };
        environment.add_test("iterable", is_collection);
        environment.add_test("sequence", is_collection);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", strftime_now);
        // Jinja reads every line ending as a line feed.
        let normalized = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, normalized).context("the chat template is not valid")?;
        Ok(Self { environment, steps })
    }

    pub fn render(&self, variables: &serde_json::Map<String, serde_json::Value>) -> Result<String> {
        let mut output = Output(Vec::new());
        self.environment.get_template(NAME)?.render_captured_to(Serde(variables), &mut output).map_err(|error| {
            if error.kind() == ErrorKind::OutOfFuel {
                return anyhow!("rendering went past {}", self.steps);
            }
            let detail = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            anyhow!("the chat template refuses this conversation: {detail}")
        })?;
        Ok(String::from_utf8(output.0)?)
    }
}

/// Collects the rendered text. A write fails once the text exceeds the request's memory budget or the client has
/// disconnected.
struct Output(Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        budget::reserve_ahead(self.0.len() + bytes.len()).map_err(io::Error::other)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces `{% generation %}` blocks with `{% if true %}`. In transformers they only mark the assistant's text for
/// training, and minijinja does not know them.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for (tag, replacement) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {replacement} {close}"));
        }
    }
    source
}

/// Python's `strip`, `lstrip` and `rstrip`, by the name of the `method`.
fn strip(method: &str, text: &str, characters: Option<&str>) -> String {
    let is_stripped = |character| characters.map_or(is_space(character), |characters| characters.contains(character));
    let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
    if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
}

fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method, arguments) {
        (Some(text), "strip" | "lstrip" | "rstrip", []) => Ok(strip(method, text, None).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// Formats the current time, or else the variable `unix_time`, in the server's time zone.
fn strftime_now(state: &mut State, format: &str) -> Result<String, Error> {
    let given = state.lookup("unix_time").filter(|time| !time.is_undefined()).map(i64::try_from).transpose()?;
    let time = given.map_or_else(|| Ok(jiff::Timestamp::now()), jiff::Timestamp::from_second);
    time.and_then(|time| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::new(time, jiff::tz::TimeZone::system()))
    })
    .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
