//! The settings of the commands that load a model. Each is declared once, as a flag and as a key of the config file.

mod config_file;
pub mod help;
mod sampling_flags;
mod values;

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::builder::{BoolishValueParser, ValueParser};
use clap::{Arg, Args, Command};
use help::{
    ACCESS, ANSWER_HEADINGS, CHAT, CONTROL, DISAGGREGATION, DOWNLOADS, HARDWARE, LORA, MODEL, NETWORK, RECORDING,
    RESPONSES, SAMPLING, SERVER_HEADINGS, as_switch, with_default,
};
use sampling_flags::SamplingFlags;
use serde::Serialize;
use serde_json::{Value, json};
pub use values::{
    DisaggregationMode, GenerationConfig, JsonObject, LogFormat, Secret, count, number_or_text, parse_number,
    parse_object, parse_size,
};
use values::{LogprobsMode, Tokens, parse_limit};

use crate::api::SamplingDefaults;
use crate::backend::device::DeviceChoice;
use crate::chat::tools::ToolDialect;
use crate::fields::{FieldError, Fields, Limits};
use crate::model::pooling::PoolingMode;
use crate::model::{BackendChoice, DTypeChoice, Hardware, LoadOptions, Quantization};

pub const DEFAULT_MODEL: &str = "Qwen/Qwen3-0.6B";
pub const MODEL_HELP: &str = "A folder, a GGUF file, OWNER/REPO[:QUANT] on the Hugging Face Hub, or ollama:NAME[:TAG]";

