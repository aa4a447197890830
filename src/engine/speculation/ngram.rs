//! Prompt lookup: finds an earlier occurrence of the sequence's last n tokens, and drafts the tokens that followed it.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{DraftInput, Drafter};
use crate::model::ModelRunner;

/// The range of n.
pub struct Ngram(pub RangeInclusive<usize>);

impl Ngram {
    /// Takes the longest match, and among equally long ones the latest.
    fn lookup(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        let (mut longest, mut start) = (self.0.start() - 1, None);
        for end in (1..if count > 0 { tokens.len() } else { 0 }).rev() {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(*self.0.end());
            let length = pairs.take_while(|(earlier, latest)| earlier == latest).count();
            if length > longest {
                (longest, start) = (length, Some(end));
            }
            if longest == *self.0.end() {
                break;
            }
        }
        // If the continuation reaches the end of the sequence, it is repeated.
        start.map_or(Vec::new(), |start| tokens[start..].iter().copied().cycle().take(count).collect())
    }
}

impl Drafter for Ngram {
    fn draft(&mut self, _: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>> {
        Ok(inputs.iter().map(|input| self.lookup(input.sampler.tokens(), input.max_drafts)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let text = [1, 2, 3, 4, 9, 2, 3, 5, 8, 3, 6, 1, 2, 3];
        let drafts = [1..=3, 1..=2, 1..=1, 4..=5].map(|lengths| Ngram(lengths).lookup(&text, 2));
        assert_eq!(drafts, [&[4, 9][..], &[5, 8], &[6, 1], &[]]);
        assert_eq!(Ngram(2..=4).lookup(&[7, 1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
    }
}
