//! SIGTERM, and the commands that an installation needs.

use serde_json::{Value, json};

use crate::support::*;

fn request(max_tokens: usize) -> Value {
    json!({ "prompt": "a", "max_tokens": max_tokens, "ignore_eos": true, "seed": 1 })
}

#[test]
fn sigterm_stops_admission_and_lets_open_requests_finish() {
    let mut server = Server::start(fixture("qwen3"), &["--enable-admin", "--drain-seconds", "600"]);
    let whole = server.text(&request(50));
    // The pause holds the request open for as long as the test needs.
    server.ask("/pause_generation", &json!({}));
    let chunks = server.open_stream(COMPLETIONS, &request(50));
    server.terminate();
    server.await_log("stopping; 1 open");
    assert_eq!([server.get("/health").0, server.post(COMPLETIONS, &request(1)).0], [503; 2]);
    server.ask("/continue_generation", &json!({}));
    assert_eq!(joined(&Vec::from_iter(chunks), "/choices/0/text"), whole);
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn the_deadline_or_a_second_signal_aborts_what_is_left() {
    for seconds in ["1", "600"] {
        let mut server = Server::start(fixture("qwen3"), &["--enable-admin", "--drain-seconds", seconds]);
        server.ask("/pause_generation", &json!({}));
        let chunks = server.open_stream(COMPLETIONS, &request(50));
        server.terminate();
        if seconds == "600" {
            server.await_log("stopping");
            server.terminate();
        }
        assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "abort");
        assert_eq!(server.exit_code(), Some(0));
    }
}

#[test]
fn an_idle_connection_does_not_hold_up_the_exit() {
    let mut server = Server::start(fixture("qwen3"), &["--drain-seconds", "100000"]);
    server.choice(&request(1));
    let _silent = server.connect();
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn bash_completes_flags() {
    let script = String::from_utf8(binary().args(["completions", "bash"]).output().unwrap().stdout).unwrap();
    let trial = "COMP_WORDS=(sconce serve --quan); COMP_CWORD=2; _sconce sconce --quan serve; echo $COMPREPLY";
    let output = std::process::Command::new("bash").args(["-c", &format!("{script}\n{trial}")]).output().unwrap();
    assert_eq!(output.stdout, b"--quantize\n");
}
