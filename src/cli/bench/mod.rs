//! `sconce bench`: a load generator for any server with OpenAI's streaming routes.

mod client;
mod report;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use client::{Client, Timing};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use report::{Report, Round};

use super::options::JsonObject;

/// How a prompt is sent.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Prompts {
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
    url: Vec<reqwest::Url>,
    /// The model's name [default: the first that each server lists]
    #[arg(long)]
    model: Option<String>,
    /// Sent to every server as a bearer token
    #[arg(long, value_name = "KEY", env = "SCONCE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value = "64")]
    input_tokens: NonZeroUsize,
    /// The length of each output
    #[arg(long, value_name = "N", default_value = "64")]
    output_tokens: NonZeroUsize,
    /// The most open requests [default: 1, or any number with --rate]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// Requests arrive at random, so many each second on average
    #[arg(long, value_name = "PER_SECOND")]
    rate: Option<f64>,
    /// The requests of one round [default: the concurrency, or 32 with --rate]
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroUsize,
    /// The share of each prompt, from 0 to 1, that all prompts of a round start with
    #[arg(long, value_name = "SHARE", default_value = "0")]
    shared_prefix: f64,
    #[arg(long, default_value = "ids")]
    prompts: Prompts,
    /// More fields for each request, like '{"top_p": 0.95}'
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = super::options::parse_object)]
    extra: JsonObject,
    /// Fixes prompts and arrivals. A server may then have the prompts cached from an earlier run
    #[arg(long)]
    seed: Option<u64>,
    /// How long a server may stay silent
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    timeout: u64,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

/// A request, and when after its round's start it is due.
struct Arrival {
    prompt: Vec<u32>,
    due: Duration,
}

impl BenchOptions {
    fn request_count(&self) -> usize {
        let default = if self.rate.is_some() { 32 } else { self.concurrency.map_or(1, usize::from) };
        self.requests.map_or(default, usize::from)
    }

    fn arrivals(&self, random: &mut StdRng) -> Vec<Arrival> {
        // Every common vocabulary has these ids.
        let ids =
            |random: &mut StdRng, count| (0..count).map(|_| random.random_range(1000..30_000)).collect::<Vec<_>>();
        let length = self.input_tokens.get();
        let (shared, mut clock) = (ids(random, (length as f64 * self.shared_prefix).round() as usize), 0.0);
        let arrival = |_| {
            let due = Duration::from_secs_f64(clock);
            clock -= self.rate.map_or(0.0, |rate| (1.0 - random.random::<f64>()).ln() / rate);
            Arrival { prompt: [shared.clone(), ids(random, length - shared.len())].concat(), due }
        };
        (0..self.request_count()).map(arrival).collect()
    }

    async fn round(&self, client: &Client<'_>, arrivals: &[Arrival], progress: &ProgressBar) -> Round {
        let start = Instant::now();
        let send = async |Arrival { prompt, due }: &Arrival| -> Result<Timing> {
            tokio::time::sleep_until((start + *due).into()).await;
            let timing = client.stream(prompt, self.output_tokens.get()).await;
            progress.inc(1);
            timing
        };
        let open = self.concurrency.map_or(if self.rate.is_some() { arrivals.len() } else { 1 }, usize::from);
        let outcomes = stream::iter(arrivals).map(send).buffer_unordered(open).collect().await;
        Round { outcomes, seconds: start.elapsed().as_secs_f64() }
    }

    async fn measure(&self) -> Result<Report> {
        let mut servers = Vec::new();
        for url in &self.url {
            servers.push((Client::connect(url, self).await?, Vec::new()));
        }
        let mut random = StdRng::seed_from_u64(self.seed.unwrap_or_else(rand::random));
        let progress = ProgressBar::new((self.rounds.get() * servers.len() * self.request_count()) as u64)
            .with_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} requests, {eta} left")?);
        for round in 1..=self.rounds.get() {
            let arrivals = self.arrivals(&mut random);
            for (client, rounds) in &mut servers {
                progress.set_message(format!("round {round} of {}, {}", self.rounds, client.name));
                if progress.is_hidden() {
                    tracing::info!("{}", progress.message());
                }
                rounds.push(self.round(client, &arrivals, &progress).await);
            }
        }
        progress.finish_and_clear();
        Ok(Report::new(servers.iter().map(|(client, rounds)| (client.name.as_str(), &rounds[..])).collect()))
    }
}

pub fn run(options: BenchOptions) -> Result<()> {
    ensure!((0.0..=1.0).contains(&options.shared_prefix), "--shared-prefix must be from 0 to 1");
    ensure!(options.rate.is_none_or(|rate| rate >= 1e-3), "--rate must be at least 0.001");
    let report = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(options.measure())?;
    match options.json {
        true => writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?,
        false => write!(stdout(), "{report}")?,
    }
    report.check()
}
