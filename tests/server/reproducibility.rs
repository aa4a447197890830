//! A request and its seed fix every bit, whatever else the server does.

use std::path::Path;

use sconce::internals::{Capacity, Checkpoint, DeviceChoice, Hardware, LoadOptions, Plan, Query};
use serde_json::{Value, json};

use crate::support::*;

/// An emulated GPU needs shorter outputs.
fn output_tokens() -> usize {
    std::env::var("SCONCE_TEST_OUTPUT_TOKENS").map_or(128, |count| count.parse().unwrap())
}

fn requests(extra: &Value) -> Vec<Value> {
    let request = |index: usize| {
        // The prompts share prefixes, and the one of 250 tokens crosses an attention block boundary while decoding.
        let prompt: Vec<usize> =
            (0..if index == 9 { 250 } else { 3 + 7 * index }).map(|at| 3 + (at * at + at / 40 * index) % 300).collect();
        let base = json!({
            "prompt": prompt, "seed": index, "temperature": 0.8, "max_tokens": output_tokens(), "ignore_eos": true,
            "logprobs": 2, "return_token_ids": true, "n": 1 + index / 14,
        });
        with(&base, extra.clone())
    };
    (0..16).map(request).collect()
}

fn send_sequentially(server: &Server, requests: &[Value]) -> Vec<Value> {
    requests.iter().map(|request| server.ask(COMPLETIONS, request)["choices"].take()).collect()
}

fn send_concurrently(server: &Server, requests: &[Value]) -> Vec<Value> {
    in_parallel(requests, |request| server.ask(COMPLETIONS, request)["choices"].take())
}

/// Asserts that batching, caching, chunked prefill, thread count and preemption change no bit. Returns each request's
/// choices.
fn assert_reproducible(model: &Path, isa: &str, quantize: &str, extra: &Value) -> Vec<Value> {
    let start = |flags: &[&str]| {
        let mut command = sconce("serve", model, &[flags, &["--quantize", quantize]].concat());
        command.env("SCONCE_ISA", isa);
        Server::spawn(command)
    };
    let requests = requests(extra);
    let warm = start(&[]);
    let salted: Vec<_> =
        requests.iter().map(|request| with(request, json!({ "cache_salt": request["seed"].to_string() }))).collect();
    let expected = send_sequentially(&warm, &salted);
    assert!(send_concurrently(&warm, &salted) == expected, "with a warm cache");
    assert!(warm.ask(COMPLETIONS, &salted[9])["usage"]["prompt_tokens_details"]["cached_tokens"] == 224);
    for flags in
        [&[][..], &["--max-num-batched-tokens", "32"], &["--threads", "1"], &["--threads", "3", "--max-num-seqs", "5"]]
    {
        assert!(send_concurrently(&start(flags), &requests) == expected, "with {flags:?}");
    }
    let small_cache = start(&["--kv-cache-tokens", "416"]);
    assert!(send_concurrently(&small_cache, &requests) == expected, "when preempted");
    small_cache.await_log("preempted");

    if warm.log().contains("recurrent states") {
        let few_states = start(&["--state-cache-mib", "1", "--max-num-seqs", "100"]);
        assert!(
            send_concurrently(&few_states, &[&requests[..], &requests].concat())[..16] == expected,
            "with few states"
        );
    }

    for choice in expected.iter().flat_map(list) {
        let ids = [list(&choice["prompt_token_ids"]), list(&choice["token_ids"])].concat();
        let scored = warm.choice(&json!({ "prompt": ids, "echo": true, "max_tokens": 0, "logprobs": 2 }));
        for field in ["token_logprobs", "top_logprobs"] {
            assert!(
                list(&scored["logprobs"][field]).ends_with(list(&choice["logprobs"][field])),
                "when scored with echo"
            );
        }
    }
    expected
}

fn assert_reproducible_and_varied(model: &Path, isa: &str, quantize: &str) {
    let answers = assert_reproducible(model, isa, quantize, &json!({}));
    assert!(answers.iter().all(|choices| list(&choices[0]["token_ids"]).len() == output_tokens()));
    assert_ne!(answers[15][0]["token_ids"], answers[15][1]["token_ids"]);
}

