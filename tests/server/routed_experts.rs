//! Routing replay: the experts that each token was routed to, in vLLM's and SGLang's forms.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

const FLAG: &str = "--enable-return-routed-experts";
/// The first has a dense layer, the second recurrent states, and the third a window of 21 tokens.
const MODELS: [&str; 4] = ["qwen3-moe", "qwen3.5-moe", "mixtral", "granite-moe"];
/// The layers and the top k of `qwen3-moe`.
const SHAPE: [usize; 2] = [3, 3];

/// The shape is `[tokens, layers, top k]`.
type Routes = Vec<Vec<Vec<u32>>>;

fn serve(model: &str, flags: &[&str]) -> Server {
    Server::start(fixture(model), &[&[FLAG], flags].concat())
}

#[track_caller]
fn decode(text: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text.as_str().expect("there are routes")).unwrap()
}

fn reshape(ids: Vec<u32>, [layers, top_k]: [usize; 2]) -> Routes {
    assert!(ids.len().is_multiple_of(layers * top_k));
    ids.chunks(layers * top_k).map(|row| row.chunks(top_k).map(Vec::from).collect()).collect()
}

/// Reads a choice's `.npy` file.
#[track_caller]
fn from_npy(choice: &Value) -> Routes {
    let file = decode(&choice["routed_experts"]);
    let rest = file.strip_prefix(b"\x93NUMPY\x01\x00").unwrap();
    let (header, ids) = rest[2..].split_at(u16::from_le_bytes([rest[0], rest[1]]).into());
    let header = str::from_utf8(header).unwrap();
    let shape = header.strip_prefix("{'descr': '|u1', 'fortran_order': False, 'shape': (").unwrap();
    let shape = format!("[{}]", shape.split_once(')').unwrap().0);
    let [rows, layers, top_k] = serde_json::from_str::<[usize; 3]>(&shape).unwrap();
    assert_eq!(ids.len(), rows * layers * top_k);
    reshape(ids.iter().map(|&id| id.into()).collect(), [layers, top_k])
}

/// Reads the int32 in `meta_info` or `sglext`.
#[track_caller]
fn from_int32(parent: &Value) -> Routes {
    let bytes = decode(&parent["routed_experts"]);
    reshape(bytes.chunks(4).map(|id| u32::from_le_bytes(id.try_into().unwrap())).collect(), SHAPE)
}

/// The routes of a prefill of all but the last of these tokens. It takes nothing from the cache.
fn prefilled(server: &Server, ids: &[Value]) -> Routes {
    let routes = from_npy(&server.choice(&json!({ "prompt": ids, "max_tokens": 0, "echo": true, "logprobs": 0 })));
    assert_eq!(routes.len(), ids.len() - 1);
    routes
}

fn tokens_of(choice: &Value) -> Vec<Value> {
    [list(&choice["prompt_token_ids"]), list(&choice["token_ids"])].concat()
}

fn completion(prompt: Value, max_tokens: usize) -> Value {
    json!({ "prompt": prompt, "max_tokens": max_tokens, "seed": 1, "ignore_eos": true, "return_token_ids": true })
}

fn rollout(prompt: Value, max_tokens: usize, n: usize) -> Value {
    let params = json!({ "max_new_tokens": max_tokens, "sampling_seed": 1, "ignore_eos": true, "n": n });
    json!({ "input_ids": prompt, "sampling_params": params, "return_routed_experts": true })
}

fn cached_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn count_routes(chunks: &[Value]) -> usize {
    json!(chunks).to_string().matches("routed_experts").count()
}

#[test]
fn routes_equal_those_of_transformers_except_for_the_order_at_near_ties() {
    for model in MODELS {
        let expected = read_json(fixture(model).join("expected.json"));
        let theirs: Routes = serde_json::from_value(expected["routes"].clone()).unwrap();
        let margins: Vec<f64> = list(&expected["route_margins"]).iter().flat_map(numbers).collect();
        for (flags, near_tie) in [(&["--dtype", "f32"][..], 0.0), (&[], 0.15)] {
            let ours = from_npy(&serve(model, flags).choice(&completion(expected["prompt"].clone(), 1)));
            assert_eq!((ours.len(), ours[0].len()), (theirs.len(), theirs[0].len()), "{model}");
            for (at, (mut ours, mut theirs)) in ours.concat().into_iter().zip(theirs.concat()).enumerate() {
                if margins[at] < near_tie {
                    ours.sort_unstable();
                    theirs.sort_unstable();
                }
                assert_eq!(ours, theirs, "{model} {flags:?} at {at}, with a margin of {}", margins[at]);
            }
        }
    }
}

