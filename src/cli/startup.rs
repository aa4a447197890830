//! Builds the server's state from the settings: opens the model, starts the engine, and prepares chat and sampling.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;
use tokio::runtime::{Builder, Handle, Runtime};

use super::adapters::PendingAdapters;
use super::launch::{Launch, Launched};
use super::options::{GenerationConfig, ServeOptions, count};
use super::settings_report;
use crate::api::{
    self, Access, Loaded, PoolingModel, RoutesShape, SamplingDefaults, Server, StartupStage, UnknownFields,
};
use crate::backend::allocator;
use crate::budget::Budget;
use crate::chat::{Chat, ChatConfig, Infill, ModelTokens, ReasoningConfig, Reranker};
use crate::engine::speculation::SpeculativeConfig;
use crate::engine::{Recorder, RequestTracker};
use crate::fields::{FieldError, Fields, Limits, read_text};
use crate::model::{Checkpoint, Hardware, HubOverrides, WeightSource};
use crate::sampling::{AdaptiveConfig, MaskLimits, SamplingContext, grammar};

/// The threads that parse, tokenize and compile grammars. Large bodies and new grammars can occupy up to 11 of them,
/// and reads from `--cache-dir` 4.
const BLOCKING_THREADS: usize = 24;

pub fn new_runtime() -> std::io::Result<Runtime> {
    allocator::limit_fragmentation();
    Builder::new_multi_thread().worker_threads(2).max_blocking_threads(BLOCKING_THREADS).enable_all().build()
}

/// For the commands that call the routes from within the process.
pub fn start_without_socket(options: &ServeOptions) -> Result<(Server, Runtime)> {
    let runtime = new_runtime()?;
    let (server, _stopped) = start(options, Access::default(), runtime.handle(), &|_| {})?;
    Ok((server, runtime))
}

fn config_error(table: &'static str) -> impl Fn(FieldError) -> anyhow::Error {
    move |error| anyhow!("the config file must be mended: {}", error.within(table))
}

/// Loads the model and starts the engine.
pub fn start(options: &ServeOptions, access: Access, runtime: &Handle, enter: &dyn Fn(StartupStage)) -> Result<Loaded> {
    let (limits, connector) = (options.limits()?, super::connector::open(options)?);
    let speculation = options.speculative_config.clone().map(|keys| SpeculativeConfig::read(keys.into())).transpose();
    let speculation =
        speculation.map_err(|error| anyhow!("--speculative-config or [speculative] must be mended: {error}"))?;
    let synthetic_acceptance = speculation.as_ref().is_some_and(|config| config.synthetic.is_some());
    let hardware = Hardware::open(options.device, count(options.threads))?
        .with_gpu_memory_utilization(options.gpu_memory_utilization)?;
    let recorder = Arc::new(Recorder::open(options.trace_file.as_deref(), options.dump_logits.clone())?);
    let (model_root, hub_token) = (options.model.as_str(), options.hf_token.clone().map(|token| token.0));
    HubOverrides { cache_folder: options.download_dir.clone(), token: hub_token, is_offline: options.offline }
        .install();
    if !Path::new(model_root).exists() && !model_root.starts_with("ollama:") {
        enter(StartupStage::Downloading);
    }
    let mut checkpoint = Checkpoint::open_revision(model_root, options.revision.as_deref())?;
    options.pooling.map_or(Ok(()), |mode| checkpoint.set_pooling(mode))?;
    let adapters = PendingAdapters::open(options, &checkpoint, model_root)?;
    enter(StartupStage::Loading);
    let chat = open_chat(&mut checkpoint, options, limits)?;
    let (sampling_context, defaults) = open_sampling(&checkpoint, &chat, options, limits)?;
    let reranker =
        options.rerank.clone().map(|keys| Reranker::read(keys, &checkpoint.tokenizer, sampling_context.vocab_size));
    let reranker = reranker.transpose().map_err(config_error("rerank"))?;
    let pooling = open_pooling(&checkpoint);
    let uses_mtp = speculation.as_ref().is_some_and(SpeculativeConfig::uses_mtp);
    let weight_source = options.weights_root.as_deref().map(|root| WeightSource::new(root, &checkpoint, uses_mtp));
    let weight_source = weight_source.transpose()?;

    let model_names = options.model_names();
    let tracker = RequestTracker::new(&model_names[0], limits.unsent_tokens)?;
    let Launched { engine, stopped, placement, runtime_adapter_bytes } = hardware.run_or_fall_back(|hardware| {
        let (adapters, connector) = (adapters.as_ref(), connector.as_ref());
        let launch = Launch { options, hardware, checkpoint: &checkpoint, model_root, adapters, connector };
        launch.run(speculation.clone(), &recorder, Arc::clone(&tracker))
    })?;
    let adapters =
        adapters.map(|adapters| adapters.load(&placement, &model_names, runtime_adapter_bytes)).transpose()?;
    if checkpoint.generates() {
        log_generation(&chat, &defaults, sampling_context.force_greedy);
    }
    let mut fingerprint = placement.fingerprint();
    if synthetic_acceptance {
        tracing::warn!("drafts are accepted by force, so all text is invalid; use this server only for benchmarks");
        fingerprint += "-synthetic-invalid-text";
    }
    let experts = checkpoint.config.experts.filter(|_| options.load_options().records_routes);
    let routes_shape = experts.zip(checkpoint.config.routes_shape());
    let mut server = Server {
        settings: Default::default(),
        response_defaults: response_defaults(options),
        generates: checkpoint.generates(),
        pooling,
        infill: Infill::new(&checkpoint.tokenizer, checkpoint.config.vocab_size),
        reports_memory_saver: options.enable_memory_saver,
        routes_shape: routes_shape.map(|(experts, [layers, top_k])| RoutesShape {
            layers,
            top_k,
            num_experts: experts.num_experts,
        }),
        grammars: grammar::Compiler::new(Arc::clone(&sampling_context))?,
        budget: Budget::new(limits.request_memory_mib.max, limits.total_memory_mib.max),
        tokenizer_config: checkpoint.tokenizer_config,
        model_names,
        model_root: model_root.into(),
        incremental_streaming: options.incremental_streaming_output,
        responses: api::ResponseStore::new(limits.stored_responses_mib.max << 20),
        started: api::now(),
        unknown_fields: UnknownFields::default(),
        connector: connector.map(|pending| pending.start(&engine, runtime)).transpose()?,
        engine,
        recorder,
        chat,
        sampling_context,
        defaults,
        placement,
        adapters,
        reranker,
        access,
        is_draining: false.into(),
        weight_source,
        synthetic_acceptance,
        fingerprint,
    };
    server.settings =
        settings_report::settings_in_force(options, &server, speculation.as_ref(), hardware.pool.threads());
    settings_report::log(&server.settings);
    Ok((server, stopped))
}