#[test]
fn seeded_requests_are_reproducible_under_any_load() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("qwen3"), isa, "none"));
    // The CUDA kernels do not support these head sizes.
    for family in ["qwen2", "llama-biased"].into_iter().filter(|_| device() != "cuda") {
        assert_reproducible_and_varied(&fixture(family), "", "none");
    }
}

#[test]
fn a_recurrent_model_is_reproducible() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("qwen3.5"), isa, "none"));
}

#[test]
fn experts_are_reproducible() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("qwen3-moe"), isa, "none"));
    for family in ["qwen3.5-moe", "granite-moe"] {
        assert_reproducible_and_varied(&fixture(family), "", "none");
    }
}

#[test]
fn quantized_experts_are_reproducible() {
    instruction_sets()
        .iter()
        .for_each(|isa| assert_reproducible_and_varied(&fixture("gguf/experts.gguf"), isa, "none"));
    for (family, quantize) in [("qwen3.5-moe", "q8_0"), ("mixtral", "q8_0"), ("granite-moe", "q4_k_m")] {
        assert_reproducible_and_varied(&fixture(family), "", quantize);
    }
}

#[test]
fn sliding_windows_are_reproducible() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("mistral"), isa, "none"));
    for (family, quantize) in [("gemma3", "none"), ("gemma3-multimodal", "q8_0")] {
        assert_reproducible_and_varied(&fixture(family), "", quantize);
    }
}

#[test]
fn q8_0_is_reproducible() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("qwen3"), isa, "q8_0"));
}

#[test]
fn every_gguf_type_is_reproducible() {
    instruction_sets().iter().for_each(|isa| assert_reproducible_and_varied(&fixture("gguf/mixed.gguf"), isa, "none"));
    assert_reproducible_and_varied(&fixture("gguf/recurrent.gguf"), "", "none");
    if device() != "cuda" {
        assert_reproducible_and_varied(&fixture("gguf/llama.gguf"), "", "none");
    }
}

#[test]
fn every_quantized_safetensors_format_is_reproducible() {
    QUANTIZED.iter().for_each(|name| assert_reproducible_and_varied(copy_quantized(name).path(), "", "none"));
}

#[test]
fn sampling_with_every_stage_on_is_reproducible() {
    let stages = every_stage();
    assert_reproducible(&fixture("qwen3"), "", "none", &stages);
    assert_reproducible(&fixture("qwen3"), "", "none", &with(&stages, json!({ "guided_regex": "([a-z]{1,6}[ ,])+" })));
}

#[test]
fn the_last_page_of_a_large_kv_cache_gives_the_same_logits_as_the_first() {
    // With many layers a page is large, so the last page's offset exceeds 2^32 elements. Only the pages in use take
    // memory.
    let model = copy_fixture("qwen2-yarn");
    let mut config = read_json(model.path().join("config.json"));
    let path = model.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    let layers = 512;
    for (name, tensor) in tensors.clone().iter().filter(|(name, _)| name.contains("layers.0.")) {
        tensors
            .extend((2..layers).map(|layer| (name.replace("layers.0.", &format!("layers.{layer}.")), tensor.clone())));
    }
    config["num_hidden_layers"] = layers.into();
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    candle_core::safetensors::save(&tensors, &path).unwrap();

    let checkpoint = Checkpoint::open(model.path().to_str().unwrap()).unwrap();
    let hardware = Hardware::open(DeviceChoice::Cpu, Some(1)).unwrap();
    let (mut model, _) =
        hardware.load(&checkpoint.config, checkpoint.weight_map(false).unwrap(), LoadOptions::default()).unwrap();
    let last_page = (1 << 33) / model.page_bytes() + 1;
    model.allocate_cache(Capacity { pages: last_page + 1, states: 0, tokens: 9, sequences: 3, context: 3 }).unwrap();
    let mut plan = Plan::default();
    for (page, tokens) in [(0, [5, 6, 7]), (1, [8, 9, 9]), (last_page, [5, 6, 7])] {
        plan.push_span(&tokens, 0, &[vec![page as u32].into()], 1);
    }
    model.submit(&plan).unwrap();
    let rows = model.compute_logits((0..3).map(Query::plain).collect()).unwrap();
    assert!(rows[0].logits() == rows[2].logits() && rows[0].logits() != rows[1].logits());
}
