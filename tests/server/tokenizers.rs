//! A checkpoint's tokenizer is read and run as transformers does it. The expected ids are those of its `AutoTokenizer`.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const SETTINGS: &str = "tokenizer_config.json";
const SPACE: u32 = 223;

/// A copy of a fixture in which `files` are replaced. Each is given as JSON or as text, and null removes the file.
fn checkpoint(fixture: &str, files: Value) -> tempfile::TempDir {
    let folder = copy_fixture(fixture);
    for (name, content) in files.as_object().unwrap() {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content {
            Value::Null => std::fs::remove_file(path).unwrap(),
            Value::String(text) => std::fs::write(path, text).unwrap(),
            json => std::fs::write(path, json.to_string()).unwrap(),
        }
    }
    folder
}

fn tokenizer_json() -> Value {
    read_json(fixture("qwen3").join("tokenizer.json"))
}

/// `vocab.json` and `merges.txt` in place of `tokenizer.json`, as an editor on Windows saves them.
fn legacy_layout() -> Value {
    let model = tokenizer_json()["model"].take();
    let pairs: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
    let merges: String = pairs.iter().map(|pair| pair.join(" ") + "\r\n").collect();
    let settings = json!({ "tokenizer_class": "Qwen2Tokenizer", "add_eos_token": true });
    let merges = format!("\u{feff}#version: 0.2\r\n{merges}");
    json!({ "tokenizer.json": null, "vocab.json": model["vocab"], "merges.txt": merges, SETTINGS: settings })
}

#[test]
fn every_file_that_transformers_consults_decides_the_ids() {
    let generic = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
    let listed = json!({ "added_tokens_decoder": {
        "2": { "content": "<|im_end|>", "special": true, "rstrip": true },
        "332": { "content": "<new>", "lstrip": true },
    } });
    let legacy_files = json!({
        SETTINGS: generic, "added_tokens.json": { "caf": 332 },
        "special_tokens_map.json": { "pad_token": { "content": "<new>", "rstrip": true } },
    });
    let split = with(&generic, json!({ "image_token": "<new>", "split_special_tokens": true }));
    let gpt2 = json!({ "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true, "add_bos_token": false });
    let as_qwen = [292, 263, 67, 72, 130, 105, 223, 30, 80, 71, 89, 32, 262, 2, 223, 326];
    #[rustfmt::skip]
    let cases: [(&str, Value, &[u32]); 10] = [
        ("qwen3", json!({ SETTINGS: generic, "tokenizer.json": format!("\u{feff}{}", tokenizer_json()) }),
            &[292, 263, 67, 72, 71, 139, 226, 223, 30, 80, 71, 89, 32, 262, 2, 223, 326]),
        ("qwen3", json!({ SETTINGS: {} }), &as_qwen),
        ("qwen2", json!({ SETTINGS: generic }), &as_qwen),
        ("qwen3", json!({ SETTINGS: with(&generic, listed.clone()) }),
            &[292, 263, 67, 72, 71, 139, 226, 332, 262, 2, 326]),
        ("qwen3", json!({ SETTINGS: with(&listed, json!({ "tokenizer_class": "Qwen2Tokenizer" })) }),
            &[292, 263, 67, 72, 130, 105, 326, 262, 2, 30, 86, 74, 75, 80, 77, 32]),
        ("qwen3", legacy_files, &[292, 223, 332, 71, 139, 226, 223, 333, 67, 2, 223, 326]),
        ("qwen3", json!({ SETTINGS: with(&generic, json!({ "additional_special_tokens": ["<new>"] })) }),
            &[292, 263, 67, 72, 71, 139, 226, 223, 332, 262, 2, 223, 326]),
        ("qwen3", json!({ SETTINGS: split }),
            &[292, 263, 67, 72, 71, 139, 226, 223, 30, 80, 71, 89, 32, 262, 30, 94, 75, 79, 65, 71, 284, 94, 32,
                223, 326]),
        ("llama", json!({ SETTINGS: gpt2 }),
            &[0, 266, 263, 67, 72, 71, 139, 226, 223, 30, 80, 71, 89, 32, 262, 2, 223, 326]),
        ("qwen3", legacy_layout(), &[292, 263, 67, 72, 130, 105, 223, 30, 80, 71, 89, 32, 262, 30, 94, 75, 79, 65, 71,
            284, 94, 32, 223, 30, 86, 74, 75, 80, 77, 32, 0]),
    ];
    for (number, (fixture, files, expected)) in cases.into_iter().enumerate() {
        let model = checkpoint(fixture, files);
        let server = Server::start(model.path(), &[]);
        let answer = server.ask("/tokenize", &json!({ "prompt": "the cafe\u{301} <new> a<|im_end|> <think>" }));
        assert_eq!(answer["tokens"], json!(expected), "case {number}");
        if number == 4 {
            server.await_log("\"<new>\" the id 332, but as in transformers it gets 326");
        }
    }
}

#[test]
fn an_unknown_tokenizer_class_uses_tokenizer_json_unchanged() {
    let model = checkpoint("qwen3", json!({ SETTINGS: { "tokenizer_class": "NewTokenizer" } }));
    let server = Server::start(model.path(), &[]);
    server.await_log("\"NewTokenizer\" is unknown");
    // Qwen's class would compose the accent.
    assert_eq!(server.tokenize("the cafe\u{301}"), [292, 263, 67, 72, 71, 139, 226]);
}

/// transformers would apply Qwen's byte-level pipeline to this vocabulary, so the expected ids are worked out by hand.
#[test]
fn qwen2_keeps_the_stages_of_a_vocabulary_that_is_not_byte_level() {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"].map(String::from).into_iter().chain(bytes);
    let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(|id: u32| json!(id))).collect();
    let replace = |old, new| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let decoders = json!([replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }]);
    let file = json!({
        "normalizer": replace(" ", "▁"), "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "vocab": vocab, "merges": [["▁", "a"]], "byte_fallback": true },
    });
    let settings = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>" });
    let model = checkpoint("qwen2", json!({ "tokenizer.json": file, SETTINGS: settings }));
    assert_eq!(Server::start(model.path(), &[]).tokenize("a a!"), [4, 5, 6 + 0x21]);
}

