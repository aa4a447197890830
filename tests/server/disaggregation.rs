//! Separate prefill and decode servers. These tests play the gateway;
//! `tests/clients/test_disaggregation.py` uses a real one.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use crate::support::*;

const KEY: [&str; 2] = ["--kv-transfer-key", "between-servers"];
const USAGE: &str = "kv_cache_usage_perc";

fn prefill_server(family: &str, flags: &[&str]) -> Server {
    Server::start(fixture(family), &[&["--disaggregation-mode", "prefill"], &KEY[..], flags].concat())
}

fn decode_server(family: &str, peers: &[&str], flags: &[&str]) -> Server {
    let urls = Vec::from_iter(peers.iter().map(|address| format!("http://{address}"))).join(",");
    let key = if flags.contains(&KEY[0]) { &[] } else { &KEY[..] };
    Server::start(
        fixture(family),
        &[&["--disaggregation-mode", "decode", "--prefill-urls", &urls], key, flags].concat(),
    )
}

fn request(length: usize, variant: usize) -> Value {
    let base =
        json!({ "prompt": ids(length, variant), "seed": 3, "max_tokens": 12, "logprobs": 2, "ignore_eos": true });
    with(&base, json!({ "return_token_ids": true }))
}

/// Sends a request's first half, and returns the second.
fn prefill(server: &Server, request: &Value) -> Value {
    let mut answer = server.ask(COMPLETIONS, &with(request, json!({ "max_tokens": 1, "min_tokens": null })));
    assert!(answer["kv_transfer_params"].is_object(), "{answer}");
    with(request, json!({ "kv_transfer_params": answer["kv_transfer_params"].take() }))
}

#[test]
fn the_pair_answers_like_one_server_and_the_decode_server_computes_at_most_a_page() {
    for family in ["qwen3", "gemma3", "mistral", "qwen3.5", "qwen3-moe"] {
        let (single, first) = (Server::start(fixture(family), &[]), prefill_server(family, &[]));
        let second = decode_server(family, &[&first.address], &[]);
        for (variant, length) in [5, 32, 33, 64, 100, 193].into_iter().enumerate() {
            let grammar = (variant % 2 == 1).then_some("([a-z]{1,6}[ ,])+");
            let request = with(&with(&request(length, variant), every_stage()), json!({ "guided_regex": grammar }));
            let expected = (single.choices_and_cached(&request).0, (length as u64 - 1) / 32 * 32);
            assert_eq!(second.choices_and_cached(&prefill(&first, &request)), expected, "{family}, {length} tokens");
        }
        [first, second].iter().for_each(|server| server.await_metric(USAGE, 0.0));
    }
}

#[test]
fn many_requests_pass_through_small_caches_and_two_prefill_servers() {
    let small = ["--kv-cache-tokens", "512"];
    let firsts = [prefill_server("qwen3", &small), prefill_server("qwen3", &small)];
    let (single, second) = (
        Server::start(fixture("qwen3"), &[]),
        decode_server("qwen3", &[&firsts[0].address, &firsts[1].address], &small),
    );
    let requests = Vec::from_iter((0..12).map(|variant| (variant, request(200, variant))));
    let answers = in_parallel(&requests, |(variant, request)| {
        json!(second.choices_and_cached(&prefill(&firsts[variant % 2], request)))
    });
    for ((_, request), answer) in requests.iter().zip(answers) {
        assert_eq!(answer, json!([single.choices_and_cached(request).0, 192]));
    }
    firsts.iter().chain([&second]).for_each(|server| server.await_metric(USAGE, 0.0));
}

#[test]
fn a_lease_ends_when_it_is_claimed_needless_or_expired() {
    let first = prefill_server("qwen3", &["--kv-transfer-timeout", "3600"]);
    let second = decode_server("qwen3", &[&first.address], &[]);
    // The second time, the decode server has the pages already.
    for _ in 0..2 {
        let request = prefill(&first, &request(100, 1));
        eventually(|| (first.metric(&["num_requests_running"]) == 0.0 && first.metric(&[USAGE]) > 0.0).then_some(()));
        assert_eq!(second.choices_and_cached(&request).1, 96);
        first.await_metric(USAGE, 0.0);
    }
    assert_eq!(second.metric(&["kv_blocks_loaded_total", "peer"]), 3.0);
    assert!(first.ask(COMPLETIONS, &request(100, 1))["kv_transfer_params"].is_null());

    // The second prompt needs the pages of the first, which nobody claims.
    let impatient = prefill_server("qwen3", &["--kv-transfer-timeout", "1", "--kv-cache-tokens", "256"]);
    (1..3).for_each(|variant| _ = prefill(&impatient, &request(200, variant)));
    impatient.await_metric(USAGE, 0.0);
}

