//! Writes a deterministic automaton as a regex, by eliminating its states one after another.

use std::collections::BTreeMap;

use regex_syntax::hir::ClassUnicode;

use super::ecma::escape;
use super::work::{Outcome, TooComplex, Work};

const MAX_REGEX_BYTES: usize = 16 << 10;
/// llguidance's parser takes 250 levels.
const MAX_NESTING: u32 = 240;
/// The target of the edges that end the text.
const END: usize = usize::MAX;

/// It starts in the state 0.
#[derive(Default)]
pub struct Dfa {
    /// For each state, the characters that lead to each other state.
    pub edges: Vec<BTreeMap<usize, ClassUnicode>>,
    pub is_final: Vec<bool>,
}

fn class_text(class: &ClassUnicode) -> String {
    let mut others = class.clone();
    others.negate();
    let members = |class: &ClassUnicode| {
        String::from_iter(class.iter().map(|range| match range.len() {
            1 => escape(range.start()),
            _ => format!("{}-{}", escape(range.start()), escape(range.end())),
        }))
    };
    match (class.ranges(), others.ranges()) {
        (_, []) => "(?s:.)".into(),
        ([range], _) if range.len() == 1 => members(class),
        (own, other) if other.len() < own.len() => format!("[^{}]", members(&others)),
        _ => format!("[{}]", members(class)),
    }
}

impl Dfa {
    /// Whether a final state can be reached from each state.
    pub fn live_states(&self) -> Vec<bool> {
        let mut sources = vec![Vec::new(); self.edges.len()];
        for (source, edges) in self.edges.iter().enumerate() {
            edges.keys().for_each(|&target| sources[target].push(source));
        }
        let mut is_live = self.is_final.clone();
        let mut unvisited = Vec::from_iter((0..is_live.len()).filter(|&state| is_live[state]));
        while let Some(state) = unvisited.pop() {
            unvisited.extend(sources[state].iter().filter(|&&source| !std::mem::replace(&mut is_live[source], true)));
        }
        is_live
    }

    /// Returns `None` if the automaton accepts no text.
    pub fn regex(&self, work: &Work) -> Outcome<Option<String>> {
        let is_live = self.live_states();
        let label = |(edges, &is_final): (&BTreeMap<usize, ClassUnicode>, &bool)| {
            let live = edges.iter().filter(|&(&target, _)| is_live[target]);
            let reads = live.map(|(&target, class)| (target, class_text(class)));
            BTreeMap::from_iter(reads.chain(is_final.then_some((END, String::new()))))
        };
        let mut paths = Vec::from_iter(self.edges.iter().zip(&self.is_final).map(label));
        // States are numbered as they were found, so going backwards extends each path at its front.
        while let Some(mut exits) = paths.pop() {
            let state = paths.len();
            let repeated = exits.remove(&state).map_or(String::new(), |cycle| format!("(?:{cycle})*"));
            if state == 0 {
                let Some(regex) = exits.get(&END).map(|path| format!("^{repeated}{path}$")) else { break };
                let mut parser = regex_syntax::ast::parse::ParserBuilder::new().nest_limit(MAX_NESTING).build();
                return parser.parse(&regex).map(|_| Some(regex)).map_err(|_| TooComplex);
            }
            for source in &mut paths {
                let Some(entry) = source.remove(&state) else { continue };
                for (&target, exit) in &exits {
                    let mut path = format!("{entry}{repeated}{exit}");
                    if let Some(other) = source.get(&target) {
                        path = format!("(?:{other}|{path})");
                    }
                    work.spend(if path.len() <= MAX_REGEX_BYTES { 1 + path.len() / 64 } else { usize::MAX })?;
                    source.insert(target, path);
                }
            }
        }
        Ok(None)
    }
}
