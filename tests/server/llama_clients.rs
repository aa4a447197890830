//! llama-server's `/completion` and `/props`, `timings`, and the bodies that SillyTavern sends.

use serde_json::{Value, json};

use crate::support::*;

const COMPLETION: &str = "/completion";

#[test]
fn completion_gives_the_tokens_of_openais_route_with_the_temperature_last() {
    let server = Server::start(fixture("qwen3"), &[]);
    let shared = json!({ "prompt": "the cat", "seed": 3, "temperature": 1.7, "top_p": 0.6, "min_tokens": 9 });
    let ours = json!({ "max_tokens": 9, "logprobs": 3, "return_token_ids": true, "temperature_last": true });
    let expected = server.choice(&with(&shared, ours));
    let request = with(
        &shared,
        json!({ "n_predict": 9, "n_probs": 3, "return_tokens": true, "cache_prompt": true, "stop": [""] }),
    );
    let answer = server.ask(COMPLETION, &request);
    assert_eq!((&answer["content"], &answer["tokens"]), (&expected["text"], &expected["token_ids"]));
    let summary =
        ["stop", "stop_type", "tokens_predicted", "tokens_evaluated", "prompt", "truncated"].map(|name| &answer[name]);
    assert_eq!(json!(summary), json!([true, "limit", 9, list(&expected["prompt_token_ids"]).len(), "the cat", false]));
    let settings = &answer["generation_settings"];
    assert!(settings["temperature"] == 1.7 && settings["n_predict"] == 9 && settings["seed"] == 3, "{settings}");
    let probabilities = list(&answer["completion_probabilities"]);
    assert_eq!(
        Value::from_iter(probabilities.iter().map(|entry| entry["logprob"].clone())),
        expected["logprobs"]["token_logprobs"]
    );
    assert!(probabilities.iter().all(|entry| list(&entry["top_logprobs"]).len() == 3));

    let (status, text) = server.post_text("/completions", &with(&request, json!({ "stream": true })).to_string());
    assert!(status == 200 && !text.contains("[DONE]"));
    let chunks = Vec::from_iter(server.open_stream(COMPLETION, &request));
    let (last, tokens) = chunks.split_last().unwrap();
    assert!(last["stop"] == true && last["content"] == "" && last["timings"]["predicted_n"] == 9, "{last}");
    assert_eq!(joined(tokens, "/content"), answer["content"]);
    assert!(
        tokens
            .iter()
            .zip(probabilities)
            .all(|(chunk, entry)| chunk["stop"] == false && chunk["completion_probabilities"] == json!([entry]))
    );

    let drawn_from =
        server.ask(COMPLETION, &with(&request, json!({ "post_sampling_probs": true, "top_k": 2, "top_p": 1 })));
    let top = list(&drawn_from["completion_probabilities"][0]["top_probs"]);
    assert_close(&[top.len() as f64, top.iter().map(|entry| entry["prob"].as_f64().unwrap()).sum()], &[2.0, 1.0], 1e-5);
}

#[test]
fn a_prompt_is_text_ids_a_mixture_or_a_list_of_those() {
    let server = Server::start(fixture("qwen3"), &[]);
    let ask = |prompt: Value| server.ask(COMPLETION, &json!({ "prompt": prompt, "temperature": 0, "n_predict": 5 }));
    let (ids, expected) = (server.tokenize("the cat sat"), ask(json!("the cat sat"))["content"].take());
    let mixed = Value::from_iter(server.tokenize("the").into_iter().map(Value::from).chain([" cat sat".into()]));
    assert!(ask(json!(ids))["content"] == expected && ask(mixed.clone())["content"] == expected);
    let several = ask(json!(["a", mixed, ids]));
    assert!(several[0]["prompt"] == "a" && several[1]["content"] == expected && several[2]["index"] == 2, "{several}");
    for prompt in [json!([]), json!(""), json!([1, [2]]), json!({ "prompt_string": "a" }), json!([999_999])] {
        server.refusal(COMPLETION, &json!({ "prompt": prompt }), "prompt");
    }
}

