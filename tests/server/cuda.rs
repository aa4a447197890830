//! Tests that apply only to the tuned CUDA back end.

use serde_json::{Value, json};

use crate::support::*;

fn serve(model: &str, variables: &[(&str, &str)], flags: &[&str]) -> Server {
    let mut command = sconce("serve", fixture(model), &[&["--device", "cuda"], flags].concat());
    command.env("RUST_LOG", "sconce=trace").envs(variables.iter().copied());
    Server::spawn(command)
}

fn request(fields: Value) -> Value {
    let base = json!({ "prompt": [vec![7; 40], vec![9; 3]], "n": 2, "max_tokens": 12, "seed": 1, "ignore_eos": true, "logprobs": 5 });
    with(&base, fields)
}

/// Returns the log, once all that the server has written so far has been read.
fn await_whole_log(server: &Server) -> String {
    let marker = format!("end-{}", rand::random::<u64>());
    server.ask("/tokenize", &json!({ "prompt": "", &marker: 1 }));
    server.await_log(&marker)
}

/// Sends `request`, and returns what the server logged while serving it.
fn log_of(server: &Server, request: &Value) -> String {
    let start = await_whole_log(server).len();
    server.ask(COMPLETIONS, request);
    await_whole_log(server).split_off(start)
}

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
fn every_tile_gives_the_same_answers_and_fingerprint() {
    for (model, quantize) in [("qwen3", "none"), ("qwen3-moe", "q8_0")] {
        let [timed, forced @ ..] = ["", "small", "medium", "large"].map(|tile| {
            let variables = [("SCONCE_CUDA_MATMUL", "own"), ("SCONCE_CUDA_TILE", tile)];
            let answer = serve(model, &variables, &["--quantize", quantize]).ask(COMPLETIONS, &request(json!({})));
            [answer["choices"].clone(), answer["system_fingerprint"].clone()]
        });
        assert!(forced.iter().all(|answer| *answer == timed), "{model}");
    }
}

