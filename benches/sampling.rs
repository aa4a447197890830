//! Times sampling one token, compared with candle-transformers' `LogitsProcessor`, at the model's vocabulary size.

mod common;

use std::sync::{Arc, LazyLock};

use candle_core::{Device, Tensor};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use common::{CHECKPOINT, params, random_tokens};
use divan::Bencher;
use sconce::internals::{Isa, LogitsRow, Sampler};
use serde_json::{Value, json};

const HISTORY: usize = 4096;

/// Normally distributed logits, with about the standard deviation of a trained model's.
static ROWS: LazyLock<Vec<Tensor>> = LazyLock::new(|| {
    (0..4).map(|_| Tensor::randn(0f32, 3.0, CHECKPOINT.config.vocab_size, &Device::Cpu).unwrap()).collect()
});

fn main() {
    divan::main();
}

/// Times the positions after the first `skipped`, and starts a new output when one ends.
fn time_positions(bencher: Bencher, request: Value, prompt_length: usize, skipped: usize) {
    let (params, isa) = (params(request), Isa::detect().unwrap());
    let rows: Vec<Vec<f32>> = ROWS.iter().map(|row| row.to_vec1().unwrap()).collect();
    let prompt = Arc::new(random_tokens(prompt_length));
    let mut sampler = Sampler::new(Arc::clone(&params), 0, Arc::clone(&prompt));
    let mut rows = rows.iter().cycle().enumerate();
    let mut position = || {
        let (number, row) = rows.next().unwrap();
        if sampler.sample(LogitsRow::new(row, isa), None).unwrap().is_none_or(|token| token.completes_grammar) {
            sampler = Sampler::new(Arc::clone(&params), number, Arc::clone(&prompt));
        }
    };
    (0..skipped).for_each(|_| position());
    bencher.bench_local(position);
}

#[divan::bench]
fn greedy(bencher: Bencher) {
    time_positions(bencher, json!({ "temperature": 0 }), 1, 0);
}

#[divan::bench]
fn top_k_top_p_min_p(bencher: Bencher) {
    time_positions(bencher, json!({ "temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0.05 }), 1, 0);
}

#[divan::bench]
fn top_k_top_p_min_p_with_trace(bencher: Bencher) {
    let request = json!({ "temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "trace": true });
    time_positions(bencher, request, 1, 0);
}

#[divan::bench]
fn top_p_alone(bencher: Bencher) {
    time_positions(bencher, json!({ "temperature": 0.7, "top_p": 0.95 }), 1, 0);
}

#[divan::bench]
fn untruncated(bencher: Bencher) {
    time_positions(bencher, json!({}), 1, 0);
}

/// Half of the history is prompt, and half output.
#[divan::bench]
fn every_penalty(bencher: Bencher) {
    let request = json!({
        "temperature": 0.7, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1, "presence_penalty": 0.5,
        "frequency_penalty": 0.5, "lz_penalty": 0.15, "dry_multiplier": 0.8,
    });
    time_positions(bencher, request, HISTORY / 2, HISTORY / 2);
}

#[divan::bench(sample_count = 2000, sample_size = 1)]
fn json_grammar(bencher: Bencher) {
    let properties = json!({
        "name": { "type": "string", "maxLength": 40 },
        "age": { "type": "integer", "minimum": 0, "maximum": 120 },
        "tags": { "type": "array", "items": { "enum": ["red", "green", "blue"] }, "maxItems": 3 },
    });
    let schema = json!({ "type": "object", "properties": properties, "required": ["name", "age", "tags"], "additionalProperties": false });
    time_positions(
        bencher,
        json!({ "temperature": 0.7, "top_k": 20, "top_p": 0.95, "guided_json": schema }),
        HISTORY,
        0,
    );
}

fn time_candle(bencher: Bencher, sampling: Sampling) {
    let (mut processor, mut rows) = (LogitsProcessor::from_sampling(0, sampling), ROWS.iter().cycle());
    bencher.bench_local(|| processor.sample(rows.next().unwrap()).unwrap());
}

#[divan::bench]
fn greedy_in_candle_transformers(bencher: Bencher) {
    time_candle(bencher, Sampling::ArgMax);
}

#[divan::bench]
fn top_k_top_p_in_candle_transformers(bencher: Bencher) {
    time_candle(bencher, Sampling::TopKThenTopP { k: 20, p: 0.95, temperature: 0.7 });
}
