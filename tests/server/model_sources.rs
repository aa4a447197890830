//! Where `--model` finds its files (a folder, the Hub or Ollama's store), and which text encodings they may have.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_folder_with_one_model_needs_no_file_name() {
    let folder = tempfile::tempdir().unwrap();
    Gguf::open("qwen3").save(folder.path().join("tiny-BF16.gguf"));
    for other in ["mmproj-F16.gguf", "._tiny-BF16.gguf", "config.json"] {
        std::fs::write(folder.path().join(other), "{}").unwrap();
    }
    assert!(Server::start(folder.path(), &[]).log().contains("Qwen3"));
    Gguf::open("mixed").save(folder.path().join("tiny-Q4_K_M.gguf"));
    assert_fails(folder.path(), &[], &["several", "tiny-BF16.gguf, tiny-Q4_K_M.gguf"]);
}

fn serve_from(hub: &Hub, cache: &Path, model: &str, offline: &str) -> Command {
    let mut command = hub.attach(sconce("serve", model, &[]), cache);
    command.env("HF_HUB_OFFLINE", offline);
    command
}

#[test]
fn a_repository_with_both_formats_gives_safetensors_unless_a_tag_is_named() {
    let read = |name: &str| (name.to_owned(), std::fs::read(fixture("qwen3").join(name)).unwrap());
    let files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"].map(read);
    let gguf = ("tiny-Q4_K_M.gguf".into(), Gguf::open("mixed").0);
    let hub = Hub::start("owner/tiny-and-gguf", files.into_iter().chain([gguf]).collect());
    let cache = tempfile::tempdir().unwrap();
    for (model, family) in [("owner/tiny-and-gguf", "Qwen3"), ("owner/tiny-and-gguf:Q4_K_M", "Llama")] {
        for offline in ["0", "1"] {
            assert!(Server::spawn(serve_from(&hub, cache.path(), model, offline)).log().contains(family), "{model}");
        }
    }
}

#[test]
fn the_hub_gives_only_the_named_file_and_the_cache_keeps_it() {
    let shard = |number| format!("qwen2-0000{number}-of-00003");
    let shards = [1, 2, 3].map(|number| (format!("F16/{}.gguf", shard(number)), shard(number)));
    let whole = [
        ("tiny-BF16.gguf", "qwen3"),
        ("tiny-Q4_K_M.gguf", "mixed"),
        ("mmproj-Q4_K_M.gguf", "blocks"),
        ("config.json", "blocks"),
    ];
    let files = whole.map(|(name, file)| (name.into(), file.into())).into_iter().chain(shards.clone());
    let hub = Hub::start("owner/tiny-GGUF", files.map(|(name, file)| (name, Gguf::open(&file).0)).collect());
    let cache = tempfile::tempdir().unwrap();
    let command = |model: &str, offline: &str| serve_from(&hub, cache.path(), model, offline);
    for (tag, family, downloads) in [
        (":bf16", "Qwen3", vec!["tiny-BF16.gguf".to_owned()]),
        (":F16", "Qwen2", shards.map(|shard| shard.0).into()),
        ("", "Llama", vec!["tiny-Q4_K_M.gguf".into()]),
        (":Q4_K_M", "Llama", Vec::new()),
    ] {
        for offline in ["0", "1"] {
            assert!(Server::spawn(command(&format!("owner/tiny-GGUF{tag}"), offline)).log().contains(family), "{tag}");
        }
        assert_eq!(hub.take_downloads(), downloads);
    }
    assert_command_fails(command("owner/tiny-GGUF:Q5_K_M", "0"), &["Q5_K_M", "tiny-BF16.gguf, tiny-Q4_K_M.gguf"]);
    assert_command_fails(command("owner/tiny-GGUF:Q5_K_M", "1"), &["Q5_K_M", "HF_HUB_OFFLINE"]);
    assert_command_fails(command("owner/other:Q4_K_M", "0"), &["owner/other", "check the id"]);
}

fn pull(root: &Path, name: &str, layers: &[(&str, Vec<u8>)]) {
    let layer = |(kind, bytes): &(&str, Vec<u8>)| {
        let hash = format!("{:064x}", bytes.len());
        Gguf(bytes.clone()).save(root.join(format!("blobs/sha256-{hash}")));
        json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}") })
    };
    let manifest = json!({ "schemaVersion": 2, "layers": layers.iter().map(layer).collect::<Value>() });
    Gguf(manifest.to_string().into()).save(root.join("manifests").join(name));
}

