//! LoRA adapters, against PEFT.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const LOAD: &str = "/v1/load_lora_adapter";
const OF_QWEN3: [&str; 3] = ["qwen3-all", "qwen3-patterns", "qwen3-qv"];

/// Serves `model` as `base`, and each adapter under its fixture's name.
fn serve(model: impl AsRef<Path>, adapters: &[&str], flags: &[&str]) -> Server {
    let modules = Vec::from_iter(adapters.iter().map(|name| format!("{name}=tests/fixtures/lora/{name}")));
    let modules = Vec::from_iter(modules.iter().map(String::as_str));
    Server::start(model, &[flags, &["--served-model-name", "base", "--lora-modules"], &modules].concat())
}

fn serve_with_root(root: &Path, flags: &[&str]) -> Server {
    let own =
        ["--enable-lora", "--enable-admin", "--served-model-name", "base", "--weights-root", root.to_str().unwrap()];
    Server::start(fixture("qwen3"), &[flags, &own].concat())
}

/// The mean error of the prompt's logprobs, in units of PEFT's own error in bf16.
fn relative_error(server: &Server, adapter: &str) -> f64 {
    let expected = with(&read_json(fixture(&format!("lora/{adapter}/expected.json"))), json!({ "model": adapter }));
    server.mean_logprob_error(&expected) / expected["mean_bf16_error"].as_f64().unwrap()
}

#[test]
fn adapters_match_peft() {
    for (base, adapters) in [("qwen3", &OF_QWEN3[..])]
        .into_iter()
        .chain(["qwen3.5", "qwen3-moe", "gemma3", "qwen2"].iter().map(|name| (*name, std::slice::from_ref(name))))
    {
        for (dtype, limit) in [("f32", 0.002), ("bf16", bf16_limit()), ("f16", bf16_limit())] {
            let server = serve(fixture(base), adapters, &["--dtype", dtype, "--max-num-batched-tokens", "50"]);
            for adapter in adapters {
                let error = relative_error(&server, adapter);
                assert!(error < limit, "{adapter} in {dtype}: {error}");
            }
        }
    }
}

#[test]
fn adapters_apply_over_quantized_weights_and_over_ggufs_order_of_heads() {
    for (model, adapter, quantize) in [
        ("qwen3", "qwen3-all", "q8_0"),
        ("gguf/qwen3.gguf", "qwen3-patterns", "none"),
        ("gguf/qwen3.5.gguf", "qwen3.5", "none"),
    ] {
        let error = relative_error(&serve(fixture(model), &[adapter], &["--quantize", quantize]), adapter);
        // Leaving the adapter out would give about 50.
        assert!(error < 4.0, "{model}: {error}");
    }
}

#[test]
fn an_adapter_may_have_been_trained_without_the_head_or_with_a_vision_tower() {
    let root = tempfile::tempdir().unwrap();
    let server = serve_with_root(root.path(), &[]);
    for layers in ["layers.", "model.language_model.layers.", "language_model.model.layers."] {
        copy_fixture_to("lora/qwen3-all", &root.path().join(layers));
        edit_json(root.path().join(layers).join("adapter_config.json"), json!({ "target_modules": ".*_proj" }));
        edit_tensors(&root.path().join(layers).join("adapter_model.safetensors"), |tensors| {
            *tensors = tensors.drain().map(|(name, tensor)| (name.replace("model.layers.", layers), tensor)).collect();
            let tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight";
            tensors.insert(tower.into(), tensors.values().next().unwrap().clone());
        });
        let request = json!({ "lora_name": "qwen3-all", "lora_path": layers, "load_inplace": true });
        server.ask("/load_lora_adapter", &request);
        assert!(relative_error(&server, "qwen3-all") < bf16_limit(), "{layers}");
    }
}

#[test]
fn a_module_that_the_config_does_not_select_is_left_out_like_one_without_tensors() {
    let root = tempfile::tempdir().unwrap();
    let (server, folder) = (serve_with_root(root.path(), &[]), root.path().join("new"));
    let logprobs = |config: Value, kept: &str| {
        copy_fixture_to("lora/qwen3-all", &folder);
        edit_json(folder.join("adapter_config.json"), config);
        edit_tensors(&folder.join("adapter_model.safetensors"), |all| all.retain(|name, _| name.contains(kept)));
        server.ask("/load_lora_adapter", &json!({ "lora_name": "a", "lora_path": "new", "load_inplace": true }));
        server.choice(&seeded("a", 0))["logprobs"].take()
    };
    let expected = logprobs(json!({ "target_modules": null }), "layers.1.mlp");
    assert_ne!(logprobs(json!({}), ""), expected);
    for config in [
        json!({ "target_modules": r".*\.1\.mlp\..*" }),
        json!({ "target_modules": ["gate_proj", "up_proj", "mlp.down_proj"], "layers_to_transform": 1 }),
        json!({ "exclude_modules": r".*(\.0\.|self_attn).*" }),
    ] {
        assert_eq!(logprobs(config.clone(), ""), expected, "{config}");
    }
}

