//! Builds the grammar that makes each tool call name a known function and match that function's schema.
//!
//! llguidance's lexer is greedy and never goes back. So wherever free text competes with a call, that text's terminal
//! must fail no later than at the end of the call's own terminal.

use super::arguments_grammar::ArgumentsGrammar;
use super::dialect::ToolDialect;
use super::phrase::Piece;
use super::rules::{Expression, Rules, any_of};
use super::syntax::Syntax;
use super::tool_set::{Function, Tools};
use crate::fields::FieldError;
use crate::sampling::grammar::{Lark, Scope, Source, literal};
use crate::text::{ChatFormat, Marker};

/// Whitespace of any length, as the parser takes it.
const ANY_SPACE: &str = r"/[ \t\n\r]*/";

/// How closely a grammar follows the schemas. Each level takes the place of the one before if that cannot be compiled.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Full,
    /// Arguments come in the schema's order.
    Plain,
    /// The functions that are not strict lose their bounds and patterns.
    Structure,
    /// The functions that are not strict take any arguments.
    Loose,
}

const LEVELS: [Level; 4] = [Level::Full, Level::Plain, Level::Structure, Level::Loose];

/// What the model may write in place of calls.
#[derive(Clone, Copy)]
enum Answer<'a> {
    Terminal(&'a str),
    Rule(&'a str),
}

impl Tools {
    /// Returns the request's grammar, which holds the calls, and the answer too if that has a grammar.
    pub fn combine_grammar(
        &mut self,
        answer: Option<Source>,
        format: &ChatFormat,
    ) -> Result<Option<Source>, FieldError> {
        if !self.can_be_called() {
            return Ok(answer);
        }
        let answer = answer.filter(|_| !self.is_required);
        self.is_calls_or_text |= answer.is_some();
        let answers = std::iter::successors(Some(answer.as_ref()), |answer| (*answer)?.fallback.as_deref().map(Some));
        let (mut sources, mut refusal) = (Vec::<Source>::new(), None);
        for (answer, level) in answers.flat_map(|one| LEVELS.map(|level| (one, level))) {
            match self.source(answer, level, format) {
                Ok(source) if sources.last().is_some_and(|last| last.lark.text() == source.lark.text()) => {}
                Ok(source) => sources.push(source),
                Err(error) => refusal = Some(error),
            }
        }
        let chain = sources.into_iter().rev().reduce(|next, source| Source { fallback: Some(next.into()), ..source });
        refusal.filter(|_| chain.is_none()).map_or(Ok(chain), Err)
    }

    fn source(&self, answer: Option<&Source>, level: Level, format: &ChatFormat) -> Result<Source, FieldError> {
        let (mut rules, mut ignored) = (Rules::new(), answer.map_or(Vec::new(), |answer| answer.ignored.clone()));
        let mut groups: Vec<(String, Vec<&str>)> = Vec::new();
        for function in &self.functions[..self.names.len()] {
            let is_xml = self.dialect == ToolDialect::Xml;
            let mut grammar = ArgumentsGrammar { rules: &mut rules, is_xml, is_plain: level != Level::Full };
            let (rule, keywords) = arguments(function, level, &mut grammar).map_err(|reason| {
                FieldError::new("tools", format!("the parameters of {:?}: {reason}", function.name))
            })?;
            for name in keywords.iter().map(|keyword| format!("tools.{keyword}")) {
                if !ignored.contains(&name) {
                    ignored.push(name);
                }
            }
            match groups.iter_mut().find(|(known, _)| *known == rule) {
                Some((_, names)) => names.push(&function.name),
                None => groups.push((rule, vec![&function.name])),
            }
        }
        let has_answer_grammar = answer.is_some();
        let answer = match answer.map(|answer| (&answer.lark, &answer.field)) {
            Some((Lark::Terminal(terminal), _)) => Some(Answer::Terminal(terminal)),
            Some((Lark::Expression(regex), _)) if is_one_regex(regex) => Some(Answer::Terminal(regex)),
            Some((Lark::Expression(expression), _)) => Some(Answer::Rule(expression)),
            Some((Lark::Rules(_), field)) => {
                let reason =
                    "cannot be combined with tools; use a JSON schema, a regex or a choice, or tool_choice none";
                return Err(FieldError::new(field, reason));
            }
            None => (self.is_calls_or_text && !self.is_required).then_some(Answer::Terminal("ANY")),
        };
        let scope = match answer {
            _ if self.is_required => Scope::Calls,
            Some(_) if has_answer_grammar => Scope::CallsOrAnswer,
            Some(_) => Scope::CallsOrText,
            None => Scope::ToolCall { ends_output: self.is_single_call() },
        };
        let mut writer = Writer { tools: self, format, rules };
        let start = writer.start(&groups, answer).map_err(|reason| FieldError::new("tools", reason))?;
        let lark = Lark::Rules(writer.rules.into_grammar(&start));
        Ok(Source { field: "tools".into(), lark, scope, ignored, fallback: None })
    }
}

/// Returns the rule for a function's arguments, and the keywords that it does not enforce.
fn arguments(
    function: &Function,
    level: Level,
    grammar: &mut ArgumentsGrammar,
) -> Result<(String, Vec<String>), String> {
    let mut enforce = || {
        let schema = function.schema.as_ref().map_err(String::clone)?;
        let looser = (level == Level::Structure && !function.is_strict).then(|| schema.looser()).flatten();
        let schema = looser.as_ref().filter(|looser| looser.root.get("properties").is_some()).unwrap_or(schema);
        match grammar.of(schema)? {
            (_, keywords) if function.is_strict && !keywords.is_empty() => {
                Err(format!("`{}` at # cannot be enforced in this model's call format", keywords[0]))
            }
            (rule, keywords) => {
                Ok((rule, schema.ignored.iter().cloned().chain(keywords.into_iter().map(String::from)).collect()))
            }
        }
    };
    match (function.is_strict || level != Level::Loose).then(&mut enforce) {
        Some(outcome) if outcome.is_ok() || function.is_strict => outcome,
        _ => Ok((grammar.any()?, vec!["parameters".into()])),
    }
}

fn is_one_regex(expression: &str) -> bool {
    let inner = expression.strip_prefix('/').and_then(|rest| rest.strip_suffix('/'));
    inner.is_some_and(|inner| !inner.replace(r"\\", "").replace(r"\/", "").contains('/'))
}

struct Writer<'a> {
    tools: &'a Tools,
    format: &'a ChatFormat,
    rules: Rules,
}

