//! The fields, routes and headers that vLLM's clients use beyond OpenAI's.

use serde_json::{Value, json};

use crate::support::*;

fn user(text: &str) -> Value {
    json!([{ "role": "user", "content": text }])
}

#[test]
fn prompt_logprobs_have_each_tokens_rank() {
    let server = Table::constant(&[("a", 3.0), ("b", 2.0), ("c", 1.0), ("d", 0.0)])
        .serve(&["--chat-template", "{{ messages[0].content }}"]);
    let request = json!({ "prompt": "xda", "messages": user("xda"), "max_tokens": 1, "prompt_logprobs": 2 });
    let scores = server.choice(&request)["prompt_logprobs"].take();
    let entries = |at: usize| {
        let entries = scores[at].as_object().unwrap().values();
        Value::from_iter(entries.map(|entry| json!([entry["decoded_token"], entry["rank"]])))
    };
    assert_eq!(
        json!([scores[0], entries(1), entries(2)]),
        json!([null, [["d", 4], ["a", 1], ["b", 2]], [["a", 1], ["b", 2]]])
    );
    let log_mass = [3f64, 2.0, 1.0, 0.0].map(f64::exp).iter().sum::<f64>().ln();
    assert_close(&[scores[1][server.id("d").to_string()]["logprob"].as_f64().unwrap()], &[-log_mass], 1e-4);
    assert_eq!(server.ask(CHAT, &request)["prompt_logprobs"], scores);
    let echoed = server.choice(&with(&request, json!({ "echo": true, "logprobs": 1 })));
    assert!(
        echoed["prompt_logprobs"] == scores && echoed["logprobs"]["top_logprobs"][2].as_object().unwrap().len() == 1
    );
    server.refusal(COMPLETIONS, &with(&request, json!({ "stream": true })), "prompt_logprobs");
    let plain = server.choice(&json!({ "prompt": "a" }));
    assert!(
        ["prompt_logprobs", "prompt_token_ids", "token_ids"].iter().all(|name| plain.get(name) == Some(&Value::Null))
    );
}

#[test]
fn chat_can_echo_return_its_prompt_and_replay_a_refusal() {
    let template = "{% if tools is iterable and tools | length > 0 %}!{% endif %}{% if 'a' is sequence %}\
                    {% for message in messages %}{{ message.content }}{% endfor %}{% endif %}";
    let server = Table::constant(&[("z", 30.0)]).serve(&["--chat-template", template]);
    let messages = json!([{ "role": "user", "content": "a" }, { "role": "assistant", "refusal": "b" }, { "role": "user", "content": "c" }, { "role": "assistant", "content": "d" }]);
    let request = json!({ "messages": messages, "max_tokens": 2, "continue_final_message": true, "echo": true, "return_prompt_text": true });
    let answer = server.ask(CHAT, &request);
    assert_eq!(json!([answer["prompt_text"], answer["choices"][0]["message"]["content"]]), json!(["abcd", "dzz"]));
    let chunks = server.stream(
        CHAT,
        &with(&request, json!({ "stream_options": { "include_usage": true, "continuous_usage_stats": true } })),
    );
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), "dzz");
    assert_eq!(
        Value::from_iter(chunks.iter().map(|chunk| chunk["usage"]["completion_tokens"].clone())),
        json!([0, 1, 2, 2])
    );
    for (side, kept) in [("left", "cd"), ("right", "ab")] {
        let truncated = json!({ "truncate_prompt_tokens": 2, "truncation_side": side });
        assert_eq!(server.ask(CHAT, &with(&request, truncated))["prompt_text"], kept);
    }
    assert_eq!(
        server.ask("/tokenize", &json!({ "prompt": "a b", "return_token_strs": true }))["token_strs"],
        json!(["a", "Ġb"])
    );
}

#[test]
fn reasoning_can_be_left_out_of_the_response() {
    let server = Table::script(&["<think>", "a", "</think>", "b", "<|im_end|>"]).serve(&["--chat-template", TEMPLATE]);
    let ask = |is_included| {
        server.ask(CHAT, &json!({ "messages": user("x"), "temperature": 0, "include_reasoning": is_included }))
    };
    let (with_it, without) = (ask(true), ask(false));
    assert_eq!(with_it["choices"][0]["message"]["reasoning"], "a");
    assert_eq!(without["choices"][0]["message"], json!({ "role": "assistant", "content": "b" }));
    assert_eq!(without["usage"]["completion_tokens_details"], with_it["usage"]["completion_tokens_details"]);
}