#[test]
fn adapters_stay_within_the_memory_that_is_planned_for_them() {
    let flags = ["--backend", "portable", "--enable-lora", "--max-loras", "4096", "--max-lora-rank", "4096"];
    assert_command_fails(in_shell("ulimit -d 1048576", &sconce("serve", fixture("qwen3"), &flags)), &["--max-loras"]);

    let root = tempfile::tempdir().unwrap();
    copy_fixture_to("lora/qwen3-all", root.path());
    edit_json(root.path().join("adapter_config.json"), json!({ "r": 4096, "rank_pattern": {} }));
    edit_tensors(&root.path().join("adapter_model.safetensors"), |tensors| {
        for (name, tensor) in tensors {
            let mut shape = tensor.dims().to_vec();
            shape[usize::from(name.contains("lora_B"))] = 4096;
            *tensor = candle_core::Tensor::zeros(shape, tensor.dtype(), tensor.device()).unwrap();
        }
    });
    let flags = ["--enable-lora", "--enable-admin", "--max-lora-rank", "4096", "--device", "cpu", "--weights-root"];
    let command = sconce("serve", fixture("qwen3"), &[&flags[..], &[root.path().to_str().unwrap()]].concat());
    let server = Server::spawn(in_shell("ulimit -d 1048576", &command));
    let load =
        |name: usize| server.post("/load_lora_adapter", &json!({ "lora_name": name.to_string(), "lora_path": "." }));
    let count = (0..).find(|&name| load(name).0 != 200).unwrap();
    assert!(count > 1 && load(count).1.to_string().contains("MiB for adapters"), "{count}: {}", load(count).1);
    server.ask("/unload_lora_adapter", &json!({ "lora_name": "0" }));
    assert_eq!(load(count).0, 200);
    server.ask(COMPLETIONS, &json!({ "prompt": "a", "model": "1" }));
}

fn seeded(model: &str, index: usize) -> Value {
    json!({
        "model": model, "prompt": ids(70 + index / 4 * 9, 1), "seed": index, "max_tokens": 12, "ignore_eos": true, "logprobs": 2,
        "n": 1 + index % 3 / 2,
    })
}

#[test]
fn an_answers_bits_depend_on_no_other_adapter_in_its_batch_or_in_the_cache() {
    let ngram = json!({ "method": "ngram", "back_off": false }).to_string();
    let requests = Vec::from_iter(
        OF_QWEN3.iter().chain(&["base"]).cycle().take(12).enumerate().map(|(index, model)| seeded(model, index)),
    );
    let encodings = instruction_sets().iter().map(|&isa| (isa, "none")).chain([("", "q8_0")]);
    for (isa, quantize) in encodings {
        let start = |flags: &[&str]| {
            let mut command = sconce(
                "serve",
                fixture("qwen3"),
                &[flags, &["--quantize", quantize, "--served-model-name", "base"]].concat(),
            );
            command
                .env("SCONCE_ISA", isa)
                .arg("--lora-modules")
                .args(OF_QWEN3.map(|name| format!("{name}=tests/fixtures/lora/{name}")));
            Server::spawn(command)
        };
        let (server, choices) =
            (start(&[]), |server: &Server, request: &Value| server.ask(COMPLETIONS, request)["choices"].take());
        let alone =
            |request: &Value| choices(&server, &with(request, json!({ "cache_salt": request["seed"].to_string() })));
        let expected = Vec::from_iter(requests.iter().map(alone));
        let one_slot = ["--max-loras", "1", "--max-num-batched-tokens", "29", "--threads", "3"];
        let two_slots = ["--max-loras", "2", "--kv-cache-tokens", "256", "--speculative-config", &ngram];
        for server in [&server, &server, &start(&one_slot), &start(&two_slots)] {
            assert!(in_parallel(&requests, |request| choices(server, request)) == expected, "{isa} {quantize}");
        }
        let mut command = sconce("serve", fixture("qwen3"), &["--quantize", quantize, "--served-model-name", "base"]);
        command.env("SCONCE_ISA", isa);
        assert!(choices(&Server::spawn(command), &requests[3]) == expected[3], "without LoRA");
    }
}

