//! Ends an answer early, as editors ask llama-server to: at a line that is indented too little, or once it has taken
//! too long. What is left is always the start of the text that the seed gives.

use std::time::Duration;

pub struct Cutoff {
    min_indent: usize,
    max_time: Option<Duration>,
    /// The indentation of the current line so far, while it has nothing else. The first line has none.
    indent: Option<usize>,
}

impl Cutoff {
    pub fn new(min_indent: usize, max_time: Option<Duration>) -> Self {
        Self { min_indent, max_time, indent: None }
    }

    /// Reads the next piece of the text, which came `elapsed` after the first. If the text ends within it, returns how
    /// many of its bytes are kept.
    pub fn push(&mut self, text: &str, elapsed: Duration) -> Option<usize> {
        for (at, character) in text.char_indices() {
            self.indent = match (character, self.indent) {
                (' ' | '\t', indent) => indent.map(|indent| indent + 1),
                (_, Some(indent)) if indent < self.min_indent => return Some(at),
                ('\n', _) if self.max_time.is_some_and(|limit| elapsed > limit) => return Some(at + 1),
                (other, _) => (other == '\n').then_some(0),
            };
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_at_the_same_place_however_it_is_divided() {
        let (early, late) = (Duration::ZERO, Duration::from_secs(2));
        let text = "a\n    b c\n\t\t\t\td\n  e\nf";
        for (min_indent, elapsed, expected) in
            [(0, early, text), (4, early, "a\n    b c\n\t\t\t\td\n  "), (5, early, "a\n    "), (0, late, "a\n")]
        {
            for size in 1..text.len() {
                let (mut cutoff, mut kept) = (Cutoff::new(min_indent, Some(Duration::from_secs(1))), String::new());
                for piece in text.as_bytes().chunks(size).map(|piece| str::from_utf8(piece).unwrap()) {
                    let end = cutoff.push(piece, elapsed);
                    kept += &piece[..end.unwrap_or(piece.len())];
                    if end.is_some() {
                        break;
                    }
                }
                assert_eq!(kept, expected);
            }
        }
    }
}
