//! Traces, the trace file and logit dumps.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use candle_core::Tensor;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_trace_says_why_a_token_was_chosen_and_changes_nothing() {
    let server = Table::constant(&[("a", 1.0), ("b", 1.0), ("c", 1.0), ("d", 1.0)]).serve(&[]);
    let request = json!({
        "prompt": "x", "seed": 4, "temperature": 0.5, "bad_words": ["c"], "logit_bias": { server.id("d").to_string(): 1 },
        "top_n_sigma": 20, "top_k": 5, "top_p": 0.85, "min_p": 0.5,
    });
    let choice = server.choice(&with(&request, json!({ "trace": true })));
    let record = &choice["trace"][1];
    // The bad word is masked both with and without a leading space.
    assert_eq!(
        record["remaining"],
        json!({ "constraints": 330, "top_n_sigma": 330, "top_k": 5, "top_p": 2, "min_p": 1 })
    );
    let summary =
        ["id", "position", "phase", "temperature", "bias", "decided_by", "final_top"].map(|field| &record[field]);
    assert_eq!(
        json!(summary),
        json!([server.id("d"), 1, "answer", 0.5, 1.0, "sample", [{ "id": server.id("d"), "text": "d", "logprob": 0.0 }]])
    );
    assert_eq!(record["raw_top"][0]["id"], server.id("a"));
    assert_close(
        &numbers(&json!([record["entropy"], record["raw_top"][3]["logprob"]])),
        &[4f64.ln(), -(4f64.ln())],
        1e-5,
    );

    let open = with(&request, json!({ "top_k": 0, "min_p": 0.01, "max_tokens": 50 }));
    assert_eq!(server.choice(&with(&open, json!({ "trace": true })))["text"], server.text(&open));
}

fn first_trace(server: &Server, fields: Value) -> Value {
    let request = with(&json!({ "prompt": "x", "seed": 1, "max_tokens": 1, "trace": true }), fields);
    server.choice(&request)["trace"][0].take()
}

/// The values of one key in a list of objects.
fn column(objects: &Value, key: &str) -> Value {
    list(objects).iter().map(|object| object[key].clone()).collect()
}

#[test]
fn each_candidate_names_the_stages_that_moved_or_removed_it() {
    let server = Table::constant(&[("a", 6.0), ("b", 5.0), ("c", 4.5), ("d", 3.5), ("e", 3.0)]).serve(&[]);
    let trace = first_trace(
        &server,
        json!({
            "prompt": "a", "temperature": 0, "repetition_penalty": 1.5, "logit_bias": { server.id("b").to_string(): -2 },
            "bad_words": ["c"], "banned_token_ids": [server.id("e")],
        }),
    );
    let candidates = &json!(list(&trace["candidates"])[..5]);
    assert_eq!(column(candidates, "text"), json!(["a", "b", "c", "d", "e"]));
    assert_eq!(column(candidates, "removed_by"), json!([null, "greedy", "bad_words", "greedy", "banned_token_ids"]));
    assert_eq!(candidates[1]["changes"], json!([{ "stage": "logit_bias", "delta": -2.0 }]));
    assert_eq!(column(&candidates[0]["changes"], "stage"), json!(["repetition_penalty"]));
    assert_close(&numbers(&column(candidates, "final_logit")), &[4.0, 3.0, 4.5, 3.5, 3.0], 1e-3);

    let banned = json!({ "prompt": "a", "allowed_token_ids": [server.id("e")], "banned_token_ids": [server.id("e")] });
    let (status, error) = server.post(COMPLETIONS, &banned);
    assert!(status == 400 && error.to_string().contains("`allowed_token_ids` and `banned_token_ids`"), "{error}");
}

#[test]
fn the_chosen_token_is_always_a_candidate_with_its_ranks() {
    let letters = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    let server = Table::constant(&letters.map(|letter| (letter, 1.0))).serve(&[]);
    let request = json!({ "prompt": "x", "seed": 3, "max_tokens": 60, "trace": true, "bad_words": ["a"] });
    let mut deepest = 0;
    for record in list(&server.choice(&request)["trace"]) {
        let own = list(&record["candidates"]).iter().find(|candidate| candidate["id"] == record["id"]).unwrap();
        // Ties go to the lower id, so a letter's rank is its place in the alphabet.
        let rank = 1 + letters.iter().position(|letter| record["text"] == *letter).unwrap();
        for entry in [record, own] {
            assert_eq!(json!([entry["raw_rank"], entry["final_rank"]]), json!([rank, rank - 1]));
            let logprobs = numbers(&json!([entry["raw_logprob"], entry["final_logprob"]]));
            assert_close(&logprobs, &[-(12f64.ln()), -(11f64.ln())], 1e-4);
        }
        deepest = deepest.max(rank);
    }
    assert_eq!(deepest, 12);
}

