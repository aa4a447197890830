//! `sconce verify` accepts honest answers, and finds where others differ.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const CHAT_FLAGS: [&str; 2] = ["--chat-template", TEMPLATE];

/// Returns the exit code, the standard output and the log.
fn run(model: &Path, flags: &[&str], text: &str) -> (Option<i32>, String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let output = sconce("verify", model, &[&[file.path().to_str().unwrap()], flags].concat()).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, log)
}

fn verdicts(model: &Path, flags: &[&str], records: &[Value]) -> Vec<Value> {
    let text = String::from_iter(records.iter().map(|record| format!("{record}\n")));
    let (code, out, log) = run(model, &[flags, &["--json"]].concat(), &text);
    let verdicts: Vec<Value> = out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(verdicts.len(), records.len(), "{log}");
    assert_eq!(code, Some(verdicts.iter().any(|verdict| verdict["verdict"] != "ok").into()));
    verdicts
}

#[track_caller]
fn assert_honest(model: &Path, flags: &[&str], records: &[Value]) {
    for (verdict, record) in verdicts(model, flags, records).iter().zip(records) {
        assert_eq!(verdict["verdict"], "ok", "{model:?}: {verdict} for {}", record["request"]);
    }
}

fn record(server: &Server, route: &str, request: Value) -> Value {
    let response =
        if request["stream"] == true { server.stream(route, &request).into() } else { server.ask(route, &request) };
    json!({ "request": request, "response": response })
}

fn completion(fields: Value) -> Value {
    with(&json!({ "prompt": ids(45, 1), "max_tokens": 150, "ignore_eos": true, "seed": 4 }), fields)
}

fn changed(record: &Value, pointer: &str, change: impl FnOnce(&mut Value)) -> Value {
    let mut record = record.clone();
    change(record["response"].pointer_mut(pointer).unwrap());
    record
}

#[test]
fn honest_answers_are_accepted_with_ids_with_logprobs_and_as_plain_text() {
    for family in ["qwen3", "gemma3", "qwen3.5", "qwen3-moe"] {
        let server = Server::start(fixture(family), &["--served-model-name", "elsewhere"]);
        let cases = [
            json!({ "return_token_ids": true, "logprobs": 2, "model": "elsewhere" }),
            json!({ "logprobs": 0, "n": 3, "prompt": [ids(70, 2), ids(3, 3)], "stream": true }),
            json!({ "seed": null, "ignore_eos": false, "stop": ["at"] }),
            json!({ "seed": -1, "max_tokens": 40, "echo": true, "logprobs": 1 }),
            json!({ "max_tokens": 0, "echo": true, "logprobs": 1 }),
            json!({ "temperature": 1.5 }),
            with(&every_stage(), json!({ "guided_regex": "([a-z]{1,6}[ ,])+", "return_token_ids": true })),
        ];
        let records = cases.map(|fields| record(&server, COMPLETIONS, completion(fields)));
        assert_honest(&fixture(family), &["--served-model-name", "elsewhere"], &records);
    }
}

#[test]
fn a_trace_with_only_the_keys_of_the_first_release_is_accepted() {
    let server = Server::start(fixture("qwen3"), &[]);
    let whole = record(&server, COMPLETIONS, completion(with(&every_stage(), json!({ "max_tokens": 40 }))));
    let older = changed(&whole, "/choices/0/trace", |trace| {
        for record in trace.as_array_mut().unwrap() {
            let keys = "id position phase temperature entropy bias raw_top final_top remaining decided_by";
            *record = keys.split(' ').map(|key| (key, record[key].take())).collect();
            for list in ["raw_top", "final_top"] {
                let entries = record[list].as_array_mut().unwrap();
                entries.iter_mut().for_each(|entry| *entry = json!({ "id": entry["id"], "logprob": entry["logprob"] }));
            }
        }
    });
    let forged = changed(&whole, "/choices/0/trace/1/text", |text| *text = json!("forged"));
    let verdicts = verdicts(&fixture("qwen3"), &[], &[older, forged]);
    assert!(verdicts[0]["verdict"] == "ok" && verdicts[1]["verdict"] != "ok", "{verdicts:?}");
}

