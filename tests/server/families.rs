//! Tests of how each family's config is read: its defaults, its refusals, and what a weight update may change.

use std::path::Path;

use sconce::internals::Checkpoint;
use serde_json::{Map, Value, json};

use crate::support::*;

/// Changes the settings of a checkpoint's text model, and removes the keys in `removed`.
fn edit_config(folder: &Path, change: Value, removed: &[&str]) {
    let path = folder.join("config.json");
    let mut config = read_json(&path);
    let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
    *text = with(text, change);
    text.as_object_mut().unwrap().retain(|key, _| !removed.contains(&key.as_str()));
    std::fs::write(path, config.to_string()).unwrap();
}

#[test]
fn a_feature_that_a_family_lacks_or_an_impossible_size_is_refused_by_name() {
    for (family, change, word) in [
        ("gemma3", json!({ "final_logit_softcapping": 30 }), "final_logit_softcapping"),
        ("gemma3-multimodal", json!({ "attn_logit_softcapping": 50 }), "attn_logit_softcapping"),
        ("gemma3", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("gemma3", json!({ "hidden_activation": "gelu" }), "hidden_activation"),
        ("gemma3", json!({ "rope_parameters": { "rope_theta": 5 } }), "rope_parameters.rope_theta"),
        ("gemma3", json!({ "sliding_window": null }), "needs a sliding_window"),
        ("gemma3", json!({ "query_pre_attn_scalar": 0 }), "query_pre_attn_scalar"),
        ("gemma3-multimodal", json!({ "sliding_window_pattern": 0 }), "sliding_window_pattern"),
        ("gemma3-multimodal", json!({ "model_type": "llama" }), "text_config.model_type"),
        ("mistral", json!({ "model_type": "ministral3" }), "ministral3"),
        ("mistral", json!({ "rope_parameters": { "llama_4_scaling_beta": 0.1 } }), "llama_4_scaling_beta"),
        ("mistral", json!({ "sliding_window": 0 }), "sliding_window"),
        ("mistral", json!({ "layer_types": ["chunked_attention"] }), "chunked_attention"),
        ("gemma3", json!({ "layer_types": ["sliding_attention", "full_attention"] }), "each of the 5 layers"),
        ("qwen3.5", json!({ "layer_types": ["linear_attention"] }), "each of the 4 layers"),
        ("mixtral", json!({ "num_experts_per_tok": 6 }), "num_experts_per_tok"),
        ("mixtral", json!({ "num_local_experts": 4096, "num_experts_per_tok": 65 }), "num_experts_per_tok"),
        ("mixtral", json!({ "num_local_experts": 4097 }), "num_local_experts"),
        ("mixtral", json!({ "num_local_experts": 4 }), "gate.weight"),
        ("granite", json!({ "logits_scaling": 0 }), "logits_scaling"),
        ("granite", json!({ "layer_types": ["sliding_attention"] }), "sliding_attention"),
        ("granite-moe", json!({ "model_type": "granitemoehybrid" }), "granitemoehybrid"),
        ("granite-moe", json!({ "intermediate_size": 1 << 24 }), "shape"),
        ("smollm3", json!({ "no_rope_layers": [1] }), "no_rope_layers"),
        ("qwen3-moe", json!({ "decoder_sparse_step": 0 }), "decoder_sparse_step"),
        ("qwen3-moe", json!({ "mlp_only_layers": [] }), "layers.1.mlp.gate.weight"),
        ("qwen3.5-moe", json!({ "shared_expert_intermediate_size": 27 }), "shared_expert"),
    ] {
        let model = copy_fixture(family);
        edit_config(model.path(), change, &[]);
        assert_fails(model.path(), &[], &[word]);
    }
}

#[test]
fn windows_follow_the_rules_and_defaults_of_transformers() {
    let long = json!({ "max_position_embeddings": 5000 });
    let (full, sliding) = ("full_attention", "sliding_attention");
    let switched_on = json!({ "use_sliding_window": true, "sliding_window": 9 });
    // Each layer's window, where 0 is none.
    for (family, change, removed, expected) in [
        ("mistral", long.clone(), &["sliding_window"][..], &[4096, 4096][..]),
        ("mistral", json!({}), &["sliding_window"], &[0, 0]),
        ("mistral", with(&long, json!({ "sliding_window": null })), &[], &[0, 0]),
        ("mistral", json!({ "sliding_window": 9, "layer_types": [full, sliding] }), &[], &[0, 9]),
        ("mixtral", long.clone(), &["sliding_window"], &[0, 0]),
        ("llama", json!({ "sliding_window": 9, "num_hidden_layers": 2 }), &[], &[0, 0]),
        ("qwen3", json!({ "sliding_window": 9, "max_window_layers": 1 }), &["layer_types"], &[0, 0]),
        ("qwen3", with(&switched_on, json!({ "max_window_layers": 1 })), &["layer_types"], &[0, 9]),
        ("qwen3-moe", with(&switched_on, json!({ "max_window_layers": 1 })), &[], &[9, 9, 9]),
        ("smollm3", switched_on.clone(), &["no_rope_layers"], &[0, 0, 0, 9, 0]),
        ("gemma3", json!({ "sliding_window": 9, "sliding_window_pattern": 3 }), &["layer_types"], &[9, 9, 0, 9, 9]),
    ] {
        let model = copy_fixture(family);
        edit_config(model.path(), change.clone(), removed);
        let config = Checkpoint::open(model.path().to_str().unwrap()).unwrap().config;
        let first_positions = config.layers.iter().map(|layer| layer.window().unwrap().first_position(9999));
        let windows: Vec<_> = first_positions.map(|first| (10_000 - first) % 10_000).collect();
        assert_eq!(windows, expected, "{family} {change}");
    }
}

#[test]
fn the_text_model_of_a_multimodal_mistral_runs() {
    let model = copy_fixture("mistral");
    let path = model.path().join("config.json");
    let outer = json!({ "model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"] });
    std::fs::write(&path, with(&outer, json!({ "text_config": read_json(&path) })).to_string()).unwrap();
    edit_weights(model.path(), |tensors| {
        *tensors = tensors.drain().map(|(name, tensor)| (format!("language_model.{name}"), tensor)).collect();
    });
    let expected = read_json(fixture("mistral/expected.json"));
    assert!(Server::start(model.path(), &["--dtype", "f32"]).mean_logprob_error(&expected) < 1e-4);
}

