//! The draw: the argmax of `logit / temperature + gumbel(seed, choice, position, token)`.

use super::edited::Edited;
use super::truncate::Survivors;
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
        let scale = self.temperature.recip();
        let mut winner = (best, noise.gumbel(best.id));
        for candidate in candidates {
            let gap = (f64::from(candidate.logit) - f64::from(best.logit)) * scale;
            // These bounds spare nearly all logarithms.
            let could_win = gap + Noise::LIMIT >= winner.1 && gap + noise.ceiling(candidate.id) >= winner.1;
            if could_win && candidate.id != best.id {
                let score = gap + noise.gumbel(candidate.id);
                if score > winner.1 || (score == winner.1 && candidate.id < winner.0.id) {
                    winner = (candidate, score);
                }
            }
        }
        winner.0
    }

    /// The untruncated draw. A device only proposes contenders, and the winner counts if no other token could reach its
    /// score.
    fn among_all(&self, edited: &Edited) -> Candidate {
        if let (all, true) = edited.proven() {
            return self.among(all.iter().copied());
        }
        let proposed = edited.contenders(self.temperature).and_then(|(candidates, origin, bound)| {
            let winner = self.among(candidates.into_iter());
            let score = (f64::from(winner.logit) - origin) / self.temperature + self.noise.gumbel(winner.id);
            (score - DEVICE_ERROR * (1.0 + score.abs() + Noise::LIMIT) > bound).then_some(winner)
        });
        proposed.unwrap_or_else(|| self.among(edited.candidates()))
    }
}
