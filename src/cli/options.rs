//! The settings of `sconce serve`. Each is declared once, as a flag and as a key of the config file.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use clap::builder::PossibleValue;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::backend::device::DeviceChoice;
use crate::chat::tools::ToolDialect;
use crate::fields::{FieldError, Fields, Limits, parse_json, read_text};
use crate::model::pooling::PoolingMode;
use crate::model::{BackendChoice, DTypeChoice, LoadOptions, Quantization};

pub type JsonObject = serde_json::Map<String, serde_json::Value>;

pub const DEFAULT_MODEL: &str = "Qwen/Qwen3-0.6B";

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum GenerationConfig {
    #[default]
    Auto,
    None,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DisaggregationMode {
    Prefill,
    Decode,
}

/// vLLM's values.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum LogprobsMode {
    RawLogprobs,
    ProcessedLogprobs,
}

/// Lets a flag take an enum of a lower layer, which must not depend on clap. The names must be those that serde reads.
macro_rules! value_enum {
    ($type:ty: $($variant:ident = $name:literal),+) => {
        impl ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(PossibleValue::new(match self { $(Self::$variant => $name),+ }))
            }
        }
    };
}

value_enum!(BackendChoice: Auto = "auto", Portable = "portable");
value_enum!(DTypeChoice: Auto = "auto", Bf16 = "bf16", F16 = "f16", F32 = "f32");
value_enum!(PoolingMode: Last = "last", Mean = "mean", Cls = "cls", Max = "max", WeightedMean = "weightedmean", MeanSqrtLen = "mean_sqrt_len_tokens");
value_enum!(Quantization: None = "none", Q8_0 = "q8_0", Q4KM = "q4_k_m");

pub fn parse_object(text: &str) -> serde_json::Result<JsonObject> {
    serde_json::from_value(parse_json(text, Limits::default().json_depth)?)
}

fn parse_limit(text: &str) -> Result<(String, u64)> {
    let (name, value) = text.split_once('=').context("it must be NAME=N")?;
    Ok((name.replace('-', "_"), value.parse()?))
}

