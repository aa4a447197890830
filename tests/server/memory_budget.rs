//! The memory budget holds even for requests that are within every count limit.

use std::io::{Read, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// Starts a server that aborts if its data segment exceeds 1 GiB.
fn start_capped(model: impl AsRef<Path>, flags: &[&str]) -> Server {
    let own = ["--device", "cpu", "--threads", "2", "--kv-cache-tokens", "16384", "--chat-template", TEMPLATE];
    Server::spawn(in_shell("ulimit -d 1048576", &sconce("serve", model, &[&own, flags].concat())))
}

#[track_caller]
fn assert_too_large(server: &Server, route: &str, body: &str) {
    let (status, answer) = server.post_text(route, body);
    assert!(status == 400 && answer.contains("limits.request_memory_mib"), "{status} {answer:.300}");
}

/// Asserts that the server has released all request memory and still serves requests.
#[track_caller]
fn assert_recovered(server: &Server) {
    server.await_metric("request_memory_bytes", 0.0);
    server.choice(&json!({ "prompt": "a", "max_tokens": 1 }));
}

fn list_of(item: &str, count: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(count - 1))
}

#[test]
fn a_thousand_choices_share_one_large_grammar() {
    let server = start_capped(fixture("qwen3"), &[]);
    let words: Vec<_> = (0..15_000).map(|word| format!("w{}x", word * 7919 % 100_000)).collect();
    let request = json!({ "prompt": vec!["a"; 8], "n": 128, "guided_choice": words, "temperature": 5 });
    let answer = server.ask(COMPLETIONS, &request);
    assert_eq!(list(&answer["choices"]).len(), 1024);
    assert!(list(&answer["choices"]).iter().all(|choice| words.iter().any(|word| choice["text"] == **word)));
    assert_recovered(&server);
}

#[test]
fn grammars_compile_under_a_cap_and_one_that_would_take_gigabytes_is_refused() {
    let server = start_capped(fixture("qwen3"), &["--limit", "grammar_seconds=600"]);
    let regexes: Vec<_> =
        (1..=8).map(|count| json!({ "prompt": "a", "guided_regex": format!("x{{{count}}}") })).collect();
    let texts = in_parallel(&regexes, |request| server.text(request).into());
    assert_eq!(texts, Vec::from_iter((1..=8).map(|count| "x".repeat(count))));
    assert_too_large(
        &server,
        COMPLETIONS,
        &json!({ "prompt": "a", "guided_regex": r"\w".repeat(100_000) }).to_string(),
    );
    // Each parameter's grammar repeats the definitions.
    let properties = Value::from_iter(
        (0..399).map(|at| (format!("p{at}"), json!({ "items": { "$ref": "#/$defs/big" }, "maxItems": at }))),
    );
    let parameters = json!({ "properties": properties, "$defs": { "big": { "const": "a".repeat(1 << 20) } } });
    let tool = json!({ "type": "function", "function": { "name": "f", "parameters": parameters, "strict": true } });
    let flags = [
        "--device",
        "cpu",
        "--kv-cache-tokens",
        "1024",
        "--chat-template",
        "tests/fixtures/templates/element_calls.jinja",
    ];
    let xml_server = Server::spawn(in_shell("ulimit -d 1048576", &sconce("serve", fixture("qwen3"), &flags)));
    let request =
        json!({ "messages": [{ "role": "user", "content": "a" }], "tools": [tool], "truncate_prompt_tokens": 9 });
    assert!(xml_server.refusal(CHAT, &request, "tools").contains("too large"));
    assert_recovered(&server);
}

