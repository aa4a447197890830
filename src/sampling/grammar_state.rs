//! One output's progress through its request's grammar: when the grammar applies, and which tokens it allows.

use llguidance::toktrie::SimpleVob;

use super::grammar::{Grammar, GrammarMatcher, Scope};
use super::phase_tracker::{PhaseTracker, Reading};
use super::{Phase, SamplingContext, SamplingError, SamplingParams};
use crate::fields::FieldError;

#[derive(Default)]
pub struct GrammarState {
    /// `None` until the grammar becomes active, and between tool calls.
    matcher: Option<GrammarMatcher>,
    /// How many bytes of each tag that opens a call the output ends with.
    partial_tags: [usize; 2],
    has_read_prefix: bool,
    /// Whether the latest token has completed the output, so that no other may follow it.
    pub is_complete: bool,
}

impl GrammarState {
    pub fn is_active(&self, params: &SamplingParams, phase: &PhaseTracker) -> bool {
        params.grammar.as_ref().is_some_and(|grammar| match grammar.scope {
            Scope::Answer => phase.phase() != Phase::Thinking,
            Scope::ToolCall { .. } => self.matcher.is_some(),
        })
    }

    /// Reads the start of the answer that is already in the prompt. Only the first call does anything.
    pub fn read_prefix(&mut self, params: &SamplingParams) -> Result<(), SamplingError> {
        let is_first = !std::mem::replace(&mut self.has_read_prefix, true);
        let Some(grammar) = params.grammar.as_ref().filter(|_| is_first) else { return Ok(()) };
        params.answer_prefix.iter().try_for_each(|&id| self.read(&params.context, grammar, id).map(drop))
    }

    /// Gives up a call that the model is drafting in its thinking, because the thinking must end.
    pub fn leave_draft(&mut self, params: &SamplingParams) {
        self.matcher.take_if(|_| params.grammar.as_ref().is_some_and(|grammar| grammar.scope != Scope::Answer));
    }

    /// Returns the tokens that may come next under an active grammar, or `None` if it is complete. EOS is allowed where
    /// the answer could end, and the opening thinking tag and whitespace are allowed where they can precede the answer.
    pub fn allowed_tokens(
        &mut self,
        params: &SamplingParams,
        grammar: &Grammar,
        phase: &PhaseTracker,
    ) -> Result<Option<SimpleVob>, SamplingError> {
        let (context, matcher) = (&params.context, self.matcher(grammar)?);
        let mut set = context.token_set();
        matcher.fill_mask(&mut set)?;
        for id in context.plain_markers() {
            if !set.is_allowed(id) && matcher.allows_text(context.tokenizer.bytes(id))? {
                set.allow_token(id);
            }
        }
        let end_marker = context.num_valid_ids() as u32;
        let could_end = set.is_allowed(end_marker);
        set.disallow_token(end_marker);
        if could_end && set.is_zero() {
            return Ok(None);
        }
        let may_end = could_end && !params.ignore_eos;
        context.eos_token_ids.iter().filter(|&&id| id < end_marker).for_each(|&id| set.set(id as usize, may_end));
        phase.thinking_opener(context).into_iter().for_each(|id| set.allow_token(id));
        if phase.is_in_gap() {
            context.whitespace.iter().for_each(|&id| set.allow_token(id));
        }
        Ok(Some(set))
    }

    /// Moves past an emitted token. `phase` has not seen the token yet.
    pub fn advance(
        &mut self,
        params: &SamplingParams,
        phase: &PhaseTracker,
        id: u32,
    ) -> Result<Reading, SamplingError> {
        let (context, Some(grammar)) = (&params.context, &params.grammar) else { return Ok(Reading::Free) };
        if context.eos_token_ids.contains(&id) || (grammar.scope == Scope::Answer && phase.precedes_answer(context, id))
        {
            return Ok(Reading::Free);
        }
        let reading = self.read(context, grammar, id)?;
        self.is_complete = match grammar.scope {
            Scope::Answer => self.matcher.as_ref().is_some_and(GrammarMatcher::is_stopped),
            Scope::ToolCall { ends_output } => {
                ends_output && reading == Reading::CallEnd && phase.phase() != Phase::Thinking
            }
        };
        Ok(reading)
    }

