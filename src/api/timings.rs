//! The speed of a response, in the shape of llama-server's `timings`.

use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;

use super::usage::Usage;

/// The counts are those of all choices together.
#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct Timings {
    /// The prompt's tokens that came from the cache.
    cache_n: usize,
    /// The prompt's tokens that were computed.
    prompt_n: usize,
    /// From the request's first step to its first token.
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    /// From the first token to the latest. The two rates leave out each choice's first token.
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    draft_n: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    draft_n_accepted: Option<usize>,
}

impl Timings {
    /// Returns the milliseconds, the milliseconds for a token, and the tokens in a second.
    fn rates(tokens: usize, time: Duration) -> [f64; 3] {
        let (tokens, milliseconds) = (tokens as f64, time.as_secs_f64() * 1e3);
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        [milliseconds, ratio(milliseconds, tokens), ratio(tokens * 1e3, milliseconds)]
    }
}

/// Records when a request's outputs arrive.
#[derive(Default)]
pub struct Stopwatch {
    /// The arrivals of the first output and of the latest.
    arrivals: Option<[Instant; 2]>,
    first_tokens: usize,
}

impl Stopwatch {
    pub fn record(&mut self, has_first_token: bool) {
        let now = Instant::now();
        self.arrivals = Some([self.arrivals.map_or(now, |[first, _]| first), now]);
        self.first_tokens += usize::from(has_first_token);
    }

    pub fn timings(&self, usage: Usage, prefill_time: Duration) -> Timings {
        let (prompt_n, drafts) = (usage.prompt - usage.cached, usage.accepted_drafts + usage.rejected_drafts);
        let [prompt_ms, prompt_per_token_ms, prompt_per_second] = Timings::rates(prompt_n, prefill_time);
        let decode_time = self.arrivals.map_or(Duration::ZERO, |[first, latest]| latest - first);
        let [predicted_ms, predicted_per_token_ms, predicted_per_second] =
            Timings::rates(usage.completion - self.first_tokens, decode_time);
        Timings {
            cache_n: usage.cached,
            prompt_n,
            prompt_ms,
            prompt_per_token_ms,
            prompt_per_second,
            predicted_n: usage.completion,
            predicted_ms,
            predicted_per_token_ms,
            predicted_per_second,
            draft_n: (drafts > 0).then_some(drafts),
            draft_n_accepted: (drafts > 0).then_some(usage.accepted_drafts),
        }
    }
}
