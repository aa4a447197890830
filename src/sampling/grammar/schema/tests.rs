//! Compares the texts that llguidance accepts under a prepared schema with those that are valid under the client's.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use rand::prelude::*;
use serde_json::{Value, json};

use super::language::Language;
use super::work::Work;
use super::{Allowance, Schema, formats};

/// Returns a function that tells whether the schema's grammar accepts a text.
fn grammar(schema: &Schema) -> impl Fn(&str) -> bool + use<> {
    let mut factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]).unwrap();
    let lark = format!("start: {}", schema.rule(&schema.root).unwrap());
    let parser = factory.quiet().create_parser(TopLevelGrammar::from_lark(lark));
    let mut start = Matcher::new(Ok(parser.unwrap_or_else(|error| panic!("{error}\n{}", schema.root))));
    assert_eq!(start.grammar_warnings(), [""; 0]);
    move |text| {
        let mut matcher = start.clone();
        matcher.consume_tokens(&Vec::from_iter(text.bytes().map(u32::from))).is_ok() && matcher.is_accepting().unwrap()
    }
}

/// The JSON texts in `valid` and `invalid` are separated by spaces.
#[track_caller]
fn assert_enforced(schema: Value, valid: &str, invalid: &str) {
    let prepared = Schema::new(&schema, true).unwrap_or_else(|reason| panic!("{schema}: {reason}"));
    let accepts = grammar(&prepared);
    for (texts, is_valid) in [(valid, true), (invalid, false)] {
        for text in texts.split_whitespace() {
            assert_eq!(accepts(text), is_valid, "{text} under {schema}, written as {}", prepared.root);
        }
    }
}