#[test]
fn a_model_that_ollama_pulled_comes_with_its_parameters() {
    let home = tempfile::tempdir().unwrap();
    let root = home.path().join(".ollama/models");
    let model = ("model", Gguf::open("qwen3").add("general.sampling.temp", 0.9).add("general.sampling.top_p", 0.8).0);
    let parameters = json!({
        "stop": ["<|im_start|>", "aaa"], "temperature": 0.3, "repeat_penalty": 1.2, "num_predict": 5,
        "num_ctx": 8192, "mirostat": 1,
    });
    let layers = [("template", b"{{ .Prompt }}".to_vec()), model.clone(), ("params", parameters.to_string().into())];
    pull(&root, "registry.ollama.ai/library/tiny/latest", &layers);
    pull(&root, "registry.ollama.ai/someone/tiny/1b", &[("model", Gguf::open("mixed").0)]);
    pull(&root, "hub.example/someone/tiny/lora", &[model, ("adapter", vec![1])]);
    let command = |name: &str| {
        let mut command = sconce("serve", format!("ollama:{name}"), &[]);
        command.env("OLLAMA_MODELS", &root);
        command
    };

    let server = Server::spawn(command("tiny"));
    let logged =
        [r#""temperature":0.3"#, r#""top_p":0.8"#, r#""repetition_penalty":1.2"#, r#"_window":64"#, "mirostat"];
    assert!(
        logged.iter().all(|text| server.log().contains(text)) && !server.log().contains("num_ctx"),
        "{}",
        server.log()
    );
    for (token, text, reason) in [("<|im_start|>", "", "stop"), ("a", "", "stop"), ("b", "bbbbb", "length")] {
        let choice = server.choice(&json!({ "prompt": "the", "allowed_token_ids": [server.id(token)] }));
        assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(text), &json!(reason)));
    }
    let (status, answer) = server.post(CHAT, &json!({ "messages": [{ "role": "user", "content": "a" }] }));
    assert!(status == 400 && answer.to_string().contains("--chat-template"), "{answer}");

    let mut from_home = command("someone/tiny:1b");
    if device() == "cpu" {
        from_home.env("OLLAMA_MODELS", "").env("HOME", home.path());
    }
    assert!(Server::spawn(from_home).log().contains("Llama"));
    assert_command_fails(command("tiny:7b"), &["tiny:7b", "ollama pull"]);
    assert_command_fails(command("../tiny"), &["no name"]);
    assert_command_fails(command("hub.example/someone/tiny:lora"), &["LoRA"]);
    std::fs::remove_dir_all(root.join("blobs")).unwrap();
    assert_command_fails(command("tiny"), &["lacks sha256-", "pull it again"]);
}

/// Checks that the model answers the same whichever encoding and line ends its `files` have. Each file is given as a
/// text or as JSON.
fn assert_encodings_change_nothing(folder: &Path, files: &Value) {
    let answer_with = |encode: &dyn Fn(String) -> Vec<u8>| {
        for (name, content) in files.as_object().unwrap() {
            let text = content.as_str().map_or_else(|| format!("{content:#}\n"), str::to_owned);
            std::fs::write(folder.join(name), encode(text)).unwrap();
        }
        let server = Server::start(folder, &[]);
        let prompt = server.ask("/tokenize", &json!({ "messages": [{ "role": "user", "content": "the caf <new>" }] }));
        server.choice(&json!({ "prompt": prompt["tokens"], "echo": true, "seed": 1, "logprobs": 1 }))
    };
    let expected = answer_with(&String::into_bytes);
    assert_eq!(answer_with(&|text| format!("\u{feff}{text}").into()), expected, "UTF-8 with a BOM");
    assert_eq!(answer_with(&|text| text.replace('\n', "\r\n").into()), expected, "CRLF");
    for (name, to_bytes) in [("UTF-16LE", u16::to_le_bytes as fn(u16) -> [u8; 2]), ("UTF-16BE", u16::to_be_bytes)] {
        let encode = |text: String| format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect();
        assert_eq!(answer_with(&encode), expected, "{name}");
    }
}

#[test]
fn a_checkpoints_text_files_may_have_a_bom_or_crlf_or_be_utf16() {
    const CHAT_TEMPLATE: &str = "a\n{{ messages[0].content }}\nb";
    let sharded = copy_fixture("qwen2");
    let json = |name: &str| read_json(sharded.path().join(name));
    let files = json!({
        "config.json": json("config.json"),
        "generation_config.json": { "top_k": 3, "max_new_tokens": 5 },
        "model.safetensors.index.json": json("model.safetensors.index.json"),
        "tokenizer.json": json("tokenizer.json"),
        "tokenizer_config.json": { "tokenizer_class": "Qwen2Tokenizer" },
        "special_tokens_map.json": { "pad_token": "<new>" },
        "added_tokens.json": { "caf": 332 },
        "chat_template.json": { "chat_template": CHAT_TEMPLATE },
    });
    assert_encodings_change_nothing(sharded.path(), &files);

    // The quantisation config is a part of `config.json`. This model also has the older layout of a tokenizer.
    let quantized = copy_quantized("gptq");
    let json = |name: &str| read_json(quantized.path().join(name));
    let bpe = json("tokenizer.json")["model"].take();
    let merges: Vec<[String; 2]> = serde_json::from_value(bpe["merges"].clone()).unwrap();
    std::fs::remove_file(quantized.path().join("tokenizer.json")).unwrap();
    let files = json!({
        "config.json": json("config.json"),
        "tokenizer_config.json": { "tokenizer_class": "Qwen2Tokenizer" },
        "vocab.json": bpe["vocab"],
        "merges.txt": merges.iter().map(|pair| pair.join(" ") + "\n").collect::<String>(),
        "chat_template.jinja": CHAT_TEMPLATE,
    });
    assert_encodings_change_nothing(quantized.path(), &files);
}
