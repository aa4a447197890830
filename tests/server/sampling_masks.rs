//! Sampling masks on the OpenAI routes.

use serde_json::{Value, json};

use crate::support::*;

/// A reference for top-k, top-p and min-p: the kept ids, most likely first, with their renormalised logprobs.
fn reference_truncation(row: &[f32], settings: &Value) -> Vec<(usize, f64)> {
    let setting = |name: &str, off| settings[name].as_f64().unwrap_or(off);
    let mut kept: Vec<_> =
        row[..332].iter().map(|&logit| (f64::from(logit) / setting("temperature", 1.0)).exp()).enumerate().collect();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    kept.truncate(setting("top_k", 999.0) as usize);
    let total = |kept: &[(usize, f64)]| kept.iter().map(|(_, weight)| weight).sum::<f64>();
    let nucleus = (1..kept.len()).find(|&count| total(&kept[..count]) >= setting("top_p", 2.0) * total(&kept));
    kept.truncate(nucleus.unwrap_or(kept.len()));
    let floor = setting("min_p", 0.0) * kept[0].1;
    kept.retain(|(_, weight)| *weight >= floor);
    kept.iter().map(|&(id, weight)| (id, (weight / total(&kept)).ln())).collect()
}

#[test]
fn a_mask_matches_reference_truncation_of_the_raw_logits_and_changes_no_token() {
    let dumps = tempfile::tempdir().unwrap();
    let server = Server::start(fixture("qwen3"), &["--dump-logits", dumps.path().to_str().unwrap()]);
    for settings in [
        json!({ "top_p": 0.95, "temperature": 1.5 }),
        json!({ "min_p": 0.02 }),
        json!({ "top_k": 7, "temperature": 0.7 }),
        json!({ "top_k": 50, "top_p": 0.9, "min_p": 0.01 }),
    ] {
        let plain = with(
            &json!({ "prompt": "the cat", "n": 2, "seed": 1, "ignore_eos": true, "return_token_ids": true }),
            settings.clone(),
        );
        let request = with(&plain, json!({ "return_sampling_mask": true }));
        let (answer, unmasked, chunks) =
            (server.ask(COMPLETIONS, &request), server.ask(COMPLETIONS, &plain), server.stream(COMPLETIONS, &request));
        for (index, choice) in list(&answer["choices"]).iter().enumerate() {
            assert!(
                choice["token_ids"] == unmasked["choices"][index]["token_ids"]
                    && unmasked["choices"][index].get("sampling_mask").is_none()
            );
            let bytes =
                std::fs::read(dumps.path().join(format!("{}-{index}.v1.npy", answer["id"].as_str().unwrap()))).unwrap();
            let rows: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes[128..]);
            assert_eq!([list(&choice["sampling_mask"]).len(), rows.len() / 341], [16, 16]);
            for (at, row) in rows.chunks(341).enumerate() {
                let expected = reference_truncation(row, &settings);
                assert_eq!(choice["sampling_mask"][at], json!(expected.iter().map(|(id, _)| id).collect::<Vec<_>>()));
                let (_, logprob) = expected.iter().find(|(id, _)| choice["token_ids"][at] == *id).unwrap();
                assert_close(&[choice["sampling_logprobs"][at].as_f64().unwrap()], &[*logprob], 1e-5);
            }
            for field in ["sampling_mask", "sampling_logprobs"] {
                let own = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|piece| piece["index"] == index);
                assert_eq!(
                    own.flat_map(|piece| list(&piece[field]).to_vec()).collect::<Vec<_>>(),
                    list(&choice[field])
                );
            }
        }
    }
}

fn table() -> Table {
    Table::constant(&[("a", 2.0), ("b", 1.0), ("c", 0.0)])
}

#[test]
fn masks_follow_grammars_schedules_and_penalties() {
    let server = table().serve(&[]);
    let [a, b, c] = ["a", "b", "c"].map(|token| server.id(token));
    let masks = |fields| {
        let base = json!({ "prompt": "a", "max_tokens": 2, "return_sampling_mask": true });
        server.choice(&with(&base, fields))["sampling_mask"].take()
    };
    assert_eq!(masks(json!({ "guided_regex": "[bc]a" })), json!([[b, c], [a]]));
    assert_eq!(masks(json!({ "allowed_token_ids": [c, a] })), json!([[a, c], [a, c]]));
    assert_eq!(masks(json!({ "greedy_first_token": true, "top_k": 2, "presence_penalty": 1.5 })), json!([[a], [b, a]]));
    let request = json!({ "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 2, "temperature": 0, "return_sampling_mask": true });
    let choice = &server.ask(CHAT, &request)["choices"][0];
    assert_eq!(json!([choice["sampling_mask"], choice["sampling_logprobs"]]), json!([[[a], [a]], [0.0, 0.0]]));
}

#[test]
fn a_mask_that_could_hold_the_whole_vocabulary_is_refused() {
    let server = table().serve(&[]);
    let rule = |rule: Value| json!({ "top_p": 0.9, "sampling_schedule": [rule] });
    for (fields, is_refused) in [
        (json!({}), true),
        (json!({ "temperature": 0 }), false),
        (json!({ "top_n_sigma": 1 }), false),
        (json!({ "greedy_first_token": true }), true),
        (json!({ "greedy_first_token": true, "max_tokens": 1 }), false),
        (rule(json!({ "positions": [3], "top_p": 1 })), true),
        (rule(json!({ "positions": [4], "top_p": 1 })), false),
        (rule(json!({ "phase": "thinking", "positions": [2], "top_p": 1 })), true),
        (
            json!({ "sampling_schedule": [{ "positions": [0, 2], "top_k": 5 }, { "positions": [2], "min_p": 0.1 }] }),
            false,
        ),
        (json!({ "guided_regex": "a+" }), false),
        // Here the model may think first, and the grammar does not cover that.
        (json!({ "guided_regex": "a+", "prompt": "<|im_start|>assistant\n" }), true),
    ] {
        let request = with(&json!({ "prompt": "a", "max_tokens": 4, "return_sampling_mask": true }), fields);
        if is_refused {
            server.refusal(COMPLETIONS, &request, "return_sampling_mask");
        } else {
            server.choice(&request);
        }
    }
}

#[test]
fn a_request_over_a_mask_limit_fails_and_releases_its_quota() {
    let request = |n| json!({ "prompt": "a", "max_tokens": 10, "top_k": 3, "n": n, "return_sampling_mask": true });
    for (flag, status) in [("--max-mask-ids", 400), ("--max-total-mask-ids", 429)] {
        let server = table().serve(&[flag, "60"]);
        for _ in 0..3 {
            let (actual, answer) = server.post(COMPLETIONS, &request(3));
            assert!(actual == status && answer.to_string().contains(flag), "{answer}");
            // The engine releases a failed request shortly after its response is sent, so retry.
            assert!((0..100).any(|_| server.post(COMPLETIONS, &request(2)).0 == 200));
        }
    }
}
