//! Tests of the flags, the config file and start-up errors.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::*;

#[test]
fn a_broken_checkpoint_fails_with_one_line() {
    assert_fails("/no/such/folder", &[], &["/no/such/folder", "--model"]);
    assert_fails("nobody/nothing", &[], &["nobody/nothing", "HF_HUB_OFFLINE"]);
    for file in ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"] {
        let model = copy_fixture("qwen2");
        let bytes = std::fs::read(model.path().join(file)).unwrap();
        for length in [bytes.len() - 2, 20, 3, 0] {
            std::fs::write(model.path().join(file), &bytes[..length]).unwrap();
            assert_fails(model.path(), &[], &[file, "damaged"]);
        }
        std::fs::remove_file(model.path().join(file)).unwrap();
        assert_fails(model.path(), &[], &[file, "complete checkpoint"]);
    }
}

#[test]
fn an_unsupported_model_feature_is_refused_by_name() {
    for (change, word) in [
        (json!({ "model_type": "mamba" }), "mamba"),
        (json!({ "model_type": "qwen2_moe" }), "qwen2_moe"),
        (json!({ "num_experts": 8 }), "num_experts"),
        (json!({ "architectures": ["Qwen2ForTokenClassification"] }), "TokenClassification"),
        (json!({ "architectures": ["Qwen2ForSequenceClassification"] }), "score.weight"),
        (json!({ "quantization_config": { "quant_method": "hqq" } }), "hqq"),
        (json!({ "layer_types": ["full_attention", "sliding_attention"] }), "use_sliding_window"),
        (json!({ "hidden_act": "gelu" }), "hidden_act"),
        (json!({ "rope_scaling": { "rope_type": "longrope" } }), "longrope"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "num_key_value_heads": 0 }), "num_key_value_heads"),
        (json!({ "num_key_value_heads": 2 }), "must divide"),
        (json!({ "intermediate_size": 78 }), "gate_proj"),
        (json!({ "num_hidden_layers": 3 }), "layers.2"),
    ] {
        let model = copy_fixture("qwen2");
        let path = model.path().join("config.json");
        edit_json(path, change);
        assert_fails(model.path(), &[], &[word]);
    }
}

#[test]
fn an_index_of_other_shards_gives_way_only_to_one_complete_set() {
    let model = copy_fixture("qwen2");
    let path = |name: &str| model.path().join(name);
    let index = path("model.safetensors.index.json");
    std::fs::write(&index, std::fs::read_to_string(&index).unwrap().replace("-of-00002", "-of-00005")).unwrap();
    let server = Server::start(model.path(), &["--dtype", "f32"]);
    server.await_log("none of the shards");
    assert!(server.mean_logprob_error(&read_json(path("expected.json"))) < 1e-4);
    drop(server);
    for other in ["model-00001-of-00001.safetensors", "model-00002-of-00005.safetensors"] {
        std::fs::write(path(other), "").unwrap();
        assert_fails(model.path(), &[], &["has no model-00001-of-00005"]);
        std::fs::remove_file(path(other)).unwrap();
    }
    std::fs::remove_file(path("model-00002-of-00002.safetensors")).unwrap();
    assert_fails(model.path(), &[], &["has no model-00001-of-00005"]);
}

#[test]
fn weights_with_more_layers_than_the_config_are_refused() {
    let model = copy_fixture("qwen3");
    let path = model.path().join("config.json");
    edit_json(&path, json!({ "num_hidden_layers": 1, "layer_types": null }));
    assert_fails(model.path(), &[], &["have 2 layers", "num_hidden_layers is 1"]);
    // The extra layer is accepted if it is an MTP layer.
    edit_weights(model.path(), |tensors| {
        tensors.insert("model.layers.1.eh_proj.weight".into(), tensors["model.norm.weight"].clone());
    });
    Server::start(model.path(), &[]);
    let gguf = Gguf::open("qwen3").set("qwen3.block_count", 1).save(model.path().join("short.gguf"));
    assert_fails(gguf, &[], &["more layers", "block_count"]);
}

/// Returns the command for a server that takes as much KV cache as it may, and records its reservation in `folder`.
fn unbounded_cache_server(folder: &Path) -> Command {
    let mut command = sconce("serve", fixture("qwen3"), &["--device", "cpu", "--max-num-seqs", "10000000"]);
    command.env("TMPDIR", folder);
    command
}

