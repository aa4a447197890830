//! Tests for Qwen3.5's recurrent layers: decoding from their state, and prefix cache hits on saved states.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn sixty_four_decoded_tokens_match_transformers() {
    for family in ["qwen3.5", "qwen3.5-text"] {
        let expected = read_json(fixture(family).join("expected.json"));
        let (tokens, logprobs) = (list(&expected["decoded"]["tokens"]), numbers(&expected["decoded"]["logprobs"]));
        let request = json!({
            "prompt": expected["prompt"], "max_tokens": 64, "temperature": 0, "ignore_eos": true, "logprobs": 0,
            "return_token_ids": true,
        });
        let choice = Server::start(fixture(family), &["--dtype", "f32"]).choice(&request);
        assert_eq!(list(&choice["token_ids"]), tokens);
        assert_close(&numbers(&choice["logprobs"]["token_logprobs"]), &logprobs, 1e-3);

        // In 16 bits a near tie may go the other way, so score transformers' tokens, one per step, instead of
        // generating.
        let server = Server::start(fixture(family), &["--max-num-batched-tokens", "1"]);
        assert!(server.log().contains("tuned back end") || device() == "metal");
        let ids = [list(&expected["prompt"]), tokens].concat();
        let scored = server.choice(&json!({ "prompt": ids, "echo": true, "logprobs": 0, "max_tokens": 0 }));
        let ours = numbers(&list(&scored["logprobs"]["token_logprobs"])[ids.len() - 64..].into());
        let error = ours.iter().zip(&logprobs).map(|(ours, theirs)| (ours - theirs).abs()).sum::<f64>() / 64.0;
        assert!(error < expected["mean_bf16_error"].as_f64().unwrap(), "{family}: {error}");
    }
}

/// Returns the first choice, and the number of prompt tokens that were not found in the cache.
fn complete(server: &Server, request: &Value) -> (Value, u64) {
    let mut answer = server.ask(COMPLETIONS, request);
    let count = |pointer| answer.pointer(pointer).unwrap().as_u64().unwrap();
    let computed = count("/usage/prompt_tokens") - count("/usage/prompt_tokens_details/cached_tokens");
    (answer["choices"][0].take(), computed)
}

#[test]
fn a_greedy_call_and_its_continuation_recompute_little_and_equal_greedy_first_token() {
    let server = Server::start(fixture("qwen3.5"), &[]);
    for length in [1000, 1007, 1008, 1024] {
        let base = json!({
            "prompt": ids(length, length), "seed": 3, "temperature": 0.4, "ignore_eos": true, "return_token_ids": true,
        });
        let (first, _) = complete(&server, &with(&base, json!({ "max_tokens": 1, "temperature": 0 })));
        let longer = [list(&base["prompt"]), list(&first["token_ids"])].concat();
        let (second, computed) = complete(&server, &with(&base, json!({ "prompt": longer, "max_tokens": 8 })));
        assert!(computed < 64, "{computed}");
        let once = with(&base, json!({ "max_tokens": 9, "greedy_first_token": true, "cache_salt": "apart" }));
        assert_eq!(list(&server.choice(&once)["token_ids"])[1..], *list(&second["token_ids"]));
    }
}

#[test]
fn a_follow_up_and_a_second_turn_hit_the_cache_and_change_no_bit() {
    let server = Server::start(fixture("qwen3.5"), &[]);
    let base = json!({ "seed": 1, "ignore_eos": true, "return_token_ids": true, "logprobs": 3, "max_tokens": 4 });
    let (first, _) = complete(&server, &with(&base, json!({ "prompt": ids(130, 1), "max_tokens": 70 })));
    let follow_up = [list(&first["prompt_token_ids"]), list(&first["token_ids"]), &[json!(9)]].concat();
    // In a second turn, a chat template drops the end of the generation prompt. Here that crosses a page boundary.
    let second_turn = [&ids(130, 1)[..125], &ids(20, 2)].concat();
    for (prompt, expected) in [(json!(follow_up), 201 - 192), (json!(second_turn), 145 - 96)] {
        let request = with(&base, json!({ "prompt": prompt }));
        let (cold, _) = complete(&server, &with(&request, json!({ "cache_salt": expected.to_string() })));
        assert_eq!(complete(&server, &request), (cold, expected));
    }
}

#[test]
fn the_state_cache_size_limits_the_running_sequences() {
    // A state has 3 layers of 2 heads, each with 3 x 80 inputs and a matrix of 32 x 16: 18,048 bytes.
    let server = Server::start(fixture("qwen3.5"), &["--state-cache-mib", "1"]);
    // Where a GPU's states grow as they fill, each is planned with a fourth layer.
    let counts: &[_] = if ["cpu", "cuda"].contains(&&*device()) { &[(58, 29)] } else { &[(58, 29), (43, 21)] };
    let is_logged = |(states, sequences): &_| {
        [format!("{states} recurrent states"), format!("up to {sequences} sequences")]
            .iter()
            .all(|text| server.log().contains(text))
    };
    assert!(counts.iter().any(is_logged), "{}", server.log());
    let request = json!({ "prompt": "a", "n": 100, "max_tokens": 3, "seed": 1, "ignore_eos": true, "logprobs": 0 });
    let crowded = Server::start(fixture("qwen3.5"), &["--state-cache-mib", "1", "--max-num-seqs", "100"]);
    assert_eq!(crowded.ask(COMPLETIONS, &request)["choices"], server.ask(COMPLETIONS, &request)["choices"]);
}
