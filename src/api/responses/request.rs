//! Validates a request. Some of its fields become those of chat completions, and get their names back in errors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde_json::{Value, json};

use super::input::{NewItems, ResponsesInput, ToolNames, take_conversation};
use super::output::ID_PREFIX;
use super::response::Settings;
use super::tools::hosted_type;
use crate::api::answer::{AnswerFields, AnswerRequest};
use crate::api::body::{CheckContext, ModelField};
use crate::api::chat::OUTPUT_LENGTH;
use crate::api::token_reports::NamedTokens;
use crate::api::{ApiError, compat};
use crate::budget;
use crate::chat::TemplateFields;
use crate::fields::{FieldError, Fields, wire};

const LOGPROBS: &str = "message.output_text.logprobs";

wire! {
    pub struct ResponsesRequest includes ResponsesInput, NestedFields, AnswerFields, NamedTokens {
        /// Another name for `max_output_tokens`.
        optional max_tokens: i64, OUTPUT_LENGTH;
        optional stream: bool = false;
        /// Keep the response, so that a later request can continue it.
        optional store: bool = true;
        /// `message.output_text.logprobs` adds logprobs. The other values have no effect.
        optional include: Vec<String> = Vec::new();
        /// How many of the most likely tokens are reported at each position.
        optional top_logprobs: usize = 0;
        optional metadata: BTreeMap<String, String> = BTreeMap::new();
    }
}

wire! {
    struct NestedFields {
        /// The output may run to the end of the context if this is -1, or if it is absent and the server has no
        /// default.
        optional max_output_tokens: i64, OUTPUT_LENGTH;
        optional text: Fields as TextConfig = Fields::default();
        optional reasoning: Fields as ReasoningOptions = Fields::default();
    }
}

wire! {
    struct TextConfig {
        optional format: Fields as TextFormat;
    }
}

wire! {
    struct TextFormat {
        /// `text`, `json_object` or `json_schema`.
        required r#type: String;
        optional schema: Value;
        /// Refuse a schema that cannot be enforced in full.
        optional strict: bool = false;
    }
}

