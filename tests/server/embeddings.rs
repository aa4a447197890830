//! `/v1/embeddings`, against sentence-transformers.

use base64::Engine;
use serde_json::{Value, json};

use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";
const MODELS: [&str; 5] = ["last", "mean-dense", "all-modes", "granite", "recurrent"];

fn model(name: &str) -> tempfile::TempDir {
    copy_over_base(&format!("embedding/{name}"))
}

fn embeddings(server: &Server, body: &Value) -> Vec<Vec<f64>> {
    let answer = server.ask(EMBEDDINGS, body);
    let in_order = list(&answer["data"]).iter().enumerate().inspect(|(index, item)| assert_eq!(item["index"], *index));
    in_order.map(|(_, item)| numbers(&item["embedding"])).collect()
}

#[test]
fn embeddings_match_sentence_transformers() {
    for name in MODELS {
        let (folder, expected) = (model(name), read_json(fixture(&format!("embedding/{name}/expected.json"))));
        for (flags, tolerance) in tolerances(&expected["cases"]) {
            let server = Server::start(folder.path(), &[flags, &["--max-num-batched-tokens", "50"]].concat());
            for case in list(&expected["cases"]) {
                let answer = server.ask(EMBEDDINGS, &case["request"]);
                assert_eq!(answer["usage"]["prompt_tokens"], case["tokens"], "{name} {}", case["request"]);
                if name == "mean-dense" && case["request"]["input"] == "a" {
                    // The prompt hides this whole text, so the library gives all such texts the same vector.
                    assert_ne!(answer["data"], server.ask(EMBEDDINGS, &json!({ "input": "b" }))["data"]);
                    continue;
                }
                assert_close(&numbers(&answer["data"][0]["embedding"]), &numbers(&case["embedding"]), tolerance);
            }
        }
    }
}

#[test]
fn an_embedding_has_the_same_bits_alone_in_a_batch_from_the_cache_and_after_preemption() {
    let inputs = Vec::from_iter((0..12).map(|index| ids(5 + 13 * index, index % 2)));
    for name in ["last", "all-modes", "recurrent"] {
        let (folder, batch) = (model(name), json!({ "input": inputs }));
        let server = Server::start(folder.path(), &[]);
        let alone =
            |(index, ids): (usize, _)| embeddings(&server, &json!({ "input": ids, "cache_salt": index.to_string() }));
        let expected = Vec::from_iter(inputs.iter().enumerate().flat_map(alone));
        assert!(embeddings(&server, &batch) == expected && embeddings(&server, &batch) == expected, "{name}");
        // Only the last token's hidden state is needed for that pooling, and it is computed even if all is cached.
        let cached = &server.ask(EMBEDDINGS, &json!({ "input": inputs[7] }))["usage"]["prompt_tokens_details"];
        assert_eq!((inputs[7].len(), &cached["cached_tokens"]), (96, &json!(if name == "all-modes" { 0 } else { 64 })));

        let flags = ["--max-num-batched-tokens", "23", "--kv-cache-tokens", "192", "--threads", "3"];
        let tight = Server::start(folder.path(), &flags);
        let by_priority =
            |&index: &usize| tight.ask(EMBEDDINGS, &json!({ "input": inputs[index], "priority": 12 - index }));
        let answers = in_parallel(&Vec::from_iter(0..12), by_priority);
        assert!(answers.iter().map(|answer| numbers(&answer["data"][0]["embedding"])).eq(expected), "{name}");
    }
}

#[test]
fn embeddings_and_generation_share_steps_and_change_no_bit_of_each_other() {
    let ngram = json!({ "method": "ngram", "back_off": false }).to_string();
    let server = Server::start(fixture("qwen3"), &["--pooling", "mean", "--speculative-config", &ngram]);
    let request = |index: usize| match index % 2 {
        0 => json!({ "input": ids(40 + 9 * index, index) }),
        _ => {
            json!({ "prompt": ids(9, index), "seed": 1, "top_k": 2, "max_tokens": 40, "logprobs": 1, "echo": true, "ignore_eos": true })
        }
    };
    let send = |request: &Value| match request["input"].is_null() {
        true => server.choice(request),
        false => server.ask(EMBEDDINGS, request)["data"].take(),
    };
    let requests = Vec::from_iter((0..16).map(request));
    assert!(in_parallel(&requests, send) == Vec::from_iter(requests.iter().map(send)));
}

