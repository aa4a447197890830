//! The parser, and the text that prompts have for calls.

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::harness::{DIALECTS, Parsed, parse, tools, written};
use crate::chat::tools::{ToolCallParser, ToolDialect, Tools};
use crate::chat::{Event, ToolChoice};

fn parameters() -> Value {
    json!({
        "$defs": { "Code": { "type": "string", "pattern": "^[0-9]+$" }, "Count": { "type": "integer", "maximum": 99 } },
        "properties": {
            "text": { "type": "string" },
            "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
            "mixed": { "oneOf": [{ "type": ["string", "array", "boolean"] }, { "$ref": "#/$defs/Count" }] },
            "code": { "allOf": [{ "$ref": "#/$defs/Code" }, { "minLength": 1 }] },
            "any": {},
        },
        "additionalProperties": { "type": "number" },
    })
}

fn auto(dialect: ToolDialect) -> Arc<Tools> {
    tools(dialect, &parameters(), ToolChoice::Auto).into()
}

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

#[track_caller]
fn expect(dialect: ToolDialect, output: &str, text: &str, arguments: &[Value]) {
    let calls = arguments.iter().map(|arguments| ("f".to_owned(), arguments.clone())).collect();
    let expected = Parsed { text: text.into(), calls, cut_off: None };
    assert_eq!(parse(ToolCallParser::new(auto(dialect)), characters(output)), expected, "{output}");
}

