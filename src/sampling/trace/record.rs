//! The record of why a token was chosen.
//!
//! Trace files store these types, so any change but a further key needs a new version of their format.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::token::TraceToken;
use crate::backend::allocator::list_bytes;
use crate::sampling::adaptive::Adaptation;
use crate::sampling::phase::Phase;
use crate::sampling::stage::Stage;

/// How many top tokens a trace lists.
pub const TRACE_CANDIDATES: usize = 5;

/// A record of why a token was chosen.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Trace {
    #[serde(flatten)]
    pub token: TraceToken,
    pub position: usize,
    pub phase: Phase,
    pub decided_by: DecidedBy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    pub raw_logprob: f32,
    pub raw_rank: u32,
    pub final_logprob: f32,
    pub final_rank: u32,
    /// The chosen token, and the top five of the raw row, of the row after penalties and bias, and of the distribution
    /// that was drawn from. The top raw token that the constraints allow is among them too. They are in the order of
    /// their raw ranks.
    pub candidates: Vec<TracedCandidate>,
    /// The stages that ran, in their order.
    pub stages: Vec<StageRun>,
    /// The stages that are turned on, but did not run at this position.
    pub stages_skipped: Vec<Stage>,
    pub stages_off: Vec<Stage>,
    /// The rules that decide a setting at this position.
    pub schedule_rules: Vec<RuleInForce>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adaptive: Option<Adaptation>,
    pub temperature: f64,
    pub entropy: f32,
    /// The `logit_bias` of the chosen token.
    pub bias: f64,
    pub raw_top: Vec<TopToken>,
    pub final_top: Vec<TopToken>,
    pub remaining: Remaining,
    /// Mirostat's bound on the surprise at this position, in bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirostat_mu: Option<f32>,
}

impl Trace {
    /// The least heap memory that a trace usually has.
    pub const MIN_HEAP_BYTES: usize = TRACE_CANDIDATES * (size_of::<TracedCandidate>() + size_of::<TopToken>());

    pub fn heap_bytes(&self) -> usize {
        let changes = self.candidates.iter().map(|candidate| list_bytes(&candidate.changes));
        let fields = self.schedule_rules.iter().map(|rule| list_bytes(&rule.sets));
        let lists = [
            list_bytes(&self.candidates),
            list_bytes(&self.stages),
            list_bytes(&self.stages_skipped),
            list_bytes(&self.stages_off),
            list_bytes(&self.schedule_rules),
            list_bytes(&self.raw_top),
            list_bytes(&self.final_top),
        ];
        changes.chain(fields).chain(lists).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DecidedBy {
    Sample,
    Greedy,
    Gate,
    Forced,
}

/// The gate that made a position greedy.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Gate {
    pub name: GateName,
    pub top_probability: f32,
    pub threshold: f64,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GateName {
    /// The top probability of the raw row has reached the threshold.
    AdaptiveSampling,
    /// The top probability after penalties and bias is below the threshold.
    GreedyThreshold,
}

/// One token's way through the stages.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TracedCandidate {
    #[serde(flatten)]
    pub token: TraceToken,
    pub raw_logit: f32,
    pub raw_logprob: f32,
    /// Ranks start at 1.
    pub raw_rank: u32,
    pub changes: Vec<LogitChange>,
    /// The raw logit plus the changes. For a token that was removed, it is the logit at that stage.
    pub final_logit: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removed_by: Option<Stage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_logprob: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_rank: Option<u32>,
    /// The draw takes the token with the highest sum of its final logit and this Gumbel noise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise: Option<f32>,
}

/// What a stage added to a logit. The temperature leaves the top logit as it is, and divides the others' distances
/// from it.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct LogitChange {
    pub stage: Stage,
    pub delta: f32,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct StageRun {
    pub stage: Stage,
    /// The stage's main setting at this position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    /// How many tokens the stage left.
    pub remaining: u32,
    /// A token's logprob after the stage is its logit then, minus this.
    pub log_sum_exp: f32,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RuleInForce {
    /// Such as `sampling_schedule[0]` or `greedy_first_token`.
    pub rule: Arc<str>,
    /// The settings that the rule gives, and that no later rule replaces.
    pub sets: Vec<&'static str>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TopToken {
    #[serde(flatten)]
    pub token: TraceToken,
    pub logprob: f32,
}

/// How many tokens remained after each stage. At a position that is not sampled, all but `constraints` are 1. The
/// optional stages are listed only where they ran.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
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
