//! The control routes: aborts, pauses, weight updates and released memory.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const UPDATE: &str = "/update_weights_from_disk";

fn serve(family: &str, root: &Path, flags: &[&str]) -> Server {
    Server::start(fixture(family), &[flags, &["--enable-admin", "--weights-root", root.to_str().unwrap()]].concat())
}

#[track_caller]
fn assert_succeeds(server: &Server, route: &str, body: Value) {
    assert_eq!(server.ask(route, &body)["success"], true);
}

fn rollout(prompt: &[Value], length: usize) -> Value {
    let params = json!({ "sampling_seed": 7, "max_new_tokens": length, "top_p": 0.95, "ignore_eos": true });
    json!({ "input_ids": prompt, "sampling_params": params, "return_logprob": true })
}

fn seeded_logprobs(server: &Server) -> Value {
    let answer = server.ask(GENERATE, &rollout(list(&json!(ids(70, 1))), 8));
    answer["meta_info"]["output_token_logprobs"].clone()
}

/// Starts a stream that is too long to end during the test, and waits for its first token.
fn start_long_stream(server: &Server, rid: &str) -> impl Iterator<Item = Value> + use<> {
    let mut request = with(&rollout(&[json!(5)], 4000), json!({ "rid": rid, "return_logprob": false }));
    request["sampling_params"]["n"] = 16.into();
    let mut chunks = server.open_stream(GENERATE, &request).filter(|chunk| chunk["index"] == 0).peekable();
    chunks.peek();
    chunks
}

/// A `--weights-root` whose folder `new` holds the family's checkpoint with different weights.
fn root_with_new_weights(family: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    copy_fixture_to(family, &root.path().join("new"));
    scale_weights(&root.path().join("new"), "_proj", 1.1);
    root
}

#[test]
fn an_aborted_rollout_resumes_with_the_tokens_of_an_uninterrupted_one() {
    let server = serve("qwen3.5", Path::new("."), &[]);
    for (route, body) in [
        ("/abort_request", json!({ "rid": "r" })),
        ("/abort_request", json!({ "abort_all": true })),
        ("/pause_generation", json!({})),
    ] {
        let chunks = start_long_stream(&server, "r");
        assert_succeeds(&server, "/abort_request", json!({ "rid": "another" }));
        assert_eq!(server.post("/flush_cache", &json!({})).0, 400);
        assert_succeeds(&server, route, body);
        let cut = chunks.last().unwrap();
        assert_eq!(cut["meta_info"]["finish_reason"]["type"], "abort");
        assert_eq!(server.get("/flush_cache").0, 200);
        assert_succeeds(&server, "/continue_generation", json!({}));
        let start = list(&cut["output_ids"]);
        let rest = server.ask(GENERATE, &rollout(&[&[json!(5)], start].concat(), 10));
        let uninterrupted = server.ask(GENERATE, &rollout(&[json!(5)], start.len() + 10));
        assert_eq!([start, list(&rest["output_ids"])].concat(), list(&uninterrupted["output_ids"]));
    }
    let mut chunks =
        server.open_stream(COMPLETIONS, &json!({ "prompt": "a", "n": 16, "max_tokens": 4000, "ignore_eos": true }));
    assert_succeeds(&server, "/abort_request", json!({ "rid": chunks.next().unwrap()["id"] }));
    assert_eq!(chunks.filter(|chunk| chunk["choices"][0]["finish_reason"] == "abort").count(), 16);
}

#[test]
fn a_batch_is_aborted_by_its_rid_and_an_item_by_its_own() {
    let server = serve("qwen3.5", Path::new("."), &["--incremental-streaming-output"]);
    let params = json!({ "max_new_tokens": 4000, "ignore_eos": true, "n": 8 });
    let request = json!({ "input_ids": [[5], [6], [7]], "rid": "run_a", "sampling_params": params });
    let mut chunks = server.open_stream(GENERATE, &request).peekable();
    chunks.peek();
    let mut finished = chunks.filter(|chunk| !chunk["meta_info"]["finish_reason"].is_null());
    // `run` is a prefix of the rid, but not the batch's name.
    for (rid, expected) in [("run", &[][..]), ("run_a_1", &["run_a_1"]), ("run_a", &["run_a_0", "run_a_2"])] {
        assert_succeeds(&server, "/abort_request", json!({ "rid": rid }));
        let ends = finished.by_ref().take(8 * expected.len()).map(|chunk| chunk["meta_info"].clone());
        let mut ids: Vec<_> = ends.map(|end| format!("{} {}", end["id"], end["finish_reason"]["type"])).collect();
        ids.sort();
        ids.dedup();
        assert_eq!(ids, Vec::from_iter(expected.iter().map(|id| format!("{id:?} \"abort\""))));
    }
    assert!(finished.next().is_none());
}

