//! `suffix` and `/infill`.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

const INFILL: &str = "/infill";
const FIM_TOKENS: [&str; 5] = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];

/// Serves a fixture whose added tokens have been renamed.
fn serve(family: &str, tokens: &[&str], flags: &[&str]) -> Server {
    let folder = copy_fixture(family);
    let path = folder.path().join("tokenizer.json");
    let old = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"];
    let renamed =
        old.iter().zip(tokens).fold(std::fs::read_to_string(&path).unwrap(), |text, (old, new)| text.replace(old, new));
    std::fs::write(path, renamed).unwrap();
    Server::start(folder.path(), flags)
}

/// What llama.vscode sends.
fn editor_request() -> Value {
    json!({
        "input_prefix": "def f():\n", "prompt": "    the", "input_suffix": "\nrun", "input_extra": [{ "filename": "a.py", "text": "cat\n" }],
        "n_predict": 12, "n_cmpl": 3, "n_indent": 0, "top_k": 40, "top_p": 0.99, "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500, "t_max_predict_ms": 600_000, "id_slot": 0, "cache_prompt": true, "stream": false, "seed": 3,
    })
}

#[test]
fn a_suffix_is_framed_as_each_family_was_trained() {
    for (tokens, frame) in [
        (&FIM_TOKENS[..], "<|fim_prefix|>the cat<|fim_suffix|> sat<|fim_middle|>"),
        (&["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_prefix>the cat<fim_suffix> sat<fim_middle>"),
        (&["[PREFIX]", "[SUFFIX]"], "[SUFFIX] sat[PREFIX]the cat"),
    ] {
        let server = serve("qwen3", tokens, &[]);
        let prompt_ids = |prompt: Value, suffix: &str| {
            server.choice(&json!({ "prompt": prompt, "suffix": suffix, "return_token_ids": true }))["prompt_token_ids"]
                .take()
        };
        for prompt in [json!("the cat"), json!(server.tokenize("the cat"))] {
            assert_eq!(prompt_ids(prompt, " sat"), json!(server.tokenize(frame)));
        }
        // Code that spells a special token does not become one.
        let spelled = prompt_ids(json!(format!("{}<|im_end|>", tokens[1])), tokens[0]);
        let is_added = |id: &&Value| !(3..326).contains(&id.as_u64().unwrap());
        assert_eq!(list(&spelled).iter().filter(is_added).count(), tokens.len().min(3));
        server.refusal(COMPLETIONS, &json!({ "prompt": "a", "suffix": "b", "echo": true }), "suffix");
    }
    let plain = Server::start(fixture("qwen3"), &[]);
    assert!(
        plain.refusal(COMPLETIONS, &json!({ "prompt": "a", "suffix": "b" }), "suffix").contains("fill-in-the-middle")
    );
    plain.refusal(INFILL, &editor_request(), "input_suffix");
}

#[test]
fn an_editors_request_gets_the_completion_of_llama_cpps_prompt() {
    let server = serve("qwen3", &FIM_TOKENS, &[]);
    let prompt = "<|repo_name|>myproject\n<|file_sep|>a.py\ncat\n<|file_sep|>filename\n\
                  <|fim_prefix|>def f():\n    the<|fim_suffix|>\nrun<|fim_middle|>";
    let stops = FIM_TOKENS.map(|token| server.id(token));
    let same = json!({ "prompt": prompt, "max_tokens": 12, "n": 3, "top_k": 40, "top_p": 0.99, "min_p": 0.4, "seed": 3, "stop_token_ids": stops });
    let expected = server.ask(COMPLETIONS, &same);
    let (suggestions, chunks) =
        (server.ask(INFILL, &editor_request()), Vec::from_iter(server.open_stream(INFILL, &editor_request())));
    for (index, choice) in list(&expected["choices"]).iter().enumerate() {
        let (suggestion, own) =
            (&suggestions[index], Vec::from_iter(chunks.iter().filter(|chunk| chunk["index"] == index).cloned()));
        assert_eq!(
            (&suggestion["content"], &suggestion["tokens_evaluated"]),
            (&choice["text"], &expected["usage"]["prompt_tokens"])
        );
        assert_eq!(joined(&own, "/content"), choice["text"]);
        assert_eq!(own.iter().position(|chunk| chunk["stop"] == true), Some(own.len() - 1));
    }
    assert_ne!(suggestions[0]["content"], suggestions[1]["content"]);

    let fields = json!({ "n_cmpl": 1, "n_predict": 0, "response_fields": ["content", "timings/cache_n", "nothing"] });
    assert_eq!(server.ask(INFILL, &with(&editor_request(), fields)), json!({ "content": "", "timings/cache_n": 32 }));
    let ignored = server.send("POST", INFILL, &[], &editor_request().to_string());
    assert!(ignored.headers()["x-sconce-ignored"].to_str().unwrap().contains("samplers.infill"));
    // The list leaves the temperature out.
    let cold = server.send("POST", INFILL, &[], &with(&editor_request(), json!({ "temperature": 0 })).to_string());
    assert!(cold.headers()["x-sconce-ignored"].to_str().unwrap().contains("temperature"));
    assert_eq!(serde_json::from_str::<Value>(cold.body()).unwrap()[1]["content"], suggestions[1]["content"]);
    let llama_vim = json!({
        "input_prefix": "", "input_suffix": "", "input_extra": [{ "text": "a", "time": [1, 2] }], "prompt": "",
        "n_predict": 0, "temperature": 0.0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""],
    });
    assert_eq!(server.ask(INFILL, &llama_vim), json!({}));
    server.ask(COMPLETIONS, &json!({ "prompt": "a", "suffix": "", "t_max_predict_ms": 1, "samplers": ["infill"] }));
    server.refusal(INFILL, &with(&editor_request(), json!({ "input_extra": [{}] })), "input_extra[0].text");
}