#[test]
fn references_of_every_kind_are_followed() {
    let one = json!({ "const": 1 });
    for (reference, rest) in [
        ("#/definitions/x", json!({ "definitions": { "x": one } })),
        ("#/$defs/a~1b~0%20%C3%A9", json!({ "$defs": { "a/b~ é": one } })),
        ("#/$defs/List[100%]", json!({ "$defs": { "List[100%]": one } })),
        ("#/components/schemas/x/anyOf/1", json!({ "components": { "schemas": { "x": { "anyOf": [{}, one] } } } })),
        ("#name", json!({ "$defs": { "default": { "$anchor": "name", "const": 1 } } })),
        ("#name", json!({ "definitions": { "x": { "id": "#name", "const": 1 } } })),
        ("urn:a:b#/$defs/x", json!({ "$id": "urn:a:b", "$defs": { "x": one } })),
        (
            "../b/c.json",
            json!({ "$id": "https://example.com/a/root.json", "$defs": {
                "x": { "const": 2 }, "c": { "$id": "/b/c.json", "$ref": "#/$defs/x", "$defs": { "x": one } },
            } }),
        ),
    ] {
        let mut schema = rest;
        schema["items"] = json!({ "$ref": reference });
        assert_enforced(schema, "[1,1]", "[2]");
    }
    let sibling =
        json!({ "properties": { "a": { "maximum": 5 }, "$ref": { "$ref": "#/properties/a", "minimum": 3 } } });
    assert_enforced(sibling, r#"{"a":1,"$ref":4}"#, r#"{"$ref":2} {"$ref":6}"#);
    assert_enforced(json!({ "type": "array", "items": { "$ref": "#", "maxItems": 1 } }), "[[[]],[]]", "[[[],[]]] [1]");
    let tree = json!({ "$id": "tree", "$dynamicAnchor": "node", "type": "array", "items": { "$dynamicRef": "#node" } });
    let extended = json!({ "$dynamicAnchor": "node", "$ref": "tree", "maxItems": 1, "$defs": { "tree": tree } });
    assert_enforced(extended, "[[[]]]", "[[[],[]]]");
}

#[test]
fn numbers_keep_to_bounds_that_llguidance_alone_gets_wrong() {
    let number = |mut schema: Value| {
        schema["type"] = "number".into();
        schema
    };
    assert_enforced(number(json!({ "exclusiveMinimum": 0, "maximum": 0.5 })), "0.001 0.1 0.5", "0 0.0 0.51");
    assert_enforced(number(json!({ "minimum": -1.5, "exclusiveMaximum": -1 })), "-1.5 -1.01", "-1 -1.0");
    assert_enforced(number(json!({ "minimum": 1, "exclusiveMinimum": true })), "1.5", "1");
    assert_enforced(number(json!({ "minimum": f64::MIN, "maximum": f64::MAX })), "-2.5 1000000000000", "1e999");
    assert_enforced(number(json!({ "minimum": 5e-324 })), "0.0001 7", "0");
    assert_enforced(number(json!({ "multipleOf": 0.07 })), "0.07 -0.21 7", "0.08 1");
    assert_enforced(json!({ "type": "integer", "multipleOf": 0.4, "allOf": [{ "multipleOf": 3 }] }), "6 -12", "2 3");
    let long = json!({ "type": "integer", "minimum": i64::MIN, "maximum": u64::MAX });
    assert_enforced(long, "-9000000000000000000 1700000000000000000", "-9223372036854775809 18446744073709551616");
    let safe = json!({ "type": "integer", "minimum": -9007199254740991_i64, "maximum": 9007199254740991_i64 });
    assert_enforced(safe, "9007199254740991 -9007199254740991", "9007199254740992");
}

#[test]
fn patterns_have_their_meaning_in_ecmascript() {
    for (pattern, valid, invalid) in [
        (r"^\d\w$", "1a 0_", "٣a 1é"),
        (r"^[\w-.[]+{x}\/$", "a-.[{x}/", "a,{x}/ ax/"),
        (r"^[^][^]]\ud83e\udd9c[a&&b]$", "]a🦜&", "a]🦜& aa🦜c"),
        (r"(?i)^(?P<stop>ab)[[:digit:]]\Z", "aB1", "ab ab11"),
        (r"^(?=.*[A-Z])(?=.*\d).{3,}$", "a1B B11", "a1b Ab1\\n A1"),
        (r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@x$", "a.b@x", ".a@x a..b@x"),
        (r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", "P1W P2D PT3H P2DT3H", "P PT P2DT"),
        (r"^(?:(?!ab).)*$", "ba aac", "cab"),
        (r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$", "-1. .5", "- +."),
        (r"\bcat\b", "cat a-cat!", "cats _cat"),
    ] {
        let quoted = |texts: &str| String::from_iter(texts.split(' ').map(|text| format!("\"{text}\" ")));
        assert_enforced(json!({ "type": "string", "pattern": pattern }), &quoted(valid), &quoted(invalid));
    }
}

fn random_pattern(random: &mut StdRng, depth: usize) -> String {
    if depth == 0 {
        return (*["a", "b", "-", "[^a]", ".", "^", "$", r"\b", r"\B"].choose(random).unwrap()).into();
    }
    let [left, right] = [(); 2].map(|()| random_pattern(random, depth - 1));
    match random.random_range(0..6) {
        0 => format!("(?:{left}|{right})"),
        1 => format!("(?:{left})*"),
        2 => format!("(?:{left}){{1,2}}"),
        _ => left + &right,
    }
}

#[test]
fn the_regex_of_a_negated_pattern_matches_what_the_regex_crate_does_not() {
    let mut random = StdRng::seed_from_u64(1);
    let text =
        |code: u32| String::from_iter((0..code.ilog(3)).map(|at| ['a', 'b', '-'][(code / 3_u32.pow(at) % 3) as usize]));
    for _ in 0..150 {
        let (pattern, work) = (random_pattern(&mut random, 3), Work::new(1 << 20));
        let opposite = Language::parse(&pattern, &work).unwrap().not().regex(&work).unwrap();
        let (original, opposite) =
            (regex::Regex::new(&pattern).unwrap(), opposite.map(|text| regex::Regex::new(&text).unwrap()));
        for text in (1..162).map(text) {
            assert_ne!(
                original.is_match(&text),
                opposite.as_ref().is_some_and(|regex| regex.is_match(&text)),
                "{pattern} {text}"
            );
        }
    }
}

#[test]
fn formats_agree_with_parsers_of_their_own() {
    let regex = |format| regex::Regex::new(&formats::pattern(format).unwrap()).unwrap();
    let (date, address, mut random) = (regex("date"), regex("ipvanyaddress"), StdRng::seed_from_u64(1));
    for year in [1, 4, 100, 400, 1900, 1996, 2000, 2023, 2024, 9999] {
        for text in (0..14).flat_map(|month| (0..33).map(move |day| format!("{year:04}-{month:02}-{day:02}"))) {
            assert_eq!(date.is_match(&text), text.parse::<jiff::civil::Date>().is_ok(), "{text}");
        }
    }
    for (parts, separator) in
        [(&["", "1", "1", "1", "fFf0", "0", "a", "b", "12345"][..], ":"), (&["0", "01", "255", "256"], ".")]
    {
        for count in (1..10).cycle().take(5000) {
            let text = Vec::from_iter((0..count).map(|_| *parts.choose(&mut random).unwrap())).join(separator);
            assert_eq!(address.is_match(&text), text.parse::<std::net::IpAddr>().is_ok(), "{text}");
        }
    }
    let link = json!({ "type": "string", "format": "uri", "minLength": 1, "maxLength": 2083 });
    assert_enforced(link, r#""https://a.example:80/b%20?c=d#e" "urn:a""#, r#""a.example" "a:%z""#);
    assert_enforced(json!({ "format": "hostname" }), r#""a-b.example""#, r#""a-.example""#);
    let [longest, too_long] = [64, 65].map(|length| format!("\"{}@example.com\"", "b".repeat(length)));
    assert_enforced(json!({ "format": "email" }), &longest, &too_long);
    assert_enforced(json!({ "type": "integer", "format": "int64" }), "1", "1.5");
}

#[test]
fn strings_hold_any_text() {
    let texts = r#""é🦜" "\u00e9\ud83e\udd9c" "\u0000\u001b\n" "\"\\" "</tool_call>""#;
    assert_enforced(json!({ "type": "string", "maxLength": 12 }), texts, r#""\ud83e" "\x""#);
}

#[test]
fn keywords_that_llguidance_lacks_are_rewritten() {
    let pet = |kind| json!({ "type": "object", "properties": { "kind": { "const": kind, "default": kind } } });
    let pets = json!({ "oneOf": [{ "$ref": "#/$defs/cat" }, pet("dog")], "discriminator": { "propertyName": "kind" }, "$defs": { "cat": pet("cat") } });
    assert_enforced(pets, r#"{"kind":"cat"} {"kind":"dog"}"#, r#"{} {"kind":"eel"}"#);
    let set = json!({ "items": { "enum": [1, 2, 3] }, "uniqueItems": true, "minItems": 1 });
    assert_enforced(set, "[2] [3,1] [3,1,2]", "[] [1,1] [1,2,1]");
    assert_enforced(json!({ "items": [{ "const": 1 }], "additionalItems": { "const": 2 } }), "[1,2,2]", "[2] [1,1]");
    assert_enforced(json!({ "type": "string", "nullable": true, "enum": ["a", null] }), r#""a" null"#, r#""b""#);
    assert_enforced(json!({ "properties": { "a": {} }, "unevaluatedProperties": false }), r#"{"a":1}"#, r#"{"b":1}"#);
    let named = json!({ "properties": { "not": { "x-guidance": { "lenient": true }, "const": { "$ref": "#" } } } });
    assert_enforced(named, r##"{"not":{"$ref":"#"}}"##, r#"{"not":{}}"#);
}

#[test]
fn what_is_not_enforced_is_named() {
    for (keyword, schema) in [
        ("uniqueItems", json!({ "uniqueItems": true })),
        ("contains", json!({ "contains": { "const": 1 } })),
        ("format", json!({ "format": "telephone" })),
        ("pattern", json!({ "pattern": r"(a)\1" })),
        ("pattern", json!({ "pattern": "(?<=a)b" })),
        ("pattern", json!({ "pattern": "(?!.*a.{40}$)^." })),
        ("$ref", json!({ "$ref": "other.json#/a" })),
        ("$ref", json!({ "$ref": "#/properties/a~1b" })),
        ("oneOf", json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] })),
        ("not", json!({ "not": { "items": { "const": 1 } } })),
        ("minProperties", json!({ "minProperties": 2 })),
        ("multipleOf", json!({ "multipleOf": 1e-12 })),
        ("const", json!({ "const": 9007199254740993_u64 })),
        ("required", json!({ "required": true })),
        ("type", json!({ "type": "float" })),
    ] {
        let schema =
            json!({ "type": "object", "properties": { "a/b": schema, "c": { "const": 1, "deprecated": true } } });
        let reason = Schema::new(&schema, true).unwrap_err();
        assert!(reason.starts_with(&format!("`{keyword}` at #/properties/a~1b ")), "{reason}");
        let loose = Schema::new(&schema, false).unwrap();
        assert_eq!(loose.ignored, [keyword]);
        assert_eq!([r#"{"c":1}"#, r#"{"c":2}"#].map(grammar(&loose)), [true, false]);
    }
    let never = json!({ "type": "object", "required": ["a"], "properties": { "a": { "not": {} }, "b": false } });
    assert!(Schema::new(&never, true).unwrap_err().ends_with("`not` at #/properties/a"));
    assert_eq!(Schema::new(&never, false).unwrap().ignored, ["not"]);
}

#[test]
fn a_contradiction_loosens_only_its_own_part() {
    let closed = |name: &str| json!({ "type": "object", "properties": { name: { "const": 1 } }, "required": [name], "additionalProperties": false });
    let properties = json!({ "both": { "allOf": [closed("a"), closed("b")] }, "none": { "enum": [] } });
    let schema =
        Schema::new(&json!({ "type": "object", "properties": properties, "required": ["both", "none"] }), false)
            .unwrap();
    assert_eq!(schema.ignored, ["additionalProperties", "enum"]);
    let texts = [r#"{"both":{"a":1,"b":1},"none":2}"#, r#"{"both":{"a":1,"b":2},"none":2}"#, "{}"];
    assert_eq!(texts.map(grammar(&schema)), [true, false, false]);
}

#[test]
fn what_generators_write_keeps_its_meaning() {
    let local_time = json!({ "type": "string", "format": "time", "pattern": r"^\d\d:\d\d$" });
    assert_enforced(local_time, r#""12:30""#, r#""12:30:00Z""#);
    let child = json!({ "id": "Child", "properties": { "up": { "$ref": "#" } } });
    let root = json!({ "properties": { "a": { "const": 1 }, "down": { "$ref": "#/$defs/Child" } }, "$defs": { "Child": child } });
    assert_enforced(root, r#"{"down":{"up":{"a":1}}}"#, r#"{"down":{"up":{"a":2}}} {"a":1,"\u0061":2}"#);
    let typed =
        json!({ "properties": { "a": { "const": 1 }, "long name": {} }, "additionalProperties": { "const": 2 } });
    assert_enforced(typed, r#"{"a":1,"ab":2,"":2,"long":2}"#, r#"{"a":1,"\u0061":2} {"a":2} {"b":1}"#);
    assert_enforced(json!({ "minimum": 0.14, "maximum": 0.14, "multipleOf": 0.07 }), "0.14", "0.07");
    assert!(
        Schema::new(&json!({ "type": "string", "format": "time", "pattern": "^1", "maxLength": 5 }), true).is_err()
    );
    let titled = Vec::from_iter((0..600).map(|at| json!({ "const": format!("c{at}"), "title": "A choice" })));
    assert_enforced(json!({ "type": "string", "oneOf": titled }), r#""c599""#, r#""c600""#);
    assert_enforced(json!({ "pattern": "^a{1, 2}$" }), r#""aa""#, r#""aaa""#);
    assert_enforced(json!({ "minimum": -1.25, "maximum": 0.95 }), "0.9 0.95 -1.2 -1 0", "0.96 -1.3");

    // Each of these tags has a default, so an apple differs from a pie only if it has another filling.
    let tagged = |name: &str| json!({ "type": "object", "properties": { name: { "const": name } } });
    let dessert = Schema::new(&json!({ "oneOf": [tagged("fruit"), tagged("filling")] }), false).unwrap();
    assert!(dessert.ignored == ["oneOf"] && grammar(&dessert)(r#"{"fruit":"fruit"}"#));
}

#[test]
fn long_texts_and_many_schemas_take_little_memory_and_time() {
    let long_name =
        json!({ "type": "object", "properties": { "a".repeat(1 << 20): {} }, "anyOf": vec![json!({}); 1000] });
    assert!(Schema::new(&long_name, true).unwrap_err().contains("too complex"));
    let pattern = json!({ "type": "string", "maxLength": 5, "pattern": format!("^{}c$", "a?b?".repeat(20_000)) });
    assert_eq!(Schema::new(&pattern, true).unwrap().root["maxLength"], 5);
    let (mut allowance, small) = (Allowance::default(), json!({ "const": 1 }));
    assert!(Schema::within(&mut allowance, &small, true).is_ok());
    (0..4).for_each(|_| assert!(!Schema::within(&mut allowance, &long_name, false).unwrap().ignored.is_empty()));
    assert!(allowance.0 < 1 << 18);
}

#[test]
fn the_work_is_bounded_and_long_chains_of_references_are_not_nested() {
    let choice = |at| json!({ "anyOf": [{ "required": [format!("a{at}")] }, { "required": [format!("b{at}")] }] });
    let product = json!({ "type": "object", "allOf": Vec::from_iter((0..40).map(choice)) });
    assert!(Schema::new(&product, true).unwrap_err().contains("too complex"));
    assert_eq!(Schema::new(&product, false).unwrap().ignored, ["allOf"]);
    let link = |at: usize| {
        (at.to_string(), json!({ "type": "array", "items": { "$ref": format!("#/$defs/{}", (at + 1) % 500) } }))
    };
    let chain = json!({ "$ref": "#/$defs/0", "$defs": Value::from_iter((0..500).map(link)) });
    let prepared = Schema::new(&chain, true).unwrap();
    // llguidance recurses along the chain. The server gives it as much stack as the sandbox needed.
    let compiler = std::thread::Builder::new().stack_size(64 << 20);
    let verdicts = compiler.spawn(move || ["[[[]]]", "[[1]]"].map(grammar(&prepared)));
    assert_eq!(verdicts.unwrap().join().unwrap(), [true, false]);
}

#[test]
fn a_rule_has_only_the_definitions_that_it_needs() {
    let (day, id) = (json!({ "format": "date" }), json!({ "format": "uuid" }));
    let schema = Schema::new(&json!({ "properties": { "a": day, "b": day, "c": id, "d": id } }), true).unwrap();
    let count = |part: &Value| schema.rule(part).unwrap().matches("\"pattern\"").count();
    assert_eq!([count(&schema.root), count(&schema.root["properties"]["a"]), count(&json!({}))], [2, 1, 0]);
}

const NAMES: [&str; 2] = ["a", "b"];

fn random_schema(random: &mut StdRng, values: &[Value], depth: usize) -> Value {
    let keyword = |_| {
        let (name, count) = (*NAMES.choose(random).unwrap(), random.random_range(0..3));
        let kind = random.random_range(0..if depth == 0 { 6 } else { 16 });
        let [first, second] =
            [(); 2].map(|()| if kind < 6 { Value::Null } else { random_schema(random, values, depth - 1) });
        let listed = json!(Vec::from_iter(values.choose_multiple(random, 6)));
        let mut pick = |names: &str| Vec::from_iter(names.split(' ')).choose(random).unwrap().to_string();
        match kind {
            0 => ("type".into(), pick("null boolean integer number string array object").into()),
            1 => ("enum".into(), listed),
            2 => (
                pick("minimum exclusiveMaximum minLength maxLength minItems maxItems minProperties maxProperties"),
                count.into(),
            ),
            3 => ("required".into(), json!([name])),
            4 => ("pattern".into(), name.into()),
            5 => ("dependentRequired".into(), json!({ "a": ["b"] })),
            6..9 => (pick("allOf anyOf oneOf oneOf prefixItems"), json!([first, second])),
            9..12 => (pick("properties properties patternProperties dependentSchemas"), json!({ name: first })),
            _ => (pick("not not if then else items additionalProperties propertyNames"), first),
        }
    };
    (0..2).map(keyword).collect()
}

/// A validator that follows the specification word for word, for the keywords of [`random_schema`].
fn is_valid(schema: &Value, value: &Value) -> bool {
    let entries = || value.as_object().into_iter().flatten();
    let items = || value.as_array().into_iter().flatten();
    schema.as_object().into_iter().flatten().all(|(keyword, argument)| {
        let (list, map) = (argument.as_array().into_iter().flatten(), argument.as_object().into_iter().flatten());
        let fitting = list.clone().filter(|one| is_valid(one, value));
        let size = match &keyword[keyword.len().min(3)..] {
            "Length" => value.as_str().map(str::len),
            "Items" => value.as_array().map(Vec::len),
            _ => value.as_object().map(|entries| entries.len()),
        };
        let has = |name: &Value| !value.is_object() || value.get(name.as_str().unwrap()).is_some();
        match keyword.as_str() {
            "type" => match value {
                Value::Null => argument == "null",
                Value::Bool(_) => argument == "boolean",
                Value::Number(number) => argument == "number" || argument == "integer" && number.is_i64(),
                Value::String(_) => argument == "string",
                Value::Array(_) => argument == "array",
                Value::Object(_) => argument == "object",
            },
            "enum" => list.clone().any(|one| one == value),
            "minimum" => !value.is_number() || value.as_f64() >= argument.as_f64(),
            "exclusiveMaximum" => !value.is_number() || value.as_f64() < argument.as_f64(),
            name if name.starts_with("min") => size.is_none_or(|size| Some(size as u64) >= argument.as_u64()),
            name if name.starts_with("max") => size.is_none_or(|size| Some(size as u64) <= argument.as_u64()),
            "required" => list.clone().all(has),
            "pattern" => value.as_str().is_none_or(|text| text.contains(argument.as_str().unwrap())),
            "dependentRequired" => !has(&json!("a")) || has(&json!("b")),
            "dependentSchemas" => map.clone().all(|(name, one)| value.get(name).is_none() || is_valid(one, value)),
            "allOf" => fitting.count() == 2,
            "anyOf" => fitting.count() > 0,
            "oneOf" => fitting.count() == 1,
            "not" => !is_valid(argument, value),
            "if" => is_valid(&schema[if is_valid(argument, value) { "then" } else { "else" }], value),
            "prefixItems" => list.clone().zip(items()).all(|(one, item)| is_valid(one, item)),
            "items" => {
                items().skip(schema["prefixItems"].as_array().map_or(0, Vec::len)).all(|item| is_valid(argument, item))
            }
            // A pattern is one letter and so is a name, so they match if they are equal.
            "properties" | "patternProperties" => entries().all(|(name, item)| is_valid(&argument[name], item)),
            "additionalProperties" => entries()
                .filter(|(name, _)| schema["properties"][name].is_null() && schema["patternProperties"][name].is_null())
                .all(|(_, item)| is_valid(argument, item)),
            "propertyNames" => entries().all(|(name, _)| is_valid(argument, &name.as_str().into())),
            _ => true,
        }
    })
}

#[test]
fn random_schemas_allow_every_valid_value_and_no_other_unless_they_say_so() {
    let scalars = json!([null, true, false, 0, 1, 2, 1.5, -1, "", "a", "b", "ab"]);
    let compounds = json!([[], [1], ["a", 1], [1, 2, null], [[]], {}, { "a": 1 }, { "b": "a" }, { "c": 0 }, { "a": { "b": 1 } },
        { "a": "b", "b": 2 }, { "a": null, "c": "ab" }]);
    let values = [&scalars.as_array().unwrap()[..], compounds.as_array().unwrap()].concat();
    let (mut random, mut exact) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..600 {
        let schema = random_schema(&mut random, &values, 2);
        let prepared = Schema::new(&schema, false).unwrap();
        exact += usize::from(prepared.ignored.is_empty());
        for prepared in std::iter::successors(Some(prepared), Schema::looser) {
            let accepts = grammar(&prepared);
            for value in &values {
                // The grammar has one order of properties.
                let reversed = value.as_object().map(|entries| Value::from_iter(entries.clone().into_iter().rev()));
                let is_accepted =
                    [Some(value), reversed.as_ref()].iter().flatten().any(|one| accepts(&one.to_string()));
                let is_right = is_accepted == is_valid(&schema, value) || is_accepted && !prepared.ignored.is_empty();
                assert!(is_right, "{value} under {schema}, written as {}", prepared.root);
            }
        }
    }
    assert!(exact > 400, "{exact}");
}