#[test]
fn pages_of_another_arithmetic_key_or_server_are_never_used() {
    let (expected, _) = Server::start(fixture("qwen3"), &[]).choices_and_cached(&request(100, 1));
    let (listed, unlisted) = (prefill_server("qwen3", &[]), prefill_server("qwen3", &[]));
    let quantized = prefill_server("qwen3", &["--quantize", "q8_0"]);
    let cases: [(&Server, &Server, &[&str], &str); 3] = [
        (&quantized, &quantized, &[], "other weights"),
        (&listed, &listed, &[KEY[0], "wrong"], "another --kv-transfer-key"),
        (&unlisted, &listed, &[], "no server of --prefill-urls"),
    ];
    for (first, peer, flags, reason) in cases {
        let second = decode_server("qwen3", &[&peer.address], flags);
        let mut request = prefill(first, &request(100, 1));
        let (host, port) = first.address.split_once(':').unwrap();
        request["kv_transfer_params"] =
            with(&request["kv_transfer_params"], json!({ "remote_host": host, "remote_port": port }));
        assert_eq!(second.choices_and_cached(&request), (expected.clone(), 0));
        second.await_log(reason);
    }
    assert!(!unlisted.log().contains("/kv_transfer"));
    assert_eq!(listed.post("/kv_transfer", &json!({})).0, 401);
    assert_eq!(listed.send("POST", "/kv_transfer", &[("x-api-key", KEY[1])], "{}").status(), 400);
}

#[test]
fn a_lease_does_not_carry_pages_to_another_api_key() {
    let first = prefill_server("qwen3", &["--api-key", "ann", "--api-key", "bob"]);
    let second = decode_server("qwen3", &[&first.address], &["--api-key", "bob", "--api-key", "ann"]);
    let post = |server: &Server, key, body: Value| -> Value {
        serde_json::from_str(server.send("POST", COMPLETIONS, &[("x-api-key", key)], &body.to_string()).body()).unwrap()
    };
    let params = post(&first, "ann", with(&request(100, 1), json!({ "max_tokens": 1 })))["kv_transfer_params"].take();
    let cached = ["bob", "ann"].map(|key| {
        let answer = post(&second, key, with(&request(100, 1), json!({ "kv_transfer_params": params })));
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    });
    assert_eq!(cached, [Some(0), Some(96)]);
    assert_eq!(first.send("POST", "/kv_transfer", &[("x-api-key", "ann")], "{}").status(), 401);
}

/// Relays one connection to `server`, but only the first `bytes` of its answer, of which it may flip the last bit.
/// The receiver then gets the decode server's end, which stays open until it is dropped.
fn relay_part(server: &Server, bytes: usize, flips: bool) -> (String, Receiver<TcpStream>) {
    let (listener, mut upstream, (report, stalled)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), server.connect(), channel());
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), upstream.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        let mut part = vec![0; bytes];
        upstream.read_exact(&mut part).unwrap();
        part[bytes - 1] ^= u8::from(flips);
        client.write_all(&part).unwrap();
        report.send(client.try_clone().unwrap()).unwrap();
        if flips {
            _ = std::io::copy(&mut upstream, &mut client);
        }
    });
    (address, stalled)
}

#[test]
fn a_transfer_that_breaks_stalls_or_is_damaged_is_finished_locally() {
    let (expected, _) = Server::start(fixture("qwen3"), &[]).choices_and_cached(&request(300, 1));
    for reason in ["error", "longer than --kv-transfer-timeout", "checksum"] {
        let first = prefill_server("qwen3", &[]);
        let (relay, stalled) = relay_part(&first, 50_000, reason == "checksum");
        let second = decode_server(
            "qwen3",
            &[&relay],
            &["--kv-transfer-timeout", if reason.contains("timeout") { "8" } else { "600" }],
        );
        let request = prefill(&first, &request(300, 1));
        let (choices, cached) = std::thread::scope(|scope| {
            let answer = scope.spawn(|| second.choices_and_cached(&request));
            let connection = stalled.recv().unwrap();
            // Other requests go on meanwhile.
            second.ask(COMPLETIONS, &json!({ "prompt": "a", "max_tokens": 2 }));
            if reason == "error" {
                connection.shutdown(Shutdown::Both).unwrap();
            }
            answer.join().unwrap()
        });
        assert!(choices == expected && (32..288).contains(&cached), "{reason}: {cached}");
        second.await_log(reason);
        [first, second].iter().for_each(|server| server.await_metric(USAGE, 0.0));
    }
}

#[test]
fn a_client_that_leaves_in_mid_transfer_holds_no_page() {
    let first = prefill_server("qwen3", &[]);
    let (relay, stalled) = relay_part(&first, 50_000, false);
    let second = decode_server("qwen3", &[&relay], &["--kv-transfer-timeout", "3600"]);
    let client = second.post_unread(&prefill(&first, &request(300, 1)));
    let _connection = stalled.recv().unwrap();
    eventually(|| (second.metric(&[USAGE]) > 0.0).then_some(()));
    drop(client);
    second.await_metric(USAGE, 0.0);
}

#[test]
fn incomplete_flags_end_start_up() {
    let fails = |flags: &[&str], word| assert_fails(fixture("qwen3"), flags, &[word]);
    let decode = ["--disaggregation-mode", "decode", KEY[0], KEY[1]];
    fails(&["--disaggregation-mode", "prefill"], "--kv-transfer-key");
    fails(&decode, "--prefill-urls");
    fails(&["--prefill-urls", "http://127.0.0.1:1"], "--disaggregation-mode decode");
    fails(&[&decode[..], &["--prefill-urls", "127.0.0.1:1"]].concat(), "takes URLs");
    fails(&["--disaggregation-mode", "prefill", KEY[0], "same", "--api-key", "same"], "must differ");
}
