//! Structured output in every request format. The model is random, so only the grammar can make its output valid.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

/// The texts of the choices that finished with `stop`. Asserts that at least half of them did.
#[track_caller]
fn outputs(server: &Server, fields: Value) -> HashSet<String> {
    let answer = server.ask(
        COMPLETIONS,
        &with(&json!({ "prompt": "x", "n": 48, "seed": 1, "max_tokens": 400, "temperature": 5 }), fields),
    );
    let finished: Vec<_> = list(&answer["choices"]).iter().filter(|choice| choice["finish_reason"] == "stop").collect();
    assert!(finished.len() >= 24, "{answer}");
    finished.iter().map(|choice| choice["text"].as_str().unwrap().into()).collect()
}

#[test]
fn a_finite_grammar_generates_exactly_its_language() {
    let server = Server::start(fixture("qwen3"), &[]);
    for (kind, grammar, language) in [
        ("regex", json!(r"a/(b|\n)?"), &["a/", "a/b", "a/\n"][..]),
        ("regex", json!(""), &[""]),
        ("choice", json!(["yes", "yes\"\\ 🦜", ".*", "<think>"]), &["yes", "yes\"\\ 🦜", ".*", "<think>"]),
        ("grammar", json!("start: \"(\" DIGIT \")\"\nDIGIT: /[12]/"), &["(1)", "(2)"]),
        (
            "grammar",
            json!("# GBNF\nroot ::= my-word [!\\x3f]?\nmy-word ::= \"a\\tb\" |\n  \"é\"{2}"),
            &["a\tb", "a\tb!", "a\tb?", "éé", "éé!", "éé?"],
        ),
        ("grammar", json!(r#"root ::= ("ab" | "a" "bc" | ) [^\x00-,.-\U0010FFFF]"#), &["ab-", "abc-", "-"]),
    ] {
        let expected: HashSet<String> = language.iter().map(|text| text.to_string()).collect();
        assert_eq!(outputs(&server, json!({ "structured_outputs": { kind: grammar } })), expected);
        assert_eq!(outputs(&server, json!({ format!("guided_{kind}"): grammar })), expected);
    }
}

#[test]
fn recursive_gbnf_nests() {
    let server = Server::start(fixture("qwen3"), &[]);
    let grammar = "root ::= item\nitem ::= \"[\" ws item \"]\" | [0-9]{1,2} ws\nws ::= \" \"?";
    let texts =
        outputs(&server, json!({ "guided_grammar": grammar, "logit_bias": { server.id("[").to_string(): 12 } }));
    assert!(texts.iter().all(|text| serde_json::from_str::<Value>(&text.replace('0', "1")).is_ok()), "{texts:?}");
    assert!(texts.iter().any(|text| text.ends_with("]]")));
}

#[test]
fn json_matches_its_schema_in_every_request_format_and_whitespace_is_bounded() {
    let server = Server::start(fixture("qwen3"), &[]);
    let schema = json!({
        "type": "object", "required": ["size", "kind"], "additionalProperties": false, "$defs": { "Kind": { "enum": ["cat", "dog"] } },
        "properties": { "size": { "type": "integer", "minimum": 3, "maximum": 5 }, "kind": { "$ref": "#/$defs/Kind" } },
    });
    for fields in [
        json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "pet", "schema": schema } } }),
        json!({ "structured_outputs": { "json": schema } }),
        json!({ "guided_json": schema.to_string(), "logit_bias": { server.id("\n").to_string(): 100 } }),
    ] {
        for text in outputs(&server, fields) {
            let pet: Value = serde_json::from_str(&text).unwrap();
            assert!(
                (3..=5).contains(&pet["size"].as_i64().unwrap())
                    && ["cat", "dog"].contains(&pet["kind"].as_str().unwrap())
            );
            assert!(!text.contains(&"\n".repeat(25)));
        }
    }
    let closing = json!({ server.id("\"").to_string(): 20, server.id("}").to_string(): 10 });
    for text in outputs(&server, json!({ "response_format": { "type": "json_object" }, "logit_bias": closing })) {
        assert!(serde_json::from_str::<Value>(&text).unwrap().is_object());
    }
}

