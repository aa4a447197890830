//! The flags of `vllm serve` that we lack, or whose values differ from ours.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::translation::Action::{Convert, Ignore, Merge, Only, Refuse, Rename};
use super::translation::Arity::{NoValue, OneValue, Values};
use super::translation::{
    AUTOMATIC, CACHE_TYPE, DRAFT_LENGTH, EDIT_CONFIG, LOG, NO_OFFLOAD, NO_TLS, ONE_DEVICE, OVERRIDES, PREFIX_CACHE,
    ROUTES_BY_MODEL, SPECULATION, TEMPLATE_VARIABLES, TEXT_ONLY, Table, Translation,
};
use crate::cli::options::{JsonObject, number_or_text, parse_number, parse_size};
use crate::fields::{MAX_LOGPROBS, in_plain_words, read_text};

pub const API_KEY: &str = "VLLM_API_KEY";

/// The methods that only say how a checkpoint is stored. With others, vLLM may quantise as it loads.
#[rustfmt::skip]
const STORED_QUANTIZATIONS: &[&str] = &[
    "none", "awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "gguf",
];

#[rustfmt::skip]
pub const FLAGS: Table = &[
    ("--max-model-len", Convert(max_model_len)),
    ("--allowed-origins", Convert(allowed_origins)),
    ("--speculative-config -sc", Merge(SPECULATION)),
    ("--default-chat-template-kwargs", Merge(TEMPLATE_VARIABLES)),
    ("--override-generation-config", Merge(OVERRIDES)),
    ("--spec-method", Convert(|to, method| to.set_key(SPECULATION, "method", method))),
    ("--spec-model --speculative-model", Convert(|to, model| to.set_key(SPECULATION, "model", model))),
    ("--spec-tokens --num-speculative-tokens", Convert(|to, count| to.set_key(SPECULATION, DRAFT_LENGTH, number_or_text(count)))),
    ("--max-logprobs", Convert(max_logprobs)),
    ("--kv-cache-memory-bytes --kv-cache-memory", Convert(kv_cache_bytes)),
    ("--max-num-queued-reqs", Convert(|to, count| to.set("limit", &format!("queue_length={count}")))),
    ("--shutdown-timeout", Rename("drain-seconds")),
    ("--device-memory-utilization", Rename("gpu-memory-utilization")),

    ("--trust-remote-code", Ignore(NoValue, "sconce never runs a model's code")),
    ("--enable-prefix-caching", Ignore(NoValue, PREFIX_CACHE)),
    ("--prefix-caching-hash-algo", Ignore(OneValue, PREFIX_CACHE)),
    ("--enable-auto-tool-choice", Ignore(NoValue, "tool calls are always on")),
    ("--enable-reasoning", Ignore(NoValue, "thinking is always returned apart from the answer")),
    ("--reasoning-parser", Ignore(OneValue, "thinking is always returned apart from the answer")),
    ("--enable-chunked-prefill", Ignore(NoValue, "prefill is always chunked; see --max-num-batched-tokens")),
    ("--scheduling-policy", Ignore(OneValue, "a request's `priority` always counts")),
    ("--guided-decoding-backend --structured-outputs-config", Ignore(OneValue, "llguidance enforces every grammar")),
    ("--chat-template-content-format", Ignore(OneValue, "templates get a message's content as one string")),
    ("--task --runner --convert", Ignore(OneValue, ROUTES_BY_MODEL)),
    ("--enable-prompt-tokens-details --enable-request-id-headers --enable-tokenizer-info-endpoint \
      --enable-server-load-tracking", Ignore(NoValue, "that is always on")),
    ("--enable-per-request-metrics", Ignore(NoValue, "every answer has its speed in `timings`")),
    ("--enable-scale-out", Ignore(NoValue, "/generate and /tokenize are always served")),
    ("--trust-request-chat-template", Ignore(NoValue, "a request with a template of its own is always refused")),
    ("--enable-sleep-mode", Ignore(NoValue, "releasing memory is one of the control routes")),
    ("--enforce-eager --async-scheduling --disable-custom-all-reduce --disable-frontend-multiprocessing \
      --disable-cascade-attn --disable-hybrid-kv-cache-manager --enable-expert-parallel -ep --fully-sharded-loras \
      --use-tqdm-on-load --use-v2-block-manager -O0 -O1 -O2 -O3", Ignore(NoValue, AUTOMATIC)),
    ("--block-size --swap-space --compilation-config -cc --optimization-level -O --performance-mode --attention-backend \
      --attention-config -ac --kernel-config --max-seq-len-to-capture --max-cudagraph-capture-size --num-scheduler-steps \
      --long-prefill-token-threshold --max-num-partial-prefills --distributed-executor-backend --api-server-count -asc \
      --max-parallel-loading-workers --safetensors-load-strategy --stream-interval --sse-keep-alive-interval \
      --max-inflight --output-tmp-dir", Ignore(OneValue, AUTOMATIC)),
    ("--cudagraph-capture-sizes --cuda-graph-sizes --ignore-patterns", Ignore(Values, AUTOMATIC)),
    ("--disable-log-requests --enable-log-requests --disable-log-stats --disable-uvicorn-access-log --enable-log-outputs \
      --enable-log-deltas --log-error-stack", Ignore(NoValue, LOG)),
    ("--uvicorn-log-level --log-level --max-log-len --show-hidden-metrics-for-version --disable-access-log-for-endpoints", Ignore(OneValue, LOG)),
    ("--disable-fastapi-docs --enable-offline-docs", Ignore(NoValue, "/openapi.json describes the routes")),
    ("--allow-credentials", Ignore(NoValue, "sconce uses no cookies")),
    ("--allowed-methods --allowed-headers", Ignore(OneValue, "a site that may call the server may use every route")),
    ("--language-model-only --skip-mm-profiling", Ignore(NoValue, TEXT_ONLY)),
    ("--limit-mm-per-prompt --mm-processor-kwargs --mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-tp-mode \
      --allowed-local-media-path --media-io-kwargs", Ignore(OneValue, TEXT_ONLY)),
    ("--code-revision", Ignore(OneValue, "sconce never runs a model's code")),

    ("--tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp --nnodes \
      --decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp", Only(&["1"], ONE_DEVICE)),
    ("--quantization -q", Only(STORED_QUANTIZATIONS, "a quantised checkpoint needs no flag, and --quantize q8_0 quantises one of floats")),
    ("--kv-cache-dtype", Only(&["auto", "bfloat16", "float16"], CACHE_TYPE)),
    ("--cpu-offload-gb", Only(&["0", "0.0"], NO_OFFLOAD)),
    ("--load-format", Only(&["auto", "safetensors", "gguf", "hf"], "sconce reads safetensors and GGUF files; leave it out")),
    ("--tokenizer-mode --config-format", Only(&["auto", "hf", "slow"], "sconce reads Hugging Face's files; leave it out")),
    ("--model-impl", Only(&["auto", "vllm"], "sconce has one implementation of each model; leave it out")),
    ("--lora-dtype", Only(&["auto"], "adapters have the type that the back end needs; leave it out")),
    ("--response-role", Only(&["assistant"], "answers always have the role assistant; leave it out")),
    ("--hf-overrides", Only(&["{}"], EDIT_CONFIG)),
    ("--rope-scaling --rope-theta --hf-config-path --disable-sliding-window", Refuse(EDIT_CONFIG)),
    ("--tokenizer --tokenizer-revision --skip-tokenizer-init", Refuse("the tokenizer always comes from the model's own files; leave it out")),
    ("--pooler-config --override-pooler-config", Refuse("use --pooling, or sentence-transformers' files beside the model")),
    ("--num-gpu-blocks-override", Refuse("use --kv-cache-tokens")),
    ("--kv-transfer-config", Refuse("use --disaggregation-mode or --cache-dir")),
    ("--device-ids", Refuse("use --device cuda:N")),
    ("--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers --enable-ssl-refresh", Refuse(NO_TLS)),
    ("--max-tokenize-tokens", Refuse("use --limit body_bytes=N")),
    ("--middleware --tool-parser-plugin --reasoning-parser-plugin --logits-processors --io-processor-plugin \
      --worker-cls --worker-extension-cls --scheduler-cls --tool-server", Refuse("sconce runs no Python; leave it out")),
    ("--enable-prompt-embeds --enable-mm-embeds", Refuse("a prompt is text or token ids; leave it out")),
    ("--enable-prompt-token-ids", Refuse("send token ids to /v1/completions")),
    ("--reasoning-config --reasoning-effort-map", Refuse("use the config file's table [reasoning]")),
    ("--exclude-tools-when-tool-choice-none", Refuse("let the client leave out `tools`")),
    ("--otlp-traces-endpoint --collect-detailed-traces --enable-metrics", Refuse("a server has /metrics and its log; leave it out")),
];

