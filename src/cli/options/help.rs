//! How the flags appear in `--help`.

use clap::Arg;
use serde_json::Value;

// The headings of `--help`.
pub const MODEL: &str = "Model";
pub const DOWNLOADS: &str = "Downloads";
pub const NETWORK: &str = "Network";
pub const ACCESS: &str = "Access";
pub const HARDWARE: &str = "Hardware, memory and speed";
pub const CHAT: &str = "Chat";
pub const SAMPLING: &str = "Sampling defaults";
pub const LORA: &str = "LoRA adapters";
pub const RESPONSES: &str = "Responses and their limits";
pub const CONTROL: &str = "Control routes";
pub const DISAGGREGATION: &str = "Separate prefill and decode";
pub const RECORDING: &str = "Recording";

/// A command with no socket accepts the flags under these headings, so that a server's command line and config file can
/// be reused. They have no effect there.
pub const SERVER_HEADINGS: [&str; 4] = [NETWORK, ACCESS, CONTROL, DISAGGREGATION];
/// The settings under these headings decide what a request's answer is.
pub const ANSWER_HEADINGS: [&str; 3] = [MODEL, CHAT, SAMPLING];

/// A switch takes an optional value, so that a flag can turn off what the config file turns on.
pub fn as_switch(flag: Arg) -> Arg {
    flag.value_name("BOOL").num_args(0..=1).default_missing_value("true").hide_possible_values(true)
}

/// Completes a flag from its setting's default.
pub fn with_default(flag: Arg, default: &Value) -> Arg {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    match default {
        Value::Bool(false) => flag,
        Value::String(text) => flag.help(format!("{help} [default: {text}]")),
        other => flag.help(format!("{help} [default: {other}]")),
    }
}
