//! Speculative decoding changes only the speed, never the output.

use std::path::Path;

use sconce::internals::{Capacity, Checkpoint, DTypeChoice, Hardware, LoadOptions, Plan, Query};
use serde_json::{Value, json};

use crate::support::*;

fn serve(model: &Path, config: &Value, flags: &[&str]) -> Server {
    Server::start(model, &[flags, &["--speculative-config", &config.to_string()]].concat())
}

fn drafts(answer: &Value) -> [u64; 2] {
    ["accepted", "rejected"]
        .map(|kind| answer["usage"]["completion_tokens_details"][format!("{kind}_prediction_tokens")].as_u64().unwrap())
}

/// Four requests for each of three temperatures. Few tokens are likely, so even a random drafter is sometimes right.
fn requests() -> Vec<Value> {
    let variants = [
        json!({ "top_k": 3 }),
        json!({ "logit_bias": { "40": 9, "41": 9, "42": 9 }, "min_p": 0.05, "stop": ["FGHHF"], "n": 3 }),
        with(&every_stage(), json!({ "logit_bias": { "70": 6, "71": 6 }, "prompt": "<|im_start|>assistant\n<think>" })),
        with(&every_stage(), json!({ "guided_regex": "([xy]{1,4}[ ,]){3,14}", "echo": true })),
    ];
    let request = |(index, (temperature, variant)): (usize, (f64, &Value))| {
        let base = json!({
            "prompt": ids(20 + 5 * index, 1), "seed": index, "temperature": temperature, "max_tokens": 50, "logprobs": 2,
            "return_token_ids": true, "return_sampling_mask": true,
        });
        with(&base, variant.clone())
    };
    [0.0, 0.8, 1.5]
        .into_iter()
        .flat_map(|temperature| variants.iter().map(move |variant| (temperature, variant)))
        .enumerate()
        .map(request)
        .collect()
}

fn assert_speculation_changes_no_output(family: &str, configs: &[Value]) {
    let (requests, plain) = (requests(), Server::start(fixture(family), &[]));
    let expected = in_parallel(&requests, |request| plain.ask(COMPLETIONS, request));
    for config in configs {
        let eager = with(config, json!({ "back_off": false, "num_speculative_tokens": 4 }));
        let small_cache = ["--kv-cache-tokens", "192", "--max-num-batched-tokens", "20"];
        for (config, flags) in [(&eager, &[][..]), (&eager, &small_cache), (config, &["--max-num-seqs", "2"])] {
            let server = serve(&fixture(family), config, flags);
            let answers = in_parallel(&requests, |request| server.ask(COMPLETIONS, request));
            for (answer, expected) in answers.iter().zip(&expected) {
                assert!(answer["choices"] == expected["choices"], "{config} with {flags:?}, seed {}", answer["seed"]);
            }
            for alike in answers.chunks(4).filter(|_| *config == eager && flags.is_empty()) {
                assert!((0..2).all(|kind| alike.iter().any(|answer| drafts(answer)[kind] > 0)), "{config}");
            }
            if flags == small_cache {
                server.await_log("preempted");
            }
        }
    }
}

fn perturbed_copy(family: &str) -> tempfile::TempDir {
    let model = copy_fixture(family);
    scale_weights(model.path(), "down_proj", 0.8);
    model
}

#[test]
fn no_drafter_changes_an_output() {
    let similar = perturbed_copy("qwen3");
    assert_speculation_changes_no_output(
        "qwen3",
        &[json!({ "method": "ngram", "prompt_lookup_min": 1 }), json!({ "model": similar.path() })],
    );
}

#[test]
fn no_drafter_changes_an_output_of_a_recurrent_model() {
    let similar = perturbed_copy("qwen3.5");
    let draft_model = json!({ "method": "draft_model", "model": similar.path() });
    assert_speculation_changes_no_output(
        "qwen3.5",
        &[json!({ "method": "ngram", "prompt_lookup_min": 1 }), json!({ "method": "mtp" }), draft_model],
    );
}

