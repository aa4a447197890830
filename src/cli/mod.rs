//! The commands, their flags and the config file.

mod adapters;
mod batch;
mod bench;
mod chat;
mod check;
mod connector;
mod launch;
mod options;
mod parse;
mod peers;
pub mod reference_model;
mod serve;
mod settings_report;
mod sse;
mod startup;
mod stderr;
mod verify;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use options::LogFormat;
use parse::Parsed;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::sampling::grammar;

/// The log filter of `chat` and `batch`.
const WARNINGS_AND_DOWNLOADS: &str = "sconce=warn,sconce::model::hub=info";

#[derive(Parser)]
#[command(name = "sconce", version, about, args_override_self = true)]
enum Command {
    /// Serve a model over OpenAI's API
    Serve(Box<options::ServeFlags>),
    /// Talk with a model in the terminal, or answer the lines of a pipe
    Chat(Box<chat::ChatOptions>),
    /// Answer a file of requests in OpenAI's batch format, with no server
    #[command(visible_alias = "run-batch")]
    Batch(Box<batch::BatchOptions>),
    /// Compare a model's logprobs on the tuned path, the portable path and candle-transformers
    Check(check::CheckOptions),
    /// Check that saved responses are what a model and their seeds produce
    Verify(Box<verify::VerifyOptions>),
    /// Time the streams of one or more OpenAI-compatible servers
    Bench(bench::BenchOptions),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
}

/// Runs the `sconce` command with the process's arguments.
pub fn main() -> ExitCode {
    // A request with a new grammar waits for this child process, so it skips building the flags.
    if std::env::args_os().nth(1).is_some_and(|command| command == grammar::SANDBOX_COMMAND) {
        return grammar::run_sandbox().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let (mut format, mut guard) = (LogFormat::Text, None);
    let result = parse::parse().and_then(|Parsed { command, notes }| {
        let start_log = |filter| {
            init_logging(LogFormat::Text, filter, std::io::stderr);
            notes.iter().for_each(|note| tracing::warn!("{note}"));
        };
        match command {
            Command::Serve(flags) => {
                ignore_sigxfsz()?;
                let options = flags.resolve(true)?;
                (guard, format) = (Some(stderr::start()?), options.log_format);
                init_logging(format, "sconce=info", || stderr::Writer);
                notes.iter().for_each(|note| tracing::info!("{note}"));
                serve::run(options)
            }
            Command::Chat(options) => {
                start_log(WARNINGS_AND_DOWNLOADS);
                chat::run(*options)
            }
            Command::Batch(options) => {
                start_log(WARNINGS_AND_DOWNLOADS);
                ignore_sigxfsz().and_then(|()| batch::run(*options))
            }
            Command::Check(options) => {
                start_log("sconce=info");
                check::run(options)
            }
            Command::Verify(options) => {
                start_log("sconce=warn");
                verify::run(*options)
            }
            Command::Bench(options) => {
                start_log("sconce=info");
                bench::run(options)
            }
            Command::Completions { shell } => print_completions(shell),
        }
    });
    guard.iter().for_each(stderr::FlushGuard::prepare_exit);
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Only the first line of each cause is kept, because candle appends a backtrace when `RUST_BACKTRACE` is set.
    let causes = error.chain().map(|cause| cause.to_string().lines().next().unwrap_or_default().to_owned());
    let message = causes.collect::<Vec<_>>().join(": ");
    match format {
        LogFormat::Text if guard.is_some() => _ = stderr::Writer.write_all(format!("error: {message}\n").as_bytes()),
        LogFormat::Text => eprintln!("error: {message}"),
        LogFormat::Json => tracing::error!("{message}"),
    }
    ExitCode::FAILURE
}

/// Installs a handler for SIGXFSZ, so that a write past `ulimit -f` returns an error instead of killing the process.
/// tokio never removes a handler, so it outlives this temporary runtime.
fn ignore_sigxfsz() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    Ok(runtime.block_on(async { signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop) })?)
}

fn init_logging<W: Write + 'static>(format: LogFormat, default_filter: &str, writer: fn() -> W) {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into()))
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The script goes to a buffer first, because the generator panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut parse::definition::<Command>(), "sconce", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
