//! Tests that requests written for other servers are honoured or refused, and never silently get a different answer.

use serde_json::{Value, json};

use crate::support::*;

fn base() -> Value {
    json!({ "prompt": "the cat the cat sat", "seed": 1, "temperature": 1.5, "logprobs": 0, "logprobs_mode": "processed" })
}

#[test]
fn an_alias_gives_the_same_answer_as_our_field() {
    let server = Server::start(fixture("qwen3"), &[]);
    let schema = json!({ "enum": [17, 23] });
    let penalty = json!({ "repetition_penalty": 3 });
    for (theirs, ours) in [
        (json!({ "grammar": "root ::= [xy]+" }), json!({ "guided_grammar": "root ::= [xy]+" })),
        (json!({ "regex": "[xy]+", "grammar": "", "ebnf": "" }), json!({ "guided_regex": "[xy]+" })),
        (json!({ "json_schema": schema }), json!({ "guided_json": schema })),
        (json!({ "format": schema }), json!({ "guided_json": schema })),
        (json!({ "response_format": { "type": "json_object", "schema": schema } }), json!({ "guided_json": schema })),
        (json!({ "response_format": { "type": "json_schema", "schema": schema } }), json!({ "guided_json": schema })),
        (json!({ "repeat_penalty": 3, "rep_pen": 3.0 }), penalty.clone()),
        (json!({ "repeat_penalty": 3, "repeat_last_n": -1 }), penalty.clone()),
        (json!({ "repeat_penalty": 3, "repeat_last_n": 2 }), with(&penalty, json!({ "repetition_penalty_window": 2 }))),
        (json!({ "repeat_penalty": 3, "repeat_last_n": 0, "n_predict": 3 }), json!({ "max_tokens": 3 })),
        (json!({ "options": { "num_predict": 3, "top_k": 2, "num_gpu": 1 } }), json!({ "max_tokens": 3, "top_k": 2 })),
        (json!({ "typical": 0.5 }), json!({ "typical_p": 0.5 })),
        (json!({ "mirostat_mode": 2, "mirostat_tau": 2 }), json!({ "mirostat": 2, "mirostat_tau": 2 })),
        (json!({ "min_temp": 1, "max_temp": 3 }), json!({ "temperature": 2, "dynatemp_range": 1 })),
        (json!({ "logit_bias": [[70, 4], [70, 5]] }), json!({ "logit_bias": { "70": 9 } })),
    ] {
        let expected = server.choice(&with(&base(), ours));
        assert!(
            server.choice(&with(&base(), theirs.clone())) == expected && expected != server.choice(&base()),
            "{theirs}"
        );
    }
    server.refusal(COMPLETIONS, &with(&base(), json!({ "grammar": "root ::= missing" })), "grammar");
    server.refusal(
        COMPLETIONS,
        &with(&base(), json!({ "options": { "repeat_penalty": 0 } })),
        "options.repeat_penalty",
    );
    assert!(
        server
            .refusal(COMPLETIONS, &with(&base(), json!({ "n_predict": 3, "max_tokens": 4 })), "n_predict")
            .contains("max_tokens")
    );
}

#[test]
fn an_unsupported_feature_is_refused_unless_its_value_is_neutral() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let request = with(&base(), json!({ "top_p": 0.9, "dry_multiplier": 1 }));
    let chat = json!({ "messages": [{ "role": "user", "content": "a" }], "max_tokens": 1, "top_p": 0.9, "temperature": 2, "dry_multiplier": 1 });
    let expected = server.choice(&request);
    for (field, neutral, active) in [
        ("beam_width", json!(1), json!(4)),
        ("tfs_z", json!(1.0), json!(0.9)),
        ("lora", json!([]), json!([{ "id": 0, "scale": 1 }])),
        ("stop_regex", json!([]), json!("a+")),
        ("smoothing_factor", json!(0), json!(0.3)),
        ("adaptive_target", json!(-0.01), json!(0.5)),
        ("reasoning_format", json!("auto"), json!("none")),
    ] {
        assert_eq!(server.choice(&with(&request, json!({ field: neutral }))), expected);
        server.refusal(COMPLETIONS, &with(&request, json!({ field: active })), field);
        server.refusal(CHAT, &with(&chat, json!({ field: active })), field);
        let params = json!({ "top_p": 0.9, "temperature": 2, "dry_multiplier": 1, field: active });
        server.refusal(
            GENERATE,
            &json!({ "text": "a", "sampling_params": params }),
            &format!("sampling_params.{field}"),
        );
    }
    let with_image = json!({ "messages": [{ "role": "user", "content": "a", "images": ["AAAA"] }] });
    server.refusal(CHAT, &with_image, "messages[0].images");
    let overriding = json!({ "chat_template_kwargs": { "add_generation_prompt": false } });
    server.refusal(CHAT, &with(&chat, overriding), "chat_template_kwargs.add_generation_prompt");
}

