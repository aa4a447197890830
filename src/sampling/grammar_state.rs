//! One output's progress through its request's grammar: when the grammar applies, and which tokens it allows.

use llguidance::toktrie::SimpleVob;

use super::grammar::{Grammar, GrammarMatcher, MaskTask, Scope};
use super::phase_tracker::{PhaseTracker, Reading};
use super::{Phase, SamplingContext, SamplingError, SamplingParams};
use crate::fields::FieldError;

/// What the start of an answer has shown, where it decides between calls and something else.
enum Start {
    /// The answer so far, without leading whitespace. It may become the tag that opens a call.
    Undecided(Vec<u8>),
    Calls,
    Answer,
    /// The grammar no longer applies.
    FreeText,
}

pub struct GrammarState {
    /// `None` until the grammar becomes active, and between tool calls.
    matcher: Option<GrammarMatcher>,
    /// How many bytes of each tag that opens a call the output ends with.
    partial_tags: [usize; 2],
    start: Start,
    has_read_prefix: bool,
    /// Whether the latest token has completed the output, so that no other may follow it.
    pub is_complete: bool,
}

impl Default for GrammarState {
    fn default() -> Self {
        let start = Start::Undecided(Vec::new());
        Self { matcher: None, partial_tags: [0; 2], start, has_read_prefix: false, is_complete: false }
    }
}

impl GrammarState {
    pub fn is_active(&self, params: &SamplingParams, phase: &PhaseTracker) -> bool {
        params.grammar.as_ref().is_some_and(|grammar| match grammar.scope.is_whole_answer() {
            true => phase.phase() != Phase::Thinking && !matches!(self.start, Start::FreeText),
            false => self.matcher.is_some(),
        })
    }

    /// Whether the grammar is active, and does not merely wait to see if free text begins.
    pub fn shapes_output(&self, params: &SamplingParams, phase: &PhaseTracker) -> bool {
        let may_be_free = params.grammar.as_ref().is_some_and(|grammar| grammar.scope == Scope::CallsOrText);
        self.is_active(params, phase) && !(may_be_free && matches!(self.start, Start::Undecided(_)))
    }

    /// There is no task for the first position of a grammar, since starting its matcher takes time too.
    pub fn mask_task(&self, params: &SamplingParams, phase: &PhaseTracker) -> Option<MaskTask> {
        self.matcher.as_ref().filter(|_| self.is_active(params, phase)).map(GrammarMatcher::mask_task)
    }

    /// Reads the start of the answer that is already in the prompt, and returns the reading of its last token. Only the
    /// first call does anything.
    pub fn read_prefix(&mut self, params: &SamplingParams) -> Result<Reading, SamplingError> {
        let is_first = !std::mem::replace(&mut self.has_read_prefix, true);
        let Some(grammar) = params.grammar.as_ref().filter(|_| is_first) else { return Ok(Reading::Free) };
        params.answer_prefix.iter().try_fold(Reading::Free, |_, &id| self.read(&params.context, grammar, id))
    }

    /// Gives up a call that the model is drafting in its thinking, because the thinking must end.
    pub fn abandon_call(&mut self, params: &SamplingParams) {
        self.matcher.take_if(|_| params.grammar.as_ref().is_some_and(|grammar| !grammar.scope.is_whole_answer()));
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
        if context.eos_token_ids.contains(&id)
            || (grammar.scope.is_whole_answer() && phase.precedes_answer(context, id))
        {
            return Ok(Reading::Free);
        }
        let reading = self.read(context, grammar, id)?;
        self.is_complete = match grammar.scope {
            Scope::ToolCall { ends_output } => {
                ends_output && reading == Reading::CallEnd && phase.phase() != Phase::Thinking
            }
            _ => self.matcher.as_ref().is_some_and(GrammarMatcher::is_stopped),
        };
        Ok(reading)
    }

    fn matcher(&mut self, grammar: &Grammar) -> Result<&mut GrammarMatcher, SamplingError> {
        let matcher = self.matcher.take().map_or_else(|| grammar.start(), Ok)?;
        Ok(self.matcher.insert(matcher))
    }

