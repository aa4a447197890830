//! `sconce serve`: loads the model, starts the engine and listens.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::serve::ListenerExt;
use tokio::sync::oneshot;

use super::options::{DEFAULT_MODEL, GenerationConfig, ServeOptions, count};
use crate::api::{self, Defaults, Server, UnknownFields};
use crate::backend::PAGE_TOKENS;
use crate::chat::{Chat, ChatConfig, ReasoningConfig};
use crate::engine::{Engine, Recorder, Stepper, Wishes};
use crate::fields::{Fields, Invalid};
use crate::model::{Checkpoint, Hardware};
use crate::sampling::{AdaptiveConfig, Environment, grammar};

/// The threads that parse, tokenize and compile. Each can hold many times a body's size.
const BLOCKING_THREADS: usize = 8;
/// How long open requests get to receive their error after the engine has stopped.
const FAREWELL: Duration = Duration::from_secs(1);

pub fn run(options: ServeOptions) -> Result<()> {
    // Before the model loads, so that a taken port is reported at once.
    let (host, port) = (options.host.as_deref().unwrap_or("127.0.0.1"), options.port.unwrap_or(8000));
    let listener = TcpListener::bind((host, port))
        .map_err(|error| anyhow!("cannot listen on {host} port {port}: {error}; choose another --port or --host"))?;
    let (server, stopped) = start(options)?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(2)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?
        .block_on(listen(listener, server, stopped))
}

fn start(options: ServeOptions) -> Result<(Server, oneshot::Receiver<Result<()>>)> {
    let blame_config = |table| move |error: Invalid| anyhow!("the config file must be mended: {}", error.within(table));
    let adaptive = AdaptiveConfig::read(options.adaptive).map_err(blame_config("adaptive"))?;
    let chat_config = ChatConfig {
        default_kwargs: options.default_chat_template_kwargs.unwrap_or_default(),
        trust_message_tokens: options.trust_message_tokens.unwrap_or(false),
        reasoning: ReasoningConfig::read(options.reasoning).map_err(blame_config("reasoning"))?,
    };
    let hardware = Hardware::open(options.device.unwrap_or_default(), count(options.threads))?
        .with_gpu_memory_utilization(
            options.gpu_memory_utilization.unwrap_or(Hardware::DEFAULT_GPU_MEMORY_UTILIZATION),
        )?;
    let recorder = Arc::new(Recorder::open(options.trace_file.as_deref(), options.dump_logits)?);
    let model_root = options.model.unwrap_or_else(|| DEFAULT_MODEL.into());
    let mut checkpoint = Checkpoint::open(&model_root)?;
    let chat = open_chat(&mut checkpoint, options.chat_template.as_deref(), chat_config)?;
    let environment = Arc::new(Environment {
        adaptive,
        force_greedy: options.force_greedy.unwrap_or(false),
        ..Environment::new(
            Arc::clone(&checkpoint.tokenizer),
            checkpoint.config.vocabulary,
            checkpoint.end_tokens.clone(),
        )
    });
    let model_defaults = match options.generation_config.unwrap_or_default() {
        GenerationConfig::Auto => checkpoint.generation_config.clone(),
        GenerationConfig::None => Fields::default(),
    };
    let defaults = Defaults::new(options.sampling, model_defaults, &environment)?;

    let (model, placement) =
        hardware.load(&checkpoint, options.backend.unwrap_or_default(), options.dtype.unwrap_or_default())?;
    let wishes = Wishes {
        max_model_len: count(options.max_model_len),
        max_num_seqs: count(options.max_num_seqs),
        max_num_batched_tokens: count(options.max_num_batched_tokens),
        kv_cache_tokens: count(options.kv_cache_tokens),
    };
    let limits =
        wishes.fit(model.as_ref(), checkpoint.config.longest_context, hardware.memory.left()?, hardware.is_cpu())?;
    let max_model_len = limits.context;
    let cache_mebibytes = (limits.pages * model.page_bytes()) >> 20;
    let (engine, stopped) =
        Engine::start(Stepper::new(model, limits, Arc::clone(&hardware.pool), Arc::clone(&recorder))?)?;

    tracing::info!(
        "model {model_root:?} ({:?}): {placement}, {} threads",
        checkpoint.config.family,
        hardware.pool.threads()
    );
    tracing::info!(
        "cache of {} tokens ({cache_mebibytes} MiB), context of {max_model_len}, steps of up to {} sequences and {} tokens",
        limits.pages * PAGE_TOKENS,
        limits.sequences,
        limits.tokens
    );
    tracing::info!(
        "sampling defaults: {defaults}{}",
        if environment.force_greedy { ", all forced greedy" } else { "" }
    );
    if let Some(problem) = chat.problem() {
        tracing::warn!("chat needs --chat-template, because {problem}");
    }
    let server = Server {
        engine,
        recorder,
        chat,
        grammars: grammar::Compiler::new(Arc::clone(&environment)),
        tokenizer_config: checkpoint.tokenizer_config,
        environment,
        defaults,
        model_name: options.served_model_name.unwrap_or_else(|| model_root.clone()),
        model_root,
        max_model_len,
        fingerprint: format!(
            "sconce-{}-{}-{}",
            env!("CARGO_PKG_VERSION"),
            env!("SCONCE_BUILD"),
            placement.fingerprint()
        ),
        started: api::now(),
        unknown_fields: UnknownFields::default(),
    };
    Ok((server, stopped))
}

fn open_chat(checkpoint: &mut Checkpoint, template_file: Option<&Path>, config: ChatConfig) -> Result<Chat> {
    if let Some(path) = template_file {
        let source = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}; check --chat-template", path.display()))?;
        checkpoint.tokenizer_config.set_chat_template(source);
    }
    let chat = Chat::new(Arc::clone(&checkpoint.tokenizer), &checkpoint.tokenizer_config, config);
    if let (Some(problem), Some(path)) = (chat.problem(), template_file) {
        bail!("{}: {problem}; mend it, or leave out --chat-template", path.display());
    }
    Ok(chat)
}

async fn listen(listener: TcpListener, server: Server, stopped: oneshot::Receiver<Result<()>>) -> Result<()> {
    listener.set_nonblocking(true)?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    // A token is a small write, which Nagle's algorithm would hold back. Without the option it is only late.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| _ = connection.set_nodelay(true));
    tokio::spawn(axum::serve(listener, api::router(server)).into_future());
    let outcome = stopped.await.context("the engine stopped unexpectedly").flatten();
    tokio::time::sleep(FAREWELL).await;
    outcome
}
