//! Translates the command lines of vLLM and llama-server (the peers) into ours, before clap reads them. clap cannot read
//! flags like `-ngl`.

mod llama;
mod translation;
mod vllm;

use std::collections::VecDeque;
use std::ffi::OsString;

use anyhow::{Context, Result};
use clap::Command;
use clap::builder::{BoolishValueParser, TypedValueParser};
use translation::{Action, Arity, Translation};

fn find(name: &str) -> Option<Action> {
    let mut flags = vllm::FLAGS.iter().chain(llama::FLAGS);
    flags.find(|(spellings, _)| spellings.split_whitespace().any(|known| known == name)).map(|&(_, action)| action)
}

/// Both peers turn a switch off with `--no-`. Returns the action for such a flag of theirs.
fn find_negated(name: &str) -> Option<Action> {
    let negated = find(&format!("--{}", name.strip_prefix("--no-")?))?;
    match negated {
        Action::Ignore(Arity::NoValue, _) => Some(negated),
        Action::Switch(_) | Action::Refuse(_) => {
            Some(Action::Ignore(Arity::NoValue, "that is what sconce does anyway"))
        }
        _ => None,
    }
}

fn is_value(arg: &OsString) -> bool {
    !arg.as_encoded_bytes().starts_with(b"-")
}

/// Takes the values that follow a flag, and returns the first.
fn take_value(action: Action, args: &mut VecDeque<OsString>) -> Result<String> {
    match action {
        Action::Switch(_) | Action::Refuse(_) | Action::Ignore(Arity::NoValue, _) => {}
        Action::Ignore(Arity::OnOff, _) => {
            _ = args.pop_front_if(|arg| ["on", "off", "auto"].iter().any(|word| arg == word))
        }
        Action::Ignore(Arity::Values, _) => while args.pop_front_if(|arg| is_value(arg)).is_some() {},
        _ => {
            let value =
                args.pop_front_if(|arg| !arg.as_encoded_bytes().starts_with(b"--")).context("it needs a value")?;
            return value.into_string().ok().context("its value is not UTF-8");
        }
    }
    Ok(String::new())
}

/// Returns `args` with only the flags of `command`. A line is added to `notes` for each flag that has no effect.
pub fn translate(args: Vec<OsString>, command: &Command, notes: &mut Vec<String>) -> Result<Vec<OsString>> {
    let starts_with_model = args.first().is_some_and(is_value) && command.get_name() != "verify";
    let mut args = VecDeque::from(vllm::expand_yaml_config(args, starts_with_model)?);
    let names_model = |arg: &OsString| arg == "--model" || arg.as_encoded_bytes().starts_with(b"--model=");
    let has_model = starts_with_model || (command.get_name() != "verify" && args.iter().any(names_model));
    let (mut own, mut translation) = (Vec::new(), Translation::default());
    while let Some(arg) = args.pop_front_if(|arg| arg != "--") {
        let Some(text) = arg.to_str().filter(|text| text.starts_with('-')) else {
            own.push(arg);
            continue;
        };
        let (name, inline) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let (flag, key) = name.split_once('.').map_or((name, None), |(flag, key)| (flag, Some(key)));
        let flag = if flag.starts_with("--") { flag.replace('_', "-") } else { flag.into() };
        if let Some(action) = find(&flag).or_else(|| find_negated(&flag)) {
            let value = inline.map_or_else(|| take_value(action, &mut args), |value| Ok(value.into()));
            value
                .and_then(|value| translation.apply(action, key, &value))
                .with_context(|| format!("cannot honour {flag}"))?;
            notes.extend(translation.reason.take().map(|reason| format!("{flag} has no effect: {reason}")));
        } else if let Some(switch) =
            flag.strip_prefix("--no-").filter(|name| inline.is_none() && is_switch(command, name))
        {
            own.push(format!("--{switch}=false").into());
        } else if inline.is_none()
            && !has_model
            && flag.strip_prefix("--").is_some_and(|name| is_switch(command, name))
            && args.front().is_some_and(|next| BoolishValueParser::new().parse_ref(command, None, next).is_err())
        {
            // clap would take the model for the switch's optional value.
            own.push(format!("{flag}=true").into());
        } else if flag == "--api-key" && inline.is_none() && has_model && args.front().is_some_and(is_value) {
            // vLLM takes several keys after one flag. That is safe only if none of them can be the model.
            while let Some(key) = args.pop_front_if(|arg| is_value(arg)) {
                own.extend([flag.as_str().into(), key]);
            }
        } else {
            own.push(format!("{flag}{}", &text[flag.len()..]).into());
        }
    }
    notes.extend(llama::unread_variables());
    Ok(own.into_iter().chain(translation.finish()?).chain(args).collect())
}

fn is_switch(command: &Command, long: &str) -> bool {
    let mut flags = command.get_arguments();
    flags.any(|flag| flag.get_long() == Some(long) && flag.get_num_args().is_some_and(|count| count.min_values() == 0))
}

/// The keys in the peers' variables, each with its variable's name.
pub fn api_keys() -> Vec<(String, &'static str)> {
    let read = |name| {
        std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
    };
    let mut keys = Vec::from_iter(read(vllm::API_KEY).map(|key| (key, vllm::API_KEY)));
    for name in llama::API_KEYS {
        keys.extend(read(name).iter().flat_map(|list| list.split_terminator(',')).map(|key| (key.into(), name)));
    }
    keys
}

/// The file of keys that llama-server's variable names.
pub fn api_key_file() -> Option<OsString> {
    std::env::var_os(llama::API_KEY_FILE).filter(|path| !path.is_empty())
}