#[test]
fn ollamas_file_of_gemma_gets_the_rotary_scaling_that_it_lacks_and_no_logit_cap() {
    let folder = tempfile::tempdir().unwrap();
    let file = Gguf::open("gemma3-multimodal").add("gemma3.final_logit_softcapping", 30);
    assert_fails(file.save(folder.path().join("capped.gguf")), &[], &["final_logit_softcapping"]);
    let file = file.add("gemma3.rope.global.freq_base", 1_000_000).set("gemma3.context_length", 131_072);
    let rope = ["scaling.type", "scaling.factor", "freq_base_swa", "freq_base"].map(|key| format!("gemma3.rope.{key}"));
    let lacking = rope.into_iter().chain(["gemma3.attention.layer_norm_rms_epsilon".into()]);
    let file = lacking.fold(file, |file, key| file.rename(&key, &key.to_uppercase()));
    let server =
        Server::start(file.save(folder.path().join("ollama.gguf")), &["--dtype", "f32", "--max-model-len", "999"]);
    assert!(server.mean_logprob_error(&read_json(fixture("gemma3-multimodal/variants.json"))["usual-scale"]) < 1e-4);
}

#[test]
fn a_weight_update_replaces_experts_and_keeps_every_setting() {
    let request = json!({ "prompt": ids(60, 1), "echo": true, "logprobs": 0, "max_tokens": 0 });
    for (family, changes) in [
        ("granite-moe", json!({ "logits_scaling": 1, "residual_multiplier": 1, "num_experts_per_tok": 1 })),
        ("qwen3-moe", json!({ "norm_topk_prob": false, "mlp_only_layers": [0] })),
        ("gemma3-multimodal", json!({ "sliding_window": 7, "rope_local_base_freq": 7, "query_pre_attn_scalar": 7 })),
    ] {
        let root = tempfile::tempdir().unwrap();
        let new = root.path().join("new");
        let server =
            Server::start(fixture(family), &["--enable-admin", "--weights-root", root.path().to_str().unwrap()]);
        let update = || server.post("/update_weights_from_disk", &json!({ "model_path": "new" }));
        for change in changes.as_object().unwrap().clone() {
            copy_fixture_to(family, &new);
            edit_config(&new, Map::from_iter([change]).into(), &[]);
            let (status, answer) = update();
            assert!(status == 400 && answer.to_string().contains("where the served model has"), "{answer}");
        }
        copy_fixture_to(family, &new);
        scale_weights(&new, if family == "granite-moe" { "block_sparse_moe" } else { "mlp" }, 1.5);
        let expected = Server::start(&new, &[]).choice(&request);
        assert!(server.choice(&request) != expected && update().0 == 200 && server.choice(&request) == expected);
    }
}

