//! The commands, their flags and the config file.

mod bench;
mod check;
mod launch;
mod options;
pub mod oracle;
mod serve;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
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
}

/// Runs the `sconce` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "sconce=info".into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let outcome = match command {
        Command::Serve(flags) => flags.with_config_file().and_then(serve::run),
        Command::Check(options) => check::run(options),
        Command::Bench(options) => bench::run(options),
    };
    outcome.map_or_else(
        |error| {
            // candle appends a backtrace to its messages when `RUST_BACKTRACE` is set.
            let causes = error.chain().map(|cause| cause.to_string().lines().next().unwrap_or_default().to_owned());
            eprintln!("error: {}", causes.collect::<Vec<_>>().join(": "));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
