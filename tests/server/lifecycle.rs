//! Behaviour while the model loads, graceful shutdown on SIGTERM, and shell completions.

use std::io::Write;
use std::net::TcpListener;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::messages::{MESSAGES, error_message};
use crate::support::*;

fn request(max_tokens: usize) -> Value {
    json!({ "prompt": "a", "max_tokens": max_tokens, "ignore_eos": true, "seed": 1 })
}

/// Starts a server that stays in the loading state until the test writes a chat template to the returned FIFO.
fn start_loading(folder: &tempfile::TempDir) -> (Server, PathBuf) {
    let template = make_fifo(folder.path().join("template"));
    let server = start_without_waiting(":", fixture("qwen3"), &["--chat-template", template.to_str().unwrap()]);
    assert_eq!(health_status(&server), 503);
    (server, template)
}

#[test]
fn every_route_answers_503_until_the_model_has_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let (server, template) = start_loading(&folder);
    for (method, route) in [("GET", "/health"), ("GET", "/metrics"), ("GET", "/"), ("POST", CHAT), ("PUT", "/other")] {
        let answer = server.send(method, route, &[], if method == "GET" { "" } else { "{}" });
        let error = answer.body().parse::<Value>().unwrap()["error"].take();
        assert!(answer.status() == 503 && answer.headers()["retry-after"] == "1", "{route}");
        assert!(error["type"] == "server_error" && error["message"].as_str().unwrap().contains(" loading"), "{error}");
    }
    assert!(error_message(server.send("POST", MESSAGES, &[], "{}"), 503, "overloaded_error").contains(" loading"));
    assert_eq!(server.send("GET", "/health", &[("Host", "other.example")], "").status(), 403);
    let mut early = open_request(&server, "GET /health HTTP/1.1\r\n");
    // The first "listening on" line comes from the wrapping shell.
    let announcements = || server.log().matches("listening on").count() - 1;
    assert_eq!(announcements(), 0);
    std::fs::write(template, "{{ messages[0].content }}").unwrap();
    eventually(|| (announcements() == 1).then_some(()));
    early.get_mut().write_all(b"\r\n").unwrap();
    assert_eq!(read_status(&mut early), 200);
    server.choice(&request(1));
}

#[test]
fn a_load_that_fails_after_a_health_check_exits_with_a_one_line_error() {
    let folder = tempfile::tempdir().unwrap();
    let (mut server, template) = start_loading(&folder);
    let _open = open_request(&server, "GET /hea");
    std::fs::write(template, "{% if").unwrap();
    assert_eq!(await_exit_code(&mut server), Some(1));
    let log = server.await_log("--chat-template");
    assert!(log.lines().nth(1).unwrap().starts_with("error: ") && log.lines().count() == 2, "{log}");
}

#[test]
fn health_reports_a_download_and_sigterm_does_not_wait_for_it() {
    let (silent_hub, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let (address, cache) = (silent_hub.local_addr().unwrap(), cache.path().display());
    let script = format!("export HF_HUB_OFFLINE=0 HF_ENDPOINT=http://{address} HF_HOME='{cache}' NO_PROXY=127.0.0.1");
    let mut server = start_without_waiting(&script, "owner/model", &[]);
    assert_eq!(health_status(&server), 503);
    eventually(|| server.get("/health").1.to_string().contains("downloading").then_some(()));
    server.terminate();
    assert_eq!(await_exit_code(&mut server), Some(0));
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
fn the_drain_deadline_or_a_second_signal_aborts_the_remaining_requests() {
    for seconds in ["1", "600"] {
        let mut server = Server::start(fixture("qwen3"), &["--enable-admin", "--drain-seconds", seconds]);
        server.ask("/pause_generation", &json!({}));
        let chunks = server.open_stream(COMPLETIONS, &request(50));
        let rollout = server.open_stream(GENERATE, &json!({ "text": "a" }));
        let unstreamed = server.post_unread(&request(50));
        server.await_metric("num_requests_waiting", 3.0);
        server.terminate();
        if seconds == "600" {
            server.await_log("stopping");
            server.terminate();
        }
        assert_eq!(chunks.last().unwrap()["error"]["message"], "the server is stopping");
        assert_eq!(rollout.last().unwrap()["meta_info"]["finish_reason"]["type"], "abort");
        assert!(std::io::read_to_string(unstreamed).unwrap().starts_with("HTTP/1.1 503"));
        assert!(!server.await_log(r#"status=503 outcome="failed""#).contains("finished"));
        assert_eq!(server.exit_code(), Some(0));
    }
}

#[test]
fn an_idle_connection_does_not_delay_the_exit() {
    let mut server = Server::start(fixture("qwen3"), &["--drain-seconds", "100000"]);
    server.choice(&request(1));
    let _silent = server.connect();
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn bash_completes_flags() {
    let script = String::from_utf8(binary().args(["completions", "bash"]).output().unwrap().stdout).unwrap();
    let complete = "COMP_WORDS=(sconce serve --quan); COMP_CWORD=2; _sconce sconce --quan serve; echo $COMPREPLY";
    let output = std::process::Command::new("bash").args(["-c", &format!("{script}\n{complete}")]).output().unwrap();
    assert_eq!(output.stdout, b"--quantize\n");
}
