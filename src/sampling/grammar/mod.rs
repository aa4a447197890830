//! Grammars, compiled by llguidance. Every spelling becomes Lark first.

mod gbnf;
mod source;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use lru::LruCache;
pub use source::{GrammarFields, Source, json_rule, literal};

use super::Environment;
use crate::fields::{Fields, Invalid, Limits};

const CACHED_GRAMMARS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// llguidance recurses along chains of rules, and this holds the longest chain that fits in a source.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 4096;
const LEAST_STACK_BYTES: usize = 1 << 30;
/// A compilation cannot be stopped, only abandoned. While so many abandoned ones run, no new one starts.
const MAX_ABANDONED: usize = 2;

/// The part of an output that a grammar governs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// All that is not thinking.
    Answer,
    /// Each tool call, from after its opening tag through its closing tag.
    ToolCall,
}

#[derive(Clone)]
pub struct Grammar {
    initial: Arc<Matcher>,
    pub(super) scope: Scope,
}

impl Grammar {
    pub(super) fn start(&self) -> Matcher {
        // A plain clone would share a lock, and the lexer's budget, with other requests.
        self.initial.deep_clone()
    }
}

pub struct Compiler {
    environment: Arc<Environment>,
    /// Built for the first grammar, since it takes a moment and much memory.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    abandoned: Arc<AtomicUsize>,
    compiled: Mutex<LruCache<String, Arc<Matcher>>>,
}

impl Compiler {
    pub fn new(environment: Arc<Environment>) -> Self {
        Self {
            environment,
            factory: OnceLock::new(),
            abandoned: Arc::default(),
            compiled: Mutex::new(LruCache::new(CACHED_GRAMMARS)),
        }
    }

    /// The grammar that a request's fields ask for, if any.
    pub fn take(&self, fields: &mut Fields) -> Result<Option<Grammar>, Invalid> {
        Source::take(fields, &self.environment.limits)?.map(|source| self.compile(&source)).transpose()
    }

    /// This can take a second, so it must not run on the engine's thread.
    pub fn compile(&self, source: &Source) -> Result<Grammar, Invalid> {
        let cache = || self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = cache().get(&source.lark).cloned();
        let initial = match cached {
            Some(initial) => initial,
            None => {
                Arc::new(self.compile_within_limits(&source.lark).map_err(|error| Invalid::new(&source.field, error))?)
            }
        };
        cache().put(source.lark.clone(), Arc::clone(&initial));
        Ok(Grammar { initial, scope: source.scope })
    }

    fn compile_within_limits(&self, lark: &str) -> Result<Matcher> {
        let Limits { grammar_bytes, grammar_seconds, .. } = self.environment.limits;
        ensure!(lark.len() <= grammar_bytes.most, "the grammar is too large: {} is past {grammar_bytes}", lark.len());
        ensure!(
            self.abandoned.load(Ordering::Relaxed) < MAX_ABANDONED,
            "the grammar compiler is busy with overly complex grammars; try again later"
        );
        let factory = self
            .factory
            .get_or_init(|| new_factory(&self.environment).map(Arc::new).map_err(|error| error.to_string()));
        let (factory, lark) = (factory.clone().map_err(|error| anyhow!(error))?, lark.to_owned());
        let (sender, compiled) = mpsc::channel();
        std::thread::Builder::new()
            .stack_size(LEAST_STACK_BYTES.max(lark.len() * STACK_BYTES_PER_SOURCE_BYTE))
            .spawn(move || _ = sender.send(build(&factory, lark)))?;
        // llguidance's own limits miss a few grammars, which take minutes.
        match compiled.recv_timeout(grammar_seconds.seconds()) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => bail!("the grammar cannot be compiled"),
            Err(RecvTimeoutError::Timeout) => {
                let abandoned = Arc::clone(&self.abandoned);
                abandoned.fetch_add(1, Ordering::Relaxed);
                std::thread::spawn(move || {
                    drop(compiled.recv());
                    abandoned.fetch_sub(1, Ordering::Relaxed);
                });
                bail!("the grammar is too complex: it went past {grammar_seconds}")
            }
        }
    }
}

fn build(factory: &ParserFactory, lark: String) -> Result<Matcher> {
    let mut matcher = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark))?));
    if let Some(warning) = matcher.grammar_warnings().first() {
        bail!("the grammar cannot be enforced exactly: {warning}");
    }
    // The first mask shows a grammar that nothing matches, and warms the lexer for every copy.
    matcher.compute_mask_or_eos().map_err(|error| anyhow!(describe(&error)))?;
    Ok(matcher)
}

/// A matcher's error, without llguidance's dump of its state.
pub(super) fn describe(error: &anyhow::Error) -> String {
    match error.to_string().lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no token can go on under this grammar".into(),
        cause => cause.into(),
    }
}

/// Special tokens and tags spell no text, so a grammar allows them only by naming them. One more id marks the grammar's
/// end.
fn new_factory(environment: &Environment) -> Result<ParserFactory> {
    let Environment { tokenizer, end_tokens, tags, .. } = environment;
    let marked = |bytes: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat();
    let end_mark = environment.known() as u32;
    let spelling = |id: u32| match tokenizer.bytes(id) {
        bytes if tokenizer.is_special(id) || end_tokens.contains(&id) || tags.ids().any(|tag| tag == id) => {
            marked(bytes)
        }
        bytes => bytes.to_vec(),
    };
    let spellings: Vec<_> = (0..end_mark).map(spelling).chain([marked(b"<end of grammar>")]).collect();
    // Without a canonical tokenizer llguidance allows every way to spell the text, which is the exact constraint.
    let tokens: TokEnv =
        Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end_mark + 1, end_mark), &spellings)));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
