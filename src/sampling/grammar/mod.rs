//! Grammars, compiled by llguidance. Every spelling becomes Lark first.

mod gbnf;
mod source;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use lru::LruCache;
pub use source::{Source, json_rule, literal};

use super::Environment;
use crate::fields::Invalid;

const MAX_SOURCE_BYTES: usize = 256 << 10;
const CACHED_GRAMMARS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// llguidance recurses along chains of rules, and this holds the longest chain that fits in a source.
const COMPILER_STACK_BYTES: usize = 1 << 30;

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
    factory: OnceLock<Result<ParserFactory, String>>,
    compiled: Mutex<LruCache<String, Arc<Matcher>>>,
}

impl Compiler {
    pub fn new(environment: Arc<Environment>) -> Self {
        Self { environment, factory: OnceLock::new(), compiled: Mutex::new(LruCache::new(CACHED_GRAMMARS)) }
    }

    /// This can take a second, so it must not run on the engine's thread.
    pub fn compile(&self, source: &Source) -> Result<Grammar, Invalid> {
        let cache = || self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = cache().get(&source.lark).cloned();
        let initial = match cached {
            Some(initial) => initial,
            None => {
                Arc::new(self.compile_on_deep_stack(&source.lark).map_err(|error| Invalid::new(&source.field, error))?)
            }
        };
        cache().put(source.lark.clone(), Arc::clone(&initial));
        Ok(Grammar { initial, scope: source.scope })
    }

    fn compile_on_deep_stack(&self, lark: &str) -> Result<Matcher> {
        ensure!(
            lark.len() <= MAX_SOURCE_BYTES,
            "the grammar is too large: {} bytes, of at most {MAX_SOURCE_BYTES}",
            lark.len()
        );
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(COMPILER_STACK_BYTES)
                .spawn_scoped(scope, || self.build(lark))?;
            thread.join().unwrap_or_else(|_| bail!("the grammar cannot be compiled"))
        })
    }

    fn build(&self, lark: &str) -> Result<Matcher> {
        let factory = self.factory.get_or_init(|| new_factory(&self.environment).map_err(|error| error.to_string()));
        let factory = factory.as_ref().map_err(|error| anyhow!("{error}"))?;
        let mut matcher = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark.into()))?));
        if let Some(warning) = matcher.grammar_warnings().first() {
            bail!("the grammar cannot be enforced exactly: {warning}");
        }
        // The first mask shows a grammar that nothing matches, and warms the lexer for every copy.
        matcher.compute_mask_or_eos()?;
        Ok(matcher)
    }
}

/// Special tokens and tags spell no text, so a grammar allows them only by naming them. One more id marks the grammar's end.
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
