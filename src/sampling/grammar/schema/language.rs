//! Sets of strings, made of patterns, and their spelling as the plain regexes that llguidance takes.

use std::rc::Rc;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::automaton::{Automaton, State};
use super::dfa::Dfa;
use super::ecma::{NOT_AHEAD, translate};
use super::work::{Outcome, TooComplex, Work};

/// This protects the stack.
const MAX_NESTING: u32 = 100;

#[derive(Clone)]
pub enum Language {
    /// The strings in which a pattern matches somewhere, and the pattern's text if llguidance can run it.
    Search(Rc<(Hir, Option<String>)>),
    Not(Rc<Language>),
    All(Rc<[Language]>),
    Any(Rc<[Language]>),
}

/// Whether `hir` has no lookahead, and no assertion but anchors at its two ends.
fn is_plain(hir: &Hir, at_start: bool, at_end: bool) -> bool {
    match hir.kind() {
        HirKind::Look(look) => *look == Look::Start && at_start || *look == Look::End && at_end,
        HirKind::Capture(_) => false,
        HirKind::Repetition(repetition) => is_plain(&repetition.sub, false, false),
        HirKind::Concat(parts) => (parts.iter().enumerate())
            .all(|(index, part)| is_plain(part, at_start && index == 0, at_end && index + 1 == parts.len())),
        other => other.subs().iter().all(|part| is_plain(part, at_start, at_end)),
    }
}

impl Language {
    /// Reads a pattern in ECMAScript's syntax.
    pub fn parse(pattern: &str, work: &Work) -> Outcome<Self> {
        // Unicode's classes are large, and folding the case of a large class takes milliseconds.
        let unicode_classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        let has_flags = pattern.split("(?").skip(1).any(|rest| rest.starts_with(['i', 'm', 's', 'x', 'u', 'U', 'R']));
        let folded = if has_flags { unicode_classes + pattern.matches('[').count() } else { 0 };
        work.spend(4 * pattern.len() + 500 * unicode_classes + 4000 * folded)?;
        let text = translate(pattern).ok_or(TooComplex)?;
        let hir = ParserBuilder::new().nest_limit(MAX_NESTING).build().parse(&text).map_err(|_| TooComplex)?;
        if is_plain(&hir, true, true) {
            return Ok(Self::Search(Rc::new((hir, Some(text)))));
        }
        // Lookaheads at the start are patterns of their own, which is far smaller than one automaton for all.
        let start = Hir::look(Look::Start);
        let Some((_, mut rest)) = (if let HirKind::Concat(parts) = hir.kind() { parts.split_first() } else { None })
            .filter(|&(first, _)| *first == start)
        else {
            return Ok(Self::search(hir));
        };
        let anchored = |parts: &[Hir]| Self::search(Hir::concat([std::slice::from_ref(&start), parts].concat()));
        let mut all = Vec::new();
        while let Some(HirKind::Capture(group)) = rest.first().map(Hir::kind) {
            let ahead = anchored(std::slice::from_ref(&group.sub));
            all.push(if group.name.as_ref().is_some_and(|name| name.starts_with(NOT_AHEAD)) {
                ahead.not()
            } else {
                ahead
            });
            rest = &rest[1..];
        }
        all.insert(0, anchored(rest));
        Ok(Self::All(all.into()))
    }

    fn search(hir: Hir) -> Self {
        let text = is_plain(&hir, true, true).then(|| hir.to_string());
        Self::Search(Rc::new((hir, text)))
    }

    pub fn texts<'t>(texts: impl IntoIterator<Item = &'t str>) -> Self {
        let texts = Hir::alternation(texts.into_iter().map(|text| Hir::literal(text.as_bytes())).collect());
        Self::search(Hir::concat(vec![Hir::look(Look::Start), texts, Hir::look(Look::End)]))
    }

    pub fn not(self) -> Self {
        Self::Not(Rc::new(self))
    }

    fn start(&self, automaton: &mut Automaton) -> Outcome<State> {
        match self {
            Self::Search(pattern) => automaton.search(&pattern.0),
            Self::Not(inner) => Ok(inner.start(automaton)?.is(false)),
            Self::All(parts) => State::join(true, parts.iter().map(|part| part.start(automaton))),
            Self::Any(parts) => State::join(false, parts.iter().map(|part| part.start(automaton))),
        }
    }

    /// Returns a function that tells whether a text is in the language.
    pub fn matcher<'w>(&self, work: &'w Work) -> Outcome<impl Fn(&str) -> Outcome<bool> + use<'w>> {
        let mut automaton = Automaton::new(work);
        let start = self.start(&mut automaton)?;
        Ok(move |text: &str| automaton.accepts(&start, text))
    }

    fn dfa(&self, work: &Work) -> Outcome<Dfa> {
        let mut automaton = Automaton::new(work);
        let start = self.start(&mut automaton)?;
        automaton.determinize(start)
    }

    /// Whether it could be shown that no text is in the language.
    pub fn is_surely_empty(&self, work: &Work) -> bool {
        work.attempt(|| self.dfa(work)).is_some_and(|dfa| !dfa.live_states()[0])
    }

    /// Spells the language as one regex, or returns `None` if it turns out to be empty.
    pub fn regex(&self, work: &Work) -> Outcome<Option<String>> {
        match self {
            Self::Search(pattern) if pattern.1.is_some() => Ok(pattern.1.clone()),
            Self::All(parts) | Self::Any(parts) if parts.len() == 1 => parts[0].regex(work),
            _ => self.dfa(work)?.regex(work),
        }
    }

    /// Like [`Self::regex`], with several regexes that must all match.
    pub fn regexes(&self, work: &Work) -> Outcome<Option<Vec<String>>> {
        let parts = if let Self::All(parts) = self { parts } else { std::slice::from_ref(self) };
        parts.iter().map(|part| part.regex(work)).collect()
    }
}
