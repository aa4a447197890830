//! Computes the token mask of a position from the grammar, `allowed_token_ids`, `bad_words`, `min_tokens` and the
//! thinking limits.

use llguidance::toktrie::SimpleVob;

use super::grammar_state::GrammarState;
use super::phase_tracker::PhaseTracker;
use super::token_mask::TokenMask;
use super::{Phase, SamplingContext, SamplingError, SamplingParams};
use crate::text::Marker;

/// Returns the tokens that are allowed next, or `None` if the grammar is complete. `tokens` holds the prompt and the
/// output, and `position` is the length of the output.
pub fn token_mask(
    params: &SamplingParams,
    state: &mut GrammarState,
    phase: &PhaseTracker,
    tokens: &[u32],
    position: usize,
) -> Result<Option<TokenMask>, SamplingError> {
    let context = &params.context;
    let mut mask = TokenMask::unconstrained(context);
    // The constraints that removed a token, for the error message if none is left.
    let mut causes = Vec::new();
    let mut record = |cause: &'static str, removed: usize| causes.extend((removed > 0).then_some(cause));
    let eos_tokens = || context.eos_token_ids.iter().copied();
    let thinking = context.format.thinking.as_ref().filter(|_| phase.phase() == Phase::Thinking);
    let is_budget_spent =
        thinking.is_some() && params.thinking_token_budget.is_some_and(|budget| phase.num_thinking_tokens >= budget);

    state.read_prefix(params)?;
    if is_budget_spent {
        state.abandon_call(params);
    }
    if let Some(grammar) = params.grammar.as_ref().filter(|_| state.is_active(params, phase)) {
        let Some(set) = state.allowed_tokens(params, grammar, phase)? else { return Ok(None) };
        record("the grammar", mask.keep_only(set));
    }
    if let Some(allowed) = &params.allowed_tokens {
        record("`allowed_token_ids`", mask.keep_only(SimpleVob::clone(allowed)));
    }
    let completed_words = params.bad_words.iter().filter_map(|word| {
        let (&last, start) = word.split_last()?;
        tokens.ends_with(start).then_some(last)
    });
    record("`bad_words`", mask.ban(completed_words));
    if position < params.min_tokens {
        record("`min_tokens`", mask.ban(eos_tokens().chain(params.stop_token_ids.iter().copied())));
    }
    if let Some(tags) = thinking {
        let close = ClosingTag { context, marker: &tags.close, matched: phase.partial_thinking_tag };
        if is_budget_spent {
            record("`thinking_token_budget`", mask.keep_only(close.next_tokens()));
        } else if phase.num_thinking_tokens < params.min_thinking_tokens {
            record("`min_thinking_tokens`", mask.ban(close.last_tokens().map(|(id, _)| id)));
        }
        // The output must neither end without the answer that the grammar requires, nor start it in the closing tag.
        if params.grammar.as_ref().is_some_and(|grammar| grammar.scope.is_whole_answer()) {
            let starting_answer = close.last_tokens().filter(|(_, after)| !after.trim_ascii().is_empty());
            record("the grammar", mask.ban(eos_tokens().chain(starting_answer.map(|(id, _)| id))));
        }
    }
    if mask.num_allowed == 0 {
        return Err(SamplingError::NothingLeft { position, causes: causes.join(" and ") });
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
