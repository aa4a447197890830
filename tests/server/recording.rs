//! Traces, the trace file and logit dumps.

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
    // Both spellings of the bad word are masked.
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
fn files_hold_every_token_of_every_choice() {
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
fn a_full_disk_costs_the_trace_and_one_warning() {
    let server = Server::start(fixture("qwen3"), &["--trace-file", "/dev/full"]);
    for marker in ["first", "second"] {
        server.choice(&json!({ "prompt": "a", marker: 1 }));
        server.await_log("No space left");
    }
    assert_eq!(server.await_log("second").matches("--trace-file").count(), 1);
}
