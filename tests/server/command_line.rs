//! The command lines and variables of vLLM and llama-server, our own variables, and what `--help` and errors say.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// `line` has the arguments between spaces. `MODEL` stands for a small model.
fn serve(line: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = binary();
    command.arg("serve").args(line.replace("MODEL", "tests/fixtures/qwen3").split_whitespace());
    command.env_remove("SCONCE_API_KEY").envs([
        ("SCONCE_PORT", "0"),
        ("HF_HUB_OFFLINE", "1"),
        ("SCONCE_DEVICE", &device()),
    ]);
    command.envs(variables.iter().copied());
    command
}

fn settings(server: &Server) -> Value {
    server.get("/server_info").1["settings"].take()
}

#[track_caller]
fn assert_has(settings: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&settings[name], value, "{name} in {settings}");
    }
}

fn error_of(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn vllms_command_line_starts_a_server_and_logs_each_flag_that_has_no_effect() {
    let model = copy_with_config("qwen3", &json!({ "max_position_embeddings": 40_960 }));
    let line = "--dtype bfloat16 --max-model-len 8k --tensor-parallel-size 1 --enable-prefix-caching --enable-auto-tool-choice \
                --tool-call-parser hermes --trust-remote-code";
    let server = Server::spawn(serve(&format!("{} {line}", model.path().display()), &[]));
    assert_has(
        &settings(&server),
        json!({ "max_model_len": 8000, "dtype": "bf16", "trust_message_tokens": false, "enable_admin": false }),
    );
    let log = server.log();
    let ignored =
        Vec::from_iter(log.lines().filter_map(|line| line.split_once(" has no effect")?.0.rsplit(' ').next()));
    assert_eq!(
        ignored,
        ["--tensor-parallel-size", "--enable-prefix-caching", "--enable-auto-tool-choice", "--trust-remote-code"]
    );

    let line = r#"MODEL --max_model_len=100 --max-model-len 0.2k --generation-config vllm -O3 --no-enable-lora --no-enforce-eager
                  --override-generation-config {"max_new_tokens":3,"top_k":4} --override-generation-config.top_p 0.5 --top-k 7
                  --speculative-config.method ngram --structured-outputs-config.backend xgrammar --max-logprobs 30 --kv-cache-memory-bytes 2M
                  --allowed-origins ["http://a","http://b"] --cudagraph-capture-sizes 1 2 4 --served-model-name one two"#;
    let settings = settings(&Server::spawn(serve(line, &[])));
    assert_has(
        &settings,
        json!({ "max_model_len": 200, "generation_config": "none", "served_model_name": ["one", "two"] }),
    );
    assert_has(
        &settings,
        json!({ "allowed_origins": ["http://a", "http://b"], "sampling": { "top_k": 7, "top_p": 0.5, "max_tokens": 3 } }),
    );
    // A token takes 1 KiB in this model.
    assert_eq!(settings["kv_cache_tokens"], 2048);
    assert!(settings["limits"]["logprobs"] == 30 && settings["speculative_config"]["num_speculative_tokens"] == 7);
}

#[test]
fn llama_servers_command_line_starts_a_server_from_a_file_or_the_hub() {
    let file = fixture("gguf/mixed.gguf");
    let names = [("tiny-Q4_K_M.gguf", "gguf/mixed.gguf"), ("tiny-Q8_0.gguf", "gguf/experts.gguf")]
        .map(|(name, source)| (name.to_owned(), std::fs::read(fixture(source)).unwrap()));
    let (hub, home) = (Hub::start("owner/tiny-GGUF", names.into()), tempfile::tempdir().unwrap());
    let line = "-c 4096 -ngl 99 --parallel 4 --jinja --metrics --temp 0.4";
    for (model, downloaded) in [
        (format!("-m {}", file.display()), &[][..]),
        ("-hf owner/tiny-GGUF:Q4_K_M".into(), &["tiny-Q4_K_M.gguf"]),
        ("--hf-file tiny-Q8_0.gguf --hf-repo owner/tiny-GGUF".into(), &["tiny-Q8_0.gguf"]),
    ] {
        let settings = settings(&Server::spawn(hub.attach(serve(&format!("{model} {line}"), &[]), home.path())));
        assert!(settings["max_num_seqs"] == 4 && settings["sampling"]["temperature"] == 0.4, "{settings}");
        assert_eq!(hub.take_downloads(), downloaded);
    }
    let elsewhere = tempfile::tempdir().unwrap();
    let line = format!("owner/tiny-GGUF --download-dir {}", elsewhere.path().display());
    assert_command_fails(hub.attach(serve(&format!("{line} --offline"), &[]), home.path()), &["owner/tiny-GGUF"]);
    drop(Server::spawn(hub.attach(serve(&line, &[]), home.path())));
    assert!(elsewhere.path().join("models--owner--tiny-GGUF").is_dir());

    let line = "-m MODEL -c 999999 -t -1 -fa on --no-mmap -n -1 --top-nsigma -1 --repeat-penalty 1.1 --repeat-last-n 64 -l 5+1.5 \
                -l 6-inf -r a -r b --samplers penalties;top_k;top_p;min_p;temperature --reasoning off --draft-max 8 --min-p .05";
    let settings = settings(&Server::spawn(serve(line, &[])));
    let context = read_json(fixture("qwen3/config.json"))["max_position_embeddings"].take();
    assert_has(
        &settings,
        json!({ "max_model_len": context, "default_chat_template_kwargs": { "enable_thinking": false }, "speculative_config": null }),
    );
    let sampling = json!({
        "max_tokens": -1, "repetition_penalty": 1.1, "repetition_penalty_window": 64, "logit_bias": { "5": 1.5 }, "banned_token_ids": [6],
        "stop": ["a", "b"], "temperature_last": true, "top_n_sigma": 0, "min_p": 0.05,
    });
    assert_has(&settings["sampling"], sampling);
}

#[test]
fn a_seed_means_what_it_does_to_the_server_whose_command_line_it_is_in() {
    let (vllm, llama) = ([7, 3, 8], [7, 3, 7]);
    for (line, expected) in [
        ("MODEL --seed 7", vllm),
        (r#"--model MODEL --seed 7 --override-generation-config {"seed":1}"#, vllm),
        ("--seed 7 -m MODEL", llama),
        ("--model MODEL -s 7", llama),
    ] {
        let server = Server::spawn(serve(line, &[]));
        let ask = |seed| server.ask(COMPLETIONS, &json!({ "prompt": "a", "seed": seed, "ignore_eos": true }));
        let answers = [None, Some(3), None].map(ask);
        assert_eq!(json!(answers.each_ref().map(|answer| &answer["seed"])), json!(expected), "{line}");
        assert_eq!(answers[2]["choices"], ask(Some(expected[2]))["choices"]);
    }
}

#[test]
fn the_model_may_follow_a_switch() {
    for (line, is_on) in
        [("--force-greedy MODEL", true), ("--force-greedy off MODEL", false), ("--no-force-greedy MODEL", false)]
    {
        let expected = json!({ "model": "tests/fixtures/qwen3", "force_greedy": is_on });
        assert_has(&settings(&Server::spawn(serve(line, &[]))), expected);
    }
}

#[test]
fn a_flag_that_cannot_be_honoured_is_refused_with_its_remedy() {
    for (line, words) in [
        ("MODEL --tensor-parallel-size 2", ["--tensor-parallel-size", "a server for each GPU"]),
        ("MODEL -tp=2", ["-tp", "a server for each GPU"]),
        ("MODEL --quantization fp8", ["--quantization", "--quantize q8_0"]),
        ("MODEL --ssl-keyfile key.pem", ["--ssl-keyfile", "proxy"]),
        ("-m MODEL -ctk q8_0", ["-ctk", "leave it out"]),
        ("-m MODEL --lora a.gguf", ["--lora", "--lora-modules"]),
        ("-m MODEL -ngl", ["-ngl", "needs a value"]),
        ("MODEL --top-p 2", ["--top-p", "from 0 to 1"]),
        ("MODEL --model other", ["--model", "only one"]),
    ] {
        let log = error_of(serve(line, &[]));
        assert!(log.lines().count() == 1 && words.iter().all(|word| log.contains(word)), "{line}: {log}");
    }
}

#[test]
fn no_tip_suggests_a_flag_that_loosens_security() {
    let loosening =
        ["admin", "trust-message", "allowed-hosts", "allowed-origins", "weights-root", "--host", "dump-logits"];
    for flag in [
        "--trust-messages",
        "--enable-admn",
        "--enable-anything",
        "--admin-without",
        "--allowed-host",
        "--hos",
        "--dump-logit",
    ] {
        let log = error_of(serve(&format!("MODEL {flag}"), &[])).replacen(flag, "", 1);
        assert!(
            log.contains("unexpected argument") && !loosening.iter().any(|word| log.contains(word)),
            "{flag}: {log}"
        );
    }
    assert!(error_of(serve("MODEL --max-model-length 5", &[])).contains("--max-model-len'"));
    assert!(error_of(serve("MODEL --api-kye 5", &[])).contains("--api-key"));
}

#[test]
fn errors_name_no_type_of_rust() {
    assert!(error_of(serve("MODEL --max-num-seqs 0", &[])).contains("a whole number from 1"));
    assert!(error_of(serve("MODEL --port x", &[])).contains("a whole number from 0 to 65535"));
    let server = Server::start(fixture("qwen3"), &[]);
    for (field, value, words) in [
        ("min_tokens", json!(-1), "expected a whole number from 0"),
        ("top_k", json!(1.5), "number `1.5`, expected a whole number"),
        ("top_p", json!("x"), "expected a number"),
        ("logit_bias", json!(3), "expected an object"),
        ("bad_words", json!({}), "object, expected a list"),
    ] {
        let message = server.refusal(COMPLETIONS, &json!({ "prompt": "a", field: value }), field);
        assert!(message.ends_with(words), "{message}");
    }
}

#[test]
fn a_flag_wins_over_its_variable_and_that_over_the_config_file() {
    let folder = tempfile::tempdir().unwrap();
    let (toml, yaml) = (folder.path().join("a.toml"), folder.path().join("a.yaml"));
    std::fs::write(
        &toml,
        "max_model_len = \"0.1k\"\nmax_num_seqs = 2\nmax_stall = 1\nforce_greedy = true\n[sampling]\ntop_k = 2",
    )
    .unwrap();
    let variables = [
        ("SCONCE_CONFIG", toml.to_str().unwrap()),
        ("SCONCE_MODEL", "missing"),
        ("SCONCE_MAX_NUM_SEQS", "3"),
        ("SCONCE_MAX_STALL", "3"),
        ("SCONCE_FORCE_GREEDY", "0"),
        ("SCONCE_TOP_K", "5"),
        ("SCONCE_THREADS", ""),
        ("SCONCE_LIMIT", "samples=3,tools=4"),
    ];
    let found = settings(&Server::spawn(serve("MODEL --max-stall 4", &variables)));
    assert_has(&found, json!({ "max_model_len": 100, "max_num_seqs": 3, "max_stall": 4, "force_greedy": false }));
    assert!(found["sampling"]["top_k"] == 5 && found["limits"]["samples"] == 3 && found["limits"]["tools"] == 4);

    let text = "\u{feff}model: missing\r\nmax-model-len: 0.1k\r\nmax_num_seqs: 2\r\nenforce-eager: true\r\nenable-lora: false\r\n\
                served-model-name: [a, b]\r\noverride-generation-config:\r\n  temperature: 0.5\r\n";
    std::fs::write(&yaml, text).unwrap();
    let found = settings(&Server::spawn(serve(&format!("MODEL --max-num-seqs 5 --config {}", yaml.display()), &[])));
    assert_has(
        &found,
        json!({ "max_model_len": 100, "max_num_seqs": 5, "served_model_name": ["a", "b"], "sampling": { "temperature": 0.5 } }),
    );
}

#[test]
fn the_port_variable_of_a_kubernetes_service_is_not_a_port() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "port = 0").unwrap();
    let line = format!("MODEL --config {}", config.path().display());
    assert!(
        Server::spawn(serve(&line, &[("SCONCE_PORT", "tcp://10.96.0.7:8000")]))
            .log()
            .contains("SCONCE_PORT has no effect")
    );
    assert!(error_of(serve(&line, &[("SCONCE_PORT", "eighty")])).contains("--port"));
}

