//! The draw: the argmax of `logit / temperature + gumbel(seed, choice, position, token)`.

use std::f64::consts::LN_2;

use crate::backend::Candidate;

/// 2^64 divided by the golden ratio. It spreads neighbouring inputs before they are mixed.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
const UNIFORM_BITS: u32 = 52;
/// No noise reaches this.
const NOISE_LIMIT: f64 = (UNIFORM_BITS + 2) as f64 * LN_2;

/// The finaliser of SplitMix64: a bijection in which every input bit reaches every output bit.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn absorb(key: u64, value: u64) -> u64 {
    mix(key ^ value.wrapping_add(1).wrapping_mul(SPREAD))
}

/// The noise of one position. It has no state, so nothing that happened before can change it.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    /// `position` counts the prompt too. A negative seed is taken in two's complement.
    pub fn new(seed: i128, choice: usize, position: usize) -> Self {
        Self([seed as u64, choice as u64, position as u64].into_iter().fold(SPREAD, absorb))
    }

    fn bits(self, id: u32) -> u64 {
        absorb(self.0, id.into())
    }

    pub fn gumbel(self, id: u32) -> f64 {
        let uniform = ((self.bits(id) >> (64 - UNIFORM_BITS)) as f64 + 0.5) / (1u64 << UNIFORM_BITS) as f64;
        -(-uniform.ln()).ln()
    }

    /// `best` is the best of the candidates.
    pub fn draw(self, best: Candidate, candidates: impl Iterator<Item = Candidate>, temperature: f64) -> Candidate {
        let scale = temperature.recip();
        let mut winner = (best, self.gumbel(best.id));
        for candidate in candidates {
            let gap = (f64::from(candidate.logit) - f64::from(best.logit)) * scale;
            // The noise is below -ln(1 - uniform), which the uniform's leading ones bound. That spares nearly all logarithms.
            let could_win = gap + NOISE_LIMIT >= winner.1
                && gap + f64::from(self.bits(candidate.id).leading_ones() + 1) * LN_2 >= winner.1;
            if could_win && candidate.id != best.id {
                let score = gap + self.gumbel(candidate.id);
                if score > winner.1 || (score == winner.1 && candidate.id < winner.0.id) {
                    winner = (candidate, score);
                }
            }
        }
        winner.0
    }
}
