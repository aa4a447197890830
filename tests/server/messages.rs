//! Anthropic's Messages protocol.

use std::io::Write;

use serde_json::{Value, json};

use crate::chat::prompt_ids;
use crate::support::*;

pub const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";

fn agent_model() -> Table {
    let call =
        ["<tool_call>", "\n{\"name\": \"weather\", ", "\"arguments\": {\"city\": \"Pa", "ris\"}}\n", "</tool_call>"];
    Table::script(&[&["<think>", "I wonder", " where", "</think>", "Let me", " look."][..], &call].concat())
        .after(" ", &[("Let me", 30.0)])
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn user(content: impl Into<Value>) -> Value {
    json!({ "role": "user", "content": content.into() })
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({ "role": "assistant", "content": content.into() })
}

fn weather() -> Value {
    let schema = json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] });
    json!({ "name": "weather", "description": "The forecast", "input_schema": schema })
}

fn request(fields: Value) -> Value {
    with(&json!({ "messages": [user("hi")], "max_tokens": 32_000, "temperature": 0 }), fields)
}

/// The data of a stream's events, each of which must be named after its type.
#[track_caller]
fn events(server: &Server, request: &Value) -> Vec<Value> {
    let (status, stream) = server.post_text(MESSAGES, &with(request, json!({ "stream": true })).to_string());
    assert_eq!(status, 200, "{stream}");
    let read = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        Some(data.parse::<Value>().unwrap()).filter(|data| data["type"] == name).unwrap()
    };
    stream.split_terminator("\n\n").map(read).filter(|event| event["type"] != "ping").collect()
}

/// Builds the message from its stream as the SDKs do, and checks the order of the events. The `input` of a call that
/// was cut off is its text.
#[track_caller]
fn streamed_message(server: &Server, request: &Value) -> Value {
    let events = events(server, request);
    let [start, middle @ .., end, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&start["type"], &end["type"], &stop["type"]], ["message_start", "message_delta", "message_stop"]);
    let start = &start["message"];
    assert!(start["content"] == json!([]) && start["stop_reason"].is_null(), "{start}");
    let read_block = |(index, events): (usize, &[Value])| {
        let [start, deltas @ .., stop] = events else { panic!("{events:?}") };
        assert!(
            start["type"] == "content_block_start" && stop["type"] == "content_block_stop" && stop["index"] == index
        );
        let mut block = start["content_block"].clone();
        for event in deltas {
            let (kind, key, target) = match (block["type"].as_str().unwrap(), event["delta"].get("signature")) {
                ("text", _) => ("text_delta", "text", "text"),
                ("thinking", None) => ("thinking_delta", "thinking", "thinking"),
                ("thinking", Some(_)) => ("signature_delta", "signature", "signature"),
                _ => ("input_json_delta", "partial_json", "input"),
            };
            assert!(event["type"] == "content_block_delta" && event["delta"]["type"] == kind, "{event}");
            let earlier = block[target].as_str().unwrap_or_default();
            block[target] = format!("{earlier}{}", event["delta"][key].as_str().unwrap()).into();
        }
        if let Some(input) = block["input"].as_str().and_then(|input| input.parse().ok()) {
            block["input"] = input;
        }
        block
    };
    let content: Value = middle.chunk_by(|a, b| a["index"] == b["index"]).enumerate().map(read_block).collect();
    let mut message = with(&with(start, end.clone()), json!({ "type": start["type"], "content": content }));
    let delta = message.as_object_mut().unwrap().remove("delta").unwrap();
    with(&message, delta)
}

/// The blocks without their random ids, the stop reason and the stop sequence.
fn summary(message: &Value) -> Value {
    let mut blocks = list(&message["content"]).to_vec();
    for block in blocks.iter_mut().filter(|block| block["type"] == "tool_use") {
        assert!(block.as_object_mut().unwrap().remove("id").unwrap().as_str().unwrap().len() > 8);
    }
    json!([blocks, message["stop_reason"], message["stop_sequence"]])
}

/// Returns the summary of the answer, and asserts that its stream gives the same.
#[track_caller]
fn outcome(server: &Server, fields: Value) -> Value {
    let request = request(fields);
    let whole = summary(&server.ask(MESSAGES, &request));
    assert_eq!(summary(&streamed_message(server, &request)), whole);
    whole
}

fn thinking(text: &str) -> Value {
    json!({ "type": "thinking", "thinking": text, "signature": "c2NvbmNl" })
}

