//! The flags of `sconce bench`.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};

use crate::cli::options::{JsonObject, parse_number, parse_object};

/// How a prompt is sent.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PromptFormat {
    /// Token ids, to /v1/completions
    Ids,
    /// Common words of about one token each, to /v1/completions
    Text,
    /// The same words, to /v1/chat/completions
    Chat,
}

#[derive(Args)]
pub struct BenchOptions {
    /// A server, with or without /v1. Several take turns, and the first is compared with the others
    #[arg(long, required = true, num_args = 1..)]
    pub url: Vec<reqwest::Url>,
    /// The model's name [default: the first that each server lists]
    #[arg(long)]
    pub model: Option<String>,
    /// Sent to every server as a bearer token [default: SCONCE_API_KEY]
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value = "64", value_parser = parse_number::<NonZeroUsize>)]
    pub input_tokens: NonZeroUsize,
    /// The length of each output
    #[arg(long, value_name = "N", default_value = "64", value_parser = parse_number::<NonZeroUsize>)]
    pub output_tokens: NonZeroUsize,
    /// The most open requests [default: 1, or any number with --rate]
    #[arg(long, value_name = "N", value_parser = parse_number::<NonZeroUsize>)]
    pub concurrency: Option<NonZeroUsize>,
    /// Send requests as a Poisson process, at this many per second
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_number::<f64>)]
    pub rate: Option<f64>,
    /// The requests of one round [default: the concurrency, or 32 with --rate]
    #[arg(long, value_name = "N", value_parser = parse_number::<NonZeroUsize>)]
    pub requests: Option<NonZeroUsize>,
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_number::<NonZeroUsize>)]
    pub rounds: NonZeroUsize,
    /// The share of each prompt, from 0 to 1, that all prompts of a round start with
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = parse_number::<f64>)]
    pub shared_prefix: f64,
    #[arg(long, default_value = "ids")]
    pub prompts: PromptFormat,
    /// More fields for each request, like '{"top_p": 0.95}'
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = parse_object)]
    pub extra: JsonObject,
    /// Fixes prompts and arrivals. A server may then have the prompts cached from an earlier run
    #[arg(long, value_parser = parse_number::<u64>)]
    pub seed: Option<u64>,
    /// How long a server may stay silent
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_number::<u64>)]
    pub timeout: u64,
    /// Print JSON in place of a table
    #[arg(long)]
    pub json: bool,
}

impl BenchOptions {
    pub fn request_count(&self) -> usize {
        let default = if self.rate.is_some() { 32 } else { self.concurrency.map_or(1, usize::from) };
        self.requests.map_or(default, usize::from)
    }
}
