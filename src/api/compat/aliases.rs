//! Translates other servers' field names and special values into ours.

use serde_json::{Map, Value, json};

use crate::api::ApiError;
use crate::fields::{FieldError, Fields, Limits, json_eq, parse_json};

/// The fields that replace a peer's field. An empty list drops it, and `None` means that its value is unsupported.
type Translated = Option<Vec<(&'static str, Value)>>;

pub enum Alias {
    /// The peers' names for a field, and our name. The value is passed on unchanged.
    Rename(&'static [&'static str], &'static str),
    /// The peers' names for a field, and the function that translates its value.
    Convert(&'static [&'static str], fn(Value) -> Translated),
}

use Alias::{Convert, Rename};

/// The aliases of every route that samples.
pub const SAMPLING: &[Alias] = &[
    // In llama-server and Ollama, -2 fills the context, as our -1 does.
    Convert(&["n_predict", "num_predict"], |count| set("max_tokens", if count == -2 { json!(-1) } else { count })),
    Rename(&["max_new_tokens", "max_length"], "max_tokens"),
    Rename(&["min_new_tokens", "min_length"], "min_tokens"),
    Rename(&["n_cmpl"], "n"),
    Rename(&["sampling_seed", "sampler_seed"], "seed"),
    Rename(&["repeat_penalty", "rep_pen"], "repetition_penalty"),
    Rename(&["stop_sequence", "stopping_strings"], "stop"),
    Rename(&["no_stop_trim"], "include_stop_str_in_output"),
    Rename(&["extra_key"], "cache_salt"),
    Convert(&["top_n_sigma"], |value| set("top_n_sigma", if value == -1.0 { json!(0) } else { value })),
    Convert(&["nsigma"], |value| set("top_n_sigma", value)),
    Convert(&["rep_pen_range", "repetition_penalty_range", "penalty_range", "repetition_range"], penalty_window),
    Convert(&["logit_bias"], logit_bias),
    Convert(&["allowed_tokens"], |ids| set_unless_empty("allowed_token_ids", ids)),
    Convert(&["dry_sequence_breakers"], |list| {
        let parsed = list.as_str().and_then(|text| parse_json(text, Limits::default().json_depth).ok());
        set("dry_sequence_breakers", parsed.unwrap_or(list))
    }),
    Convert(&["grammar", "grammar_string", "ebnf"], |grammar| set_unless_empty("guided_grammar", grammar)),
    Convert(&["regex", "regex_pattern"], |regex| set_unless_empty("guided_regex", regex)),
    // In llama-server, an empty schema means any JSON object.
    Convert(&["json_schema"], |schema| {
        set_unless_empty("guided_json", if schema == json!({}) { any_object() } else { schema })
    }),
    Convert(&["format"], |format| {
        set_unless_empty("guided_json", if format == "json" { any_object() } else { format })
    }),
    Convert(&["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"], thinking_budget),
    Convert(&["reasoning_budget", "thinking_budget", "max_thinking_tokens"], thinking_budget),
];

pub const COMPLETIONS: &[Alias] = &[
    Rename(&["max_completion_tokens"], "max_tokens"),
    Rename(&["add_bos_token"], "add_special_tokens"),
    Convert(&["n_probs"], |count| if count == 0 { Some(Vec::new()) } else { set("logprobs", count) }),
    Convert(&["raw"], |is_raw| (is_raw == true).then(Vec::new)),
];

pub const CHAT: &[Alias] = &[
    Rename(&["template_vars"], "chat_template_kwargs"),
    Convert(&["n_probs"], |count| {
        Some(if count == 0 { Vec::new() } else { vec![("logprobs", json!(true)), ("top_logprobs", count)] })
    }),
    Convert(&["think"], |think| set(if think.is_string() { "reasoning_effort" } else { "enable_thinking" }, think)),
    Convert(&["reasoning", "thinking"], reasoning),
];

/// Anthropic's names. The route has moved its nested settings to the top level, under their paths.
pub const MESSAGES: &[Alias] = &[
    Rename(&["stop_sequences"], "stop"),
    Rename(&["thinking.type"], "enable_thinking"),
    Rename(&["thinking.budget_tokens"], "thinking_token_budget"),
    Rename(&["output_config.effort"], "reasoning_effort"),
    Rename(&["output_config.format.schema", "output_format.schema"], "guided_json"),
];

pub const RERANK: &[Alias] = &[Rename(&["texts"], "documents"), Rename(&["return_text"], "return_documents")];

pub const CLASSIFY: &[Alias] = &[Rename(&["activation"], "use_activation")];

pub const TOKENIZE: &[Alias] = &[
    Rename(&["add_special"], "add_special_tokens"),
    Convert(&["parse_special"], |parses| (parses == true).then(Vec::new)),
    Convert(&["with_pieces", "return_token_strs"], |wanted| (wanted == false).then(Vec::new)),
];

fn set(name: &'static str, value: Value) -> Translated {
    Some(vec![(name, value)])
}

fn set_unless_empty(name: &'static str, value: Value) -> Translated {
    if value == "" || value == json!([]) { Some(Vec::new()) } else { set(name, value) }
}

fn any_object() -> Value {
    json!({ "type": "object" })
}

