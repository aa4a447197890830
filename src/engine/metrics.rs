//! The engine's Prometheus metrics. They have vLLM's names, which gateways and dashboards know.

use std::time::Duration;

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

use super::request::Request;
use super::request_stats::RequestStats;

const TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0,
    80.0, 160.0, 640.0,
];
const REQUEST_SECONDS: &[f64] = &[
    0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 60.0, 120.0, 240.0, 480.0,
    960.0, 1920.0, 7680.0,
];
const COUNTS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5];

pub struct Metrics {
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub cache_usage: Gauge,
    pub request_memory: IntGauge,
    pub prompt_tokens: IntCounter,
    pub generation_tokens: IntCounter,
    pub cache_queries: IntCounter,
    pub cache_hits: IntCounter,
    pub preemptions: IntCounter,
    pub blocks_loaded: IntCounterVec,
    pub load_failures: IntCounterVec,
    pub blocks_saved: IntCounter,
    pub disk_bytes: IntGauge,
    pub finished: IntCounterVec,
    pub drafts: IntCounter,
    pub draft_tokens: IntCounter,
    pub accepted_tokens: IntCounter,
    pub accepted_by_position: IntCounterVec,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub e2e_latency: Histogram,
    pub queue_time: Histogram,
    pub prefill_time: Histogram,
    pub decode_time: Histogram,
    pub inference_time: Histogram,
    pub time_per_output_token: Histogram,
    pub request_prompt_tokens: Histogram,
    pub request_generation_tokens: Histogram,
    pub request_n: Histogram,
    pub request_max_tokens: Histogram,
    pub step_tokens: Histogram,
    registry: Registry,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> Result<M> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new(model_name: &str) -> Result<Self> {
        let registry = Registry::new();
        let about =
            |name: &str, help: &str| Opts::new(format!("vllm:{name}"), help).const_label("model_name", model_name);
        let gauge = |name, help| register(&registry, IntGauge::with_opts(about(name, help))?);
        let counter = |name, help| register(&registry, IntCounter::with_opts(about(name, help))?);
        let counters = |name, help, label| register(&registry, IntCounterVec::new(about(name, help), &[label])?);
        let histogram = |name, help, buckets: &[f64]| {
            register(&registry, Histogram::with_opts(HistogramOpts::from(about(name, help)).buckets(buckets.into()))?)
        };
        let usage =
            Gauge::with_opts(about("kv_cache_usage_perc", "The share of pages that sequences hold, from 0 to 1."))?;
        let metrics = Self {
            running: gauge("num_requests_running", "Sequences that hold pages.")?,
            waiting: gauge("num_requests_waiting", "Sequences that hold no pages.")?,
            cache_usage: register(&registry, usage)?,
            request_memory: gauge("request_memory_bytes", "What open requests have reserved of the memory budget.")?,
            prompt_tokens: counter("prompt_tokens_total", "Tokens of the prompts that were started.")?,
            generation_tokens: counter("generation_tokens_total", "Generated tokens.")?,
            cache_queries: counter("prefix_cache_queries_total", "Prompt tokens that were looked for in the cache.")?,
            cache_hits: counter("prefix_cache_hits_total", "Prompt tokens that were found in the cache.")?,
            preemptions: counter("num_preemptions_total", "Times that a sequence lost its pages to another.")?,
            blocks_loaded: counters("kv_blocks_loaded_total", "Pages and states that came from outside.", "source")?,
            load_failures: counters("kv_load_failures_total", "Loads that did not get all their blocks.", "source")?,
            blocks_saved: counter("kv_blocks_saved_total", "Pages and states that were written to the disk.")?,
            disk_bytes: gauge("disk_cache_bytes", "The size of the files in --cache-dir.")?,
            finished: counters("request_success_total", "Choices that ended.", "finished_reason")?,
            drafts: counter("spec_decode_num_drafts_total", "Runs of draft tokens that were verified.")?,
            draft_tokens: counter("spec_decode_num_draft_tokens_total", "Draft tokens that were verified.")?,
            accepted_tokens: counter("spec_decode_num_accepted_tokens_total", "Accepted draft tokens.")?,
            accepted_by_position: counters(
                "spec_decode_num_accepted_tokens_per_pos_total",
                "Accepted draft tokens, by their place in the run.",
                "position",
            )?,
            time_to_first_token: histogram(
                "time_to_first_token_seconds",
                "From queueing to a first token.",
                TOKEN_SECONDS,
            )?,
            inter_token_latency: histogram("inter_token_latency_seconds", "Between a choice's steps.", TOKEN_SECONDS)?,
            e2e_latency: histogram("e2e_request_latency_seconds", "From queueing to a choice's end.", REQUEST_SECONDS)?,
            queue_time: histogram("request_queue_time_seconds", "From queueing to a first step.", REQUEST_SECONDS)?,
            prefill_time: histogram(
                "request_prefill_time_seconds",
                "From a first step to a first token.",
                REQUEST_SECONDS,
            )?,
            decode_time: histogram("request_decode_time_seconds", "From a first token to a last.", REQUEST_SECONDS)?,
            inference_time: histogram(
                "request_inference_time_seconds",
                "From a first step to the end.",
                REQUEST_SECONDS,
            )?,
            time_per_output_token: histogram(
                "request_time_per_output_token_seconds",
                "A request's mean time per output token (TPOT).",
                TOKEN_SECONDS,
            )?,
            request_prompt_tokens: histogram("request_prompt_tokens", "A request's prompt tokens.", COUNTS)?,
            request_generation_tokens: histogram("request_generation_tokens", "A request's generated tokens.", COUNTS)?,
            request_n: histogram("request_params_n", "A request's `n`.", &COUNTS[..7])?,
            request_max_tokens: histogram("request_params_max_tokens", "A request's limit on its output.", COUNTS)?,
            step_tokens: histogram("iteration_tokens_total", "The tokens of a step.", COUNTS)?,
            registry,
        };
        // These series start at 0, so that Prometheus can compute a rate from their first event.
        for reason in ["stop", "length", "abort"] {
            metrics.finished.with_label_values(&[reason]);
        }
        for source in ["disk", "peer"] {
            metrics.blocks_loaded.with_label_values(&[source]);
            metrics.load_failures.with_label_values(&[source]);
        }
        metrics.accepted_by_position.with_label_values(&["0"]);
        Ok(metrics)
    }

