//! The DRY ("don't repeat yourself") penalty. A token that would extend a repeat of earlier text is penalised by an
//! amount that grows exponentially with the repeat's length.

use rustc_hash::FxHashMap;

use crate::sampling::settings::Settings;
use crate::text::Tokenizer;

/// Caps the penalty at a value that is far larger than any logit, but cannot overflow an f32.
const MAX_PENALTY: f64 = 1e15;

/// Returns each penalised token with the amount to subtract from its logit.
pub fn penalties(tokens: &[u32], settings: &Settings, tokenizer: &Tokenizer) -> impl Iterator<Item = (u32, f64)> {
    let is_breaker = |id: u32| {
        let contains =
            |breaker: &String| tokenizer.bytes(id).windows(breaker.len()).any(|part| part == breaker.as_bytes());
        settings.dry_sequence_breakers.iter().any(contains)
    };
    let reversed: Vec<u32> = tokens.iter().rev().copied().collect();
    let matches = match_lengths(&reversed);
    // A match and the current suffix hold the same tokens, so only the suffix is searched for sequence breakers.
    let longest = matches.iter().copied().max().unwrap_or(0);
    let unbroken = reversed[..longest].iter().position(|&id| is_breaker(id)).unwrap_or(longest);

    let mut longest_by_token = FxHashMap::<u32, usize>::default();
    for (&next_token, &length) in reversed.iter().zip(matches.iter().skip(1)) {
        if let Some(excess) = length.min(unbroken).checked_sub(settings.dry_allowed_length) {
            let longest = longest_by_token.entry(next_token).or_default();
            *longest = excess.max(*longest);
        }
    }
    let penalty =
        |excess: usize| (settings.dry_multiplier * libm::pow(settings.dry_base, excess as f64)).min(MAX_PENALTY);
    longest_by_token.into_iter().map(move |(id, excess)| (id, penalty(excess)))
}

/// For each start after 0, returns the length of the longest common prefix of `tokens[start..]` and `tokens`. This is
/// the Z algorithm, which takes linear time.
fn match_lengths(tokens: &[u32]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    let mut furthest = 0..0;
    for start in 1..tokens.len() {
        let known = if start < furthest.end { lengths[start - furthest.start].min(furthest.end - start) } else { 0 };
        let more = tokens[start + known..].iter().zip(&tokens[known..]).take_while(|(a, b)| a == b).count();
        lengths[start] = known + more;
        if start + lengths[start] > furthest.end {
            furthest = start..start + lengths[start];
        }
    }
    lengths
}
