//! Matches an output against a compiled grammar, and charges the matchers' memory to their request.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use parking_lot::Mutex;

use crate::backend::allocator::net_bytes;
use crate::budget::{self, Account, BudgetError, Reservation};
use crate::sampling::SamplingError;

/// llguidance's lexer has a lock and grows as it is used. To limit both contention and memory, a request's choices
/// share a few copies, which together start at about this size.
const LEXER_COPIES_BYTES: usize = 16 << 20;
const MAX_LEXER_COPIES: usize = 16;

/// The part of an output that a grammar constrains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Everything outside the thinking phase.
    Answer,
    /// The whole answer, which must be tool calls, as with `tool_choice: required`.
    Calls,
    /// The whole answer, which is tool calls if it starts with their opening tag, and otherwise fits a response format.
    CallsOrAnswer,
    /// For calls without an opening tag, as Llama's: the whole answer if it starts with `{` or `<`, and otherwise
    /// nothing.
    CallsOrText,
    /// What follows each tag that opens a tool call, in the thinking too, up to the first token at which the grammar
    /// accepts. That was a call if the grammar allows nothing more, and otherwise the tag was only mentioned.
    ToolCall { ends_output: bool },
}

impl Scope {
    /// Whether the grammar applies from the start of the answer.
    pub fn is_whole_answer(self) -> bool {
        !matches!(self, Self::ToolCall { .. })
    }
}

pub struct CompiledGrammar {
    pub matcher: Matcher,
    /// The memory that the matcher and its Lark text take.
    pub bytes: usize,
}

/// One request's handle on a compiled grammar.
#[derive(Clone)]
pub struct Grammar {
    shared: Arc<Shared>,
    pub(in crate::sampling) scope: Scope,
}

struct Shared {
    compiled: Arc<CompiledGrammar>,
    _compiled_memory: Reservation,
    /// Deep clones of the compiled matcher, so that no lexer's lock or size limit is shared with another request.
    lexers: Box<[OnceLock<Matcher>]>,
    /// The number of matchers started so far. They use the lexers in round-robin order.
    started: AtomicUsize,
    account: Arc<Account>,
    /// The measured bytes of the lexers and the matchers, and the reservation that covers them.
    memory: Mutex<(isize, Reservation)>,
}

impl Shared {
    /// Runs `work`, and charges the request for the memory that stays allocated. llguidance limits how much one call
    /// can allocate.
    fn measure<T>(&self, work: impl FnOnce() -> T) -> Result<T, SamplingError> {
        let before = net_bytes();
        let result = work();
        let growth = net_bytes() - before;
        let (bytes, reservation) = &mut *self.memory.lock();
        *bytes += growth;
        reservation.resize((*bytes).max(0) as usize)?;
        Ok(result)
    }
}

impl Grammar {
    pub(super) fn new(compiled: Arc<CompiledGrammar>, scope: Scope) -> Result<Self, BudgetError> {
        let (account, copies) = (budget::current_account(), LEXER_COPIES_BYTES / compiled.bytes.max(1));
        let shared = Shared {
            lexers: (0..copies.clamp(1, MAX_LEXER_COPIES)).map(|_| OnceLock::new()).collect(),
            started: AtomicUsize::new(0),
            memory: Mutex::new((0, account.empty_reservation())),
            // The request pays for the compiled grammar, since it keeps it alive even after eviction from the cache.
            _compiled_memory: account.reserve(compiled.bytes)?,
            account,
            compiled,
        };
        Ok(Self { shared: Arc::new(shared), scope })
    }

    /// Spells a text with tokens that match as text, so with none that is special or a marker.
    pub(in crate::sampling) fn tokenize(&self, text: &[u8]) -> Vec<u32> {
        spell(&self.shared.compiled.matcher, text)
    }

    /// Returns a matcher at the start of the grammar.
    pub(in crate::sampling) fn start(&self) -> Result<GrammarMatcher, SamplingError> {
        let Shared { compiled, lexers, started, account, .. } = &*self.shared;
        let lexer = &lexers[started.fetch_add(1, Ordering::Relaxed) % lexers.len()];
        let _copy_memory = account.reserve(if lexer.get().is_none() { compiled.bytes } else { 0 })?;
        let matcher = self.shared.measure(|| Box::new(lexer.get_or_init(|| compiled.matcher.deep_clone()).clone()))?;
        let position = Position { matcher: Some(matcher), mask: None, calls: 0, shared: Arc::clone(&self.shared) };
        Ok(GrammarMatcher { position: Arc::new(Mutex::new(position)), calls: 0 })
    }
}

fn spell(matcher: &Matcher, text: &[u8]) -> Vec<u32> {
    matcher.tok_env().map_or(Vec::new(), |environment| environment.tok_trie().greedy_tokenize(text))
}

