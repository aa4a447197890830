//! Clients that disconnect or read slowly do not block other requests.

use std::io::{BufRead, BufReader, Read};

use serde_json::json;

use crate::support::*;

#[test]
fn a_disconnect_frees_the_sequence_and_its_pages() {
    // One sequence runs at a time and fills the cache, so the last request is served only after the others are gone.
    let server = Server::start(
        fixture("qwen3"),
        &["--max-num-seqs", "1", "--kv-cache-tokens", "4096", "--max-num-batched-tokens", "2"],
    );
    let endless_decoding = json!({ "prompt": vec![[5]; 32], "n": 128, "max_tokens": 4095, "ignore_eos": true });
    let endless_prefill = json!({ "prompt": vec![vec![5; 4000]; 900], "max_tokens": 1, "echo": true, "logprobs": 0 });
    for (number, (request, stream)) in
        [(&endless_decoding, true), (&endless_decoding, false), (&endless_prefill, true), (&endless_prefill, false)]
            .into_iter()
            .enumerate()
    {
        let connections = ["running", "queued"].map(|place| {
            // The server logs an unknown field once it has parsed the request, which tells the test that it has
            // arrived.
            let marker = format!("{place}-{number}");
            let connection = server.post_unread(&with(request, json!({ "stream": stream, &marker: 1 })));
            server.await_log(&marker);
            connection
        });
        server.choice(&json!({ "prompt": "a", "max_tokens": 1, "priority": -1 }));
        drop(connections);
        let answer = server.ask(COMPLETIONS, &json!({ "prompt": vec![6; 40], "max_tokens": 9, "ignore_eos": true }));
        assert_eq!(answer["usage"]["completion_tokens"], 9);
    }
}

#[test]
fn a_slow_reader_blocks_no_other_request_and_loses_no_chunk() {
    let server = Server::start(fixture("qwen3"), &["--max-num-seqs", "1"]);
    // The response is far larger than the socket buffers.
    let mut slow = server.post_unread(
        &json!({ "prompt": "a", "n": 64, "max_tokens": 250, "ignore_eos": true, "logprobs": 20, "stream": true }),
    );
    let mut received = [0; 1000];
    slow.read_exact(&mut received).unwrap();
    server.choice(&json!({ "prompt": "b" }));
    let rest =
        BufReader::new(received.chain(slow)).lines().map(Result::unwrap).take_while(|line| line != "data: [DONE]");
    assert_eq!(rest.filter(|line| line.starts_with("data: {")).count(), 64 * 250);
}
