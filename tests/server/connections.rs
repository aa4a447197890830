//! What becomes of a connection when the answer is ready before the request's body has come.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::support::*;

const KEY: &str = "Authorization: Bearer key\r\n";

/// Reads one whole answer, and gives its status.
fn next_status(connection: &mut BufReader<TcpStream>) -> u16 {
    let head = Vec::from_iter(connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).expect("the connection is closed");
    connection.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
    head[0].split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn an_early_answer_leaves_the_connection_fit_for_the_next_request() {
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
            assert_eq!(next_status(&mut connection), expected, "{target} {framing}");
            connection.get_mut().write_all(body.as_bytes()).unwrap();
        }
    }
}

#[test]
fn a_client_that_reads_only_after_its_last_byte_learns_why_it_is_refused() {
    // More than the sockets' buffers hold.
    let body = vec![b' '; 64 << 20];
    for (flags, expected) in [(["--limit", "body_bytes=500"], 413), (["--api-key", "key"], 401)] {
        let server = Server::start(fixture("qwen3"), &flags);
        let mut connection = server.begin_post(COMPLETIONS, body.len());
        connection.write_all(&body).unwrap();
        assert_eq!(next_status(&mut BufReader::new(connection)), expected);
    }
}

#[test]
fn the_rest_of_a_refused_body_is_awaited_only_for_the_time_to_send_a_request() {
    let server = Server::start(fixture("qwen3"), &["--api-key", "key", "--limit", "request_seconds=1"]);
    let answer = std::io::read_to_string(server.begin_post(COMPLETIONS, 99)).unwrap();
    assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");
}
