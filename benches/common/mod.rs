//! The model for the benchmarks that need one: `SCONCE_BENCH_MODEL`, or else a small model from the Hub.

use std::sync::{Arc, LazyLock};

use sconce::internals::{Checkpoint, Compiler, Fields, SamplingContext, SamplingParams, Source};
use serde_json::Value;

pub static CHECKPOINT: LazyLock<Checkpoint> = LazyLock::new(|| {
    let model = std::env::var("SCONCE_BENCH_MODEL").unwrap_or_else(|_| "HuggingFaceTB/SmolLM2-135M-Instruct".into());
    Checkpoint::open(&model).unwrap()
});

/// The sampling parameters of a request with these fields.
pub fn params(request: Value) -> Arc<SamplingParams> {
    let Checkpoint { tokenizer, config, eos_token_ids, .. } = &*CHECKPOINT;
    let sampling_context =
        Arc::new(SamplingContext::new(Arc::clone(tokenizer), config.vocab_size, eos_token_ids.clone()));
    let mut fields: Fields = serde_json::from_value(request).unwrap();
    let mut params = SamplingParams::take(&mut fields, &sampling_context).unwrap();
    params.grammar = Source::take(&mut fields, &sampling_context.limits)
        .unwrap()
        .map(|source| Compiler::without_sandbox(sampling_context).for_request(None).compile(&source).unwrap());
    fields.finish().unwrap();
    Arc::new(params)
}

pub fn random_tokens(count: usize) -> Vec<u32> {
    (0..count).map(|_| rand::random_range(0..CHECKPOINT.tokenizer.vocab_size().min(30_000) as u32)).collect()
}