#[test]
fn no_drafter_changes_an_output_of_a_model_with_experts() {
    let ngram = json!({ "method": "ngram", "prompt_lookup_min": 1 });
    let windowed = copy_with_config("qwen3-moe", &json!({ "use_sliding_window": true, "sliding_window": 19 }));
    assert_speculation_changes_no_output("qwen3-moe", &[ngram, json!({ "model": windowed.path() })]);
    assert_speculation_changes_no_output("qwen3.5-moe", &[json!({ "method": "mtp" })]);
}

#[test]
fn no_drafter_changes_an_output_of_a_model_with_sliding_windows() {
    let ngram = json!({ "method": "ngram", "prompt_lookup_min": 1 });
    // The targets' windows are 21 and 41.
    for (family, windows) in [("mixtral", [json!(13), Value::Null]), ("gemma3", [json!(9), json!(75)])] {
        let models = windows.map(|window| copy_with_config(family, &json!({ "sliding_window": window })));
        let [narrower, wider] = models.each_ref().map(|model| json!({ "model": model.path() }));
        assert_speculation_changes_no_output(family, &[ngram.clone(), narrower, wider]);
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_accepted_because_the_gumbel_noise_is_shared() {
    for family in ["qwen3", "qwen3.5", "mixtral", "gemma3-multimodal"] {
        let config = json!({ "model": fixture(family), "num_speculative_tokens": 3, "back_off": false });
        let server = serve(&fixture(family), &config, &[]);
        for fields in [json!({}), json!({ "top_p": 0.9, "temperature": 1.5 })] {
            let request = json!({ "prompt": ids(45, 1), "max_tokens": 41, "ignore_eos": true });
            assert_eq!(drafts(&server.ask(COMPLETIONS, &with(&request, fields))), [30, 0]);
        }
    }
}

#[test]
fn thinking_and_stops_may_end_among_accepted_drafts() {
    let table = Table::script(&["<think>", "a", "b", "</think>", "c", "d", "e", "f"]);
    // The drafts come from the message, so its tags must be tokens.
    let flags = ["--trust-message-tokens", "--speculative-config", r#"{"method": "ngram", "prompt_lookup_min": 1}"#];
    let (plain, drafting) = (table.serve(&flags[..1]), table.serve(&flags));
    for (fields, content) in
        [(json!({}), "cdef"), (json!({ "stop": ["b", "e"] }), "cd"), (json!({ "max_tokens": 5 }), "c")]
    {
        let request = with(
            &json!({ "messages": [{ "role": "user", "content": "<think>ab</think>cdef" }], "temperature": 0 }),
            fields,
        );
        let answer = drafting.ask(CHAT, &request);
        assert_eq!(answer["choices"], plain.ask(CHAT, &request)["choices"]);
        assert!(answer["choices"][0]["message"]["content"] == content && drafts(&answer)[0] >= 3, "{answer}");
    }
}

#[test]
fn the_mtp_head_matches_an_implementation_in_pytorch() {
    assert_mtp_matches("qwen3.5", "qwen3.5/expected.json", 0.03);
    assert_mtp_matches("gguf/qwen3.5.gguf", "qwen3.5/expected.json", 0.03);
    assert_mtp_matches("qwen3.5-moe", "qwen3.5-moe/expected.json", 0.03);
    assert_mtp_matches("gguf/qwen3.5-moe.gguf", "qwen3.5-moe/expected.json", 0.03);
    // Here the activations are quantised too.
    assert_mtp_matches("gguf/recurrent.gguf", "gguf/recurrent.json", 0.25);
}

fn assert_mtp_matches(model: &str, expected: &str, f16_tolerance: f64) {
    let expected = read_json(fixture(expected));
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt"].clone()).unwrap();
    let checkpoint = Checkpoint::open(fixture(model).to_str().unwrap()).unwrap();
    for (dtype, tolerance) in [(DTypeChoice::F32, 1e-3), (DTypeChoice::F16, f16_tolerance)] {
        let device = if dtype == DTypeChoice::F32 { portable_device() } else { device() };
        let hardware = Hardware::open(device.parse().unwrap(), Some(2)).unwrap();
        let choice = LoadOptions { dtype, ..LoadOptions::default() };
        let (mut model, _) = hardware.load(&checkpoint.config, checkpoint.weight_map(true).unwrap(), choice).unwrap();
        model.allocate_cache(Capacity { pages: 10, states: 1, tokens: 300, sequences: 1, context: 320 }).unwrap();
        model.submit(&Plan::single_sequence(&prompt[..299], 0, 0, 1)).unwrap();
        let (mut plan, mut hidden_rows) = (Plan::single_sequence(&prompt[1..], 0, 1, 1), (0..299).collect::<Vec<_>>());
        for (draft, logits) in list(&expected["mtp_logits"]).iter().map(numbers).enumerate() {
            model.submit_to_mtp(&plan, &hidden_rows).unwrap();
            let row = model.compute_logits(vec![Query::plain(0)]).unwrap()[0].logits().to_vec();
            assert_close(&numbers(&row.into()), &logits, tolerance);
            let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
            (plan, hidden_rows) = (Plan::single_sequence(&[best as u32], 299 + draft, 1, 1), vec![0]);
        }
    }
}

#[test]
fn the_servers_mtp_drafts_match_the_pytorch_implementation() {
    ["qwen3.5", "qwen3.5-moe"].into_iter().for_each(assert_served_drafts_match);
}

fn assert_served_drafts_match(family: &str) {
    let expected = read_json(fixture(family).join("expected.json"));
    let best = |logits: Vec<f64>| (0..332).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
    let config = json!({ "method": "mtp", "rejection_sample_method": "synthetic", "synthetic_acceptance_rate": 1 });
    let server = serve(&fixture(family), &config, &["--dtype", "f32", "--max-num-batched-tokens", "70"]);
    // Drafters ignore constraints and all drafts are accepted, so `allowed_token_ids` forces only the first token.
    let (prompt, last) = (&list(&expected["prompt"])[..299], &expected["prompt"][299]);
    let request = json!({
        "prompt": prompt, "max_tokens": 5, "temperature": 0, "return_token_ids": true, "ignore_eos": true,
        "allowed_token_ids": [last],
    });
    let mut tokens = vec![last.clone()];
    tokens.extend(list(&expected["mtp_logits"]).iter().map(|logits| json!(best(numbers(logits)))));
    // The second request gets the MTP head's KV cache from a prefix cache hit.
    for _ in 0..2 {
        assert_eq!(list(&server.choice(&request)["token_ids"])[..4], tokens);
    }
}

#[test]
fn synthetic_acceptance_gives_the_configured_mean_length() {
    let rate = |rate: f64| (json!({ "synthetic_acceptance_rate": rate }), 1.0 + 3.0 * rate);
    let others = [
        (json!({ "synthetic_acceptance_length": 2.6 }), 2.6),
        (json!({ "synthetic_acceptance_rates": [0.8, 0.4, 0.4] }), 2.6),
    ];
    for (keys, length) in [0.0, 0.3, 0.5, 0.9, 1.0].map(rate).into_iter().chain(others) {
        let config = json!({ "method": "ngram", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic" });
        let flags = ["--speculative-config", &with(&config, keys).to_string()];
        let server = Table::constant(&[("a", 1.0)]).serve(&flags);
        let request =
            json!({ "prompt": "z", "n": 16, "max_tokens": (330.0 * length) as usize, "seed": 1, "temperature": 0 });
        let answer = server.ask(COMPLETIONS, &request);
        // Each step samples one token besides its accepted drafts. Each choice's first step has no drafts and is left
        // out.
        let ([accepted, rejected], tokens) =
            (drafts(&answer), answer["usage"]["completion_tokens"].as_u64().unwrap() - 16);
        let (steps, is_exact) = (tokens - accepted, [1.0, 4.0].contains(&length));
        assert!(
            steps >= 5000 && (tokens as f64 / steps as f64 / length - 1.0).abs() < 0.03,
            "{length}: {}",
            answer["usage"]
        );
        assert!(!is_exact || accepted * rejected == 0);
        assert!(
            answer["system_fingerprint"].as_str().unwrap().contains("invalid")
                && server.log().contains("text is invalid")
        );
        assert_eq!(server.post(COMPLETIONS, &json!({ "prompt": "a", "guided_regex": "a" })).0, 400);
    }
}

#[test]
fn a_draft_model_may_lack_added_tokens_or_have_more_padding() {
    // The fixture has 341 rows, and its added tokens have the ids from 326 to 331.
    let with_rows = |rows: usize| {
        let model = copy_with_config("qwen3", &json!({ "vocab_size": rows }));
        edit_weights(model.path(), |tensors| {
            let embedding = tensors.get_mut("model.embed_tokens.weight").unwrap();
            *embedding = embedding.repeat((2, 1)).unwrap().narrow(0, 0, rows).unwrap();
        });
        model
    };
    let (short, long, fewer_tokens) = (with_rows(329), with_rows(400), with_rows(341));
    let mut tokenizer = read_json(fewer_tokens.path().join("tokenizer.json"));
    tokenizer["added_tokens"].as_array_mut().unwrap().pop();
    std::fs::write(fewer_tokens.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let request = json!({
        "prompt": [40, 331, 41], "seed": 1, "temperature": 1, "max_tokens": 60, "ignore_eos": true,
        "logit_bias": { "331": 1, "330": -1 }, "repetition_penalty": 1.1, "return_token_ids": true,
    });
    let expected = Server::start(fixture("qwen3"), &[]).choice(&request);
    for draft in [short, long, fewer_tokens] {
        let config = json!({ "model": draft.path(), "back_off": false, "num_speculative_tokens": 2 });
        let server = serve(&fixture("qwen3"), &config, &[]);
        let answer = server.ask(COMPLETIONS, &request);
        assert!(answer["choices"][0] == expected && drafts(&answer)[0] > 0, "{answer}");
        assert!(!server.log().contains("panic"), "{}", server.log());
    }
    let too_short = with_rows(300);
    let config = json!({ "model": too_short.path() });
    assert_fails(fixture("qwen3"), &["--speculative-config", &config.to_string()], &["another tokenizer"]);
}

#[test]
fn an_invalid_speculative_config_fails_startup_with_the_reason() {
    let other = copy_fixture("qwen3");
    let tokenizer = std::fs::read_to_string(other.path().join("tokenizer.json")).unwrap();
    std::fs::write(other.path().join("tokenizer.json"), tokenizer.replace("<think>", "<ponder>")).unwrap();
    let synthetic = |keys| {
        with(&json!({ "method": "ngram", "num_speculative_tokens": 2, "rejection_sample_method": "synthetic" }), keys)
    };
    for (config, word) in [
        (json!({ "model": other.path() }), "another tokenizer"),
        (json!({ "method": "mtp" }), "no MTP head"),
        (json!({ "method": "eagle" }), "method"),
        (json!({ "method": "draft_model" }), "model"),
        (json!({ "method": "ngram", "num_speculative_tokens": 0 }), "num_speculative_tokens"),
        (json!({ "method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3 }), "prompt_lookup_min"),
        (json!({ "method": "ngram", "lookup": 3 }), "lookup"),
        (json!({ "method": "ngram", "synthetic_acceptance_rate": 0.5 }), "to be synthetic"),
        (synthetic(json!({})), "synthetic needs"),
        (synthetic(json!({ "synthetic_acceptance_rate": 1.1 })), "from 0 to 1"),
        (synthetic(json!({ "synthetic_acceptance_length": 3.5 })), "from 1 to 3"),
        (synthetic(json!({ "synthetic_acceptance_rates": [0.2, 0.5] })), "do not increase"),
        (synthetic(json!({ "synthetic_acceptance_rate": 1, "synthetic_acceptance_length": 2 })), "contradicts"),
    ] {
        assert_fails(fixture("qwen3"), &["--speculative-config", &config.to_string()], &[word]);
    }
}