#[test]
fn biases_ban_tokens_and_ignore_eos_bans_the_end() {
    let server = Table::constant(&[("<|im_end|>", 300.0), ("a", 250.0), ("b", 3.0), ("c", 2.0)]).serve(&[]);
    let base = json!({ "prompt": "x", "temperature": 0, "n_predict": 2, "ignore_eos": true });
    let content = |fields: Value| server.ask(COMPLETION, &with(&base, fields))["content"].take();
    assert_eq!(content(json!({ "ignore_eos": false })), "");
    assert_eq!(content(json!({ "logit_bias": [[server.id("a"), -100]] })), "aa");
    assert_eq!(content(json!({ "logit_bias": [[server.id("a"), false]] })), "bb");
    assert_eq!(content(json!({ "logit_bias": [["a", false], ["c", 1.5]] })), "cc");
    assert_eq!(content(json!({ "custom_token_bans": format!("{}, {}", server.id("b"), server.id("a")) })), "cc");
    assert_eq!(content(json!({ "banned_strings": ["aa"] })), "ab");
}

#[test]
fn answers_and_last_chunks_have_timings() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let request = json!({ "prompt": ids(70, 1), "messages": [{ "role": "user", "content": "a" }], "max_tokens": 6, "ignore_eos": true });
    let [first, again] = [(); 2].map(|()| server.ask(COMPLETIONS, &request)["timings"].take());
    assert_eq!(
        json!([first["prompt_n"], first["cache_n"], again["prompt_n"], again["cache_n"]]),
        json!([70, 0, 6, 64])
    );
    let [tokens, milliseconds, rate] =
        ["predicted_n", "predicted_ms", "predicted_per_second"].map(|name| first[name].as_f64().unwrap());
    assert_close(&[tokens, rate * milliseconds / 1e3], &[6.0, 5.0], 1e-6);
    assert!(first["prompt_ms"].as_f64().unwrap() > 0.0);
    for route in [COMPLETIONS, CHAT] {
        for fields in [json!({}), json!({ "stream_options": { "include_usage": true } }), json!({ "max_tokens": 1 })] {
            let chunks = server.stream(route, &with(&request, fields));
            assert_eq!(chunks.iter().position(|chunk| chunk["timings"].is_object()), Some(chunks.len() - 1));
        }
        let chunks = server.stream(route, &with(&request, json!({ "timings_per_token": true })));
        assert!(chunks.iter().all(|chunk| chunk["timings"].is_object()));
    }
}

#[test]
fn props_and_the_tokenizers_routes_answer_as_their_clients_expect() {
    let flags =
        ["--chat-template", TEMPLATE, "-c", "300", "-np", "3", "--temp", "0.4", "--repeat-last-n", "64", "-a", "tiny"];
    let server = Server::start(fixture("qwen3"), &flags);
    let props = server.get("/props").1;
    let settings = &props["default_generation_settings"];
    assert_eq!(json!([settings["n_ctx"], props["total_slots"], props["model_alias"]]), json!([300, 3, "tiny"]));
    assert_eq!(
        json!(["temperature", "repeat_last_n", "seed", "n_predict"].map(|name| &settings["params"][name])),
        json!([0.4, 64, -1, -1])
    );
    assert_eq!(props["chat_template"], std::fs::read_to_string(TEMPLATE).unwrap());

    let ids = json!(server.tokenize("the cat"));
    assert_eq!(server.ask("/tokenize", &json!({ "content": "the cat", "model": "undefined" }))["tokens"], ids);
    assert_eq!(server.ask("/v1/internal/encode", &json!({ "text": "the cat" }))["tokens"], ids);
    assert_eq!(server.ask("/detokenize", &json!({ "tokens": ids }))["content"], "the cat");
    assert_eq!(server.get("/v1/internal/model/info").1["model_name"], "tiny");
    let pieces = server.ask("/tokenize", &json!({ "content": "aé", "with_pieces": true }))["tokens"].take();
    assert_eq!(
        Value::from_iter(list(&pieces).iter().map(|token| token["piece"].clone())),
        json!(["a", [0xc3], [0xa9]])
    );
}