#[test]
fn every_form_of_input_and_output_gives_the_same_vector() {
    let folder = model("last");
    let (server, text) = (Server::start(folder.path(), &[]), "the cat sat on the mat");
    let (expected, tokens) = (
        embeddings(&server, &json!({ "input": text })),
        server.ask("/tokenize", &json!({ "prompt": text }))["tokens"].take(),
    );
    for input in [json!([text]), tokens.clone(), json!([tokens]), json!(format!("{text}<|endoftext|>"))] {
        assert_eq!(embeddings(&server, &json!({ "input": input })), expected, "{input}");
    }
    assert_ne!(embeddings(&server, &json!({ "input": text, "add_special_tokens": false })), expected);
    // The end token stays when a text is cut.
    let longer = format!("{text} and ran");
    for input in [server.ask("/tokenize", &json!({ "prompt": longer }))["tokens"].take(), json!(longer)] {
        let cut = json!({ "input": input, "truncate_prompt_tokens": list(&tokens).len() });
        assert_eq!(embeddings(&server, &cut), expected, "{input}");
    }
    let only_prompt = json!({ "input": text, "prompt_name": "query", "truncate_prompt_tokens": 5 });
    assert!(server.refusal(EMBEDDINGS, &only_prompt, "input").contains("no room"));

    let answer = server.ask(EMBEDDINGS, &json!({ "input": text, "encoding_format": "base64" }));
    let bytes =
        base64::engine::general_purpose::STANDARD.decode(answer["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let floats = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    assert_eq!(floats, Vec::from_iter(expected[0].iter().map(|&value| value as f32)));
    assert_eq!((&answer["object"], &answer["data"][0]["object"]), (&json!("list"), &json!("embedding")));
}

#[test]
fn the_ids_of_openais_tokenizer_are_read_as_their_text() {
    let folder = model("last");
    let server = Server::start(folder.path(), &[]);
    let from_sdk = |body: Value| {
        let answer = server.send("POST", EMBEDDINGS, &[("User-Agent", "OpenAI/Python 3.0")], &body.to_string());
        serde_json::from_str::<Value>(answer.body()).unwrap()
    };
    // These ids are tiktoken's.
    let (ids, texts) = (json!([[15339, 1917], [64]]), json!({ "input": ["hello world", "a"] }));
    let answer = from_sdk(json!({ "input": ids }));
    assert_eq!(
        (&answer["data"], &answer["input_tokenizer"]),
        (&server.ask(EMBEDDINGS, &texts)["data"], &json!("cl100k_base"))
    );
    assert_eq!(
        server.ask(EMBEDDINGS, &json!({ "input": ids, "input_tokenizer": "cl100k_base" }))["data"],
        answer["data"]
    );
    server.refusal(EMBEDDINGS, &json!({ "input": ids }), "input");
    server.refusal(EMBEDDINGS, &json!({ "input": [100_256], "input_tokenizer": "cl100k_base" }), "input");

    let text = "the cat sat on the mat";
    let answer = from_sdk(json!({ "input": [server.ask("/tokenize", &json!({ "prompt": text }))["tokens"]] }));
    assert_eq!(answer["data"], server.ask(EMBEDDINGS, &json!({ "input": text }))["data"]);
    for body in [json!({ "input": [64] }), json!({ "input": [[64]], "input_tokenizer": "model" })] {
        assert_eq!(from_sdk(body)["input_tokenizer"], "model");
    }
}

#[test]
fn bad_requests_name_their_cause() {
    let folder = model("last");
    edit_json(folder.path().join("sentence_bert_config.json"), json!({ "max_seq_length": 20 }));
    let server = Server::start(folder.path(), &[]);
    for (field, value) in [
        ("input", json!([])),
        ("input", json!([[]])),
        ("input", json!([341])),
        ("input", json!({ "text": "a" })),
        ("input", json!(null)),
        ("dimensions", json!(0)),
        ("dimensions", json!(73)),
        ("encoding_format", json!("bytes")),
        ("prompt_name", json!("passage")),
        ("normalize", json!(false)),
        ("input_type", json!("query")),
        ("lora_path", json!("adapter")),
        ("stream", json!(true)),
    ] {
        server.refusal(EMBEDDINGS, &with(&json!({ "input": "a" }), json!({ field: value })), field);
    }
    let long = json!({ "input": ["a", "a b ".repeat(20)] });
    assert!(server.refusal(EMBEDDINGS, &long, "input").contains("20 tokens"));
    assert_eq!(
        server.ask(EMBEDDINGS, &with(&long, json!({ "truncate_prompt_tokens": -1 })))["usage"]["prompt_tokens"],
        2 + 20
    );

    let (status, answer) = Server::start(fixture("qwen3"), &[]).post(EMBEDDINGS, &json!({ "input": "a" }));
    assert!(status == 400 && answer.to_string().contains("--pooling"), "{answer}");
}

#[test]
fn a_model_without_an_lm_head_only_embeds() {
    let folder = model("last");
    edit_json(folder.path().join("config.json"), json!({ "tie_word_embeddings": false }));
    let server = Server::start(folder.path(), &[]);
    assert_eq!(embeddings(&server, &json!({ "input": "a" }))[0].len(), 72);
    for (route, body) in
        [(COMPLETIONS, json!({ "prompt": "a" })), ("/v1/score", json!({ "prompt": "a", "labels": ["b"] }))]
    {
        let (status, answer) = server.post(route, &body);
        assert!(status == 400 && answer.to_string().contains("no LM head"), "{answer}");
    }
    assert_eq!((server.get("/health_generate").0, &server.get("/model_info").1["is_generation"]), (200, &json!(false)));
    std::fs::remove_file(folder.path().join("modules.json")).unwrap();
    assert_fails(folder.path(), &[], &["neither generate nor embed", "--pooling"]);
}

#[test]
fn a_module_that_is_not_implemented_is_refused_by_name_and_the_model_still_generates() {
    let folder = model("mean-dense");
    edit_json(folder.path().join("2_Dense/config.json"), json!({ "activation_function": "torch.nn.Mish" }));
    let server = Server::start(folder.path(), &[]);
    let (status, answer) = server.post(EMBEDDINGS, &json!({ "input": "a" }));
    assert!(status == 400 && answer.to_string().contains("torch.nn.Mish"), "{answer}");
    server.choice(&json!({ "prompt": "a" }));
}

#[test]
fn a_gguf_file_names_its_pooling() {
    let folder = tempfile::tempdir().unwrap();
    let path = Gguf::open("qwen3").add("qwen3.pooling_type", 3).save(folder.path().join("model.gguf"));
    let request = json!({ "input": ids(40, 1) });
    let expected = embeddings(&Server::start(fixture("qwen3"), &["--pooling", "last"]), &request);
    assert_close(&embeddings(&Server::start(path, &[]), &request)[0], &expected[0], 0.01);
    assert_close(&[expected[0].iter().map(|value| value * value).sum()], &[1.0], 1e-5);
}

#[test]
fn a_weight_update_replaces_the_dense_layers_too() {
    let (old, new) = (model("mean-dense"), model("mean-dense"));
    scale_weights(new.path(), "_proj", 1.1);
    scale_weights(&new.path().join("2_Dense"), "linear.weight", -0.5);
    let (request, root) = (json!({ "input": "the cat" }), new.path().to_str().unwrap());
    let server = Server::start(old.path(), &["--enable-admin", "--weights-root", root]);
    server.ask("/update_weights_from_disk", &json!({ "model_path": "." }));
    assert_eq!(embeddings(&server, &request), embeddings(&Server::start(new.path(), &[]), &request));
    std::fs::remove_file(new.path().join("modules.json")).unwrap();
    assert!(
        server
            .refusal("/update_weights_from_disk", &json!({ "model_path": "." }), "model_path")
            .contains("modules.json")
    );
}
