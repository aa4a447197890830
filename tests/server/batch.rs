//! `sconce batch`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

struct Files {
    _folder: tempfile::TempDir,
    input: PathBuf,
    output: PathBuf,
}

impl Files {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let files =
            Self { input: folder.path().join("in.jsonl"), output: folder.path().join("out.jsonl"), _folder: folder };
        std::fs::write(&files.input, input).unwrap();
        files
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = sconce("batch", fixture("qwen3"), &[&["--chat-template", TEMPLATE], flags].concat());
        command.arg("-i").arg(&self.input).arg("-o").arg(&self.output).env_remove("RUST_LOG");
        command
    }

    #[track_caller]
    fn run(&self, flags: &[&str]) -> Vec<Value> {
        let outcome = self.command(flags).output().unwrap();
        assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stderr));
        read_lines(&self.output)
    }
}

/// The lines that are complete.
fn read_lines(path: &Path) -> Vec<Value> {
    let text = String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(|line| line.parse().unwrap()).collect()
}

fn line(id: impl ToString, url: &str, body: Value) -> String {
    format!("{}\n", json!({ "custom_id": id.to_string(), "method": "POST", "url": url, "body": body }))
}

/// Requests without seeds, whose lengths differ, so that they end out of order.
fn completions(count: usize) -> String {
    let body = |index| json!({ "prompt": ids(5 + index % 40, index), "max_tokens": 5 + index * 37 % 90, "ignore_eos": true, "logprobs": 0 });
    (0..count).map(|index| line(index, COMPLETIONS, body(index))).collect()
}

/// What is the same in every run.
fn answers(results: &[Value]) -> Vec<Value> {
    let answer = |result: &Value| {
        json!([result["id"], result["custom_id"], result["error"], result["response"]["body"]["choices"]])
    };
    results.iter().map(answer).collect()
}

#[test]
fn every_route_is_answered_as_the_server_would_and_a_bad_line_gets_an_error_line() {
    let chat = json!({ "messages": [{ "role": "user", "content": "a" }], "max_tokens": 9, "seed": 1 });
    let input = [
        line("chat", CHAT, chat.clone()),
        "{\"custom_id\": \"cut\", \"url\n".into(),
        line("tokens", "/tokenize", json!({ "prompt": "the cat" })),
        line("field", COMPLETIONS, json!({ "prompt": "a", "top_p": 7 })),
        line("route", "/v1/nothing", json!({})),
        line("stream", CHAT, with(&chat, json!({ "stream": true }))),
        "{\"custom_id\": \"no url\", \"body\": {}}\n[1]\n{\"url\": \"/tokenize\"}\n".into(),
        line("long", COMPLETIONS, json!({ "prompt": "a".repeat(200_000) })),
        "{\"custom_id\": \"get\", \"method\": \"GET\", \"url\": \"/metrics\"}\n".into(),
        line(
            "twins",
            GENERATE,
            json!({ "text": ["a", "a"], "sampling_params": { "max_new_tokens": 20, "ignore_eos": true } }),
        ),
    ];
    let results = Files::new([input.concat().as_bytes(), b"\xff\xfe\x00"].concat()).run(&[
        "--temperature",
        "0.5",
        "--limit",
        "body_bytes=1000",
    ]);
    let summary =
        |result: &Value| json!([result["custom_id"], result["response"]["status_code"], result["error"].is_object()]);
    let expected = json!([
        ["chat", 200, false],
        [null, null, true],
        ["tokens", 200, false],
        ["field", 400, true],
        ["route", 404, true],
        ["stream", null, true],
        ["no url", null, true],
        [null, null, true],
        [null, null, true],
        [null, null, true],
        ["get", 200, false],
        ["twins", 200, false],
        [null, null, true],
    ]);
    assert_eq!(Value::from_iter(results.iter().map(summary)), expected);
    for (index, word) in [(3, "`top_p`"), (5, "`stream`"), (6, "`url`"), (8, "`custom_id`"), (9, "limits.body_bytes")] {
        assert!(results[index]["error"]["message"].as_str().unwrap().contains(word), "{}", results[index]);
    }
    let server = Server::start(fixture("qwen3"), &["--chat-template", TEMPLATE, "--temperature", "0.5"]);
    let (response, twins) = (&results[0]["response"], &results[11]["response"]["body"]);
    assert!(
        response["body"]["choices"] == server.ask(CHAT, &chat)["choices"]
            && response["request_id"] == response["body"]["id"]
    );
    assert_ne!(twins[0]["output_ids"], twins[1]["output_ids"]);
}

