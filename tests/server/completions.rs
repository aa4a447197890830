//! `/v1/completions`, and the routes that describe the model and its tokenizer.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

fn counting_server() -> Server {
    Table::script(&["1, 2", ", 3, 4", ", 5", ",", " 6", " then 7"]).serve(&[])
}

#[test]
fn all_four_prompt_forms_give_the_same_choices() {
    let server = Server::start(fixture("qwen3"), &[]);
    let (cat, dog) = (server.tokenize("the cat"), server.tokenize("a dog ran"));
    let ask = |prompt| server.ask(COMPLETIONS, &json!({ "prompt": prompt, "seed": 5, "n": 2, "ignore_eos": true }));
    let (one, both) = (ask(json!("the cat")), ask(json!(["the cat", "a dog ran"])));
    assert_eq!(one["choices"], ask(json!(cat))["choices"]);
    assert_eq!(both["choices"], ask(json!([cat, dog]))["choices"]);
    assert_eq!(list(&one["choices"]), &list(&both["choices"])[..2]);
    assert_eq!(list(&both["choices"]).iter().map(|choice| choice["index"].clone()).collect::<Vec<_>>(), [0, 1, 2, 3]);
    assert_eq!(
        (&both["usage"]["prompt_tokens"], &both["usage"]["completion_tokens"]),
        (&json!(cat.len() + dog.len()), &json!(4 * 16))
    );
    assert_eq!((&one["object"], &one["seed"]), (&json!("text_completion"), &json!(5)));
}

#[test]
fn samples_are_independent_and_replayable() {
    let server = Server::start(fixture("qwen3"), &[]);
    let request = json!({ "prompt": ["the cat", "the cat"], "n": 8, "temperature": 3, "return_token_ids": true, "ignore_eos": true });
    let answer = server.ask(COMPLETIONS, &request);
    assert!(answer["seed"].as_u64().unwrap() < 1 << 53);
    let seeded = with(&request, json!({ "seed": answer["seed"] }));
    assert_eq!(server.ask(COMPLETIONS, &seeded)["choices"], answer["choices"]);
    assert_eq!(server.choice(&with(&seeded, json!({ "n": 1 }))), answer["choices"][0]);
    let distinct = |pointer| {
        list(&answer["choices"]).iter().map(|choice| choice.pointer(pointer).unwrap()).collect::<HashSet<_>>().len()
    };
    assert!(distinct("/token_ids") == 16 && distinct("/token_ids/0") > 4);
    for seed in [json!(u64::MAX), json!(i64::MIN)] {
        assert_eq!(server.ask(COMPLETIONS, &with(&request, json!({ "seed": seed })))["seed"], seed);
    }
}

#[test]
fn a_stream_holds_back_stop_strings_and_matches_the_unstreamed_text() {
    let server = counting_server();
    for (fields, text, reason, stop_reason) in [
        (json!({ "stop": ["5, 6"] }), "1, 2, 3, 4, ", "stop", json!("5, 6")),
        (json!({ "stop": "5, 6", "include_stop_str_in_output": true }), "1, 2, 3, 4, 5, 6", "stop", json!("5, 6")),
        (json!({ "stop": "5, 6", "max_tokens": 4 }), "1, 2, 3, 4, 5,", "length", json!(null)),
        (json!({ "stop": ["5, 7", "7!"] }), "1, 2, 3, 4, 5, 6 then 7", "stop", json!(null)),
        (json!({ "stop": ",", "min_tokens": 3 }), "1, 2, 3, 4, 5", "stop", json!(",")),
        (json!({ "stop_token_ids": [server.id(",")] }), "1, 2, 3, 4, 5", "stop", json!(server.id(","))),
        (json!({ "ignore_eos": true, "max_tokens": 8 }), "1, 2, 3, 4, 5, 6 then 71, 2", "length", json!(null)),
        (
            json!({ "ignore_eos": true, "max_tokens": 7, "skip_special_tokens": false }),
            "1, 2, 3, 4, 5, 6 then 7<|im_end|>",
            "length",
            json!(null),
        ),
    ] {
        let request = with(&json!({ "prompt": "go" }), fields);
        let choice = server.choice(&request);
        assert_eq!(
            (&choice["text"], &choice["finish_reason"], &choice["stop_reason"]),
            (&json!(text), &json!(reason), &stop_reason)
        );
        let chunks = server.stream(COMPLETIONS, &request);
        assert_eq!(
            (joined(&chunks, "/choices/0/text"), joined(&chunks, "/choices/0/finish_reason")),
            (text.into(), reason.into())
        );
    }
}

