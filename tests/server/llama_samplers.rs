//! Typical-p, top-a, XTC, dynamic temperature, Mirostat and the temperature applied last, through the server.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::sampling::{assert_logits, letters_server, next_logits};
use crate::support::*;

/// At temperature 1, the probabilities of `a` to `f` are 0.653, 0.240, 0.088, 0.012, 0.004 and 0.002. Their surprises
/// are 0.43, 1.43, 2.43, 4.43, 5.43 and 6.43 nats, and the entropy is 0.92.
#[test]
fn each_stage_keeps_the_tokens_that_were_worked_out_by_hand() {
    let server = letters_server();
    let kept = |fields: Value| String::from_iter(next_logits(&server, "x", "", fields).into_keys());
    for (fields, expected) in [
        (json!({ "typical_p": 0.5 }), "a"),
        (json!({ "typical_p": 0.9 }), "abc"),
        // At temperature 2, the entropy is 1.45 nats, and `b` has the nearest surprise with 1.33.
        (json!({ "typical_p": 0.2, "temperature": 2 }), "b"),
        // 0.2 × 0.653² is 0.085.
        (json!({ "top_a": 0.2 }), "abc"),
        (json!({ "top_a": 0.21 }), "ab"),
        (json!({ "xtc_probability": 1 }), "bcdef"),
        (json!({ "xtc_probability": 1, "xtc_threshold": 0.08, "top_k": 4 }), "cd"),
        (json!({ "xtc_probability": 1, "xtc_threshold": 0.3 }), "abcdef"),
        (json!({ "top_p": 0.85, "temperature": 2 }), "abc"),
        (json!({ "top_p": 0.85, "temperature": 2, "temperature_last": true }), "ab"),
        // μ starts at 4 bits, and `c` has 3.5.
        (json!({ "mirostat": 2, "mirostat_tau": 2, "top_k": 1 }), "abc"),
        (json!({ "mirostat": 2, "mirostat_tau": 0.1 }), "a"),
        (json!({ "xtc_probability": 1, "dynatemp_range": 1, "temperature": 0 }), "a"),
    ] {
        assert_eq!(kept(fields.clone()), expected, "{fields}");
    }
    assert_logits(
        next_logits(&server, "x", "", json!({ "top_k": 2, "temperature": 2, "temperature_last": true })),
        &[1.5, 1.0],
    );
    // Between `a` and `b` the entropy is 0.8399 bits, so the temperature is 0.5 + 0.8399².
    let dynamic = json!({ "top_k": 2, "temperature_last": true, "dynatemp_range": 0.5, "dynatemp_exponent": 2 });
    assert_logits(next_logits(&server, "x", "", dynamic), &[1.0 / 1.205_504, 0.0]);
    let scheduled = json!({ "sampling_schedule": [{ "positions": [1], "xtc_probability": 1, "top_k": 3 }] });
    assert_eq!(String::from_iter(next_logits(&server, "x", "a", scheduled).into_keys()), "bc");
    assert!(server.refusal(COMPLETIONS, &json!({ "prompt": "x", "mirostat": 1 }), "mirostat").contains("0 or 2"));
}

