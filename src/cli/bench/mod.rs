//! `sconce bench`: a load generator for any server with OpenAI's streaming routes.

mod client;
mod options;
mod report;

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use client::{Client, RequestTiming};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
pub use options::BenchOptions;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use report::{Report, Round};

/// A request's prompt, and when to send it, counted from the start of its round.
struct Arrival {
    prompt: Vec<u32>,
    send_at: Duration,
}

/// Generates one round's random prompts. With `--rate` they arrive as a Poisson process, and otherwise all at once.
fn generate_arrivals(options: &BenchOptions, rng: &mut StdRng) -> Vec<Arrival> {
    // These token ids exist in every common vocabulary.
    let ids = |rng: &mut StdRng, count| (0..count).map(|_| rng.random_range(1000..30_000)).collect::<Vec<_>>();
    let length = options.input_tokens.get();
    let (shared, mut clock) = (ids(rng, (length as f64 * options.shared_prefix).round() as usize), 0.0);
    let arrival = |_| {
        let send_at = Duration::from_secs_f64(clock);
        clock -= options.rate.map_or(0.0, |rate| libm::log(1.0 - rng.random::<f64>()) / rate);
        Arrival { prompt: [shared.clone(), ids(rng, length - shared.len())].concat(), send_at }
    };
    (0..options.request_count()).map(arrival).collect()
}

async fn run_round(options: &BenchOptions, client: &Client<'_>, arrivals: &[Arrival], progress: &ProgressBar) -> Round {
    let start = Instant::now();
    let send = async |Arrival { prompt, send_at }: &Arrival| -> Result<RequestTiming> {
        tokio::time::sleep_until((start + *send_at).into()).await;
        let timing = client.stream(prompt, options.output_tokens.get()).await;
        progress.inc(1);
        timing
    };
    let concurrency = options.concurrency.map_or(if options.rate.is_some() { arrivals.len() } else { 1 }, usize::from);
    let outcomes = stream::iter(arrivals).map(send).buffer_unordered(concurrency).collect().await;
    Round { outcomes, seconds: start.elapsed().as_secs_f64() }
}

async fn measure(options: &BenchOptions) -> Result<Report> {
    let mut servers = Vec::new();
    for url in &options.url {
        servers.push((Client::connect(url, options).await?, Vec::new()));
    }
    let mut rng = StdRng::seed_from_u64(options.seed.unwrap_or_else(rand::random));
    let progress = ProgressBar::new((options.rounds.get() * servers.len() * options.request_count()) as u64)
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} requests, {eta} left")?);
    for round in 1..=options.rounds.get() {
        let arrivals = generate_arrivals(options, &mut rng);
        for (client, rounds) in &mut servers {
            progress.set_message(format!("round {round} of {}, {}", options.rounds, client.name));
            if progress.is_hidden() {
                tracing::info!("{}", progress.message());
            }
            rounds.push(run_round(options, client, &arrivals, &progress).await);
        }
    }
    progress.finish_and_clear();
    Ok(Report::new(servers.iter().map(|(client, rounds)| (client.name.as_str(), &rounds[..])).collect()))
}

pub fn run(options: BenchOptions) -> Result<()> {
    ensure!((0.0..=1.0).contains(&options.shared_prefix), "--shared-prefix must be from 0 to 1");
    ensure!(options.rate.is_none_or(|rate| rate >= 1e-3), "--rate must be at least 0.001");
    let report = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure(&options))?;
    match options.json {
        true => writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?,
        false => write!(stdout(), "{report}")?,
    }
    report.check()
}