wire! {
    struct ReasoningOptions {
        /// The same as `reasoning_effort`.
        optional effort: String;
    }
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the fields")]
pub struct InputTokensRequest {
    #[schemars(flatten)]
    model: ModelField,
    #[schemars(flatten)]
    input: ResponsesInput,
    #[schemars(flatten)]
    nested: NestedFields,
    #[schemars(flatten)]
    template: TemplateFields,
}

pub struct Checked {
    /// An overflow is not an error yet if the response is streamed, because Codex expects it as an event.
    pub answer: Result<AnswerRequest, ApiError>,
    pub settings: Settings,
    pub is_streamed: bool,
    pub tool_names: ToolNames,
    /// `None` if the response is not to be stored.
    pub new_items: Option<NewItems>,
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Checked, ApiError> {
    let server = context.server;
    fields.refuse("background", &[json!(false)])?;
    let mut settings = repeated_settings(fields, &server.defaults.with_model.fields)?;
    let (mut is_streamed, mut tool_names, mut to_store) = (false, ToolNames::new(), None);
    let answer = translated(fields, |fields| {
        let (conversation, new_items, names) = take_conversation(context, fields)?;
        let ResponsesRequest { max_tokens, stream, store, include, top_logprobs, metadata } =
            ResponsesRequest::take(fields)?;
        server.limits().logprobs.check("top_logprobs", top_logprobs)?;
        let has_logprobs =
            fields.take_or("logprobs", false)? || top_logprobs > 0 || include.iter().any(|name| name == LOGPROBS);
        (settings.max_output_tokens, settings.metadata) = (max_tokens.filter(|&tokens| tokens > 0), metadata);
        let is_stored = store && server.limits().stored_responses_mib.max > 0;
        (is_streamed, tool_names, to_store) = (stream, names, is_stored.then_some(new_items));
        let max_tokens = server.defaults.with_model.max_tokens(max_tokens, usize::MAX);
        let (logprobs, named) = (has_logprobs.then_some(top_logprobs), NamedTokens::take_if_any(fields)?);
        AnswerRequest::take(context, fields, ID_PREFIX, conversation, max_tokens, logprobs, named)
    });
    let answer = match answer {
        Err(error) if is_streamed && error.overflow.is_some() => {
            // The fields that were not reached are not unknown.
            *fields = Fields::default();
            Err(error)
        }
        answer => Ok(answer?),
    };
    Ok(Checked { answer, settings, is_streamed, tool_names, new_items: to_store })
}

pub fn count_tokens(context: &mut CheckContext, fields: &mut Fields) -> Result<usize, ApiError> {
    translated(fields, |fields| {
        let (conversation, ..) = take_conversation(context, fields)?;
        // A format holds the answer, and adds nothing to the prompt.
        fields.take_value("response_format");
        fields.take_value("cache_salt");
        Ok(context.server.chat.render(conversation, fields)?.tokens()?.len())
    })
}

/// Copies the fields before they are validated. No response is sent unless they turn out to be valid.
fn repeated_settings(fields: &Fields, defaults: &Fields) -> Result<Settings, ApiError> {
    budget::reserve_ahead(fields.bytes_of(&["instructions", "tools", "tool_choice", "text"]))?;
    let get = |name, default| fields.get(name).or(defaults.get(name)).cloned().unwrap_or(default);
    let tools = fields.get("tools").and_then(Value::as_array).into_iter().flatten();
    let effort = fields.get("reasoning").and_then(|reasoning| reasoning.get("effort"));
    Ok(Settings {
        instructions: get("instructions", Value::Null),
        previous_response_id: get("previous_response_id", Value::Null),
        tools: tools.filter(|tool| hosted_type(tool.get("type")).is_none()).cloned().collect(),
        tool_choice: get("tool_choice", json!("auto")),
        parallel_tool_calls: get("parallel_tool_calls", json!(true)),
        text: get("text", json!({ "format": { "type": "text" } })),
        reasoning: json!({ "effort": effort.filter(|effort| effort.is_string()), "summary": null }),
        temperature: get("temperature", json!(1.0)),
        top_p: get("top_p", json!(1.0)),
        max_output_tokens: None,
        metadata: BTreeMap::new(),
    })
}

/// Runs `read` on the fields as chat completions name them. Errors and ignored fields get the client's names.
fn translated<T>(fields: &mut Fields, read: impl FnOnce(&mut Fields) -> Result<T, ApiError>) -> Result<T, ApiError> {
    let NestedFields { max_output_tokens, mut text, mut reasoning } = NestedFields::take(fields)?;
    let effort = ReasoningOptions::take(&mut reasoning).map_err(|error| error.within("reasoning"))?.effort;
    let format = TextConfig::take(&mut text).map_err(|error| error.within("text"))?.format;
    let format = format.map(response_format).transpose().map_err(|error| error.within("text.format"))?.flatten();
    fields.add_unread("text", &text);
    fields.add_unread("reasoning", &reasoning);
    fields.refuse("messages", &[]).map_err(|error| FieldError::new(error.field, "is called `input` on this route"))?;

    let mut names = vec![("messages", "input")];
    if format.is_some() {
        names.push(("response_format.json_schema", "text.format"));
    }
    for (ours, theirs, value) in [
        ("max_tokens", "max_output_tokens", max_output_tokens.map(Value::from)),
        ("reasoning_effort", "reasoning.effort", effort.map(Value::from)),
        ("response_format", "text.format", format),
    ] {
        let Some(value) = value else { continue };
        if fields.get(ours).is_some_and(|given| *given != value) {
            return Err(FieldError::new(theirs, format!("contradicts `{ours}`; give only one")).into());
        }
        fields.fill(ours, value);
        names.push((ours, theirs));
    }
    let client_name = |name: &str| {
        names.iter().find_map(|(ours, theirs)| {
            let rest = name.strip_prefix(ours).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some(format!("{theirs}{rest}"))
        })
    };
    let result = compat::translated(fields, &[compat::SAMPLING, compat::CHAT], read);
    for name in std::mem::take(fields).names() {
        fields.add_ignored(client_name(name).unwrap_or_else(|| name.into()));
    }
    result.map_err(|error| error.renamed(|name| client_name(&name).unwrap_or(name)))
}

/// Returns `None` for plain text.
fn response_format(mut fields: Fields) -> Result<Option<Value>, FieldError> {
    let TextFormat { r#type: kind, schema, strict } = TextFormat::take(&mut fields)?;
    let mut format = json!({ "type": kind });
    match (kind.as_str(), schema) {
        ("text", None) => return Ok(None),
        ("json_schema", None) => return Err(FieldError::missing("schema")),
        (_, Some(schema)) => format["json_schema"] = Value::from_iter([("schema", schema), ("strict", strict.into())]),
        (_, None) => {}
    }
    Ok(Some(format))
}