    /// Records a request whose choices have all ended, `age` after it was queued.
    pub fn observe_request(&self, stats: &RequestStats, request: &Request, age: Duration) {
        let first_step = stats.queue_time.unwrap_or(age);
        let first_token = stats.time_to_first_token.unwrap_or(age);
        let decode_seconds = age.saturating_sub(first_token).as_secs_f64();
        self.prefill_time.observe(first_token.saturating_sub(first_step).as_secs_f64());
        self.decode_time.observe(decode_seconds);
        self.inference_time.observe(age.saturating_sub(first_step).as_secs_f64());
        if stats.completion_tokens > stats.choices {
            let gaps = (stats.completion_tokens - stats.choices) as f64 / stats.choices as f64;
            self.time_per_output_token.observe(decode_seconds / gaps);
        }
        self.request_prompt_tokens.observe(stats.prompt_tokens as f64);
        self.request_generation_tokens.observe(stats.completion_tokens as f64);
        self.request_n.observe(request.options.n as f64);
        self.request_max_tokens.observe(request.prompts.first().map_or(0, |prompt| prompt.max_tokens) as f64);
    }

    /// Adds the series from whose labels trainers read the size of the cache.
    pub fn describe_cache(&self, page_tokens: usize, pages: usize) -> Result<()> {
        let sizes =
            [("block_size", page_tokens), ("num_gpu_blocks", pages), ("kv_cache_size_tokens", pages * page_tokens)];
        let about = Opts::new("vllm:cache_config_info", "The size of the KV cache, as labels.");
        let about = sizes.into_iter().fold(about, |about, (name, size)| about.const_label(name, size.to_string()));
        register(&self.registry, IntGauge::with_opts(about)?).map(|gauge| gauge.set(1))
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}
