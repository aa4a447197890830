//! Translates a body of `/generate` into the engine's requests.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value};

use crate::api::body::{CheckContext, ModelField};
use crate::api::request_builder::{CACHE_SALT, GenerationFields, RequestBuilder, SHORT_NAME};
use crate::api::routed_experts::{RoutesRequest, START_LEN};
use crate::api::{ApiError, Server, compat};
use crate::budget;
use crate::engine::{MaxTokens, Request, check_size};
use crate::fields::{AtLeast, FieldError, Fields, OneOrMany, Properties, value_bytes, wire};
use crate::sampling::grammar::{GrammarFields, Source};
use crate::sampling::{LogprobsMode, MaskLogprobs};

const DEFAULT_MAX_TOKENS: usize = 128;
/// Pairs of SGLang's name in `sampling_params` and our name.
const NAMES: [(&str, &str); 7] = [
    ("max_new_tokens", "max_tokens"),
    ("min_new_tokens", "min_tokens"),
    ("sampling_seed", "seed"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("json_schema", "guided_json"),
    ("regex", "guided_regex"),
    ("ebnf", "guided_grammar"),
];

wire! {
    pub struct GenerateRequest includes ModelField, ForEachItem {
        /// One prompt or a batch.
        optional text: OneOrMany<String>;
        /// Token ids in place of `text`.
        optional input_ids: OneOrMany<Vec<u32>>;
        optional stream: bool = false;
    }
}

wire! {
    /// The fields of each item of a batch. Each is given once for all items, or as a list with one value per item.
    struct ItemFields {
        optional sampling_params: Map<String, Value> as SamplingParamsSchema;
        /// A name by which the request can be aborted.
        optional rid: Arc<str>, SHORT_NAME;
        optional return_logprob: bool = false;
        /// With `return_logprob`, list the prompt's tokens from this position on. The first of them has no logprob. -1
        /// lists none.
        optional logprob_start_len: i64 = -1, AtLeast(-1);
        optional top_logprobs_num: usize = 0;
        /// With `return_logprob`, also list the logprobs of these tokens at each position.
        optional token_ids_logprob: Vec<u32> = Vec::new();
        optional return_text_in_logprobs: bool = false;
        optional return_sampling_mask: bool;
        optional sampling_logprobs_mode: MaskLogprobs = MaskLogprobs::Selected;
        /// Return the experts that each token was routed to. The server needs `--enable-return-routed-experts`.
        optional return_routed_experts: bool = false;
        /// With `return_routed_experts`, leave out this many tokens. -1 starts at the prompt's last token.
        optional routed_experts_start_len: i64 = 0, START_LEN;
        optional cache_salt: Arc<str>, CACHE_SALT;
        /// The name of a loaded adapter.
        optional lora_path: String;
    }
}

wire! {
    struct ParamFields includes GenerationFields, GrammarFields {
        /// The default is the server's, or else 128. -1, or null for `max_new_tokens`, runs to the end of the context.
        optional max_tokens: i64, AtLeast(-1);
        optional custom_params: Fields as CustomParams = Fields::default();
    }
}

wire! {
    struct CustomParams {
        /// Return the masks as `top_p_token_ids` and `top_p_token_offsets`, as slime reads them. Logprobs are then
        /// `processed` by default.
        optional return_top_p_token_ids: bool = false;
    }
}

/// The schema of [`ItemFields`], in which each field may also be a list.
struct ForEachItem;

impl JsonSchema for ForEachItem {
    fn schema_name() -> Cow<'static, str> {
        "ForEachItem".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let own = ItemFields::json_schema(generator);
        let one_or_each = |(name, one)| (name, json_schema!({ "anyOf": [one, { "type": "array", "items": one }] }));
        json_schema!({ "type": "object", "properties": Value::from_iter(Properties::of(&own).map(one_or_each)) })
    }
}

/// The schema of [`ParamFields`], with SGLang's names added.
struct SamplingParamsSchema;

impl JsonSchema for SamplingParamsSchema {
    fn schema_name() -> Cow<'static, str> {
        "SamplingParams".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = ParamFields::json_schema(generator).to_value();
        for (theirs, ours) in NAMES {
            schema["properties"][theirs] = schema["properties"][ours].clone();
        }
        schema.try_into().expect("it is still an object")
    }
}

pub struct Batch {
    pub items: Vec<Item>,
    pub is_list: bool,
    pub stream: bool,
}

#[derive(Clone)]
pub struct Item {
    /// The `rid` that the client gave, or else the request's id.
    pub id: Arc<str>,
    pub request: Request,
    pub options: OutputOptions,
}

/// The optional parts of a response that the sampling parameters do not determine.
#[derive(Clone, Copy)]
pub struct OutputOptions {
    pub token_texts: bool,
    pub masks: bool,
    /// Return the sampling masks in slime's format.
    pub joined_masks: bool,
    pub trace: bool,
    pub routes: Option<RoutesRequest>,
}

