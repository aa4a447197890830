//! Adaptive sampling: the temperature depends on the output's phase, entropy and repetition, and a position whose top
//! token is likely enough is decoded greedily.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::phase::Phase;
use crate::fields::{AtLeast, FieldError, Fields, Must, wire};

const NGRAM_LENGTHS: [usize; 4] = [3, 4, 5, 6];
const FRACTION: RangeInclusive<f64> = 0.0..=1.0;
const UP_TO_TEN: RangeInclusive<f64> = 0.0..=10.0;

wire! {
    /// The config file's `[adaptive]`. Each gate is the top probability at or above which a position is greedy.
    #[derive(Clone, Debug, serde::Serialize)]
    pub struct AdaptiveConfig {
        optional tool_call_max_temperature: f64 = 0.3, UP_TO_TEN;
        optional grammar_temperature_factor: f64 = 0.6, UP_TO_TEN;
        optional tool_call_gate: f64 = 0.80, FRACTION;
        optional thinking_gate: f64 = 0.95, FRACTION;
        optional grammar_gate: f64 = 0.85, FRACTION;
        optional free_text_gate: f64 = 0.90, FRACTION;
        /// A position counts as low-entropy below this many nats.
        optional low_entropy: f64 = 0.5, UP_TO_TEN;
        /// Pairs of a run of consecutive low-entropy positions and the boost that is then added to the temperature. The
        /// longest run that has been reached applies.
        optional boosts: Vec<(usize, f64)> = vec![(8, 0.1), (16, 0.2), (32, 0.3)],
            Must::<Vec<(usize, f64)>>("pairs of a run and a boost from 0 to 10", |pairs| {
                pairs.iter().all(|(_, boost)| UP_TO_TEN.contains(boost))
            });
        /// Pairs of a fraction and a factor. The factor multiplies the temperature when the fraction of distinct
        /// n-grams is below that fraction. The lowest such fraction applies.
        optional multipliers: Vec<(f64, f64)> = vec![(0.15, 1.8), (0.25, 1.4), (0.35, 1.2)],
            Must::<Vec<(f64, f64)>>("pairs of a share and a factor from 0 to 10", |pairs| {
                pairs.iter().all(|(fraction, factor)| FRACTION.contains(fraction) && UP_TO_TEN.contains(factor))
            });
        optional ngram_window: usize = 128, 6..=4096;
        optional ngram_min_tokens: usize = 32, AtLeast(6);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Zone {
    ToolCall,
    Thinking,
    Grammar,
    FreeText,
}

/// What adaptive sampling does at a position. The temperature becomes (`zone_temperature` + `boost`) × `multiplier`.
#[derive(Clone, Copy, Debug, serde::Serialize, schemars::JsonSchema)]
pub struct Adaptation {
    pub zone: Zone,
    pub zone_temperature: f64,
    pub boost: f64,
    pub multiplier: f64,
    /// The top probability at or above which the position is greedy.
    pub threshold: f64,
}

impl Adaptation {
    pub fn temperature(&self) -> f64 {
        (self.zone_temperature + self.boost) * self.multiplier
    }
}

impl Default for AdaptiveConfig {
    fn default() -> Self {
        Self::read(Fields::default()).expect("every key has a default")
    }
}

impl AdaptiveConfig {
    pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
        let config = Self::take(&mut fields)?;
        fields.finish().map(|()| config)
    }

    pub(super) fn adapt(
        &self,
        temperature: f64,
        phase: Phase,
        in_grammar: bool,
        low_entropy_run: usize,
        output: &[u32],
    ) -> Adaptation {
        let (zone, zone_temperature, threshold) = match phase {
            Phase::ToolCall => (Zone::ToolCall, temperature.min(self.tool_call_max_temperature), self.tool_call_gate),
            Phase::Thinking => (Zone::Thinking, temperature, self.thinking_gate),
            Phase::Answer if in_grammar => {
                (Zone::Grammar, temperature * self.grammar_temperature_factor, self.grammar_gate)
            }
            Phase::Answer => (Zone::FreeText, temperature, self.free_text_gate),
        };
        let reached = self.boosts.iter().filter(|(run, _)| low_entropy_run >= *run).max_by_key(|(run, _)| *run);
        let (boost, multiplier) = match zone {
            Zone::ToolCall => (0.0, 1.0),
            _ => (reached.map_or(0.0, |(_, boost)| *boost), self.multiplier(output)),
        };
        Adaptation { zone, zone_temperature, boost, multiplier, threshold }
    }

    /// Returns the factor for the temperature, which depends on how repetitive the recent output is.
    fn multiplier(&self, output: &[u32]) -> f64 {
        if output.len() < self.ngram_min_tokens {
            return 1.0;
        }
        let recent = &output[output.len().saturating_sub(self.ngram_window)..];
        let ngrams = || NGRAM_LENGTHS.into_iter().flat_map(|length| recent.windows(length));
        let distinct_fraction = ngrams().collect::<FxHashSet<_>>().len() as f64 / ngrams().count() as f64;
        let applicable = self.multipliers.iter().filter(|(limit, _)| distinct_fraction < *limit);
        applicable.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(1.0, |(_, factor)| *factor)
    }
}
