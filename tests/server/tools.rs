//! Tool calls, both parsed from unconstrained output and forced by a grammar.

use serde_json::{Value, json};

use crate::support::*;

fn tools(strict: bool) -> Value {
    let parameters = json!({
        "type": "object", "additionalProperties": false, "required": ["city", "days", "unit", "zip", "when"],
        "$defs": { "When": { "type": "object", "properties": { "hour": { "enum": [6, 18] } }, "required": ["hour"], "additionalProperties": false } },
        "properties": {
            "city": { "type": "string" }, "days": { "type": "integer", "minimum": 1, "maximum": 9 }, "unit": { "enum": ["C", "F"] },
            "zip": { "type": "string", "pattern": "^[0-9]{2}$" }, "when": { "$ref": "#/$defs/When" }, "wet": { "type": "boolean" },
        },
    });
    json!([
        { "type": "function", "function": { "name": "weather", "parameters": parameters, "strict": strict } },
        { "type": "function", "function": { "name": "now", "strict": strict } },
    ])
}

fn request(fields: Value) -> Value {
    with(
        &json!({ "messages": [{ "role": "user", "content": "hi" }], "tools": tools(false), "seed": 1, "enable_thinking": false }),
        fields,
    )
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
fn an_unconstrained_call_is_parsed_and_a_malformed_one_stays_content() {
    let pieces = [
        "Let me see.\n",
        "<tool_call>",
        "\n{\"name\": \"now\", ",
        "\"arguments\": {\"at\": 7",
        "}}\n",
        "</tool_call>",
        " Bye.",
    ];
    let server =
        Table::script(&pieces).after("Let me see.\n", &[("<tool_call>", 30.0), ("<|im_end|>", 10.0)]).serve(&[]);
    let call = json!([{ "name": "now", "arguments": "{\"at\": 7}" }]);
    for (fields, expected) in [
        (json!({ "stop": "7" }), json!(["Let me see.Bye.", call, "tool_calls"])),
        (json!({ "parallel_tool_calls": false }), json!(["Let me see.", call, "tool_calls"])),
        (json!({ "max_tokens": 4 }), json!([pieces[..4].concat(), [], "length"])),
        (json!({ "tool_choice": "none" }), json!([pieces[0], [], "stop"])),
        (json!({ "tools": null }), json!([pieces.concat(), [], "stop"])),
    ] {
        assert_eq!(outcomes(&server, &request(fields)), [expected]);
    }
    let broken = ["<tool_call>", "{\"name\": now}", "</tool_call>"];
    assert_eq!(
        outcomes(&Table::script(&broken).serve(&[]), &request(json!({}))),
        [json!([broken.concat(), [], "stop"])]
    );
}

#[track_caller]
fn assert_matches_schema(call: &Value) {
    let arguments: Value = call["arguments"].as_str().unwrap().parse().unwrap_or_else(|_| panic!("{call}"));
    let zip = arguments["zip"].as_str().unwrap_or_default();
    let is_weather = call["name"] == "weather"
        && arguments["city"].is_string()
        && (1..=9).contains(&arguments["days"].as_i64().unwrap_or(0))
        && list(&json!(["C", "F"])).contains(&arguments["unit"])
        && (zip.len() == 2 && zip.parse::<u8>().is_ok())
        && [json!({ "hour": 6 }), json!({ "hour": 18 })].contains(&arguments["when"])
        && arguments.get("wet").is_none_or(Value::is_boolean);
    assert!(is_weather || (call["name"] == "now" && arguments == json!({})), "{call}");
}

#[test]
fn grammars_force_valid_calls_from_a_model_that_writes_random_text() {
    let named = |name| json!({ "type": "function", "function": { "name": name } });
    for (template, has_tags) in
        [("json_calls", true), ("element_calls", true), ("json_calls", false), ("element_calls", false)]
    {
        // These logits make the model sometimes close a string or an XML parameter, and soon open a tool call.
        let logits = [
            ("\"", -26.0),
            ("\n</parameter>\n", -26.0),
            ("<tool_call>", -26.0),
            ("<|im_end|>", -28.0),
            ("<think>", -60.0),
            ("<", -40.0),
        ];
        let table = Table::constant(&logits);
        let table = if has_tags { table } else { table.rename_token("</tool_call>", "</other>") };
        let server =
            table.serve(&["--chat-template", fixture(&format!("templates/{template}.jinja")).to_str().unwrap()]);
        let many = |fields| outcomes(&server, &request(with(&json!({ "n": 12, "max_tokens": 2500 }), fields)));
        let calls_of = |outcomes: &[Value]| {
            outcomes
                .iter()
                .filter(|outcome| outcome[2] != "length")
                .flat_map(|outcome| list(&outcome[1]).to_vec())
                .inspect(assert_matches_schema)
                .count()
        };

        let required = many(json!({ "tool_choice": "required" }));
        assert!(
            required.iter().all(|outcome| outcome[0].is_null() && outcome[2] == "tool_calls")
                && calls_of(&required) >= 12
        );
        let single = many(json!({ "tool_choice": named("weather") }));
        assert!(single.iter().all(|outcome| outcome[1][0]["name"] == "weather") && calls_of(&single) == 12);
        let strict = many(json!({ "tools": tools(true) }));
        assert!(calls_of(&strict) > 3 && strict.iter().any(|outcome| outcome[0].is_string()));
        let either = many(json!({ "tools": tools(true), "guided_json": { "const": "<tool_call>" } }));
        assert!(
            calls_of(&either) > 0 && either.iter().any(|outcome| *outcome == json!(["\"<tool_call>\"", [], "stop"]))
        );

        let empty = outcomes(&server, &request(json!({ "tool_choice": named("now") })));
        assert_eq!(empty[0][1], json!([{ "name": "now", "arguments": "{}" }]));
        let chunks = server.stream(CHAT, &request(json!({ "tool_choice": named("weather") })));
        assert!(
            chunks.iter().filter(|chunk| chunk["choices"][0]["delta"]["tool_calls"].is_array()).count() > 8,
            "arguments stream"
        );
    }
}
