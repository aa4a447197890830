//! On OpenAI's embeddings route, token ids are those of its tokenizer `cl100k_base`. LangChain sends such ids by
//! default, whatever the model, and nothing else in its request tells it from other users of OpenAI's SDK. Read as the
//! served model's ids, they would embed nonsense without an error.

use tiktoken_rs::cl100k_base_singleton;

use crate::budget::reserve_ahead;
use crate::fields::FieldError;

/// The tokenizer's ordinary tokens have the ids below this.
const NUM_TOKENS: u32 = 100_256;
const MAX_TOKEN_BYTES: usize = 128;
/// Another tokenizer's ids for a text almost never agree with `cl100k_base` over this many tokens.
const COMPARED_TOKENS: usize = 32;

/// Whether the lists are what `cl100k_base` gives for some texts. LangChain cuts a long text into several lists at any
/// token, so one long list that agrees is enough.
pub fn round_trips(lists: &[Vec<u32>]) -> bool {
    let agrees = |ids: &Vec<u32>| {
        // The tokens just before a cut may change, so more are decoded than compared.
        let encoded =
            cl100k_base_singleton().encode_ordinary(&decode_known(&ids[..ids.len().min(2 * COMPARED_TOKENS)]));
        encoded.iter().take(COMPARED_TOKENS).eq(ids.iter().take(COMPARED_TOKENS))
    };
    lists.iter().flatten().all(|&id| id < NUM_TOKENS)
        && (lists.iter().filter(|ids| ids.len() >= COMPARED_TOKENS).any(agrees) || lists.iter().all(agrees))
}

fn decode_known(ids: &[u32]) -> String {
    String::from_utf8_lossy(&cl100k_base_singleton().decode_bytes(ids).unwrap_or_default()).into()
}

pub fn decode(field: &str, ids: &[u32]) -> Result<String, FieldError> {
    if let Some(id) = ids.iter().find(|&&id| id >= NUM_TOKENS) {
        return Err(FieldError::new(field, format!("{id} is not an ordinary token of cl100k_base")));
    }
    reserve_ahead(2 * ids.len() * MAX_TOKEN_BYTES).map_err(|refusal| FieldError::new(field, refusal))?;
    Ok(decode_known(ids))
}

/// Builds the tokenizer's tables, so that no request's memory budget is charged for them.
pub fn prepare() {
    cl100k_base_singleton();
}