fn penalty_window(tokens: Value) -> Translated {
    set("repetition_penalty_window", if tokens == -1 { json!(0) } else { tokens })
}

fn thinking_budget(tokens: Value) -> Translated {
    if tokens == -1 { Some(Vec::new()) } else { set("thinking_token_budget", tokens) }
}

/// Converts llama-server's list of `[id, bias]` pairs to a map. The biases of a repeated id are added.
fn logit_bias(biases: Value) -> Translated {
    let Value::Array(pairs) = biases else { return set("logit_bias", biases) };
    let mut sums = Map::new();
    for pair in pairs {
        let (id, bias): (u32, f64) = serde_json::from_value(pair).ok()?;
        let sum = sums.entry(id.to_string()).or_insert(Value::Null);
        *sum = json!(sum.as_f64().unwrap_or(0.0) + bias);
    }
    set("logit_bias", sums.into())
}

/// Translates the `reasoning` or `thinking` object of Ollama, SGLang, OpenRouter and Anthropic.
fn reasoning(options: Value) -> Translated {
    let Value::Object(options) = options else { return None };
    let convert = |(name, value): (String, Value)| match name.as_str() {
        "effort" | "reasoning_effort" => set("reasoning_effort", value),
        "enabled" | "enable" => set("enable_thinking", value),
        "type" => set("enable_thinking", json!(value != "disabled")),
        "max_tokens" | "budget_tokens" => thinking_budget(value),
        "exclude" if value == false => Some(Vec::new()),
        _ => None,
    };
    let converted: Option<Vec<_>> = options.into_iter().filter(|(_, value)| !value.is_null()).map(convert).collect();
    Some(converted?.concat())
}

/// Rewrites a request's fields, and records the client's name for each field that it renames.
struct Translator<'a> {
    fields: &'a mut Fields,
    /// Pairs of our name and the client's name.
    names: Vec<(String, String)>,
}

impl Translator<'_> {
    /// Sets our field. Some clients send one setting under several names, which is accepted if the values agree.
    fn put(&mut self, theirs: &str, ours: &str, value: Value) -> Result<(), FieldError> {
        match self.fields.get(ours) {
            Some(given) if json_eq(given, &value) => {}
            Some(_) => {
                return Err(FieldError::new(
                    theirs,
                    format!("contradicts `{}`; give only one", self.client_name(ours)),
                ));
            }
            None => {
                self.fields.fill(ours, value);
                self.names.push((ours.into(), theirs.into()));
            }
        }
        Ok(())
    }

    fn client_name(&self, ours: &str) -> String {
        // A field in Ollama's `options` may have been renamed twice: once by flattening and once by an alias.
        self.names.iter().rev().fold(ours.into(), |name, (ours, theirs)| match name.strip_prefix(ours.as_str()) {
            Some(path) if path.is_empty() || path.starts_with(['.', '[']) => format!("{theirs}{path}"),
            _ => name,
        })
    }

    fn apply(&mut self, alias: &Alias) -> Result<(), FieldError> {
        let (Rename(names, _) | Convert(names, _)) = alias;
        for &theirs in *names {
            let Some(value) = self.fields.take_value(theirs) else { continue };
            let converted = match alias {
                Rename(_, ours) => set(ours, value),
                Convert(_, convert) => convert(value),
            };
            let converted = converted.ok_or_else(|| FieldError::new(theirs, "is not supported with this value"))?;
            converted.into_iter().try_for_each(|(ours, value)| self.put(theirs, ours, value))?;
        }
        Ok(())
    }

    /// Moves the settings in Ollama's `options` object to the top level.
    fn flatten_options(&mut self) -> Result<(), FieldError> {
        let options: Map<String, Value> = self.fields.take_or("options", Map::new())?;
        options.into_iter().try_for_each(|(name, value)| self.put(&format!("options.{name}"), &name, value))
    }

    /// Translates the penalty windows of llama-server and Ollama, where a window of 0 turns the penalties off.
    fn apply_penalty_windows(&mut self) -> Result<(), FieldError> {
        match self.fields.take_if("repeat_last_n", "at least -1", |&tokens: &i64| tokens >= -1)? {
            Some(0) => {
                for (name, off) in [("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)] {
                    self.fields.take_value(name);
                    self.fields.fill(name, off);
                }
            }
            Some(tokens) => self.put("repeat_last_n", "repetition_penalty_window", json!(tokens.max(0)))?,
            None => {}
        }
        if self.fields.get("dry_penalty_last_n").is_some_and(|tokens| *tokens == 0) {
            self.fields.take_value("dry_multiplier");
            self.fields.fill("dry_multiplier", 0);
        }
        Ok(())
    }
}

/// Translates the fields and runs `read` on them. Errors use the client's name for a field.
pub fn translated<T>(
    fields: &mut Fields,
    tables: &[&[Alias]],
    read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let mut translator = Translator { fields, names: Vec::new() };
    translator.flatten_options()?;
    tables.iter().copied().flatten().try_for_each(|alias| translator.apply(alias))?;
    translator.apply_penalty_windows()?;
    read(translator.fields).map_err(|error| error.renamed(|ours| translator.client_name(&ours)))
}