#[test]
fn retracting_flushing_and_releasing_memory_lose_no_request_and_change_no_bit() {
    let server = serve("qwen3.5", Path::new("."), &["--incremental-streaming-output"]);
    let request = rollout(&[json!(5)], 150);
    let expected = server.ask(GENERATE, &request)["meta_info"]["output_token_logprobs"].take();
    let mut chunks = server.open_stream(GENERATE, &request).peekable();
    chunks.peek();
    assert_succeeds(&server, "/pause_generation", json!({ "mode": "retract" }));
    assert_succeeds(&server, "/flush_cache", json!({}));
    assert_eq!(server.send("POST", "/release_memory_occupation", &[], "").status(), 200);
    assert_succeeds(&server, "/continue_generation", json!({}));
    let queued = server.open_stream(GENERATE, &request);
    assert_succeeds(&server, "/resume_memory_occupation", json!({ "tags": ["weights"] }));
    assert_eq!(server.get("/server_info").1["released"], json!({ "weights": false, "kv_cache": true }));
    assert_eq!(server.get("/health_generate"), (200, json!({ "status": "paused" })));
    assert_succeeds(&server, "/resume_memory_occupation", json!({ "tags": ["kv_cache", "cuda_graph"] }));
    for chunks in [chunks.collect::<Vec<_>>(), queued.collect()] {
        let pieces = chunks.iter().flat_map(|chunk| list(&chunk["meta_info"]["output_token_logprobs"]).to_vec());
        assert_eq!(pieces.collect::<Value>(), expected);
    }
    assert_eq!(server.get("/health_generate"), (200, json!({ "status": "ok" })));
}

#[test]
fn after_a_weight_update_the_logprobs_equal_those_of_a_fresh_server() {
    for family in ["qwen3", "qwen3.5"] {
        let root = root_with_new_weights(family);
        let server = serve(family, root.path(), &[]);
        let (old, new) = (seeded_logprobs(&server), seeded_logprobs(&Server::start(root.path().join("new"), &[])));
        let long_stream = start_long_stream(&server, "long");
        assert_succeeds(&server, UPDATE, json!({ "model_path": root.path().join("new"), "weight_version": "v2" }));
        assert!(seeded_logprobs(&server) == new && new != old);
        assert_succeeds(&server, "/abort_request", json!({ "rid": "long" }));
        let last = long_stream.last().unwrap();
        for answer in [
            &last["meta_info"],
            &server.ask(COMPLETIONS, &json!({ "prompt": "a" })),
            &server.get("/get_weight_version").1,
            &server.get("/model_info").1,
        ] {
            assert_eq!(answer["weight_version"], "v2");
        }

        // Released weights are reloaded from their files. If the files were overwritten, only a weight update restores
        // them.
        assert_succeeds(&server, "/release_memory_occupation", json!({}));
        let path = root.path().join("new/model.safetensors");
        std::fs::write(&path, std::fs::read(&path).unwrap()).unwrap();
        let (status, answer) = server.post("/resume_memory_occupation", &json!({}));
        assert!(status == 400 && answer["message"].as_str().unwrap().contains("overwritten"), "{answer}");
        assert_succeeds(&server, UPDATE, json!({ "model_path": "new" }));
        assert_succeeds(&server, "/resume_memory_occupation", json!({}));
        assert!(seeded_logprobs(&server) == new && server.get("/get_weight_version").1["weight_version"] != "v2");
    }
}

