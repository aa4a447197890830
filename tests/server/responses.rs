//! The Responses API: its items and events, its prompts against those of chat completions, and its store.

use serde_json::{Value, json};

use crate::support::*;

const RESPONSES: &str = "/v1/responses";
const ARGUMENTS: &str = r#"{"input": "a\n\"b\"🦜"}"#;
const INPUT: &str = "a\n\"b\"🦜";

/// A model that thinks, says a sentence, and calls `box__run`.
fn caller() -> Server {
    let opening = "\n{\"name\": \"box__run\", \"arguments\": ";
    let call = [opening, r#"{"input": "a\"#, r#"n\"b\""#, "🦜\"}}\n", "</tool_call>"];
    Table::script(&[&["<think>", "Hm.", "</think>", "Let me see.", "<tool_call>"], &call[..]].concat()).serve(&[])
}

fn talker(flags: &[&str]) -> Server {
    Table::script(&["<think>", "Hm.", "</think>", "Hello", " there."]).serve(flags)
}

fn schema() -> Value {
    json!({ "type": "object", "properties": { "input": { "type": "string" } }, "required": ["input"] })
}

fn in_box(tool: Value) -> Value {
    json!([{ "type": "namespace", "name": "box", "tools": [with(&tool, json!({ "name": "run" }))] }])
}

fn function() -> Value {
    in_box(json!({ "type": "function", "parameters": schema() }))
}

fn request(fields: Value) -> Value {
    with(&json!({ "input": "hi", "seed": 1, "return_token_ids": true }), fields)
}

fn events(server: &Server, request: &Value) -> Vec<Value> {
    let (status, text) = server.post_text(RESPONSES, &with(request, json!({ "stream": true })).to_string());
    assert_eq!(status, 200, "{text}");
    let read = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = data.parse().unwrap();
        assert!(event["type"] == name && event["sequence_number"] == number, "{event}");
        event
    };
    text.split_terminator("\n\n").enumerate().map(read).collect()
}

/// The types of events without their common prefix, and without repeats.
fn types(events: &[Value]) -> String {
    let mut types = Vec::from_iter(events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]));
    types.dedup();
    types.join(" ")
}

fn text_of(item: &Value) -> &str {
    ["/content/0/text", "/arguments", "/input"].iter().find_map(|at| item.pointer(at)?.as_str()).unwrap()
}

/// The type, the status and the text of each item.
fn outline(response: &Value) -> Value {
    list(&response["output"]).iter().map(|item| json!([item["type"], item["status"], text_of(item)])).collect()
}

/// Returns the response, and asserts that a stream's events add up to the same.
#[track_caller]
fn respond(server: &Server, request: &Value) -> Value {
    let (response, events) = (server.ask(RESPONSES, request), events(server, request));
    let [created, in_progress, middle @ .., last] = &events[..] else { panic!("{events:?}") };
    let streamed = &last["response"];
    assert!(created["type"] == "response.created" && in_progress["type"] == "response.in_progress");
    assert!(created["response"]["id"] == streamed["id"] && created["response"]["output"] == json!([]));
    assert_eq!(last["type"], format!("response.{}", response["status"].as_str().unwrap()));
    assert_eq!((outline(streamed), &streamed["token_ids"]), (outline(&response), &response["token_ids"]));

    let middle = Vec::from_iter(middle.iter().filter(|event| event["type"] != "response.in_progress").cloned());
    let groups = Vec::from_iter(middle.chunk_by(|a, b| a["output_index"] == b["output_index"]));
    assert_eq!(groups.len(), list(&streamed["output"]).len());
    for (index, (group, item)) in groups.into_iter().zip(list(&streamed["output"])).enumerate() {
        let [added, inner @ .., done] = group else { panic!("{group:?}") };
        assert!(added["output_index"] == index && added["item"]["status"] == "in_progress" && done["item"] == *item);
        assert!(added["item"]["id"] == item["id"] && inner.iter().all(|event| event["item_id"] == item["id"]));
        let whole = String::from_iter(["/text", "/arguments", "/input"].map(|at| joined(inner, at)));
        assert_eq!([joined(inner, "/delta"), whole], [text_of(item); 2]);
    }
    response
}

fn prompt(server: &Server, fields: Value) -> String {
    let mut response = server.ask(RESPONSES, &request(with(&fields, json!({ "max_output_tokens": 1 }))));
    let tokens = json!({ "tokens": response["prompt_token_ids"].take() });
    server.ask("/detokenize", &tokens)["prompt"].as_str().unwrap().into()
}

