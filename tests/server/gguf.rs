//! GGUF files from llama.cpp's converter: their accuracy, their metadata, and the errors for damaged ones.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const CONVERTED: [(&str, &str); 9] = [
    ("qwen3", "qwen3.gguf"),
    ("qwen2", "qwen2-00001-of-00003.gguf"),
    ("qwen2-yarn", "qwen2-yarn.gguf"),
    ("llama", "llama.gguf"),
    ("qwen3.5", "qwen3.5.gguf"),
    ("qwen3.5-moe", "qwen3.5-moe.gguf"),
    ("granite", "granite.gguf"),
    ("granite-moe", "granite-moe.gguf"),
    ("smollm3", "smollm3.gguf"),
];

/// Asserts that the file matches transformers in f32 and in its own type, and returns its server in f32.
fn assert_matches_transformers(path: &Path, expected: &Value) -> Server {
    let unit = expected["mean_bf16_error"].as_f64().unwrap();
    let server = Server::start(path, &["--dtype", "f32"]);
    assert!(server.mean_logprob_error(expected) < 0.002 * unit, "{path:?}");
    let limit = if device() == "cpu" { unit } else { 2.0 * unit };
    assert!(Server::start(path, &[]).mean_logprob_error(expected) < limit, "{path:?}");
    server
}

#[test]
fn a_converted_checkpoint_matches_its_safetensors_original() {
    for (family, file) in CONVERTED {
        let (expected, path) = (read_json(fixture(family).join("expected.json")), fixture("gguf").join(file));
        let server = assert_matches_transformers(&path, &expected);

        // Both must tokenize alike, and must mask the same unused ids when sampling.
        let original = Server::start(fixture(family), &["--dtype", "f32"]);
        let text = json!({ "prompt": "<|im_start|>the cat\n\n<think> sat,12 naïve 猫🙂</think><|im_end|>" });
        assert_eq!(server.ask("/tokenize", &text)["tokens"], original.ask("/tokenize", &text)["tokens"], "{family}");
        let request = json!({ "prompt": "the", "seed": 1, "temperature": 2, "max_tokens": 60, "ignore_eos": true });
        assert_eq!(server.text(&request), original.text(&request), "{family}");
    }
}

/// The converter writes neither the window of Mistral and Mixtral nor Gemma's `query_pre_attn_scalar`.
#[test]
fn a_converted_checkpoint_matches_its_original_without_the_settings_that_the_converter_drops() {
    for (family, variant) in
        [("mistral", "unwindowed"), ("mixtral", "unwindowed"), ("gemma3-multimodal", "usual-scale")]
    {
        let variants = read_json(fixture(family).join("variants.json"));
        assert_matches_transformers(&fixture(&format!("gguf/{family}.gguf")), &variants[variant]);
    }
}

#[test]
fn a_sliding_window_in_the_file_is_applied() {
    let (folder, file) =
        (tempfile::tempdir().unwrap(), Gguf::open("mistral").add("llama.attention.sliding_window", 45));
    assert_matches_transformers(
        &file.save(folder.path().join("model.gguf")),
        &read_json(fixture("mistral/expected.json")),
    );
}

#[test]
fn yarn_keeps_its_attention_factor_as_in_llama_cpp() {
    let (folder, expected) = (tempfile::tempdir().unwrap(), read_json(fixture("qwen2-yarn/expected.json")));
    let file = Gguf::open("qwen2-yarn").add("qwen2.rope.scaling.yarn_attn_factor", 0.878);
    let server = Server::start(file.save(folder.path().join("model.gguf")), &["--dtype", "f32"]);
    assert!(server.mean_logprob_error(&expected) < 1e-4 && server.log().contains("0.878"));
}

#[test]
fn float_tensors_keep_their_stored_type_unless_dtype_is_set() {
    let path = fixture("gguf/llama.gguf");
    let expected = read_json(fixture("llama/expected.json"));
    let [own, narrowed] =
        [&[][..], &["--dtype", "bf16"]].map(|flags| Server::start(&path, &[flags, &["--device", "cpu"]].concat()));
    assert!(own.log().contains("f32 weights, bf16 cache") && narrowed.log().contains("bf16 weights"));
    assert!(own.mean_logprob_error(&expected) < 0.9 * narrowed.mean_logprob_error(&expected));
}

