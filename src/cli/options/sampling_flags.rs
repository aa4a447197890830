//! A flag for each sampling default. The flags are made from the request's fields, so each is declared only there.

use std::sync::LazyLock;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde_json::Value;

use super::help::{SAMPLING, as_switch};
use super::values::{number_or_text, parse_object};
use crate::api::SamplingDefaults;
use crate::fields::{Fields, Limits, parse_json};

#[derive(Default)]
pub struct SamplingFlags(pub Fields);

/// What a field's schema says that its value is.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Switch,
    Number,
    Object,
    /// The flag may be repeated, and takes one item or a JSON list of them.
    List {
        has_strings: bool,
    },
}

impl Kind {
    fn of(schema: &Value) -> Self {
        let is = |kind: &str| schema["type"] == kind || schema["type"][0] == kind;
        match () {
            () if is("boolean") => Self::Switch,
            () if is("number") || is("integer") => Self::Number,
            () if is("object") => Self::Object,
            () => Self::List { has_strings: !is("array") || schema["items"]["type"] == "string" },
        }
    }
}

fn parse_items(text: &str, has_strings: bool) -> Result<Vec<Value>> {
    Ok(match parse_json(text, Limits::default().json_depth) {
        Ok(Value::Array(items)) => items,
        _ if has_strings => vec![text.into()],
        item => vec![item?],
    })
}

/// `logprobs_mode` and `seed` have flags of their own, which mean what vLLM's do.
static FIELDS: LazyLock<Vec<(String, Value)>> = LazyLock::new(|| {
    SamplingDefaults::settable().into_iter().filter(|(name, _)| name != "logprobs_mode" && name != "seed").collect()
});

fn flag((name, schema): &(String, Value)) -> Arg {
    let help = schema["description"].as_str().unwrap_or_default().replace('`', "");
    let flag = Arg::new(name).long(name.replace('_', "-")).help(help).help_heading(SAMPLING);
    match Kind::of(schema) {
        Kind::Switch => as_switch(flag).value_parser(BoolishValueParser::new()),
        Kind::Number => flag
            .value_name("N")
            .allow_negative_numbers(true)
            .value_parser(|text: &str| Some(number_or_text(text)).filter(Value::is_number).ok_or("expected a number")),
        Kind::Object => flag.value_name("JSON").value_parser(|text: &str| parse_object(text).map(Value::Object)),
        Kind::List { has_strings } => (flag.value_name(if has_strings { "TEXT" } else { "JSON" }))
            .action(ArgAction::Append)
            .value_parser(move |text: &str| parse_items(text, has_strings)),
    }
}

impl Args for SamplingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FIELDS.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SamplingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for (name, schema) in &*FIELDS {
            let value = match Kind::of(schema) {
                Kind::Switch => matches.get_one::<bool>(name).map(|&is_on| is_on.into()),
                Kind::Number | Kind::Object => matches.get_one::<Value>(name).cloned(),
                Kind::List { .. } => {
                    matches.get_many::<Vec<Value>>(name).map(|lists| lists.flatten().cloned().collect())
                }
            };
            value.into_iter().for_each(|value| self.0.set(name, value));
        }
        Ok(())
    }
}
