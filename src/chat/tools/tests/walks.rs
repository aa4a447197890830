//! The grammar, as the sampler applies it.

use rand::prelude::*;
use serde_json::{Value, json};

use super::harness::{DIALECTS, EOS, Model, parse, tools, written};
use crate::chat::ToolChoice;
use crate::chat::tools::ToolDialect;

/// Tokens that let a random model reach the end of a value, and write some that are easy to misread.
const WORDS: [&str; 11] =
    ["\n</parameter>", "\",", "\"}", "None", "true", "\"None\"", "12", "<function=", "{\"name\"", "><", ">["];

fn parameters() -> Value {
    json!({
        "type": ["object", "null"],
        "$defs": { "Tree": { "type": "array", "maxItems": 2, "items": { "anyOf": [{ "const": 1 }, { "$ref": "#/$defs/Tree" }] } } },
        "properties": {
            "note": { "type": ["string", "null"] },
            "day": { "type": "string", "format": "date" },
            "size": { "anyOf": [{ "enum": ["10px", "None", "7"] }, { "type": "integer", "minimum": 1, "maximum": 11 }] },
            "tag": { "type": ["string", "null"], "minLength": 5, "maxLength": 6 },
            "tree": { "oneOf": [{ "$ref": "#/$defs/Tree" }, { "type": "string" }, { "type": "boolean" }] },
            "zip": { "allOf": [{ "type": "string" }, { "pattern": "^[0-9]{2}$" }] },
        },
        "required": ["size", "zip"],
    })
}

/// Checks arguments against [`parameters`].
fn is_valid(arguments: &Value) -> bool {
    fn is_tree(value: &Value) -> bool {
        value.as_array().is_some_and(|items| items.len() <= 2 && items.iter().all(|item| *item == 1 || is_tree(item)))
    }
    let fits = |(key, value): (&String, &Value)| match (key.as_str(), value.as_str()) {
        ("note", Some(_)) | ("tree", Some(_)) | ("size", Some("10px" | "None" | "7")) => true,
        ("note" | "tag", None) => value.is_null(),
        ("day", Some(day)) => day.parse::<jiff::civil::Date>().is_ok(),
        ("size", None) => value.as_i64().is_some_and(|size| (1..=11).contains(&size)),
        ("tag", Some(tag)) => (5..=6).contains(&tag.chars().count()),
        ("tree", None) => value.is_boolean() || is_tree(value),
        ("zip", Some(zip)) => zip.len() == 2 && zip.bytes().all(|digit| digit.is_ascii_digit()),
        _ => false,
    };
    ["size", "zip"].iter().all(|key| arguments.get(key).is_some()) && arguments.as_object().unwrap().iter().all(fits)
}

fn models() -> impl Iterator<Item = Model> {
    DIALECTS.into_iter().flat_map(|dialect| [true, false].map(|has_tokens| Model::new(dialect, has_tokens, &WORDS)))
}

#[test]
fn whatever_the_grammar_allows_parses_and_fits_the_schema() {
    let mut random = StdRng::seed_from_u64(1);
    for model in models() {
        let example = written(&tools(model.dialect, &parameters(), ToolChoice::Auto), &[json!({ "size": 1 })]);
        let answer = json!({ "guided_json": { "const": { "name": "f", "size": 3 } } });
        for (choice, fields) in
            [(ToolChoice::Required, json!({})), (ToolChoice::Auto, json!({})), (ToolChoice::Auto, answer)]
        {
            let is_free = choice == ToolChoice::Auto && fields == json!({});
            let (request, mut calls) = (model.request(&parameters(), choice, fields), 0);
            for attempt in 0..8 {
                // The model follows an example for a while, so that it gets into a call.
                let longest = example.find("size").unwrap();
                let lead = &example.as_bytes()[..if attempt < 3 { longest } else { random.random_range(0..longest) }];
                let row = |output: &[u8]| {
                    let rest = lead.strip_prefix(output).unwrap_or_default();
                    let mut logit = |(id, bytes): (u32, &[u8])| match id {
                        _ if rest.starts_with(bytes) => 9.0 + bytes.len() as f32,
                        ..EOS => -9.0,
                        EOS | 326.. => 1.1 * random.random::<f32>(),
                        _ => random.random::<f32>(),
                    };
                    model.context.tokens().map(&mut logit).collect()
                };
                let (output, is_complete) = model.generate(&request, 400, row);
                let parsed = parse(request.parser.clone(), [&*output]);
                for (name, arguments) in &parsed.calls {
                    assert!(
                        if name == "f" { is_valid(arguments) } else { *arguments == json!({}) },
                        "{arguments} {output:?}"
                    );
                }
                let is_answer =
                    parsed.text.parse::<Value>().is_ok_and(|text| text == json!({ "name": "f", "size": 3 }));
                let is_calls = parsed.text.is_empty() && !parsed.calls.is_empty();
                assert!(!is_complete || (parsed.cut_off.is_none() && (is_free || is_calls || is_answer)), "{output:?}");
                calls += parsed.calls.len();
            }
            assert!(calls > 0, "{:?}", model.dialect);
        }
    }
}

