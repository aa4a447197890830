//! Translates a body of `/generate` into checked requests.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::api::body::ModelField;
use crate::api::generation::{Generation, GenerationFields, OutputLimit, SHORT_NAME, check_size};
use crate::api::{ApiError, Server};
use crate::engine::Request;
use crate::fields::{AtLeast, Fields, Invalid, OneOrMany, Properties, wire};
use crate::sampling::grammar::GrammarFields;
use crate::sampling::{LogprobsMode, MaskLogprobs};

const DEFAULT_MAX_TOKENS: usize = 128;
/// SGLang's names in `sampling_params`, and ours.
const NAMES: [(&str, &str); 7] = [
    ("max_new_tokens", "max_tokens"),
    ("min_new_tokens", "min_tokens"),
    ("sampling_seed", "seed"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("json_schema", "guided_json"),
    ("regex", "guided_regex"),
    ("ebnf", "guided_grammar"),
];
const UNSUPPORTED: [&str; 10] = [
    "image_data",
    "video_data",
    "audio_data",
    "input_embeds",
    "lora_path",
    "token_ids_logprob",
    "return_hidden_states",
    "return_routed_experts",
    "custom_logit_processor",
    "session_params",
];

wire! {
    pub struct GenerateRequest includes ModelField, ForEachItem {
        /// One prompt or a batch.
        optional text: OneOrMany<String>;
        /// In place of `text`.
        optional input_ids: OneOrMany<Vec<u32>>;
        optional stream: bool = false;
    }
}

wire! {
    /// Each item of a batch has these, from one value or from a list.
    struct ItemFields {
        optional sampling_params: Fields as SamplingParams = Fields::default();
        /// A name by which the request can be aborted.
        optional rid: Arc<str>, SHORT_NAME;
        optional return_logprob: bool = false;
        /// Score the prompt from this position on. -1 scores only the output.
        optional logprob_start_len: i64 = -1, AtLeast(-1);
        optional top_logprobs_num: usize = 0;
        optional return_text_in_logprobs: bool = false;
        optional return_sampling_mask: bool;
        optional sampling_logprobs_mode: MaskLogprobs = MaskLogprobs::Selected;
        optional cache_salt: String;
    }
}

wire! {
    struct ParamFields includes GenerationFields, GrammarFields {
        /// 128 by default.
        optional max_tokens: usize;
        optional custom_params: Fields as CustomParams = Fields::default();
    }
}

wire! {
    struct CustomParams {
        /// The masks in slime's spelling.
        optional return_top_p_token_ids: bool = false;
    }
}

/// The schema of [`ItemFields`], with a list in place of any value.
struct ForEachItem;

impl JsonSchema for ForEachItem {
    fn schema_name() -> Cow<'static, str> {
        "ForEachItem".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let (own, mut all) = (ItemFields::json_schema(generator), Properties::default());
        for (name, one) in Properties::of(&own) {
            all.add(name, json_schema!({ "anyOf": [one, { "type": "array", "items": one }] }), false);
        }
        all.into_schema()
    }
}

/// The schema of [`ParamFields`], with SGLang's names too.
struct SamplingParams;

impl JsonSchema for SamplingParams {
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

pub struct Item {
    pub request: Request,
    pub wishes: Wishes,
}

/// What an output shows, beside what its program makes.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub token_texts: bool,
    pub masks: bool,
    /// The masks in slime's spelling.
    pub joined_masks: bool,
    pub trace: bool,
}

enum Input {
    Text(String),
    Ids(Vec<u32>),
}

/// Also tells whether they are a list.
fn wrap_inputs<T>(inputs: OneOrMany<T>, wrap: fn(T) -> Input) -> (Vec<Input>, bool) {
    let is_list = matches!(inputs, OneOrMany::Many(_));
    (inputs.into_vec().into_iter().map(wrap).collect(), is_list)
}

pub fn check(server: &Server, fields: &mut Fields) -> Result<Batch, ApiError> {
    UNSUPPORTED.iter().try_for_each(|name| fields.refuse(name, &[json!(false), json!([])]))?;
    let GenerateRequest { text, input_ids, stream } = GenerateRequest::take(fields)?;
    let (field, (inputs, is_list)) = match (text, input_ids) {
        (Some(texts), None) => ("text", wrap_inputs(texts, Input::Text)),
        (None, Some(ids)) => ("input_ids", wrap_inputs(ids, Input::Ids)),
        _ => return Err(Invalid::new("text", "either this field or `input_ids` is required, and not both").into()),
    };
    check_size(server, field, inputs.len(), 0)?;
    let (mut items, mut choices, mut tokens) = (Vec::new(), 0, 0);
    for (mut own, input) in spread(server, fields, inputs.len(), is_list)?.into_iter().zip(inputs) {
        let Item { request, .. } = items.push_mut(check_item(server, &mut own, field, input)?);
        (choices, tokens) = (choices + request.samples, tokens + request.samples * request.prompt_tokens());
        check_size(server, field, choices, tokens)?;
    }
    Ok(Batch { items, is_list, stream })
}

