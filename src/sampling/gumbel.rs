//! Samples with the Gumbel-max trick: the token is the argmax of the score `logit / temperature + gumbel(seed, choice,
//! position, token)`.

use super::processed_logits::ProcessedLogits;
use super::truncation::{Survivors, Truncated};
use crate::backend::{Candidate, Noise};

/// A bound on the difference between a score on the GPU and on the host, relative to the score's magnitude plus one.
const DEVICE_ERROR: f64 = 1e-4;

pub struct GumbelMax {
    pub noise: Noise,
    pub temperature: f64,
    /// The candidate with the highest logit.
    pub best: Candidate,
}

impl GumbelMax {
    pub fn draw(noise: Noise, truncated: &Truncated, processed: &ProcessedLogits) -> Candidate {
        let gumbel_max = Self { noise, temperature: truncated.temperature, best: truncated.best };
        match &truncated.survivors {
            Survivors::Listed(candidates) => gumbel_max.argmax(candidates.iter().copied()),
            Survivors::All => gumbel_max.draw_untruncated(processed),
        }
    }

    /// Returns the token with the highest score among `candidates` and `self.best`. A tie goes to the lower id.
    pub fn argmax(&self, candidates: impl Iterator<Item = Candidate>) -> Candidate {
        let Self { noise, best, .. } = *self;
        let mut winner = (best, noise.gumbel(best.id));
        for candidate in candidates {
            let (scaled_logit, id) = (self.scaled_logit(candidate.logit), candidate.id);
            // These cheap upper bounds on the noise avoid its logarithms for nearly all candidates.
            let could_win = scaled_logit + Noise::MAX >= winner.1 && scaled_logit + noise.upper_bound([id]) >= winner.1;
            if could_win && id != best.id {
                let score = scaled_logit + noise.gumbel(id);
                if score > winner.1 || (score == winner.1 && id < winner.0.id) {
                    winner = (candidate, score);
                }
            }
        }
        winner.0
    }

    /// Samples from the whole vocabulary. A GPU proposes the tokens with the highest scores, and bounds the scores of
    /// the rest. The host's winner among those is accepted only if it exceeds that bound by more than the GPU's error.
    fn draw_untruncated(&self, processed: &ProcessedLogits) -> Candidate {
        if processed.is_complete {
            return self.argmax(processed.exact_top.iter().copied());
        }
        let from_device = processed.raw.contenders(self.temperature).and_then(|contenders| {
            let (origin, bound) = (f64::from(contenders.origin), f64::from(contenders.bound));
            let winner = self.argmax(processed.with_raised(&contenders.candidates));
            let score = (f64::from(winner.logit) - origin) / self.temperature + self.noise.gumbel(winner.id);
            (score - DEVICE_ERROR * (1.0 + score.abs() + Noise::MAX) > bound).then_some(winner)
        });
        from_device.unwrap_or_else(|| self.draw_from_full_row(processed))
    }

    /// Scans the full row in chunks. A chunk is skipped if its highest logit plus its highest noise would still lose to
    /// the shortlist's winner.
    fn draw_from_full_row(&self, processed: &ProcessedLogits) -> Candidate {
        const CHUNK: usize = 16;
        let leader = self.argmax(processed.exact_top.iter().copied());
        let leader_score = self.scaled_logit(leader.logit) + self.noise.gumbel(leader.id);
        let chunks = processed.logits().chunks(CHUNK).zip((0..).step_by(CHUNK)).filter(|&(chunk, first)| {
            let top = chunk.iter().fold(f32::NEG_INFINITY, |top, &logit| if logit > top { logit } else { top });
            self.scaled_logit(top) + self.noise.upper_bound(first..first + CHUNK as u32) >= leader_score
        });
        let tokens = chunks.flat_map(|(chunk, first)| chunk.iter().zip(first..));
        self.argmax(tokens.map(|(&logit, id)| Candidate { id, logit }))
    }

    /// A score without its noise, relative to the highest logit.
    fn scaled_logit(&self, logit: f32) -> f64 {
        (f64::from(logit) - f64::from(self.best.logit)) * self.temperature.recip()
    }
}
