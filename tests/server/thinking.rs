//! Output phases, `thinking_token_budget`, `min_thinking_tokens`, and reasoning content in chat.

use serde_json::{Value, json};

use crate::chat::with_template;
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

/// Returns the reasoning and the content, and asserts that a stream gives the same.
#[track_caller]
fn parts(server: &Server, fields: Value) -> [String; 2] {
    let (whole, chunks) = ([server.ask(CHAT, &question(fields.clone()))], server.stream(CHAT, &question(fields)));
    ["reasoning", "content"].map(|field| {
        let text = joined(&whole, &format!("/choices/0/message/{field}"));
        assert_eq!(joined(&chunks, &format!("/choices/0/delta/{field}")), text);
        text
    })
}

fn without_tag_tokens(table: Table) -> Table {
    table.rename_token("<think>", "<a1>").rename_token("</think>", "<a2>")
}

#[test]
fn thinking_that_the_template_opens_is_reasoning_after_any_header() {
    let tokens = Table::script(&["I see", " 7", "</think>", "\n\n", "yes", "!"]);
    // The closing tag takes three tokens, of which the first starts before it and the last goes on after it.
    let spelled = without_tag_tokens(Table::script(&["I see", " 7</", "thin", "k>\n\n", "yes", "!"]))
        .after("k>", &[("yes", 30.0)]);
    for (table, header) in [(&tokens, "<｜Assistant｜>"), (&tokens, "### Reply: "), (&spelled, "Reply:"), (&tokens, "")]
    {
        let template =
            format!("{{{{ messages[0].content }}}}{{% if add_generation_prompt %}}{header}<think> {{% endif %}}");
        let server = with_template(&template, |flags| table.serve(flags));
        assert_eq!(parts(&server, json!({})), ["I see 7", "yes!"]);
        assert_eq!(parts(&server, json!({ "guided_choice": ["yes", "no"], "stop": "7" })), ["I see 7", "yes"]);
        let [reasoning, content] = parts(&server, json!({ "thinking_token_budget": 1, "guided_choice": ["no"] }));
        assert_eq!([reasoning, content], ["I see", "no"]);
        let [reasoning, content] = parts(&server, json!({ "min_thinking_tokens": 6, "max_tokens": 6 }));
        assert!(reasoning.starts_with("I see 7") && content.is_empty(), "{reasoning}|{content}");
    }
}

#[test]
fn thinking_opens_only_at_the_start_of_a_turn() {
    let mention = Table::script(&["Write `", "<think>", "` to begin."]).serve(&[]);
    assert_eq!(parts(&mention, json!({})), ["", "Write `<think>` to begin."]);
    assert_eq!(parts(&mention, json!({ "guided_regex": "W.*[.]" })), ["", "Write `<think>` to begin."]);
    let after_space = Table::script(&["\n\n", "<think>", "a", "</think>", "b"]).serve(&[]);
    assert_eq!(parts(&after_space, json!({})), ["a", "\n\nb"]);
    let twice = Table::script(&["<think>", "a", "</think>", "b"]).after("b", &[("<think>", 30.0)]).serve(&[]);
    assert_eq!(parts(&twice, json!({ "max_tokens": 8 })), ["a", "b<think>a</think>b"]);

    let template = "{# <think> #}{{ messages[0].content }}{% if add_generation_prompt %} Reply:{% endif %}";
    for (pieces, expected) in [
        (&["<th", "ink>a", " b</think", ">c", "d"][..], ["a b", "cd"]),
        (&["<th", "ere>", "<thin", "k>"], ["", "<there><think>"]),
        (&["<th"], ["", "<th"]),
    ] {
        let server = with_template(template, |flags| without_tag_tokens(Table::script(pieces)).serve(flags));
        assert_eq!(parts(&server, json!({})), expected);
    }
}

#[test]
fn thinking_that_a_message_has_begun_goes_on() {
    // Like Qwen's templates, this one puts an empty block before the last message.
    let turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
                 {{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<|im_end|>{% endfor %}";
    let begun = "<think>Not <|im_start|>assistant\nI see";
    let messages = json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": begun }]);
    let fields = json!({ "messages": messages, "continue_final_message": true });
    for ending in ["", "<think>\n", "<think>\n\n</think>\n\n"] {
        let template = format!("{turns}{{% if add_generation_prompt %}}{HEADER}{ending}{{% endif %}}");
        let server = with_template(&template, |flags| thinking_model().serve(flags));
        assert_eq!(crate::chat::prompt_text(&server, &fields), format!("<|im_start|>user\na<|im_end|>{HEADER}{begun}"));
        assert_eq!(parts(&server, fields.clone()), ["7 stars", "There are about 7 in all"]);
    }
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
