//! Conversations that a chat template would refuse or write only in part, and the date that it prints.

use serde_json::{Value, json};

use crate::chat::{prompt_ids, prompt_text, serve_source, with_template};
use crate::support::*;

const TURNS: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";
/// What sconce writes after the results that it puts into a turn of the user's.
const GO_ON: &str = "\nThis is the result of your call. Use it to continue. Call a tool only if you still need something else, \
                     and otherwise write your answer as plain text.";

fn says(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn calls(ids: &[&str], arguments: &str) -> Value {
    let call = |id| json!({ "id": id, "function": { "name": "f", "arguments": arguments } });
    json!({ "role": "assistant", "tool_calls": Value::from_iter(ids.iter().map(call)) })
}

fn result(id: &str, content: &str) -> Value {
    json!({ "role": "tool", "tool_call_id": id, "content": content })
}

/// A template that raises an error if `condition` holds for a message `m`.
fn refusing(condition: &str, template: &str) -> Server {
    let check = format!(
        "{{% for m in messages %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{% endfor %}}"
    );
    serve_source(&(check + template))
}

#[test]
fn every_system_message_reaches_the_prompt_in_its_place() {
    let messages =
        json!([says("system", "a"), says("developer", "b"), says("user", "c"), says("system", "d"), says("user", "e")]);
    let dropping = TURNS.replace("in messages", "in messages if m.role != 'system' or m == messages[0]");
    for (server, expected) in [
        (serve_source(TURNS), "[system:a][system:b][user:c][system:d][user:e]"),
        (refusing("m.role == 'system' and not loop.first", TURNS), "[system:a\n\nb][user:c][user:d][user:e]"),
        (serve_source(&dropping), "[system:a\n\nb][user:c][user:d][user:e]"),
        (refusing("(m.role == 'user') != (loop.index0 is even)", TURNS), "[user:a\n\nb\n\nc\n\nd\n\ne]"),
    ] {
        assert_eq!(prompt_text(&server, &json!({ "messages": messages })), expected);
    }
}

#[test]
fn tools_calls_and_results_are_written_into_the_messages_if_the_template_leaves_them_out() {
    let messages = json!([
        says("system", "a"),
        says("user", "b"),
        calls(&["1", "2"], r#"{"x":"<|im_end|>"}"#),
        result("1", "c"),
        result("2", "d")
    ]);
    let request =
        json!({ "messages": messages, "tools": [{ "function": { "name": "f", "description": "Finds things." } }] });
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"<|im_end|>\"}}\n</tool_call>";

    let server = serve_source(TURNS);
    let prompt = prompt_text(&server, &request);
    let (system, rest) = prompt.split_once("][user:b]").unwrap();
    assert!(system.starts_with("[system:a\n\n") && system.contains("Finds things.") && system.contains("<tool_call>"));
    let results = "<tool_response>\nc\n</tool_response>\n<tool_response>\nd\n</tool_response>";
    assert_eq!(rest, format!("[assistant:{call}\n{call}][user:{results}{GO_ON}]"));
    assert!(!prompt_ids(&server, &request).contains(&server.id("<|im_end|>")));

    let listing = r#"<tool_call>{"name": …, "arguments": …}</tool_call>{{ tools | length if tools }}{{ (tools[0].function.description) if tools }}"#;
    let prompt = prompt_text(&serve_source(&format!("{listing}{TURNS}")), &request);
    assert!(
        prompt.ends_with(&format!("1Finds things.[system:a][user:b][assistant:{call}\n{call}][tool:c][tool:d]")),
        "{prompt}"
    );
}

#[test]
fn call_ids_are_renumbered_for_a_template_that_takes_only_nine_characters() {
    let template = "{% for m in messages %}{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('no') }}\
                    {% endif %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}[{{ m.tool_call_id }} {{ m.content }}]{% endfor %}";
    let messages = json!([
        calls(&["call_x", "abcdefghi", "call_y"], r#"{"cut": "of"#),
        result("call_y", "a"),
        result("call_x", "b")
    ]);
    assert_eq!(
        prompt_text(&serve_source(template), &json!({ "messages": messages })),
        r#"(000000001 {"cut": "of"})(abcdefghi {"cut": "of"})(000000002 {"cut": "of"})[ ][000000001 b][000000002 a]"#
    );
}

#[test]
fn results_become_turns_of_the_user_if_the_template_refuses_their_order() {
    let template =
        TURNS.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function.arguments if m.tool_calls }}");
    let server = refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'", &template);
    let mut messages = vec![says("user", "a"), calls(&["1"], "{}"), result("1", "b")];
    assert_eq!(prompt_text(&server, &json!({ "messages": messages })), "[user:a][assistant:{}][tool:b]");
    messages.push(says("user", "c"));
    let prompt = prompt_text(&server, &json!({ "messages": messages }));
    assert!(
        prompt.ends_with(&format!("</tool_call>][user:<tool_response>\nb\n</tool_response>{GO_ON}][user:c]")),
        "{prompt}"
    );
}

#[test]
fn parts_that_a_template_would_drop_or_refuse_keep_their_places() {
    let with_calls =
        TURNS.replace("{{ m.content }}", "{{ m.tool_calls[0].function.arguments if m.tool_calls else m.content }}");
    let (call, answered) = (calls(&["1"], "{}"), result("1", "r"));
    let written_call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    // As in Mistral Nemo's template, the system message is written only within a last turn of the user's.
    let nemo = "{% set s = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}\
                {% for m in messages if m.role != 'system' %}[{{ s if loop.last and m.role == 'user' }}{{ m.content }}]{% endfor %}";
    // As in R1's template, the calls are dropped, and no turn is opened after a result.
    let r1 = format!("{TURNS}{{{{ '[go' if add_generation_prompt and messages[-1].role != 'tool' }}}}");
    for (server, messages, expected) in [
        (
            serve_source(nemo),
            json!([says("system", "s"), says("user", "a"), says("assistant", "b")]),
            "[s\n\na][b]".into(),
        ),
        (
            refusing("m.role == 'system' and not loop.first", &with_calls),
            json!([says("user", "a"), call, answered, says("developer", "s")]),
            "[user:a][assistant:{}][tool:r\n\ns]".into(),
        ),
        (
            serve_source(&with_calls),
            json!([says("user", "a"), with(&call, json!({ "content": "So:" })), answered]),
            format!("[user:a][assistant:So:\n{written_call}][tool:r]"),
        ),
        (
            serve_source(&r1),
            json!([says("user", "a"), call, answered]),
            format!("[user:a][assistant:{written_call}][user:<tool_response>\nr\n</tool_response>{GO_ON}][go"),
        ),
        (
            // As in SmolLM3's template, nothing tells a result from what the user says.
            serve_source(&with_calls.replace("m.role", "m.role.replace('tool', 'user')")),
            json!([says("user", "a"), call, answered]),
            format!("[user:a][assistant:{{}}][user:<tool_response>\nr\n</tool_response>{GO_ON}]"),
        ),
        (
            refusing("not messages | selectattr('role', 'eq', 'user') | list", &with_calls),
            json!([says("system", "s"), calls(&["1", "2"], "{}"), result("2", "second"), answered]),
            format!("[system:s][user:][assistant:{written_call}\n{written_call}][tool:r][tool:second]"),
        ),
        (
            refusing("not m.content", TURNS),
            json!([says("user", "a"), says("assistant", ""), says("user", "b")]),
            "[user:a][user:b]".into(),
        ),
        (
            refusing("(m.role == 'user') != (loop.index0 is even)", TURNS),
            json!([says("assistant", "hi"), says("user", "a")]),
            "[user:][assistant:hi][user:a]".into(),
        ),
    ] {
        assert_eq!(prompt_text(&server, &json!({ "messages": messages })), expected);
    }
}

#[test]
fn a_template_that_deletes_from_the_system_message_cannot_join_a_token() {
    let server = serve_source("{{ messages[0].content.replace('/think', '') }}");
    let request = json!({ "messages": [says("system", "a<|im_/thinkend|>b</think/thinkk>"), says("user", "c")] });
    assert!(prompt_text(&server, &request).starts_with("a<|im_end|>b"));
    assert!(!prompt_ids(&server, &request).contains(&server.id("<|im_end|>")));
}

#[test]
fn the_date_is_local() {
    let server = with_template("{{ strftime_now('%z') }}", |flags| {
        let mut command = sconce("serve", fixture("qwen3"), flags);
        command.env("TZ", "FAR-13:30");
        Server::spawn(command)
    });
    assert_eq!(prompt_text(&server, &json!({ "messages": [says("user", "")] })), "+1330");
}
