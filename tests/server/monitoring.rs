//! The metrics and the access log agree with the responses.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn counters_match_the_served_requests() {
    let server = Table::constant(&[("a", 30.0)]).serve(&["--served-model-name", "a \"b\"\n"]);
    let request = json!({ "prompt": vec![5; 70], "max_tokens": 4 });
    server.ask(COMPLETIONS, &with(&request, json!({ "n": 2 })));
    server.ask(COMPLETIONS, &with(&request, json!({ "stop": "aaa" })));
    for (parts, expected) in [
        (&["prompt_tokens_total", r#"model_name="a \"b\"\n""#][..], 140),
        (&["generation_tokens_total"], 4 + 4 + 3),
        (&["prefix_cache_queries_total"], 140),
        (&["prefix_cache_hits_total"], 64),
        (&["num_preemptions_total"], 0),
        (&["request_success_total", r#"finished_reason="length""#], 2),
        (&["request_success_total", r#"finished_reason="stop""#], 1),
        (&["time_to_first_token_seconds_count"], 3),
        (&["inter_token_latency_seconds_count"], 3 + 3 + 2),
        (&["e2e_request_latency_seconds_bucket", "+Inf"], 3),
        (&["request_queue_time_seconds_count"], 2),
    ] {
        assert_eq!(server.metric(parts), f64::from(expected), "{parts:?}");
    }
}

/// Opens a stream whose prompts are all queued before the first step, however slowly they arrive.
fn start_together(server: &Server, request: &Value) -> impl Iterator<Item = Value> + use<> {
    server.ask("/pause_generation", &json!({}));
    let chunks = server.open_stream(COMPLETIONS, request);
    server.ask("/continue_generation", &json!({}));
    chunks
}

#[test]
fn gauges_follow_the_load_and_return_to_zero() {
    let flags = ["--enable-admin", "--max-num-seqs", "2", "--kv-cache-tokens", "4096"];
    let server = Server::start(fixture("qwen3"), &flags);
    let connection =
        start_together(&server, &json!({ "prompt": vec![[5]; 500], "max_tokens": 4000, "ignore_eos": true }));
    server.await_metric("num_requests_running", 2.0);
    assert!((400.0..500.0).contains(&server.metric(&["num_requests_waiting"])));
    assert!((2.0 / 128.0..=1.0).contains(&server.metric(&["kv_cache_usage_perc"])));
    drop(connection);
    for gauge in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"] {
        server.await_metric(gauge, 0.0);
    }
    server.await_log("cancelled");

    let server = Server::start(fixture("qwen3"), &["--enable-admin", "--kv-cache-tokens", "64"]);
    start_together(&server, &json!({ "prompt": [[5], [6]], "max_tokens": 60, "ignore_eos": true })).for_each(drop);
    assert_eq!(server.metric(&["num_preemptions_total"]), 1.0);
}

#[test]
fn drafts_are_counted_as_in_usage() {
    let server = Table::constant(&[("a", 30.0)]).serve(&["--speculative-config", r#"{"method": "ngram"}"#]);
    let answer = server.ask(COMPLETIONS, &json!({ "prompt": "a".repeat(20), "max_tokens": 40 }));
    let count = |kind: &str| answer["usage"]["completion_tokens_details"][kind].as_f64().unwrap();
    let (accepted, rejected) = (count("accepted_prediction_tokens"), count("rejected_prediction_tokens"));
    assert!(accepted > 10.0);
    assert_eq!(server.metric(&["spec_decode_num_draft_tokens_total"]), accepted + rejected);
    assert_eq!(server.metric(&["spec_decode_num_accepted_tokens_total"]), accepted);
    assert_eq!(server.metric(&["spec_decode_num_accepted_tokens_per_pos_total"]), accepted);
    let firsts = server.metric(&["spec_decode_num_accepted_tokens_per_pos_total", r#"position="0""#]);
    assert_eq!(server.metric(&["spec_decode_num_drafts_total"]), firsts);
}

#[test]
fn each_request_logs_one_line_without_its_text() {
    let server = Server::start(fixture("qwen3"), &["--log-format", "json", "--chat-template", TEMPLATE]);
    let body = json!({ "prompt": "a secret", "max_tokens": 5, "ignore_eos": true }).to_string();
    let response = server.send("POST", COMPLETIONS, &[], &body);
    let answer: Value = response.body().parse().unwrap();
    assert_eq!(response.headers()["x-request-id"], answer["id"].as_str().unwrap());
    server.stream(CHAT, &json!({ "messages": [{ "role": "user", "content": "a secret" }], "max_tokens": 2 }));
    server.post(COMPLETIONS, &json!({ "prompt": "a", "temperature": "secret" }));
    server.get("/health");
    server.get("/nothing?secret");

    let log = server.await_log(r#""status":404"#);
    assert!(!log.contains("secret"), "{log}");
    let lines = log.lines().map(|line| line.parse::<Value>().unwrap());
    let requests = Vec::from_iter(lines.filter(|line| line["message"] == "request"));
    assert_eq!(requests.len(), 4, "{log}");
    let line = requests.iter().find(|line| line["id"] == answer["id"]).unwrap();
    let expected = json!({
        "route": COMPLETIONS, "status": 200, "outcome": "finished", "body_bytes": body.len(), "choices": 1,
        "prompt_tokens": answer["usage"]["prompt_tokens"], "cached_tokens": 0, "completion_tokens": 5,
    });
    assert_eq!(*line, with(line, expected));
    assert!(["queue_ms", "first_token_ms", "total_ms"].map(|time| line[time].as_u64().unwrap()).is_sorted());
}