#[test]
fn stages_that_did_not_run_are_listed_as_off_or_skipped() {
    let server = Table::constant(&[("a", 2.0), ("b", 1.0)]).serve(&[]);
    for (fields, ran, skipped) in [
        (json!({ "temperature": 0 }), json!(["greedy"]), json!(["temperature"])),
        (json!({ "temperature": 0, "top_k": 2 }), json!(["greedy"]), json!(["temperature", "top_k"])),
        (json!({ "top_k": 2, "temperature_last": true }), json!(["top_k", "temperature"]), json!([])),
        (json!({ "top_k": 2, "mirostat": 2 }), json!(["temperature", "mirostat"]), json!(["top_k"])),
        (json!({ "dynatemp_range": 1, "dynatemp_exponent": 99 }), json!(["temperature"]), json!([])),
        (json!({ "xtc_probability": 1e-9 }), json!(["temperature"]), json!(["xtc"])),
        (json!({ "guided_regex": "[ab]+", "dry_multiplier": 1 }), json!(["grammar", "temperature"]), json!(["dry"])),
        (json!({ "allowed_token_ids": [9] }), json!(["allowed_token_ids"]), json!(["temperature"])),
    ] {
        let trace = first_trace(&server, fields);
        // This model has more logits than its tokenizer has tokens.
        assert_eq!(trace["stages"][0]["stage"], "tokenizer");
        assert_eq!([&column(&json!(list(&trace["stages"])[1..]), "stage"), &trace["stages_skipped"]], [&ran, &skipped]);
        assert!(list(&trace["stages_off"]).contains(&json!("top_n_sigma")));
    }
}

#[test]
fn a_trace_names_the_gate_that_fired_and_the_rules_in_force() {
    let table = Table::constant(&[("a", 3.0), ("b", 0.0)]);
    let (server, top) = (table.serve(&[]), 1.0 / (1.0 + (-3f64).exp()));
    for (fields, name, threshold) in [
        (json!({ "greedy_threshold": 0.99 }), "greedy_threshold", 0.99),
        (json!({ "adaptive_sampling": true }), "adaptive_sampling", 0.9),
    ] {
        let gate = first_trace(&server, fields)["gate"].take();
        assert_eq!([&gate["name"], &gate["threshold"]], [&json!(name), &json!(threshold)]);
        assert_close(&numbers(&json!([gate["top_probability"]])), &[top], 1e-4);
    }
    assert!(first_trace(&server, json!({ "greedy_threshold": 0.5 })).get("gate").is_none());

    let schedule =
        json!([{ "top_p": 0.1 }, { "top_k": 2, "temperature": 2 }, { "top_p": 0.5 }, { "positions": [1], "top_k": 1 }]);
    let trace = first_trace(&server, json!({ "sampling_schedule": schedule, "greedy_first_token": true }));
    let expected = json!([
        { "rule": "sampling_schedule[1]", "sets": ["top_k"] }, { "rule": "sampling_schedule[2]", "sets": ["top_p"] },
        { "rule": "greedy_first_token", "sets": ["temperature"] },
    ]);
    assert_eq!(trace["schedule_rules"], expected);
    let forced = first_trace(&table.serve(&["--force-greedy"]), json!({}));
    assert_eq!(forced["schedule_rules"][0]["rule"], "--force-greedy");
}

#[test]
fn tokens_have_their_text_and_a_part_of_a_character_has_its_bytes() {
    let server = Server::start(fixture("qwen3"), &[]);
    let choice = server.choice(&json!({ "prompt": "x", "trace": true, "guided_choice": ["q𠮷"] }));
    assert_eq!(column(&choice["trace"], "text"), json!(["q", "\u{fffd}", "\u{fffd}", "\u{fffd}", "\u{fffd}"]));
    assert_eq!(column(&choice["trace"], "bytes"), json!([null, [0xf0], [0xa0], [0xae], [0xb7]]));
    assert_eq!(choice["trace"][1]["final_top"][0]["bytes"], json!([0xf0]));
    let end = first_trace(&server, json!({ "allowed_token_ids": [server.id("<|im_end|>")] }));
    assert_eq!([&end["text"], &end["special"]], [&json!("<|im_end|>"), &json!(true)]);
}

