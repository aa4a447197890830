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
        json!([server.id("d"), 1, "answer", 0.5, 1.0, "sample", [{ "id": server.id("d"), "logprob": 0.0 }]])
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
        let stored: Vec<_> = lines
            .iter()
            .filter(|line| line["choice"] == index)
            .map(|line| with(line, json!({ "entropy": 0, "raw_top": 0, "final_top": 0 })))
            .collect();
        let records: Vec<_> = list(&choice["trace"])
            .iter()
            .map(|record| with(&with(record, header.clone()), json!({ "entropy": 0, "raw_top": 0, "final_top": 0 })))
            .collect();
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