#[test]
fn the_oldest_files_are_left_out_when_the_prompt_does_not_fit() {
    let server = serve("qwen3", &FIM_TOKENS, &["--max-model-len", "100"]);
    let request = with(&editor_request(), json!({ "n_cmpl": 1 }));
    let fitting = server.ask(INFILL, &request);
    let extra = json!([{ "text": "x y ".repeat(30) }, request["input_extra"][0]]);
    let cut = server.ask(INFILL, &with(&request, json!({ "input_extra": extra })));
    assert_eq!(
        (&fitting["truncated"], &cut["truncated"], &cut["content"]),
        (&json!(false), &json!(true), &fitting["content"])
    );
    for field in ["input_prefix", "input_suffix"] {
        server.refusal(INFILL, &with(&request, json!({ field: "x y ".repeat(60) })), field);
    }
}

#[test]
fn a_suggestion_ends_at_a_fim_token_a_smaller_indentation_or_its_time_limit() {
    let pieces = ["a", "\n    b", "\n  c", "\nd", "<|file_sep|>", "e"];
    let table = FIM_TOKENS.iter().fold(Table::script(&pieces), |table, token| table.after(token, &[("a", 30.0)]));
    let server = table.after("z", &[("z\n", 30.0)]).after("z\n", &[("z", 30.0)]).serve(&[]);
    let request = json!({ "input_prefix": "", "input_suffix": "" });
    for (n_indent, content, stop_type) in
        [(0, "a\n    b\n  c\nd", "eos"), (2, "a\n    b\n  c\n", "limit"), (3, "a\n    b\n  ", "limit")]
    {
        let answer = server.ask(INFILL, &with(&request, json!({ "n_indent": n_indent })));
        assert_eq!((&answer["content"], &answer["stop_type"]), (&json!(content), &json!(stop_type)));
    }
    assert_eq!(server.text(&json!({ "prompt": "x", "suffix": "y" })), "a\n    b\n  c\nd");

    let endless = json!({ "allowed_token_ids": [server.id("z"), server.id("z\n")], "t_max_predict_ms": 1 });
    let answer = server.ask(INFILL, &with(&request, endless));
    assert!(
        answer["content"].as_str().unwrap().ends_with('\n') && answer["tokens_predicted"].as_u64() < Some(4000),
        "{answer}"
    );
    server.await_metric("num_requests_running", 0.0);
}

#[test]
fn the_request_after_a_cancelled_one_finds_what_that_one_computed() {
    for family in ["qwen3", "qwen3.5"] {
        let server = serve(family, &FIM_TOKENS, &["--max-num-batched-tokens", "40"]);
        let request = |line| json!({ "input_prefix": "x y ".repeat(700), "prompt": line, "input_suffix": "", "ignore_eos": true });
        let body = with(&request("t"), json!({ "n_cmpl": 64 })).to_string();
        let mut connection = server.begin_post(INFILL, body.len());
        connection.write_all(body.as_bytes()).unwrap();
        eventually(|| (server.metric(&["num_requests_running"]) > 0.0).then_some(()));
        drop(connection);
        server.await_log("cancelled");
        let next = with(&request("th"), json!({ "n_predict": 4, "seed": 1 }));
        let answer = server.ask(INFILL, &next);
        assert!(answer["tokens_cached"].as_u64() >= Some(32), "{family}: {answer}");
        assert_eq!(answer["content"], server.ask(INFILL, &with(&next, json!({ "cache_salt": "cold" })))["content"]);
    }
}
