//! Output phases, `thinking_token_budget`, `min_thinking_tokens`, and reasoning content in chat.

use serde_json::{Value, json};

use crate::support::*;

const HEADER: &str = "<|im_start|>assistant\n";

fn thinking_model() -> Table {
    Table::script(&["<think>", "\nI see", " 7", " stars\n", "</think>", "\n\n", "There are", " about 7", " in all"])
        .after("\n", &[("<think>", 30.0)])
        .after(" ", &[("There are", 30.0)])
}

fn question(fields: Value) -> Value {
    with(&json!({ "messages": [{ "role": "user", "content": "count" }], "temperature": 0 }), fields)
}

#[test]
fn phases_come_from_the_tokens_and_restart_their_positions() {
    let server =
        Table::script(&["<think>", "a", "</think>", "\n\n", "b", "c", "<tool_call>", "d", "</tool_call>", "e"])
            .serve(&[]);
    let schedule = json!([
        { "phase": "thinking", "temperature": 0.5 }, { "phase": "tool_call", "temperature": 0.25 },
        { "phase": "answer", "positions": [0, 1], "temperature": 0 },
    ]);
    let answer = server
        .ask(COMPLETIONS, &json!({ "prompt": HEADER, "trace": true, "sampling_schedule": schedule, "max_tokens": 10 }));
    let trace = list(&answer["choices"][0]["trace"]);
    let phases: String = trace.iter().map(|step| &step["phase"].as_str().unwrap()[..2]).collect();
    assert_eq!(phases, "thththananantototoan");
    let temperatures: Vec<_> = trace.iter().map(|step| step["temperature"].as_f64().unwrap()).collect();
    assert_eq!(temperatures, [0.0, 0.5, 0.5, 0.0, 0.0, 1.0, 1.0, 0.25, 0.25, 0.0]);
    assert_eq!(answer["usage"]["completion_tokens_details"]["reasoning_tokens"], 3);

    for (prompt, phase) in [
        (format!("{HEADER}<think>b"), "thinking"),
        (format!("{HEADER}<think></think>b"), "answer"),
        (format!("<|im_start|>user\n<think><|im_end|>{HEADER}b"), "answer"),
        (format!("{HEADER}<think><|im_end|><|im_start|>user\nb"), "answer"),
    ] {
        assert_eq!(server.choice(&json!({ "prompt": prompt, "trace": true }))["trace"][0]["phase"], phase, "{prompt}");
    }
}

#[test]
fn thinking_token_budget_ends_thinking_and_min_thinking_tokens_prolongs_it() {
    let server = Table::constant(&[("</think>", 5.0), ("a", 4.0)]).after("</think>", &[("<|im_end|>", 5.0)]).serve(&[]);
    let request = json!({ "prompt": format!("{HEADER}<think>"), "temperature": 0, "trace": true });
    assert_eq!(server.text(&with(&request, json!({ "min_thinking_tokens": 3 }))), "aaa</think>");
    let choice = server.choice(&with(&request, json!({ "min_thinking_tokens": 9, "thinking_token_budget": 2 })));
    assert_eq!((&choice["text"], &choice["trace"][2]["decided_by"]), (&json!("aa</think>"), &json!("forced")));
    assert_eq!(
        thinking_model().serve(&[]).text(&json!({ "prompt": HEADER, "thinking_token_budget": 1 })),
        "<think>\nI see</think>\n\nThere are about 7 in all"
    );
}

#[test]
fn a_grammar_starts_after_the_thinking_or_at_once() {
    let server = thinking_model().serve(&[]);
    let text = |prompt: &str, fields| {
        server.text(&with(&json!({ "prompt": prompt, "temperature": 0, "guided_choice": ["yes"] }), fields))
    };
    assert_eq!(text(HEADER, json!({})), "<think>\nI see 7 stars\n</think>\n\nyes");
    assert_eq!(text(&format!("{HEADER}<think></think>\n\n"), json!({})), "yes");
    assert_eq!(text("no header\n", json!({})), "yes");
    let newlines = json!({ "logit_bias": { server.id("\n").to_string(): 100 } });
    assert_eq!(text(&format!("{HEADER}<think></think>"), newlines), "\n\n\n\nyes");
    let biased_to_eos = json!({ "logit_bias": { "2": 100 }, "thinking_token_budget": 2 });
    assert_eq!(text(HEADER, biased_to_eos), "<think>\nI see 7</think>\n\nyes");
}

#[test]
fn chat_splits_reasoning_from_the_answer_and_stops_only_in_the_answer() {
    let server = thinking_model().serve(&[]);
    for (fields, reasoning, content) in [
        (json!({}), "I see 7 stars", "There are about 7 in all"),
        (json!({ "stop": ["7"] }), "I see 7 stars", "There are about "),
        (json!({ "max_tokens": 3 }), "I see 7", ""),
        (json!({ "thinking_token_budget": 1 }), "I see", "There are about 7 in all"),
        (json!({ "guided_json": { "const": 5 } }), "I see 7 stars", "5"),
        (json!({ "guided_regex": "no", "enable_thinking": false }), "", "no"),
        (json!({ "chat_template_kwargs": { "enable_thinking": false } }), "", "There are about 7 in all"),
        (json!({ "reasoning_effort": "none" }), "", "There are about 7 in all"),
    ] {
        let (whole, chunks) = ([server.ask(CHAT, &question(fields.clone()))], server.stream(CHAT, &question(fields)));
        for (field, expected) in
            [("reasoning", reasoning), ("reasoning_content", reasoning), ("content", content), ("role", "assistant")]
        {
            assert_eq!(joined(&whole, &format!("/choices/0/message/{field}")), expected);
            assert_eq!(joined(&chunks, &format!("/choices/0/delta/{field}")), expected);
        }
    }
    assert_eq!(server.text(&json!({ "prompt": HEADER, "stop": "7" })), "<think>\nI see ");
}

#[test]
fn the_config_sets_the_budget_and_template_name_of_each_reasoning_effort() {
    let config = "[reasoning]\nbudgets = { low = 1 }\ntemplate_names = { high = \"xhigh\" }";
    let template = fixture("templates/element_calls.jinja");
    let flags = [
        "--chat-template",
        template.to_str().unwrap(),
        "--default-chat-template-kwargs",
        r#"{"enable_thinking": true}"#,
    ];
    let server = thinking_model().serve_with_config(config, &flags);
    let reasoning = |fields| server.ask(CHAT, &question(fields))["choices"][0]["message"]["reasoning"].take();
    assert_eq!(reasoning(json!({})), "I see 7 stars");
    assert_eq!(reasoning(json!({ "reasoning_effort": "low" })), "I see");
    assert_eq!(reasoning(json!({ "reasoning_effort": "low", "thinking_token_budget": 2 })), "I see 7");
    let prompt = |fields| crate::chat::prompt_text(&server, &question(fields));
    assert!(
        prompt(json!({})).ends_with("<think>")
            && prompt(json!({ "reasoning_effort": "high" })).starts_with("effort xhigh")
    );
    assert_eq!(prompt(json!({ "reasoning_effort": "none" })), format!("<|im_start|>user\ncount<|im_end|>\n{HEADER}"));
    server.refusal(CHAT, &question(json!({ "reasoning_effort": "extreme" })), "reasoning_effort");
}
