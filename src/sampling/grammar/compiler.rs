//! Compiles grammars with llguidance, and caches the results.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokTrie;
use llguidance::{Matcher, ParserFactory};
use lru::LruCache;
use sha2::{Digest, Sha256};

use super::lark::check_size;
use super::matcher::{CompiledGrammar, error_message};
use super::sandbox::Sandbox;
use super::token_env::{token_bytes, token_environment};
use super::{CompileError, Grammar, Lane, Source};
use crate::backend::allocator::{net_bytes, uncounted};
use crate::budget::BudgetError::TooLarge;
use crate::fields::Limits;
use crate::sampling::SamplingContext;

const MAX_CACHED_GRAMMARS: usize = 64;
const MAX_CACHE_BYTES: usize = 64 << 20;
/// Failures are remembered too, or an agent would wait for the same one in every turn before its fallback is used.
const MAX_FAILURES: NonZero<usize> = NonZero::new(256).unwrap();
const MAX_REASON_BYTES: usize = 2048;
const FAILURE_LIFETIME: Duration = Duration::from_secs(3600);
/// How much more stack the compiler's thread gets than was enough in the sandbox.
const SPARE_STACK_BYTES: usize = 4 << 20;

/// The server's grammar compiler, with an LRU cache keyed by Lark text.
pub struct Compiler {
    context: Arc<SamplingContext>,
    /// Built on first use, since that takes noticeable time and much memory.
    factory: OnceLock<Result<ParserFactory, String>>,
    sandbox: Option<Sandbox>,
    cache: Mutex<LruCache<String, Arc<CompiledGrammar>>>,
    /// Why and when grammars failed, by the hash of their text.
    failures: Mutex<LruCache<[u8; 32], (String, Instant)>>,
}

impl Compiler {
    /// Creates a compiler without a sandbox, for grammars that are known to be harmless.
    #[cfg(any(test, feature = "internals"))]
    pub fn without_sandbox(context: Arc<SamplingContext>) -> Self {
        Self::with(context, None)
    }

    fn with(context: Arc<SamplingContext>, sandbox: Option<Sandbox>) -> Self {
        let (cache, failures) = (Mutex::new(LruCache::unbounded()), Mutex::new(LruCache::new(MAX_FAILURES)));
        Self { context, factory: OnceLock::new(), sandbox, cache, failures }
    }

    /// The running executable must be `sconce`, because the sandbox starts it as a child process for each new grammar.
    pub fn new(context: Arc<SamplingContext>) -> Result<Self> {
        let is_special = |(_, bytes): &(usize, Vec<u8>)| bytes.starts_with(&[TokTrie::SPECIAL_TOKEN_MARKER]);
        let special_tokens = token_bytes(&context).enumerate().filter(is_special).collect();
        let sandbox = Some(Sandbox::new(special_tokens, context.num_valid_ids() + 1)?);
        Ok(Self::with(context, sandbox))
    }