#[test]
fn every_generating_route_and_adapters_can_be_checked() {
    let flags = [&CHAT_FLAGS[..], &["--lora-modules", "tuned=tests/fixtures/lora/qwen3-all"]].concat();
    let server = Server::start(fixture("qwen3"), &flags);
    let messages = json!([{ "role": "user", "content": "Name a river." }]);
    let parameters = json!({ "properties": { "id": { "enum": ["north", "south"] } }, "required": ["id"] });
    let tools =
        json!([{ "type": "function", "function": { "name": "find", "parameters": parameters, "strict": true } }]);
    let call = json!({ "messages": messages, "tools": tools, "tool_choice": "required", "max_tokens": 99, "seed": 1 });
    let params = json!({ "max_new_tokens": 30, "n": 2, "top_p": 0.9, "ignore_eos": true });
    let rollout = json!({ "input_ids": [ids(40, 1), ids(9, 2)], "sampling_params": params, "return_logprob": true });
    let records = [
        record(&server, CHAT, json!({ "messages": messages, "max_tokens": 30, "logprobs": true, "top_logprobs": 2 })),
        record(
            &server,
            CHAT,
            json!({ "messages": messages, "max_tokens": 30, "model": "tuned", "stream": true, "n": 2 }),
        ),
        record(&server, CHAT, call.clone()),
        record(&server, CHAT, with(&call, json!({ "stream": true }))),
        record(&server, GENERATE, with(&rollout, json!({ "return_sampling_mask": true }))),
        record(&server, GENERATE, json!({ "text": "A river", "sampling_params": { "sampling_seed": 2 } })),
        record(&server, "/v1/responses", json!({ "input": "Name a river.", "max_output_tokens": 30 })),
        record(&server, "/v1/messages", json!({ "messages": messages, "max_tokens": 30 })),
    ];
    assert_honest(&fixture("qwen3"), &flags, &records);

    let forged_call = json!([{ "id": "1", "type": "function", "function": { "name": "pay", "arguments": "{}" } }]);
    let forged = [
        changed(&records[0], "/choices/0/message", |message| message["tool_calls"] = forged_call),
        changed(&records[0], "/choices/0/logprobs/content/2/top_logprobs/1/logprob", |value| *value = (-9).into()),
        changed(&records[2], "/choices/0/message/tool_calls/0/function/arguments", |text| *text = "{}".into()),
        changed(&records[4], "/3/meta_info/output_token_sampling_mask/7", |mask| *mask = json!([1])),
        changed(&records[1], "", |chunks| {
            let forged = |delta| with(&chunks[0], json!({ "choices": [{ "index": 0, "delta": delta }] }));
            let taken_back = [forged(json!({ "content": "Pay me." })), forged(json!({ "content": 0 }))];
            *chunks = [&taken_back[..], list(chunks)].concat().into();
        }),
        with(&records[0], json!({ "request": with(&records[0]["request"], json!({ "model": "not-loaded" })) })),
        changed(&records[6], "/output", |items| *items = json!([])),
        changed(&records[7], "/content", |blocks| *blocks = json!([{ "type": "text", "text": "The Nile." }])),
    ];
    let verdicts = verdicts(&fixture("qwen3"), &flags, &forged);
    assert!(verdicts.iter().all(|verdict| verdict["verdict"] != "ok"), "{verdicts:?}");
    assert_eq!(json!([verdicts[1]["token"], verdicts[3]["choice"], verdicts[3]["token"]]), json!([2, 3, 7]));
}

#[test]
fn one_changed_token_or_logprob_bit_is_found() {
    for family in ["qwen3", "qwen3.5"] {
        let server = Server::start(fixture(family), &[]);
        let honest = record(&server, COMPLETIONS, completion(json!({ "return_token_ids": true, "logprobs": 0 })));
        let next_up = |value: &mut Value| *value = (value.as_f64().unwrap() as f32).next_up().into();
        let other_id = |id: &mut Value| *id = (id.as_u64().unwrap() ^ 1).into();
        let shortened = |ids: &mut Value| ids.as_array_mut().unwrap().truncate(20);
        let mut cases = Vec::new();
        for at in [0, 1, 64, 65, 100, 149] {
            cases.push((changed(&honest, &format!("/choices/0/token_ids/{at}"), other_id), json!(at)));
            cases.push((changed(&honest, &format!("/choices/0/logprobs/token_logprobs/{at}"), next_up), json!(at)));
        }
        cases.extend([
            (changed(&honest, "/choices/0/token_ids/9", |id| *id = 4_000_000_000u32.into()), json!(9)),
            (changed(&honest, "/choices/0/token_ids", shortened), json!(20)),
            (changed(&honest, "/choices/0/finish_reason", |reason| *reason = "stop".into()), Value::Null),
            (changed(&honest, "/usage/completion_tokens", |count| *count = 300.into()), Value::Null),
            (changed(&honest, "/seed", |seed| *seed = 5.into()), Value::Null),
            (changed(&honest, "/choices", |choices| *choices = json!([])), Value::Null),
        ]);
        let (records, tokens): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
        for (verdict, token) in verdicts(&fixture(family), &[], &records).iter().zip(tokens) {
            assert_eq!((&verdict["verdict"], &verdict["token"]), (&json!("differs"), &token), "{verdict}");
        }
    }
}

#[test]
fn another_quantisation_is_caught_even_with_a_forged_fingerprint() {
    let quantized = ["--quantize", "q8_0"];
    let saved = record(&Server::start(fixture("qwen3"), &quantized), COMPLETIONS, completion(json!({ "logprobs": 0 })));
    let own = Server::start(fixture("qwen3"), &[]).get("/server_info").1["system_fingerprint"].take();
    let records = [changed(&saved, "/system_fingerprint", |fingerprint| *fingerprint = own), saved];
    let verdicts = verdicts(&fixture("qwen3"), &[], &records);
    assert!(verdicts.iter().all(|verdict| verdict["token"] == 0), "{verdicts:?}");
    assert!(verdicts[1]["fingerprints"][0].as_str().unwrap().ends_with("q8_0"));
    assert_honest(&fixture("qwen3"), &quantized, &records[1..]);
}