#[test]
fn every_route_picks_an_adapter_by_model_or_lora_path() {
    let server = serve(fixture("qwen3"), &OF_QWEN3, &["--chat-template", TEMPLATE, "--pooling", "last"]);
    let messages = json!([{ "role": "user", "content": "a" }]);
    for (route, body, result) in [
        (COMPLETIONS, json!({ "prompt": "a", "seed": 1, "logprobs": 0 }), "/choices"),
        (CHAT, json!({ "messages": messages, "seed": 1, "max_tokens": 9, "logprobs": true }), "/choices"),
        ("/v1/messages", json!({ "messages": messages, "seed": 1, "max_tokens": 9 }), "/content"),
        ("/v1/responses", json!({ "input": "a", "seed": 1, "max_output_tokens": 9 }), "/output/0/content"),
        (GENERATE, json!({ "text": "a", "sampling_params": { "seed": 1, "max_new_tokens": 9 } }), "/output_ids"),
        ("/v1/score", json!({ "prompt": "a", "labels": ["b c"] }), "/data"),
        ("/v1/embeddings", json!({ "input": "a" }), "/data"),
    ] {
        let ask = |choice| server.ask(route, &with(&body, choice)).pointer(result).unwrap().clone();
        let adapted = ask(json!({ "model": "qwen3-all" }));
        assert_ne!(adapted, ask(json!({ "lora_path": "" })), "{route}");
        for choice in [json!({ "model": "base:qwen3-all" }), json!({ "model": "base", "lora_path": "qwen3-all" })] {
            assert_eq!(ask(choice), adapted, "{route}");
        }
        let (status, answer) =
            server.post(route, &with(&body, json!({ "lora_path": "tests/fixtures/lora/qwen3-all" })));
        assert!(status == 400 && answer.to_string().contains("no adapter is loaded"), "{route} gave {answer}");
    }
    let each = json!({ "text": ["a", "a", "a"], "lora_path": ["qwen3-all", null, "qwen3-all"], "sampling_params": { "seed": 1, "max_new_tokens": 9 } });
    let items = server.ask(GENERATE, &each);
    assert!(items[0]["output_ids"] == items[2]["output_ids"] && items[0]["output_ids"] != items[1]["output_ids"]);
    server.refusal(COMPLETIONS, &json!({ "prompt": "a", "model": "qwen3-qv", "lora_path": "qwen3-all" }), "lora_path");
    assert_eq!(server.post(COMPLETIONS, &json!({ "prompt": "a", "model": "base:other" })).0, 404);
    assert_eq!(server.ask(COMPLETIONS, &json!({ "prompt": "a", "model": "qwen3-qv" }))["model"], "qwen3-qv");
    let cards = list(&server.get("/v1/models").1["data"])
        .iter()
        .map(|card| json!([card["id"], card["parent"]]))
        .collect::<Value>();
    assert_eq!(cards, json!([["base", null], ["qwen3-all", "base"], ["qwen3-patterns", "base"], ["qwen3-qv", "base"]]));
    assert_eq!(server.post(LOAD, &json!({ "lora_name": "a", "lora_path": "." })).0, 404);
}

