//! The LZ penalty. A token's logit falls by `penalty × (n − 2)` for each earlier occurrence of the n-gram that the
//! token would complete, for n from 3 to 5.

const WINDOW: usize = 256;
const MAX_NGRAM: usize = 5;

/// Returns tokens with the amounts to subtract from their logits. A token may occur several times, and its amounts add
/// up.
pub fn penalties(output: &[u32], penalty: f64) -> impl Iterator<Item = (u32, f64)> {
    let window = &output[output.len().saturating_sub(WINDOW)..];
    (2..window.len()).filter_map(move |at| {
        let before = window[..at].iter().rev().zip(window.iter().rev()).take(MAX_NGRAM - 1);
        let matched = before.take_while(|(earlier, recent)| earlier == recent).count();
        let weight: usize = (3..=matched + 1).map(|n| n - 2).sum();
        (weight > 0).then_some((window[at], penalty * weight as f64))
    })
}
