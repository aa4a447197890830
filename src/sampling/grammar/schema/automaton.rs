//! An alternating automaton, which runs what llguidance's JSON patterns lack: lookaheads, word boundaries and negation.
//!
//! Its state is a Boolean formula over the nodes of an NFA, and says what the rest of the text must be like. The states
//! that can be reached form a DFA, which `dfa.rs` writes as a plain regex.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::dfa::Dfa;
use super::ecma::NOT_AHEAD;
use super::work::{Outcome, TooComplex, Work};

const MAX_STATES: usize = 512;
/// The limit on the nesting of a formula, and on a path that reads nothing. It protects the stack.
const MAX_DEPTH: usize = 128;
/// The node that accepts, whatever text follows.
const ACCEPT: usize = 0;

/// The numbers are indices of nodes, and the last one is the node that comes next.
enum Node {
    Accept,
    /// Reads a character of the class with this index.
    Read(usize, usize),
    Split(Vec<usize>),
    /// Goes on if the first node accepts the rest of the text, or if it does not and the flag is false.
    Ahead(usize, bool, usize),
    Start(usize),
    End(usize),
    /// Like `Ahead` with a node that reads a word character, but the flag is inverted after such a character.
    Boundary(usize, bool, usize),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum State {
    Read(usize, usize),
    End,
    Not(Box<State>),
    /// Holds if all parts do when the flag is true, and otherwise if any does. Without parts, it is that flag.
    Join(bool, BTreeSet<State>),
}

impl State {
    fn constant(holds: bool) -> Self {
        Self::Join(holds, BTreeSet::new())
    }

    pub fn join(needs_all: bool, states: impl IntoIterator<Item = Outcome<Self>>) -> Outcome<Self> {
        let mut parts = BTreeSet::new();
        for state in states {
            match state? {
                Self::Join(flag, inner) if flag == needs_all => parts.extend(inner),
                Self::Join(flag, inner) if inner.is_empty() => return Ok(Self::constant(flag)),
                other => drop(parts.insert(other)),
            }
        }
        Ok(if parts.len() == 1 { parts.pop_first().expect("there is one") } else { Self::Join(needs_all, parts) })
    }

    /// The state itself if `holds`, and otherwise its negation.
    pub fn is(self, holds: bool) -> Self {
        match self {
            _ if holds => self,
            Self::Not(inner) => *inner,
            Self::Join(flag, parts) if parts.is_empty() => Self::constant(!flag),
            other => Self::Not(Box::new(other)),
        }
    }

    fn holds_at_end(&self) -> bool {
        match self {
            Self::Read(..) => false,
            Self::End => true,
            Self::Not(inner) => !inner.holds_at_end(),
            Self::Join(true, parts) => parts.iter().all(Self::holds_at_end),
            Self::Join(false, parts) => parts.iter().any(Self::holds_at_end),
        }
    }
}

pub struct Automaton<'w> {
    nodes: Vec<Node>,
    classes: Vec<ClassUnicode>,
    work: &'w Work,
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(low, high)| ClassUnicodeRange::new(low, high)))
}

fn contains(class: &ClassUnicode, char: char) -> bool {
    let ranges = class.ranges();
    ranges.get(ranges.partition_point(|range| range.end() < char)).is_some_and(|range| range.start() <= char)
}

impl<'w> Automaton<'w> {
    pub fn new(work: &'w Work) -> Self {
        Self { nodes: vec![Node::Accept], classes: Vec::new(), work }
    }

    /// Adds a pattern, and returns the state that holds for the texts in which it matches somewhere.
    pub fn search(&mut self, pattern: &Hir) -> Outcome<State> {
        let mut first = self.compile(pattern, ACCEPT)?;
        if !matches!(pattern.kind(), HirKind::Concat(parts) if parts[0] == Hir::look(Look::Start)) {
            let any = Hir::class(Class::Unicode(class_of(&[('\0', char::MAX)])));
            first = self.repeat(&any, first)?;
        }
        self.enter(first, None, &mut Vec::new())
    }