/// Declares the settings under their headings, each as `name: Type;` or `name: Type = default;`. A setting becomes a
/// flag in `ServeFlags`, whose help is its doc comment, and a top-level key of the config file. `ServeOptions` has the
/// merged values. The `tables` have no flag of their own, and stay untyped until their users read them.
macro_rules! serve_options {
    (
        tables: $($table:ident),*;
        $($heading:ident {$($(#[$attribute:meta])* $name:ident: $type:ty $(= $default:expr)?;)*})*
    ) => {
        #[derive(Args)]
        #[command(mut_args(Self::complete_flag))]
        pub struct ServeFlags {
            /// A TOML file with these settings as keys, or vLLM's YAML file. Flags and variables win over it
            #[arg(long, value_name = "FILE")]
            config: Option<PathBuf>,
            $($($(#[$attribute])* #[arg(long, help_heading = $heading)] pub $name: Option<$type>,)*)*
            /// Sets a key of the config file's table `limits`, like queue_length=100. It may be repeated
            #[arg(long, value_name = "NAME=N", value_parser = parse_limit, value_delimiter = ',', help_heading = RESPONSES)]
            limit: Vec<(String, u64)>,
            #[command(flatten)]
            sampling: SamplingFlags,
        }

        #[derive(Serialize)]
        pub struct ServeOptions {
            $($(pub $name: serve_options!(@type $type $(= $default)?),)*)*
            $(pub $table: Fields,)*
            pub rerank: Option<Fields>,
            /// The keys that the config file or a flag has set.
            #[serde(skip)]
            pub given: Vec<&'static str>,
            /// The sampling defaults that `--samplers` turns off, and that flag itself if its order is not ours.
            #[serde(skip)]
            pub overruled: Vec<&'static str>,
        }

        /// Each setting's heading and name.
        const SETTINGS: &[(&str, &str)] = &[$($(($heading, stringify!($name)),)*)*];

        impl ServeFlags {
            fn complete_flag(flag: Arg) -> Arg {
                let is_switch = flag.get_value_parser().type_id() == ValueParser::bool().type_id();
                let flag = if is_switch && flag.get_action().takes_values() {
                    as_switch(flag).value_parser(BoolishValueParser::new())
                } else {
                    flag
                };
                match flag.get_id().as_str() {
                    $($($(stringify!($name) => with_default(flag, &json!(std::convert::identity::<$type>($default))),)?)*)*
                    _ => flag,
                }
            }

            fn merge(mut self, mut file: Fields, is_serving: bool) -> Result<ServeOptions, FieldError> {
                let speculation: Option<JsonObject> = file.take("speculative")?;
                file.fill("speculative_config", speculation);
                let mut given = Vec::new();
                let options = ServeOptions {
                    $($($name: {
                        let value = self.$name.take().or(file.take(stringify!($name))?);
                        let value = value.filter(|_| is_serving || !SERVER_HEADINGS.contains(&$heading));
                        given.extend(value.is_some().then_some(stringify!($name)));
                        value$(.unwrap_or_else(|| $default))?
                    },)*)*
                    $($table: file.take_or(stringify!($table), Fields::default())?,)*
                    rerank: file.take("rerank")?,
                    given,
                    overruled: Vec::new(),
                };
                file.finish().map(|()| options)
            }
        }
    };
    (@type $type:ty) => { Option<$type> };
    (@type $type:ty = $default:expr) => { $type };
}

const fn nonzero(count: u32) -> NonZeroU32 {
    NonZeroU32::new(count).expect("a default count is not zero")
}

serve_options! {
    tables: sampling, adaptive, reasoning, limits;

    MODEL {
        #[arg(help = MODEL_HELP)]
        model: String = DEFAULT_MODEL.into();
        /// The branch, tag or commit of a model on the Hub [default: main]
        revision: String;
        /// The model's names in the API. Metrics use the first [default: as the model is given]
        #[arg(value_name = "NAME", num_args = 1..)]
        served_model_name: Vec<String>;
        /// The type of the cache and of float weights
        dtype: DTypeChoice = DTypeChoice::Auto;
        /// Quantise a checkpoint of floats as it loads
        quantize: Quantization = Quantization::None;
        /// Serve normalised embeddings with this pooling, in place of what the model's files say
        pooling: PoolingMode;
    }
    DOWNLOADS {
        /// The folder for models from the Hub [default: the Hugging Face cache]
        #[arg(value_name = "DIR")]
        download_dir: PathBuf;
        /// The token for gated models [default: HF_TOKEN, or the one that `hf auth login` saved]
        #[arg(value_name = "TOKEN")]
        hf_token: Secret;
        /// Use only the models that have been downloaded
        offline: bool = false;
    }
    NETWORK {
        /// The port to listen on; 0 takes a free one
        #[arg(value_parser = parse_number::<u16>)]
        port: u16 = 8000;
        /// Listen on this Unix socket, in place of a host and a port
        #[arg(value_name = "PATH")]
        uds: PathBuf;
        /// Serve every route below this prefix too, like /llm
        #[arg(value_name = "PATH", alias = "api-prefix")]
        root_path: String;
        /// The most open connections, if the limit on open files allows as many
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        max_connections: NonZeroU32 = nonzero(8192);
        /// How long open requests may go on after SIGTERM
        #[arg(value_name = "SECONDS", value_parser = parse_number::<u32>)]
        drain_seconds: u32 = 30;
        /// The form of the log's lines
        log_format: LogFormat = LogFormat::Text;
    }
    ACCESS {
        /// The address to listen on
        host: String = "127.0.0.1".into();
        /// A key that clients must send as `Authorization: Bearer KEY` or `x-api-key: KEY`. It may be repeated
        /// [default: VLLM_API_KEY or LLAMA_API_KEY]
        #[arg(value_name = "KEY")]
        api_key: Vec<Secret>;
        /// A file of more such keys, one on each line
        #[arg(value_name = "FILE")]
        api_key_file: PathBuf;
        /// The sites whose pages may call the server, like https://app.example, or *
        #[arg(value_name = "ORIGINS", value_delimiter = ',')]
        allowed_origins: Vec<String>;
        /// The host names to answer to, beside addresses and private names [default: none, or * off loopback with a
        /// key]
        #[arg(value_name = "NAMES", value_delimiter = ',')]
        allowed_hosts: Vec<String>;
    }
    HARDWARE {
        /// auto, cpu, cuda[:N], metal or vulkan[:N]
        device: DeviceChoice = DeviceChoice::Auto;
        /// `portable` runs plain candle calls in place of the tuned kernels
        backend: BackendChoice = BackendChoice::Auto;
        /// Threads for kernels and sampling [default: one for each core]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        threads: NonZeroU32;
        /// The longest prompt plus output, like 8192 or 8K [default: the model's, if the cache holds it]
        #[arg(value_name = "TOKENS")]
        max_model_len: Tokens;
        /// Like --max-model-len, but capped at the model's context length
        #[arg(value_name = "TOKENS")]
        ctx_size: Tokens;
        /// The most sequences in a step [default: 256]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        max_num_seqs: NonZeroU32;
        /// The most tokens in a step [default: 512 on a CPU, 2048 on a GPU]
        #[arg(value_name = "TOKENS")]
        max_num_batched_tokens: Tokens;
        /// While prompts come in, a stream waits about this many times its usual gap at most; 0 is off
        #[arg(value_name = "FACTOR", value_parser = parse_number::<u32>)]
        max_stall: u32 = 6;
        /// The size of the cache [default: from the free memory]
        #[arg(value_name = "TOKENS")]
        kv_cache_tokens: Tokens;
        /// The size of the KV cache in MiB, if --kv-cache-tokens is not given
        #[arg(value_name = "MIB", value_parser = parse_number::<NonZeroU32>)]
        kv_cache_mib: NonZeroU32;
        /// The memory for a Qwen3.5 model's recurrent states, running and saved [default: from the free memory]
        #[arg(value_name = "MIB", value_parser = parse_number::<NonZeroU32>)]
        state_cache_mib: NonZeroU32;
        /// The share of a GPU's memory that this process may take
        #[arg(value_name = "SHARE", value_parser = parse_number::<f64>)]
        gpu_memory_utilization: f64 = Hardware::DEFAULT_GPU_MEMORY_UTILIZATION;
        /// Speculative decoding, like '{"method": "ngram"}'. In the config file, this is the table `speculative`
        #[arg(value_name = "JSON", value_parser = parse_object)]
        speculative_config: JsonObject;
        /// A folder in which the prefix cache continues, and survives a restart
        #[arg(value_name = "DIR")]
        cache_dir: PathBuf;
        /// The most that the files of --cache-dir may take
        #[arg(value_name = "MIB", value_parser = parse_number::<NonZeroU32>)]
        cache_dir_mib: NonZeroU32 = nonzero(10 << 10);
    }
    CHAT {
        /// A Jinja chat template to use in place of the model's: a file, or the template itself
        #[arg(value_name = "FILE")]
        chat_template: PathBuf;
        /// Variables for the chat template that a request may override, like '{"enable_thinking": false}'
        #[arg(value_name = "JSON", value_parser = parse_object)]
        default_chat_template_kwargs: JsonObject;
        /// The model's format for tool calls: hermes, qwen3_xml, smollm2, llama3_json, mistral, mistral_args or
        /// granite [default: the one that the chat template shows]
        #[arg(value_name = "NAME")]
        tool_call_parser: ToolDialect;
        /// Let control tokens that are spelled out in messages count as such
        trust_message_tokens: bool = false;
    }
    LORA {
        /// Serve LoRA adapters [default: true with --lora-modules]
        enable_lora: bool;
        /// The adapters to start with. PATH is a folder that PEFT saved, or OWNER/REPO on the Hub
        #[arg(value_name = "NAME=PATH", num_args = 1.., alias = "lora-paths")]
        lora_modules: Vec<String>;
        /// The most adapters in a step. Requests for others wait [default: 256 with the tuned CPU kernels, or else 8]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>, aliases = ["max-device-loras", "max-loras-per-batch"])]
        max_loras: NonZeroU32;
        /// The highest rank of an adapter [default: 64, or that of --lora-modules]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        max_lora_rank: NonZeroU32;
        /// The most adapters that may be loaded at once [default: 256]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>, alias = "max-loaded-loras")]
        max_cpu_loras: NonZeroU32;
    }
    CONTROL {
        /// Serve the routes that abort, pause, flush, update weights, load adapters and release memory
        enable_admin: bool = false;
        /// The key of those routes. Only a server on loopback that has no API key may go without
        #[arg(value_name = "KEY")]
        admin_api_key: Secret;
        /// Open those routes to anyone who can reach the server, for trainers that send no key
        admin_without_key: bool = false;
        /// Report `enable_memory_saver`, which slime checks when it offloads rollouts
        enable_memory_saver: bool = false;
        /// The folder below which weight updates and adapters may be read
        #[arg(value_name = "DIR")]
        weights_root: PathBuf;
        /// The name of the weights until the first update
        #[arg(value_name = "NAME")]
        weight_version: String = "default".into();
    }
    DISAGGREGATION {
        /// This server's part behind a gateway that separates prefill from decode
        disaggregation_mode: DisaggregationMode;
        /// The only prefill servers from which a decode server fetches pages, like http://10.0.0.5:8000
        #[arg(value_name = "URL", num_args = 1.., value_delimiter = ',')]
        prefill_urls: Vec<String>;
        /// The key with which decode servers fetch pages from prefill servers. Both need it
        #[arg(value_name = "KEY")]
        kv_transfer_key: Secret;
        /// How long unclaimed pages are held, and a request waits for a page from a peer or the disk
        #[arg(value_name = "SECONDS", value_parser = parse_number::<NonZeroU32>)]
        kv_transfer_timeout: NonZeroU32 = nonzero(30);
    }
    RECORDING {
        /// Append every token's trace to this file, as JSON lines
        #[arg(value_name = "PATH")]
        trace_file: PathBuf;
        /// Write every choice's raw logits to an .npy file in this folder
        #[arg(value_name = "DIR")]
        dump_logits: PathBuf;
    }
    RESPONSES {
        /// The logprobs of requests that name no `logprobs_mode`. TRL needs processed_logprobs [default: each route's
        /// own]
        logprobs_mode: LogprobsMode;
        /// Name the tokens in logprobs by their ids, unless a request says otherwise
        return_tokens_as_token_ids: bool = false;
        /// Put the usage in every chunk of OpenAI's streams, unless a request has `stream_options`
        enable_force_include_usage: bool = false;
        /// Let each chunk of /generate hold only what is new
        incremental_streaming_output: bool = false;
        /// Record the experts that each token is routed to, and return them for routing replay
        enable_return_routed_experts: bool = false;
        /// The most ids in the sampling masks of one request [default: 16777216]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        max_mask_ids: NonZeroU32;
        /// The most ids in the sampling masks of all open requests [default: 8 times --max-mask-ids]
        #[arg(value_name = "N", value_parser = parse_number::<NonZeroU32>)]
        max_total_mask_ids: NonZeroU32;
    }
    SAMPLING {
        /// `none` takes no sampling defaults from the model's files
        generation_config: GenerationConfig = GenerationConfig::Auto;
        /// Several defaults at once, under our names or other servers', like '{"max_new_tokens": 512}'
        #[arg(value_name = "JSON", value_parser = parse_object)]
        override_generation_config: JsonObject;
        /// The first request that has no seed gets this one, and each later one the next [default: fresh ones]
        #[arg(value_name = "N", value_parser = parse_number::<u64>)]
        seed: u64;
        /// Turn off sampling, penalties and bias for every request
        force_greedy: bool = false;
    }
}

impl ServeFlags {
    /// Hides the flags that have an effect only on a server.
    pub fn hide_server_flags(command: Command) -> Command {
        command.mut_args(|flag| match flag.get_help_heading() {
            Some(heading) if SERVER_HEADINGS.contains(&heading) => flag.hide(true),
            _ => flag,
        })
    }

    /// Reads the config file, if there is one, and takes from it every setting that no flag has set.
    pub fn resolve(mut self, is_serving: bool) -> Result<ServeOptions> {
        let (config, SamplingFlags(mut sampling)) = (self.config.take(), std::mem::take(&mut self.sampling));
        let mut limits =
            Fields::from(JsonObject::from_iter(self.limit.drain(..).map(|(name, max)| (name, max.into()))));
        let mut options = match config {
            Some(path) => config_file::read(&path, |file| self.merge(file, is_serving))?,
            None => self.merge(Fields::default(), is_serving)?,
        };
        limits.inherit(&options.limits);
        sampling.fill("logprobs_mode", json!(options.logprobs_mode));
        let overrides = options.override_generation_config.clone().unwrap_or_default();
        sampling.inherit(&overrides.into());
        let (mut sampling, overruled) = SamplingDefaults::translate(sampling)?;
        options.overruled = overruled;
        sampling.inherit(&options.sampling);
        (options.limits, options.sampling) = (limits, sampling);
        Ok(options)
    }
}

impl ServeOptions {
    pub fn load_options(&self) -> LoadOptions {
        LoadOptions {
            backend: self.backend,
            dtype: self.dtype,
            quantization: self.quantize,
            records_routes: self.enable_return_routed_experts,
            lora: None,
        }
    }

    /// Returns the model's names without repeats. There is at least one.
    pub fn model_names(&self) -> Vec<Arc<str>> {
        let mut seen = HashSet::new();
        let given = self.served_model_name.iter().flatten().filter(|name| seen.insert(*name));
        let names = Vec::from_iter(given.map(|name| Arc::from(name.as_str())));
        if names.is_empty() { vec![self.model.as_str().into()] } else { names }
    }

    pub fn limits(&self) -> Result<Limits> {
        Limits::read(self.limits.clone()).map_err(|error| anyhow!("--limit or [limits] must be mended: {error}"))
    }

    /// The settings that were given and that decide answers, as JSON.
    pub fn answer_settings(&self) -> Value {
        let all = json!(self);
        let names = SETTINGS.iter().filter(|(heading, _)| ANSWER_HEADINGS.contains(heading)).map(|(_, name)| *name);
        let names = names.chain(["lora_modules"]).filter(|name| self.given.contains(name));
        let mut settings: Value = names
            .chain(["sampling", "adaptive", "reasoning", "rerank"])
            .map(|name| (name, all[name].clone()))
            .collect();
        settings.sort_all_objects();
        settings
    }
}
