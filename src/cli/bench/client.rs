//! Sends one streamed request, and records when its chunks arrive.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{RequestBuilder, Response, Url};
use serde_json::{Value, json};

use super::options::{BenchOptions, PromptFormat};
use crate::cli::sse::ChunkReader;

/// Each of these words, with its leading space, is a single token in the common tokenizers.
const WORDS: [&str; 32] = [
    "time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week",
    "case", "point", "house", "water", "room", "story", "month", "book", "word", "side", "head", "friend", "hour",
    "game", "line", "city", "name", "door",
];

pub struct RequestTiming {
    /// The time from the start of the request to each chunk that carries a token.
    pub chunks: Vec<Duration>,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

pub struct Client<'a> {
    /// The server's URL for reports, without any credentials.
    pub name: String,
    base: String,
    model: String,
    http: reqwest::Client,
    options: &'a BenchOptions,
}

impl<'a> Client<'a> {
    /// Looks up the model's name unless `--model` gives it, and warms up the server with one short request.
    pub async fn connect(url: &Url, options: &'a BenchOptions) -> Result<Self> {
        ensure!(["http", "https"].contains(&url.scheme()), "--url must start with http:// or https://");
        let http = reqwest::Client::builder().read_timeout(Duration::from_secs(options.timeout)).build()?;
        let name = url.origin().ascii_serialization() + url.path().trim_end_matches('/');
        let base = url.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned() + "/v1";
        let mut client = Self { name, base, model: options.model.clone().unwrap_or_default(), http, options };
        let ready = async {
            if options.model.is_none() {
                let models: Value =
                    client.send(client.http.get(format!("{}/models", client.base))).await?.json().await?;
                client.model = models["data"][0]["id"].as_str().context("it lists no model; give --model")?.into();
            }
            client.stream(&[1000, 1001], 2).await
        };
        ready.await.with_context(|| format!("cannot use {}", client.name))?;
        Ok(client)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.options.api_key.iter().fold(request, RequestBuilder::bearer_auth).send().await;
        let response = response.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        if !status.is_success() {
            bail!("it answered {status}: {:?}", response.text().await?.chars().take(300).collect::<String>());
        }
        Ok(response)
    }

    fn request(&self, prompt: &[u32], max_tokens: usize) -> RequestBuilder {
        let text = || prompt.iter().map(|&id| WORDS[id as usize % WORDS.len()]).collect::<Vec<_>>().join(" ");
        let (route, field, value) = match self.options.prompts {
            PromptFormat::Ids => ("completions", "prompt", json!(prompt)),
            PromptFormat::Text => ("completions", "prompt", json!(text())),
            PromptFormat::Chat => ("chat/completions", "messages", json!([{ "role": "user", "content": text() }])),
        };
        let mut body = json!({
            "model": self.model, field: value, "max_tokens": max_tokens, "ignore_eos": true,
            "stream": true, "stream_options": { "include_usage": true },
        });
        self.options.extra.iter().for_each(|(name, value)| body[name] = value.clone());
        self.http.post(format!("{}/{route}", self.base)).json(&body)
    }

    pub async fn stream(&self, prompt: &[u32], max_tokens: usize) -> Result<RequestTiming> {
        let start = Instant::now();
        let mut response = self.send(self.request(prompt, max_tokens)).await?;
        let (mut reader, mut chunks, mut usage, mut has_finished) =
            (ChunkReader::default(), Vec::new(), Value::Null, false);
        while let Some(bytes) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            let now = start.elapsed();
            for mut chunk in reader.push(&bytes)? {
                ensure!(chunk["error"].is_null(), "its stream failed: {}", chunk["error"]);
                let choice = &chunk["choices"][0];
                let is_role_only = choice["delta"]["role"].is_string()
                    && choice["delta"]["content"].as_str().is_none_or(str::is_empty);
                chunks.extend((choice.is_object() && !is_role_only).then_some(now));
                has_finished |= choice["finish_reason"].is_string();
                if chunk["usage"].is_object() {
                    usage = chunk["usage"].take();
                }
            }
        }
        ensure!(has_finished && !chunks.is_empty(), "its stream ended without a finish_reason");
        let count = |name, fallback: usize| usage[name].as_u64().unwrap_or(fallback as u64);
        let (input_tokens, output_tokens) =
            (count("prompt_tokens", prompt.len()), count("completion_tokens", chunks.len()));
        // Some servers send the finish reason in a chunk of its own, which must not count as a token.
        chunks.truncate(output_tokens.max(1) as usize);
        Ok(RequestTiming { chunks, input_tokens, output_tokens })
    }
}