#[test]
fn a_finished_grammar_stops_the_output_and_an_extendable_one_only_allows_eos() {
    let server = Table::constant(&[("<|im_end|>", 5.0), ("a", 4.0)]).serve(&[]);
    let outcome = |regex: &str, fields| {
        let choice = server
            .choice(&with(&json!({ "prompt": "x", "temperature": 0, "max_tokens": 6, "guided_regex": regex }), fields));
        json!([choice["text"], choice["finish_reason"]])
    };
    assert_eq!(outcome("aa", json!({ "min_tokens": 5, "ignore_eos": true })), json!(["aa", "stop"]));
    assert_eq!(outcome("aa+", json!({})), json!(["aa", "stop"]));
    assert_eq!(outcome("aa+", json!({ "min_tokens": 4 })), json!(["aaaa", "stop"]));
    assert_eq!(outcome("aa+", json!({ "ignore_eos": true })), json!(["aaaaaa", "length"]));
}

#[test]
fn a_grammar_that_cannot_be_enforced_is_refused() {
    let server = Server::start(fixture("qwen3"), &[]);
    let chain: String = (0..14_000).map(|rule| format!("r{rule}: \"a\" r{}\n", rule + 1)).collect();
    let optional_chain: String = (0..9000).map(|rule| format!("R{rule}: R{} \"a\"?\n", rule + 1)).collect();
    for (field, grammar, word) in [
        ("guided_json", json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        ("guided_json", json!({ "contains": { "type": "string" }, "x-guidance": { "lenient": true } }), "contains"),
        ("guided_json", json!({ "type": "string", "format": "telephone" }), "telephone"),
        ("guided_json", json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "nsatisfiable"),
        ("guided_json", json!({ "$ref": "#/$defs/missing" }), "missing"),
        ("guided_json", json!("{oops"), "JSON"),
        ("guided_json", json!(7), "object"),
        ("guided_json", json!({ "$ref": "#" }), "leads only to itself"),
        ("guided_regex", json!("(a"), "unclosed"),
        ("guided_regex", json!("a".repeat(300_000)), "too large"),
        ("guided_choice", json!([]), "at least one"),
        ("guided_grammar", json!("start: missing"), "missing"),
        ("guided_grammar", json!(format!("start: {}", "(".repeat(100_000))), ""),
        ("guided_grammar", json!(format!("start: r0\n{chain}")), ""),
        // A fast CPU reaches the size limit and a slow one the time limit. Both messages contain " too ".
        ("guided_grammar", json!(format!("start: R0\n{optional_chain}R9000: \"a\"")), " too "),
        ("guided_grammar", json!("root ::= missing"), "missing"),
        ("guided_grammar", json!("other ::= \"a\""), "root"),
        ("guided_grammar", json!("root ::= \"a\"\nb ::= [z-a]"), "line 2"),
        ("guided_grammar", json!(format!("root ::= {}", "(".repeat(100_000))), "deep"),
        ("guided_grammar", json!(format!("root ::= \"a\"{}", "?".repeat(100_000))), "deep"),
    ] {
        let message = server.refusal(COMPLETIONS, &json!({ "prompt": "x", field: grammar }), field);
        assert!(message.contains(word), "{message}");
    }
    for (fields, field) in [
        (json!({ "guided_regex": "a", "guided_choice": ["a"] }), "guided_choice"),
        (json!({ "structured_outputs": { "regexp": "a" } }), "structured_outputs.regexp"),
        (json!({ "response_format": { "type": "yaml" } }), "response_format.type"),
        (
            json!({ "response_format": { "type": "json_schema", "json_schema": {} } }),
            "response_format.json_schema.schema",
        ),
    ] {
        server.refusal(COMPLETIONS, &with(&json!({ "prompt": "x" }), fields), field);
    }
}
