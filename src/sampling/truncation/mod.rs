//! The temperature and the truncation stages, in their order: top-n-sigma, temperature, top-k, typical-p, top-p, min-p,
//! top-a and XTC. Each stage sees only the tokens that the previous stage kept, renormalised. `temperature_last` moves
//! the temperature to the end, and Mirostat replaces all the other stages.

mod candidates;
mod mirostat;
mod survivors;
mod truncated;

use candidates::Candidates;
pub use mirostat::Mirostat;
pub use survivors::{Survivors, UNIT_WEIGHT, total_weight};
pub use truncated::{Cut, Truncated};

use super::processed_logits::ProcessedLogits;
use super::settings::Settings;
use super::stage::Stage;
use crate::backend::{Candidate, Noise};

/// XTC's coin is the uniform number of this id, which no token has.
const XTC_COIN: u32 = u32::MAX;

pub struct Truncation<'a> {
    pub processed: &'a ProcessedLogits<'a>,
    pub settings: &'a Settings,
    pub temperature: f64,
    pub best: Candidate,
    pub noise: Noise,
    pub mirostat: Mirostat,
}

impl Truncation<'_> {
    /// Applies all stages that are on. `log` gets what each has left, which does not change the survivors.
    pub fn run(&self, mut log: Option<&mut Vec<Cut>>) -> Truncated {
        let Self { processed, settings, .. } = *self;
        let (mut candidates, mu) = (Candidates::all(processed, self.best), self.mirostat.mu(settings));
        // Top-p may skip the tokens that min-p will drop, unless its own count is wanted.
        let later_min_p = if log.is_some() { 0.0 } else { settings.min_p };
        for &stage in self.order() {
            match (stage, stage.setting(settings)) {
                (Stage::Temperature, _) => {
                    candidates.set_temperature(self.temperature, settings.dynatemp_range, settings.dynatemp_exponent);
                }
                (Stage::TopNSigma, Some(deviations)) => candidates.top_n_sigma(deviations),
                (Stage::TopK, Some(count)) => candidates.top_k(count as usize),
                (Stage::TypicalP, Some(share)) => candidates.typical_p(share),
                (Stage::TopP, Some(share)) => candidates.top_p(share, later_min_p),
                (Stage::MinP, Some(ratio)) => candidates.min_p(ratio),
                (Stage::TopA, Some(factor)) => candidates.top_a(factor),
                (Stage::Xtc, Some(threshold)) if self.noise.uniform(XTC_COIN) < settings.xtc_probability => {
                    candidates.xtc(threshold);
                }
                (Stage::Mirostat, _) if let Some(mu) = mu => candidates.mirostat(mu),
                _ => continue,
            }
            log.iter_mut().for_each(|log| log.push(candidates.cut(stage)));
        }
        candidates.finish()
    }

    fn order(&self) -> &'static [Stage] {
        use Stage::{MinP, Mirostat, Temperature, TopA, TopK, TopNSigma, TopP, TypicalP, Xtc};
        match self.settings {
            Settings { mirostat: 1.., .. } => &[Temperature, Mirostat],
            Settings { temperature_last: true, .. } => &[TopNSigma, TopK, TypicalP, TopP, MinP, TopA, Xtc, Temperature],
            _ => &[TopNSigma, Temperature, TopK, TypicalP, TopP, MinP, TopA, Xtc],
        }
    }
}
