//! `*ForSequenceClassification` checkpoints, against transformers and sentence-transformers' `CrossEncoder`.

use serde_json::{Value, json};

use crate::support::*;

const CLASSIFY: &str = "/classify";

fn expected(name: &str) -> Value {
    read_json(fixture(name).join("expected.json"))
}

/// Classifies all of the fixture's inputs in one batch, and compares their logits.
fn assert_matches(server: &Server, model: &str, cases: &Value, tolerance: f64) -> Vec<Value> {
    let inputs = Vec::from_iter(list(cases).iter().map(|case| &case["input"]));
    let answer = server.ask(CLASSIFY, &json!({ "input": inputs, "model": model }));
    assert_eq!(list(&answer["data"]).len(), inputs.len());
    for (item, case) in list(&answer["data"]).iter().zip(list(cases)) {
        assert_close(&numbers(&item["logits"]), &numbers(&case["logits"]), tolerance);
    }
    list(&answer["data"]).into()
}

#[test]
fn class_scores_match_transformers_and_do_not_depend_on_their_batch() {
    let sigmoid: fn(f64, &[f64]) -> f64 = |logit, _| 1.0 / (1.0 + (-logit).exp());
    let softmax: fn(f64, &[f64]) -> f64 = |logit, all| logit.exp() / all.iter().map(|other| other.exp()).sum::<f64>();
    for (name, activation) in [("three-labels", softmax), ("one-label", sigmoid), ("multi-label", sigmoid)] {
        let (folder, cases) =
            (fixture(&format!("classifier/{name}")), &expected(&format!("classifier/{name}"))["cases"]);
        for (flags, tolerance) in tolerances(cases) {
            let server = Server::start(&folder, &[flags, &["--served-model-name", "base"]].concat());
            for (item, case) in assert_matches(&server, "base", cases, tolerance).iter().zip(list(cases)) {
                let logits = numbers(&item["logits"]);
                assert_close(
                    &numbers(&item["probs"]),
                    &Vec::from_iter(logits.iter().map(|&logit| activation(logit, &logits))),
                    1e-12,
                );
                assert_eq!(item["num_classes"], logits.len());
                if name == "three-labels" {
                    let best = (0..3).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
                    assert_eq!(item["label"], ["negative", "neutral", "positive"][best]);
                }
                let alone = server.ask(CLASSIFY, &json!({ "input": case["input"], "use_activation": false }));
                assert!(!flags.is_empty() || numbers(&alone["data"][0]["probs"]) == logits, "{alone}");
            }
        }
    }
}

#[test]
fn an_adapter_brings_its_own_score() {
    let (cases, adapter) = (&expected("lora/classifier")["cases"], "tuned=tests/fixtures/lora/classifier");
    for (flags, tolerance) in tolerances(cases) {
        let flags = [flags, &["--lora-modules", adapter, "--served-model-name", "base"]].concat();
        let server = Server::start(fixture("classifier/three-labels"), &flags);
        assert_matches(&server, "tuned", cases, tolerance);
        assert_matches(&server, "base", &expected("classifier/three-labels")["cases"], tolerance);
    }
    assert_fails(fixture("qwen3"), &["--lora-modules", adapter], &["another model"]);
}

#[test]
fn a_classifier_with_one_label_reranks_as_a_cross_encoder() {
    let pairs = &expected("classifier/one-label")["pairs"];
    for (flags, tolerance) in tolerances(pairs) {
        let server = Server::start(fixture("classifier/one-label"), flags);
        for pair in list(pairs) {
            let answer =
                server.ask("/v1/rerank", &json!({ "query": pair["query"], "documents": ["b", pair["document"]] }));
            let result = list(&answer["results"]).iter().find(|result| result["index"] == 1).unwrap();
            let [logit, score] = ["logit", "relevance_score"].map(|name| result[name].as_f64().unwrap());
            assert_close(&[logit], &[pair["logit"].as_f64().unwrap()], tolerance);
            assert_close(&[score], &[1.0 / (1.0 + (-logit).exp())], 1e-12);
            assert!(answer["results"][0]["logit"].as_f64() >= answer["results"][1]["logit"].as_f64());
        }
    }
}

#[test]
fn a_converted_reranker_uses_the_configured_frame() {
    let config =
        "[rerank]\nframe = \"<|im_start|>{query}\\n{document}<|im_end|>\"\nyes_token = \"a\"\nno_token = \"b\"";
    let server = Server::with_config(fixture("classifier/one-label"), config, &[]);
    let request = json!({ "query": "the cat", "documents": ["the dog"] });
    let framed = server.ask(CLASSIFY, &json!({ "input": "<|im_start|>the cat\nthe dog<|im_end|>" }));
    assert_eq!(server.ask("/v1/rerank", &request)["results"][0]["logit"], framed["data"][0]["logits"][0]);
    server.refusal("/v1/rerank", &with(&request, json!({ "generate": true })), "generate");
}

#[test]
fn a_reward_model_takes_a_conversation_and_sglangs_body() {
    let folder = copy_with_config("classifier/three-labels", &json!({ "tie_word_embeddings": false }));
    let server = Server::start(folder.path(), &["--chat-template", TEMPLATE]);
    let messages = json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let tokens =
        server.ask("/tokenize", &json!({ "messages": messages, "add_generation_prompt": false }))["tokens"].take();
    let expected = server.ask(CLASSIFY, &json!({ "input": tokens }))["data"].take();
    assert_eq!(server.ask(CLASSIFY, &json!({ "messages": messages }))["data"], expected);
    assert_eq!(
        server.ask(CLASSIFY, &json!({ "messages": messages, "truncate_prompt_tokens": list(&tokens).len() - 2 }))["data"],
        server.ask(CLASSIFY, &json!({ "input": list(&tokens)[2..] }))["data"]
    );
    let (query, item) = list(&tokens).split_at(3);
    assert_eq!(
        server.ask("/v1/score", &json!({ "query": query, "items": [item] }))["scores"][0],
        expected[0]["logits"]
    );

    for (route, body, advice) in [
        (COMPLETIONS, json!({ "prompt": "a" }), "/classify"),
        ("/v1/embeddings", json!({ "input": "a" }), "/classify"),
        ("/v1/rerank", json!({ "query": "a", "documents": ["b"] }), "several labels"),
    ] {
        let (status, answer) = server.post(route, &body);
        assert!(status == 400 && answer.to_string().contains(advice), "{answer}");
    }
    assert_eq!(Server::start(fixture("qwen3"), &[]).post(CLASSIFY, &json!({ "input": "a" })).0, 400);
}

#[test]
fn a_weight_update_replaces_the_score_and_keeps_the_kind_of_model() {
    let root = tempfile::tempdir().unwrap();
    copy_fixture_to("classifier/three-labels", &root.path().join("new"));
    scale_weights(&root.path().join("new"), "score", -2.0);
    let flags = ["--enable-admin", "--weights-root", root.path().to_str().unwrap()];
    let server = Server::start(fixture("classifier/three-labels"), &flags);
    let logits = || numbers(&server.ask(CLASSIFY, &json!({ "input": "the cat" }))["data"][0]["logits"]);
    let (before, update) = (logits(), json!({ "model_path": "new" }));
    server.ask("/update_weights_from_disk", &update);
    assert_close(&logits(), &Vec::from_iter(before.iter().map(|logit| -2.0 * logit)), 1e-5);
    edit_json(root.path().join("new/config.json"), json!({ "architectures": ["Qwen3ForCausalLM"] }));
    assert!(server.refusal("/update_weights_from_disk", &update, "model_path").contains("classifier"));
}
