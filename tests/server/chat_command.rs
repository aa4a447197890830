//! `sconce chat` in a pipe. `tests/clients/test_terminal.py` runs it in a terminal.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::support::*;

/// Returns whether it succeeded, its standard output and its standard error.
fn chat(model: &Path, flags: &[&str], input: &str) -> (bool, String, String) {
    let mut command = sconce("chat", model, &[&["--chat-template", TEMPLATE], flags].concat());
    command.env_remove("RUST_LOG").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    process.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = process.wait_with_output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn each_line_is_a_turn_that_the_server_would_answer_alike() {
    let flags = ["--seed", "1", "--temp", "0.7", "--max-tokens", "12", "--allowed-token-ids", "[70, 71, 72, 73, 74]"];
    let server = Server::start(fixture("qwen3"), &[&flags[..], &["--chat-template", TEMPLATE]].concat());
    let answer = |seed: u64, messages: &[(&str, &str)]| {
        let messages =
            Vec::from_iter(messages.iter().map(|(role, content)| json!({ "role": role, "content": content })));
        server.ask(CHAT, &json!({ "messages": messages, "seed": seed }))["choices"][0]["message"]["content"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let first = answer(1, &[("system", "be brief"), ("user", "the cat")]);
    let second = answer(2, &[("system", "be brief"), ("user", "the cat"), ("assistant", &first), ("user", "sat")]);
    let (has_succeeded, out, log) =
        chat(&fixture("qwen3"), &[&flags[..], &["--system", "be brief"]].concat(), "\u{feff}the cat\r\n\r\nsat");
    assert_eq!((has_succeeded, out), (true, format!("{first}\n{second}\n")));
    assert_eq!(log.matches("12 tokens at ").count(), 2, "{log}");

    let (_, out, _) = chat(&fixture("qwen3"), &[&flags[..], &["-p", "sum up"]].concat(), "one\r\ntwo\r\n");
    assert_eq!(out, answer(1, &[("user", "sum up\n\none\ntwo")]) + "\n");
}

#[test]
fn thinking_and_errors_stay_out_of_the_pipe() {
    let folder = tempfile::tempdir().unwrap();
    Table::script(&["<think>", "q", "</think>", "b", "<|im_end|>"]).write(folder.path());
    let (_, out, log) = chat(folder.path(), &["--temperature", "0"], "x\n");
    assert!(out == "b\n" && log.contains("q\n") && !log.contains('\x1b'), "{out:?} {log:?}");
    let (has_succeeded, out, log) = chat(folder.path(), &["--max-model-len", "40"], &"x y ".repeat(40));
    assert!(!has_succeeded && out.is_empty() && log.contains("maximum context length is 40"), "{log}");
}
