//! Incremental detokenization. The bytes of an incomplete UTF-8 character are held back until the rest arrives.

use encoding_rs::{Decoder, UTF_8};

pub struct Detokenizer(Decoder);

impl Default for Detokenizer {
    fn default() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }
}

impl Detokenizer {
    /// Adds a token's bytes, and returns the characters that are now complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.decode(bytes, false)
    }

    /// Resets the detokenizer. Returns U+FFFD if it held an incomplete character, and otherwise an empty string.
    pub fn flush(&mut self) -> String {
        std::mem::take(self).decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        // The capacity allows for a U+FFFD (3 bytes) for every new and every held byte, so the decoder always consumes
        // all of its input.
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
