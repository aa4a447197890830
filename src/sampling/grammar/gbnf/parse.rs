//! Reads GBNF, the grammar notation of llama.cpp.

use anyhow::{Context, Result, bail, ensure};

const MAX_DEPTH: usize = 24;

pub enum Node<'a> {
    Text(String),
    Class { negated: bool, ranges: Vec<(char, char)> },
    Rule(&'a str),
    Sequence(Vec<Node<'a>>),
    Choice(Vec<Node<'a>>),
    Repeat { node: Box<Node<'a>>, min: u32, max: Option<u32> },
}

/// A recursive-descent parser, which holds the text that it has not read yet.
#[derive(Clone, Copy)]
pub struct Parser<'a>(pub &'a str);

impl<'a> Parser<'a> {
    pub fn rules(text: &'a str) -> Result<Vec<(&'a str, Node<'a>)>> {
        let mut parser = Self(text);
        let mut rules = Vec::new();
        while !parser.skip_space().is_empty() {
            let name = parser.rule_head().context("expected a rule name and `::=`");
            let rule = name.and_then(|name| Ok((name, parser.choice(0)?)));
            let line = || text[..text.len() - parser.0.len()].matches('\n').count() + 1;
            rules.push(rule.map_err(|error| anyhow::anyhow!("GBNF line {}: {error}", line()))?);
        }
        Ok(rules)
    }

    /// Reads `name ::=`.
    pub fn rule_head(&mut self) -> Option<&'a str> {
        self.skip_space();
        let name = self.take_while(is_name_character);
        self.skip_space();
        (!name.is_empty() && self.eat("::=")).then_some(name)
    }

    fn skip_space(&mut self) -> &'a str {
        self.0 = self.0.trim_start();
        while self.eat("#") {
            self.take_while(|c| c != '\n');
            self.0 = self.0.trim_start();
        }
        self.0
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|c| !belongs(c)).unwrap_or(self.0.len()));
        taken
    }

    fn eat(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }

    fn next(&mut self) -> Result<char> {
        let next = self.0.chars().next().context("the grammar ends too soon")?;
        self.0 = &self.0[next.len_utf8()..];
        Ok(next)
    }

    fn choice(&mut self, depth: usize) -> Result<Node<'a>> {
        ensure!(depth <= MAX_DEPTH, "groups nest more than {MAX_DEPTH} deep");
        let mut alternatives = Vec::new();
        loop {
            let mut items = Vec::new();
            // A rule has no terminator, so it ends where the next `name ::=` begins.
            while !self.skip_space().is_empty() && !self.0.starts_with(['|', ')']) && self.clone().rule_head().is_none()
            {
                items.push(self.repeated(depth)?);
            }
            alternatives.push(Node::Sequence(items));
            if !self.eat("|") {
                return Ok(Node::Choice(alternatives));
            }
        }
    }

    fn repeated(&mut self, depth: usize) -> Result<Node<'a>> {
        let mut node = self.atom(depth)?;
        for _ in depth..=MAX_DEPTH {
            if !self.skip_space().starts_with(['*', '+', '?', '{']) {
                return Ok(node);
            }
            let (min, max) = match self.next()? {
                '*' => (0, None),
                '+' => (1, None),
                '?' => (0, Some(1)),
                _ => self.bounds()?,
            };
            node = Node::Repeat { node: Box::new(node), min, max };
        }
        bail!("repetitions nest more than {MAX_DEPTH} deep")
    }

    fn bounds(&mut self) -> Result<(u32, Option<u32>)> {
        let inside = self.take_while(|c| c != '}');
        let (min, max) = inside.split_once(',').unwrap_or((inside, inside));
        let number = |text: &str| Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse::<u32>).transpose();
        match (number(min), number(max)) {
            (Ok(min), Ok(max)) if self.eat("}") && min.or(max).is_some() && max.is_none_or(|max| min <= Some(max)) => {
                Ok((min.unwrap_or(0), max))
            }
            _ => bail!("a repetition must be {{m}}, {{m,}} or {{m,n}} with m at most n"),
        }
    }

    fn atom(&mut self, depth: usize) -> Result<Node<'a>> {
        if self.0.starts_with(is_name_character) {
            return Ok(Node::Rule(self.take_while(is_name_character)));
        }
        match self.next()? {
            '"' => {
                let mut text = String::new();
                while !self.eat("\"") {
                    text.push(self.character()?);
                }
                Ok(Node::Text(text))
            }
            '[' => self.class(),
            '.' => Ok(Node::Class { negated: false, ranges: vec![('\0', char::MAX)] }),
            '(' => {
                let group = self.choice(depth + 1)?;
                ensure!(self.eat(")"), "expected `)`");
                Ok(group)
            }
            other => bail!("unexpected {other:?}"),
        }
    }

    fn class(&mut self) -> Result<Node<'a>> {
        let negated = self.eat("^");
        let mut ranges = Vec::new();
        while !self.eat("]") {
            let first = self.character()?;
            let last = if !self.0.starts_with("-]") && self.eat("-") { self.character()? } else { first };
            ensure!(first <= last, "the range {first:?} to {last:?} is backwards");
            ranges.push((first, last));
        }
        ensure!(!ranges.is_empty(), "a character class is empty");
        Ok(Node::Class { negated, ranges })
    }

    fn character(&mut self) -> Result<char> {
        if !self.eat("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            other if other.is_ascii_punctuation() => return Ok(other),
            other => bail!("unknown escape \\{other}"),
        };
        let (hex, rest) = self.0.split_at_checked(digits).context("an escape is cut short")?;
        self.0 = rest;
        let character = u32::from_str_radix(hex, 16).ok().and_then(char::from_u32);
        character.with_context(|| format!("{hex:?} is not a character's code"))
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}
