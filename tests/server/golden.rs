//! The CPU's arithmetic gives the same bits on every instruction set, and in every build of one version.
//!
//! `tests/fixtures/arithmetic-N.json` has a digest of each model's answers under version N. If a change alters them on
//! purpose, raise the version in `backend/arithmetic.rs`. The test then writes the new version's file, and fails once.

use std::path::Path;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

/// The parts of a choice that must not change. The others may gain fields.
const PINNED: [&str; 5] =
    ["/token_ids", "/logprobs/token_logprobs", "/logprobs/top_logprobs", "/sampling_mask", "/sampling_logprobs"];

/// The values of `SCONCE_ISA`, for x86 and Arm, since the binary may run under an emulator.
const CAPS: [&str; 8] = ["plain", "neon", "neon-dotprod", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16"];

fn requests(fields: &Value) -> [Value; 4] {
    let base = json!({
        "prompt": ids(40, 1), "seed": 7, "max_tokens": 24, "ignore_eos": true, "logprobs": 3,
        "return_token_ids": true, "return_tokens_as_token_ids": true,
    });
    [
        // This prompt is longer than a block of attention and than the sliding windows.
        json!({ "prompt": ids(270, 2), "echo": true, "temperature": 1.3 }),
        json!({ "n": 2, "temperature": 0.7, "top_p": 0.9, "logprobs_mode": "processed", "return_sampling_mask": true }),
        every_stage(),
        json!({ "logprobs_mode": "tempered", "temperature": 0.9 }),
    ]
    .map(|changes| with(&with(&base, changes), fields.clone()))
}

fn start(model: &Path, flags: &[&str], isa: &str) -> Server {
    let mut command = sconce("serve", model, &[flags, &["--device", "cpu", "--threads", "1"]].concat());
    command.env("SCONCE_ISA", isa);
    Server::spawn(command)
}

/// The caps that select each of the machine's instruction sets once.
fn distinct_caps() -> Vec<&'static str> {
    let is_present = |cap: &&str| start(&fixture("qwen3"), &[], cap).log().contains(&format!("instruction set {cap},"));
    CAPS.into_iter().filter(is_present).collect()
}

/// Returns the fingerprint and a digest of the answers, after it has checked that all instruction sets agree on them.
fn pin(model: &Path, flags: &[&str], fields: &Value, caps: &[&str]) -> String {
    let digests = caps.iter().map(|isa| {
        let (server, mut digest) = (start(model, flags, isa), Sha256::new());
        let answers = requests(fields).map(|request| server.ask(COMPLETIONS, &request));
        for choice in answers.iter().flat_map(|answer| list(&answer["choices"])) {
            PINNED.iter().flat_map(|part| choice.pointer(part)).for_each(|part| digest.update(part.to_string()));
        }
        format!("{} {}", answers[0]["system_fingerprint"].as_str().unwrap(), hex::encode(&digest.finalize()[..8]))
    });
    let digests: Vec<_> = digests.collect();
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{model:?} {flags:?} on {caps:?}: {digests:?}");
    digests[0].clone()
}

#[test]
fn every_instruction_set_gives_the_pinned_bits_of_the_arithmetic_version() {
    let (caps, mut found) = (distinct_caps(), Map::new());
    println!("comparing {caps:?}");
    let mut add = |name: &str, flags: &[&str], fields: Value| {
        let copy = name.strip_prefix("quantized/").map(copy_quantized);
        let model = copy.as_ref().map_or(fixture(name), |copy| copy.path().into());
        let keys = fields.as_object().unwrap().keys().map(String::as_str);
        let case = Vec::from_iter([name].into_iter().chain(flags.iter().copied()).chain(keys)).join(" ");
        found.insert(case, pin(&model, flags, &fields, &caps).into());
    };
    let files = ["mixed", "recurrent", "experts"].map(|name| format!("gguf/{name}.gguf"));
    let files = files.into_iter().chain(QUANTIZED.map(|name| format!("quantized/{name}")));
    FAMILIES.map(String::from).into_iter().chain(files).for_each(|name| add(&name, &[], json!({})));
    for family in ["qwen3", "qwen3.5", "qwen3-moe"] {
        for flags in [["--dtype", "f16"], ["--quantize", "q8_0"], ["--quantize", "q4_k_m"]] {
            add(family, &flags, json!({}));
        }
    }
    add("qwen3", &["--lora-modules", "adapter=tests/fixtures/lora/qwen3-all"], json!({ "model": "adapter" }));
    // A server tries each grammar in a child process, which it cannot start under qemu.
    if !binary().get_program().to_string_lossy().contains("qemu") {
        add("qwen3", &[], json!({ "guided_regex": "([a-z]{1,6}[ ,])+" }));
    }

    let version = found["qwen3"].as_str().unwrap().strip_prefix("sconce-cpu-v").unwrap().split('-').next().unwrap();
    let path = fixture(&format!("arithmetic-{version}.json"));
    if !path.exists() {
        std::fs::write(&path, format!("{:#}\n", Value::from(found))).unwrap();
        panic!("wrote {path:?}; commit it in place of the previous version's file");
    }
    let pinned = read_json(path);
    for (case, own) in &found {
        assert_eq!(own, &pinned[case], "the bits of {case:?} are not those of this version of the arithmetic");
    }
}
