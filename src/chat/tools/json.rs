//! Finds the end of arguments that are written as a JSON object.

use super::phrase::is_space;

/// What a character does to the arguments that are being read.
#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    More,
    Done,
    Invalid,
}

/// Starts after the object's opening brace. It checks only enough to notice soon that a text is not JSON.
#[derive(Clone, Default)]
pub struct JsonScanner {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonScanner {
    pub fn push(&mut self, character: char, json: &mut String) -> Scan {
        match character {
            '\n' if self.is_in_string => return Scan::Invalid,
            _ if self.is_escaped => self.is_escaped = false,
            '"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = character == '\\',
            '{' => self.depth += 1,
            '}' if self.depth > 0 => self.depth -= 1,
            '}' => {
                json.push(character);
                return Scan::Done;
            }
            _ if character.is_ascii_alphanumeric() || is_space(character) || "[]:,+-.".contains(character) => {}
            _ => return Scan::Invalid,
        }
        json.push(character);
        Scan::More
    }
}
