//! Reads a saved request with its response, and knows where each route keeps its choices and its seed.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::stream::join_stream;
use crate::fields::decode;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Completions,
    Chat,
    Generate,
    Responses,
    Messages,
}

impl Route {
    fn of(response: &Value) -> Result<Self> {
        Ok(match response["object"].as_str().or(response["type"].as_str()) {
            Some("text_completion") => Self::Completions,
            Some("chat.completion" | "chat.completion.chunk") => Self::Chat,
            Some("response") => Self::Responses,
            Some("message") => Self::Messages,
            _ if response["meta_info"].is_object() || response[0]["meta_info"].is_object() => Self::Generate,
            _ => bail!("`response` must be an answer of completions, chat, Responses, Messages or /generate"),
        })
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Generate => "/generate",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// A response's choices, each with its JSON pointer.
    pub fn choices(self, response: &Value) -> Vec<(String, &Value)> {
        let pointer = if matches!(self, Self::Completions | Self::Chat) { "/choices" } else { "" };
        match response.pointer(pointer) {
            Some(Value::Array(all)) => {
                all.iter().enumerate().map(|(at, one)| (format!("{pointer}/{at}"), one)).collect()
            }
            other => other.map(|only| (pointer.into(), only)).into_iter().collect(),
        }
    }

    pub fn token_ids(self, choice: &Value) -> Option<&Vec<Value>> {
        choice[if self == Self::Generate { "output_ids" } else { "token_ids" }].as_array()
    }

    /// Messages does not tell an abort from the end of `max_tokens`.
    pub fn is_aborted(self, choice: &Value) -> bool {
        match self {
            Self::Completions | Self::Chat => choice["finish_reason"] == "abort",
            Self::Generate => choice["meta_info"]["finish_reason"]["type"] == "abort",
            Self::Responses => choice["status"] == "incomplete" && choice["incomplete_details"]["reason"].is_null(),
            Self::Messages => false,
        }
    }
}

pub struct Record {
    pub route: Route,
    request: Map<String, Value>,
    /// A whole response, even if it was saved as a stream.
    pub response: Value,
}

impl Record {
    /// Returns `None` for a blank line.
    pub fn parse(line: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Line {
            request: Map<String, Value>,
            response: Value,
        }
        let text = decode(line)?;
        if text.trim().is_empty() {
            return Ok(None);
        }
        let Line { request, mut response } =
            serde_json::from_str(&text).context("a line must be JSON with a `request` and a `response`")?;
        if let Value::String(events) = &response {
            let data = events.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim);
            let chunks = data.take_while(|&data| data != "[DONE]").map(serde_json::from_str::<Value>);
            response = chunks.collect::<Result<_, _>>().context("an event of `response` is not JSON")?;
        }
        if request.get("stream") == Some(&true.into())
            && let Value::Array(chunks) = response
        {
            response = join_stream(chunks)?;
        }
        Ok(Some(Self { route: Route::of(&response)?, request, response }))
    }

    pub fn lacks_seed(&self) -> bool {
        let request = self.repeated_request();
        request.pointer("/sampling_params/0").unwrap_or(&request).get("seed").is_some_and(Value::is_null)
    }

    /// The request that must give the saved response again.
    pub fn repeated_request(&self) -> Value {
        let mut request = self.request.clone();
        request.retain(|name, _| !["stream", "stream_options", "kv_transfer_params"].contains(&name.as_str()));
        // Some chat templates write the date.
        if let (Route::Chat | Route::Responses, Some(time)) = (
            self.route,
            self.response["created"].as_i64().or(self.response["created_at"].as_f64().map(|time| time as i64)),
        ) && let variables @ (Value::Null | Value::Object(_)) =
            request.entry("chat_template_kwargs").or_insert(Value::Null)
            && variables["unix_time"].is_null()
        {
            variables["unix_time"] = time.into();
        }
        if self.route != Route::Generate {
            fill_seed(&mut request, &self.response["seed"]);
            request.insert("return_token_ids".into(), true.into());
            return request.into();
        }
        // Each item of a batch has a seed of its own, and its choices follow each other.
        let params = request.remove("sampling_params").unwrap_or_default();
        let inputs = ["text", "input_ids"].iter().filter_map(|name| request.get(*name)?.as_array());
        let batch = inputs.filter(|inputs| inputs.first().is_some_and(|first| !first.is_number())).map(Vec::len).next();
        let (choices, mut first_choice) = (self.route.choices(&self.response), 0);
        let items = (0..batch.unwrap_or(1)).map(|index| {
            let mut own = params.get(index).unwrap_or(&params).as_object().cloned().unwrap_or_default();
            choices.get(first_choice).inspect(|(_, choice)| fill_seed(&mut own, &choice["meta_info"]["seed"]));
            first_choice = first_choice.saturating_add(own.get("n").and_then(Value::as_u64).unwrap_or(1) as usize);
            own
        });
        request.insert("sampling_params".into(), items.collect());
        request.into()
    }
}

/// If a request left the seed to the server, it gets the one that the response reports.
fn fill_seed(request: &mut Map<String, Value>, reported: &Value) {
    const NAMES: [&str; 3] = ["seed", "sampling_seed", "sampler_seed"];
    request.retain(|name, seed| !NAMES.contains(&&**name) || !(seed.is_null() || *seed == -1));
    if !NAMES.iter().any(|&name| request.contains_key(name)) {
        request.insert("seed".into(), reported.clone());
    }
}
