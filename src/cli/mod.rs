//! The commands, their flags and the config file.

mod bench;
mod check;
mod launch;
mod options;
pub mod oracle;
mod serve;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use options::LogFormat;
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(name = "sconce", version, about)]
enum Command {
    /// Serve a model over OpenAI's API
    Serve(Box<options::ServeOptions>),
    /// Compare a model's logprobs on the tuned path, the portable path and candle-transformers
    Check(check::CheckOptions),
    /// Time the streams of one or more OpenAI-compatible servers
    Bench(bench::BenchOptions),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
}

/// Runs the `sconce` command with the process's arguments.
pub fn main() -> ExitCode {
    let mut format = LogFormat::Text;
    let outcome = match Command::parse() {
        Command::Serve(flags) => flags.with_config_file().and_then(|options| {
            format = options.log_format.unwrap_or_default();
            start_log(format);
            serve::run(options)
        }),
        Command::Check(options) => {
            start_log(format);
            check::run(options)
        }
        Command::Bench(options) => {
            start_log(format);
            bench::run(options)
        }
        Command::Completions { shell } => print_completions(shell),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // candle appends a backtrace to its messages when `RUST_BACKTRACE` is set.
    let causes = error.chain().map(|cause| cause.to_string().lines().next().unwrap_or_default().to_owned());
    let message = causes.collect::<Vec<_>>().join(": ");
    match format {
        LogFormat::Text => eprintln!("error: {message}"),
        LogFormat::Json => tracing::error!("{message}"),
    }
    ExitCode::FAILURE
}

fn start_log(format: LogFormat) {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "sconce=info".into()))
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Through a buffer, because the generator panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "sconce", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
