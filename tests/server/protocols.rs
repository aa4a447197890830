//! One conversation and seed give the same tokens through chat completions, Responses and Messages.

use serde_json::{Value, json};

use crate::messages::MESSAGES;
use crate::support::*;

const SYSTEM: &str = "You report the weather.";

/// How a protocol spells the conversation, and where its responses keep things.
struct Protocol {
    route: &'static str,
    /// The field that holds the turns.
    history: &'static str,
    /// The request, in which a call is optional or required.
    request: fn(bool) -> Value,
    /// The turns that send a response's answer back, with a result for its call.
    follow_up: fn(&Value) -> Vec<Value>,
    cached_tokens: &'static str,
}

fn schema() -> Value {
    let properties = json!({ "city": { "enum": ["Oslo", "Rome", "Lima"] } });
    json!({ "type": "object", "properties": properties, "required": ["city"], "additionalProperties": false })
}

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

const CHAT_COMPLETIONS: Protocol = Protocol {
    route: CHAT,
    history: "messages",
    request: |must_call| {
        let call = json!({ "id": "c1", "type": "function", "function": { "name": "weather", "arguments": r#"{"city":"Oslo"}"# } });
        json!({
            "messages": [
                { "role": "system", "content": SYSTEM },
                user("Oslo?"),
                { "role": "assistant", "reasoning": "I need the tool.", "content": "Let me look.", "tool_calls": [call] },
                { "role": "tool", "tool_call_id": "c1", "content": "rain" },
                user("And elsewhere?"),
            ],
            "tools": [{ "type": "function", "function": { "name": "weather", "description": "Today", "parameters": schema() } }],
            "tool_choice": if must_call { "required" } else { "auto" },
            "parallel_tool_calls": false,
        })
    },
    follow_up: |response| {
        let message = &response["choices"][0]["message"];
        vec![
            message.clone(),
            json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "sun" }),
        ]
    },
    cached_tokens: "/usage/prompt_tokens_details/cached_tokens",
};

const RESPONSES: Protocol = Protocol {
    route: "/v1/responses",
    history: "input",
    request: |must_call| {
        json!({
            "instructions": SYSTEM,
            "input": [
                user("Oslo?"),
                { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "I need the tool." }] },
                { "role": "assistant", "content": [{ "type": "output_text", "text": "Let me look." }] },
                { "type": "function_call", "call_id": "c1", "name": "weather", "arguments": r#"{"city":"Oslo"}"# },
                { "type": "function_call_output", "call_id": "c1", "output": "rain" },
                user("And elsewhere?"),
            ],
            "tools": [{ "type": "function", "name": "weather", "description": "Today", "parameters": schema() }],
            "tool_choice": if must_call { "required" } else { "auto" },
            "parallel_tool_calls": false,
        })
    },
    follow_up: |response| {
        let items = list(&response["output"]);
        let result =
            json!({ "type": "function_call_output", "call_id": items.last().unwrap()["call_id"], "output": "sun" });
        [items, &[result]].concat()
    },
    cached_tokens: "/usage/input_tokens_details/cached_tokens",
};

const ANTHROPIC_MESSAGES: Protocol = Protocol {
    route: MESSAGES,
    history: "messages",
    request: |must_call| {
        json!({
            "system": SYSTEM,
            "messages": [
                user("Oslo?"),
                { "role": "assistant", "content": [
                    { "type": "thinking", "thinking": "I need the tool.", "signature": "any" },
                    { "type": "text", "text": "Let me look." },
                    { "type": "tool_use", "id": "c1", "name": "weather", "input": { "city": "Oslo" } },
                ] },
                { "role": "user", "content": [
                    { "type": "tool_result", "tool_use_id": "c1", "content": "rain" },
                    { "type": "text", "text": "And elsewhere?" },
                ] },
            ],
            "tools": [{ "name": "weather", "description": "Today", "input_schema": schema() }],
            "tool_choice": { "type": if must_call { "any" } else { "auto" }, "disable_parallel_tool_use": true },
        })
    },
    follow_up: |response| {
        let id = &list(&response["content"]).last().unwrap()["id"];
        let result = json!({ "type": "tool_result", "tool_use_id": id, "content": "sun" });
        vec![
            json!({ "role": "assistant", "content": response["content"] }),
            json!({ "role": "user", "content": [result] }),
        ]
    },
    cached_tokens: "/usage/cache_read_input_tokens",
};

