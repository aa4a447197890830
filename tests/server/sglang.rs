//! SGLang's `/generate`.

use serde_json::{Value, json};

use crate::support::*;

fn logprobs_of(entries: &Value) -> Vec<f64> {
    list(entries).iter().map(|entry| entry[0].as_f64().unwrap()).collect()
}

#[test]
fn generate_matches_completions_under_sglangs_field_names() {
    let server = Server::start(fixture("qwen3"), &[]);
    let shared =
        json!({ "temperature": 0.9, "top_p": 0.9, "ignore_eos": true, "lz_penalty": 0.5, "logprobs_mode": "raw" });
    let choice = server.choice(&with(
        &shared,
        json!({
            "prompt": ids(70, 1), "seed": 4, "max_tokens": 128, "logprobs": 2, "echo": true, "return_token_ids": true,
            "return_sampling_mask": true,
        }),
    ));
    let request = json!({
        "input_ids": ids(70, 1), "sampling_params": with(&shared, json!({ "sampling_seed": 4 })), "rid": "mine",
        "return_logprob": true, "logprob_start_len": 66, "top_logprobs_num": 2, "return_sampling_mask": true,
    });
    let answer = server.ask(GENERATE, &request);
    let (meta, logprobs) = (&answer["meta_info"], list(&choice["logprobs"]["token_logprobs"]));
    assert!(
        answer["output_ids"] == choice["token_ids"]
            && choice["text"].as_str().unwrap().ends_with(answer["text"].as_str().unwrap())
    );
    let entries = |logprobs: &[Value], ids: &Value| -> Value {
        logprobs.iter().zip(list(ids)).map(|(logprob, id)| json!([logprob, id, null])).collect()
    };
    assert_eq!(meta["output_token_logprobs"], entries(&logprobs[70..], &choice["token_ids"]));
    assert_eq!(
        meta["input_token_logprobs"],
        entries(&[&[Value::Null], &logprobs[67..70]].concat(), &json!(ids(70, 1)[66..]))
    );
    assert!(list(&meta["output_top_logprobs"][127]).len() == 2 && meta["input_top_logprobs"][0].is_null());
    let expected = json!({
        "id": "mine", "prompt_tokens": 70, "completion_tokens": 128, "cached_tokens": 64, "weight_version": "default", "seed": 4,
        "finish_reason": { "type": "length", "length": 128 }, "output_token_sampling_mask": choice["sampling_mask"],
        "output_token_sampling_logprobs": choice["sampling_logprobs"], "output_token_sampling_mask_length": 128,
    });
    assert_eq!(with(meta, expected), *meta);

    let chunks = server.stream(GENERATE, &request);
    assert_eq!(*chunks.last().unwrap(), answer);
    assert!(chunks.iter().all(|chunk| list(&answer["output_ids"]).starts_with(list(&chunk["output_ids"]))));
    let chunks = Server::start(fixture("qwen3"), &["--incremental-streaming-output"]).stream(GENERATE, &request);
    assert_eq!(joined(&chunks, "/text"), answer["text"]);
    for pointer in ["/output_ids", "/meta_info/output_token_logprobs", "/meta_info/output_token_sampling_mask"] {
        let pieces: Value = chunks.iter().flat_map(|chunk| list(chunk.pointer(pointer).unwrap()).to_vec()).collect();
        assert_eq!(Some(&pieces), answer.pointer(pointer));
    }
    assert_eq!(chunks.last().unwrap()["meta_info"]["output_token_logprobs_length"], 128);
}

#[test]
fn logprobs_are_after_temperature_and_before_truncation_except_for_slime() {
    let server = Table::constant(&[("a", 2.0), ("b", 1.0), ("c", 0.0)]).serve(&[]);
    let (a, b) = (server.id("a"), server.id("b"));
    let meta = |params, outer| {
        let base = json!({ "max_new_tokens": 2, "temperature": 0.5, "top_k": 2, "logit_bias": { a.to_string(): 1 } });
        let request = json!({ "text": "a", "sampling_params": with(&base, params), "return_logprob": true, "top_logprobs_num": 3 });
        server.ask(GENERATE, &with(&request, outer))["meta_info"].take()
    };
    let log_softmax = |logits: &[f64]| -> Vec<f64> {
        logits.iter().map(|logit| logit - logits.iter().map(|logit| logit.exp()).sum::<f64>().ln()).collect()
    };
    let best = |meta: &Value| logprobs_of(&meta["output_top_logprobs"][0]);
    assert_close(&best(&meta(json!({}), json!({}))), &log_softmax(&[6.0, 2.0, 0.0]), 1e-5);
    assert_close(&best(&meta(json!({ "temperature": 0 }), json!({}))), &log_softmax(&[3.0, 1.0, 0.0]), 1e-5);

    let slime = meta(json!({ "custom_params": { "return_top_p_token_ids": true } }), json!({}));
    assert_eq!(json!([slime["top_p_token_ids"], slime["top_p_token_offsets"]]), json!([[a, b, a, b], [0, 2, 4]]));
    assert_close(&best(&slime), &log_softmax(&[6.0, 2.0]), 1e-5);
    let support = meta(json!({}), json!({ "return_sampling_mask": true, "sampling_logprobs_mode": "support" }));
    assert_close(&numbers(&support["output_token_sampling_logprobs"][1]), &log_softmax(&[6.0, 2.0]), 1e-5);
}

