//! The result of truncation.

use super::survivors::Survivors;
use crate::backend::Candidate;
use crate::sampling::processed_logits::ProcessedLogits;

/// How many tokens remained after each stage. At a position that is not sampled, truncation leaves one token. The
/// optional stages are listed only where they ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, schemars::JsonSchema)]
pub struct Remaining {
    pub constraints: usize,
    pub top_n_sigma: usize,
    pub top_k: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub typical_p: Option<u32>,
    pub top_p: usize,
    pub min_p: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_a: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xtc: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirostat: Option<u32>,
}

impl Remaining {
    /// The counts if the stages that are always listed all leave `count` tokens.
    pub fn uniform(processed: &ProcessedLogits, count: usize) -> Self {
        let constraints = processed.mask.num_allowed;
        Self { constraints, top_n_sigma: count, top_k: count, top_p: count, min_p: count, ..Self::default() }
    }
}

/// The distribution that a token is drawn from.
pub struct Truncated {
    pub survivors: Survivors,
    /// The top survivor. Typical-p and XTC can remove the top token of the row.
    pub best: Candidate,
    /// Dynamic temperature can bring this below the greedy threshold. Only one token survives then.
    pub temperature: f64,
    /// The counts are all 0 unless they were asked for.
    pub remaining: Remaining,
}