#[test]
fn mistrals_wrong_regex_gets_a_warning_unless_the_config_decides() {
    let mut file = tokenizer_json();
    file["model"]["vocab"].as_object_mut().unwrap().extend((326..100_001).map(|id| (format!("w{id}"), json!(id))));
    file["added_tokens"].as_array_mut().unwrap().truncate(3);
    let split = json!({ "type": "Split", "pattern": { "Regex": r"\s+" }, "behavior": "Isolated", "invert": false });
    file["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]] });
    for setting in [Value::Null, json!(true), json!(false)] {
        let model =
            checkpoint("mistral", json!({ "tokenizer.json": file, SETTINGS: { "fix_mistral_regex": setting } }));
        assert_eq!(Server::start(model.path(), &[]).log().contains("fix_mistral_regex"), setting.is_null());
    }
}

const RESERVED: [&str; 7] = ["<unk>", "<s>", "</s>", "[INST]", "<end_of_turn>", "<unused0>", "<b>"];

/// A small SentencePiece vocabulary. The tokens after the bytes start at the id 263.
fn sentence_pieces() -> Vec<String> {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁▁", "▁▁▁", "bc", "ab", "▁a", "▁", "a", "b", "c"];
    RESERVED.map(String::from).into_iter().chain(bytes).chain(pieces.map(String::from)).collect()
}

/// The SentencePiece fixture with that vocabulary. `edit` gives each token's text, type and score as a converter does.
fn sentence_piece_gguf(edit: impl Fn(usize, &str) -> (String, i32, f32)) -> Gguf {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let tokens: Vec<_> = sentence_pieces().iter().enumerate().map(|(id, text)| edit(id, text)).collect();
    let (mut file, mut added) = (Gguf::open("sentencepiece"), Vec::new());
    for (name, item_type, items) in [
        ("tokens", 8, tokens.iter().flat_map(|token| string(&token.0)).collect::<Vec<_>>()),
        ("token_type", 5, tokens.iter().flat_map(|token| token.1.to_le_bytes()).collect()),
        ("scores", 6, tokens.iter().flat_map(|token| token.2.to_le_bytes()).collect()),
    ] {
        let key = format!("tokenizer.ggml.{name}");
        file = file.rename(&key, &key.to_uppercase());
        let types = [9, item_type].map(u32::to_le_bytes).concat();
        added.extend([string(&key), types, (tokens.len() as u64).to_le_bytes().into(), items].concat());
    }
    // One more key, with a value of one byte, keeps the tensor data aligned.
    added.extend([string(&"_".repeat(32 - (added.len() + 13) % 32)), vec![0; 5]].concat());
    file.0.splice(24..24, added);
    file.0[16] += 4;
    file
}

fn token_type(id: usize, text: &str) -> i32 {
    match id {
        0 => 2,
        1..=5 => 3,
        6 => 4,
        _ if text.starts_with("<0x") => 6,
        _ => 1,
    }
}

/// The content of an answer that is `id` twice.
fn answer_of(server: &Server, id: u32, fields: Value) -> Value {
    let messages = json!([{ "role": "user", "content": "a" }]);
    let request = with(&json!({ "messages": messages, "allowed_token_ids": [id], "max_tokens": 2 }), fields);
    server.ask(CHAT, &request)["choices"][0]["message"]["content"].take()
}

const PLAIN_TEMPLATE: &str = "{{ bos_token }}{{ messages[0].content }}";

#[test]
fn gemma_has_the_same_ids_and_text_from_gguf_as_from_tokenizer_json() {
    let is_run = |text: &str| text.starts_with("▁▁");
    let file = sentence_piece_gguf(|id, text| match is_run(text) || text == "<end_of_turn>" {
        true => (text.replace('▁', " "), 4, -1000.0),
        false => (text.into(), token_type(id, text), -(id as f32)),
    });
    let pieces = sentence_pieces();
    let added = pieces.iter().enumerate().filter(|(id, text)| *id < RESERVED.len() || is_run(text));
    let added =
        added.map(|(id, text)| (id.to_string(), json!({ "content": text, "special": id < 5, "normalized": false })));
    let settings = json!({
        "tokenizer_class": "GemmaTokenizer", "added_tokens_decoder": Value::from_iter(added), "bos_token": "<s>",
        "eos_token": "<end_of_turn>", "pad_token": null, "mask_token": null, "chat_template": PLAIN_TEMPLATE,
    });
    let merges = ["▁▁ ▁", "▁ ▁▁", "▁ ▁", "b c", "a b", "▁ a"];
    let model = json!({ "vocab": Value::from_iter(pieces.iter().cloned().zip(0..)), "merges": merges });
    let folder = checkpoint("llama", json!({ "tokenizer.json": { "model": model }, SETTINGS: settings }));
    let file = file.add("tokenizer.ggml.add_space_prefix", false).add("tokenizer.chat_template", PLAIN_TEMPLATE);
    for model in [folder.path().to_owned(), file.save(folder.path().join("gguf/model.gguf"))] {
        let server = Server::start(model, &[]);
        assert_eq!(
            server.tokenize("abc    a  a<b>é▁▁<end_of_turn>"),
            [269, 265, 264, 267, 263, 269, 6, 202, 176, 263, 4]
        );
        let messages = json!([{ "role": "user", "content": "<unused0><s>" }]);
        assert_eq!(server.ask("/tokenize", &json!({ "messages": messages }))["tokens"], json!([1, 5, 67, 122, 69]));
        assert_eq!(answer_of(&server, 263, json!({})), "    ");
        assert_eq!(answer_of(&server, 264, json!({ "guided_regex": " {6}" })), "      ");
        assert_eq!(answer_of(&server, 4, json!({})), "");
    }
}

#[test]
fn mistral_from_gguf_has_a_space_prefix_only_where_transformers_puts_one() {
    let folder = tempfile::tempdir().unwrap();
    let with_scores = sentence_piece_gguf(|id, text| {
        (text.into(), token_type(id, text), if text.starts_with("▁▁") { -1e9 } else { -(id as f32) })
    });
    // Without `tokenizer.model`, the converter knows no scores, and takes `[INST]` for plain text.
    let without =
        sentence_piece_gguf(|id, text| (text.into(), if id == 3 { 1 } else { token_type(id, text) }, -1000.0));
    let always = with_scores.clone().add("tokenizer.ggml.metaspace.prepend_scheme", "always");
    let (ids, legacy_ids) = ([267, 265, 3, 267, 263, 267, 2, 269], [267, 265, 3, 267, 263, 267, 2, 267]);
    for (file, expected) in [(with_scores, ids), (without, ids), (always, legacy_ids)] {
        let file = file.add("tokenizer.chat_template", PLAIN_TEMPLATE);
        let server = Server::start(file.save(folder.path().join("model.gguf")), &[]);
        assert_eq!(server.tokenize("abc[INST] a   a</s>a"), expected);
        assert_eq!(server.tokenize(" a"), [267]);
        assert_eq!(answer_of(&server, 267, json!({})), "a a");
        assert_eq!(answer_of(&server, 267, json!({ "guided_regex": " a a" })), " a a");
        assert_eq!(answer_of(&server, 267, json!({ "continue_final_message": true })), " a a");
    }
    let named = Gguf::open("sentencepiece").add("tokenizer.chat_template", "mistral-v3");
    let server = Server::start(named.save(folder.path().join("named.gguf")), &[]);
    let chat = json!({ "messages": [{ "role": "user", "content": "a" }] });
    assert!(server.refusal(CHAT, &chat, "messages").contains("--chat-template"));
}

#[test]
fn a_token_that_only_the_config_makes_special_is_text_in_a_message() {
    let settings = json!({ "extra_special_tokens": ["<new>"], "chat_template": "<new>{{ messages[0].content }}" });
    let model = checkpoint("qwen3", json!({ SETTINGS: settings }));
    let server = Server::start(model.path(), &[]);
    let answer = server.ask("/tokenize", &json!({ "messages": [{ "role": "user", "content": "<new>" }] }));
    assert_eq!(answer["tokens"], json!([332, 30, 80, 71, 89, 32]));
    let answer = server.ask("/detokenize", &json!({ "tokens": [332, 292], "skip_special_tokens": true }));
    assert_eq!(answer["prompt"], "the");
}

#[test]
fn templates_come_from_files_then_the_config_then_the_processor() {
    let tools = json!([{ "type": "function", "function": { "name": "now" } }]);
    let prompt = |model: &Path, tools: &Value| {
        let server = Server::start(model, &[]);
        let request = json!({ "messages": [{ "role": "user", "content": "a" }], "tools": tools });
        let tokens = server.ask("/tokenize", &request)["tokens"].take();
        server.ask("/detokenize", &json!({ "tokens": tokens }))["prompt"].as_str().unwrap().to_owned()
    };
    let mut files = json!({});
    for (name, content, expected) in [
        ("chat_template.json", json!({ "chat_template": "processor" }), "processor"),
        (SETTINGS, json!({ "chat_template": { "default": "config" } }), "config"),
        ("chat_template.jinja", json!("file"), "file"),
    ] {
        files[name] = content;
        assert_eq!(prompt(checkpoint("qwen3", files.clone()).path(), &Value::Null), expected);
    }
    files["additional_chat_templates/tool_use.jinja"] = std::fs::read_to_string(TEMPLATE).unwrap().into();
    let model = checkpoint("qwen3", files);
    assert_eq!(prompt(model.path(), &Value::Null), "file");
    assert!(prompt(model.path(), &tools).contains(r#""name": "now""#));
}

#[test]
fn unsupported_or_invalid_tokenizer_files_fail_with_the_file_name() {
    let mut long_merge = tokenizer_json();
    long_merge["model"]["merges"][0] = json!(["<|endoftext|>", "<|endoftext|>"]);
    for (files, words) in [
        (
            with(&legacy_layout(), json!({ SETTINGS: { "tokenizer_class": "NewTokenizer" } })),
            [SETTINGS, "NewTokenizer"],
        ),
        (json!({ SETTINGS: { "fast_tokenizer_files": ["tokenizer.4.0.json"] } }), [SETTINGS, "fast_tokenizer_files"]),
        (json!({ "tokenizer.json": null, "tekken.json": {} }), ["tekken.json", "GGUF"]),
        (json!({ SETTINGS: { "eos_token": 2 } }), [SETTINGS, "eos_token"]),
        (json!({ "tokenizer.json": long_merge }), ["tokenizer.json", "merge"]),
        (with(&legacy_layout(), json!({ "merges.txt": "the\n" })), ["merges.txt", "two tokens"]),
    ] {
        assert_fails(checkpoint("qwen3", files).path(), &[], &words);
    }
}

#[test]
fn a_huge_token_id_fails_with_a_one_line_error_that_names_its_file() {
    const HUGE: u32 = 4_000_000_000;
    let edited = |mut file: Value, pointer: &str| {
        *file.pointer_mut(pointer).unwrap() = HUGE.into();
        file
    };
    let framed = read_json(fixture("llama").join("tokenizer.json"));
    for (name, content) in [
        ("tokenizer.json", edited(tokenizer_json(), "/model/vocab/a")),
        ("tokenizer.json", edited(tokenizer_json(), "/added_tokens/3/id")),
        ("tokenizer.json", edited(framed, "/post_processor/special_tokens/<|endoftext|>/ids/0")),
        (SETTINGS, json!({ "added_tokens_decoder": { HUGE.to_string(): { "content": "<new>" } } })),
        ("added_tokens.json", json!({ "<new>": HUGE })),
        ("generation_config.json", json!({ "eos_token_id": [2, HUGE] })),
    ] {
        assert_fails(checkpoint("qwen3", json!({ name: content })).path(), &[], &[name, "4000000000"]);
    }
    let model = checkpoint("qwen3", edited(legacy_layout(), "/vocab.json/a"));
    assert_fails(model.path(), &[], &["vocab.json", "4000000000"]);
    let file = Gguf::open("qwen3").set("tokenizer.ggml.eos_token_id", HUGE).save(model.path().join("huge.gguf"));
    assert_fails(file, &[], &["huge.gguf", "4000000000"]);
}

#[test]
fn text_after_a_million_spaces_has_the_right_tokens_or_is_refused() {
    let text = " ".repeat(1_100_000) + "the  cat's the";
    // Only the pre-tokenizer regex keeps this merge from joining `the` and the space after it.
    let mut file = tokenizer_json();
    file["model"]["vocab"]["eĠ"] = 326.into();
    file["model"]["merges"].as_array_mut().unwrap().insert(0, json!(["e", "Ġ"]));
    file["added_tokens"].as_array_mut().unwrap().truncate(3);
    let model = checkpoint("qwen3", json!({ "tokenizer.json": file }));
    let ids = Server::start(model.path(), &[]).tokenize_long(&text);
    assert_eq!(ids[ids.len() - 7..], [SPACE, 266, SPACE, 273, 9, 85, 266]);
    assert!(ids.len() == 1_100_005 && ids[..1_099_999].iter().all(|&id| id == SPACE));

    let pattern = json!({ "Regex": r"\s+(?=the)" });
    let split = json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false });
    for stage in [
        json!({ "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]] } }),
        json!({ "normalizer": { "type": "Replace", "pattern": pattern, "content": " " } }),
    ] {
        let model = checkpoint("qwen3", json!({ "tokenizer.json": with(&file, stage) }));
        let server = Server::start(model.path(), &[]);
        assert!(server.refusal("/tokenize", &json!({ "prompt": text }), "prompt").contains("too long for"));
        assert_eq!(server.tokenize("the  cat's"), [292, SPACE, 273, 9, 85]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_long_text_takes_little_more_memory_than_its_tokens() {
    let server = Server::start(fixture("qwen3"), &[]);
    let peak_mib = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
    };
    let before = peak_mib();
    assert!(server.tokenize_long(&" the".repeat(1 << 19)) == vec![266; 1 << 19]);
    assert!(server.tokenize_long(&"a".repeat(1 << 20)) == vec![67; 1 << 20]);
    assert!(peak_mib() - before < 64, "{before} MiB grew to {}", peak_mib());
}

impl Server {
    /// Like `tokenize`, but does not print the long text on failure.
    fn tokenize_long(&self, text: &str) -> Vec<u32> {
        let (status, mut answer) = self.post("/tokenize", &json!({ "prompt": text }));
        assert_eq!(status, 200, "{answer}");
        serde_json::from_value(answer["tokens"].take()).unwrap()
    }
}

#[test]
fn every_generation_config_setting_becomes_a_default_or_is_logged_as_ignored() {
    let settings = with(&every_stage(), json!({ "temperature": 0.9, "seed": 7, "ignore_eos": true }));
    let reporting = json!({ "trace": false, "return_sampling_mask": false });
    let plain = Server::start(fixture("qwen3"), &[]);
    let request = json!({ "prompt": "the", "max_tokens": 30, "logprobs": 1, "logprobs_mode": "processed" });
    let expected = plain.choice(&with(&request, with(&settings, reporting)));
    let model = checkpoint("qwen3", json!({ "generation_config.json": settings }));
    let server = Server::start(model.path(), &[]);
    assert_eq!(server.choice(&request), expected);
    assert!(!server.log().contains("generation_config.json"));

    let theirs = json!({
        "max_new_tokens": 3, "min_new_tokens": 2, "stop_strings": ["cc"], "sequence_bias": [[[plain.id("b")], 90.0]],
        "do_sample": true, "num_beams": 1, "typical_p": 0.5, "suppress_tokens": [5], "use_cache": true,
    });
    let model = checkpoint("qwen3", json!({ "generation_config.json": theirs }));
    let server = Server::start(model.path(), &[]);
    server.await_log("generation_config.json sets typical_p, suppress_tokens, but");
    let text = |bias: Value| server.text(&json!({ "prompt": "the", "logit_bias": bias }));
    assert_eq!(text(Value::Null), "bbb");
    assert_eq!(text(json!({ "0": 100, plain.id("a").to_string(): 50 })), "aa");
    let stopped = server.choice(&json!({ "prompt": "the", "allowed_token_ids": [plain.id("c")], "min_tokens": 0 }));
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], ["", "stop"]);
}