#[test]
fn long_texts_and_lists_of_ids_are_served_in_little_memory() {
    let server = start_capped(fixture("qwen3"), &[]);
    let (sentence, count) = (" the cat sat on 7 mats.", 16_000_000 / 23);
    let (text, tokens) = (sentence.repeat(count), server.tokenize(sentence));
    let (status, answer) = server.post_text("/tokenize", &json!({ "prompt": text }).to_string());
    assert!(status == 200 && answer.starts_with(&format!("{{\"count\":{},", count * tokens.len())), "{answer:.300}");
    let request = json!({ "truncate_prompt_tokens": tokens.len(), "return_token_ids": true, "max_tokens": 1 });
    assert_eq!(server.choice(&with(&request, json!({ "prompt": text })))["prompt_token_ids"], json!(tokens));

    let ids = list_of("5", 16_000_000);
    let (status, answer) = server.post_text(COMPLETIONS, &format!(r#"{{"prompt": {ids}}}"#));
    assert!(status == 400 && answer.contains("context_length_exceeded"), "{answer}");
    assert_eq!(server.post_text(COMPLETIONS, &format!(r#"{{"prompt": {ids}, "truncate_prompt_tokens": 9}}"#)).0, 200);
    assert_recovered(&server);
}

#[test]
fn json_that_parses_to_far_more_memory_than_its_text_is_refused() {
    let (server, zeros) = (start_capped(fixture("qwen3"), &[]), list_of("0", 16_000_000));
    let call = json!({ "function": { "name": "f", "arguments": format!(r#"{{"a": {zeros}}}"#) } });
    for (route, body) in [
        (COMPLETIONS, format!(r#"{{"prompt": "a", "other": {zeros}}}"#)),
        (COMPLETIONS, format!(r#"{{"prompt": {}}}"#, list_of("[]", 10_000_000))),
        (COMPLETIONS, json!({ "prompt": "a", "guided_json": zeros }).to_string()),
        (CHAT, json!({ "messages": [{ "role": "assistant", "tool_calls": [call] }] }).to_string()),
        (GENERATE, format!(r#"{{"text": {}}}"#, list_of("\"\"", 10_000_000))),
    ] {
        assert_too_large(&server, route, &body);
    }
    assert_recovered(&server);
}

#[test]
fn uploads_that_do_not_fit_together_get_a_429_and_leave_room_for_small_requests() {
    let server = start_capped(fixture("qwen3"), &[]);
    let body = format!(r#"{{"prompt": "a", "max_tokens": 1{}}}"#, " ".repeat(30_000_000));
    let (start, end) = body.as_bytes().split_at(body.len() - 1);
    let mut uploads: Vec<_> = (0..91).map(|_| server.begin_post(COMPLETIONS, body.len())).collect();
    uploads.iter_mut().for_each(|upload| upload.write_all(start).unwrap());
    server.choice(&json!({ "prompt": "a", "max_tokens": 1 }));
    let statuses = uploads.into_iter().map(|mut upload| {
        let mut line = [0; 12];
        upload.write_all(end).and_then(|()| upload.read_exact(&mut line)).unwrap();
        String::from_utf8_lossy(&line[9..]).into_owned()
    });
    assert_eq!(statuses.collect::<std::collections::BTreeSet<_>>(), ["200".into(), "429".into()].into());
    assert_recovered(&server);
}

#[test]
fn an_echo_is_held_once_for_all_choices_and_dropped_if_nobody_reads_it() {
    let server = start_capped(fixture("qwen3"), &["--limit", "request_seconds=2"]);
    let request = json!({ "prompt": ids(4000, 1), "n": 128, "echo": true, "logprobs": 20, "max_tokens": 1 });
    let (status, answer) = server.post_text(COMPLETIONS, &request.to_string());
    assert!(status == 200 && answer.len() > 128 << 20 && answer.ends_with("}}}"));
    assert_eq!(answer.matches(r#""token_logprobs":[null,"#).count(), 128);
    let _unread = server.post_unread(&request);
    server.await_log("does not read");
    assert_recovered(&server);
}

#[test]
fn an_answer_that_cannot_fit_is_refused_at_once_and_one_that_outgrows_the_budget_fails() {
    let server = start_capped(fixture("qwen3"), &["--limit", "request_memory_mib=4"]);
    let endless = json!({ "prompt": "a", "n": 32, "max_tokens": 2000, "logprobs": 20, "ignore_eos": true });
    let params = json!({ "n": 32, "max_new_tokens": 2000, "ignore_eos": true });
    let rollouts = json!({ "text": "a", "sampling_params": params, "return_logprob": true, "top_logprobs_num": 20 });
    assert_too_large(&server, COMPLETIONS, &endless.to_string());
    assert_too_large(&server, GENERATE, &rollouts.to_string());
    assert_eq!(server.metric(&["generation_tokens_total"]), 0.0);
    // With a stop string the output might end early enough to fit, so the request fails only once it exceeds the
    // budget.
    assert_too_large(&server, COMPLETIONS, &with(&endless, json!({ "stop": "never" })).to_string());
    assert!(server.metric(&["generation_tokens_total"]) > 0.0);
    assert_recovered(&server);
}

#[test]
fn a_batch_shares_its_sampling_params_but_has_distinct_seeds() {
    let server = start_capped(fixture("qwen3"), &[]);
    let bias = Value::from_iter((0..300).map(|id| (id.to_string(), 0.5)));
    let params = json!({ "max_new_tokens": 1, "logit_bias": bias, "regex": "[ab]", "note": "a".repeat(1 << 20) });
    let answer = server.ask(GENERATE, &json!({ "text": vec!["a"; 4096], "sampling_params": params }));
    let seeds: std::collections::HashSet<_> =
        list(&answer).iter().map(|item| item["meta_info"]["seed"].to_string()).collect();
    assert_eq!(seeds.len(), 4096);
    assert!(list(&answer).iter().all(|item| item["text"] == "a" || item["text"] == "b"));
    // Items that differ in their seeds still share their grammar.
    let words: Vec<_> = (0..2000).map(|word| format!("w{word}x")).collect();
    let each = (0..512).map(|seed| json!({ "sampling_seed": seed, "regex": words.join("|") }));
    server.ask(GENERATE, &json!({ "text": vec!["a"; 512], "sampling_params": Value::from_iter(each) }));
    assert_recovered(&server);
}

#[test]
fn requests_that_wait_for_the_grammar_compiler_do_not_block_others() {
    let server = start_capped(fixture("qwen3"), &["--limit", "grammar_seconds=100000"]);
    // Each of these requests takes minutes to compile, and its body counts as large.
    let properties = Value::from_iter((0..20_000).map(|at| (format!("p{at}"), json!({}))));
    let request = json!({ "prompt": "a", "guided_json": { "properties": properties } });
    let _waiting: Vec<_> = (0..70).map(|_| server.post_unread(&request)).collect();
    let large = json!({ "prompt": "a", "guided_regex": "xy", "padding": "a".repeat(100_000) });
    assert_eq!(server.text(&large), "xy");
}

#[test]
fn request_preparation_stops_when_the_client_disconnects() {
    let server = start_capped(fixture("qwen3"), &["--limit", "grammar_seconds=100000"]);
    // This schema takes minutes to compile.
    let properties = Value::from_iter((0..20_000).map(|at| (format!("p{at}"), json!({}))));
    let connection = server.post_unread(&json!({ "prompt": "a", "guided_json": { "properties": properties } }));
    eventually(|| (server.metric(&["request_memory_bytes"]) > 3e7).then_some(()));
    drop(connection);
    eventually(|| (server.metric(&["request_memory_bytes"]) == 0.0).then_some(()));
}
