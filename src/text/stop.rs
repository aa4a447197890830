//! Finds stop strings in streamed text. Text that may be the start of a stop string is held back until that is decided.

use std::sync::Arc;

/// The length of the longest suffix of `text` that is a proper prefix of `pattern`.
pub fn partial_match_len(text: &str, pattern: &str) -> usize {
    let max_len = text.len().min(pattern.len().saturating_sub(1));
    (1..=max_len).rfind(|&length| text.as_bytes().ends_with(&pattern.as_bytes()[..length])).unwrap_or(0)
}

pub struct StopMatcher {
    /// No stop string is empty.
    stops: Arc<[String]>,
    keep_stop: bool,
    held: String,
}

impl StopMatcher {
    /// With `keep_stop`, the output includes the matched stop string.
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, held: String::new() }
    }

    /// Adds `text`. Returns the text that can now be sent, and the stop string that matched, if any.
    ///
    /// The match that ends first wins, and among those the longest, so the result does not depend on how the text is
    /// chunked. If `may_stop` is false, a complete stop string counts as ordinary text.
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        let seen = self.held.len();
        self.held.push_str(text);
        let matches = self.stops.iter().filter(|_| may_stop).filter_map(|stop| {
            let from = self.held.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            let start = from + self.held[from..].find(stop.as_str())?;
            Some((start + stop.len(), start, stop))
        });
        if let Some((end, start, stop)) = matches.min() {
            let stop = stop.clone();
            self.held.truncate(if self.keep_stop { end } else { start });
            return (self.flush(), Some(stop));
        }
        let partial_len = self.stops.iter().map(|stop| partial_match_len(&self.held, stop)).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - partial_len).collect(), None)
    }

    /// Returns the text that is still held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::cases(2000))]

        #[test]
        fn any_chunking_gives_the_text_before_the_first_stop_string(
            pieces in prop::collection::vec("[ab🦜é]{0,3}", 0..8),
            stops in prop::collection::vec("[ab🦜é]{1,4}", 0..3),
            keep_stop: bool,
        ) {
            let whole = pieces.concat();
            let expected = whole.char_indices().find_map(|(at, c)| {
                let prefix = &whole[..at + c.len_utf8()];
                let stop = stops.iter().filter(|stop| prefix.ends_with(*stop)).max_by_key(|stop| stop.len())?;
                Some((if keep_stop { prefix } else { prefix.strip_suffix(stop)? }.to_owned(), Some(stop.clone())))
            });

            let mut matcher = StopMatcher::new(stops.into(), keep_stop);
            let mut text = String::new();
            let stop = pieces.iter().find_map(|piece| {
                let (released, stop) = matcher.push(piece, true);
                text += &released;
                stop
            });
            prop_assert_eq!((text + &matcher.flush(), stop), expected.unwrap_or((whole, None)));
        }
    }

    #[test]
    fn a_stop_string_that_completed_while_stops_were_off_is_not_matched_later() {
        let mut matcher = StopMatcher::new(["a".to_owned(), "abc".to_owned()].into(), false);
        assert_eq!(matcher.push("xa", false), ("x".into(), None));
        assert_eq!(matcher.push("y", true), ("ay".into(), None));
    }
}