    /// Waits for a permit to use the sandbox in `lane`. The permit is held until the result is dropped.
    pub async fn wait_for(&self, lane: Lane) -> Option<impl Sized + use<'_>> {
        Some(self.sandbox.as_ref()?.wait_for(lane).await)
    }

    /// `lane` is the lane in which the request already holds a permit, if any.
    pub fn for_request(&self, lane: Option<Lane>) -> RequestCompiler<'_> {
        RequestCompiler { compiler: self, lane, grammars: HashMap::new() }
    }

    fn find_or_compile(&self, lark: &str, lane: Option<Lane>) -> Result<Arc<CompiledGrammar>, CompileError> {
        let Limits { grammar_bytes, grammar_seconds, .. } = self.context.limits;
        check_size(lark, grammar_bytes).map_err(|error| CompileError::Invalid(error.to_string()))?;
        if let Some(compiled) = self.cache.lock().unwrap_or_else(PoisonError::into_inner).get(lark) {
            return Ok(Arc::clone(compiled));
        }
        let hash: [u8; 32] = Sha256::digest(lark).into();
        let failures = || self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((reason, _)) = failures().get(&hash).filter(|(_, time)| time.elapsed() < FAILURE_LIFETIME) {
            return Err(CompileError::Invalid(reason.clone()));
        }
        let compile = |stack_bytes| self.compile_and_cache(lark, stack_bytes);
        let mut outcome = match &self.sandbox {
            Some(sandbox) => sandbox.run(lark, grammar_seconds, lane, compile),
            None => compile(0),
        };
        if let Err(CompileError::Invalid(reason)) = &mut outcome {
            // llguidance quotes the grammar's line after the cause.
            reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
            uncounted(|| drop(failures().put(hash, (reason.clone(), Instant::now()))));
        }
        outcome
    }

    fn compile_and_cache(&self, lark: &str, stack_bytes: usize) -> Result<Arc<CompiledGrammar>, CompileError> {
        let compile = || {
            let factory = self.factory.get_or_init(|| new_factory(&self.context).map_err(|error| error.to_string()));
            let (factory, before) = (factory.as_ref().map_err(String::clone)?, net_bytes());
            let matcher = build(factory, lark.into()).map_err(|error| error.to_string())?;
            Ok(Arc::new(CompiledGrammar { matcher, bytes: (net_bytes() - before).max(0) as usize + lark.len() }))
        };
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(stack_bytes + SPARE_STACK_BYTES);
        let outcome = std::thread::scope(|scope| thread.spawn_scoped(scope, compile).map(|thread| thread.join()));
        let outcome = outcome.map_err(|error| CompileError::not_started("the compiler's thread", error))?;
        let compiled =
            outcome.unwrap_or(Err("the grammar cannot be compiled".into())).map_err(CompileError::Invalid)?;
        uncounted(|| {
            let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
            cache.put(lark.into(), Arc::clone(&compiled));
            let mut bytes: usize = cache.iter().map(|(_, compiled)| compiled.bytes).sum();
            while bytes > MAX_CACHE_BYTES || cache.len() > MAX_CACHED_GRAMMARS {
                bytes -= cache.pop_lru().map_or(0, |(_, evicted)| evicted.bytes);
            }
        });
        Ok(compiled)
    }
}

/// Compiles the grammars of one request. Items of a batch that have the same grammar share it.
pub struct RequestCompiler<'a> {
    compiler: &'a Compiler,
    lane: Option<Lane>,
    grammars: HashMap<String, Grammar>,
}

impl RequestCompiler<'_> {
    /// Compiles `source`, or else the first of its fallbacks that compiles, and returns that one's ignored keywords
    /// too. If none does, the error is that of `source`.
    pub fn compile_or_loosen<'s>(&mut self, source: &'s Source) -> Result<(Grammar, &'s [String]), CompileError> {
        let is_lasting = |error: &_| matches!(error, CompileError::Invalid(_) | CompileError::Budget(TooLarge(_)));
        match (self.compile(source), &source.fallback) {
            (Err(first), Some(fallback)) if is_lasting(&first) => {
                self.compile_or_loosen(fallback).map_err(|later| if is_lasting(&later) { first } else { later })
            }
            (outcome, _) => Ok((outcome?, &source.ignored)),
        }
    }

    /// Compiling can take seconds, so this must not run on the engine's thread.
    pub fn compile(&mut self, Source { lark, scope, .. }: &Source) -> Result<Grammar, CompileError> {
        let lark = lark.text();
        if let Some(grammar) = self.grammars.get(&lark).filter(|grammar| grammar.scope == *scope) {
            return Ok(grammar.clone());
        }
        let grammar = Grammar::new(self.compiler.find_or_compile(&lark, self.lane)?, *scope)?;
        self.grammars.insert(lark, grammar.clone());
        Ok(grammar)
    }
}

fn build(factory: &ParserFactory, lark: String) -> Result<Matcher> {
    let mut matcher = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark))?));
    if let Some(warning) = matcher.grammar_warnings().first() {
        bail!("the grammar cannot be enforced exactly: {warning}");
    }
    // Computing the first mask detects a grammar that matches nothing, and warms up the lexer for all its clones.
    matcher.compute_mask_or_eos().map_err(|error| anyhow!(error_message(&error)))?;
    Ok(matcher)
}

fn new_factory(context: &SamplingContext) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(&token_environment(&Vec::from_iter(token_bytes(context))))?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