fn max_model_len(to: &mut Translation, length: &str) -> Result<()> {
    match length == "-1" || length.eq_ignore_ascii_case("auto") {
        true => to.ignore("by default, the context is the longest that fits"),
        false => to.set("max-model-len", length),
    }
}

/// vLLM can list the whole vocabulary. A request for more than our most gets an error that names that limit.
fn max_logprobs(to: &mut Translation, count: &str) -> Result<()> {
    let count = if count == "-1" { MAX_LOGPROBS } else { parse_number::<usize>(count)?.clamp(1, MAX_LOGPROBS) };
    to.set("limit", &format!("logprobs={count}"))
}

fn kv_cache_bytes(to: &mut Translation, size: &str) -> Result<()> {
    let bytes = parse_size(size).context("it takes a number of bytes, like 4G")?;
    to.set("kv-cache-mib", &(bytes >> 20).to_string())
}

/// vLLM takes a JSON list, and we take commas.
fn allowed_origins(to: &mut Translation, origins: &str) -> Result<()> {
    let origins: Vec<String> = serde_json::from_str(origins).unwrap_or_else(|_| vec![origins.into()]);
    origins.iter().try_for_each(|origin| to.set("allowed-origins", origin))
}

/// Replaces `--config FILE.yaml` with the flags that are its keys. They go first, so that the command line wins.
pub fn expand_yaml_config(mut args: Vec<OsString>, starts_with_model: bool) -> Result<Vec<OsString>> {
    let is_yaml = |path: &str| [".yaml", ".yml"].iter().any(|suffix| path.to_lowercase().ends_with(suffix));
    let found = (0..args.len()).find_map(|at| match args[at].to_str()?.strip_prefix("--config")? {
        "" => Some((at..at + 2, args.get(at + 1)?.to_str().filter(|path| is_yaml(path))?.to_owned())),
        rest => Some((at..at + 1, rest.strip_prefix('=').filter(|path| is_yaml(path))?.to_owned())),
    });
    let Some((range, path)) = found else { return Ok(args) };
    let text = read_text(Path::new(&path)).with_context(|| format!("cannot read {path}; check --config"))?;
    let keys: Option<JsonObject> = serde_norway::from_str(&text)
        .map_err(|error| anyhow::anyhow!("{path} must be mended: {}", in_plain_words(error)))?;
    let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut flags = Vec::new();
    for (key, value) in keys.unwrap_or_default() {
        match value {
            _ if key == "model" && starts_with_model => {}
            Value::Null => {}
            Value::Bool(is_on) => flags.push(format!("--{}{key}", if is_on { "" } else { "no-" })),
            Value::Array(items) => flags.extend(items.iter().map(|item| format!("--{key}={}", as_text(item)))),
            other => flags.push(format!("--{key}={}", as_text(&other))),
        }
    }
    args.drain(range);
    let start = usize::from(starts_with_model);
    args.splice(start..start, flags.into_iter().map(OsString::from));
    Ok(args)
}