fn cache_mib(server: &Server) -> f64 {
    let log = server.await_log("cache of");
    log.split_once(" tokens (").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn servers_on_one_host_count_each_others_caches() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Server::spawn(unbounded_cache_server(folder.path()));
    let servers = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(start)).map(|server| server.join().unwrap()));
    let mut sizes = servers.each_ref().map(cache_mib);
    sizes.sort_by(|a, b| b.total_cmp(a));
    // Each server takes half of what the others leave. The margins are wide because other tests change the free memory.
    assert!(sizes[1] < 0.7 * sizes[0] && sizes[2] < 0.4 * sizes[0], "{sizes:?}");
    let many_servers: Vec<_> = (0..12).map(|_| start()).collect();
    assert!(cache_mib(&many_servers[11]) >= 127.0);
    assert_eq!(many_servers[11].get("/v1/models").1["data"][0]["max_model_len"], 4096);

    // Dropping the servers kills them, so their reservation files are left behind.
    drop((servers, many_servers));
    let alone = start();
    assert!(cache_mib(&alone) > 0.7 * sizes[0]);
    let records = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!(records.read_dir().unwrap().count(), 1);

    // A world-writable folder is not trusted, and a folder that cannot be created does not stop the server.
    std::fs::set_permissions(&records, PermissionsExt::from_mode(0o777)).unwrap();
    for temporary in [folder.path(), &folder.path().join("missing")] {
        let server = Server::spawn(unbounded_cache_server(temporary));
        assert!(cache_mib(&server) > 0.7 * sizes[0] && server.log().contains("TMPDIR"), "{}", server.log());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_cache_leaves_room_for_requests_under_a_tight_limit() {
    let folder = tempfile::tempdir().unwrap();
    let (server, mut limited) = (unbounded_cache_server(folder.path()), Command::new("sh"));
    limited.args(["-c", "ulimit -d 870400 && exec \"$@\"", "sh"]).arg(server.get_program()).args(server.get_args());
    limited.args(["--threads", "2"]).env("TMPDIR", folder.path()).env("RUST_LOG", "sconce=info");
    // Of these 850 MiB, requests may hold 512 and their overhead 256.
    let size = cache_mib(&Server::spawn(limited));
    assert!((127.0..=129.0).contains(&size), "{size}");
}

#[test]
fn invalid_settings_fail_with_one_line() {
    let (model, file) = (fixture("qwen3"), tempfile::NamedTempFile::new().unwrap());
    let path = file.path().to_str().unwrap();
    for (config, word) in [
        ("max_num_seq = 4", "max_num_seq"),
        ("threads = 0", "threads"),
        ("port = \"eighty\"", "port"),
        ("device = \"tpu\"", "tpu"),
        ("\n\nhost = ", "line 3"),
        ("[sampling]\ntemperatur = 1", "sampling.temperatur"),
        ("[sampling]\ntop_p = 3", "sampling.top_p"),
        ("[sampling]\ntemperature = nan", "temperature"),
        ("[adaptive]\nthinking_gate = 2", "adaptive.thinking_gate"),
        ("[adaptive]\nthinking_gates = 1", "adaptive.thinking_gates"),
        ("[adaptive]\nboosts = [[8, 11]]", "adaptive.boosts"),
        ("[reasoning.budgets]\nhuge = 2", "huge"),
    ] {
        std::fs::write(path, config).unwrap();
        assert_fails(&model, &["--config", path], &[word]);
    }
    std::fs::write(path, "{% for %}").unwrap();
    assert_fails(&model, &["--chat-template", path], &["not valid", "--chat-template"]);
    assert_fails(&model, &["--config", "/no/such.toml"], &["/no/such.toml"]);
    assert_fails(&model, &["--enable-return-routed-experts"], &["no experts", "--enable-return-routed-experts"]);
    assert_fails(&model, &["--trace-file", "/no/such/trace"], &["--trace-file"]);
    assert_fails(&model, &["--max-model-len", "4097"], &["4096", "--max-model-len"]);
    assert_fails(&model, &["--max-model-len", "100", "--kv-cache-tokens", "64"], &["100", "64"]);
    assert_fails(&model, &["--kv-cache-tokens", "4000000000"], &["--kv-cache-tokens"]);
    assert_fails(&model, &["--device", "cpu", "--backend", "portable", "--dtype", "bf16"], &["only f32"]);
    assert_fails(&model, &["--device", if cfg!(feature = "metal") { "cuda" } else { "metal" }], &["--features"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_fails(&model, &["--port", &port], &[&port, "--port"]);
}

#[test]
fn the_log_names_the_setup_and_yarn_lengthens_the_context() {
    let mut command = sconce("serve", fixture("qwen2-yarn"), &["--device", "cpu"]);
    command.env("SCONCE_ISA", "plain");
    let server = Server::spawn(command);
    assert!(
        ["qwen2-yarn", "device cpu", "instruction set plain", "cache of"]
            .iter()
            .all(|word| server.log().contains(word))
    );
    assert!(
        server.ask(COMPLETIONS, &json!({ "prompt": "a" }))["system_fingerprint"]
            .as_str()
            .unwrap()
            .ends_with("sconce-cpu-v1-bf16")
    );
    assert_eq!(server.get("/v1/models").1["data"][0]["max_model_len"], 512);
}

#[test]
fn boolean_flags_override_the_config_file() {
    let table = Table::constant(&[("a", 1.0), ("b", 0.0)]);
    for (config, flags, is_greedy) in [
        ("force_greedy = true", &[][..], true),
        ("force_greedy = true", &["--force-greedy", "false"], false),
        ("force_greedy = false", &["--force-greedy"], true),
        ("force_greedy = false", &[], false),
    ] {
        let server = table.serve_with_config(config, flags);
        let request = json!({ "prompt": "a", "max_tokens": 4, "logit_bias": { server.id("b").to_string(): 50 }, "presence_penalty": 2 });
        assert_eq!(server.text(&request), if is_greedy { "aaaa" } else { "bbbb" });
        assert_eq!(server.text(&with(&request, json!({ "bad_words": ["a"] }))), "bbbb");
    }
}

#[test]
fn sampling_defaults_come_from_the_request_then_the_file_then_the_model() {
    let model = copy_fixture("qwen3");
    std::fs::write(
        model.path().join("generation_config.json"),
        r#"{"temperature": 0.5, "top_k": 20, "eos_token_id": [7, 8], "do_sample": true}"#,
    )
    .unwrap();
    let effective_settings = |server: &Server, fields| {
        let trace = &server.choice(&with(&json!({ "prompt": "a", "trace": true }), fields))["trace"][0];
        json!([trace["temperature"], trace["remaining"]["top_k"], trace["decided_by"]])
    };
    let server =
        Server::with_config(model.path(), "[sampling]\ntemperature = 0.25\nmax_tokens = 5\nignore_eos = true", &[]);
    assert!(server.log().contains(r#""temperature":0.25"#) && server.log().contains(r#""top_k":20"#));
    assert_eq!(effective_settings(&server, json!({ "temperature": null })), json!([0.25, 20, "sample"]));
    assert_eq!(effective_settings(&server, json!({ "temperature": 2, "top_k": -1 })), json!([2.0, 332, "sample"]));
    for (fields, length) in [(json!({}), 5), (json!({ "ignore_eos": false }), 1)] {
        let answer = server.ask(COMPLETIONS, &with(&json!({ "prompt": "a", "allowed_token_ids": [0, 2, 8] }), fields));
        assert_eq!(answer["usage"]["completion_tokens"], length);
    }
    let server = Server::start(model.path(), &["--generation-config", "none"]);
    assert_eq!(effective_settings(&server, json!({})), json!([1.0, 332, "sample"]));
}

#[test]
fn the_shipped_configs_start() {
    let mut files: Vec<_> = Path::new("configs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().unwrap() == "toml");
    assert!(!files.is_empty());
    for file in files {
        let table = Table::constant(&[("yes", 1.0), ("no", 0.0)]);
        let config = std::fs::read_to_string(file).unwrap();
        table.serve_with_config(&config, &["--max-model-len", "64"]).choice(&json!({ "prompt": "a" }));
    }
}
