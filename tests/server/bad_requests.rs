//! An invalid request gets a clear error, and does not affect other requests.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn errors_name_the_invalid_field_and_do_not_affect_a_running_request() {
    let server = Server::start(fixture("qwen3"), &[]);
    let long = json!({ "prompt": "the", "max_tokens": 1500, "ignore_eos": true, "seed": 1 });
    let wrong: Value = json!({
        "prompt": [null, "", [], [[]], [""], 7, [9999999], [-1], [1.5], ["a", 1], { "a": 1 }],
        "max_tokens": [-2, 1.5, "9", 4096, u64::MAX], "min_tokens": [17, -1], "n": [0, 129], "seed": [1.5, "1", 1e30],
        "temperature": [-0.1, 1e9, "hot"], "top_k": [-2, 1.5], "top_p": [-0.1, 1.5], "min_p": [-1, 2], "top_n_sigma": [-2],
        "repetition_penalty": [0, -1], "presence_penalty": [2.5], "frequency_penalty": [-3], "repetition_penalty_window": [-1],
        "lz_penalty": [-1], "dry_multiplier": [-1], "dry_base": [0.5], "dry_allowed_length": [0], "dry_sequence_breakers": [[""], "\n"],
        "logit_bias": [{ "9999999": 1 }, { "cat": 1 }, { "-1": 1 }, { "5": 101 }, [1]], "allowed_token_ids": [[], [341], [340]],
        "bad_words": [[""], "cat"], "stop_token_ids": [[341]], "stop": ["", [""], 7, vec!["x"; 65]], "logprobs": [-1, 21, true],
        "logprobs_mode": ["logits"], "greedy_threshold": [1.5], "thinking_token_budget": [-2], "truncate_prompt_tokens": [0, -2],
        "stream": ["yes"], "stream_options": [true], "echo": [1], "priority": ["high"], "cache_salt": [""], "model": [3],
        "suffix": ["end"], "best_of": [3], "use_beam_search": [true], "prompt_logprobs": [-1, 21], "return_sampling_mask": [true],
    });
    std::thread::scope(|scope| {
        let running = scope.spawn(|| server.text(&long));
        for (field, values) in wrong.as_object().unwrap() {
            for value in list(values) {
                server.refusal(COMPLETIONS, &with(&json!({ "prompt": "the" }), json!({ field: value })), field);
            }
        }
        assert_eq!(running.join().unwrap(), server.text(&long));
    });
}

