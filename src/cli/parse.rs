//! Parses the command line: other servers' flags, the `SCONCE_` variables, and the model as a positional argument.

use std::env;
use std::ffi::OsString;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};

use super::options::help::{ACCESS, CONTROL, RECORDING};
use super::options::{MODEL_HELP, ServeFlags};
use super::peers;

const WITH_SERVE_FLAGS: [&str; 4] = ["serve", "chat", "batch", "verify"];
const WITH_POSITIONAL_MODEL: [&str; 4] = ["serve", "chat", "batch", "check"];
const POSITIONAL_MODEL: &str = "positional_model";
const AFTER_HELP: &str = "Every flag has a variable, such as SCONCE_MAX_MODEL_LEN for --max-model-len. A switch takes \
                          true or false, and has a --no- form.\nThe common flags of vLLM and llama-server work too.";

pub struct Parsed<T> {
    pub command: T,
    /// The lines for the log about flags and variables that have no effect.
    pub notes: Vec<String>,
}

/// The definition of all commands, without their variables.
pub fn definition<T: CommandFactory>() -> Command {
    T::command().mut_subcommands(|mut command| {
        let name = command.get_name().to_owned();
        if WITH_POSITIONAL_MODEL.contains(&&*name) {
            command = command.arg(Arg::new(POSITIONAL_MODEL).value_name("MODEL").help(MODEL_HELP));
        }
        match &*name {
            "serve" => command.after_help(AFTER_HELP),
            name if WITH_SERVE_FLAGS.contains(&name) => ServeFlags::hide_server_flags(command).after_help(AFTER_HELP),
            _ => command,
        }
    })
}

/// Exits the process after `--help`, and after an error of clap's.
pub fn parse<T: CommandFactory + FromArgMatches>() -> Result<Parsed<T>> {
    let (mut args, mut notes, mut definition) = (Vec::from_iter(env::args_os()), Vec::new(), definition::<T>());
    let name =
        args.get(1).and_then(|name| definition.find_subcommand(name)).map(|command| command.get_name().to_owned());
    let Some(name) = name else { return Ok(Parsed { command: read(definition, args), notes }) };
    definition =
        definition.mut_subcommand(&name, |command| command.mut_args(|flag| with_variable(flag, &name, &mut notes)));
    if let Some(command) = definition.find_subcommand(&name).filter(|_| WITH_SERVE_FLAGS.contains(&&*name)) {
        let translated = peers::translate(args.split_off(2), command, &mut notes)?;
        args.extend(translated);
    }
    if WITH_POSITIONAL_MODEL.contains(&&*name) {
        // A second pass gives the positional model to `--model`, where it wins over the variable and the config file.
        let matches = get_matches(definition.clone(), args.clone());
        let matches = matches.subcommand_matches(&name).expect("the command was given");
        if let Some(model) = matches.get_one::<String>(POSITIONAL_MODEL) {
            // The argument is not quoted, because it may be a key that has lost its flag.
            anyhow::ensure!(
                matches.value_source("model") != Some(ValueSource::CommandLine),
                "an argument without a flag names the model, and so does --model; give only one"
            );
            args.insert(2, format!("--model={model}").into());
        }
    }
    Ok(Parsed { command: read(definition, args), notes })
}

fn read<T: FromArgMatches>(definition: Command, args: Vec<OsString>) -> T {
    T::from_arg_matches(&get_matches(definition, args)).unwrap_or_else(|error| error.exit())
}

fn get_matches(mut definition: Command, args: Vec<OsString>) -> ArgMatches {
    definition.try_get_matches_from_mut(args).unwrap_or_else(|mut error| {
        if let Some(ContextValue::String(tip)) = error.get(ContextKind::SuggestedArg)
            && loosens_security(&definition, tip.trim_start_matches('-'))
        {
            error.remove(ContextKind::SuggestedArg);
        }
        if error.kind() == clap::error::ErrorKind::UnknownArgument {
            // The usage would repeat the flag of the tip, and clap's other tip would pass the flag as the model.
            error.remove(ContextKind::Usage);
            error.remove(ContextKind::Suggested);
        }
        error.exit()
    })
}

fn loosens_security(definition: &Command, long: &str) -> bool {
    let mut flags = definition.get_subcommands().flat_map(Command::get_arguments);
    let is_sensitive =
        |flag: &Arg| flag.get_help_heading().is_some_and(|heading| [ACCESS, CONTROL, RECORDING].contains(&heading));
    let is_listed = flags.any(|flag| flag.get_long() == Some(long) && is_sensitive(flag));
    (is_listed && !long.starts_with("api-key")) || long == "trust-message-tokens"
}

/// Lets the flag take its value from its variable, if that has a usable one.
fn with_variable(flag: Arg, command: &str, notes: &mut Vec<String>) -> Arg {
    let Some(long) = flag.get_long().filter(|_| !flag.is_hide_set()) else { return flag };
    // A server's variables do not describe the servers that `bench` calls, except for the key.
    let prefix = if command == "bench" && long != "api-key" { "SCONCE_BENCH_" } else { "SCONCE_" };
    let name = format!("{prefix}{}", long.replace('-', "_").to_uppercase());
    match env::var_os(&name) {
        // Kubernetes sets this variable in every pod, if the namespace has a service named sconce.
        Some(value) if name == "SCONCE_PORT" && value.to_string_lossy().contains("://") => {
            notes.push(format!("{name} has no effect: it is the address of a Kubernetes service"));
            flag
        }
        // An empty key is an error, since it must not leave the server open. Any other empty variable counts as unset.
        Some(value) if value.is_empty() && !long.contains("key") => flag,
        Some(_) if !flag.get_action().takes_values() => {
            flag.value_parser(BoolishValueParser::new()).env(name).hide_env(true)
        }
        Some(_) => flag.env(name).hide_env(true),
        None => flag,
    }
}