    fn add(&mut self, node: Node) -> Outcome<usize> {
        self.work.spend(1)?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn read(&mut self, class: &ClassUnicode, next: usize) -> Outcome<usize> {
        self.work.spend((self.classes.len() + class.ranges().len()) / 16)?;
        let index = self.classes.iter().position(|known| known == class).unwrap_or_else(|| {
            self.classes.push(class.clone());
            self.classes.len() - 1
        });
        self.add(Node::Read(index, next))
    }

    fn repeat(&mut self, body: &Hir, next: usize) -> Outcome<usize> {
        let split = self.add(Node::Accept)?;
        self.nodes[split] = Node::Split(vec![self.compile(body, split)?, next]);
        Ok(split)
    }

    /// Adds the nodes that match `hir` and then go to `next`, and returns the first.
    fn compile(&mut self, hir: &Hir, next: usize) -> Outcome<usize> {
        self.work.spend(1)?;
        let node = match hir.kind() {
            HirKind::Empty => return Ok(next),
            HirKind::Literal(literal) => {
                let text = String::from_utf8_lossy(&literal.0);
                return text.chars().rev().try_fold(next, |next, char| self.read(&class_of(&[(char, char)]), next));
            }
            HirKind::Class(Class::Unicode(class)) => return self.read(class, next),
            HirKind::Class(Class::Bytes(class)) => {
                return self.read(&class.to_unicode_class().ok_or(TooComplex)?, next);
            }
            HirKind::Concat(parts) => return parts.iter().rev().try_fold(next, |next, part| self.compile(part, next)),
            HirKind::Repetition(repetition) => {
                let tail = match repetition.max {
                    None => self.repeat(&repetition.sub, next)?,
                    Some(max) => (repetition.min..max).try_fold(next, |tail, _| {
                        let more = self.compile(&repetition.sub, tail)?;
                        self.add(Node::Split(vec![more, next]))
                    })?,
                };
                return (0..repetition.min).try_fold(tail, |tail, _| self.compile(&repetition.sub, tail));
            }
            HirKind::Alternation(parts) => {
                Node::Split(parts.iter().map(|part| self.compile(part, next)).collect::<Outcome<_>>()?)
            }
            HirKind::Capture(group) => {
                let is_negated = group.name.as_ref().is_some_and(|name| name.starts_with(NOT_AHEAD));
                Node::Ahead(self.compile(&group.sub, ACCEPT)?, !is_negated, next)
            }
            HirKind::Look(Look::Start) => Node::Start(next),
            HirKind::Look(Look::End) => Node::End(next),
            HirKind::Look(look @ (Look::WordUnicode | Look::WordUnicodeNegate)) => {
                let word = self.read(&class_of(&[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')]), ACCEPT)?;
                Node::Boundary(word, *look == Look::WordUnicode, next)
            }
            HirKind::Look(_) => return Err(TooComplex),
        };
        self.add(node)
    }

    /// The state at `node`. `path` has the nodes that were entered since `previous` was read.
    fn enter(&self, node: usize, previous: Option<char>, path: &mut Vec<usize>) -> Outcome<State> {
        self.work.spend(if path.len() < MAX_DEPTH { 1 } else { usize::MAX })?;
        if path.contains(&node) {
            return Ok(State::constant(false));
        }
        path.push(node);
        let mut enter = |node: usize| self.enter(node, previous, path);
        let state = match self.nodes[node] {
            Node::Accept => State::constant(true),
            Node::Read(class, next) => State::Read(class, next),
            Node::Split(ref options) => State::join(false, options.iter().copied().map(enter))?,
            Node::Ahead(body, holds, next) => State::join(true, [Ok(enter(body)?.is(holds)), enter(next)])?,
            Node::Start(next) if previous.is_none() => enter(next)?,
            Node::Start(_) => State::constant(false),
            Node::End(next) => State::join(true, [Ok(State::End), enter(next)])?,
            Node::Boundary(word, holds, next) => {
                let follows_word = previous.is_some_and(|char| char.is_ascii_alphanumeric() || char == '_');
                State::join(true, [Ok(enter(word)?.is(holds != follows_word)), enter(next)])?
            }
        };
        path.pop();
        Ok(state)
    }

    fn step(&self, state: &State, char: char, depth: usize) -> Outcome<State> {
        self.work.spend(if depth < MAX_DEPTH { 1 } else { usize::MAX })?;
        match *state {
            State::Read(class, next) if contains(&self.classes[class], char) => {
                self.enter(next, Some(char), &mut Vec::new())
            }
            State::Read(..) | State::End => Ok(State::constant(false)),
            State::Not(ref inner) => Ok(self.step(inner, char, depth + 1)?.is(false)),
            State::Join(flag, ref parts) => {
                State::join(flag, parts.iter().map(|part| self.step(part, char, depth + 1)))
            }
        }
    }

    pub fn accepts(&self, start: &State, text: &str) -> Outcome<bool> {
        Ok(text.chars().try_fold(start.clone(), |state, char| self.step(&state, char, 0))?.holds_at_end())
    }

    /// Splits all characters into groups whose members no class tells apart.
    fn alphabet(&self) -> Outcome<Vec<ClassUnicode>> {
        let ranges = self.classes.iter().flat_map(ClassUnicode::ranges);
        let ends = ranges.flat_map(|range| [Some(range.start()), (range.end()..=char::MAX).nth(1)]).flatten();
        let starts = Vec::from_iter(BTreeSet::from_iter(ends.chain(['\0'])));
        self.work.spend(starts.len() * self.classes.len().div_ceil(4))?;
        let mut groups = BTreeMap::<Vec<bool>, Vec<(char, char)>>::new();
        for (index, &start) in starts.iter().enumerate() {
            let end = starts.get(index + 1).and_then(|&next| (start..next).next_back()).unwrap_or(char::MAX);
            let memberships = self.classes.iter().map(|class| contains(class, start)).collect();
            groups.entry(memberships).or_default().push((start, end));
        }
        Ok(groups.values().map(|ranges| class_of(ranges)).collect())
    }

    pub fn determinize(&self, start: State) -> Outcome<Dfa> {
        let (alphabet, mut dfa) = (self.alphabet()?, Dfa::default());
        let (mut indices, mut states) = (HashMap::from([(start.clone(), 0)]), vec![start]);
        while let Some(state) = states.get(dfa.edges.len()).cloned() {
            let mut edges = BTreeMap::new();
            for group in &alphabet {
                self.work.spend(if states.len() <= MAX_STATES { group.ranges().len() / 8 } else { usize::MAX })?;
                let target =
                    *indices.entry(self.step(&state, group.ranges()[0].start(), 0)?).or_insert_with_key(|new| {
                        states.push(new.clone());
                        states.len() - 1
                    });
                edges.entry(target).or_insert_with(ClassUnicode::empty).union(group);
            }
            dfa.edges.push(edges);
            dfa.is_final.push(state.holds_at_end());
        }
        Ok(dfa)
    }
}
