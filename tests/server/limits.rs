//! Each limit applies exactly at its configured value, and files and bodies with a BOM or CRLF are accepted.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::{Value, json};

use crate::support::*;

/// Asserts that `request(max)` is served, and that `request(max + 1)` gets an error that names the limit.
#[track_caller]
fn assert_limit(name: &str, max: usize, route: &str, request: impl Fn(usize) -> Value) {
    let config = "[rerank]\nframe = '{query}{document}'\nyes_token = 'a'\nno_token = 'b'";
    let server = Table::constant(&[("a", 1.0)]).serve_with_config(config, &["--limit", &format!("{name}={max}")]);
    let base = json!({ "prompt": "a", "messages": [{ "role": "user", "content": "a" }], "max_tokens": 1 });
    server.ask(route, &with(&base, request(max)));
    let (status, answer) = server.post(route, &with(&base, request(max + 1)));
    let message = answer["error"]["message"].as_str().unwrap_or_default();
    assert!(status == 400 && message.contains(&format!("limit of {max} ")), "{name}: {answer}");
    assert!(message.contains(&format!("limits.{name}")), "{answer}");
}

#[test]
fn counts_are_served_up_to_their_limits() {
    let words = |count: usize| Vec::from_iter((0..count).map(|at| format!("w{at}")));
    assert_limit("samples", 200, COMPLETIONS, |count| json!({ "n": count }));
    assert_limit("choices", 3, COMPLETIONS, |count| json!({ "prompt": words(count) }));
    assert_limit("prompt_tokens", 9, COMPLETIONS, |count| json!({ "prompt": vec![5; count] }));
    assert_limit("logprobs", 300, COMPLETIONS, |count| json!({ "logprobs": count }));
    assert_limit("logprobs", 2, CHAT, |count| json!({ "logprobs": true, "top_logprobs": count }));
    assert_limit("stop_strings", 2, COMPLETIONS, |count| json!({ "stop": words(count) }));
    assert_limit("stop_bytes", 2, COMPLETIONS, |count| json!({ "stop": "x".repeat(count) }));
    assert_limit("bad_words", 2, COMPLETIONS, |count| json!({ "bad_words": words(count) }));
    assert_limit("documents", 2, "/v1/rerank", |count| json!({ "query": "a", "documents": words(count) }));
    assert_limit(
        "schedule_rules",
        2,
        COMPLETIONS,
        |count| json!({ "sampling_schedule": vec![json!({ "top_k": 2 }); count] }),
    );
    assert_limit(
        "bias_entries",
        2,
        COMPLETIONS,
        |count| json!({ "logit_bias": Value::from_iter((0..count).map(|id| (id.to_string(), 1))) }),
    );
    assert_limit("tools", 2, CHAT, |count| {
        let tool = |name| json!({ "type": "function", "function": { "name": name } });
        json!({ "tools": Value::from_iter(words(count).into_iter().map(tool)) })
    });
    assert_limit(
        "json_depth",
        9,
        COMPLETIONS,
        |depth| json!({ "other": (1..depth).fold(json!(0), |inner, _| json!([inner])) }),
    );
}

#[test]
fn a_raised_logprobs_limit_gives_complete_and_sorted_top_logprobs() {
    let server = Server::start(fixture("qwen3"), &["--limit", "logprobs=300", "--chat-template", TEMPLATE]);
    let best = |count: usize| {
        let messages = json!([{ "role": "user", "content": "a" }]);
        let request = json!({ "messages": messages, "max_tokens": 1, "logprobs": true, "top_logprobs": count });
        server.ask(CHAT, &request)["choices"][0]["logprobs"]["content"][0]["top_logprobs"].take()
    };
    let (many, few) = (best(300), best(20));
    assert_eq!((list(&many).len(), &list(&many)[..20]), (300, list(&few)));
    assert!(list(&many).is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()));
}