#[test]
fn check_compares_with_candle_transformers_where_that_has_the_model() {
    let has_cpu_experts = !cfg!(feature = "cuda");
    for (family, change, verdict) in [
        ("mistral", json!({ "sliding_window": null }), "mean logprob difference"),
        ("mistral", json!({}), "skipped, since it lacks this model's sliding windows"),
        ("granite-moe", json!({}), "skipped, since it lacks this model's multipliers"),
        ("qwen3-moe", json!({ "num_hidden_layers": 1 }), if has_cpu_experts { "mean logprob" } else { "skipped" }),
    ] {
        let model = copy_fixture(family);
        edit_config(model.path(), change, &[]);
        if family == "qwen3-moe" {
            edit_weights(model.path(), |tensors| tensors.retain(|name, _| !name.contains("layers.1.")));
        }
        let output = sconce("check", model.path(), &["--dtype", "f32"]).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && report.contains(&format!("candle-transformers: {verdict}")), "{report}");
    }
}

/// Writes a Mixtral with 128 experts of 3 × 4 Mi weights each, and 4.67 Mi other weights. Its file is one large hole.
#[cfg(target_os = "linux")]
fn large_mixtral(is_fp8: bool) -> tempfile::TempDir {
    let model = copy_fixture("mixtral");
    let sizes = json!({
        "num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 4096, "num_local_experts": 128,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "vocab_size": 341,
        "quantization_config": is_fp8.then(|| json!({ "quant_method": "fp8" })),
    });
    edit_config(model.path(), sizes, &[]);
    let (mut header, mut end) = (json!({}), 0);
    let mut add = |name: &str, dtype: &str, shape: &[u64]| {
        let start = end;
        end += shape.iter().product::<u64>() * if dtype == "BF16" { 2 } else { 1 };
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
    };
    for name in ["embed_tokens", "lm_head"] {
        add(&format!("{name}.weight"), "BF16", &[341, 1024]);
    }
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        add(&format!("{name}.weight"), "BF16", &[1024]);
    }
    for name in ["q", "k", "v", "o"] {
        add(&format!("layers.0.self_attn.{name}_proj.weight"), "BF16", &[1024, 1024]);
    }
    add("layers.0.mlp.gate.weight", "BF16", &[128, 1024]);
    for (name, shape) in [("gate_up_proj", [128, 8192, 1024]), ("down_proj", [128, 1024, 4096])] {
        add(&format!("layers.0.mlp.experts.{name}"), if is_fp8 { "F8_E4M3" } else { "BF16" }, &shape);
        if is_fp8 {
            add(&format!("layers.0.mlp.experts.{name}_scale_inv"), "BF16", &[128]);
        }
    }
    let (path, header) = (model.path().join("model.safetensors"), header.to_string().into_bytes());
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    std::fs::File::options().write(true).open(path).unwrap().set_len(8 + header.len() as u64 + end).unwrap();
    model
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_that_does_not_fit_is_refused_with_a_quantization_that_would() {
    let (floats, fp8) = (large_mixtral(false), large_mixtral(true));
    // q8_0 has 8.5 bits. q4_k_m has 4.5, and 6.5625 in the down projections of the last layer.
    let both = "--quantize q8_0 (about 1637 MiB) or --quantize q4_k_m (about 999 MiB) would fit";
    for (model, limit_mib, flags, words) in [
        (&floats, 2200, &[][..], ["the weights need 3081 MiB", both]),
        (
            &floats,
            1500,
            &["--quantize", "q8_0"],
            ["the weights need 1637 MiB", "us; --quantize q4_k_m (about 999 MiB)"],
        ),
        (&floats, 600, &[], ["no quantisation would fit", "Q2_K"]),
        (&floats, 1500, &["--backend", "portable"], ["no quantisation would fit", "q8_0 (about 1637 MiB)"]),
        (&fp8, 1250, &[], ["a Q4_K_M GGUF file", "MiB) would fit"]),
        (&fp8, 2200, &["--dtype", "f32"], ["the weights need 6163 MiB", "--dtype f32 widens them"]),
    ] {
        let server = sconce("serve", model.path(), &[flags, &["--device", "cpu", "--threads", "1"]].concat());
        let mut limited = std::process::Command::new("sh");
        limited.args(["-c", &format!("ulimit -d {} && exec \"$@\"", limit_mib << 10), "sh"]);
        limited.arg(server.get_program()).args(server.get_args());
        assert_command_fails(limited, &words);
    }
}