#[test]
fn a_bom_crlf_blank_lines_utf16_and_pipes_change_nothing() {
    let clean = completions(6) + "not JSON\n";
    let expected = answers(&Files::new(&clean).run(&[]));
    let saved = format!("\u{feff}\r\n{}", clean.replace('\n', "\r\n \r\n").trim_end());
    let utf16 = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
    for input in [saved.as_bytes(), &utf16] {
        assert_eq!(answers(&Files::new(input).run(&[])), expected);
    }
    let files = Files::new(&clean);
    let mut piped = sconce("run-batch", fixture("qwen3"), &["--chat-template", TEMPLATE, "-i", "-", "-o", "-"]);
    std::fs::write(&files.output, piped.stdin(std::fs::File::open(&files.input).unwrap()).output().unwrap().stdout)
        .unwrap();
    let as_set = |answers: &[Value]| BTreeSet::from_iter(answers.iter().map(Value::to_string));
    assert_eq!(as_set(&answers(&read_lines(&files.output))), as_set(&expected));
    assert!(Files::new("\n").run(&[]).is_empty());
}

#[test]
fn a_batch_that_is_killed_twice_keeps_its_results_and_gives_the_answers_of_an_unbroken_run() {
    let (files, flags) = (Files::new(completions(1000)), ["--max-num-seqs", "8"]);
    let mut kept = Vec::new();
    for at_least in [50, 300] {
        let mut batch = files.command(&flags).stderr(Stdio::null()).spawn().unwrap();
        eventually(|| {
            (std::fs::read(&files.output).ok()?.iter().filter(|&&byte| byte == b'\n').count() >= at_least).then_some(())
        });
        batch.kill().unwrap();
        batch.wait().unwrap();
        let so_far = read_lines(&files.output);
        assert!(so_far.starts_with(&kept) && so_far.len() < 1000);
        // The last line is cut, as if the kill had come in the middle of its write.
        let file = std::fs::File::options().write(true).open(&files.output).unwrap();
        file.set_len(file.metadata().unwrap().len() - at_least as u64).unwrap();
        kept = read_lines(&files.output);
    }
    let results = files.run(&flags);
    // A response's own id is random, so a request that was done again would have another.
    assert!(kept.iter().all(|result| results.contains(result)));
    assert!(answers(&results) == answers(&Files::new(completions(1000)).run(&[])));
    assert!(
        results
            .iter()
            .enumerate()
            .all(|(index, result)| result["custom_id"] == json!(index.to_string()) && result["error"].is_null())
    );
    assert_eq!(files.run(&[]), results);
}

#[test]
fn an_output_of_other_requests_or_settings_is_refused_and_left_as_it_is() {
    let files = Files::new(completions(3));
    let first = files.run(&[]);
    std::fs::write(&files.input, completions(5)).unwrap();
    let extended = files.run(&[]);
    assert!(extended.len() == 5 && extended.starts_with(&first));
    assert_command_fails(files.command(&["--temperature", "0"]), &["other settings"]);
    let swapped: String = completions(5).split_inclusive('\n').rev().collect();
    for input in [swapped, completions(4)] {
        std::fs::write(&files.input, input).unwrap();
        assert_command_fails(files.command(&[]), &["no longer has"]);
    }
    assert_eq!(read_lines(&files.output), extended);
    for foreign in ["my notes", "{\"id\": \"vllm-1\"}\n"] {
        std::fs::write(&files.output, foreign).unwrap();
        assert_command_fails(files.command(&[]), &["line 1", "no result"]);
        assert_eq!(std::fs::read_to_string(&files.output).unwrap(), foreign);
    }
    let held = std::fs::File::create(&files.output).unwrap();
    held.lock().unwrap();
    assert_command_fails(files.command(&[]), &["another batch"]);
}

#[test]
fn a_full_queue_delays_requests_and_fails_none() {
    let files = Files::new(completions(200));
    assert!(
        files
            .run(&["--limit", "queue_length=1", "--max-num-seqs", "16"])
            .iter()
            .all(|result| result["error"].is_null())
    );
    let mut onto_itself = files.command(&[]);
    onto_itself.arg("-o").arg(&files.input);
    assert_command_fails(onto_itself, &["is the input too"]);
}

#[test]
fn a_seed_flag_changes_every_sample_and_leaves_equal_prompts_their_own() {
    let body = json!({ "prompt": "a", "max_tokens": 20, "ignore_eos": true });
    let input = ["first", "second"].map(|id| line(id, COMPLETIONS, body.clone())).concat();
    let texts = |seed| {
        let results = Files::new(&input).run(&["--seed", seed]);
        Vec::from_iter(results.iter().map(|result| result["response"]["body"]["choices"][0]["text"].to_string()))
    };
    assert_eq!(texts("1"), texts("1"));
    assert_eq!(BTreeSet::from_iter([texts("1"), texts("2")].concat()).len(), 4);
}