fn response_defaults(options: &ServeOptions) -> Fields {
    let mut defaults = Fields::default();
    defaults.fill("return_tokens_as_token_ids", options.return_tokens_as_token_ids);
    defaults.fill(
        "stream_options",
        options.enable_force_include_usage.then(|| json!({ "include_usage": true, "continuous_usage_stats": true })),
    );
    defaults
}

fn log_generation(chat: &Chat, defaults: &SamplingDefaults, is_greedy: bool) {
    let defaults = defaults.in_force();
    tracing::info!("sampling defaults: {defaults}{}", if is_greedy { ", all forced greedy" } else { "" });
    if defaults.get("seed").is_some_and(|seed| *seed != -1) {
        tracing::info!("with a default seed, a request without its own gets the same answer each time");
    }
    if let Some(problem) = chat.template_error() {
        tracing::warn!("chat needs --chat-template, because {problem}");
    } else {
        tracing::info!("tool calls: {}", chat.dialect);
    }
}

fn open_pooling(checkpoint: &Checkpoint) -> Result<PoolingModel, String> {
    let config = checkpoint.pooling.as_ref()?;
    let model = PoolingModel::new(config, checkpoint.config.hidden_size, &checkpoint.tokenizer);
    if config.classifier.is_some() {
        tracing::info!("a classifier with {} labels", model.width);
    } else {
        api::prepare_embeddings();
        tracing::info!("embeddings of {} values, with {:?} pooling", model.width, config.modes);
    }
    Ok(model)
}

fn open_sampling(
    checkpoint: &Checkpoint,
    chat: &Chat,
    options: &ServeOptions,
    limits: Limits,
) -> Result<(Arc<SamplingContext>, SamplingDefaults)> {
    let Checkpoint { tokenizer, config, eos_token_ids, sampling_defaults, .. } = checkpoint;
    let sampling_context = Arc::new(SamplingContext {
        adaptive: AdaptiveConfig::read(options.adaptive.clone()).map_err(config_error("adaptive"))?,
        force_greedy: options.force_greedy,
        mask_limits: MaskLimits::new(count(options.max_mask_ids), count(options.max_total_mask_ids)),
        limits,
        format: Arc::clone(&chat.format),
        ..SamplingContext::new(Arc::clone(tokenizer), config.vocab_size, eos_token_ids.clone())
    });
    for name in &options.overruled {
        tracing::warn!(
            "`{name}` is ignored: --samplers turns off the stages that it omits, but can move only the temperature"
        );
    }
    let model_defaults = match options.generation_config {
        GenerationConfig::Auto => sampling_defaults.clone(),
        GenerationConfig::None => Fields::default(),
    };
    let defaults = SamplingDefaults::new(options.sampling.clone(), model_defaults, options.seed, &sampling_context)?;
    Ok((sampling_context, defaults))
}

fn open_chat(checkpoint: &mut Checkpoint, options: &ServeOptions, limits: Limits) -> Result<Chat> {
    let config = ChatConfig {
        limits,
        default_kwargs: options.default_chat_template_kwargs.clone().unwrap_or_default(),
        trust_message_tokens: options.trust_message_tokens,
        tool_dialect: options.tool_call_parser,
        reasoning: ReasoningConfig::read(options.reasoning.clone()).map_err(config_error("reasoning"))?,
    };
    let template_file = options.chat_template.as_deref();
    if let Some(path) = template_file {
        let inline = path.to_str().filter(|text| text.contains("{{") && !path.exists());
        let source = inline.map_or_else(|| read_text(path), |source| Ok(source.into()));
        let source = source.with_context(|| format!("cannot read {}; check --chat-template", path.display()))?;
        checkpoint.tokenizer_config.set_chat_template(source);
    }
    let model = ModelTokens { vocab_size: checkpoint.config.vocab_size, eos_token_ids: &checkpoint.eos_token_ids };
    let chat = Chat::new(Arc::clone(&checkpoint.tokenizer), &checkpoint.tokenizer_config, model, config);
    if let (Some(problem), Some(path)) = (chat.template_error(), template_file) {
        bail!("{}: {problem}; mend it, or leave out --chat-template", path.display());
    }
    Ok(chat)
}