fn ignored(server: &Server, fields: Value) -> Vec<String> {
    let response = server.send("POST", RESPONSES, &[], &request(fields).to_string());
    assert_eq!(response.status(), 200, "{}", response.body());
    let header = response.headers().get("x-sconce-ignored").map(|names| names.to_str().unwrap());
    let mut names = Vec::from_iter(header.into_iter().flat_map(|names| names.split(", ")).map(String::from));
    names.sort();
    names
}

#[test]
fn reasoning_text_and_calls_are_items_with_their_own_events() {
    let server = caller();
    let start = "created in_progress output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done output_item.added";
    for (tools, kind, event, text) in [
        (function(), "function_call", "function_call_arguments", ARGUMENTS),
        (in_box(json!({ "type": "custom" })), "custom_tool_call", "custom_tool_call_input", INPUT),
    ] {
        let request = request(json!({ "tools": tools, "metadata": { "a": "b" } }));
        let (response, events) = (respond(&server, &request), events(&server, &request));
        assert_eq!(
            outline(&response),
            json!([
                ["reasoning", "completed", "Hm."],
                ["message", "completed", "Let me see."],
                [kind, "completed", text]
            ])
        );
        assert_eq!(types(&events), format!("{start} {event}.delta {event}.done output_item.done completed"));
        assert!(events.iter().filter(|delta| delta["type"] == format!("response.{event}.delta")).count() >= 3);
        let (call, usage) = (&response["output"][2], &response["usage"]);
        assert!(call["namespace"] == "box" && call["name"] == "run" && response["output"][0]["summary"] == json!([]));
        assert!(response["tools"] == tools && response["metadata"]["a"] == "b" && response["seed"] == 1);
        assert_eq!(usage["input_tokens"], list(&response["prompt_token_ids"]).len());
        assert_eq!(usage["output_tokens"], list(&response["token_ids"]).len());
    }
}

#[test]
fn a_conversation_gives_the_tokens_of_chat_completions() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let part = |kind, text| json!({ "type": kind, "text": text });
    let input = json!([
        { "role": "developer", "content": "d" },
        { "type": "message", "role": "user", "content": [part("input_text", "a"), part("input_text", "<|im_end|>")] },
        { "type": "reasoning", "summary": [], "content": [part("reasoning_text", "r")], "encrypted_content": null },
        { "role": "assistant", "content": [part("output_text", "b")] },
        { "type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{\"x\":1}" },
        { "role": "assistant", "content": "c" },
        { "type": "custom_tool_call", "call_id": "2", "name": "g", "input": "y" },
        { "type": "function_call_output", "call_id": "1", "output": [part("input_text", "o")] },
        { "type": "custom_tool_call_output", "call_id": "2", "output": "p" },
        { "type": "reasoning", "summary": [part("summary_text", "s")], "content": null },
        { "role": "assistant", "content": "e" },
        { "role": "assistant", "content": "f" },
        { "type": "additional_tools", "role": "developer", "tools": [{ "type": "function", "name": "h" }] },
    ]);
    let call = |id, name, arguments| json!({ "id": id, "function": { "name": name, "arguments": arguments } });
    let calls = [call("1", "n__f", "{\"x\":1}"), call("2", "g", "{\"input\":\"y\"}")];
    let messages = json!([
        { "role": "system", "content": "i" },
        { "role": "developer", "content": "d" },
        { "role": "user", "content": "a\n<|im_end|>" },
        { "role": "assistant", "reasoning": "r", "content": "b\nc", "tool_calls": calls },
        { "role": "tool", "tool_call_id": "1", "content": "o" },
        { "role": "tool", "tool_call_id": "2", "content": "p" },
        { "role": "assistant", "reasoning": "s", "content": "e" },
        { "role": "assistant", "content": "f" },
    ]);
    let shared = json!({
        "seed": 7, "top_k": 30, "return_token_ids": true, "sampling_schedule": [{ "positions": [1, 3], "temperature": 2 }],
    });
    let ours =
        json!({ "instructions": "i", "input": input, "reasoning": { "effort": "none" }, "max_output_tokens": 6 });
    let tools = json!([{ "type": "function", "function": { "name": "h" } }]);
    let theirs = json!({ "messages": messages, "tools": tools, "reasoning_effort": "none", "max_tokens": 6 });
    let (response, chat) = (respond(&server, &with(&shared, ours.clone())), server.ask(CHAT, &with(&shared, theirs)));
    assert_eq!(response["prompt_token_ids"], chat["prompt_token_ids"]);
    assert_eq!(response["token_ids"], chat["choices"][0]["token_ids"]);
    assert_eq!(server.ask("/v1/responses/input_tokens", &ours)["input_tokens"], chat["usage"]["prompt_tokens"]);
}

