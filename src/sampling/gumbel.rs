//! The draw: the argmax of `logit / temperature + gumbel(seed, choice, position, token)`.

use super::processed_logits::Edited;
use super::top_k_top_p::Survivors;
use crate::backend::{Candidate, Noise};

/// A device's scores are within this of ours, relative to their size plus one.
const DEVICE_ERROR: f64 = 1e-4;

pub struct Draw {
    pub noise: Noise,
    pub temperature: f64,
    /// The best of the candidates.
    pub best: Candidate,
}

impl Draw {
    pub fn among_survivors(&self, survivors: &Survivors, edited: &Edited) -> Candidate {
        match survivors {
            Survivors::Listed(candidates) => self.among(candidates.iter().copied()),
            Survivors::All => self.among_all(edited),
        }
    }

    pub fn among(&self, candidates: impl Iterator<Item = Candidate>) -> Candidate {
        let Self { noise, best, .. } = *self;
        let mut winner = (best, noise.gumbel(best.id));
        for candidate in candidates {
            let (gap, id) = (self.gap(candidate.logit), candidate.id);
            // These bounds spare nearly all logarithms.
            let could_win = gap + Noise::LIMIT >= winner.1 && gap + noise.ceiling([id]) >= winner.1;
            if could_win && id != best.id {
                let score = gap + noise.gumbel(id);
                if score > winner.1 || (score == winner.1 && id < winner.0.id) {
                    winner = (candidate, score);
                }
            }
        }
        winner.0
    }

    /// The untruncated draw. A device only proposes contenders, and the winner counts if no other token could reach its
    /// score.
    fn among_all(&self, edited: &Edited) -> Candidate {
        if edited.is_complete {
            return self.among(edited.proven.iter().copied());
        }
        let proposed = edited.raw.contenders(self.temperature).and_then(|contenders| {
            let (origin, bound) = (f64::from(contenders.origin), f64::from(contenders.bound));
            let winner = self.among(edited.with_raised(&contenders.candidates));
            let score = (f64::from(winner.logit) - origin) / self.temperature + self.noise.gumbel(winner.id);
            (score - DEVICE_ERROR * (1.0 + score.abs() + Noise::LIMIT) > bound).then_some(winner)
        });
        proposed.unwrap_or_else(|| self.among_row(edited))
    }

    /// Skips each run of tokens whose best logit with its best noise would still lose to the shortlist's winner.
    fn among_row(&self, edited: &Edited) -> Candidate {
        const RUN: usize = 16;
        let leader = self.among(edited.proven.iter().copied());
        let bar = self.gap(leader.logit) + self.noise.gumbel(leader.id);
        let runs = edited.logits().chunks(RUN).zip((0..).step_by(RUN)).filter(|&(run, first)| {
            let top = run.iter().fold(f32::NEG_INFINITY, |top, &logit| if logit > top { logit } else { top });
            self.gap(top) + self.noise.ceiling(first..first + RUN as u32) >= bar
        });
        self.among(runs.flat_map(|(run, first)| run.iter().zip(first..).map(|(&logit, id)| Candidate { id, logit })))
    }

    fn gap(&self, logit: f32) -> f64 {
        (f64::from(logit) - f64::from(self.best.logit)) * self.temperature.recip()
    }
}