#[test]
fn traces_masks_and_named_logprobs_show_what_the_stages_removed() {
    let server = letters_server();
    let letters = ["a", "b", "c", "d", "e", "f"].map(|letter| server.id(letter));
    let base = json!({
        "prompt": "x", "seed": 1, "max_tokens": 200, "allowed_token_ids": letters, "trace": true, "return_sampling_mask": true,
        "logprob_token_ids": [letters[0], letters[2]], "logprobs_mode": "processed",
    });
    let choice = server.choice(&with(&base, json!({ "typical_p": 0.9, "top_a": 0.1, "xtc_probability": 0.25 })));
    let fired = list(&choice["trace"]).iter().enumerate().filter(|(_, record)| record["remaining"]["xtc"] == 2);
    let fired = BTreeSet::from_iter(fired.map(|(position, _)| position));
    // The tolerance is three standard deviations.
    assert_close(&[fired.len() as f64 / 200.0], &[0.25], 0.092);
    for (position, record) in list(&choice["trace"]).iter().enumerate() {
        let expected = &letters[usize::from(fired.contains(&position))..3];
        assert_eq!(choice["sampling_mask"][position], json!(expected));
        assert!(record["remaining"]["typical_p"] == 3 && record["remaining"]["top_a"] == 3);
        let named = &choice["logprobs"]["top_logprobs"][position];
        assert!((named["a"] == -9999.0) == fired.contains(&position) && named["c"] != -9999.0, "{named}");
    }

    let choice = server.choice(&with(&base, json!({ "mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.3 })));
    let mut mu = 2.0;
    for (record, logprob) in list(&choice["trace"]).iter().zip(numbers(&choice["sampling_logprobs"])) {
        assert_close(&[record["mirostat_mu"].as_f64().unwrap()], &[mu], 1e-4);
        let within_bound = [0.615, 2.057, 3.5, 6.385, 7.828, 9.271].iter().filter(|&&bits| bits <= mu).count();
        assert_eq!(record["remaining"]["mirostat"], within_bound.max(1), "at μ = {mu}");
        mu -= 0.3 * (-logprob / 2f64.ln() - 1.0);
    }
    let only_xtc = json!({ "prompt": "x", "xtc_probability": 1, "return_sampling_mask": true });
    server.refusal(COMPLETIONS, &only_xtc, "return_sampling_mask");
}

#[test]
fn seeded_answers_are_the_same_under_load_preemption_and_speculation() {
    let stages = [
        json!({ "typical_p": 0.7, "top_a": 0.3 }),
        json!({ "xtc_probability": 0.5, "xtc_threshold": 0.02, "min_p": 0.02 }),
        json!({ "dynatemp_range": 0.7 }),
        json!({ "mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 0.4 }),
        json!({ "temperature_last": true, "top_p": 0.8, "dynatemp_range": 0.4 }),
        json!({ "top_k": 4, "sampling_schedule": [{ "positions": [5, 20], "mirostat": 2, "mirostat_tau": 1 }] }),
    ];
    let request = |(index, stage): (usize, &Value)| {
        let base = json!({
            "prompt": ids(30 + 3 * index, 1), "seed": index, "temperature": 0.7, "max_tokens": 40, "ignore_eos": true, "n": 2,
            "logprobs": 2, "logprobs_mode": "processed", "trace": index >= stages.len(),
        });
        with(&base, stage.clone())
    };
    let requests = Vec::from_iter(stages.iter().chain(&stages).enumerate().map(request));
    let plain = Server::start(fixture("qwen3"), &[]);
    let expected = Vec::from_iter(requests.iter().map(|request| plain.ask(COMPLETIONS, request)["choices"].take()));
    let drafter = json!({ "model": fixture("qwen3"), "back_off": false }).to_string();
    let [crowded, drafting] = [["--kv-cache-tokens", "256"], ["--speculative-config", &drafter]]
        .map(|flags| Server::start(fixture("qwen3"), &flags));
    for server in [&crowded, &drafting] {
        assert!(in_parallel(&requests, |request| server.ask(COMPLETIONS, request)["choices"].take()) == expected);
    }
    crowded.await_log("preempted");
    assert!(drafting.metric(&["spec_decode_num_accepted_tokens_total"]) > 200.0);
}

#[test]
fn a_list_of_samplers_turns_stages_off_and_places_the_temperature() {
    let server = Server::start(fixture("qwen3"), &["--min-p", "0.05"]);
    let base = json!({ "prompt": "the cat", "seed": 1, "temperature": 2, "top_p": 0.7, "logprobs": 0, "logprobs_mode": "processed" });
    let ask = |fields: &Value| {
        let response = server.send("POST", COMPLETIONS, &[], &with(&base, fields.clone()).to_string());
        let ignored = response.headers().get("x-sconce-ignored").map_or("", |names| names.to_str().unwrap()).to_owned();
        (response.body().parse::<Value>().unwrap()["choices"].take(), ignored)
    };
    let (last, first) = (json!({ "temperature_last": true }), json!({}));
    assert_ne!(ask(&last).0, ask(&first).0);
    for (theirs, ours, ignored) in [
        (json!({ "samplers": ["top_k", "top_p", "min_p", "xtc", "temperature"] }), &last, ""),
        (json!({ "samplers": "edskypmxt" }), &last, ""),
        (json!({ "samplers": ["top_k", "temperature", "xtc", "top_p", "min_p"] }), &first, ""),
        (json!({ "samplers": ["min_p", "top_p", "temperature"] }), &last, "samplers"),
        (json!({ "samplers": ["top_p", "temperature", "min_p"] }), &last, "samplers"),
        (json!({ "samplers": ["temperature"] }), &json!({ "top_p": 1, "min_p": 0 }), "top_p"),
        (json!({ "samplers": "tpm", "temperature_last": true }), &first, "temperature_last"),
        (json!({ "sampler_priority": ["temperature", "top_p"], "temperature_last": true }), &last, ""),
        (json!({ "sampler_priority": "temperature\ntop_p", "temperature_last": false }), &first, ""),
        (json!({ "sampler_order": [6, 0, 1, 3, 4, 2, 5] }), &last, ""),
    ] {
        assert_eq!(ask(&theirs), (ask(ours).0, ignored.into()), "{theirs}");
    }
}
