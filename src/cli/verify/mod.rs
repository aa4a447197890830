//! `sconce verify`: answers saved requests again, and compares the results with the saved responses.
//!
//! A request goes through the server's own route. The saved tokens are its drafts, so an honest answer is computed
//! like a prompt. They only save time: the verdict comes from comparing the two responses.

mod compare;
mod expected;
mod record;
mod stream;

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use compare::Difference;
use expected::{Expected, Vocabulary};
use futures_util::StreamExt;
use record::Record;
use serde::Serialize;
use serde_json::Value;

use super::options::{ServeFlags, ServeOptions};
use super::startup;
use crate::api::{LocalClient, LocalRequest, LocalResponse};
use crate::backend::device::DeviceChoice;

/// The lines that are checked together, so that short answers fill a step.
const CONCURRENT_LINES: usize = 8;

#[derive(Args)]
#[command(mut_args(|flag| match flag.get_id().as_str() {
    "device" => flag.help("Only the CPU repeats every other CPU's bits [default: cpu]"),
    "max_stall" | "speculative_config" | "cache_dir" | "cache_dir_mib" | "trace_file" | "dump_logits" => flag.hide(true),
    _ => flag,
}))]
pub struct VerifyOptions {
    /// A file of JSON lines like {"request": {...}, "response": {...}}, or - for standard input
    #[arg(value_name = "FILE")]
    answers: PathBuf,
    /// Print each verdict as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServeFlags,
}

#[derive(Serialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
enum Verdict {
    Ok { tokens: usize, is_aborted: bool },
    Differs(Box<Difference>),
    Error { message: String },
}

#[derive(Serialize)]
struct Report {
    line: usize,
    #[serde(flatten)]
    verdict: Verdict,
}

pub fn run(VerifyOptions { answers, json, server }: VerifyOptions) -> Result<()> {
    let input: Box<dyn BufRead> = match answers.to_str() {
        Some("-") => Box::new(std::io::stdin().lock()),
        _ => Box::new(BufReader::new(
            File::open(&answers).with_context(|| format!("cannot read {}", answers.display()))?,
        )),
    };
    let (server, runtime) = startup::start_without_socket(&for_verifying(server)?)?;
    let client = LocalClient::new(server, CONCURRENT_LINES);
    let vocabulary = Arc::new(Vocabulary::new(&client.server.sampling_context));
    let (started, mut counts) = (Instant::now(), [0; 3]);
    runtime.block_on(async {
        let reports = futures_util::stream::iter(input.split(b'\n').zip(1..)).map(async |(bytes, line)| {
            let bytes = bytes.with_context(|| format!("cannot read {}", answers.display()))?;
            let verdict = verify(&client, &vocabulary, line, &bytes).await;
            let verdict = verdict.unwrap_or_else(|error| Some(Verdict::Error { message: format!("{error:#}") }));
            anyhow::Ok(verdict.map(|verdict| Report { line, verdict }))
        });
        let mut reports = reports.buffered(CONCURRENT_LINES);
        while let Some(report) = reports.next().await {
            let Some(report @ Report { line, verdict }) = &report? else { continue };
            let (kind, text) = match verdict {
                Verdict::Ok { tokens, is_aborted: false } => (0, format!("ok, {tokens} tokens")),
                Verdict::Ok { tokens, .. } => (0, format!("ok, {tokens} tokens before an abort")),
                Verdict::Differs(difference) => (1, difference.to_string()),
                Verdict::Error { message } => (2, format!("cannot be checked: {}", message.escape_debug())),
            };
            counts[kind] += 1;
            let text = if json { serde_json::to_string(report)? } else { format!("line {line}: {text}") };
            writeln!(std::io::stdout(), "{text}")?;
        }
        anyhow::Ok(())
    })?;
    let ([honest, different, failed], seconds) = (counts, started.elapsed().as_secs_f64());
    ensure!(counts != [0; 3], "{} has no answers", answers.display());
    let summary = format!("{honest} ok, {different} different and {failed} not checked, in {seconds:.2} s");
    ensure!(different + failed == 0, summary);
    Ok(writeln!(std::io::stderr(), "{summary}")?)
}

/// Leaves out what a server's config file or command line says about speed and recording.
fn for_verifying(flags: ServeFlags) -> Result<ServeOptions> {
    let mut options = flags.resolve(false)?;
    if !options.given.contains(&"device") {
        options.device = DeviceChoice::Cpu;
    }
    options.given.retain(|&name| name != "cache_dir_mib");
    Ok(ServeOptions {
        max_stall: 0,
        speculative_config: None,
        cache_dir: None,
        trace_file: None,
        dump_logits: None,
        ..options
    })
}

/// Returns `None` for a blank line.
async fn verify(
    client: &LocalClient,
    vocabulary: &Arc<Vocabulary>,
    line: usize,
    bytes: &[u8],
) -> Result<Option<Verdict>> {
    let Some(record) = Record::parse(bytes)? else { return Ok(None) };
    let request = record.repeated_request();
    let expected = Arc::new(Expected::new(&record, vocabulary)?);
    let sent = LocalRequest::post(record.route.path(), request.to_string()).with_prediction(expected.clone());
    let LocalResponse { status, body, .. } = client.send(sent).await?;
    let response: Value = serde_json::from_slice(&body.unwrap_or_default())?;
    if !status.is_success() {
        let message = response["error"]["message"].as_str().unwrap_or_default();
        let advice = if status == 404 && request["model"].is_string() {
            "; see --served-model-name and --lora-modules"
        } else {
            ""
        };
        bail!("the request gets {status}: {message}{advice}");
    }
    let (route, choices) = (record.route, record.route.choices(&response));
    let tokens = choices.iter().filter_map(|(_, choice)| route.token_ids(choice)).map(Vec::len).sum();
    let is_aborted = choices.iter().any(|(_, choice)| route.is_aborted(choice));
    let predicted =
        response.pointer("/usage/completion_tokens_details/accepted_prediction_tokens").and_then(Value::as_u64);
    tracing::debug!(line, tokens, predicted, "answered again");
    if let Some(difference) = compare::first_difference(record, response, &vocabulary.tokenizer) {
        return Ok(Some(Verdict::Differs(difference.into())));
    }
    // A forged response could otherwise choose where it is cut, and equal the rest.
    ensure!(!expected.has_cut.load(Ordering::Relaxed), "the response contradicts itself about its tokens");
    Ok(Some(Verdict::Ok { tokens, is_aborted }))
}