/// Declares `ServeOptions`. Each setting becomes an optional flag and a top-level key of the config file, and its doc
/// comment becomes the flag's help. The `tables` have no flag of their own, and stay untyped until their users read
/// them.
macro_rules! serve_options {
    (tables: $($table:ident),*; $($(#[$attribute:meta])* $name:ident: $type:ty,)*) => {
        #[derive(Args)]
        pub struct ServeOptions {
            /// A TOML file with these settings as keys. Flags win over it
            #[arg(long, value_name = "FILE")]
            config: Option<PathBuf>,
            $($(#[$attribute])* #[arg(long)] pub $name: Option<$type>,)*
            /// Sets a key of the config file's table `limits`, like queue_length=100. It may be repeated
            #[arg(long, value_name = "NAME=N", value_parser = parse_limit)]
            limit: Vec<(String, u64)>,
            $(#[arg(skip)] pub $table: Fields,)*
            #[arg(skip)]
            pub rerank: Option<Fields>,
        }

        impl ServeOptions {
            fn merge_file(mut self, mut file: Fields) -> Result<Self, FieldError> {
                $(self.$name = self.$name.or(file.take(stringify!($name))?);)*
                $(self.$table = file.take_or(stringify!($table), Fields::default())?;)*
                self.rerank = file.take("rerank")?;
                self.speculative_config = self.speculative_config.or(file.take("speculative")?);
                file.finish().map(|()| self)
            }
        }
    };
}

serve_options! {
    tables: sampling, adaptive, reasoning, limits;

    /// A folder, a GGUF file, OWNER/REPO[:QUANT] on the Hugging Face Hub, or ollama:NAME[:TAG] [default:
    /// Qwen/Qwen3-0.6B]
    model: String,
    /// The branch, tag or commit of a model on the Hub [default: main]
    revision: String,
    /// The model's names in the API. Metrics use the first [default: as given to --model]
    #[arg(value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// The address to listen on [default: 127.0.0.1]
    host: String,
    /// The port to listen on; 0 takes a free one [default: 8000]
    port: u16,
    /// A key that clients must send as `Authorization: Bearer KEY` or `x-api-key: KEY`. It may be repeated
    #[arg(value_name = "KEY", env = "SCONCE_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// A file of more such keys, one on each line
    #[arg(value_name = "FILE")]
    api_key_file: PathBuf,
    /// The sites whose pages may call the server, like https://app.example, or *
    #[arg(value_name = "ORIGINS", value_delimiter = ',')]
    allowed_origins: Vec<String>,
    /// The host names to answer to, beside addresses and private names [default: none, or * off loopback with a key]
    #[arg(value_name = "NAMES", value_delimiter = ',')]
    allowed_hosts: Vec<String>,
    /// The most open connections, if the limit on open files allows as many [default: 8192]
    #[arg(value_name = "N")]
    max_connections: NonZeroU32,
    /// How long open requests may go on after SIGTERM [default: 30]
    #[arg(value_name = "SECONDS")]
    drain_seconds: u32,
    /// The form of the log's lines [default: text]
    log_format: LogFormat,
    /// auto, cpu, cuda[:N], metal or vulkan[:N] [default: auto]
    device: DeviceChoice,
    /// `portable` runs plain candle calls in place of the tuned kernels [default: auto]
    backend: BackendChoice,
    /// The type of the cache and of float weights [default: auto]
    dtype: DTypeChoice,
    /// Quantise a checkpoint of floats as it loads [default: none]
    quantize: Quantization,
    /// Threads for kernels and sampling [default: one for each core]
    #[arg(value_name = "N")]
    threads: NonZeroU32,
    /// The longest prompt plus output [default: the model's, if the cache holds it]
    #[arg(value_name = "TOKENS")]
    max_model_len: NonZeroU32,
    /// The most sequences in a step [default: 256]
    #[arg(value_name = "N")]
    max_num_seqs: NonZeroU32,
    /// The most tokens in a step [default: 512 on a CPU, 2048 on a GPU]
    #[arg(value_name = "TOKENS")]
    max_num_batched_tokens: NonZeroU32,
    /// While prompts come in, a stream waits about this many times its usual gap at most; 0 is off [default: 6]
    #[arg(value_name = "FACTOR")]
    max_stall: u32,
    /// The size of the cache [default: from the free memory]
    #[arg(value_name = "TOKENS")]
    kv_cache_tokens: NonZeroU32,
    /// The memory for a Qwen3.5 model's recurrent states, running and saved [default: from the free memory]
    #[arg(value_name = "MIB")]
    state_cache_mib: NonZeroU32,
    /// A folder in which the prefix cache continues, and survives a restart
    #[arg(value_name = "DIR")]
    cache_dir: PathBuf,
    /// The most that the files of --cache-dir may take [default: 10240]
    #[arg(value_name = "MIB")]
    cache_dir_mib: NonZeroU32,
    /// This server's part behind a gateway that separates prefill from decode
    disaggregation_mode: DisaggregationMode,
    /// The only prefill servers from which a decode server fetches pages, like http://10.0.0.5:8000
    #[arg(value_name = "URL", num_args = 1.., value_delimiter = ',')]
    prefill_urls: Vec<String>,
    /// The key with which decode servers fetch pages from prefill servers. Both need it
    #[arg(value_name = "KEY", env = "SCONCE_KV_TRANSFER_KEY", hide_env_values = true)]
    kv_transfer_key: String,
    /// How long unclaimed pages are held, and a request waits for a page from a peer or the disk [default: 30]
    #[arg(value_name = "SECONDS")]
    kv_transfer_timeout: NonZeroU32,
    /// The share of a GPU's memory that this server may take [default: 0.9]
    #[arg(value_name = "SHARE")]
    gpu_memory_utilization: f64,
    /// `none` takes no sampling defaults from the model's files [default: auto]
    generation_config: GenerationConfig,
    /// The logprobs of requests that name no `logprobs_mode`. TRL needs processed_logprobs [default: each route's own]
    logprobs_mode: LogprobsMode,
    /// Serve normalised embeddings with this pooling, in place of what the model's files say
    pooling: PoolingMode,
    /// Serve LoRA adapters [default: true with --lora-modules]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enable_lora: bool,
    /// The adapters to start with. PATH is a folder that PEFT saved, or OWNER/REPO on the Hub
    #[arg(value_name = "NAME=PATH", num_args = 1.., alias = "lora-paths")]
    lora_modules: Vec<String>,
    /// The most adapters in a step. Requests for others wait [default: 256 with the tuned CPU kernels, or else 8]
    #[arg(value_name = "N", aliases = ["max-device-loras", "max-loras-per-batch"])]
    max_loras: NonZeroU32,
    /// The highest rank of an adapter [default: 64, or that of --lora-modules]
    #[arg(value_name = "N")]
    max_lora_rank: NonZeroU32,
    /// The most adapters that may be loaded at once [default: 256]
    #[arg(value_name = "N", alias = "max-loaded-loras")]
    max_cpu_loras: NonZeroU32,
    /// A Jinja chat template to use in place of the model's
    #[arg(value_name = "FILE")]
    chat_template: PathBuf,
    /// Variables for the chat template that a request may override, like '{"enable_thinking": false}'
    #[arg(value_name = "JSON", value_parser = parse_object)]
    default_chat_template_kwargs: JsonObject,
    /// The model's format for tool calls: hermes, qwen3_xml, smollm2, llama3_json, mistral, mistral_args or granite
    /// [default: the one that the chat template shows]
    #[arg(value_name = "NAME")]
    tool_call_parser: ToolDialect,
    /// Let control tokens that are spelled out in messages count as such [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    trust_message_tokens: bool,
    /// Turn off sampling, penalties and bias for every request [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    force_greedy: bool,
    /// Speculative decoding, like '{"method": "ngram"}'. In the config file, this is the table `speculative`
    #[arg(value_name = "JSON", value_parser = parse_object)]
    speculative_config: JsonObject,
    /// The most ids in the sampling masks of one request [default: 16777216]
    #[arg(value_name = "N")]
    max_mask_ids: NonZeroU32,
    /// The most ids in the sampling masks of all open requests [default: 8 times --max-mask-ids]
    #[arg(value_name = "N")]
    max_total_mask_ids: NonZeroU32,
    /// Let each chunk of /generate hold only what is new [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    incremental_streaming_output: bool,
    /// Record the experts that each token is routed to, and return them for routing replay [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enable_return_routed_experts: bool,
    /// Serve the routes that abort, pause, flush, update weights, load adapters and release memory [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enable_admin: bool,
    /// The key of those routes. Only a server on loopback that has no API key may go without
    #[arg(value_name = "KEY", env = "SCONCE_ADMIN_API_KEY", hide_env_values = true)]
    admin_api_key: String,
    /// Open those routes to anyone who can reach the server, for trainers that send no key [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    admin_without_key: bool,
    /// Report `enable_memory_saver`, which slime checks when it offloads rollouts [default: false]
    #[arg(value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enable_memory_saver: bool,
    /// The folder below which weight updates and adapters may be read
    #[arg(value_name = "DIR")]
    weights_root: PathBuf,
    /// The name of the weights until the first update [default: default]
    #[arg(value_name = "NAME")]
    weight_version: String,
    /// Append every token's trace to this file, as JSON lines
    #[arg(value_name = "PATH")]
    trace_file: PathBuf,
    /// Write every choice's raw logits to an .npy file in this folder
    #[arg(value_name = "DIR")]
    dump_logits: PathBuf,
}

impl ServeOptions {
    pub fn load_options(&self) -> LoadOptions {
        LoadOptions {
            backend: self.backend.unwrap_or_default(),
            dtype: self.dtype.unwrap_or_default(),
            quantization: self.quantize.unwrap_or_default(),
            records_routes: self.enable_return_routed_experts.unwrap_or(false),
            lora: None,
        }
    }

    /// Returns `[sampling]`, with the flags that override its keys.
    pub fn sampling_defaults(&self) -> Fields {
        let mut defaults = Fields::default();
        defaults.fill("logprobs_mode", serde_json::json!(self.logprobs_mode));
        defaults.inherit(&self.sampling);
        defaults
    }

    /// Returns the model's names without repeats, or `default` if none is set.
    pub fn model_names(&self, default: &str) -> Vec<Arc<str>> {
        let mut seen = HashSet::new();
        let given = self.served_model_name.iter().flatten().filter(|name| seen.insert(*name));
        let names = Vec::from_iter(given.map(|name| Arc::from(name.as_str())));
        if names.is_empty() { vec![default.into()] } else { names }
    }

    /// Returns the limits, where `--limit` overrides the same key in `[limits]`.
    pub fn limits(&self) -> Result<Limits> {
        let flags: JsonObject = self.limit.iter().map(|(name, max)| (name.clone(), (*max).into())).collect();
        let mut keys = Fields::from(flags);
        keys.inherit(&self.limits);
        Limits::read(keys).map_err(|error| anyhow!("--limit or [limits] must be mended: {error}"))
    }

    /// Reads the config file, if there is one, and takes from it every setting that no flag has set.
    pub fn with_config_file(mut self) -> Result<Self> {
        let Some(path) = self.config.take() else { return Ok(self) };
        let text = read_text(&path).with_context(|| format!("cannot read {}; check --config", path.display()))?;
        let mut table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let line =
                text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count() + 1;
            anyhow!("{} is not valid TOML; mend line {line}: {}", path.display(), error.message())
        })?;
        // These keys take a single value as well as a list.
        for key in ["api_key", "served_model_name", "lora_modules", "prefill_urls"] {
            if let Some(value) = table.get_mut(key).filter(|value| !value.is_array()) {
                *value = vec![value.clone()].into();
            }
        }
        table_to_json(&table).and_then(|file| self.merge_file(file.into())).map_err(|error| {
            anyhow!("{}: {error}; see `sconce serve --help`, whose flags are the keys, with _ for -", path.display())
        })
    }
}

fn table_to_json(table: &toml::Table) -> Result<JsonObject, FieldError> {
    table.iter().map(|(key, value)| Ok((key.clone(), to_json(value, key)?))).collect()
}

/// Converts a TOML value to JSON. It refuses `nan` and `inf`, which serde would turn into null and thus into the
/// default.
fn to_json(value: &toml::Value, key: &str) -> Result<serde_json::Value, FieldError> {
    match value {
        toml::Value::Float(number) if !number.is_finite() => Err(FieldError::new(key, "must be a finite number")),
        toml::Value::Array(items) => items.iter().map(|item| to_json(item, key)).collect(),
        toml::Value::Table(table) => table_to_json(table).map(Into::into),
        other => serde_json::to_value(other).map_err(|error| FieldError::new(key, error)),
    }
}

pub fn count(setting: Option<NonZeroU32>) -> Option<usize> {
    setting.map(|count| count.get() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_the_config_file_spell_enum_values_alike() {
        fn check<T: ValueEnum + serde::de::DeserializeOwned + PartialEq + std::fmt::Debug>() {
            for variant in T::value_variants() {
                let name = variant.to_possible_value().unwrap().get_name().into();
                assert_eq!(serde_json::from_value::<T>(name).unwrap(), *variant);
            }
        }
        check::<BackendChoice>();
        check::<DTypeChoice>();
        check::<Quantization>();
        check::<PoolingMode>();
        check::<LogprobsMode>();
    }
}