#[test]
fn ignored_fields_are_named_in_a_header() {
    let server = Server::start(fixture("qwen3"), &[]);
    let ignored = |route, body: Value| {
        let response = server.send("POST", route, &[], &body.to_string());
        assert_eq!(response.status(), 200);
        let names = response.headers().get("x-sconce-ignored").map(|names| names.to_str().unwrap().split(", "));
        names.into_iter().flatten().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };
    assert!(ignored(COMPLETIONS, json!({ "prompt": "a", "mirostat": 0, "other": null })).is_empty());
    let hints =
        json!({ "prompt": "a", "cache_prompt": true, "é,\r\n": 1, "stream": true, "stream_options": { "x": 1 } });
    assert_eq!(
        ignored(COMPLETIONS, hints),
        ["%C3%A9%2C%0D%0A", "cache_prompt", "stream_options.x"].map(String::from).into()
    );
    let rollout = json!({ "text": "a", "sampling_params": { "temprature": 0 }, "log_metrics": true });
    assert_eq!(ignored(GENERATE, rollout), ["log_metrics", "sampling_params.temprature"].map(String::from).into());
    let many = with(&json!({ "prompt": "a" }), Value::from_iter((0..9000).map(|at| (format!("f{at}"), 1))));
    assert!(ignored(COMPLETIONS, many).contains("..."));
}

#[test]
fn minus_one_is_a_fresh_seed_and_the_whole_context() {
    let server = Server::with_config(fixture("qwen3"), "[sampling]\nseed = 5", &["--max-model-len", "200"]);
    let request = json!({ "prompt": [5], "seed": -1, "n_predict": -1, "ignore_eos": true });
    let [first, second] = [(); 2].map(|()| server.ask(COMPLETIONS, &request));
    assert!(first["seed"] != second["seed"] && first["choices"] != second["choices"]);
    assert_eq!(first["usage"]["completion_tokens"], 199);
    assert_eq!(server.ask(COMPLETIONS, &with(&request, json!({ "seed": first["seed"] })))["choices"], first["choices"]);
}

#[test]
fn minus_one_lifts_the_output_limit_on_every_route_and_in_the_config_file() {
    let flags = ["--max-model-len", "40", "--chat-template", TEMPLATE];
    let serve = |limit: i32| {
        Server::with_config(fixture("qwen3"), &format!("[sampling]\nignore_eos = true\nmax_tokens = {limit}"), &flags)
    };
    let request = json!({ "prompt": [5], "messages": [{ "role": "user", "content": "a" }] });
    assert_eq!(serve(-1).ask(COMPLETIONS, &request)["usage"]["total_tokens"], 40);
    let server = serve(1);
    for limit in [
        json!({ "max_tokens": -1 }),
        json!({ "max_completion_tokens": -1 }),
        json!({ "max_new_tokens": -1.0 }),
        json!({ "n_predict": -2 }),
        json!({ "options": { "num_predict": -1 } }),
    ] {
        for route in [COMPLETIONS, CHAT] {
            assert_eq!(server.ask(route, &with(&request, limit.clone()))["usage"]["total_tokens"], 40, "{limit}");
        }
    }
    let response = server.ask("/v1/responses", &json!({ "input": "a", "max_output_tokens": -1 }));
    assert_eq!(response["usage"]["total_tokens"], 40);
    let rollout = json!({ "input_ids": [5], "sampling_params": { "max_new_tokens": -1 } });
    assert_eq!(server.ask(GENERATE, &rollout)["meta_info"]["completion_tokens"], 39);
}

#[test]
fn generate_takes_no_defaults_from_the_model_and_reads_null_and_empty_as_sglang_does() {
    let model = copy_fixture("qwen3");
    std::fs::write(model.path().join("generation_config.json"), r#"{"top_k": 1, "repetition_penalty": 2}"#).unwrap();
    let [with_defaults, without] = ["auto", "none"]
        .map(|source| Server::start(model.path(), &["--generation-config", source, "--max-model-len", "200"]));
    let params = json!({ "sampling_seed": 1, "ignore_eos": true, "max_new_tokens": null, "regex": "", "json_schema": "", "ebnf": "" });
    let rollout = |server: &Server| {
        server.ask(GENERATE, &json!({ "input_ids": [5], "sampling_params": params }))["output_ids"].take()
    };
    assert!(list(&rollout(&without)).len() == 199 && rollout(&with_defaults) == rollout(&without));
    assert_ne!(with_defaults.choice(&base()), without.choice(&base()));
}

#[test]
fn the_description_of_greedy_threshold_says_what_it_does() {
    // The best token has a probability of 0.62.
    let server = Table::constant(&[("a", 0.5), ("b", 0.0)]).serve(&[]);
    let is_greedy = |threshold| {
        !server
            .text(&json!({ "prompt": "a", "max_tokens": 60, "seed": 1, "greedy_threshold": threshold }))
            .contains('b')
    };
    assert!(is_greedy(0.7) && !is_greedy(0.5));
    let schemas = &server.get("/openapi.json").1["components"]["schemas"];
    assert!(
        schemas["CompletionRequest"]["properties"]["greedy_threshold"]["description"]
            .as_str()
            .unwrap()
            .contains("is below")
    );
}