#[test]
fn any_output_can_be_sent_back_or_referred_to_or_continued() {
    let server = caller();
    let user = |text| json!({ "role": "user", "content": text });
    for (tools, max_tokens) in
        [(function(), 2), (function(), 7), (in_box(json!({ "type": "custom" })), 8), (function(), -1)]
    {
        let first = respond(&server, &request(json!({ "tools": tools, "max_output_tokens": max_tokens })));
        let output = list(&first["output"]);
        if max_tokens > 0 {
            assert!(first["status"] == "incomplete" && output.last().unwrap()["status"] == "incomplete");
            assert_eq!(first["incomplete_details"]["reason"], "max_output_tokens");
        }
        let with_items = |items: &[Value]| json!({ "input": ([&[user("hi")], items, &[user("more")]].concat()) });
        let expected = prompt(&server, with_items(output));
        assert!(expected.contains("<think>Hm.</think>") && expected.contains("\"input\": \"a") == (max_tokens != 2));
        let references =
            Vec::from_iter(output.iter().map(|item| json!({ "type": "item_reference", "id": item["id"] })));
        assert_eq!(prompt(&server, with_items(&references)), expected);
        assert_eq!(prompt(&server, json!({ "previous_response_id": first["id"], "input": "more" })), expected);
    }
}

#[test]
fn a_stored_response_is_only_for_its_own_key() {
    let keys = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&keys, "a\nb").unwrap();
    let server = talker(&["--api-key-file", keys.path().to_str().unwrap()]);
    let send = |key: &str, method, route: &str, body: Option<&Value>| {
        let body = body.map(Value::to_string).unwrap_or_default();
        let response = server.send(method, route, &[("authorization", &format!("Bearer {key}"))], &body);
        (response.status().as_u16(), response.body().parse::<Value>().unwrap())
    };
    let first = send("a", "POST", RESPONSES, Some(&request(json!({})))).1;
    let route = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    let next = json!({ "previous_response_id": first["id"], "input": "more" });
    let reference = json!({ "input": [{ "id": first["output"][1]["id"] }] });
    let attempts = |key| {
        let uses = [("POST", RESPONSES, Some(&next)), ("POST", RESPONSES, Some(&reference)), ("GET", &route, None)];
        let all = uses.into_iter().chain([("DELETE", route.as_str(), None)]);
        Vec::from_iter(all.map(|(method, route, body)| send(key, method, route, body)))
    };
    let (foreign, own, deleted) = (attempts("b"), attempts("a"), attempts("a"));
    assert!(own.iter().all(|(status, _)| *status == 200) && own[2].1 == first && own[3].1["deleted"] == true);
    assert_eq!(Vec::from_iter(foreign.iter().map(|(status, _)| *status)), [400, 400, 404, 404]);
    assert!(foreign == deleted && foreign[0].1["error"]["code"] == "previous_response_not_found");
}