const PROTOCOLS: [Protocol; 3] = [CHAT_COMPLETIONS, RESPONSES, ANTHROPIC_MESSAGES];

/// The prompt's and the output's tokens, from a whole response or from all events of a stream.
fn tokens(parts: &[Value]) -> [Vec<Value>; 2] {
    ["prompt_token_ids", "token_ids"].map(|key| {
        let holders = parts.iter().flat_map(|part| [part, &part["choices"][0], &part["response"]]);
        holders.filter_map(|holder| holder[key].as_array()).flatten().cloned().collect()
    })
}

/// Returns the response, and asserts that the stream has the same tokens.
#[track_caller]
fn ask_both_ways(server: &Server, route: &str, request: &Value) -> (Value, [Vec<Value>; 2]) {
    let response = server.ask(route, request);
    let whole = tokens(std::slice::from_ref(&response));
    assert_eq!(tokens(&Vec::from_iter(server.open_stream(route, request))), whole, "{route}");
    (response, whole)
}

#[test]
fn a_seed_gives_the_same_tokens_through_every_protocol() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let schedule = json!({ "sampling_schedule": [{ "positions": [0, 6], "temperature": 3 }], "top_k": 50 });
    let outcomes = [json!({ "seed": 1 }), json!({ "seed": 2 }), with(&schedule, json!({ "seed": 1 }))].map(|fields| {
        let fields = with(&fields, json!({ "max_tokens": 12, "ignore_eos": true, "return_token_ids": true }));
        let [chat, responses, messages] = PROTOCOLS.map(|protocol| {
            ask_both_ways(&server, protocol.route, &with(&(protocol.request)(false), fields.clone())).1
        });
        assert_eq!([&responses, &messages], [&chat; 2]);
        assert!(chat[0].len() > 100 && chat[1].len() == 12);
        chat
    });
    assert!(outcomes[0] != outcomes[1] && outcomes[0] != outcomes[2]);
}

#[test]
fn an_answer_that_is_sent_back_gives_the_same_next_turn_and_is_found_in_the_cache() {
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    // The bias makes the random model think before it calls.
    let fields = json!({
        "seed": 3, "max_tokens": 300, "return_token_ids": true, "thinking_token_budget": 4, "min_thinking_tokens": 4,
        "logit_bias": { server.id("<think>").to_string(): 30 },
    });
    let [chat, responses, messages] =
        PROTOCOLS.map(|Protocol { route, history, request, follow_up, cached_tokens }| {
            // With a salt of its own, each protocol can find only its own turns.
            let mut request = with(&with(&request(true), fields.clone()), json!({ "cache_salt": route }));
            let (first, first_tokens) = ask_both_ways(&server, route, &request);
            assert_eq!(first.pointer(cached_tokens).unwrap(), 0);
            assert!(first.to_string().contains("weather") && first_tokens[1][0] == server.id("<think>"), "{first}");

            request[history].as_array_mut().unwrap().extend(follow_up(&first));
            request["max_tokens"] = 6.into();
            let (second, second_tokens) = ask_both_ways(&server, route, &request);
            let cached = second.pointer(cached_tokens).unwrap().as_u64().unwrap() as usize;
            assert!(
                second_tokens[0].starts_with(&first_tokens[0]) && cached >= first_tokens[0].len() / 32 * 32,
                "{second}"
            );
            [first_tokens, second_tokens]
        });
    assert_eq!([&responses, &messages], [&chat; 2]);
}
