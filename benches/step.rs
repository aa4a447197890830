//! Times one engine step, sampling included, against candle-transformers' model in f32. Items are tokens.

mod common;

use std::sync::Arc;

use common::{CHECKPOINT, params, random_tokens};
use divan::Bencher;
use sconce::internals::{
    Capacity, DeviceChoice, EngineCore, Hardware, Limits, LoadOptions, MaxTokens, ReferenceModel, Request,
    RequestOptions, RequestTracker,
};
use serde_json::json;

const PREFILL: usize = 512;
const CONTEXT: usize = 64;

fn main() {
    divan::main();
}

fn core() -> EngineCore {
    let hardware = Hardware::open(DeviceChoice::Auto, None).unwrap();
    let (model, _) =
        hardware.load(&CHECKPOINT.config, CHECKPOINT.weight_map(false).unwrap(), LoadOptions::default()).unwrap();
    EngineCore::new(
        model,
        None,
        Capacity { sequences: 16, tokens: 16 * CONTEXT, pages: 128, states: 32, context: 1024 },
        hardware.pool,
        Arc::default(),
    )
    .unwrap()
}

/// The caller must keep the result, because dropping it cancels the request.
fn add(core: &mut EngineCore, request: Request) -> impl Sized + use<> {
    let tracker = RequestTracker::new("bench", Limits::default().unsent_tokens).unwrap();
    let (sender, outputs) = tracker.open(&request, &Arc::default());
    core.add(&[sender]);
    outputs
}

fn request(streams: usize, prompt_length: usize, max_tokens: usize) -> Request {
    let prompts = (0..streams).map(|_| random_tokens(prompt_length)).collect();
    let fields = json!({ "temperature": 0.7, "top_k": 20, "top_p": 0.95, "ignore_eos": true });
    let (params, options) =
        (Arc::into_inner(params(fields)).unwrap(), RequestOptions::new(MaxTokens::Exact(max_tokens)));
    Request::new("bench", ("prompt", prompts), params, options, 1024).unwrap()
}

#[divan::bench(sample_count = 5, sample_size = 1, items_count = PREFILL)]
fn prefill(bencher: Bencher) {
    let mut core = core();
    bencher.with_inputs(|| request(1, PREFILL, 1)).bench_local_values(|request| {
        let _updates = add(&mut core, request);
        core.step().unwrap();
    });
}

#[divan::bench(args = [1, 16], sample_count = 40, sample_size = 1)]
fn decode(bencher: Bencher, streams: usize) {
    let mut core = core();
    let _updates = add(&mut core, request(streams, CONTEXT, CONTEXT));
    core.step().unwrap();
    bencher.counter(streams).bench_local(|| core.step().unwrap());
    assert!(!core.is_idle(), "the streams ended before the last sample");
}

#[divan::bench(sample_count = 3, sample_size = 1, items_count = PREFILL)]
fn prefill_in_candle_transformers(bencher: Bencher) {
    let mut reference = ReferenceModel::load(&CHECKPOINT, PREFILL).unwrap();
    bencher.with_inputs(|| random_tokens(PREFILL)).bench_local_values(|tokens| reference.forward(&tokens, 0).unwrap());
}

#[divan::bench(sample_count = 40, sample_size = 1, items_count = 1usize)]
fn decode_in_candle_transformers(bencher: Bencher) {
    let mut reference = ReferenceModel::load(&CHECKPOINT, PREFILL).unwrap();
    reference.forward(&random_tokens(CONTEXT), 0).unwrap();
    let mut positions = CONTEXT..;
    bencher.bench_local(|| reference.forward(&[1], positions.next().unwrap()).unwrap());
}
