//! One client's work does not make the others wait. Progress is counted in tokens, so no test depends on the CPU's
//! speed.

use std::io::{BufRead, BufReader};

use candle_core::Tensor;
use serde_json::{Value, json};

use crate::support::*;

const LARGE_VOCAB_SIZE: usize = 150_000;

/// A tiny model with a vocabulary as large as a real model's.
fn large_vocab_model() -> tempfile::TempDir {
    let model = copy_fixture("qwen3");
    let mut tokenizer = read_json(model.path().join("tokenizer.json"));
    let added: Vec<_> =
        list(&tokenizer["added_tokens"]).iter().map(|token| (token["content"].clone(), token["id"].clone())).collect();
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.extend(added.into_iter().map(|(content, id)| (content.as_str().unwrap().to_owned(), id)));
    let spell = |id: usize| (0..5).map(|place| char::from(b'a' + (id / 26usize.pow(place) % 26) as u8)).collect();
    vocabulary.extend((vocabulary.len()..LARGE_VOCAB_SIZE).map(|id| (spell(id), id.into())));
    std::fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    resize_vocabulary(model.path(), LARGE_VOCAB_SIZE);
    model
}

fn resize_vocabulary(model: &std::path::Path, size: usize) {
    edit_json(model.join("config.json"), json!({ "vocab_size": size }));
    edit_weights(model, |tensors| {
        let embedding = tensors.get_mut("model.embed_tokens.weight").unwrap();
        *embedding = Tensor::repeat(embedding, (size.div_ceil(341), 1)).unwrap().narrow(0, 0, size).unwrap();
    });
}

#[test]
fn slow_sampling_makes_only_its_own_sequences_wait() {
    let model = large_vocab_model();
    let server = Server::start(model.path(), &[]);
    let bystander = json!({ "prompt": "b", "max_tokens": 40, "ignore_eos": true, "seed": 1, "logprobs": 1 });
    let alone = server.choice(&bystander);
    let bias = Value::from_iter((0..LARGE_VOCAB_SIZE).map(|id| (id.to_string(), id % 3)));
    for slow in [json!({ "guided_grammar": "start: s\ns: s s | /[a-z ]/" }), json!({ "logit_bias": bias })] {
        let request = with(&json!({ "prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": true }), slow);
        let mut chunks = server.open_stream(COMPLETIONS, &request);
        chunks.next().unwrap();
        let before = server.metric(&["generation_tokens_total"]);
        assert_eq!(server.choice(&bystander), alone);
        // If all sequences advanced in lockstep, each of the bystander's tokens would wait for 128 slow ones.
        assert!(server.metric(&["generation_tokens_total"]) - before < 40.0 * 64.0);
        drop(chunks);
        server.await_metric("num_requests_running", 0.0);
    }
}

#[test]
fn background_sampling_gives_the_same_tokens_and_survives_aborts_preemption_and_drafts() {
    let model = large_vocab_model();
    let bias =
        Value::from_iter((0..LARGE_VOCAB_SIZE).map(|id| (id.to_string(), if id % 50_000 == 70 { 30 } else { -1 })));
    let request = json!({
        "prompt": ids(40, 1), "n": 12, "max_tokens": 30, "ignore_eos": true, "seed": 1, "logprobs": 2, "logit_bias": bias,
    });
    let expected = Server::start(model.path(), &["--max-num-seqs", "1"]).ask(COMPLETIONS, &request)["choices"].take();
    let drafts = r#"{"method": "ngram", "prompt_lookup_min": 1, "back_off": false}"#;
    let server =
        Server::start(model.path(), &["--kv-cache-tokens", "256", "--speculative-config", drafts, "--enable-admin"]);
    assert!(server.ask(COMPLETIONS, &request)["choices"] == expected);

    let mut chunks = server.open_stream(COMPLETIONS, &with(&request, json!({ "max_tokens": 200 })));
    chunks.nth(20).unwrap();
    server.ask("/abort_request", &json!({ "abort_all": true }));
    server.ask("/flush_cache", &json!({}));
    assert_eq!(chunks.filter(|chunk| chunk["choices"][0]["finish_reason"] == "abort").count(), 12);
}

#[test]
fn a_small_request_and_health_checks_overtake_a_large_batch() {
    let server = Server::start(fixture("qwen3"), &["--max-num-seqs", "8"]);
    let prompts: Vec<_> = (0..1000).map(|variant| ids(2500, variant)).collect();
    let _batch = server.post_unread(&json!({ "prompt": prompts, "max_tokens": 1, "n": 4 }));
    eventually(|| (server.metric(&["num_requests_waiting"]) > 0.0).then_some(()));
    server.choice(&json!({ "prompt": "a", "max_tokens": 1 }));
    assert!(server.metric(&["num_requests_waiting"]) > 500.0);
    (0..300).for_each(|_| assert_eq!(server.get("/health_generate").0, 200));
    assert!(server.metric(&["num_requests_waiting"]) > 0.0);
}

#[test]
fn clients_that_disconnect_during_a_pause_are_removed_from_the_queue() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin"]);
    server.ask("/pause_generation", &json!({}));
    let clients = [(); 4].map(|()| server.post_unread(&json!({ "prompt": vec![[5]; 4096] })));
    server.await_metric("num_requests_waiting", 16_384.0);
    let request = json!({ "prompt": "a", "stream": true });
    assert_eq!(server.post(COMPLETIONS, &request).0, 429);
    drop(clients);
    eventually(|| (server.metric(&["num_requests_waiting"]) == 0.0).then_some(()));
    let _accepted = server.open_stream(COMPLETIONS, &request);
}

#[test]
fn prefill_is_chunked_to_keep_decoding_streams_within_max_stall() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin", "--max-stall", "1"]);
    server.ask("/pause_generation", &json!({}));
    let _stream = server.open_stream(COMPLETIONS, &json!({ "prompt": "a", "max_tokens": 4000, "ignore_eos": true }));
    let prompt = server.open_stream(COMPLETIONS, &json!({ "prompt": ids(4000, 1), "max_tokens": 1 }));
    server.ask("/continue_generation", &json!({}));
    assert_eq!(prompt.count(), 1);
    // With full steps of 512 tokens, the stream would get only 8 tokens during the prefill.
    assert!(server.metric(&["generation_tokens_total"]) > 30.0);
}

#[test]
fn a_queued_stream_gets_keep_alive_comments_and_tells_proxies_not_to_buffer() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin"]);
    server.ask("/pause_generation", &json!({}));
    let connection = server.post_unread(&json!({ "prompt": "a", "stream": true }));
    connection.set_read_timeout(Some(std::time::Duration::from_secs(15))).unwrap();
    let lines = BufReader::new(connection).lines().map(Result::unwrap);
    assert!(Vec::from_iter(lines.take_while(|line| !line.starts_with(':'))).contains(&"x-accel-buffering: no".into()));
}

#[test]
fn a_logit_bias_outside_the_draft_models_vocabulary_does_not_change_the_output() {
    let target = copy_fixture("qwen3");
    resize_vocabulary(target.path(), 512);
    let config = json!({ "model": fixture("qwen3"), "back_off": false }).to_string();
    let request = json!({ "prompt": [5, 500], "seed": 1, "ignore_eos": true, "logit_bias": { "511": 5 }, "repetition_penalty": 0.9 });
    let expected = Server::start(target.path(), &[]).text(&request);
    let server = Server::start(target.path(), &["--speculative-config", &config]);
    assert_eq!(server.text(&request), expected);
    assert!(server.metric(&["spec_decode_num_drafts_total"]) > 0.0 && !server.log().contains("panicked"));
}
