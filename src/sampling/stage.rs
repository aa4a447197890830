//! The stages of the pipeline, by the names that traces and errors give them.

use schemars::JsonSchema;
use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use super::settings::Settings;

/// A stage that can remove a token or change its logit. They are declared in the order in which they run, except that
/// `temperature_last` moves the temperature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema, IntoStaticStr, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    /// Removes the ids that the model has and its tokenizer lacks.
    Tokenizer,
    Grammar,
    AllowedTokenIds,
    BannedTokenIds,
    BanEosToken,
    /// Under `tool_choice: "none"`, removes the token that opens a call.
    ToolChoice,
    BadWords,
    MinTokens,
    ThinkingTokenBudget,
    MinThinkingTokens,
    RepetitionPenalty,
    PresencePenalty,
    FrequencyPenalty,
    LzPenalty,
    Dry,
    LogitBias,
    /// Keeps only the top token, at temperature 0 or when a gate has fired.
    Greedy,
    TopNSigma,
    Temperature,
    TopK,
    TypicalP,
    TopP,
    MinP,
    TopA,
    Xtc,
    Mirostat,
    /// Replaces the choice with a given token: one of `output_prefix_ids`, a reranker's verdict, or a draft under
    /// synthetic acceptance.
    Given,
}

impl Stage {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// For a penalty or a cut that `settings` turn on, returns the value of its main setting.
    pub fn setting(self, settings: &Settings) -> Option<f64> {
        let (value, off) = match self {
            Self::RepetitionPenalty => (settings.repetition_penalty, 1.0),
            Self::PresencePenalty => (settings.presence_penalty, 0.0),
            Self::FrequencyPenalty => (settings.frequency_penalty, 0.0),
            Self::LzPenalty => (settings.lz_penalty, 0.0),
            Self::Dry => (settings.dry_multiplier, 0.0),
            Self::TopNSigma => (settings.top_n_sigma, 0.0),
            Self::TopK => (settings.top_k()? as f64, 0.0),
            Self::TypicalP => (settings.typical_p, 1.0),
            Self::TopP => (settings.top_p, 1.0),
            Self::MinP => (settings.min_p, 0.0),
            Self::TopA => (settings.top_a, 0.0),
            Self::Xtc => return (settings.xtc_probability > 0.0).then_some(settings.xtc_threshold),
            Self::Mirostat => return (settings.mirostat != 0).then_some(settings.mirostat_tau),
            _ => return None,
        };
        (value != off).then_some(value)
    }
}