/// Few tokens are likely, so drafts are sometimes right. The prompts share prefixes, and half of the requests fork.
fn mixed_requests() -> Vec<Value> {
    let variants = [
        json!({ "top_k": 3 }),
        json!({ "logit_bias": { "40": 9, "41": 9, "42": 9 }, "min_p": 0.05, "stop": ["FGHHF"], "n": 3 }),
        json!({ "guided_regex": "([xy]{1,4}[ ,]){8,14}", "ignore_eos": false, "n": 2 }),
        json!({ "temperature": 0, "routed_experts_prompt_start": 45 }),
    ];
    let request = |index: usize| {
        let base = with(&completion(json!(ids(20 + 11 * index, 1)), 50), json!({ "seed": index }));
        with(&base, variants[index % variants.len()].clone())
    };
    (0..8).map(request).collect()
}

fn assert_no_load_changes_the_routes(model: &str, methods: &[&str]) {
    let (requests, plain) = (mixed_requests(), serve(model, &[]));
    let expected = Vec::from_iter(requests.iter().map(|request| plain.ask(COMPLETIONS, request)["choices"].take()));
    for (request, choices) in requests.iter().zip(&expected) {
        let start = request["routed_experts_prompt_start"].as_u64().unwrap_or(0) as usize;
        for choice in list(choices) {
            assert!(from_npy(choice) == prefilled(&plain, &tokens_of(choice))[start..], "{request}");
        }
    }
    let assert_same = |server: &Server, case: &str| {
        let answers = in_parallel(&requests, |request| server.ask(COMPLETIONS, request));
        assert!(answers.iter().map(|answer| &answer["choices"]).eq(&expected), "{case}");
        answers
    };
    assert!(assert_same(&plain, "with a warm cache").iter().any(|answer| cached_tokens(answer) > 0));
    assert_same(&serve(model, &["--max-num-batched-tokens", "13"]), "in chunks");
    let small_cache = ["--kv-cache-tokens", "192", "--max-num-batched-tokens", "20"];
    let server = serve(model, &small_cache);
    assert_same(&server, "when preempted");
    server.await_log("preempted");
    for method in methods {
        let mut config = json!({ "method": method, "back_off": false, "num_speculative_tokens": 4 });
        if *method == "ngram" {
            config["prompt_lookup_min"] = 1.into();
        }
        for flags in [&[][..], &small_cache] {
            let server = serve(model, &[flags, &["--speculative-config", &config.to_string()]].concat());
            assert_same(&server, &format!("with {method} and {flags:?}"));
            let accepted = server.metric(&["spec_decode_num_accepted_tokens_total"]);
            assert!(0.0 < accepted && accepted < server.metric(&["spec_decode_num_draft_tokens_total"]), "{method}");
        }
    }
}

#[test]
fn no_load_changes_the_routes() {
    assert_no_load_changes_the_routes("qwen3-moe", &["ngram"]);
}

#[test]
fn no_load_changes_the_routes_of_a_recurrent_model() {
    assert_no_load_changes_the_routes("qwen3.5-moe", &["ngram", "mtp"]);
}

#[test]
fn no_load_changes_the_routes_of_a_windowed_model() {
    assert_no_load_changes_the_routes("mixtral", &["ngram"]);
}

#[test]
fn a_dense_model_may_draft_for_one_that_records_routes() {
    let config = json!({ "model": fixture("qwen3"), "back_off": false }).to_string();
    let server = serve("qwen3-moe", &["--speculative-config", &config]);
    let choice = server.choice(&completion(json!(ids(20, 1)), 40));
    assert!(server.metric(&["spec_decode_num_draft_tokens_total"]) > 0.0);
    assert_eq!(from_npy(&choice), prefilled(&server, &tokens_of(&choice)));
}

