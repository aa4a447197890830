//! Checks each sampling stage against values worked out by hand. Processed logprobs expose the distribution that was
//! sampled from.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::support::*;

const LOGITS: [(&str, f32); 6] = [("a", 3.0), ("b", 2.0), ("c", 1.0), ("d", -1.0), ("e", -2.0), ("f", -3.0)];

pub fn letters_server() -> Server {
    Table::constant(&LOGITS).serve(&[])
}

/// Finds a choice that generates `output` after `prompt`. For the next position, returns the processed logit of each
/// letter that was not masked, minus the largest. The logits are already divided by the temperature.
#[track_caller]
pub fn next_logits(server: &Server, prompt: &str, output: &str, fields: Value) -> BTreeMap<String, f64> {
    let base = json!({
        "prompt": prompt, "max_tokens": output.len() + 1, "logprobs": 20, "logprobs_mode": "processed", "n": 128, "return_token_ids": true,
        "allowed_token_ids": LOGITS.map(|(letter, _)| server.id(letter)),
    });
    // A very high temperature at the first positions makes every short output likely, so some seed gives the wanted
    // one.
    let schedule =
        if output.is_empty() { json!([]) } else { json!([{ "positions": [0, output.len()], "temperature": 100 }]) };
    let request = with(&with(&base, json!({ "sampling_schedule": schedule })), fields);
    let matching = |seed| {
        list(&server.ask(COMPLETIONS, &with(&request, json!({ "seed": seed })))["choices"])
            .iter()
            .find(|choice| choice["text"].as_str().unwrap().starts_with(output))
            .cloned()
    };
    let choice = (0..50).find_map(matching).expect("some seed gives the output");
    let top: BTreeMap<String, f64> =
        serde_json::from_value(choice["logprobs"]["top_logprobs"][output.len()].clone()).unwrap();
    assert_close(&[top.values().map(|logprob| logprob.exp()).sum()], &[1.0], 1e-5);
    let best = top.values().copied().fold(f64::MIN, f64::max);
    top.into_iter().map(|(letter, logprob)| (letter, logprob - best)).collect()
}

#[track_caller]
pub fn assert_logits(actual: BTreeMap<String, f64>, expected: &[f64]) {
    let best = expected.iter().copied().fold(f64::MIN, f64::max);
    assert_close(
        &actual.into_values().collect::<Vec<_>>(),
        &expected.iter().map(|logit| logit - best).collect::<Vec<_>>(),
        1e-5,
    );
}

#[test]
fn top_k_top_p_min_p_and_top_n_sigma_keep_the_expected_tokens() {
    let server = letters_server();
    // The probabilities at temperature 1 are 0.653, 0.240, 0.088, 0.012, …, and the logits' standard deviation is 2.16.
    for (fields, expected) in [
        (json!({}), &[3.0, 2.0, 1.0, -1.0, -2.0, -3.0][..]),
        (json!({ "temperature": 2 }), &[1.5, 1.0, 0.5, -0.5, -1.0, -1.5]),
        (json!({ "temperature": 0 }), &[0.0]),
        (json!({ "top_k": 4 }), &[3.0, 2.0, 1.0, -1.0]),
        (json!({ "top_p": 0.9 }), &[3.0, 2.0, 1.0]),
        (json!({ "top_p": 0.9, "top_k": 3 }), &[3.0, 2.0]),
        (json!({ "top_p": 0.9, "temperature": 0.5 }), &[6.0, 4.0]),
        (json!({ "min_p": 0.14 }), &[3.0, 2.0]),
        (json!({ "min_p": 0.13 }), &[3.0, 2.0, 1.0]),
        (json!({ "top_n_sigma": 1.9, "temperature": 2 }), &[1.5, 1.0, 0.5, -0.5]),
        (json!({ "top_n_sigma": 1.8 }), &[3.0, 2.0, 1.0]),
    ] {
        assert_logits(next_logits(&server, "x", "", fields), expected);
    }
}

#[test]
fn only_tokens_that_pass_truncation_are_sampled() {
    let server = letters_server();
    for fields in
        [json!({ "top_k": 2 }), json!({ "top_p": 0.8 }), json!({ "min_p": 0.2 }), json!({ "top_n_sigma": 0.3 })]
    {
        let text = server.text(&with(&json!({ "prompt": "x", "max_tokens": 300, "seed": 1 }), fields));
        assert_eq!(text.chars().collect::<HashSet<_>>(), ['a', 'b'].into());
        // The expected frequency of `a` is e / (e + 1), and the tolerance is three standard deviations.
        assert_close(&[text.matches('a').count() as f64 / 300.0], &[0.731], 0.077);
    }
}