#[test]
fn every_quantization_type_matches_the_gguf_package() {
    for name in ["mixed", "recurrent", "experts"] {
        let (path, expected) =
            (fixture(&format!("gguf/{name}.gguf")), read_json(fixture(&format!("gguf/{name}.json"))));
        assert_matches_on_every_back_end(&path, &expected);
        let report = String::from_utf8(sconce("check", &path, &[]).output().unwrap().stdout).unwrap();
        assert!(report.contains(": ok") && !report.contains("FAILED"), "{report}");
    }
    let server = Server::start(fixture("gguf/mixed.gguf"), &[]);
    let fingerprint = server.ask(COMPLETIONS, &json!({ "prompt": "a" }))["system_fingerprint"].take();
    let types = "bf16-f16+iq4_nl+iq4_xs+mxfp4+q2_k+q3_k+q4_0+q4_1+q4_k+q5_0+q5_1+q5_k+q6_k+q8_0";
    assert!(device() != "cpu" || fingerprint.as_str().unwrap().ends_with(types), "{fingerprint}");
    assert_eq!(server.log().contains("widens them"), device() == "metal");
    let portable = Server::start(fixture("gguf/mixed.gguf"), &["--backend", "portable", "--device", "cpu"]);
    // The gguf package counts 518,656 weights in 0.33 MiB. The f16 matrix takes 0.03 MiB more in f32 either way.
    assert!(portable.log().contains("widens them to f32: they take 2.0 MiB in place of 0.4"), "{}", portable.log());
}

#[test]
fn sentence_piece_ids_match_the_sentencepiece_library() {
    let server = Server::start(fixture("gguf/sentencepiece.gguf"), &[]);
    for (text, ids) in read_json(fixture("gguf/sentencepiece.json")).as_object().unwrap() {
        assert_eq!(&server.ask("/tokenize", &json!({ "prompt": text }))["tokens"], ids, "{text}");
        assert_eq!(server.ask("/detokenize", &json!({ "tokens": list(ids)[1..] }))["prompt"], json!(text));
    }
}

#[test]
fn the_sentence_piece_ids_of_mistral_and_gemma_match_transformers() {
    for family in ["mistral", "gemma3-multimodal"] {
        let server = Server::start(fixture(&format!("gguf/{family}.gguf")), &[]);
        for (text, ids) in read_json(fixture(&format!("gguf/{family}.json"))).as_object().unwrap() {
            assert_eq!(&server.ask("/tokenize", &json!({ "prompt": text }))["tokens"], ids, "{family}: {text:?}");
        }
    }
}