#[test]
fn a_cache_hit_has_the_routes_of_a_request_that_did_not_ask_for_them() {
    for model in MODELS {
        let server = serve(model, &[]);
        let first = server.choice(&with(&completion(json!(ids(70, 1)), 70), json!({ "return_routed_experts": false })));
        assert!(first.get("routed_experts").is_none());
        // The next turn hits the pages of the first one's output too. The starts are before, in and after the hit.
        let prompt = [&tokens_of(&first)[..], &[json!(5), json!(6)]].concat();
        let answers = [0, 45, 139].map(|start| {
            let request = with(&completion(json!(prompt), 5), json!({ "routed_experts_prompt_start": start }));
            (start, server.ask(COMPLETIONS, &request))
        });
        for (start, answer) in answers {
            let choice = &answer["choices"][0];
            assert_eq!(cached_tokens(&answer), 128, "{model}");
            assert!(from_npy(choice) == prefilled(&server, &tokens_of(choice))[start..], "{model} from {start}");
        }
    }
}

#[test]
fn every_form_has_a_row_for_each_token_from_the_start_on_except_the_last() {
    let server = serve("qwen3-moe", &[]);
    let prompt = json!(ids(40, 2));
    for max_tokens in [0, 1, 2, 9] {
        let request = completion(prompt.clone(), max_tokens);
        let all = prefilled(&server, &tokens_of(&server.choice(&request)));
        assert_eq!(all.len(), 39 + max_tokens);
        for (start_len, start) in [(0, 0), (1, 1), (39, 39), (-1, 39), (40, 40)] {
            let expected = &all[start.min(all.len())..];
            let vllm = server.ask(COMPLETIONS, &with(&request, json!({ "routed_experts_prompt_start": start })));
            let asked = json!({ "return_routed_experts": true, "routed_experts_start_len": start_len });
            let sglang = server.ask(COMPLETIONS, &with(&request, asked.clone()));
            let native = server.ask(GENERATE, &with(&rollout(prompt.clone(), max_tokens, 1), asked));
            assert_eq!(from_npy(&vllm["choices"][0]), expected);
            assert_eq!(from_int32(&sglang["sglext"]), expected);
            assert_eq!(from_int32(&native["meta_info"]), expected);
            assert_eq!(count_routes(&[vllm, sglang, native]), 3);
        }
    }
}

#[test]
fn chat_returns_both_forms() {
    let server = Server::with_config(
        fixture("qwen3-moe"),
        "enable_return_routed_experts = true",
        &["--chat-template", TEMPLATE],
    );
    let messages = json!([{ "role": "user", "content": "the cat" }]);
    let request = json!({ "messages": messages, "max_tokens": 7, "seed": 1, "return_token_ids": true });
    let answer = server.ask(CHAT, &request);
    let choice = &answer["choices"][0];
    let expected = prefilled(&server, &[list(&answer["prompt_token_ids"]), list(&choice["token_ids"])].concat());
    assert_eq!(from_npy(choice), expected);
    let asked = with(&request, json!({ "return_routed_experts": true }));
    assert_eq!(from_int32(&server.ask(CHAT, &asked)["sglext"]), expected);
    assert_eq!(from_int32(&server.stream(CHAT, &asked).last().unwrap()["sglext"]), expected);
    let chunks = server.stream(CHAT, &with(&asked, json!({ "routed_experts_prompt_start": 2 })));
    assert_eq!(from_npy(&chunks.last().unwrap()["choices"][0]), expected[2..]);
    assert_eq!(count_routes(&chunks), 1);
}

