//! One output's place in its grammar, and the memory that a request's parsers hold together.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use crate::backend::allocator::net_bytes;
use crate::budget::{self, Account, Refusal, Reservation};
use crate::sampling::SamplingError;

/// A lexer has a lock and grows as it is used. A request's choices share a few copies, which take about this much.
const LEXER_COPIES_BYTES: usize = 16 << 20;
const MAX_LEXER_COPIES: usize = 16;

/// The part of an output that a grammar governs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// All that is not thinking.
    Answer,
    /// Each tool call, from after its opening tag through its closing tag.
    ToolCall,
}

pub struct CompiledGrammar {
    pub matcher: Matcher,
    /// With its source.
    pub bytes: usize,
}

/// A compiled grammar in the hands of one request.
#[derive(Clone)]
pub struct Grammar {
    shared: Arc<Shared>,
    pub(in crate::sampling) scope: Scope,
}

struct Shared {
    compiled: Arc<CompiledGrammar>,
    _compiled_memory: Reservation,
    /// Deep copies, so that no lock and no limit of the lexer is shared with other requests.
    lexers: Box<[OnceLock<Matcher>]>,
    started: AtomicUsize,
    account: Arc<Account>,
    /// The measured size of the copies and the parsers, and its reservation.
    memory: Mutex<(isize, Reservation)>,
}

impl Shared {
    /// Runs `work` and charges the request for what it leaves allocated. llguidance bounds that for each call.
    fn measure<T>(&self, work: impl FnOnce() -> T) -> Result<T, SamplingError> {
        let before = net_bytes();
        let result = work();
        let growth = net_bytes() - before;
        let (bytes, reservation) = &mut *self.memory.lock().unwrap_or_else(PoisonError::into_inner);
        *bytes += growth;
        reservation.resize((*bytes).max(0) as usize)?;
        Ok(result)
    }
}

impl Grammar {
    pub(super) fn new(compiled: Arc<CompiledGrammar>, scope: Scope) -> Result<Self, Refusal> {
        let (account, copies) = (budget::current_account(), LEXER_COPIES_BYTES / compiled.bytes.max(1));
        let shared = Shared {
            lexers: (0..copies.clamp(1, MAX_LEXER_COPIES)).map(|_| OnceLock::new()).collect(),
            started: AtomicUsize::new(0),
            memory: Mutex::new((0, account.empty_reservation())),
            // The request keeps it alive after the cache has dropped it.
            _compiled_memory: account.reserve(compiled.bytes)?,
            account,
            compiled,
        };
        Ok(Self { shared: Arc::new(shared), scope })
    }

    pub(in crate::sampling) fn start(&self) -> Result<GrammarMatcher, SamplingError> {
        let Shared { compiled, lexers, started, account, .. } = &*self.shared;
        let lexer = &lexers[started.fetch_add(1, Ordering::Relaxed) % lexers.len()];
        let _copy_memory = account.reserve(if lexer.get().is_none() { compiled.bytes } else { 0 })?;
        let matcher = self.shared.measure(|| Box::new(lexer.get_or_init(|| compiled.matcher.deep_clone()).clone()))?;
        Ok(GrammarMatcher { matcher: Some(matcher), shared: Arc::clone(&self.shared) })
    }
}

pub struct GrammarMatcher {
    /// `None` only while it is dropped.
    matcher: Option<Box<Matcher>>,
    shared: Arc<Shared>,
}

impl GrammarMatcher {
    fn run<T>(&mut self, work: impl FnOnce(&mut Matcher) -> anyhow::Result<T>) -> Result<T, SamplingError> {
        let matcher = self.matcher.as_mut().expect("it is not dropped yet");
        self.shared.measure(|| work(matcher))?.map_err(|error| SamplingError::Grammar(error_message(&error)))
    }

    /// Adds the tokens that may come next to `allowed`.
    pub fn fill_mask(&mut self, allowed: &mut SimpleVob) -> Result<(), SamplingError> {
        self.run(|matcher| matcher.compute_mask_or_eos().map(|mask| allowed.or(&mask)))
    }

    /// Returns whether the grammar can take nothing after this token.
    pub fn accept_token(&mut self, id: u32) -> Result<bool, SamplingError> {
        self.run(|matcher| matcher.consume_token(id).map(|()| matcher.is_stopped()))
    }
}

impl Drop for GrammarMatcher {
    fn drop(&mut self) {
        // Freeing memory is refused only if the request is past its budget already.
        let _ = self.shared.measure(|| self.matcher = None);
    }
}

/// A matcher's error, without llguidance's dump of its state.
pub fn error_message(error: &anyhow::Error) -> String {
    match error.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no token can go on under this grammar".into(),
        cause => cause.into(),
    }
}
