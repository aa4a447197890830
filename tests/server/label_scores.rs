//! `/v1/score`, and the logprobs of named tokens on the other routes.

use serde_json::{Value, json};

use crate::support::*;

const SCORE: &str = "/v1/score";

fn echo_logprobs(server: &Server, prompt: &[usize], label: &[usize]) -> Vec<f64> {
    let request = json!({ "prompt": ([prompt, label].concat()), "echo": true, "logprobs": 0, "max_tokens": 0, "cache_salt": "echo" });
    numbers(&list(&server.choice(&request)["logprobs"]["token_logprobs"])[prompt.len()..].into())
}

#[test]
fn a_labels_score_is_the_sum_of_its_echo_logprobs_bit_for_bit() {
    let labels = Vec::from_iter(
        [1, 3, 3, 2, 40, 1, 17].into_iter().enumerate().map(|(at, length)| ids(at + length, at)[at..].to_vec()),
    );
    let mtp = json!({ "method": "mtp", "back_off": false }).to_string();
    let tight = ["--kv-cache-tokens", "160", "--max-num-batched-tokens", "9", "--max-num-seqs", "3"];
    for (family, flags) in [
        ("qwen3", &[][..]),
        ("qwen3", &tight),
        ("qwen3.5", &["--speculative-config", &mtp]),
        ("qwen3.5", &[&tight[..], &["--state-cache-mib", "1"]].concat()),
        ("mistral", &[]),
        ("qwen3-moe", &[]),
    ] {
        let server = Server::start(fixture(family), flags);
        for prompt in [ids(1, 0), ids(63, 1), ids(96, 2)] {
            let answer = server.ask(SCORE, &json!({ "prompt": prompt, "labels": labels }));
            assert_eq!(answer["usage"]["prompt_tokens"], prompt.len());
            let total: f64 = list(&answer["data"]).iter().map(|item| item["logprob"].as_f64().unwrap().exp()).sum();
            for (index, label) in labels.iter().enumerate() {
                let (item, expected) = (&answer["data"][index], echo_logprobs(&server, &prompt, label));
                let sum: f64 = expected.iter().sum();
                assert_eq!(
                    (numbers(&item["token_logprobs"]), item["logprob"].as_f64()),
                    (expected, Some(sum)),
                    "{family} {flags:?}"
                );
                assert_close(&[item["share"].as_f64().unwrap()], &[sum.exp() / total], 1e-12);
            }
        }
        assert_eq!(server.metric(&["spec_decode_num_draft_tokens_total"]), 0.0);
    }
}