#[test]
fn each_prompt_of_a_batch_has_its_own_routes() {
    let server = serve("qwen3-moe", &[]);
    let prompts = json!([ids(150, 1), ids(9, 2), ids(33, 3)]);
    let request = with(&completion(prompts.clone(), 4), json!({ "n": 2, "truncate_prompt_tokens": 100 }));
    let choices = server.ask(COMPLETIONS, &request)["choices"].take();
    let routes = Vec::from_iter(list(&choices).iter().map(from_npy));
    assert_eq!(routes, Vec::from_iter(list(&choices).iter().map(|choice| prefilled(&server, &tokens_of(choice)))));
    let last_token = with(&request, json!({ "return_routed_experts": true, "routed_experts_start_len": -1 }));
    assert_eq!(from_int32(&server.ask(COMPLETIONS, &last_token)["sglext"]), routes[0][99..]);

    // This response is large enough to be written in several chunks.
    let each = json!({ "return_routed_experts": [true, false, true], "routed_experts_start_len": [0, 0, -1] });
    let answer = server.ask(GENERATE, &with(&rollout(prompts.clone(), 4, 32), each));
    assert!(answer.to_string().len() > 256 << 10 && count_routes(&list(&answer)[32..64]) == 0);
    for (index, start) in [(0, 0), (17, 0), (31, 0), (64, 32), (95, 32)] {
        let tokens = [list(&prompts[index / 32]), list(&answer[index]["output_ids"])].concat();
        assert_eq!(from_int32(&answer[index]["meta_info"]), prefilled(&server, &tokens)[start..]);
    }
}

#[test]
fn a_stream_sends_the_routes_once_and_whole() {
    for flags in [&[][..], &["--incremental-streaming-output"]] {
        let (server, request) = (serve("qwen3-moe", flags), rollout(json!(ids(40, 1)), 30, 2));
        let (whole, chunks) = (server.ask(GENERATE, &request), server.stream(GENERATE, &request));
        assert_eq!(count_routes(&chunks), 2);
        for index in 0..2 {
            let last = chunks.iter().rfind(|chunk| chunk["index"] == index).unwrap();
            assert_eq!(from_int32(&last["meta_info"]), from_int32(&whole[index]["meta_info"]));
        }
    }

    let server = serve("qwen3-moe", &[]);
    let request = with(&completion(json!(ids(40, 1)), 30), json!({ "n": 2 }));
    let expected = Vec::from_iter(list(&server.ask(COMPLETIONS, &request)["choices"]).iter().map(from_npy));
    assert_eq!(count_routes(&server.stream(COMPLETIONS, &request)), 0);
    let chunks = server.stream(COMPLETIONS, &with(&request, json!({ "routed_experts_prompt_start": 0 })));
    assert_eq!(count_routes(&chunks), 2);
    for (index, expected) in expected.iter().enumerate() {
        let last = chunks.iter().map(|chunk| &chunk["choices"][0]).rfind(|choice| choice["index"] == index);
        assert_eq!(from_npy(last.unwrap()), *expected);
    }
    let asked = json!({ "return_routed_experts": true, "stream_options": { "include_usage": true } });
    let chunks = server.stream(COMPLETIONS, &with(&request, asked));
    let [.., routes, usage] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!(from_int32(&routes["sglext"]), expected[0]);
    assert!(routes["choices"] == json!([]) && usage["usage"]["completion_tokens"] == 60 && count_routes(&chunks) == 1);
}

#[test]
fn an_aborted_choice_has_all_its_rows_or_no_routes() {
    let server = serve("qwen3-moe", &["--enable-admin"]);
    let (prompt, abort) = (json!(ids(40, 1)), || server.ask("/abort_request", &json!({ "abort_all": true })));
    let mut chunks = server.open_stream(GENERATE, &rollout(prompt.clone(), 4000, 16));
    chunks.next();
    abort();
    let last = chunks.last().unwrap();
    assert_eq!(last["meta_info"]["finish_reason"]["type"], "abort");
    let tokens = [list(&prompt), list(&last["output_ids"])].concat();
    assert_eq!(from_int32(&last["meta_info"]), prefilled(&server, &tokens));

    server.ask("/pause_generation", &json!({}));
    let before_prefill = |route, request: &Value, more| {
        let chunks = server.open_stream(route, &with(request, more));
        abort();
        chunks.last().unwrap()
    };
    let (native, openai) = (rollout(prompt.clone(), 5, 1), completion(prompt, 5));
    assert_eq!(count_routes(&[before_prefill(GENERATE, &native, json!({}))]), 0);
    assert_eq!(count_routes(&[before_prefill(COMPLETIONS, &openai, json!({ "return_routed_experts": true }))]), 0);
    let chunk = before_prefill(COMPLETIONS, &openai, json!({ "routed_experts_prompt_start": 0 }));
    assert_eq!(chunk["choices"][0].get("routed_experts"), Some(&Value::Null));
    // From the prompt's last token on, no row is due yet.
    let chunk = before_prefill(GENERATE, &native, json!({ "routed_experts_start_len": -1 }));
    assert_eq!(chunk["meta_info"]["routed_experts"], "");
}