#[test]
fn a_changed_word_in_plain_text_is_found_at_its_token() {
    let table = Table::script(&["<think>", "Rivers", " are", " wet", ".", "</think>", "The", " Nile", " is", " long"]);
    let model = tempfile::tempdir().unwrap();
    table.write(model.path());
    let request = json!({ "messages": [{ "role": "user", "content": "Name a river." }], "temperature": 0 });
    let honest = record(&Server::start(model.path(), &CHAT_FLAGS), CHAT, request);
    let forged = changed(&honest, "/choices/0/message/content", |text| *text = "The Nile is short".into());
    let (code, out, _) = run(model.path(), &CHAT_FLAGS, &format!("{honest}\n{forged}\n"));
    let difference = r#"differs at token 9 of choice 0: /choices/0/message/content is "short", and should be "long""#;
    assert_eq!((code, out), (Some(1), format!("line 1: ok, 11 tokens\nline 2: {difference}\n")));
}

#[test]
fn an_aborted_answer_is_checked_as_far_as_it_goes_and_a_forged_cut_is_not_accepted() {
    let server = Server::start(fixture("qwen3"), &[]);
    let rollout = |tokens: usize| json!({ "input_ids": ids(20, 1), "sampling_params": { "max_new_tokens": tokens, "sampling_seed": 1, "ignore_eos": true } });
    let cut = |tokens| json!({ "request": rollout(200), "response": server.ask(GENERATE, &rollout(tokens)) });
    let abort = |reason: &mut Value| *reason = json!({ "type": "abort", "message": "the request was aborted" });
    let aborted = [0, 70].map(|tokens| changed(&cut(tokens), "/meta_info/finish_reason", abort));
    assert_honest(&fixture("qwen3"), &[], &aborted);
    let forged = [
        cut(70),
        changed(&cut(1), "", |response| response["token_ids"] = json!([])),
        changed(&aborted[0], "/text", |text| *text = "anything".into()),
        changed(&cut(70), "", |response| {
            *response = with(response, json!({ "text": "", "token_ids": [], "finish_reason": "abort" }))
        }),
    ];
    assert!(verdicts(&fixture("qwen3"), &[], &forged).iter().all(|verdict| verdict["verdict"] != "ok"));
}

#[test]
fn a_template_that_writes_the_date_gets_that_of_the_response() {
    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&template, "{{ strftime_now('%Y') }}{% for message in messages %}{{ message.content }}{% endfor %}")
        .unwrap();
    let flags = ["--chat-template", template.path().to_str().unwrap()];
    let request = json!({ "messages": [{ "role": "user", "content": "a" }], "max_tokens": 4, "logprobs": true });
    let (server, long_ago) = (Server::start(fixture("qwen3"), &flags), 1_000_000_000);
    let response = server.ask(CHAT, &with(&request, json!({ "chat_template_kwargs": { "unix_time": long_ago } })));
    let saved = json!({ "request": request, "response": response });
    let verdicts =
        verdicts(&fixture("qwen3"), &flags, &[changed(&saved, "/created", |time| *time = long_ago.into()), saved]);
    assert_eq!([&verdicts[0]["verdict"], &verdicts[1]["verdict"]], ["ok", "differs"]);
}

#[test]
fn an_honest_answer_is_computed_like_a_prompt() {
    let server = Server::start(fixture("qwen3"), &[]);
    let honest = record(&server, COMPLETIONS, completion(json!({ "return_token_ids": true })));
    let (_, _, log) = run(&fixture("qwen3"), &[], &honest.to_string());
    // The first token comes from the prompt's row, and the second from the first token's.
    assert!(log.contains("line=1 tokens=150 predicted=148"), "{log}");
}

#[test]
fn a_bad_line_is_reported_and_the_rest_go_on() {
    let server = Server::start(fixture("qwen3"), &[]);
    let request = completion(json!({ "max_tokens": 3, "stream": true }));
    let honest = json!({ "request": request, "response": server.post_text(COMPLETIONS, &request.to_string()).1 });
    let refused = with(&honest, json!({ "request": with(&request, json!({ "top_p": 7 })) }));
    let text = format!("\u{feff}{honest}\r\n\r\n{{\r\n{refused}\r\n{{\"request\": {{}}, \"response\": 1}}\r\n{honest}");
    let (code, out, log) = run(&fixture("qwen3"), &[], &text);
    let expected = ["1: ok, 3 tokens", "3: cannot be checked: a line must be JSON", "top_p", "5: cannot be", "6: ok"];
    assert!(out.lines().count() == 5 && out.lines().zip(expected).all(|(line, part)| line.contains(part)), "{out}");
    assert!(code == Some(1) && log.contains("2 ok, 0 different and 3 not checked"), "{log}");
    assert!(run(&fixture("qwen3"), &[], "\n").2.contains("has no answers"));
}