#[test]
fn errors_name_the_size_or_work_limit_that_was_exceeded() {
    let config = "[limits]\nbody_bytes = 50\ngrammar_bytes = 100\ntemplate_steps = 3";
    let server =
        Server::with_config(fixture("qwen3"), config, &["--limit", "body_bytes=500", "--chat-template", TEMPLATE]);
    let padded = |length: usize| format!("{:length$}", r#"{"prompt": "a"}"#);
    assert_eq!(server.post_text(COMPLETIONS, &padded(500)).0, 200);
    let long = "a".repeat(100);
    for (route, body, status, name) in [
        (COMPLETIONS, padded(501), 413, "body_bytes"),
        (COMPLETIONS, json!({ "prompt": "a", "guided_regex": long }).to_string(), 400, "grammar_bytes"),
        (
            COMPLETIONS,
            json!({ "prompt": "a", "guided_grammar": format!("root ::= {long:?}") }).to_string(),
            400,
            "grammar_bytes",
        ),
        (CHAT, json!({ "messages": [{ "role": "user", "content": "a" }] }).to_string(), 400, "template_steps"),
    ] {
        let (given, answer) = server.post_text(route, &body);
        assert!(given == status && answer.contains(&format!("limits.{name}")), "{given} {answer}");
    }
    assert_fails(fixture("qwen3"), &["--limit", "bodybytes=1"], &["bodybytes", "body_bytes"]);
    assert_fails(fixture("qwen3"), &["--limit", "samples=0"], &["samples"]);
}

#[test]
fn a_full_queue_is_a_429_until_it_has_room() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin", "--limit", "queue_length=2"]);
    let request = json!({ "prompt": "a", "max_tokens": 2 });
    server.ask("/pause_generation", &json!({}));
    let queued = [(); 2].map(|()| server.open_stream(COMPLETIONS, &request));
    let refused = server.send("POST", COMPLETIONS, &[], &request.to_string());
    assert!(refused.status() == 429 && refused.body().contains("limits.queue_length"), "{refused:?}");
    assert_eq!(refused.headers()["retry-after"], "1");
    assert_eq!(server.get("/health").0, 200);
    server.ask("/continue_generation", &json!({}));
    assert!(queued.into_iter().all(|chunks| chunks.last().unwrap()["choices"][0]["finish_reason"].is_string()));
    server.choice(&request);
}

#[test]
fn a_client_that_sends_too_slowly_is_cut_off() {
    let server = Server::start(fixture("qwen3"), &["--limit", "request_seconds=1"]);
    let (mut half_body, mut half_head) = (server.begin_post(COMPLETIONS, 99), server.connect());
    half_body.write_all(b"{").unwrap();
    half_head.write_all(b"POST /v1/comp").unwrap();
    let answer = std::io::read_to_string(half_body).unwrap();
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("limits.request_seconds"), "{answer}");
    assert!(answer.contains("connection: close"), "{answer}");
    assert_eq!(half_head.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_client_that_does_not_read_is_cut_off_and_told_why() {
    let server = Server::start(fixture("qwen3"), &["--limit", "unsent_tokens=2000"]);
    let request =
        json!({ "prompt": "a", "n": 128, "max_tokens": 4000, "ignore_eos": true, "logprobs": 20, "stream": true });
    let connection = server.post_unread(&request);
    server.await_metric("time_to_first_token_seconds_count", 128.0);
    server.await_metric("num_requests_running", 0.0);
    assert!(server.metric(&["generation_tokens_total"]) < 100_000.0);
    let lines = BufReader::new(connection).lines().map(Result::unwrap).take_while(|line| line != "data: [DONE]");
    assert!(lines.filter(|line| line.starts_with("data: ")).last().unwrap().contains("limits.unsent_tokens"));
}

#[test]
fn a_bom_and_crlf_change_nothing_and_a_key_with_two_values_is_refused() {
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&template, saved("a\n{{ messages[0].content }}")).unwrap();
    let config = saved("served_model_name = 'saved'\n[sampling]\nmax_tokens = 3\nignore_eos = true\n");
    let server =
        Server::with_config(fixture("qwen3"), &config, &["--chat-template", template.path().to_str().unwrap()]);
    let rendered = server.ask("/tokenize", &json!({ "messages": [{ "role": "user", "content": "b" }] }));
    assert_eq!(rendered["tokens"], json!(server.tokenize("a\nb")));

    let tokens_of = |body: &str| {
        let answer: Value = server.post_text(COMPLETIONS, body).1.parse().unwrap();
        answer["usage"]["completion_tokens"].as_u64().ok_or(answer["error"]["message"].to_string())
    };
    assert_eq!(tokens_of(&saved("{\n\"model\": \"saved\",\n\"prompt\": \"a\"\n}\n")), Ok(3));
    assert_eq!(tokens_of(r#"{"prompt": "a", "max_tokens": 2.0, "prompt": "a"}"#), Ok(2));
    assert!(tokens_of(r#"{"prompt": "a", "seed": 1, "seed": 2}"#).unwrap_err().contains("two different values"));
    assert!(tokens_of(r#"{"prompt": "a"} {"prompt": "b"}"#).unwrap_err().contains("trailing"));
}
