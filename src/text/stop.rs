//! Finds stop strings in streamed text. Text that may be the start of a stop string is held back until that is decided.

use std::ops::Range;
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
    /// The parts of `held` that are matched but never sent, in order.
    hidden: Vec<Range<usize>>,
}

impl StopMatcher {
    /// With `keep_stop`, the output includes the matched stop string.
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, held: String::new(), hidden: Vec::new() }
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
        if let Some((_, start, stop)) = matches.min() {
            let stop = stop.clone();
            let text = self.release(start) + if self.keep_stop { &stop } else { "" };
            self.flush();
            return (text, Some(stop));
        }
        let partial_len = self.stops.iter().map(|stop| partial_match_len(&self.held, stop)).max().unwrap_or(0);
        (self.release(self.held.len() - partial_len), None)
    }

    /// Like [`Self::push`], for a special token that is left out of the output. It takes part in the matching only if a
    /// stop string contains all of it.
    pub fn push_hidden(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        if !self.stops.iter().any(|stop| stop.contains(text)) {
            return (String::new(), None);
        }
        self.hidden.push(self.held.len()..self.held.len() + text.len());
        self.push(text, may_stop)
    }

    /// Removes the first `length` bytes of the held text, and returns those that are not hidden.
    fn release(&mut self, length: usize) -> String {
        let mut text: String = self.held.drain(..length).collect();
        for range in self.hidden.iter_mut().rev() {
            text.drain(range.start.min(length)..range.end.min(length));
            *range = range.start.saturating_sub(length)..range.end.saturating_sub(length);
        }
        self.hidden.retain(|range| !range.is_empty());
        text
    }

    /// Returns the text that is still held back.
    pub fn flush(&mut self) -> String {
        self.release(self.held.len())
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
    fn hidden_text_is_not_sent_when_its_match_fails() {
        let mut matcher = StopMatcher::new(["é<x>b".to_owned(), ">é".to_owned()].into(), false);
        assert_eq!(matcher.push("aé", true), ("a".into(), None));
        assert_eq!(matcher.push_hidden("<x>", true), (String::new(), None));
        assert_eq!(matcher.push("<x>", true), ("é<x".into(), None));
        assert_eq!(matcher.flush(), ">");
    }

    #[test]
    fn a_stop_string_that_completed_while_stops_were_off_is_not_matched_later() {
        let mut matcher = StopMatcher::new(["a".to_owned(), "abc".to_owned()].into(), false);
        assert_eq!(matcher.push("xa", false), ("x".into(), None));
        assert_eq!(matcher.push("y", true), ("ay".into(), None));
    }
}
