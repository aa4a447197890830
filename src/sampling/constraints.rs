//! Computes the token mask of a position from the grammar, `allowed_token_ids`, the bans, `bad_words`, `min_tokens`
//! and the thinking limits.

use llguidance::toktrie::SimpleVob;

use super::grammar_state::GrammarState;
use super::phase_tracker::PhaseTracker;
use super::stage::Stage;
use super::token_mask::TokenMask;
use super::{Phase, SamplingContext, SamplingError, SamplingParams};
use crate::text::Marker;

/// Returns the tokens that are allowed next, or `None` if the grammar is complete. `tokens` holds the prompt and the
/// output, and `position` is the length of the output. `log` gets the mask after each constraint that applies.
pub fn token_mask(
    params: &SamplingParams,
    state: &mut GrammarState,
    phase: &PhaseTracker,
    tokens: &[u32],
    position: usize,
    mut log: Option<&mut Vec<(Stage, TokenMask)>>,
) -> Result<Option<TokenMask>, SamplingError> {
    let context = &params.context;
    let mut mask = TokenMask::unconstrained(context);
    // The constraints that removed a token, for the error message if none is left.
    let mut causes = Vec::new();
    let mut record = |stage: Stage, removed: usize, mask: &TokenMask| {
        causes.extend((removed > 0 && stage != Stage::Tokenizer).then_some(stage));
        log.iter_mut().for_each(|log| log.push((stage, mask.clone())));
    };
    let eos_tokens = || context.eos_token_ids.iter().copied();
    let thinking = context.format.thinking.as_ref().filter(|_| phase.phase() == Phase::Thinking);
    let is_budget_spent =
        thinking.is_some() && params.thinking_token_budget.is_some_and(|budget| phase.num_thinking_tokens >= budget);
    let close = thinking.map(|tags| ClosingTag { context, marker: &tags.close, matched: phase.partial_thinking_tag });

    if mask.num_allowed < context.vocab_size {
        record(Stage::Tokenizer, context.vocab_size - mask.num_allowed, &mask);
    }
    state.read_prefix(params)?;
    if is_budget_spent {
        state.abandon_call(params);
    }
    if let Some(grammar) = &params.grammar {
        if state.is_active(params, phase) {
            let Some(set) = state.allowed_tokens(params, grammar, phase)? else { return Ok(None) };
            record(Stage::Grammar, mask.keep_only(set), &mask);
        } else if let Some(close) = close.as_ref().filter(|_| grammar.scope.is_whole_answer()) {
            // The output must neither end without the answer that the grammar requires, nor start it in the closing
            // tag.
            let starting_answer = close.last_tokens().filter(|(_, after)| !after.trim_ascii().is_empty());
            record(Stage::Grammar, mask.ban(eos_tokens().chain(starting_answer.map(|(id, _)| id))), &mask);
        }
    }
    if let Some(allowed) = &params.allowed_tokens {
        record(Stage::AllowedTokenIds, mask.keep_only(SimpleVob::clone(allowed)), &mask);
    }
    for (stage, ids) in &params.bans {
        record(*stage, mask.ban(ids.iter().copied()), &mask);
    }
    if !params.bad_words.is_empty() {
        let completed_words = params.bad_words.iter().filter_map(|word| {
            let (&last, start) = word.split_last()?;
            tokens.ends_with(start).then_some(last)
        });
        record(Stage::BadWords, mask.ban(completed_words), &mask);
    }
    if position < params.min_tokens {
        record(Stage::MinTokens, mask.ban(eos_tokens().chain(params.stop_token_ids.iter().copied())), &mask);
    }
    if let Some(close) = close {
        if is_budget_spent {
            record(Stage::ThinkingTokenBudget, mask.keep_only(close.next_tokens()), &mask);
        } else if phase.num_thinking_tokens < params.min_thinking_tokens {
            record(Stage::MinThinkingTokens, mask.ban(close.last_tokens().map(|(id, _)| id)), &mask);
        }
    }
    if mask.num_allowed == 0 {
        let name =
            |stage: Stage| if stage == Stage::Grammar { "the grammar".into() } else { format!("`{}`", stage.name()) };
        let causes = Vec::from_iter(causes.into_iter().map(name)).join(" and ");
        return Err(SamplingError::NothingLeft { position, causes });
    }
    Ok(Some(mask))
}

/// The tag that closes the thinking, of which the output already ends with `matched` bytes.
struct ClosingTag<'a> {
    context: &'a SamplingContext,
    marker: &'a Marker,
    matched: usize,
}

impl ClosingTag<'_> {
    fn rest(&self) -> &[u8] {
        &self.marker.text.as_bytes()[self.matched..]
    }

    /// The tokens that go on with the tag, and have no other text.
    fn next_tokens(&self) -> SimpleVob {
        let mut set = self.context.token_set();
        match self.marker.id {
            Some(id) => set.allow_token(id),
            None => (self.context.tokens().filter(|(_, bytes)| !bytes.is_empty() && self.rest().starts_with(bytes)))
                .for_each(|(id, _)| set.allow_token(id)),
        }
        set
    }

    /// The tokens that would complete the tag, each with its bytes after the tag.
    fn last_tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let vocabulary = (self.matched > 0).then(|| self.context.tokens()).into_iter().flatten();
        let spelled = vocabulary.filter_map(|(id, bytes)| Some((id, bytes.strip_prefix(self.rest())?)));
        self.marker.id.map(|id| (id, &[][..])).into_iter().chain(spelled)
    }
}
