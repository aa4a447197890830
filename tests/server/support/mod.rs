//! Starts servers and sends requests to them.
//!
//! Paths are relative to the working directory, so that the tests can run on a machine that did not build them.
//! `SCONCE_TEST_COMMAND` replaces the binary with another command line, and `SCONCE_TEST_DEVICE` replaces `cpu`.

mod connection;
mod gguf;
mod hub;
mod process;
mod table;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use candle_core::{Device, Tensor};
pub use connection::{health_status, open_request, read_status};
pub use gguf::Gguf;
pub use hub::Hub;
pub use process::{HANG_TIMEOUT, await_exit_code, eventually, in_shell, make_fifo, start_without_waiting};
use serde_json::{Value, json};
pub use table::Table;

pub const COMPLETIONS: &str = "/v1/completions";
pub const TEMPLATE: &str = "tests/fixtures/templates/json_calls.jinja";
pub const CHAT: &str = "/v1/chat/completions";
pub const GENERATE: &str = "/generate";
/// The values of `SCONCE_ISA`. Each is an upper limit, so a CPU that lacks one uses the best that it has below it.
const INSTRUCTION_SETS: &[&str] = match cfg!(target_arch = "aarch64") {
    true => &["plain", "neon", "neon-dotprod"],
    false => &["plain", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16"],
};
#[rustfmt::skip]
pub const FAMILIES: [&str; 17] = [
    "qwen3", "qwen2", "qwen2-yarn", "llama", "llama-biased", "qwen3.5", "qwen3.5-text", "qwen3-moe", "qwen3.5-moe",
    "mixtral", "granite", "granite-moe", "smollm3", "mistral", "gemma3", "gemma3-multimodal", "qwen2-window",
];
#[rustfmt::skip]
pub const QUANTIZED: [&str; 14] = [
    "awq", "gptq", "gptq-desc-act", "gptq-int8", "ct-w4", "ct-w4-asymmetric", "ct-w8", "ct-int8", "ct-fp8",
    "ct-fp8-tensor", "fp8-block", "mlx-4bit", "mlx-8bit", "mlx-qwen3.5",
];
/// Long enough that only a hung server reaches it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A copy of a fixture that a test may change.
pub fn copy_fixture(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture_to(name, folder.path());
    folder
}

pub fn copy_fixture_to(name: &str, folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    for entry in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => {
                copy_fixture_to(&format!("{name}/{}", entry.file_name().display()), &folder.join(entry.file_name()))
            }
            false => _ = std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap(),
        }
    }
}

/// A copy of a fixture that has only the files in which it differs from its base, completed with the base's.
pub fn copy_over_base(name: &str) -> tempfile::TempDir {
    let folder = copy_fixture(read_json(fixture(name).join("expected.json"))["base"].as_str().unwrap());
    copy_fixture_to(name, folder.path());
    folder
}

/// Adds or replaces the keys of `changes` in a JSON file.
pub fn edit_json(path: impl AsRef<Path>, changes: Value) {
    std::fs::write(&path, with(&read_json(&path), changes).to_string()).unwrap();
}

/// The largest error in bf16, in units of the reference's own.
pub fn bf16_limit() -> f64 {
    // On a GPU every matmul's result is rounded too.
    if device() == "cpu" { 1.0 } else { 2.0 }
}

/// The flags for bf16 and for f32, each with the largest error that it may have on cases that give their `bf16_error`.
pub fn tolerances(cases: &Value) -> [(&'static [&'static str], f64); 2] {
    let error = list(cases).iter().map(|case| case["bf16_error"].as_f64().unwrap()).fold(0.0, f64::max);
    [(&[], error * bf16_limit()), (&["--dtype", "f32"], error * 0.002)]
}

/// A copy of a fixture in whose config, or text config if it has one, the keys of `changes` are added or replaced.
pub fn copy_with_config(name: &str, changes: &Value) -> tempfile::TempDir {
    let folder = copy_fixture(name);
    let path = folder.path().join("config.json");
    let mut config = read_json(&path);
    let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    *text = with(text, changes.clone());
    std::fs::write(path, config.to_string()).unwrap();
    folder
}

/// A copy of a quantised fixture, completed with the tokenizer that all of them share.
pub fn copy_quantized(name: &str) -> tempfile::TempDir {
    let folder = copy_fixture("qwen3");
    copy_fixture_to(&format!("quantized/{name}"), folder.path());
    folder
}