    fn read(&mut self, context: &SamplingContext, grammar: &Grammar, id: u32) -> Result<Reading, SamplingError> {
        let bytes = context.tokenizer.bytes(id);
        if matches!(self.start, Start::FreeText) {
            return Ok(Reading::Matched);
        } else if !grammar.scope.is_whole_answer() && self.matcher.is_none() {
            return self.find_call(context, grammar, bytes);
        }
        let matcher = self.matcher(grammar)?;
        let is_text = context.plain_markers().any(|marker| marker == id) && !matcher.allows_token(id)?;
        if is_text { matcher.accept_text(bytes) } else { matcher.accept_token(id) }?;
        if grammar.scope.is_whole_answer() {
            self.read_start(context, grammar.scope, bytes);
            return Ok(match self.start {
                Start::Calls => Reading::Call,
                _ if is_text => Reading::Text,
                _ => Reading::Matched,
            });
        }
        if !matcher.is_accepting()? {
            // The text after a mere mention may start with another tag.
            context.format.scan_call_open(&mut self.partial_tags, bytes);
            return Ok(Reading::Call);
        }
        if self.matcher.take().is_some_and(|matcher| matcher.is_stopped()) {
            self.partial_tags = [0; 2];
            return Ok(Reading::CallEnd);
        }
        // The token that rules out a call may itself open one.
        self.find_call(context, grammar, bytes)
    }

    fn read_start(&mut self, context: &SamplingContext, scope: Scope, bytes: &[u8]) {
        let Start::Undecided(text) = &mut self.start else { return };
        text.extend(if text.is_empty() { bytes.trim_ascii_start() } else { bytes });
        let tags = || context.format.call_opens().map(|tag| tag.text.as_bytes());
        self.start = match (scope, text.first()) {
            (Scope::Calls, _) => Start::Calls,
            (_, None) => return,
            (Scope::CallsOrText, Some(first)) if !b"{<".contains(first) => Start::FreeText,
            (Scope::CallsOrAnswer, _) if tags().any(|tag| text.starts_with(tag)) => Start::Calls,
            (Scope::CallsOrAnswer, _) if tags().any(|tag| tag.starts_with(text)) => return,
            _ => Start::Answer,
        };
    }

    /// Starts the grammar if these bytes complete the tag that opens a call.
    fn find_call(
        &mut self,
        context: &SamplingContext,
        grammar: &Grammar,
        mut bytes: &[u8],
    ) -> Result<Reading, SamplingError> {
        while let Some(after_tag) = context.format.scan_call_open(&mut self.partial_tags, bytes) {
            let mut matcher = grammar.start()?;
            let may_be_call = after_tag.is_empty()
                || (matcher.allows_text(after_tag)? && {
                    matcher.accept_text(after_tag)?;
                    !matcher.is_accepting()?
                });
            if may_be_call {
                context.format.scan_call_open(&mut self.partial_tags, after_tag);
                self.matcher = Some(matcher);
                return Ok(Reading::Call);
            }
            bytes = after_tag;
        }
        Ok(Reading::Free)
    }
}

impl SamplingParams {
    pub(super) fn starting_phase(&self, prompt: &[u32]) -> PhaseTracker {
        PhaseTracker::after_prompt(&self.context, prompt, self.has_tools, self.starts_in_call)
    }

    /// Makes the grammar go on from `text`, the start of the answer with which the prompt ends. An error names `field`.
    pub fn continue_answer(&mut self, field: &str, mut text: &str) -> Result<(), FieldError> {
        let Some(grammar) = self.grammar.as_ref().filter(|_| !text.is_empty()) else { return Ok(()) };
        let (tokenizer, mut tokens) = (&self.context.tokenizer, Vec::new());
        // No token may reach from a call into the text after it, so each bracket ends one.
        let spell = |text: &str| {
            Vec::from_iter(text.split_inclusive([']', '}', '>']).flat_map(|piece| grammar.tokenize(piece.as_bytes())))
        };
        // A grammar may name a marker by its id, which its text alone would not match.
        let marker_at =
            |rest: &str| self.context.format.marker_ids().find(|&id| rest.as_bytes().starts_with(tokenizer.bytes(id)));
        while let Some((at, id)) = text.char_indices().find_map(|(at, _)| Some((at, marker_at(&text[at..])?))) {
            tokens.extend(spell(&text[..at]).into_iter().chain([id]));
            text = &text[at + tokenizer.bytes(id).len()..];
        }
        tokens.extend(spell(text));
        self.answer_prefix = tokens.into();
        let reading = GrammarState::default().read_prefix(self).map_err(|error| match error {
            SamplingError::Grammar(_) => FieldError::new(
                field,
                "the final message is continued, but it is not the start of an answer that the grammar or the tools allow",
            ),
            other => FieldError::new(field, other),
        })?;
        self.starts_in_call = reading == Reading::Call;
        Ok(())
    }
}
