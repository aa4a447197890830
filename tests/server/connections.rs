//! Connection handling: responses sent before the body arrives, unread responses, and the connection limit.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "Authorization: Bearer key\r\n";

#[test]
fn a_response_before_the_body_leaves_the_connection_reusable() {
    let server = Server::start(fixture("qwen3"), &["--api-key", "key"]);
    let mut connection = BufReader::new(server.connect());
    for (target, header, expected) in [
        ("POST /v1/completions", "", 401),
        ("POST /v1/completions", "Origin: https://other.example\r\n", 403),
        ("POST /other", KEY, 404),
        ("POST /health", KEY, 405),
        ("GET /version", KEY, 200),
    ] {
        for (framing, body) in [("Content-Length: 2", "{}"), ("Transfer-Encoding: chunked", "2\r\n{}\r\n0\r\n\r\n")] {
            write!(connection.get_mut(), "{target} HTTP/1.1\r\nHost: localhost\r\n{header}{framing}\r\n\r\n").unwrap();
            assert_eq!(read_status(&mut connection), expected, "{target} {framing}");
            connection.get_mut().write_all(body.as_bytes()).unwrap();
        }
    }
}

#[test]
fn a_client_that_reads_only_after_sending_its_whole_body_gets_the_error() {
    // The body is larger than the socket buffers.
    let body = vec![b' '; 64 << 20];
    for (flags, expected) in [(["--limit", "body_bytes=500"], 413), (["--api-key", "key"], 401)] {
        let server = Server::start(fixture("qwen3"), &flags);
        let mut connection = server.begin_post(COMPLETIONS, body.len());
        connection.write_all(&body).unwrap();
        assert_eq!(read_status(&mut BufReader::new(connection)), expected);
    }
}

#[test]
fn draining_a_refused_body_times_out_after_request_seconds() {
    let server = Server::start(fixture("qwen3"), &["--api-key", "key", "--limit", "request_seconds=1"]);
    let answer = std::io::read_to_string(server.begin_post(COMPLETIONS, 99)).unwrap();
    assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");
}

/// A response size that is far larger than the socket buffers.
const LARGE: usize = 24 << 20;
const ASK_LARGE: &str = "GET /tokenizer_info HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// Starts a server whose response to `ASK_LARGE` holds a chat template of `LARGE` bytes.
fn start_with_large_answer(flags: &[&str]) -> Server {
    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&template, "x".repeat(LARGE)).unwrap();
    Server::start(fixture("qwen3"), &[flags, &["--chat-template", template.path().to_str().unwrap()]].concat())
}

#[track_caller]
fn await_reset(connection: &TcpStream) {
    assert_eq!(eventually(|| connection.take_error().unwrap()).kind(), ErrorKind::ConnectionReset);
}

#[test]
fn an_answer_is_dropped_if_it_is_not_read_and_kept_if_it_is_read_slowly() {
    let server = start_with_large_answer(&["--limit", "request_seconds=2"]);
    await_reset(open_request(&server, ASK_LARGE).get_ref());
    server.await_log("limits.request_seconds");
    let mut slow = open_request(&server, ASK_LARGE);
    // Reading the whole response takes more than twice `request_seconds`.
    for _ in 0..LARGE >> 20 {
        slow.read_exact(&mut vec![0; 1 << 20]).unwrap();
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[test]
fn a_stream_that_is_not_read_is_dropped_with_its_request() {
    let server = Server::start(fixture("qwen3"), &["--limit", "request_seconds=1"]);
    let request =
        json!({ "prompt": "a", "n": 32, "max_tokens": 4000, "ignore_eos": true, "logprobs": 20, "stream": true });
    await_reset(&server.post_unread(&request));
    server.await_log("cancelled");
    server.await_metric("num_requests_running", 0.0);
}

#[test]
fn a_connection_is_not_idle_while_its_answer_is_being_sent() {
    let server = start_with_large_answer(&["--max-connections", "4"]);
    let mut unread = open_request(&server, ASK_LARGE);
    unread.fill_buf().unwrap();
    let _idle = Vec::from_iter((0..8).map(|_| open_request(&server, "")));
    assert_eq!(health_status(&server), 200);
    server.await_log("all 4 connections are open (see --max-connections)");
    assert_eq!(read_status(&mut unread), 200);
}

#[test]
fn busy_connections_leave_room_for_the_health_and_control_routes() {
    let server = Server::start(fixture("qwen3"), &["--max-connections", "16", "--enable-admin"]);
    server.ask("/pause_generation", &json!({}));
    let request = json!({ "prompt": "a", "max_tokens": 2, "ignore_eos": true });
    let streams = Vec::from_iter((0..15).map(|_| server.open_stream(COMPLETIONS, &request)));
    let refusal = server.send("POST", COMPLETIONS, &[], &request.to_string());
    assert!(refusal.status() == 429 && refusal.body().contains("15 busy connections (--max-connections)"));
    assert_eq!(health_status(&server), 200);
    assert_eq!(read_status(&mut open_request(&server, "POST /continue_generation HTTP/1.1\r\n\r\n")), 200);
    let reasons = streams.into_iter().map(|chunks| chunks.last().unwrap()["choices"][0]["finish_reason"].take());
    assert_eq!(Value::from_iter(reasons), json!(vec!["length"; 15]));
    server.choice(&request);
}

#[test]
fn oversized_request_headers_get_a_431() {
    let server = Server::start(fixture("qwen3"), &[]);
    let status = |bytes| {
        let head = format!("GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: {}\r\n\r\n", "x".repeat(bytes));
        read_status(&mut open_request(&server, &head))
    };
    assert_eq!([30 << 10, 80 << 10].map(status), [200, 431]);
}
