//! Prints an answer as it is streamed. Only the answer goes to standard output, so that a pipe gets nothing else. The
//! thinking and the notes go to standard error, dimmed on a terminal.

use std::io::{self, IsTerminal, Write};

#[derive(Default)]
pub struct Printer {
    content: String,
    reasoning: String,
}

impl Printer {
    pub fn print(&mut self, reasoning: &str, content: &str) -> io::Result<()> {
        print_dimmed(reasoning);
        self.reasoning += reasoning;
        if content.is_empty() {
            return Ok(());
        }
        if self.content.is_empty() && !self.reasoning.is_empty() {
            print_dimmed(if self.reasoning.ends_with('\n') { "\n" } else { "\n\n" });
        }
        self.content += content;
        let mut out = io::stdout();
        out.write_all(if out.is_terminal() { printable(content) } else { content.into() }.as_bytes())?;
        out.flush()
    }

    /// Ends the last line, and returns the answer and the thinking.
    pub fn finish(self) -> io::Result<(String, String)> {
        match self.content.is_empty() {
            true => print_dimmed(if self.reasoning.is_empty() { "" } else { "\n" }),
            false => writeln!(io::stdout())?,
        }
        Ok((self.content, self.reasoning))
    }
}

pub fn note(text: &str) {
    print_dimmed(&format!("{text}\n"));
}

fn print_dimmed(text: &str) {
    let mut out = io::stderr();
    let is_styled = out.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let (start, end) = if is_styled && !text.is_empty() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    // The answer is still of use if standard error is closed.
    let _ = write!(out, "{start}{}{end}", printable(text));
}

/// Escapes control characters, with which a model's text could command the terminal.
fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '\r' => String::new(),
        _ if character.is_control() && !matches!(character, '\n' | '\t') => character.escape_default().collect(),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}
