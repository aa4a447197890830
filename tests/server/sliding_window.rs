//! Layers with a sliding window release the pages that have left it, and that changes no bit.

use serde_json::{Value, json};

use crate::support::*;

const PAGE_TOKENS: usize = 32;
/// The fixtures whose layers are all windowed, with their windows.
const ALL_WINDOWED: [(&str, usize); 2] = [("mistral", 45), ("mixtral", 21)];

fn request(prompt: &[usize], max_tokens: usize) -> Value {
    json!({
        "prompt": prompt, "max_tokens": max_tokens, "seed": 1, "ignore_eos": true, "logprobs": 2, "return_token_ids": true,
    })
}

/// A server with steps of up to one page, and a cache of `pages`.
fn serve_with_pages(family: &str, pages: usize) -> Server {
    let tokens = (pages * PAGE_TOKENS).to_string();
    Server::start(fixture(family), &["--kv-cache-tokens", &tokens, "--max-num-batched-tokens", "32"])
}

fn context(server: &Server) -> usize {
    server.get("/v1/models").1["data"][0]["max_model_len"].as_u64().unwrap() as usize
}

#[test]
fn a_cache_of_one_window_and_one_step_serves_ten_windows_of_prompt_and_of_output() {
    for (family, window) in ALL_WINDOWED {
        // A step of 32 tokens can lie in two pages.
        let pages = (window - 1).div_ceil(PAGE_TOKENS) + 2;
        let (small, large) = (serve_with_pages(family, pages), Server::start(fixture(family), &[]));
        assert_eq!(context(&small), 4096, "{family}");
        let alone = request(&ids(10 * window, 1), 10 * window);
        assert!(small.choice(&alone) == large.choice(&alone), "{family}");
        assert_eq!(small.metric(&["num_preemptions_total"]), 0.0, "{family}");

        // These do not fit together. A preempted choice computes far more tokens again than the cache holds.
        let crowd = with(&alone, json!({ "prompt": [ids(10 * window, 2), ids(window, 3)], "n": 2, "max_tokens": 70 }));
        assert!(small.ask(COMPLETIONS, &crowd)["choices"] == large.ask(COMPLETIONS, &crowd)["choices"], "{family}");
        small.await_log("preempted");
    }
}

/// The pages that a sequence holds while it decodes, at some position after a prompt of `length`.
fn pages_held(window: Option<usize>, length: usize) -> usize {
    const PAGES: usize = 4096;
    let model = copy_with_config("mistral", &json!({ "sliding_window": window, "max_position_embeddings": 1 << 16 }));
    let tokens = (PAGES * PAGE_TOKENS).to_string();
    let server = Server::start(model.path(), &["--kv-cache-tokens", &tokens, "--enable-admin"]);
    let mut chunks = server.open_stream(COMPLETIONS, &request(&ids(length, 1), 60_000));
    assert!(chunks.nth(1).is_some());
    server.ask("/pause_generation", &json!({ "mode": "in_place" }));
    (server.metric(&["kv_cache_usage_perc"]) * PAGES as f64).round() as usize
}

#[test]
fn a_sequence_of_ten_windows_holds_no_more_pages_than_two_windows_fill() {
    let window: usize = 45;
    for length in [2 * window, 10 * window] {
        let pages = pages_held(Some(window), length);
        assert!((2..=(2 * window).div_ceil(PAGE_TOKENS)).contains(&pages), "{pages} pages after {length} tokens");
    }
    assert!(pages_held(None, 10 * window) > 10 * window / PAGE_TOKENS);
}

#[test]
fn full_layers_get_the_pages_that_windowed_layers_do_not_need() {
    for family in ["gemma3", "gemma3-multimodal", "qwen2-window"] {
        let (small, large) = (serve_with_pages(family, 10), Server::start(fixture(family), &[]));
        let context = context(&small);
        assert!((15 * PAGE_TOKENS..4096).contains(&context), "{family}: {context}");
        let longest = request(&ids(context - 70, 1), 70);
        let choice = small.choice(&longest);
        assert!(list(&choice["token_ids"]).len() == 70 && choice == large.choice(&longest), "{family}");
        assert_eq!(small.post(COMPLETIONS, &request(&ids(context + 1, 1), 1)).0, 400, "{family}");
    }
}

/// A prompt that shares exactly its first `shared` tokens with `ids(_, 1)`.
fn diverging(shared: usize) -> Vec<usize> {
    [ids(shared, 1), vec![300; 9]].concat()
}

fn cached_tokens(answer: &Value) -> usize {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

#[test]
fn a_prompt_hits_the_cache_wherever_it_diverges_and_no_bit_changes() {
    for family in ["mistral", "mixtral", "gemma3", "qwen2-window", "qwen3-moe"] {
        // With small steps, the first prompt has released its early pages long before it ends.
        let warm = Server::start(fixture(family), &["--max-num-batched-tokens", "50"]);
        let cold = Server::start(fixture(family), &[]);
        warm.choice(&request(&ids(300, 1), 1));
        for shared in [290, 33, 64, 95, 161, 256] {
            let request = with(&request(&diverging(shared), 40), json!({ "n": 2 }));
            let answer = warm.ask(COMPLETIONS, &request);
            assert_eq!(cached_tokens(&answer), shared / PAGE_TOKENS * PAGE_TOKENS, "{family}");
            let expected = cold.ask(COMPLETIONS, &with(&request, json!({ "cache_salt": shared.to_string() })));
            assert!(cached_tokens(&expected) == 0 && answer["choices"] == expected["choices"], "{family} at {shared}");
        }
    }
}

#[test]
fn a_hit_needs_only_the_pages_of_its_last_window() {
    let (small, large) = (serve_with_pages("mistral", 8), Server::start(fixture("mistral"), &[]));
    small.choice(&request(&ids(650, 1), 1));
    // Eight pages cannot hold the prompt's twenty-one, so its start has been evicted and its end has not.
    for (shared, cached) in [(645, 640), (100, 0)] {
        let request = request(&diverging(shared), 20);
        let answer = small.ask(COMPLETIONS, &request);
        assert_eq!(cached_tokens(&answer), cached);
        assert!(answer["choices"][0] == large.choice(&request), "at {shared}");
    }
}

/// A draft model that read released pages would change no output, but fewer of its drafts would be accepted.
#[test]
fn a_draft_model_with_another_window_drafts_the_same_after_small_steps_and_cache_hits() {
    for window in [json!(38), json!(90), Value::Null] {
        let draft = copy_with_config("mistral", &json!({ "sliding_window": window }));
        let config = json!({ "model": draft.path(), "num_speculative_tokens": 3, "back_off": false }).to_string();
        let [plain, chunked] = [&[][..], &["--max-num-batched-tokens", "20", "--kv-cache-tokens", "448"]]
            .map(|flags| Server::start(fixture("mistral"), &[flags, &["--speculative-config", &config]].concat()));
        // In small steps, a draft model is late to start after a long prompt, so those get a short one.
        for (other, prompt, cached) in [(&plain, 200, 192), (&chunked, 15, 0)] {
            let answers = [&plain, other].map(|server| server.ask(COMPLETIONS, &request(&ids(prompt, 1), 250)));
            let [first, second] = answers.each_ref().map(|answer| &answer["usage"]["completion_tokens_details"]);
            assert!(first["accepted_prediction_tokens"].as_u64() > Some(10), "{window}: {first}");
            assert!(cached_tokens(&answers[1]) == cached && first == second, "{window}: {first} {second}");
        }
    }
}