#[test]
fn the_trace_file_and_logit_dumps_hold_every_token_of_every_choice() {
    let folder = tempfile::tempdir().unwrap();
    let (traces, dumps) = (folder.path().join("trace.jsonl"), folder.path().join("logits"));
    std::fs::write(&traces, "{\"version\":1}\n").unwrap();
    let flags = ["--trace-file", traces.to_str().unwrap(), "--dump-logits", dumps.to_str().unwrap(), "--dtype", "f32"];
    let server = Server::start(fixture("llama"), &flags);
    let expected = read_json(fixture("llama/expected.json"));
    let request = json!({ "prompt": expected["prompt"], "n": 2, "max_tokens": 3, "ignore_eos": true, "seed": 1, "request_id": "../x", "logit_bias": { "5": 9 } });
    let answer = server.ask(COMPLETIONS, &request);
    assert!(answer["choices"][0].get("trace").is_none());

    let lines: Vec<Value> =
        std::fs::read_to_string(&traces).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((lines.len(), dumps.read_dir().unwrap().count()), (1 + 6, 2));
    for (index, choice) in
        list(&server.ask(COMPLETIONS, &with(&request, json!({ "trace": true })))["choices"]).iter().enumerate()
    {
        let header = json!({ "version": 1, "request_id": answer["id"], "choice": index });
        let stored = Vec::from_iter(lines.iter().filter(|line| line["choice"] == index).cloned());
        let records = Vec::from_iter(list(&choice["trace"]).iter().map(|record| with(record, header.clone())));
        assert_eq!(stored, records);
        let rows = Tensor::read_npy(dumps.join(format!("{}-{index}.v1.npy", answer["id"].as_str().unwrap()))).unwrap();
        assert_eq!(rows.dims(), [3, 341]);
        assert_close(&numbers(&json!(rows.to_vec2::<f32>().unwrap()[0])), &numbers(&expected["logits"]["299"]), 1e-3);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_stops_the_trace_file_with_one_warning() {
    let server = Server::start(fixture("qwen3"), &["--trace-file", "/dev/full"]);
    for marker in ["first", "second"] {
        server.choice(&json!({ "prompt": "a", marker: 1 }));
        server.await_log("No space left");
    }
    assert_eq!(server.await_log("second").matches("--trace-file").count(), 1);
}

#[test]
fn trace_files_and_dumps_are_readable_only_by_their_owner() {
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let folder = tempfile::tempdir().unwrap();
    let [new, old, fifo, dumps, shared] =
        ["new", "old", "fifo", "dumps", "shared"].map(|name| folder.path().join(name));
    std::fs::write(&old, "").unwrap();
    std::fs::create_dir(&shared).unwrap();
    for (path, mode) in [(&old, 0o664), (&shared, 0o755)] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    }
    let _reader = std::fs::File::options().read(true).write(true).open(make_fifo(fifo.clone())).unwrap();
    for (traces, dumps, expected) in
        [(&new, &dumps, [0o600, 0o700]), (&old, &shared, [0o600, 0o755]), (&fifo, &dumps, [0o644, 0o700])]
    {
        let flags = ["--trace-file", traces.to_str().unwrap(), "--dump-logits", dumps.to_str().unwrap()];
        let server = Server::spawn(in_shell("umask 0", &sconce("serve", fixture("qwen3"), &flags)));
        let id = server.ask(COMPLETIONS, &json!({ "prompt": "a", "max_tokens": 1 }))["id"].take();
        assert_eq!([mode(traces), mode(dumps)], expected);
        assert_eq!(mode(&dumps.join(format!("{}-0.v1.npy", id.as_str().unwrap()))), 0o600);
    }
}

#[test]
fn a_step_with_more_rows_than_the_backlog_is_dumped_whole_unless_the_disk_stalls() {
    // A row is 1 MiB.
    const VOCAB_SIZE: usize = 1 << 18;
    let (model, dumps) = (copy_fixture("qwen3"), tempfile::tempdir().unwrap());
    edit_json(model.path().join("config.json"), json!({ "vocab_size": VOCAB_SIZE }));
    edit_weights(model.path(), |tensors| {
        for (_, rows) in tensors.iter_mut().filter(|(name, _)| name.contains("embed") || name.contains("lm_head")) {
            *rows = rows.pad_with_zeros(0, 0, VOCAB_SIZE - rows.dims()[0]).unwrap();
        }
    });
    let server = Server::start(&model, &["--enable-admin", "--dump-logits", dumps.path().to_str().unwrap()]);
    let request = json!({ "prompt": "a", "n": 80, "max_tokens": 1, "temperature": 0 });
    let dump = |id: &str, choice| dumps.path().join(format!("{id}-{choice}.v1.npy"));
    let id = server.ask(COMPLETIONS, &request)["id"].take();
    for choice in 0..80 {
        assert_eq!(Tensor::read_npy(dump(id.as_str().unwrap(), choice)).unwrap().dims(), [1, VOCAB_SIZE]);
    }
    assert!(!server.log().contains("--dump-logits"));

    // A FIFO at a dump's path blocks the writer. Pausing the engine gives the test time to create the FIFOs.
    server.ask("/pause_generation", &json!({}));
    let mut answer =
        BufReader::new(server.post_unread(&with(&request, json!({ "stream": true })))).lines().map(Result::unwrap);
    let id = answer.find_map(|line| Some(line.strip_prefix("x-request-id: ")?.to_owned())).unwrap();
    (0..80).for_each(|choice| _ = make_fifo(dump(&id, choice)));
    server.ask("/continue_generation", &json!({}));
    assert_eq!(answer.take_while(|line| line != "data: [DONE]").filter(|line| line.contains("\"length\"")).count(), 80);
    server.await_log("--dump-logits records nothing more until the next start: the disk cannot keep up");
}