enum Input {
    Text(String),
    Ids(Vec<u32>),
}

/// Also returns whether the inputs were given as a list.
fn wrap_inputs<T>(
    server: &Server,
    field: &str,
    inputs: OneOrMany<T>,
    wrap: fn(T) -> Input,
) -> Result<(Vec<Input>, bool), FieldError> {
    let (is_list, inputs) = (matches!(inputs, OneOrMany::Many(_)), inputs.into_vec());
    check_size(server.limits(), field, inputs.len(), 0)?;
    Ok((inputs.into_iter().map(wrap).collect(), is_list))
}

/// A field's one value for all items, or an iterator over its values for the remaining items.
enum Values {
    Shared(Value),
    Each(std::vec::IntoIter<Value>),
}

impl Values {
    fn take(fields: &mut Fields, name: &str, count: usize) -> Result<Self, FieldError> {
        match fields.take_value(name).unwrap_or_default() {
            ids if name == "token_ids_logprob" && ids[0].is_number() => Ok(Self::Shared(ids)),
            Value::Array(values) if values.len() == count => Ok(Self::Each(values.into_iter())),
            Value::Array(_) => {
                Err(FieldError::new(name, format!("must be one value, or one for each of the {count} inputs")))
            }
            shared => Ok(Self::Shared(shared)),
        }
    }
}

/// Validated `sampling_params`. Consecutive items with equal parameters share them, so their grammar compiles once.
#[derive(Clone)]
struct CheckedParams<'a> {
    builder: RequestBuilder<'a>,
    joined_masks: bool,
}

pub fn check(context: &mut CheckContext, fields: &mut Fields) -> Result<Batch, ApiError> {
    let server = context.server;
    let GenerateRequest { text, input_ids, stream } = GenerateRequest::take(fields)?;
    let (field, (inputs, is_list)) = match (text, context.ids.take().or(input_ids)) {
        (Some(texts), None) => ("text", wrap_inputs(server, "text", texts, Input::Text)?),
        (None, Some(ids)) => ("input_ids", wrap_inputs(server, "input_ids", ids, Input::Ids)?),
        _ => return Err(FieldError::new("text", "either this field or `input_ids` is required, and not both").into()),
    };
    if let Some(salt) = fields.take_value("extra_key") {
        fields.fill("cache_salt", salt);
    }
    ["lora_path", "token_ids_logprob"].into_iter().for_each(|name| compat::drop_if_off(fields, name));
    let columns = ItemFields::NAMES.iter().map(|&name| Ok((name, Values::take(fields, name, inputs.len())?)));
    let mut columns = columns.collect::<Result<Vec<_>, FieldError>>()?;
    compat::refuse_unsupported(fields)?;
    // smg writes its limit for the prefill server here, and leaves `sampling_params` as they are.
    let is_prefill = server.block_sender().is_some() && fields.take_value("max_tokens").is_some_and(|limit| limit == 1);

    let (mut items, mut choices, mut tokens) = (Vec::new(), 0, 0);
    let mut last: Option<(Map<String, Value>, CheckedParams)> = None;
    for (index, input) in inputs.into_iter().enumerate() {
        let mut own = Fields::default();
        for (name, values) in &mut columns {
            match (*name, values) {
                ("sampling_params", Values::Shared(_)) if index > 0 => {}
                ("sampling_params", Values::Shared(params)) => own.fill(name, params.take()),
                ("rid", Values::Shared(Value::String(rid))) if is_list => own.fill(name, format!("{rid}_{index}")),
                (_, Values::Shared(value)) => own.fill(name, value.clone()),
                (_, Values::Each(values)) => own.fill(name, values.next()),
            }
        }
        let mut requested = ItemFields::take(&mut own)?;
        let is_shared = matches!(columns[0].1, Values::Shared(_));
        let raw_params = requested.sampling_params.take().unwrap_or_default();
        let checked = match last.take().filter(|(known, _)| is_shared || *known == raw_params) {
            Some(known) => last.insert(known),
            None => {
                budget::reserve_ahead(raw_params.values().map(value_bytes).sum())?;
                let checked = read_params(context, raw_params.clone(), fields)?;
                last.insert((raw_params, checked))
            }
        };
        let mut checked = checked.1.clone();
        checked.builder.params.reseed_for_batch_item(index);
        if is_prefill {
            (checked.builder.options.max_tokens, checked.builder.params.min_tokens) = (MaxTokens::UpTo(1), 0);
        }
        // The response to a batch is a list, from which a gateway cannot take `kv_transfer_params`.
        if !is_list {
            checked.builder.offer_transfer();
        }
        let Item { request, .. } = items.push_mut(check_item(server, requested, checked, field, input)?);
        (choices, tokens) = (choices + request.options.n, tokens + request.options.n * request.prompt_tokens());
        check_size(server.limits(), field, choices, tokens)?;
    }
    Ok(Batch { items, is_list, stream })
}