/// The fields that SillyTavern 1.19 sends to llama-server and to text-generation-webui alike, by default.
fn sillytavern_body() -> Value {
    let values = [
        ("max_new_tokens max_tokens n_predict num_predict", json!(12)),
        ("repetition_penalty rep_pen repeat_penalty", json!(1.1)),
        ("temperature typical_p typical tfs rep_pen_slope guidance_scale smoothing_curve", json!(1)),
        (
            "frequency_penalty presence_penalty top_k top_a skew min_tokens smoothing_factor dry_multiplier dry_penalty_last_n \
          max_tokens_second mirostat mirostat_mode xtc_probability nsigma top_n_sigma min_keep rep_pen_range \
          repetition_penalty_range repeat_last_n",
            json!(0),
        ),
        ("add_bos_token skip_special_tokens include_reasoning", json!(true)),
        ("ban_eos_token ignore_eos", json!(false)),
        ("stop stopping_strings banned_strings", json!([])),
        ("custom_token_bans negative_prompt", json!("")),
        ("truncation_length num_ctx", json!(8192)),
    ];
    let same = Value::from_iter(
        values.iter().flat_map(|(names, value)| names.split_whitespace().map(move |name| (name, value.clone()))),
    );
    let others = json!({
        "prompt": "x", "top_p": 0.95, "min_p": 0.01, "dry_allowed_length": 2, "dry_base": 1.75, "mirostat_tau": 5, "mirostat_eta": 0.1,
        "xtc_threshold": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9,
    });
    with(&same, others)
}

#[test]
fn sillytaverns_bodies_are_served_with_dry_in_effect() {
    let server = Table::constant(&[("a", 30.0), ("b", 10.0)]).serve(&[]);
    let samplers = "penalties dry top_n_sigma top_k typ_p tfs_z typical_p xtc top_p adaptive_p min_p temperature";
    let llama = json!({ "samplers": Vec::from_iter(samplers.split(' ')), "logit_bias": [], "grammar": "", "n": 1, "dry_sequence_breakers": ["\n"] });
    let webui = json!({
        "sampler_priority": ["repetition_penalty", "dry", "temperature", "top_k", "top_p", "typical_p", "top_a", "min_p", "mirostat", "xtc"],
        "temperature_last": true, "do_sample": true, "min_length": 0, "num_beams": 1, "length_penalty": 1, "early_stopping": false,
        "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "penalty_alpha": 0, "epsilon_cutoff": 0, "eta_cutoff": 0,
        "dry_sequence_breakers": r#"["\n",":","\"","*"]"#,
    });
    let version_1_12 = json!({
        "samplers": ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"], "tfs_z": 1, "grammar_string": "",
        "dry_sequence_breakers": webui["dry_sequence_breakers"], "seed": -1, "sampler_seed": -1,
    });
    for (route, own, text) in [
        (COMPLETION, with(&llama, version_1_12), "/content"),
        (COMPLETION, llama, "/content"),
        (COMPLETIONS, webui, "/choices/0/text"),
    ] {
        let ask = |changes: Value| {
            server.ask(route, &with(&with(&sillytavern_body(), own.clone()), changes)).pointer(text).unwrap().clone()
        };
        assert_eq!(ask(json!({})), "aaaaaaaaaaaa");
        // After three `a`, a fourth would make a repeat of two tokens longer.
        let dry = json!({ "dry_multiplier": 40 });
        assert!(ask(dry.clone()).as_str().unwrap().starts_with("aaab"));
        assert_eq!(ask(with(&dry, json!({ "dry_sequence_breakers": r#""a", ":""# }))), "aaaaaaaaaaaa");
        assert_eq!(ask(with(&dry, json!({ "dry_penalty_last_n": 2 }))), "aaaaaaaaaaaa");
        assert!(
            ask(json!({ "repetition_penalty": 9, "rep_pen": 9, "repeat_penalty": 9 }))
                .as_str()
                .unwrap()
                .starts_with("ab")
        );
        let more = json!({
            "dynamic_temperature": true, "dynatemp_low": 0.5, "dynatemp_high": 1.5, "dynatemp_range": 0.5, "dynatemp_exponent": 1,
            "xtc_probability": 0.5, "logprobs": 10, "n_probs": 10, "seed": 4, "sampler_seed": 4, "include_reasoning": false,
            "ban_eos_token": true, "ignore_eos": true, "custom_token_bans": server.id("a").to_string(),
        });
        assert_eq!(ask(more), "bbbbbbbbbbbb");
    }
    // Without SillyTavern's other names for the window, 0 has llama-server's meaning.
    let off = json!({ "prompt": "x", "n_predict": 5, "temperature": 0, "dry_multiplier": 40, "dry_penalty_last_n": 0 });
    assert_eq!(server.ask(COMPLETION, &off)["content"], "aaaaa");
}