#[test]
fn the_tiles_are_timed_at_the_first_start_only() {
    let folder = tempfile::tempdir().unwrap();
    let variables =
        [("SCONCE_CUDA_MATMUL", "own"), ("SCONCE_CUDA_TILE", ""), ("XDG_CACHE_HOME", folder.path().to_str().unwrap())];
    assert_eq!([(); 2].map(|()| serve("qwen3", &variables, &[]).log().contains("timed the tiles")), [true, false]);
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
fn grammar_masks_are_computed_while_the_card_works() {
    let server = serve("qwen3", &[], &[]);
    let log = log_of(&server, &request(json!({ "guided_regex": "[a-z]{200}", "max_tokens": 30 })));
    assert!(log.contains("computed a mask ahead"), "{log}");
}

#[test]
fn drafts_across_a_change_of_phase_give_the_same_logprobs() {
    // Each token has many unlikely rivals, so that the order of a sum shows in its last bits.
    let (pieces, rivals) =
        (["<think>", "a", "b", "</think>", "c", "d", "e"], Vec::from_iter((100..300).map(|id| format!("#{id}"))));
    let table = pieces.windows(2).fold(Table::constant(&[]), |table, pair| {
        let rivals = rivals.iter().zip(0..).map(|(piece, at)| (piece.as_str(), -(at as f32) / 32.0));
        table.after(pair[0], &Vec::from_iter(rivals.chain([(pair[1], 9.0)])))
    });
    let plain = table.serve(&["--device", "cuda"]);
    let speculating =
        table.serve(&["--device", "cuda", "--speculative-config", r#"{"method": "ngram", "back_off": false}"#]);
    for temperature in [0.7, 0.9, 1.1, 1.3] {
        let request = json!({
            "prompt": pieces.concat() + "<|im_start|>assistant\n<think>", "max_tokens": 6, "seed": 1, "logprobs": 1,
            "logprobs_mode": "tempered", "temperature": temperature,
            "sampling_schedule": [{ "phase": "thinking", "temperature": 0.5 }],
        });
        let answer = speculating.ask(COMPLETIONS, &request);
        assert!(answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().unwrap() >= 2);
        assert_eq!(answer["choices"], plain.ask(COMPLETIONS, &request)["choices"]);
    }
}

#[test]
fn a_step_downloads_only_shortlists_and_allocates_nothing() {
    let server = serve("qwen3", &[], &[]);
    for fields in [
        json!({}),
        json!({ "temperature": 0 }),
        json!({ "temperature": 0.7, "top_k": 20, "top_p": 0.95 }),
        json!({ "temperature": 0.5, "top_p": 0.6 }),
        json!({ "temperature": 0.7, "min_p": 0.2, "logprobs_mode": "processed" }),
        json!({ "repetition_penalty": 1.2, "frequency_penalty": -0.5, "logit_bias": { "5": 3, "6": -9 }, "bad_words": ["cat"] }),
        json!({ "allowed_token_ids": [5, 60, 300] }),
        json!({ "echo": true }),
    ] {
        let log = log_of(&server, &request(fields.clone()));
        assert!(!log.contains("whole row") && !log.contains("allocated on the device"), "{fields}: {log}");
        let number = |line: &str, name: &str| {
            line.split_once(name).unwrap().1.split(' ').next().unwrap().parse::<usize>().unwrap()
        };
        let steps: Vec<_> = log.lines().filter(|line| line.contains("downloaded shortlists")).collect();
        assert!(
            steps.len() == 12 && steps.iter().all(|line| number(line, "bytes=") < 8000 * number(line, "rows=")),
            "{log}"
        );
    }
    assert!(log_of(&server, &request(json!({ "top_n_sigma": 1 }))).contains("whole row"));
}

#[test]
fn sampling_on_the_device_matches_sampling_the_whole_row_on_the_host() {
    let server = serve("qwen3", &[], &[]);
    for fields in [
        json!({ "temperature": 3 }),
        json!({ "temperature": 0.3 }),
        json!({ "logit_bias": { "5": 4 }, "presence_penalty": 2 }),
    ] {
        let on_device = with(&request(json!({ "n": 16 })), fields);
        // A `top_n_sigma` this large removes no token, but forces sampling from the whole row on the host.
        let on_host = with(&on_device, json!({ "top_n_sigma": 1000 }));
        assert_eq!(server.ask(COMPLETIONS, &on_device)["choices"], server.ask(COMPLETIONS, &on_host)["choices"]);
    }
}

#[test]
fn draft_verification_replays_graphs_and_allocates_nothing() {
    let config = r#"{"method": "mtp", "back_off": false}"#;
    let server = serve("qwen3.5", &[], &["--speculative-config", config]);
    let request = request(json!({ "prompt": "a", "n": 1 }));
    (0..2).for_each(|_| drop(server.ask(COMPLETIONS, &request)));
    let log = log_of(&server, &request);
    assert!(log.contains("rows=4") && !log.contains("whole row") && !log.contains("allocated on the device"), "{log}");
    assert!(log.matches("replaying a graph").count() >= log.matches("downloaded shortlists").count());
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
        assert!(log.matches("replaying a graph").count() >= 49 && !log.contains("allocated on the device"), "{log}");
        assert_eq!(log.contains("downloaded routes"), !flags.is_empty(), "{log}");
    }
}

#[test]
fn resuming_allocates_all_that_a_step_needs() {
    let server = serve("qwen3", &[], &["--enable-admin"]);
    let before = server.ask(COMPLETIONS, &request(json!({})));
    for route in ["/release_memory_occupation", "/resume_memory_occupation"] {
        server.ask(route, &json!({}));
    }
    assert!(!log_of(&server, &request(json!({}))).contains("allocated on the device"));
    assert_eq!(server.ask(COMPLETIONS, &request(json!({})))["choices"], before["choices"]);
}

#[test]
fn other_head_sizes_take_the_portable_back_end() {
    let server = serve("llama", &[], &[]);
    assert!(server.log().contains("this model has 16") && server.log().contains("portable back end, "));
    server.choice(&json!({ "prompt": "a" }));
}

#[test]
fn the_kv_cache_size_follows_gpu_memory_utilization() {
    let output =
        sconce("serve", fixture("qwen3"), &["--device", "cuda", "--gpu-memory-utilization", "1e-9"]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && log.contains("the weights need") && log.contains("--gpu-memory-utilization"),
        "{log}"
    );
    let cache_tokens = |share| {
        let server = serve("qwen3", &[], &["--gpu-memory-utilization", share, "--max-num-seqs", "1000000"]);
        server.log().split_once("cache of ").unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let [small, medium, large] = ["0.1", "0.15", "0.2"].map(cache_tokens);
    assert!(small < medium && medium < large, "{small} {medium} {large}");
}
