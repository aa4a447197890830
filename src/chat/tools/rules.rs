//! Collects the rules of a Lark grammar.

use std::collections::HashMap;

use crate::budget;

/// No server takes a larger grammar.
const MAX_BYTES: usize = 2 << 20;
/// Whitespace is bounded, or a model could fill its whole output with it. `REST` is any bytes, and ends the texts that
/// a terminal rules out. With `ANY` there, llguidance would search all that could follow before it gave such a text up.
const SHARED: &str = r"SPACE: /[ \t\n\r]{1,16}/
ANY: /(?s:.*)/
REST: ~/[a&&b]/
";

/// A Lark expression, or the reason why there is none.
pub type Expression = Result<String, String>;

pub struct Rules {
    text: String,
    /// The name of each rule and terminal, by the letter that it starts with and its body.
    names: HashMap<(char, String), String>,
}

impl Rules {
    pub fn new() -> Self {
        Self { text: SHARED.into(), names: HashMap::new() }
    }

    /// Returns the name of a rule with this body.
    pub fn rule(&mut self, body: String) -> Expression {
        self.define('r', "", body)
    }

    /// Returns the name of a terminal, which the lexer matches as a whole.
    pub fn terminal(&mut self, body: String) -> Expression {
        self.define('T', "", body)
    }

    /// Returns the name of a rule with a parameter of 64 bits. `bodies` gets the names of that rule and of a second
    /// one, and returns their bodies, which may refer to each other.
    pub fn parametric_pair(&mut self, bodies: impl Fn(&str, &str) -> [String; 2]) -> Expression {
        let [first, second] = [0, 1].map(|offset| format!("p{}", self.names.len() + offset));
        for body in bodies(&first, &second) {
            self.define('p', "::_", body)?;
        }
        Ok(first)
    }

    fn define(&mut self, letter: char, parameter: &str, body: String) -> Expression {
        let key = (letter, body);
        if let Some(name) = self.names.get(&key) {
            return Ok(name.clone());
        }
        if self.text.len() + key.1.len() > MAX_BYTES {
            return Err("the grammar is too large".into());
        }
        budget::reserve_ahead(self.text.len() + 2 * key.1.len()).map_err(|refusal| refusal.to_string())?;
        let name = format!("{letter}{}", self.names.len());
        self.text += &format!("{name}{parameter}: {}\n", key.1);
        self.names.insert(key, name.clone());
        Ok(name)
    }

    pub fn into_grammar(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }
}

/// An expression for any one of `options`.
pub fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}
