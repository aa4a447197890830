//! `sconce chat`: a conversation with a model, in the terminal or in a pipe.

mod printer;

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::pin::pin;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures_util::StreamExt;
use printer::Printer;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::options::ServeFlags;
use super::sse::ChunkReader;
use super::startup;
use crate::api::{LocalClient, LocalRequest};

const HELP: &str = "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. \
                    End a line with \\ to go on in the next.";

#[derive(Args)]
pub struct ChatOptions {
    /// The conversation's system message
    #[arg(long, value_name = "TEXT", visible_alias = "system")]
    system_prompt: Option<String>,
    /// Answer this one message and exit. Text that is piped in is added to it
    #[arg(long, short, value_name = "TEXT", alias = "quick")]
    prompt: Option<String>,
    #[command(flatten)]
    flags: ServeFlags,
}

struct Conversation {
    client: LocalClient,
    runtime: Runtime,
    messages: Vec<Value>,
}

pub fn run(ChatOptions { system_prompt, prompt, flags }: ChatOptions) -> Result<()> {
    let options = flags.resolve(false)?;
    if io::stderr().is_terminal() {
        printer::note(&format!("Loading {}", options.model));
    }
    let (server, runtime) = startup::start_without_socket(&options)?;
    if let Some(problem) = server.chat.template_error() {
        bail!("chat needs --chat-template, because {problem}");
    }
    let messages = Vec::from_iter(system_prompt.map(|text| json!({ "role": "system", "content": text })));
    let mut conversation = Conversation { client: LocalClient::new(server, 1), runtime, messages };
    let piped =
        || BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(io::stdin()));
    let outcome = match (prompt, io::stdin().is_terminal()) {
        (None, true) => conversation.run_in_terminal(),
        (None, false) => conversation.run_on_lines(piped()),
        (Some(prompt), true) => conversation.ask(&prompt, false),
        (Some(prompt), false) => {
            let mut text = String::new();
            let limit = conversation.client.server.sampling_context.limits.body_bytes.max as u64;
            piped().take(limit).read_to_string(&mut text).context("cannot read standard input")?;
            conversation.ask(format!("{prompt}\n\n{}", text.replace("\r\n", "\n")).trim_end(), false)
        }
    };
    // A reader such as `head` has seen enough.
    outcome.or_else(|error| if is_broken_pipe(&error) { Ok(()) } else { Err(error) })
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

impl Conversation {
    /// Each line that is not blank is a message.
    fn run_on_lines(&mut self, input: impl BufRead) -> Result<()> {
        for line in input.lines() {
            let line = line.context("cannot read standard input")?;
            if !line.trim().is_empty() {
                self.ask(&line, false)?;
            }
        }
        Ok(())
    }

    fn run_in_terminal(&mut self) -> Result<()> {
        let config = rustyline::Config::builder().auto_add_history(true).behavior(rustyline::Behavior::PreferTerm);
        let (mut editor, opening) = (DefaultEditor::with_config(config.build())?, self.messages.len());
        printer::note(HELP);
        let mut message = String::new();
        loop {
            match editor.readline(if message.is_empty() { "> " } else { ". " }) {
                Ok(line) if line.ends_with('\\') => message = format!("{message}{}\n", &line[..line.len() - 1]),
                Ok(line) => match (std::mem::take(&mut message) + &line).trim_end() {
                    "" => {}
                    "/exit" | "/quit" | "/bye" => return Ok(()),
                    "/help" | "/?" => printer::note(HELP),
                    "/clear" => {
                        self.messages.truncate(opening);
                        printer::note("The conversation is forgotten.");
                    }
                    text => match self.ask(text, true) {
                        Err(error) if self.client.server.engine.is_running() && !is_broken_pipe(&error) => {
                            printer::note(&format!("error: {error:#}"));
                        }
                        outcome => outcome?,
                    },
                },
                Err(ReadlineError::Interrupted) => message.clear(),
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Prints the answer as it comes. If there is none, the conversation stays as it was. With `is_stoppable`, Ctrl-C
    /// ends the answer and not the process.
    fn ask(&mut self, text: &str, is_stoppable: bool) -> Result<()> {
        let question = json!({ "role": "user", "content": text });
        let messages = Vec::from_iter(self.messages.iter().chain([&question]));
        let body = json!({ "messages": messages, "stream": true });
        let mut printer = Printer::default();
        let outcome = self.runtime.block_on(async {
            let mut interrupt = is_stoppable.then(|| signal(SignalKind::interrupt())).transpose()?;
            let interrupted = futures_util::future::OptionFuture::from(interrupt.as_mut().map(|signal| signal.recv()));
            tokio::select! {
                outcome = stream(&self.client, &body, &mut printer) => outcome,
                Some(_) = interrupted => Ok("stopped".into()),
            }
        });
        let (content, reasoning) = printer.finish()?;
        printer::note(&outcome?);
        if !content.is_empty() {
            self.messages
                .extend([question, json!({ "role": "assistant", "content": content, "reasoning": reasoning })]);
        }
        Ok(())
    }
}

/// Returns the line about the answer's speed.
async fn stream(client: &LocalClient, body: &Value, printer: &mut Printer) -> Result<String> {
    let pieces = client.stream(LocalRequest::post("/v1/chat/completions", body.to_string())).await?;
    let (mut pieces, mut reader) = (pin!(pieces.map_err(|body| explain(&body["error"]))?), ChunkReader::default());
    let (mut seed, mut timings, mut is_cut_off) = (Value::Null, Value::Null, false);
    while let Some(piece) = pieces.next().await {
        for mut chunk in reader.push(&piece?)? {
            if chunk["error"].is_object() {
                return Err(explain(&chunk["error"]));
            }
            let text = |name: &str| chunk["choices"][0]["delta"][name].as_str().unwrap_or_default();
            printer.print(text("reasoning"), text("content"))?;
            if seed.is_null() {
                seed = chunk["seed"].take();
            }
            timings = chunk["timings"].take();
            is_cut_off |= chunk["choices"][0]["finish_reason"] == "length";
        }
    }
    let number = |name: &str| timings[name].as_f64().unwrap_or_default();
    Ok(format!(
        "{} tokens at {:.1} tokens/s{}; prompt of {} tokens in {:.2} s; seed {seed}",
        number("predicted_n"),
        number("predicted_per_second"),
        if is_cut_off { ", cut off at the limit" } else { "" },
        number("prompt_n") + number("cache_n"),
        number("prompt_ms") / 1e3,
    ))
}

fn explain(error: &Value) -> anyhow::Error {
    let advice = if error["code"] == "context_length_exceeded" { "; start again, or shorten the message" } else { "" };
    anyhow!("{}{advice}", error["message"].as_str().unwrap_or_default())
}
