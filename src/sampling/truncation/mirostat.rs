//! The state of Mirostat 2 (Basu et al., arXiv 2007.14966): a bound μ on the surprise of a token, in bits. Feedback from
//! each emitted token steers it, so that the mean surprise approaches τ.

use std::f64::consts::LN_2;

use super::survivors::scaled_gap;
use super::{Survivors, Truncated, UNIT_WEIGHT, total_weight};
use crate::backend::Candidate;
use crate::sampling::settings::Settings;

/// It holds μ from the first position at which Mirostat is on.
#[derive(Clone, Copy, Default)]
pub struct Mirostat(Option<f64>);

impl Mirostat {
    /// Returns `None` at a position where Mirostat is off.
    pub fn mu(self, settings: &Settings) -> Option<f64> {
        (settings.mirostat != 0).then(|| self.0.unwrap_or(2.0 * settings.mirostat_tau))
    }

    /// Learns from the token that was drawn. A greedy or forced token has a surprise of 0.
    pub fn update(&mut self, settings: &Settings, truncated: &Truncated, drawn: Candidate) {
        let (Some(mu), Survivors::Listed(kept)) = (self.mu(settings), &truncated.survivors) else { return };
        let Truncated { best, temperature, .. } = *truncated;
        let log_mass = || libm::log(total_weight(kept, best, temperature) as f64 / UNIT_WEIGHT);
        let surprise = if kept.len() == 1 { 0.0 } else { (log_mass() - scaled_gap(&drawn, best, temperature)) / LN_2 };
        self.0 = Some(mu - settings.mirostat_eta * (surprise - settings.mirostat_tau));
    }
}