#[test]
fn errors_name_the_schedule_rule_that_cannot_apply() {
    let server = Server::start(fixture("qwen3"), &[]);
    for (rule, field) in [
        (json!({ "positions": [3, 3], "temperature": 0 }), ".positions"),
        (json!({ "positions": [], "temperature": 0 }), ".positions"),
        (json!({ "phase": "dreaming", "temperature": 0 }), ".phase"),
        (json!({ "top_p": 2 }), ".top_p"),
        (json!({ "seed": 2 }), ".seed"),
        (json!({ "positions": [1] }), ""),
    ] {
        let request = json!({ "prompt": "the", "sampling_schedule": [{ "top_k": 1 }, rule] });
        server.refusal(COMPLETIONS, &request, &format!("sampling_schedule[1]{field}"));
    }

    let model = copy_fixture("qwen3");
    let path = model.path().join("tokenizer.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("think>", "muse>")).unwrap();
    let server = Server::start(model.path(), &[]);
    server.refusal(COMPLETIONS, &json!({ "prompt": "the", "thinking_token_budget": 5 }), "thinking_token_budget");
    let request = json!({ "prompt": "the", "sampling_schedule": [{ "phase": "thinking", "top_k": 1 }] });
    assert!(server.refusal(COMPLETIONS, &request, "sampling_schedule[0].phase").contains("no <think> tag"));
}

#[test]
fn context_overflow_reports_its_code_the_limit_and_the_needed_length() {
    let server = Server::start(fixture("qwen3"), &["--max-model-len", "50"]);
    for (request, needed) in [
        (json!({ "prompt": vec![5; 40], "max_tokens": 11 }), "51"),
        (json!({ "prompt": vec![5; 60] }), "61"),
        (json!({ "prompt": "cat ".repeat(1_000_000) }), "at least"),
    ] {
        let (status, answer) = server.post(COMPLETIONS, &request);
        let message = answer["error"]["message"].as_str().unwrap();
        assert!(
            status == 400
                && answer["error"]["code"] == "context_length_exceeded"
                && message.contains("This model's maximum context length is 50 tokens")
                && message.contains(needed),
            "{answer}"
        );
    }
    server.choice(&json!({ "prompt": vec![5; 40], "max_tokens": 10 }));
}

#[test]
fn every_http_error_has_openais_shape() {
    let server = Server::start(fixture("qwen3"), &[]);
    let posted = |route, body: &str| {
        let (status, text) = server.post_text(route, body);
        (status, serde_json::from_str::<Value>(&text).unwrap())
    };
    for ((status, answer), expected) in [
        (posted(COMPLETIONS, ""), 400),
        (posted(COMPLETIONS, "{\"prompt\": "), 400),
        (posted(COMPLETIONS, "[1]"), 400),
        (posted(COMPLETIONS, &format!("{{\"a\": {}", "[".repeat(100_000))), 400),
        (posted(COMPLETIONS, &" ".repeat((32 << 20) + 1)), 413),
        (posted(COMPLETIONS, r#"{"prompt": "a", "model": "other"}"#), 404),
        (posted("/detokenize", r#"{"tokens": [341]}"#), 400),
        (posted("/tokenize", "{}"), 400),
        (server.get("/v1/models/other"), 404),
        (server.get("/v1/models/%ff"), 400),
        (server.get("/v2/nothing"), 404),
        (server.get(COMPLETIONS), 405),
    ] {
        let keys: Vec<_> = answer["error"].as_object().unwrap().keys().collect();
        assert!(status == expected && keys == ["message", "type", "param", "code"], "{status} {answer}");
    }
}

#[test]
fn half_of_a_surrogate_pair_is_read_as_the_replacement_character() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let call = json!({ "function": { "name": "f", "arguments": r#"{"k%": "v%"}"# } });
    let tool_use = json!({ "type": "tool_use", "name": "f", "input": { "k@": "v@" } });
    let item = with(&call["function"], json!({ "type": "function_call", "call_id": "1" }));
    let turns = |assistant: Value| json!({ "messages": [assistant, { "role": "user", "content": "A fox @" }] });
    for (route, request, pointer) in [
        (COMPLETIONS, json!({ "prompt": "A fox @", "@": 1 }), "/choices/0/prompt_token_ids"),
        (
            GENERATE,
            json!({ "text": "A fox @", "sampling_params": { "max_new_tokens": 1 } }),
            "/meta_info/prompt_tokens",
        ),
        ("/tokenize", json!({ "prompt": "@@ fox" }), "/tokens"),
        (CHAT, turns(json!({ "role": "assistant", "tool_calls": [call] })), "/prompt_token_ids"),
        ("/v1/responses", json!({ "input": [item, { "role": "user", "content": "A fox @" }] }), "/prompt_token_ids"),
        ("/v1/messages", turns(json!({ "role": "assistant", "content": [tool_use] })), "/prompt_token_ids"),
    ] {
        let more = if route == GENERATE { json!({}) } else { json!({ "max_tokens": 1, "return_token_ids": true }) };
        // `%` is within JSON that is itself in a string, so its escape is escaped again.
        let prompt = |escape: &str| {
            let body = with(&request, more.clone()).to_string().replace('@', escape);
            let (status, answer) = server.post_text(route, &body.replace('%', &escape.replace('\\', r"\\")));
            assert_eq!(status, 200, "{answer}");
            answer.parse::<Value>().unwrap().pointer(pointer).unwrap().clone()
        };
        assert_eq!([prompt(r"\ud83e"), prompt(r"\uDD8A")], [(); 2].map(|()| prompt("\u{fffd}")), "{route}");
        assert_eq!(prompt(r"\ud83e\udd8a"), prompt("🦊"));
    }
}

#[test]
fn nulls_count_as_absent_and_unknown_fields_are_logged_once_and_escaped() {
    let server = Server::start(fixture("qwen3"), &[]);
    let request =
        json!({ "prompt": "a", "stop": null, "model": null, "suffix": null, "best_of": 1, "routing\nkey": 1 });
    server.choice(&request);
    server.choice(&with(&request, json!({ "later": 1 })));
    assert_eq!(server.await_log("later").matches("routing%0Akey").count(), 1);
}

#[test]
fn masking_all_tokens_or_a_nan_logit_fails_only_that_request() {
    let server = Table::constant(&[("a", 1.0)]).with_nan_embedding("z").serve(&["--kv-cache-tokens", "64"]);
    let empty = json!({ "prompt": "a", "allowed_token_ids": [server.id(" the")], "bad_words": [" the"] });
    let (status, answer) = server.post(COMPLETIONS, &empty);
    assert!(
        status == 400 && answer["error"]["message"].as_str().unwrap().contains("`allowed_token_ids` and `bad_words`")
    );
    assert_eq!(server.stream(COMPLETIONS, &empty), [answer]);

    assert_eq!(server.post(COMPLETIONS, &json!({ "prompt": "z".repeat(30), "max_tokens": 1 })).0, 500);
    // This request reuses the page that holds the NaN keys.
    assert_eq!(server.text(&json!({ "prompt": "a", "max_tokens": 3 })), "aaa");
}
