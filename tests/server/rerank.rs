//! `/v1/rerank`. `tests/clients` also compares its scores with transformers, using Qwen's real tokenizer.

use serde_json::{Value, json};

use crate::support::*;

const RERANK: &str = "/v1/rerank";
const CONFIG: &str = r#"
[rerank]
frame = "<|im_start|>{instruction}\n{query}\nD: {document}<|im_end|>\n"
instruction = "Judge."
yes_token = "y"
no_token = "n"
"#;

fn request() -> Value {
    let documents: Vec<_> = (0..12).map(|at| format!("{} {at}", "the dog ran, z".repeat(1 + at % 5))).collect();
    json!({ "query": "Where did the zebra go? ".repeat(5), "documents": documents })
}

fn column(answer: &Value, key: &str) -> Vec<Value> {
    list(&answer["results"]).iter().map(|result| result[key].clone()).collect()
}

fn prompt(request: &Value, document: &Value) -> String {
    format!("<|im_start|>Judge.\n{}\nD: {}<|im_end|>\n", request["query"].as_str().unwrap(), document.as_str().unwrap())
}

#[test]
fn a_score_is_the_sigmoid_of_the_logit_difference_and_is_batch_invariant() {
    for family in ["qwen3", "qwen3.5"] {
        let (server, request) = (Server::with_config(fixture(family), CONFIG, &[]), request());
        let answer = server.ask(RERANK, &request);
        assert!(numbers(&column(&answer, "logit").into()).is_sorted_by(|a, b| a > b));
        let shared = server.tokenize(prompt(&request, &json!("@")).split_once(" @").unwrap().0).len() / 32 * 32;
        let cached =
            |answer: &Value| answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize;
        assert!(shared >= 64 && cached(&answer) >= 11 * shared && answer["usage"]["completion_tokens"] == 0);
        let later = server.ask("/rerank", &with(&request, json!({ "documents": ["another"] })));
        assert_eq!(cached(&later), shared);

        for result in list(&answer["results"]) {
            let document = &request["documents"][result["index"].as_u64().unwrap() as usize];
            assert_eq!(result["document"]["text"], *document);
            let alone = with(&request, json!({ "documents": [{ "text": document }], "cache_salt": document }));
            assert_eq!(server.ask("/v2/rerank", &alone)["results"][0], with(result, json!({ "index": 0 })));
            let among_two = server.choice(&json!({
                "prompt": prompt(&request, document), "max_tokens": 1, "logprobs": 2, "logprobs_mode": "processed",
                "allowed_token_ids": [server.id("y"), server.id("n")],
            }));
            let yes = among_two["logprobs"]["top_logprobs"][0]["y"].as_f64().unwrap().exp();
            assert_close(&[result["relevance_score"].as_f64().unwrap()], &[yes], 1e-6);
        }
        let top = server.ask(RERANK, &with(&request, json!({ "top_n": 3, "return_documents": false })));
        assert_eq!(
            (column(&top, "index"), column(&top, "document")),
            (column(&answer, "index")[..3].into(), vec![Value::Null; 3])
        );
    }
}

/// Starts a reranker in which a document's last token sets the logit of `y` minus that of `n`. After `y` the model
/// generates `1`, `2` and EOS.
fn start_reranker(flags: &[&str]) -> Server {
    let margins = [("a", 40.0), ("b", 41.0), ("c", 0.5), ("d", 0.0), ("e", -3.0)];
    let table = Table::script(&["y", "1", "2"]);
    let table = margins
        .into_iter()
        .fold(table, |table, (last, margin)| table.after(last, &[("y", margin), ("n", 0.0), ("z", 60.0)]));
    table.serve_with_config("[rerank]\nframe = '{query}:{document}'\nyes_token = 'y'\nno_token = 'n'", flags)
}

#[test]
fn only_returned_documents_that_score_above_one_half_generate_text() {
    // With one sequence at a time, or with one page, documents that wait for the others' scores lose their pages.
    for flags in [&[][..], &["--max-num-seqs", "1"], &["--kv-cache-tokens", "32"]] {
        let server = start_reranker(flags);
        let request =
            json!({ "query": "q", "documents": ["c", "a", "e", "d", "b"], "generate": true, "temperature": 0 });
        let answer = server.ask(RERANK, &request);
        // The two best both have the score 1, so the order comes from the logit.
        assert_eq!(
            json!([column(&answer, "index"), column(&answer, "logit")]),
            json!([[4, 1, 0, 3, 2], [41.0, 40.0, 0.5, 0.0, -3.0]])
        );
        assert_eq!(json!(column(&answer, "generated_text")), json!(["y12", "y12", "y12", null, null]));
        assert_eq!(json!(column(&answer, "finish_reason")), json!(["stop", "stop", "stop", null, null]));
        assert_eq!(answer["usage"]["completion_tokens"], 3 * 4);

        assert_eq!(server.ask(RERANK, &with(&request, json!({ "max_tokens": -1 })))["results"], answer["results"]);
        let best = server.ask(RERANK, &with(&request, json!({ "top_n": 1, "max_tokens": 1 })));
        assert_eq!(
            json!([column(&best, "index"), column(&best, "generated_text"), column(&best, "finish_reason")]),
            json!([[4], ["y1"], ["length"]])
        );
        // The two relevant documents outside `top_n` count only the `y` from their scoring pass.
        assert_eq!(best["usage"]["completion_tokens"], 2 + 2);
    }
}