#[test]
fn a_batch_of_conversations_gets_the_answers_of_single_ones() {
    const BATCH: &str = "/v1/chat/completions/batch";
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE]);
    let (base, conversations) =
        (json!({ "temperature": 0, "max_tokens": 8, "logprobs": true }), [user("a"), user("the cat sat")]);
    let answer = server.ask(BATCH, &with(&base, json!({ "messages": conversations })));
    for (index, messages) in conversations.iter().enumerate() {
        let single = server.ask(CHAT, &with(&base, json!({ "messages": messages })))["choices"][0].take();
        assert_eq!(answer["choices"][index], with(&single, json!({ "index": index })));
    }
    server.refusal(BATCH, &json!({ "messages": [user("a"), [{ "role": "user" }]] }), "messages[1][0].content");
    server.refusal(BATCH, &json!({ "messages": [] }), "messages");
}

#[test]
fn flags_set_the_responses_defaults_and_a_root_path() {
    let flags =
        ["--return-tokens-as-token-ids", "--enable-force-include-usage", "--root-path", "/llm/", "--api-key", "k"];
    let server = Server::start(fixture("qwen3"), &flags);
    let body = json!({ "prompt": "a", "max_tokens": 1, "logprobs": 0, "stream": true }).to_string();
    let headers = [("x-api-key", "k"), ("endpoint-load-metrics-format", "text")];
    for route in ["/v1/completions", "/llm/v1/completions?a=1"] {
        let response = server.send("POST", route, &headers, &body);
        assert!(
            response.body().contains("\"token_id:") && response.body().contains("\"usage\""),
            "{}",
            response.body()
        );
        assert!(
            response.headers()["endpoint-load-metrics"]
                .to_str()
                .unwrap()
                .starts_with("TEXT named_metrics.kv_cache_usage_perc=")
        );
        assert_eq!(server.send("POST", route, &[], &body).status(), 401);
    }
    assert_eq!(server.send("POST", "/llmv1/completions", &headers, &body).status(), 404);
}

#[test]
fn the_histograms_of_requests_count_their_tokens() {
    let server = Server::start(fixture("qwen3"), &[]);
    server.choice(&json!({ "prompt": ids(10, 1), "max_tokens": 7, "ignore_eos": true, "n": 2 }));
    for (name, sum) in
        [("prompt_tokens", 10.0), ("generation_tokens", 14.0), ("params_n", 2.0), ("params_max_tokens", 7.0)]
    {
        assert_eq!(server.metric(&[&format!("request_{name}_sum")]), sum, "{name}");
    }
    let [prefill, decode, both] =
        ["prefill", "decode", "inference"].map(|name| server.metric(&[&format!("request_{name}_time_seconds_sum")]));
    assert!(prefill > 0.0 && decode > 0.0 && (prefill + decode - both).abs() < 1e-6);
    server.await_metric("iteration_tokens_total_sum", 10.0 + 2.0 * 6.0);
    eventually(|| (server.get("/load").1 == json!({ "server_load": 0 })).then_some(()));
}

#[test]
fn generative_scoring_and_invocations_answer_as_vllm_does() {
    let server = Table::constant(&[("a", 1.0), ("b", 0.0), ("c", 3.0)]).serve(&["--chat-template", TEMPLATE]);
    let request = json!({ "query": "x", "items": ["y", "z"], "label_token_ids": [server.id("a"), server.id("b")] });
    let answer = server.ask("/generative_scoring", &request);
    assert!(answer["object"] == "list" && answer["data"][1]["index"] == 1, "{answer}");
    assert_close(&[answer["data"][1]["score"].as_f64().unwrap()], &[1.0 / (1.0 + (-1f64).exp())], 1e-5);
    for (route, input) in [(CHAT, json!({ "messages": user("a") })), (COMPLETIONS, json!({ "prompt": [5, 6] }))] {
        let request = with(&input, json!({ "seed": 1, "max_tokens": 9 }));
        assert_eq!(server.ask("/invocations", &request)["choices"], server.ask(route, &request)["choices"]);
    }
}

#[test]
fn an_echo_of_token_ids_keeps_their_special_tokens() {
    let server = Table::constant(&[("z", 30.0)]).serve(&[]);
    let request = json!({ "echo": true, "logprobs": 0, "max_tokens": 1 });
    for prompt in [json!("<|im_start|>a"), json!([server.id("<|im_start|>"), server.id("a")])] {
        let choice = server.choice(&with(&request, json!({ "prompt": prompt })));
        assert_eq!(json!([choice["text"], choice["logprobs"]["text_offset"]]), json!(["<|im_start|>az", [0, 12, 13]]));
    }
}
