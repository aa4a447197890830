//! Compares the tiny checkpoints' outputs with those that transformers computed.
//!
//! The prompts of models with experts keep every router far from a tie, so these need no looser bounds than dense ones.

use serde_json::{Value, json};

use crate::support::*;

/// The mean error of the prompt's logprobs, in units of transformers' own error in bf16.
fn relative_error(server: &Server, expected: &Value) -> f64 {
    server.mean_logprob_error(expected) / expected["mean_bf16_error"].as_f64().unwrap()
}

#[test]
fn f32_matches_transformers_with_and_without_chunked_prefill() {
    for (family, chunk) in FAMILIES.into_iter().flat_map(|family| [(family, "512"), (family, "37")]) {
        let server = Server::start(fixture(family), &["--dtype", "f32", "--max-num-batched-tokens", chunk]);
        let expected = read_json(fixture(family).join("expected.json"));
        let error = relative_error(&server, &expected);
        assert!(error < 0.002, "{family}: {error}");

        // Send all prefixes in one batch, which exercises forks and prefix cache hits.
        let rows = expected["logits"].as_object().unwrap();
        let prompts: Vec<_> =
            rows.keys().map(|position| &list(&expected["prompt"])[..=position.parse().unwrap()]).collect();
        let answer = server.ask(
            COMPLETIONS,
            &json!({ "prompt": prompts, "max_tokens": 1, "logprobs": 20, "return_tokens_as_token_ids": true }),
        );
        for (choice, logits) in list(&answer["choices"]).iter().zip(rows.values().map(numbers)) {
            let log_sum_exp = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            for (name, logprob) in choice["logprobs"]["top_logprobs"][0].as_object().unwrap() {
                let id: usize = name.strip_prefix("token_id:").unwrap().parse().unwrap();
                assert_close(&[logprob.as_f64().unwrap()], &[logits[id] - log_sum_exp], 1e-3);
            }
        }
    }
}

#[test]
fn the_portable_back_end_matches_transformers() {
    for family in FAMILIES {
        let flags = ["--backend", "portable", "--dtype", "f32", "--max-num-batched-tokens", "53"];
        let expected = read_json(fixture(family).join("expected.json"));
        let error = relative_error(&Server::start(fixture(family), &flags), &expected);
        assert!(error < 0.002, "{family}: {error}");
    }
}

#[test]
fn other_configs_of_the_same_weights_match_transformers() {
    for family in ["qwen3-moe", "mixtral", "smollm3", "mistral", "gemma3", "gemma3-multimodal"] {
        for (name, expected) in read_json(fixture(family).join("variants.json")).as_object().unwrap() {
            let model = copy_with_config(family, &expected["config"]);
            for (dtype, limit) in [("f32", 0.002), ("bf16", bf16_limit())] {
                let error = relative_error(&Server::start(model.path(), &["--dtype", dtype]), expected);
                assert!(error < limit, "{family} {name} {dtype}: {error}");
            }
        }
    }
}

#[test]
fn bf16_and_f16_are_as_accurate_as_transformers_bf16_on_every_instruction_set() {
    let limit = bf16_limit();
    for family in FAMILIES {
        let expected = read_json(fixture(family).join("expected.json"));
        for (isa, dtype) in instruction_sets().iter().flat_map(|isa| [(isa, "bf16"), (isa, "f16")]) {
            let mut command = sconce("serve", fixture(family), &["--dtype", dtype]);
            command.env("SCONCE_ISA", isa);
            let error = relative_error(&Server::spawn(command), &expected);
            assert!(error < if dtype == "bf16" { limit } else { limit / 4.0 }, "{family} {isa} {dtype}: {error}");
        }
    }
}