#[test]
fn prompts_scored_across_a_weight_update_have_only_the_logprobs_of_the_reported_version() {
    let root = root_with_new_weights("qwen3");
    let config = "[rerank]\nframe = '{query}{document}'\nyes_token = 'a'\nno_token = 'b'";
    let flags = ["--enable-admin", "--weights-root", root.path().to_str().unwrap(), "--max-num-batched-tokens", "1"];
    let scored = |prompt: Value| json!({ "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0 });
    let documents = ["a".into(), "b c ".repeat(1000), "c b ".repeat(1000)];
    // Each request is still running when the update arrives. The last two have finished one of their prompts by then.
    for (route, request, result) in [
        (
            GENERATE,
            json!({ "input_ids": ids(4000, 1), "return_logprob": true, "logprob_start_len": 0, "sampling_params": { "max_new_tokens": 0 } }),
            "/meta_info/input_token_logprobs",
        ),
        (COMPLETIONS, scored(json!([ids(2, 1), ids(4000, 2), ids(4000, 3)])), "/choices"),
        ("/rerank", json!({ "query": "a", "documents": documents }), "/results"),
    ] {
        // An update may also reuse the name of the version before it.
        let first_version = ["--weight-version", if route == "/rerank" { "2" } else { "1" }];
        let server = Server::with_config(fixture("qwen3"), config, &[&flags[..], &first_version].concat());
        let interrupted = std::thread::scope(|scope| {
            let client = scope.spawn(|| server.ask(route, &request));
            eventually(|| (server.metric(&["prompt_tokens_total"]) > 99.0).then_some(()));
            assert_succeeds(&server, UPDATE, json!({ "model_path": "new", "weight_version": "2" }));
            client.join().unwrap()
        });
        assert!(interrupted.to_string().contains(r#""weight_version":"2""#), "{route} ended before the update");
        assert!(
            interrupted.pointer(result).unwrap() == server.ask(route, &request).pointer(result).unwrap(),
            "{route}"
        );
    }
}

#[test]
fn a_bad_checkpoint_leaves_the_old_weights_serving() {
    let (root, outside) = (tempfile::tempdir().unwrap(), copy_fixture("qwen3"));
    let server = serve("qwen3", root.path(), &[]);
    let (expected, folder) = (seeded_logprobs(&server), |name: &str| root.path().join(name));
    ["truncated", "incomplete", "reshaped", "linked-file", "rescaled"]
        .iter()
        .for_each(|name| copy_fixture_to("qwen3", &folder(name)));
    copy_fixture_to("llama", &folder("other"));
    let weights = std::fs::read(folder("truncated/model.safetensors")).unwrap();
    std::fs::write(folder("truncated/model.safetensors"), &weights[..weights.len() - 1]).unwrap();
    edit_weights(&folder("incomplete"), |tensors| drop(tensors.remove("model.norm.weight")));
    edit_weights(&folder("reshaped"), |tensors| {
        let down = tensors.get_mut("model.layers.1.mlp.down_proj.weight").unwrap();
        *down = down.t().unwrap();
    });
    edit_json(folder("rescaled/config.json"), json!({ "rms_norm_eps": 0.5 }));
    std::fs::remove_file(folder("linked-file/model.safetensors")).unwrap();
    std::os::unix::fs::symlink(outside.path().join("model.safetensors"), folder("linked-file/model.safetensors"))
        .unwrap();
    std::os::unix::fs::symlink(outside.path(), folder("linked")).unwrap();
    let via_parent = Path::new("..").join(outside.path().file_name().unwrap());
    for (path, word) in [
        ("missing", "config.json"),
        ("truncated", "truncated or damaged"),
        ("incomplete", "norm.weight"),
        ("reshaped", "down_proj"),
        ("other", "Llama"),
        ("rescaled", "rms_norm_eps: 0.5"),
        ("linked", "--weights-root"),
        ("linked-file", "--weights-root"),
        (via_parent.to_str().unwrap(), "--weights-root"),
        (outside.path().to_str().unwrap(), "--weights-root"),
    ] {
        let (status, answer) = server.post(UPDATE, &json!({ "model_path": path, "weight_version": "bad" }));
        assert!(
            status == 400 && answer["success"] == false && answer["message"].as_str().unwrap().contains(word),
            "{path}: {answer}"
        );
    }
    assert!(seeded_logprobs(&server) == expected && server.get("/get_weight_version").1["weight_version"] == "default");
}

#[test]
fn weight_updates_under_load_lose_no_request_and_leak_no_memory() {
    let root = root_with_new_weights("qwen3");
    let server = serve("qwen3", root.path(), &[]);
    let client = |&number: &usize| {
        for round in 0..if number == 0 { 40 } else { 4 } {
            if number == 0 {
                assert_succeeds(&server, UPDATE, json!({ "model_path": "new", "weight_version": round.to_string() }));
            } else {
                assert_eq!(
                    server.ask(GENERATE, &rollout(list(&json!(ids(40, number))), 10))["meta_info"]["completion_tokens"],
                    10
                );
            }
        }
        Value::Null
    };
    let [_, warm, last] = [(); 3].map(|()| {
        in_parallel(&[0, 1, 2, 3, 4], client);
        server.resident_memory().unwrap_or(0)
    });
    // Forty copies of the weights would be 14 MiB.
    assert!(last < warm + (4 << 10), "{warm} KiB, then {last}");
}

#[test]
fn routes_that_change_state_need_the_flag_and_the_key() {
    let routes = [
        "/abort_request",
        "/pause_generation",
        "/continue_generation",
        "/flush_cache",
        UPDATE,
        "/release_memory_occupation",
        "/resume_memory_occupation",
    ];
    let (without_admin, with_admin_key) = (
        Server::start(fixture("qwen3"), &[]),
        Server::start(fixture("qwen3"), &["--enable-admin", "--admin-api-key", "secret"]),
    );
    for route in routes {
        assert_eq!(without_admin.post(route, &json!({})).0, 404);
        for headers in [&[][..], &[("authorization", "Bearer secre")], &[("authorization", "secret")]] {
            assert_eq!(with_admin_key.send("POST", route, headers, "{}").status(), 401);
        }
    }
    let with_key =
        |route| with_admin_key.send("POST", route, &[("authorization", "Bearer secret")], r#"{"model_path": "."}"#);
    assert!(with_key("/flush_cache").status() == 200 && with_key(UPDATE).body().contains("no --weights-root"));
    assert!(
        !with_admin_key.log().contains("secret")
            && !with_admin_key.get("/server_info").1.to_string().contains("secret")
    );
    assert_eq!(without_admin.get("/server_info").1["context_length"], 4096);
    assert_fails(fixture("qwen3"), &["--enable-admin", "--host", "0.0.0.0"], &["--admin-api-key"]);
    assert_fails(fixture("qwen3"), &["--weights-root", "/no/such"], &["--weights-root"]);
}