/// A matcher, and the mask that has been computed for its next token.
struct Position {
    /// `None` only during `drop`, which measures the memory that is freed.
    matcher: Option<Box<Matcher>>,
    mask: Option<Result<SimpleVob, SamplingError>>,
    /// See [`GrammarMatcher::calls`].
    calls: usize,
    shared: Arc<Shared>,
}

impl Position {
    fn run<T>(&mut self, work: impl FnOnce(&mut Matcher) -> anyhow::Result<T>) -> Result<T, SamplingError> {
        let matcher = self.matcher.as_mut().expect("the matcher is only taken in drop");
        self.shared.measure(|| work(matcher))?.map_err(|error| SamplingError::Grammar(error_message(&error)))
    }
}

impl Drop for Position {
    fn drop(&mut self) {
        // Shrinking the reservation fails only if the request is over its budget already.
        let _ = self.shared.measure(|| (self.matcher, self.mask) = (None, None));
    }
}

/// Computes a matcher's next mask on another thread, while the logits are still being computed.
pub struct MaskTask {
    position: Weak<Mutex<Position>>,
    calls: usize,
}

impl MaskTask {
    /// Does nothing if the matcher has been used since the task was made. So the matcher gets the same calls in the
    /// same order, whether or not the task is in time.
    pub fn run(self) {
        let Some(position) = self.position.upgrade() else { return };
        let mut position = position.lock();
        if position.calls == self.calls && position.mask.is_none() {
            // This error stays if llguidance panics.
            position.mask = Some(Err(SamplingError::Grammar("its mask could not be computed".into())));
            position.mask = Some(position.run(Matcher::compute_mask_or_eos));
            tracing::trace!("computed a mask ahead");
        }
    }
}

/// One output's position in its grammar.
pub struct GrammarMatcher {
    position: Arc<Mutex<Position>>,
    /// How often the matcher has been used. This copy can be read without waiting for a [`MaskTask`].
    calls: usize,
}

impl GrammarMatcher {
    /// `work` also gets the mask that a task has computed, if any.
    fn run_with_mask<T>(
        &mut self,
        work: impl FnOnce(&mut Matcher, Option<SimpleVob>) -> anyhow::Result<T>,
    ) -> Result<T, SamplingError> {
        self.calls += 1;
        let mut position = self.position.lock();
        position.calls = self.calls;
        let mask = position.mask.take().transpose()?;
        position.run(|matcher| work(matcher, mask))
    }

    fn run<T>(&mut self, work: impl FnOnce(&mut Matcher) -> anyhow::Result<T>) -> Result<T, SamplingError> {
        self.run_with_mask(|matcher, _| work(matcher))
    }

    /// The next call must be [`GrammarMatcher::fill_mask`].
    pub fn mask_task(&self) -> MaskTask {
        MaskTask { position: Arc::downgrade(&self.position), calls: self.calls }
    }

    /// Adds the tokens that may come next to `allowed`.
    pub fn fill_mask(&mut self, allowed: &mut SimpleVob) -> Result<(), SamplingError> {
        self.run_with_mask(|matcher, mask| {
            mask.map_or_else(|| matcher.compute_mask_or_eos(), Ok).map(|mask| allowed.or(&mask))
        })
    }

    pub fn allows_token(&mut self, id: u32) -> Result<bool, SamplingError> {
        self.run(|matcher| Ok(!matcher.is_stopped() && matcher.validate_tokens(&[id])? == 1))
    }

    pub fn allows_text(&mut self, text: &[u8]) -> Result<bool, SamplingError> {
        self.run(|matcher| {
            let tokens = spell(matcher, text);
            Ok(!matcher.is_stopped() && matcher.validate_tokens(&tokens)? == tokens.len())
        })
    }

    pub fn accept_token(&mut self, id: u32) -> Result<(), SamplingError> {
        self.run(|matcher| matcher.consume_token(id))
    }

    pub fn accept_text(&mut self, text: &[u8]) -> Result<(), SamplingError> {
        self.run(|matcher| matcher.consume_tokens(&spell(matcher, text)))
    }

    /// Whether the text so far is a whole match.
    pub fn is_accepting(&mut self) -> Result<bool, SamplingError> {
        self.run(Matcher::is_accepting)
    }

    /// Whether the grammar accepts no further token.
    pub fn is_stopped(&self) -> bool {
        self.position.lock().matcher.as_ref().is_some_and(|matcher| matcher.is_stopped())
    }
}

/// Returns a matcher's error message without llguidance's dump of its state.
pub fn error_message(error: &anyhow::Error) -> String {
    match error.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no token can go on under this grammar".into(),
        cause => cause.into(),
    }
}