#[test]
fn penalties_and_logit_bias_give_the_expected_logits() {
    let server = letters_server();
    let bias = json!({ "logit_bias": { server.id("a").to_string(): -0.5, server.id("f").to_string(): 10 }, "repetition_penalty": 2 });
    for (prompt, output, fields, expected) in [
        ("aad", "b", json!({ "repetition_penalty": 2 }), [1.5, 1.0, 1.0, -2.0, -2.0, -3.0]),
        (
            "aad",
            "b",
            json!({ "repetition_penalty": 2, "repetition_penalty_window": 2 }),
            [3.0, 1.0, 1.0, -2.0, -2.0, -3.0],
        ),
        ("c", "aab", json!({ "presence_penalty": 0.5 }), [2.5, 1.5, 1.0, -1.0, -2.0, -3.0]),
        ("c", "aab", json!({ "frequency_penalty": -0.5 }), [4.0, 2.5, 1.0, -1.0, -2.0, -3.0]),
        (
            "c",
            "aab",
            json!({ "frequency_penalty": 0.5, "repetition_penalty_window": 2 }),
            [2.5, 1.5, 1.0, -1.0, -2.0, -3.0],
        ),
        (
            "aaaa",
            "",
            json!({ "frequency_penalty": 2, "presence_penalty": 2, "lz_penalty": 1 }),
            [3.0, 2.0, 1.0, -1.0, -2.0, -3.0],
        ),
        ("x", "aaa", json!({ "lz_penalty": 0.25 }), [2.75, 2.0, 1.0, -1.0, -2.0, -3.0]),
        ("abcdefabc", "", json!({ "dry_multiplier": 2 }), [3.0, 2.0, 1.0, -4.5, -2.0, -3.0]),
        (
            "abcdefabc",
            "",
            json!({ "dry_multiplier": 2, "dry_base": 3, "dry_allowed_length": 1 }),
            [3.0, 2.0, 1.0, -19.0, -2.0, -3.0],
        ),
        (":bcdef:bc", "", json!({ "dry_multiplier": 2 }), [3.0, 2.0, 1.0, -3.0, -2.0, -3.0]),
        (
            "abcdefabc",
            "",
            json!({ "dry_multiplier": 2, "dry_sequence_breakers": ["b"] }),
            [3.0, 2.0, 1.0, -1.0, -2.0, -3.0],
        ),
        ("a", "", bias, [1.0, 2.0, 1.0, -1.0, -2.0, 7.0]),
    ] {
        assert_logits(next_logits(&server, prompt, output, fields), &expected);
    }
}

#[test]
fn lz_and_dry_penalties_are_off_under_a_grammar() {
    let server = letters_server();
    for penalty in ["lz_penalty", "dry_multiplier"] {
        let request = json!({ "prompt": "x", "temperature": 0, "max_tokens": 5, penalty: 50 });
        assert_eq!(server.text(&request), "aaaba");
        assert_eq!(server.text(&with(&request, json!({ "guided_regex": "[a-f]*" }))), "aaaaa");
    }
}

#[test]
fn constraints_mask_tokens() {
    let server =
        Table::constant(&[("#399", 9.0), ("<|im_end|>", 5.0), (" cat", 4.0), ("q", 3.0), ("b", 2.0)]).serve(&[]);
    let text = |fields| {
        server.text(&with(&json!({ "prompt": "x", "temperature": 0, "max_tokens": 4, "min_tokens": 3 }), fields))
    };
    assert_eq!(text(json!({ "min_tokens": 0 })), "");
    assert_eq!(text(json!({})), " cat cat cat");
    assert_eq!(text(json!({ "bad_words": ["cat"] })), "qqq");
    assert_eq!(text(json!({ "bad_words": ["cat", "qq"] })), "qbq");
    assert_eq!(text(json!({ "stop_token_ids": [server.id(" cat")] })), "qqq");
    assert_eq!(text(json!({ "allowed_token_ids": [server.id("b"), server.id("c")] })), "bbbb");
}

#[test]
fn later_schedule_rules_win() {
    let schedule = json!([{ "positions": [2], "temperature": 2 }, { "positions": [0, 3], "temperature": 0.5 }, { "positions": [4, 5], "top_k": 2 }]);
    let request = json!({ "prompt": "x", "max_tokens": 5, "trace": true, "sampling_schedule": schedule, "greedy_first_token": true, "top_k": 3 });
    let trace: Vec<_> = list(&letters_server().choice(&request)["trace"])
        .iter()
        .map(|step| json!([step["temperature"], step["remaining"]["top_k"]]))
        .collect();
    assert_eq!(json!(trace), json!([[0.0, 1], [0.5, 3], [0.5, 3], [2.0, 3], [2.0, 2]]));
}

#[test]
fn greedy_first_token_equals_a_greedy_call_followed_by_a_sampled_one() {
    let server = Server::start(fixture("qwen3"), &[]);
    for seed in 0..20 {
        let prompt: Vec<u32> = (0..70).map(|at| 3 + (at * 7 + seed) % 300).collect();
        let base =
            json!({ "prompt": prompt, "seed": seed, "temperature": 0.9, "ignore_eos": true, "return_token_ids": true });
        let first = server.choice(&with(&base, json!({ "temperature": 0, "max_tokens": 1 })))["token_ids"].take();
        let rest = server.ask(
            COMPLETIONS,
            &with(&base, json!({ "prompt": ([list(&base["prompt"]), list(&first)].concat()), "max_tokens": 15 })),
        );
        assert_eq!(rest["usage"]["prompt_tokens_details"]["cached_tokens"], 64);
        let at_once = server.choice(&with(&base, json!({ "greedy_first_token": true })));
        assert_eq!(list(&at_once["token_ids"]), [list(&first), list(&rest["choices"][0]["token_ids"])].concat());
    }
}

