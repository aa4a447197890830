//! Makes the trace of a position from what the sampler did there.

use std::sync::Arc;

use strum::VariantArray;

use super::record::{
    DecidedBy, Gate, Remaining, RuleInForce, StageRun, TRACE_CANDIDATES, TopToken, Trace, TracedCandidate,
};
use super::replay::Replay;
use super::token::TraceToken;
use crate::backend::{Candidate, Noise, Summary};
use crate::sampling::adaptive::Adaptation;
use crate::sampling::logprobs::{Distribution, Logprob, rank};
use crate::sampling::params::SamplingParams;
use crate::sampling::penalties::Penalties;
use crate::sampling::phase_tracker::PhaseTracker;
use crate::sampling::processed_logits::ProcessedLogits;
use crate::sampling::stage::Stage;
use crate::sampling::token_mask::TokenMask;
use crate::sampling::truncation::{Cut, Survivors, Truncated};

/// The tokens that are left after each constraint and each truncation stage.
/// The sampler fills this only for a trace.
#[derive(Default)]
pub struct StageLog {
    pub masks: Vec<(Stage, TokenMask)>,
    pub cuts: Vec<Cut>,
}

/// How a position chooses among the tokens that the constraints allow.
#[derive(Clone, Copy)]
pub struct Decision {
    pub by: DecidedBy,
    pub gate: Option<Gate>,
    pub adaptation: Option<Adaptation>,
    /// After the schedule and adaptive sampling.
    pub temperature: f64,
}

/// A position whose token has been chosen, but not yet emitted.
pub struct Position<'a, 'row> {
    pub params: &'a SamplingParams,
    pub phase: &'a PhaseTracker,
    pub penalties: Penalties<'a>,
    pub processed: &'a ProcessedLogits<'row>,
    pub summary: Summary,
    pub raw: &'a Distribution,
    pub decision: Decision,
    pub truncated: &'a Truncated,
    /// The distribution over the survivors of `truncated`.
    pub drawn_from: &'a Distribution,
    pub mirostat_mu: Option<f64>,
    pub noise: Noise,
    pub chosen: Candidate,
}

impl Position<'_, '_> {
    /// The trace gets the phase that is in force before the token. The sampler replaces it if the token opens another.
    pub fn explain(&self, log: &StageLog) -> Trace {
        let (raw_top, final_top) = (self.raw.best(TRACE_CANDIDATES), self.drawn_from.best(TRACE_CANDIDATES));
        let Replay { mut candidates, stages, .. } = self.replay(self.candidates(&raw_top, &final_top), log);
        for candidate in candidates.iter_mut().filter(|candidate| candidate.removed_by.is_none()) {
            let survivor = self.processed.candidate(candidate.token.id);
            candidate.final_logprob = Some(self.drawn_from.logprob(survivor).logprob);
            candidate.final_rank = Some(self.final_rank(survivor, &final_top));
            candidate.noise = (self.decision.by == DecidedBy::Sample).then(|| self.noise.gumbel(survivor.id) as f32);
        }
        let chosen = candidates.iter().find(|candidate| candidate.token.id == self.chosen.id).expect("it is listed");
        let not_run = Stage::VARIANTS.iter().copied().filter(|&stage| stages.iter().all(|run| run.stage != stage));
        let not_run_where = |is_on| Vec::from_iter(not_run.clone().filter(|&stage| self.is_on(stage) == Some(is_on)));
        let top_tokens = |top: &[Logprob]| {
            top.iter().map(|&Logprob { id, logprob }| TopToken { token: self.token(id), logprob }).collect()
        };
        let position = self.penalties.output.len();
        let rules = self.params.schedule.rules_in_force(position, self.phase);
        Trace {
            token: chosen.token.clone(),
            position,
            phase: self.phase.phase(),
            decided_by: self.decision.by,
            gate: self.decision.gate,
            raw_logprob: chosen.raw_logprob,
            raw_rank: chosen.raw_rank,
            // A verdict or a synthetic draft is emitted even if a constraint has removed it.
            final_logprob: chosen.final_logprob.unwrap_or(0.0),
            final_rank: chosen.final_rank.unwrap_or(1),
            stages_skipped: not_run_where(true),
            stages_off: not_run_where(false),
            schedule_rules: rules.into_iter().map(|(rule, sets)| RuleInForce { rule, sets }).collect(),
            adaptive: self.decision.adaptation,
            temperature: self.temperature(),
            entropy: self.summary.entropy as f32,
            bias: self.params.bias_of(self.chosen.id),
            raw_top: top_tokens(&raw_top),
            final_top: top_tokens(&final_top),
            remaining: self.remaining(&stages),
            mirostat_mu: self.mirostat_mu.map(|mu| mu as f32),
            candidates,
            stages,
        }
    }

    fn temperature(&self) -> f64 {
        if self.decision.by == DecidedBy::Greedy { 0.0 } else { self.truncated.temperature }
    }

