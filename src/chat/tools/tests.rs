use std::sync::Arc;

use proptest::prelude::*;

use super::*;

fn tools(dialect: ToolDialect, choice: &str) -> Arc<Tools> {
    let properties = json!({
        "text": { "type": "string" },
        "count": { "type": "integer" },
        "flag": { "type": "boolean" },
        "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "code": { "$ref": "#/$defs/Code" },
        "list": { "type": "array" },
    });
    let parameters =
        json!({ "properties": properties, "$defs": { "Code": { "type": "string", "pattern": "^[0-9]+$" } } });
    let definition = json!({ "type": "function", "function": { "name": "f", "parameters": parameters } });
    let mut fields = serde_json::from_value(json!({ "tool_choice": choice })).unwrap();
    Arc::new(Tools::take(&mut fields, &[definition], Some(dialect)).unwrap())
}

/// Streams `pieces` through the parser, and returns the content and each call's name and arguments.
fn parse(tools: &Arc<Tools>, pieces: &[String]) -> (String, Vec<(String, String)>) {
    let mut parser = ToolCallParser::new(Arc::clone(tools));
    let (mut content, mut calls) = (String::new(), Vec::<(String, String)>::new());
    for (index, piece) in pieces.iter().enumerate() {
        let parsed = parser.push(piece, index + 1 == pieces.len());
        content += &parsed.content;
        for ToolCallDelta { index, name, arguments } in parsed.calls {
            calls.extend(name.map(|name| (name, String::new())));
            assert_eq!(index + 1, calls.len(), "a name comes once, first, and indexes have no gaps");
            calls[index].1 += &arguments;
        }
    }
    (content, calls)
}

fn split(text: &str, lengths: &[usize]) -> Vec<String> {
    let mut characters = text.chars();
    let mut pieces: Vec<String> = Vec::new();
    for &length in lengths.iter().cycle().take(text.len()) {
        pieces.push(characters.by_ref().take(length).collect());
    }
    pieces.push(characters.collect());
    pieces
}

#[track_caller]
fn expect(dialect: ToolDialect, choice: &str, text: &str, content: &str, arguments: &[&str]) {
    let expected = (content.to_owned(), arguments.iter().map(|text| ("f".to_owned(), text.to_string())).collect());
    for lengths in [&[1][..], &[3, 1, 7], &[1000]] {
        assert_eq!(parse(&tools(dialect, choice), &split(text, lengths)), expected);
    }
}

#[test]
fn json_calls() {
    let call = |arguments: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let tricky = r#"{"text": "}\"</tool_call>🦜", "count": 123456789012345678901234567890}"#;
    for choice in ["auto", "required"] {
        expect(ToolDialect::Json, choice, &format!("{}\n{}", call(tricky), call("{}")), "", &[tricky, "{}"]);
    }
    expect(ToolDialect::Json, "auto", &format!("One moment.\n{}\nDone. ", call("{}")), "One moment.Done. ", &["{}"]);
    expect(
        ToolDialect::Json,
        "auto",
        r#"<tool_call>{"arguments": "{\"count\": 1}", "name": "f"}"#,
        "",
        &[r#"{"count": 1}"#],
    );
    expect(ToolDialect::Json, "auto", r#"<tool_call>{"name": "f"}</tool_call>"#, "", &["{}"]);
    expect(
        ToolDialect::Json,
        "required",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"cut",
        "",
        &[r#"{"text": "cut"#],
    );
    expect(ToolDialect::Json, "none", &call("{}"), &call("{}"), &[]);
    for broken in [call(r#"{"a": oops}"#), call("[1]"), call(r#"{"a": "open"#), "a <tool_call> b <tool_c".into()] {
        expect(ToolDialect::Json, "auto", &broken, &broken, &[]);
    }
    expect(ToolDialect::Json, "auto", &format!("{}\n{}", call("{"), call("{}")), &call("{"), &["{}"]);
}

#[test]
fn xml_calls_are_typed_by_the_schema() {
    let call = |parameters: &[(&str, &str)]| {
        let elements: String =
            parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
        format!("<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>")
    };
    let all = call(&[
        ("text", "\n12\n</param\n"),
        ("count", "12"),
        ("flag", "True"),
        ("note", "None"),
        ("list", "[1, null]"),
    ]);
    let expected = r#"{"text": "\n12\n</param\n", "count": 12, "flag": true, "note": null, "list": [1, null]}"#;
    for choice in ["auto", "required"] {
        expect(ToolDialect::Xml, choice, &format!("{all}\n{}", call(&[])), "", &[expected, "{}"]);
        expect(
            ToolDialect::Xml,
            choice,
            &call(&[("text", ""), ("flag", "false"), ("note", "7")]),
            "",
            &[r#"{"text": "", "flag": false, "note": "7"}"#],
        );
    }
    expect(
        ToolDialect::Xml,
        "auto",
        &call(&[("code", "123"), ("count", "many")]),
        "",
        &[r#"{"code": "123", "count": "many"}"#],
    );
    expect(ToolDialect::Xml, "required", &call(&[("code", r#""123""#)]), "", &[r#"{"code": "123"}"#]);
    let broken = "<tool_call>\n<function=f>\n<parameter=text>\nno end\n</function>\n</tool_call>";
    expect(ToolDialect::Xml, "auto", broken, broken, &[]);
}

const FRAGMENTS: [&str; 22] = [
    "<tool_call>",
    "</tool_call>",
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {",
    "}}\n</tool_call>",
    "<tool_call>\n<function=f>\n",
    "</function>\n</tool_call>",
    "<parameter=text>\n",
    "<parameter=count>\n",
    "\n</parameter>\n",
    "</parameter>",
    "\"a\": 1",
    "{",
    "}",
    "\"",
    "\\",
    "<",
    ">",
    "\n",
    " ",
    "é🦜",
    "7",
    "None",
];

proptest! {
    #![proptest_config(crate::testing::cases(20_000))]

    #[test]
    fn the_result_does_not_depend_on_chunk_boundaries(
        fragments in prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 0..10),
        lengths in prop::collection::vec(1..9usize, 1..5),
        dialect in prop::sample::select(&[ToolDialect::Json, ToolDialect::Xml][..]),
    ) {
        let text = fragments.concat();
        let auto = tools(dialect, "auto");
        let (content, calls) = parse(&auto, std::slice::from_ref(&text));
        prop_assert!(calls.iter().all(|(_, arguments)| serde_json::from_str::<Value>(arguments).unwrap().is_object()));
        prop_assert!(!calls.is_empty() || content == text, "text was lost");
        prop_assert_eq!(parse(&auto, &split(&text, &lengths)), (content, calls));
        // This text was not generated under a grammar, so only the order of the deltas is checked, by `parse`.
        parse(&tools(dialect, "required"), &split(&text, &lengths));
    }
}