#[test]
fn an_adapter_is_replaced_and_unloaded_while_its_requests_go_on_and_its_pages_follow_its_contents() {
    let root = tempfile::tempdir().unwrap();
    OF_QWEN3.iter().for_each(|name| copy_fixture_to(&format!("lora/{name}"), &root.path().join(name)));
    let (server, fixed) =
        (serve_with_root(root.path(), &["--max-loras", "1"]), serve(fixture("qwen3"), &OF_QWEN3, &[]));
    let load = |name, path, in_place| {
        server.post_text(LOAD, &json!({ "lora_name": name, "lora_path": path, "load_inplace": in_place }).to_string())
    };
    let cached =
        |model| server.ask(COMPLETIONS, &seeded(model, 0))["usage"]["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!(load("policy", "qwen3-all", false), (200, "Success: LoRA adapter 'policy' added successfully.".into()));
    assert_eq!(load("policy", "qwen3-qv", false).0, 400);
    assert_eq!(load("twin", "qwen3-all", true).0, 200);
    assert_eq!(json!([cached("policy"), cached("twin"), cached("base")]), json!([0, 64, 0]));

    server.ask("/pause?mode=keep&clear_cache=false", &json!({}));
    let waiting = server.open_stream(COMPLETIONS, &seeded("policy", 0));
    assert_eq!(load("policy", "qwen3-qv", true).0, 200);
    let replaced = server.open_stream(COMPLETIONS, &seeded("policy", 0));
    let report = server.ask("/unload_lora_adapter", &json!({ "lora_name": "policy" }));
    assert_eq!(report, json!({ "success": true, "error_message": null, "loaded_adapters": { "twin": "qwen3-all" } }));
    drop(root);
    server.ask("/resume", &json!({}));
    for (chunks, adapter) in [(Vec::from_iter(waiting), "qwen3-all"), (replaced.collect(), "qwen3-qv")] {
        assert_eq!(joined(&chunks, "/choices/0/text"), fixed.text(&seeded(adapter, 0)));
    }
    assert_eq!(server.post(COMPLETIONS, &seeded("policy", 0)).0, 404);
    assert_eq!(server.post("/v1/unload_lora_adapter", &json!({ "lora_name": "policy" })).0, 404);
    assert_eq!(server.post("/unload_lora_adapter", &json!({ "lora_name": "policy" })).1["success"], false);

    server.ask("/release_memory_occupation", &json!({}));
    server.ask("/resume_memory_occupation", &json!({}));
    assert_eq!(server.choice(&seeded("twin", 0)), fixed.choice(&seeded("qwen3-all", 0)));
}

#[test]
fn an_adapter_that_cannot_be_served_is_refused_by_name() {
    let root = tempfile::tempdir().unwrap();
    let (server, folder) =
        (serve_with_root(root.path(), &["--max-lora-rank", "19", "--max-cpu-loras", "1"]), root.path().join("new"));
    let refusal =
        |name: &str, path: &str| server.refusal(LOAD, &json!({ "lora_name": name, "lora_path": path }), "lora_path");
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("modules_to_save", json!(["lm_head"])),
        ("target_parameters", json!(["experts.down_proj"])),
        ("layer_replication", json!([[0, 1]])),
        ("alora_invocation_tokens", json!([5])),
        ("trainable_token_indices", json!([5])),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("peft_type", json!("IA3")),
        ("rank_pattern", json!({ "(": 1 })),
        ("lora_alpha", json!(1e300)),
        ("an_option_of_the_future", json!(1)),
    ] {
        copy_fixture_to("lora/qwen3-all", &folder);
        edit_json(folder.join("adapter_config.json"), json!({ key: value }));
        assert!(refusal("a", "new").contains(key), "{key}");
    }
    type Edit = fn(&mut std::collections::HashMap<String, candle_core::Tensor>);
    let edits: [(Edit, &str); 5] = [
        (|tensors| tensors.retain(|name, _| !name.contains("layers.1.")), "another model"),
        (
            |tensors| {
                *tensors =
                    tensors.drain().map(|(name, tensor)| (name.replace("layers.1.", "layers.2."), tensor)).collect()
            },
            "another model",
        ),
        (
            |tensors| {
                *tensors = tensors
                    .drain()
                    .map(|(name, tensor)| (name.replace("model.layers.1.mlp.up_proj", "lm_head"), tensor))
                    .collect()
            },
            "lm_head",
        ),
        (|tensors| tensors.retain(|name, _| !name.contains("k_proj.lora_B")), "lora_B"),
        (|tensors| tensors.values_mut().for_each(|tensor| *tensor = (&*tensor * f64::NAN).unwrap()), "not finite"),
    ];
    for (edit, cause) in edits {
        copy_fixture_to("lora/qwen3-all", &folder);
        edit_tensors(&folder.join("adapter_model.safetensors"), edit);
        let config = json!({ "target_modules": ["q_proj", "k_proj"] });
        edit_json(folder.join("adapter_config.json"), config);
        assert!(refusal("a", "new").contains(cause), "{cause}");
    }
    for (adapter, cause) in
        [("qwen2", "another model"), ("qwen3.5", "another model"), ("qwen3-patterns", "--max-lora-rank")]
    {
        copy_fixture_to(&format!("lora/{adapter}"), &folder);
        assert!(refusal("a", "new").contains(cause), "{adapter}");
    }

    let outside = fixture("lora/qwen3-all").canonicalize().unwrap();
    std::os::unix::fs::symlink(&outside, root.path().join("link")).unwrap();
    for path in [outside.to_str().unwrap(), "link", "..", "missing"] {
        assert!(refusal("a", path).contains("below --weights-root"), "{path}");
    }
    copy_fixture_to("lora/qwen3-all", &folder);
    for name in ["base", "base:a"] {
        server.refusal(LOAD, &json!({ "lora_name": name, "lora_path": "new" }), "lora_name");
    }
    assert_eq!(
        server.ask("/load_lora_adapter", &json!({ "lora_name": "a", "lora_path": "new", "pinned": true }))["success"],
        true
    );
    assert!(refusal("b", "new").contains("--max-cpu-loras"));
    assert_fails(fixture("qwen3"), &["--lora-modules", "no-path"], &["NAME=PATH"]);
    assert_fails(
        fixture("qwen3"),
        &["--lora-modules", r#"{"name": "a", "path": "tests/fixtures/lora/qwen2"}"#],
        &["another model"],
    );
}
