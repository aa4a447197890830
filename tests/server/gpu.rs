//! Tests that apply to every tuned GPU back end, and what the tests of each one share.

use serde_json::{Value, json};

use crate::support::*;

/// The device of the other tests if that is a GPU, and otherwise the GPU that the build is for.
pub fn gpu() -> String {
    let built_for = match () {
        () if cfg!(feature = "cuda") => "cuda",
        () if cfg!(feature = "metal") => "metal",
        () => "vulkan",
    };
    Some(device()).filter(|device| device != "cpu").unwrap_or(built_for.into())
}

pub fn serve(model: &str, variables: &[(&str, &str)], flags: &[&str]) -> Server {
    let mut command = sconce("serve", fixture(model), &[&["--device", &gpu()], flags].concat());
    command.env("RUST_LOG", "sconce=trace").envs(variables.iter().copied());
    Server::spawn(command)
}

pub fn request(fields: Value) -> Value {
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
pub fn log_of(server: &Server, request: &Value) -> String {
    let start = await_whole_log(server).len();
    server.ask(COMPLETIONS, request);
    await_whole_log(server).split_off(start)
}

/// Whether a log has an allocation other than the growth of the cache.
pub fn allocates(log: &str) -> bool {
    log.matches("allocated on the device").count() > log.matches("grew a buffer").count()
}

/// The values of a numeric field in a log.
fn values(log: &str, name: &str) -> impl Iterator<Item = usize> {
    let fields = log.split_whitespace().filter_map(move |field| field.strip_prefix(name)?.strip_prefix('='));
    fields.map(|value| value.parse().unwrap())
}

/// Whether the sampler needed a whole row. Rows are also copied if sampling is slow, which depends on the machine.
fn needs_whole_rows(log: &str) -> bool {
    log.matches("downloaded a whole row").count() > values(log, "copies").sum()
}

/// The number of submissions in a log that were recorded before they were asked for.
pub fn replays(log: &str) -> usize {
    log.matches("replaying a graph").count() + log.matches("was_recorded_ahead=true").count()
}

#[test]
fn every_tile_gives_the_same_answers_and_fingerprint() {
    for (model, quantize) in [("qwen3", "none"), ("qwen3-moe", "q8_0")] {
        let [timed, forced @ ..] = ["", "small", "medium", "large"].map(|tile| {
            let variables = [("SCONCE_CUDA_MATMUL", "own"), ("SCONCE_CUDA_TILE", tile), ("SCONCE_WGPU_TILE", tile)];
            let answer = serve(model, &variables, &["--quantize", quantize]).ask(COMPLETIONS, &request(json!({})));
            [answer["choices"].clone(), answer["system_fingerprint"].clone()]
        });
        assert!(forced.iter().all(|answer| *answer == timed), "{model}");
    }
}

#[test]
fn the_tiles_are_timed_at_the_first_start_only() {
    let folder = tempfile::tempdir().unwrap();
    let variables = [
        ("SCONCE_CUDA_MATMUL", "own"),
        ("SCONCE_CUDA_TILE", ""),
        ("SCONCE_WGPU_TILE", ""),
        ("XDG_CACHE_HOME", folder.path().to_str().unwrap()),
    ];
    assert_eq!([(); 2].map(|()| serve("qwen3", &variables, &[]).log().contains("timed the tiles")), [true, false]);
}

#[test]
fn grammar_masks_are_computed_while_the_gpu_works() {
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
    let plain = table.serve(&["--device", &gpu()]);
    let speculating =
        table.serve(&["--device", &gpu(), "--speculative-config", r#"{"method": "ngram", "back_off": false}"#]);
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
        assert!(!needs_whole_rows(&log) && !allocates(&log), "{fields}: {log}");
        let downloads = String::from_iter(log.split_inclusive('\n').filter(|line| line.contains("shortlists")));
        let [rows, bytes] = ["rows", "bytes"].map(|name| values(&downloads, name).sum::<usize>());
        let prompt_rows = if fields["echo"] == true { 39 + 2 } else { 0 };
        assert!(rows == 4 * 12 + prompt_rows && bytes < 8000 * rows, "{log}");
    }
    assert!(needs_whole_rows(&log_of(&server, &request(json!({ "top_n_sigma": 1 })))));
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
fn draft_verification_replays_its_steps_and_allocates_nothing() {
    let config = r#"{"method": "mtp", "back_off": false}"#;
    let server = serve("qwen3.5", &[], &["--speculative-config", config]);
    let request = request(json!({ "prompt": "a", "n": 1 }));
    (0..2).for_each(|_| drop(server.ask(COMPLETIONS, &request)));
    let log = log_of(&server, &request);
    assert!(log.contains("rows=4") && !needs_whole_rows(&log) && !allocates(&log), "{log}");
    assert!(replays(&log) >= log.matches("downloaded shortlists").count(), "{log}");
}

#[test]
fn resuming_allocates_all_that_a_step_needs() {
    let server = serve("qwen3", &[], &["--enable-admin"]);
    let before = server.ask(COMPLETIONS, &request(json!({})));
    for route in ["/release_memory_occupation", "/resume_memory_occupation"] {
        server.ask(route, &json!({}));
    }
    assert!(!allocates(&log_of(&server, &request(json!({})))));
    assert_eq!(server.ask(COMPLETIONS, &request(json!({})))["choices"], before["choices"]);
}

#[test]
fn the_weights_must_fit_gpu_memory_utilization() {
    let output =
        sconce("serve", fixture("qwen3"), &["--device", &gpu(), "--gpu-memory-utilization", "1e-9"]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && log.contains("the weights need") && log.contains("--gpu-memory-utilization"),
        "{log}"
    );
}
