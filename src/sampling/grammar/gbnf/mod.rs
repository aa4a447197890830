//! Translates GBNF to Lark.
//!
//! GBNF has no lexer, and parsing character by character would exceed llguidance's limits. So every part of the grammar
//! that involves no recursion becomes a Lark terminal, which the lexer matches as one regular expression.

mod parse;

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use parse::{Node, Parser};

use super::lark::{Lark, check_size, literal};
use crate::fields::Limit;

pub fn is_gbnf(text: &str) -> bool {
    Parser(text).rule_head().is_some()
}

pub fn to_lark(text: &str, limit: Limit) -> Result<Lark> {
    check_size(text, limit)?;
    let rules = Parser::rules(text)?;
    let mut indices = HashMap::new();
    for (index, (name, _)) in rules.iter().enumerate() {
        ensure!(indices.insert(*name, index).is_none(), "the GBNF rule {name} is defined twice");
    }
    ensure!(indices.contains_key("root"), "a GBNF grammar needs a rule named root");
    let mut writer = Writer { is_regular: find_regular(&rules, &indices)?, indices, lark: String::new(), terminals: 0 };
    writer.lark = format!("start: {}\n", writer.name("root"));
    for (index, (name, node)) in rules.iter().enumerate() {
        let body = writer.expression(node, !writer.is_regular[index]);
        let name = writer.name(name);
        writeln!(writer.lark, "{name}: {body}")?;
    }
    Ok(Lark::Rules(writer.lark))
}

/// Collects the names of the rules that `node` uses in `found`.
fn references<'a>(node: &Node<'a>, found: &mut Vec<&'a str>) {
    match node {
        Node::Text(_) | Node::Class { .. } => {}
        Node::Rule(name) => found.push(name),
        Node::Sequence(nodes) | Node::Choice(nodes) => nodes.iter().for_each(|node| references(node, found)),
        Node::Repeat { node, .. } => references(node, found),
    }
}

/// Returns for each rule whether it is regular, which here means that no recursion is reachable from it. Those are the
/// rules that a topological sort reaches.
fn find_regular(rules: &[(&str, Node)], indices: &HashMap<&str, usize>) -> Result<Vec<bool>> {
    let mut users = vec![Vec::new(); rules.len()];
    let mut in_degree = Vec::new();
    for (user, (_, node)) in rules.iter().enumerate() {
        let mut used = Vec::new();
        references(node, &mut used);
        in_degree.push(used.len());
        for name in used {
            users[*indices.get(name).with_context(|| format!("the GBNF rule {name} is not defined"))?].push(user);
        }
    }
    let mut ready: Vec<usize> = (0..rules.len()).filter(|&rule| in_degree[rule] == 0).collect();
    while let Some(rule) = ready.pop() {
        for &user in &users[rule] {
            in_degree[user] -= 1;
            ready.extend((in_degree[user] == 0).then_some(user));
        }
    }
    Ok(in_degree.into_iter().map(|count| count == 0).collect())
}

struct Writer<'a> {
    indices: HashMap<&'a str, usize>,
    is_regular: Vec<bool>,
    lark: String,
    /// How many terminals have been extracted from recursive rules.
    terminals: usize,
}

impl Writer<'_> {
    /// Returns a rule's name in Lark, where terminals are upper case and rules are lower case.
    fn name(&self, rule: &str) -> String {
        let index = self.indices[rule];
        if self.is_regular[index] { format!("R{index}") } else { format!("r{index}") }
    }

    fn is_regular(&self, node: &Node) -> bool {
        let mut used = Vec::new();
        references(node, &mut used);
        used.iter().all(|name| self.is_regular[self.indices[name]])
    }

    /// Translates `node`. With `in_rule`, the result is part of a Lark rule, and each group of consecutive regular
    /// items is extracted into a new terminal.
    fn expression(&mut self, node: &Node, in_rule: bool) -> String {
        match node {
            Node::Text(text) => literal(text),
            Node::Class { negated, ranges } => {
                let range =
                    |&(first, last): &(char, char)| format!(r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32);
                format!("/[{}{}]/", if *negated { "^" } else { "" }, ranges.iter().map(range).collect::<String>())
            }
            Node::Rule(name) => self.name(name),
            Node::Choice(nodes) => {
                format!("({})", nodes.iter().map(|node| self.expression(node, in_rule)).collect::<Vec<_>>().join(" | "))
            }
            Node::Sequence(nodes) if nodes.is_empty() => literal(""),
            Node::Sequence(nodes) => {
                let marked: Vec<_> = nodes.iter().map(|node| (node, in_rule && self.is_regular(node))).collect();
                marked.chunk_by(|a, b| a.1 == b.1).map(|group| self.group(group, in_rule)).collect::<Vec<_>>().join(" ")
            }
            Node::Repeat { max: Some(0), .. } => literal(""),
            Node::Repeat { node, min, max } => {
                let inner = self.expression(node, in_rule);
                let inner = if matches!(**node, Node::Repeat { .. }) { format!("({inner})") } else { inner };
                format!("{inner}{{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default())
            }
        }
    }

    fn group(&mut self, group: &[(&Node, bool)], in_rule: bool) -> String {
        let is_terminal = group[0].1;
        let items =
            group.iter().map(|(node, _)| self.expression(node, in_rule && !is_terminal)).collect::<Vec<_>>().join(" ");
        if !is_terminal {
            return items;
        }
        self.terminals += 1;
        self.lark += &format!("T{}: {items}\n", self.terminals);
        format!("T{}", self.terminals)
    }
}
