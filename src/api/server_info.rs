//! The routes from which trainers and gateways read the server's settings and load, under SGLang's and vLLM's names.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;

use super::Server;
use super::info::VERSION;
use super::route::Route;

pub fn routes() -> impl Iterator<Item = Route> {
    let info = ["/server_info", "/get_server_info"]
        .map(|path| Route::get(path, server_info, "The server's settings and state").with_response::<ServerInfo>());
    let world_size = async || Json(WorldSize { world_size: 1 });
    let load = async |State(server): State<Arc<Server>>| {
        Json(ServerLoad { server_load: server.engine.tracker.open_requests() })
    };
    info.into_iter().chain([
        Route::get("/load", load, "The number of open requests").with_response::<ServerLoad>(),
        Route::get("/v1/loads", loads, "The sequences that are running and waiting").with_response::<Loads>(),
        Route::get("/get_world_size", world_size, "The number of devices").with_response::<WorldSize>(),
    ])
}

#[derive(Serialize, JsonSchema)]
struct ServerInfo {
    version: &'static str,
    system_fingerprint: String,
    model_path: Arc<str>,
    served_model_name: Arc<str>,
    weight_version: Arc<str>,
    is_paused: bool,
    released: Released,
    context_length: usize,
    max_total_num_tokens: usize,
    max_running_requests: usize,
    chunked_prefill_size: usize,
    page_size: usize,
    incremental_streaming_output: bool,
    enable_return_routed_experts: bool,
    enable_memory_saver: bool,
    enable_lora: bool,
    dtype: &'static str,
    // Trainers and gateways read the degrees of tensor, pipeline and data parallelism.
    tp_size: usize,
    pp_size: usize,
    dp_size: usize,
    disaggregation_mode: &'static str,
    vllm_config: VllmConfig,
    /// Every setting in force, under its key in the config file. Keys and tokens are hidden.
    settings: serde_json::Map<String, serde_json::Value>,
}

#[derive(Serialize, JsonSchema)]
struct Released {
    weights: bool,
    kv_cache: bool,
}

async fn server_info(State(server): State<Arc<Server>>) -> Json<ServerInfo> {
    let (status, config) = (server.engine.status(), server.engine.config);
    Json(ServerInfo {
        version: VERSION,
        system_fingerprint: server.fingerprint.clone(),
        model_path: status.model_path,
        served_model_name: Arc::clone(&server.model_names[0]),
        weight_version: status.weight_version,
        is_paused: status.is_paused,
        released: Released { weights: status.released.weights, kv_cache: status.released.cache },
        context_length: config.max_model_len,
        max_total_num_tokens: config.kv_cache_tokens,
        max_running_requests: config.max_num_seqs,
        chunked_prefill_size: config.max_num_batched_tokens,
        page_size: config.cache_granularity,
        incremental_streaming_output: server.incremental_streaming,
        enable_return_routed_experts: server.routes_shape.is_some(),
        enable_memory_saver: server.reports_memory_saver,
        enable_lora: server.adapters.is_some(),
        dtype: server.placement.torch_dtype(),
        tp_size: 1,
        pp_size: 1,
        dp_size: 1,
        disaggregation_mode: match server.block_sender() {
            Some(_) => "prefill",
            None if server.is_decode_server() => "decode",
            None => "null",
        },
        vllm_config: vllm_config(&server),
        settings: server.settings.clone(),
    })
}

#[derive(Serialize, JsonSchema)]
struct VllmConfig {
    model_config: ModelConfig,
    lora_config: Option<LoraConfig>,
    parallel_config: ParallelConfig,
    /// It is always null, since weights are updated only from disk.
    weight_transfer_config: (),
}

#[derive(Serialize, JsonSchema)]
struct ModelConfig {
    dtype: String,
    quantization: Option<String>,
    max_model_len: usize,
    /// What the OpenAI routes return unless a request says otherwise.
    logprobs_mode: String,
    return_sampling_mask: bool,
}

#[derive(Serialize, JsonSchema)]
struct LoraConfig {
    max_lora_rank: usize,
    max_loras: usize,
    max_cpu_loras: usize,
}

#[derive(Serialize, JsonSchema)]
struct ParallelConfig {
    data_parallel_size: usize,
    tensor_parallel_size: usize,
    pipeline_parallel_size: usize,
}

fn vllm_config(server: &Server) -> VllmConfig {
    let (defaults, encodings) = (&server.defaults.with_model.fields, &server.placement.encodings);
    let mode = defaults.get("logprobs_mode").and_then(|mode| mode.as_str()).unwrap_or("raw");
    VllmConfig {
        model_config: ModelConfig {
            dtype: format!("torch.{}", server.placement.torch_dtype()),
            quantization: (!encodings.is_empty()).then(|| encodings.join("+")),
            max_model_len: server.max_model_len(),
            logprobs_mode: format!("{}_logprobs", mode.trim_end_matches("_logprobs")),
            return_sampling_mask: defaults.get("return_sampling_mask").is_some_and(|wanted| *wanted == true),
        },
        lora_config: server.adapters.as_ref().map(|adapters| adapters.limits).map(|limits| LoraConfig {
            max_lora_rank: limits.max_lora_rank,
            max_loras: limits.max_loras,
            max_cpu_loras: limits.max_cpu_loras,
        }),
        parallel_config: ParallelConfig { data_parallel_size: 1, tensor_parallel_size: 1, pipeline_parallel_size: 1 },
        weight_transfer_config: (),
    }
}

#[derive(Serialize, JsonSchema)]
struct Loads {
    /// One entry, for the one engine.
    loads: [Load; 1],
}

#[derive(Serialize, JsonSchema)]
struct Load {
    dp_rank: usize,
    num_reqs: usize,
    num_running_reqs: usize,
    num_waiting_reqs: usize,
    num_used_tokens: usize,
    max_total_num_tokens: usize,
    token_usage: f64,
    max_running_requests: usize,
}

async fn loads(State(server): State<Arc<Server>>) -> Json<Loads> {
    let (tracker, config) = (&server.engine.tracker, server.engine.config);
    let (running, token_usage) = (tracker.metrics.running.get() as usize, tracker.metrics.cache_usage.get());
    // The gauges lack the requests that have arrived during the current step.
    let waiting = (tracker.metrics.waiting.get() as usize).max(tracker.open_requests().saturating_sub(running));
    let load = Load {
        dp_rank: 0,
        num_reqs: running + waiting,
        num_running_reqs: running,
        num_waiting_reqs: waiting,
        num_used_tokens: (token_usage * config.kv_cache_tokens as f64).round() as usize,
        max_total_num_tokens: config.kv_cache_tokens,
        token_usage,
        max_running_requests: config.max_num_seqs,
    };
    Json(Loads { loads: [load] })
}

#[derive(Serialize, JsonSchema)]
struct WorldSize {
    world_size: usize,
}

#[derive(Serialize, JsonSchema)]
struct ServerLoad {
    server_load: usize,
}
