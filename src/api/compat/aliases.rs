//! Translates other servers' field names and special values into ours.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::sampler_order::{DRY_OFF, PENALTIES_OFF};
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
    Rename(&["typical", "typ_p"], "typical_p"),
    Rename(&["mirostat_mode"], "mirostat"),
    Rename(&["dry_range"], "dry_window"),
    Convert(&["banned_strings"], |strings| set_unless_empty("bad_words", strings)),
    Convert(&["custom_token_bans", "banned_tokens"], token_bans),
    Convert(&["top_n_sigma"], |value| set("top_n_sigma", if value == -1.0 { json!(0) } else { value })),
    Convert(&["nsigma"], |value| set("top_n_sigma", value)),
    Convert(&["rep_pen_range", "repetition_penalty_range", "penalty_range", "repetition_range"], penalty_window),
    Convert(&["logit_bias"], logit_bias),
    Convert(&["allowed_tokens"], |ids| set_unless_empty("allowed_token_ids", ids)),
    Convert(&["dry_sequence_breakers"], sequence_breakers),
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

/// A raw completion has no separate reasoning field, so `include_reasoning` has nothing to leave out.
const DROP_INCLUDE_REASONING: Alias = Convert(&["include_reasoning"], |_| Some(Vec::new()));

pub const COMPLETIONS: &[Alias] = &[
    DROP_INCLUDE_REASONING,
    Rename(&["max_completion_tokens"], "max_tokens"),
    Rename(&["add_bos_token"], "add_special_tokens"),
    Convert(&["n_probs"], |count| if count == 0 { Some(Vec::new()) } else { set("logprobs", count) }),
    Convert(&["raw"], |is_raw| (is_raw == true).then(Vec::new)),
];

/// For llama-server's own routes.
pub const LLAMA: &[Alias] = &[
    DROP_INCLUDE_REASONING,
    Rename(&["max_completion_tokens"], "max_tokens"),
    Rename(&["add_bos_token"], "add_special_tokens"),
    Convert(&["logprobs"], |count| if count == false { Some(Vec::new()) } else { set("n_probs", count) }),
    // llama-server drops empty stop strings.
    Convert(&["stop"], |stop| match stop {
        Value::Array(stops) => set("stop", stops.into_iter().filter(|stop| stop != "").collect()),
        other => set_unless_empty("stop", other),
    }),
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

/// Converts llama-server's list of `[id, bias]` pairs to a map. The biases of a repeated id are added, and the bias
/// `false` bans its token.
fn logit_bias(biases: Value) -> Translated {
    let pairs: Vec<(u32, Value)> = match biases {
        Value::Array(_) => serde_json::from_value(biases).ok()?,
        Value::Object(map) if map.values().any(|bias| *bias == false) => {
            map.into_iter().map(|(id, bias)| Some((id.parse().ok()?, bias))).collect::<Option<_>>()?
        }
        other => return set("logit_bias", other),
    };
    let (mut sums, mut banned) = (Map::new(), BTreeSet::new());
    for (id, bias) in pairs {
        if bias == false {
            banned.insert(id);
        } else {
            let sum = sums.entry(id.to_string()).or_insert(Value::Null);
            *sum = json!(sum.as_f64().unwrap_or(0.0) + bias.as_f64()?);
        }
    }
    Some([set("logit_bias", sums.into())?, set_unless_empty("banned_token_ids", json!(banned))?].concat())
}

/// Takes a list of ids, or a string of them between commas.
fn token_bans(ids: Value) -> Translated {
    let ids: BTreeSet<u32> = match ids {
        Value::String(list) => list
            .split(',')
            .map(str::trim)
            .filter(|id| !id.is_empty())
            .map(|id| id.parse().ok())
            .collect::<Option<_>>()?,
        list => serde_json::from_value(list).ok()?,
    };
    set_unless_empty("banned_token_ids", json!(ids))
}

/// SillyTavern sends the list as a string of JSON, and text-generation-webui also takes that without its brackets.
fn sequence_breakers(list: Value) -> Translated {
    let Some(text) = list.as_str() else { return set("dry_sequence_breakers", list) };
    let text = if text.is_empty() || text.starts_with('"') { format!("[{text}]") } else { text.into() };
    set("dry_sequence_breakers", parse_json(&text, Limits::default().json_depth).unwrap_or(list))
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

    /// Translates the penalty windows of llama-server and Ollama, where a window of 0 turns its penalties off.
    /// SillyTavern sends those beside the other servers' names for the window, and means all tokens by 0.
    fn apply_penalty_windows(&mut self) -> Result<(), FieldError> {
        let is_zero_off = self.fields.get("repetition_penalty_window").is_none();
        for (theirs, ours, off) in [
            ("repeat_last_n", "repetition_penalty_window", PENALTIES_OFF),
            ("dry_penalty_last_n", "dry_window", DRY_OFF),
        ] {
            match self.fields.take_if(theirs, "at least -1", |&tokens: &i64| tokens >= -1)? {
                Some(0) if is_zero_off => off.iter().for_each(|&(name, value)| self.fields.set(name, value)),
                Some(tokens) => self.put(theirs, ours, json!(tokens.max(0)))?,
                None => {}
            }
        }
        Ok(())
    }

    /// text-generation-webui and TabbyAPI give a dynamic temperature by its two ends, which replace the temperature.
    fn apply_temperature_range(&mut self) -> Result<(), FieldError> {
        let switches = ["dynamic_temperature", "dynatemp_mode"].map(|name| self.fields.take_value(name));
        let switch = switches.into_iter().flatten().map(|value| value == true || value == 1).reduce(|a, b| a || b);
        let mut end = |names: [&str; 3]| {
            names
                .into_iter()
                .try_fold(None, |end: Option<f64>, name| Ok(end.or(self.fields.take_in(name, 0.0..=100.0)?)))
        };
        let low: Result<_, FieldError> = end(["dynatemp_low", "dynatemp_min", "min_temp"]);
        match (switch, low?, end(["dynatemp_high", "dynatemp_max", "max_temp"])?) {
            (Some(true) | None, Some(low), Some(high)) if low < high || (low == high && switch.is_some()) => {
                self.fields.set("temperature", low.midpoint(high));
                self.fields.set("dynatemp_range", (high - low) / 2.0);
            }
            (Some(true), ..) if self.fields.get("dynatemp_range").is_none() => {
                let reason = "needs `dynatemp_range`, or a `dynatemp_low` that is at most `dynatemp_high`";
                return Err(FieldError::new("dynamic_temperature", reason));
            }
            _ => {}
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
    translator.apply_temperature_range()?;
    read(translator.fields).map_err(|error| error.renamed(|ours| translator.client_name(&ours)))
}
