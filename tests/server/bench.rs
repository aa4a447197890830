//! Runs `sconce bench` against real servers. Its statistics have a unit test, and nothing here asserts on speed.

use serde_json::{Value, json};

use crate::support::*;

fn bench(servers: &[&Server], flags: &str) -> (bool, String, String) {
    let urls = servers.iter().zip(["", "/v1/"]).map(|(server, path)| format!("http://{}{path}", server.address));
    let output =
        binary().args(["bench", "--url"]).args(urls).args(flags.split(' ')).env("NO_PROXY", "*").output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn bench_counts_the_tokens_of_two_servers_and_compares_them() {
    let servers = [(); 2].map(|()| Table::constant(&[("a", 1.0)]).serve(&[]));
    let sizes = "--input-tokens 9 --output-tokens 5 --requests 6 --rounds 2";
    for load in ["--prompts text --concurrency 3", "--prompts chat --rate 200 --shared-prefix 0.5"] {
        let (succeeded, output, log) = bench(&servers.each_ref(), &format!("{sizes} {load} --json"));
        let report: Value = serde_json::from_str(&output).unwrap();
        assert!(succeeded && log.contains("round 2 of 2"), "{log}");
        for server in list(&report["servers"]) {
            assert_eq!(json!([server["requests"], server["failed"], server["output_tokens"]]), json!([12, 0, 60]));
            assert!(
                server["first_token_ms_median"].as_f64().unwrap() <= server["first_token_ms_p99"].as_f64().unwrap()
            );
        }
        assert_eq!(report["servers"][0]["input_tokens"], report["servers"][1]["input_tokens"]);
        assert!(report["servers"][1]["ratios"]["output_tokens_per_second"].as_f64() > Some(0.0));
    }
    let (_, table, _) = bench(&servers.each_ref(), &format!("{sizes} --prompts text"));
    assert!(table.contains("1 / 2") && table.contains("Between tokens, p99 ms"), "{table}");
}

#[test]
fn failures_are_reported_and_fail_the_command() {
    let server = Server::start(fixture("qwen3"), &["--max-model-len", "50"]);
    for (flags, word) in [
        ("--prompts text", "3 requests to"),
        ("--prompts ids", "outside the vocabulary"),
        ("--shared-prefix 2", "--shared-prefix"),
        ("--rate 0", "--rate"),
    ] {
        let (succeeded, _, log) = bench(&[&server], flags);
        assert!(!succeeded && log.contains(word), "{log}");
    }
}
