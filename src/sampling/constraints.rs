//! Computes the token mask of a position from the grammar, `allowed_token_ids`, `bad_words`, `min_tokens` and the
//! thinking limits.

use llguidance::toktrie::SimpleVob;

use super::grammar::{GrammarMatcher, Scope};
use super::phase_tracker::PhaseTracker;
use super::token_mask::TokenMask;
use super::{Phase, Role, SamplingError, SamplingParams};

/// The constraint state of one output. Only the grammar has any.
#[derive(Default)]
pub struct Constraints {
    /// `None` until the grammar becomes active, and between tool calls.
    matcher: Option<GrammarMatcher>,
}

impl Constraints {
    pub fn is_grammar_active(params: &SamplingParams, phase: &PhaseTracker) -> bool {
        params.grammar.as_ref().is_some_and(|grammar| match grammar.scope {
            Scope::Answer => phase.phase() != Phase::Thinking,
            Scope::ToolCall => phase.phase() == Phase::ToolCall,
        })
    }

    /// Returns the tokens that are allowed next, or `None` if the grammar is complete. `tokens` holds the prompt and
    /// the output, and `position` is the length of the output.
    pub fn mask(
        &mut self,
        params: &SamplingParams,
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

        if let Some(grammar) = params.grammar.as_ref().filter(|_| Self::is_grammar_active(params, phase)) {
            let matcher = self.matcher.take().map_or_else(|| grammar.start(), Ok)?;
            let Some(set) = grammar_tokens(self.matcher.insert(matcher), params, phase, grammar.scope)? else {
                return Ok(None);
            };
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
        if let Some(tags) = context.tags.thinking.filter(|_| phase.phase() == Phase::Thinking) {
            if params.thinking_token_budget.is_some_and(|budget| phase.num_thinking_tokens >= budget) {
                let mut close = context.token_set();
                close.allow_token(tags.close);
                record("`thinking_token_budget`", mask.keep_only(close));
            } else if phase.num_thinking_tokens < params.min_thinking_tokens {
                record("`min_thinking_tokens`", mask.ban([tags.close]));
            }
            // An output that ended while thinking would lack the answer that the grammar requires.
            if params.grammar.as_ref().is_some_and(|grammar| grammar.scope == Scope::Answer) {
                record("the grammar", mask.ban(eos_tokens()));
            }
        }
        if mask.num_allowed == 0 {
            return Err(SamplingError::NothingLeft { position, causes: causes.join(" and ") });
        }
        Ok(Some(mask))
    }

    /// Advances the grammar by an emitted token. Returns whether that completes a grammar that covers the whole answer.
    pub fn advance(&mut self, params: &SamplingParams, role: Role, id: u32) -> Result<bool, SamplingError> {
        let (Some(grammar), Some(matcher)) = (&params.grammar, &mut self.matcher) else { return Ok(false) };
        if role.phase() == Phase::Thinking || role == Role::Gap || params.context.eos_token_ids.contains(&id) {
            return Ok(false);
        }
        let is_complete = matcher.accept_token(id)?;
        if grammar.scope == Scope::ToolCall && role == Role::ToolCallClose {
            self.matcher = None;
            return Ok(false);
        }
        Ok(is_complete)
    }
}

/// Returns the tokens that may come next under the grammar, or `None` if it is complete. EOS is allowed where the
/// answer could end, and the opening thinking tag and whitespace are allowed where they can precede the answer.
fn grammar_tokens(
    matcher: &mut GrammarMatcher,
    params: &SamplingParams,
    phase: &PhaseTracker,
    scope: Scope,
) -> Result<Option<SimpleVob>, SamplingError> {
    let context = &params.context;
    let mut set = context.token_set();
    matcher.fill_mask(&mut set)?;
    let end_marker = context.num_valid_ids() as u32;
    let could_end = set.is_allowed(end_marker);
    set.disallow_token(end_marker);
    if could_end && set.is_zero() {
        return Ok(None);
    }
    let may_end = could_end && scope == Scope::Answer && !params.ignore_eos;
    context.eos_token_ids.iter().filter(|&&id| id < end_marker).for_each(|&id| set.set(id as usize, may_end));
    if let Some(tags) = context.tags.thinking {
        set.set(tags.open as usize, phase.may_start_thinking());
    }
    if phase.is_in_gap() {
        context.whitespace.iter().for_each(|&id| set.allow_token(id));
    }
    Ok(Some(set))
}