#[test]
fn calls_are_read_as_each_family_writes_them() {
    use ToolDialect::*;
    let (one, two) = ([json!({ "n": 1 })], [json!({ "n": 1 }), json!({})]);
    let (first, second) = (r#"{"name": "f", "arguments": {"n": 1}}"#, r#"{"name":"f","arguments":{}}"#);
    expect(
        Hermes,
        &format!("So:\n<tool_call>\n{first}\n</tool_call>\n<tool_call>{second}</tool_call> ."),
        "So:.",
        &two,
    );
    expect(SmolLm2, &format!("<tool_call>[{first}, {second}]</tool_call>"), "", &two);
    expect(Granite, &format!("<|tool_call|>[{first}] Done."), "Done.", &one);
    expect(Granite, &format!("<tool_call>[\n  {first}\n]"), "", &one);
    let with_id = r#"{"name": "f", "arguments": {"n": 1}, "id": "a1B2c3D4e"}"#;
    expect(Mistral, &format!("[TOOL_CALLS] [{with_id}, {second}]"), "", &two);
    expect(MistralArgs, r#"[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}"#, "", &two);
    let llama = r#"{"type": "function", "name": "f", "parameters": {"n": 1}}"#;
    expect(Llama3, &format!("<|python_tag|>{llama}; {second}"), "", &two);
    for text in [&format!("Write {llama}"), r#"{"name": "f", "age": 3}"#, r#"{"name": "g", "parameters": {}}"#] {
        expect(Llama3, text, text, &[]);
    }
    let text = r#"Use <tool_call> or <tool_call></tool_call>, <tool_call>{"name": "g"} and <tool_c"#;
    [Hermes, Xml, SmolLm2].into_iter().for_each(|dialect| expect(dialect, text, text, &[]));
}

#[test]
fn xml_values_get_the_types_that_their_schemas_allow() {
    let call = |pairs: &[(&str, &str)]| {
        let element = |(key, text): &(&str, &str)| format!("<parameter={key}>\n{text}\n</parameter>\n");
        format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", String::from_iter(pairs.iter().map(element)))
    };
    for (key, text, value) in [
        ("text", "\n12\n</param\n", json!("\n12\n</param\n")),
        ("text", "None", json!("None")),
        ("text", r#""a""#, json!(r#""a""#)),
        ("text", r#""a\n</parameter>""#, json!("a\n</parameter>")),
        ("note", "None", json!(null)),
        ("note", "null", json!(null)),
        ("note", r#""None""#, json!("None")),
        ("note", "1234567", json!("1234567")),
        ("mixed", "12", json!(12)),
        ("mixed", "120", json!("120")),
        ("mixed", "1.5", json!("1.5")),
        ("mixed", "True", json!(true)),
        ("mixed", "[1, null]", json!([1, null])),
        ("mixed", "{}", json!("{}")),
        ("code", "007", json!("007")),
        ("code", r#""123""#, json!("123")),
        ("any", "1234567", json!(1234567)),
        ("any", "1234567 Main St", json!("1234567 Main St")),
        ("other", "2.5", json!(2.5)),
    ] {
        expect(ToolDialect::Xml, &call(&[(key, text)]), "", &[json!({ key: value })]);
    }
    let variant = |kind: &str| json!({ "properties": { "kind": { "const": kind }, "id": { "type": kind } } });
    let union = json!({ "anyOf": [variant("integer"), variant("string")] });
    let parser = ToolCallParser::new(tools(ToolDialect::Xml, &union, ToolChoice::Auto).into());
    for (kind, id) in [("integer", json!(12)), ("string", json!("12"))] {
        let parsed = parse(parser.clone(), [&*call(&[("id", "12"), ("kind", kind)])]);
        assert_eq!(parsed.calls[0].1, json!({ "id": id, "kind": kind }));
    }
}

#[test]
fn arguments_stream_and_a_call_that_is_cut_off_has_no_end() {
    for dialect in DIALECTS {
        let output = written(&auto(dialect), &[json!({ "n": 1, "text": "a long text" })]);
        let (start, mut events) = (&output[..output.find(" text").unwrap()], Vec::new());
        ToolCallParser::new(auto(dialect)).push(start, &mut events);
        let arguments = r#"{"n": 1, "text": "a long"#;
        assert_eq!(events, [Event::CallStart("f".into()), Event::Arguments(arguments.into())]);
        assert_eq!(parse(ToolCallParser::new(auto(dialect)), [start]).cut_off.unwrap(), arguments);
        let draft = parse(ToolCallParser::for_thinking(auto(dialect)), [start]);
        assert_eq!(draft, Parsed { text: start.into(), ..Parsed::default() });
    }
}

#[test]
fn only_whole_and_valid_drafts_are_calls() {
    for dialect in DIALECTS {
        let good = written(&auto(dialect), &[json!({ "n": 1 })]);
        let bad = good.replace(": 1", ": oops").replace("<parameter", "<oops");
        let parsed = parse(ToolCallParser::for_thinking(auto(dialect)), characters(&format!("Say {bad} or {good}")));
        assert_eq!((parsed.text, parsed.calls), (format!("Say {bad} or"), vec![("f".into(), json!({ "n": 1 }))]));
    }
}

#[test]
fn dialects_are_told_from_formats_with_the_same_tags() {
    let glm = "<tool_call>{{ call.name }}<arg_key>{{ key }}</arg_key>{{ tool.function | tojson }}</tool_call>";
    let functionary = r#"<|start_header_id|>ipython "parameters": <function={{ name }}>{{ arguments }}</function>"#;
    for source in [glm, functionary, "<tool_call>{{ call.name }}({{ arguments }})", "<|tool_call|>", "SmolLM"] {
        assert_eq!(ToolDialect::of_template(source), None, "{source}");
    }
    let qwen = r#"{{ "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>" }}"#;
    assert_eq!(ToolDialect::of_template(qwen), Some(ToolDialect::Hermes));
}

/// Pieces of every dialect's markup, and texts that look like other values.
const FRAGMENTS: &str = "<tool_call>¦</tool_call>¦[TOOL_CALLS]¦<|tool_call|>¦<|python_tag|>¦f[ARGS]¦<function=f>¦\
    </function>¦{\"name\": \"f\", \"arguments\": ¦<parameter=note>\n¦\n</parameter>¦</parameter>¦{¦}¦[¦]¦\"¦\\¦,¦;¦<¦\n¦ ¦\
    é🦜¦7¦None¦true¦\"None\"";

fn text(most_fragments: usize) -> impl Strategy<Value = String> {
    let fragment = prop::sample::select(Vec::from_iter(FRAGMENTS.split('¦')));
    prop::collection::vec(fragment, 0..=most_fragments).prop_map(|fragments| fragments.concat())
}

fn arguments() -> impl Strategy<Value = Value> {
    let string = || text(3).prop_map(Value::from);
    let list = text(2).prop_map(|text| json!([text, null, { "a": 1.5 }]));
    let mixed =
        prop_oneof![string(), list, any::<bool>().prop_map(Value::from), (-9..99).prop_map(Value::from)].boxed();
    let members = vec![
        string().prop_map(|value| ("text", value)).boxed(),
        prop_oneof![string(), Just(Value::Null)].prop_map(|value| ("note", value)).boxed(),
        mixed.clone().prop_map(|value| ("mixed", value)).boxed(),
        mixed.prop_map(|value| ("any", value)).boxed(),
        (0..999).prop_map(|number| ("code", format!("{number:02}").into())).boxed(),
        (-1e9..1e9).prop_map(|number: f64| ("other", number.into())).boxed(),
    ];
    (members.prop_shuffle(), 0..=6usize).prop_map(|(members, count)| members.into_iter().take(count).collect())
}

proptest! {
    #![proptest_config(crate::testing::cases(200))]

    #[test]
    fn written_calls_are_parsed_back_at_every_split(calls in prop::collection::vec(arguments(), 1..3), index in 0..14usize) {
        // Half of the cases go to the dialect that has the most ways to fail.
        let tools = auto(*DIALECTS.get(index).unwrap_or(&ToolDialect::Xml));
        let (output, parser) = (written(&tools, &calls), ToolCallParser::new(Arc::clone(&tools)));
        let expected = Parsed { calls: calls.into_iter().map(|call| ("f".into(), call)).collect(), ..Parsed::default() };
        prop_assert_eq!(&parse(parser.clone(), characters(&output)), &expected, "{}", output);
        prop_assert_eq!(&parse(ToolCallParser::for_thinking(tools), [&*output]), &expected, "{}", output);
        for (at, _) in output.char_indices().filter(|_| output.len() < 150) {
            prop_assert_eq!(&parse(parser.clone(), [&output[..at], &output[at..]]), &expected);
        }
    }

    #[test]
    fn any_text_gives_one_result_and_is_not_lost(outputs in prop::collection::vec(text(9), 30), index in 0..7usize) {
        let tools = auto(DIALECTS[index]);
        for output in &outputs {
            for parser in [ToolCallParser::new(Arc::clone(&tools)), ToolCallParser::for_thinking(Arc::clone(&tools))] {
                let whole = parse(parser.clone(), [&**output]);
                // A call that is cut off before its name leaves nothing.
                let is_lost = |rest: &str| !rest.is_empty() && !tools.dialect.markers().iter().any(|tag| rest.starts_with(tag));
                let has_all_text = output.strip_prefix(&whole.text).is_some_and(|rest| !is_lost(rest));
                prop_assert!(!whole.calls.is_empty() || whole.cut_off.is_some() || has_all_text);
                prop_assert_eq!(parse(parser, characters(output)), whole);
            }
        }
    }
}