    /// The model's top token among those that the constraints allow, if it is not among `raw_top`.
    fn best_allowed(&self, raw_top: &[Logprob]) -> Option<u32> {
        let (row, mask) = (self.processed.raw, self.processed.mask);
        if raw_top.iter().any(|top| mask.allows(top.id)) {
            return None;
        }
        let mut logits = row.logits()[..mask.num_valid_ids].to_vec();
        mask.apply(&mut logits);
        Some(row.with_logits(&logits).shortlist(1, 1)?.candidates.first()?.id)
    }

    fn token(&self, id: u32) -> TraceToken {
        TraceToken { id, tokenizer: Arc::clone(&self.params.context.tokenizer) }
    }

    /// The tokens that the trace follows, as they are in the raw row.
    fn candidates(&self, raw_top: &[Logprob], final_top: &[Logprob]) -> Vec<TracedCandidate> {
        let row = self.processed.raw;
        let penalized = self.processed.top_k(TRACE_CANDIDATES).into_iter().map(|candidate| candidate.id);
        let ids = raw_top
            .iter()
            .chain(final_top)
            .map(|top| top.id)
            .chain(penalized)
            .chain([self.chosen.id])
            .chain(self.best_allowed(raw_top));
        let mut listed = Vec::from_iter(ids.map(|id| Candidate { id, logit: row.logit(id) }));
        listed.sort_unstable_by(Candidate::rank);
        listed.dedup();
        let traced = |candidate: Candidate| TracedCandidate {
            token: self.token(candidate.id),
            raw_logit: candidate.logit,
            raw_logprob: self.raw.logprob(candidate).logprob,
            raw_rank: rank(candidate, raw_top, || candidate.rank_in(row.logits())),
            changes: Vec::new(),
            final_logit: candidate.logit,
            removed_by: None,
            final_logprob: None,
            final_rank: None,
            noise: None,
        };
        listed.into_iter().map(traced).collect()
    }

    fn replay(&self, candidates: Vec<TracedCandidate>, log: &StageLog) -> Replay<'_> {
        let mut replay = Replay::new(self.processed.raw, candidates);
        log.masks.iter().for_each(|(stage, mask)| replay.constrain(*stage, self.value(*stage), mask));
        for stage in Stage::VARIANTS.iter().copied().filter(|&stage| self.penalties.runs(stage)) {
            replay.penalize(stage, self.value(stage), &self.penalties.through(stage));
        }
        for cut in &log.cuts {
            let value = if cut.stage == Stage::Temperature { Some(self.temperature()) } else { self.value(cut.stage) };
            replay.cut(value, cut, |id| self.processed.candidate(id));
        }
        replay
    }

    fn final_rank(&self, survivor: Candidate, final_top: &[Logprob]) -> u32 {
        rank(survivor, final_top, || match &self.truncated.survivors {
            Survivors::Listed(listed) => 1 + listed.iter().filter(|other| other.rank(&survivor).is_lt()).count() as u32,
            Survivors::All => survivor.rank_in(self.processed.logits()),
        })
    }

    /// The stage's main setting at this position, if it has one and is on.
    fn value(&self, stage: Stage) -> Option<f64> {
        let params = self.params;
        let count = match stage {
            Stage::MinTokens => Some(params.min_tokens).filter(|&count| count > 0),
            Stage::MinThinkingTokens => Some(params.min_thinking_tokens).filter(|&count| count > 0),
            Stage::ThinkingTokenBudget => params.thinking_token_budget,
            _ => return stage.setting(self.penalties.settings),
        };
        count.map(|count| count as f64)
    }

    /// Whether the request turns a stage on. `None` for a stage that no field of its own controls.
    fn is_on(&self, stage: Stage) -> Option<bool> {
        let params = self.params;
        Some(match stage {
            Stage::Tokenizer | Stage::ToolChoice | Stage::Greedy | Stage::Given => return None,
            Stage::Grammar => params.grammar.is_some(),
            Stage::AllowedTokenIds => params.allowed_tokens.is_some(),
            Stage::BannedTokenIds | Stage::BanEosToken => params.bans.iter().any(|(cause, _)| *cause == stage),
            Stage::BadWords => !params.bad_words.is_empty(),
            Stage::LogitBias => !params.logit_bias.is_empty(),
            Stage::Temperature => true,
            _ => self.value(stage).is_some(),
        })
    }

    fn remaining(&self, stages: &[StageRun]) -> Remaining {
        let is_sampled = self.decision.by == DecidedBy::Sample;
        let num_finite = if is_sampled { self.processed.candidates().count() } else { 1 };
        let cuts = || stages.iter().filter(|run| is_sampled && run.stage != Stage::Temperature);
        let after = |stage| {
            cuts().filter(|run| run.stage <= stage).map(|run| run.remaining as usize).fold(num_finite, usize::min)
        };
        let if_run = |stage| cuts().find(|run| run.stage == stage).map(|run| run.remaining);
        Remaining {
            constraints: self.processed.mask.num_allowed,
            top_n_sigma: after(Stage::TopNSigma),
            top_k: after(Stage::TopK),
            typical_p: if_run(Stage::TypicalP),
            top_p: after(Stage::TopP),
            min_p: after(Stage::MinP),
            top_a: if_run(Stage::TopA),
            xtc: if_run(Stage::Xtc),
            mirostat: if_run(Stage::Mirostat),
        }
    }
}