#[test]
fn routes_count_against_the_memory_budget() {
    let server = serve("qwen3-moe", &["--limit", "request_memory_mib=16", "--enable-admin"]);
    server.ask("/pause_generation", &json!({}));
    let long_outputs = with(&completion(json!([5]), 4000), json!({ "n": 64 }));
    let long_prompts = completion(json!(vec![vec![5; 4000]; 140]), 1);
    for request in [long_outputs, long_prompts] {
        let with_routes = with(&request, json!({ "stream": true, "routed_experts_prompt_start": 0 }));
        let (status, answer) = server.post(COMPLETIONS, &with_routes);
        assert!(status == 400 && answer.to_string().contains("limits.request_memory_mib"), "{answer}");
        let chunks = server.open_stream(COMPLETIONS, &request);
        server.ask("/abort_request", &json!({ "abort_all": true }));
        assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "abort");
    }
    server.await_metric("request_memory_bytes", 0.0);
}

#[test]
fn a_start_outside_the_prompt_is_refused() {
    let server = serve("qwen3-moe", &[]);
    let (request, native) = (completion(json!([ids(9, 1), ids(5, 1)]), 1), rollout(json!(ids(5, 1)), 1, 1));
    for start in [json!(6), json!(-2), json!(u64::MAX), json!("0")] {
        let field = "routed_experts_prompt_start";
        server.refusal(COMPLETIONS, &with(&request, json!({ field: start })), field);
        let field = "routed_experts_start_len";
        server.refusal(COMPLETIONS, &with(&request, json!({ "return_routed_experts": true, field: start })), field);
        server.refusal(GENERATE, &with(&native, json!({ field: start })), field);
    }
    let truncated = with(&request, json!({ "truncate_prompt_tokens": 3, "routed_experts_prompt_start": 4 }));
    assert!(server.refusal(COMPLETIONS, &truncated, "routed_experts_prompt_start").contains("which is 3"));
    let misplaced = json!({ "text": "a", "sampling_params": { "return_routed_experts": true } });
    server.refusal(GENERATE, &misplaced, "sampling_params.return_routed_experts");
}

#[test]
fn reranking_returns_no_routes() {
    let config = "[rerank]\nframe = '{query} {document}:'\nyes_token = 'y'\nno_token = 'n'";
    let server = Server::with_config(fixture("qwen3-moe"), config, &[FLAG]);
    let request = json!({ "query": "cat", "documents": ["the cat"] });
    assert_eq!(count_routes(&[server.ask("/v1/rerank", &request)]), 0);
    server.refusal("/v1/rerank", &with(&request, json!({ "return_routed_experts": true })), "return_routed_experts");
}

#[test]
fn routes_need_the_flag_and_a_model_with_experts() {
    assert_fails(fixture("qwen3"), &[FLAG], &[FLAG]);
    let server = Server::start(fixture("qwen3-moe"), &["--chat-template", TEMPLATE]);
    let (asked, request) = (json!({ "return_routed_experts": true }), completion(json!(ids(40, 1)), 9));
    let chat = json!({ "messages": [{ "role": "user", "content": "a" }] });
    for (route, request) in [(COMPLETIONS, &request), (CHAT, &chat), (GENERATE, &json!({ "text": "a" }))] {
        assert!(server.refusal(route, &with(request, asked.clone()), "return_routed_experts").contains(FLAG));
    }
    let with_start = with(&request, json!({ "routed_experts_prompt_start": 50 }));
    let response = server.send("POST", COMPLETIONS, &[], &with_start.to_string());
    assert_eq!(response.headers()["x-sconce-ignored"], "routed_experts_prompt_start");

    // Recording changes nothing else in a choice.
    let request = with(&request, json!({ "logprobs": 2 }));
    let mut recorded = serve("qwen3-moe", &[]).choice(&request);
    assert!(recorded.as_object_mut().unwrap().remove("routed_experts").is_some());
    assert_eq!(recorded, server.choice(&request));
}