fn check_item(
    server: &Server,
    requested: ItemFields,
    checked: CheckedParams,
    field: &str,
    input: Input,
) -> Result<Item, ApiError> {
    server.limits().logprobs.check("top_logprobs_num", requested.top_logprobs_num)?;
    let CheckedParams { mut builder, joined_masks } = checked;
    builder.options.cache_salt = builder.options.cache_salt.or(requested.cache_salt);
    builder.options.aliases = requested.rid.as_deref().into_iter().flat_map(abort_names).collect();
    builder.set_adapter(requested.lora_path.as_deref())?;
    if !requested.token_ids_logprob.is_empty() && !requested.return_logprob {
        return Err(FieldError::new("token_ids_logprob", "needs `return_logprob` to be true").into());
    }
    builder.params.set_logprob_token_ids("token_ids_logprob", requested.token_ids_logprob)?;
    if requested.return_routed_experts {
        builder.routes = Some(RoutesRequest::sglang(server.routes_shape, requested.routed_experts_start_len)?);
    }

    let params = &mut builder.params;
    let masks = params.masks.is_some() || requested.return_sampling_mask == Some(true);
    params.masks = (masks || joined_masks).then_some(requested.sampling_logprobs_mode);
    // slime compares these logprobs with its own, which it normalises over the sampling mask.
    params.logprobs_mode.get_or_insert(if joined_masks { LogprobsMode::Processed } else { LogprobsMode::Tempered });
    params.logprobs = requested.return_logprob.then_some(requested.top_logprobs_num);
    let prompt_logprobs_start = usize::try_from(requested.logprob_start_len).ok();
    builder.options.prompt_logprobs = prompt_logprobs_start.and(params.logprobs);
    builder.options.prompt_logprobs_start = prompt_logprobs_start.unwrap_or(0);

    let tokens = match input {
        Input::Ids(ids) => ids,
        Input::Text(text) => {
            builder.check_text_length(field, &text)?;
            server.sampling_context.tokenizer.encode(&text, true).map_err(|error| FieldError::new(field, error))?
        }
    };
    let rename = |name: String| match NAMES.iter().find(|(_, ours)| *ours == name) {
        Some((theirs, _)) => format!("sampling_params.{theirs}"),
        None => name,
    };
    let options = OutputOptions {
        token_texts: requested.return_text_in_logprobs,
        masks,
        joined_masks,
        trace: builder.returns_traces,
        routes: builder.routes,
    };
    let request = builder.build("gen", field, vec![tokens]).map_err(|error| error.renamed(rename))?;
    Ok(Item { id: requested.rid.unwrap_or_else(|| Arc::clone(&request.id)), request, options })
}

/// Item `i` of the batch `rid` is named `rid_i`, and either name aborts it.
fn abort_names(rid: &str) -> impl Iterator<Item = Arc<str>> {
    let batch = rid.rsplit_once('_').filter(|(_, number)| number.parse::<usize>().is_ok());
    batch.map(|(batch, _)| batch).into_iter().chain([rid]).map(Arc::from)
}

/// Reads `sampling_params`, and adds its unknown fields to `unread`.
fn read_params<'a>(
    context: &mut CheckContext<'a>,
    mut raw_params: Map<String, Value>,
    unread: &mut Fields,
) -> Result<CheckedParams<'a>, ApiError> {
    let server = context.server;
    // For SGLang, null means no limit.
    if raw_params.get("max_new_tokens") == Some(&Value::Null) && raw_params.get("max_tokens").is_none_or(Value::is_null)
    {
        raw_params["max_new_tokens"] = (-1).into();
    }
    // SGLang also treats an empty schema as no schema, while llama-server treats it as any object.
    raw_params.retain(|name, value| name != "json_schema" || value.as_object().is_none_or(|schema| !schema.is_empty()));
    let mut fields = Fields::from(raw_params);
    let read = |fields: &mut Fields| {
        // This field has no effect, because no supported tokenizer puts spaces between special tokens.
        fields.take::<bool>("spaces_between_special_tokens")?;
        fields.refuse("return_routed_experts", &[false.into()])?;
        let ParamFields { max_tokens, mut custom_params } = ParamFields::take(fields)?;
        let custom = CustomParams::take(&mut custom_params).map_err(|error| error.within("custom_params"))?;
        fields.add_unread("custom_params", &custom_params);
        let defaults = &server.defaults.configured;
        let max_tokens = defaults.max_tokens(max_tokens, DEFAULT_MAX_TOKENS);
        let mut builder = RequestBuilder::take(context, fields, defaults, max_tokens)?;
        let source = Source::take(fields, server.limits())?;
        builder.set_grammar(&mut context.grammars, fields, source)?;
        Ok(CheckedParams { builder, joined_masks: custom.return_top_p_token_ids })
    };
    let checked = compat::translated(&mut fields, &[compat::SAMPLING], read);
    unread.add_unread("sampling_params", &fields);
    checked.map_err(|error| error.renamed(|name| format!("sampling_params.{name}")))
}
