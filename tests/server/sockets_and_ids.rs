//! The Unix socket, SIGHUP, and a client's request id.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_unix_socket_serves_is_taken_over_after_a_kill_and_is_removed_at_the_end() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("api.sock");
    let command = |flag| sconce("serve", fixture("qwen3"), &[flag, path.to_str().unwrap()]);
    let start = |flag| {
        let server = command(flag).stderr(Stdio::null()).spawn().unwrap();
        eventually(|| {
            let (mut stream, mut answer) = (UnixStream::connect(&path).ok()?, String::new());
            let head = "POST /v1/completions HTTP/1.1\r\nHost: api.sock\r\nConnection: close\r\nContent-Length: 14";
            write!(stream, "{head}\r\n\r\n{{\"prompt\":\"a\"}}").ok()?;
            stream.read_to_string(&mut answer).ok().filter(|_| answer.contains("text_completion"))
        });
        server
    };
    let mut first = start("--uds");
    assert_command_fails(command("--uds"), &["in use", "--uds"]);
    first.kill().unwrap();
    first.wait().unwrap();
    let mut second = start("--host");
    send_signal("-TERM", second.id());
    assert!(second.wait().unwrap().success() && !path.exists());

    std::fs::write(&path, "notes").unwrap();
    assert_command_fails(command("--uds"), &["in use"]);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "notes");
}

#[test]
fn sighup_drains_but_not_under_nohup() {
    let command = sconce("serve", fixture("qwen3"), &[]);
    // The tests may themselves run under nohup, which a shell cannot undo.
    let mut reset = Command::new("perl");
    reset.args(["-e", "$SIG{HUP} = 'DEFAULT'; exec @ARGV"]).arg(command.get_program()).args(command.get_args());
    let mut server = Server::spawn(reset);
    let mut chunks =
        server.open_stream(COMPLETIONS, &json!({ "prompt": "a", "n": 50, "max_tokens": 400, "ignore_eos": true }));
    chunks.next().unwrap();
    send_signal("-HUP", server.process.id());
    server.await_log("stopping");
    send_signal("-HUP", server.process.id());
    assert_eq!(chunks.filter(|chunk| chunk["choices"][0]["finish_reason"] == "length").count(), 50);
    assert_eq!(await_exit_code(&mut server), Some(0));

    let server = Server::spawn(in_shell("trap '' HUP", &command));
    send_signal("-HUP", server.process.id());
    server.choice(&json!({ "prompt": "a", "max_tokens": 200, "ignore_eos": true }));
    assert!(health_status(&server) == 200 && !server.log().contains("stopping"));
}

#[test]
fn a_clients_request_id_is_echoed_and_logged_but_names_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let server =
        Server::start(fixture("qwen3"), &["--dump-logits", folder.path().to_str().unwrap(), "--log-format", "json"]);
    let theirs = "../a \"b\" status=500";
    let response = server.send("POST", COMPLETIONS, &[("X-Request-Id", theirs)], r#"{"prompt": "a", "max_tokens": 1}"#);
    let ours = response.body().parse::<Value>().unwrap()["id"].as_str().unwrap().to_owned();
    assert!(response.headers()["x-request-id"] == theirs && response.headers()["x-sconce-request-id"] == ours);
    let names = Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name()));
    assert!(ours.starts_with("cmpl-") && names == [format!("{ours}-0.v1.npy").as_str()]);
    let logged =
        |part: &str| server.await_log(part).lines().find(|line| line.contains(part)).unwrap().parse::<Value>().unwrap();
    assert_eq!(logged(&ours)["client_id"], theirs);

    let missing = server.send("GET", "/v1/nothing?key=secret", &[("X-Request-Id", &"a".repeat(300))], "");
    assert!(missing.status() == 404 && missing.headers()["x-request-id"] == missing.headers()["x-sconce-request-id"]);
    assert!(logged("/v1/nothing")["path"] == "/v1/nothing" && !server.log().contains("secret"));
}