/// Returns the prompt's tokens, and asserts that `count_tokens` counts them.
#[track_caller]
fn prompt(server: &Server, request: &Value) -> Vec<u32> {
    let mut answer = server.ask(MESSAGES, &with(request, json!({ "max_tokens": 1, "return_token_ids": true })));
    let ids: Vec<u32> = serde_json::from_value(answer["prompt_token_ids"].take()).unwrap();
    assert_eq!(server.ask(COUNT, request), json!({ "input_tokens": ids.len() }));
    ids
}

/// Asserts that a response is an error in Anthropic's shape, and returns its message.
#[track_caller]
pub fn error_message(response: ureq::http::Response<String>, status: u16, kind: &str) -> String {
    let body: Value = response.body().parse().unwrap();
    let (id, message) =
        (response.headers().get("request-id").map(|id| id.to_str().unwrap()), &body["error"]["message"]);
    assert_eq!(body, json!({ "type": "error", "error": { "type": kind, "message": message }, "request_id": id }));
    assert_eq!(response.status(), status, "{body}");
    message.as_str().unwrap().into()
}

#[track_caller]
fn refusal(server: &Server, route: &str, fields: Value) -> String {
    error_message(server.send("POST", route, &[], &request(fields).to_string()), 400, "invalid_request_error")
}

#[test]
fn an_answer_has_thinking_text_and_calls_as_blocks() {
    let server = agent_model().serve(&["--served-model-name", "tiny"]);
    let call = json!({ "type": "tool_use", "name": "weather", "input": { "city": "Paris" } });
    let fields = json!({ "tools": [weather()] });
    let blocks = [thinking("I wonder where"), text("Let me look."), call.clone()];
    assert_eq!(outcome(&server, fields.clone()), json!([blocks, "tool_use", null]));
    let named = json!({ "tool_choice": { "type": "tool", "name": "weather" } });
    assert_eq!(outcome(&server, with(&fields, named)), json!([[blocks[0], call], "tool_use", null]));

    let request = request(with(&fields, json!({ "cache_salt": "fresh", "seed": 7, "trace": true })));
    let length = prompt(&server, &with(&request, json!({ "cache_salt": null }))).len();
    let usage = |cached: usize, output: usize, thinking: usize| {
        json!({
            "input_tokens": length - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
            "output_tokens": output, "output_tokens_details": { "thinking_tokens": thinking },
        })
    };
    let cached = (length - 1) / 32 * 32;
    assert!(cached > 0);
    for (message, cached) in [(server.ask(MESSAGES, &request), 0), (streamed_message(&server, &request), cached)] {
        assert_eq!([&message["type"], &message["role"], &message["model"]], ["message", "assistant", "tiny"]);
        assert_eq!(message["usage"], usage(cached, 12, 4));
        assert!(message["seed"] == 7 && list(&message["trace"]).len() == 12);
    }
    assert_eq!(events(&server, &request)[0]["message"]["usage"], usage(cached, 0, 0));
}

