//! Tests that apply only to the tuned CUDA back end.

use serde_json::json;

use crate::gpu::{allocates, log_of, replays, request, serve};
use crate::support::*;

#[test]
fn cuda_graphs_match_eager_launches_bit_for_bit_with_either_matmul() {
    let versions = regex::Regex::new(r"-nvrtc-\d+\.\d+\.\d+-driver-\d+\.\d+-r").unwrap();
    for (matmul, name) in [("cublas", "-cublas-"), ("own", "-own-matmul-")] {
        let [replayed, launched] = ["1", "0"].map(|graphs| {
            let server = serve("qwen3", &[("SCONCE_CUDA_MATMUL", matmul), ("SCONCE_CUDA_GRAPHS", graphs)], &[]);
            let answer = server.ask(COMPLETIONS, &request(json!({})));
            let fingerprint = answer["system_fingerprint"].as_str().unwrap();
            assert!(fingerprint.contains(name) && versions.is_match(fingerprint), "{fingerprint}");
            (
                answer["choices"].clone(),
                log_of(&server, &request(json!({ "cache_salt": "new" }))).contains("replaying a graph"),
            )
        });
        assert_eq!((replayed.0, replayed.1, launched.1), (launched.0, true, false));
    }
}

#[test]
fn a_mistyped_variable_ends_start_up() {
    for (name, value, remedy) in [
        ("SCONCE_CUDA_MATMUL", "ours", "cublas or own"),
        ("SCONCE_CUDA_TILE", "Large", "small or medium or large"),
        ("SCONCE_CUDA_GRAPHS", "off", "0 or 1"),
        ("SCONCE_CUDA_PROFILE", "no/such/folder/profile", "cannot write"),
    ] {
        // The second model has a head size that the portable back end would serve.
        for model in ["qwen3", "llama"] {
            let mut command = sconce("serve", fixture(model), &["--device", "cuda"]);
            command.env(name, value);
            assert_command_fails(command, &[name, value, remedy]);
        }
    }
}

#[test]
fn a_profile_has_each_kernels_time_and_changes_no_answer() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let [plain, profiled] = ["", file.path().to_str().unwrap()].map(|path| {
        let variables = [("SCONCE_CUDA_MATMUL", "own"), ("SCONCE_CUDA_PROFILE", path)];
        serve("qwen3", &variables, &[]).ask(COMPLETIONS, &request(json!({})))["choices"].take()
    });
    let profile = std::fs::read_to_string(file.path()).unwrap();
    assert!(plain == profiled && profile.starts_with("# sconce CUDA profile 1: "), "{profile}");
    for kernel in ["matmul_", "prefill_attention", "decode_attention"] {
        let line = profile.lines().find(|line| line.starts_with(kernel)).unwrap();
        let figures: Vec<f64> = line.split('\t').skip(1).map(|figure| figure.parse().unwrap()).collect();
        assert!(figures.len() == 4 && figures[0] >= 1.0 && figures[1] > 0.0, "{line}");
    }
}

#[test]
fn steps_with_experts_and_windows_replay_graphs_that_match_eager_launches() {
    // The output leaves the first pages behind the window, and its tokens choose other experts from step to step.
    let request = request(json!({ "prompt": ids(50, 1), "n": 1, "max_tokens": 50 }));
    let with_routes = ["--enable-return-routed-experts"];
    for (model, flags) in [("qwen3.5-moe", &[][..]), ("mixtral", &with_routes), ("gemma3", &[])] {
        let [server, eager] = ["1", "0"].map(|graphs| serve(model, &[("SCONCE_CUDA_GRAPHS", graphs)], flags));
        assert!(!server.log().contains("portable back end"), "{}", server.log());
        assert_eq!(server.choice(&request), eager.choice(&request), "{model}");
        let log = log_of(&server, &with(&request, json!({ "cache_salt": "new", "seed": 2 })));
        assert!(replays(&log) >= 49 && !allocates(&log), "{log}");
        assert_eq!(log.contains("downloaded routes"), !flags.is_empty(), "{log}");
    }
}

#[test]
fn other_head_sizes_take_the_portable_back_end() {
    let server = serve("llama", &[], &[]);
    assert!(server.log().contains("this model has 16") && server.log().contains("portable back end, "));
    server.choice(&json!({ "prompt": "a" }));
}

#[test]
fn the_kv_cache_size_follows_gpu_memory_utilization() {
    let cache_tokens = |share| {
        let server = serve("qwen3", &[], &["--gpu-memory-utilization", share, "--max-num-seqs", "1000000"]);
        server.log().split_once("cache of ").unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let [small, medium, large] = ["0.1", "0.15", "0.2"].map(cache_tokens);
    assert!(small < medium && medium < large, "{small} {medium} {large}");
}
