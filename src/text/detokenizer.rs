//! Turns tokens into text as they come, and holds back the bytes of an unfinished character.

use encoding_rs::{Decoder, UTF_8};

pub struct Detokenizer(Decoder);

impl Default for Detokenizer {
    fn default() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }
}

impl Detokenizer {
    /// The text that a token's bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.decode(bytes, false)
    }

    /// U+FFFD if a character is unfinished. What follows starts afresh.
    pub fn flush(&mut self) -> String {
        std::mem::take(self).decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        // Room for U+FFFD in place of each new and each held byte, so all input is consumed.
        let mut text = String::with_capacity(3 * (bytes.len() + 4));
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        text
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::cases(500))]

        #[test]
        fn incremental_output_equals_the_lossy_decoding_of_all_bytes(
            pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(&b"a\xef\xbb\xbf\xf0\x9f\xa6\x9c\xc3\xff"[..]), 0..4), 0..12)
        ) {
            let mut detokenizer = Detokenizer::default();
            let text: String = pieces.iter().map(|piece| detokenizer.push(piece)).collect();
            prop_assert_eq!(text + &detokenizer.flush(), String::from_utf8_lossy(&pieces.concat()).into_owned());
        }
    }
}