#[test]
fn usage_comes_in_a_last_chunk_or_in_every_one() {
    let server = counting_server();
    let usage = |options| {
        let chunks = server
            .stream(COMPLETIONS, &json!({ "prompt": "go", "max_tokens": 2, "seed": 3, "stream_options": options }));
        assert!(chunks[0]["seed"] == 3 && chunks[1].get("seed").is_none());
        json!(
            chunks
                .iter()
                .map(|chunk| json!([list(&chunk["choices"]).len(), chunk["usage"]["completion_tokens"]]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(usage(json!(null)), json!([[1, null], [1, null]]));
    assert_eq!(usage(json!({ "include_usage": true })), json!([[1, null], [1, null], [0, 2]]));
    assert_eq!(
        usage(json!({ "include_usage": true, "continuous_usage_stats": true })),
        json!([[1, 1], [1, 2], [0, 2]])
    );
}

#[test]
fn a_character_split_over_tokens_arrives_whole() {
    for character in ["🦜", "𠮷"] {
        let pieces = Table::pieces_of(character);
        let server = Table::script(&[pieces.iter().map(String::as_str).collect(), vec!["!"]].concat()).serve(&[]);
        let request = json!({ "prompt": "é", "logprobs": 0 });
        assert_eq!(joined(&server.stream(COMPLETIONS, &request), "/choices/0/text"), format!("{character}!"));
        let logprobs = &server.choice(&with(&request, json!({ "echo": true })))["logprobs"];
        assert_eq!(logprobs["text_offset"], json!([0, 0, 1, 1, 1, 1, 2, 3]));
        assert_eq!(logprobs["tokens"][2], r"bytes:\xf0");
        assert_eq!(server.text(&with(&request, json!({ "max_tokens": 2 }))), "\u{fffd}");
    }
}

#[test]
fn echo_scores_the_prompt_as_evaluation_harnesses_need() {
    let server = Table::constant(&[("<|im_end|>", 1.0), ("a", 0.0), ("b", 0.0)]).serve(&[]);
    let request = json!({ "prompt": "ab".repeat(40), "echo": true, "logprobs": 1, "max_tokens": 0, "temperature": 0 });
    let log_mass = (1f64.exp() + 2.0).ln();
    for _cold_then_cached in 0..2 {
        let answer = server.ask(COMPLETIONS, &request);
        let choice = &answer["choices"][0];
        assert_eq!(
            (&choice["text"], &choice["finish_reason"], &answer["usage"]["completion_tokens"]),
            (&request["prompt"], &json!("length"), &json!(0))
        );
        let logprobs = list(&choice["logprobs"]["token_logprobs"]);
        assert!(logprobs[0].is_null() && choice["logprobs"]["top_logprobs"][0].is_null());
        assert_close(&numbers(&logprobs[1..].into()), &[-log_mass; 79], 1e-6);
    }
    let logprobs = &server.choice(&with(&request, json!({ "max_tokens": 1 })))["logprobs"];
    assert!(
        ["tokens", "token_logprobs", "top_logprobs", "text_offset"]
            .iter()
            .all(|field| list(&logprobs[field]).len() == 81)
    );
    assert_eq!(logprobs["top_logprobs"][80], json!({ "<|im_end|>": logprobs["token_logprobs"][80] }));
    assert_eq!(
        logprobs["top_logprobs"][1],
        json!({ "<|im_end|>": logprobs["token_logprobs"][80], "b": logprobs["token_logprobs"][1] })
    );
    assert!(server.choice(&json!({ "prompt": "a" }))["logprobs"].is_null());
}

#[test]
fn low_temperature_with_small_top_p_gives_finite_logprobs() {
    let server = Server::start(fixture("qwen3"), &[]);
    for mode in ["raw", "processed"] {
        let choice = server.choice(
            &json!({ "prompt": "the", "temperature": 0.01, "top_p": 0.2, "logprobs": 5, "logprobs_mode": mode }),
        );
        let tops = list(&choice["logprobs"]["top_logprobs"]);
        assert!(
            !tops.is_empty()
                && tops.iter().flat_map(|top| top.as_object().unwrap().values()).all(|logprob| logprob.is_f64())
        );
    }
}

#[test]
fn the_prefix_cache_covers_prompts_and_outputs_with_the_same_cache_salt() {
    let server = Server::start(fixture("qwen3"), &[]);
    let first = server
        .choice(&json!({ "prompt": vec![5; 40], "max_tokens": 60, "ignore_eos": true, "return_token_ids": true }));
    let longer = [list(&first["prompt_token_ids"]), list(&first["token_ids"])].concat();
    let cached = |fields| {
        server.ask(COMPLETIONS, &with(&json!({ "prompt": longer }), fields))["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!(cached(json!({ "n": 3 })), 96);
    assert_eq!(cached(json!({ "prompt": longer[..64] })), 32);
    assert_eq!([cached(json!({ "cache_salt": "x" })), cached(json!({ "cache_salt": "x" }))], [0, 96]);
}

#[test]
fn prompts_get_bos_and_are_truncated_on_request() {
    let server = Server::start(fixture("llama"), &["--max-model-len", "20"]);
    let ids = |fields| {
        server.choice(&with(&json!({ "prompt": "the cat", "return_token_ids": true }), fields))["prompt_token_ids"]
            .take()
    };
    let (the, cat) = (server.id("the"), server.id(" cat"));
    assert_eq!(ids(json!({})), json!([0, the, cat]));
    assert_eq!(ids(json!({ "add_special_tokens": false })), json!([the, cat]));
    assert_eq!(ids(json!({ "truncate_prompt_tokens": 1 })), json!([cat]));
    assert_eq!(
        ids(json!({ "prompt": " cat".repeat(500), "truncate_prompt_tokens": -1, "max_tokens": 5 })),
        json!(vec![cat; 15])
    );
    let at_context_limit = server.ask(COMPLETIONS, &json!({ "prompt": vec![5; 17], "ignore_eos": true }));
    assert_eq!(at_context_limit["usage"]["total_tokens"], 20);
}

#[test]
fn every_served_name_is_listed_and_accepted_and_a_response_repeats_it() {
    let config = "served_model_name = ['main', 'alias', 'org/other']\n[rerank]\nframe = '{query} {document}'\n\
                  yes_token = 'y'\nno_token = 'n'";
    let flags = ["--served-model-name", "main", "alias", "--served-model-name", "org/other", "main"];
    let from_file = Server::with_config(fixture("qwen3"), config, &["--chat-template", TEMPLATE]);
    for server in [&Server::start(fixture("qwen3"), &flags), &from_file] {
        let cards = server.get("/v1/models").1["data"].take();
        assert_eq!(Vec::from_iter(list(&cards).iter().map(|card| &card["id"])), ["main", "alias", "org/other"]);
        assert_eq!(server.get("/v1/models/org/other"), (200, cards[2].clone()));
    }
    let messages = json!([{ "role": "user", "content": "a" }]);
    for (route, request) in [
        (COMPLETIONS, json!({ "prompt": "a", "max_tokens": 1 })),
        (CHAT, json!({ "messages": messages, "max_tokens": 1 })),
        ("/v1/responses", json!({ "input": "a", "max_output_tokens": 1 })),
        ("/v1/messages", json!({ "messages": messages, "max_tokens": 1 })),
        ("/v1/rerank", json!({ "query": "a", "documents": ["b"] })),
    ] {
        let named = |model: Value| with(&request, json!({ "model": model }));
        assert_eq!(from_file.ask(route, &named(json!("alias")))["model"], "alias", "{route}");
        assert_eq!(from_file.ask(route, &named(Value::Null))["model"], "main");
        assert_eq!(from_file.post(route, &named(json!("other"))).0, 404);
    }
    let chunks = from_file.stream(COMPLETIONS, &json!({ "prompt": "a", "max_tokens": 1, "model": "alias" }));
    assert_eq!(chunks[0]["model"], "alias");
    assert_eq!(from_file.metric(&["request_success_total", r#"model_name="main""#]), 11.0);
}

#[test]
fn the_model_version_and_tokenizer_routes_describe_the_server() {
    let server = Server::start(fixture("llama"), &["--served-model-name", "org/tiny", "--kv-cache-tokens", "64"]);
    let card = server.get("/v1/models").1["data"][0].take();
    assert_eq!(
        (&card["id"], &card["root"], &card["max_model_len"]),
        (&json!("org/tiny"), &json!(fixture("llama")), &json!(64))
    );
    assert_eq!(server.get("/v1/models/org/tiny"), (200, card));
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(server.get("/version").1["version"], env!("CARGO_PKG_VERSION"));
    let names = json!({ "tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>", "bos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "chat_template": null });
    assert_eq!(server.get("/tokenizer_info").1, names);
    let tokens = server.ask("/tokenize", &json!({ "prompt": "héllo 🦜", "model": "org/tiny" }));
    assert_eq!(server.ask("/detokenize", &json!({ "tokens": tokens["tokens"] }))["prompt"], "<|endoftext|>héllo 🦜");
}
