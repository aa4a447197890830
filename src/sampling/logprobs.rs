//! The logprobs that the pipeline reports about a position.

use schemars::JsonSchema;
use serde::Serialize;

use super::SamplingError;
use super::processed_logits::{ProcessedLogits, keep_top_k};
use super::truncation::{Survivors, UNIT_WEIGHT, total_weight};
use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::backend::{Candidate, LogitsRow, Summary};

/// Replaces minus infinity, which JSON cannot represent.
const MIN_LOGPROB: f64 = -9999.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Logprob {
    pub id: u32,
    pub logprob: f32,
}

/// A token's logprob, and the top logprobs at its position.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub token: Logprob,
    /// The top tokens, followed by one entry for each of the tokens that the request has named.
    pub top: Vec<Logprob>,
    /// The token's place among all tokens, from 1. It is 0 unless [`Self::with_rank`] has set it.
    pub rank: u32,
}

impl TokenLogprobs {
    /// The memory that a value with `count` top logprobs takes, allowing for a `Vec` of them that doubles as it grows.
    pub fn bytes(count: usize) -> usize {
        2 * size_of::<Self>() + if count > 0 { count * size_of::<Logprob>() + BLOCK_OVERHEAD } else { 0 }
    }

    /// `count` is the number of top tokens. The full row is read only if the token is not among them.
    pub fn with_rank(self, row: LogitsRow, count: usize) -> Self {
        let token = Candidate { id: self.token.id, logit: row.logit(self.token.id) };
        let top = &self.top[..count.min(self.top.len())];
        Self { rank: rank(token, top, || token.rank_in(row.logits())), ..self }
    }

    /// Computes a prompt token's logprobs, with the same arithmetic as for a generated token, so that the bits match.
    pub fn of_prompt_token(row: LogitsRow, id: u32, count: usize, named: &[u32]) -> Result<Self, SamplingError> {
        let shortlist = row.shortlist(count, count).ok_or(SamplingError::NotFinite)?.candidates;
        let summary = row.summary(shortlist.first().ok_or(SamplingError::NotFinite)?.logit);
        let with_logit = |id| Candidate { id, logit: row.logit(id) };
        Ok(Distribution::raw(&shortlist, summary).logprobs(
            with_logit(id),
            count,
            named.iter().copied().map(with_logit),
        ))
    }
}

/// A token's rank, from 1. `search` is called only if the token is not among the `top` ones.
pub fn rank(token: Candidate, top: &[Logprob], search: impl FnOnce() -> u32) -> u32 {
    top.iter().position(|entry| entry.id == token.id).map_or_else(search, |index| index as u32 + 1)
}

/// A softmax distribution, in which `logprob = (logit - origin) / temperature - log_mass`.
pub struct Distribution {
    /// The top tokens, best first.
    best: Vec<Candidate>,
    origin: f64,
    temperature: f64,
    log_mass: f64,
}

impl Distribution {
    /// The model's own distribution, at temperature 1.
    pub fn raw(shortlist: &[Candidate], summary: Summary) -> Self {
        Self { best: shortlist.to_vec(), origin: 0.0, temperature: 1.0, log_mass: summary.log_sum_exp }
    }

    /// The distribution over `survivors` at `temperature`, with its top `count` tokens.
    pub fn processed(
        survivors: &Survivors,
        processed: &ProcessedLogits,
        best: Candidate,
        temperature: f64,
        count: usize,
    ) -> Self {
        let (mut listed, mass) = match survivors {
            Survivors::Listed(listed) => (listed.clone(), total_weight(listed, best, temperature) as f64 / UNIT_WEIGHT),
            Survivors::All => (processed.top_k(count), processed.mass(best, temperature, f32::MIN)),
        };
        keep_top_k(&mut listed, count);
        listed.sort_unstable_by(Candidate::rank);
        Self { best: listed, origin: best.logit.into(), temperature, log_mass: libm::log(mass) }
    }

    /// The distribution over `candidates`, which must be sorted best first. It lists no top tokens.
    pub fn renormalized(candidates: &[Candidate], processed: &ProcessedLogits, temperature: f64) -> Self {
        let logits: Vec<f32> = candidates.iter().map(|candidate| candidate.logit).collect();
        let mass = processed.raw.with_logits(&logits).mass(logits[0], temperature as f32, f32::MIN);
        Self { best: Vec::new(), origin: logits[0].into(), temperature, log_mass: libm::log(mass) }
    }

    pub fn logprob(&self, Candidate { id, logit }: Candidate) -> Logprob {
        let logprob = (f64::from(logit) - self.origin) / self.temperature - self.log_mass;
        Logprob { id, logprob: logprob.clamp(MIN_LOGPROB, 0.0) as f32 }
    }

    pub fn best(&self, count: usize) -> Vec<Logprob> {
        self.best.iter().take(count).map(|&candidate| self.logprob(candidate)).collect()
    }

    pub fn logprobs(&self, token: Candidate, count: usize, named: impl Iterator<Item = Candidate>) -> TokenLogprobs {
        let top = self.best.iter().take(count).copied().chain(named).map(|candidate| self.logprob(candidate));
        TokenLogprobs { token: self.logprob(token), top: top.collect(), rank: 0 }
    }
}
