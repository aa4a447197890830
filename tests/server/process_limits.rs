//! The server at the operating system's limits: file descriptors, file sizes and a log pipe that nobody reads.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// A GPU's driver may keep its memory in a file, and lavapipe crashes under `ulimit -f`.
const ON_CPU: &[&str] = &["--device", "cpu"];

fn start_in_shell(script: &str, flags: &[&str]) -> Server {
    Server::spawn(in_shell(script, &sconce("serve", fixture("qwen3"), &[ON_CPU, flags].concat())))
}

fn start_logging_to(script: &str, log: &Path) -> Server {
    let server = start_without_waiting(&format!("{script}; exec 2<>'{}'", log.display()), fixture("qwen3"), ON_CPU);
    eventually(|| (health_status(&server) == 200).then_some(()));
    server
}

/// Sends `count` requests, each of which logs a line of about 120 bytes.
fn generate_log_lines(server: &Server, count: usize) {
    let mut connection = open_request(server, "");
    for _ in 0..count {
        connection.get_mut().write_all(b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        assert_eq!(read_status(&mut connection), 200);
    }
}

#[test]
fn idle_connections_are_evicted_when_file_descriptors_run_out() {
    let folder = tempfile::tempdir().unwrap();
    let server = start_in_shell("ulimit -n 96", &["--enable-admin", "--dump-logits", folder.path().to_str().unwrap()]);
    server.ask("/pause_generation", &json!({}));
    let request = json!({ "prompt": "a", "max_tokens": 3, "ignore_eos": true });
    let oldest = server.open_stream(COMPLETIONS, &request);
    // Each kind of idle connection would exhaust the file descriptors by itself.
    let kinds = ["", "GET /hea", "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"];
    let mut idle = Vec::new();
    for sent in kinds {
        idle.extend((0..100).map(|_| open_request(&server, sent)));
        assert_eq!(health_status(&server), 200);
    }
    assert!(idle[0].fill_buf().unwrap().is_empty(), "the first is closed");
    let newest = idle.last_mut().unwrap();
    newest.get_mut().write_all(b"POST /continue_generation HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    assert_eq!([read_status(newest), read_status(newest)], [200; 2]);
    assert_eq!(oldest.last().unwrap()["choices"][0]["finish_reason"], "length");
    // The server could still open a file of its own.
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    let warnings = server.await_log("ulimit -n").matches("idle longest").count();
    assert!((1..20).contains(&warnings), "{warnings}");
}

#[test]
fn the_soft_limit_on_file_descriptors_is_raised() {
    let server = start_in_shell("ulimit -S -n 64", &[]);
    let mut connections = Vec::from_iter((0..100).map(|_| open_request(&server, "GET /health HTTP/1.1\r\n")));
    assert_eq!(health_status(&server), 200);
    for connection in &mut connections {
        connection.get_mut().write_all(b"Host: localhost\r\n\r\n").unwrap();
        assert_eq!(read_status(connection), 200);
    }
}

#[test]
fn the_file_size_limit_stops_only_traces_and_logit_dumps() {
    let folder = tempfile::tempdir().unwrap();
    let (traces, dumps) = (folder.path().join("trace.jsonl"), folder.path().join("logits"));
    let flags = ["--trace-file", traces.to_str().unwrap(), "--dump-logits", dumps.to_str().unwrap()];
    let server = start_in_shell("ulimit -f 8", &flags);
    let request = json!({ "prompt": "a", "max_tokens": 40, "ignore_eos": true, "seed": 1 });
    assert_eq!(server.text(&request), server.text(&request));
    for flag in ["--trace-file", "--dump-logits"] {
        server.await_log(&format!("{flag} records nothing more until the next start: File too large"));
    }
    let text = std::fs::read_to_string(traces).unwrap();
    assert!(text.ends_with('\n') && text.lines().all(|line| line.parse::<Value>().is_ok()), "{text}");
}

#[test]
fn the_file_size_limit_stops_only_the_log() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut server = start_logging_to("ulimit -f 8", log.path());
    generate_log_lines(&server, 200);
    server.terminate();
    assert_eq!(await_exit_code(&mut server), Some(0));
    // Shells count in blocks of 512 or of 1,024 bytes.
    assert!([4096, 8192].contains(&log.as_file().metadata().unwrap().len()));
}

#[test]
fn an_unread_log_blocks_neither_requests_nor_the_exit() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = start_logging_to(":", &make_fifo(folder.path().join("log")));
    generate_log_lines(&server, 2000);
    server.choice(&json!({ "prompt": "a" }));
    assert_eq!(health_status(&server), 200);
    server.terminate();
    assert_eq!(await_exit_code(&mut server), Some(0));
}

#[test]
fn a_late_reader_of_the_log_gets_each_line_or_the_number_that_were_dropped() {
    for (requests, fits) in [(2000, true), (12_000, false)] {
        let folder = tempfile::tempdir().unwrap();
        let path = make_fifo(folder.path().join("log"));
        let server = start_logging_to(":", &path);
        let log = BufReader::new(File::open(path).unwrap());
        generate_log_lines(&server, requests);
        // If all lines fit in the log's buffer, start reading only while the server shuts down.
        if fits {
            server.terminate();
        }
        let (mut kept, mut dropped) = (0, 0);
        for line in log.lines().map(Result::unwrap) {
            kept += usize::from(line.contains("/version"));
            if let Some((_, rest)) = line.split_once("dropped ") {
                dropped += rest.split(' ').next().unwrap().parse::<usize>().unwrap();
                server.terminate();
            }
        }
        assert_eq!((kept + dropped, dropped == 0), (requests, fits));
    }
}
