//! The repetition, presence, frequency, LZ and DRY penalties and `logit_bias`, as sparse adjustments to the logits.

mod dry;
mod lz;

use rustc_hash::FxHashMap;

use super::settings::Settings;
use super::stage::Stage;
use crate::text::Tokenizer;

#[derive(Clone, Copy, Default)]
struct Adjustment {
    /// Whether the repetition penalty applies to the token.
    is_repeated: bool,
    /// Whether `shift` includes the presence penalty already.
    is_present: bool,
    /// The sum of the additive penalties and the bias, which is added after the repetition penalty.
    shift: f64,
}

/// What the penalties and the bias of one position depend on.
#[derive(Clone, Copy)]
pub struct Penalties<'a> {
    pub settings: &'a Settings,
    pub bias: &'a [(u32, f64)],
    /// The prompt and the output.
    pub tokens: &'a [u32],
    pub output: &'a [u32],
    /// It turns LZ and DRY off, because text under a grammar or in a tool call has to repeat itself.
    pub is_structured: bool,
    pub tokenizer: &'a Tokenizer,
}

impl Penalties<'_> {
    /// Whether `stage` is a penalty or the bias, and applies at this position.
    pub fn runs(&self, stage: Stage) -> bool {
        let is_on = stage.setting(self.settings).is_some();
        match stage {
            Stage::RepetitionPenalty | Stage::PresencePenalty | Stage::FrequencyPenalty => is_on,
            Stage::LzPenalty | Stage::Dry => is_on && !self.is_structured,
            Stage::LogitBias => !self.bias.is_empty(),
            _ => false,
        }
    }

    pub fn all(&self) -> LogitAdjustments {
        self.through(Stage::LogitBias)
    }

    /// The adjustments of `last_stage` and the stages before it.
    pub fn through(&self, last_stage: Stage) -> LogitAdjustments {
        let Self { settings, bias, tokens, output, tokenizer, .. } = *self;
        let runs = |stage| stage <= last_stage && self.runs(stage);
        let mut adjustments =
            LogitAdjustments { by_token: FxHashMap::default(), repetition_penalty: settings.repetition_penalty };
        let window = settings.repetition_penalty_window;
        if runs(Stage::RepetitionPenalty) {
            adjustments.by_token.reserve(last(tokens, window).len().min(4096));
            last(tokens, window).iter().for_each(|&id| adjustments.entry(id).is_repeated = true);
        }
        if runs(Stage::PresencePenalty) || runs(Stage::FrequencyPenalty) {
            let frequency = if runs(Stage::FrequencyPenalty) { settings.frequency_penalty } else { 0.0 };
            for &id in last(output, window) {
                let adjustment = adjustments.entry(id);
                let presence =
                    if std::mem::replace(&mut adjustment.is_present, true) { 0.0 } else { settings.presence_penalty };
                adjustment.shift -= presence + frequency;
            }
        }
        if runs(Stage::LzPenalty) {
            lz::penalties(output, settings.lz_penalty).for_each(|(id, penalty)| adjustments.entry(id).shift -= penalty);
        }
        if runs(Stage::Dry) {
            dry::penalties(last(tokens, settings.dry_window), settings, tokenizer)
                .for_each(|(id, penalty)| adjustments.entry(id).shift -= penalty);
        }
        if runs(Stage::LogitBias) {
            bias.iter().for_each(|&(id, bias)| adjustments.entry(id).shift += bias);
        }
        adjustments
    }
}

pub struct LogitAdjustments {
    by_token: FxHashMap<u32, Adjustment>,
    repetition_penalty: f64,
}

impl LogitAdjustments {
    fn entry(&mut self, id: u32) -> &mut Adjustment {
        self.by_token.entry(id).or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.by_token.is_empty()
    }

    /// Whether the adjustment may increase the token's logit, so that a bound on the raw logits does not hold for it.
    pub fn may_raise(&self, id: u32) -> bool {
        self.by_token.get(&id).is_some_and(|adjustment| self.raises(adjustment))
    }

    /// The tokens whose logits may increase.
    pub fn raised(&self) -> impl Iterator<Item = u32> {
        self.by_token.iter().filter(|(_, adjustment)| self.raises(adjustment)).map(|(&id, _)| id)
    }

    fn raises(&self, adjustment: &Adjustment) -> bool {
        adjustment.shift > 0.0 || (adjustment.is_repeated && self.repetition_penalty < 1.0)
    }

    pub fn adjust(&self, id: u32, logit: f32) -> f32 {
        self.by_token.get(&id).map_or(logit, |adjustment| self.adjusted(adjustment, logit) as f32)
    }

    /// The result of [`Self::adjust`] before it is rounded to f32.
    pub fn unrounded(&self, id: u32, logit: f32) -> f64 {
        self.by_token.get(&id).map_or(logit.into(), |adjustment| self.adjusted(adjustment, logit))
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for (&id, adjustment) in &self.by_token {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = self.adjusted(adjustment, *logit) as f32;
            }
        }
    }

    /// Applies an adjustment. The result is clamped, so that a finite logit stays finite.
    fn adjusted(&self, adjustment: &Adjustment, logit: f32) -> f64 {
        let scaled = match f64::from(logit) {
            f64::NEG_INFINITY => return f64::NEG_INFINITY,
            logit if !adjustment.is_repeated => logit,
            logit if logit > 0.0 => logit / self.repetition_penalty,
            logit => logit * self.repetition_penalty,
        };
        (scaled + adjustment.shift).clamp(f32::MIN.into(), f32::MAX.into())
    }
}

/// A `window` of 0 means all tokens.
fn last(tokens: &[u32], window: usize) -> &[u32] {
    if window == 0 { tokens } else { &tokens[tokens.len().saturating_sub(window)..] }
}
