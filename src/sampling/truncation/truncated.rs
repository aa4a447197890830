//! The results of truncation, and of each of its stages.

use super::survivors::Survivors;
use crate::backend::Candidate;
use crate::sampling::stage::Stage;

/// The distribution that a token is drawn from.
pub struct Truncated {
    pub survivors: Survivors,
    /// The top survivor. Typical-p and XTC can remove the top token of the row.
    pub best: Candidate,
    /// Dynamic temperature can bring this below the greedy threshold. Only one token survives then.
    pub temperature: f64,
}

impl Truncated {
    /// The result for a position that is not sampled.
    pub fn only(token: Candidate, temperature: f64) -> Self {
        Self { survivors: Survivors::Listed(vec![token]), best: token, temperature }
    }
}

/// A set of tokens. Its form depends only on the settings and the logits. Sums round differently in the two forms, so
/// it must not depend on the shortlist's width or on tracing.
#[derive(Clone)]
pub enum Kept {
    /// The tokens whose logit is at least this. `f32::MIN` is the whole row.
    AtLeast(f32),
    /// At least one token, in any order.
    Listed(Vec<Candidate>),
}

/// What one stage has left, for a trace.
pub struct Cut {
    pub stage: Stage,
    pub kept: Kept,
    pub count: usize,
    /// It is 1 until the temperature is applied.
    pub temperature: f64,
    /// The top logit at the time when the temperature was applied.
    pub pivot: f32,
    /// The log-sum-exp of the kept tokens' [scaled](Self::scaled) logits.
    pub log_sum_exp: f64,
}

impl Cut {
    /// A stage that leaves one token.
    pub fn only(stage: Stage, token: Candidate) -> Self {
        let (kept, log_sum_exp) = (Kept::Listed(vec![token]), token.logit.into());
        Self { stage, kept, count: 1, temperature: 1.0, pivot: token.logit, log_sum_exp }
    }

    pub fn keeps(&self, token: Candidate) -> bool {
        match &self.kept {
            Kept::AtLeast(cutoff) => token.logit >= *cutoff,
            Kept::Listed(listed) => listed.iter().any(|kept| kept.id == token.id),
        }
    }

    /// Applies the temperature to a logit's distance from the pivot. That gives the same probabilities as dividing the
    /// logit, but keeps it near its old value.
    pub fn scaled(&self, logit: f32) -> f64 {
        f64::from(self.pivot) + (f64::from(logit) - f64::from(self.pivot)) / self.temperature
    }
}