#[test]
fn the_grammar_allows_the_calls_that_prompts_have_in_any_order() {
    let valid = [
        json!({ "zip": "07", "size": "7", "note": "None", "day": "2024-02-29" }),
        json!({ "tree": [1, [1]], "tag": null, "size": 10, "note": "a\n</parameter>\n</tool_call>\"}]", "zip": "12" }),
        json!({ "size": "10px", "tree": "[1]", "zip": "00", "tag": "None!", "note": "" }),
    ];
    let invalid = [json!({ "size": 1 }), json!({ "size": 12, "zip": "12" }), json!({ "size": 1, "zip": "12", "x": 1 })];
    for model in models() {
        let tools = tools(model.dialect, &parameters(), ToolChoice::Auto);
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let request = model.request(&parameters(), choice, json!({}));
            let output = written(&tools, &valid);
            assert!(model.allows(&request, &output), "{output}");
            let parsed = parse(request.parser.clone(), [&*output]).calls.into_iter();
            assert!(parsed.map(|(_, arguments)| arguments).eq(valid.clone()), "{output}");
            for output in invalid.chunks(1).map(|call| written(&tools, call)) {
                assert!(!model.allows(&request, &output), "{output}");
            }
        }
    }
}

#[test]
fn a_mention_stays_text_and_no_call_escapes_behind_it() {
    for model in models() {
        let request = model.request(&parameters(), ToolChoice::Auto, json!({}));
        let tag = model.dialect.open().unwrap_or(r#"{"name": "f"}"#);
        let close = model.dialect.close().unwrap_or_default();
        for text in [format!("Use {tag} tags"), format!("{tag}{close}."), format!("It is {tag}")] {
            assert!(model.allows(&request, &text), "{text}");
            assert_eq!(parse(request.parser.clone(), [&*text]).text, text);
        }
        let invalid = written(&tools(model.dialect, &parameters(), ToolChoice::Auto), &[json!({})]);
        assert!(!model.allows(&request, &format!("{}{invalid}", model.dialect.open().unwrap_or(" "))), "{invalid}");
    }
}

#[test]
fn an_answer_with_a_grammar_competes_with_calls_but_cannot_forge_one() {
    for model in models() {
        let tools = tools(model.dialect, &parameters(), ToolChoice::Auto);
        let [valid, invalid] = [json!({ "size": 1, "zip": "12" }), json!({})].map(|call| written(&tools, &[call]));
        for (fields, answers) in [
            (json!({ "response_format": { "type": "json_object" } }), [r#"{"name": "f", "age": 3}"#, r#"{ "n": 1}"#]),
            (json!({ "guided_regex": "(?s:.{0,9000})" }), ["<to [T {\"name", "See <tool_call>"]),
            (json!({ "guided_choice": ["a", "ab", "{"] }), ["ab", "{"]),
        ] {
            let request = model.request(&parameters(), ToolChoice::Auto, fields);
            assert!(model.allows(&request, &valid) && !model.allows(&request, &invalid), "{valid} {answers:?}");
            for answer in answers {
                assert!(model.allows(&request, answer), "{answer}");
                assert_eq!(parse(request.parser.clone(), [answer]).text, answer);
            }
        }
    }
}

#[test]
fn the_root_may_be_a_reference_a_union_a_record_or_large() {
    let node = json!({ "properties": { "id": { "type": "string" }, "next": { "$ref": "#" } }, "required": ["id"] });
    let variant = |kind: &str| json!({ "properties": { "kind": { "const": kind }, "id": { "type": kind } } });
    let id = |mut schema: Value| {
        schema.as_object_mut().unwrap().entry("type").or_insert("string".into());
        json!({ "properties": { "id": schema } })
    };
    let many = Value::from_iter((0..70).map(|index| (format!("p{index}"), json!({ "type": "boolean" }))));
    let cases = [
        (
            json!({ "$ref": "#/definitions/a", "definitions": { "a": node } }),
            json!({ "id": "1", "next": { "id": "2" } }),
        ),
        (json!({ "allOf": [node, variant("string")] }), json!({ "kind": "string", "id": "1" })),
        (json!({ "anyOf": [variant("integer"), variant("string")] }), json!({ "kind": "string", "id": "1" })),
        (json!({ "anyOf": [variant("string"), variant("integer")] }), json!({ "kind": "integer", "id": 1 })),
        (json!({ "anyOf": [variant("string"), variant("integer")] }), json!({ "id": 1, "kind": "integer" })),
        (
            json!({ "anyOf": [id(json!({ "pattern": "^[a-z]+$" })), id(json!({ "type": "integer" }))] }),
            json!({ "id": 1 }),
        ),
        (id(json!({ "minLength": 1 })), json!({ "id": "\"a b\" c" })),
        (id(json!({ "maxLength": 9000 })), json!({ "id": "\"a\"" })),
        (json!({ "additionalProperties": { "type": "string" } }), json!({ "a": "1", "b": "True" })),
        (json!({ "properties": many }), json!({ "p0": true, "p69": false })),
    ];
    for model in [ToolDialect::Hermes, ToolDialect::Xml].map(|dialect| Model::new(dialect, true, &[])) {
        for (parameters, arguments) in &cases {
            let request = model.request(parameters, ToolChoice::Required, json!({}));
            let output = written(&tools(model.dialect, parameters, ToolChoice::Auto), std::slice::from_ref(arguments));
            assert!(model.allows(&request, &output), "{output}");
            assert_eq!(parse(request.parser.clone(), [&*output]).calls, [("f".into(), arguments.clone())]);
        }
    }
}

#[test]
fn the_smaller_grammar_of_a_strict_tool_holds_it_as_well() {
    for model in [ToolDialect::Hermes, ToolDialect::Xml].map(|dialect| Model::new(dialect, true, &WORDS)) {
        let request = model.requests(&parameters(), ToolChoice::Required, json!({})).nth(1).unwrap();
        let tools = tools(model.dialect, &parameters(), ToolChoice::Auto);
        // Here a string with a pattern needs its quotes in XML too.
        let call =
            |tag: &str| written(&tools, &[json!({ "size": 1, "tag": tag, "zip": "12" })]).replace("\n12", "\n\"12\"");
        assert!(model.allows(&request, &call("seven")) && !model.allows(&request, &call("one")));
    }
}
