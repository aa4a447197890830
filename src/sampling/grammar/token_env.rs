//! The vocabulary in the form that llguidance needs.

use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use crate::sampling::SamplingContext;

/// Returns the bytes of each token as llguidance sees them. Special tokens, EOS tokens and markers are marked so
/// that they match no text, and a grammar allows them only by naming them. One extra id marks the grammar's end.
pub fn token_bytes(context: &SamplingContext) -> impl Iterator<Item = Vec<u8>> {
    let SamplingContext { tokenizer, eos_token_ids, format, .. } = context;
    let marked = |bytes: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat();
    let bytes_of = move |id: u32| match tokenizer.bytes(id) {
        bytes
            if tokenizer.is_special(id)
                || eos_token_ids.contains(&id)
                || format.marker_ids().any(|marker| marker == id) =>
        {
            marked(bytes)
        }
        bytes => bytes.to_vec(),
    };
    (0..context.num_valid_ids() as u32).map(bytes_of).chain([marked(b"<end of grammar>")])
}

/// The environment has no canonical tokenizer, so llguidance allows every tokenization of the grammar's text. That is
/// the exact constraint.
pub fn token_environment(token_bytes: &[Vec<u8>]) -> TokEnv {
    let count = token_bytes.len() as u32;
    Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(count, count - 1), token_bytes)))
}
