//! Summarises each server's rounds as throughput, time to first token and inter-token latency.

use std::fmt;

use anyhow::{Result, bail};
use serde::Serialize;

use super::client::RequestTiming;

pub struct Round {
    pub outcomes: Vec<Result<RequestTiming>>,
    pub seconds: f64,
}

/// Returns the nearest-rank quantile: the smallest value that is at least as large as this fraction of the values.
fn quantile(mut values: Vec<f64>, fraction: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(((fraction * values.len() as f64).ceil() as usize).max(1) - 1).copied()
}

/// Each metric's key in the JSON output and its label in the table.
const METRICS: [(&str, &str); 8] = [
    ("output_tokens_per_second", "Output tokens/s"),
    ("input_tokens_per_second", "Input tokens/s"),
    ("requests_per_second", "Requests/s"),
    ("first_token_ms_median", "First token, median ms"),
    ("first_token_ms_p99", "First token, p99 ms"),
    ("between_tokens_ms_median", "Between tokens, median ms"),
    ("between_tokens_ms_p99", "Between tokens, p99 ms"),
    ("between_tokens_ms_max", "Between tokens, longest ms"),
];

/// The values in the order of [`METRICS`]. A metric without any samples is `None`.
#[derive(Clone, Copy)]
struct Metrics([Option<f64>; METRICS.len()]);

impl Metrics {
    fn new(rounds: &[Round]) -> Self {
        let rate = |count: fn(&RequestTiming) -> u64| {
            let round_rate =
                |round: &Round| round.outcomes.iter().flatten().map(count).sum::<u64>() as f64 / round.seconds;
            quantile(rounds.iter().map(round_rate).collect(), 0.5)
        };
        let timings = || rounds.iter().flat_map(|round| &round.outcomes).flatten();
        let ttft_ms =
            |fraction| quantile(timings().map(|timing| timing.chunks[0].as_secs_f64() * 1e3).collect(), fraction);
        let itl_ms = |fraction| {
            let pairs = timings().flat_map(|timing| timing.chunks.windows(2));
            quantile(pairs.map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3).collect(), fraction)
        };
        let [output, input, requests] =
            [rate(|timing| timing.output_tokens), rate(|timing| timing.input_tokens), rate(|_| 1)];
        Self([output, input, requests, ttft_ms(0.5), ttft_ms(0.99), itl_ms(0.5), itl_ms(0.99), itl_ms(1.0)])
    }

    /// Divides our metrics by theirs in each round, and takes the median of those ratios. Rounds are paired because the
    /// two servers' runs in one round see about the same background noise.
    fn ratios(ours: &[Round], theirs: &[Round]) -> Self {
        let pairs: Vec<_> = ours.chunks(1).zip(theirs.chunks(1)).map(|(a, b)| (Self::new(a), Self::new(b))).collect();
        Self(std::array::from_fn(|index| {
            let ratios = pairs.iter().filter_map(|(ours, theirs)| Some(ours.0[index]? / theirs.0[index]?));
            quantile(ratios.filter(|ratio| ratio.is_finite()).collect(), 0.5)
        }))
    }
}

impl Serialize for Metrics {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(METRICS.iter().map(|(key, _)| key).zip(self.0))
    }
}

#[derive(Serialize)]
struct Summary {
    url: String,
    requests: usize,
    failed: usize,
    first_failure: Option<String>,
    input_tokens: u64,
    output_tokens: u64,
    #[serde(flatten)]
    metrics: Metrics,
    /// The first server's metrics divided by this server's.
    #[serde(skip_serializing_if = "Option::is_none")]
    ratios: Option<Metrics>,
}

#[derive(Serialize)]
pub struct Report {
    servers: Vec<Summary>,
}

impl Report {
    pub fn new(servers: Vec<(&str, &[Round])>) -> Self {
        let summary = |(index, &(url, rounds)): (usize, &(&str, &[Round]))| {
            let outcomes = || rounds.iter().flat_map(|round| &round.outcomes);
            let failures = || outcomes().filter_map(|outcome| outcome.as_ref().err());
            Summary {
                url: url.into(),
                requests: outcomes().count(),
                failed: failures().count(),
                first_failure: failures().next().map(|error| format!("{error:#}")),
                input_tokens: outcomes().flatten().map(|timing| timing.input_tokens).sum(),
                output_tokens: outcomes().flatten().map(|timing| timing.output_tokens).sum(),
                metrics: Metrics::new(rounds),
                ratios: (index > 0).then(|| Metrics::ratios(servers[0].1, rounds)),
            }
        };
        Self { servers: servers.iter().enumerate().map(summary).collect() }
    }

    /// Fails if any request failed.
    pub fn check(&self) -> Result<()> {
        match self.servers.iter().find_map(|server| Some((server, server.first_failure.as_ref()?))) {
            Some((Summary { url, failed, .. }, cause)) => {
                bail!("{failed} requests to {url} failed; the first: {cause}")
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut columns = Vec::new();
        for (Summary { url, requests, failed, output_tokens, metrics, ratios, .. }, number) in
            self.servers.iter().zip(1..)
        {
            writeln!(out, "{number}: {url}, {requests} requests, {failed} failed, {output_tokens} output tokens")?;
            columns.push((number.to_string(), *metrics, 1));
            columns.extend(ratios.map(|ratios| (format!("1 / {number}"), ratios, 2)));
        }
        write!(out, "\n{:26}", "")?;
        columns.iter().try_for_each(|(title, ..)| write!(out, "{title:>10}"))?;
        for (index, (_, label)) in METRICS.iter().enumerate() {
            write!(out, "\n{label:26}")?;
            for (_, metrics, digits) in &columns {
                write!(out, "{:>10}", metrics.0[index].map_or("-".into(), |value| format!("{value:.digits$}")))?;
            }
        }
        writeln!(out)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn metrics_match_hand_computed_values() {
        let timing = |millis: [u64; 3]| {
            Ok(RequestTiming { chunks: millis.map(Duration::from_millis).into(), input_tokens: 10, output_tokens: 3 })
        };
        let round = |seconds| Round {
            outcomes: vec![timing([125, 250, 500]), timing([500, 1000, 2000]), Err(anyhow::anyhow!("lost"))],
            seconds,
        };
        let (ours, theirs) = ([1.0, 2.0, 4.0].map(round), [3.0, 6.0, 4.0].map(round));
        assert_eq!(Metrics::new(&ours).0, [3.0, 10.0, 1.0, 125.0, 500.0, 250.0, 1000.0, 1000.0].map(Some));
        assert_eq!(Metrics::ratios(&ours, &theirs).0[0], Some(3.0));
        assert!(Report::new(vec![("a", &ours)]).check().unwrap_err().to_string().contains("3 requests to a failed"));
    }
}