#[test]
fn each_item_of_a_batch_is_a_request_of_its_own() {
    let server = Server::start(fixture("qwen3"), &[]);
    let params =
        [1, 2].map(|seed| json!({ "sampling_seed": seed, "max_new_tokens": 5 + seed, "n": seed, "ignore_eos": true }));
    let request = json!({ "text": ["the cat", "the dog"], "sampling_params": params, "rid": "batch" });
    let answers = server.ask(GENERATE, &request);
    let first = server.ask(GENERATE, &json!({ "text": "the cat", "sampling_params": params[0], "rid": "batch_0" }));
    let second = server.ask(GENERATE, &json!({ "text": "the dog", "sampling_params": params[1], "rid": "batch_1" }));
    assert_eq!(answers, json!([first, second[0], second[1]]));
    let chunks = server.stream(GENERATE, &request);
    for (index, answer) in list(&answers).iter().enumerate() {
        assert_eq!(
            chunks.iter().rfind(|chunk| chunk["index"] == index),
            Some(&with(answer, json!({ "index": index })))
        );
    }
    let unseeded =
        server.ask(GENERATE, &json!({ "input_ids": [[5], [5]], "sampling_params": { "max_new_tokens": 1 } }));
    assert_ne!(unseeded[0]["meta_info"]["seed"], unseeded[1]["meta_info"]["seed"]);
}

#[test]
fn stops_and_grammars_use_sglangs_field_names() {
    let server = Table::script(&["a", "b", "c"]).serve(&[]);
    let outcome = |params| {
        let answer = server.ask(GENERATE, &json!({ "text": "z", "sampling_params": params }));
        assert_eq!(answer["meta_info"]["finish_reason"]["type"], "stop");
        json!([answer["text"], answer["meta_info"]["finish_reason"]["matched"]])
    };
    assert_eq!(outcome(json!({})), json!(["abc", server.id("<|im_end|>")]));
    assert_eq!(outcome(json!({ "stop": "b" })), json!(["a", "b"]));
    assert_eq!(
        outcome(json!({ "stop_token_ids": [server.id("b")], "no_stop_trim": true })),
        json!(["ab", server.id("b")])
    );
    assert_eq!(outcome(json!({ "stop": ["a", "c"], "min_new_tokens": 1 })), json!(["ab", "c"]));
    for grammar in
        [json!({ "regex": "7" }), json!({ "ebnf": "root ::= \"7\"" }), json!({ "json_schema": "{\"const\": 7}" })]
    {
        assert_eq!(outcome(grammar), json!(["7", null]));
    }
}

#[test]
fn errors_name_the_clients_own_field() {
    let server = Server::start(fixture("qwen3"), &[]);
    for (fields, field) in [
        (json!({ "text": null }), "text"),
        (json!({ "input_ids": [5] }), "text"),
        (json!({ "text": null, "input_ids": [9999] }), "input_ids"),
        (json!({ "text": "" }), "text"),
        (json!({ "image_data": "a.png" }), "image_data"),
        (json!({ "text": ["a", "b"], "rid": ["one"] }), "rid"),
        (json!({ "return_sampling_mask": true }), "return_sampling_mask"),
        (json!({ "logprob_start_len": -2 }), "logprob_start_len"),
        (json!({ "sampling_params": { "max_new_tokens": 5000 } }), "sampling_params.max_new_tokens"),
        (json!({ "sampling_params": { "regex": "(" } }), "sampling_params.regex"),
        (json!({ "sampling_params": { "top_p": 2 } }), "sampling_params.top_p"),
    ] {
        server.refusal(GENERATE, &with(&json!({ "text": "a" }), fields), field);
    }
}
