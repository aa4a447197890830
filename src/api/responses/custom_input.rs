//! The model calls a custom tool as a function with one string. This reads that string while its JSON is generated.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

/// The name of the function's parameter.
pub const INPUT: &str = "input";

static OPENING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"^\s*\{\s*"input"\s*:\s*""#).expect("it is valid"));

pub fn to_arguments(input: &str) -> String {
    json!({ INPUT: input }).to_string()
}

#[derive(Default)]
pub struct InputDecoder {
    /// How many bytes of the arguments have been read. It is 0 until the string has begun.
    read: usize,
}

impl InputDecoder {
    /// Takes all the arguments so far, and returns the part of the input that is new.
    pub fn advance(&mut self, arguments: &str) -> String {
        if self.read == 0 {
            self.read = OPENING.find(arguments).map_or(0, |opening| opening.end());
        }
        let mut text = String::new();
        while let Some((character, length)) = first_character(&arguments[self.read..]).filter(|_| self.read > 0) {
            text.push(character);
            self.read += length;
        }
        text
    }

    /// The rest of a complete call's input. If the grammar was too large and fell back to any object, the arguments may
    /// have another shape. They are then the input as they are.
    pub fn finish<'a>(&self, arguments: &'a str) -> &'a str {
        if self.read == 0 { arguments } else { "" }
    }
}

/// The first character of the rest of a JSON string, and its length there. It is `None` at the string's end, and if
/// an escape is not complete yet.
fn first_character(json: &str) -> Option<(char, usize)> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut characters = json.chars();
    let escaped = match characters.next()? {
        '"' => return None,
        '\\' => characters.next()?,
        plain => return Some((plain, plain.len_utf8())),
    };
    let character = match escaped {
        'b' => '\u{8}',
        'f' => '\u{c}',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'u' => {
            let (first, rest) = (unit(0)?, &json[6..]);
            let may_get_pair = rest.len() < 6 && ("\\u".starts_with(rest) || rest.starts_with("\\u"));
            return match char::decode_utf16([first].into_iter().chain(unit(6))).next()? {
                Ok(character) => Some((character, 6 * character.len_utf16())),
                Err(_) if may_get_pair => None,
                Err(_) => Some((char::REPLACEMENT_CHARACTER, 6)),
            };
        }
        other => other,
    };
    Some((character, 1 + escaped.len_utf8()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(arguments: &str, step: usize) -> String {
        let mut decoder = InputDecoder::default();
        let ends = arguments.char_indices().step_by(step).map(|(at, _)| at).chain([arguments.len()]);
        String::from_iter(ends.map(|end| decoder.advance(&arguments[..end]))) + decoder.finish(arguments)
    }

    #[test]
    fn lone_surrogates_are_replaced_and_other_arguments_are_kept() {
        assert_eq!(
            decode(r#"{ "input" : "\ud83ea\udd9c\/\ud83e\n\ud83e" }"#, 1),
            "\u{fffd}a\u{fffd}/\u{fffd}\n\u{fffd}"
        );
        assert_eq!(decode(r#"{"patch": "a"}"#, 1), r#"{"patch": "a"}"#);
    }

    proptest! {
        #![proptest_config(crate::testing::cases(200))]

        #[test]
        fn the_pieces_add_up_to_the_input(characters in prop::collection::vec(any::<char>(), 0..12), step in 1..9usize) {
            let input = String::from_iter(characters);
            let escaped = String::from_iter(input.encode_utf16().map(|unit| format!("\\u{unit:04x}")));
            prop_assert_eq!(&decode(&to_arguments(&input), step), &input);
            prop_assert_eq!(&decode(&format!("{{\"input\": \"{escaped}\"}}"), step), &input);
        }
    }
}
