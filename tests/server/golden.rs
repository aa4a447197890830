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

fn requests(model: &Value) -> [Value; 4] {
    let base = json!({
        "model": model, "prompt": ids(40, 1), "seed": 7, "max_tokens": 24, "ignore_eos": true, "logprobs": 3,
        "return_token_ids": true, "return_tokens_as_token_ids": true,
    });
    [
        // This prompt is longer than a block of attention and than the sliding windows.
        json!({ "prompt": ids(270, 2), "echo": true, "temperature": 1.3 }),
        json!({ "n": 2, "temperature": 0.7, "top_p": 0.9, "logprobs_mode": "processed", "return_sampling_mask": true }),
        every_stage(),
        json!({ "guided_regex": "([a-z]{1,6}[ ,])+", "logprobs_mode": "tempered", "temperature": 0.9 }),
    ]
    .map(|changes| with(&base, changes))
}

fn start(model: &Path, flags: &[&str], isa: &str) -> Server {
    let mut command = sconce("serve", model, &[flags, &["--device", "cpu", "--threads", "1"]].concat());
    command.env("SCONCE_ISA", isa);
    Server::spawn(command)
}

/// Returns the fingerprint and a digest of the answers, after it has checked that all instruction sets agree on them.
fn pin(model: &Path, flags: &[&str]) -> String {
    let digests = INSTRUCTION_SETS.iter().map(|isa| {
        let (server, mut digest) = (start(model, flags, isa), Sha256::new());
        let adapter = if flags.contains(&"--lora-modules") { json!("adapter") } else { Value::Null };
        let answers = requests(&adapter).map(|request| server.ask(COMPLETIONS, &request));
        for choice in answers.iter().flat_map(|answer| list(&answer["choices"])) {
            PINNED.iter().flat_map(|part| choice.pointer(part)).for_each(|part| digest.update(part.to_string()));
        }
        format!("{} {}", answers[0]["system_fingerprint"].as_str().unwrap(), hex::encode(&digest.finalize()[..8]))
    });
    let digests: Vec<_> = digests.collect();
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{model:?} {flags:?}: {digests:?}");
    digests[0].clone()
}

#[test]
fn every_instruction_set_gives_the_pinned_bits_of_the_arithmetic_version() {
    let mut cases: Vec<(String, Vec<&str>)> = Vec::new();
    cases.extend(FAMILIES.map(|family| (family.into(), Vec::new())));
    for family in ["qwen3", "qwen3.5", "qwen3-moe"] {
        let encodings = [["--dtype", "f16"], ["--quantize", "q8_0"], ["--quantize", "q4_k_m"]];
        cases.extend(encodings.map(|flags| (family.into(), flags.into())));
    }
    cases.extend(["mixed", "recurrent", "experts"].map(|name| (format!("gguf/{name}.gguf"), Vec::new())));
    cases.extend(QUANTIZED.map(|name| (format!("quantized/{name}"), Vec::new())));
    cases.push(("qwen3".into(), vec!["--lora-modules", "adapter=tests/fixtures/lora/qwen3-all"]));
    let pinned = |(name, flags): &(String, Vec<&str>)| {
        let copy = name.strip_prefix("quantized/").map(copy_quantized);
        let model = copy.as_ref().map_or(fixture(name), |copy| copy.path().into());
        ([&[&**name], &flags[..]].concat().join(" "), pin(&model, flags).into())
    };
    let found: Map<String, Value> = cases.iter().map(pinned).collect();

    let version = found["qwen3"].as_str().unwrap().strip_prefix("sconce-cpu-v").unwrap().split('-').next().unwrap();
    let path = fixture(&format!("arithmetic-{version}.json"));
    if !path.exists() {
        std::fs::write(&path, format!("{:#}\n", Value::from(found))).unwrap();
        panic!("wrote {path:?}; commit it in place of the previous version's file");
    }
    for (case, expected) in read_json(path).as_object().unwrap() {
        assert_eq!(&found[case], expected, "the bits of {case} have changed, so the arithmetic needs a new version");
    }
}