#[test]
fn an_output_prefix_goes_on_as_if_it_had_been_sampled() {
    let server = Server::start(fixture("qwen3"), &[]);
    let schedule = json!([{ "positions": [12, 20], "temperature": 0 }]);
    for fields in [
        json!({ "frequency_penalty": 1, "sampling_schedule": schedule, "guided_regex": "([a-z]{1,3}[0-9])+" }),
        json!({ "mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 1 }),
    ] {
        let request =
            with(&json!({ "prompt": "a", "seed": 5, "max_tokens": 30, "ignore_eos": true, "trace": true }), fields);
        let first = server.choice(&request);
        let first = list(&first["trace"]);
        let mut prefix = Vec::from_iter(first[..10].iter().map(|record| &record["id"]));
        let again = server.choice(&with(&request, json!({ "output_prefix_ids": prefix })));
        assert_eq!(list(&again["trace"])[10..], first[10..]);

        let is_other = |candidate: &&Value| candidate["id"] != first[9]["id"] && candidate["removed_by"] != "grammar";
        prefix[9] = &list(&first[9]["candidates"]).iter().find(is_other).unwrap()["id"];
        let branch = server.choice(&with(&request, json!({ "output_prefix_ids": prefix })));
        assert_eq!([&branch["trace"][9]["id"], &branch["trace"][9]["decided_by"]], [prefix[9], &json!("forced")]);
    }
    let excluded =
        json!({ "prompt": "a", "guided_regex": "x[0-9]", "output_prefix_ids": [server.id("x"), server.id("x")] });
    let (status, error) = server.post(COMPLETIONS, &excluded);
    assert!(status == 400 && error.to_string().contains("at position 1, where a grammar"), "{error}");
    server.refusal(COMPLETIONS, &json!({ "prompt": "a", "output_prefix_ids": [9999] }), "output_prefix_ids");
}

fn trace_field(server: &Server, fields: Value, name: &str) -> Vec<Value> {
    let choice = server.choice(&with(
        &json!({ "prompt": "x", "trace": true, "adaptive_sampling": true, "max_tokens": 1, "seed": 1 }),
        fields,
    ));
    list(&choice["trace"]).iter().map(|step| step[name].clone()).collect()
}

#[test]
fn adaptive_sampling_sets_the_temperature_and_greedy_gate_of_each_zone() {
    // The top probability is 0.881 and the entropy 0.365.
    let table = Table::constant(&[("a", 2.0), ("b", 0.0)]);
    let server = table.serve(&[]);
    let lowered = json!({ server.id("a").to_string(): -3 });
    for (fields, temperature, decided_by) in [
        (json!({}), 1.0, "sample"),
        (json!({ "temperature": 0 }), 0.0, "greedy"),
        (json!({ "prompt": "<|im_start|>assistant\n<think>" }), 1.0, "sample"),
        (json!({ "prompt": "<|im_start|>assistant\n<tool_call>" }), 0.3, "gate"),
        (json!({ "guided_regex": "[ab]+" }), 0.6, "gate"),
        (json!({ "guided_regex": "[ab]+", "logit_bias": lowered }), 0.6, "sample"),
        (json!({ "guided_regex": "[ab]+", "adaptive_sampling": false }), 1.0, "sample"),
        (json!({ "adaptive_sampling": false, "greedy_threshold": 0.89 }), 1.0, "gate"),
        (json!({ "adaptive_sampling": false, "greedy_threshold": 0.87 }), 1.0, "sample"),
        (json!({ "adaptive_sampling": false, "greedy_threshold": 0.87, "logit_bias": lowered }), 1.0, "gate"),
    ] {
        assert_eq!(
            (trace_field(&server, fields.clone(), "temperature"), trace_field(&server, fields, "decided_by")),
            (vec![json!(temperature)], vec![json!(decided_by)])
        );
    }
    let gated = table.serve_with_config("[adaptive]\nfree_text_gate = 0.8", &[]);
    assert_eq!(gated.text(&json!({ "prompt": "x", "adaptive_sampling": true, "max_tokens": 60 })), "a".repeat(60));

    // Only `a` is generated, so from 32 tokens on, just four of at least 114 n-grams are distinct.
    let temperatures = numbers(&trace_field(&server, json!({ "top_k": 1, "max_tokens": 33 }), "temperature").into());
    assert_close(&temperatures, &[vec![1.0; 7], vec![1.1; 8], vec![1.2; 16], vec![1.3, 1.3 * 1.8]].concat(), 1e-9);
}