#[test]
fn the_peers_variables_for_a_key_close_the_server() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "second\n").unwrap();
    for (line, variables, accepted) in [
        ("MODEL", ("VLLM_API_KEY", "first"), [true, false]),
        ("MODEL", ("LLAMA_API_KEY", "first,second"), [true, true]),
        ("MODEL", ("LLAMA_ARG_API_KEY_FILE", file.path().to_str().unwrap()), [false, true]),
        ("MODEL --api-key second", ("VLLM_API_KEY", "first"), [false, true]),
        ("--api-key first second --model MODEL", ("LLAMA_API_KEY", ""), [true, true]),
        ("MODEL --api-key first second --hf-token first", ("VLLM_API_KEY", ""), [true, true]),
    ] {
        let server = Server::spawn(serve(line, &[variables]));
        let ask = |key| server.send("GET", "/server_info", &[("x-api-key", key)], "");
        assert_eq!(["first", "second"].map(|key| ask(key).status() == 200), accepted, "{line} {variables:?}");
        assert_eq!(ask("other").status(), 401);
        let shown = [server.log(), ask("first").into_body(), ask("second").into_body()].concat();
        assert!(!shown.contains("\"first\"") && !shown.contains("\"second\""), "{shown}");
    }
    assert!(error_of(serve("MODEL", &[("SCONCE_API_KEY", "")])).contains("must not be empty"));
}

#[test]
fn help_has_headings_and_every_flag_in_it_is_a_setting_of_server_info() {
    let help = |command| String::from_utf8(binary().args([command, "--help"]).output().unwrap().stdout).unwrap();
    let (serving, chatting) = (help("serve"), help("chat"));
    assert!(
        ["\nModel:", "\nAccess:", "\nSampling defaults:", "[default: 8000]", "--xtc-probability"]
            .iter()
            .all(|part| serving.contains(part))
    );
    assert!(chatting.contains("--temperature") && !chatting.contains("--port") && !chatting.contains("Access:"));
    let server = Server::start(fixture("qwen3"), &["--speculative-config", r#"{"method": "ngram"}"#]);
    let (settings, general) = (settings(&server), serving.split("\nSampling defaults:").next().unwrap());
    let flags = general.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let missing = Vec::from_iter(flags.filter(|flag| settings.get(flag.replace('-', "_")).is_none()));
    assert_eq!(missing, ["config", "limit"]);
    let log = server.log();
    assert!(log.contains(r#"speculation: {"method":"ngram""#) && log.contains(" max_num_seqs=256 "), "{log}");
    assert!(log.contains(&format!("playground at http://{0}/ and the API at http://{0}/v1", server.address)));
}