/// Each item's own fields.
fn spread(server: &Server, fields: &mut Fields, count: usize, is_list: bool) -> Result<Vec<Fields>, Invalid> {
    let mut items = vec![serde_json::Map::new(); count];
    for &name in ItemFields::NAMES {
        let values = match fields.take_value(name) {
            None => continue,
            Some(Value::Array(values)) if values.len() == count => values,
            Some(Value::Array(_)) => {
                return Err(Invalid::new(name, format!("must be one value, or one for each of the {count} inputs")));
            }
            Some(shared) if shared.to_string().len() * count > server.limits().body_bytes.most => {
                return Err(Invalid::new(
                    name,
                    format!("its copies for {count} inputs are past {}", server.limits().body_bytes),
                ));
            }
            Some(Value::String(rid)) if name == "rid" && is_list => {
                (0..count).map(|at| format!("{rid}_{at}").into()).collect()
            }
            Some(shared) => vec![shared; count],
        };
        items.iter_mut().zip(values).for_each(|(item, value)| _ = item.insert(name.into(), value));
    }
    Ok(items.into_iter().map(Fields::from).collect())
}

fn check_item(server: &Server, fields: &mut Fields, field: &str, input: Input) -> Result<Item, ApiError> {
    let asked = ItemFields::take(fields)?;
    server.limits().logprobs.check("top_logprobs_num", asked.top_logprobs_num)?;
    let mut params = asked.sampling_params;
    params.fill("return_sampling_mask", asked.return_sampling_mask);
    params.fill("cache_salt", asked.cache_salt);
    let rename = |name: String| match NAMES.iter().find(|(_, ours)| *ours == name) {
        _ if [field, "return_sampling_mask"].contains(&name.as_str()) => name,
        known => format!("sampling_params.{}", known.map_or(name.as_str(), |(theirs, _)| theirs)),
    };
    let (mut generation, joined_masks) =
        take_generation(server, &mut params).map_err(|error| ApiError::from(error).renamed(rename))?;
    server.unknown_fields.log(&params);

    let program = &mut generation.program;
    let masks = program.masks.is_some();
    program.masks = (masks || joined_masks).then_some(asked.sampling_logprobs_mode);
    // slime compares these logprobs with its own over the mask.
    program.logprobs_mode.get_or_insert(if joined_masks { LogprobsMode::Processed } else { LogprobsMode::Tempered });
    program.logprobs = asked.return_logprob.then_some(asked.top_logprobs_num);
    let scored_after = usize::try_from(asked.logprob_start_len).ok();
    generation.prompt_logprobs = scored_after.and(program.logprobs);

    let tokens = match input {
        Input::Ids(ids) => ids,
        Input::Text(text) => {
            generation.check_text_length(server, field, &text)?;
            server.environment.tokenizer.encode(&text, true).map_err(|error| Invalid::new(field, error))?
        }
    };
    let (request, options) =
        generation.into_request(server, "gen", field, vec![tokens]).map_err(|error| error.renamed(rename))?;
    let wishes = Wishes { token_texts: asked.return_text_in_logprobs, masks, joined_masks, trace: options.trace };
    Ok(Item { request: Request { label: asked.rid, scored_after: scored_after.unwrap_or(0), ..request }, wishes })
}

/// Also tells whether slime's masks are asked for.
fn take_generation(server: &Server, params: &mut Fields) -> Result<(Generation, bool), Invalid> {
    NAMES.iter().for_each(|(theirs, ours)| params.rename(theirs, ours));
    params.refuse("stop_regex", &[json!([])])?;
    // No tokenizer that loads here puts spaces between special tokens.
    params.take::<bool>("spaces_between_special_tokens")?;
    let ParamFields { max_tokens, mut custom_params } = ParamFields::take(params)?;
    let joined_masks =
        CustomParams::take(&mut custom_params).map_err(|error| error.within("custom_params"))?.return_top_p_token_ids;
    server.unknown_fields.log(&custom_params);
    let limit = OutputLimit { asked: max_tokens, default: DEFAULT_MAX_TOKENS };
    let mut generation = Generation::take(server, params, limit)?;
    generation.program.grammar = server.grammars.take(params)?;
    Ok((generation, joined_masks))
}