#[test]
fn thinking_follows_the_request_and_otherwise_the_server() {
    let server = agent_model().serve_with_config("[reasoning.budgets]\nlow = 1", &[]);
    let first_block = |server: &Server, fields| outcome(server, with(&fields, json!({ "max_tokens": 6 })))[0][0].take();
    for (fields, expected) in [
        (json!({}), thinking("I wonder where")),
        (json!({ "thinking": { "type": "adaptive" } }), thinking("I wonder where")),
        (json!({ "thinking": { "type": "enabled", "budget_tokens": 1 } }), thinking("I wonder")),
        (json!({ "output_config": { "effort": "low" } }), thinking("I wonder")),
    ] {
        assert_eq!(first_block(&server, fields), expected);
    }
    let disabled = json!({ "thinking": { "type": "disabled" }, "output_config": { "effort": "high" } });
    assert_eq!(first_block(&server, disabled)["type"], "text");

    let server = agent_model().serve(&["--default-chat-template-kwargs", r#"{"enable_thinking": false}"#]);
    assert_eq!(first_block(&server, json!({}))["type"], "text");
    assert_eq!(first_block(&server, json!({ "thinking": { "type": "adaptive" } }))["type"], "thinking");

    let server = Table::script(&["Yes"]).rename_token("think>", "muse>").serve(&[]);
    assert_eq!(first_block(&server, json!({ "thinking": { "type": "enabled", "budget_tokens": 1024 } })), text("Yes"));
}

#[test]
fn stops_prefills_and_grammars_shape_the_answer() {
    let server = Table::script(&["One", ", two", ", three"]).serve(&["--max-model-len", "100"]);
    let schema = json!({ "type": "json_schema", "schema": { "const": 42 } });
    for (fields, blocks, reason, stop) in [
        (json!({}), json!([text("One, two, three")]), "end_turn", None),
        (json!({ "max_tokens": -1, "top_k": 1, "temperature": 9 }), json!([text("One, two, three")]), "end_turn", None),
        (json!({ "max_tokens": 2 }), json!([text("One, two")]), "max_tokens", None),
        (json!({ "max_tokens": 0 }), json!([]), "max_tokens", None),
        (json!({ "stop_sequences": ["o, t"] }), json!([text("One, tw")]), "stop_sequence", Some("o, t")),
        (json!({ "stop_sequences": ["On"] }), json!([]), "stop_sequence", Some("On")),
        (json!({ "messages": [user("hi"), assistant("One, two")] }), json!([text(", three")]), "end_turn", None),
        (json!({ "messages": [user("hi"), assistant(json!([]))] }), json!([text("One, two, three")]), "end_turn", None),
        (json!({ "guided_choice": ["no"] }), json!([text("no")]), "end_turn", None),
        (json!({ "output_config": { "format": schema } }), json!([text("42")]), "end_turn", None),
        (json!({ "output_format": schema }), json!([text("42")]), "end_turn", None),
    ] {
        assert_eq!(outcome(&server, fields.clone()), json!([blocks, reason, stop]), "{fields}");
    }
    let filled = server.ask(MESSAGES, &request(json!({ "ignore_eos": true })));
    let total = ["input_tokens", "cache_read_input_tokens", "output_tokens"].map(|key| &filled["usage"][key]);
    assert!(numbers(&json!(total)).iter().sum::<f64>() == 100.0 && filled["stop_reason"] == "max_tokens");
}

#[test]
fn tool_choice_forbids_calls_or_limits_them_to_one() {
    let model = agent_model().after("</tool_call>", &[("<tool_call>", 30.0), ("\n", 20.0), ("<|im_end|>", 10.0)]);
    let server = model.after("\n", &[("<tool_call>", 30.0)]).serve(&[]);
    let count_calls = |choice: Value| {
        let fields = json!({ "tools": [weather()], "tool_choice": choice, "max_tokens": 14 });
        list(&server.ask(MESSAGES, &request(fields))["content"])
            .iter()
            .filter(|block| block["name"] == "weather")
            .count()
    };
    assert!(count_calls(json!({ "type": "auto" })) > 1 && count_calls(json!({ "type": "any" })) > 1);
    assert_eq!(count_calls(json!({ "type": "any", "disable_parallel_tool_use": true })), 1);
    assert_eq!(count_calls(json!({ "type": "none" })), 0);
}

#[test]
fn an_answer_that_was_cut_off_anywhere_can_be_sent_back() {
    let server = agent_model().serve(&[]);
    for max_tokens in 0..=11 {
        let fields = json!({ "tools": [weather()], "max_tokens": max_tokens });
        let message = server.ask(MESSAGES, &request(fields.clone()));
        if max_tokens == 9 {
            assert!(
                message["stop_reason"] == "max_tokens" && message["content"][2]["input"] == json!({ "city": "Pa" })
            );
        }
        let turns = [user("hi"), assistant(message["content"].clone()), user("go on")];
        for history in [&turns[..], &turns[..2]] {
            server.ask(MESSAGES, &request(with(&fields, json!({ "messages": history, "max_tokens": 1 }))));
        }
    }
}

#[test]
fn blocks_give_the_prompt_of_the_same_chat() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let cached = with(&text("two"), json!({ "cache_control": { "type": "ephemeral" } }));
    let call = |id| json!({ "type": "tool_use", "id": id, "name": "weather", "input": { "city": null } });
    let result = |id, fields| with(&json!({ "type": "tool_result", "tool_use_id": id }), fields);
    let request = json!({
        "system": [text("x-anthropic-billing-header: cch=1;"), text("one"), cached],
        "tools": [{ "type": "web_search_20250305", "name": "web_search" }, with(&weather(), json!({ "defer_loading": true }))],
        "messages": [
            user(json!([text("a"), text("b")])),
            assistant(json!([thinking("hm"), { "type": "redacted_thinking", "data": "x" }, text("c")])),
            assistant(json!([call("1"), text("d"), call("2"), call("3")])),
            user(json!([
                text("e"),
                result("1", json!({ "content": [text("f"), { "type": "tool_reference", "tool_name": "g" }] })),
                result("2", json!({ "content": "no such city", "is_error": true })),
                result("3", json!({})),
            ])),
            { "role": "system", "content": "h" },
            assistant("i"), assistant("j"), user("k"),
        ],
    });
    let call = |id| json!({ "id": id, "function": { "name": "weather", "arguments": r#"{"city": null}"# } });
    let result = |id, content| json!({ "role": "tool", "tool_call_id": id, "content": content });
    let function = json!({ "name": "weather", "description": "The forecast", "parameters": weather()["input_schema"] });
    let chat = json!({
        "tools": [{ "type": "function", "function": function }],
        "messages": [
            { "role": "system", "content": "one\ntwo" },
            user("a\nb"),
            { "role": "assistant", "reasoning": "hm", "content": "c\nd", "tool_calls": [call("1"), call("2"), call("3")] },
            result("1", "f\ng"), result("2", "Error: no such city"), result("3", ""),
            user("e"),
            { "role": "system", "content": "h" },
            assistant("i"), assistant("j"), user("k"),
        ],
    });
    assert_eq!(prompt(&server, &request), prompt_ids(&server, &chat));

    let extras = json!({ "thinking": { "type": "enabled", "budget_tokens": 9, "display": "omitted" }, "metadata": {} });
    for (route, fields) in [("/v1/messages?beta=true", json!({ "max_tokens": 1 })), (COUNT, json!({}))] {
        let body = with(&with(&request, extras.clone()), fields).to_string();
        let response = server.send("POST", route, &[("anthropic-beta", "anything")], &body);
        let mut ignored = Vec::from_iter(response.headers()["x-sconce-ignored"].to_str().unwrap().split(", "));
        ignored.sort_unstable();
        assert_eq!(ignored, ["metadata", "thinking.display", "tools.defer_loading", "tools.web_search_20250305"]);
    }
}

#[test]
fn errors_name_fields_as_the_client_spelled_them() {
    let server = agent_model().serve(&[]);
    let (image, search) =
        (json!({ "type": "image", "source": {} }), json!({ "type": "web_search_20250305", "name": "s" }));
    let result = json!({ "type": "tool_result", "tool_use_id": "1", "content": [{ "type": "document" }] });
    let unenforceable = json!({ "type": "object", "properties": { "a": { "type": "array", "uniqueItems": true } } });
    let format = json!({ "type": "json_schema", "schema": unenforceable });
    for (fields, field, words) in [
        (json!({ "messages": [], "system": "a" }), "messages", "at least one"),
        (json!({ "messages": [{ "role": "tool", "content": "a" }] }), "messages[0].role", "tool"),
        (json!({ "messages": [user(json!([text("a"), image]))] }), "messages[0].content[1].type", "images"),
        (json!({ "messages": [user(json!([result]))] }), "messages[0].content[0].content[0].type", "document"),
        (json!({ "messages": [user(json!([thinking("a")]))] }), "messages[0].content[0].type", "role"),
        (json!({ "system": [{ "type": "text" }] }), "system[0].text", "required"),
        (json!({ "max_tokens": -2 }), "max_tokens", "-2"),
        (json!({ "n": 2 }), "n", "one answer"),
        (json!({ "stop_sequences": [""] }), "stop_sequences", "empty"),
        (json!({ "thinking": { "type": "on" } }), "thinking.type", "enabled"),
        (json!({ "thinking": { "type": "enabled", "budget_tokens": -2 } }), "thinking.budget_tokens", "-2"),
        (json!({ "thinking": { "type": "enabled" }, "enable_thinking": false }), "thinking.type", "contradicts"),
        (json!({ "output_config": { "effort": "huge" } }), "output_config.effort", "huge"),
        (json!({ "output_config": { "format": format } }), "output_config.format.schema", "uniqueItems"),
        (json!({ "output_format": { "type": "json_schema" } }), "output_format.schema", "required"),
        (json!({ "tools": [{ "name": "f" }] }), "tools[0].input_schema", "required"),
        (json!({ "tools": [{ "name": "f", "input_schema": unenforceable, "strict": true }] }), "tools", "uniqueItems"),
        (json!({ "tools": [search], "tool_choice": { "type": "any" } }), "tool_choice", "nothing"),
        (json!({ "tools": [search], "tool_choice": { "type": "tool", "name": "s" } }), "tool_choice", "nothing"),
        (json!({ "tools": [weather()], "tool_choice": { "type": "tool" } }), "tool_choice.name", "required"),
    ] {
        let message = refusal(&server, MESSAGES, fields);
        assert!(message.starts_with(&format!("`{field}`: ")) && message.contains(words), "{field}: {message}");
    }
}

#[test]
fn a_thread_is_refused_with_the_code_on_which_the_sdks_go_on_without_one() {
    let server = agent_model().serve(&[]);
    for thread in [json!({ "type": "create" }), json!({ "type": "continue", "previous_message_id": "msg_1" })] {
        let response = server.send("POST", MESSAGES, &[], &request(json!({ "thread": thread })).to_string());
        let body: Value = response.body().parse().unwrap();
        assert_eq!(response.status(), 400, "{body}");
        assert_eq!(body["error"]["details"], json!({ "error_code": "thread_unsupported_request" }));
    }
}

#[test]
fn a_prompt_that_is_too_long_gets_anthropics_words_and_can_still_be_counted() {
    let server = Table::script(&["Yes"]).serve(&["--max-model-len", "64"]);
    let frame = prompt(&server, &json!({ "messages": [user("")] })).len();
    let of_length = |tokens: usize| json!({ "messages": [user("Yes".repeat(tokens - frame))] });
    assert_eq!(outcome(&server, of_length(63))[0], json!([text("Yes")]));
    assert_eq!(refusal(&server, MESSAGES, of_length(64)), "prompt is too long: 64 tokens > 63 maximum");
    assert_eq!(refusal(&server, MESSAGES, of_length(70)), "prompt is too long: 70 tokens > 64 maximum");
    assert_eq!(server.ask(COUNT, &of_length(70))["input_tokens"], 70);
    let huge = refusal(&server, MESSAGES, with(&of_length(100_000), json!({ "stream": true })));
    assert!(huge.starts_with("prompt is too long: ") && huge.ends_with(" tokens > 64 maximum"), "{huge}");
}

#[test]
fn errors_of_every_layer_have_anthropics_shape() {
    let flags = ["--api-key", "k", "--limit", "body_bytes=999", "--limit", "request_seconds=2"];
    let server = Table::constant(&[("z", 30.0)]).with_nan_embedding("z").serve(&flags);
    let (key, body) = (("x-api-key", "k"), request(json!({})).to_string());
    for route in [MESSAGES, COUNT] {
        for (method, headers, body, status, kind) in [
            ("POST", &[key][..], "{", 400, "invalid_request_error"),
            ("POST", &[("x-api-key", "other")], &body, 401, "authentication_error"),
            ("POST", &[key, ("Host", "other.example")], &body, 403, "permission_error"),
            ("POST", &[key], r#"{"model": "other"}"#, 404, "not_found_error"),
            ("GET", &[key], "", 405, "invalid_request_error"),
            ("POST", &[key], &" ".repeat(1000), 413, "request_too_large"),
        ] {
            error_message(server.send(method, route, headers, body), status, kind);
        }
    }
    error_message(server.send("POST", "/v1/messages/batches", &[key], "{}"), 404, "not_found_error");
    error_message(server.send("POST", MESSAGES, &[key], &body), 500, "api_error");
    let stream = server.send("POST", MESSAGES, &[key], &request(json!({ "stream": true })).to_string()).into_body();
    let error: Value = stream.rsplit_once("event: error\ndata: ").unwrap().1.parse().unwrap();
    assert!(error["type"] == "error" && error["error"]["type"] == "api_error" && !stream.contains("message_stop"));

    let mut slow = server.connect();
    write!(slow, "POST {MESSAGES} HTTP/1.1\r\nHost: localhost\r\nx-api-key: k\r\nContent-Length: 9\r\n\r\n{{").unwrap();
    let answer = std::io::read_to_string(slow).unwrap();
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains(r#""type":"timeout_error""#), "{answer}");
}

#[test]
fn a_waiting_stream_gets_pings_and_an_abort_pauses_its_turn() {
    let server = Table::script(&["Yes"]).serve(&["--enable-admin", "--limit", "queue_length=1"]);
    server.ask("/pause_generation", &json!({}));
    let mut events = server.open_stream(MESSAGES, &request(json!({})));
    assert_eq!([(); 2].map(|()| events.next().unwrap()["type"].take()), ["message_start", "ping"]);

    let refused = server.send("POST", MESSAGES, &[], &request(json!({})).to_string());
    assert_eq!(refused.headers()["retry-after"], "1");
    error_message(refused, 429, "rate_limit_error");
    server.ask("/abort_request", &json!({ "abort_all": true }));
    assert_eq!(events.find(|event| event["type"] != "ping").unwrap()["delta"]["stop_reason"], "max_tokens");
}
