//! The commands, their flags and the config file.

mod adapters;
mod bench;
mod check;
mod connector;
mod launch;
mod options;
pub mod reference_model;
mod serve;
mod stderr;
mod verify;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use options::LogFormat;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::sampling::grammar;

/// The number of the signal "file size limit exceeded", which is the same on Linux and macOS.
const SIGXFSZ: i32 = 25;

#[derive(Parser)]
#[command(name = "sconce", version, about)]
enum Command {
    /// Serve a model over OpenAI's API
    Serve(Box<options::ServeOptions>),
    /// Compare a model's logprobs on the tuned path, the portable path and candle-transformers
    Check(check::CheckOptions),
    /// Check that saved responses are what a model and their seeds produce
    Verify(Box<verify::VerifyOptions>),
    /// Time the streams of one or more OpenAI-compatible servers
    Bench(bench::BenchOptions),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
    /// The server runs this to find out what compiling a grammar takes
    #[command(name = grammar::SANDBOX_COMMAND, hide = true)]
    TryGrammar,
}

/// Runs the `sconce` command with the process's arguments.
pub fn main() -> ExitCode {
    let (mut format, mut guard) = (LogFormat::Text, None);
    let result = match Command::parse() {
        Command::Serve(flags) => ignore_sigxfsz().and_then(|()| flags.with_config_file()).and_then(|options| {
            guard = Some(stderr::start()?);
            format = options.log_format.unwrap_or_default();
            init_logging(format, "sconce=info", || stderr::Writer);
            serve::run(options)
        }),
        Command::Check(options) => {
            init_logging(format, "sconce=info", std::io::stderr);
            check::run(options)
        }
        Command::Verify(options) => {
            init_logging(format, "sconce=warn", std::io::stderr);
            verify::run(*options)
        }
        Command::Bench(options) => {
            init_logging(format, "sconce=info", std::io::stderr);
            bench::run(options)
        }
        Command::Completions { shell } => print_completions(shell),
        Command::TryGrammar => grammar::run_sandbox(),
    };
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
    Ok(runtime.block_on(async { signal(SignalKind::from_raw(SIGXFSZ)).map(drop) })?)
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
    clap_complete::generate(shell, &mut Command::command(), "sconce", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