#[test]
fn long_labels_do_not_evict_their_prompts_recurrent_state() {
    let server = Server::start(fixture("qwen3.5"), &["--state-cache-mib", "1"]);
    let request = json!({ "prompt": ids(200, 0), "labels": Vec::from_iter((0..8).map(|variant| ids(16, variant))) });
    let cached = || server.ask(SCORE, &request)["usage"]["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!([cached(), cached()], [0, 160]);
}

#[test]
fn labels_are_scored_after_a_conversation_whatever_the_sampling_defaults() {
    let ln = f32::ln;
    let table = Table::constant(&[("yes", ln(3.0)), ("no", 0.0)]).after("no", &[("<|im_end|>", 0.0), ("!", 0.0)]);
    let server = table.serve_with_config("[sampling]\ntemperature = 0.1\ntop_k = 1", &[]);
    let messages = json!([{ "role": "user", "content": "well?" }]);
    let answer = server.ask(SCORE, &json!({ "messages": messages, "labels": ["yes", "no<|im_end|>"] }));
    let column = |name| numbers(&list(&answer["data"]).iter().map(|item| item[name].clone()).collect());
    assert_close(&column("logprob"), &[0.75f64.ln(), 0.125f64.ln()], 0.005);
    assert_close(&column("share"), &[6.0 / 7.0, 1.0 / 7.0], 0.002);
    assert_eq!(
        (&answer["data"][1]["label"], &answer["data"][1]["token_ids"]),
        (&json!("no<|im_end|>"), &json!([server.id("no"), 2]))
    );

    let (yes, no) = (server.id("yes"), server.id("no"));
    let items = json!({ "query": "a", "items": ["b", " no"], "label_token_ids": [no, server.id("!"), yes] });
    let scores = |more| server.ask(SCORE, &with(&items, more))["scores"].take();
    assert_close(&numbers(&scores(json!({}))[0]), &[0.25, 0.0, 0.75], 0.002);
    let swapped = scores(json!({ "query": "no", "item_first": true, "items": "\n" }));
    assert_close(&numbers(&swapped[0]), &[0.0, 0.5, 0.0], 0.002);
    let normalised = scores(json!({ "query": [5], "items": [[no]], "apply_softmax": true }));
    assert_close(&numbers(&normalised[0]), &[0.0, 1.0, 0.0], 0.002);

    let labelled = json!({ "prompt": "a", "labels": ["b"] });
    for (base, field, value, named) in [
        (&labelled, "labels", json!([]), "labels"),
        (&labelled, "labels", json!(["a", ""]), "labels[1]"),
        (&labelled, "labels", json!([[400]]), "labels"),
        (&labelled, "labels", json!([vec![5; 4096]]), "labels"),
        (&labelled, "messages", messages, "prompt"),
        (&labelled, "text_1", json!("a"), "text_1"),
        (&items, "label_token_ids", json!([400]), "label_token_ids"),
        (&items, "label_token_ids", json!([]), "label_token_ids"),
        (&items, "items", json!([[5]]), "items"),
        (&labelled, "labels", json!(vec!["a"; 513]), "labels"),
        (&json!({ "query": [5], "label_token_ids": [5] }), "items", json!([]), "items"),
        (&json!({ "items": [[5]], "label_token_ids": [5] }), "query", json!([400]), "query"),
    ] {
        server.refusal(SCORE, &with(base, json!({ field: value })), named);
    }
}

#[test]
fn a_label_after_a_raw_prompt_gets_no_space_of_its_own() {
    let server = Server::start(fixture("gguf/sentencepiece.gguf"), &[]);
    let answer = server.ask(SCORE, &json!({ "prompt": "the", "labels": [" cat", "n"] }));
    for (item, whole) in list(&answer["data"]).iter().zip(["the cat", "then"]) {
        let tokens = [list(&json!(server.tokenize("the"))), list(&item["token_ids"])].concat();
        assert_eq!(server.ask("/detokenize", &json!({ "tokens": tokens }))["prompt"], whole);
    }
}

#[test]
fn named_tokens_have_their_logprobs_at_every_position_on_every_route() {
    let ln = f32::ln;
    let server = Table::constant(&[("a", ln(4.0)), ("b", ln(2.0)), ("c", 0.0), ("d", 0.0)]).serve(&[]);
    let ids = ["d", "a", "b"].map(|token| server.id(token));
    let base = json!({ "max_tokens": 2, "logprob_token_ids": ids, "temperature": 0.5, "top_k": 2, "logit_bias": { ids[0].to_string(): -1 } });
    let (raw, rest) = ([0.125f64, 0.5, 0.25].map(f64::ln), (-2f64).exp());
    let tempered = [rest, 16.0, 4.0].map(|weight| (weight / (21.0 + rest)).ln());
    for (mode, expected) in [("raw", raw), ("tempered", tempered), ("processed", [-9999.0, 0.8f64.ln(), 0.2f64.ln()])] {
        let choice = server.choice(&with(&base, json!({ "prompt": "cc", "echo": true, "logprobs_mode": mode })));
        let [_, of_prompt, first, second] = list(&choice["logprobs"]["top_logprobs"]) else { panic!("{choice}") };
        for (top, expected) in [(of_prompt, raw), (first, expected), (second, expected)] {
            assert_close(&["d", "a", "b"].map(|token| top[token].as_f64().unwrap()), &expected, 0.02);
        }
    }
    let names = |entry: &Value| {
        String::from_iter(list(&entry["top_logprobs"]).iter().map(|top| top["token"].as_str().unwrap()))
    };
    let chat =
        with(&base, json!({ "messages": [{ "role": "user", "content": "x" }], "logprobs": true, "top_logprobs": 1 }));
    assert_eq!(names(&server.ask(CHAT, &chat)["choices"][0]["logprobs"]["content"][1]), "adb");
    let response = server.ask("/v1/responses", &with(&base, json!({ "input": "x" })));
    assert_eq!(names(&response["output"][0]["content"][0]["logprobs"][0]), "dab");

    let request = json!({
        "text": ["cc", "cc"], "sampling_params": { "max_new_tokens": 2 }, "return_logprob": true, "logprob_start_len": 0,
        "top_logprobs_num": 1, "token_ids_logprob": ids,
    });
    let each = server.ask(GENERATE, &with(&request, json!({ "token_ids_logprob": [[ids[2]], null] })));
    assert_eq!(each[0]["meta_info"]["output_token_ids_logprobs"][0][0][1], ids[2]);
    assert!(each[1]["meta_info"].get("output_token_ids_logprobs").is_none());
    let meta = server.ask(GENERATE, &request)[1]["meta_info"].take();
    assert!(meta["input_token_ids_logprobs"][0].is_null() && list(&meta["output_top_logprobs"][0]).len() == 1);
    for entries in [&meta["input_token_ids_logprobs"][1], &meta["output_token_ids_logprobs"][1]] {
        assert!(list(entries).iter().map(|entry| &entry[1]).eq(&ids));
        assert_close(&numbers(&list(entries).iter().map(|entry| entry[0].clone()).collect()), &raw, 0.02);
    }
    server.refusal(GENERATE, &with(&request, json!({ "return_logprob": false })), "token_ids_logprob");
    for ids in [json!([400]), json!(vec![5; 513])] {
        server.refusal(COMPLETIONS, &json!({ "prompt": "a", "logprob_token_ids": ids }), "logprob_token_ids");
    }
}
