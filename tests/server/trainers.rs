//! What slime and TRL read from a server and call on it, beside SGLang's control routes.

use serde_json::json;

use crate::support::*;

#[test]
fn server_info_has_the_fields_that_trainers_assert() {
    let flags = [
        "--enable-lora",
        "--max-loras",
        "6",
        "--logprobs-mode",
        "processed_logprobs",
        "--dtype",
        "f16",
        "--kv-cache-tokens",
        "4096",
    ];
    let server = Server::start(fixture("qwen3"), &flags);
    let info = server.get("/server_info?config_format=json").1;
    assert_eq!((&info["enable_memory_saver"], &info["dtype"]), (&json!(false), &json!("float16")));
    let config = &info["vllm_config"];
    assert_eq!(config["lora_config"], json!({ "max_lora_rank": 64, "max_loras": 6, "max_cpu_loras": 256 }));
    let model = json!({ "dtype": "torch.float16", "quantization": null, "logprobs_mode": "processed_logprobs" });
    assert_eq!(with(&config["model_config"], model), config["model_config"]);
    assert_eq!(
        server.choice(&json!({ "prompt": "a", "top_k": 1, "logprobs": 0, "max_tokens": 1 }))["logprobs"]["token_logprobs"],
        json!([0.0])
    );
    assert_eq!(server.metric(&["cache_config_info", "kv_cache_size_tokens=\"4096\""]), 1.0);

    let plain = Server::start(fixture("qwen3"), &["--enable-memory-saver"]).get("/server_info").1;
    assert!(plain["enable_memory_saver"] == true && plain["vllm_config"]["lora_config"].is_null());
    assert_eq!(plain["vllm_config"]["model_config"]["logprobs_mode"], "raw_logprobs");
}

#[test]
fn vllms_pause_keeps_or_aborts_requests_and_the_load_is_0_once_an_abort_has_answered() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin"]);
    let load = || server.get("/v1/loads?include=core").1["loads"][0]["num_reqs"].take();
    let request = json!({ "prompt": ids(70, 1), "n": 16, "max_tokens": 4000, "ignore_eos": true });
    let mut chunks = server.open_stream(COMPLETIONS, &request).peekable();
    chunks.peek();
    assert_eq!(server.ask("/pause?mode=keep&clear_cache=False", &json!({})), json!({ "status": "paused" }));
    assert_eq!((server.get("/is_paused").1, load()), (json!({ "is_paused": true }), json!(16)));
    assert_eq!(server.ask("/reset_prefix_cache", &json!({}))["success"], false);
    assert_eq!(server.ask("/reset_prefix_cache?reset_running_requests=true", &json!({}))["success"], true);
    assert_eq!((server.metric(&["num_requests_running"]), load()), (0.0, json!(16)));
    server.refusal("/pause?mode=wait", &json!({}), "mode");
    server.ask("/resume", &json!({}));
    server.ask("/pause", &json!({}));
    assert_eq!(load(), 0);
    assert_eq!(chunks.filter(|chunk| chunk["choices"][0]["finish_reason"] == "abort").count(), 16);
    assert_eq!(server.ask("/resume", &json!({})), json!({ "status": "resumed" }));
    let after = server.ask(COMPLETIONS, &json!({ "prompt": ids(70, 1) }));
    assert_eq!(after["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
}

#[test]
fn updates_over_nccl_are_refused_with_the_remedy() {
    let server = Server::start(fixture("qwen3"), &["--enable-admin"]);
    for (route, remedy) in
        [("/init_weights_update_group", "/update_weights_from_disk"), ("/init_weight_transfer_engine", "--enable-lora")]
    {
        let (status, answer) = server.post(route, &json!({ "world_size": 2 }));
        assert!(status == 400 && answer.to_string().contains(remedy), "{answer}");
        server.await_log(remedy);
    }
    let load = json!({ "lora_name": "a", "lora_path": "a" });
    assert!(server.refusal("/v1/load_lora_adapter", &load, "lora_name").contains("--enable-lora"));
}

#[test]
fn only_generate_takes_the_model_name_that_smg_fills_in() {
    let server = Server::start(fixture("qwen3"), &[]);
    let status = |route, model| server.post(route, &json!({ "model": model, "text": "a", "prompt": "a" })).0;
    let statuses = [status("/generate", "unknown"), status("/generate", "other"), status("/v1/completions", "unknown")];
    assert_eq!(statuses, [200, 404, 404]);
}
