//! The repetition, presence, frequency, LZ and DRY penalties and `logit_bias`, as sparse adjustments to the logits.

mod dry;
mod lz;

use rustc_hash::FxHashMap;

use super::settings::Settings;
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

pub struct LogitAdjustments {
    by_token: FxHashMap<u32, Adjustment>,
    repetition_penalty: f64,
}

impl LogitAdjustments {
    /// `tokens` holds the prompt and the output. `is_structured` turns LZ and DRY off, because text under a grammar or
    /// in a tool call has to repeat itself.
    pub fn new(
        settings: &Settings,
        bias: &[(u32, f64)],
        tokens: &[u32],
        output: &[u32],
        is_structured: bool,
        tokenizer: &Tokenizer,
    ) -> Self {
        let mut adjustments = Self { by_token: FxHashMap::default(), repetition_penalty: settings.repetition_penalty };
        let window = settings.repetition_penalty_window;
        if settings.repetition_penalty != 1.0 {
            adjustments.by_token.reserve(last(tokens, window).len().min(4096));
            last(tokens, window).iter().for_each(|&id| adjustments.entry(id).is_repeated = true);
        }
        if settings.presence_penalty != 0.0 || settings.frequency_penalty != 0.0 {
            for &id in last(output, window) {
                let adjustment = adjustments.entry(id);
                let presence =
                    if std::mem::replace(&mut adjustment.is_present, true) { 0.0 } else { settings.presence_penalty };
                adjustment.shift -= presence + settings.frequency_penalty;
            }
        }
        if settings.lz_penalty != 0.0 && !is_structured {
            lz::penalties(output, settings.lz_penalty).for_each(|(id, penalty)| adjustments.entry(id).shift -= penalty);
        }
        if settings.dry_multiplier != 0.0 && !is_structured {
            dry::penalties(last(tokens, settings.dry_window), settings, tokenizer)
                .for_each(|(id, penalty)| adjustments.entry(id).shift -= penalty);
        }
        bias.iter().for_each(|&(id, bias)| adjustments.entry(id).shift += bias);
        adjustments
    }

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
        self.by_token.get(&id).map_or(logit, |adjustment| self.adjusted(adjustment, logit))
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for (&id, adjustment) in &self.by_token {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = self.adjusted(adjustment, *logit);
            }
        }
    }

    /// Applies an adjustment. The result is clamped, so that a finite logit stays finite.
    fn adjusted(&self, adjustment: &Adjustment, logit: f32) -> f32 {
        let scaled = match f64::from(logit) {
            f64::NEG_INFINITY => return logit,
            logit if !adjustment.is_repeated => logit,
            logit if logit > 0.0 => logit / self.repetition_penalty,
            logit => logit * self.repetition_penalty,
        };
        ((scaled + adjustment.shift) as f32).clamp(f32::MIN, f32::MAX)
    }
}

/// A `window` of 0 means all tokens.
fn last(tokens: &[u32], window: usize) -> &[u32] {
    if window == 0 { tokens } else { &tokens[tokens.len().saturating_sub(window)..] }
}
