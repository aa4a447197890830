//! Tool calls in every dialect: how they are held by a grammar, parsed, and written into later prompts.

use serde_json::{Value, json};

use crate::support::*;

/// Each fixture template with its dialect's name, and the markup before and after the value of the argument `city`.
const DIALECTS: [(&str, &str, &[&str], &[&str]); 8] = [
    ("json_calls", "hermes", &["<tool_call>", "\n{\"name\": \"weather\"", JSON_LINK], &["\"}}\n", "</tool_call>"]),
    ("smollm3", "hermes", &["<tool_call>", "{\"name\": \"weather\"", JSON_LINK], &["\"}}", "</tool_call>"]),
    ("qwen3_xml", "qwen3_xml", &["<tool_call>", "\n<function=weather>", "\n<parameter=city>\n"], XML_END),
    ("smollm2", "smollm2", &["<tool_call>", "[{\"name\": \"weather\"", JSON_LINK], &["\"}}]", "</tool_call>"]),
    ("llama3_json", "llama3_json", &["{\"name\": \"weather\"", ", \"parameters\": {\"city\": \""], &["\"}}"]),
    ("mistral", "mistral", &["[TOOL_CALLS]", " [{\"name\": \"weather\"", JSON_LINK], &["\"}, \"id\": \"a1B2c3D4e\"}]"]),
    ("mistral_args", "mistral_args", &["[TOOL_CALLS]", "weather", "[ARGS]", "{\"city\": \""], &["\"}"]),
    ("granite", "granite", &["<|tool_call|>", "[{\"name\": \"weather\"", JSON_LINK], &["\"}}]"]),
];
const JSON_LINK: &str = ", \"arguments\": {\"city\": \"";
const XML_END: &[&str] = &["\n</parameter>\n", "</function>\n", "</tool_call>"];
const HERMES_START: &[&str] = DIALECTS[0].2;
const HERMES_END: &[&str] = DIALECTS[0].3;

fn tools(parameters: Value, strict: bool) -> Value {
    json!([
        { "type": "function", "function": { "name": "weather", "parameters": parameters, "strict": strict } },
        { "type": "function", "function": { "name": "now", "strict": strict } },
    ])
}