/// Asserts that a quantised model gives the logprobs that transformers computed from its dequantised weights.
#[track_caller]
pub fn assert_matches_on_every_back_end(model: &Path, expected: &Value) {
    let error = Server::start(model, &["--dtype", "f32"]).mean_logprob_error(expected);
    assert!(error < 1e-4, "{model:?} in f32: {error}");
    // The tuned kernels round activations to 8 bits. So does llama.cpp, whose error on gguf/mixed.gguf is 0.19.
    let tuned = instruction_sets().iter().map(|&isa| (isa, &[][..]));
    for (isa, flags) in tuned.chain([("", &["--backend", "portable", "--device", "cpu"][..])]) {
        let mut command = sconce("serve", model, flags);
        command.env("SCONCE_ISA", isa);
        let error = Server::spawn(command).mean_logprob_error(expected);
        assert!(error < 0.17, "{model:?} {isa} {flags:?}: {error}");
    }
}

pub fn edit_weights(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    edit_tensors(&folder.join("model.safetensors"), edit);
}

pub fn edit_tensors(path: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let mut tensors = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
    edit(&mut tensors);
    candle_core::safetensors::save(&tensors, path).unwrap();
}

pub fn scale_weights(folder: &Path, name_part: &str, factor: f64) {
    edit_weights(folder, |tensors| {
        let named = tensors.iter_mut().filter(|(name, _)| name.contains(name_part));
        assert!(named.map(|(_, tensor)| *tensor = (&*tensor * factor).unwrap()).count() > 0);
    });
}

/// Asserts that start-up fails with a one-line error that contains all of `words`.
#[track_caller]
pub fn assert_fails(model: impl AsRef<Path>, flags: &[&str], words: &[&str]) {
    assert_command_fails(sconce("serve", model, flags), words);
}

#[track_caller]
pub fn assert_command_fails(mut command: Command, words: &[&str]) {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    // On a GPU, lines about the choice of kernels may precede the error.
    let lines = log.lines().filter(|line| !line.contains("tuned CUDA kernels") && !line.contains(" DEBUG ")).count();
    assert!(
        output.status.code() == Some(1) && lines == 1 && words.iter().all(|word| log.contains(word)),
        "{words:?}: {log}"
    );
}