impl Writer<'_> {
    /// The start rule. `groups` holds each rule for arguments with the names of the functions that have it.
    fn start(&mut self, groups: &[(String, Vec<&str>)], answer: Option<Answer>) -> Expression {
        let (Tools { dialect, syntax, .. }, is_single) = (self.tools, self.tools.is_single_call());
        let Syntax { start, head, link, end, separator, finish } = syntax;
        // Without an opening tag, text competes with the whole head, which must then be one terminal.
        let is_terminal = dialect.open().is_none() && matches!(answer, Some(Answer::Terminal(_)));
        let define = if is_terminal { Rules::terminal } else { Rules::rule };
        let name_at = head.iter().position(|piece| matches!(piece, Piece::Name(..))).unwrap_or_default();
        let leading_space = if is_terminal { &[Piece::Space][..] } else { &[] };
        let [before, after] = [[leading_space, &head[..name_at]].concat(), head[name_at + 1..].to_vec()]
            .map(|pieces| self.markup(&pieces, &[]))
            .map(|body| if body.is_empty() { Ok(body) } else { define(&mut self.rules, body) });
        let (before, after, link) = (before?, after?, self.markup(link, &[]));
        let link = if link.is_empty() { link } else { self.rules.rule(link)? };
        let mut options = Vec::new();
        for (arguments, names) in groups {
            let name = self.markup(&head[name_at..=name_at], names);
            let named = match is_terminal {
                true => self.rules.terminal(format!("{before} {name} {after}"))?,
                false => format!("{name} {after}"),
            };
            options.push(format!("{named} {link} {arguments}"));
        }
        let shared = if is_terminal { "" } else { &before };
        let call = self.rules.rule(format!("{shared} {} {}", any_of(options), self.markup(end, &[])))?;
        let more = match separator.is_empty() || is_single {
            true => String::new(),
            false => format!("({} {call})*", self.markup(separator, &[])),
        };
        let start = match dialect.open() {
            Some(_) => self.markup(start, &[]),
            None => self.format.call_tokens().map(|id| format!("(<[{id}]> SPACE?)?")).collect(),
        };
        let calls = format!("{start} {call} {more} {}", self.markup(finish, &[]));
        if answer.is_none() && !self.tools.is_required {
            return Ok(format!("{calls} | {}", self.mention()?));
        }
        let tags = Vec::from_iter(self.format.call_opens().map(|open| self.tag(open.text)));
        let calls = if tags.is_empty() { calls } else { format!("{} {calls}", any_of(tags)) };
        let calls = if separator.is_empty() && !is_single { format!("({calls} SPACE?)+") } else { calls };
        Ok(match answer {
            None => calls,
            Some(Answer::Rule(expression)) => format!("{calls} | {}", self.rules.rule(expression.into())?),
            Some(Answer::Terminal(terminal)) => {
                let text = format!("({terminal}) & ~({ANY_SPACE} {} REST)", self.spelled_opening());
                format!("{calls} | {}", self.rules.terminal(text)?)
            }
        })
    }

    /// What may follow an opening tag that is only mentioned. It accepts as soon as the text cannot be a call, but is
    /// never complete. Text that starts as a call of another dialect does is not a mention, so it is led into this one.
    fn mention(&mut self) -> Expression {
        let other = r"/[^ \t\n\r{\[]/";
        let text = match self.tools.dialect {
            ToolDialect::MistralArgs => {
                let initials = self.tools.names.iter().filter_map(|name| name.chars().next());
                let initials: String = initials.map(|initial| format!(r"\x{{{:x}}}", u32::from(initial))).collect();
                return Ok(format!("{}?", self.rules.terminal(format!("/[^a-zA-Z{initials}]/ ANY"))?));
            }
            ToolDialect::Xml => {
                let tag = "<function=";
                let begun = any_of((1..tag.len()).map(|length| literal(&tag[..length])));
                self.rules.terminal(format!("{other} ANY & ~({begun} | {} ANY)", literal(tag)))?
            }
            _ => self.rules.terminal(format!("{other} ANY"))?,
        };
        let empty_list = if self.tools.dialect.is_list() { r#" | "[" SPACE? /\](?s:.*)/"# } else { "" };
        Ok(format!("(SPACE? ({text}{empty_list}))?"))
    }

    /// A terminal for the start of a call that is spelled with ordinary tokens. No answer may start like that.
    fn spelled_opening(&self) -> String {
        let names = Vec::from_iter(self.tools.names.iter().map(String::as_str));
        let opening = |tag| write(&self.tools.syntax.opening(tag), &names, ANY_SPACE, &literal);
        let tagged = |open: &Marker| if open.id.is_some() { opening(Some(open.text)) } else { literal(open.text) };
        if self.format.call_open.is_some() { any_of(self.format.call_opens().map(tagged)) } else { opening(None) }
    }

    fn markup(&self, pieces: &[Piece], names: &[&str]) -> String {
        write(pieces, names, "SPACE?", &|text| self.tag(text))
    }

    fn tag(&self, text: &str) -> String {
        let marker = self.format.call_markers.iter().find(|marker| marker.text == text);
        marker.and_then(|marker| marker.id).map_or_else(|| literal(text), |id| format!("<[{id}]>"))
    }
}

/// Writes pieces in Lark, with the given forms of whitespace and of tags.
fn write(mut pieces: &[Piece], names: &[&str], space: &str, tag: &dyn Fn(&str) -> String) -> String {
    let mut parts = Vec::new();
    while let Some(piece) = pieces.split_off_first() {
        parts.push(match *piece {
            Piece::Word(text) => literal(text),
            Piece::OneOf(texts) => any_of(texts.iter().map(|text| literal(text))),
            Piece::Tag(text) => tag(text),
            Piece::Name(before, after) => any_of(names.iter().map(|name| literal(&format!("{before}{name}{after}")))),
            Piece::Space => space.into(),
            Piece::Id => "/[a-zA-Z0-9_-]{1,40}/".into(),
            Piece::Optional(count) => {
                format!("({})?", write(pieces.split_off(..count).unwrap_or_default(), names, space, tag))
            }
        });
    }
    parts.join(" ")
}