#[test]
fn the_template_the_stops_and_the_defaults_come_from_the_file() {
    let (folder, chat) = (tempfile::tempdir().unwrap(), json!({ "messages": [{ "role": "user", "content": "cat" }] }));
    let bare = Server::start(fixture("gguf/qwen3.gguf"), &[]);
    let (status, answer) = bare.post(CHAT, &chat);
    assert!(status == 400 && answer["error"]["message"].as_str().unwrap().contains("--chat-template"), "{answer}");

    let file = (Gguf::open("qwen3").add("tokenizer.chat_template", "{{ eos_token }}{{ messages[0].content }}"))
        .add("tokenizer.ggml.eot_token_id", 70)
        .add("general.sampling.temp", 0.6)
        .add("general.sampling.top_k", 7)
        .add("general.sampling.penalty_repeat", 1.1)
        .add("general.sampling.penalty_last_n", 9);
    let server = Server::start(file.save(folder.path().join("any name")), &[]);
    assert_eq!(server.ask("/tokenize", &chat)["tokens"], json!(server.tokenize("<|im_end|>cat")));
    let defaults = [r#""temperature":0.6"#, r#""top_k":7"#, r#""repetition_penalty":1.1"#, r#"_window":9"#];
    assert!(defaults.iter().all(|default| server.log().contains(default)), "{}", server.log());
    // <|endoftext|> stops because of its name, <|im_end|> because it is EOS, and 70 because it is the file's EOT.
    for (id, reason) in [(0, "stop"), (2, "stop"), (70, "stop"), (1, "length"), (71, "length")] {
        let answer = server.ask(CHAT, &with(&chat, json!({ "allowed_token_ids": [id], "max_tokens": 3 })));
        assert_eq!(answer["choices"][0]["finish_reason"], reason, "{id}");
    }
}

#[test]
fn a_damaged_or_unsupported_file_fails_with_a_one_line_error() {
    const TENSOR: &str = "blk.1.ffn_down.weight";
    let (folder, file) = (tempfile::tempdir().unwrap(), Gguf::open("mixed"));
    let (huge, tensor) = (&(1u64 << 60).to_le_bytes(), file.after(TENSOR));
    let cut = |length: usize| Gguf(file.0[..length].into());
    let edit = || file.clone();
    let cases: Vec<(Gguf, &[&str])> = vec![
        (cut(0), &["GGUF"]),
        (cut(20), &["cut short"]),
        (cut(5000), &["cut short"]),
        (cut(file.0.len() - 40), &["cut short", "ends at byte"]),
        (edit().overwrite(0, b"<htm"), &["does not start as a GGUF"]),
        (edit().overwrite(4, &[0, 0, 0, 3]), &["little-endian"]),
        (edit().overwrite(8, huge), &["claims", "tensors"]),
        (edit().overwrite(16, huge), &["claims", "keys"]),
        (edit().overwrite(24, huge), &["claims", "text"]),
        (edit().overwrite(file.after("tokenizer.ggml.tokens") + 8, huge), &["tokenizer.ggml.tokens", "claims"]),
        (edit().add("general.alignment", 0), &["alignment"]),
        (edit().overwrite(tensor, &[99]), &[TENSOR, "dimensions"]),
        (edit().overwrite(tensor + 4, huge), &[TENSOR, "too large"]),
        (edit().overwrite(tensor + 4, &[95]), &[TENSOR, "whole blocks"]),
        (edit().overwrite(tensor + 4, &[64]), &[TENSOR, "[256, 64], not [256, 96]"]),
        (edit().overwrite(tensor + 20, &[21]), &[TENSOR, "IQ3_S", "Q4_K_M"]),
        (edit().overwrite(tensor + 20, &[200]), &[TENSOR, "unknown type 200"]),
        (edit().overwrite(tensor + 24, &[0; 8]), &["impossible offset"]),
        (edit().overwrite(tensor + 24, huge), &[TENSOR, "cut short"]),
        (edit().rename(TENSOR, "blk.1.ffn_dawn.weight"), &["no tensor", TENSOR]),
        (edit().rename(TENSOR, "blk.0.ffn_down.weight"), &["twice"]),
        (edit().rename("output.weight", "cls.0_.weight"), &["cls.0_.weight", "no use"]),
        (edit().set("llama.block_count", 1), &["blk.1.", "no use"]),
        (edit().set("llama.block_count", 60_000), &["no tensor blk.2."]),
        (edit().set("llama.embedding_length", 1 << 24), &["shape"]),
        (edit().set("llama.attention.head_count", 0), &["llama.attention.head_count"]),
        (edit().set("llama.rope.dimension_count", 32), &["partial_rotary_factor"]),
        (edit().set("tokenizer.ggml.eos_token_id", 341), &["eos_token_id"]),
        (edit().rename("llama.context_length", "llama.context_lengtx"), &["llama.context_length", "required"]),
        (edit().rename("llama", "mamba"), &["architecture", "mamba"]),
        (edit().add("llama.expert_count", 8), &["expert_used_count"]),
        (edit().add("llama.rope.scaling.type", "longrope"), &["longrope"]),
        (edit().rename("gpt2", "rwkv"), &["tokenizer model", "rwkv"]),
        (edit().rename("gpt-2", "bloom"), &["pre-tokenizer", "bloom"]),
        (edit().rename("tokenizer.ggml.pre", "tokenizer.ggml.xyz"), &["does not name its pre-tokenizer"]),
        (edit().rename("a t", "q z"), &["merge", "q z"]),
        (edit().add("general.sampling.top_p", 7), &["top_p", "--generation-config none"]),
    ];
    for (file, words) in cases {
        assert_fails(file.save(folder.path().join("model.gguf")), &[], words);
    }
    assert_fails(fixture("gguf/mixed.gguf"), &["--quantize", "q8_0"], &["q4_k", "already"]);
    assert_fails("models/missing.gguf", &[], &["models/missing.gguf", "does not exist"]);
}

#[test]
fn a_split_file_needs_all_its_parts_under_their_names() {
    let (folder, name) = (tempfile::tempdir().unwrap(), |number| format!("qwen2-0000{number}-of-00003"));
    let save = |from, to| Gguf::open(&name(from)).save(folder.path().join(format!("{}.gguf", name(to))));
    let (first, last) = (save(1, 1), save(3, 3));
    assert_fails(&first, &[], &[&name(2)]);
    save(3, 2);
    assert_fails(&first, &[], &["part 3 of 3"]);
    save(2, 2);
    let expected = read_json(fixture("qwen2/expected.json"));
    for path in [&last, folder.path()] {
        assert!(Server::start(path, &["--dtype", "f32"]).mean_logprob_error(&expected) < 1e-4);
    }
    assert_fails(Gguf::open(&name(1)).save(folder.path().join("renamed.gguf")), &[], &["part 1 of 3"]);
}

#[test]
fn a_gguf_draft_model_changes_no_output() {
    let request = json!({ "prompt": ids(40, 1), "seed": 3, "max_tokens": 40, "ignore_eos": true, "logprobs": 1 });
    let answer = |server: Server| server.ask(COMPLETIONS, &request);
    let draft = |file: &str| json!({ "method": "draft_model", "model": fixture(file), "back_off": false }).to_string();
    let drafted = |answer: &Value| answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64();
    let plain = answer(Server::start(fixture("qwen3"), &["--quantize", "q8_0"]));
    for (file, min_accepted) in [("gguf/qwen3.gguf", 1), ("gguf/mixed.gguf", 0)] {
        let fast =
            answer(Server::start(fixture("qwen3"), &["--quantize", "q8_0", "--speculative-config", &draft(file)]));
        assert!(
            fast["choices"] == plain["choices"] && drafted(&fast) >= Some(min_accepted),
            "{file}: {}",
            fast["usage"]
        );
    }
}

#[test]
fn a_weight_update_accepts_only_a_gguf_file_with_the_same_types() {
    let (root, file) = (tempfile::tempdir().unwrap(), Gguf::open("mixed"));
    let scores =
        |server: &Server| server.choice(&json!({ "prompt": ids(9, 1), "echo": true, "logprobs": 0, "max_tokens": 0 }));
    let swapped = file.clone().rename("blk.1.ffn_up.weight", "blk.9.ffn_up.weight");
    let swapped = swapped
        .rename("blk.0.ffn_up.weight", "blk.1.ffn_up.weight")
        .rename("blk.9.ffn_up.weight", "blk.0.ffn_up.weight");
    let expected = scores(&Server::start(swapped.save(root.path().join("new.gguf")), &[]));
    let type_id = file.after("blk.1.ffn_down.weight") + 20;
    file.overwrite(type_id, &[2]).save(root.path().join("other.gguf"));

    let server =
        Server::start(fixture("gguf/mixed.gguf"), &["--enable-admin", "--weights-root", root.path().to_str().unwrap()]);
    let update = |path: &str| server.post("/update_weights_from_disk", &json!({ "model_path": path }));
    let outside = fixture("gguf/mixed.gguf").canonicalize().unwrap();
    for (path, word) in [("other.gguf", "q5_1"), (outside.to_str().unwrap(), "--weights-root"), (".", "several")] {
        let (status, answer) = update(path);
        assert!(status == 400 && answer.to_string().contains(word), "{answer}");
    }
    assert!(scores(&server) != expected && update("new.gguf").0 == 200 && scores(&server) == expected);
}