/// Sends all requests concurrently, each from its own thread.
pub fn in_parallel<T: Sync>(requests: &[T], send: impl Fn(&T) -> Value + Sync) -> Vec<Value> {
    std::thread::scope(|scope| {
        let clients: Vec<_> = requests.iter().map(|request| scope.spawn(|| send(request))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

/// Token ids with no pattern that a model could follow.
pub fn ids(length: usize, variant: usize) -> Vec<usize> {
    (0..length).map(|at| 3 + (at * at + at * variant) % 293).collect()
}

/// Settings that make every stage of the pipeline do something.
pub fn every_stage() -> Value {
    json!({
        "top_n_sigma": 3, "top_k": 200, "top_p": 0.98, "min_p": 0.001, "repetition_penalty": 1.1, "repetition_penalty_window": 50,
        "presence_penalty": 0.2, "frequency_penalty": 0.1, "lz_penalty": 0.3, "dry_multiplier": 0.8, "logit_bias": { "70": 2, "71": -2 },
        "bad_words": ["cat"], "allowed_token_ids": (0..330).collect::<Vec<_>>(), "min_tokens": 5, "adaptive_sampling": true,
        "greedy_threshold": 0.1, "greedy_first_token": true, "sampling_schedule": [{ "positions": [10, 20], "temperature": 1.5 }],
        "thinking_token_budget": 9, "min_thinking_tokens": 3, "trace": true, "return_sampling_mask": true,
    })
}

/// A copy of the object `base` in which the fields of `more` are added or replaced.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

pub fn numbers(value: &Value) -> Vec<f64> {
    list(value).iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Concatenates the strings at the JSON pointer `pointer` in all chunks.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{actual:?} against {expected:?}");
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance), "{actual:?} against {expected:?}");
}

pub fn device() -> String {
    std::env::var("SCONCE_TEST_DEVICE").unwrap_or_else(|_| "cpu".into())
}

/// The device for the portable back end, which f32 needs too. Vulkan has none.
pub fn portable_device() -> String {
    Some(device()).filter(|device| device != "vulkan").unwrap_or("cpu".into())
}

pub fn instruction_sets() -> &'static [&'static str] {
    if device() == "cpu" { INSTRUCTION_SETS } else { &[""] }
}

pub fn binary() -> Command {
    let line = std::env::var("SCONCE_TEST_COMMAND").ok();
    let words: Vec<&str> = line.as_ref().map_or(vec![env!("CARGO_BIN_EXE_sconce")], |line| line.split(' ').collect());
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

pub fn sconce(subcommand: &str, model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = binary();
    command.arg(subcommand).arg("--model").arg(model.as_ref()).args(flags);
    command.env("RUST_LOG", "sconce=debug").env("HF_HUB_OFFLINE", "1").env_remove("SCONCE_API_KEY");
    let device = if flags.contains(&"portable") || flags.contains(&"f32") { portable_device() } else { device() };
    for (flag, value) in [("--device", device.as_str()), ("--port", "0"), ("--gpu-memory-utilization", "0.15")] {
        if !flags.contains(&flag) && (subcommand == "serve" || flag == "--device") {
            command.args([flag, value]);
        }
    }
    command
}

/// A completion's choices, and the number of its prompt's tokens that were cached.
pub fn choices_and_cached(mut answer: Value) -> (Value, u64) {
    (answer["choices"].take(), answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
}

pub struct Server {
    pub process: Child,
    pub address: String,
    log: Arc<Mutex<String>>,
    agent: ureq::Agent,
}

impl Server {
    pub fn start(model: impl AsRef<Path>, flags: &[&str]) -> Self {
        Self::spawn(sconce("serve", model, flags))
    }

    pub fn with_config(model: impl AsRef<Path>, config: &str, flags: &[&str]) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        Self::start(model, &[flags, &["--config", file.path().to_str().unwrap()]].concat())
    }

    pub fn spawn(mut command: Command) -> Self {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(REQUEST_TIMEOUT));
        let process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut server = Self { process, address: String::new(), log: Arc::default(), agent: config.build().into() };
        let log = Arc::clone(&server.log);
        let lines = BufReader::new(server.process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut lines = lines.inspect(move |line| *log.lock().unwrap() += &format!("{line}\n"));
        let address = lines.find_map(|line| Some(line.split_once("listening on http://")?.1.split('"').next()?.into()));
        server.address = address.unwrap_or_else(|| panic!("the server did not start:\n{}", server.log()));
        std::thread::spawn(move || lines.count());
        server
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits until the log contains `text`, and returns the log.
    pub fn await_log(&self, text: &str) -> String {
        let attempts = std::iter::repeat_with(|| self.log()).take(3000);
        let mut attempts = attempts.inspect(|_| std::thread::sleep(Duration::from_millis(10)));
        attempts.find(|log| log.contains(text)).unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.log()))
    }

    pub fn get(&self, route: &str) -> (u16, Value) {
        let mut response = self.agent.get(format!("http://{}{route}", self.address)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_json().unwrap())
    }

    /// Sends a request with any method and headers, and returns the whole response.
    pub fn send(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> ureq::http::Response<String> {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{route}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match body {
            "" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.body(body).unwrap()),
        };
        response.unwrap().map(|mut body| body.read_to_string().unwrap())
    }

    /// Starts a streaming request, and yields its chunks as they arrive.
    pub fn open_stream(&self, route: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let body = with(body, json!({ "stream": true })).to_string();
        let response = self.agent.post(format!("http://{}{route}", self.address)).send(body).unwrap();
        assert_eq!(response.status(), 200);
        let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        lines.filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok())
    }

    pub fn connect(&self) -> TcpStream {
        let connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(REQUEST_TIMEOUT)).unwrap();
        connection
    }

    /// Sends only the headers of a POST with a `Content-Length` of `length`. The test writes the body and reads the
    /// response.
    pub fn begin_post(&self, route: &str, length: usize) -> TcpStream {
        let mut connection = self.connect();
        write!(connection, "POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n").unwrap();
        connection
    }

    /// Sends a completion request, and returns the connection without reading the response.
    pub fn post_unread(&self, body: &Value) -> TcpStream {
        let mut connection = self.begin_post(COMPLETIONS, body.to_string().len());
        connection.write_all(body.to_string().as_bytes()).unwrap();
        connection
    }

    /// The sum of the `/metrics` series whose lines contain all of `parts`. The first part is the metric's name without
    /// `vllm:`.
    pub fn metric(&self, parts: &[&str]) -> f64 {
        let (text, start) = (self.send("GET", "/metrics", &[], "").into_body(), format!("vllm:{}{{", parts[0]));
        let lines =
            text.lines().filter(|line| line.starts_with(&start) && parts.iter().all(|part| line.contains(part)));
        let values = lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {parts:?} in:\n{text}"))
    }

    pub fn await_metric(&self, name: &str, value: f64) {
        let mut attempts = (0..30_000).inspect(|_| std::thread::sleep(Duration::from_millis(10)));
        assert!(attempts.any(|_| self.metric(&[name]) == value), "{name} stays at {}", self.metric(&[name]));
    }

    pub fn terminate(&self) {
        send_signal("-TERM", self.process.id());
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.process.wait().unwrap().code()
    }

    /// The server's resident memory in KiB, or `None` on a system without `/proc`.
    pub fn resident_memory(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).ok()?;
        status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
    }

    /// Sends the body without a JSON content type. The server must parse it as JSON anyway.
    pub fn post_text(&self, route: &str, body: &str) -> (u16, String) {
        let mut response = self.agent.post(format!("http://{}{route}", self.address)).send(body).unwrap();
        (response.status().as_u16(), response.body_mut().with_config().limit(1 << 30).read_to_string().unwrap())
    }

    pub fn post(&self, route: &str, body: &Value) -> (u16, Value) {
        let (status, text) = self.post_text(route, &body.to_string());
        (status, serde_json::from_str(&text).unwrap())
    }

    #[track_caller]
    pub fn ask(&self, route: &str, body: &Value) -> Value {
        let (status, answer) = self.post(route, body);
        assert_eq!(status, 200, "{body} gave {answer}");
        answer
    }

    /// The first choice of a completion.
    #[track_caller]
    pub fn choice(&self, body: &Value) -> Value {
        self.ask(COMPLETIONS, body)["choices"][0].take()
    }

    #[track_caller]
    pub fn choices_and_cached(&self, body: &Value) -> (Value, u64) {
        choices_and_cached(self.ask(COMPLETIONS, body))
    }

    #[track_caller]
    pub fn text(&self, body: &Value) -> String {
        self.choice(body)["text"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.post_text(route, &with(body, json!({ "stream": true })).to_string());
        assert_eq!(status, 200, "{text}");
        let events = text.strip_suffix("data: [DONE]\n\n").expect("a stream ends with [DONE]").split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// Asserts that the request gets a 400 that names `field`, and returns the error message.
    #[track_caller]
    pub fn refusal(&self, route: &str, body: &Value, field: &str) -> String {
        let (status, answer) = self.post(route, body);
        let error = &answer["error"];
        let shown: String = body.to_string().chars().take(300).collect();
        assert_eq!((status, &error["param"]), (400, &json!(field)), "{shown} gave {answer}");
        assert_eq!(error["type"], "invalid_request_error");
        error["message"].as_str().filter(|message| message.contains(field)).unwrap().into()
    }

    /// Scores `expected["prompt"]`, with `expected["model"]` if there is one, and returns
    /// the mean absolute difference from `expected["logprobs"]`.
    pub fn mean_logprob_error(&self, expected: &Value) -> f64 {
        let choice =
            self.choice(&json!({ "model": expected["model"], "prompt": expected["prompt"], "echo": true, "logprobs": 0, "max_tokens": 0 }));
        let (ours, theirs) =
            (numbers(&list(&choice["logprobs"]["token_logprobs"])[1..].into()), numbers(&expected["logprobs"]));
        assert_eq!(ours.len(), theirs.len());
        ours.iter().zip(&theirs).map(|(ours, theirs)| (ours - theirs).abs()).sum::<f64>() / ours.len() as f64
    }

    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        let answer = self.ask("/tokenize", &json!({ "prompt": text, "add_special_tokens": false }));
        serde_json::from_value(answer["tokens"].clone()).unwrap()
    }

    #[track_caller]
    pub fn id(&self, token: &str) -> u32 {
        let [id] = self.tokenize(token)[..] else { panic!("{token:?} is not one token") };
        id
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn send_signal(name: &str, process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill {name} {process}")]).status().unwrap().success());
}