    fn matcher(&mut self, grammar: &Grammar) -> Result<&mut GrammarMatcher, SamplingError> {
        let matcher = self.matcher.take().map_or_else(|| grammar.start(), Ok)?;
        Ok(self.matcher.insert(matcher))
    }

    fn read(&mut self, context: &SamplingContext, grammar: &Grammar, id: u32) -> Result<Reading, SamplingError> {
        let bytes = context.tokenizer.bytes(id);
        if grammar.scope != Scope::Answer && self.matcher.is_none() {
            return self.find_call(context, grammar, bytes);
        }
        let matcher = self.matcher(grammar)?;
        let is_text = context.plain_markers().any(|marker| marker == id) && !matcher.allows_token(id)?;
        if is_text { matcher.accept_text(bytes) } else { matcher.accept_token(id) }?;
        if grammar.scope == Scope::Answer {
            return Ok(if is_text { Reading::Text } else { Reading::Matched });
        }
        if !matcher.is_accepting()? {
            // The text after a mere mention may start with another tag.
            context.format.scan_call_open(&mut self.partial_tags, bytes);
            return Ok(Reading::Text);
        }
        if self.matcher.take().is_some_and(|matcher| matcher.is_stopped()) {
            self.partial_tags = [0; 2];
            return Ok(Reading::CallEnd);
        }
        // The token that rules out a call may itself open one.
        self.find_call(context, grammar, bytes)?;
        Ok(if self.matcher.is_some() { Reading::Text } else { Reading::NoCall })
    }

    /// Starts the grammar if these bytes complete the tag that opens a call.
    fn find_call(
        &mut self,
        context: &SamplingContext,
        grammar: &Grammar,
        bytes: &[u8],
    ) -> Result<Reading, SamplingError> {
        let Some(after_tag) = context.format.scan_call_open(&mut self.partial_tags, bytes) else {
            return Ok(Reading::Free);
        };
        let mut matcher = grammar.start()?;
        if !after_tag.is_empty() {
            if !matcher.allows_text(after_tag)? {
                return Ok(Reading::NoCall);
            }
            matcher.accept_text(after_tag)?;
            if matcher.is_accepting()? {
                return Ok(Reading::NoCall);
            }
        }
        self.matcher = Some(matcher);
        Ok(Reading::Free)
    }
}

impl SamplingParams {
    /// Makes the grammar go on from `text`, the start of the answer with which the prompt ends. An error names `field`.
    pub fn continue_answer(&mut self, field: &str, mut text: &str) -> Result<(), FieldError> {
        let Some(grammar) = self.grammar.as_ref().filter(|_| !text.is_empty()) else { return Ok(()) };
        let (tokenizer, mut tokens) = (&self.context.tokenizer, Vec::new());
        // A grammar may name a marker by its id, which its text alone would not match.
        let marker_at =
            |rest: &str| self.context.format.marker_ids().find(|&id| rest.as_bytes().starts_with(tokenizer.bytes(id)));
        while let Some((at, id)) = text.char_indices().find_map(|(at, _)| Some((at, marker_at(&text[at..])?))) {
            tokens.extend(grammar.tokenize(&text.as_bytes()[..at]).into_iter().chain([id]));
            text = &text[at + tokenizer.bytes(id).len()..];
        }
        tokens.extend(grammar.tokenize(text.as_bytes()));
        self.answer_prefix = tokens.into();
        GrammarState::default().read_prefix(self).map_err(|error| match error {
            SamplingError::Grammar(_) => FieldError::new(
                field,
                "the final message is continued, but it is not the start of an answer that the grammar or the tools allow",
            ),
            other => FieldError::new(field, other),
        })
    }
}