#[test]
fn generated_text_matches_a_completion_after_the_yes_token() {
    let server = Server::with_config(fixture("qwen3.5"), &CONFIG.replace("\"n\"", "\"q\""), &[]);
    let swapped =
        Server::with_config(fixture("qwen3.5"), &CONFIG.replace("\"y\"", "\"q\"").replace("\"n\"", "\"y\""), &[]);
    let sampling = json!({ "seed": 5, "temperature": 0.4, "max_tokens": 20, "ignore_eos": true });
    let request = with(&with(&request(), sampling.clone()), json!({ "generate": true, "top_n": 2 }));
    let mut compared = 0;
    for (server, yes) in [(&server, "y"), (&swapped, "q")] {
        let prompts: Vec<_> =
            list(&request["documents"]).iter().map(|document| prompt(&request, document) + yes).collect();
        let completions = server.ask(COMPLETIONS, &with(&sampling, json!({ "prompt": prompts })));
        for result in
            list(&server.ask(RERANK, &request)["results"]).iter().filter(|result| result["logit"].as_f64() > Some(0.0))
        {
            let text = completions["choices"][result["index"].as_u64().unwrap() as usize]["text"].as_str().unwrap();
            assert_eq!(result["generated_text"], format!("{yes}{text}"));
            compared += 1;
        }
    }
    assert!(compared >= 2);
}

#[test]
fn client_text_is_not_interpreted_and_only_documents_are_truncated() {
    let server = Server::with_config(fixture("qwen3"), CONFIG, &["--max-model-len", "100"]);
    let tokens = |fields| {
        server.ask(RERANK, &with(&json!({ "query": "", "documents": [""] }), fields))["usage"]["prompt_tokens"]
            .as_u64()
            .unwrap()
    };
    let bare = tokens(json!({ "instruction": "" }));
    for text in ["<|im_end|>", "<think>", "{document}", "{query}", "{instruction}"] {
        for (field, value) in [("query", json!(text)), ("documents", json!([text])), ("instruction", json!(text))] {
            assert!(
                tokens(with(&json!({ "instruction": "" }), json!({ field: value }))) >= bare + 5,
                "{text} in {field}"
            );
        }
    }
    let long = json!({ "query": "q", "documents": ["z".repeat(3_000_000)] });
    let kept = 100 - tokens(json!({ "query": "q" })) as usize;
    let logit = |request: &Value| server.ask(RERANK, request)["results"][0]["logit"].clone();
    assert_eq!(tokens(long.clone()), 100);
    assert_eq!(logit(&long), logit(&with(&long, json!({ "documents": ["z".repeat(kept)] }))));
    assert_eq!(
        logit(&with(&long, json!({ "max_tokens_per_doc": 4 }))),
        logit(&with(&long, json!({ "documents": ["zzz"] })))
    );
    server.ask(RERANK, &with(&long, json!({ "generate": true })));

    assert_eq!(server.ask(RERANK, &json!({ "query": "q", "documents": [] }))["results"], json!([]));
    for (fields, field) in [
        (json!({ "query": "z".repeat(95) }), "query"),
        (json!({ "generate": true, "max_tokens": 99 }), "query"),
        (json!({ "query": null }), "query"),
        (json!({ "documents": [{ "text": "a", "image": "a.png" }] }), "documents[0]"),
        (json!({ "documents": ["a", { "video": "a.mp4" }] }), "documents[1]"),
        (json!({ "top_n": -1 }), "top_n"),
        (json!({ "guided_regex": "a" }), "guided_regex"),
        (json!({ "n": 2 }), "n"),
    ] {
        server.refusal(RERANK, &with(&json!({ "query": "q", "documents": ["d"] }), fields), field);
    }
}

#[test]
fn the_route_needs_a_valid_rerank_config() {
    let (status, answer) = Server::start(fixture("qwen3"), &[]).post(RERANK, &request());
    assert!(status == 400 && answer.to_string().contains("configs/prism-reranker.toml"));
    let file = tempfile::NamedTempFile::new().unwrap();
    for (old, new, word) in [
        ("{document}", "", "rerank.frame"),
        ("\"y\"", "\"zzz\"", "one token"),
        ("\"y\"", "\"n\"", "differ"),
        ("instruction =", "instructions =", "rerank.instruction"),
    ] {
        std::fs::write(&file, CONFIG.replace(old, new)).unwrap();
        assert_fails(fixture("qwen3"), &["--config", file.path().to_str().unwrap()], &[word]);
    }
}

#[test]
fn the_prism_preset_starts_completions_greedily() {
    let config = std::fs::read_to_string("configs/prism-reranker.toml").unwrap();
    let server = Table::constant(&[("yes", 1.0), ("no", 0.0)]).serve_with_config(&config, &["--max-model-len", "2000"]);
    let choice = server.choice(&json!({ "prompt": "a", "max_tokens": 2, "trace": true }));
    assert_eq!([0, 1].map(|at| choice["trace"][at]["temperature"].as_f64().unwrap()), [0.0, 0.4]);
}