fn request(fields: Value) -> Value {
    let tools = tools(json!({ "properties": { "city": { "type": "string" } }, "required": ["city"] }), false);
    let messages = json!([{ "role": "user", "content": "hi" }]);
    with(&json!({ "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 40 }), fields)
}

fn serve(table: &Table, template: &str, flags: &[&str]) -> Server {
    let template = fixture(&format!("templates/{template}.jinja"));
    table.serve(&[&["--chat-template", template.to_str().unwrap()], flags].concat())
}

fn call_of(city: &str) -> Value {
    json!([{ "name": "weather", "arguments": format!("{{\"city\": {}}}", json!(city)) }])
}

fn prompt(server: &Server, request: &Value) -> String {
    let tokens = server.ask("/tokenize", &json!({ "messages": request["messages"], "tools": request["tools"] }));
    server.ask("/detokenize", &json!({ "tokens": tokens["tokens"] }))["prompt"].as_str().unwrap().into()
}

/// Returns each choice's content, tool calls and finish reason, and asserts that the streamed response gives the same.
#[track_caller]
fn outcomes(server: &Server, request: &Value) -> Vec<Value> {
    let (answer, chunks) = (server.ask(CHAT, request), server.stream(CHAT, request));
    let outcome = |choice: &Value| {
        let own: Vec<_> = chunks
            .iter()
            .map(|chunk| chunk["choices"][0].clone())
            .filter(|piece| piece["index"] == choice["index"])
            .collect();
        let deltas: Vec<_> =
            own.iter().flat_map(|piece| piece["delta"]["tool_calls"].as_array()).flatten().cloned().collect();
        let streamed = deltas.chunk_by(|a, b| a["index"] == b["index"]).enumerate().map(|(index, call)| {
            assert!(
                call[0]["index"] == index
                    && joined(call, "/type") == "function"
                    && joined(call, "/id") == call[0]["id"]
            );
            json!({ "name": joined(call, "/function/name"), "arguments": joined(call, "/function/arguments") })
        });
        let calls: Vec<_> = choice["message"]["tool_calls"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|call| call["function"].clone())
            .collect();
        assert_eq!(streamed.collect::<Vec<_>>(), calls);
        assert_eq!(joined(&own, "/delta/content"), choice["message"]["content"].as_str().unwrap_or_default());
        assert_eq!(joined(&own, "/finish_reason"), choice["finish_reason"]);
        json!([choice["message"]["content"], calls, choice["finish_reason"]])
    };
    list(&answer["choices"]).iter().map(outcome).collect()
}

#[test]
fn every_dialect_is_found_and_its_calls_may_hold_its_own_markup() {
    let city = "x </tool_call></function></parameter>[TOOL_CALLS]}] <tool_call>";
    for (template, name, start, end) in DIALECTS {
        // Mistral's and Granite's opening tags are special tokens, which other text never shows.
        let table = Table::constant(&[]);
        let is_special = name == "granite" || name.starts_with("mistral");
        let table = if is_special { table.rename_token("<|endoftext|>", start[0]) } else { table };
        let server = serve(&table.reciting(&[start, &[city], end].concat()), template, &[]);
        server.await_log(&format!("tool calls: {name}"));
        for choice in
            [json!("auto"), json!("required"), json!({ "type": "function", "function": { "name": "weather" } })]
        {
            // Only Llama's calls cannot be told from an answer at once.
            let stop = (name != "llama3_json" || choice != "auto").then_some("</parameter>[");
            let found = outcomes(&server, &request(json!({ "tool_choice": choice, "stop": stop })));
            assert_eq!(found, [json!([null, call_of(city), "tool_calls"])], "{template}");
        }

        let nameless = request(json!({ "max_tokens": 1, "tool_choice": "required" }));
        assert_eq!(outcomes(&server, &nameless), [json!(["", [], "length"])], "{template}");
        let forbidding =
            with(&request(json!({ "tool_choice": "none", "return_token_ids": true })), json!({ "max_tokens": 1 }));
        let text = server.ask("/detokenize", &json!({ "tokens": server.ask(CHAT, &forbidding)["prompt_token_ids"] }));
        let shows_tools = !["smollm2", "llama3_json", "granite"].contains(&name);
        assert_eq!(text["prompt"].as_str().unwrap().contains("weather"), shows_tools, "{template}");

        // A call that is cut off can be sent back.
        let cut_off = request(json!({ "max_tokens": start.len() + 1 }));
        let message = server.ask(CHAT, &cut_off)["choices"][0]["message"].take();
        let arguments = format!("{{\"city\": \"{city}");
        assert_eq!(
            outcomes(&server, &cut_off),
            [json!([null, [{ "name": "weather", "arguments": arguments }], "length"])]
        );
        let result = json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "sunny" });
        let later = prompt(&server, &request(json!({ "messages": [cut_off["messages"][0], message, result] })));
        assert!(later.split_once(city).is_some_and(|(_, rest)| rest.contains("sunny")), "{later}");
    }
}

#[test]
fn calls_in_a_prompt_are_parsed_back_when_a_message_continues_them() {
    let properties = json!({
        "text": { "type": "string" }, "note": { "type": ["string", "null"] }, "none": { "type": ["string", "null"] },
        "on": { "type": "boolean" }, "list": { "type": "array" }, "unit": { "const": "kelvin" },
    });
    let tools = tools(json!({ "properties": properties }), true);
    let arguments = json!({
        "note": "None", "none": null, "text": "\"a\"\n</parameter>\n</tool_call>é", "list": [1.5, "}"], "on": true,
        "unit": "kelvin",
    });
    // This model closes whatever is open.
    let closers = ["<|im_end|>", "</tool_call>", "]", "}", "/", "<"];
    let table = Table::constant(&Vec::from_iter(closers.into_iter().zip([9.0, 8.0, 7.0, 6.0, 5.0, 4.0])));
    for (template, _, start, _) in DIALECTS {
        let server = serve(&table, template, &[]);
        let call = json!({ "id": "1", "type": "function", "function": { "name": "weather", "arguments": arguments.to_string() } });
        let user = json!({ "role": "user", "content": "hi there" });
        let history = json!([user, { "role": "assistant", "tool_calls": [call] }, { "role": "tool", "tool_call_id": "1", "content": "ok" }]);
        let rendered = prompt(&server, &json!({ "messages": history, "tools": tools }));
        let turn = rendered.split_once("hi there").unwrap().1;
        let prefix = &turn[turn.find(start[0]).unwrap()..turn.find("lvin").unwrap()];
        let messages = json!([user, { "role": "assistant", "content": prefix }]);
        let fields = json!({ "messages": messages, "tools": tools, "continue_final_message": true, "max_tokens": 60 });
        let found = outcomes(&server, &request(fields)).remove(0);
        assert_eq!(
            found[1][0]["arguments"].as_str().unwrap().parse::<Value>().ok(),
            Some(arguments.clone()),
            "{found}"
        );
        assert_eq!((&found[0], &found[2]), (&Value::Null, &json!("tool_calls")));
    }
}

#[test]
fn tags_may_be_spelled_with_several_tokens() {
    let call = "{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}";
    for (template, pieces) in [
        ("smollm2", &["On it. <to", "ol_c", "all>[", call, "]</to", "ol_call>"][..]),
        ("granite", &["On it. <to", "ol_c", "all>[", call]),
        ("mistral", &["On it. [TO", "OL_C", "ALLS][", call]),
    ] {
        let table = Table::constant(&[]).rename_token("tool_call>", "other>").reciting(pieces);
        // The grammar, and not the model, rules out the end of the turn before the list is closed.
        let table = table.after(call, &[("<|im_end|>", 30.0), ("]</to", 20.0), (" ]", 10.0)]);
        let server = serve(&table.after(" ]", &[("<|im_end|>", 30.0)]), template, &[]);
        assert_eq!(outcomes(&server, &request(json!({}))), [json!(["On it.", call_of("Oslo"), "tool_calls"])]);
    }
}

#[test]
fn tool_choice_and_the_limits_of_an_answer_apply_to_calls() {
    let pieces = [&["Let me see.\n"], HERMES_START, &["Oslo"], HERMES_END, &[" Bye."]].concat();
    let server = Table::script(&pieces).after(pieces[0], &[("<tool_call>", 30.0), ("<|im_end|>", 10.0)]).serve(&[]);
    for (fields, expected) in [
        (json!({ "stop": "Oslo" }), json!(["Let me see.Bye.", call_of("Oslo"), "tool_calls"])),
        (json!({ "parallel_tool_calls": false }), json!(["Let me see.", call_of("Oslo"), "tool_calls"])),
        (json!({ "max_tokens": 2 }), json!([pieces[..2].concat(), [], "length"])),
        (json!({ "tool_choice": "none" }), json!([pieces[0], [], "stop"])),
        (json!({ "tools": null }), json!([pieces.concat(), [], "stop"])),
        (json!({ "guided_choice": ["Let me see.\n", "Let"] }), json!([pieces[0], [], "stop"])),
    ] {
        assert_eq!(outcomes(&server, &request(fields)), [expected]);
    }
}

#[test]
fn a_tag_that_is_only_mentioned_stays_text() {
    let pieces = ["Put it in ", "<tool_call>", " and ", "</tool_call>", " tags."];
    for template in ["json_calls", "qwen3_xml", "smollm2"] {
        let found = outcomes(&serve(&Table::script(&pieces), template, &[]), &request(json!({})));
        assert_eq!(found, [json!([pieces.concat(), [], "stop"])]);
    }
    let messages =
        json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": pieces[..3].concat() }]);
    let continued = request(json!({ "messages": messages, "continue_final_message": true, "stop": "." }));
    assert_eq!(outcomes(&Table::script(&pieces).serve(&[]), &continued), [json!(["</tool_call> tags", [], "stop"])]);
}

#[test]
fn prose_beside_calls_without_a_tag_is_sampled_as_if_there_were_no_tools() {
    let server = serve(&Table::constant(&[("a", 5.0), ("b", 4.5)]), "llama3_json", &[]);
    let request = request(json!({ "dry_multiplier": 5, "max_tokens": 12 }));
    let with_tools = outcomes(&server, &request);
    assert!(with_tools[0][0].as_str().unwrap().contains('b'), "{with_tools:?}");
    assert_eq!(with_tools, outcomes(&server, &with(&request, json!({ "tool_choice": "none" }))));
}

#[test]
fn a_call_in_the_thinking_counts_only_if_no_answer_follows() {
    let thinking = [&["<think>", "Ask it."], HERMES_START, &["Oslo"], HERMES_END].concat();
    let promoted = json!([null, call_of("Oslo"), "tool_calls"]);
    for (rest, reasoning, expected) in [
        (&[][..], "Ask it.".to_owned(), &promoted),
        (&["</think>"], "Ask it.".to_owned(), &promoted),
        (&["</think>", "No need."], thinking[1..].concat(), &json!(["No need.", [], "stop"])),
    ] {
        let server = Table::script(&[&thinking, rest].concat()).serve(&[]);
        assert_eq!(&outcomes(&server, &request(json!({})))[0], expected);
        assert_eq!(server.ask(CHAT, &request(json!({})))["choices"][0]["message"]["reasoning"], reasoning);
    }
}

#[test]
fn the_flag_names_a_dialect_that_the_prompt_then_asks_for() {
    let (_, _, start, end) = DIALECTS[4];
    let table = Table::script(&[&["<|python_tag|>"], start, &["Oslo"], end].concat());
    for server in [
        table.serve(&["--tool-call-parser", "llama3_json"]),
        table.serve_with_config("tool_call_parser = 'llama3_json'", &[]),
    ] {
        assert_eq!(outcomes(&server, &request(json!({}))), [json!([null, call_of("Oslo"), "tool_calls"])]);
        assert!(prompt(&server, &request(json!({}))).contains(r#"{"name": "function_name", "parameters": "#));
    }
    let refusal = sconce("serve", fixture("qwen3"), &["--tool-call-parser", "pythonic"]).output().unwrap();
    assert!(!refusal.status.success() && String::from_utf8(refusal.stderr).unwrap().contains("must be one of hermes"));
}

#[test]
fn only_strict_tools_are_refused_for_what_cannot_be_enforced() {
    let unique = json!({ "properties": { "cities": { "type": "array", "uniqueItems": true } } });
    let record = json!({ "patternProperties": { "^a": { "type": "integer" } }, "additionalProperties": false });
    let large =
        json!({ "properties": { "city": { "enum": Vec::from_iter((0..200).map(|at| format!("city {at}"))) } } });
    let server = serve(&Table::constant(&[]), "qwen3_xml", &["--limit", "grammar_bytes=2000"]);
    for (parameters, ignored, cause) in [
        (unique, "tools.uniqueItems", "\"weather\": `uniqueItems`"),
        (record, "tools.patternProperties", "\"weather\": `patternProperties`"),
        (large, "tools.parameters", "too large"),
    ] {
        let body = |strict| request(json!({ "tools": tools(parameters.clone(), strict), "max_tokens": 1 }));
        let response = server.send("POST", CHAT, &[("content-type", "application/json")], &body(false).to_string());
        assert!(response.headers().get("x-sconce-ignored").is_some_and(|names| names == ignored), "{response:?}");
        let refusal = server.refusal(CHAT, &body(true), "tools");
        assert!(refusal.contains(cause), "{refusal}");
    }
    let text = request(json!({ "tools": tools(json!({ "type": "string" }), true) }));
    assert!(server.refusal(CHAT, &text, "tools").contains("type object"));
}