#[test]
fn q8_0_stays_near_transformers_on_every_instruction_set_and_back_end() {
    for family in ["qwen3", "qwen2", "llama-biased", "qwen3.5", "qwen3-moe", "qwen3.5-moe", "gemma3"] {
        let expected = read_json(fixture(family).join("expected.json"));
        // On CUDA, candle's quantised matmul needs a real card, which the tests may lack.
        let tuned =
            instruction_sets().iter().filter(|_| device() != "cuda" || !["qwen2", "llama-biased"].contains(&family));
        let setups = tuned.map(|&isa| (isa, &[][..])).chain([("", &["--backend", "portable", "--device", "cpu"][..])]);
        for (isa, flags) in setups {
            let mut command = sconce("serve", fixture(family), &[flags, &["--quantize", "q8_0"]].concat());
            command.env("SCONCE_ISA", isa);
            let server = Server::spawn(command);
            // Int8 rounds about twice as coarsely as bf16, and here both weights and activations are quantised.
            // candle's own q8_0, which the portable back end runs, has 3.6 times the error of bf16 on Qwen3.5-MoE.
            let (error, limit) = (relative_error(&server, &expected), if family == "qwen3.5-moe" { 4.0 } else { 3.0 });
            assert!(error < limit && server.log().contains("q8_0 weights"), "{family} {isa} {flags:?}: {error}");
        }
    }
}

#[test]
fn portable_decoding_of_forks_agrees_with_scoring() {
    ["qwen3", "qwen3.5", "mixtral", "gemma3"].into_iter().for_each(assert_decoding_agrees_with_scoring);
}

fn assert_decoding_agrees_with_scoring(family: &str) {
    let server = Server::start(fixture(family), &["--backend", "portable", "--dtype", "f32"]);
    let request = json!({
        "prompt": [vec![7; 45], vec![9; 270], vec![5]], "n": 2, "max_tokens": 24, "seed": 1, "ignore_eos": true, "logprobs": 0,
        "return_token_ids": true,
    });
    for choice in list(&server.ask(COMPLETIONS, &request)["choices"]) {
        let ids = [list(&choice["prompt_token_ids"]), list(&choice["token_ids"])].concat();
        let scored = server.choice(&json!({ "prompt": ids, "echo": true, "logprobs": 0, "max_tokens": 0 }));
        let scored = numbers(&list(&scored["logprobs"]["token_logprobs"])[ids.len() - 24..].into());
        assert_close(&numbers(&choice["logprobs"]["token_logprobs"]), &scored, 1e-3);
    }
}

#[test]
fn check_passes_and_says_why_it_skips_the_reference_model() {
    let last_lines = [": ok", ": ok", "rope_scaling", ": ok", "biases", "gated layers", "gated layers"];
    for (index, family) in FAMILIES.into_iter().enumerate() {
        let output = sconce("check", fixture(family), &[]).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && report.contains(": ok"), "{family}: {report}");
        assert!(last_lines.get(index).is_none_or(|line| report.trim_end().ends_with(line)), "{family}: {report}");
    }
}

#[test]
fn check_fails_when_f16_overflows() {
    let model = copy_fixture("llama");
    scale_weights(model.path(), "layers.0.self_attn.v_proj", 1e5);
    let output = sconce("check", model.path(), &["--dtype", "f16"]).output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stdout).unwrap().contains("FAILED"));
}

#[test]
fn the_index_decides_between_shards_that_repeat_a_name() {
    let model = copy_fixture("qwen2");
    let shards = [1, 2].map(|number| model.path().join(format!("model-0000{number}-of-00002.safetensors")));
    let tensors =
        shards.each_ref().map(|shard| candle_core::safetensors::load(shard, &candle_core::Device::Cpu).unwrap());
    for (own, other) in [(0, 1), (1, 0)] {
        let stale = tensors[other].iter().map(|(name, tensor)| (name.clone(), tensor.zeros_like().unwrap()));
        candle_core::safetensors::save(&stale.chain(tensors[own].clone()).collect(), &shards[own]).unwrap();
    }
    assert!(relative_error(&Server::start(model.path(), &[]), &read_json(model.path().join("expected.json"))) < 1.0);
}