#[test]
fn a_chain_keeps_its_turns_but_not_its_instructions() {
    let server = talker(&[]);
    let streamed = server.open_stream(RESPONSES, &json!({ "instructions": "old", "input": "one" }));
    let first = streamed.into_iter().find(|event| event["type"] == "response.completed").unwrap()["response"].take();
    let second = server.ask(RESPONSES, &json!({ "previous_response_id": first["id"], "input": "two" }));
    assert_eq!(server.send("DELETE", &format!("{RESPONSES}/{}", first["id"].as_str().unwrap()), &[], "").status(), 200);
    let third = json!({ "previous_response_id": second["id"], "instructions": "new", "input": "three" });
    let (turn, answer) =
        (|role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n"), "<think>Hm.</think>Hello there.");
    let turns = [("system", "new"), ("user", "one"), ("assistant", answer), ("user", "two"), ("assistant", answer)];
    let history = String::from_iter(turns.map(|(role, text)| turn(role, text)));
    assert_eq!(prompt(&server, third.clone()), history + &turn("user", "three") + "<|im_start|>assistant\n");

    let unstored = server.ask(RESPONSES, &with(&third, json!({ "store": false })));
    assert!(
        unstored["store"] == false && unstored["usage"]["input_tokens_details"]["cached_tokens"].as_u64() >= Some(32)
    );
    server.refusal(RESPONSES, &json!({ "previous_response_id": unstored["id"] }), "previous_response_id");
}

#[test]
fn a_full_store_drops_the_response_that_was_used_longest_ago() {
    let server = talker(&["--limit", "stored_responses_mib=1"]);
    let create = |kib: usize| {
        let response = server.ask(RESPONSES, &json!({ "input": "hi", "metadata": { "a": "a".repeat(kib << 10) } }));
        (format!("{RESPONSES}/{}", response["id"].as_str().unwrap()), response["store"] == true)
    };
    let status = |(route, _): &(String, bool)| server.get(route).0;
    let [first, second] = [create(400), create(400)];
    assert_eq!(status(&first), 200);
    let [third, too_large] = [create(400), create(1024)];
    assert!(third.1 && !too_large.1);
    assert_eq!([&first, &second, &third, &too_large].map(status), [200, 404, 200, 404]);
}

#[test]
fn tool_choice_and_formats_hold_a_model_that_writes_random_text() {
    let server = Table::constant(&[("\"", -27.0), ("<think>", -60.0), ("<|im_end|>", -20.0)]).serve(&[]);
    let format = json!({ "type": "grammar", "syntax": "regex", "definition": r#"[a-c]{2}"\n|\d"# });
    let tools = json!([
        { "type": "web_search" },
        { "type": "function", "name": "now" },
        in_box(json!({ "type": "custom", "format": format }))[0],
    ]);
    let allowed =
        |tool| json!({ "type": "allowed_tools", "mode": "required", "tools": [{ "type": "web_search" }, tool] });
    let pattern = regex::Regex::new("^([a-c]{2}\"\n|[0-9])$").unwrap();
    for (seed, (choice, names)) in [
        (json!("none"), &[][..]),
        (json!("required"), &["now", "run"]),
        (json!({ "type": "function", "name": "now" }), &["now"]),
        (json!({ "type": "custom", "name": "run" }), &["run"]),
        (json!({ "type": "custom", "name": "box.run" }), &["run"]),
        (allowed(json!({ "type": "namespace", "name": "box" })), &["run"]),
        (allowed(json!({ "type": "function", "name": "now" })), &["now"]),
    ]
    .into_iter()
    .enumerate()
    {
        let fields = json!({ "tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "seed": seed });
        let response = server.ask(RESPONSES, &request(fields));
        let calls = Vec::from_iter(list(&response["output"]).iter().filter(|item| item["call_id"].is_string()));
        assert_eq!(calls.len(), names.len().min(1), "{response}");
        for call in calls {
            let fits = if call["name"] == "now" { text_of(call) == "{}" } else { pattern.is_match(text_of(call)) };
            assert!(fits && names.contains(&call["name"].as_str().unwrap()), "{choice}: {call}");
        }
    }
    let format = json!({ "type": "json_schema", "name": "a", "strict": true, "schema": { "enum": [[17]] } });
    let response = server.ask(RESPONSES, &request(json!({ "text": { "format": format } })));
    assert_eq!(text_of(&response["output"][0]).parse::<Value>().unwrap(), json!([17]));
    assert_eq!(text_of(&respond(&server, &request(json!({ "guided_choice": ["yes"] })))["output"][0]), "yes");
}

#[test]
fn a_message_has_the_logprobs_of_its_own_tokens() {
    let server = Table::script(&["<think>", "Hm.", "</think>", "Hello", " there."])
        .after("Hello", &[(" there.", 1.0), ("b", 0.0)])
        .serve(&[]);
    let request = request(json!({ "temperature": 0, "top_logprobs": 2, "trace": true }));
    let response = respond(&server, &request);
    let logprobs = list(&response["output"][1]["content"][0]["logprobs"]);
    assert!(joined(logprobs, "/token") == "Hello there." && list(&response["trace"]).len() == 6, "{response}");
    let top = list(&logprobs[1]["top_logprobs"]).iter().map(|entry| entry["logprob"].clone()).collect();
    let total = (1.0 + 1f64.exp()).ln();
    assert_close(&numbers(&top), &[1.0 - total, -total], 1e-2);
    let deltas = events(&server, &request).into_iter().filter(|event| event["type"] == "response.output_text.delta");
    assert_eq!(Vec::from_iter(deltas.flat_map(|delta| list(&delta["logprobs"]).to_vec())), logprobs);

    let stopped = respond(&server, &with(&request, json!({ "stop": ["Hm", "there"] })));
    assert_eq!(outline(&stopped), json!([["reasoning", "completed", "Hm."], ["message", "completed", "Hello "]]));
}

#[test]
fn what_is_left_out_is_named_as_the_client_spelled_it() {
    let server = talker(&[]);
    let plain = json!({
        "instructions": "i", "store": false, "include": ["reasoning.encrypted_content"], "background": false,
        "truncation": "disabled", "reasoning": { "effort": "low" }, "text": { "format": { "type": "text" } },
    });
    assert_eq!(ignored(&server, plain), [""; 0]);
    let format = json!({ "type": "grammar", "syntax": "lark", "definition": "start: \"<\" start \">\" | \"x\"" });
    let fields = json!({
        "tools": [{ "type": "web_search" }, { "type": "custom", "name": "nest", "format": format }],
        "input": [{ "type": "web_search_call", "action": {} }, { "role": "user", "content": "hi" }],
        "reasoning": { "summary": "auto" }, "text": { "verbosity": "low" },
    });
    let names =
        ["input.web_search_call", "reasoning.summary", "text.verbosity", "tools.custom.format", "tools.web_search"];
    assert_eq!(ignored(&server, fields.clone()), names);
    let shown = prompt(&server, fields);
    assert!(shown.contains(r#"start: \"<\" start"#) && !shown.contains("web_search"), "{shown}");
    let schema = json!({ "type": "array", "uniqueItems": true, "items": { "type": "integer" } });
    let loose = json!({ "text": { "format": { "type": "json_schema", "schema": schema } }, "max_output_tokens": 1 });
    assert_eq!(ignored(&server, loose), ["text.format.uniqueItems"]);
}

#[test]
fn bad_requests_name_their_field() {
    let server = talker(&[]);
    let part = |kind| json!([{ "type": kind }]);
    let regex = |regex| {
        in_box(json!({ "type": "custom", "format": { "type": "grammar", "syntax": "regex", "definition": regex } }))
    };
    let strict = json!({ "type": "json_schema", "strict": true, "schema": { "type": "array", "uniqueItems": true } });
    let result = json!({ "type": "function_call_output", "call_id": "1", "output": part("input_file") });
    for (fields, field, words) in [
        (json!({ "input": [] }), "input", "at least one"),
        (json!({ "input": 1 }), "input", "a string or a list"),
        (
            json!({ "input": [{ "role": "user", "content": part("input_image") }] }),
            "input[0].content[0].type",
            "images",
        ),
        (json!({ "input": [result] }), "input[0].output[0].type", "files"),
        (json!({ "input": part("computer_call") }), "input[0].type", "computer_call"),
        (json!({ "input": [{ "role": "tool", "content": "a" }] }), "input[0].role", "assistant"),
        (json!({ "input": [{ "type": "function_call", "name": "f" }] }), "input[0].call_id", "required"),
        (json!({ "input": [{ "type": "item_reference", "id": "msg_1" }] }), "input[0].id", "stored"),
        (json!({ "messages": [] }), "messages", "`input`"),
        (json!({ "tools": part("function") }), "tools[0].name", "required"),
        (json!({ "tools": regex("a)|(b") }), "tools[0].tools[0].format.definition", "regex"),
        (json!({ "tools": in_box(json!({ "type": "namespace" })) }), "tools[0].tools[0].type", "namespace"),
        (json!({ "tools": part("web_search"), "tool_choice": { "type": "web_search" } }), "tool_choice", "hosted"),
        (json!({ "tools": part("web_search"), "tool_choice": "required" }), "tool_choice", "demands"),
        (json!({ "tool_choice": { "type": "function", "name": "f" } }), "tool_choice", "matches nothing"),
        (json!({ "text": { "format": { "type": "xml" } } }), "text.format.type", "json_schema"),
        (json!({ "text": { "format": { "type": "json_schema" } } }), "text.format.schema", "required"),
        (json!({ "text": { "format": strict } }), "text.format.schema", "uniqueItems"),
        (json!({ "reasoning": { "effort": "huge" } }), "reasoning.effort", "medium"),
        (json!({ "max_output_tokens": 0 }), "max_output_tokens", "at least 1"),
        (json!({ "max_output_tokens": 5000 }), "max_output_tokens", "maximum context length"),
        (json!({ "max_output_tokens": 1, "max_tokens": 2 }), "max_output_tokens", "contradicts"),
        (json!({ "top_logprobs": 21 }), "top_logprobs", "limit"),
        (json!({ "n": 2 }), "n", "must be 1"),
        (json!({ "background": true }), "background", "not supported"),
        (json!({ "conversation": "conv_1" }), "conversation", "not supported"),
        (json!({ "prompt": { "id": "pmpt_1" } }), "prompt", "not supported"),
        (json!({ "input": [{ "role": "user", "content": "a", "images": ["b"] }] }), "input[0].images", "not supported"),
        (json!({ "truncation": "auto" }), "truncation", "not supported"),
    ] {
        let message = server.refusal(RESPONSES, &request(fields), field);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_stream_reports_an_overflow_or_a_failure_as_a_failed_response() {
    let server = Table::script(&["Hello", " there."]).with_nan_embedding("Hello").serve(&["--max-model-len", "64"]);
    let long = request(json!({ "input": "z".repeat(100) }));
    assert_eq!(server.post(RESPONSES, &long).1["error"]["code"], "context_length_exceeded");
    for (request, code, output) in [
        (long, "context_length_exceeded", json!([])),
        (request(json!({})), "server_error", json!([["message", "incomplete", "Hello"]])),
    ] {
        let events = events(&server, &request);
        let response = &events.last().unwrap()["response"];
        assert!(types(&events).starts_with("created in_progress ") && types(&events).ends_with(" failed"));
        assert!(response["status"] == "failed" && response["error"]["code"] == code, "{response}");
        assert_eq!(outline(response), output);
        assert_eq!(server.get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap())).0, 404);
    }
}

#[test]
fn a_stream_that_waits_repeats_in_progress() {
    let server = talker(&["--enable-admin"]);
    server.ask("/pause_generation", &json!({}));
    let mut events = server.open_stream(RESPONSES, &request(json!({})));
    let waiting = Vec::from_iter(events.by_ref().take(3));
    assert!(types(&waiting) == "created in_progress" && waiting[2]["sequence_number"] == 2);
    server.ask("/continue_generation", &json!({}));
    assert_eq!(events.last().unwrap()["type"], "response.completed");
}

#[test]
fn a_stream_that_waits_within_its_answer_repeats_the_output_so_far() {
    let server = Table::constant(&[("a", 30.0)]).serve(&["--enable-admin"]);
    let mut events = server.open_stream(RESPONSES, &request(json!({ "ignore_eos": true })));
    let first = events.find(|event| event["type"] == "response.output_text.delta").unwrap();
    server.ask("/pause_generation", &json!({ "mode": "retract" }));
    let mut text = first["delta"].as_str().unwrap().to_owned();
    let waiting = events.find(|event| event["delta"].as_str().inspect(|delta| text += delta).is_none()).unwrap();
    assert_eq!(outline(&waiting["response"]), json!([["message", "in_progress", text]]));
}

#[test]
fn the_log_does_not_reveal_a_stored_response_and_the_store_can_be_turned_off() {
    let server = talker(&[]);
    let response = server.send("POST", RESPONSES, &[], &request(json!({})).to_string());
    let logged = response.headers()["x-request-id"].to_str().unwrap();
    let id = response.body().parse::<Value>().unwrap()["id"].as_str().unwrap().to_owned();
    assert!(id.starts_with(logged) && !server.await_log(logged).contains(&id));
    assert_eq!([logged, &id].map(|id| server.get(&format!("{RESPONSES}/{id}")).0), [404, 200]);
    assert_eq!(talker(&["--limit", "stored_responses_mib=0"]).ask(RESPONSES, &request(json!({})))["store"], false);
}

#[test]
fn a_chain_keeps_its_cache_salt() {
    let (server, input) = (talker(&[]), "z".repeat(100));
    let cached = |response: &Value| response["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap();
    let first = server.ask(RESPONSES, &json!({ "input": input, "cache_salt": "a" }));
    assert!(cached(&server.ask(RESPONSES, &json!({ "input": "more", "previous_response_id": first["id"] }))) > 50);
    assert_eq!(cached(&server.ask(RESPONSES, &json!({ "input": input }))), 0);
}
