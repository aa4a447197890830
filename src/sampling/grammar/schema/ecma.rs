//! Translates a `pattern` from ECMAScript's syntax to Rust's. What only Python or Rust would write, such as `(?i)` or
//! `\Z`, keeps the meaning that it has there, since Pydantic passes its patterns on unchanged.

/// Rust's syntax has no lookaheads, so they become groups whose names start with these words.
pub const AHEAD: &str = "ahead";
pub const NOT_AHEAD: &str = "not_ahead";

const SPACE: &str = r"\t-\r\x{FEFF}\x{2028}\x{2029}\p{Zs}";

enum Atom {
    Char(char),
    /// A class or an assertion, in Rust's syntax.
    Syntax(String),
}

impl Atom {
    fn text(self) -> String {
        match self {
            Self::Char(char) => escape(char),
            Self::Syntax(text) => text,
        }
    }
}

/// Spells a character so that it stands for itself, inside a class too.
pub fn escape(char: char) -> String {
    match char {
        _ if regex_syntax::is_meta_character(char) => format!("\\{char}"),
        _ if char.is_ascii_graphic() || char.is_alphanumeric() => char.into(),
        _ => format!("\\x{{{:X}}}", u32::from(char)),
    }
}

/// Returns `None` for a backreference, a lookbehind, half a surrogate pair, or a pattern that breaks off.
pub fn translate(pattern: &str) -> Option<String> {
    let (mut reader, mut text, mut has_flags) = (Reader(pattern), String::new(), false);
    while let Some(char) = reader.next() {
        text += &match char {
            '\\' => reader.escaped(false)?.text(),
            '[' => reader.class()?,
            '(' if reader.eat("?=") => format!("(?<{AHEAD}{}>", text.len()),
            '(' if reader.eat("?!") => format!("(?<{NOT_AHEAD}{}>", text.len()),
            '(' if reader.eat("?<=") || reader.eat("?<!") => return None,
            '(' if reader.eat("?<") || reader.eat("?P<") => reader.until('>').map(|_| "(?:".into())?,
            '(' if reader.eat("?:") || !reader.0.starts_with('?') => "(?:".into(),
            '(' => {
                has_flags = true;
                "(".into()
            }
            '.' if !has_flags => r"[^\n\r\x{2028}\x{2029}]".into(),
            '{' if !reader.is_at_count() => escape('{'),
            other => other.into(),
        };
    }
    Some(text)
}

struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        self.0.chars().next().inspect(|char| self.0 = &self.0[char.len_utf8()..])
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.0.strip_prefix(prefix).inspect(|rest| self.0 = rest).is_some()
    }

    fn until(&mut self, end: char) -> Option<&'a str> {
        self.0.split_once(end).inspect(|(_, rest)| self.0 = rest).map(|(text, _)| text)
    }

    fn is_at_count(&self) -> bool {
        let rest = self.0.trim_start_matches(|char: char| char.is_ascii_digit() || matches!(char, ',' | ' '));
        rest.starts_with('}') && self.0[..self.0.len() - rest.len()].contains(|char: char| char.is_ascii_digit())
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        if self.eat("{") {
            return u32::from_str_radix(self.until('}')?, 16).ok();
        }
        (0..digits).try_fold(0, |code, _| Some(16 * code + self.next()?.to_digit(16)?))
    }

    /// Reads what follows a backslash.
    fn escaped(&mut self, is_in_class: bool) -> Option<Atom> {
        let letter = self.next()?;
        let class =
            |members: &str| Some(Atom::Syntax(format!("[{}{members}]", if letter.is_uppercase() { "^" } else { "" })));
        let code = match letter {
            'd' | 'D' => return class("0-9"),
            'w' | 'W' => return class("0-9A-Za-z_"),
            's' | 'S' => return class(SPACE),
            'p' | 'P' if self.eat("{") => return Some(Atom::Syntax(format!("\\{letter}{{{}}}", self.until('}')?))),
            'p' | 'P' => return Some(Atom::Syntax(format!("\\{letter}{}", self.next()?))),
            'b' if is_in_class => 8,
            'b' | 'B' | 'A' | 'z' => return Some(Atom::Syntax(format!("\\{letter}"))),
            'Z' => return Some(Atom::Syntax(r"\z".into())),
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            '0' if !self.0.starts_with(|char: char| char.is_ascii_digit()) => 0,
            'c' => u32::from(self.next().filter(char::is_ascii_alphabetic)?) % 32,
            'x' => self.hex(2)?,
            'U' => self.hex(8)?,
            'u' => match self.hex(4)? {
                high @ 0xD800..0xDC00 if self.eat(r"\u") => {
                    let low = self.hex(4).filter(|low| (0xDC00..0xE000).contains(low))?;
                    0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00)
                }
                code => code,
            },
            _ if letter.is_ascii_alphanumeric() => return None,
            _ => letter.into(),
        };
        char::from_u32(code).map(Atom::Char)
    }

    /// Reads what follows an opening bracket.
    fn class(&mut self) -> Option<String> {
        let (negation, mut members) = (if self.eat("^") { "^" } else { "" }, String::new());
        if self.eat("]") {
            // ECMAScript's class ends here. If a further bracket closes it, then it is Python's, with `]` as a member.
            if self.0.matches(['[', ']']).next() != Some("]") {
                return Some(if negation.is_empty() { "[a&&b]" } else { "(?s:.)" }.into());
            }
            members += r"\]";
        }
        while !self.eat("]") {
            members += &match self.member()? {
                Atom::Char(low) if !self.0.starts_with("-]") && self.eat("-") => match self.member()? {
                    Atom::Char(high) => format!("{}-{}", escape(low), escape(high)),
                    Atom::Syntax(class) => format!(r"{}\-{class}", escape(low)),
                },
                member => member.text(),
            };
        }
        Some(format!("[{negation}{members}]"))
    }

    fn member(&mut self) -> Option<Atom> {
        let posix_rest = self.0.strip_prefix("[:").map(|name| name.trim_start_matches(char::is_lowercase));
        if posix_rest.is_some_and(|rest| rest.starts_with(":]")) {
            return Some(Atom::Syntax(format!("{}]", self.until(']')?)));
        }
        match self.next()? {
            '\\' => self.escaped(true),
            char => Some(Atom::Char(char)),
        }
    }
}
