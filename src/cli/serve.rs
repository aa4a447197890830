//! `sconce serve`: loads the model, starts the engine and listens.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::serve::ListenerExt;
use tokio::sync::oneshot;

use super::launch::{Launch, Launched};
use super::options::{DEFAULT_MODEL, GenerationConfig, ServeOptions, count};
use crate::api::{self, Defaults, Server, UnknownFields};
use crate::chat::{Chat, ChatConfig, ReasoningConfig, Reranker};
use crate::engine::Recorder;
use crate::engine::speculation::SpeculativeConfig;
use crate::fields::{Fields, Invalid};
use crate::model::{Checkpoint, Hardware, WeightSource};
use crate::sampling::{AdaptiveConfig, Environment, MaskLimits, grammar};

/// The threads that parse, tokenize and compile. Each can hold many times a body's size.
const BLOCKING_THREADS: usize = 8;
/// How long open requests get to receive their error after the engine has stopped.
const FAREWELL: Duration = Duration::from_secs(1);

pub fn run(options: ServeOptions) -> Result<()> {
    // Before the model loads, so that a taken port is reported at once.
    let (host, port) = (options.host.as_deref().unwrap_or("127.0.0.1"), options.port.unwrap_or(8000));
    let listener = TcpListener::bind((host, port))
        .map_err(|error| anyhow!("cannot listen on {host} port {port}: {error}; choose another --port or --host"))?;
    let (server, stopped) = start(&options, listener.local_addr()?.ip().to_canonical().is_loopback())?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(2)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?
        .block_on(listen(listener, server, stopped))
}

fn blame_config(table: &'static str) -> impl Fn(Invalid) -> anyhow::Error {
    move |error| anyhow!("the config file must be mended: {}", error.within(table))
}

fn start(options: &ServeOptions, is_loopback: bool) -> Result<(Server, oneshot::Receiver<Result<()>>)> {
    let admin = admin_access(options, is_loopback)?;
    let speculation = options.speculative_config.clone().map(|keys| SpeculativeConfig::read(keys.into())).transpose();
    let speculation =
        speculation.map_err(|error| anyhow!("--speculative-config or [speculative] must be mended: {error}"))?;
    let accepts_by_coin = speculation.as_ref().is_some_and(|config| config.synthetic.is_some());
    let hardware = Hardware::open(options.device.unwrap_or_default(), count(options.threads))?
        .with_gpu_memory_utilization(
            options.gpu_memory_utilization.unwrap_or(Hardware::DEFAULT_GPU_MEMORY_UTILIZATION),
        )?;
    let recorder = Arc::new(Recorder::open(options.trace_file.as_deref(), options.dump_logits.clone())?);
    let model_root = options.model.as_deref().unwrap_or(DEFAULT_MODEL);
    let mut checkpoint = Checkpoint::open(model_root)?;
    let chat = open_chat(&mut checkpoint, options)?;
    let (environment, defaults) = open_sampling(&checkpoint, options)?;
    let reranker =
        options.rerank.clone().map(|keys| Reranker::read(keys, &checkpoint.tokenizer, environment.vocabulary));
    let reranker = reranker.transpose().map_err(blame_config("rerank"))?;
    let uses_mtp = speculation.as_ref().is_some_and(SpeculativeConfig::uses_mtp);
    let weight_source =
        options.weights_root.as_deref().map(|root| WeightSource::new(root, &checkpoint.config, uses_mtp));
    let weight_source = weight_source.transpose()?;

    let launch = Launch { options, hardware: &hardware, checkpoint: &checkpoint, model_root };
    let Launched { engine, stopped, capacity, placement } = launch.run(speculation, &recorder)?;
    tracing::info!(
        "sampling defaults: {defaults}{}",
        if environment.force_greedy { ", all forced greedy" } else { "" }
    );
    if let Some(problem) = chat.problem() {
        tracing::warn!("chat needs --chat-template, because {problem}");
    }
    let mut fingerprint = format!("sconce-{}-{}-{placement}", env!("CARGO_PKG_VERSION"), env!("SCONCE_BUILD"));
    if accepts_by_coin {
        tracing::warn!("drafts are accepted by force, so all text is invalid; use this server only for benchmarks");
        fingerprint += "-synthetic-invalid-text";
    }
    let server = Server {
        grammars: grammar::Compiler::new(Arc::clone(&environment)),
        tokenizer_config: checkpoint.tokenizer_config,
        model_name: options.served_model_name.as_deref().unwrap_or(model_root).into(),
        model_root: model_root.into(),
        streams_increments: options.incremental_streaming_output.unwrap_or(false),
        started: api::now(),
        unknown_fields: UnknownFields::default(),
        engine,
        recorder,
        chat,
        environment,
        defaults,
        capacity,
        reranker,
        admin,
        weight_source,
        accepts_by_coin,
        fingerprint,
    };
    Ok((server, stopped))
}

fn admin_access(options: &ServeOptions, is_loopback: bool) -> Result<Option<Option<String>>> {
    ensure!(options.admin_api_key.as_deref() != Some(""), "--admin-api-key must not be empty");
    let admin = options.enable_admin.unwrap_or(false).then(|| options.admin_api_key.clone());
    ensure!(is_loopback || admin != Some(None), "--enable-admin needs --admin-api-key, unless --host is loopback");
    Ok(admin)
}

fn open_sampling(checkpoint: &Checkpoint, options: &ServeOptions) -> Result<(Arc<Environment>, Defaults)> {
    let Checkpoint { tokenizer, config, end_tokens, generation_config, .. } = checkpoint;
    let environment = Arc::new(Environment {
        adaptive: AdaptiveConfig::read(options.adaptive.clone()).map_err(blame_config("adaptive"))?,
        force_greedy: options.force_greedy.unwrap_or(false),
        mask_limits: MaskLimits::new(count(options.max_mask_ids), count(options.max_total_mask_ids)),
        ..Environment::new(Arc::clone(tokenizer), config.vocabulary, end_tokens.clone())
    });
    let model_defaults = match options.generation_config.unwrap_or_default() {
        GenerationConfig::Auto => generation_config.clone(),
        GenerationConfig::None => Fields::default(),
    };
    let defaults = Defaults::new(options.sampling.clone(), model_defaults, &environment)?;
    Ok((environment, defaults))
}

fn open_chat(checkpoint: &mut Checkpoint, options: &ServeOptions) -> Result<Chat> {
    let config = ChatConfig {
        default_kwargs: options.default_chat_template_kwargs.clone().unwrap_or_default(),
        trust_message_tokens: options.trust_message_tokens.unwrap_or(false),
        reasoning: ReasoningConfig::read(options.reasoning.clone()).map_err(blame_config("reasoning"))?,
    };
    let template_file = options.chat_template.as_deref();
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
