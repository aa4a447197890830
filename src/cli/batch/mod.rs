//! `sconce batch`: answers a file of requests in OpenAI's batch format, with no server.
//!
//! Each result is appended to the output as soon as it is complete, so the output is also the record of what is done.

mod input;
mod output;
mod progress;
mod result_id;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use input::{Input, Line};
use output::Output;
use progress::Progress;
use result_id::{ResultId, digest};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::options::ServeFlags;
use super::startup;
use crate::api::{LocalClient, LocalResponse};

/// No further line is read while the open requests' lines have this many bytes.
const MAX_OPEN_BYTES: usize = 64 << 20;

#[derive(Args)]
pub struct BatchOptions {
    /// JSON lines like {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}, or - for
    /// standard input
    #[arg(long, short, value_name = "FILE", alias = "input")]
    input_file: PathBuf,
    /// Where the results go, or - for standard output. If the file has results already, the batch goes on from there
    #[arg(long, short, value_name = "FILE", alias = "output")]
    output_file: PathBuf,
    #[command(flatten)]
    flags: ServeFlags,
}

/// What the results take from the command's settings.
#[derive(Clone, Copy)]
struct Settings {
    /// The digest of those that decide answers.
    digest: u64,
    /// It is added to the seed of each request that has none.
    seed: u64,
}

/// A line of the output. Its id comes first, because `output` recognises the file by it.
#[derive(Serialize)]
struct BatchResult {
    id: String,
    custom_id: Value,
    /// It is null if the line was no request.
    response: Option<BatchResponse>,
    error: Option<BatchError>,
}

#[derive(Serialize)]
struct BatchResponse {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

#[derive(Serialize)]
struct BatchError {
    code: String,
    message: String,
}

/// A result, and what the progress report needs to know about it.
struct Answered {
    result: BatchResult,
    line_number: usize,
    line_bytes: usize,
    output_tokens: u64,
}

pub fn run(BatchOptions { input_file, output_file, flags }: BatchOptions) -> Result<()> {
    let mut options = flags.resolve(false)?;
    if !options.given.contains(&"max_stall") {
        // No stream waits for the next token here, so steps need not be short.
        options.max_stall = 0;
    }
    let settings =
        Settings { digest: digest(options.answer_settings().to_string().as_bytes()), seed: options.seed.unwrap_or(0) };
    let input = Input::open(&input_file, options.limits()?.body_bytes)?;
    let mut output = Output::open(&output_file, &input, settings.digest)?;
    let total = output.check_against(&input)?;
    let mut progress = Progress::new(total, output.done.len(), output.earlier_failures);
    if output.done.len() < total {
        let (server, runtime) = startup::start_without_socket(&options)?;
        // With twice the sequences of a step, one is always ready when another ends.
        let max_open = 2 * server.engine.config.max_num_seqs;
        let client = Arc::new(LocalClient::new(server, max_open));
        progress.start();
        runtime.block_on(answer_all(&client, max_open, settings, &input, &mut output, &mut progress))?;
        runtime.block_on(client.server.flush_cache_dir());
    }
    output.finish()?;
    progress.finish();
    Ok(())
}

async fn answer_all(
    client: &Arc<LocalClient>,
    max_open: usize,
    settings: Settings,
    input: &Input,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<()> {
    let (mut lines, mut open, mut open_bytes) = (input.lines()?, JoinSet::new(), 0);
    loop {
        while open.len() < max_open
            && open_bytes < MAX_OPEN_BYTES
            && let Some(line) = lines.next().transpose()?
        {
            if !output.done.contains(line.index) {
                open_bytes += line.bytes();
                open.spawn(answer(Arc::clone(client), line, settings));
            }
        }
        let Some(answered) = open.join_next().await else { return Ok(()) };
        let Answered { result, line_number, line_bytes, output_tokens } = answered??;
        let error = result.error.as_ref().map(|error| &*error.message);
        // The request was not at fault, so it gets no error line.
        ensure!(
            error.is_none() || client.server.engine.is_running(),
            "the engine has stopped: {}; run the command again to go on",
            error.unwrap_or_default()
        );
        output.append(&result)?;
        open_bytes -= line_bytes;
        progress.add(line_number, output_tokens, error);
    }
}

async fn answer(client: Arc<LocalClient>, line: Line, settings: Settings) -> Result<Answered> {
    let id = ResultId { index: line.index, request: line.digest, settings: settings.digest }.to_string();
    let (custom_id, request) = line.parse();
    let invalid = |message| Some(BatchError { code: "invalid_request".into(), message });
    let (mut result, mut output_tokens) = (BatchResult { id, custom_id, response: None, error: None }, 0);
    let response = match request {
        // A seed from the line's text makes the answer the same in every run. Below 2^53, it survives JSON's doubles.
        Ok(request) => {
            client.send(request.with_fallback_seed(line.digest.wrapping_add(settings.seed) % (1 << 53))).await
        }
        Err(error) => Err(error),
    };
    match response {
        Err(error) => result.error = invalid(format!("{error:#}")),
        Ok(LocalResponse { body: None, .. }) => {
            result.error = invalid("a batch cannot stream; leave out `stream`".into())
        }
        Ok(LocalResponse { status, request_id, body: Some(bytes) }) => {
            let as_text = |_| serde_json::value::to_raw_value(&String::from_utf8_lossy(&bytes));
            let body: Box<RawValue> =
                serde_json::from_slice(&bytes).or_else(as_text).context("cannot copy a response")?;
            let Summary { usage, meta_info, tokens_predicted, error } =
                serde_json::from_str(body.get()).unwrap_or_default();
            let counts = [
                &usage["completion_tokens"],
                &usage["output_tokens"],
                &meta_info["completion_tokens"],
                &json!(tokens_predicted),
            ];
            output_tokens = counts.into_iter().find_map(Value::as_u64).unwrap_or(0);
            result.error = (!status.is_success()).then(|| BatchError {
                code: error["code"].as_str().or(error["type"].as_str()).unwrap_or("server_error").into(),
                message: error["message"].as_str().unwrap_or_default().into(),
            });
            result.response = Some(BatchResponse { status_code: status.as_u16(), request_id, body });
        }
    }
    Ok(Answered { result, line_number: line.number, line_bytes: line.bytes(), output_tokens })
}

/// The parts of a response that tell its error or its length, on any route.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Summary {
    usage: Value,
    meta_info: Value,
    tokens_predicted: Option<u64>,
    error: Value,
}
